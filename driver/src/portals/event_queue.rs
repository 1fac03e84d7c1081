//! Event queues.

use super::limits::check_room;
use super::state::{Portals, State};
use super::{Event, EventQueue};
use crate::Result;
use crate::fifo::Fifo;
use crate::inspect::Topic;

pub(super) struct EventQueueState {
    events: Fifo<Event>,
    capacity: usize,
    /// Events beyond the capacity that came from portals with flow control.
    excess: usize,
    lost_some: bool,
    /// Whether a task must hear of its next event.
    pub is_awaited: bool,
}

impl EventQueueState {
    /// Whether flow control should refuse one more operation, with `promised` still to report theirs.
    #[inline]
    pub(super) fn is_full(&self, promised: usize) -> bool {
        self.events.len() + promised >= self.capacity
    }

    /// How many events it holds, and has room for.
    pub(super) fn fill(&self) -> (usize, usize) {
        (self.events.len(), self.capacity)
    }

    /// A full queue loses its oldest event, unless the new one comes under flow control. That
    /// stops operations at the door, so what it has let in is always reported.
    #[cold]
    fn overflow(&mut self, flow_controlled: bool) {
        if flow_controlled {
            self.excess += 1;
        } else if self.events.len() >= self.capacity + self.excess {
            self.events.pop();
            self.lost_some = true;
        }
    }
}

impl State {
    /// Posts an event, unless the queue has been freed.
    #[inline(always)]
    pub(super) fn post(&mut self, queue: EventQueue, flow_controlled: bool, event: Event) {
        let Some(state) = self.event_queues.get_mut(queue.0) else { return };
        if state.is_full(0) {
            state.overflow(flow_controlled);
        }
        state.events.push(event);
        if state.is_awaited {
            state.is_awaited = false;
            self.changed.push(queue.0);
        }
        self.is_dirty = true;
    }

    #[inline]
    pub(super) fn check_event_queue(&self, queue: Option<EventQueue>) -> Result<()> {
        queue
            .filter(|queue| self.event_queues.get(queue.0).is_none())
            .map_or(Ok(()), |queue| Err(queue.stale()))
    }
}

impl Portals<'_> {
    pub(crate) fn create_event_queue(&mut self, capacity: usize) -> Result<EventQueue> {
        let state = &mut *self.state;
        check_room(state.event_queues.len(), state.limits.event_queues, "event_queues")?;
        let capacity = capacity.clamp(1, isize::MAX as usize);
        Ok(EventQueue(state.event_queues.insert(EventQueueState {
            events: Fifo::default(),
            capacity,
            excess: 0,
            lost_some: false,
            is_awaited: false,
        })))
    }

    pub(crate) fn free_event_queue(&mut self, queue: EventQueue) -> Result<()> {
        self.state.is_dirty = true;
        self.state.event_queues.remove(queue.0).ok_or_else(|| queue.stale())?;
        self.core.tasks.wake(Topic::Event { queue: queue.to_bits(), others: 0 });
        Ok(())
    }

    /// Whether [`Self::take_event`] would give anything: an event, or an error.
    #[inline(always)]
    pub(super) fn has_answer(&self, queue: EventQueue) -> bool {
        self.state.event_queues.get(queue.0).is_none_or(|queue| !queue.events.is_empty())
    }

    /// Takes the oldest event, if there is one.
    #[inline(always)]
    pub(crate) fn take_event(&mut self, queue: EventQueue) -> Result<Option<Event>> {
        let queue = self.state.event_queues.get_mut(queue.0).ok_or_else(|| queue.stale())?;
        let Some(event) = queue.events.pop() else { return Ok(None) };
        queue.excess = queue.excess.saturating_sub(1);
        Ok(Some(Event { lost_earlier: std::mem::take(&mut queue.lost_some), ..event }))
    }
}
