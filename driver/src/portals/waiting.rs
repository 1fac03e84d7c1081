//! The calls of an interface that poll or wait, and bundles. A time-out of `None` means for ever.

use std::time::Duration;

use super::engine::Engine;
use super::{Count, Counter, Event, EventKind, EventQueue, Interface, Portal};
#[cfg(doc)]
use crate::ErrorKind::{Aborted, InvalidArgument, StaleHandle, TimedOut};
use crate::error::error;
use crate::inspect::Topic;
use crate::{Node, Result};

const BLANK: Event = Event::new(EventKind::Put, Portal(0), 0);

impl Interface {
    /// Takes an event into `found`, and returns the index of its queue.
    #[inline(always)]
    fn first_event(
        &self,
        engine: &mut Engine,
        queues: &[EventQueue],
        found: &mut Event,
    ) -> Option<Result<usize>> {
        let mut portals = engine.portals(self.kind);
        for (index, &queue) in queues.iter().enumerate() {
            match portals.take_event(queue) {
                Ok(None) => continue,
                Ok(Some(event)) => *found = event,
                Err(stale) => return Some(Err(stale)),
            }
            return Some(Ok(index));
        }
        None
    }

    #[inline(always)]
    fn first_reached(
        &self,
        engine: &mut Engine,
        counters: &[(Counter, u64)],
    ) -> Option<Result<(usize, Count)>> {
        let portals = engine.portals(self.kind);
        for (index, &(counter, threshold)) in counters.iter().enumerate() {
            match portals.count(counter) {
                Ok(count) if !count.ends_wait_for(threshold) => {}
                ended => return Some(ended.map(|count| (index, count))),
            }
        }
        None
    }

    /// Takes an event from the first of `queues` that has one, with that queue's index. Returns
    /// `None` once `timeout` has passed; with zero, it looks once.
    ///
    /// # Errors
    ///
    /// [`StaleHandle`]; [`Aborted`].
    #[inline]
    pub fn poll_events(
        &self,
        queues: &[EventQueue],
        timeout: impl Into<Option<Duration>>,
    ) -> Result<Option<(usize, Event)>> {
        let mut event = BLANK;
        let found = self.node.runner().wait_on(
            || Topic::event(queues.iter().map(|queue| queue.to_bits())),
            timeout.into(),
            #[inline(always)]
            |engine| self.first_event(engine, queues, &mut event),
        );
        Ok(found?.transpose()?.map(|index| (index, event)))
    }

    /// Waits for an event, and takes it.
    ///
    /// # Errors
    ///
    /// [`TimedOut`]; [`StaleHandle`]; [`Aborted`].
    #[inline]
    pub fn wait_event(&self, queue: EventQueue, timeout: impl Into<Option<Duration>>) -> Result<Event> {
        let timeout = timeout.into();
        let found = self.poll_events(&[queue], timeout)?;
        found
            .map(|(_, event)| event)
            .ok_or_else(|| error!(TimedOut, "no event came in {:?}", timeout.unwrap_or_default()))
    }

    /// [`Self::wait_event`] as a future, for any executor. Dropping it loses no event.
    ///
    /// # Errors
    ///
    /// [`StaleHandle`]; [`Aborted`].
    pub async fn wait_event_async(&self, queue: EventQueue) -> Result<Event> {
        let mut event = BLANK;
        let topic = Topic::Event { queue: queue.to_bits(), others: 0 };
        self.node
            .runner()
            .wait_async(topic, |engine| self.first_event(engine, &[queue], &mut event))
            .await??;
        Ok(event)
    }

    /// A counter's value.
    ///
    /// # Errors
    ///
    /// [`StaleHandle`].
    pub fn count(&self, counter: Counter) -> Result<Count> {
        let topic = || Topic::Count { counter: counter.to_bits(), threshold: None, others: 0 };
        let _ = self.node.runner().wait_on(topic, Some(Duration::ZERO), |_| None::<()>);
        self.try_with(|portals| portals.count(counter))
    }

    /// Waits until one of `counters` has as many successes as the threshold beside it, or a failure,
    /// and returns its index and value. Returns `None` once `timeout` has passed.
    ///
    /// # Errors
    ///
    /// [`StaleHandle`]; [`Aborted`].
    #[inline(always)]
    pub fn poll_counters(
        &self,
        counters: &[(Counter, u64)],
        timeout: impl Into<Option<Duration>>,
    ) -> Result<Option<(usize, Count)>> {
        let topic = || {
            counters.first().map_or(Topic::NOTHING, |&(counter, threshold)| Topic::Count {
                counter: counter.to_bits(),
                threshold: Some(threshold),
                others: counters.len() - 1,
            })
        };
        self.node
            .runner()
            .wait_on(
                topic,
                timeout.into(),
                #[inline(always)]
                |engine| self.first_reached(engine, counters),
            )?
            .transpose()
    }

    /// Waits until a counter has `threshold` successes or any failure, and returns its value.
    ///
    /// # Errors
    ///
    /// [`TimedOut`]; [`StaleHandle`]; [`Aborted`].
    #[inline(always)]
    pub fn wait_counter(
        &self,
        counter: Counter,
        threshold: u64,
        timeout: impl Into<Option<Duration>>,
    ) -> Result<Count> {
        let timeout = timeout.into();
        match self.poll_counters(&[(counter, threshold)], timeout)? {
            Some((_, count)) => Ok(count),
            None => self.give_up_counting(counter, threshold, timeout.unwrap_or_default()),
        }
    }

    #[cold]
    fn give_up_counting(&self, counter: Counter, threshold: u64, waited: Duration) -> Result<Count> {
        let count = self.count(counter)?.success;
        Err(error!(TimedOut, "the counter is at {count} of {threshold} after {waited:?}"))
    }

    /// [`Self::wait_counter`] as a future, for any executor.
    ///
    /// # Errors
    ///
    /// [`StaleHandle`]; [`Aborted`].
    pub async fn wait_counter_async(&self, counter: Counter, threshold: u64) -> Result<Count> {
        let counters = [(counter, threshold)];
        let topic = Topic::Count { counter: counter.to_bits(), threshold: Some(threshold), others: 0 };
        Ok(self.node.runner().wait_async(topic, |engine| self.first_reached(engine, &counters)).await??.1)
    }

    /// Has a portal refuse all operations, and waits for those in progress on it.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`] if it is not open; [`Aborted`].
    pub fn disable_portal(&self, portal: Portal) -> Result<()> {
        let quiet = |engine: &mut Engine| match engine.portals(self.kind).set_enabled(portal, false) {
            Ok(1..) => None,
            done => Some(done.map(drop)),
        };
        let topic = || Topic::Other("the operations in progress on a portal that it disables");
        self.node.runner().wait_on(topic, None, quiet)?.unwrap_or(Ok(()))
    }

    /// Starts a bundle. Until it is dropped, operations through the adapter are packed together
    /// and share one doorbell for each peer. Polling or waiting sends what has gathered.
    pub fn bundle(&self) -> Bundle {
        self.node.runner().lock().fabric.start_bundle();
        Bundle(self.node.clone())
    }
}

/// Holds operations back until it is dropped. See [`Interface::bundle`].
#[derive(Debug)]
#[must_use = "the bundle ends when this is dropped"]
pub struct Bundle(Node);

impl Drop for Bundle {
    fn drop(&mut self) {
        if let Ok(mut engine) = self.0.runner().enter() {
            engine.fabric.end_bundle();
        }
    }
}
