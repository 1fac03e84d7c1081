//! A packet is one send, and holds one or more frames, each behind a [`Prefix`].

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::transport::{MAX_FRAME, Shape};

pub(super) const PREFIX: usize = size_of::<Prefix>();

/// The size of a packet buffer.
pub(super) const PACKET: usize = (PREFIX + MAX_FRAME).next_multiple_of(64);

/// The kind of a frame that exists only to carry credits, or a [piece](super::pieces) of another.
pub(super) const CREDITS_ONLY: u8 = 0;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C, packed)]
pub(super) struct Prefix {
    pub length: u16,
    pub kind: u16,
    /// In a packet's first frame, a [`Grant`](super::credits::Grant). The fields are wider than they need be, which
    /// leaves a payload aligned, so that a word of it takes one load.
    pub grant: u32,
}

impl Prefix {
    /// Writes one at the start of `room`, and returns the place of its frame.
    #[inline(always)]
    pub(super) fn open(room: &mut [u8], Shape { kind, length }: Shape, grant: u8) -> &mut [u8] {
        let Ok((prefix, frame)) = Self::mut_from_prefix(&mut room[..PREFIX + length]) else { unreachable!() };
        (prefix.length, prefix.kind, prefix.grant) = (length as u16, kind.into(), grant.into());
        frame
    }

    /// The kind and the bytes of a packet's frame, if it has only one.
    #[inline(always)]
    pub(super) fn only(packet: &[u8]) -> Option<(u8, &[u8])> {
        let (prefix, frame) = Self::ref_from_prefix(packet).ok()?;
        (frame.len() == usize::from(prefix.length)).then_some((prefix.kind as u8, frame))
    }

    /// The kind and the bytes of the first frame in `bytes`, and what follows it.
    #[inline(always)]
    pub(super) fn split(bytes: &[u8]) -> Option<(u8, &[u8], &[u8])> {
        let (prefix, rest) = Self::ref_from_prefix(bytes).ok()?;
        let (frame, rest) = rest.split_at_checked(prefix.length.into())?;
        Some((prefix.kind as u8, frame, rest))
    }
}
