//! Work that needs no CPU at the peer: RDMA writes, reads and atomics on its queue pair.
//!
//! - Work is handed to the adapter in the order in which it was [posted](Fabric::post), and ends
//!   in that order. Only [fenced](Work::fenced) work is sure to follow earlier reads and atomics.
//! - Posting never blocks and never fails at the call. Work waits while the connection comes up or
//!   the send queue is full. It may pass messages that wait for credits.
//! - Every [`Ticket`] gets an [outcome](Fabric::outcome), and that wakes the node's waiters.
//!
//! A peer that is reached through shared memory has no queue pair. Nor may this node have one to
//! itself, so [`Fabric::loopback`] names one that is always there.

use std::os::fd::BorrowedFd;

use portcullis_verbs::{Access, Atomics, Operation};

use super::links::Route;
use super::memory::Registered;
use super::peer::Stage;
use super::{Buffer, Fabric, Notice, Peer};
use crate::error::error;
use crate::{Error, Result};

/// This node's end of a piece of [`Work`].
#[derive(Clone, Copy)]
pub(crate) enum Local<'a> {
    /// Bytes to write, which are copied during the post: inline if they are few.
    Copied(&'a [u8]),
    /// An offset and a length in registered memory, which is kept until the work has ended.
    Registered(&'a Registered, usize, usize),
    /// A word that nobody reads, for an atomic whose result is not wanted.
    Discarded,
}

/// A write, a read or an atomic. One that is too long for the adapter is split.
#[derive(Clone, Copy)]
pub(crate) struct Work<'a> {
    pub operation: Operation,
    pub local: Local<'a>,
    /// Whether it waits for earlier reads and atomics, which it may otherwise overtake.
    pub fenced: bool,
}

/// Names work that was posted. It has ended only when all earlier work for its peer has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ticket {
    pub peer: Peer,
    /// How many of the peer's connections had ended by then.
    life: u32,
    /// How many requests its queue pair must retire, or [`EARLY`].
    number: u64,
}

/// The number of all work that was posted before its connection was up.
const EARLY: u64 = u64::MAX;

enum Kept {
    Copied(Box<[u8]>),
    Registered(Registered, usize, usize),
    Discarded,
}

/// What is known of the work for one peer.
#[derive(Default)]
pub(super) struct Ledger {
    life: u32,
    early: Vec<(Operation, Kept, bool)>,
    /// What [`EARLY`] stands for, once the connection is up.
    early_number: u64,
    /// Of the latest connection that ended: how far it got, whether early work did, and the cause.
    ended: Option<(u64, bool, Error)>,
}

impl Fabric {
    /// What the adapter's atomics are atomic against.
    pub(crate) fn atomics(&self) -> Atomics {
        self.rail().map_or(Atomics::None, |rail| rail.device.description().capabilities.atomics)
    }

    /// Registers a contiguous buffer under keys that open nothing else. Memory of another device
    /// may come with its dma-buf and its offset there.
    pub(crate) fn register(
        &self,
        buffer: &Buffer,
        access: Access,
        dma_buf: Option<(BorrowedFd<'_>, u64)>,
    ) -> Result<Registered> {
        let queues = self.links.queues.as_ref().ok_or_else(|| error!(Device, "no RDMA adapter is in use"))?;
        queues.registrar.register_alone(buffer, access, dma_buf)
    }

    /// Registers a buffer for this node's own work. `None` means that it must be copied instead.
    pub(crate) fn pin(&self, buffer: &Buffer) -> Option<Registered> {
        self.links.queues.as_ref()?.registrar.pin_for_work(buffer)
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
    #[inline]
    pub(crate) fn post(&mut self, peer: Peer, work: Work<'_>) -> Ticket {
        let (state, links) = (&self.peers[peer], &mut self.links);
        let (Stage::Up, Some(Route::Queued(index)), Some(queues)) =
            (&state.stage, state.route, &mut links.queues)
        else {
            return self.post_unconnected(peer, work);
        };
        let number = queues.work(index, work, links.holding, &mut links.happenings);
        Ticket { peer, life: state.ledger.life, number }
    }

    #[cold]
    fn post_unconnected(&mut self, peer: Peer, work: Work<'_>) -> Ticket {
        let life = self.peers[peer].ledger.life;
        let reachable = self.reach(peer);
        let state = &mut self.peers[peer];
        match (&state.stage, state.route) {
            (Stage::Up, Some(Route::Queued(_))) => return self.post(peer, work),
            (Stage::Up, _) => self.lose(peer, "it has no queue pair for one-sided work"),
            (Stage::Lost(loss), _) if !reachable => {
                state.ledger.ended.get_or_insert_with(|| (0, false, loss.error.clone()));
                return Ticket { peer, life: state.ledger.life.wrapping_sub(1), number: EARLY - 1 };
            }
            _ => {
                let kept = match work.local {
                    Local::Copied(bytes) => Kept::Copied(bytes.into()),
                    Local::Registered(memory, offset, length) => {
                        Kept::Registered(memory.clone(), offset, length)
                    }
                    Local::Discarded => Kept::Discarded,
                };
                state.ledger.early.push((work.operation, kept, work.fenced));
            }
        }
        let is_doomed = !matches!(self.peers[peer].stage, Stage::Dialling { .. } | Stage::Joining);
        Ticket { peer, life, number: EARLY - u64::from(is_doomed) }
    }

    /// Whether more work for a peer would find a slot and a buffer. Callers that can wait should
    /// do so until it is true, for the queue of work has no other bound.
    #[inline]
    pub(crate) fn has_room(&mut self, peer: Peer) -> bool {
        let state = &self.peers[peer];
        match (&state.stage, state.route, &mut self.links.queues) {
            (Stage::Up, Some(Route::Queued(index)), Some(queues)) => queues.has_room(index),
            _ => state.ledger.early.len() < 16,
        }
    }

    /// How the work ended, once it has.
    #[inline]
    pub(crate) fn outcome(&self, ticket: Ticket) -> Option<Result<()>> {
        let state = &self.peers[ticket.peer];
        if ticket.life != state.ledger.life {
            return Some(state.ledger.past_outcome(ticket));
        }
        let (Stage::Up, Some(Route::Queued(index)), Some(queues)) =
            (&state.stage, state.route, &self.links.queues)
        else {
            return None;
        };
        let number = if ticket.number == EARLY { state.ledger.early_number } else { ticket.number };
        (queues.retired(index) >= number).then_some(Ok(()))
    }

    /// Posts the work that waited for a connection, which is now up.
    pub(super) fn post_early_work(&mut self, peer: Peer) {
        for (operation, kept, fenced) in std::mem::take(&mut self.peers[peer].ledger.early) {
            let local = match &kept {
                Kept::Copied(bytes) => Local::Copied(bytes),
                Kept::Registered(memory, offset, length) => Local::Registered(memory, *offset, *length),
                Kept::Discarded => Local::Discarded,
            };
            self.peers[peer].ledger.early_number = self.post(peer, Work { operation, local, fenced }).number;
        }
    }

    /// Fails the work that a peer's connection has not finished, before its link is removed.
    pub(super) fn close_ledger(&mut self, peer: Peer, cause: &Error) {
        let state = &mut self.peers[peer];
        let retired = match (state.route, &self.links.queues) {
            (Some(Route::Queued(index)), Some(queues)) => queues.retired(index),
            _ => 0,
        };
        let early_is_done = state.ledger.early.is_empty() && retired >= state.ledger.early_number;
        let ended = Some((retired, early_is_done, cause.clone()));
        state.ledger = Ledger { life: state.ledger.life.wrapping_add(1), ended, ..Ledger::default() };
    }

    /// Lets waiters know that some work has ended.
    pub(super) fn announce_work(&mut self) {
        self.advance_flushes();
        self.notices.push_back(Notice::Worked);
    }
}

impl Ledger {
    #[cold]
    fn past_outcome(&self, ticket: Ticket) -> Result<()> {
        let (retired, early_is_done, cause) = self.ended.as_ref().expect("a life ends with its cause");
        let is_done = if ticket.number == EARLY { *early_is_done } else { ticket.number <= *retired };
        if is_done && ticket.life.wrapping_add(1) == self.life { Ok(()) } else { Err(cause.clone()) }
    }
}
