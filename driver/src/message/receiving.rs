//! Receiving: posting, what follows a match, and giving senders their shares back.
//!
//! Most messages meet one of the oldest receives that wait. So a new receive only joins the queue of
//! fresh ones, and is linked into the match list once a message has had to look far past it. Linked
//! receives are older than fresh ones, and go first.

use std::mem::ManuallyDrop;

use super::peers::Standing;
use super::service::{Key, Messages, Operation, Started, Summary};
use super::wire::{self, MESSAGES, Note, PULL, SYNC, Ticket};
use crate::inspect::Topic;
use crate::portals::EntryHandle;
use crate::portals::direct::{Envelope, Wish};
use crate::portals::engine::Arrival;
use crate::portals::state::Portals;
use crate::{Buffer, Error, Result};

/// The most fresh receives that a message is compared with, one by one.
const LONGEST_SCAN: usize = 8;

/// A receive that waits for a message.
pub(super) struct Posted {
    /// `None` while it is fresh.
    pub entry: Option<EntryHandle>,
    buffer: Buffer,
    may_return: bool,
    pub wish: Wish,
    /// Whether it was there at the last look round.
    pub is_old: bool,
}

/// The memory of a receive.
pub(super) struct Destination {
    pub buffer: Buffer,
    /// Whether its request may be dropped, and must then return its message whole.
    pub may_return: bool,
}

#[inline]
pub(super) fn summary_of(envelope: &Envelope) -> Summary {
    let &Envelope { bits, data, rank, sequence, .. } = envelope;
    Summary { source: rank, tag: wire::tag_of(bits), length: data as usize, sequence }
}

impl Messages {
    /// Posts a receive into foreign memory, if nothing is unexpected and its source is known to be there.
    #[inline(always)]
    pub(super) fn try_post(
        &mut self,
        portals: &Portals<'_>,
        wish: Wish,
        into: ManuallyDrop<Destination>,
    ) -> Option<Key> {
        let standing = self.lanes.get(wish.source? as usize)?.standing;
        let is_usual = matches!(standing, Standing::Clear | Standing::Held)
            && self.returned.is_empty()
            && portals.is_free_to_post(self.fresh.len());
        is_usual.then(
            #[inline(always)]
            || self.post(wish, into),
        )
    }

    #[inline(always)]
    fn post(&mut self, wish: Wish, into: ManuallyDrop<Destination>) -> Key {
        let key = self.operations.insert(
            #[inline(always)]
            move || {
                let Destination { buffer, may_return } = ManuallyDrop::into_inner(into);
                Operation::Posted(Posted { entry: None, buffer, may_return, wish, is_old: false })
            },
        );
        self.fresh.push_back(key);
        key
    }

    pub(super) fn receive(
        &mut self,
        portals: &mut Portals<'_>,
        wish: Wish,
        into: Destination,
    ) -> Result<Started> {
        if !self.returned.is_empty() {
            if let Some(message) = self.take_unreceived(portals, wish) {
                return Ok(Started::Pending(self.receive_message(portals, message, into)));
            }
        } else if let Some(envelope) = portals.claim(MESSAGES, wish, &into.buffer) {
            self.repay(portals, &envelope);
            return Ok(self.complete(portals, &envelope, into));
        }
        portals.check_room_to_post(self.fresh.len())?;
        let key = self.post(wish, ManuallyDrop::new(into));
        // It must end if those who could send to it are lost.
        match self.check_sources(portals, wish) {
            Err(cause) => self.unpost(portals, key, cause),
            Ok(()) if wish.source.is_none() => self.look_round_soon(portals),
            Ok(()) => {}
        }
        Ok(Started::Pending(key))
    }

    /// Lands a message in the oldest fresh receive that matches it, if no linked one does, and says whether it did.
    #[inline(always)]
    pub(super) fn meet_fresh(&mut self, portals: &mut Portals<'_>, arrival: &Arrival) -> bool {
        let Some(&key) = self.fresh.front().filter(|_| arrival.is_direct()) else { return false };
        // The commonest case: the message is eager, it is for the oldest, and nothing has to be dropped.
        if let Some((envelope, payload)) = portals.unclaimed(MESSAGES, arrival)
            && envelope.bits & (PULL | SYNC) == 0
            && let Some(operation) = self.operations.get_mut(key)
            && let Operation::Posted(Posted { wish, buffer, .. }) = operation
            && wish.matches(&envelope)
            && buffer.is_foreign()
            && payload.len() <= buffer.len()
        {
            buffer.copy_in(0, payload);
            std::mem::forget(std::mem::replace(operation, Operation::Done(summary_of(&envelope))));
            self.fresh.pop_front();
            portals.tasks().wake(Topic::Message(key));
            self.repay(portals, &envelope);
            return true;
        }
        self.scan_fresh(portals, arrival)
    }

    #[inline(never)]
    fn scan_fresh(&mut self, portals: &mut Portals<'_>, arrival: &Arrival) -> bool {
        let Some((envelope, payload)) = portals.unclaimed(MESSAGES, arrival) else {
            self.link_fresh(portals);
            return false;
        };
        for (place, &key) in self.fresh.iter().enumerate().take(LONGEST_SCAN) {
            if let Operation::Posted(Posted { wish, buffer, .. }) = &self.operations[key]
                && wish.matches(&envelope)
            {
                if payload.len() > buffer.len() {
                    self.link_fresh(portals);
                    return false;
                }
                buffer.copy_in(0, payload);
                self.fresh.remove(place);
                self.matched(portals, key, &envelope);
                return true;
            }
        }
        if self.fresh.len() > LONGEST_SCAN {
            self.link_fresh(portals);
        }
        false
    }

    #[inline(never)]
    pub(super) fn link_fresh(&mut self, portals: &mut Portals<'_>) {
        for key in self.fresh.drain(..) {
            let Operation::Posted(posted) = &mut self.operations[key] else {
                unreachable!("a receive leaves the queue as it ends")
            };
            posted.entry = Some(portals.post(MESSAGES, posted.wish, posted.buffer.clone(), key));
        }
    }

    /// Ends a receive with `cause`, if it still waits for a message.
    pub(super) fn unpost(&mut self, portals: &mut Portals<'_>, key: Key, cause: Error) {
        self.link_fresh(portals);
        if let Operation::Posted(Posted { entry: Some(entry), .. }) = self.operations[key]
            && portals.unlink(entry).is_ok()
        {
            self.finish(portals, key, Err(cause));
        }
    }

    /// Goes on with a message that had arrived before it was asked for. Eager data has been copied.
    #[inline]
    fn complete(&mut self, portals: &mut Portals<'_>, envelope: &Envelope, into: Destination) -> Started {
        if envelope.bits & (PULL | SYNC) == 0 {
            return Started::Done(summary_of(envelope));
        }
        let key = self.operations.insert(|| Operation::Done(summary_of(envelope)));
        self.go_on(portals, key, envelope, into);
        Started::Pending(key)
    }

    /// The memory of a posted receive that has been taken off the lists. The caller gives it its next state.
    pub(super) fn take_destination(&mut self, key: Key) -> Option<Destination> {
        let Operation::Posted(posted) = self.operations.get_mut(key)? else { return None };
        Some(Destination { buffer: std::mem::take(&mut posted.buffer), may_return: posted.may_return })
    }

    /// A message has landed in a posted receive.
    pub(super) fn matched(&mut self, portals: &mut Portals<'_>, key: Key, envelope: &Envelope) {
        if let Some(into) = self.take_destination(key) {
            self.go_on(portals, key, envelope, into);
            self.repay(portals, envelope);
        }
    }

    /// Does what the sender of a matched message waits for, and ends the receive unless it must pull.
    pub(super) fn go_on(
        &mut self,
        portals: &mut Portals<'_>,
        key: Key,
        envelope: &Envelope,
        into: Destination,
    ) {
        if envelope.bits & PULL != 0 && envelope.data > 0 && (into.may_return || !into.buffer.is_empty()) {
            return self.pull(portals, key, envelope, into);
        }
        if envelope.bits & (PULL | SYNC) != 0 {
            self.tell(portals, envelope.rank, Note::Received, envelope.label);
        }
        self.finish(portals, key, Ok(summary_of(envelope)));
    }

    /// A message has left the overflow space, or never needed it.
    #[inline(always)]
    pub(super) fn repay(&mut self, portals: &mut Portals<'_>, envelope: &Envelope) {
        let lane = &mut self.lanes[envelope.rank as usize];
        lane.owed += wire::charge_of(envelope) as u32;
        if lane.owed as usize >= self.credit_batch {
            let owed = std::mem::take(&mut lane.owed);
            self.tell(portals, envelope.rank, Note::Credit, owed.into());
        }
    }

    /// A sender cancels a message. If that is matched already, its sender hears that it is received.
    pub(super) fn forget_message(&mut self, portals: &mut Portals<'_>, rank: u32, ticket: Ticket) {
        if let Some(envelope) = portals.discard_header(rank, ticket) {
            self.repay(portals, &envelope);
            self.tell(portals, rank, Note::Cancelled, ticket);
        }
    }
}
