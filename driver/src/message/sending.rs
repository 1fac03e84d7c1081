//! Sending: at once within the share, and otherwise in order from a queue for each receiver.
//!
//! ```text
//!             within the share, and no ack awaited
//!   Queued ──────────────────────────────────────────▶ Announced ──▶ ended by a note: Received,
//!    ▲  │ beyond it, given a slot                         ▲          Cancelled or Unreadable
//!    │  └────────────────────────▶ Unacked ───────────────┘
//!    └────────── refused ─────────────┘       accepted
//! ```
//!
//! An eager send that is not synchronous ends in place of being announced. A send holds a slot only
//! while it is unacked, so no recovery ever waits for a receive to be posted.

use std::collections::VecDeque;

use super::dropping::note_failed_send;
use super::operations::SENT;
use super::peers::Standing;
use super::service::{Key, Messages, Operation, Summary};
use super::wire::{self, CHARGED, EXPOSED, HEADER_COST, MESSAGES, Note, PULL, SYNC, Ticket};
use crate::error::error;
use crate::portals::direct::{Admission, Destination, Envelope, NO_LABEL};
use crate::portals::state::Portals;
use crate::portals::{EntryHandle, EntryOptions, Failure, MatchEntry};
use crate::{Buffer, Error, Rank, Result};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    Queued,
    Unacked,
    Announced,
}

pub(super) struct Outgoing {
    pub target: u32,
    pub buffer: Buffer,
    /// Its context, its tag, and [`SYNC`].
    pub bits: u64,
    pub stage: Stage,
    /// Whether it was last sent as a header alone.
    is_pulled: bool,
    /// Whether it is counted in its pair's `beyond_share`.
    is_beyond_share: bool,
    pub is_cancelling: bool,
    pub sequence: u64,
    /// The entry from which its data is pulled.
    pub exposed: Option<EntryHandle>,
}

impl Outgoing {
    pub(super) fn ticket(&self, key: Key) -> Ticket {
        self.sequence << 32 | key as u64
    }

    /// Whether a lack of room is all that makes it wait to be matched.
    pub(super) fn is_squeezed(&self, longest_eager: usize) -> bool {
        self.is_beyond_share && self.bits & SYNC == 0 && self.buffer.len() <= longest_eager
    }
}

#[derive(Default)]
pub(super) struct Slots {
    /// Sends that await an ack.
    pub taken: usize,
    /// The ranks whose next send wants a slot, in order.
    waiting: VecDeque<u32>,
    /// Sends that have yet to end.
    pub unfinished: usize,
    next_sequence: u64,
}

impl Messages {
    /// Sends an eager message within the share, if it can go at once. It leaves no state.
    #[inline(always)]
    pub(super) fn try_send(
        &mut self,
        portals: &mut Portals<'_>,
        target: u32,
        bits: u64,
        data: &Buffer,
    ) -> bool {
        let Some(lane) = self.lanes.get_mut(target as usize).filter(|_| data.len() <= self.longest_eager)
        else {
            return false;
        };
        let cost = (HEADER_COST + data.len()) as u32;
        let envelope = Envelope {
            bits: bits | CHARGED,
            data: data.len() as u64,
            label: NO_LABEL,
            rank: target,
            sequence: 0,
        };
        let sent = lane.standing == Standing::Clear
            && cost <= lane.credit
            && portals.try_put_assured(Destination { peer: lane.peer, portal: MESSAGES }, &envelope, data);
        if sent {
            lane.credit -= cost;
        }
        sent
    }

    /// Queues a send behind the others to its target, and starts what may go.
    pub(super) fn send(
        &mut self,
        portals: &mut Portals<'_>,
        target: u32,
        bits: u64,
        buffer: Buffer,
    ) -> Result<Key> {
        self.check_partner(portals, target)?;
        self.slots.next_sequence += 1;
        self.slots.unfinished += 1;
        let key = self.operations.insert(|| {
            Operation::Sending(Outgoing {
                target,
                buffer,
                bits,
                stage: Stage::Queued,
                is_pulled: false,
                is_beyond_share: false,
                is_cancelling: false,
                sequence: self.slots.next_sequence,
                exposed: None,
            })
        });
        let pair = self.pairs.entry(target).or_default();
        pair.queue.insert(self.slots.next_sequence, key);
        pair.unfinished += 1;
        self.pump(portals, target);
        Ok(key)
    }

    pub(super) fn outgoing(&mut self, key: Key) -> &mut Outgoing {
        let Operation::Sending(send) = &mut self.operations[key] else {
            unreachable!("only sends are queued")
        };
        send
    }

    /// Starts as many of the sends that wait for a rank as may go.
    pub(super) fn pump(&mut self, portals: &mut Portals<'_>, rank: u32) {
        while let Some((key, admission)) = self.next_to_go(rank) {
            self.launch(portals, key, admission);
        }
        let pair = self.pair(rank);
        let (lacks_room, is_held) = (pair.lacks_room(), pair.is_held());
        if let standing @ (Standing::Clear | Standing::Held) = &mut self.lanes[rank as usize].standing {
            *standing = if is_held { Standing::Held } else { Standing::Clear };
        }
        if lacks_room {
            self.look_round_soon(portals);
        }
    }

    fn next_to_go(&mut self, rank: u32) -> Option<(Key, Admission)> {
        let pair = self.pairs.get_mut(&rank).filter(|pair| pair.loss.is_none())?;
        if !pair.refused.is_empty() {
            if pair.unacked > 0 {
                return None;
            }
            for key in pair.refused.drain(..) {
                if let Operation::Sending(send) = &self.operations[key] {
                    pair.queue.insert(send.sequence, key);
                }
            }
        }
        let (_, &key) = pair.queue.first_key_value()?;
        let Operation::Sending(Outgoing { buffer, .. }) = &self.operations[key] else { return None };
        let cost = HEADER_COST + if buffer.len() <= self.longest_eager { buffer.len() } else { 0 };
        let admission = if cost <= self.lanes[rank as usize].credit as usize {
            // It would be admitted even if one before it were refused.
            (pair.unacked == 0).then_some(Admission::Assured)?
        } else {
            // One receiver never takes every slot, and after a refusal one send tries the way.
            let window = if pair.is_barred { 1 } else { self.options.send_slots.div_ceil(2) };
            if pair.unacked >= window || pair.beyond_share >= self.options.headers_beyond_share() {
                return None;
            }
            if self.recovery.is_halted() || self.slots.taken >= self.options.send_slots {
                self.slots.waiting.extend((!std::mem::replace(&mut pair.wants_slot, true)).then_some(rank));
                return None;
            }
            if pair.is_barred { Admission::Resumed } else { Admission::Tentative }
        };
        pair.queue.pop_first();
        Some((key, admission))
    }

    fn launch(&mut self, portals: &mut Portals<'_>, key: Key, admission: Admission) {
        let (longest_eager, is_assured) = (self.longest_eager, admission == Admission::Assured);
        let is_beyond_share = self.options.shares && !is_assured;
        let send = self.outgoing(key);
        let (target, length) = (send.target, send.buffer.len());
        send.is_pulled = length > longest_eager || is_beyond_share;
        if send.is_pulled
            && let Err(cause) = self.expose(portals, key)
        {
            return self.end_send(portals, key, Err(cause));
        }
        self.count_beyond_share(key, is_beyond_share);

        let (lane, nothing) = (self.lanes[target as usize], self.nothing);
        let send = self.outgoing(key);
        let flags = if send.is_pulled { PULL } else { 0 } | if is_assured { CHARGED } else { 0 };
        let envelope = Envelope {
            bits: send.bits | flags,
            data: length as u64,
            label: send.ticket(key),
            rank: target,
            sequence: 0,
        };
        let payload = if send.is_pulled { &Buffer::empty() } else { &send.buffer };
        let destination = Destination { peer: lane.peer, portal: MESSAGES };
        portals.put_direct(destination, (&envelope, payload), admission, (nothing, key as u64));
        if is_assured {
            self.lanes[target as usize].credit -= wire::charge_of(&envelope) as u32;
            self.accepted(portals, key);
        } else {
            send.stage = Stage::Unacked;
            self.slots.taken += 1;
            self.pair(target).unacked += 1;
        }
    }

    /// Links the entry from which the receiver pulls a send's data.
    fn expose(&mut self, portals: &mut Portals<'_>, key: Key) -> Result<()> {
        #[cfg(feature = "sim")]
        if self.fragments.delays_link(self.outgoing_ticket(key)) {
            return Ok(());
        }
        self.link_exposed(portals, key)
    }

    #[cfg(feature = "sim")]
    fn outgoing_ticket(&self, key: Key) -> Ticket {
        if let Operation::Sending(send) = &self.operations[key] { send.ticket(key) } else { 0 }
    }

    pub(super) fn link_exposed(&mut self, portals: &mut Portals<'_>, key: Key) -> Result<()> {
        let send = self.outgoing(key);
        if send.exposed.is_none() && !send.buffer.is_empty() {
            let entry = MatchEntry::new(&send.buffer).matching(send.ticket(key), 0).source(Rank(send.target));
            send.exposed = Some(portals.append(EXPOSED, MatchEntry { options: EntryOptions::GET, ..entry })?);
        }
        Ok(())
    }

    fn count_beyond_share(&mut self, key: Key, is_beyond: bool) {
        let Operation::Sending(send) = &mut self.operations[key] else { return };
        if send.is_beyond_share != is_beyond {
            let pair = self.pairs.entry(send.target).or_default();
            pair.squeezed -= usize::from(send.is_squeezed(self.longest_eager));
            send.is_beyond_share = is_beyond;
            pair.squeezed += usize::from(send.is_squeezed(self.longest_eager));
            pair.beyond_share = if is_beyond { pair.beyond_share + 1 } else { pair.beyond_share - 1 };
        }
    }

    /// The receiver has the send's header, or is sure to take it.
    fn accepted(&mut self, portals: &mut Portals<'_>, key: Key) {
        let send = self.outgoing(key);
        let (target, ticket, is_cancelling) = (send.target, send.ticket(key), send.is_cancelling);
        send.stage = Stage::Announced;
        if !send.is_pulled && send.bits & SYNC == 0 {
            self.end_send(portals, key, Ok(()));
        } else if is_cancelling {
            self.tell(portals, target, Note::Cancel, ticket);
        }
    }

    pub(super) fn acknowledged(&mut self, portals: &mut Portals<'_>, key: Key, failure: Option<Failure>) {
        let &mut Outgoing { target, is_cancelling, .. } = self.outgoing(key);
        self.slots.taken -= 1;
        let pair = self.pair(target);
        pair.unacked -= 1;
        match failure {
            None if pair.loss.is_none() => {
                (pair.is_barred, pair.still_since) = (false, None);
                self.recovery.note_acceptance();
                self.accepted(portals, key);
            }
            Some(Failure::PortalDisabled) if pair.loss.is_none() => {
                pair.is_barred = true;
                if is_cancelling {
                    self.end_send(portals, key, Err(cancelled()));
                } else {
                    pair.refused.push(key);
                    self.outgoing(key).stage = Stage::Queued;
                    self.count_beyond_share(key, false);
                }
                self.statistics.refused_sends += 1;
                self.recovery.note_refusal();
                self.raise_alarm(portals);
            }
            None | Some(Failure::PortalDisabled | Failure::Undeliverable) => {
                let cause = self.note_loss(portals, target);
                self.end_send(portals, key, Err(cause));
            }
            Some(other) => {
                let cause = error!(PeerFailed, "rank {target} takes no messages: {other}");
                self.end_send(portals, key, Err(cause));
            }
        }
        self.join_barrier_if_drained(portals);
        self.hand_out_slots(portals);
        self.pump(portals, target);
    }

    /// Gives the free slots to the ranks that have waited longest.
    pub(super) fn hand_out_slots(&mut self, portals: &mut Portals<'_>) {
        while !self.recovery.is_halted()
            && self.slots.taken < self.options.send_slots
            && let Some(rank) = self.slots.waiting.pop_front()
        {
            self.pair(rank).wants_slot = false;
            self.pump(portals, rank);
        }
    }

    pub(super) fn credited(&mut self, portals: &mut Portals<'_>, rank: u32, bytes: u64) {
        let (share, lane) = (self.options.share(self.lanes.len()), &mut self.lanes[rank as usize]);
        if bytes > share as u64 - u64::from(lane.credit) {
            return self.break_with(portals, rank, "it returned more of our share than we had used");
        }
        lane.credit += bytes as u32;
        self.pair(rank).still_since = None;
        self.pump(portals, rank);
    }

    /// The place of the announced send to `rank` that has this ticket.
    pub(super) fn announced(&self, rank: u32, ticket: Ticket) -> Option<Key> {
        let key = ticket as u32 as Key;
        let Operation::Sending(send) = self.operations.get(key)? else { return None };
        (send.target == rank && send.stage == Stage::Announced && send.ticket(key) == ticket).then_some(key)
    }

    /// The receiver says what has become of an announced send.
    pub(super) fn answered(&mut self, portals: &mut Portals<'_>, rank: u32, ticket: Ticket, note: Note) {
        let Some(key) = self.announced(rank, ticket) else { return };
        let outcome = match note {
            Note::Received => Ok(()),
            Note::Cancelled => Err(cancelled()),
            Note::Discarded => Err(error!(PeerFailed, "rank {rank} closed without receiving the message")),
            _ => Err(error!(TimedOut, "rank {rank} matched the message, but could not pull its data")),
        };
        self.end_send(portals, key, outcome);
        self.pair(rank).still_since = None;
        self.pump(portals, rank);
    }

    /// Ends a send that is in no queue, and holds no slot.
    pub(super) fn end_send(&mut self, portals: &mut Portals<'_>, key: Key, outcome: Result<()>) {
        self.withdraw_data(portals, key);
        self.count_beyond_share(key, false);
        self.slots.unfinished -= 1;
        let (source, send) = (self.rank, self.outgoing(key));
        let (tag, length, target) = (wire::tag_of(send.bits), send.buffer.len(), send.target);
        self.pair(target).unfinished -= 1;
        if !self.end_orphan(key) {
            self.finish(portals, key, outcome.map(|()| Summary { source, tag, length, sequence: SENT }));
        } else if let Err(cause) = outcome {
            note_failed_send(portals, cause);
        }
    }

    /// Makes sure that the receiver cannot read a send's memory any more.
    pub(super) fn withdraw_data(&mut self, portals: &mut Portals<'_>, key: Key) {
        let send = self.outgoing(key);
        let target = send.target;
        if let Some(entry) = send.exposed.take().filter(|&entry| portals.unlink(entry).is_err()) {
            self.break_with(portals, target, "it was still reading a message that had ended");
            self.pair(target).abandoned.push(entry);
        }
    }

    pub(super) fn fail_sends_to(&mut self, portals: &mut Portals<'_>, rank: u32, cause: &Error) {
        let pair = self.pair(rank);
        pair.queue.clear();
        pair.refused.clear();
        let fails = |operation: &Operation| matches!(operation, Operation::Sending(send) if send.target == rank && send.stage != Stage::Unacked);
        let keys: Vec<Key> = self.operations.iter().filter(|(_, it)| fails(it)).map(|(key, _)| key).collect();
        keys.into_iter().for_each(|key| self.end_send(portals, key, Err(cause.clone())));
    }
}

#[cold]
pub(super) fn cancelled() -> Error {
    error!(Cancelled, "the operation was cancelled")
}
