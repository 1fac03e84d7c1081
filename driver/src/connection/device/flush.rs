//! The read that flushes: one byte, over the loopback queue pair, so that it crosses the adapter
//! whatever carried the data. Flushes wait while that queue is busy, and go out and end in order.

use std::collections::VecDeque;

use portcullis_verbs::{Access, Operation};

use crate::connection::{Connections, Peer, Ticket};
use crate::memory::Registered;
use crate::transport::rc::{Local, Work};
use crate::{Buffer, Error, Result};

/// Names a flush: how many were started before it.
#[derive(Clone, Copy)]
pub(crate) struct FlushTicket(u64);

#[derive(Default)]
pub(crate) struct Flushes {
    /// The loopback peer, and where the byte goes.
    path: Option<(Peer, Registered)>,
    ended: u64,
    /// Those that the adapter has. Each keeps its source's key alive.
    posted: VecDeque<(Ticket, Registered)>,
    /// Those that wait for room, each with the offset to read.
    pending: VecDeque<(Registered, usize)>,
    /// The first that failed. The queue pair is gone then, so all later ones fail too.
    failure: Option<(u64, Error)>,
}

impl Connections {
    /// Makes the queue pair and the registration that flushes need, unless they exist.
    pub(crate) fn prepare_flushes(&mut self) -> Result<()> {
        if self.flushes.path.is_none() {
            let registrar = &self
                .adapter()
                .ok_or_else(|| crate::error::error!(Device, "no RDMA adapter is in use"))?
                .registrar;
            let sink = registrar.register_alone(&Buffer::scratch(1), Access::LOCAL_WRITE, None)?;
            let loopback = self.loopback();
            self.reach(loopback);
            self.failure(loopback).map_or(Ok(()), Err)?;
            self.flushes.path = Some((loopback, sink));
        }
        Ok(())
    }

    /// Starts a flush that reads the byte at `offset` of `source`, which must allow remote reads.
    pub(crate) fn start_flush(&mut self, source: &Registered, offset: usize) -> Result<FlushTicket> {
        source.buffer().check(offset, 1)?;
        self.prepare_flushes()?;
        let Flushes { ended, posted, pending, .. } = &mut self.flushes;
        let ticket = FlushTicket(*ended + (posted.len() + pending.len()) as u64);
        pending.push_back((source.clone(), offset));
        self.advance_flushes();
        Ok(ticket)
    }

    /// How a flush ended, once it has.
    pub(crate) fn flush_outcome(&mut self, FlushTicket(number): FlushTicket) -> Option<Result<()>> {
        self.advance_flushes();
        let failure = self.flushes.failure.as_ref().filter(|(first, _)| *first <= number);
        (number < self.flushes.ended).then(|| failure.map_or(Ok(()), |(_, cause)| Err(cause.clone())))
    }

    /// Posts the flushes that there is room for, and retires those that have ended.
    #[inline]
    pub(crate) fn advance_flushes(&mut self) {
        if !self.flushes.pending.is_empty() {
            self.post_flushes();
        }
        while let Some(outcome) = self.flushes.posted.front().and_then(|(ticket, _)| self.outcome(*ticket)) {
            if let Err(cause) = outcome {
                self.flushes.failure.get_or_insert((self.flushes.ended, cause));
            }
            self.flushes.posted.pop_front();
            self.flushes.ended += 1;
        }
    }

    fn post_flushes(&mut self) {
        let Some((loopback, sink)) = self.flushes.path.take() else { return };
        while self.has_room(loopback)
            && let Some((source, offset)) = self.flushes.pending.pop_front()
        {
            let (operation, local) = (Operation::Read(source.remote(offset)), Local::Registered(&sink, 0, 1));
            let ticket = self.post(loopback, Work { operation, local, fenced: false });
            self.flushes.posted.push_back((ticket, source));
        }
        self.flushes.path = Some((loopback, sink));
        if !self.flushes.pending.is_empty() {
            self.mark_pending();
        }
    }
}
