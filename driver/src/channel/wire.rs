//! What the two ends of a channel say to each other, and the handle that introduces them.

use sha2::{Digest, Sha256};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::{Id, MAX_PARTS};
use crate::active::Header;
use crate::connection::Peer;
use crate::node::Addressed;
use crate::node::Core;
use crate::{ProcessId, Settings};

pub(super) mod kind {
    pub const CONNECT: u8 = 1;
    pub const ACCEPT: u8 = 2;
    pub const READY: u8 = 3;
    pub const SENT: u8 = 4;
    /// Also the answer to a `CONNECT` that is refused.
    pub const CLOSE: u8 = 5;
}

/// A message. Only the targets in use travel.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct ControlMessage {
    pub kind: u8,
    /// How many targets there are.
    pub count: u8,
    /// Which part of the receive was sent.
    pub part: u8,
    /// On how many queue pairs this `SENT` or `CLOSE` travels. It counts once all copies have come.
    pub copies: u8,
    /// The receiver's number for the receive.
    pub receive: u32,
    /// The recipient's end of the channel, or its listener.
    pub to: Id,
    /// While connecting, the writer's own end. In `SENT`, the send's length.
    pub value: u64,
    pub targets: [Target; MAX_PARTS],
}

/// One part of a receive.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Target {
    pub address: u64,
    pub length: u64,
    pub key: u32,
    pub tag: i32,
}

impl ControlMessage {
    pub fn new(kind: u8, to: Id, value: u64) -> Self {
        Self { kind, to, value, copies: 1, ..Self::new_zeroed() }
    }

    fn length(&self) -> usize {
        std::mem::offset_of!(Self, targets) + usize::from(self.count) * size_of::<Target>()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let mut message = Self::new_zeroed();
        message.as_mut_bytes().get_mut(..bytes.len())?.copy_from_slice(bytes);
        (message.length() == bytes.len()).then_some(message)
    }

    /// A `SENT`, as the header of a data message.
    pub fn to_header(self) -> Header {
        *self.as_bytes().first_chunk().expect("a message is longer than a header")
    }

    pub fn from_header(header: &Header) -> Option<Self> {
        Self::decode(&header[..std::mem::offset_of!(Self, targets)])
            .filter(|message| message.kind == kind::SENT)
    }

    /// Says whether it has left.
    pub fn send(&self, core: &mut Core, peer: Peer) -> bool {
        core.send_control((peer, super::Switch::ID), [0; 3], &self.as_bytes()[..self.length()])
    }
}

/// The first of a peer's queue pairs that are up.
pub(super) struct Paths {
    peers: [Peer; Settings::MOST_QUEUE_PAIRS as usize],
    count: usize,
}

impl Paths {
    pub fn to(core: &Core, peer: Peer, most: usize) -> Self {
        let mut paths = Self { peers: [peer; _], count: 0 };
        for (slot, path) in paths.peers.iter_mut().zip(core.active.connections.with_lanes(peer)).take(most) {
            (*slot, paths.count) = (path, paths.count + 1);
        }
        paths
    }

    pub fn all(&self) -> &[Peer] {
        &self.peers[..self.count]
    }
}

/// Where a [`Listener`](super::Listener) is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Handle {
    pub(super) process: ProcessId,
    pub(super) listener: Id,
}

impl Handle {
    /// The length of its bytes.
    pub const SIZE: usize = 48;

    /// Its bytes, which end in a checksum.
    pub fn to_bytes(self) -> [u8; Self::SIZE] {
        let mut bytes = [*b"portcul2", self.listener.to_le_bytes()].concat();
        self.process.write(&mut bytes);
        bytes.resize(Self::SIZE - 8, 0);
        bytes.extend(&Sha256::digest(&bytes)[..8]);
        bytes.try_into().expect("it has that length")
    }

    /// `None` means that [`Self::to_bytes`] did not make these, so they name nobody to call.
    pub fn from_bytes(bytes: [u8; Self::SIZE]) -> Option<Self> {
        let listener = u64::from_le_bytes(*bytes[8..].first_chunk()?);
        Some(Self { process: ProcessId::read(&mut &bytes[16..])?, listener })
            .filter(|it| it.to_bytes() == bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_handle_with_any_bit_changed_is_refused() {
        let handle = Handle { process: "192.0.2.1:4000".parse().unwrap(), listener: 77 };
        assert_eq!(Handle::from_bytes(handle.to_bytes()), Some(handle));
        for bit in 0..8 * Handle::SIZE {
            let mut bytes = handle.to_bytes();
            bytes[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(Handle::from_bytes(bytes), None, "bit {bit}");
        }
    }

    #[test]
    fn a_note_is_decoded_only_at_the_length_that_it_claims() {
        for count in 0..=u8::MAX {
            let mut bytes = [0xff; 2 * size_of::<ControlMessage>()];
            bytes[1] = count;
            let taken: Vec<_> =
                (0..bytes.len()).filter(|&end| ControlMessage::decode(&bytes[..end]).is_some()).collect();
            let expected = (usize::from(count) <= MAX_PARTS).then(|| 24 + 24 * usize::from(count));
            assert_eq!(taken, Vec::from_iter(expected));
        }
    }
}
