//! Frames that are longer than a link's packets may be, as on [soft-RoCE](super::soft_roce).
//!
//! Such a frame is cut, prefix and all, into pieces that travel as frames of the link's own kind.
//! They take credits as any others do, and nothing else is sent until the last has left.

use zerocopy::FromBytes;

use super::packet::{CREDITS_ONLY, PACKET, PREFIX, Prefix};
use super::{Link, Rc};
use crate::transport::{Events, Peer, Receiver, Shape};

/// A frame of that kind is a piece, unless it is empty.
const PIECE: u8 = CREDITS_ONLY;

#[derive(Default)]
pub(super) struct Pieces {
    /// What is left to send. While there is any, the link stays deferred.
    pub unsent: Vec<u8>,
    pub received: Vec<u8>,
}

impl Link {
    #[inline]
    pub(super) fn has_unsent_pieces(&self) -> bool {
        !self.pieces.unsent.is_empty()
    }
}

impl Rc {
    /// The place of a frame that fits no packet, unless the one before is still leaving.
    #[cold]
    pub(super) fn reserve_to_cut(&mut self, index: usize, shape: Shape) -> Option<&mut [u8]> {
        let link = &mut self.links[index];
        if link.has_unsent_pieces() || link.is_broken || !link.credits.can_spend() {
            return None;
        }
        link.seal(&mut self.sends);
        link.pieces.unsent.resize(PREFIX + shape.length, 0);
        Some(Prefix::open(&mut link.pieces.unsent, shape, 0))
    }

    /// Sends as many as there are credits and buffers for.
    #[cold]
    pub(super) fn send_pieces(&mut self, index: usize, events: &mut Events) {
        let link = &mut self.links[index];
        let (mut unsent, mut sent) = (std::mem::take(&mut link.pieces.unsent), 0);
        for piece in unsent.chunks(link.longest_packet - PREFIX) {
            let shape = Shape { kind: PIECE, length: piece.len() };
            self.defer(index, events);
            let Some(frame) = self.reserve(index, shape) else { break };
            frame.copy_from_slice(piece);
            sent += piece.len();
        }
        unsent.drain(..sent);
        self.links[index].pieces.unsent = unsent;
    }
}

/// Adds a piece from the packet that is being read, and hands its frame over if that completes it.
#[inline(never)]
pub(super) fn join(receiver: &mut impl Receiver<Rc>, peer: Peer, piece: &[u8]) {
    let (rc, events) = receiver.transport();
    let Some(link) = rc.links.get_mut(rc.reading).filter(|_| !piece.is_empty()) else { return };
    let received = &mut link.pieces.received;
    received.extend_from_slice(piece);
    let Ok((prefix, bytes)) = Prefix::read_from_prefix(received) else { return };
    let length = usize::from(prefix.length);
    if bytes.len() > length || PREFIX + length > PACKET {
        received.clear();
        rc.refuse_packet(events);
    } else if bytes.len() == length {
        let whole = std::mem::take(received);
        receiver.on_frame(peer, prefix.kind as u8, &whole[PREFIX..]);
    }
}
