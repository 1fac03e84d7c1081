//! The futures of an interface, and how a change to a counter or a queue finds their tasks.
//!
//! A pending future marks its object. The next change takes the mark off and lists the object, so
//! operations pay one test while no task waits.

use std::ops::RangeInclusive;

use super::state::State;
use super::{Count, Counter, Event, EventQueue, Interface};
#[cfg(doc)]
use crate::ErrorKind::{Aborted, OperationFailed, PeerFailed, StaleHandle};
use crate::Result;
use crate::inspect::Topic;
use crate::node::progress::Tasks;

fn wait_for(counter: Counter, threshold: u64) -> Topic {
    Topic::Count { counter: counter.to_bits(), threshold: Some(threshold), others: 0 }
}

/// The waits on `counter` whose thresholds are at most `count`.
pub(super) fn waits_up_to(counter: Counter, count: u64) -> RangeInclusive<Topic> {
    wait_for(counter, 0)..=wait_for(counter, count)
}

impl State {
    /// Wakes the tasks whose objects have changed, and marks those again that others still wait on.
    pub(super) fn wake_tasks(&mut self, tasks: &mut Tasks) {
        for id in self.changed.drain(..) {
            if let Some(counter) = self.counters.get_mut(id) {
                let Count { success, failure } = counter.count();
                tasks.wake_range(waits_up_to(Counter(id), if failure == 0 { success } else { u64::MAX }));
                counter.is_awaited |= tasks.has_asleep(waits_up_to(Counter(id), u64::MAX));
            } else if let Some(queue) = self.event_queues.get_mut(id) {
                let topic = Topic::Event { queue: id.get(), others: 0 };
                tasks.wake_oldest(topic);
                queue.is_awaited |= tasks.has_asleep(topic..=topic);
            }
        }
    }
}

impl Interface {
    /// [`Self::wait_event`] as a future, for any executor. Dropping it loses no event.
    ///
    /// # Errors
    ///
    /// [`PeerFailed`] if the queue is a portal's, and every other rank of the job is gone; [`StaleHandle`];
    /// [`Aborted`].
    pub async fn wait_event_async(&self, queue: EventQueue) -> Result<Event> {
        let topic = Topic::Event { queue: queue.to_bits(), others: 0 };
        let found = self.node.runner().wait_async(topic, |worker| {
            let mut portals = worker.portals(self.kind);
            portals.take_event(queue).transpose().or_else(|| {
                portals.state.event_queues[queue.0].is_awaited = true;
                portals.futility_of_task(queue.0).map(Err)
            })
        });
        found.await?
    }

    /// [`Self::wait_counter`] as a future, for any executor.
    ///
    /// # Errors
    ///
    /// [`OperationFailed`] or [`PeerFailed`] if the counter has a failure; [`PeerFailed`] if it is an
    /// entry's, and every other rank of the job is gone; [`StaleHandle`]; [`Aborted`].
    pub async fn wait_counter_async(&self, counter: Counter, threshold: u64) -> Result<Count> {
        let found = self.node.runner().wait_async(wait_for(counter, threshold), |worker| {
            let mut portals = worker.portals(self.kind);
            match portals.count(counter) {
                Ok(count @ Count { failure: 1.., .. }) => Some(Err(portals.failure_of(counter, count))),
                Ok(count) if count.success < threshold => {
                    portals.state.counters[counter.0].is_awaited = true;
                    portals.futility_of_task(counter.0).map(Err)
                }
                ended => Some(ended),
            }
        });
        found.await?
    }
}
