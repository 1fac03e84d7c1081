//! Telling a process's own objects from those that it inherited by `fork`.
//!
//! A forked child has copies of its parent's handles, but the kernel's objects behind them are shared.
//! Destroying one there would revoke the parent's key, or tear down its queue.

use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// How many forks separate this process from the first that counted. A process id would cost a system
/// call to read, and can come round again.
static GENERATION: AtomicU32 = AtomicU32::new(0);

extern "C" fn count_fork() {
    GENERATION.fetch_add(1, Relaxed);
}

/// The process that made an object.
#[derive(Clone, Copy, Debug)]
pub struct Owner(u32);

impl Owner {
    /// This process.
    pub fn current() -> Self {
        static HOOK: Once = Once::new();
        HOOK.call_once(|| {
            // SAFETY: the C library forgets the handler if this code is unloaded.
            unsafe { libc::pthread_atfork(None, None, Some(count_fork)) };
        });
        Self(GENERATION.load(Relaxed))
    }

    /// Whether the caller is a forked descendant of the owner.
    #[inline]
    pub fn is_ancestor(self) -> bool {
        self.0 != GENERATION.load(Relaxed)
    }
}
