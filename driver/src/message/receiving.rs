//! Receiving: posting, what follows a match, and giving senders their shares back.
//!
//! A receive is a use-once entry on the priority list of the portal [`MESSAGES`], and a message is a put to
//! that portal. So both take the same [admission](crate::portals::admission) as any other operation. A
//! message that finds no entry becomes [unreceived](super::unreceived).

use super::peers::Standing;
use super::service::{Key, Messages, Operation, Summary};
use super::unreceived::{Envelope, Rest, Unreceived};
use super::wire::{self, CHARGED, ControlKind, HEADER_COST, MESSAGES, ReceivePattern, Verdict};
use crate::active::Rendezvous;
use crate::connection::Peer;
use crate::hint::{cold_path, likely};
use crate::inspect::Topic;
use crate::portals::EntryHandle;
use crate::portals::admission::{Arrival, Match};
use crate::portals::matching::Key as MatchKey;
use crate::portals::state::Portals;
use crate::portals::wire::Message;
use crate::{Buffer, Error, Result};

/// A receive that waits for a message.
pub(super) struct Posted {
    entry: EntryHandle,
    pub pattern: ReceivePattern,
    may_return: bool,
    /// Whether it was there at the last look round.
    pub is_old: bool,
}

/// The memory of a receive.
pub(super) struct Destination {
    pub buffer: Buffer,
    /// Whether its request may be dropped, and must then return its message whole.
    pub may_return: bool,
}

impl Messages {
    /// Takes the oldest unreceived message that `pattern` matches, or else posts a receive.
    #[inline(always)]
    pub(super) fn receive(
        &mut self,
        portals: &mut Portals<'_>,
        pattern: ReceivePattern,
        into: Destination,
    ) -> Result<Key> {
        let lane = pattern.source.and_then(|source| self.lanes.get(source as usize));
        let is_watched = lane.is_some_and(|lane| matches!(lane.standing, Standing::Clear | Standing::Held));
        if !(likely(is_watched) && likely(self.unreceived.is_empty())) {
            let (portals, ReceivePattern { context, source, tag }) = (&mut portals.reborrow(), pattern);
            if !self.unreceived.is_empty()
                && let Some(message) = self.take_matching(portals, context, source, tag)
            {
                return Ok(self.receive_message(portals, message, into));
            } else if !is_watched {
                self.prepare_to_wait(portals, context, source, tag)?;
            }
        }
        portals.check_room_to_post()?;
        let (Destination { buffer, may_return }, (key, place)) = (into, self.operations.vacancy());
        let entry = portals.post(MESSAGES, pattern.masked(), buffer, key as u64);
        place.fill(Operation::Posted(Posted { entry, pattern, may_return, is_old: false }));
        Ok(key)
    }

    /// This and the next take a pattern in parts, which leaves it in registers on the usual path.
    #[inline(never)]
    fn take_matching(
        &mut self,
        portals: &mut Portals<'_>,
        context: u32,
        source: Option<u32>,
        tag: Option<u32>,
    ) -> Option<Unreceived> {
        self.take_unreceived(portals, ReceivePattern { context, source, tag })
    }

    /// A receive must end if those who could send to it are lost.
    #[inline(never)]
    fn prepare_to_wait(
        &mut self,
        portals: &mut Portals<'_>,
        context: u32,
        source: Option<u32>,
        tag: Option<u32>,
    ) -> Result<()> {
        self.check_sources(portals, ReceivePattern { context, source, tag })?;
        if source.is_none() {
            self.look_round_soon(portals);
        }
        Ok(())
    }

    /// A message has come whole.
    #[inline(always)]
    pub(super) fn on_whole(
        &mut self,
        portals: &mut Portals<'_>,
        peer: Peer,
        message: &Message,
        eager: &[u8],
    ) {
        let (bits, source) = (message.match_bits, message.rank);
        if likely(bits & CHARGED != 0)
            && likely((source as usize) < self.lanes.len())
            && let Some((admitted, _)) = portals.admit_at_head(
                (Arrival::put(peer, message, eager.len()), MatchKey { bits, source: source.into() }),
                #[inline(always)]
                |buffer, _| buffer.copy_in_truncated(0, eager),
            )
        {
            return self.on_matched(portals, admitted, (bits, source, message), eager, None);
        }
        self.on_arrival(&mut portals.reborrow(), peer, message, eager, None);
    }

    /// A message has come, with `eager` bytes of its payload: all, or none.
    #[inline(never)]
    pub(super) fn on_arrival(
        &mut self,
        portals: &mut Portals<'_>,
        peer: Peer,
        message: &Message,
        eager: &[u8],
        rendezvous: Option<Rendezvous>,
    ) {
        let (bits, source) = (message.match_bits, message.rank);
        if source as usize >= self.lanes.len() {
            return portals.connections().lose(peer, "it sent a message that makes no sense");
        } else if bits & CHARGED == 0 && self.overflow.is_barred(source, bits) {
            return self.refuse(portals, message, eager.len(), rendezvous);
        }
        let arrival = (Arrival::put(peer, message, eager.len()), MatchKey { bits, source: source.into() });
        match portals.admit(arrival, |buffer, _| buffer.copy_in_truncated(0, eager)) {
            Ok((admitted, _)) => {
                self.on_matched(portals, admitted, (bits, source, message), eager, rendezvous)
            }
            Err(_) => self.on_unexpected(portals, message, eager, rendezvous),
        }
    }

    #[inline(always)]
    fn on_matched(
        &mut self,
        portals: &mut Portals<'_>,
        admitted: Match,
        (bits, source, message): (u64, u32, &Message),
        eager: &[u8],
        rendezvous: Option<Rendezvous>,
    ) {
        let (length, sequence) =
            (rendezvous.as_ref().map_or(eager.len(), |rendezvous| rendezvous.length), self.next_sequence());
        let summary = Summary { source, tag: wire::tag_of(bits), length, sequence };
        if admitted.length < eager.len() {
            self.keep_overlong(summary.sequence, eager);
        }
        if bits & CHARGED != 0 {
            self.repay(portals, source, HEADER_COST + eager.len());
        } else {
            self.tell(portals, source, ControlKind::Accepted, message.data);
        }
        if let Some(rendezvous) = rendezvous {
            let (key, buffer) = portals.take_posted(admitted);
            let into = self.destination(key as Key, buffer);
            return self.go_on(portals, (key as Key, summary), (rendezvous, eager.len()), into);
        }
        let key = portals.end_posted(admitted) as Key;
        self.operations[key].fill(Operation::Done(summary));
        portals.core.tasks.wake(Topic::Message(key));
    }

    /// Counts a message that has arrived.
    #[inline(always)]
    pub(super) fn next_sequence(&mut self) -> u64 {
        self.arrivals += 1;
        self.arrivals
    }

    #[cold]
    fn keep_overlong(&mut self, sequence: u64, payload: &[u8]) {
        self.overlong.insert(sequence, payload.to_vec());
    }

    pub(super) fn destination(&self, key: Key, buffer: Buffer) -> Destination {
        let may_return = matches!(self.operations[key], Operation::Posted(Posted { may_return: true, .. }));
        Destination { buffer, may_return }
    }

    /// Goes on with a matched message that came by rendezvous, with so many bytes of its payload.
    fn go_on(
        &mut self,
        portals: &mut Portals<'_>,
        (key, summary): (Key, Summary),
        (rendezvous, eager): (Rendezvous, usize),
        into: Destination,
    ) {
        if eager == summary.length {
            portals.core.active.finish(rendezvous, Verdict::Received as u32);
            self.finish(portals, key, Ok(summary));
        } else {
            self.start_read(portals, (key, summary), rendezvous, into);
        }
    }

    /// Starts a receive of a message that has arrived.
    #[inline(never)]
    pub(super) fn receive_message(
        &mut self,
        portals: &mut Portals<'_>,
        message: Unreceived,
        into: Destination,
    ) -> Key {
        let key = self.operations.insert(Operation::Done(message.envelope.summary));
        match message.rest {
            Rest::Nothing => self.copy_eager(&message.envelope, message.eager, &into.buffer),
            _ => self.land(portals, key, message, into),
        }
        key
    }

    fn copy_eager(&mut self, envelope: &Envelope, eager: Vec<u8>, buffer: &Buffer) {
        buffer.copy_in(0, &eager[..eager.len().min(buffer.len())]);
        if eager.len() > buffer.len() {
            self.overlong.insert(envelope.summary.sequence, eager);
        } else {
            self.unreceived.recycle(eager);
        }
    }

    /// Gives a message that has arrived to the receive at `key`.
    pub(super) fn land(
        &mut self,
        portals: &mut Portals<'_>,
        key: Key,
        message: Unreceived,
        into: Destination,
    ) {
        let (summary, eager) = (message.envelope.summary, message.eager.len());
        self.copy_eager(&message.envelope, message.eager, &into.buffer);
        match message.rest {
            Rest::Nothing => self.finish(portals, key, Ok(summary)),
            Rest::AtSender(rendezvous) => self.go_on(portals, (key, summary), (rendezvous, eager), into),
            Rest::Reading(read) => self.adopt_read(portals, read, key, into.buffer),
        }
    }

    /// Ends a receive with `cause`, if it still waits for a message.
    pub(super) fn unpost(&mut self, portals: &mut Portals<'_>, key: Key, cause: Error) {
        if let Operation::Posted(Posted { entry, .. }) = self.operations[key]
            && portals.unlink(entry).is_ok()
        {
            self.finish(portals, key, Err(cause));
        }
    }

    /// A message has left the overflow space, or never needed it, and `cost` bytes of its sender's share are free.
    #[inline(always)]
    pub(super) fn repay(&mut self, portals: &mut Portals<'_>, source: u32, cost: usize) {
        let lane = &mut self.lanes[source as usize];
        lane.owed += cost as u32;
        if lane.owed as usize >= self.credit_batch {
            cold_path();
            let owed = std::mem::take(&mut lane.owed);
            self.tell(&mut portals.reborrow(), source, ControlKind::Credit, owed.into());
        }
    }
}
