//! The wire format of active messages.
//!
//! A frame's one-byte kind holds its [`HandlerId`] above one of the kinds below. Integers are in the host's
//! byte order; the handshake refuses a peer whose order differs.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::connection::Path;
use crate::transport::{MAX_FRAME, Shape};

/// Names the handler of a message. It means the same on every node, and is below [`HANDLERS`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct HandlerId(pub u8);

pub(crate) const HANDLERS: usize = 8;

/// What a handler says about a payload. With 16 bytes of that, a frame fills one cache line.
pub(crate) type Header = [u8; 40];

/// What a handler says in a control message.
pub(crate) type ControlHeader = [u64; 4];

pub(super) const HEADER: usize = size_of::<Header>();

/// The longest payload that travels in one frame.
pub(crate) const WHOLE_PAYLOAD: usize = 8 << 10;

const _: () = assert!(WHOLE_PAYLOAD + size_of::<ReadyToSend>() <= MAX_FRAME);

pub(super) mod kind {
    /// A header and its whole payload.
    pub const WHOLE: u8 = 1;
    /// [`First`](super::First), and the start of a payload.
    pub const FIRST: u8 = 2;
    /// The next piece of a payload.
    pub const MORE: u8 = 3;
    /// A control header, and the last or only piece of its data.
    pub const CONTROL: u8 = 4;
    /// An earlier piece of the data of the next `CONTROL` or `READY_TO_SEND`.
    pub const PIECE: u8 = 5;
    /// [`ReadyToSend`](super::ReadyToSend), and its further spans, or the payload if it is [confirmed](crate::active::Protocol::Confirmed).
    pub const READY_TO_SEND: u8 = 6;
    /// An [`Answer`](super::Answer) that ends a rendezvous.
    pub const FINISHED: u8 = 7;
    /// An [`Answer`](super::Answer) that asks for a range of the payload in frames.
    pub const RESEND: u8 = 8;
    /// The first piece of that range.
    pub const RESENT: u8 = 9;
    /// A request to close an idle connection, and its two answers.
    pub const REST: u8 = 10;
    pub const RESTING: u8 = 11;
    pub const AWAKE: u8 = 12;
    /// [`ReadyToSend`](super::ReadyToSend), and the start of its payload, which follows unasked.
    pub const PUSHED: u8 = 13;
}

#[inline(always)]
pub(super) fn shape(handler: HandlerId, kind: u8, length: usize) -> Shape {
    Shape { kind: handler.0 << 4 | kind, length }
}

#[inline(always)]
pub(super) fn split_kind(byte: u8) -> (HandlerId, u8) {
    (HandlerId(byte >> 4 & (HANDLERS as u8 - 1)), byte & 0xf)
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct First {
    pub header: Header,
    pub length: u64,
}

/// Contiguous memory that the peer may read, by one path.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Span {
    pub address: u64,
    pub length: u64,
    pub key: u32,
    pub path: Path,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct ReadyToSend {
    pub header: Header,
    pub length: u64,
    pub ticket: u32,
    /// In how many spans the payload can be read. With 0, it cannot be.
    pub spans: u32,
    pub first: Span,
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Answer {
    pub ticket: u32,
    /// 0 if the payload has been taken, and otherwise the handler's reason for declining it.
    pub reason: u32,
    pub offset: u64,
    pub length: u64,
}
