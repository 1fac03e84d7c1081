//! One-way channels between registered buffers: the protocol of the NCCL plugin. It serves the
//! project's own crates, and is not a stable interface.
//!
//! ```text
//! sender                                          receiver
//!   Connect(listener) ──────────────────────────▶   waits there to be accepted
//!   ◀──────────────────────────────────── Accept
//!   ◀─── Ready(up to 8 × address, key, length, tag)   a receive is posted
//!   ═══ RDMA write ═════════════════════════════▶   a send takes the oldest receive's part of its tag
//!   Sent(part, length) ─────────────────────────▶   the receive ends with its last part
//!   ◀───────────────────────────────────── Close
//!   Close ──────────────────────────────────────▶   nothing more is written
//! ```
//!
//! - Payloads move by RDMA write at every size. The CPU never touches a user's foreign memory.
//!   Over TCP, which takes only host memory, `Sent` is a data message that carries the payload.
//! - Nothing blocks but dropping. `None` means "try again".
//! - A large send is cut into pieces, each on a queue pair of its own. Queue pairs are not ordered against each
//!   other, so `Sent` follows each piece, `Close` goes on every queue pair, and the receiver counts the copies.
//! - All channels to a peer share its queue pairs, which a write under a revoked key would kill. So
//!   receives are withdrawn, and the sender has agreed, before their memory is let go.

#![forbid(unsafe_code)]

mod adapters;
mod ends;
mod memory;
mod receiving;
mod registry;
mod sending;
mod switch;
mod wire;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

pub use self::adapters::{Adapter, adapters};
pub use self::ends::{Receiver, Request, Sender};
pub use self::memory::{Memory, Span};
use self::registry::Registry;
use self::switch::Switch;
pub use self::wire::Handle;
pub use crate::connection::Placement;
use crate::inspect::Topic;
use crate::node::Core;
use crate::{FabricKind, Node, ProcessId, ProgressMode, Result, Settings};

/// The most buffers in one receive.
pub const MAX_PARTS: usize = 8;

/// The most receives and flushes that a [`Receiver`] has in flight.
pub const MAX_RECEIVES: usize = 32;

/// The most sends that a [`Sender`] has in flight.
pub const MAX_SENDS: usize = MAX_RECEIVES * MAX_PARTS;

/// Names a listener, one end of a channel, or registered memory, among those of its endpoint.
type Id = u64;

/// A node that carries channels. Clones share it, and so does all that is made from it.
#[derive(Clone)]
pub struct Endpoint {
    node: Node,
    /// Registering is slow, so it has a lock apart from the worker's.
    registry: Arc<Mutex<Registry>>,
}

impl Endpoint {
    /// Opens a node that reaches every peer through the adapter, or over TCP if that was asked for, and that has
    /// a helper thread to answer a peer which is closing.
    ///
    /// # Errors
    ///
    /// As for [`Node::open`].
    pub fn open(settings: &Settings) -> Result<Self> {
        let mut settings = settings.clone();
        if settings.fabric != Some(FabricKind::Tcp) {
            settings.fabric = Some(FabricKind::Verbs);
        }
        if settings.progress == ProgressMode::Manual {
            settings.progress = ProgressMode::Auto;
        }
        let endpoint = Self { node: Node::open(&settings)?, registry: Arc::default() };
        endpoint.node.runner().lock().install(Switch::default());
        // Ids start from the clock, so that a dead process's handle opens nothing of its port's next owner.
        endpoint.with(|switch, core| switch.last_id = core.now().as_nanos() as u64);
        Ok(endpoint)
    }

    /// Its node.
    pub fn node(&self) -> &Node {
        &self.node
    }

    /// Whether this is a forked child's copy, on which every call fails.
    pub fn is_inherited(&self) -> bool {
        self.node.runner().is_inherited()
    }

    /// How many queue pairs a large send to another endpoint would use now.
    pub fn queue_pairs_to(&self, id: ProcessId) -> usize {
        self.with(|_, core| {
            let peer = core.connections().peer(id);
            core.connections().with_lanes(peer).count()
        })
    }

    fn is_over_tcp(&self) -> bool {
        self.node.settings().fabric == Some(FabricKind::Tcp)
    }

    /// Starts listening.
    pub fn listen(&self) -> Listener {
        Listener { endpoint: self.clone(), id: self.with(|switch, _| switch.listen()) }
    }

    /// Starts or continues connecting to a listener.
    ///
    /// # Errors
    ///
    /// [`PeerFailed`](crate::ErrorKind::PeerFailed) if the listener or its process is gone.
    pub fn connect(&self, handle: Handle) -> Result<Option<Sender>> {
        let id = self.poll(|switch, core| switch.connect(core, handle).transpose())?;
        Ok(id.map(|id| Sender { endpoint: self.clone(), id }))
    }

    /// Runs `call`, and sends what it has written behind one doorbell.
    fn with<T>(&self, call: impl FnOnce(&mut Switch, &mut Core) -> T) -> T {
        let mut worker = self.node.runner().lock();
        let (switch, core) = worker.handler::<Switch>();
        core.active.connections.start_bundle();
        let value = call(switch, core);
        core.active.connections.end_bundle();
        value
    }

    fn try_with<T>(&self, call: impl FnOnce(&mut Switch, &mut Core) -> Result<T>) -> Result<T> {
        self.node.runner().check_owner()?;
        self.with(call)
    }

    /// Asks `ready`, and again after one poll.
    fn poll<T>(&self, ready: impl FnMut(&mut Switch, &mut Core) -> Option<Result<T>>) -> Result<Option<T>> {
        self.wait(Some(Duration::ZERO), ready)?.transpose()
    }

    fn wait<T>(
        &self,
        timeout: Option<Duration>,
        mut ready: impl FnMut(&mut Switch, &mut Core) -> Option<T>,
    ) -> Result<Option<T>> {
        self.node.runner().wait_on(
            || Topic::Other("a step on an NCCL channel"),
            timeout,
            |worker| {
                let (switch, core) = worker.handler::<Switch>();
                ready(switch, core)
            },
        )
    }

    /// Waits until neither adapter will touch the memory of these channels' requests; with
    /// `memory`, of those that name it.
    fn settle(&self, channels: &[Id], memory: Option<Id>) {
        // NCCL closes in order to get away from a stuck peer, so this wait must end. A sender that has not
        // agreed by then might write later, into memory that has a new use, and so loses its queue pair.
        let _ = self.wait(Some(self.node.settings().timeout), |switch, _| {
            channels.iter().all(|id| !switch.waits_for_peer(*id, memory)).then_some(())
        });
        self.with(|switch, core| channels.iter().for_each(|id| switch.cut_off(core, *id, memory)));
        // The adapter ends its own work one way or another.
        let _ = self.wait(None, |switch, core| {
            channels.iter().all(|id| !switch.is_working(core, *id, memory)).then_some(())
        });
    }

    /// Closes either end of a channel.
    fn close(&self, id: Id) {
        if !self.is_inherited() {
            self.with(|switch, core| switch.shut(core, id, "this end was closed"));
            self.settle(&[id], None);
            self.with(|switch, _| switch.forget(id));
        }
    }
}

/// Takes senders' connections. Dropping it closes those that were not accepted.
pub struct Listener {
    endpoint: Endpoint,
    id: Id,
}

impl Listener {
    /// What a sender needs to connect. It holds no secret.
    pub fn handle(&self) -> Handle {
        Handle { process: self.endpoint.node.id(), listener: self.id }
    }

    /// The next connection, if there is one.
    ///
    /// # Errors
    ///
    /// [`Aborted`](crate::ErrorKind::Aborted) if the node was.
    pub fn accept(&self) -> Result<Option<Receiver>> {
        let id = self.endpoint.poll(|switch, _| switch.accept(self.id).map(Ok))?;
        Ok(id.map(|id| Receiver { endpoint: self.endpoint.clone(), id }))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if !self.endpoint.is_inherited() {
            self.endpoint.with(|switch, core| switch.stop_listening(core, self.id));
        }
    }
}
