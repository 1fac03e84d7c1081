//! Telling a program that cannot move within its limits from one that is only slow.
//!
//! A sender whose messages have lacked room for a whole time-out, and whose own program is blocked,
//! asks the receiver what its program waits for, then asks that rank, and so on. One rank with a
//! thread that can still act ends the inquiry: it may yet set the rest going. If all
//! [prove that they are blocked](crate::node::Core::is_every_thread_blocked), nothing ever will, and the waiting call fails.
//!
//! ```text
//! sender ── Question ─────────────────▶ the receiver, and then each rank that an answer names
//!        ◀─ Answer: moving, or blocked on one rank, or on anyone
//!        ── Stalled ──────────────────▶ the receiver, if the sender has no call here to fail
//! ```

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use super::dropping::MOST_ORPHANED_BYTES;
use super::service::{Messages, Operation};
use super::wire::ControlKind;
use crate::Error;
use crate::error::error;
use crate::portals::state::Portals;

/// The time between two looks at the sends that lack room, and at the receives from anyone.
const LOOK_ROUND: Duration = Duration::from_millis(250);

/// An answer is one of these, or the rank that the program waits for.
const MOVING: u64 = u64::MAX;
const ANYONE: u64 = u64::MAX - 1;

#[derive(Default)]
pub(super) struct Watch {
    next_look: Option<Duration>,
    inquiry: Option<Inquiry>,
    /// For each call of this layer that waits without a time-out, the rank that it waits for if it is one.
    pub waits: Vec<Option<u32>>,
    /// How many stalls have been found, and the latest. Each ends the waits that began before it.
    pub stalls: (u64, Option<Error>),
}

struct Inquiry {
    receiver: u32,
    started: Duration,
    /// The rank whose answer is awaited.
    asking: u32,
    unasked: VecDeque<u32>,
    seen: BTreeSet<u32>,
}

impl Messages {
    #[inline]
    pub(super) fn look_round_soon(&mut self, portals: &mut Portals<'_>) {
        if self.watch.next_look.is_none() {
            let due = portals.core.now() + LOOK_ROUND;
            self.watch.next_look = Some(due);
            portals.set_alarm(due);
        }
    }

    pub(super) fn look_round_if_due(&mut self, portals: &mut Portals<'_>, now: Duration) {
        match self.watch.next_look {
            Some(due) if due <= now => self.watch.next_look = None,
            Some(due) => return portals.set_alarm(due),
            None => return,
        }
        if self.look_at_wildcards(portals) | self.look_at_sends(portals, now) | self.give_notice(portals) {
            self.look_round_soon(portals);
        }
    }

    /// Watches the sources of the wildcard receives that linger, and says whether to look again.
    fn look_at_wildcards(&mut self, portals: &mut Portals<'_>) -> bool {
        let mut has_new = false;
        for (key, pattern) in self.posted().into_iter().filter(|(_, pattern)| pattern.source.is_none()) {
            let Operation::Posted(posted) = &mut self.operations[key] else { continue };
            if !std::mem::replace(&mut posted.is_old, true) {
                has_new = true;
            } else if let Err(cause) = self.watch_sources(portals, pattern) {
                self.unpost(portals, key, cause);
            }
        }
        has_new
    }

    /// Inquires into a pair that has stood still for too long, and says whether to look again.
    fn look_at_sends(&mut self, portals: &mut Portals<'_>, now: Duration) -> bool {
        let mut longest = None;
        for (&rank, pair) in &mut self.pairs {
            pair.still_since = pair.is_stuck().then(|| pair.still_since.unwrap_or(now));
            longest = longest.into_iter().chain(pair.still_since.map(|since| (since, rank))).min();
        }
        self.watch.inquiry.take_if(|inquiry| now - inquiry.started >= self.timeout / 2);
        let Some((since, receiver)) = longest else { return false };
        if now - since >= self.timeout
            && self.watch.inquiry.is_none()
            && let own = self.awaited(portals)
            && own != MOVING
        {
            // A rank that sends to itself asks itself too, for only an answer shows that the link works.
            let seen = BTreeSet::from_iter(Some(self.rank).filter(|&own| own != receiver));
            let mut inquiry =
                Inquiry { receiver, started: now, asking: receiver, unasked: VecDeque::new(), seen };
            self.widen(&mut inquiry, receiver.into());
            self.widen(&mut inquiry, own);
            self.ask_next(portals, inquiry);
        }
        true
    }

    /// What this rank's program has been waiting for, with nothing that could end the wait here.
    fn awaited(&self, portals: &Portals<'_>) -> u64 {
        if !portals.core.is_every_thread_blocked() {
            return MOVING;
        }
        match self.watch.waits[..] {
            [Some(rank)] if portals.core.blocked_threads() == 1 => rank.into(),
            _ => ANYONE,
        }
    }

    fn widen(&self, inquiry: &mut Inquiry, awaited: u64) {
        let size = self.lanes.len() as u64;
        let ranks = if awaited < size { awaited..awaited + 1 } else { 0..size };
        if (inquiry.seen.len() as u64) < size {
            inquiry.unasked.extend(ranks.map(|rank| rank as u32).filter(|&rank| inquiry.seen.insert(rank)));
        }
    }

    fn ask_next(&mut self, portals: &mut Portals<'_>, mut inquiry: Inquiry) {
        while let Some(rank) = inquiry.unasked.pop_front() {
            if self.reach(portals, rank).is_ok() {
                self.watch.inquiry = Some(Inquiry { asking: rank, ..inquiry });
                return self.tell(portals, rank, ControlKind::Question, 0);
            }
        }
        let receiver = inquiry.receiver;
        if portals.core.now() - inquiry.started >= self.timeout / 2
            || self.awaited(portals) == MOVING
            || self.pair(receiver).still_since.is_none_or(|it| it > inquiry.started)
        {
            return;
        }
        self.pair(receiver).still_since = None;
        if self.closing.has_begun {
            return self.break_with(portals, receiver, "it waits for something else than our last messages, and so does every rank that could change that");
        }
        if self.watch.waits.is_empty() {
            self.tell(portals, receiver, ControlKind::Stalled, 0);
        }
        self.declare_stall(self.rank, receiver);
    }

    pub(super) fn answer_question(&mut self, portals: &mut Portals<'_>, rank: u32) {
        self.tell(portals, rank, ControlKind::Answer, self.awaited(portals));
    }

    pub(super) fn take_answer(&mut self, portals: &mut Portals<'_>, rank: u32, awaited: u64) {
        let inquiry = self.watch.inquiry.take_if(|inquiry| inquiry.asking == rank);
        if let Some(mut inquiry) = inquiry.filter(|_| awaited != MOVING) {
            self.widen(&mut inquiry, awaited);
            self.ask_next(portals, inquiry);
        }
    }

    /// A sender has found a stall, and has no waiting call of this layer to say so.
    pub(super) fn hear_of_stall(&mut self, sender: u32) {
        self.declare_stall(sender, self.rank);
    }

    fn declare_stall(&mut self, sender: u32, receiver: u32) {
        // A send that has been refused lacks no room while it is being tried again.
        let reason = if sender == self.rank
            && !self.pair(receiver).lacks_room()
            && self.pair(receiver).orphans > 0
        {
            format!(
                "sends whose requests were dropped hold {MOST_ORPHANED_BYTES} bytes, rank {receiver} receives none"
            )
        } else {
            self.describe_limit(sender, receiver)
        };
        let cause = error!(
            LimitReached,
            "no progress is possible: {reason}, and every rank that could change that is waiting too; receive the \
             earlier messages first, or raise the limit"
        );
        tracing::warn!("{cause}");
        self.watch.stalls = (self.watch.stalls.0 + 1, Some(cause));
    }

    /// A rank is lost, which may leave a wildcard with no source and a question with no answer.
    pub(super) fn watch_without(&mut self, portals: &mut Portals<'_>, rank: u32) {
        if let Some(inquiry) = self.watch.inquiry.take_if(|inquiry| inquiry.asking == rank) {
            self.ask_next(portals, inquiry);
        }
        self.look_round_soon(portals);
    }
}
