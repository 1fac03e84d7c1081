//! What only the C interface needs. A C program holds handles as bare numbers, and may close an
//! interface that its other threads are waiting on.

use super::table::Id;
use super::{Counter, EntryHandle, EventQueue, Interface};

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
