//! Runs a job on this host, and guarantees that no process outlives it.
//!
//! ```text
//!  caller ──forks──> keeper ──starts──> ranks ──> whatever they start
//!  passes signals    serves PMI, forwards output, reaps
//! ```
//!
//! A process cannot clean up after its own SIGKILL, so there are two, and each adopts orphans and kills
//! all its descendants if the other dies. The keeper leads a session of its own: a signal to the caller's
//! process group, from a terminal or from `timeout`, spares it and reaches each rank exactly once.

mod descendants;
mod keeper;
mod output;
mod pmi;
mod rank;

use std::ffi::OsString;
use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::time::Duration;
use std::{fs, panic, process};

use nix::sys::prctl;
use nix::sys::signal::{self, SigHandler, SigSet, SigmaskHow, Signal};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{self, ForkResult, Pid};

/// Signals that are passed to the ranks, and end the job.
const ENDING: [Signal; 4] = [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGQUIT];
/// Signals that are passed to the ranks, and no more.
const PASSING: [Signal; 4] = [Signal::SIGUSR1, Signal::SIGUSR2, Signal::SIGTSTP, Signal::SIGCONT];

/// What carries a job's traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[non_exhaustive]
pub enum Fabric {
    /// Shared memory within a host, and the adapter between hosts.
    #[value(alias = "default")]
    Auto,
    /// The adapter, even between ranks of one host.
    #[value(aliases = ["ibverbs", "rdma"])]
    Verbs,
    /// Shared memory.
    #[value(aliases = ["sm", "shmem", "shared-memory"])]
    Shm,
    /// TCP, where there is no adapter.
    #[value(aliases = ["socket", "sockets"])]
    Tcp,
}

impl Fabric {
    /// The fabric's name, as `PORTCULLIS_FABRIC` spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Verbs => "verbs",
            Self::Shm => "shm",
            Self::Tcp => "tcp",
        }
    }
}

/// A job to run on this host.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Launch {
    /// How many ranks to start.
    pub ranks: u32,
    /// What each rank runs. A bare name is looked up in `PATH`.
    pub program: OsString,
    /// The program's arguments, passed as they are.
    pub arguments: Vec<OsString>,
    /// The only fabric to use. By default the environment, or else the library, chooses.
    pub fabric: Option<Fabric>,
    /// How many cores each rank is bound to, while there are enough. One by default.
    pub cores: Option<NonZeroUsize>,
    /// Whether the other ranks go on when one fails. Off by default.
    pub keep_going: bool,
    /// How long ranks that are told to end may take, before they are killed.
    pub grace: Duration,
    /// Whether ranks write straight to the caller's output, as a progress bar needs, at the risk of
    /// mixing their lines. By default only a lone rank does.
    pub direct_output: bool,
}

impl Launch {
    /// The most ranks that one host is given.
    pub const MAX_RANKS: u32 = 4096;
    /// The default for [`grace`](Self::grace).
    pub const GRACE: Duration = Duration::from_secs(2);

    /// A job of `ranks` copies of `program`.
    pub fn new(ranks: u32, program: impl Into<OsString>) -> Self {
        Self {
            ranks,
            program: program.into(),
            arguments: Vec::new(),
            fabric: None,
            cores: Some(NonZeroUsize::MIN),
            keep_going: false,
            grace: Self::GRACE,
            direct_output: ranks == 1,
        }
    }

    /// Runs the job to its end, and returns the status to exit with: 0, or that of the first rank to
    /// fail, as a shell would give it. What went wrong with a rank is said on the standard error.
    ///
    /// Meanwhile the job owns this process's signals, and all of its children.
    ///
    /// # Errors
    /// When the number of ranks is out of range, when the calling process has more than one thread,
    /// or when it cannot fork.
    pub fn run(&self) -> io::Result<u8> {
        if !(1..=Self::MAX_RANKS).contains(&self.ranks) {
            let problem = format!("a job has 1 to {} ranks on a host, not {}", Self::MAX_RANKS, self.ranks);
            return Err(io::Error::new(io::ErrorKind::InvalidInput, problem));
        }
        let threads = fs::read_dir("/proc/self/task")
            .map_err(|error| io::Error::new(error.kind(), format!("cannot read /proc: {error}")))?;
        if threads.count() > 1 {
            return Err(io::Error::other("a job must be launched before the process starts any thread"));
        }
        io::stdout().flush()?;
        let (caller, signals) = (Pid::this(), watched_signals()?);
        let mask = signals.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        prctl::set_child_subreaper(true)?;
        // SAFETY: this is the only thread, so the child inherits no lock that another holds.
        let status = unsafe { unistd::fork() }.and_then(|side| match side {
            ForkResult::Parent { child } => attend(child, signals),
            ForkResult::Child => {
                // A panic must not unwind into a copy of the caller's code.
                let status = panic::catch_unwind(|| keeper::keep(self, caller, signals)).unwrap_or(1);
                descendants::destroy();
                process::exit(status.into())
            }
        });
        prctl::set_child_subreaper(false)?;
        mask.thread_set_mask()?;
        Ok(status?)
    }
}

fn watched_signals() -> nix::Result<SigSet> {
    let mut signals: SigSet = ENDING.into_iter().chain(PASSING).chain([Signal::SIGCHLD]).collect();
    // SAFETY: neither call installs a handler. Were SIGCHLD ignored, no child's status would be kept.
    let hangup = unsafe {
        signal::signal(Signal::SIGCHLD, SigHandler::SigDfl)?;
        signal::signal(Signal::SIGHUP, SigHandler::SigIgn)?
    };
    if hangup == SigHandler::SigIgn {
        signals.remove(Signal::SIGHUP); // We run under nohup.
    } else {
        // SAFETY: the default action is no handler either.
        unsafe { signal::signal(Signal::SIGHUP, SigHandler::SigDfl) }?;
    }
    Ok(signals)
}

/// The caller's part: passes signals on until the keeper has ended.
fn attend(keeper: Pid, signals: SigSet) -> nix::Result<u8> {
    loop {
        match signals.wait()? {
            Signal::SIGCHLD => match waitpid(keeper, Some(WaitPidFlag::WNOHANG))? {
                WaitStatus::Exited(_, status) => return Ok(status as u8),
                WaitStatus::Signaled(_, signal, _) => {
                    descendants::destroy();
                    return Ok(killed_by(signal as i32));
                }
                _ => {}
            },
            signal => {
                signal::kill(keeper, signal)?;
                if signal == Signal::SIGTSTP {
                    signal::raise(Signal::SIGSTOP)?;
                }
            }
        }
    }
}

/// The status that a shell gives to a process that `signal` killed.
fn killed_by(signal: i32) -> u8 {
    128 + signal as u8
}
