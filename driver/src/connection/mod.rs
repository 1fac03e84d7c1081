//! Connections: who a worker's peers are, how a link to one is made, and how it ends.
//!
//! The first use of a [`Peer`] calls it over a side channel, where both ends prove the secret ([`contact`])
//! and trade the halves of a link ([`connect`]), on ports that reach each other ([`rails`], [`routes`], [`proving`]).
//! The side channel then stays open, because an idle link never
//! reports a dead peer. [`failure`] ends a connection, and tells the layer above by a [`ConnectionEvent`].
//! A queue pair that fails is replaced ([`mending`]), and so is a side channel that falls silent ([`resuming`]).
//! [`one_sided`] work uses a connection's queue pair, and needs no processor at the peer.

mod alarms;
mod alias;
mod connect;
pub(crate) mod contact;
mod device;
mod dialling;
mod explain;
mod failure;
mod handover;
mod id;
mod lanes;
mod mending;
mod neighbours;
mod one_sided;
mod open;
mod peer;
mod proving;
mod rails;
mod resting;
mod resuming;
mod routes;
mod strangers;
mod streams;
mod stripes;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

pub(crate) use self::alarms::{Alarms, Woken};
use self::connect::Call;
pub(crate) use self::contact::contact_address;
use self::contact::{ConnectionManager, Line, Secrets};
pub(crate) use self::device::FlushTicket;
use self::device::Flushes;
pub use self::device::Placement;
pub use self::id::{ProcessId, Rank};
pub(crate) use self::one_sided::Ticket;
use self::peer::Peers;
pub(crate) use self::rails::Rails;
pub(crate) use self::resting::Rest;
pub(crate) use self::stripes::Path;
pub(crate) use crate::transport::Peer;
use crate::transport::rc::{Adapter, Rail};
use crate::transport::{Bell, LinkEvent, Read, Shape, Transports};

/// What the layer above must hear of.
pub(crate) enum ConnectionEvent {
    /// The link to a peer is up. It is [held](Connections::hold) until the layer above releases it.
    Connected(Peer),
    /// An idle connection has been closed, and is made again on use.
    Rested(Peer),
    /// The link to a peer has been replaced. It is held too.
    Mended(Peer),
    /// A read has ended, and says whether its data has come.
    ReadEnded(Read, bool),
    Revoked(crate::memory::Exposed),
    /// The peer is gone, and all its reads have ended. [`Connections::failure`] says why. It may come twice.
    Lost(Peer),
    /// Something has come that a thread may be waiting for.
    Parcel,
}

/// One worker's connections.
pub(crate) struct Connections {
    /// Declared first, so that peers lose their access to memory before it is released.
    pub transports: Transports,
    pub rails: Arc<Rails>,
    /// Queue pairs that have yet to carry their first request.
    proofs: Vec<proving::Proof>,
    /// The pairs of ports, by name, that failed when they were last tried.
    distrusted: FxHashSet<String>,
    expects_several_rails: bool,
    peers: Peers,
    by_id: FxHashMap<ProcessId, Peer>,
    events: VecDeque<ConnectionEvent>,
    /// The peer of the [`ConnectionEvent::Lost`] that the layer above is in the middle of. It may not come back yet.
    pub reporting_loss: Option<Peer>,
    /// Peers that are gone, but whose last frames have yet to be read.
    parting: Vec<Peer>,
    bundles: u32,
    manager: Box<dyn ConnectionManager>,
    secrets: Secrets,
    calls: BTreeMap<Line, Call>,
    /// Callers that have proved nothing yet, oldest first.
    strangers: VecDeque<strangers::Stranger>,
    /// Lines that we have dialled, and that will be links over TCP.
    streams: FxHashMap<Line, streams::Stream>,
    redials: Vec<(Duration, Peer)>,
    /// The same for links over TCP, each with its side channel.
    streams_due: Vec<(Duration, Line, Peer)>,
    handovers: handover::Handovers,
    /// Our bell, if peers of this host are reached through shared memory.
    neighbourhood: Option<Bell>,
    /// Our bell, if this node reaches itself through shared memory.
    own_bell: Option<Bell>,
    /// This node as reached through the adapter, if it also reaches itself through shared memory.
    loopback: Option<Peer>,
    /// What neighbours have handed over, until it is taken.
    parcels: Vec<neighbours::Parcel>,
    /// Peers that were called, and whose hosts said that nobody was there.
    absent: FxHashSet<ProcessId>,
    flushes: Flushes,
    timeout: Duration,
    /// How long a peer that no path reaches is waited for.
    outage: Duration,
    /// Whether a first call waits so long too: a link has reached another host, or a job has been wired up.
    /// Before that, silence is more likely a wrong address or a firewall.
    pub trusts_network: bool,
    /// The peers and lanes whose queue pairs are being made or replaced, and the peers whose lines are.
    mending: Vec<Peer>,
    silent: Vec<Peer>,
    last_mended: Duration,
    /// Beyond so many connections idle ones are closed, from the peer with this number on.
    most_connections: usize,
    hand: u32,
    /// Whether it has said goodbye, and connects to nobody any more.
    is_closed: bool,
}

impl Connections {
    pub(crate) fn id(&self) -> ProcessId {
        self.manager.id()
    }

    /// The time since some fixed moment. It is virtual on the simulator.
    pub(crate) fn now(&self) -> Duration {
        self.manager.now()
    }

    /// How long a peer may be silent.
    pub(crate) fn timeout(&self) -> Duration {
        self.timeout
    }

    /// The adapter of the direct rail, if there is any.
    pub(crate) fn adapter(&self) -> Option<&Arc<Adapter>> {
        self.rails.adapters.first()
    }

    /// The adapter that a peer's link is on, if it is a queue pair.
    pub(crate) fn adapter_towards(&self, peer: Peer) -> Option<&Arc<Adapter>> {
        self.rails.adapters.get(usize::from(self.link(peer)?.rail()?))
    }

    pub(crate) fn rail(&self) -> Option<&Rail> {
        self.adapter().map(|adapter| &adapter.rail)
    }

    /// Bytes of memory that are pinned.
    pub(crate) fn pinned(&self) -> usize {
        self.transports.rails().iter().map(|rc| rc.pinned()).sum()
    }

    /// Lets `fill` write a frame in place, if the peer's link is up, is not held, and has room.
    #[inline(always)]
    pub(crate) fn try_send(&mut self, peer: Peer, shape: Shape, fill: impl FnOnce(&mut [u8])) -> bool {
        self.transports.try_send(&self.peers[peer].clear_link, shape, fill)
    }

    /// Makes [`Self::try_send`] fail, so that nothing overtakes the frames that wait for room.
    pub(crate) fn hold(&mut self, peer: Peer) {
        self.peers[peer].clear_link = None;
    }

    /// Undoes [`Self::hold`], and says whether the link is up.
    pub(crate) fn release(&mut self, peer: Peer) -> bool {
        let state = &mut self.peers[peer];
        state.clear_link =
            state.link.filter(|_| matches!(state.stage, peer::Stage::Up) && state.rest == Rest::Awake);
        state.clear_link.is_some()
    }

    /// Lets frames wait to be packed together, until the matching [`Self::end_bundle`] or the next poll.
    pub(crate) fn start_bundle(&mut self) {
        self.bundles += 1;
        self.transports.set_bundling(true);
    }

    pub(crate) fn end_bundle(&mut self) {
        self.bundles -= 1;
        if self.bundles == 0 {
            self.transports.set_bundling(false);
            self.transports.flush();
        }
    }

    /// Whether there may be work, here or in a layer above, that no arriving frame would prompt.
    #[inline(always)]
    pub(crate) fn has_pending_work(&self) -> bool {
        self.transports.events.is_pending
    }

    #[inline]
    pub(crate) fn mark_pending(&mut self) {
        self.transports.events.is_pending = true;
    }

    /// Does this layer's pending work. The flag stays set only if there is more, so the layers above
    /// set it again for theirs.
    pub(crate) fn do_pending_work(&mut self) {
        // A timer counts, for the helper thread may not know of it.
        self.transports.events.is_pending = !self.redials.is_empty()
            || !self.streams_due.is_empty()
            || self.handovers.due.is_some()
            || !self.proofs.is_empty();
        self.check_proofs();
        if !(self.mending.is_empty() && self.silent.is_empty()) {
            self.advance_mends();
            self.mark_pending();
        }
        self.finish_partings();
        self.advance_flushes();
    }

    pub(crate) fn next_event(&mut self) -> Option<ConnectionEvent> {
        self.take_link_events();
        self.events.pop_front()
    }

    fn take_link_events(&mut self) {
        while let Some(event) = self.transports.events.queue.pop_front() {
            match event {
                LinkEvent::ReadEnded(read, has_come) => self.tell(ConnectionEvent::ReadEnded(read, has_come)),
                LinkEvent::Revoked(memory) => self.tell(ConnectionEvent::Revoked(memory)),
                LinkEvent::Down(peer, cause) | LinkEvent::Broken(peer, cause)
                    if self.fail_proof(peer, &cause) => {}
                LinkEvent::Down(peer, cause) => self.on_link_down(peer, cause),
                LinkEvent::Broken(peer, cause) => self.lose(peer, &cause),
            }
        }
    }

    /// Whether the layer above has heard of all that has happened.
    pub(crate) fn is_settled(&self) -> bool {
        self.events.is_empty() && self.transports.events.queue.is_empty() && self.reporting_loss.is_none()
    }

    /// Whether it has heard all that concerns the lost connection to `peer`, so that another may be made.
    fn has_reported_loss(&self, peer: Peer) -> bool {
        let is_its_own = |event: &LinkEvent| matches!(*event, LinkEvent::Down(it, _) | LinkEvent::Broken(it, _) if self.owner_of(it) == peer);
        self.reporting_loss != Some(peer)
            && !self.events.iter().any(|event| matches!(*event, ConnectionEvent::Lost(it) if it == peer))
            && !self.transports.events.queue.iter().any(is_its_own)
    }

    pub(crate) fn tell(&mut self, event: ConnectionEvent) {
        self.events.push_back(event);
        self.mark_pending();
    }
}
