//! The header of every Portals message. With an 8-byte payload it fills less than a cache line.

use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use super::table::Id;
use super::{Failure, List};
use crate::fabric::{Header, Peer, Token};

/// The kinds of message. A request's payload is its data, and for a fetch its operand before that.
pub(super) mod kind {
    pub const PUT: u8 = 0;
    pub const GET: u8 = 1;
    pub const ATOMIC: u8 = 2;
    pub const FETCH: u8 = 3;
    /// An ack, or a reply with the data that was asked for.
    pub const RESPONSE: u8 = 4;
    /// A [direct](crate::portals::direct) put, with its admission in place of an operation.
    pub const DIRECT: u8 = 5;
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Message {
    pub kind: u8,
    /// The interface, at both ends.
    pub slot: u8,
    pub portal: u16,
    /// The initiator's name for the operation, or 0 if it wants no response.
    pub ticket: u32,
    /// The initiator's rank, on a logical interface.
    pub rank: u32,
    pub operation: u8,
    pub datatype: u8,
    /// In a response, a [`Failure`] or 0.
    pub failure: u8,
    /// In a response, one of [`outcome`].
    pub outcome: u8,
    pub match_bits: u64,
    /// The user's header data. In a get and in a response, the length.
    pub data: u64,
    /// The offset that is asked for. In a response, the one that was used.
    pub offset: u64,
}

/// The bits of [`Message::outcome`].
pub(super) mod outcome {
    pub const OVERFLOW: u8 = 1;
    /// The entry takes no acks. The response only lets the initiator forget the operation.
    pub const SILENT: u8 = 2;
}

impl Message {
    #[inline]
    pub fn header(&self) -> Header {
        transmute!(*self)
    }

    #[inline]
    pub fn list(&self) -> List {
        if self.outcome & outcome::OVERFLOW == 0 { List::Priority } else { List::Overflow }
    }

    /// The response to a request for an interface that is not open, if it wants one.
    pub fn refusal(&self) -> Option<Self> {
        (self.kind != kind::RESPONSE && self.ticket != 0).then(|| Self {
            kind: kind::RESPONSE,
            slot: self.slot,
            ticket: self.ticket,
            failure: Failure::Dropped as u8,
            ..Self::default()
        })
    }
}

impl From<Header> for Message {
    #[inline]
    fn from(header: Header) -> Self {
        transmute!(header)
    }
}

/// For a payload whose fate nobody waits for.
pub(super) const NO_TOKEN: Token = 0;

/// For a user's payload whose sender has been told that it left. Closing reports it if it never does.
pub(super) fn unheard_token(peer: Peer) -> Token {
    UNHEARD | u64::from(peer.0)
}

pub(super) fn unheard_peer(token: Token) -> Option<Peer> {
    (token & UNHEARD != 0).then_some(Peer(token as u32))
}

const UNHEARD: Token = 1 << 63;

/// The fabric's name for a transit of an interface.
pub(super) fn token(slot: u8, transit: Id) -> Token {
    u64::from(slot) << 32 | u64::from(transit.get())
}

pub(super) fn split_token(token: Token) -> Option<(usize, Id)> {
    Some(((token >> 32) as usize, Id::new(token as u32)?))
}
