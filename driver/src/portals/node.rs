//! Opening and closing a node, and its interfaces.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::engine::Engine;
use super::futility::Senders;
use super::state::State;
use super::{Interface, InterfaceKind, Limits, exiting};
use crate::error::error;
use crate::fabric::Fabric;
use crate::inspect::{Inspection, LISTED_UNASKED, Section, Topic};
use crate::progress::threads::Threads;
use crate::progress::{Machine, Runner};
use crate::{FabricKind, ProcessId, Rank, Result, Settings};

/// One end of any number of connections: a process id, an adapter, and a helper thread.
///
/// It needs no launcher: given a peer's [`ProcessId`], a physical [`Interface`] connects on first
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

pub(super) struct Inner {
    runner: Runner<Engine>,
    id: ProcessId,
    settings: Settings,
}

impl Node {
    /// A node on this host's own adapter, sockets and threads.
    pub(crate) fn open_real(settings: &Settings) -> Result<Self> {
        let (fabric, mut alarms) = Fabric::open(settings)?;
        let (mut engine, inspection) = (Engine::new(fabric), Inspection::open(settings));
        alarms.inspectors = inspection.socket.as_ref().map(|socket| socket.descriptor());
        engine.inspection = Some(Box::new(inspection));
        let threads = engine.agenda.blocked.threads.insert(Threads::default()).clone();
        let runner = Runner::start(engine, alarms, settings.progress)?;
        threads.add_own(runner.helper_thread());
        let node = Self::new(runner, settings);
        exiting::register(&node.0);
        Ok(node)
    }

    /// Says that only `processes`, of which this node is `own`, send to its logical interfaces.
    pub(crate) fn limit_senders(&self, processes: Arc<[ProcessId]>, own: Rank) {
        self.runner().lock().agenda.senders = Senders::new(processes, own);
    }

    /// Changes what the node knows of this process's threads. A simulated one knows of none.
    pub(crate) fn with_threads(&self, change: impl FnOnce(&mut Threads)) {
        if let Some(threads) = &mut self.runner().lock().agenda.blocked.threads {
            change(threads);
        }
    }

    pub(crate) fn new(runner: Runner<Engine>, settings: &Settings) -> Self {
        let id = runner.lock().fabric.id();
        Self(Arc::new(Inner { runner, id, settings: settings.clone() }))
    }

    #[inline]
    pub(crate) fn runner(&self) -> &Runner<Engine> {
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

    /// The adapter in use, as `NAME:PORT`.
    pub fn device(&self) -> Option<String> {
        self.runner().lock().fabric.device_name()
    }

    /// The fabric that carries the connection to a peer, while there is one.
    pub fn fabric_towards(&self, peer: ProcessId) -> Option<FabricKind> {
        let fabric = &mut self.runner().lock().fabric;
        let peer = fabric.peer(peer);
        fabric.kind_towards(peer)
    }

    /// How many bytes of buffers it has pinned, its own and users'.
    #[doc(hidden)]
    pub fn pinned_bytes(&self) -> usize {
        self.runner().lock().fabric.pinned()
    }

    /// A line for a person on each thread that has long been waiting.
    #[doc(hidden)]
    pub fn waits(&self) -> Vec<String> {
        self.runner().lock().report(LISTED_UNASKED).lines(Section::Waits).collect()
    }

    /// Opens the interface of this kind. If it is open already, it is shared, and keeps its limits.
    ///
    /// # Errors
    ///
    /// [`Aborted`](crate::ErrorKind::Aborted) if the node is aborted while its predecessor is closing;
    /// [`Closed`](crate::ErrorKind::Closed).
    pub fn interface(&self, kind: InterfaceKind, limits: Limits) -> Result<Interface> {
        self.runner().enter()?.fabric.check_open()?;
        self.runner().wait(None, |engine| {
            match &mut engine.states[kind as usize] {
                Some(closing) if closing.users == 0 => return None,
                Some(open) => open.users += 1,
                vacant => *vacant = Some(Box::new(State::new(kind as u8, kind, limits))),
            }
            Some(())
        })?;
        Ok(Interface { node: self.clone(), kind })
    }

    /// Lets go of an interface. After the last handle, nothing touches its memory any more.
    pub(super) fn release(&self, kind: InterfaceKind) {
        if self.runner().is_inherited() {
            return;
        }
        let mut engine = self.runner().lock();
        let state = engine.portals(kind).state;
        state.users -= 1;
        if state.users > 0 {
            return;
        }
        state.is_open = false;
        drop(engine);
        let topic = || Topic::Other("the transfers of an interface to end, before it closes");
        // A panic is a failure, which peers should hear of at once.
        let timeout = std::thread::panicking().then_some(Duration::ZERO);
        let _ = self
            .runner()
            .wait_on(topic, timeout, |engine| (engine.portals(kind).state.transits.len() == 0).then_some(()));
        let mut engine = self.runner().lock();
        let Some(state) = engine.states[kind as usize].take() else { return };
        engine.news += state.news + 1;
        for (_, transit) in state.transits.iter() {
            engine.fabric.lose(transit.peer(), "a transfer with it was unfinished when our interface closed");
        }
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

    /// Ends every wait on this node, now and later, with [`Aborted`](crate::ErrorKind::Aborted).
    pub fn abort(&self) {
        self.runner().lock().agenda.aborted.get_or_insert_with(|| error!(Aborted, "the node was aborted"));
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
        let close = |engine: &mut Engine| engine.wind_down().then(|| engine.fabric.close());
        self.runner().wait_on(|| CLOSING, None, close)?;
        let mut engine = self.runner().lock();
        while engine.progress() {}
        engine.agenda.aborted = engine.fabric.check_open().err();
        engine.agenda.undelivered.take()
    }
}

const CLOSING: Topic = Topic::Other("what it has sent to be delivered, before it closes");

impl Inner {
    pub(super) fn is_usable(&self) -> bool {
        self.runner.enter().is_ok_and(|engine| engine.aborted().is_none())
    }

    /// Waits until the links have taken all that was sent.
    pub(super) fn flush(&self) {
        let topic = || Topic::Other("what it has sent to leave, before the process exits");
        let has_left = |engine: &mut Engine| {
            (engine.fabric.is_settled() && engine.fabric.unflushed().is_none()).then_some(())
        };
        if self.runner.wait_on(topic, None, has_left).is_ok() {
            warn_of_losses(&mut self.runner.lock());
        }
    }
}

fn warn_of_losses(engine: &mut Engine) {
    if let Err(cause) = engine.agenda.undelivered.take() {
        engine.warn(&cause.to_string());
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if self.runner.is_inherited() || std::thread::panicking() {
            return;
        }
        exiting::prune();
        let closed = self.runner.wait_on(|| CLOSING, None, |engine| engine.wind_down().then_some(()));
        let mut engine = self.runner.lock();
        if engine.aborted().is_none() {
            warn_of_losses(&mut engine);
        } else if closed.is_err()
            && let Some(peer) = engine.fabric.unflushed()
        {
            engine.warn(&format!("closing with messages undelivered to {}", engine.fabric.describe(peer)));
        }
        if self.settings.stats {
            let line = format!("portcullis: {} {}\n", self.id, engine.report(0).totals);
            let _ = std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes());
        }
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Node({})", self.id())
    }
}
