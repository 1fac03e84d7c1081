//! Counters, and the order in which their triggers come due.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use super::awaiting::waits_up_to;
use super::limits::check_room;
use super::state::{Portals, State};
use super::table::Id;
use super::{Address, Counter, Event, EventKind, Failure};
use crate::error::error;
use crate::hint::cold_path;
use crate::{Error, Result};

/// A counter's value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Count {
    /// Operations, or bytes, that succeeded.
    pub success: u64,
    /// Operations that failed.
    pub failure: u64,
}

impl Count {
    /// So many successes, and no failure.
    #[inline]
    pub const fn successes(success: u64) -> Self {
        Self { success, failure: 0 }
    }

    /// What a trigger's threshold is compared with.
    #[inline]
    fn total(self) -> u64 {
        self.success.wrapping_add(self.failure)
    }

    /// Whether a wait for `threshold` is over. A failure ends it, for the count may never get there.
    #[inline]
    pub(crate) fn ends_wait_for(self, threshold: u64) -> bool {
        self.success >= threshold || self.failure != 0
    }
}

/// A trigger's threshold, its place among equals, and the trigger.
type Waiting = (u64, u64, Id);

#[derive(Default)]
pub(super) struct CounterState {
    count: Count,
    /// Triggers nearly always come in ascending order, and then cost the same however many wait.
    ascending: VecDeque<Waiting>,
    stragglers: BinaryHeap<Reverse<Waiting>>,
    arrivals: u64,
    /// Whether an entry has ever counted on it.
    pub is_fed: bool,
    /// Whether a task must hear of its next change.
    pub is_awaited: bool,
    /// The latest operation that it has counted as a failure.
    pub last_failure: Option<(EventKind, Address, Failure)>,
}

impl CounterState {
    #[inline]
    pub(super) fn add_trigger(&mut self, threshold: u64, trigger: Id, due: &mut VecDeque<Id>) {
        if threshold <= self.count.total() {
            return due.push_back(trigger);
        }
        self.arrivals += 1;
        let waiting = (threshold, self.arrivals, trigger);
        if self.ascending.back().is_none_or(|last| last.0 <= threshold) {
            self.ascending.push_back(waiting);
        } else {
            self.stragglers.push(Reverse(waiting));
        }
    }

    pub(super) fn count(&self) -> Count {
        self.count
    }

    /// The triggers that wait, in no order.
    pub(super) fn triggers(&self) -> impl Iterator<Item = Waiting> {
        self.ascending.iter().chain(self.stragglers.iter().map(|Reverse(waiting)| waiting)).copied()
    }

    pub(super) fn take_triggers(&mut self) -> Vec<Id> {
        let stragglers = self.stragglers.drain().map(|Reverse(waiting)| waiting);
        self.ascending.drain(..).chain(stragglers).map(|(.., trigger)| trigger).collect()
    }

    /// Keeps the triggers that `is_kept`, in their order.
    pub(super) fn retain_triggers(&mut self, mut is_kept: impl FnMut(Id) -> bool) {
        let mut kept = Vec::from_iter(self.triggers().filter(|&(.., trigger)| is_kept(trigger)));
        kept.sort_unstable();
        (self.ascending, self.stragglers) = (kept.into(), BinaryHeap::new());
    }

    #[inline(always)]
    fn set(&mut self, count: Count, due: &mut VecDeque<Id>) {
        self.count = count;
        if !self.ascending.is_empty() {
            self.release(due);
        }
    }

    /// A straggler lies below the last of the ascending ones, so none outlasts them.
    #[cold]
    fn release(&mut self, due: &mut VecDeque<Id>) {
        while let Some(&first) = self.ascending.front() {
            let next = self.stragglers.peek().map_or(first, |&Reverse(straggler)| straggler.min(first));
            if next.0 > self.count.total() {
                return;
            }
            if next == first {
                self.ascending.pop_front();
            } else {
                self.stragglers.pop();
            }
            due.push_back(next.2);
        }
    }
}

impl State {
    #[inline(always)]
    fn change_count(&mut self, counter: Counter, change: impl FnOnce(Count) -> Count) -> Option<()> {
        let state = self.counters.get_mut(counter.0)?;
        state.set(change(state.count), &mut self.due);
        if state.is_awaited {
            cold_path();
            state.is_awaited = false;
            self.changed.push(counter.0);
        }
        self.is_dirty = true;
        Some(())
    }

    /// `None` means that the counter has been freed.
    #[inline(always)]
    pub(super) fn add_count(&mut self, counter: Counter, more: Count) -> Option<()> {
        self.change_count(counter, |count| Count {
            success: count.success.wrapping_add(more.success),
            failure: count.failure.wrapping_add(more.failure),
        })
    }

    /// `None` means that the counter has been freed.
    pub(super) fn set_count(&mut self, counter: Counter, count: Count) -> Option<()> {
        self.counters.get_mut(counter.0)?.last_failure = None;
        self.change_count(counter, |_| count)
    }

    /// Counts an event, as `weight` successes or as one failure, unless the counter has been freed.
    #[inline(always)]
    pub(super) fn count_event(&mut self, counter: Counter, event: &Event, weight: u64) {
        match event.failure {
            None => self.count_success(counter, weight),
            Some(_) => self.count_failure(counter, &Event { ..*event }),
        }
    }

    #[inline(always)]
    pub(super) fn count_success(&mut self, counter: Counter, weight: u64) {
        self.add_count(counter, Count::successes(weight));
    }

    #[cold]
    pub(super) fn count_failure(&mut self, counter: Counter, event: &Event) {
        if let Some(state) = self.counters.get_mut(counter.0) {
            state.last_failure = event.failure.map(|failure| (event.kind, event.peer, failure));
        }
        self.add_count(counter, Count { success: 0, failure: 1 });
    }

    #[inline]
    pub(super) fn check_counter(&self, counter: Option<Counter>) -> Result<()> {
        counter
            .filter(|counter| self.counters.get(counter.0).is_none())
            .map_or(Ok(()), |counter| Err(counter.stale()))
    }
}

impl Portals<'_> {
    pub(crate) fn create_counter(&mut self) -> Result<Counter> {
        check_room(self.state.counters.len(), self.state.limits.counters, "counters")?;
        Ok(Counter(self.state.counters.insert(CounterState::default())))
    }

    pub(crate) fn free_counter(&mut self, counter: Counter) -> Result<()> {
        self.cancel_triggers(counter)?;
        self.state.counters.remove(counter.0);
        if !self.core.tasks.is_empty() {
            self.core.tasks.wake_range(waits_up_to(counter, u64::MAX));
        }
        self.state.is_dirty = true;
        Ok(())
    }

    /// The successes of a counter, if they have reached `threshold` and nothing has failed.
    #[inline(always)]
    pub(super) fn successes_from(&self, counter: Counter, threshold: u64) -> Option<u64> {
        let count = &self.state.counters.get(counter.0)?.count;
        (count.success >= threshold && count.failure == 0).then_some(count.success)
    }

    #[inline(always)]
    pub(crate) fn count(&self, counter: Counter) -> Result<Count> {
        self.state.counters.get(counter.0).map(|state| state.count).ok_or_else(|| counter.stale())
    }

    /// The error of a wait that has found failures on a counter.
    #[cold]
    pub(super) fn failure_of(&mut self, counter: Counter, Count { success, failure }: Count) -> Error {
        let counted = format!("the counter has counted {failure} failed operations, and {success} successes");
        let last = self.state.counters.get(counter.0).and_then(|state| state.last_failure);
        let Some((kind, peer, cause)) = last else { return error!(OperationFailed, "{counted}") };
        if cause != Failure::Undeliverable {
            return error!(
                OperationFailed,
                "{counted}; the latest ({kind:?}, with {peer}) failed because {cause}"
            );
        }
        match self.resolve(peer).ok().and_then(|peer| self.core.connections().failure(peer)) {
            Some(loss) => error!(PeerFailed, "{counted}; {loss}"),
            None => error!(PeerFailed, "{counted}; {peer} is lost"),
        }
    }

    #[inline]
    pub(crate) fn increment(&mut self, counter: Counter, more: Count) -> Result<()> {
        self.state.add_count(counter, more).map(|()| self.fire()).ok_or_else(|| counter.stale())
    }

    pub(crate) fn set_count(&mut self, counter: Counter, count: Count) -> Result<()> {
        self.state.set_count(counter, count).map(|()| self.fire()).ok_or_else(|| counter.stale())
    }
}
