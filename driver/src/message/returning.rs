//! Messages that have arrived and are unreceived, among them those that a dropped receive gave back.
//!
//! A receive takes its message from the match lists as soon as it matches. If its request is dropped
//! before the program has seen it end, the message is *returned*: to the oldest receive that waits for it,
//! or else to a store beside the unexpected headers. Every message has its place in the order of arrival,
//! so the next receive takes the older of the two lists' candidates, and none overtakes another.

use std::collections::{BTreeMap, BTreeSet};

use super::pulling::PullKey;
use super::receiving::{Destination, summary_of};
use super::service::{Key, Messages, Operation, Summary};
use super::wire::{self, MESSAGES, Note, PULL, SYNC};
use crate::Buffer;
use crate::inspect::Topic;
use crate::portals::direct::{Envelope, NO_LABEL, Wish};
use crate::portals::state::Portals;

/// A message that is on no match list, and that no receive has.
pub(super) struct Unreceived {
    pub envelope: Envelope,
    pub data: Data,
}

pub(super) enum Data {
    /// What came with the header, or the whole of a message that was returned.
    Here(Buffer),
    /// It was returned in the middle of its rendezvous, which goes on.
    Pulled(PullKey),
}

impl Unreceived {
    /// A message whose sender needs to hear nothing more through its envelope.
    pub(super) fn returned(
        context: u32,
        Summary { source, tag, length, sequence }: Summary,
        data: Data,
    ) -> Self {
        let bits = wire::bits(context, tag);
        Self {
            envelope: Envelope { bits, data: length as u64, label: NO_LABEL, rank: source, sequence },
            data,
        }
    }
}

#[derive(Default)]
pub(super) struct Returned {
    by_sequence: BTreeMap<u64, Unreceived>,
    /// Each message's sequence, under each of the four wishes that match it.
    index: BTreeSet<(Wish, u64)>,
}

impl Returned {
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.by_sequence.is_empty()
    }

    pub(super) fn envelopes(&self) -> impl Iterator<Item = &Envelope> {
        self.by_sequence.values().map(|message| &message.envelope)
    }

    fn insert(&mut self, message: Unreceived) {
        let Envelope { bits, rank, sequence, .. } = message.envelope;
        self.index.extend(wire::wishes_for(bits, rank).map(|wish| (wish, sequence)));
        self.by_sequence.insert(sequence, message);
    }

    fn oldest(&self, wish: Wish) -> Option<Envelope> {
        let (_, sequence) = self.index.range((wish, 0)..=(wish, u64::MAX)).next()?;
        Some(self.by_sequence[sequence].envelope)
    }

    fn remove(&mut self, Envelope { bits, rank, sequence, .. }: Envelope) -> Option<Unreceived> {
        for wish in wire::wishes_for(bits, rank) {
            self.index.remove(&(wish, sequence));
        }
        self.by_sequence.remove(&sequence)
    }
}

impl Messages {
    /// The envelope of the oldest unreceived message that `wish` matches.
    pub(super) fn peek_unreceived(&mut self, portals: &mut Portals<'_>, wish: Wish) -> Option<Envelope> {
        let candidates = [self.returned.oldest(wish), portals.peek_header(MESSAGES, wish)];
        candidates.into_iter().flatten().min_by_key(|envelope| envelope.sequence)
    }

    pub(super) fn take_unreceived(&mut self, portals: &mut Portals<'_>, wish: Wish) -> Option<Unreceived> {
        let oldest = self.peek_unreceived(portals, wish)?;
        self.returned.remove(oldest).or_else(|| {
            let (envelope, payload) = portals.take_header(MESSAGES, wish)?;
            self.repay(portals, &envelope);
            Some(Unreceived { envelope, data: Data::Here(payload) })
        })
    }

    /// Starts a receive of `message`.
    pub(super) fn receive_message(
        &mut self,
        portals: &mut Portals<'_>,
        message: Unreceived,
        into: Destination,
    ) -> Key {
        let key = self.operations.insert(|| Operation::Done(summary_of(&message.envelope)));
        self.land(portals, key, message, into);
        key
    }

    fn land(&mut self, portals: &mut Portals<'_>, key: Key, message: Unreceived, into: Destination) {
        match message.data {
            Data::Here(payload) => {
                into.buffer.copy_range(0, &payload, 0, payload.len().min(into.buffer.len()));
                if payload.len() > into.buffer.len() {
                    portals.keep_overlong(message.envelope.sequence, payload);
                }
                self.go_on(portals, key, &message.envelope, into);
            }
            Data::Pulled(pull) => self.adopt_pull(portals, pull, key, into.buffer),
        }
    }

    /// Gives a message up. If its sender waits, it hears `note`.
    pub(super) fn discard(&mut self, portals: &mut Portals<'_>, message: Unreceived, note: Note) {
        let Envelope { bits, rank, label, .. } = message.envelope;
        match message.data {
            Data::Pulled(pull) => self.disown_pull(portals, pull),
            Data::Here(_) if bits & (PULL | SYNC) != 0 => self.tell(portals, rank, note, label),
            Data::Here(_) => {}
        }
    }

    pub(super) fn give_back(&mut self, portals: &mut Portals<'_>, message: Unreceived) {
        self.link_fresh(portals);
        if let Some(key) = portals.take_posted(MESSAGES, &message.envelope)
            && let Some(into) = self.take_destination(key)
        {
            self.land(portals, key, message, into);
        } else {
            self.announce(portals, message.envelope.bits, message.envelope.rank);
            self.returned.insert(message);
        }
        portals.stir();
    }

    /// A message may be about to become unreceived. That wakes a probe, unless its context has closed.
    #[inline]
    pub(super) fn announce(&mut self, portals: &mut Portals<'_>, bits: u64, source: u32) {
        if !self.contexts.contains_key(&wire::context_of(bits)) {
            self.closing.unswept.push(wire::context_of(bits));
            portals.stir();
        } else if !portals.tasks().is_empty() {
            for Wish { bits, ignored, source } in wire::wishes_for(bits, source) {
                portals.tasks().wake_oldest(Topic::Probe { bits, ignored, source });
            }
        }
    }
}
