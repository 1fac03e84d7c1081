//! The two ends of a channel, as their users see them.
//!
//! Any call may fail with [`PeerFailed`](crate::ErrorKind::PeerFailed) once the other end has closed
//! or died. Requests that had ended by then keep their results.

use super::memory::Purpose;
use super::{Endpoint, Id, MAX_PARTS, Memory, Placement, Span};
use crate::error::error;
use crate::{Buffer, Error, Result};

/// A send, a receive or a flush, until a test finds that it has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request(pub(super) u16);

impl Request {
    /// Its place among its channel's requests, below the most that can be in flight.
    pub fn index(self) -> usize {
        self.0.into()
    }

    /// The request that has this [`index`](Self::index).
    pub fn at(index: u16) -> Self {
        Self(index)
    }
}

pub(super) fn no_such_request() -> Error {
    error!(StaleHandle, "the request has ended already")
}

/// The end that sends. Dropping it waits until its writes have ended.
pub struct Sender {
    pub(super) endpoint: Endpoint,
    pub(super) id: Id,
}

impl Sender {
    /// Registers memory to send from.
    ///
    /// # Errors
    ///
    /// If the adapter or the memlock limit refuses it.
    pub fn register(&self, buffer: &Buffer, placement: Placement<'_>) -> Result<Memory> {
        Memory::new(&self.endpoint, Purpose::Sending, buffer, placement)
    }

    /// Starts a send, if the oldest receive has an open part with this tag, and fewer than
    /// [`MAX_SENDS`](super::MAX_SENDS) are in flight.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if it is larger than that part. Nothing
    /// is written, the receive fails too, and the channel goes on.
    pub fn send(&self, source: Span<'_>, tag: i32) -> Result<Option<Request>> {
        source.check(&self.endpoint, Purpose::Sending)?;
        let queue_pairs = self.endpoint.node().settings().queue_pairs;
        self.endpoint.poll(|switch, core| {
            let (sender, copies) = switch.sender_with_copies(self.id);
            sender.send((core, copies), source, tag, queue_pairs).transpose()
        })
    }

    /// A send's length, once it has ended.
    ///
    /// # Errors
    ///
    /// If it failed.
    pub fn test(&self, request: Request) -> Result<Option<usize>> {
        self.endpoint.poll(|switch, core| switch.sender(self.id).test(core, request))
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        self.endpoint.close(self.id);
    }
}

/// The end that receives. Dropping it waits for its flushes, and for the sender to stop writing.
pub struct Receiver {
    pub(super) endpoint: Endpoint,
    pub(super) id: Id,
}

impl Receiver {
    /// Registers memory to receive into.
    ///
    /// # Errors
    ///
    /// As for [`Sender::register`].
    pub fn register(&self, buffer: &Buffer, placement: Placement<'_>) -> Result<Memory> {
        Memory::new(&self.endpoint, Purpose::Receiving, buffer, placement)
    }

    /// Starts a receive of one send for each part and its tag, unless
    /// [`MAX_RECEIVES`](super::MAX_RECEIVES) requests are in flight.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) for no parts, or more than [`MAX_PARTS`].
    pub fn receive(&self, parts: &[(Span<'_>, i32)]) -> Result<Option<Request>> {
        if !(1..=MAX_PARTS).contains(&parts.len()) {
            return Err(error!(
                InvalidArgument,
                "a receive has 1 to {MAX_PARTS} buffers, not {}",
                parts.len()
            ));
        }
        parts.iter().try_for_each(|(span, _)| span.check(&self.endpoint, Purpose::Receiving))?;
        self.endpoint.try_with(|switch, core| switch.receiver(self.id).receive(core, parts))
    }

    /// Makes what has been received visible to the device, through the first span that is in its
    /// memory and not empty. Here `None` means that there is nothing to wait for.
    ///
    /// # Errors
    ///
    /// [`InUse`](crate::ErrorKind::InUse) if it takes a request, and the most are in flight.
    pub fn flush(&self, spans: &[Span<'_>]) -> Result<Option<Request>> {
        spans.iter().try_for_each(|span| span.check(&self.endpoint, Purpose::Receiving))?;
        let first = spans.iter().filter_map(Span::parts).find(|(memory, ..)| memory.needs_flush);
        let Some((memory, source, offset)) = first else { return Ok(None) };
        self.endpoint
            .try_with(|switch, core| switch.receiver(self.id).flush(core, memory.id, source, offset))
            .map(Some)
    }

    /// Once a request has ended, the length of each of its parts, stored in `lengths`. A flush has none.
    ///
    /// # Errors
    ///
    /// If it failed: [`InvalidArgument`](crate::ErrorKind::InvalidArgument) for a send that was too large.
    pub fn test<'a>(
        &self,
        request: Request,
        lengths: &'a mut [usize; MAX_PARTS],
    ) -> Result<Option<&'a [usize]>> {
        let count =
            self.endpoint.poll(|switch, core| switch.receiver(self.id).test(core, request, lengths))?;
        Ok(count.map(|count| &lengths[..count]))
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        self.endpoint.close(self.id);
    }
}
