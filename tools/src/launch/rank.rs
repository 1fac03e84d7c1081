//! Starts the ranks: their cores, environment and descriptors.

use std::env;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, rlim_t, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{Pid, getppid};
use portcullis_topology::{Cpus, Machine};

use super::Launch;

/// What the ranks of one job have in common.
pub struct Starter<'a> {
    launch: &'a Launch,
    secret: String,
    cores: Vec<Cpus>,
    /// The limit on open files that the ranks inherit. The keeper needs more: three for each rank.
    open_files: (rlim_t, rlim_t),
}

impl<'a> Starter<'a> {
    /// # Safety
    /// The process must have no other thread.
    pub unsafe fn new(launch: &'a Launch) -> io::Result<Self> {
        let mut secret = [0; 32];
        getrandom::fill(&mut secret).map_err(|error| io::Error::other(format!("no randomness: {error}")))?;
        let open_files = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, open_files.1, open_files.1)?;
        // hwloc's plug-ins find GPUs and displays. Loading them would be most of our start-up time.
        const PLUGINS: &str = "HWLOC_PLUGINS_PATH";
        let ours = env::var_os(PLUGINS).is_none();
        if ours {
            // SAFETY: no other thread reads the environment.
            unsafe { env::set_var(PLUGINS, "") };
        }
        let cores = cores(launch);
        if ours {
            // SAFETY: as above; without its plug-ins, hwloc starts no thread.
            unsafe { env::remove_var(PLUGINS) };
        }
        let secret = secret.iter().map(|byte| format!("{byte:02x}")).collect();
        Ok(Self { launch, secret, cores: cores.unwrap_or_default(), open_files })
    }

    /// Starts `rank`, and returns it with our end of its PMI socket.
    pub fn start(&self, rank: u32) -> io::Result<(Child, UnixStream)> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let mut command = self.command(rank);
        command.env("PMI_FD", theirs.as_raw_fd().to_string());
        let binding = self.cores.get(rank as usize).map(mask).transpose()?;
        let (keeper, (soft, hard)) = (Pid::this(), self.open_files);
        let prepare = move || {
            // The last resort, should the keeper and the caller be killed together.
            prctl::set_pdeathsig(Signal::SIGKILL)?;
            if getppid() != keeper {
                return Err(io::ErrorKind::BrokenPipe.into());
            }
            if let Some(binding) = &binding {
                sched_setaffinity(Pid::from_raw(0), binding)?;
            }
            fcntl(&theirs, FcntlArg::F_SETFD(FdFlag::empty()))?;
            setrlimit(Resource::RLIMIT_NOFILE, soft, hard)?;
            Ok(SigSet::empty().thread_set_mask()?)
        };
        // SAFETY: `prepare` makes system calls only, and neither allocates nor locks.
        Ok((unsafe { command.pre_exec(prepare) }.spawn()?, ours))
    }

    fn command(&self, rank: u32) -> Command {
        let mut command = Command::new(&self.launch.program);
        // This job may itself run under another launcher, which its ranks must not find.
        for (name, _) in env::vars_os() {
            if name.to_str().is_some_and(|name| name.starts_with("PMI_") || name.starts_with("PMIX_")) {
                command.env_remove(name);
            }
        }
        command
            .args(&self.launch.arguments)
            .env("PMI_RANK", rank.to_string())
            .env("PMI_SIZE", self.launch.ranks.to_string())
            .env("PORTCULLIS_SECRET", &self.secret)
            .envs(self.launch.fabric.map(|fabric| ("PORTCULLIS_FABRIC", fabric.name())));
        if rank > 0 {
            command.stdin(Stdio::null());
        }
        if !self.launch.direct_output {
            command.stdout(Stdio::piped()).stderr(Stdio::piped());
        }
        command
    }
}

/// Each rank's cores, unless they are to go unbound.
fn cores(launch: &Launch) -> Option<Vec<Cpus>> {
    let (ranks, each) = (launch.ranks as usize, launch.cores?);
    let allowed = Cpus::of_this_thread().ok().filter(|cpus| cpus.iter().len() / each >= ranks)?;
    let machine = Machine::load().inspect_err(|error| eprintln!("portcullis: ranks go unbound: {error}"));
    machine.ok()?.assign(&allowed, ranks, each)
}

fn mask(cpus: &Cpus) -> nix::Result<CpuSet> {
    let mut mask = CpuSet::new();
    cpus.iter().try_for_each(|cpu| mask.set(cpu))?;
    Ok(mask)
}
