//! The transport between processes of one host.
//!
//! A link is a [`ring`] in each direction, in a [`segment`] that both processes map. A read is a
//! cross-memory attach (`process_vm_readv`), so a large payload is copied once.

mod link;
mod ring;
mod segment;
mod wake;

use std::fs::File;
use std::io;
use std::sync::atomic::{Ordering::SeqCst, fence};

pub(crate) use self::link::{End, Link, Neighbour};
use super::{Events, LinkEvent, Pace, Peer, Read, Receiver, Shape, Traits, Transport};
use crate::FabricKind;

/// The most frames in one poll, after which the caller gets to look at what it waits for.
const BATCH: usize = 64;

/// Creates the memory for one [`Link`].
pub(crate) fn create_segment() -> io::Result<File> {
    segment::Segment::create()
}

#[derive(Default)]
pub(crate) struct Shm {
    links: Vec<Option<Link>>,
    /// The link that is polled next. It moves on after each batch, so a busy link starves no other.
    turn: usize,
    /// Whether a receiver has a frame of that link in its hands.
    is_lent: bool,
    /// That link, if it has been closed meanwhile. Its memory stays mapped until the frame is given back.
    closed: Option<Link>,
}

impl Shm {
    #[inline(always)]
    pub(super) fn has_links(&self) -> bool {
        !self.links.is_empty()
    }

    pub(super) fn insert(&mut self, link: Link) -> usize {
        let index = self.links.iter().position(Option::is_none).unwrap_or(self.links.len());
        self.links.resize_with(self.links.len().max(index + 1), || None);
        self.links[index] = Some(link);
        index
    }

    #[inline(always)]
    fn link(&mut self, index: usize) -> &mut Link {
        self.links[index].as_mut().expect("a closed link is not used")
    }

    /// The next frame of the link whose turn it is.
    #[inline(always)]
    fn lend(&mut self, events: &mut Events) -> Option<(Peer, u8, *const [u8])> {
        let link = self.links.get_mut(self.turn)?.as_mut()?;
        let peer = link.neighbour.peer;
        let (kind, frame) = link.read().unwrap_or_else(|_| {
            report_corruption(peer, events);
            None
        })?;
        self.is_lent = true;
        Some((peer, kind, frame))
    }

    /// Gives the lent frame back to its writer.
    ///
    /// A lone frame is often answered, and its writer spins on the line for the answer. Fetching that line
    /// takes about as long as the way out to the program and back, so after the last frame it starts now.
    /// Much earlier, and the spinning peer would take it back.
    #[inline(always)]
    fn give_back(&mut self, is_last: bool) {
        if !std::mem::take(&mut self.is_lent) {
            return self.unmap_closed();
        }
        let link = self.link(self.turn);
        if is_last {
            link.prepare_to_write();
        }
        link.release();
    }

    #[cold]
    fn unmap_closed(&mut self) {
        self.closed = None;
    }

    #[inline(always)]
    fn pass_turn(&mut self) {
        self.turn = if self.turn + 1 < self.links.len() { self.turn + 1 } else { 0 };
    }
}

#[cold]
fn report_corruption(peer: Peer, events: &mut Events) {
    events.push(LinkEvent::Broken(peer, "its shared memory is corrupt".into()));
}

impl Transport for Shm {
    #[inline(always)]
    fn try_send(&mut self, link: usize, shape: Shape, _: &mut Events, fill: impl FnOnce(&mut [u8])) -> bool {
        self.link(link).write(shape.kind, shape.length, fill)
    }

    #[inline(never)]
    fn poll(receiver: &mut impl Receiver<Self>, pace: Pace) -> bool {
        let (mut unvisited, mut frames) = (receiver.transport().0.links.len(), 0);
        while unvisited > 0 {
            let (shm, events) = receiver.transport();
            let Some((peer, kind, frame)) = shm.lend(events) else {
                shm.pass_turn();
                unvisited -= 1;
                continue;
            };
            // SAFETY: the writer leaves a frame alone until it is given back, and closing its link keeps it mapped.
            receiver.on_frame(peer, kind, unsafe { &*frame });
            frames += 1;
            let (shm, is_last) = (receiver.transport().0, pace == Pace::Eager || frames == BATCH);
            shm.give_back(is_last);
            if is_last {
                shm.pass_turn();
                break;
            }
        }
        frames > 0
    }

    fn read(&mut self, link: usize, read: Read, events: &mut Events) {
        let has_come = self.link(link).pull(read.source.address, &read.target.buffer);
        events.push(LinkEvent::ReadEnded(read, has_come));
    }

    fn arm(&mut self, _: &mut Events) -> bool {
        let armed = self.links.iter().flatten().inspect(|link| link.arm()).count();
        fence(SeqCst);
        armed > 0
    }

    fn nudge(&mut self) {
        self.links.iter_mut().flatten().for_each(Link::nudge);
    }

    fn has_unread(&mut self, link: usize) -> bool {
        self.link(link).has_frame()
    }

    /// The peer's own mapping keeps the ring.
    fn is_flushed(&mut self, _: usize, _: &mut Events) -> bool {
        true
    }

    fn close(&mut self, index: usize, _: bool, _: &mut Events) {
        let link = self.links[index].take().inspect(Link::shut);
        if self.is_lent && index == self.turn {
            (self.is_lent, self.closed) = (false, link);
        }
    }

    fn traits(&self, link: usize) -> Traits {
        Traits {
            kind: FabricKind::SharedMemory,
            needs_registration: false,
            is_readable: self.links[link].as_ref().is_some_and(Link::is_readable_by_peer),
            read_from: 32 << 10,
            read_unregistered_from: 32 << 10,
            credits: None,
        }
    }
}
