//! Moves bytes between processes, and knows nothing of what they mean.
//!
//! The layer above [sends](Fabric::send) a [`Header`] and a payload to a [`Peer`], and pulls
//! [`Notice`]s out with [`Fabric::next`]. The fabric guarantees that:
//!
//! - Headers arrive once, and in the order in which they were sent to that peer.
//! - A payload is placed where the receiver says, after it has seen the header. Copied payloads
//!   land before the next header is shown; only [offered](Handling::MayOffer) ones may land later.
//! - Sending never blocks and never fails at the call. What finds no room waits in a backlog.
//! - Every [`Token`] comes back exactly once, even if the peer is lost.
//!
//! [`contact`] opens a connection on first use. It then runs over [`shared`] memory or the
//! adapter's [`queues`], which [`links`] puts behind one face. [`frame`] has the wire format.
//! [`one_sided`] work uses the same queue pairs, and needs no CPU at the peer.

mod alarms;
mod connect;
pub(crate) mod contact;
mod device;
mod dialling;
mod explain;
mod failure;
mod frame;
mod handover;
mod id;
mod inbound;
mod links;
mod memory;
mod neighbours;
mod one_sided;
mod open;
mod outbound;
mod peer;
mod queues;
mod shared;
mod strangers;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};
use slab::Slab;

pub(crate) use self::alarms::{Alarms, Bell, Woken};
use self::connect::Call;
use self::contact::{Line, Secrets, Switchboard};
pub(crate) use self::device::FlushTicket;
use self::device::Flushes;
pub use self::device::Placement;
pub(crate) use self::frame::{Header, WHOLE_PAYLOAD};
pub use self::id::ProcessId;
use self::inbound::Incoming;
use self::links::Links;
pub use self::memory::Buffer;
pub(crate) use self::memory::Registered;
pub(crate) use self::one_sided::{Local, Ticket, Work};
pub(crate) use self::outbound::Handling;
use self::outbound::Offered;
pub(crate) use self::peer::Peer;
use self::peer::Peers;
pub(crate) use self::queues::Rail;

/// The layer above's name for a payload on its way.
pub(crate) type Token = u64;

/// What the fabric has to tell the layer above.
pub(crate) enum Notice {
    /// A message has arrived, with its [`Fabric::header`]. If [`Fabric::payload`] does not have its `length` bytes, then
    /// [`Fabric::land`] must be told where they go.
    Arrived { peer: Peer, length: usize },
    /// The fabric is done with a payload that it was sending or landing, and says whether all went well.
    Done(Token, bool),
    /// Some [`Ticket`] may have got its outcome, a connection is up, or a parcel has come.
    Worked,
    /// The peer is gone, and its tokens have all come back. [`Fabric::failure`] says why.
    Lost(Peer),
}

/// What a node has moved since it was opened.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Totals {
    pub messages_sent: u64,
    pub bytes_sent: u64,
    pub messages_received: u64,
    pub bytes_received: u64,
}

/// One process's connections.
pub(crate) struct Fabric {
    /// Declared first, so that peers lose their access to memory before it is released.
    links: Links,
    peers: Peers,
    by_id: FxHashMap<ProcessId, Peer>,
    notices: VecDeque<Notice>,
    /// The payload of the latest arrival.
    incoming: Incoming,
    offers: Slab<Offered>,
    /// Connected peers with a backlog.
    backlogged: Vec<Peer>,
    /// Peers that are gone, but whose last frames have yet to be read.
    parting: Vec<Peer>,
    /// Whether `notices`, `backlogged`, `parting` or `redials` may have something in them.
    has_chores: bool,
    bundles: u32,
    switchboard: Box<dyn Switchboard>,
    secrets: Secrets,
    calls: BTreeMap<Line, Call>,
    /// Callers that have proved nothing yet, oldest first.
    strangers: VecDeque<strangers::Stranger>,
    redials: Vec<(Duration, Peer)>,
    handovers: handover::Handovers,
    /// Our bell, if peers of this host are reached through shared memory.
    neighbourhood: Option<Bell>,
    /// This node as reached through the adapter, if it also reaches itself through shared memory.
    loopback: Option<Peer>,
    /// What neighbours have handed over, until it is taken.
    parcels: Vec<neighbours::Parcel>,
    /// Peers that the job knows to have died, oldest first.
    condemned: Vec<(ProcessId, crate::Error)>,
    /// Peers that were called, and whose hosts said that nobody was there.
    absent: FxHashSet<ProcessId>,
    flushes: Flushes,
    patience: Duration,
    totals: Totals,
    /// Whether it has said goodbye, and connects to nobody any more.
    is_closed: bool,
}

impl Fabric {
    pub(crate) fn id(&self) -> ProcessId {
        self.switchboard.id()
    }

    /// The time since some fixed moment. It is virtual on the simulator.
    pub(crate) fn now(&self) -> Duration {
        self.switchboard.now()
    }

    pub(crate) fn totals(&self) -> Totals {
        self.totals
    }

    /// The adapter and port in use, if any.
    pub(crate) fn rail(&self) -> Option<&Rail> {
        self.links.queues.as_ref().map(|queues| &queues.rail)
    }

    /// Bytes of memory that are pinned.
    pub(crate) fn pinned(&self) -> usize {
        self.links.queues.as_ref().map_or(0, |queues| queues.pinned())
    }

    /// Holds frames for the adapter back until the matching [`Self::end_bundle`].
    pub(crate) fn start_bundle(&mut self) {
        self.bundles += 1;
        self.links.holding = true;
    }

    pub(crate) fn end_bundle(&mut self) {
        self.bundles -= 1;
        if self.bundles == 0 {
            self.flush();
        }
    }

    /// Ends a run of calls to [`Self::next`], and sends what was written meanwhile. A bundle does
    /// not hold this back: whoever waits inside one would wait for ever.
    #[inline]
    pub(crate) fn flush(&mut self) {
        self.links.flush();
        self.links.holding = self.bundles > 0;
    }

    /// Lets other peers go first, after a run of calls to [`Self::next`] that was cut short.
    #[inline]
    pub(crate) fn rotate(&mut self) {
        self.links.rotate();
    }

    /// Whether there is work that no alarm would announce.
    #[inline(always)]
    pub(crate) fn has_chores(&self) -> bool {
        self.has_chores
            || !self.links.happenings.is_empty()
            || self.links.queues.as_ref().is_some_and(|queues| queues.has_deferred())
    }

    /// Asks for an alarm when something arrives. What arrived earlier raises none, so poll afterwards.
    pub(crate) fn arm(&mut self) {
        self.links.shared.arm();
        if let Some(queues) = &mut self.links.queues {
            queues.arm(&mut self.links.happenings);
        }
    }

    /// Whether an [armed](Self::arm) fabric can still miss a frame, until a heavy barrier has run.
    pub(crate) fn needs_barrier(&self) -> bool {
        !self.links.shared.is_empty()
    }

    /// Wakes the helper thread of each peer on this host that has left our frames unread.
    pub(crate) fn nudge(&mut self) {
        self.links.shared.nudge();
    }

    #[inline]
    fn tell(&mut self, notice: Notice) {
        self.notices.push_back(notice);
        self.has_chores = true;
    }
}
