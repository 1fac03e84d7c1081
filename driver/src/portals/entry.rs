//! The life of an entry, from appending to its last event.

use super::limits::{check_room, check_size};
use super::matching::{Key, Pattern, Place};
use super::state::{Portals, State};
use super::table::Id;
use super::{
    Counter, EntryHandle, EntryOptions, Event, EventKind, EventQueue, Failure, List, MatchEntry, Portal,
};
use crate::error::error;
use crate::{Buffer, Result};

/// Where an entry is in its life.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    /// It waits for a trigger to append it.
    Dormant,
    Linked,
    /// It has unlinked itself, and says so once it is no longer busy.
    Spent,
    /// It has said so, and goes once its unexpected headers have.
    Retired,
    /// It stands for a search, and goes once it is no longer busy.
    Searching,
}

pub(super) struct Listed {
    pub buffer: Buffer,
    pub place: Place,
    pub options: EntryOptions,
    pub list: List,
    pub stage: Stage,
    /// Its options, or none if it demands more of an operation than a match and a permission, or its interface is closing.
    pub grants_plainly: EntryOptions,
    pub portal: Portal,
    /// Its portal's queue, and whether the portal has flow control.
    pub events: Option<EventQueue>,
    pub has_flow_control: bool,
    pub counter: Option<Counter>,
    pub user: Option<u32>,
    pub context: u64,
    pub local_offset: usize,
    min_free: usize,
    /// Operations that have yet to report to it.
    pub busy: u32,
    /// Unexpected headers whose data lies in it.
    pub headers: u32,
}

/// Where an entry's events go.
#[derive(Clone, Copy)]
pub(crate) struct EventSink {
    options: EntryOptions,
    events: Option<EventQueue>,
    pub has_flow_control: bool,
    counter: Option<Counter>,
    pub is_linked: bool,
}

impl EventSink {
    #[inline(always)]
    pub fn takes_acks(self) -> bool {
        !self.options.contains(EntryOptions::NO_ACKS)
    }

    /// The queue for an event, unless the option `silenced` or its success keeps it out.
    #[inline(always)]
    pub fn queue(self, silenced: EntryOptions, failure: Option<Failure>) -> Option<EventQueue> {
        let silenced = if failure.is_none() { silenced | EntryOptions::NO_SUCCESS_EVENTS } else { silenced };
        self.events.filter(|_| !self.options.intersects(silenced))
    }

    #[inline(always)]
    pub fn counter(self, counted: EntryOptions) -> Option<Counter> {
        self.counter.filter(|_| self.options.intersects(counted))
    }

    /// What an operation of `length` bytes adds to the counter.
    #[inline(always)]
    pub fn weight(self, length: usize) -> u64 {
        if self.options.contains(EntryOptions::COUNT_BYTES) { length as u64 } else { 1 }
    }
}

impl Listed {
    #[inline(always)]
    pub fn sink(&self) -> EventSink {
        EventSink {
            options: self.options,
            events: self.events,
            has_flow_control: self.has_flow_control,
            counter: self.counter,
            is_linked: self.stage == Stage::Linked,
        }
    }

    #[inline]
    fn offset_for(&self, asked: usize) -> usize {
        if self.options.contains(EntryOptions::MANAGE_LOCAL) { self.local_offset } else { asked }
    }

    #[inline]
    pub fn has_room_for(&self, offset: usize, length: usize) -> bool {
        !self.options.contains(EntryOptions::NO_TRUNCATE)
            || self.buffer.covers(self.offset_for(offset), length)
    }

    /// The offset of an operation, which moves a local offset on. `element` is a power of two.
    pub fn place(&mut self, offset: usize, length: usize, element: usize) -> usize {
        let offset = self.offset_for(offset);
        if self.options.contains(EntryOptions::MANAGE_LOCAL) {
            self.local_offset += length.min(self.buffer.len().saturating_sub(offset)) & !(element - 1);
        }
        offset
    }

    /// Whether the operation that has just matched is its last.
    #[inline]
    pub fn is_used_up(&self) -> bool {
        self.options.contains(EntryOptions::USE_ONCE)
            || self.buffer.len().saturating_sub(self.local_offset) < self.min_free
    }

    /// Whether what it takes leaves an unexpected header.
    pub fn keeps_headers(&self) -> bool {
        self.list == List::Overflow && !self.options.contains(EntryOptions::NO_UNEXPECTED_HEADERS)
    }

    #[inline]
    pub fn posts_operations(&self) -> bool {
        !self.options.intersects(EntryOptions::NO_OPERATION_EVENTS | EntryOptions::NO_SUCCESS_EVENTS)
    }
}

impl State {
    /// Refuses all that arrives from now on.
    pub(super) fn shut(&mut self) {
        if std::mem::take(&mut self.is_open) {
            for id in self.entries.select(|_| true) {
                self.entries[id].grants_plainly = EntryOptions::empty();
            }
        }
    }

    /// Checks an entry, and gives it an id. It is on no list yet.
    #[inline(always)]
    pub(super) fn enrol(&mut self, index: Portal, entry: MatchEntry, stage: Stage) -> Result<Id> {
        let MatchEntry {
            buffer,
            options,
            list,
            match_bits,
            ignore_bits,
            source,
            user,
            min_free,
            counter,
            context,
        } = entry;
        let pattern = if self.kind.is_matching() {
            let (source, source_mask) = source.to_pattern(self.kind.is_logical())?;
            Pattern::new(Key { bits: match_bits, source }, Key { bits: !ignore_bits, source: source_mask })
        } else if options.intersects(EntryOptions::MATCHING_ONLY) {
            return Err(error!(
                InvalidArgument,
                "{:?} needs a matching interface",
                options & EntryOptions::MATCHING_ONLY
            ));
        } else {
            Pattern::ANY
        };
        let &mut super::portal::PortalState { events, has_flow_control, .. } = self.portal(index)?;
        if let Some(counter) = counter {
            self.counters.get_mut(counter.0).ok_or_else(|| counter.stale())?.is_fed = true;
        }
        check_size(buffer.part_count(), self.limits.buffer_parts.max(1), "buffer_parts")?;
        if stage != Stage::Searching {
            check_room(self.entries.len(), self.limits.entries, "entries")?;
        }
        let is_demanding = !self.is_open
            || list == List::Overflow
            || has_flow_control
            || user.is_some()
            || options.intersects(EntryOptions::MANAGE_LOCAL | EntryOptions::NO_TRUNCATE);
        Ok(self.entries.vacancy().fill(Listed {
            buffer,
            place: Place::new(pattern),
            options,
            list,
            stage,
            grants_plainly: if is_demanding { EntryOptions::empty() } else { options },
            portal: index,
            events,
            has_flow_control,
            counter,
            user,
            context,
            local_offset: 0,
            min_free: if options.contains(EntryOptions::MANAGE_LOCAL) { min_free } else { 0 },
            busy: 0,
            headers: 0,
        }))
    }

    /// Matches an enrolled entry against the unexpected headers, and links it unless that uses it up.
    #[inline(always)]
    pub(super) fn activate(&mut self, id: Id) -> Result<()> {
        let Listed { portal: index, list, .. } = self.entries[id];
        let limit = self.limits.list_length;
        let checked = self.portal(index).and_then(|portal| {
            check_room(portal.list(list).len(), limit, "list_length").map(|()| portal.unexpected.is_empty())
        });
        let nothing_waits = checked.inspect_err(|_| self.entries.discard(id))?;
        if list == List::Priority && !nothing_waits && self.claim_until_used_up(id) {
            self.entries[id].stage = Stage::Spent;
            self.settle(id);
            return Ok(());
        }
        let portal = self.portals[usize::from(index.0)].as_mut().expect("it has just been looked up");
        portal.list(list).push(&mut self.entries, id);
        let entry = &mut self.entries[id];
        entry.stage = Stage::Linked;
        if !entry.options.contains(EntryOptions::NO_LINK_EVENTS) {
            self.announce(id, EventKind::Link);
        }
        Ok(())
    }

    /// Posts and counts an event of an entry, as far as its options say.
    pub(super) fn report_to_entry(
        &mut self,
        id: Id,
        event: Event,
        silenced: EntryOptions,
        counted: EntryOptions,
    ) {
        let sink = self.entries[id].sink();
        if let Some(queue) = sink.queue(silenced, event.failure) {
            self.post(queue, sink.has_flow_control, event);
        }
        if let Some(counter) = sink.counter(counted) {
            self.count_event(counter, &event, sink.weight(event.length));
        }
    }

    /// Posts an event about the entry itself.
    #[inline(never)]
    fn announce(&mut self, id: Id, kind: EventKind) {
        let Listed { events, has_flow_control, portal, list, context, .. } = self.entries[id];
        if let Some(queue) = events {
            self.post(queue, has_flow_control, Event { list, ..Event::new(kind, portal, context) });
        }
    }

    /// An operation has reported to an entry.
    #[inline(always)]
    pub(super) fn leave(&mut self, id: Id) {
        let entry = &mut self.entries[id];
        entry.busy -= 1;
        if entry.stage != Stage::Linked {
            self.settle(id);
        }
    }

    /// Takes an entry that is off its list as far towards its end as it can go.
    #[inline(always)]
    pub(super) fn settle(&mut self, id: Id) {
        let Listed { stage, busy, headers, list, options, .. } = self.entries[id];
        if busy > 0 || matches!(stage, Stage::Linked | Stage::Dormant) {
            return;
        }
        let announces = stage != Stage::Searching && !options.contains(EntryOptions::NO_UNLINK_EVENTS);
        if stage == Stage::Spent && announces {
            self.announce(id, EventKind::AutoUnlink);
        }
        if headers > 0 {
            self.entries[id].stage = Stage::Retired;
            return;
        }
        if list == List::Overflow && announces {
            self.announce(id, EventKind::AutoFree);
        }
        self.entries.discard(id);
    }
}

impl Portals<'_> {
    #[inline(always)]
    pub(crate) fn append(&mut self, portal: Portal, entry: MatchEntry) -> Result<EntryHandle> {
        let id = self.state.enrol(portal, entry, Stage::Dormant)?;
        self.state.activate(id)?;
        self.fire();
        Ok(EntryHandle(id))
    }

    /// Appends an entry for one put, which a service [takes](Self::take_posted) in place of an event or a count.
    /// The service keeps the unexpected headers of that portal itself.
    #[inline(always)]
    pub(crate) fn post(
        &mut self,
        portal: Portal,
        pattern: Pattern,
        buffer: Buffer,
        context: u64,
    ) -> EntryHandle {
        let state = &mut *self.state;
        let open = state.portals[usize::from(portal.0)].as_mut().expect("a service keeps its portals open");
        EntryHandle(open.priority.push_new(&mut state.entries, pattern, |place| Listed {
            buffer,
            place,
            options: EntryOptions::PUT | EntryOptions::USE_ONCE,
            list: List::Priority,
            stage: Stage::Linked,
            grants_plainly: EntryOptions::PUT,
            portal,
            events: None,
            has_flow_control: false,
            counter: None,
            user: None,
            context,
            local_offset: 0,
            min_free: 0,
            busy: 0,
            headers: 0,
        }))
    }

    /// Has a [posted](Self::post) entry take one put behind another, until less room than `min_free` is left.
    pub(crate) fn manage(&mut self, handle: EntryHandle, min_free: usize) {
        let entry = &mut self.state.entries[handle.0];
        (entry.options, entry.min_free) = (EntryOptions::PUT | EntryOptions::MANAGE_LOCAL, min_free);
        entry.grants_plainly = EntryOptions::empty();
    }

    /// Fails unless there is room to [post](Self::post) one more entry.
    #[inline(always)]
    pub(crate) fn check_room_to_post(&self) -> Result<()> {
        check_room(self.state.entries.len(), self.state.limits.entries, "entries")
    }

    pub(crate) fn unlink(&mut self, handle: EntryHandle) -> Result<()> {
        let state = &mut *self.state;
        let &Listed { stage, busy, headers, portal, list, .. } =
            state.entries.get(handle.0).ok_or_else(|| handle.stale())?;
        match stage {
            Stage::Linked if busy == 0 && headers == 0 => {}
            Stage::Dormant => return Err(error!(InUse, "the entry waits for a trigger to append it")),
            _ => {
                return Err(error!(
                    InUse,
                    "the entry has {busy} operations in progress and {headers} unexpected headers"
                ));
            }
        }
        let portal = state.portals[usize::from(portal.0)].as_mut().expect("a portal with entries stays open");
        portal.list(list).remove(&mut state.entries, handle.0);
        state.entries.discard(handle.0);
        Ok(())
    }
}
