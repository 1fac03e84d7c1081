//! The process that owns a job: it starts the ranks, answers them, and decides when and how the job ends.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{Pid, getppid, setsid};

use super::output::{Output, Stream};
use super::pmi::{Fatal, Server};
use super::rank::Starter;
use super::{ENDING, Launch, descendants, killed_by};

/// What the kernel sends us when the caller dies.
const ORPHANED: Signal = Signal::SIGPWR;

struct Rank {
    /// `None` once it has exited.
    pid: Option<Pid>,
    socket: Option<UnixStream>,
}

struct Keeper<'a> {
    launch: &'a Launch,
    caller: Pid,
    signals: SignalFd,
    ranks: Vec<Rank>,
    server: Server,
    /// The first failure, which is the job's.
    failure: Option<Fatal>,
    /// Set once the ranks have been told to end: when they are killed.
    deadline: Option<Instant>,
}

/// Runs the job in a newly forked process that has `signals` blocked, and returns its status.
pub fn keep(launch: &Launch, caller: Pid, signals: SigSet) -> u8 {
    let outcome = Keeper::new(launch, caller, signals).and_then(Keeper::run);
    let failure = outcome.unwrap_or_else(|error| Some(Fatal { status: 1, reason: error.to_string() }));
    failure.map_or(0, |Fatal { status, reason }| {
        let _ = writeln!(io::stderr(), "portcullis: {reason}");
        status
    })
}

impl<'a> Keeper<'a> {
    fn new(launch: &'a Launch, caller: Pid, mut signals: SigSet) -> io::Result<Self> {
        signals.add(ORPHANED);
        signals.thread_block()?;
        setsid()?;
        // Under another name, the keeper survives a kill of the command by name, and cleans up.
        prctl::set_name(c"job-keeper")?;
        prctl::set_child_subreaper(true)?;
        prctl::set_pdeathsig(ORPHANED)?;
        Ok(Self {
            launch,
            caller,
            signals: SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?,
            ranks: Vec::new(),
            server: Server::new(format!("portcullis-{caller}"), launch.ranks as usize),
            failure: None,
            deadline: None,
        })
    }

    fn run(mut self) -> io::Result<Option<Fatal>> {
        let forwarder = self.start_ranks()?.start()?;
        while !self.is_over() {
            self.step()?;
        }
        if let Some(rank) = self.ranks.iter().position(|rank| rank.pid.is_some()) {
            let reason = format!("rank {rank} did not end within {:?}, and was killed", self.launch.grace);
            self.failure.get_or_insert(Fatal { status: killed_by(libc::SIGKILL), reason });
        }
        descendants::destroy();

        // Only output is left, which may block for good. From here on a signal may simply end us.
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        if self.is_orphaned() {
            return Ok(None);
        }
        while self.signals.read_signal()?.is_some() {}
        SigSet::from_iter(ENDING).thread_unblock()?;
        if let Err(error) = forwarder.finish() {
            self.failure = Some(Fatal { status: 1, reason: format!("the ranks' output was lost: {error}") });
        }
        Ok(self.failure)
    }

    fn start_ranks(&mut self) -> io::Result<Output> {
        // SAFETY: a forked process has one thread, and the forwarder's has yet to start.
        let starter = unsafe { Starter::new(self.launch) }?;
        let mut output = Output::default();
        for rank in 0..self.launch.ranks {
            match starter.start(rank) {
                Ok((child, socket)) => {
                    self.ranks
                        .push(Rank { pid: Some(Pid::from_raw(child.id() as i32)), socket: Some(socket) });
                    output.add(child.stdout, Stream::Out);
                    output.add(child.stderr, Stream::Err);
                }
                Err(error) => {
                    let status = if error.kind() == ErrorKind::NotFound { 127 } else { 126 };
                    let mut reason =
                        format!("cannot start {:?} as rank {rank}: {error}", self.launch.program);
                    if error.raw_os_error() == Some(libc::EMFILE) {
                        reason += "; each rank takes three descriptors, so raise `ulimit -Hn`";
                    }
                    // Frees descriptors, without which the ranks could not even be found.
                    self.ranks.iter_mut().for_each(|rank| rank.socket = None);
                    self.abandon(Fatal { status, reason });
                    break;
                }
            }
        }
        Ok(output)
    }

    fn is_orphaned(&self) -> bool {
        getppid() != self.caller
    }

    fn is_over(&self) -> bool {
        self.is_orphaned()
            || match self.deadline {
                // A rank may be a script that dies at once, around a program that is still cleaning up.
                Some(deadline) => Instant::now() >= deadline || !descendants::any(),
                None => self.ranks.iter().all(|rank| rank.pid.is_none()),
            }
    }

    /// Waits for a request, a signal or the deadline, and acts on it.
    fn step(&mut self) -> io::Result<()> {
        for rank in self.wait()? {
            self.serve(rank);
        }
        while let Some(signal) = self.signals.read_signal()? {
            match Signal::try_from(signal.ssi_signo as i32)? {
                Signal::SIGCHLD => self.reap(signal.ssi_pid as i32),
                ORPHANED => {}
                // SIGTSTP does nothing to processes that no terminal controls.
                Signal::SIGTSTP => drop(descendants::signal(Signal::SIGSTOP)),
                signal if ENDING.contains(&signal) => self.end(signal),
                signal => drop(descendants::signal(signal)),
            }
        }
        Ok(())
    }

    /// Returns the ranks that have sent something.
    fn wait(&self) -> io::Result<Vec<usize>> {
        let open =
            || self.ranks.iter().enumerate().filter_map(|(at, rank)| Some((at, rank.socket.as_ref()?)));
        let files = open().map(|(_, socket)| socket.as_fd()).chain([self.signals.as_fd()]);
        let mut files: Vec<_> = files.map(|file| PollFd::new(file, PollFlags::POLLIN)).collect();
        let timeout = self.deadline.map_or(PollTimeout::NONE, |deadline| {
            let left = deadline.saturating_duration_since(Instant::now()) + Duration::from_millis(1);
            left.try_into().unwrap_or(PollTimeout::MAX)
        });
        match poll(&mut files, timeout) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(error) => return Err(error.into()),
        }
        Ok(open().zip(files).filter(|(_, file)| file.any() == Some(true)).map(|((at, _), _)| at).collect())
    }

    fn serve(&mut self, rank: usize) {
        let Some(socket) = &mut self.ranks[rank].socket else { return };
        let mut buffer = [0; 4096];
        match socket.read(&mut buffer) {
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            Ok(0) | Err(_) => self.ranks[rank].socket = None,
            Ok(length) => {
                self.server.handle_input(rank, &buffer[..length]).unwrap_or_else(|f| self.abandon(f))
            }
        }
        for (rank, reply) in self.server.poll_replies() {
            // Any other error means that the rank is dying, and its status will say why.
            if let Some(socket) = &mut self.ranks[rank].socket
                && socket
                    .write_all(reply.as_bytes())
                    .is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
            {
                self.abandon(Fatal {
                    status: 1,
                    reason: format!("rank {rank} does not read its PMI replies"),
                });
            }
        }
    }

    /// Collects every child that has exited, beginning with `first`. Signals of a kind merge into the
    /// earliest, so that is the cause where the others may be its effects.
    fn reap(&mut self, first: i32) {
        for which in [first, -1] {
            let mut status = 0;
            // SAFETY: `status` is writable. The wrapper in nix loses a child that a real-time signal killed.
            while let pid @ 1.. = unsafe { libc::waitpid(which, &mut status, libc::WNOHANG) } {
                if let Some(rank) = self.ranks.iter().position(|rank| rank.pid == Some(Pid::from_raw(pid))) {
                    self.exited(rank, ExitStatus::from_raw(status));
                }
            }
        }
    }

    fn exited(&mut self, rank: usize, exit: ExitStatus) {
        self.ranks[rank].pid = None;
        self.serve(rank); // Its last words may be an abort.
        if let Some(failure) = failure(rank, exit) {
            self.failure.get_or_insert(failure);
            if !self.launch.keep_going && self.deadline.is_none() {
                self.end(Signal::SIGTERM);
            }
        }
        self.server.handle_exit(rank).unwrap_or_else(|fatal| self.abandon(fatal));
    }

    fn abandon(&mut self, failure: Fatal) {
        self.failure.get_or_insert(failure);
        if self.deadline.is_none() {
            self.end(Signal::SIGTERM);
        }
    }

    /// Tells the ranks to end, and starts their period of grace.
    fn end(&mut self, signal: Signal) {
        descendants::signal(signal);
        descendants::signal(Signal::SIGCONT);
        let grace = self.launch.grace.min(Duration::from_secs(u32::MAX.into()));
        self.deadline.get_or_insert(Instant::now() + grace);
    }
}

fn failure(rank: usize, exit: ExitStatus) -> Option<Fatal> {
    if let Some(signal) = exit.signal() {
        let name =
            Signal::try_from(signal).map_or_else(|_| format!("signal {signal}"), |name| name.to_string());
        return Some(Fatal {
            status: killed_by(signal),
            reason: format!("rank {rank} was killed by {name}"),
        });
    }
    let code = exit.code().filter(|&code| code != 0)?;
    Some(Fatal { status: code as u8, reason: format!("rank {rank} exited with status {code}") })
}
