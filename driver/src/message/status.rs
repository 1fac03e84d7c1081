//! What users say and are told about a message.

use std::fmt;
use std::time::Duration;

use crate::{Error, Rank};

/// What a receive picks messages by, besides their source: from 0 to [`Tag::MAX`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tag(pub u32);

impl Tag {
    /// The highest tag, 2^31 - 1.
    pub const MAX: Self = Self(i32::MAX as u32);
}

impl fmt::Display for Tag {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// As the source of a receive or a probe, it matches every rank.
pub const ANY_SOURCE: Option<Rank> = None;

/// As the tag of a receive or a probe, it matches every tag.
pub const ANY_TAG: Option<Tag> = None;

/// A message's envelope.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The sender's rank in the context.
    pub source: Rank,
    /// The sender's tag.
    pub tag: Tag,
    /// The bytes that were sent.
    pub length: usize,
}

impl Status {
    /// How many whole values of type `T` were sent.
    pub fn count<T>(&self) -> usize {
        self.length.checked_div(size_of::<T>()).unwrap_or(0)
    }
}

impl Error {
    /// The message that a [`Truncated`](crate::ErrorKind::Truncated) receive matched, with its true length.
    pub fn status(&self) -> Option<Status> {
        self.detail().copied()
    }
}

/// What the slow paths of a rank have done, in all its contexts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// Job-wide recoveries that have ended.
    pub recoveries: u64,
    /// How long it holds its sends back after the latest of them.
    pub back_off: Duration,
    /// Sends that a receiver refused, each as often as it was refused.
    pub refused_sends: u64,
    /// Fragments of messages that it has read, or begun to.
    pub fragments: u64,
}
