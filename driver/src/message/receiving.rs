//! Receiving: posting, what follows a match, and giving senders their shares back.

use super::peers::Standing;
use super::service::{Key, Messages, Operation, Started, Summary};
use super::wire::{self, MESSAGES, Note, PULL, SYNC, Ticket};
use crate::portals::EntryHandle;
use crate::portals::direct::{Envelope, Posting, Wish};
use crate::portals::state::Portals;
use crate::{Buffer, Error, Result};

/// A receive that waits for a message.
pub(super) struct Posted {
    pub entry: EntryHandle,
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
    #[inline(always)]
    pub(super) fn receive(
        &mut self,
        portals: &mut Portals<'_>,
        wish: Wish,
        buffer: &Buffer,
    ) -> Result<Started> {
        let entry = match portals.post(MESSAGES, wish, buffer, self.operations.vacant_key())? {
            Posting::Linked(entry) => entry,
            Posting::Matched(envelope) => {
                self.repay(portals, &envelope);
                return Ok(self.complete(portals, &envelope, buffer));
            }
        };
        let posted = Posted { entry, buffer: buffer.clone(), wish, is_old: false };
        let key = self.operations.insert(Operation::Posted(posted));
        let standing =
            wish.source.and_then(|source| self.lanes.get(source as usize)).map(|lane| lane.standing);
        if !matches!(standing, Some(Standing::Clear | Standing::Held)) {
            self.mind_sources(portals, key, wish);
        }
        Ok(Started::Pending(key))
    }

    /// Sees to it that a new receive ends if those who could send to it are lost.
    #[inline(never)]
    fn mind_sources(&mut self, portals: &mut Portals<'_>, key: Key, wish: Wish) {
        match self.check_sources(portals, wish) {
            Err(cause) => self.unpost(portals, key, cause),
            Ok(()) if wish.source.is_none() => self.look_round_soon(portals),
            Ok(()) => {}
        }
    }

    /// Ends a receive with `cause`, if it still waits for a message.
    pub(super) fn unpost(&mut self, portals: &mut Portals<'_>, key: Key, cause: Error) {
        if let Operation::Posted(posted) = &self.operations[key]
            && portals.unlink(posted.entry).is_ok()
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
        let key = self.operations.insert(Operation::Done(summary_of(envelope)));
        self.go_on(portals, key, envelope, buffer.clone());
        Started::Pending(key)
    }

    /// A message has landed in a posted receive.
    #[inline(always)]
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
