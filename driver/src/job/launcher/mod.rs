//! Learns a rank's place in its job from whatever started it, and trades first addresses through it.
//!
//! | In the environment | Launcher | Protocol |
//! |---|---|---|
//! | `PMI_FD` | `portcullis run`, MPICH's `mpiexec` | PMI-1 |
//! | `PMI_FD` and `PMI_JOBID` | `srun --mpi=pmi2` | PMI-2 |
//! | `PMIX_NAMESPACE` | Open MPI's `mpirun`, `srun --mpi=pmix` | PMIx |
//! | none of them | none | a job of one |
//!
//! Every call ends within the time-out given to [`Detected::connect`], whatever the launcher does.

mod claim;
mod error;
mod exchange;
#[cfg(feature = "sim")]
pub(crate) mod fuzz;
#[allow(unsafe_code, reason = "it takes over a descriptor by its number")]
mod pmi;
#[allow(unsafe_code, reason = "it calls a C library")]
mod pmix;
mod reply;
#[cfg(test)]
mod tests;

use std::os::unix::net::UnixStream;
use std::time::Duration;

use claim::Claim;
pub(crate) use error::LauncherError;
pub(crate) use exchange::Exchange;

/// The name of the threads that a launcher's client library runs on. They run none of the program.
pub(crate) const CLIENT_THREAD: &str = "portcullis-pmix";

/// With the rank in front, a key still fits the 64 bytes that PMI servers allow.
const LONGEST_KEY: usize = 32;
/// In hexadecimal, a value and its command still fit the 1,024 bytes that a PMI-1 server reads.
const LONGEST_VALUE: usize = 400;

type Result<T> = std::result::Result<T, LauncherError>;

/// What a rank needs of its launcher. Dropping one does not finalize it: launchers take an exit
/// without [`finalize`](Self::finalize) for a failure, and end the job.
pub(crate) trait Launcher: Send {
    /// This process's rank, which is below [`size`](Self::size).
    fn rank(&self) -> u32;

    /// The number of ranks in the job.
    fn size(&self) -> u32;

    /// Publishes `value`, of at most [`LONGEST_VALUE`] bytes, for others to get after the next fence.
    /// A key is at most [`LONGEST_KEY`] letters, digits, dots and dashes, and is put only once.
    fn put(&mut self, key: &str, value: &[u8]) -> Result<()>;

    /// Waits until every rank has called it.
    fn fence(&mut self) -> Result<()>;

    /// What `rank` put under `key` before the last fence.
    fn get(&mut self, rank: u32, key: &str) -> Result<Vec<u8>>;

    /// Prints `message`, and asks that the whole job end with `status`. If it returns, the caller exits.
    fn abort(&mut self, status: i32, message: &str);

    /// Tells the launcher that this rank has finished with it.
    fn finalize(&mut self) -> Result<()>;
}

type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

/// A launcher that has been found, and has heard nothing yet. While it is held, no other join succeeds.
pub(crate) struct Detected<'a> {
    protocol: Protocol,
    environment: Environment<'a>,
    claim: Claim,
}

enum Protocol {
    Pmi(UnixStream),
    Pmix,
    Alone,
}

impl Detected<'_> {
    /// Connects to it, which a rank does once in its life.
    ///
    /// `timeout` bounds each call, so it has to allow for the slowest rank's arrival at a fence.
    pub(crate) fn connect(self, timeout: Duration) -> Result<Box<dyn Launcher>> {
        let launcher: Box<dyn Launcher> = match self.protocol {
            Protocol::Pmi(socket) => Box::new(pmi::Pmi::connect(socket, self.environment, timeout)?),
            Protocol::Pmix => Box::new(pmix::Pmix::connect(timeout)?),
            Protocol::Alone => Box::new(Exchange::new(0, 1, |ours| Ok(vec![ours.to_vec()]))),
        };
        self.claim.keep();
        Ok(launcher)
    }
}

/// Finds this process's launcher. Call it before opening descriptors: if the one that `PMI_FD` names has
/// been closed, a new one could take its number.
pub(crate) fn detect() -> Result<Detected<'static>> {
    detect_in(&|name| std::env::var(name).ok())
}

fn detect_in(environment: Environment<'_>) -> Result<Detected<'_>> {
    let claim = |protocol, place: &str| Ok(Detected { protocol, environment, claim: Claim::take(place)? });
    let has_pmix = environment("PMIX_NAMESPACE").is_some();
    if environment("PMI_FD").is_some() {
        match pmi::inherited_socket(environment) {
            Ok((socket, place)) => return claim(Protocol::Pmi(socket), &place),
            // The variable was left by an outer launcher, whose socket the inner one closed.
            Err(_) if has_pmix => {}
            Err(error) => return Err(error),
        }
    }
    if has_pmix {
        return claim(Protocol::Pmix, &pmix::place(environment));
    }
    // Many jobs of one in place of one job of many would run, and give wrong answers.
    for (variable, cure) in [
        ("SLURM_STEP_NUM_TASKS", "pass --mpi=pmix or --mpi=pmi2 to srun"),
        ("OMPI_COMM_WORLD_SIZE", "keep the PMIX_ variables that mpirun sets"),
        ("PMI_SIZE", "keep the PMI_FD that the launcher sets"),
        ("PMI_PORT", "run mpiexec without -pmi-port"),
    ] {
        if let Some(value) = environment(variable).filter(|value| value != "1") {
            let problem =
                format!("{variable} is {value}, but neither PMI_FD nor PMIX_NAMESPACE is set; {cure}");
            return Err(LauncherError::Environment(problem));
        }
    }
    Ok(Detected { protocol: Protocol::Alone, environment, claim: Claim::default() })
}

/// Holds every launcher to the limits of the strictest, so that what works under one works under all.
pub(crate) fn check_entry(key: &str, value: &[u8]) -> Result<()> {
    let plain = key.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-".contains(&byte));
    if plain && key.len() <= LONGEST_KEY && value.len() <= LONGEST_VALUE {
        return Ok(());
    }
    Err(LauncherError::Unfit { key: key.into(), length: value.len() })
}

/// Not every protocol carries an abort's message, so the rank says it itself.
fn announce_abort(rank: u32, message: &str) {
    use std::io::Write;
    let _ = std::io::stderr()
        .write_all(format!("portcullis: rank {rank} aborts the job: {message}\n").as_bytes());
}
