//! Everything that one interface holds.

use std::collections::VecDeque;
use std::time::Duration;

use super::Limits;
use super::address::Map;
use super::claims::Kept;
use super::counter::CounterState;
use super::descriptor::Bound;
use super::entry::Listed;
use super::event_queue::EventQueueState;
use super::futility::Senders;
use super::initiator::{Awaited, Transit};
use super::matching::Unexpected;
use super::portal::PortalState;
use super::table::{Table, Tag};
use super::trigger::Deferred;
use crate::active::HandlerId;
use crate::connection::{Connections, Peer};
use crate::node::{Core, Words};

/// The four interfaces that a node can have. An operation reaches only the target's interface of the same kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum InterfaceKind {
    /// Entries match on bits and source. Peers are ranks in a map.
    MatchingLogical = 0,
    /// Entries match on bits and source. Peers are process ids.
    MatchingPhysical = 1,
    /// The first entry of a list takes everything. Peers are ranks in a map.
    ListLogical = 2,
    /// The first entry of a list takes everything. Peers are process ids.
    ListPhysical = 3,
}

impl InterfaceKind {
    /// Whether entries match on bits and source.
    #[inline]
    pub fn is_matching(self) -> bool {
        matches!(self, Self::MatchingLogical | Self::MatchingPhysical)
    }

    /// Whether peers are named by rank.
    #[inline]
    pub fn is_logical(self) -> bool {
        matches!(self, Self::MatchingLogical | Self::ListLogical)
    }
}

/// How many incoming operations an interface has refused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Refusals {
    /// Those that matched nothing, or found their portal closed or disabled.
    pub dropped: u64,
    /// Those from a user that the entry does not admit.
    pub permission_violations: u64,
    /// Those of a kind that the entry does not take.
    pub operation_violations: u64,
}

pub(crate) struct State {
    /// The handler that it belongs to, here and at its peers.
    pub(super) handler: HandlerId,
    pub(super) kind: InterfaceKind,
    pub(super) limits: Limits,
    pub(super) status: Refusals,
    /// The latest operation that `status` counts, with its failure.
    pub(super) last_refused: Option<super::Event>,
    /// The handles that keep it open.
    pub(super) users: usize,
    /// Once it is closing, it refuses what arrives.
    pub(super) is_open: bool,
    /// Whether its last handle is being dropped.
    pub(super) is_closing: bool,
    /// Whether an event or a count has come since its handler last looked.
    pub(super) is_dirty: bool,
    /// Counters and queues that a future awaits, and that have changed since its task was last looked at.
    pub(super) changed: Vec<super::table::Id>,
    pub(super) senders: Senders,
    pub(super) map: Map,
    pub(super) portals: Vec<Option<PortalState>>,
    pub(super) entries: Table<Listed>,
    /// The latest lasting entry that unexpected headers filled before it could be linked.
    pub(super) filled_at_once: Option<super::table::Id>,
    /// Whether the first operation to a peer waits until it has been sent.
    pub(super) waits_to_connect: bool,
    /// Whether the cause of a failure goes to standard error.
    pub(super) announces_losses: bool,
    pub(super) unexpected: Table<Unexpected<Kept>>,
    pub(super) descriptors: Table<Bound>,
    pub(super) counters: Table<CounterState>,
    pub(super) event_queues: Table<EventQueueState>,
    /// Operations of ours that the target has yet to answer.
    pub(super) awaited: Table<Awaited>,
    /// The bytes of their replies that targets may have to keep copies of.
    pub(super) copied_replies: usize,
    /// Payloads that are moving.
    pub(super) transits: Table<Transit>,
    pub(super) triggers: Table<Deferred>,
    /// Triggers whose thresholds have been reached, in that order.
    pub(super) due: VecDeque<super::table::Id>,
    /// The service's work whose triggers have fired, in that order.
    pub(super) due_work: VecDeque<u64>,
    /// Room for an atomic's old values.
    pub(super) scratch: Vec<u8>,
}

impl State {
    pub(super) fn new(handler: HandlerId, kind: InterfaceKind, limits: Limits) -> Self {
        let slot = kind as u8;
        Self {
            handler,
            kind,
            limits: limits.granted(),
            status: Refusals::default(),
            last_refused: None,
            users: 1,
            is_open: true,
            is_dirty: false,
            is_closing: false,
            changed: Vec::new(),
            senders: Senders::default(),
            map: Map::default(),
            portals: Vec::new(),
            entries: Table::new(Tag::Entry, slot),
            filled_at_once: None,
            waits_to_connect: false,
            announces_losses: false,
            unexpected: Table::new(Tag::Internal, slot),
            descriptors: Table::new(Tag::Descriptor, slot),
            counters: Table::new(Tag::Counter, slot),
            event_queues: Table::new(Tag::EventQueue, slot),
            awaited: Table::new(Tag::Internal, slot),
            copied_replies: 0,
            transits: Table::new(Tag::Internal, slot),
            triggers: Table::new(Tag::Internal, slot),
            due: VecDeque::new(),
            due_work: VecDeque::new(),
            scratch: Vec::new(),
        }
    }
}

/// One interface with its worker's core: what every Portals operation is a method of. None blocks.
pub(crate) struct Portals<'a> {
    pub(super) state: &'a mut State,
    pub(crate) core: &'a mut Core,
}

impl Portals<'_> {
    /// For a call that is seldom made, and takes it by value. Its address is then never taken, and it stays in registers.
    #[inline(always)]
    pub(crate) fn reborrow(&mut self) -> Portals<'_> {
        Portals { state: self.state, core: self.core }
    }

    #[inline(always)]
    pub(crate) fn connections(&mut self) -> &mut Connections {
        self.core.connections()
    }

    /// Has this interface's handler called at `time`, unless it will be sooner.
    pub(crate) fn set_alarm(&mut self, time: Duration) {
        self.core.set_alarm(self.state.handler, time);
    }

    /// Sends a control message to this interface's handler at a peer.
    #[inline]
    pub(crate) fn send_control(&mut self, peer: Peer, words: Words, data: &[u8]) {
        self.core.send_control((peer, self.state.handler), words, data);
    }
}
