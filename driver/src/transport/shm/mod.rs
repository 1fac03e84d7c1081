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
use std::sync::{Arc, Weak};

pub(crate) use self::link::{End, Link, Neighbour};
use super::{Events, LinkEvent, Pace, Peer, Read, Receiver, Shape, Traits, Transport};
use crate::FabricKind;

/// The most frames in one poll, after which the caller gets to look at what it waits for.
const BATCH: usize = 64;

/// A worker makes so many links with wide rings, but no more than half the host's cores. Each takes 4 MiB.
const WIDE_LINKS: usize = 4;

#[derive(Default)]
pub(crate) struct Shm {
    links: Vec<Option<Link>>,
    /// The link that is polled next. It moves on after each batch, so a busy link starves no other.
    turn: usize,
    /// Whether a receiver is being handed the frames of that link.
    is_lent: bool,
    /// That link, if it has been closed meanwhile. Its memory stays mapped until the frame is given back.
    closed: Option<Link>,
    /// The wide segments that it has made, and that are not links yet.
    offered: Vec<Weak<File>>,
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

    /// Creates the memory for one [`Link`]. A wide ring is of use only between two cores.
    pub(super) fn create_segment(&mut self, end: End) -> io::Result<Arc<File>> {
        // SAFETY: it only reads.
        let cores = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }.max(0) as usize;
        self.offered.retain(|file| file.strong_count() > 0);
        let ours = self.links.iter().flatten().filter(|link| link.end == End::Creator && link.is_wide());
        // Where memory is short, a narrow one does.
        if end != End::Loop
            && self.offered.len() + ours.count() < WIDE_LINKS.min(cores / 2)
            && let Ok(file) = segment::Segment::create(true).map(Arc::new)
        {
            self.offered.push(Arc::downgrade(&file));
            return Ok(file);
        }
        segment::Segment::create(false).map(Arc::new)
    }

    /// Hands over up to `MOST` frames from the links in turn, and says whether there were any.
    #[inline(never)]
    fn read_links<const MOST: usize>(receiver: &mut impl Receiver<Self>) -> bool {
        let mut left = MOST;
        for _ in 0..receiver.transport().0.links.len() {
            left -= Self::read_turn(receiver, left);
            receiver.transport().0.pass_turn();
            if left == 0 {
                break;
            }
        }
        left < MOST
    }

    /// Hands over up to `most` frames of the link whose turn it is, and says how many there were.
    #[inline(always)]
    fn read_turn(receiver: &mut impl Receiver<Self>, most: usize) -> usize {
        let shm = receiver.transport().0;
        let Some(Some(link)) = shm.links.get(shm.turn) else { return 0 };
        let (peer, (half, mut reader), mut count) = (link.neighbour.peer, link.start_reading(), 0);
        // SAFETY: closing a link that is lent keeps it mapped.
        let ring = unsafe { half.ring() };
        loop {
            let (kind, frame) = match reader.read(ring) {
                Ok(Some(frame)) => frame,
                Ok(None) => break,
                Err(ring::Corrupt) => break report_corruption(peer, receiver.transport().1),
            };
            receiver.transport().0.is_lent = true;
            receiver.on_frame(peer, kind, frame);
            reader.release(ring);
            count += 1;
            if count == most || !receiver.transport().0.is_lent {
                break;
            }
        }
        if count == 0 {
            return 0;
        }
        let shm = receiver.transport().0;
        if std::mem::take(&mut shm.is_lent) {
            shm.link(shm.turn).stop_reading(reader, count == most);
        } else {
            shm.unmap_closed();
        }
        count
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

    #[inline(always)]
    fn poll(receiver: &mut impl Receiver<Self>, pace: Pace) -> bool {
        if pace == Pace::Eager {
            Self::read_links::<1>(receiver)
        } else {
            Self::read_links::<BATCH>(receiver)
        }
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
        self.is_lent && link == self.turn || self.link(link).has_frame()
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
        let is_wide = self.links[link].as_ref().is_some_and(Link::is_wide);
        Traits {
            kind: FabricKind::SharedMemory,
            needs_registration: false,
            is_readable: self.links[link].as_ref().is_some_and(Link::is_readable_by_peer),
            read_from: if is_wide { 128 << 10 } else { 32 << 10 },
            read_attended_from: if is_wide { 8 << 20 } else { 32 << 10 },
            // Shorter pieces have no huge pages, and the kernel then takes three times as long.
            read_pieces_from: if is_wide { 2 << 20 } else { 0 },
            read_unregistered_from: 32 << 10,
            credits: None,
        }
    }
}
