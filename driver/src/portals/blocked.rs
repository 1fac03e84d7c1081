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
    /// When the count last changed, or a payload was last taken in.
    since: Duration,
    /// The bytes that had been taken in by then.
    bytes: u64,
    /// The bytes of notes, and of puts that were refused. A deadlock has both, so they are no progress.
    pub(super) ignored_bytes: u64,
    /// `None` on the simulator, where a rank has one thread.
    pub(crate) threads: Option<Threads>,
}

impl Blocked {
    fn bytes_taken(&self, fabric: &Fabric) -> u64 {
        fabric.totals().bytes_received.wrapping_sub(self.ignored_bytes)
    }

    /// The calling thread starts (1) or ends (-1) such a wait.
    pub(super) fn count(&mut self, change: isize, fabric: &Fabric) {
        self.count = self.count.wrapping_add_signed(change);
        (self.since, self.bytes) = (fabric.now(), self.bytes_taken(fabric));
        if let Some(threads) = &self.threads {
            threads.set_blocked(change > 0);
        }
    }

    /// A wait that data is moving towards is not blocked, however long it has lasted.
    pub(super) fn note_traffic(&mut self, fabric: &Fabric) {
        if self.count > 0 && self.bytes != self.bytes_taken(fabric) {
            (self.since, self.bytes) = (fabric.now(), self.bytes_taken(fabric));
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
        let Blocked { count, since, bytes, threads, .. } = &self.agenda.blocked;
        *count > 0
            && self.fabric.now() - *since >= self.fabric.patience() / 2
            && *bytes == self.agenda.blocked.bytes_taken(self.fabric)
            && !self.fabric.is_sending()
            && self.agenda.tasks.is_empty()
            && threads.as_ref().is_none_or(|threads| threads.are_idle(None))
    }

    /// Whether nothing but the calling thread could make a call on this node, whatever peers do.
    pub(crate) fn is_only_thread_that_can_act(&self) -> bool {
        let Blocked { count, threads, .. } = &self.agenda.blocked;
        let caller = threads::current();
        self.agenda.tasks.is_empty()
            && threads.as_ref().is_none_or(|threads| {
                *count == usize::from(threads.is_blocked(caller)) && threads.are_idle(Some(caller))
            })
    }
}
