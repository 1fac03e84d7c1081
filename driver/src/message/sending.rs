//! Sending: at once within the share, and otherwise in order from a queue for each receiver.
//!
//! ```text
//!             within the share, and no ack awaited
//!   Queued ──────────────────────────────────────────▶ Announced ──▶ ended by the answer
//!    ▲  │ beyond it, given a slot                         ▲          to its rendezvous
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
use super::service::{Key, Messages, Operation, Purpose, Summary};
use super::wire::{self, CHARGED, ControlKind, HEADER_COST, MESSAGES, RESUMED, Ticket, Verdict};
use crate::active::{Outcome, Protocol};
use crate::error::error;
use crate::portals::service::Service;
use crate::portals::state::Portals;
use crate::{Buffer, Error, Result};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    Queued,
    Unacked,
    Announced,
}

/// What a send's caller does.
#[derive(Clone, Copy)]
pub(super) struct Manner {
    /// Whether it must hear that the message has been matched.
    pub is_synchronous: bool,
    pub is_blocking: bool,
}

pub(super) struct Outgoing {
    pub target: u32,
    pub buffer: Buffer,
    /// Its context and its tag.
    pub bits: u64,
    is_synchronous: bool,
    is_blocking: bool,
    pub stage: Stage,
    /// Whether it has been sent by rendezvous, and the receiver has yet to answer.
    is_offered: bool,
    /// Whether it is counted in its pair's `beyond_share`.
    is_beyond_share: bool,
    pub is_cancelling: bool,
    pub sequence: u64,
}

impl Outgoing {
    pub(super) fn ticket(&self, key: Key) -> Ticket {
        self.sequence << 32 | key as u64
    }

    /// Whether a lack of room is all that makes it wait to be matched.
    pub(super) fn is_squeezed(&self, longest_eager: usize) -> bool {
        self.is_beyond_share && !self.is_synchronous && self.buffer.len() <= longest_eager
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
        let cost = HEADER_COST + data.len();
        if let Some(lane) = self.lanes.get_mut(target as usize)
            && data.len() <= self.longest_eager
            && lane.standing == Standing::Clear
            && cost <= lane.credit as usize
        {
            lane.credit -= cost as u32;
            if portals.try_send((lane.peer, Self::ID), MESSAGES, bits | CHARGED, data) {
                return true;
            }
            lane.credit += cost as u32;
        }
        crate::hint::cold_path();
        false
    }

    /// Queues a send behind the others to its target, and starts what may go.
    pub(super) fn send(
        &mut self,
        portals: &mut Portals<'_>,
        target: u32,
        (bits, Manner { is_synchronous, is_blocking }): (u64, Manner),
        buffer: Buffer,
    ) -> Result<Key> {
        self.check_partner(portals, target)?;
        self.slots.next_sequence += 1;
        self.slots.unfinished += 1;
        let key = self.operations.insert(Operation::Sending(Outgoing {
            target,
            buffer,
            bits,
            is_synchronous,
            is_blocking,
            stage: Stage::Queued,
            is_offered: false,
            is_beyond_share: false,
            is_cancelling: false,
            sequence: self.slots.next_sequence,
        }));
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
        while let Some((key, flags)) = self.next_to_go(rank) {
            self.launch(portals, key, flags);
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

    /// The next send to a rank that may go, and the flags of its match bits.
    fn next_to_go(&mut self, rank: u32) -> Option<(Key, u64)> {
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
        let flags = if cost <= self.lanes[rank as usize].credit as usize {
            // It would be admitted even if one before it were refused.
            (pair.unacked == 0).then_some(CHARGED)?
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
            if pair.is_barred { RESUMED } else { 0 }
        };
        pair.queue.pop_first();
        Some((key, flags))
    }

    fn launch(&mut self, portals: &mut Portals<'_>, key: Key, flags: u64) {
        let (longest_eager, is_beyond_share) = (self.longest_eager, self.options.shares && flags != CHARGED);
        self.count_beyond_share(key, is_beyond_share);
        let Operation::Sending(send) = &mut self.operations[key] else { return };
        let (target, lane) = (send.target, &mut self.lanes[send.target as usize]);
        let (to, header) = (
            (lane.peer, Self::ID),
            portals.put_message(MESSAGES, send.bits | flags, send.ticket(key)).header(),
        );
        let (active, payload) = (&mut portals.core.active, &send.buffer);
        let is_eager = payload.len() <= longest_eager && !is_beyond_share;
        send.is_offered = !is_eager || send.is_synchronous;
        if send.is_offered {
            let protocol = match (is_eager, send.is_blocking) {
                (true, _) => Protocol::Confirmed,
                (false, true) => Protocol::Attended,
                (false, false) => Protocol::Rendezvous,
            };
            active.send(to, &header, (payload.clone(), protocol), Some(Purpose::Send.token(key)));
        } else if !active.try_send(to, || header, payload.len(), |frame| payload.copy_out(0, frame)) {
            let token = (flags == CHARGED).then(|| Purpose::Copy.token(0));
            active.send(to, &header, (payload.snapshot(&[]), Protocol::InOrder), token);
        }
        if flags == CHARGED {
            lane.credit -= (HEADER_COST + if is_eager { payload.len() } else { 0 }) as u32;
            self.accepted(portals, key);
        } else {
            send.stage = Stage::Unacked;
            self.slots.taken += 1;
            self.pair(target).unacked += 1;
        }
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
        if !send.is_offered {
            self.end_send(portals, key, Ok(()));
        } else if is_cancelling {
            self.tell(portals, target, ControlKind::Cancel, ticket);
        }
    }

    /// The receiver has accepted or refused a send beyond our share.
    pub(super) fn acknowledged(
        &mut self,
        portals: &mut Portals<'_>,
        rank: u32,
        ticket: Ticket,
        is_accepted: bool,
    ) {
        let key = ticket as u32 as Key;
        let is_meant =
            |send: &Outgoing| (send.target, send.ticket(key), send.stage) == (rank, ticket, Stage::Unacked);
        let is_cancelling = match self.operations.get(key) {
            Some(Operation::Sending(send)) if is_meant(send) && (is_accepted || !send.is_offered) => {
                send.is_cancelling
            }
            _ => return self.break_with(portals, rank, "it acknowledged a message that we had not sent"),
        };
        self.give_slot_back(key);
        let pair = self.pair(rank);
        pair.is_barred = !is_accepted;
        if is_accepted {
            pair.still_since = None;
            self.recovery.note_acceptance();
            self.accepted(portals, key);
        } else {
            if is_cancelling {
                self.end_send(portals, key, Err(cancelled()));
            } else {
                pair.refused.push(key);
                self.count_beyond_share(key, false);
            }
            self.statistics.refused_sends += 1;
            self.recovery.note_refusal();
            self.raise_alarm(portals);
        }
        self.join_barrier_if_drained(portals);
        self.hand_out_slots(portals);
        self.pump(portals, rank);
    }

    fn give_slot_back(&mut self, key: Key) {
        let send = self.outgoing(key);
        if send.stage == Stage::Unacked {
            let target = send.target;
            send.stage = Stage::Queued;
            self.slots.taken -= 1;
            self.pair(target).unacked -= 1;
        }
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

    /// The rendezvous of a send has ended.
    pub(super) fn on_answer(&mut self, portals: &mut Portals<'_>, key: Key, outcome: Outcome) {
        let send = self.outgoing(key);
        let (rank, stage) = (send.target, send.stage);
        send.is_offered = false;
        let outcome = match outcome {
            Outcome::Declined(verdict) if verdict == Verdict::Refused as u32 && stage == Stage::Unacked => {
                return;
            }
            Outcome::Done => Ok(()),
            Outcome::Declined(verdict) if verdict == Verdict::Cancelled as u32 => Err(cancelled()),
            Outcome::Declined(_) => {
                Err(error!(PeerFailed, "rank {rank} closed without receiving the message"))
            }
            Outcome::Lost => Err(self.note_loss(portals, rank)),
        };
        self.end_send(portals, key, outcome);
        self.pair(rank).still_since = None;
        self.pump(portals, rank);
    }

    /// Ends a send that is in no queue, and whose memory the receiver cannot read any more.
    pub(super) fn end_send(&mut self, portals: &mut Portals<'_>, key: Key, outcome: Result<()>) {
        self.give_slot_back(key);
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

    pub(super) fn fail_sends_to(&mut self, portals: &mut Portals<'_>, rank: u32, cause: &Error) {
        let pair = self.pair(rank);
        pair.queue.clear();
        pair.refused.clear();
        let fails = |operation: &Operation| matches!(operation, Operation::Sending(send) if send.target == rank && !send.is_offered);
        let keys: Vec<Key> = self.operations.iter().filter(|(_, it)| fails(it)).map(|(key, _)| key).collect();
        keys.into_iter().for_each(|key| self.end_send(portals, key, Err(cause.clone())));
        self.join_barrier_if_drained(portals);
        self.hand_out_slots(portals);
    }
}

#[cold]
pub(super) fn cancelled() -> Error {
    error!(Cancelled, "the operation was cancelled")
}
