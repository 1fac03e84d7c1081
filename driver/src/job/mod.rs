//! A job: ranks that a launcher has started together, and the radix tree that joins them.
//!
//! A rank asks the [`launcher`] only for its neighbours in the tree. Their ids roll up to the root
//! in [`wireup`], and the map comes down as the first [`bulletin`]. From then on the [`relay`]
//! carries bulletins from any rank to all: users' [`broadcast`]s, news of a death, and an abort.
//! It routes around [`contacts`] that are gone, so none has to stay for the others' sake.

#![deny(unsafe_code)]

mod broadcast;
mod bulletin;
mod contacts;
mod delivery;
mod explain;
#[cfg(feature = "sim")]
pub(crate) mod fuzz;
pub(crate) mod launcher;
pub(crate) mod pending;
mod relay;
#[cfg(all(test, feature = "sim"))]
mod tests;
mod watch;
mod wireup;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;

pub use self::broadcast::Broadcast;
use self::bulletin::{Bulletin, Subject};
use self::launcher::{Launcher, LauncherError};
pub use self::pending::Pending;
use self::relay::Relay;
use crate::inspect::Topic;
use crate::portals::{Interface, InterfaceKind, Limits};
use crate::{Error, ErrorKind, Node, ProcessId, Rank, Result};

/// How long the launcher may take over one call. A fence waits for the slowest rank to start.
pub(crate) const LAUNCHER_TIMEOUT: Duration = Duration::from_secs(600);

/// How long a rank that leaves or aborts waits for bulletins that others could carry in its place.
const COURTESY: Duration = Duration::from_secs(1);

/// This process's place among the ranks that were started with it. Clones share it.
///
/// The rank leaves the job when the last clone is dropped, those in groups and requests included.
/// That waits for its own broadcasts to arrive, and not for the other ranks' programs. Collectives
/// that it has yet to do its part of then fail. [`Self::close`] does the same, and reports lost data.
///
/// ```
/// let job = portcullis::Job::join()?;
/// println!("rank {} of {}", job.rank(), job.size());
/// job.barrier()?;
/// # Ok::<(), portcullis::Error>(())
/// ```
#[derive(Clone)]
pub struct Job(Arc<Inner>);

struct Inner {
    node: Node,
    rank: Rank,
    processes: Arc<[ProcessId]>,
    launcher: Mutex<Box<dyn Launcher>>,
    has_left: AtomicBool,
}

impl Job {
    pub(crate) fn wire_up(node: Node, mut launcher: Box<dyn Launcher>) -> Result<Self> {
        let processes = wireup::run(&node, &mut *launcher)?;
        node.runner().lock().core.connections().trusts_network = true;
        let (rank, launcher) = (Rank(launcher.rank()), Mutex::new(launcher));
        Ok(Self(Arc::new(Inner { node, rank, processes, launcher, has_left: false.into() })))
    }

    /// This process's rank.
    #[inline]
    pub fn rank(&self) -> Rank {
        self.0.rank
    }

    /// How many ranks there are.
    #[inline]
    pub fn size(&self) -> u32 {
        self.0.processes.len() as u32
    }

    /// Each rank's process id. Ranks whose ids have the same [`host`](ProcessId::host) share one.
    pub fn processes(&self) -> &[ProcessId] {
        &self.0.processes
    }

    pub(crate) fn shared_processes(&self) -> Arc<[ProcessId]> {
        Arc::clone(&self.0.processes)
    }

    /// This process's node.
    #[inline]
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
        interface.set_map(self.shared_processes())?;
        Ok(interface)
    }

    /// Leaves the job, for all clones, and [closes](Node::close) the node. It waits until what this
    /// rank has sent is delivered, and for no other rank to close.
    ///
    /// ```
    /// let job = portcullis::Job::join()?;
    /// // The program.
    /// job.close()?;
    /// # Ok::<(), portcullis::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`Node::close`].
    pub fn close(&self) -> Result<()> {
        self.0.node.runner().check_owner()?;
        self.0.leave();
        self.0.node.close()
    }

    /// Ends the whole job with `status`, after printing `message`.
    ///
    /// Every wait of every other rank fails with [`Aborted`](ErrorKind::Aborted), and then the
    /// launcher is asked to end them. A forked child of a rank ends only itself.
    pub fn abort(&self, status: i32, message: &str) -> ! {
        let runner = self.0.node.runner();
        if runner.is_inherited() {
            eprintln!("portcullis: a forked child of rank {} aborts: {message}", self.rank());
            std::process::exit(status);
        }
        if let Ok(bulletin) = Bulletin::encode(Subject::Abort, status as u32, message.as_bytes()) {
            let id = runner.lock().with(|relay: &mut Relay, core| relay.publish(core, bulletin));
            let _ = runner.wait(Some(COURTESY), |worker| worker.with(|relay: &mut Relay, _| relay.claim(id)));
        }
        self.0.node.abort();
        self.0.launcher.lock().abort(status, message);
        std::process::exit(status)
    }
}

impl Inner {
    fn leave(&self) {
        if self.has_left.swap(true, Relaxed) {
            return;
        }
        let runner = self.node.runner();
        let linger = |timeout, is_done: fn(&Relay) -> bool| {
            runner.wait_on(
                || Topic::Other("broadcasts to be passed on, before it leaves the job"),
                timeout,
                |worker| worker.with(|relay: &mut Relay, _| is_done(relay).then_some(())),
            )
        };
        let _ = linger(None, Relay::has_published_all);
        let _ = linger(Some(COURTESY), Relay::is_idle);
        let abort = runner.lock().with(|relay: &mut Relay, core| {
            relay.leave(core);
            relay.inbox.abort.take()
        });
        let mut launcher = self.launcher.lock();
        match abort {
            // This process may exit before the one that aborted, and must not set the job's status.
            Some((status, cause)) => launcher.abort(status, &cause.to_string()),
            None => drop(launcher.finalize()),
        }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if !std::thread::panicking() && !self.node.runner().is_inherited() {
            self.leave();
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
