//! The receiver's side of a rendezvous: reading the payload, in fragments.
//!
//! A fragment lies in one span of the source and one piece of the target. The target is registered a block at a time,
//! so a payload of any length fits the memlock limit, and one block is registered while another moves. If a fragment
//! cannot be read (ptrace rules, the limit, a link that has failed), the sender is asked to send the rest in frames.

use std::collections::BTreeSet;

use portcullis_verbs::RemoteAddress;
use zerocopy::IntoBytes;

use super::frame::{Answer, Span, kind};
use super::offers::is_worth_reading;
use super::sending::{Outgoing, Step};
use super::{Active, HandlerId, Outcome, Token};
use crate::Buffer;
use crate::connection::{ConnectionEvent, Path, Peer};
use crate::memory::Exposed;
use crate::transport::Read;

/// The usual length of a fragment.
pub(crate) const FRAGMENT: usize = 2 << 20;

/// How many whole fragments may be in flight from one peer for each path, and how many short ones.
const PIPELINE: usize = 4;
const MOST_FRAGMENTS: usize = 64;

/// A payload that waits at its sender. It must be [read](Active::read) or [finished](Active::finish).
pub(crate) struct Rendezvous {
    pub(super) sender: Sender,
    pub length: usize,
    pub(super) sources: Option<Sources>,
}

impl Rendezvous {
    pub(crate) fn peer(&self) -> Peer {
        self.sender.peer
    }
}

/// Where the answer to a rendezvous goes.
#[derive(Clone, Copy)]
pub(super) struct Sender {
    pub peer: Peer,
    /// The [life](crate::connection::Connections::life) of the connection that it came by.
    pub life: u32,
    pub ticket: u32,
}

/// What is left to read of a payload.
pub(super) struct Sources {
    next: Span,
    later: std::vec::IntoIter<Span>,
    /// On how many paths they lie.
    width: usize,
}

impl Sources {
    /// `None` unless the spans add up to `length`, and none is empty.
    pub(super) fn new(next: Span, later: Vec<Span>, length: usize) -> Option<Self> {
        let add = |sum: u64, span: &Span| sum.checked_add(span.length).filter(|_| span.length > 0);
        let sum = later.iter().chain([&next]).try_fold(0, add)?;
        let others =
            BTreeSet::from_iter(later.iter().map(|span| span.path).filter(|&path| path != next.path));
        (sum == length as u64).then(|| Self {
            next,
            width: others.len().min(MOST_FRAGMENTS) + 1,
            later: later.into_iter(),
        })
    }

    /// Takes at most so many contiguous bytes.
    fn take(&mut self, most: usize) -> (Path, RemoteAddress, usize) {
        let Span { address, length, key, path } = self.next;
        let taken = length.min(most as u64);
        (self.next.address, self.next.length) = (address.wrapping_add(taken), length - taken);
        if taken == length {
            self.next = self.later.next().unwrap_or_default();
        }
        (path, RemoteAddress { address, key }, taken as usize)
    }
}

/// Names a read until its token comes back.
pub(crate) type ReadKey = usize;

pub(super) struct Reading {
    pub rendezvous: Rendezvous,
    pub target: Buffer,
    pub token: Token,
    fragment_size: usize,
    /// The bytes whose fragments have been started, and those fragments that have yet to end.
    started: usize,
    in_flight: usize,
    /// The offset from which the payload must come in frames.
    pub unreadable_from: Option<usize>,
}

pub(super) struct Fragment {
    read: ReadKey,
    offset: usize,
    path: Path,
    source: RemoteAddress,
}

impl Active {
    /// Ends a rendezvous without reading. A `reason` of 0 tells the sender that its payload has been taken.
    pub(crate) fn finish(&mut self, rendezvous: Rendezvous, reason: u32) {
        self.answer(rendezvous.sender, kind::FINISHED, Answer { reason, ..Answer::default() });
    }

    fn answer(&mut self, Sender { peer, life, ticket }: Sender, kind: u8, answer: Answer) {
        if self.connections.life(peer) == life {
            let answer = Answer { ticket, ..answer };
            self.enqueue(
                peer,
                Outgoing::new(HandlerId(0), Step::Frame(kind), answer.as_bytes(), Buffer::empty(), None),
            );
        }
    }

    /// Fills `target` from the start of a payload, which is no shorter. `token` comes back once it is there.
    /// It starts at the next poll, so that the caller copies nothing.
    pub(crate) fn read(
        &mut self,
        rendezvous: Rendezvous,
        target: Buffer,
        fragment_size: usize,
        token: Token,
    ) -> ReadKey {
        let (peer, sender) = (rendezvous.peer(), rendezvous.sender);
        let is_current = self.connections.life(peer) == sender.life;
        let unreadable_from = (rendezvous.sources.is_none() || !is_worth_reading(&target)).then_some(0);
        let is_readable = unreadable_from.is_none() && !target.is_empty();
        let key = self.reads.insert(Reading {
            rendezvous,
            target,
            token,
            fragment_size,
            started: 0,
            in_flight: 0,
            unreadable_from,
        });
        if !is_current {
            self.end_read(key, Outcome::Lost);
        } else if is_readable {
            self.traffic(peer).reads.push_back(key);
            self.note_readable(peer);
        } else if self.catch_push(sender, key) {
            self.answer(sender, kind::FINISHED, Answer::default());
        } else {
            self.conclude(key);
        }
        key
    }

    /// Whether the read that has this token still goes on, and no fragment of it is being written.
    pub(crate) fn can_redirect(&self, key: ReadKey, token: Token) -> bool {
        self.reads.get(key).is_some_and(|read| read.token == token && read.in_flight == 0)
    }

    /// Has the rest of such a read land in `target`, after copying there what has come.
    pub(crate) fn redirect(&mut self, key: ReadKey, target: &Buffer) {
        let read = &mut self.reads[key];
        let has_come = if read.unreadable_from.is_some() { target.len() } else { read.started };
        target.copy_range(0, &std::mem::replace(&mut read.target, target.clone()), 0, has_come);
    }

    fn note_readable(&mut self, peer: Peer) {
        if !self.readable.contains(&peer) {
            self.readable.push(peer);
        }
        self.connections.mark_pending();
    }

    /// Fills the pipeline from each peer, and says whether there was anything to start.
    pub(super) fn start_fragments(&mut self) -> bool {
        let has_any = !self.readable.is_empty();
        while let Some(peer) = self.readable.pop() {
            while self.start_fragment(peer).is_some() {}
        }
        has_any
    }

    fn start_fragment(&mut self, peer: Peer) -> Option<()> {
        self.connections.link(peer)?;
        let traffic = &mut self.traffic[peer.0 as usize];
        let &key = traffic.reads.front()?;
        let read = &mut self.reads[key];
        let sources = read.rendezvous.sources.as_mut()?;
        if traffic.fragments >= sources.width * MOST_FRAGMENTS
            || traffic.bytes_in_flight >= sources.width * PIPELINE * read.fragment_size
        {
            return None;
        }
        let (offset, block_start) = (read.started, read.started / read.fragment_size * read.fragment_size);
        let block = read.target.part(block_start, read.fragment_size.min(read.target.len() - block_start));
        let (piece, skipped) = block.piece_at(offset - block_start);
        let (path, source, length) = sources.take(piece.len() - skipped);
        (read.started, read.in_flight) = (offset + length, read.in_flight + 1);
        (traffic.fragments, traffic.bytes_in_flight) =
            (traffic.fragments + 1, traffic.bytes_in_flight + length);
        if read.started == read.target.len() {
            traffic.reads.pop_front();
        }
        let (target, fragment) = (
            piece.part(skipped, length).into(),
            self.fragments.insert(Fragment { read: key, offset, path, source }),
        );
        let target = match self.connections.link_on(peer, path).and_then(|link| link.rail()) {
            Some(rail) => self.pin_target((peer, rail), fragment, target, piece),
            None => Some(target),
        };
        if let Some(target) = target {
            self.read_fragment(fragment, target);
        }
        Some(())
    }

    /// Hands a fragment to its link. Its target has been registered if it needs to be and can be.
    pub(super) fn read_fragment(&mut self, fragment: usize, target: Exposed) {
        let Fragment { read, path, source, .. } = self.fragments[fragment];
        let (peer, read) = (self.reads[read].rendezvous.peer(), Read { id: fragment as u32, source, target });
        match self.connections.link_on(peer, path) {
            Some(link) => self.connections.transports.read(link, read),
            None => self.connections.tell(ConnectionEvent::ReadEnded(read, false)),
        }
    }

    pub(super) fn on_fragment_ended(&mut self, Read { id, target, .. }: Read, has_come: bool) {
        let Fragment { read: key, offset, .. } = self.fragments.remove(id as usize);
        let read = &mut self.reads[key];
        let (peer, traffic) = (read.rendezvous.peer(), &mut self.traffic[read.rendezvous.peer().0 as usize]);
        read.in_flight -= 1;
        (traffic.fragments, traffic.bytes_in_flight) =
            (traffic.fragments - 1, traffic.bytes_in_flight - target.buffer.len());
        if !has_come {
            read.unreadable_from = Some(read.unreadable_from.map_or(offset, |earlier| earlier.min(offset)));
            read.started = read.target.len();
            traffic.reads.pop_front_if(|first| *first == key);
        }
        let (is_over, has_more) =
            (read.in_flight == 0 && read.started == read.target.len(), !traffic.reads.is_empty());
        self.unpin(target);
        if is_over {
            self.conclude(key);
        }
        if has_more {
            self.note_readable(peer);
        }
    }

    /// Nothing more of a payload can be read: it is finished, or its rest is asked for again.
    fn conclude(&mut self, key: ReadKey) {
        let read = &self.reads[key];
        let sender = read.rendezvous.sender;
        match read.unreadable_from.filter(|&offset| offset < read.target.len()) {
            Some(offset) => {
                let range = Answer {
                    offset: offset as u64,
                    length: (read.target.len() - offset) as u64,
                    ..Answer::default()
                };
                self.traffic(sender.peer).asked_again.push_back(key);
                self.answer(sender, kind::RESEND, range);
            }
            None => {
                self.end_read(key, Outcome::Done);
                self.answer(sender, kind::FINISHED, Answer::default());
            }
        }
    }

    pub(super) fn end_read(&mut self, key: ReadKey, outcome: Outcome) {
        let Reading { rendezvous, token, .. } = self.reads.remove(key);
        self.end(rendezvous.peer(), Some(token), outcome);
    }

    pub(super) fn fail_reads_from(&mut self, peer: Peer) {
        self.fragments.retain(|_, fragment| self.reads[fragment.read].rendezvous.peer() != peer);
        let keys = Vec::from_iter(
            self.reads.iter().filter(|(_, it)| it.rendezvous.peer() == peer).map(|(key, _)| key),
        );
        keys.into_iter().for_each(|key| self.end_read(key, Outcome::Lost));
    }
}
