//! Receiving: posting, what follows a match, and giving senders their shares back.
//!
//! Most messages meet one of the oldest receives that wait. So a new receive only joins the queue of
//! fresh ones, and is linked into the match list once a message has had to look far past it. Linked
//! receives are older than fresh ones, and go first.

use std::mem::ManuallyDrop;

use super::peers::Standing;
use super::service::{Key, Messages, Operation, Started, Summary};
use super::wire::{self, MESSAGES, Note, PULL, SYNC, Ticket};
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
    pub buffer: Buffer,
    pub wish: Wish,
    /// Whether it was there at the last look round.
    pub is_old: bool,
}

#[inline]
pub(super) fn summary_of(envelope: &Envelope) -> Summary {
    Summary { source: envelope.rank, tag: wire::tag_of(envelope.bits), length: envelope.data as usize }
}

impl Messages {
    /// Posts a receive into foreign memory, if nothing is unexpected and its source is known to be there.
    #[inline(always)]
    pub(super) fn try_post(
        &mut self,
        portals: &Portals<'_>,
        wish: Wish,
        buffer: ManuallyDrop<Buffer>,
    ) -> Option<Key> {
        let standing = self.lanes.get(wish.source? as usize)?.standing;
        let is_usual =
            matches!(standing, Standing::Clear | Standing::Held) && portals.is_free_to_post(self.fresh.len());
        is_usual.then(
            #[inline(always)]
            || self.post(wish, buffer),
        )
    }

    #[inline(always)]
    fn post(&mut self, wish: Wish, buffer: ManuallyDrop<Buffer>) -> Key {
        let key = self.operations.insert(
            #[inline(always)]
            move || {
                Operation::Posted(Posted {
                    entry: None,
                    buffer: ManuallyDrop::into_inner(buffer),
                    wish,
                    is_old: false,
                })
            },
        );
        self.fresh.push_back(key);
        key
    }

    pub(super) fn receive(
        &mut self,
        portals: &mut Portals<'_>,
        wish: Wish,
        buffer: Buffer,
    ) -> Result<Started> {
        if let Some(envelope) = portals.claim(MESSAGES, wish, &buffer) {
            self.repay(portals, &envelope);
            return Ok(self.complete(portals, &envelope, &buffer));
        }
        portals.check_room_to_post(self.fresh.len())?;
        let key = self.post(wish, ManuallyDrop::new(buffer));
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
                buffer.copy_in(0, &payload[..payload.len().min(buffer.len())]);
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
            self.finish(key, Err(cause));
        }
    }

    /// Goes on with a message that had arrived before it was asked for. Eager data is in `buffer`.
    #[inline]
    pub(super) fn complete(
        &mut self,
        portals: &mut Portals<'_>,
        envelope: &Envelope,
        buffer: &Buffer,
    ) -> Started {
        if envelope.bits & (PULL | SYNC) == 0 {
            return Started::Done(summary_of(envelope));
        }
        let key = self.operations.insert(|| Operation::Done(summary_of(envelope)));
        self.go_on(portals, key, envelope, buffer.clone());
        Started::Pending(key)
    }

    /// A message has landed in a posted receive.
    pub(super) fn matched(&mut self, portals: &mut Portals<'_>, key: Key, envelope: &Envelope) {
        let Some(operation @ Operation::Posted(_)) = self.operations.get_mut(key) else { return };
        if let Operation::Posted(posted) = std::mem::replace(operation, Operation::Done(summary_of(envelope)))
            && envelope.bits & (PULL | SYNC) != 0
        {
            self.go_on(portals, key, envelope, posted.buffer);
        }
        self.repay(portals, envelope);
    }

    /// Does what the sender of a matched message waits for.
    #[inline(never)]
    fn go_on(&mut self, portals: &mut Portals<'_>, key: Key, envelope: &Envelope, buffer: Buffer) {
        if envelope.bits & PULL != 0 && envelope.data > 0 && !buffer.is_empty() {
            self.pull(portals, key, envelope, buffer);
        } else {
            self.tell(portals, envelope.rank, Note::Received, envelope.label);
        }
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
        if let Some(envelope) = portals.discard_header(MESSAGES, rank, ticket) {
            self.repay(portals, &envelope);
            self.tell(portals, rank, Note::Cancelled, ticket);
        }
    }
}
