//! The state of the message layer, and the dispatch of what happens to it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::closing::Closing;
use super::dropping::Orphans;
use super::operations::Operations;
pub(super) use super::operations::{Key, Operation, Summary};
use super::peers::{Lane, Pair};
use super::pulling::Fragments;
use super::recovery::Recovery;
use super::returning::Returned;
use super::sending::Slots;
use super::sources::Context;
use super::stall::Watch;
use super::wire::{self, EXPOSED, MESSAGES, NOTES, Note, RECOVERY};
use super::{Options, Statistics};
use crate::inspect::{Report, Topic};
use crate::portals::engine::{Arrival, Resident, Service};
use crate::portals::state::Portals;
use crate::portals::transfer::Request;
use crate::portals::{
    Address, DescriptorHandle, DescriptorOptions, EntryOptions, Event, EventKind, EventQueue, Limits,
    MatchEntry, MemoryDescriptor, PortalOptions, Transfer, direct,
};
use crate::{Buffer, Error, ProcessId, Rank, Result};

/// How far an operation got within its call.
pub(super) enum Started {
    Done(Summary),
    Pending(Key),
}

pub(super) struct Messages {
    pub options: Options,
    pub rank: u32,
    pub processes: Arc<[ProcessId]>,
    pub longest_eager: usize,
    /// Credit goes back once this much is owed.
    pub credit_batch: usize,
    /// How long gets may be refused, and how long a pair stands still before it is looked into.
    pub patience: Duration,
    pub operations: Operations,
    /// The receives that are on no match list yet, oldest first.
    pub fresh: VecDeque<Key>,
    pub orphans: Orphans,
    pub returned: Returned,
    pub closing: Closing,
    pub lanes: Vec<Lane>,
    pub pairs: FxHashMap<u32, Pair>,
    pub contexts: FxHashMap<u32, Context>,
    pub next_context: u32,
    pub slots: Slots,
    pub fragments: Fragments,
    pub recovery: Recovery,
    pub watch: Watch,
    pub statistics: Statistics,
    pub events: EventQueue,
    /// A descriptor of no bytes, for acks and notes.
    pub nothing: DescriptorHandle,
    blocks: Buffer,
    /// Whether the interface's alarm is set on our behalf.
    is_timing: bool,
}

impl Resident for Messages {
    const PLACE: usize = 2;
}

impl Messages {
    pub(super) fn limits(options: &Options) -> Limits {
        Limits {
            unexpected_headers: options.headers(),
            ordered_read_size: direct::LONGEST,
            ..Limits::default()
        }
    }

    pub(super) fn new(
        portals: &mut Portals<'_>,
        options: Options,
        (rank, processes): (u32, Arc<[ProcessId]>),
        patience: Duration,
    ) -> Result<Self> {
        portals.set_map(Arc::clone(&processes))?;
        // The protocol bounds what can be in the queue.
        let events = portals.create_event_queue(usize::MAX)?;
        portals.open_portal(Some(MESSAGES), Some(events), PortalOptions::FLOW_CONTROL)?;
        portals.admit_direct(MESSAGES);
        portals.open_portal(Some(EXPOSED), None, PortalOptions::empty())?;
        portals.open_portal(Some(NOTES), Some(events), PortalOptions::empty())?;
        portals.open_portal(Some(RECOVERY), Some(events), PortalOptions::empty())?;
        portals.append(NOTES, MatchEntry::new(&Buffer::empty()).matching(0, u64::MAX))?;
        portals.append(MESSAGES, overflow_entry(&Buffer::empty()).matching(wire::PULL, !wire::PULL))?;
        let nothing = MemoryDescriptor::new(&Buffer::empty()).reporting_to(events);
        let nothing = portals.bind(nothing.with(DescriptorOptions::NO_SEND_EVENTS))?;

        let share = options.share(processes.len());
        let messages = Self {
            options,
            rank,
            longest_eager: options.longest_eager(),
            credit_batch: (share / 4).max(1),
            patience,
            operations: Operations::default(),
            fresh: VecDeque::new(),
            orphans: Orphans::default(),
            returned: Returned::default(),
            closing: Closing::default(),
            lanes: vec![Lane::new(share); processes.len()],
            pairs: FxHashMap::default(),
            contexts: FxHashMap::default(),
            next_context: 0,
            slots: Slots::default(),
            fragments: Fragments::default(),
            recovery: Recovery::new(portals, nothing, rank, processes.len() as u32)?,
            watch: Watch::default(),
            statistics: Statistics::default(),
            events,
            nothing,
            blocks: Buffer::zeroed(options.blocks() * options.block_size())?,
            is_timing: false,
            processes,
        };
        (0..options.blocks()).try_for_each(|block| messages.link_block(portals, block))?;
        Ok(messages)
    }

    fn link_block(&self, portals: &mut Portals<'_>, block: usize) -> Result<()> {
        let size = self.options.block_size();
        let entry = overflow_entry(&self.blocks.part(block * size, size)).matching(0, !wire::PULL);
        let entry = entry.managed(self.longest_eager.max(1)).with(EntryOptions::NO_TRUNCATE);
        portals.append(MESSAGES, entry.context(block as u64)).map(drop)
    }

    /// Ends an operation. Nothing touches its memory any more.
    pub(super) fn finish(&mut self, portals: &mut Portals<'_>, key: Key, outcome: Result<Summary>) {
        self.operations[key] = outcome.map_or_else(Operation::Failed, Operation::Done);
        portals.tasks().wake(Topic::Message(key));
    }

    pub(super) fn has_ended(&self, key: Key) -> bool {
        matches!(self.operations[key], Operation::Done(_) | Operation::Failed(_))
    }

    #[inline(never)]
    pub(super) fn tell(&mut self, portals: &mut Portals<'_>, rank: u32, note: Note, argument: u64) {
        if self.reach(portals, rank).is_ok() {
            let put = Transfer::new(self.nothing, 0, Rank(rank), NOTES).matching(note as u64);
            sure(portals, |portals| portals.issue(&put.header_data(argument), Request::Put).map(drop));
        }
    }

    /// Has [`Self::ring`] run at `time`, or sooner.
    pub(super) fn wake_at(&mut self, portals: &mut Portals<'_>, time: Duration) {
        portals.set_alarm(time);
        self.is_timing = true;
    }

    /// The alarm has come. Each part does what is due, and asks for its next.
    #[cold]
    fn ring(&mut self, portals: &mut Portals<'_>) {
        self.is_timing = false;
        let now = portals.fabric.now();
        self.resume_if_due(portals, now);
        self.reissue_if_due(portals, now);
        self.look_round_if_due(portals, now);
    }

    #[inline(never)]
    fn handle(&mut self, portals: &mut Portals<'_>, event: &Event) {
        let Address::Rank(Rank(rank)) = event.peer else { return };
        match (event.kind, event.portal) {
            (EventKind::Ack, _) => self.acknowledged(portals, event.context as Key, event.failure),
            (EventKind::Reply, _) => self.replied(portals, event),
            (EventKind::Put, NOTES) if (rank as usize) < self.lanes.len() => {
                self.noted(portals, rank, Note::from_bits(event.match_bits), event.header_data);
            }
            (EventKind::Put, RECOVERY) => self.review_recovery(portals),
            (EventKind::PortalDisabled, _) => self.raise_alarm(portals),
            (EventKind::AutoFree, _) => {
                sure(portals, |portals| self.link_block(portals, event.context as usize))
            }
            _ => {}
        }
    }

    fn noted(&mut self, portals: &mut Portals<'_>, rank: u32, note: Option<Note>, argument: u64) {
        match note {
            Some(Note::Credit) => self.credited(portals, rank, argument),
            Some(end @ (Note::Received | Note::Unreadable | Note::Cancelled | Note::Discarded)) => {
                self.answered(portals, rank, argument, end);
            }
            Some(Note::Cancel) => self.forget_message(portals, rank, argument),
            Some(Note::Question) => self.answer_question(portals, rank),
            Some(Note::Answer) => self.take_answer(portals, rank, argument),
            Some(Note::Stalled) => self.hear_of_stall(rank),
            Some(Note::Leaving) => self.on_leaving(portals, rank),
            None => self.break_with(portals, rank, "it sent a note that makes no sense"),
        }
    }
}

/// It takes only direct puts, whose ranks have been checked.
fn overflow_entry(buffer: &Buffer) -> MatchEntry {
    MatchEntry { options: EntryOptions::NO_LINK_EVENTS, ..MatchEntry::new(buffer).overflow() }
}

/// Takes a step that no limit should refuse. If one does, the protocol cannot go on, and no wait may hang.
pub(super) fn sure(portals: &mut Portals<'_>, step: impl FnOnce(&mut Portals<'_>) -> Result<()>) {
    if let Err(cause) = step(portals) {
        portals.abort(cause);
    }
}

impl Service for Messages {
    fn explain(&mut self, portals: &mut Portals<'_>, report: &mut Report) {
        self.explain_messages(portals, report);
    }

    fn describe_wait(&self, topic: Topic) -> Option<String> {
        self.describe_topic(topic)
    }

    #[inline(never)]
    fn advance(&mut self, portals: &mut Portals<'_>) {
        // This comes first, since what follows may set the alarm anew.
        if self.is_timing && !portals.alarm_is_set() {
            self.ring(portals);
        }
        while let Some(delivery) = portals.take_delivery() {
            self.matched(portals, delivery.context, &delivery.envelope);
        }
        while let Ok(Some(event)) = portals.take_event(self.events) {
            self.handle(portals, &event);
        }
        while let Some(context) = self.closing.unswept.pop() {
            self.discard_unreceived(portals, context);
        }
    }

    fn take_at_once(&mut self, portals: &mut Portals<'_>, arrival: &Arrival) -> bool {
        let is_met = self.meet_fresh(portals, arrival);
        if !is_met && arrival.is_direct() {
            let (bits, source) = arrival.origin();
            self.announce(portals, bits, source);
        }
        is_met
    }

    fn wind_down(&mut self, portals: &mut Portals<'_>) -> bool {
        self.close(portals)
    }

    fn peer_lost(&mut self, portals: &mut Portals<'_>, id: ProcessId, cause: &Error) {
        if let Some(rank) = self.processes.iter().position(|&process| process == id) {
            self.mourn(portals, rank as u32, cause);
            portals.stir();
        }
    }
}
