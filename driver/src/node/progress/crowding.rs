//! Whether other threads want this one's core. A waiter that spins there only delays what it waits for.

use std::cell::Cell;
use std::thread;

use nix::sys::resource::{UsageWho, getrusage};

/// How long a thread goes on yielding after it last lost its core that way, in yields.
const CROWDED_FOR: u32 = 64;

thread_local! {
    /// Yields left until this thread next asks whether others want its core. At 0 they do not.
    static CROWDING: Cell<u32> = const { Cell::new(0) };
}

#[inline]
pub(super) fn is_crowded() -> bool {
    CROWDING.get() > 0
}

/// Offers the core to others, and now and then notes whether anyone takes it.
pub(super) fn yield_core() {
    let turns_lost =
        || getrusage(UsageWho::RUSAGE_THREAD).map_or(0, |usage| usage.involuntary_context_switches());
    let left = CROWDING.get();
    // The last few all ask, since even on a crowded core a yield may come straight back.
    let before = (left < 8).then(turns_lost);
    thread::yield_now();
    CROWDING.set(if before.is_some_and(|before| turns_lost() > before) {
        CROWDED_FOR
    } else {
        left.saturating_sub(1)
    });
}

/// Whether spinning pays even on a crowded core. It does where the peers that are waited for run at the same time, on
/// other cores. After each spin in vain, twice as many waits go without.
#[derive(Default)]
pub(super) struct Patience {
    /// The waits that are to go without, and the logarithm of how many did last time.
    left: u32,
    doubts: u32,
}

impl Patience {
    const MOST_DOUBTS: u32 = 10;

    pub(super) fn is_worth_trying(&mut self) -> bool {
        self.left = self.left.saturating_sub(1);
        self.left == 0
    }

    pub(super) fn note(&mut self, has_paid: bool) {
        if has_paid {
            self.doubts = self.doubts.saturating_sub(1);
        } else {
            (self.left, self.doubts) = (1 << self.doubts, Self::MOST_DOUBTS.min(self.doubts + 2));
        }
    }
}
