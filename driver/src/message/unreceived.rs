//! Messages that have arrived and that no receive has: unexpected ones, and those that a dropped receive returned.
//!
//! A receive takes its message as soon as it matches. If its request is dropped before the program has seen it
//! end, the message is *returned*: to the oldest receive that waits for it, or else to a store beside the list of
//! unexpected ones. Every message has its place in the order of arrival, so the next receive takes the older of
//! the two candidates, and none overtakes another.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;

use super::service::{Key, Messages, Summary};
use super::wire::{self, MESSAGES, ReceivePattern, Ticket, Verdict};
use crate::active::Rendezvous;
use crate::inspect::Topic;
use crate::portals::admission::Arrival;
use crate::portals::matching::{self, Unexpected, UnexpectedList};
use crate::portals::state::Portals;
use crate::portals::table::{Id, Table, Tag};
use crate::portals::wire::Message;

/// How many vectors are kept for the payloads of later messages, which then need no allocation.
const SPARE_VECTORS: usize = 64;

#[derive(Clone, Copy)]
pub(super) struct Envelope {
    pub context: u32,
    pub summary: Summary,
    pub ticket: Ticket,
    /// What it takes of its sender's share.
    pub charge: usize,
}

impl Envelope {
    pub(super) fn key(&self) -> matching::Key {
        matching::Key { bits: wire::bits(self.context, self.summary.tag), source: self.summary.source.into() }
    }

    fn patterns(&self) -> [ReceivePattern; 4] {
        ReceivePattern::all_for(self.key().bits, self.summary.source)
    }
}

pub(super) struct Unreceived {
    pub envelope: Envelope,
    /// The whole payload, or nothing.
    pub eager: Vec<u8>,
    pub rest: Rest,
}

/// What is left to do for a message, beyond copying.
pub(super) enum Rest {
    Nothing,
    /// Its sender waits for an answer, and may have its payload.
    AtSender(Rendezvous),
    /// It was returned in the middle of this read, which goes on.
    Reading(usize),
}

impl Unreceived {
    pub(super) fn returned(context: u32, summary: Summary, eager: Vec<u8>, rest: Rest) -> Self {
        Self { envelope: Envelope { context, summary, ticket: 0, charge: 0 }, eager, rest }
    }
}

pub(super) struct Store {
    unexpected: Table<Unexpected<Unreceived>>,
    list: UnexpectedList,
    /// The unexpected messages that their senders can cancel, by source and ticket.
    cancellable: FxHashMap<(u32, Ticket), Id>,
    returned: BTreeMap<u64, Unreceived>,
    /// Each returned message's sequence, under each of the four patterns that match it.
    index: BTreeSet<(ReceivePattern, u64)>,
    /// The payloads of the unexpected messages.
    pub bytes: usize,
    spare: Vec<Vec<u8>>,
}

impl Default for Store {
    fn default() -> Self {
        let (list, cancellable, returned, index, bytes, spare) = Default::default();
        Self { unexpected: Table::new(Tag::Internal, 0), list, cancellable, returned, index, bytes, spare }
    }
}

/// Where a message is stored.
#[derive(Clone, Copy)]
enum Place {
    Unexpected(Id),
    Returned(u64),
}

impl Store {
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.unexpected.len() | self.returned.len() == 0
    }

    /// How many are unexpected.
    pub(super) fn len(&self) -> usize {
        self.unexpected.len()
    }

    pub(super) fn envelopes(&self) -> impl Iterator<Item = &Envelope> {
        let unexpected = self.list.iter(&self.unexpected).map(|(_, header)| &header.value);
        self.returned.values().chain(unexpected).map(|message| &message.envelope)
    }

    pub(super) fn copy(&mut self, payload: &[u8]) -> Vec<u8> {
        let mut copy = self.spare.pop_if(|_| !payload.is_empty()).unwrap_or_default();
        // A share counts a message's length, so it must not take much more memory than that.
        copy.shrink_to(payload.len().max(64) * 2);
        crate::memory::note_copy(payload.len());
        copy.extend_from_slice(payload);
        copy
    }

    pub(super) fn recycle(&mut self, mut payload: Vec<u8>) {
        if self.spare.len() < SPARE_VECTORS
            && (1..=crate::active::WHOLE_PAYLOAD).contains(&payload.capacity())
        {
            payload.clear();
            self.spare.push(payload);
        }
    }

    pub(super) fn push(&mut self, message: Unreceived) {
        let (envelope, can_be_cancelled) = (message.envelope, matches!(message.rest, Rest::AtSender(_)));
        self.bytes += message.eager.len();
        let id = self.unexpected.insert(Unexpected::new(envelope.key(), message));
        self.list.push(&mut self.unexpected, id);
        if can_be_cancelled {
            self.cancellable.insert((envelope.summary.source, envelope.ticket), id);
        }
    }

    fn push_returned(&mut self, message: Unreceived) {
        let sequence = message.envelope.summary.sequence;
        self.index.extend(message.envelope.patterns().map(|pattern| (pattern, sequence)));
        self.returned.insert(sequence, message);
    }

    fn oldest(&mut self, pattern: ReceivePattern) -> Option<(Place, Envelope)> {
        let unexpected = self.list.find(&mut self.unexpected, pattern.masked(), |_| true);
        let unexpected = unexpected.map(|id| (Place::Unexpected(id), self.unexpected[id].value.envelope));
        if self.returned.is_empty() {
            return unexpected;
        }
        let returned = self.index.range((pattern, 0)..=(pattern, u64::MAX)).next();
        let returned =
            returned.map(|&(_, sequence)| (Place::Returned(sequence), self.returned[&sequence].envelope));
        unexpected.into_iter().chain(returned).min_by_key(|(_, envelope)| envelope.summary.sequence)
    }

    fn remove(&mut self, place: Place) -> Option<Unreceived> {
        match place {
            Place::Unexpected(id) => {
                self.list.remove(&mut self.unexpected, id);
                let message = self.unexpected.remove(id)?.value;
                self.bytes -= message.eager.len();
                if let Rest::AtSender(_) = message.rest {
                    self.cancellable.remove(&(message.envelope.summary.source, message.envelope.ticket));
                }
                Some(message)
            }
            Place::Returned(sequence) => self.returned.remove(&sequence).inspect(|message| {
                message
                    .envelope
                    .patterns()
                    .into_iter()
                    .for_each(|pattern| _ = self.index.remove(&(pattern, sequence)));
            }),
        }
    }
}

impl Messages {
    /// The oldest unreceived message that `pattern` matches.
    pub(super) fn peek_unreceived(
        &mut self,
        _: &mut Portals<'_>,
        pattern: ReceivePattern,
    ) -> Option<Summary> {
        self.unreceived.oldest(pattern).map(|(_, envelope)| envelope.summary)
    }

    #[inline(never)]
    pub(super) fn take_unreceived(
        &mut self,
        portals: &mut Portals<'_>,
        pattern: ReceivePattern,
    ) -> Option<Unreceived> {
        let (place, _) = self.unreceived.oldest(pattern)?;
        self.take_at(portals, place)
    }

    fn take_at(&mut self, portals: &mut Portals<'_>, place: Place) -> Option<Unreceived> {
        let message = self.unreceived.remove(place)?;
        self.repay(portals, message.envelope.summary.source, message.envelope.charge);
        Some(message)
    }

    /// A sender cancels a message. If that is matched already, its sender hears that it is received.
    pub(super) fn forget_message(&mut self, portals: &mut Portals<'_>, rank: u32, ticket: Ticket) {
        if let Some(&id) = self.unreceived.cancellable.get(&(rank, ticket))
            && let Some(message) = self.take_at(portals, Place::Unexpected(id))
        {
            self.discard(portals, message, Verdict::Cancelled);
        }
    }

    /// Gives a message up. If its sender waits, it hears `verdict`.
    pub(super) fn discard(&mut self, portals: &mut Portals<'_>, message: Unreceived, verdict: Verdict) {
        match message.rest {
            Rest::Nothing => {}
            Rest::AtSender(rendezvous) => portals.core.active.finish(rendezvous, verdict as u32),
            Rest::Reading(read) => self.disown_read(portals, read),
        }
    }

    pub(super) fn give_back(&mut self, portals: &mut Portals<'_>, message: Unreceived) {
        let envelope @ Envelope { context, summary, .. } = message.envelope;
        let put = Message { rank: summary.source, ..portals.put_message(MESSAGES, envelope.key().bits, 0) };
        let arrival = Arrival::put(self.lanes[summary.source as usize].peer, &put, 0);
        if let Ok((admitted, _)) = portals.admit((arrival, envelope.key()), |_, _| 0) {
            let (key, buffer) = portals.take_posted(admitted);
            let into = self.destination(key as Key, buffer);
            self.land(portals, key as Key, message, into);
        } else {
            self.unreceived.push_returned(message);
            self.announce(portals, context, summary);
            portals.core.mark_ready();
        }
    }

    /// A message has become unreceived. That wakes a probe, unless its context has closed.
    pub(super) fn announce(&mut self, portals: &mut Portals<'_>, context: u32, summary: Summary) {
        if !self.contexts.contains_key(&context) {
            self.discard_unreceived(portals, context);
        } else if !portals.core.tasks.is_empty() {
            for pattern in ReceivePattern::all_for(wire::bits(context, summary.tag), summary.source) {
                portals.core.tasks.wake_oldest(pattern.topic());
            }
        }
    }
}

impl ReceivePattern {
    /// What a probe for it waits for.
    pub(super) fn topic(self) -> Topic {
        Topic::Probe { context: self.context, source: self.source, tag: self.tag }
    }
}
