//! A lock that costs the thread that keeps taking it no atomic read-modify-write.
//!
//! It starts as a mutex. A thread that takes it many times in a row gets a lease: from then on it
//! enters by setting a flag and checking that the lease is still its own. Any other thread takes
//! the mutex, ends the lease, runs a heavy [`barrier`], and waits for the flag to clear.
//!
//! Only one thread ever holds the lease. A second could have its flag cleared by the first, which
//! may be delayed for any time between its two checks.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::barrier;
pub use crate::sync::this_thread;
use crate::sync::{AtomicBool, AtomicUsize, Mutex, MutexGuard, yield_now};

const NOBODY: usize = 0;

/// Turns in a row that earn the lease. Each time another application thread ends it, the price doubles.
const FIRST_PRICE: u32 = 64;
const HIGHEST_PRICE: u32 = 1 << 16;

pub(super) struct Lease<T> {
    holder: AtomicUsize,
    /// Whether the holder is using the value. Nobody else writes this.
    inside: AtomicBool,
    turns: Mutex<Turns>,
    value: UnsafeCell<T>,
}

struct Turns {
    latest: usize,
    in_a_row: u32,
    price: u32,
    /// The one thread that may hold the lease.
    favourite: usize,
}

// SAFETY: a guard gives one thread at a time the value.
unsafe impl<T: Send> Sync for Lease<T> {}

impl<T> Lease<T> {
    pub(super) fn new(value: T) -> Self {
        let turns = Turns { latest: NOBODY, in_a_row: 0, price: FIRST_PRICE, favourite: NOBODY };
        Self {
            holder: AtomicUsize::new(NOBODY),
            inside: AtomicBool::new(false),
            turns: Mutex::new(turns),
            value: UnsafeCell::new(value),
        }
    }

    /// Enters on behalf of the application.
    #[inline(always)]
    pub(super) fn enter(&self) -> Guard<'_, T> {
        let thread = this_thread();
        if self.holder.load(Relaxed) == thread && !self.inside.load(Relaxed) {
            self.inside.store(true, Relaxed);
            barrier::light();
            if self.holder.load(Acquire) == thread {
                return Guard { lease: self, is_leased: true };
            }
            self.inside.store(false, Release);
        }
        self.enter_in_turn(thread)
    }

    #[cold]
    fn enter_in_turn(&self, thread: usize) -> Guard<'_, T> {
        let (mut turns, ended_a_lease) = self.take_turn(thread);
        if ended_a_lease {
            turns.price = (turns.price * 2).min(HIGHEST_PRICE);
        }
        if turns.in_a_row < turns.price
            || ![NOBODY, thread].contains(&turns.favourite)
            || !barrier::available()
        {
            return self.guard_with(turns);
        }
        turns.favourite = thread;
        self.inside.store(true, Relaxed);
        self.holder.store(thread, Relaxed);
        Guard { lease: self, is_leased: true }
    }

    /// Whether the holder of the lease was using the value a moment ago.
    pub(super) fn is_in_use(&self) -> bool {
        self.inside.load(Relaxed)
    }

    /// Enters without ever earning the lease, as the helper thread does.
    pub(super) fn visit(&self) -> Guard<'_, T> {
        self.guard_with(self.take_turn(this_thread()).0)
    }

    /// The mutex stays locked until the guard is dropped. Holding no `MutexGuard` keeps that guard in registers.
    fn guard_with(&self, turns: MutexGuard<'_, Turns>) -> Guard<'_, T> {
        std::mem::forget(turns);
        Guard { lease: self, is_leased: false }
    }

    /// # Safety
    ///
    /// The caller must be a guard that [`Self::guard_with`] made.
    #[cold]
    unsafe fn unlock(&self) {
        // SAFETY: that call forgot the mutex's own guard.
        unsafe { self.turns.force_unlock() }
    }

    fn take_turn(&self, thread: usize) -> (MutexGuard<'_, Turns>, bool) {
        let mut turns = self.turns.lock();
        let holder = self.holder.load(Relaxed);
        assert!(holder != thread || !self.inside.load(Relaxed), "Portcullis was called from inside itself");
        if holder != NOBODY {
            self.holder.store(NOBODY, Relaxed);
            barrier::heavy_in_process();
            while self.inside.load(Acquire) {
                yield_now();
            }
        }
        turns.in_a_row = if turns.latest == thread { turns.in_a_row.saturating_add(1) } else { 1 };
        turns.latest = thread;
        (turns, holder != NOBODY)
    }
}

pub(super) struct Guard<'a, T> {
    lease: &'a Lease<T>,
    /// Whether it entered by the lease, and not by the mutex.
    is_leased: bool,
}

// SAFETY: sharing a guard shares the value. Without this, `T: Send` would be enough.
unsafe impl<T: Sync> Sync for Guard<'_, T> {}

impl<T> Guard<'_, T> {
    #[inline(always)]
    pub(super) fn is_leased(&self) -> bool {
        self.is_leased
    }

    /// Whether another thread may be waiting to enter. Only the holder of the lease can know that none is.
    #[inline]
    pub(super) fn is_wanted(&self) -> bool {
        self.lease.holder.load(Relaxed) == NOBODY
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: there is one guard at a time.
        unsafe { &*self.lease.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: there is one guard at a time.
        unsafe { &mut *self.lease.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.is_leased {
            self.lease.inside.store(false, Release);
        } else {
            // SAFETY: every other guard comes from `guard_with`.
            unsafe { self.lease.unlock() }
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn no_update_is_lost_while_the_lease_is_earned_and_ended() {
        let (lease, done) = (Lease::new(0_u64), AtomicBool::new(false));
        let add_one = |mut guard: Guard<'_, u64>| *guard = std::hint::black_box(*guard) + 1;
        let entries = std::thread::scope(|scope| {
            let holder = scope.spawn(|| {
                (0_u64..).take_while(|_| !done.load(Relaxed)).map(|_| add_one(lease.enter())).count()
            });
            for _ in 0..300 {
                while barrier::available() && lease.holder.load(Relaxed) == NOBODY {
                    std::thread::yield_now();
                }
                add_one(lease.visit());
            }
            done.store(true, Relaxed);
            holder.join().unwrap()
        });
        assert_eq!(*lease.enter(), entries as u64 + 300);
    }
}
