//! The header of every Portals message. With an 8-byte payload it fills less than a cache line.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, transmute, transmute_ref};

use super::List;
use crate::active::Header;

/// The kinds of message. A request's payload is its data, and for a fetch its operand before that.
pub(crate) mod kind {
    pub const PUT: u8 = 0;
    pub const GET: u8 = 1;
    pub const ATOMIC: u8 = 2;
    pub const FETCH: u8 = 3;
    /// An ack, or a reply with the data that was asked for.
    pub const RESPONSE: u8 = 4;
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C, packed)]
pub(crate) struct Message {
    pub kind: u8,
    /// The interface's kind, at both ends.
    pub interface: u8,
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
    /// It is read in place, so that a field costs a load only where it is used.
    #[inline(always)]
    pub fn of(header: &Header) -> &Self {
        transmute_ref!(header)
    }

    #[inline(always)]
    pub fn header(self) -> Header {
        transmute!(self)
    }

    #[inline]
    pub fn list(&self) -> List {
        if self.outcome & outcome::OVERFLOW == 0 { List::Priority } else { List::Overflow }
    }
}
