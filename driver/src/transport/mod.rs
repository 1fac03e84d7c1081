//! Transports: ways of carrying frames to one peer, whole and in order.
//!
//! A *frame* is up to [`MAX_FRAME`] bytes and a one-byte kind, and a *link* is the path to one peer. Each
//! [`Transport`] writes frames in place, and pushes the frames that arrive to a [`Receiver`]. It can also
//! read a peer's memory, which is how large payloads move. [`shm`] does this with rings in shared memory,
//! and [`rc`] with reliable-connection queue pairs. [`tcp`] carries frames alone.
//! The layers above hold a [`Transports`] and opaque
//! [`Link`]s, and never ask which kind they have.

mod bell;
pub(crate) mod rc;
mod set;
pub(crate) mod shm;
pub(crate) mod tcp;

use std::collections::VecDeque;

use portcullis_verbs::RemoteAddress;

pub(crate) use self::bell::Bell;
pub(crate) use self::set::{Link, Sink, Transports};
use crate::FabricKind;
use crate::memory::Exposed;

/// The longest frame: 8 KiB of payload, and room for the longest header.
pub(crate) const MAX_FRAME: usize = (8 << 10) + 80;

/// The layer above's number for the process at the other end of a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Peer(pub(crate) u32);

/// The kind and the length of a frame. Transports keep the kind 0 for themselves.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub kind: u8,
    pub length: usize,
}

/// How much one poll does.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Pace {
    /// It may stop after one frame, which is probably the one being waited for. Looking for a second can
    /// cost a cache miss.
    Eager,
    Thorough,
}

/// A peer's leave to read some contiguous memory.
#[derive(Default)]
pub(crate) struct Grant {
    pub key: u32,
    /// The link's name for it, with which it is [revoked](Transport::revoke).
    pub id: u32,
}

/// A read of a peer's memory.
pub(crate) struct Read {
    /// The layer above's name for it.
    pub id: u32,
    pub source: RemoteAddress,
    pub target: Exposed,
}

/// What a link tells the layer above, besides frames.
pub(crate) enum LinkEvent {
    /// A read has ended, and says whether its data has come. Nothing touches its target any more.
    ReadEnded(Read, bool),
    /// A span has been revoked, and its key opens nothing any more.
    Revoked(Exposed),
    /// The link to a peer has failed, and why. Another could go on where it left off.
    Down(Peer, String),
    /// The link to a peer has failed in a way that another would too.
    Broken(Peer, String),
}

/// Link events that the layer above has yet to take.
#[derive(Default)]
pub(crate) struct Events {
    pub queue: VecDeque<LinkEvent>,
    /// Whether there is work that no arriving frame would prompt: an event, or a post that is held back.
    /// The layers above set it for their own pending work too, so a poll tests one flag for all.
    pub is_pending: bool,
}

impl Events {
    fn push(&mut self, event: LinkEvent) {
        self.queue.push_back(event);
        self.is_pending = true;
    }
}

/// What a link is like, for the protocols that choose by it and for reports.
#[derive(Clone, Copy)]
pub(crate) struct Traits {
    pub kind: FabricKind,
    /// Whether both ends of a read must be registered.
    pub needs_registration: bool,
    /// Whether the peer can read our memory at all.
    pub is_readable: bool,
    /// From this length on, one read by the receiver costs less than two copies.
    pub read_from: usize,
    /// The same, for a rendezvous whose sender does nothing but wait, and so might as well copy.
    pub read_attended_from: usize,
    /// The same, for the average piece of an I/O vector.
    pub read_pieces_from: usize,
    /// The same, for memory that must be registered for that one read.
    pub read_unregistered_from: usize,
    /// How many more packets the peer has room for, where that is counted.
    pub credits: Option<u8>,
}

/// Links of one kind. Each is named by the index that it got when it was made.
pub(crate) trait Transport: Sized {
    /// Lets `fill` write a frame in place. `false` means that there is no room yet.
    fn try_send(
        &mut self,
        link: usize,
        shape: Shape,
        events: &mut Events,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool;

    /// Hands the frames that have arrived to `receiver`, and says whether anything happened.
    ///
    /// The transport is borrowed from the receiver between frames and not during them. So the receiver may
    /// reply, and may close any link, that of the frame in its hands included.
    fn poll(receiver: &mut impl Receiver<Self>, pace: Pace) -> bool;

    /// Lets the peer read `piece`, once the link's grants have been [posted](Self::post_grants).
    fn grant(&mut self, _link: usize, _piece: Exposed) -> Grant {
        Grant::default()
    }

    /// Makes the grants good before the link's next frame arrives. A frame on another link is not ordered against
    /// them. For its sake they are `awaited`, and good once the link [has done](Self::has_done) as much as this returns.
    fn post_grants(&mut self, _link: usize, _is_awaited: bool, _: &mut Events) -> u64 {
        0
    }

    fn has_done(&self, _link: usize, _count: u64) -> bool {
        true
    }

    /// Ends a grant, with [`LinkEvent::Revoked`] if it holds a registration. Closing a link ends them all.
    fn revoke(&mut self, _link: usize, _grant: u32, _: &mut Events) {}

    /// Starts a read, which ends in [`LinkEvent::ReadEnded`].
    fn read(&mut self, link: usize, read: Read, events: &mut Events);

    /// More frames are about to follow, so they may be held back until the next flush.
    fn hold(&mut self) {}

    /// Sends what has been held back.
    fn flush(&mut self, _: &mut Events) {}

    /// Asks for an alarm when something arrives, and says whether it takes a heavy barrier to be sure of
    /// one. What arrived earlier raises none, so poll afterwards.
    fn arm(&mut self, events: &mut Events) -> bool;

    /// Prods the peers that have left our frames unread.
    fn nudge(&mut self) {}

    /// Whether a frame has arrived on a link, and has yet to be handed over.
    fn has_unread(&mut self, link: usize) -> bool;

    /// Whether every frame that a link has taken would reach its peer, if this process ended now.
    fn is_flushed(&mut self, link: usize, events: &mut Events) -> bool;

    /// Ends a link. Its reads fail, and its peer cannot reach our memory through it any more. Unless it
    /// `is_orderly`, the peer may be in the middle of sending.
    fn close(&mut self, link: usize, is_orderly: bool, events: &mut Events);

    fn traits(&self, link: usize) -> Traits;
}

/// Takes the frames of a transport that it owns.
pub(crate) trait Receiver<T> {
    fn transport(&mut self) -> (&mut T, &mut Events);

    fn on_frame(&mut self, peer: Peer, kind: u8, frame: &[u8]);
}
