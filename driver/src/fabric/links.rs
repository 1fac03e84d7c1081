//! The two kinds of link behind one face: write a frame, read a frame.

use std::collections::VecDeque;

use super::queues::Queues;
use super::shared::SharedLinks;
use super::{Buffer, Peer, Token};

/// Which link leads to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Route {
    Shared(usize),
    Queued(usize),
}

/// A frame, in the memory of the link that carried it.
pub(super) struct Frame {
    pub peer: Peer,
    pub kind: u8,
    pub bytes: *const [u8],
}

/// An offered payload that is being read.
pub(super) struct Pull {
    pub peer: Peer,
    pub ticket: u32,
    pub target: Buffer,
    pub token: Token,
}

/// What links report besides frames.
pub(super) enum Happening {
    /// A pull ended, and whether it succeeded.
    Pulled(Pull, bool),
    /// Some one-sided work may have ended.
    Worked,
    /// The link to a peer is of no more use, and why.
    Broken(Peer, String),
}

pub(super) type Happenings = VecDeque<Happening>;

const NO_FRAME: *const [u8] = &[];

pub(super) struct Links {
    pub shared: SharedLinks,
    pub queues: Option<Box<Queues>>,
    pub happenings: Happenings,
    /// Whether frames for the adapter wait for the next flush.
    pub holding: bool,
    frame: *const [u8],
    queues_go_first: bool,
}

// SAFETY: `frame` points into memory that the other fields own.
unsafe impl Send for Links {}

impl Links {
    pub(super) fn new(queues: Option<Queues>) -> Self {
        Self {
            shared: SharedLinks::default(),
            queues: queues.map(Box::new),
            happenings: Happenings::new(),
            holding: false,
            frame: NO_FRAME,
            queues_go_first: false,
        }
    }

    /// Lets `fill` write a frame of `length` bytes in place. `false` means that there is no room yet.
    #[inline(always)]
    pub(super) fn write(
        &mut self,
        route: Route,
        kind: u8,
        length: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        match (route, &mut self.queues) {
            (Route::Shared(index), _) => self.shared[index].write(kind, length, fill),
            (Route::Queued(index), Some(queues)) => {
                queues.write(index, (kind, length), self.holding, &mut self.happenings, fill)
            }
            (Route::Queued(_), None) => false,
        }
    }

    /// Whether [`Self::advance`] would find nothing, and [`Self::flush`] do nothing.
    #[inline(always)]
    pub(super) fn is_quiet(&mut self) -> bool {
        !self.shared.has_frame()
            && self.queues.as_mut().is_none_or(|queues| queues.is_quiet())
            && self.happenings.is_empty()
    }

    /// Moves on to the next frame, and returns its sender and kind.
    #[inline(always)]
    pub(super) fn advance(&mut self) -> Option<(Peer, u8)> {
        self.release();
        let Self { shared, queues, happenings, .. } = self;
        let mut frame = if self.queues_go_first { None } else { shared.read(happenings) };
        if let (None, Some(queues)) = (&frame, queues) {
            frame = queues.read(happenings);
            if frame.is_none() && std::mem::take(&mut self.queues_go_first) {
                frame = shared.read(happenings);
            }
        }
        let Frame { peer, kind, bytes } = frame?;
        self.frame = bytes;
        Some((peer, kind))
    }

    /// The bytes of the current frame.
    #[inline]
    pub(super) fn frame(&self) -> &[u8] {
        // SAFETY: a link keeps its latest frame until the next read or its removal, and both reset this pointer.
        unsafe { &*self.frame }
    }

    #[inline(always)]
    pub(super) fn release(&mut self) {
        self.frame = NO_FRAME;
        self.shared.release();
    }

    /// Whether it would take another poll to find a frame after the current one.
    #[inline(always)]
    pub(super) fn is_at_last_known(&self) -> bool {
        self.shared.is_reading() || self.queues.as_ref().is_some_and(|queues| queues.is_at_last_known())
    }

    /// Ends a pass that did not get to every link, and lets others go first in the next.
    #[inline(always)]
    pub(super) fn rotate(&mut self) {
        self.frame = NO_FRAME;
        self.shared.leave();
        if let Some(queues) = &mut self.queues {
            self.queues_go_first = !self.queues_go_first;
            queues.release(&mut self.happenings);
        }
    }

    #[inline]
    pub(super) fn flush(&mut self) {
        if let Some(queues) = &mut self.queues {
            queues.flush(&mut self.happenings);
        }
    }

    /// Whether a frame that has already arrived on a link has yet to be read.
    pub(super) fn has_unread(&mut self, route: Route) -> bool {
        match route {
            Route::Shared(index) => self.shared[index].has_frame(),
            Route::Queued(index) => self.queues.as_mut().is_some_and(|queues| {
                queues.collect();
                queues.has_unread(index)
            }),
        }
    }

    pub(super) fn remove(&mut self, route: Route) {
        self.release();
        match (route, &mut self.queues) {
            (Route::Shared(index), _) => self.shared.remove(index),
            (Route::Queued(index), Some(queues)) => queues.remove(index, &mut self.happenings),
            (Route::Queued(_), None) => {}
        }
    }
}
