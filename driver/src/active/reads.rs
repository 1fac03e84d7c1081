//! The receiver's side of a rendezvous: reading the payload, in fragments.
//!
//! A fragment is registered, read and deregistered by itself, so a payload of any length fits the memlock
//! limit, and one fragment is registered while another moves. If one cannot be read (ptrace rules, the
//! limit, an I/O vector), the sender is asked to send the rest in frames.

use portcullis_verbs::{Access, RemoteAddress};
use zerocopy::IntoBytes;

use super::frame::{Answer, kind};
use super::pinning::Purpose;
use super::sending::{Outgoing, Step};
use super::{Active, HandlerId, Outcome, Token};
use crate::Buffer;
use crate::connection::Peer;
use crate::memory::Exposed;
use crate::transport::Read;

/// The usual length of a fragment.
pub(crate) const FRAGMENT: usize = 2 << 20;

/// How many whole fragments may be in flight from one peer, and how many short ones.
const PIPELINE: usize = 4;
const MOST_FRAGMENTS: usize = 64;

/// A payload that waits at its sender. It must be [read](Active::read) or [finished](Active::finish).
pub(crate) struct Rendezvous {
    pub peer: Peer,
    pub length: usize,
    /// The [life](crate::connection::Connections::life) of the connection that it came by.
    pub(super) life: u32,
    pub(super) ticket: u32,
    pub(super) source: Option<RemoteAddress>,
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
}

impl Active {
    /// Ends a rendezvous without reading. A `reason` of 0 tells the sender that its payload has been taken.
    pub(crate) fn finish(&mut self, rendezvous: Rendezvous, reason: u32) {
        self.answer(&rendezvous, kind::FINISHED, Answer { reason, ..Answer::default() });
    }

    fn answer(&mut self, &Rendezvous { peer, life, ticket, .. }: &Rendezvous, kind: u8, answer: Answer) {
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
        let (peer, is_current) = (rendezvous.peer, self.connections.life(rendezvous.peer) == rendezvous.life);
        let unreadable_from = (rendezvous.source.is_none() || target.contiguous().is_none()).then_some(0);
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
        let needs_registration = self.connections.traits(peer)?.needs_registration;
        let traffic = &mut self.traffic[peer.0 as usize];
        let &key = traffic.reads.front()?;
        let read = &mut self.reads[key];
        if traffic.fragments >= MOST_FRAGMENTS || traffic.bytes_in_flight >= PIPELINE * read.fragment_size {
            return None;
        }
        let (offset, length) = (read.started, read.fragment_size.min(read.target.len() - read.started));
        (read.started, read.in_flight) = (offset + length, read.in_flight + 1);
        (traffic.fragments, traffic.bytes_in_flight) =
            (traffic.fragments + 1, traffic.bytes_in_flight + length);
        if read.started == read.target.len() {
            traffic.reads.pop_front();
        }
        let (buffer, fragment) =
            (read.target.part(offset, length), self.fragments.insert(Fragment { read: key, offset }));
        let target = match needs_registration {
            true => self.pin(&buffer, Access::LOCAL_WRITE, (peer, Purpose::Fragment(fragment))),
            false => Some(Exposed { pinned: None, buffer }),
        };
        if let Some(target) = target {
            self.read_fragment(fragment, target);
        }
        Some(())
    }

    /// Hands a fragment to its link. Its target has been registered if it needs to be and can be.
    pub(super) fn read_fragment(&mut self, fragment: usize, target: Exposed) {
        let Fragment { read, offset } = self.fragments[fragment];
        let Rendezvous { peer, source, .. } = self.reads[read].rendezvous;
        if let (Some(link), Some(source)) = (self.connections.link(peer), source) {
            let source = RemoteAddress { address: source.address.wrapping_add(offset as u64), ..source };
            self.connections.transports.read(link, Read { id: fragment as u32, source, target });
        }
    }

    pub(super) fn on_fragment_ended(&mut self, Read { id, target, .. }: Read, has_come: bool) {
        let Fragment { read: key, offset } = self.fragments.remove(id as usize);
        let read = &mut self.reads[key];
        let (peer, traffic) = (read.rendezvous.peer, &mut self.traffic[read.rendezvous.peer.0 as usize]);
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
        let rendezvous = Rendezvous { ..read.rendezvous };
        match read.unreadable_from.filter(|&offset| offset < read.target.len()) {
            Some(offset) => {
                let range = Answer {
                    offset: offset as u64,
                    length: (read.target.len() - offset) as u64,
                    ..Answer::default()
                };
                self.traffic(rendezvous.peer).asked_again.push_back(key);
                self.answer(&rendezvous, kind::RESEND, range);
            }
            None => {
                self.end_read(key, Outcome::Done);
                self.finish(rendezvous, 0);
            }
        }
    }

    pub(super) fn end_read(&mut self, key: ReadKey, outcome: Outcome) {
        let Reading { rendezvous, token, .. } = self.reads.remove(key);
        self.end(rendezvous.peer, Some(token), outcome);
    }

    pub(super) fn fail_reads_from(&mut self, peer: Peer) {
        self.fragments.retain(|_, fragment| self.reads[fragment.read].rendezvous.peer != peer);
        let keys = Vec::from_iter(
            self.reads.iter().filter(|(_, it)| it.rendezvous.peer == peer).map(|(key, _)| key),
        );
        keys.into_iter().for_each(|key| self.end_read(key, Outcome::Lost));
    }
}
