//! What endpoints exchange. The header is that of Portals, so a message is admitted as any put is.
//!
//! ```text
//! Message(tag, data) ───────────────▶ a posted receive takes it, or it is kept as unexpected
//! Write, Atomic(key, offset) ───────▶ a region takes it
//! Read, Fetch(key, offset) ─────────▶
//!           ◀──────────────────────── Response(ticket), with any data, unless the ticket is 0
//!           ◀──────────────────────── Credit(bytes, is full)
//! Withdraw(endpoint) ───────────────▶ it declines the unreceived messages that wait in that endpoint's memory
//!           ◀──────────────────────── Exiting: the headers that it keeps are not worth waiting for
//! ```
//!
//! | Field | Holds |
//! |---|---|
//! | `interface` | The [flags](flag) |
//! | `portal` | Twice the target's endpoint number, and 1 more if the message is tagged |
//! | `rank` | The initiator's endpoint number |
//! | `match_bits` | A message's tag, or a region's key |
//! | `data` | What the target's completion carries. In a read, the length. |
//! | `failure` | In a response, a [`Refusal`] or 0 |

use std::fmt;

use super::Address;
use crate::connection::{Connections, Peer};
use crate::portals::Portal;
use crate::portals::wire::Message;

pub(super) mod kind {
    pub const MESSAGE: u8 = 0;
    pub const WRITE: u8 = 1;
    pub const READ: u8 = 2;
    /// The payload of these two is the operands, and then as many values to compare with, if the operation compares.
    pub const ATOMIC: u8 = 3;
    pub const FETCH: u8 = 4;
    pub const RESPONSE: u8 = 5;
}

pub(super) mod flag {
    /// The target's completion carries `data`.
    pub const HAS_DATA: u8 = 2;
    /// The payload is the library's copy, which outlives the endpoint that sent it.
    pub const COPIED: u8 = 1;
}

/// The first word of a control message.
pub(super) mod control {
    pub const CREDIT: u64 = 0;
    pub const WITHDRAW: u64 = 1;
    pub const EXITING: u64 = 2;
}

#[inline(always)]
pub(super) fn portal(endpoint: u16, is_tagged: bool) -> Portal {
    Portal(endpoint << 1 | u16::from(is_tagged))
}

#[inline(always)]
pub(super) fn target_of(message: &Message) -> u16 {
    message.portal >> 1
}

#[inline(always)]
pub(super) fn is_tagged(message: &Message) -> bool {
    message.portal & 1 != 0
}

#[inline(always)]
pub(super) fn source_of(connections: &Connections, peer: Peer, message: &Message) -> Address {
    Address::from_bits(connections.bits_of(peer) | u64::from(message.rank as u16) << 16)
}

/// Why a target has turned an operation down.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Refusal {
    Closed = 1,
    NoSuchKey = 2,
    Forbidden = 3,
    OutOfBounds = 4,
    QueueFull = 5,
    Withdrawn = 6,
}

impl Refusal {
    pub fn from_code(code: u32) -> Self {
        [Self::NoSuchKey, Self::Forbidden, Self::OutOfBounds, Self::QueueFull, Self::Withdrawn]
            .into_iter()
            .find(|refusal| *refusal as u32 == code)
            .unwrap_or(Self::Closed)
    }
}

/// It follows the target's name.
impl fmt::Display for Refusal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Closed => "has closed",
            Self::NoSuchKey => "offers no memory under that key",
            Self::Forbidden => "does not allow that access to the memory",
            Self::OutOfBounds => "offers less memory than that under the key",
            Self::QueueFull => "has too many unread completions",
            Self::Withdrawn => "was told to forget the message",
        })
    }
}

#[cold]
pub(super) fn reject(connections: &mut Connections, peer: Peer) {
    connections.lose(peer, "it sent a message that makes no sense");
}
