//! Links to the peers on this host, through shared memory.

mod link;
mod ring;
mod segment;
mod wake;

use std::fs::File;
use std::io;
use std::ops::{Index, IndexMut};
use std::sync::atomic::{Ordering::SeqCst, fence};

pub(super) use self::link::{End, Link, Neighbour};
pub(super) use self::segment::create_file;
use super::Peer;
use super::links::{Frame, Happening, Happenings};

/// Creates the memory for one [`Link`].
pub(super) fn create_segment() -> io::Result<File> {
    segment::Segment::create()
}

/// All the shared-memory links, polled in turn.
#[derive(Default)]
pub(super) struct SharedLinks {
    links: Vec<Option<Link>>,
    /// The link that is polled first.
    turn: usize,
    /// Whether that link's latest frame is still being read.
    reading: bool,
}

impl SharedLinks {
    pub(super) fn insert(&mut self, link: Link) -> usize {
        let index = self.links.iter().position(Option::is_none).unwrap_or(self.links.len());
        self.links.resize_with(self.links.len().max(index + 1), || None);
        self.links[index] = Some(link);
        index
    }

    pub(super) fn remove(&mut self, index: usize) {
        self.release();
        self.links[index] = None;
    }

    pub(super) fn is_empty(&self) -> bool {
        self.links.iter().all(Option::is_none)
    }

    /// Whether any link has a frame. If so, it is that link's turn. No frame may be held.
    #[inline(always)]
    pub(super) fn has_frame(&mut self) -> bool {
        debug_assert!(!self.reading);
        for _ in 0..self.links.len() {
            if self.links.get(self.turn).and_then(Option::as_ref).is_some_and(Link::has_frame) {
                return true;
            }
            self.pass_turn();
        }
        false
    }

    /// The next frame of any link. It stays valid until the next call that takes `&mut self`, writes aside.
    #[inline(always)]
    pub(super) fn read(&mut self, happenings: &mut Happenings) -> Option<Frame> {
        if self.links.is_empty() {
            return None;
        }
        self.read_turn().ok().flatten().or_else(|| self.read_in_turns(happenings))
    }

    #[inline(always)]
    fn read_turn(&mut self) -> Result<Option<Frame>, Peer> {
        let Some(Some(link)) = self.links.get_mut(self.turn) else { return Ok(None) };
        let peer = link.neighbour.peer;
        let Some((kind, bytes)) = link.read().map_err(|_| peer)? else { return Ok(None) };
        self.reading = true;
        Ok(Some(Frame { peer, kind, bytes }))
    }

    #[inline(never)]
    fn read_in_turns(&mut self, happenings: &mut Happenings) -> Option<Frame> {
        for _ in 0..self.links.len() {
            match self.read_turn() {
                Ok(None) => {}
                Ok(frame) => return frame,
                Err(peer) => {
                    happenings.push_back(Happening::Broken(peer, "its shared memory is corrupt".into()))
                }
            }
            self.pass_turn();
        }
        None
    }

    #[inline]
    pub(super) fn is_reading(&self) -> bool {
        self.reading
    }

    /// Gives the latest frame back to its writer.
    #[inline(always)]
    pub(super) fn release(&mut self) {
        if self.reading {
            self.reading = false;
            self[self.turn].release();
        }
    }

    /// Gives the latest frame back, and lets the next link go first.
    ///
    /// A lone frame is often answered, and its writer spins on the line for the answer. Fetching that line
    /// takes about as long as the way out to the program and back, so it starts now. Much earlier, and the
    /// spinning peer would take it back.
    #[inline(always)]
    pub(super) fn leave(&mut self) {
        if std::mem::take(&mut self.reading) {
            let link = &self[self.turn];
            link.prepare_to_write();
            link.release();
        }
        self.pass_turn();
    }

    /// Lets the next link go first, so that a busy one starves nobody. No frame may be held.
    #[inline]
    fn pass_turn(&mut self) {
        self.turn = if self.turn + 1 < self.links.len() { self.turn + 1 } else { 0 };
    }

    pub(super) fn arm(&self) {
        self.links.iter().flatten().for_each(Link::arm);
        fence(SeqCst);
    }

    pub(super) fn nudge(&mut self) {
        self.links.iter_mut().flatten().for_each(Link::nudge);
    }
}

impl Index<usize> for SharedLinks {
    type Output = Link;

    #[inline(always)]
    fn index(&self, index: usize) -> &Link {
        self.links[index].as_ref().expect("a route leads to a link")
    }
}

impl IndexMut<usize> for SharedLinks {
    #[inline(always)]
    fn index_mut(&mut self, index: usize) -> &mut Link {
        self.links[index].as_mut().expect("a route leads to a link")
    }
}
