//! The flag by which a process that sleeps has its bell rung.
//!
//! The sleeper sets it, and then looks at its rings once more. Its peer publishes a frame or makes
//! room, and then looks at the flag. One of the two sees the other, given a fence on each side;
//! [`barrier`] moves the peer's fence to the sleeper.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::barrier;
use crate::sync::{AtomicU32, fence};

pub(super) const WAKE_FOR_FRAMES: u32 = 1;
pub(super) const WAKE_FOR_ROOM: u32 = 2;

/// What a bell should be rung for. Zero is nothing.
#[repr(transparent)]
pub(super) struct WakeFor(AtomicU32);

impl WakeFor {
    /// The sleeper's step. A heavy barrier must come between this and its last look.
    #[inline]
    pub(super) fn ask(&self, wants_room: bool) {
        let reasons = WAKE_FOR_FRAMES | if wants_room { WAKE_FOR_ROOM } else { 0 };
        if self.0.load(Relaxed) != reasons {
            self.0.store(reasons, SeqCst);
        }
    }

    /// The peer's step, after it has given the `reason`. It `needs_fence` if the sleeper has no heavy barrier.
    #[inline(always)]
    pub(super) fn includes(&self, reason: u32, needs_fence: bool) -> bool {
        if needs_fence {
            fence(SeqCst)
        } else {
            barrier::light()
        }
        self.0.load(Relaxed) & reason != 0
    }

    /// Clears it, and says whether the caller must ring the bell.
    #[inline]
    pub(super) fn take(&self) -> bool {
        self.0.swap(0, SeqCst) != 0
    }
}
