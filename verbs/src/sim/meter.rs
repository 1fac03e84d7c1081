//! Measures the heap of each simulated process, though all of them share one allocator.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::sync::{Mutex, MutexGuard, PoisonError};

thread_local! {
    static ACCOUNT: Cell<Option<HeapUse>> = const { Cell::new(None) };
}

/// The bytes that were allocated and not freed while an account was [charged](Meter::charge).
#[derive(Clone, Copy, Debug, Default)]
pub struct HeapUse {
    now: isize,
    peak: isize,
}

impl HeapUse {
    /// The most that it ever was. It stays 0 unless [`Meter`] is the global allocator.
    pub fn peak(&self) -> u64 {
        self.peak as u64
    }
}

/// The system's allocator, keeping accounts.
pub struct Meter;

impl Meter {
    /// Charges this thread's allocations to `account` from now on, and returns the previous one.
    pub fn charge(account: Option<HeapUse>) -> Option<HeapUse> {
        ACCOUNT.replace(account)
    }

    fn count(change: isize) {
        if let Some(HeapUse { now, peak }) = ACCOUNT.get() {
            ACCOUNT.set(Some(HeapUse { now: now + change, peak: peak.max(now + change) }));
        }
    }
}

/// A lock on the simulator's own state, whose memory is charged to no process.
pub struct Unmetered<'a, T> {
    guard: MutexGuard<'a, T>,
    account: Option<HeapUse>,
}

impl<'a, T> Unmetered<'a, T> {
    /// Locks `mutex` even if it is poisoned, for objects are still destroyed while a failed test unwinds.
    pub fn lock(mutex: &'a Mutex<T>) -> Self {
        Self { guard: mutex.lock().unwrap_or_else(PoisonError::into_inner), account: Meter::charge(None) }
    }
}

impl<T> Deref for Unmetered<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.guard
    }
}

impl<T> DerefMut for Unmetered<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.guard
    }
}

impl<T> Drop for Unmetered<'_, T> {
    fn drop(&mut self) {
        Meter::charge(self.account);
    }
}

// SAFETY: every call goes to the system's allocator unchanged, and counting allocates nothing.
unsafe impl GlobalAlloc for Meter {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        Self::count(layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        Self::count(layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        Self::count(size as isize - layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.realloc(block, layout, size) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        Self::count(-(layout.size() as isize));
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}
