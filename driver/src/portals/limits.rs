//! What an interface allows.

use super::table::MOST_OBJECTS;
use crate::Result;
use crate::error::error;

/// An interface's limits. They cost nothing until they are used: memory is taken as objects are made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// Entries, on all lists together.
    pub entries: usize,
    /// Unexpected headers, on all portals together.
    pub unexpected_headers: usize,
    /// Memory descriptors.
    pub descriptors: usize,
    /// Counters.
    pub counters: usize,
    /// Event queues.
    pub event_queues: usize,
    /// The highest portal index.
    pub portal_index: usize,
    /// Parts of a [gathered](crate::Buffer::gather) buffer.
    pub buffer_parts: usize,
    /// Entries on one list.
    pub list_length: usize,
    /// Triggered operations that have yet to fire.
    pub triggers: usize,
    /// Bytes of a put or a get.
    pub message_size: usize,
    /// Bytes of an atomic.
    pub atomic_size: usize,
    /// Bytes of an atomic that fetches.
    pub fetch_size: usize,
    /// A put up to this size lands before any later operation from its initiator is matched.
    /// Atomics of any size do.
    pub ordered_write_size: usize,
    /// A get up to this size has read its data before any later operation from its initiator is matched.
    pub ordered_read_size: usize,
    /// The largest put from a [volatile](super::DescriptorOptions::VOLATILE) descriptor.
    pub volatile_size: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            entries: 1 << 22,
            unexpected_headers: 1 << 22,
            descriptors: 1 << 22,
            counters: 1 << 22,
            event_queues: 1 << 16,
            portal_index: 255,
            buffer_parts: 1 << 16,
            list_length: 1 << 22,
            triggers: 1 << 20,
            message_size: isize::MAX as usize,
            atomic_size: 64 << 10,
            fetch_size: 64 << 10,
            ordered_write_size: 16 << 10,
            ordered_read_size: 16 << 10,
            volatile_size: 8 << 10,
        }
    }
}

impl Limits {
    /// The most bytes of any atomic, and of any transfer that is copied for the sake of its order.
    pub(super) const LARGEST_COPY: usize = 1 << 20;

    /// What is granted when these are asked for.
    pub(super) fn granted(self) -> Self {
        let (objects, copy) =
            (|asked: usize| asked.min(MOST_OBJECTS), |asked: usize| asked.min(Self::LARGEST_COPY));
        Self {
            entries: objects(self.entries),
            unexpected_headers: objects(self.unexpected_headers),
            descriptors: objects(self.descriptors),
            counters: objects(self.counters),
            event_queues: objects(self.event_queues),
            portal_index: self.portal_index.min(u16::MAX.into()),
            buffer_parts: objects(self.buffer_parts),
            list_length: objects(self.list_length),
            triggers: objects(self.triggers),
            message_size: self.message_size.min(isize::MAX as usize),
            atomic_size: copy(self.atomic_size),
            fetch_size: copy(self.fetch_size),
            ordered_write_size: copy(self.ordered_write_size),
            ordered_read_size: copy(self.ordered_read_size),
            volatile_size: copy(self.volatile_size),
        }
    }
}

/// Refuses one more object where there are `used` already. `name` is a field of [`Limits`].
#[inline]
pub(super) fn check_room(used: usize, limit: usize, name: &str) -> Result<()> {
    #[cold]
    fn refuse(limit: usize, name: &str) -> crate::Error {
        error!(
            LimitReached,
            "the interface's limit of {limit} on `{name}` is reached; free some, or open it with a higher one"
        )
    }
    if used < limit { Ok(()) } else { Err(refuse(limit, name)) }
}

/// Refuses a size beyond the limit. `name` is a field of [`Limits`].
#[inline]
pub(super) fn check_size(size: usize, limit: usize, name: &str) -> Result<()> {
    #[cold]
    fn refuse(size: usize, limit: usize, name: &str) -> crate::Error {
        error!(InvalidArgument, "{size} is beyond the interface's limit of {limit} on `{name}`")
    }
    if size <= limit { Ok(()) } else { Err(refuse(size, limit, name)) }
}
