//! Passive target: epochs under a lock, and their flushes. The lock itself is made of [`tickets`](super::tickets).

use std::ops::Deref;
use std::sync::atomic::{Ordering::SeqCst, fence};

use super::epoch::Scope;
use super::state::Opened;
use super::tickets::Hold;
use super::{Assertions, Context, Epoch, Window};
use crate::{Rank, Result};

/// Whom a lock keeps out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum LockKind {
    /// Only exclusive holders.
    Shared,
    /// Every other holder.
    Exclusive,
}

/// An epoch in which this rank may access the members that it has locked, whatever they are doing.
///
/// End it with [`Self::unlock`]. Dropping it unlocks too, unless it may have left a change half made:
/// it has had a put or an atomic, or it is exclusive and on this rank, which can store directly.
/// Then it is abandoned, and every wait for the locks that it holds fails, now and later. A lock
/// with [`NO_CHECK`](Assertions::NO_CHECK) holds none.
#[derive(Debug)]
#[must_use = "dropping it ends the epoch at once"]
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
    /// lost, or a member that holds or wants its lock is, or a holder has [abandoned](Lock) it. That
    /// lock then stays out of use.
    pub fn lock(&self, target: Rank, kind: LockKind, assertions: Assertions) -> Result<Lock<'_>> {
        self.check_owner()?;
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
        self.check_owner()?;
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
    /// [`PeerFailed`](crate::ErrorKind::PeerFailed) if an operation has failed, and no call has reported its target's loss since.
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
        self.window.check_owner()?;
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
        self.close();
        outcome
    }

    /// Whether others could find a change half made, if the lock were released now.
    fn may_have_changed(&self) -> bool {
        match self.hold {
            Hold::Unchecked => false,
            Hold::Shared => self.has_written(),
            Hold::Exclusive(_) => self.has_written() || self.scope == Scope::One(self.window.group.rank()),
        }
    }

    #[cold]
    fn abandon(&self) {
        let members = (0..self.window.members.count()).map(Rank);
        for target in members.filter(|&target| self.covers(target)) {
            self.window.abandon_lock(target, self.hold);
        }
        self.close();
    }

    #[inline]
    fn close(&self) {
        self.window.with(|Context { state, .. }| {
            if let Scope::One(target) = self.scope {
                state.locks.remove(&target);
            }
            if state.locks.is_empty() {
                state.opened = Opened::Nothing;
            }
        });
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
        if self.window.is_inherited() {
            return;
        }
        if self.may_have_changed() {
            self.abandon();
        } else {
            let _ = self.end();
        }
    }
}
