//! A fair lock in each member's memory, which its CPU never touches.
//!
//! One word counts the readers inside, the tickets taken and the tickets served. A writer takes a
//! ticket, and enters when it is served and no reader is inside. A reader walks in if no ticket is
//! out. Otherwise it trades its count for a ticket, and when served, enters and serves the next.
//! So requests are granted in order, and the only atomic is an addition, which is never retried.
//!
//! ```text
//! waiter                        target's memory                      holder
//!   fetch-add: take ticket t ═════▶ word
//!   write: t is mine ═════════════▶ holders
//!   fetch-add 0: not yet ═════════▶ word
//!                                   word ◀═════════════ fetch-add: serve t
//!                                   holders ◀═════════ read: whose is t?
//!   ◀────────────────────────────────────────────────────────────── Wake
//!   fetch-add 0: served ══════════▶ word
//! ```
//!
//! The waiter writes and then looks, the holder adds and then reads, so one of them sees the other.
//! Each member also sets a byte at the target while it holds or wants the lock. A waiter that hears
//! nothing for a while reads those bytes, and watches the members that they name. A holder that
//! abandons the lock never releases it, and says so in its byte.

use std::sync::atomic::{Ordering::SeqCst, fence};
use std::time::Duration;

use super::control::LOCK;
use super::service::ControlKind;
use super::transfer::Place;
use super::{LockKind, Window};
use crate::error::error;
use crate::inspect::Topic;
use crate::{Error, Rank, Result};

/// How long a waiter goes without looking whether those ahead of it are alive.
const PATROL: Duration = Duration::from_millis(400);

const FIELD: u64 = (1 << 21) - 1;
pub(super) const READER: u64 = 1;
const SERVED: u64 = 1 << 21;
/// Tickets are on top, where they can overflow with no harm.
pub(super) const TICKET: u64 = 1 << 42;

#[derive(Clone, Copy)]
pub(super) struct Word(pub u64);

impl Word {
    pub(super) fn readers(self) -> u64 {
        self.0 & FIELD
    }

    pub(super) fn serving(self) -> u64 {
        (self.0 / SERVED) & FIELD
    }

    pub(super) fn next_ticket(self) -> u64 {
        (self.0 / TICKET) & FIELD
    }

    pub(super) fn has_queue(self) -> bool {
        self.serving() != self.next_ticket()
    }

    /// What the holder of a ticket adds to serve the next, with no carry into the tickets.
    pub(super) fn after(ticket: u64) -> u64 {
        if ticket == FIELD { (FIELD * SERVED).wrapping_neg() } else { SERVED }
    }
}

/// A member's byte at the target.
#[derive(Clone, Copy)]
enum Interest {
    None = 0,
    HoldsOrWants = 1,
    Abandoned = 2,
}

/// What it takes to give a lock back.
#[derive(Clone, Copy, Debug)]
pub(super) enum Hold {
    Unchecked,
    Shared,
    /// With this ticket.
    Exclusive(u64),
}

impl Window {
    /// Adds to a lock's word, and returns it as it was and as it became.
    #[inline]
    fn add_to_lock(&self, target: Rank, addend: u64) -> Result<(Word, Word)> {
        let old = self.fetch_add(Place::control(target, LOCK), addend)?;
        Ok((Word(old), Word(old.wrapping_add(addend))))
    }

    fn set_interest(&self, target: Rank, interest: Interest) -> Result<()> {
        self.write(Place::control(target, self.layout.interest(self.group.rank())), &[interest as u8])
    }

    pub(super) fn acquire(&self, target: Rank, kind: LockKind) -> Result<Hold> {
        self.with(|context| context.state.broken_locks.get(&target).cloned().map_or(Ok(()), Err))?;
        // A ticket that is given up is never served, so this rank must not take another.
        self.enter(target, kind).inspect_err(|cause| {
            self.with(|context| context.state.broken_locks.insert(target, cause.clone()));
        })
    }

    fn enter(&self, target: Rank, kind: LockKind) -> Result<Hold> {
        self.set_interest(target, Interest::HoldsOrWants)?;
        if kind == LockKind::Exclusive {
            let (old, _) = self.add_to_lock(target, TICKET)?;
            let ticket = old.next_ticket();
            self.await_turn(target, ticket, old, |word| word.readers() == 0)?;
            return Ok(Hold::Exclusive(ticket));
        }
        if self.add_to_lock(target, READER)?.0.has_queue() {
            let (old, new) = self.add_to_lock(target, TICKET - READER)?;
            if old.has_queue() && new.readers() == 0 {
                self.wake_first(target, new)?;
            }
            self.await_turn(target, old.next_ticket(), new, |_| true)?;
            let (_, new) = self.add_to_lock(target, Word::after(old.next_ticket()).wrapping_add(READER))?;
            self.wake_first(target, new)?;
        }
        Ok(Hold::Shared)
    }

    pub(super) fn release(&self, target: Rank, hold: Hold) -> Result<()> {
        let addend = match hold {
            Hold::Unchecked => return self.drain(target),
            Hold::Shared => READER.wrapping_neg(),
            Hold::Exclusive(ticket) => Word::after(ticket),
        };
        // The next holder must not meet operations that have failed, or that we have stopped waiting for.
        self.drain_if(target, |busy| self.is_unordered(busy))
            .inspect_err(|_| self.abandon_lock(target, hold))?;
        let (_, new) = self.add_to_lock(target, addend)?;
        if new.readers() == 0 || matches!(hold, Hold::Exclusive(_)) {
            self.wake_first(target, new)?;
        }
        self.set_interest(target, Interest::None)
    }

    /// Keeps a lock for good, and makes its waiters fail. A step of this fails only if the target
    /// and this rank have lost each other, which ends their waits too.
    #[cold]
    pub(super) fn abandon_lock(&self, target: Rank, hold: Hold) {
        let _ = self.set_interest(target, Interest::Abandoned);
        if matches!(hold, Hold::Shared) {
            // Readers walk in while no ticket is out. Behind one that is never served, they wait and look.
            let _ = self.add_to_lock(target, TICKET);
        }
        let _ = self.drain(target);
        let cause = self.abandoned_lock(target, self.group.rank());
        self.with(|context| context.state.broken_locks.insert(target, cause));
    }

    fn abandoned_lock(&self, target: Rank, holder: Rank) -> Error {
        let [target, holder] = [target, holder].map(|member| self.group.members()[member.0 as usize]);
        error!(
            PeerFailed,
            "the lock of rank {target} cannot be had: rank {holder} abandoned it, and may have left a change \
             half made; end each lock with `unlock`"
        )
    }

    /// Wakes the holder of the ticket that is being served, if there is one and it has said who it is.
    fn wake_first(&self, target: Rank, word: Word) -> Result<()> {
        if word.has_queue() {
            let mut holder = [0; 2];
            self.read(Place::control(target, self.layout.ticket_holder(word.serving())), &mut holder)?;
            // It may be stale or half written. A needless control message costs its reader one look.
            let holder = Rank(u32::from(u16::from_ne_bytes(holder)).wrapping_sub(1));
            if holder.0 < self.members.count() && holder != self.group.rank() {
                self.with(|context| context.tell(holder, ControlKind::Wake));
            }
        }
        Ok(())
    }

    fn await_turn(&self, target: Rank, ticket: u64, word: Word, admits: fn(Word) -> bool) -> Result<()> {
        let is_ours = |word: Word| word.serving() == ticket && admits(word);
        if is_ours(word) {
            return Ok(());
        }
        let name = self.group.rank().0 as u16 + 1;
        self.write(Place::control(target, self.layout.ticket_holder(ticket)), &name.to_ne_bytes())?;
        fence(SeqCst);
        self.with(|context| context.state.queued_at.insert(target));
        let outcome = self.sleep_until(target, is_ours);
        self.with(|context| context.state.queued_at.remove(&target));
        outcome
    }

    /// Looks at a lock's word whenever there is cause to, until it `is_ours`.
    fn sleep_until(&self, target: Rank, is_ours: impl Fn(Word) -> bool) -> Result<()> {
        let (mut losses, mut is_suspicious) = (self.with(|context| context.desk.losses), false);
        let deadline = self.deadline();
        loop {
            let wakes = self.with(|context| context.state.wakes);
            let obstacle = if is_suspicious { self.patrol(target) } else { Ok(()) };
            if is_ours(self.add_to_lock(target, 0)?.0) {
                return Ok(());
            }
            obstacle?;
            let Some(nap) = self.cut_short(PATROL, deadline) else {
                return Err(self.with(|context| context.give_up("the lock of", Some(target))));
            };
            let (runner, topic) = (self.group.node().runner(), || Topic::Lock(self.place));
            let woken = runner.wait_on(topic, Some(nap), |worker| {
                self.within(worker, |context| {
                    let is_calm = std::mem::replace(&mut losses, context.desk.losses) == losses;
                    (!is_calm || context.state.wakes != wakes).then_some(is_calm)
                })
            })?;
            is_suspicious = woken != Some(true);
        }
    }

    /// Fails if a member that holds or wants a target's lock is gone, is cut off from the target, or has abandoned it.
    #[cold]
    fn patrol(&self, target: Rank) -> Result<()> {
        let interested = || {
            let mut bytes = vec![0; self.members.count() as usize];
            self.read(Place::control(target, self.layout.interest(Rank(0))), &mut bytes).map(|()| bytes)
        };
        let interests = interested()?;
        if let Some(holder) = interests.iter().position(|&byte| byte == Interest::Abandoned as u8) {
            return Err(self.abandoned_lock(target, Rank(holder as u32)));
        }
        let members = (0..).map(Rank).zip(interests).filter(|&(_, byte)| byte != Interest::None as u8);
        let gone: Vec<_> = self.with(|context| {
            let mut cause_for = |member| {
                let cut_off = |it| context.state.cut_off.get(&context.state.in_job(it));
                let apart = cut_off(target)
                    .and(cut_off(member))
                    .filter(|_| ![target, context.state.rank].contains(&member));
                apart.cloned().or_else(|| context.watch(member).err())
            };
            members.filter_map(|(member, _)| Some((member, cause_for(member)?))).collect()
        });
        for (member, cause) in gone {
            self.with(|context| context.state.check_kept())?;
            // It may have unlocked just before it went.
            if interested()?[member.0 as usize] != Interest::None as u8 {
                return Err(error!(
                    PeerFailed,
                    "the lock of rank {target} cannot be had, for one who holds or wants it is gone: {cause}"
                ));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tickets_wrap_without_touching_the_other_counts() {
        let mut word = Word(5 * READER);
        for _ in 0..4 * FIELD + 9 {
            let ticket = word.next_ticket();
            assert!(word.serving() == ticket && word.readers() == 5);
            word.0 = word.0.wrapping_add(TICKET).wrapping_add(Word::after(ticket));
        }
    }
}
