//! A packet is one send, and holds one or more frames, each behind a [`Prefix`].

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::fabric::frame::MAX_FRAME;

pub(super) const PREFIX: usize = size_of::<Prefix>();

/// The size of a packet buffer.
pub(super) const PACKET: usize = (PREFIX + MAX_FRAME).next_multiple_of(64);

/// The kind of a frame that exists only to carry credits.
pub(super) const CREDITS_ONLY: u8 = 0;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Prefix {
    pub length: u16,
    pub kind: u8,
    /// In a packet's first frame, a [`Grant`](super::credits::Grant).
    pub grant: u8,
}

/// Where a packet's grant lies.
pub(super) const GRANT: usize = std::mem::offset_of!(Prefix, grant);
