//! A job: ranks that a launcher has started together.

mod exchange;
pub(crate) mod launcher;
mod threads;

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use self::launcher::{Launcher, LauncherError};
use crate::error::error;
use crate::portals::{Interface, InterfaceKind, Limits};
use crate::{Error, ErrorKind, Node, ProcessId, Rank, Result, Settings};

/// How long the launcher may take over one call. A fence waits for the slowest rank to start.
const LAUNCHER_TIMEOUT: Duration = Duration::from_secs(600);

/// This process's place among the ranks that were started with it.
#[derive(Clone)]
pub struct Job(Arc<Inner>);

struct Inner {
    trades: std::sync::atomic::AtomicU32,
    node: Node,
    rank: Rank,
    processes: Arc<[ProcessId]>,
    launcher: Mutex<Box<dyn Launcher>>,
}

impl Job {
    /// Joins the job that started this process, with the settings in its environment. Without a
    /// launcher, the process is a job of one.
    ///
    /// # Errors
    ///
    /// Those of [`Settings::from_env`] and [`Node::open`], and [`Launcher`](ErrorKind::Launcher).
    pub fn join() -> Result<Self> {
        Self::join_with(&Settings::from_env()?)
    }

    /// As [`Self::join`], with the given settings.
    ///
    /// # Errors
    ///
    /// As for [`Self::join`].
    pub fn join_with(settings: &Settings) -> Result<Self> {
        let node = Node::open(settings)?;
        Self::assemble(node, launcher::detect(LAUNCHER_TIMEOUT)?)
    }

    pub(crate) fn assemble(node: Node, mut launcher: Box<dyn Launcher>) -> Result<Self> {
        launcher.put("id", &node.id().to_bits().to_le_bytes())?;
        launcher.fence()?;
        let size = launcher.size();
        let process_of = |rank| {
            let bytes = launcher.get(rank, "id")?.try_into();
            let bytes =
                bytes.map_err(|_| error!(Launcher, "the launcher gave a malformed id for rank {rank}"))?;
            Ok(ProcessId::from_bits(u64::from_le_bytes(bytes)))
        };
        let processes = (0..size).map(process_of).collect::<Result<_>>()?;
        let (rank, launcher) = (Rank(launcher.rank()), Mutex::new(launcher));
        Ok(Self(Arc::new(Inner { trades: 0.into(), node, rank, processes, launcher })))
    }

    /// This process's rank.
    pub fn rank(&self) -> Rank {
        self.0.rank
    }

    /// How many ranks there are.
    pub fn size(&self) -> u32 {
        self.0.processes.len() as u32
    }

    /// Each rank's process id.
    pub fn processes(&self) -> &[ProcessId] {
        &self.0.processes
    }

    /// This process's node.
    pub fn node(&self) -> &Node {
        &self.0.node
    }

    /// The matching, logical interface, with the job's ranks as its map.
    ///
    /// # Errors
    ///
    /// As for [`Node::interface`].
    pub fn interface(&self) -> Result<Interface> {
        let interface = self.0.node.interface(InterfaceKind::MatchingLogical, Limits::default())?;
        interface.set_map(Arc::clone(&self.0.processes))?;
        Ok(interface)
    }

    /// Waits until every rank has called it.
    ///
    /// # Errors
    ///
    /// If a rank has failed.
    pub fn barrier(&self) -> Result<()> {
        Ok(self.0.launcher.lock().unwrap_or_else(PoisonError::into_inner).fence()?)
    }

    pub(crate) fn trade(&self, ranks: &[Rank], value: &[u8]) -> Result<Vec<Vec<u8>>> {
        let key = format!("t{}", self.0.trades.fetch_add(1, std::sync::atomic::Ordering::Relaxed));
        let mut launcher = self.0.launcher.lock().unwrap_or_else(PoisonError::into_inner);
        launcher.put(&key, value)?;
        launcher.fence()?;
        ranks.iter().map(|rank| Ok(launcher.get(rank.0, &key)?)).collect()
    }

    /// Ends the whole job with `status`, after printing `message`.
    pub fn abort(&self, status: i32, message: &str) -> ! {
        self.0.launcher.lock().unwrap_or_else(PoisonError::into_inner).abort(status, message);
        std::process::exit(status)
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if !std::thread::panicking() && !self.node.runner().is_inherited() {
            let _ = self.launcher.get_mut().unwrap_or_else(PoisonError::into_inner).finalize();
        }
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Job(rank {} of {})", self.rank(), self.size())
    }
}

impl From<LauncherError> for Error {
    fn from(cause: LauncherError) -> Self {
        Self::new(ErrorKind::Launcher, cause)
    }
}
