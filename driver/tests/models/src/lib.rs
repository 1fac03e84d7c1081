//! The driver's lock-free code, run by loom in every order that the memory model allows.
//!
//! The driver's own files are compiled here, against a [`sync`] and a [`barrier`] that are loom's.
//! Each model also runs with an ordering taken away, and must then fail.

#![cfg(test)]

#[allow(dead_code, reason = "the models use only the protocol")]
#[path = "../../../src/node/progress/lease.rs"]
mod lease;
#[allow(dead_code, reason = "the models use only the protocol")]
#[path = "../../../src/transport/shm/ring.rs"]
mod ring;
#[path = "../../../src/transport/shm/wake.rs"]
mod wake;

mod leasing;
mod queueing;
mod sync;

/// A pair of asymmetric barriers is as good as two fences.
mod barrier {
    use std::sync::atomic::Ordering::SeqCst;

    use crate::sync::{Flaw, fence};

    pub fn available() -> bool {
        true
    }

    pub fn light() {
        if !Flaw::NoLightBarrier.is_present() {
            fence(SeqCst);
        }
    }

    pub use self::heavy_in_host as heavy_in_process;

    pub fn heavy_in_host() {
        fence(SeqCst);
    }
}

/// Every lease lasts long enough, so its price stays low.
mod clock {
    use std::cell::Cell;
    use std::time::Duration;

    pub fn now() -> Duration {
        thread_local!(static SECONDS: Cell<u64> = const { Cell::new(0) });
        Duration::from_secs(SECONDS.replace(SECONDS.get() + 1))
    }
}

mod transport {
    /// Far longer than the driver's, so that a few frames fill the ring.
    pub const MAX_FRAME: usize = u16::MAX as usize;
}
