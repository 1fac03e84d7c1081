//! Long puts and gets that go straight from and to the caller's slice. This is the only `unsafe` of windows.
//!
//! The adapter must be done with a slice when its call returns, and only ending the connection recalls its work.
//! A time-out should not do that, so a window that has one copies instead.

#![allow(unsafe_code)]

use portcullis_verbs::{Operation, RemoteAddress};

use super::Window;
use super::software::Task;
use super::transfer::{Busy, Place};
use crate::transport::rc::{Local, Work};
use crate::{Buffer, Rank, Result};

impl Window {
    /// Writes `bytes` from where they lie, and waits for that. `None` means that they must be copied.
    pub(super) fn write_in_place(&self, place: Place, bytes: &[u8]) -> Option<Result<()>> {
        // SAFETY: a write only reads it, and has ended when the call below returns.
        self.work_in_place(
            place,
            &unsafe { Buffer::from_raw_parts(bytes.as_ptr().cast_mut(), bytes.len()) },
            (Operation::Write, Task::Put),
        )
    }

    /// Likewise for a read.
    pub(super) fn read_in_place(&self, place: Place, bytes: &mut [u8]) -> Option<Result<()>> {
        // SAFETY: it is borrowed until the call below returns, and the read has ended by then.
        self.work_in_place(
            place,
            &unsafe { Buffer::from_raw_parts(bytes.as_mut_ptr(), bytes.len()) },
            (Operation::Read, Task::Get),
        )
    }

    fn work_in_place(
        &self,
        place: Place,
        memory: &Buffer,
        (operation, task): (fn(RemoteAddress) -> Operation, Task<'_>),
    ) -> Option<Result<()>> {
        let started = if !self.is_registered || self.timeout.is_some() {
            return None;
        } else if self.should_stripe(place.target, memory.len()) {
            self.send_software_rma(place, memory, task)
        } else {
            let operation = operation(self.members.remote(place.target, place.part, place.offset));
            let local = Local::Registered(&self.pin(memory)?, 0, memory.len());
            self.send_work(place.target, Work { operation, local, fenced: false })
        };
        Some(started.and_then(|()| self.drain(place.target)).inspect_err(|_| self.recall_work(place.target)))
    }

    /// Ends the connections that may still touch a caller's slice.
    #[cold]
    fn recall_work(&self, target: Rank) {
        self.with(|context| {
            let Some(&Busy { ticket, software_rmas, .. }) = context.state.busy.get(&target) else { return };
            let served_by = (software_rmas > 0).then(|| context.peer(target));
            let connections = context.portals.connections();
            let posted_to = ticket.filter(|&ticket| connections.outcome(ticket).is_none()).map(|it| it.peer);
            for peer in posted_to.into_iter().chain(served_by) {
                connections.lose(peer, "a put or a get was in transit when our wait for it was aborted");
            }
        });
    }
}
