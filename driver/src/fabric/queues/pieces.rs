//! Frames that are longer than a link's packets may be, as on [soft-RoCE](super::software).
//!
//! Such a frame is cut, prefix and all, into pieces that travel as frames of the link's own kind.
//! They take credits as any others do, and nothing else is sent until the last has left.

use zerocopy::FromBytes;

use super::packet::{CREDITS_ONLY, PACKET, PREFIX, Prefix};
use super::{Link, Queues};
use crate::fabric::links::{Frame, Happenings};

/// A frame of that kind is a piece, unless it is empty.
const PIECE: u8 = CREDITS_ONLY;

#[derive(Default)]
pub(super) struct Pieces {
    /// What is left to send. While there is any, the link stays deferred.
    unsent: Vec<u8>,
    received: Vec<u8>,
    /// Whether that is a whole frame, which has been handed out.
    is_whole: bool,
}

impl Link {
    #[inline]
    pub(super) fn has_unsent_pieces(&self) -> bool {
        !self.pieces.unsent.is_empty()
    }
}

impl Queues {
    /// Takes a frame that fits no packet, unless the one before is still leaving.
    #[cold]
    #[inline(never)]
    pub(super) fn cut(
        &mut self,
        index: usize,
        (kind, length): (u8, usize),
        hold: bool,
        happenings: &mut Happenings,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        let link = &mut self.links[index];
        if link.has_unsent_pieces() || link.is_broken || !link.credits.can_spend() {
            return false;
        }
        link.seal(&self.sends);
        let unsent = &mut link.pieces.unsent;
        unsent.resize(PREFIX + length, 0);
        fill(Prefix::open(unsent, (kind, length), 0));
        self.send_pieces(index, hold, happenings);
        true
    }

    /// Sends as many as there are credits and buffers for.
    #[cold]
    pub(super) fn send_pieces(&mut self, index: usize, hold: bool, happenings: &mut Happenings) {
        let link = &mut self.links[index];
        let (mut unsent, mut sent) = (std::mem::take(&mut link.pieces.unsent), 0);
        for piece in unsent.chunks(link.longest_packet - PREFIX) {
            if !self.pack(index, (PIECE, piece.len()), hold, happenings, |it| it.copy_from_slice(piece)) {
                self.defer(index);
                break;
            }
            sent += piece.len();
        }
        unsent.drain(..sent);
        self.links[index].pieces.unsent = unsent;
    }

    /// Adds a piece from the packet that is being read, and returns the frame if that completes it.
    #[inline(never)]
    pub(super) fn join(&mut self, piece: &Frame, happenings: &mut Happenings) -> Option<Frame> {
        let link = &mut self.links[self.reading.as_ref()?.link];
        let Pieces { received, is_whole, .. } = &mut link.pieces;
        if std::mem::take(is_whole) {
            received.clear();
        }
        // SAFETY: the packet is still being read.
        received.extend_from_slice(unsafe { &*piece.bytes });
        let (prefix, bytes) = Prefix::read_from_prefix(received).ok()?;
        let length = usize::from(prefix.length);
        if bytes.len() > length || PREFIX + length > PACKET {
            received.clear();
            link.break_off("it sent a malformed packet".into(), happenings);
            return None;
        }
        *is_whole = bytes.len() == length;
        is_whole.then_some(Frame { peer: piece.peer, kind: prefix.kind, bytes })
    }
}
