//! What the ring, the wake-up and the lease are built from. `tests/models/` compiles those same files
//! against loom's versions of these, so they may use no others.

pub(crate) use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, fence};
pub(crate) use std::thread::yield_now;

pub(crate) use parking_lot::{Mutex, MutexGuard};

/// An even number that no other running thread has.
#[inline(always)]
pub fn this_thread() -> usize {
    // In a shared library, a thread-local variable costs a call. The thread pointer does not.
    #[cfg(target_arch = "x86_64")]
    {
        let pointer;
        // SAFETY: the ABI keeps the thread pointer's own value in the word that it points at.
        unsafe {
            std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(nostack, nomem, pure, preserves_flags))
        };
        pointer
    }
    #[cfg(not(target_arch = "x86_64"))]
    {
        thread_local!(static MARK: u16 = const { 0 });
        MARK.with(|mark| std::ptr::from_ref(mark).addr())
    }
}
