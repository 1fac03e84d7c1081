//! Telling the machine of a wait that has outlasted its first polls, so that it can be explained.

use std::sync::Arc;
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

/// Stands for a pending future's wait in the same way. It is boxed, to add one word to the future.
pub(crate) struct Listing<M: Machine> {
    shared: Arc<Shared<M>>,
    key: usize,
    process: u32,
}

impl<M: Machine> Drop for Listing<M> {
    fn drop(&mut self) {
        if self.process == std::process::id() {
            self.shared.lock().unlist_future(self.key);
        }
    }
}

impl<M: Machine> Runner<M> {
    pub(super) fn list(&self, topic: Topic) -> Option<Box<Listing<M>>> {
        let key = self.lock().list_future(topic)?;
        Some(Box::new(Listing { shared: Arc::clone(&self.shared), key, process: self.process }))
    }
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
