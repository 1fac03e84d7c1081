//! Receiving: frames become notices, and payloads land where the layer above says.

use portcullis_verbs::{Access, RemoteAddress};
use zerocopy::FromBytes;

use super::frame::{Answer, First, HEADER, Offer, kind};
use super::links::{Happening, Pull, Route};
use super::memory::order_stores;
use super::{Buffer, Fabric, Notice, Peer, Token};

/// Where the payload of the latest arrival is.
#[derive(Clone, Copy)]
pub(super) enum Incoming {
    /// In the current frame.
    Whole,
    /// It starts in the current frame, and has this length.
    Streamed(Peer, usize),
    /// In the peer's memory.
    Offered(Peer, RemoteAddress, u32),
}

/// A payload that arrives in frames. What does not fit the target is dropped.
pub(super) struct Landing {
    target: Buffer,
    received: usize,
    length: usize,
    pub token: Token,
}

impl Fabric {
    /// Whether there is certainly nothing to do. This is the loop that a waiting thread spins in.
    #[inline(always)]
    pub(crate) fn is_quiet(&mut self) -> bool {
        !self.has_chores && self.links.is_quiet()
    }

    /// Whether it would take another poll to find a notice after the latest.
    #[inline(always)]
    pub(crate) fn is_at_last_known(&self) -> bool {
        self.links.is_at_last_known()
    }

    /// Does the work that no frame prompts, and says whether there was any.
    #[inline(always)]
    pub(crate) fn do_chores(&mut self) -> bool {
        self.has_chores && self.do_listed_chores()
    }

    /// Ends a poll that gave no notice, and says whether there was work after all. Credits and
    /// completions make room without a notice, a post can fail, and no alarm would follow either.
    pub(crate) fn catch_up(&mut self) -> bool {
        let moved = self.do_chores();
        self.flush();
        moved || !self.notices.is_empty() || !self.links.happenings.is_empty()
    }

    #[inline(never)]
    fn do_listed_chores(&mut self) -> bool {
        self.links.holding = true;
        let moved = self.drain_backlogs();
        self.finish_partings();
        // The pass may end before it has taken every notice, and the helper may not know of a redial.
        self.has_chores = !(self.notices.is_empty()
            && self.backlogged.is_empty()
            && self.parting.is_empty()
            && self.redials.is_empty());
        moved
    }

    /// The next notice, if there is one. What is sent from here on waits for [`Self::flush`].
    #[inline(always)]
    pub(crate) fn next(&mut self) -> Option<Notice> {
        loop {
            if !self.links.happenings.is_empty() {
                self.links.holding = true;
                self.handle_happenings();
            }
            if let Some(notice) = self.notices.pop_front() {
                self.links.holding = true;
                return Some(notice);
            }
            let Some((peer, kind)) = self.links.advance() else {
                if self.links.happenings.is_empty() {
                    return None;
                }
                continue;
            };
            self.links.holding = true;
            if kind == kind::WHOLE
                && let Some(length) = self.links.frame().len().checked_sub(HEADER)
            {
                return Some(self.arrive(peer, length, Incoming::Whole));
            }
            match self.handle_other_frame(peer, kind) {
                Some(None) => {}
                Some(arrival) => return arrival,
                None => self.lose(peer, "it sent a frame that makes no sense"),
            }
        }
    }

    #[inline(always)]
    fn arrive(&mut self, peer: Peer, length: usize, incoming: Incoming) -> Notice {
        order_stores();
        self.incoming = incoming;
        self.totals.messages_received += 1;
        self.totals.bytes_received = self.totals.bytes_received.wrapping_add(length as u64);
        Notice::Arrived { peer, length }
    }

    /// The outer `None` means that the frame makes no sense.
    #[inline(never)]
    fn handle_other_frame(&mut self, peer: Peer, kind: u8) -> Option<Option<Notice>> {
        let (frame, state) = (self.links.frame(), &mut self.peers[peer]);
        if state.landing.is_some() != (kind == kind::MORE) {
            return None;
        }
        match kind {
            kind::FIRST => {
                let (First { length, .. }, _) = First::read_from_prefix(frame).ok()?;
                let length = length as usize;
                return Some(Some(self.arrive(peer, length, Incoming::Streamed(peer, length))));
            }
            kind::OFFER => {
                let Offer { length, address, key, ticket, .. } = Offer::read_from_bytes(frame).ok()?;
                let offered = Incoming::Offered(peer, RemoteAddress { address, key }, ticket);
                return Some(Some(self.arrive(peer, length as usize, offered)));
            }
            kind::MORE => self.absorb(peer, 0),
            kind::RESENT => {
                state.landing = Some(state.asked_again.pop_front()?);
                self.absorb(peer, 0)
            }
            kind::TAKEN | kind::RESEND => {
                self.end_offer(peer, Answer::read_from_bytes(frame).ok()?, kind == kind::RESEND)
            }
            _ => None,
        }?;
        Some(None)
    }

    /// The header of the latest arrival. Each kind of frame that has one starts with it.
    #[inline(always)]
    pub(crate) fn header<H: FromBytes>(&self) -> H {
        const { assert!(size_of::<H>() == HEADER) };
        H::read_from_bytes(&self.links.frame()[..HEADER])
            .unwrap_or_else(|_| unreachable!("the sizes are equal"))
    }

    /// The payload of the latest arrival, if it came whole.
    #[inline(always)]
    pub(crate) fn payload(&self) -> Option<&[u8]> {
        if let Incoming::Whole = self.incoming { self.links.frame().get(HEADER..) } else { None }
    }

    /// Puts the start of the latest arrival's payload into `target`, which is no longer than it.
    /// `token` comes back once it is there, and the sender has no more to send.
    pub(crate) fn land(&mut self, target: Buffer, token: Token) {
        match std::mem::replace(&mut self.incoming, Incoming::Whole) {
            Incoming::Whole => unreachable!("a whole payload is read in place"),
            Incoming::Streamed(peer, length) => {
                self.peers[peer].landing = Some(Landing { target, received: 0, length, token });
                if self.absorb(peer, size_of::<First>()).is_none() {
                    self.lose(peer, "it sent more than it announced");
                }
            }
            Incoming::Offered(peer, source, ticket) => {
                self.pull(source, Pull { peer, ticket, target, token })
            }
        }
    }

    /// Copies the current frame, from `skip` on, into the peer's landing payload.
    fn absorb(&mut self, peer: Peer, skip: usize) -> Option<()> {
        let (piece, slot) = (&self.links.frame()[skip..], &mut self.peers[peer].landing);
        let landing = slot.as_mut().filter(|landing| piece.len() <= landing.length - landing.received)?;
        let start = landing.received.min(landing.target.len());
        landing.target.copy_in(start, &piece[..piece.len().min(landing.target.len() - start)]);
        landing.received += piece.len();
        if let Some(landing) = slot.take_if(|landing| landing.received == landing.length) {
            self.tell(Notice::Done(landing.token, true));
        }
        Some(())
    }

    fn pull(&mut self, source: RemoteAddress, pull: Pull) {
        let pulled = match (self.peers[pull.peer].route, &mut self.links.queues) {
            _ if pull.target.is_empty() => true,
            (Some(Route::Shared(index)), _) => self.links.shared[index].pull(source.address, &pull.target),
            (Some(Route::Queued(index)), Some(queues)) => {
                match queues.registrar.pin(&pull.target, Access::LOCAL_WRITE) {
                    Some(pinned) => return queues.pull(index, source, pinned, pull),
                    None => false,
                }
            }
            _ => false,
        };
        if pulled {
            return self.finish_pull(&pull);
        }
        let Pull { peer, ticket, target, token } = pull;
        let length = target.len();
        self.peers[peer].asked_again.push_back(Landing { target, received: 0, length, token });
        self.answer_offer(peer, kind::RESEND, ticket, length);
    }

    fn finish_pull(&mut self, pull: &Pull) {
        self.answer_offer(pull.peer, kind::TAKEN, pull.ticket, pull.target.len());
        self.tell(Notice::Done(pull.token, true));
    }

    #[cold]
    pub(super) fn handle_happenings(&mut self) {
        while let Some(happening) = self.links.happenings.pop_front() {
            match happening {
                Happening::Pulled(pull, true) => self.finish_pull(&pull),
                Happening::Pulled(pull, false) => self.tell(Notice::Done(pull.token, false)),
                Happening::Worked => self.announce_work(),
                Happening::Broken(peer, cause) => self.lose(peer, &cause),
            }
        }
    }
}
