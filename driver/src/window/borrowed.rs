//! Long puts and gets that go straight from and to the caller's slice. This is the only `unsafe` of windows.
//!
//! The adapter must be done with a slice when its call returns, and only ending the connection recalls its work.
//! A time-out should not do that, so a window that has one copies instead.

#![allow(unsafe_code)]

use portcullis_verbs::{Operation, RemoteAddress};

use super::Window;
use super::transfer::Place;
use crate::transport::rc::{Local, Work};
use crate::{Buffer, Result};

impl Window {
    /// Writes `bytes` from where they lie, and waits for that. `None` means that they must be copied.
    pub(super) fn write_in_place(&self, place: Place, bytes: &[u8]) -> Option<Result<()>> {
        // SAFETY: a write only reads it, and has ended when the call below returns.
        self.work_in_place(
            place,
            &unsafe { Buffer::from_raw_parts(bytes.as_ptr().cast_mut(), bytes.len()) },
            Operation::Write,
        )
    }

    /// Likewise for a read.
    pub(super) fn read_in_place(&self, place: Place, bytes: &mut [u8]) -> Option<Result<()>> {
        // SAFETY: it is borrowed until the call below returns, and the read has ended by then.
        self.work_in_place(
            place,
            &unsafe { Buffer::from_raw_parts(bytes.as_mut_ptr(), bytes.len()) },
            Operation::Read,
        )
    }

    fn work_in_place(
        &self,
        place: Place,
        memory: &Buffer,
        operation: fn(RemoteAddress) -> Operation,
    ) -> Option<Result<()>> {
        let pinned = self.pin(Some(memory).filter(|_| self.is_registered && self.timeout.is_none())?)?;
        let operation = operation(self.members.remote(place.target, place.part, place.offset));
        let work = Work { operation, local: Local::Registered(&pinned, 0, memory.len()), fenced: false };
        Some(self.send_work(place.target, work).and_then(|()| self.drain(place.target)).inspect_err(|_| {
            self.with(|context| {
                let ticket = context.state.busy.get(&place.target).and_then(|busy| busy.ticket);
                let connections = context.portals.connections();
                if let Some(ticket) = ticket.filter(|&ticket| connections.outcome(ticket).is_none()) {
                    connections
                        .lose(ticket.peer, "a put or a get was in transit when our wait for it was aborted");
                }
            });
        }))
    }
}
