//! The names of an interface's objects.
//!
//! A handle is a plain value. Its object lives until it is freed or its interface is closed, and
//! after that every call refuses the handle.

use super::table::Id;
use crate::Error;
use crate::error::error;

macro_rules! handle {
    ($(#[$doc:meta])* $name:ident, $noun:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub struct $name(pub(crate) Id);

        impl $name {
            /// The handle as C programs hold it: three bits for its kind, two for the kind of its
            /// interface, and a serial number.
            #[doc(hidden)]
            #[inline]
            pub fn to_bits(self) -> u32 {
                self.0.get()
            }

            /// Any bits are safe: a call refuses those that name no live object of this kind.
            #[doc(hidden)]
            #[inline]
            pub fn from_bits(bits: u32) -> Self {
                Self(Id::new(bits).unwrap_or(Id::MAX))
            }

            #[cold]
            pub(super) fn stale(self) -> Error {
                error!(StaleHandle, "{} {:#x} is stale: it is gone, or is not this interface's", $noun, self.0)
            }
        }
    };
}

handle!(
    /// A counter of successes and failures, which can start triggered operations.
    Counter,
    "the counter"
);
handle!(
    /// A queue of [`Event`](super::Event)s.
    EventQueue,
    "the event queue"
);
handle!(
    /// A [`MemoryDescriptor`](super::MemoryDescriptor) that has been bound.
    DescriptorHandle,
    "the memory descriptor"
);
handle!(
    /// A [`MatchEntry`](super::MatchEntry) that has been appended.
    EntryHandle,
    "the entry"
);
