//! Everything that one interface holds.

use std::collections::VecDeque;

use std::time::Duration;

use super::Limits;
use super::address::Map;
use super::blocked::Blocked;
use super::closing::Undelivered;
use super::counter::CounterState;
use super::descriptor::Bound;
use super::direct::Direct;
use super::entry::Listed;
use super::event_queue::EventQueueState;
use super::futility::Senders;
use super::initiator::{Awaited, Transit};
use super::mailbox::Mailbox;
use super::matching::Unexpected;
use super::portal::PortalState;
use super::table::{Table, Tag};
use super::trigger::Deferred;
use crate::Error;
use crate::fabric::Fabric;
use crate::progress::Tasks;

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
    /// Its place in the engine, and so on the wire.
    pub(super) slot: u8,
    pub(super) kind: InterfaceKind,
    pub(super) limits: Limits,
    pub(super) status: Refusals,
    /// The latest operation that `status` counts, with its failure.
    pub(super) last_refused: Option<super::Event>,
    /// The handles that keep it open.
    pub(super) users: usize,
    /// Once it is closing, it refuses what arrives.
    pub(super) is_open: bool,
    /// Whether an event, a count or a timer has come since its service last ran.
    pub(super) is_dirty: bool,
    /// How often it has been found dirty.
    pub(super) news: u64,
    /// Counters and queues that a future awaits, and that have changed since its task was last looked at.
    pub(super) changed: Vec<super::table::Id>,
    /// When its service wants to run, or its waits to look again.
    pub(super) alarm: Option<Duration>,
    pub(super) map: Map,
    pub(super) portals: Vec<Option<PortalState>>,
    pub(super) mailbox: Option<Mailbox>,
    pub(super) entries: Table<Listed>,
    /// The latest lasting entry that unexpected headers filled before it could be linked.
    pub(super) filled_at_once: Option<super::table::Id>,
    /// Whether the first operation to a peer waits until it has been sent.
    pub(super) waits_to_connect: bool,
    /// Whether the cause of a failure goes to standard error.
    pub(super) announces_losses: bool,
    pub(super) unexpected: Table<Unexpected>,
    pub(super) descriptors: Table<Bound>,
    pub(super) counters: Table<CounterState>,
    pub(super) event_queues: Table<EventQueueState>,
    /// Operations of ours that the target has yet to answer.
    pub(super) awaited: Table<Awaited>,
    /// The bytes of their replies that targets may have to keep copies of.
    pub(super) copied_replies: usize,
    /// Payloads that the fabric is moving.
    pub(super) transits: Table<Transit>,
    pub(super) triggers: Table<Deferred>,
    /// Triggers whose thresholds have been reached, in that order.
    pub(super) due: VecDeque<super::table::Id>,
    /// Room for an atomic's old values.
    pub(super) scratch: Vec<u8>,
    pub(super) direct: Direct,
}

impl State {
    pub(super) fn new(slot: u8, kind: InterfaceKind, limits: Limits) -> Self {
        Self {
            slot,
            kind,
            limits: limits.granted(),
            status: Refusals::default(),
            last_refused: None,
            users: 1,
            is_open: true,
            is_dirty: false,
            news: 0,
            changed: Vec::new(),
            alarm: None,
            map: Map::default(),
            portals: Vec::new(),
            mailbox: None,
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
            scratch: Vec::new(),
            direct: Direct::default(),
        }
    }
}

/// What the interfaces of a node leave for whoever is driving it.
#[derive(Default)]
pub(crate) struct Agenda {
    /// Whether there is a deadline that a sleeping helper does not know of.
    pub(super) is_changed: bool,
    pub(super) aborted: Option<Error>,
    pub(super) blocked: Blocked,
    pub(super) tasks: Tasks,
    pub(super) senders: Senders,
    pub(super) undelivered: Undelivered,
    /// The key of the collective that a thread is in a slow wait for.
    pub(super) collective: Option<usize>,
}

/// One interface with the node's fabric: what every Portals operation is a method of. None blocks.
pub(crate) struct Portals<'a> {
    pub(super) state: &'a mut State,
    pub(crate) fabric: &'a mut Fabric,
    pub(super) agenda: &'a mut Agenda,
}

impl Portals<'_> {
    /// Has this interface's service run at `time` on the fabric's clock, unless it will sooner.
    pub(crate) fn set_alarm(&mut self, time: Duration) {
        self.state.alarm = Some(self.state.alarm.map_or(time, |set| set.min(time)));
        self.agenda.is_changed = true;
    }

    /// The node's pending futures.
    #[inline(always)]
    pub(crate) fn tasks(&mut self) -> &mut Tasks {
        &mut self.agenda.tasks
    }

    pub(crate) fn awaited_collective(&self) -> Option<usize> {
        self.agenda.collective
    }

    /// Ends every wait of the node with `cause`, from now on.
    pub(crate) fn abort(&mut self, cause: Error) {
        self.agenda.aborted.get_or_insert(cause);
    }
}
