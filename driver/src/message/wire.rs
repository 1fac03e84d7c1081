//! What ranks exchange: the portals, the match bits of a message, and notes.
//!
//! ```text
//! match bits    63    62     61      60   59 ......... 32   31 ........ 0
//!             PULL  SYNC  CHARGED    0    receiver's context       tag
//! ```
//!
//! A message's header data is its length, and its label is the sender's [`Ticket`].

use crate::portals::Portal;
use crate::portals::direct::{Envelope, Wish};

/// Receives and overflow blocks. It has flow control.
pub(super) const MESSAGES: Portal = Portal(0);
/// The data of messages that wait to be pulled, by ticket.
pub(super) const EXPOSED: Portal = Portal(1);
/// [`Note`]s, which take no room and are never refused.
pub(super) const NOTES: Portal = Portal(2);
/// The alarm and the barrier of a recovery.
pub(super) const RECOVERY: Portal = Portal(3);

/// Only the header has come. The receiver pulls the data.
pub(super) const PULL: u64 = 1 << 63;
/// The sender waits to hear that the message is received.
pub(super) const SYNC: u64 = 1 << 62;
/// It is charged to the sender's share.
pub(super) const CHARGED: u64 = 1 << 61;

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

pub(super) fn context_of(bits: u64) -> u32 {
    ((bits & !FLAGS) >> 32) as u32
}

/// What a receive or a probe matches. `None` is a wildcard.
#[inline]
pub(super) fn wish(context: u32, source: Option<u32>, tag: Option<u32>) -> Wish {
    let ignored = if tag.is_some() { FLAGS } else { FLAGS | TAG };
    Wish { bits: bits(context, tag.unwrap_or(0)), ignored, source }
}

/// The four wishes that match a message.
pub(super) fn wishes_for(bits: u64, source: u32) -> [Wish; 4] {
    let (source, tag) = (Some(source), Some(tag_of(bits)));
    [(source, tag), (source, None), (None, tag), (None, None)].map(|it| wish(context_of(bits), it.0, it.1))
}

pub(super) fn wished_tag(wish: Wish) -> Option<u32> {
    (wish.ignored & TAG == 0).then(|| tag_of(wish.bits))
}

/// What a message that has arrived took of its sender's share.
#[inline]
pub(super) fn charge_of(envelope: &Envelope) -> usize {
    match envelope.bits & (CHARGED | PULL) {
        CHARGED => HEADER_COST + usize::from(envelope.data as u16),
        0 | PULL => 0,
        _ => HEADER_COST,
    }
}

/// A put of no bytes to [`NOTES`]. Its match bits say which, and its header data is the argument.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Note {
    /// So many bytes of your share are free again.
    Credit,
    /// Your send with this ticket is received.
    Received,
    /// The data of your send with this ticket could not be pulled.
    Unreadable,
    /// Forget my message with this ticket, unless it has been matched.
    Cancel,
    /// Your message with this ticket is forgotten.
    Cancelled,
    /// What does your program wait for?
    Question,
    /// It waits for this.
    Answer,
    /// Nothing can move until you receive what I have sent.
    Stalled,
    /// Your message with this ticket will never be received: its context has closed.
    Discarded,
    /// My node is closing. No message follows this, and none is received any more.
    Leaving,
}

impl Note {
    pub(super) fn from_bits(bits: u64) -> Option<Self> {
        let all = [
            Self::Credit,
            Self::Received,
            Self::Unreadable,
            Self::Cancel,
            Self::Cancelled,
            Self::Question,
            Self::Answer,
            Self::Stalled,
            Self::Discarded,
            Self::Leaving,
        ];
        all.into_iter().find(|&note| note as u64 == bits)
    }
}
