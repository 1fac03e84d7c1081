//! Memory descriptors: the initiator's side of memory.

use super::limits::{check_room, check_size};
use super::state::{Portals, State};
use super::table::Table;
use super::{Counter, DescriptorHandle, Event, EventKind, EventQueue};
use crate::error::error;
use crate::{Buffer, Result};

bitflags::bitflags! {
    /// What a [`MemoryDescriptor`] reports, and promises. The bits are those of Portals.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct DescriptorOptions: u32 {
        /// Count [`EventKind::Send`].
        const COUNT_SENDS = 1 << 1;
        /// Count [`EventKind::Reply`].
        const COUNT_REPLIES = 1 << 2;
        /// Count [`EventKind::Ack`].
        const COUNT_ACKS = 1 << 3;
        /// Its operations need not be matched in order. They are all the same.
        #[doc(hidden)]
        const UNORDERED = 1 << 4;
        /// Post only the events that report a failure.
        const NO_SUCCESS_EVENTS = 1 << 5;
        /// Its data may be changed as soon as a put or an atomic of up to
        /// [`Limits::volatile_size`](super::Limits::volatile_size) has returned.
        const VOLATILE = 1 << 6;
        /// Post no [`EventKind::Send`] that reports a success.
        const NO_SEND_EVENTS = 1 << 7;
        /// Its puts may be lost. They are not.
        #[doc(hidden)]
        const UNRELIABLE = 1 << 8;
        /// Count bytes, not operations. A failure still counts as one.
        const COUNT_BYTES = 1 << 14;
    }
}

/// Memory that this process sends from, or gets into, and where it hears how that went.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct MemoryDescriptor {
    /// The memory.
    pub buffer: Buffer,
    /// What it reports.
    pub options: DescriptorOptions,
    /// Where its events go.
    pub events: Option<EventQueue>,
    /// What counts the events that `options` names.
    pub counter: Option<Counter>,
}

impl MemoryDescriptor {
    /// A descriptor that reports nothing.
    pub fn new(buffer: &Buffer) -> Self {
        Self { buffer: buffer.clone(), ..Self::default() }
    }

    /// Posts its events to `queue`.
    #[must_use]
    pub fn reporting_to(self, queue: EventQueue) -> Self {
        Self { events: Some(queue), ..self }
    }

    /// Counts its acks and replies: the operations that the target has finished.
    #[must_use]
    pub fn counting(self, counter: Counter) -> Self {
        Self { counter: Some(counter), ..self }
            .with(DescriptorOptions::COUNT_ACKS | DescriptorOptions::COUNT_REPLIES)
    }

    /// Adds options.
    #[must_use]
    pub fn with(self, options: DescriptorOptions) -> Self {
        Self { options: self.options | options, ..self }
    }
}

/// Where a descriptor's events go. An awaited ack has a copy, so that it does not hold the descriptor.
#[derive(Clone, Copy)]
pub(super) struct Reporting {
    pub options: DescriptorOptions,
    pub events: Option<EventQueue>,
    pub counter: Option<Counter>,
}

impl Reporting {
    /// Whether a failure to send reaches the program.
    pub(super) fn reports_failed_send(&self) -> bool {
        self.events.is_some()
            || (self.counter.is_some() && self.options.contains(DescriptorOptions::COUNT_SENDS))
    }
}

pub(super) struct Bound {
    pub buffer: Buffer,
    pub reporting: Reporting,
    /// Operations and triggers that have yet to finish with its memory.
    pub users: usize,
    /// Offsets below this lie in the page of null pointers.
    least_offset: usize,
    /// The longest put from it that no limit refuses.
    pub longest_plain_put: usize,
    /// No limit refuses a put that is shorter than this, and its success is neither posted nor counted.
    pub silent_below: usize,
}

impl Bound {
    /// Whether it has `length` bytes from `offset` on, and they are not at a null address.
    #[inline(always)]
    pub fn holds(&self, offset: usize, length: usize) -> bool {
        self.buffer.covers(offset, length) && (offset >= self.least_offset || length == 0)
    }

    /// What copies those bytes out, if they are in one piece, and well clear of a null address.
    #[inline(always)]
    pub fn source(&self, offset: usize, length: usize) -> Option<impl FnOnce(&mut [u8])> {
        if offset < self.least_offset { None } else { self.buffer.reader(offset, length) }
    }
}

impl State {
    /// Posts and counts an initiator's event.
    #[inline(always)]
    pub(super) fn report(&mut self, Reporting { options, events, counter }: Reporting, event: Event) {
        use DescriptorOptions as Options;
        let (counted, silenced) = match event.kind {
            EventKind::Send => (Options::COUNT_SENDS, Options::NO_SUCCESS_EVENTS | Options::NO_SEND_EVENTS),
            EventKind::Ack => (Options::COUNT_ACKS, Options::NO_SUCCESS_EVENTS),
            _ => (Options::COUNT_REPLIES, Options::NO_SUCCESS_EVENTS),
        };
        if let Some(queue) = events.filter(|_| event.failure.is_some() || !options.intersects(silenced)) {
            self.post(queue, false, event);
        }
        if let Some(counter) = counter.filter(|_| options.contains(counted)) {
            self.count_event(
                counter,
                &event,
                if options.contains(Options::COUNT_BYTES) { event.length as u64 } else { 1 },
            );
        }
    }
}

/// A descriptor that holds `length` bytes from `offset` on.
#[inline(always)]
pub(super) fn holding(
    descriptors: &Table<Bound>,
    handle: DescriptorHandle,
    offset: usize,
    length: usize,
) -> Result<&Bound> {
    let bound = descriptors.get(handle.0).ok_or_else(|| handle.stale())?;
    if bound.holds(offset, length) {
        Ok(bound)
    } else {
        crate::hint::cold_path();
        Err(bound.buffer.check(offset, length).err().unwrap_or_else(null_address))
    }
}

/// With a descriptor of all memory, an offset below this is a null pointer.
const NULL_PAGE: usize = 4096;

#[cold]
fn null_address() -> crate::Error {
    error!(InvalidArgument, "the local address is null")
}

impl Portals<'_> {
    #[inline]
    pub(crate) fn bind(&mut self, descriptor: MemoryDescriptor) -> Result<DescriptorHandle> {
        let (state, MemoryDescriptor { buffer, options, events, counter }) = (&mut *self.state, descriptor);
        state.check_event_queue(events)?;
        state.check_counter(counter)?;
        check_size(buffer.part_count(), state.limits.buffer_parts.max(1), "buffer_parts")?;
        check_room(state.descriptors.len(), state.limits.descriptors, "descriptors")?;
        let reporting = Reporting { options, events, counter };
        let volatile_size = if options.contains(DescriptorOptions::VOLATILE) {
            state.limits.volatile_size
        } else {
            usize::MAX
        };
        let posts = events.is_some()
            && !options.intersects(DescriptorOptions::NO_SUCCESS_EVENTS | DescriptorOptions::NO_SEND_EVENTS);
        Ok(DescriptorHandle(state.descriptors.insert(Bound {
            least_offset: buffer.contiguous().map_or(0, |start| NULL_PAGE.saturating_sub(start.addr())),
            buffer,
            reporting,
            users: 0,
            longest_plain_put: volatile_size.min(state.limits.message_size),
            silent_below: match posts || options.contains(DescriptorOptions::COUNT_SENDS) {
                true => 0,
                false => volatile_size.min(state.limits.message_size).saturating_add(1),
            },
        })))
    }

    #[inline]
    pub(crate) fn release(&mut self, handle: DescriptorHandle) -> Result<()> {
        match self.state.descriptors.get(handle.0).ok_or_else(|| handle.stale())?.users {
            0 => drop(self.state.descriptors.remove(handle.0)),
            users => {
                return Err(error!(
                    InUse,
                    "the descriptor's memory is in use by {users} operations or triggers"
                ));
            }
        }
        Ok(())
    }
}
