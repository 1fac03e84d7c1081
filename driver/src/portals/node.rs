//! Opening and closing a node, and its interfaces.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::engine::Engine;
use super::state::State;
use super::{Interface, InterfaceKind, Limits};
use crate::error::error;
use crate::fabric::Fabric;
use crate::inspect::{Inspection, LISTED_UNASKED, Section, Topic};
use crate::progress::Runner;
use crate::progress::threads::Threads;
use crate::{FabricKind, ProcessId, Result, Settings};

/// One end of any number of connections: a process id, an adapter, and a helper thread.
///
/// It needs no launcher: given a peer's [`ProcessId`], a physical [`Interface`] connects on first
/// use. Most programs get theirs from a [`Job`](crate::Job). Clones share it.
///
/// Dropping the last clone, interfaces included, waits until what was sent has left, or for
/// [`Settings::timeout`]. A forked child may drop its parent's node, and all that was made from it.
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
        Ok(Self::new(runner, settings))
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
    /// [`Aborted`](crate::ErrorKind::Aborted) if the node is aborted while its predecessor is closing.
    pub fn interface(&self, kind: InterfaceKind, limits: Limits) -> Result<Interface> {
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
        let users = &mut engine.portals(kind).state.users;
        *users -= 1;
        if *users > 0 {
            return;
        }
        drop(engine);
        let topic = || Topic::Other("the transfers of an interface to end, before it closes");
        let _ = self.runner().wait_on(topic, self.0.linger(), |engine| {
            (engine.portals(kind).state.transits.len() == 0).then_some(())
        });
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
}

impl Inner {
    /// How long closing waits. A panic is a failure, which peers should hear of at once.
    fn linger(&self) -> Option<Duration> {
        Some(if std::thread::panicking() { Duration::ZERO } else { self.settings.timeout })
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if self.runner.is_inherited() || std::thread::panicking() {
            return;
        }
        // One step, for between two the helper could send a credit, and the goodbye would be left out.
        let leave =
            |engine: &mut Engine| engine.fabric.unflushed().is_none().then(|| engine.fabric.say_goodbye());
        let topic = || Topic::Other("what it has sent to leave, before it closes");
        let has_left = matches!(self.runner.wait_on(topic, self.linger(), leave), Ok(Some(())));
        let mut engine = self.runner.lock();
        if !has_left && let Some(peer) = engine.fabric.unflushed() {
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
