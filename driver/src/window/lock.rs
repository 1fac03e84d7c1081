//! Passive target: a fair lock in each member's memory, which its CPU never touches.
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
//!   ◀──────────────────────────────────────────────────────── note: wake
//!   fetch-add 0: served ══════════▶ word
//! ```
//!
//! The waiter writes and then looks, the holder adds and then reads, so one of them sees the other.
//! Each member also sets a byte at the target while it holds or wants the lock. A waiter that hears
//! nothing for a while reads those bytes, and watches the members that they name.

use std::ops::Deref;
use std::sync::atomic::{Ordering::SeqCst, fence};
use std::time::Duration;

use super::control::LOCK;
use super::epoch::Scope;
use super::service::Note;
use super::state::Opened;
use super::transfer::Place;
use super::{Assertions, Context, Epoch, Window};
use crate::error::error;
use crate::inspect::Topic;
use crate::{Rank, Result};

/// How long a waiter goes without looking whether those ahead of it are alive.
const PATROL: Duration = Duration::from_millis(400);

const FIELD: u64 = (1 << 21) - 1;
const READER: u64 = 1;
const SERVED: u64 = 1 << 21;
/// Tickets are on top, where they can overflow with no harm.
const TICKET: u64 = 1 << 42;

#[derive(Clone, Copy)]
struct Word(u64);

impl Word {
    fn readers(self) -> u64 {
        self.0 & FIELD
    }

    fn serving(self) -> u64 {
        (self.0 / SERVED) & FIELD
    }

    fn next_ticket(self) -> u64 {
        (self.0 / TICKET) & FIELD
    }

    fn has_queue(self) -> bool {
        self.serving() != self.next_ticket()
    }

    /// What the holder of a ticket adds to serve the next, with no carry into the tickets.
    fn after(ticket: u64) -> u64 {
        if ticket == FIELD { (FIELD * SERVED).wrapping_neg() } else { SERVED }
    }
}

/// Whom a lock keeps out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum LockKind {
    /// Only exclusive holders.
    Shared,
    /// Every other holder.
    Exclusive,
}

#[derive(Clone, Copy, Debug)]
enum Hold {
    Unchecked,
    Shared,
    /// With this ticket.
    Exclusive(u64),
}

/// An epoch in which this rank may access the members that it has locked, whatever they are doing.
///
/// Dropping it unlocks, with no word of any failure.
#[derive(Debug)]
#[must_use = "dropping it unlocks at once"]
pub struct Lock<'w> {
    epoch: Epoch<'w>,
    hold: Hold,
}

impl Window {
    /// Waits for the lock of `target`, which may be this rank. Requests are granted in the order in
    /// which they reach it. With [`NO_CHECK`](Assertions::NO_CHECK), locking and unlocking send nothing.
    /// A rank may hold locks on several targets, and should take them in one order everywhere.
    ///
    /// # Errors
    ///
    /// [`InUse`](crate::ErrorKind::InUse) if this rank has locked the target already, or is inside
    /// another kind of access epoch. [`PeerFailed`](crate::ErrorKind::PeerFailed) if the target is
    /// lost, or a member that holds or wants its lock is; that lock then stays out of use.
    pub fn lock(&self, target: Rank, kind: LockKind, assertions: Assertions) -> Result<Lock<'_>> {
        assertions.check(Assertions::NO_CHECK, "a lock")?;
        self.check_member(target)?;
        self.with(|context| {
            context.check_alive(target)?;
            let state = &mut *context.state;
            let is_free = matches!(state.opened, Opened::Nothing | Opened::Locks);
            state.permit(is_free && !state.locks.contains(&target), "lock")?;
            state.locks.insert(target);
            state.opened = Opened::Locks;
            Result::<_>::Ok(())
        })?;
        let mut lock = Lock { epoch: Epoch::new(self, Scope::One(target)), hold: Hold::Unchecked };
        if !assertions.contains(Assertions::NO_CHECK) {
            lock.hold = self.acquire(target, kind)?;
        }
        Ok(lock)
    }

    /// Takes a shared lock on every member, in the order of their ranks. With
    /// [`NO_CHECK`](Assertions::NO_CHECK) it sends nothing, and connects to nobody.
    ///
    /// # Errors
    ///
    /// As for [`Self::lock`]. It then holds none.
    pub fn lock_all(&self, assertions: Assertions) -> Result<Lock<'_>> {
        assertions.check(Assertions::NO_CHECK, "a lock")?;
        self.with(|Context { state, .. }| {
            state
                .permit(state.opened == Opened::Nothing, "lock all")
                .map(|()| state.opened = Opened::AllLocks)
        })?;
        let mut lock = Lock { epoch: Epoch::new(self, Scope::Everyone), hold: Hold::Unchecked };
        if !assertions.contains(Assertions::NO_CHECK) {
            for target in 0..self.members.count() {
                self.acquire(Rank(target), LockKind::Shared).inspect_err(|_| {
                    (0..target).for_each(|held| drop(self.release(Rank(held), Hold::Shared)));
                })?;
            }
            lock.hold = Hold::Shared;
        }
        Ok(lock)
    }

    /// Adds to a lock's word, and returns it as it was and as it became.
    #[inline]
    fn add_to_lock(&self, target: Rank, addend: u64) -> Result<(Word, Word)> {
        let old = self.fetch_add(Place::control(target, LOCK), addend)?;
        Ok((Word(old), Word(old.wrapping_add(addend))))
    }

    fn set_interest(&self, target: Rank, is_interested: bool) -> Result<()> {
        self.write(Place::control(target, self.layout.interest(self.group.rank())), &[is_interested.into()])
    }

    fn acquire(&self, target: Rank, kind: LockKind) -> Result<Hold> {
        self.with(|context| context.state.broken_locks.get(&target).cloned().map_or(Ok(()), Err))?;
        // A ticket that is given up is never served, so this rank must not take another.
        self.enter(target, kind).inspect_err(|cause| {
            self.with(|context| context.state.broken_locks.insert(target, cause.clone()));
        })
    }

    fn enter(&self, target: Rank, kind: LockKind) -> Result<Hold> {
        self.set_interest(target, true)?;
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

    fn release(&self, target: Rank, hold: Hold) -> Result<()> {
        let addend = match hold {
            Hold::Unchecked => return self.drain(target),
            Hold::Shared => READER.wrapping_neg(),
            Hold::Exclusive(ticket) => Word::after(ticket),
        };
        let ordered = self.drain_if(target, |busy| self.is_unordered(busy));
        if ordered.is_err() {
            // The next holder must not meet operations that we have stopped waiting for.
            self.with(|context| context.state.check_kept())?;
        }
        let (_, new) = self.add_to_lock(target, addend)?;
        if new.readers() == 0 || matches!(hold, Hold::Exclusive(_)) {
            self.wake_first(target, new)?;
        }
        self.set_interest(target, false).and(ordered)
    }

    /// Wakes the holder of the ticket that is being served, if there is one and it has said who it is.
    fn wake_first(&self, target: Rank, word: Word) -> Result<()> {
        if word.has_queue() {
            let mut holder = [0; 2];
            self.read(Place::control(target, self.layout.ticket_holder(word.serving())), &mut holder)?;
            // It may be stale or half written. A needless note costs its reader one look.
            let holder = Rank(u32::from(u16::from_ne_bytes(holder)).wrapping_sub(1));
            if holder.0 < self.members.count() && holder != self.group.rank() {
                self.with(|context| context.tell(holder, Note::Wake));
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
            let woken = runner.wait_on(topic, Some(nap), |engine| {
                self.within(engine, |context| {
                    let is_calm = std::mem::replace(&mut losses, context.desk.losses) == losses;
                    (!is_calm || context.state.wakes != wakes).then_some(is_calm)
                })
            })?;
            is_suspicious = woken != Some(true);
        }
    }

    /// Fails if a member that holds or wants a target's lock is gone.
    #[cold]
    fn patrol(&self, target: Rank) -> Result<()> {
        let interested = || {
            let mut bytes = vec![0; self.members.count() as usize];
            self.read(Place::control(target, self.layout.interest(Rank(0))), &mut bytes).map(|()| bytes)
        };
        let members = (0..).map(Rank).zip(interested()?).filter(|&(_, byte)| byte != 0);
        let gone: Vec<_> = self.with(|context| {
            let cause = |(member, _)| {
                context.inquire(member);
                Some((member, context.watch(member).err()?))
            };
            members.filter_map(cause).collect()
        });
        for (member, cause) in gone {
            self.with(|context| context.state.check_kept())?;
            // It may have unlocked just before it went.
            if interested()?[member.0 as usize] != 0 {
                return Err(error!(
                    PeerFailed,
                    "the lock of rank {target} cannot be had, for one who holds or wants it is gone: {cause}"
                ));
            }
        }
        Ok(())
    }
}

impl Lock<'_> {
    /// Waits until the operations started on `target` have taken effect there.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if it is not locked;
    /// [`PeerFailed`](crate::ErrorKind::PeerFailed) if it is lost.
    #[inline]
    pub fn flush(&self, target: Rank) -> Result<()> {
        self.check_target(target)?;
        self.window.drain(target).map(|()| fence(SeqCst))
    }

    /// [`Self::flush`] for every member that is locked.
    ///
    /// # Errors
    ///
    /// [`PeerFailed`](crate::ErrorKind::PeerFailed) if an operation has failed since the last flush.
    pub fn flush_all(&self) -> Result<()> {
        self.window.drain_all(|target, _| self.covers(target)).map(|()| fence(SeqCst))
    }

    /// Waits until the operations started on `target` are done with this rank's buffers.
    ///
    /// # Errors
    ///
    /// As for [`Self::flush`].
    pub fn flush_local(&self, target: Rank) -> Result<()> {
        self.check_target(target)?;
        self.window.drain_if(target, |busy| busy.borrows)
    }

    /// [`Self::flush_local`] for every member that is locked.
    ///
    /// # Errors
    ///
    /// As for [`Self::flush_all`].
    pub fn flush_local_all(&self) -> Result<()> {
        self.window.drain_all(|target, busy| busy.borrows && self.covers(target))
    }

    /// Ends the epoch, once its operations have taken effect.
    ///
    /// # Errors
    ///
    /// [`PeerFailed`](crate::ErrorKind::PeerFailed) if a target is lost. The others are still unlocked.
    pub fn unlock(self) -> Result<()> {
        let outcome = self.end();
        std::mem::forget(self);
        outcome
    }

    fn covers(&self, target: Rank) -> bool {
        self.scope == Scope::Everyone || self.scope == Scope::One(target)
    }

    fn end(&self) -> Result<()> {
        let window = self.window;
        let outcome = match (self.scope, self.hold) {
            (Scope::One(target), hold) => window.release(target, hold),
            (_, Hold::Unchecked) => self.flush_all(),
            (_, hold) => (0..window.members.count())
                .map(|target| window.release(Rank(target), hold))
                .fold(Ok(()), Result::and),
        };
        window.with(|Context { state, .. }| {
            if let Scope::One(target) = self.scope {
                state.locks.remove(&target);
            }
            if state.locks.is_empty() {
                state.opened = Opened::Nothing;
            }
        });
        outcome
    }
}

impl<'w> Deref for Lock<'w> {
    type Target = Epoch<'w>;

    #[inline]
    fn deref(&self) -> &Epoch<'w> {
        &self.epoch
    }
}

impl Drop for Lock<'_> {
    fn drop(&mut self) {
        // What a panic has cut short stays locked. Waiters fail when the window goes.
        if self.window.may_communicate() {
            let _ = self.end();
        }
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
