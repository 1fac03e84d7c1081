//! Whether a rank's program is blocked for certain. The layers that look for deadlocks fail a call
//! only on this proof, which each rank gives for itself.

use std::time::Duration;

use super::Core;
use super::progress::threads::{self, Threads};
use crate::inspect::Topic;

/// The threads that sleep in a wait with no time-out.
#[derive(Default)]
pub(super) struct Blocked {
    count: usize,
    /// When the count last changed, or a payload was last taken in.
    since: Duration,
    /// The bytes that had been taken in by then.
    bytes: u64,
    discounted_bytes: u64,
    /// What the latest thread to start a slow wait waits for, until any thread ends one.
    pub latest_wait: Option<Topic>,
    /// `None` on the simulator, where a rank has one thread.
    pub threads: Option<Threads>,
}

impl Core {
    /// Bytes have come that are no sign of progress. A deadlock has control messages, and refused sends.
    #[inline(always)]
    pub fn discount(&mut self, bytes: usize) {
        self.blocked.discounted_bytes = self.blocked.discounted_bytes.wrapping_add(bytes as u64);
    }

    fn bytes_taken(&self) -> u64 {
        self.active.totals.bytes_received.wrapping_sub(self.blocked.discounted_bytes)
    }

    /// The calling thread starts (1) or ends (-1) a wait with no time-out.
    pub(super) fn count_blocked(&mut self, change: isize) {
        self.blocked.count = self.blocked.count.wrapping_add_signed(change);
        (self.blocked.since, self.blocked.bytes) = (self.now(), self.bytes_taken());
        if let Some(threads) = &self.blocked.threads {
            threads.set_blocked(change > 0);
        }
    }

    /// A wait that data is moving towards is not blocked, however long it has lasted.
    pub(super) fn note_traffic(&mut self) {
        if self.blocked.count > 0 && self.blocked.bytes != self.bytes_taken() {
            (self.blocked.since, self.blocked.bytes) = (self.now(), self.bytes_taken());
        }
    }

    /// How many threads sleep in a wait with no time-out.
    pub fn blocked_threads(&self) -> usize {
        self.blocked.count
    }

    pub fn latest_wait(&self) -> Option<Topic> {
        self.blocked.latest_wait
    }

    /// Whether only a peer can set the program going again, and that has been so for half a time-out.
    /// Ranks that all say so within half a time-out were all blocked at one moment.
    pub fn is_every_thread_blocked(&self) -> bool {
        let Blocked { count, since, bytes, threads, .. } = &self.blocked;
        *count > 0
            && self.active.connections.has_delivered_since(*since, self.timeout() / 2)
            && *bytes == self.bytes_taken()
            && !self.active.is_moving()
            && self.tasks.is_empty()
            && threads.as_ref().is_none_or(|threads| threads.are_idle(None))
    }

    /// Whether nothing but the calling thread could make a call on this worker, whatever peers do.
    pub fn is_only_thread_that_can_act(&self) -> bool {
        let Blocked { count, threads, .. } = &self.blocked;
        let caller = threads::current();
        self.tasks.is_empty()
            && threads.as_ref().is_none_or(|threads| {
                *count == usize::from(threads.is_blocked(caller)) && threads.are_idle(Some(caller))
            })
    }
}
