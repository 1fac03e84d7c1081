//! What only the C interface needs. A C program holds handles as bare numbers, and may close an
//! interface that its other threads are waiting on.

use std::time::Duration;

use super::table::Id;
use super::{Counter, EntryHandle, Event, EventQueue, Interface};
use crate::Result;
use crate::connection::Peer;
use crate::inspect::Topic;

/// After this long, a first operation goes on connecting in the background.
const LONGEST_WAIT_TO_CONNECT: Duration = Duration::from_secs(2);

#[doc(hidden)]
impl Interface {
    /// Whether `bits` are those of a live object's handle, of any kind.
    pub fn owns(&self, bits: u32) -> bool {
        let Some(id) = Id::new(bits) else { return false };
        self.with(|portals| {
            let state = &portals.state;
            state.entries.get(id).is_some()
                || state.descriptors.get(id).is_some()
                || state.counters.get(id).is_some()
                || state.event_queues.get(id).is_some()
        })
    }

    /// [`Self::poll_events`] for bare handles. `deliver` copies the event straight to where it is
    /// wanted, and must not call the library.
    #[inline(always)]
    pub fn poll_events_into<T>(
        &self,
        queues: &[u32],
        timeout: Option<Duration>,
        mut deliver: impl FnMut(usize, &Event) -> T,
    ) -> Result<Option<T>> {
        let found = self.node.runner().wait_on(
            || Topic::event(queues.iter().copied()),
            timeout,
            #[inline(always)]
            |worker| {
                let mut portals = worker.portals(self.kind);
                let index =
                    queues.iter().position(|&queue| portals.has_answer(EventQueue::from_bits(queue)))?;
                let event = portals.take_event(EventQueue::from_bits(queues[index])).transpose()?;
                Some(event.map(
                    #[inline(always)]
                    |event| deliver(index, &event),
                ))
            },
        );
        found?.transpose()
    }

    /// Makes the first operation to each peer wait until it has been sent. Programs written for
    /// Sandia's library put, pass a barrier of their launcher's, and take the put for delivered.
    pub fn connect_within_calls(&self) {
        self.with(|portals| portals.state.waits_to_connect = true);
    }

    /// Has the name of a lost peer, and the cause, written to standard error. An event has room for neither.
    pub fn announce_losses(&self) {
        self.with(|portals| portals.state.announces_losses = true);
    }

    pub(super) fn wait_for_connection(&self, peer: Peer) {
        let is_first = self.with(|portals| {
            let active = &portals.core.active;
            portals.state.waits_to_connect
                && active.backlog(peer) == 1
                && active.connections.link(peer).is_none()
        });
        if is_first {
            let limit = Some(LONGEST_WAIT_TO_CONNECT);
            let _ = self
                .node
                .runner()
                .wait(limit, |worker| (worker.core.active.backlog(peer) == 0).then_some(()));
            self.node.progress();
        }
    }

    /// Whether `entry` is the latest that unexpected headers filled while it was being appended. It says so once.
    pub fn take_filled_at_once(&self, entry: EntryHandle) -> bool {
        self.with(|portals| portals.state.filled_at_once.take_if(|id| *id == entry.0).is_some())
    }

    /// Frees every counter and event queue, which ends the waits on them.
    pub fn end_waits(&self) {
        self.with(|portals| {
            for id in portals.state.counters.select(|_| true) {
                let _ = portals.free_counter(Counter(id));
            }
            for id in portals.state.event_queues.select(|_| true) {
                let _ = portals.free_event_queue(EventQueue(id));
            }
        });
    }
}
