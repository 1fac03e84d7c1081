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
    unsent: Vec<u8>,
    received: Vec<u8>,
}

impl Link {
    #[inline]
    pub(super) fn has_unsent_pieces(&self) -> bool {
        !self.pieces.unsent.is_empty()
    }
}

impl Rc {
    /// Takes a frame that fits no packet, unless the one before is still leaving.
    #[cold]
    #[inline(never)]
    pub(super) fn cut(
        &mut self,
        index: usize,
        shape: Shape,
        events: &mut Events,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        let link = &mut self.links[index];
        if link.has_unsent_pieces() || link.is_broken || !link.credits.can_spend() {
            return false;
        }
        link.seal(&self.sends);
        let unsent = &mut link.pieces.unsent;
        unsent.resize(PREFIX + shape.length, 0);
        fill(Prefix::open(unsent, shape, 0));
        self.send_pieces(index, events);
        true
    }

    /// Sends as many as there are credits and buffers for.
    #[cold]
    pub(super) fn send_pieces(&mut self, index: usize, events: &mut Events) {
        let link = &mut self.links[index];
        let (mut unsent, mut sent) = (std::mem::take(&mut link.pieces.unsent), 0);
        for piece in unsent.chunks(link.longest_packet - PREFIX) {
            let shape = Shape { kind: PIECE, length: piece.len() };
            if !self.pack(index, shape, false, events, |it| it.copy_from_slice(piece)) {
                self.defer(index, events);
                break;
            }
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
    let Some(index) = rc.reading.filter(|_| !piece.is_empty()) else { return };
    let received = &mut rc.links[index].pieces.received;
    received.extend_from_slice(piece);
    let Ok((prefix, bytes)) = Prefix::read_from_prefix(received) else { return };
    let length = usize::from(prefix.length);
    if bytes.len() > length || PREFIX + length > PACKET {
        received.clear();
        rc.refuse_packet(events);
    } else if bytes.len() == length {
        let whole = std::mem::take(received);
        receiver.on_frame(peer, prefix.kind, &whole[PREFIX..]);
    }
}
