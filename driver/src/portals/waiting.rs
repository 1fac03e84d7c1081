//! The calls of an interface that poll or wait, and bundles. A time-out of `None` means for ever.

use std::time::Duration;

use super::futility::{LINGERING, Prospect};
use super::table::Id;
use super::{Count, Counter, Event, EventKind, EventQueue, Interface, Portal};
#[cfg(doc)]
use crate::ErrorKind::{Aborted, InvalidArgument, OperationFailed, PeerFailed, StaleHandle, TimedOut};
use crate::error::error;
use crate::inspect::Topic;
use crate::node::Worker;
use crate::node::progress::Guard;
use crate::{Error, Node, Result};

const BLANK: Event = Event::new(EventKind::Put, Portal(0), 0);

impl Interface {
    /// Takes an event into `found`, and returns the index of its queue.
    #[inline(always)]
    fn first_event(
        &self,
        worker: &mut Worker,
        queues: &[EventQueue],
        found: &mut Event,
    ) -> Option<Result<usize>> {
        let mut portals = worker.portals(self.kind);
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
        worker: &mut Worker,
        counters: &[(Counter, u64)],
    ) -> Option<Result<(usize, Count)>> {
        let portals = worker.portals(self.kind);
        for (index, &(counter, threshold)) in counters.iter().enumerate() {
            match portals.count(counter) {
                Ok(count) if !count.ends_wait_for(threshold) => {}
                ended => return Some(ended.map(|count| (index, count))),
            }
        }
        None
    }

    /// Waits until `ready` gives a value, and looks into a wait that lingers: see [`futility`](super::futility).
    /// Unless it `fails_early`, a wait that has a time-out lasts until then.
    #[inline(always)]
    fn wait_on_objects<T>(
        &self,
        (topic, ids): (impl Fn() -> Topic, impl Iterator<Item = Id>),
        (timeout, fails_early): (Option<Duration>, bool),
        mut ready: impl FnMut(&mut Worker) -> Option<Result<T>>,
    ) -> Result<Option<T>> {
        let mut worker = self.node.runner().enter()?;
        if let Some(found) = worker.try_once(
            #[inline(always)]
            |worker| ready(worker),
        ) {
            return found.map(Some);
        }
        self.wait_on_longer(worker, (topic, ids), (timeout, fails_early), ready)
    }

    #[inline(never)]
    fn wait_on_longer<T>(
        &self,
        worker: Guard<'_, Worker>,
        (topic, ids): (impl Fn() -> Topic, impl Iterator<Item = Id>),
        (timeout, fails_early): (Option<Duration>, bool),
        mut ready: impl FnMut(&mut Worker) -> Option<Result<T>>,
    ) -> Result<Option<T>> {
        let lingers = timeout.is_none_or(|timeout| fails_early && timeout > LINGERING);
        match self.node.runner().wait_further(
            worker,
            &topic,
            if lingers { Some(LINGERING) } else { timeout },
            #[inline(always)]
            |worker| ready(worker),
        )? {
            None if lingers => self.linger(topic(), &Vec::from_iter(ids), timeout, &mut ready),
            found => found.transpose(),
        }
    }

    #[cold]
    fn linger<T>(
        &self,
        topic: Topic,
        ids: &[Id],
        timeout: Option<Duration>,
        ready: &mut dyn FnMut(&mut Worker) -> Option<Result<T>>,
    ) -> Result<Option<T>> {
        let mut prospect = Prospect::default();
        let ends = |worker: &mut Worker| {
            ready(worker).or_else(|| worker.portals(self.kind).futility(ids, &mut prospect).map(Err))
        };
        self.node.runner().wait_on(|| topic, timeout.map(|timeout| timeout - LINGERING), ends)?.transpose()
    }

    #[inline(always)]
    fn next_event(
        &self,
        queues: &[EventQueue],
        limit: (Option<Duration>, bool),
    ) -> Result<Option<(usize, Event)>> {
        let mut event = BLANK;
        let found = self.wait_on_objects(
            (|| Topic::event(queues.iter().map(|queue| queue.to_bits())), queues.iter().map(|queue| queue.0)),
            limit,
            #[inline(always)]
            |worker| self.first_event(worker, queues, &mut event),
        );
        Ok(found?.map(|index| (index, event)))
    }

    #[inline(always)]
    fn next_count(
        &self,
        counters: &[(Counter, u64)],
        timeout: Option<Duration>,
    ) -> Result<Option<(usize, Count)>> {
        let topic = || {
            counters.first().map_or(Topic::NOTHING, |&(counter, threshold)| Topic::Count {
                counter: counter.to_bits(),
                threshold: Some(threshold),
                others: counters.len() - 1,
            })
        };
        self.wait_on_objects(
            (topic, counters.iter().map(|(counter, _)| counter.0)),
            (timeout, false),
            #[inline(always)]
            |worker| self.first_reached(worker, counters),
        )
    }

    /// Takes an event from the first of `queues` that has one, with that queue's index. Returns
    /// `None` once `timeout` has passed; with zero, it looks once.
    ///
    /// # Errors
    ///
    /// [`PeerFailed`] if there is no time-out, and no rank of the job is left that could cause an event;
    /// [`StaleHandle`]; [`Aborted`].
    #[inline]
    pub fn poll_events(
        &self,
        queues: &[EventQueue],
        timeout: impl Into<Option<Duration>>,
    ) -> Result<Option<(usize, Event)>> {
        self.next_event(queues, (timeout.into(), false))
    }

    /// Waits for an event, and takes it.
    ///
    /// # Errors
    ///
    /// [`TimedOut`]; [`PeerFailed`] if no rank of the job is left that could cause one; [`StaleHandle`];
    /// [`Aborted`].
    #[inline]
    pub fn wait_event(&self, queue: EventQueue, timeout: impl Into<Option<Duration>>) -> Result<Event> {
        let timeout = timeout.into();
        let found = self.next_event(&[queue], (timeout, true))?;
        found
            .map(|(_, event)| event)
            .ok_or_else(|| error!(TimedOut, "no event came in {:?}", timeout.unwrap_or_default()))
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
    /// and returns its index and value, which the caller must look at. Returns `None` once `timeout` has passed.
    ///
    /// # Errors
    ///
    /// [`PeerFailed`] if there is no time-out, and no rank of the job is left that could move them;
    /// [`StaleHandle`]; [`Aborted`].
    #[inline(always)]
    pub fn poll_counters(
        &self,
        counters: &[(Counter, u64)],
        timeout: impl Into<Option<Duration>>,
    ) -> Result<Option<(usize, Count)>> {
        self.next_count(counters, timeout.into())
    }

    /// Waits until a counter has `threshold` successes, and returns its value.
    ///
    /// # Errors
    ///
    /// As soon as the counter has a failure, [`PeerFailed`] for a lost peer and otherwise
    /// [`OperationFailed`], with the cause. [`Self::set_count`] clears it. [`PeerFailed`] if no rank of the
    /// job is left that could move it; [`TimedOut`]; [`StaleHandle`]; [`Aborted`].
    #[inline(always)]
    pub fn wait_counter(
        &self,
        counter: Counter,
        threshold: u64,
        timeout: impl Into<Option<Duration>>,
    ) -> Result<Count> {
        let (mut worker, kind) = (self.node.runner().enter()?, self.kind);
        match worker.try_once(
            #[inline(always)]
            move |worker| worker.portals(kind).successes_from(counter, threshold),
        ) {
            Some(successes) => Ok(Count::successes(successes)),
            None => {
                self.wait_counter_further(worker, counter, threshold, timeout.into()).map(Count::successes)
            }
        }
    }

    #[inline(never)]
    fn wait_counter_further(
        &self,
        mut worker: Guard<'_, Worker>,
        counter: Counter,
        threshold: u64,
        timeout: Option<Duration>,
    ) -> Result<u64> {
        let topic = || Topic::Count { counter: counter.to_bits(), threshold: Some(threshold), others: 0 };
        let ready = |worker: &mut Worker| {
            Some(worker.portals(self.kind).count(counter))
                .filter(|it| !matches!(it, Ok(count) if !count.ends_wait_for(threshold)))
        };
        let found = if let Some(found) = ready(&mut worker) {
            drop(worker);
            Some(found?)
        } else {
            self.wait_on_longer(worker, (topic, std::iter::once(counter.0)), (timeout, true), ready)?
        };
        match found {
            Some(Count { success, failure: 0 }) => Ok(success),
            Some(count) => Err(self.failure_of(counter, count)),
            None => self.give_up_counting(counter, threshold, timeout.unwrap_or_default()),
        }
    }

    #[cold]
    fn failure_of(&self, counter: Counter, count: Count) -> Error {
        self.with(|portals| portals.failure_of(counter, count))
    }

    #[cold]
    fn give_up_counting(&self, counter: Counter, threshold: u64, waited: Duration) -> Result<u64> {
        let count = self.count(counter)?.success;
        Err(error!(TimedOut, "the counter is at {count} of {threshold} after {waited:?}"))
    }

    /// Has a portal refuse all operations, and waits for those in progress on it.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`] if it is not open; [`Aborted`].
    pub fn disable_portal(&self, portal: Portal) -> Result<()> {
        let quiet = |worker: &mut Worker| match worker.portals(self.kind).set_enabled(portal, false) {
            Ok(1..) => None,
            done => Some(done.map(drop)),
        };
        let topic = || Topic::Other("the operations in progress on a portal that it disables");
        self.node.runner().wait_on(topic, None, quiet)?.unwrap_or(Ok(()))
    }

    /// Starts a bundle. Until it is dropped, operations through the adapter are packed together
    /// and share one doorbell for each peer. Polling or waiting sends what has gathered.
    pub fn bundle(&self) -> Bundle {
        self.node.runner().lock().core.connections().start_bundle();
        Bundle(self.node.clone())
    }
}

/// Holds operations back until it is dropped. See [`Interface::bundle`].
#[derive(Debug)]
#[must_use = "the bundle ends when this is dropped"]
pub struct Bundle(Node);

impl Drop for Bundle {
    fn drop(&mut self) {
        if let Ok(mut worker) = self.0.runner().enter() {
            worker.core.connections().end_bundle();
        }
    }
}
