//! A packet is one send, and holds one or more frames, each behind a [`Prefix`].

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::fabric::frame::MAX_FRAME;

pub(super) const PREFIX: usize = size_of::<Prefix>();

/// The size of a packet buffer.
pub(super) const PACKET: usize = (PREFIX + MAX_FRAME).next_multiple_of(64);

/// The kind of a frame that exists only to carry credits, or a [piece](super::pieces) of another.
pub(super) const CREDITS_ONLY: u8 = 0;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Prefix {
    pub length: u16,
    pub kind: u8,
    /// In a packet's first frame, a [`Grant`](super::credits::Grant).
    pub grant: u8,
    /// It leaves a payload aligned, so that a word of it takes one load.
    _padding: u32,
}

impl Prefix {
    /// Writes one at the start of `room`, and returns the place of its frame.
    #[inline(always)]
    pub(super) fn open(room: &mut [u8], (kind, length): (u8, usize), grant: u8) -> &mut [u8] {
        let (prefix, frame) = room[..PREFIX + length].split_at_mut(PREFIX);
        prefix.copy_from_slice(Self { length: length as u16, kind, grant, _padding: 0 }.as_bytes());
        frame
    }
}

/// Where a packet's grant lies.
pub(super) const GRANT: usize = std::mem::offset_of!(Prefix, grant);
