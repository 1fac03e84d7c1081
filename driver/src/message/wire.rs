//! What ranks exchange: a message is a Portals put, and the rest are control messages.
//!
//! ```text
//! match bits      63       62      61 60   59 ......... 32   31 ........ 0
//!             CHARGED   RESUMED      0     receiver's context       tag
//! ```
//!
//! A message's header data is its sender's [`Ticket`]. A long or a synchronous one comes by rendezvous, and
//! the receiver's answer to that is a [`Verdict`].

use crate::portals::Portal;
use crate::portals::matching::{Key, Pattern};

/// The posted receives.
pub(super) const MESSAGES: Portal = Portal(0);
/// The alarm and the barrier of a recovery.
pub(super) const RECOVERY: Portal = Portal(1);

/// It is charged to its sender's share, and so is never refused. Any other is accepted or refused.
pub(super) const CHARGED: u64 = 1 << 63;
/// It is its sender's first since a refusal.
pub(super) const RESUMED: u64 = 1 << 62;

const FLAGS: u64 = 0xf << 60;
const TAG: u64 = u32::MAX as u64;

pub(super) const MOST_CONTEXTS: u32 = 1 << 28;

/// What a header counts for in overflow space, which is about the memory that it takes.
pub(super) const HEADER_COST: usize = 256;

/// A send's place at its sender in the low half, and the low half of its sequence number above that.
pub(super) type Ticket = u64;

#[inline]
pub(super) fn bits(context: u32, tag: u32) -> u64 {
    u64::from(context) << 32 | u64::from(tag)
}

#[inline]
pub(super) fn tag_of(bits: u64) -> u32 {
    bits as u32
}

#[inline]
pub(super) fn context_of(bits: u64) -> u32 {
    ((bits & !FLAGS) >> 32) as u32
}

/// What a receive or a probe matches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ReceivePattern {
    pub context: u32,
    /// `None` is a wildcard.
    pub source: Option<u32>,
    pub tag: Option<u32>,
}

impl ReceivePattern {
    /// The four that match a message.
    pub(super) fn all_for(bits: u64, source: u32) -> [Self; 4] {
        let (context, source, tag) = (context_of(bits), Some(source), Some(tag_of(bits)));
        [(source, tag), (source, None), (None, tag), (None, None)].map(|(source, tag)| Self {
            context,
            source,
            tag,
        })
    }

    #[inline(always)]
    pub(super) fn masked(self) -> Pattern {
        let (source, source_mask) = self.source.map_or((0, 0), |rank| (rank.into(), u64::MAX));
        let mask = if self.tag.is_some() { !FLAGS } else { !(FLAGS | TAG) };
        Pattern {
            value: Key { bits: bits(self.context, self.tag.unwrap_or(0)), source },
            mask: Key { bits: mask, source: source_mask },
        }
    }
}

/// Why a receiver ends a rendezvous without reading it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Verdict {
    Received = 0,
    /// Its sender has asked for that.
    Cancelled = 1,
    /// Its context has closed.
    Discarded = 2,
    /// There is no room for its header. [`ControlKind::Refused`] follows.
    Refused = 3,
}

/// A control message. Its first word says which, and its second is the argument.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum ControlKind {
    /// So many bytes of your share are free again.
    Credit,
    /// Your message with this ticket, which was beyond your share, has been matched or kept.
    Accepted,
    /// There was no room for it.
    Refused,
    /// Forget my message with this ticket, unless it has been matched.
    Cancel,
    /// What does your program wait for?
    Question,
    /// It waits for this.
    Answer,
    /// Nothing can move until you receive what I have sent.
    Stalled,
    /// My node is closing. No message follows this, and none is received any more.
    Leaving,
}

impl ControlKind {
    pub(super) fn from_word(word: u64) -> Option<Self> {
        use ControlKind::{Accepted, Answer, Cancel, Credit, Leaving, Question, Refused, Stalled};
        [Credit, Accepted, Refused, Cancel, Question, Answer, Stalled, Leaving].get(word as usize).copied()
    }
}
