//! A lock that costs the thread that keeps taking it no atomic read-modify-write.
//!
//! It starts as a mutex. A thread that takes it many times in a row gets a lease: from then on it
//! enters by setting a flag and checking that the lease is still its own. Any other thread takes
//! the mutex, ends the lease, runs a heavy [`barrier`], and waits for the flag to clear.
//!
//! One thread at a time holds the lease, and each has a [`Seat`] of its own for good. With one flag for
//! all, a former holder could clear its successor's: it may be delayed for any time between its two checks.

use std::cell::{Cell, UnsafeCell};
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

pub use crate::sync::this_thread;
use crate::sync::{AtomicBool, AtomicUsize, Mutex, MutexGuard, yield_now};
use crate::{barrier, clock};

const NOBODY: usize = 0;

/// Turns in a row that earn the lease. The price doubles each time another application thread ends a
/// lease that has yet to pay for the barrier, and starts over after one that has.
const FIRST_PRICE: u32 = 64;
const HIGHEST_PRICE: u32 = 1 << 16;
const PAID_FOR: Duration = Duration::from_micros(200);

/// How many different threads can ever hold the lease.
const SEATS: usize = 8;

/// The way in that is no seat.
const MUTEX: u8 = SEATS as u8;

pub(super) struct Lease<T> {
    seats: [Seat; SEATS],
    turns: Mutex<Turns>,
    /// The seat by which the present guard has entered, or [`MUTEX`]. Only that guard touches it, and leaves it at 0.
    /// So a guard is one pointer, and the first seat's holder writes nothing here.
    way: Cell<u8>,
    value: UnsafeCell<T>,
}

struct Seat {
    /// Its owner, while that holds the lease.
    holder: AtomicUsize,
    /// Whether its owner is using the value. Nobody else writes this.
    inside: AtomicBool,
}

impl Seat {
    #[inline(always)]
    fn admits(&self, thread: usize) -> bool {
        if self.holder.load(Relaxed) == thread && !self.inside.load(Relaxed) {
            self.inside.store(true, Relaxed);
            barrier::light();
            if self.holder.load(Acquire) == thread {
                return true;
            }
            self.inside.store(false, Release);
        }
        false
    }
}

struct Turns {
    latest: usize,
    in_a_row: u32,
    price: u32,
    owners: [usize; SEATS],
    /// The seat that has the lease, and since when.
    granted: Option<(usize, Duration)>,
}

// SAFETY: a guard gives one thread at a time the value and `way`.
unsafe impl<T: Send> Sync for Lease<T> {}

impl<T> Lease<T> {
    pub(super) fn new(value: T) -> Self {
        let turns =
            Turns { latest: NOBODY, in_a_row: 0, price: FIRST_PRICE, owners: [NOBODY; _], granted: None };
        let seat = |_| Seat { holder: AtomicUsize::new(NOBODY), inside: AtomicBool::new(false) };
        Self {
            seats: std::array::from_fn(seat),
            turns: Mutex::new(turns),
            way: Cell::new(0),
            value: UnsafeCell::new(value),
        }
    }

    /// Enters on behalf of the application.
    #[cfg(test)]
    pub(super) fn enter(&self) -> Guard<'_, T> {
        self.enter_quickly().unwrap_or_else(|| self.enter_slowly())
    }

    /// Enters if the calling thread holds the lease in the first seat.
    #[inline(always)]
    pub(super) fn enter_quickly(&self) -> Option<Guard<'_, T>> {
        self.seats[0].admits(this_thread()).then(|| Guard(self))
    }

    /// Makes [`Self::enter_quickly`] fail from here on. It is for a forked child, which has one thread.
    pub(super) fn revoke(&self) {
        self.seats[0].holder.store(NOBODY, Relaxed);
    }

    /// Enters in any other case.
    #[inline]
    pub(super) fn enter_slowly(&self) -> Guard<'_, T> {
        let thread = this_thread();
        if let Some(place) = (1..SEATS).find(|&place| self.seats[place].admits(thread)) {
            return self.guard_by(place as u8);
        }
        self.enter_by_mutex(thread)
    }

    #[inline(never)]
    fn enter_by_mutex(&self, thread: usize) -> Guard<'_, T> {
        let (mut turns, ended) = self.take_turn(thread);
        if let Some(since) = ended {
            let has_paid = clock::now() - since >= PAID_FOR;
            turns.price = if has_paid { FIRST_PRICE } else { HIGHEST_PRICE.min(turns.price * 2) };
        }
        if turns.in_a_row < turns.price || !barrier::available() {
            return self.guard_with(turns);
        }
        // Seats are taken in order, so a thread's own comes before any that is free.
        let Some(place) = turns.owners.iter().position(|owner| [thread, NOBODY].contains(owner)) else {
            return self.guard_with(turns);
        };
        (turns.owners[place], turns.granted) = (thread, Some((place, clock::now())));
        let seat = &self.seats[place];
        seat.inside.store(true, Relaxed);
        seat.holder.store(thread, Relaxed);
        self.guard_by(place as u8)
    }

    fn guard_by(&self, way: u8) -> Guard<'_, T> {
        self.way.set(way);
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
        self.seats.iter().any(|seat| seat.inside.load(Relaxed))
    }

    /// Enters without ever earning the lease, as the helper thread does.
    pub(super) fn visit(&self) -> Guard<'_, T> {
        self.guard_with(self.take_turn(this_thread()).0)
    }

    /// The mutex stays locked until the guard is dropped. Holding no `MutexGuard` keeps that guard in registers.
    fn guard_with(&self, turns: MutexGuard<'_, Turns>) -> Guard<'_, T> {
        std::mem::forget(turns);
        self.guard_by(MUTEX)
    }

    /// Takes the mutex, and ends the lease if there is one. It then returns when that was granted.
    fn take_turn(&self, thread: usize) -> (MutexGuard<'_, Turns>, Option<Duration>) {
        let mut turns = self.turns.lock();
        if let Some((place, _)) = turns.granted {
            let seat = &self.seats[place];
            assert!(
                turns.owners[place] != thread || !seat.inside.load(Relaxed),
                "Portcullis was called from inside itself"
            );
            seat.holder.store(NOBODY, Relaxed);
            barrier::heavy_in_process();
            while seat.inside.load(Acquire) {
                yield_now();
            }
        }
        turns.in_a_row = if turns.latest == thread { turns.in_a_row.saturating_add(1) } else { 1 };
        turns.latest = thread;
        let ended = turns.granted.take().map(|(_, since)| since);
        (turns, ended)
    }
}

pub(super) struct Guard<'a, T>(&'a Lease<T>);

// SAFETY: sharing a guard shares the value. Without this, `T: Send` would be enough.
unsafe impl<T: Sync> Sync for Guard<'_, T> {}

impl<T> Guard<'_, T> {
    #[cfg(test)]
    pub(super) fn is_leased(&self) -> bool {
        self.0.way.get() != MUTEX
    }

    /// Leaves at once, unless it has entered by a slow way or `has_business`.
    #[inline(always)]
    pub(super) fn leave_unless(self, has_business: bool) -> Option<Self> {
        if self.0.way.get() | u8::from(has_business) != 0 {
            return Some(self);
        }
        ManuallyDrop::new(self).0.seats[0].inside.store(false, Release);
        None
    }

    /// Whether another thread may be waiting to enter. Only the holder of the lease can know that none is.
    #[inline]
    pub(super) fn is_wanted(&self) -> bool {
        self.0.seats.get(usize::from(self.0.way.get())).is_none_or(|seat| seat.holder.load(Relaxed) == NOBODY)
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
        match self.0.seats.get(usize::from(self.0.way.replace(0))) {
            Some(seat) => seat.inside.store(false, Release),
            // SAFETY: `guard_with` has forgotten the mutex's own guard.
            None => unsafe { self.0.turns.force_unlock() },
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn the_lease_passes_to_whichever_thread_keeps_entering() {
        let lease = Lease::new(());
        let earns = || (0..=HIGHEST_PRICE).any(|_| lease.enter().is_leased());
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
                while barrier::available() && lease.seats[0].holder.load(Relaxed) == NOBODY {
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
