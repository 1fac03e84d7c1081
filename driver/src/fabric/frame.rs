//! Frames: the pieces that a link carries, whole and in order.
//!
//! ```text
//! small    Whole(header, payload) ─────────────────────────────▶
//!
//! medium   First(header, length, piece), More(piece), ... ─────▶
//!
//! large    Offer(header, length, address, key, ticket) ────────▶ matches the header
//!                 ◀═══════════ RDMA read, or cross-memory attach ═══════════
//!          ◀──────────────────────────────────────── Taken(ticket)
//!
//!          ... or, where the receiver cannot read it:
//!          ◀─────────────────────────────── Resend(ticket, length)
//!          Resent(piece), More(piece), ... ────────────────────▶
//! ```
//!
//! The frames of one message are never interleaved with another's. Integers are in the host's
//! byte order; the handshake refuses a peer whose order differs.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// What the layer above says about a message. The fabric does not look inside.
pub(crate) type Header = [u64; 5];

pub(super) const HEADER: usize = size_of::<Header>();

/// The longest payload that travels in one frame.
pub(crate) const WHOLE_PAYLOAD: usize = 8 << 10;

/// The longest frame.
pub(super) const MAX_FRAME: usize = WHOLE_PAYLOAD + size_of::<First>();

/// The kinds of frame. Links keep 0 for themselves.
pub(super) mod kind {
    pub const WHOLE: u8 = 1;
    pub const FIRST: u8 = 2;
    pub const MORE: u8 = 3;
    pub const OFFER: u8 = 4;
    pub const TAKEN: u8 = 5;
    pub const RESEND: u8 = 6;
    pub const RESENT: u8 = 7;
}

/// Opens a message of several frames.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct First {
    pub header: Header,
    pub length: u64,
}

/// A message whose payload the receiver reads for itself.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Offer {
    pub header: Header,
    pub length: u64,
    pub address: u64,
    pub key: u32,
    pub ticket: u32,
}

/// Ends an offer: how many bytes were taken, or are to be sent again.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Answer {
    pub ticket: u64,
    pub length: u64,
}
