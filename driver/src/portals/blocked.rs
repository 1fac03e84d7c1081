//! Whether a rank's program is blocked for certain. The layers that look for deadlocks fail a call
//! only on this proof, which each rank gives for itself.

use std::time::Duration;

use super::state::Portals;
use crate::fabric::Fabric;
use crate::progress::threads::{self, Threads};

/// The threads that sleep in a wait with no time-out.
#[derive(Default)]
pub(crate) struct Blocked {
    count: usize,
    /// When the count last changed, or a payload last came or went.
    since: Duration,
    /// The bytes that had come and gone by then.
    bytes: u64,
    /// `None` on the simulator, where a rank has one thread.
    pub(crate) threads: Option<Threads>,
}

fn bytes_moved(fabric: &Fabric) -> u64 {
    fabric.totals().bytes_sent.wrapping_add(fabric.totals().bytes_received)
}

impl Blocked {
    /// The calling thread starts (1) or ends (-1) such a wait.
    pub(super) fn count(&mut self, change: isize, fabric: &Fabric) {
        self.count = self.count.wrapping_add_signed(change);
        (self.since, self.bytes) = (fabric.now(), bytes_moved(fabric));
        if let Some(threads) = &self.threads {
            threads.set_blocked(change > 0);
        }
    }

    /// A wait that data is moving towards is not blocked, however long it has lasted.
    pub(super) fn note_traffic(&mut self, fabric: &Fabric) {
        if self.count > 0 && self.bytes != bytes_moved(fabric) {
            (self.since, self.bytes) = (fabric.now(), bytes_moved(fabric));
        }
    }
}

impl Portals<'_> {
    /// How many threads sleep in a wait with no time-out.
    pub(crate) fn blocked_threads(&self) -> usize {
        self.agenda.blocked.count
    }

    /// Whether only a peer can set the program going again, and that has been so for half a time-out.
    /// Ranks that all say so within half a time-out were all blocked at one moment.
    pub(crate) fn is_every_thread_blocked(&self) -> bool {
        let Blocked { count, since, bytes, threads } = &self.agenda.blocked;
        *count > 0
            && self.fabric.now() - *since >= self.fabric.patience() / 2
            && *bytes == bytes_moved(self.fabric)
            && !self.fabric.is_sending()
            && threads.as_ref().is_none_or(|threads| threads.are_idle(None))
    }
}
