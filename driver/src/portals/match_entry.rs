//! What a target says about its memory when it appends an entry.

#[cfg(doc)]
use super::EventKind;
use super::{Counter, Source};
use crate::Buffer;

bitflags::bitflags! {
    /// What a [`MatchEntry`] takes and reports. The bits are those of Portals.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct EntryOptions: u32 {
        /// Take puts and atomics.
        const PUT = 1 << 1;
        /// Take gets. An atomic that fetches needs both.
        const GET = 1 << 2;
        /// Unlink after one operation.
        const USE_ONCE = 1 << 3;
        /// On the overflow list, keep no headers for later entries to match.
        const NO_UNEXPECTED_HEADERS = 1 << 4;
        /// All of its memory is accessible. It changes nothing.
        #[doc(hidden)]
        const ACCESSIBLE = 1 << 5;
        /// Post no [`EventKind::Link`].
        const NO_LINK_EVENTS = 1 << 6;
        /// Post no event for a put, a get, an atomic or a search.
        const NO_OPERATION_EVENTS = 1 << 7;
        /// Post no [`EventKind::PortalDisabled`] for an operation that matched this entry.
        const NO_FLOW_CONTROL_EVENTS = 1 << 8;
        /// Post events for operations only if they failed.
        const NO_SUCCESS_EVENTS = 1 << 9;
        /// Post no event for an unexpected header that it matches.
        const NO_OVERFLOW_EVENTS = 1 << 10;
        /// Post no [`EventKind::AutoUnlink`] and no [`EventKind::AutoFree`].
        const NO_UNLINK_EVENTS = 1 << 11;
        /// Count the operations that it takes.
        const COUNT_OPERATIONS = 1 << 12;
        /// Count the unexpected headers that it matches.
        const COUNT_OVERFLOWS = 1 << 13;
        /// Count bytes, not operations. A failure still counts as one.
        const COUNT_BYTES = 1 << 14;
        /// Put each operation's data behind the one before, whatever offset it asks for.
        const MANAGE_LOCAL = 1 << 15;
        /// Do not match an operation that would not fit.
        const NO_TRUNCATE = 1 << 16;
        /// A locally managed offset may be rounded up. It is not.
        #[doc(hidden)]
        const MAY_ALIGN = 1 << 17;
        /// Each unexpected header that it matches moves the local offset on by the length that it asked for.
        const SKIP_UNEXPECTED = 1 << 18;
        /// Initiators hear nothing of the puts and atomics that it takes, even if they ask for an ack.
        const NO_ACKS = 1 << 19;
    }
}

impl EntryOptions {
    pub(super) const MATCHING_ONLY: Self =
        Self::MANAGE_LOCAL.union(Self::NO_TRUNCATE).union(Self::MAY_ALIGN).union(Self::SKIP_UNEXPECTED);
}

/// The two lists of a portal. The numbers are those of Portals.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum List {
    /// Searched first.
    #[default]
    Priority = 0,
    /// Takes what the priority list did not, and keeps its header for an entry that is appended later.
    Overflow = 1,
}

/// Memory that peers may reach, and which of their operations do.
///
/// On an interface that does not match, it is a list entry: its bits and its source are ignored.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct MatchEntry {
    /// The memory.
    pub buffer: Buffer,
    /// What it takes and reports.
    pub options: EntryOptions,
    /// The list that it joins.
    pub list: List,
    /// The bits that an operation must have.
    pub match_bits: u64,
    /// The bits that are not compared.
    pub ignore_bits: u64,
    /// The initiators that it matches.
    pub source: Source,
    /// The only user that it admits. Another's operation matches, and then fails.
    pub user: Option<u32>,
    /// If it is locally managed, it unlinks once less room than this is left.
    pub min_free: usize,
    /// What counts the events that `options` names.
    pub counter: Option<Counter>,
    /// Comes back in its events.
    pub context: u64,
}

impl MatchEntry {
    /// A lasting entry for the priority list, which takes puts from anyone with the match bits 0,
    /// and posts no [`EventKind::Link`].
    #[inline]
    pub fn new(buffer: &Buffer) -> Self {
        Self {
            buffer: buffer.clone(),
            options: EntryOptions::PUT | EntryOptions::NO_LINK_EVENTS,
            ..Self::default()
        }
    }

    /// Sets the bits that an operation must have, and those that are not compared.
    #[must_use]
    #[inline]
    pub fn matching(self, match_bits: u64, ignore_bits: u64) -> Self {
        Self { match_bits, ignore_bits, ..self }
    }

    /// Sets the initiators that it matches.
    #[must_use]
    #[inline]
    pub fn source(self, source: impl Into<Source>) -> Self {
        Self { source: source.into(), ..self }
    }

    /// Counts the operations that it takes.
    #[must_use]
    #[inline]
    pub fn counting(self, counter: Counter) -> Self {
        Self { counter: Some(counter), ..self }.with(EntryOptions::COUNT_OPERATIONS)
    }

    /// Puts it on the overflow list.
    #[must_use]
    #[inline]
    pub fn overflow(self) -> Self {
        Self { list: List::Overflow, ..self }
    }

    /// Makes it locally managed, until less room than `min_free` is left.
    #[must_use]
    #[inline]
    pub fn managed(self, min_free: usize) -> Self {
        Self { min_free, ..self }.with(EntryOptions::MANAGE_LOCAL)
    }

    /// Sets the context.
    #[must_use]
    #[inline]
    pub fn context(self, context: u64) -> Self {
        Self { context, ..self }
    }

    /// Adds options.
    #[must_use]
    #[inline]
    pub fn with(self, options: EntryOptions) -> Self {
        Self { options: self.options | options, ..self }
    }
}
