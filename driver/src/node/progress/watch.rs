//! Telling the machine of a wait that has outlasted its first polls, so that it can be explained.

use std::time::Duration;

use super::{Machine, Runner, Shared};
use crate::inspect::{Sighting, Topic};

/// A shorter time-out is a step within some call, and no wait of its own.
const SHORTEST_PAUSED: Duration = Duration::from_millis(1);

/// Stands for the calling thread's wait, until it is dropped. It is made and dropped outside the lease.
pub(crate) struct Watch<'a, M: Machine> {
    shared: &'a Shared<M>,
    topic: Topic,
    end: Sighting,
}

impl<M: Machine> Runner<M> {
    #[inline(never)]
    pub(crate) fn watch(&self, topic: Topic) -> Watch<'_, M> {
        self.lock().observe(topic, Sighting::Waiting);
        Watch { shared: &self.shared, topic, end: Sighting::Done }
    }
}

impl<M: Machine> Watch<'_, M> {
    /// The wait's time is up, and its caller may begin it again.
    pub(super) fn time_out(mut self, timeout: Option<Duration>) {
        if timeout >= Some(SHORTEST_PAUSED) {
            self.end = Sighting::Paused;
        }
    }
}

impl<M: Machine> Drop for Watch<'_, M> {
    #[inline(never)]
    fn drop(&mut self) {
        self.shared.lock().observe(self.topic, self.end);
    }
}
