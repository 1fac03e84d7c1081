//! A lock that costs the thread that keeps taking it no atomic read-modify-write.
//!
//! It starts as a mutex. A thread that takes it many times in a row gets a lease: from then on it
//! enters by setting a flag and checking that the lease is still its own. Any other thread takes
//! the mutex, ends the lease, runs a heavy [`barrier`], and waits for the flag to clear.
//!
//! One thread at a time holds the lease, and each has its flag in a *seat* of its own for good. With one flag for
//! all, a former holder could clear its successor's: it may be delayed for any time between its two checks.

use std::cell::{Cell, UnsafeCell};
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

pub use crate::sync::this_thread;
use crate::sync::{AtomicUsize, Mutex, MutexGuard, yield_now};
use crate::{barrier, clock};

const NOBODY: usize = 0;

/// Turns in a row that earn the lease. The price doubles each time another application thread ends a
/// lease that has yet to pay for the barrier, and starts over after one that has.
const FIRST_PRICE: u32 = 64;
const HIGHEST_PRICE: u32 = 1 << 16;
const PAID_FOR: Duration = Duration::from_micros(200);

/// How many different threads can ever hold the lease.
const SEATS: usize = 64;

/// A seat holds its owner's number, which is even, and this more while that is using the value.
const INSIDE: usize = 1;

pub(super) struct Lease<T> {
    value: UnsafeCell<T>,
    turns: Mutex<Turns>,
    /// Whether the present guard has the mutex. Only that guard touches this, so a guard is one pointer.
    is_locked: Cell<bool>,
    /// The thread that holds the lease, and the seat of the latest that did.
    holder: AtomicUsize,
    place: AtomicUsize,
    /// Only its owner writes one.
    seats: [AtomicUsize; SEATS],
}

struct Turns {
    latest: usize,
    in_a_row: u32,
    price: u32,
    /// Since when the lease has been held, if it is.
    granted: Option<Duration>,
}

// SAFETY: a guard gives one thread at a time the value and `is_locked`.
unsafe impl<T: Send> Sync for Lease<T> {}

impl<T> Lease<T> {
    pub(super) fn new(value: T) -> Self {
        Self {
            value: UnsafeCell::new(value),
            turns: Mutex::new(Turns { latest: NOBODY, in_a_row: 0, price: FIRST_PRICE, granted: None }),
            is_locked: Cell::new(false),
            holder: AtomicUsize::new(NOBODY),
            place: AtomicUsize::new(0),
            seats: std::array::from_fn(|_| AtomicUsize::new(NOBODY)),
        }
    }

    /// Enters on behalf of the application.
    #[cfg(test)]
    pub(super) fn enter(&self) -> Guard<'_, T> {
        self.enter_quickly().unwrap_or_else(|| self.enter_slowly())
    }

    /// Enters if the calling thread holds the lease.
    #[inline(always)]
    pub(super) fn enter_quickly(&self) -> Option<Guard<'_, T>> {
        let (thread, seat) = (this_thread(), self.seat());
        if seat.load(Relaxed) == thread {
            seat.store(seat.load(Relaxed) + INSIDE, Relaxed);
            barrier::light();
            if self.holder.load(Acquire) == thread {
                return Some(Guard(self));
            }
            seat.store(thread, Release);
        }
        None
    }

    #[inline(always)]
    fn seat(&self) -> &AtomicUsize {
        // SAFETY: nothing but the position of a seat is ever stored there.
        unsafe { self.seats.get_unchecked(self.place.load(Relaxed)) }
    }

    #[inline(always)]
    fn leave_seat(&self) {
        let seat = self.seat();
        seat.store(seat.load(Relaxed) - INSIDE, Release);
    }

    /// Makes [`Self::enter_quickly`] fail from here on. It is for a forked child, which has one thread.
    pub(super) fn revoke(&self) {
        self.holder.store(NOBODY, Relaxed);
    }

    /// Enters in any other case.
    #[inline(never)]
    pub(super) fn enter_slowly(&self) -> Guard<'_, T> {
        let thread = this_thread();
        let (mut turns, ended) = self.take_turn(thread);
        if let Some(since) = ended {
            let has_paid = clock::now() - since >= PAID_FOR;
            turns.price = if has_paid { FIRST_PRICE } else { HIGHEST_PRICE.min(turns.price * 2) };
        }
        if turns.in_a_row < turns.price || !barrier::available() {
            return self.guard_with(turns);
        }
        // Seats are taken in order, so a thread's own comes before any that is free.
        let Some(place) = self.seats.iter().position(|seat| [thread, NOBODY].contains(&seat.load(Relaxed)))
        else {
            return self.guard_with(turns);
        };
        turns.granted = Some(clock::now());
        self.seats[place].store(thread + INSIDE, Relaxed);
        self.place.store(place, Relaxed);
        self.holder.store(thread, Relaxed);
        Guard(self)
    }

    /// Takes a guard up again.
    ///
    /// # Safety
    ///
    /// The caller must have forgotten one, and have no other.
    #[inline(always)]
    pub(super) unsafe fn resume(&self) -> Guard<'_, T> {
        Guard(self)
    }

    /// The value, which only a thread with a guard may touch.
    #[inline(always)]
    pub(super) fn value(&self) -> *mut T {
        self.value.get()
    }

    /// Whether the holder of the lease was using the value a moment ago.
    pub(super) fn is_in_use(&self) -> bool {
        self.seat().load(Relaxed) & INSIDE != 0
    }

    /// Enters without ever earning the lease, as the helper thread does.
    pub(super) fn visit(&self) -> Guard<'_, T> {
        self.guard_with(self.take_turn(this_thread()).0)
    }

    /// The mutex stays locked until the guard is dropped. Holding no `MutexGuard` keeps that guard in registers.
    fn guard_with(&self, turns: MutexGuard<'_, Turns>) -> Guard<'_, T> {
        std::mem::forget(turns);
        self.is_locked.set(true);
        Guard(self)
    }

    /// Takes the mutex, and ends the lease if there is one. It then returns when that was granted.
    fn take_turn(&self, thread: usize) -> (MutexGuard<'_, Turns>, Option<Duration>) {
        let mut turns = self.turns.lock();
        if turns.granted.is_some() {
            let seat = self.seat();
            assert!(seat.load(Relaxed) != thread + INSIDE, "Portcullis was called from inside itself");
            self.holder.store(NOBODY, Relaxed);
            barrier::heavy_in_process();
            while seat.load(Acquire) & INSIDE != 0 {
                yield_now();
            }
        }
        turns.in_a_row = if turns.latest == thread { turns.in_a_row.saturating_add(1) } else { 1 };
        turns.latest = thread;
        let ended = turns.granted.take();
        (turns, ended)
    }
}

pub(super) struct Guard<'a, T>(&'a Lease<T>);

// SAFETY: sharing a guard shares the value. Without this, `T: Send` would be enough.
unsafe impl<T: Sync> Sync for Guard<'_, T> {}

impl<T> Guard<'_, T> {
    #[cfg(test)]
    pub(super) fn is_leased(&self) -> bool {
        !self.0.is_locked.get()
    }

    /// Leaves at once, unless it has the mutex or `has_business`.
    #[inline(always)]
    pub(super) fn leave_unless(self, has_business: bool) -> Option<Self> {
        if self.0.is_locked.get() | has_business {
            return Some(self);
        }
        ManuallyDrop::new(self).0.leave_seat();
        None
    }

    /// Whether another thread may be waiting to enter. Only the holder of the lease can know that none is.
    #[inline]
    pub(super) fn is_wanted(&self) -> bool {
        self.0.holder.load(Relaxed) == NOBODY
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: there is one guard at a time.
        unsafe { &*self.0.value() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: there is one guard at a time.
        unsafe { &mut *self.0.value() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.0.is_locked.replace(false) {
            // SAFETY: `guard_with` has forgotten the mutex's own guard.
            unsafe { self.0.turns.force_unlock() }
        } else {
            self.0.leave_seat();
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::sync::atomic::AtomicBool;

    use super::*;

    #[test]
    fn the_lease_passes_to_whichever_thread_keeps_entering() {
        let lease = Lease::new(());
        let earns =
            || (0..=HIGHEST_PRICE).any(|_| lease.enter().is_leased()) && lease.enter_quickly().is_some();
        for _ in 0..3 {
            assert_eq!(earns(), barrier::available());
            assert_eq!(std::thread::scope(|scope| scope.spawn(earns).join().unwrap()), barrier::available());
        }
    }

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
