//! Nodes: a worker, the threads that drive it, and the context that workers share.
//!
//! A [`Worker`] holds everything on the data path behind one lock, and [`progress`] decides which thread
//! runs it. The layers above are its [`Handler`]s. A *context* is what several workers of a process have in
//! common: the open adapter, and the registrations of memory. A public [`Node`] is one worker.

#![deny(unsafe_code)]

mod blocked;
mod closing;
mod core;
#[allow(unsafe_code, reason = "it registers a hook with the C library")]
mod exiting;
mod explain;
#[allow(unsafe_code, reason = "it finds a handler by its id, without asking its type")]
mod handler;
mod membership;
#[allow(unsafe_code, reason = "it has the lock")]
pub(crate) mod progress;
mod worker;

use std::fmt;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use portcullis_verbs::Access;

pub(crate) use self::core::Core;
pub(crate) use self::handler::{Addressed, Control, Handler, Words};
pub(crate) use self::membership::{Membership, Witness};
use self::progress::threads::Threads;
use self::progress::{Machine, Runner};
pub(crate) use self::worker::Worker;
use crate::connection::{Connections, Rails};
use crate::error::error;
use crate::inspect::{Inspection, LISTED_UNASKED, Section, Topic};
use crate::memory::Registered;
use crate::{Buffer, FabricKind, ProcessId, Result, Settings};

/// One end of any number of connections: a process id, an adapter, and a helper thread.
///
/// It needs no launcher: given a peer's [`ProcessId`], a physical [`Interface`](crate::portals::Interface) connects on first
/// use. Most programs get theirs from a [`Job`](crate::Job). Clones share it.
///
/// Dropping the last clone, interfaces included, [closes](Self::close) it, and writes any error to
/// standard error. A forked child may drop its parent's node, and all that was made from it.
/// Its calls on them fail with [`StaleHandle`](crate::ErrorKind::StaleHandle), or panic if they cannot fail.
///
/// ```
/// use portcullis::portals::*;
/// use portcullis::{Buffer, Node, Settings};
///
/// let open = || Node::open(&Settings::default())?.interface(InterfaceKind::MatchingPhysical, Limits::default());
/// let (server, client) = (open()?, open()?);
/// let portal = server.open_portal(Some(Portal(3)), None, PortalOptions::empty())?;
/// server.append(portal, MatchEntry::new(&Buffer::from_slice(b"news")?).with(EntryOptions::GET))?;
///
/// let (copy, done) = (Buffer::zeroed(4)?, client.create_counter()?);
/// let descriptor = client.bind(MemoryDescriptor::new(&copy).counting(done))?;
/// client.get(&Transfer::new(descriptor, 4, server.node().id(), Portal(3)))?;
/// client.wait_counter(done, 1, None)?;
/// assert_eq!(copy.to_vec::<u8>(), b"news");
/// # Ok::<(), portcullis::Error>(())
/// ```
#[derive(Clone)]
pub struct Node(Arc<Inner>);

struct Inner {
    runner: Runner<Worker>,
    id: ProcessId,
    settings: Settings,
    rails: Arc<Rails>,
    /// The nodes that were made from this one, and are aborted with it.
    workers: Mutex<Vec<Weak<Inner>>>,
}

impl Node {
    /// A node on this host's own adapter, sockets and threads.
    pub(crate) fn open_real(settings: &Settings) -> Result<Self> {
        Self::open_on(settings, Arc::new(Rails::open(settings)?))
    }

    /// Another node in this one's context, on any free port.
    pub(crate) fn open_beside(&self) -> Result<Self> {
        self.runner().enter()?.core.connections().check_open()?;
        let node = Self::open_on(&Settings { port: None, ..self.settings().clone() }, self.0.rails.clone())?;
        let mut ours = Threads::default();
        self.with_threads(|threads| ours = threads.clone());
        node.with_threads(|threads| threads.merge_into(&ours));
        Ok(node)
    }

    /// Has `worker` aborted when this node is.
    pub(crate) fn adopt(&self, worker: &Self) {
        let mut workers = self.0.workers.lock();
        workers.retain(|worker| worker.strong_count() > 0);
        workers.push(Arc::downgrade(&worker.0));
    }

    fn open_on(settings: &Settings, rails: Arc<Rails>) -> Result<Self> {
        let (connections, mut alarms) = Connections::open(settings, rails)?;
        let (mut worker, inspection) = (Worker::new(connections), Inspection::open(settings));
        alarms.inspectors = inspection.socket.as_ref().map(|socket| socket.descriptor());
        worker.inspection = Some(Box::new(inspection));
        let threads = worker.core.blocked.threads.insert(Threads::default()).clone();
        let runner = Runner::start(worker, alarms, settings.progress)?;
        threads.add_own(runner.helper_thread());
        let node = Self::new(runner, settings);
        exiting::register(&node.0);
        Ok(node)
    }

    /// Changes what the node knows of this process's threads. A simulated one knows of none.
    pub(crate) fn with_threads(&self, change: impl FnOnce(&mut Threads)) {
        if let Some(threads) = &mut self.runner().lock().core.blocked.threads {
            change(threads);
        }
    }

    pub(crate) fn new(runner: Runner<Worker>, settings: &Settings) -> Self {
        let mut worker = runner.lock();
        let (id, rails) = (worker.core.connections().id(), worker.core.connections().rails.clone());
        drop(worker);
        Self(Arc::new(Inner { runner, id, settings: settings.clone(), rails, workers: Mutex::default() }))
    }

    /// Registers a contiguous buffer under keys that open nothing else. Memory of another device may come with
    /// its dma-buf and its offset there. It is slow, and takes no lock of the worker.
    pub(crate) fn register(
        &self,
        buffer: &Buffer,
        access: Access,
        dma_buf: Option<(BorrowedFd<'_>, u64)>,
    ) -> Result<Registered> {
        self.runner().check_owner()?;
        let adapter =
            self.0.rails.adapters.first().ok_or_else(|| error!(Device, "no RDMA adapter is in use"))?;
        adapter.registrar.register_alone(buffer, access, dma_buf)
    }

    /// Registers a buffer for this node's own work, likewise. `None` means that it must be copied instead.
    pub(crate) fn pin(&self, buffer: &Buffer, once_from: usize) -> Option<Registered> {
        let adapter = self.0.rails.adapters.first().filter(|_| !self.runner().is_inherited())?;
        adapter.registrar.pin_for_work(buffer, once_from)
    }

    #[inline]
    pub(crate) fn runner(&self) -> &Runner<Worker> {
        &self.0.runner
    }

    /// What it was opened with.
    pub fn settings(&self) -> &Settings {
        &self.0.settings
    }

    /// What peers connect to.
    pub fn id(&self) -> ProcessId {
        self.0.id
    }

    /// The adapter that it prefers, as `NAME:PORT`.
    pub fn device(&self) -> Option<String> {
        self.runner().lock().core.connections().device_name()
    }

    /// The fabric that carries the connection to a peer, while there is one.
    pub fn fabric_towards(&self, peer: ProcessId) -> Option<FabricKind> {
        let mut worker = self.runner().lock();
        let peer = worker.core.connections().peer(peer);
        worker.core.connections().kind_towards(peer)
    }

    /// How many bytes of buffers it has pinned, its own and users'.
    #[doc(hidden)]
    pub fn pinned_bytes(&self) -> usize {
        self.runner().lock().core.connections().pinned()
    }

    /// How often users' memory has been registered in its context.
    #[doc(hidden)]
    pub fn registrations(&self) -> usize {
        self.0.rails.registrations()
    }

    /// A line for a person on each thread that has long been waiting.
    #[doc(hidden)]
    pub fn waits(&self) -> Vec<String> {
        self.runner().lock().report(LISTED_UNASKED).lines(Section::Waits).collect()
    }

    /// Makes progress once. Only [`ProgressMode::Manual`](crate::ProgressMode::Manual) needs this,
    /// and only while nothing is being polled or waited for.
    pub fn progress(&self) {
        let _ = self.runner().wait_on(
            || Topic::Other("anything to happen"),
            Some(Duration::ZERO),
            |_| None::<()>,
        );
    }

    /// Ends every wait on this node and its [workers](Self::worker), now and later, with [`Aborted`](crate::ErrorKind::Aborted).
    pub fn abort(&self) {
        self.runner().lock().core.abort(error!(Aborted, "the node was aborted"));
        let workers = self.0.workers.lock().clone();
        workers.iter().filter_map(Weak::upgrade).for_each(|worker| Self(worker).abort());
    }

    /// Closes the node for all its clones, interfaces and messengers, whose calls then fail with
    /// [`Closed`](crate::ErrorKind::Closed). Closing it again does nothing.
    ///
    /// It waits until all that was sent has been delivered, for as long as a slow or stopped peer takes.
    /// Messages that this node has not received are discarded, and their senders are told.
    ///
    /// # Errors
    ///
    /// If data was lost, and no other call has said so: [`PeerFailed`](crate::ErrorKind::PeerFailed) if its
    /// receiver died or left, and [`Closed`](crate::ErrorKind::Closed) if a message was left unreceived
    /// here. [`Aborted`](crate::ErrorKind::Aborted) if the wait is.
    pub fn close(&self) -> Result<()> {
        let close = |worker: &mut Worker| worker.wind_down().then(|| worker.core.connections().close());
        self.runner().wait_on(|| CLOSING, None, close)?;
        let mut worker = self.runner().lock();
        while worker.progress() {}
        worker.core.aborted = worker.core.connections().check_open().err();
        worker.core.mark_ready();
        worker.core.undelivered.take()
    }
}

impl Settings {
    /// Has nodes listen on the address that `node` does.
    #[doc(hidden)]
    pub fn listen_beside(&mut self, node: &Node) {
        (self.address, self.network) = (None, Some(crate::settings::Network::Address(node.id().address())));
    }
}

const CLOSING: Topic = Topic::Other("what it has sent to be delivered, before it closes");

impl Inner {
    /// Says whether it can be flushed. All nodes hear of the exit before any is, since one may wait for another.
    fn start_exit(&self) -> bool {
        let worker = self.runner.enter().ok().filter(|worker| worker.aborted().is_none());
        worker.map(|mut worker| worker.prepare_to_exit()).is_some()
    }

    /// Waits until the links have taken all that was sent, or for one `turn`, and says whether the wait is over.
    fn flush(&self, turn: Option<Duration>) -> bool {
        let topic = || Topic::Other("what it has sent to leave, before the process exits");
        let has_left = |worker: &mut Worker| worker.prepare_to_exit().then_some(());
        self.runner.lock().poll();
        let waited = self.runner.wait_on(topic, turn, has_left);
        if let Ok(Some(())) = waited {
            warn_of_losses(&mut self.runner.lock());
        }
        !matches!(waited, Ok(None))
    }
}

fn warn_of_losses(worker: &mut Worker) {
    if let Err(cause) = worker.core.undelivered.take() {
        worker.warn(&cause.to_string());
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if self.runner.is_inherited() || std::thread::panicking() {
            return;
        }
        exiting::prune();
        let closed = self.runner.wait_on(|| CLOSING, None, |worker| worker.wind_down().then_some(()));
        let mut worker = self.runner.lock();
        if worker.aborted().is_none() {
            warn_of_losses(&mut worker);
        } else if closed.is_err()
            && let Some(peer) = worker.core.active.unflushed()
        {
            worker
                .warn(&format!("closing with messages undelivered to {}", worker.core.active.describe(peer)));
        }
        if self.settings.stats {
            let line = format!("portcullis: {} {}\n", self.id, worker.report(0).totals);
            let _ = std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes());
        }
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Node({})", self.id())
    }
}
