//! Work that needs no CPU at the peer: RDMA writes, reads and atomics on its queue pair.
//!
//! - Work is handed to the adapter in the order in which it was [posted](Connections::post), and ends
//!   in that order. Only [fenced](Work::fenced) work is sure to follow earlier reads and atomics.
//! - Posting never blocks and never fails at the call. Work waits while the connection comes up or
//!   the send queue is full. It may pass messages that wait for credits.
//! - Every [`Ticket`] gets an [outcome](Connections::outcome), and that wakes the node's waiters.
//!
//! A peer that is reached through shared memory has no queue pair. Nor may this node have one to
//! itself, so [`Connections::loopback`] names one that is always there.

use portcullis_verbs::{Atomics, Operation};

use super::peer::Stage;
use super::{Connections, Peer};
use crate::memory::Registered;
use crate::transport::rc::{Local, ResultWord, Work};
use crate::{Error, Result};

/// Names work that was posted. It has ended only when all earlier work for its peer has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ticket {
    pub peer: Peer,
    /// How many of the peer's connections had ended by then.
    life: u32,
    /// How many requests its queue pair must retire, or [`EARLY`].
    number: u64,
}

/// The number of all work that was posted while its link was being made or mended.
const EARLY: u64 = u64::MAX;

enum Kept {
    Copied(Box<[u8]>),
    Registered(Registered, usize, usize),
    Result(Option<ResultWord>),
}

/// What is known of the work for one peer.
#[derive(Default)]
pub(super) struct Ledger {
    early: Vec<(Operation, Kept, bool)>,
    /// What [`EARLY`] stands for, once the connection is up.
    early_number: Option<u64>,
    /// Of the latest connection that ended: how far it got, whether early work did, and the cause.
    ended: Option<(u64, bool, Error)>,
}

impl Connections {
    /// What the adapter's atomics are atomic against.
    pub(crate) fn atomics(&self) -> Atomics {
        self.rail().map_or(Atomics::None, |rail| rail.device.description().capabilities.atomics)
    }

    /// A peer that is this node itself, reached through the adapter.
    pub(crate) fn loopback(&mut self) -> Peer {
        if self.neighbourhood.is_none() {
            return self.peer(self.id());
        }
        let loopback = self.loopback.unwrap_or_else(|| self.add_peer(self.id()));
        *self.loopback.insert(loopback)
    }

    /// Starts `work`. Panics if it is outside its registered memory.
    #[inline(always)]
    pub(crate) fn post(&mut self, peer: Peer, work: Work<'_>) -> Ticket {
        let state = &self.peers[peer];
        match self.transports.queue_pair_mut(state.link).filter(|_| matches!(state.stage, Stage::Up)) {
            Some((rc, index, events)) => {
                Ticket { peer, life: state.life, number: rc.work(index, work, events) }
            }
            None => self.post_unconnected(peer, work.moved()),
        }
    }

    #[inline(never)]
    fn post_connected(&mut self, peer: Peer, work: Work<'_>) -> Ticket {
        self.post(peer, work)
    }

    #[cold]
    fn post_unconnected(&mut self, peer: Peer, work: Work<'_>) -> Ticket {
        let life = self.life(peer);
        let reachable = self.reach(peer);
        let state = &mut self.peers[peer];
        match (&state.stage, self.transports.queue_pair(state.link)) {
            (Stage::Up, Some(_)) => return self.post_connected(peer, work),
            (Stage::Up, None) => self.lose(peer, "it has no queue pair for one-sided work"),
            (Stage::Lost(loss), _) if !reachable => {
                state.ledger.ended.get_or_insert_with(|| (0, false, loss.error.clone()));
                return Ticket { peer, life: state.life.wrapping_sub(1), number: EARLY - 1 };
            }
            _ => {
                let kept = match work.local {
                    Local::Copied(bytes) => Kept::Copied(bytes.into()),
                    Local::Registered(memory, offset, length) => {
                        Kept::Registered(memory.clone(), offset, length)
                    }
                    Local::Result(word) => Kept::Result(word.cloned()),
                };
                state.ledger.early.push((work.operation, kept, work.fenced));
                state.ledger.early_number = None;
            }
        }
        let is_doomed =
            !matches!(self.peers[peer].stage, Stage::Dialling { .. } | Stage::Joining | Stage::Mending);
        Ticket { peer, life, number: EARLY - u64::from(is_doomed) }
    }

    /// Whether more work for a peer would find a slot and a buffer. Callers that can wait should
    /// do so until it is true, for the queue of work has no other bound.
    #[inline]
    pub(crate) fn has_room(&mut self, peer: Peer) -> bool {
        let state = &self.peers[peer];
        match self.transports.queue_pair_mut(state.link).filter(|_| matches!(state.stage, Stage::Up)) {
            Some((rc, index, _)) => rc.has_room(index),
            None => state.ledger.early.len() < 16,
        }
    }

    /// Lends a registered word for an atomic's result, unless all are lent.
    #[inline(always)]
    pub(crate) fn lend_word(&mut self) -> Option<ResultWord> {
        self.transports.rdma_mut()?.lend_word()
    }

    /// Takes a word back once its atomic has ended, and returns what it holds.
    #[inline(always)]
    pub(crate) fn return_word(&mut self, word: ResultWord) -> u64 {
        let Some(rc) = self.transports.rdma_mut() else { return 0 };
        rc.return_word(word)
    }

    /// How the work ended, once it has.
    #[inline]
    pub(crate) fn outcome(&self, ticket: Ticket) -> Option<Result<()>> {
        let state = &self.peers[ticket.peer];
        if ticket.life != state.life {
            return Some(state.ledger.past_outcome(ticket, state.life));
        }
        let (rc, index) = self.transports.queue_pair(state.link)?;
        let number = if ticket.number == EARLY { state.ledger.early_number? } else { ticket.number };
        (rc.retired(index) >= number).then_some(Ok(()))
    }

    /// Posts the work that waited for a connection, which is now up.
    pub(super) fn post_early_work(&mut self, peer: Peer) {
        for (operation, kept, fenced) in std::mem::take(&mut self.peers[peer].ledger.early) {
            let local = match &kept {
                Kept::Copied(bytes) => Local::Copied(bytes),
                Kept::Registered(memory, offset, length) => Local::Registered(memory, *offset, *length),
                Kept::Result(word) => Local::Result(word.as_ref()),
            };
            self.peers[peer].ledger.early_number =
                Some(self.post_connected(peer, Work { operation, local, fenced }).number);
        }
    }

    /// Fails the work that a peer's connection has not finished, before its link is removed.
    pub(super) fn close_ledger(&mut self, peer: Peer, cause: &Error) {
        let state = &mut self.peers[peer];
        let retired = self.transports.queue_pair(state.link).map_or(0, |(rc, index)| rc.retired(index));
        let early_is_done = state.ledger.early_number.is_some_and(|number| retired >= number);
        state.ledger = Ledger { ended: Some((retired, early_is_done, cause.clone())), ..Ledger::default() };
    }
}

impl Ledger {
    pub(super) fn has_early_work(&self) -> bool {
        !self.early.is_empty()
    }

    #[cold]
    fn past_outcome(&self, ticket: Ticket, life: u32) -> Result<()> {
        let (retired, early_is_done, cause) = self.ended.as_ref().expect("a life ends with its cause");
        let is_done = if ticket.number == EARLY { *early_is_done } else { ticket.number <= *retired };
        if is_done && ticket.life.wrapping_add(1) == life { Ok(()) } else { Err(cause.clone()) }
    }
}
