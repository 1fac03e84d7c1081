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
