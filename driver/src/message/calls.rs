//! The calls that send and receive.

use std::mem::ManuallyDrop;
use std::time::Duration;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::memory::sealed::{Lend, Seal};
use super::memory::{Borrowed, Held, Memory, Source, Tenure};
use super::receiving::Destination;
use super::sending::Manner;
use super::service::{Key, Messages};
use super::{Messenger, Request, Status, Tag};
#[cfg(doc)]
use crate::ErrorKind;
use crate::inspect::Topic;
use crate::portals::state::Portals;
use crate::{Buffer, Rank, Result};

/// A blocking send waits while more messages than this wait for room in its link.
const BACKLOG: usize = 16;

impl Messenger {
    /// Sends `values` to `target`, and returns once they may be changed. A short message usually
    /// leaves at once; a long one waits for its receive.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](ErrorKind::InvalidArgument) for a rank or a tag out of range;
    /// [`PeerFailed`](ErrorKind::PeerFailed); [`LimitReached`](ErrorKind::LimitReached) if unreceived
    /// messages leave the program no way on, and then this one is not sent.
    #[inline]
    pub fn send<T: IntoBytes + Immutable>(&self, values: &[T], target: Rank, tag: Tag) -> Result<()> {
        let ((target, bits), mut memory) = (self.address(target, tag)?, Borrowed::source(values));
        if self.try_send(target, bits, &mut memory)? {
            Ok(())
        } else {
            crate::hint::cold_path();
            self.send_slowly(memory, target, bits, false)
        }
    }

    /// As [`Self::send`], but returns only once a receive has matched the message.
    ///
    /// # Errors
    ///
    /// As for [`Self::send`].
    pub fn send_synchronous<T: IntoBytes + Immutable>(
        &self,
        values: &[T],
        target: Rank,
        tag: Tag,
    ) -> Result<()> {
        let (target, bits) = self.address(target, tag)?;
        self.send_slowly(Borrowed::source(values), target, bits, true)
    }

    /// Starts sending all of `memory` to `target`.
    ///
    /// It blocks only to bound the memory of sends whose requests were dropped: while more than eight
    /// hold more than 128 MiB, and some of them go to `target`.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](ErrorKind::InvalidArgument) for a rank or a tag out of range; those of a wait,
    /// if it blocks. Other errors come from the request.
    #[inline(always)]
    pub fn start_send<M: Source>(&self, memory: M, target: Rank, tag: Tag) -> Result<Request<'_, M>> {
        self.start_sending(memory, target, tag)
    }

    #[inline(always)]
    pub(super) fn start_sending<M: Held>(
        &self,
        mut memory: M,
        target: Rank,
        tag: Tag,
    ) -> Result<Request<'_, M>> {
        let (target, bits) = self.address(target, tag)?;
        if self.try_send(target, bits, &mut memory)? {
            let status = Status { source: self.rank(), tag, length: memory.byte_length() };
            return Ok(Request::sent(self, memory, status));
        }
        self.throttle(target)?;
        let started = self.queue(
            target,
            (bits, Manner { is_synchronous: false, is_blocking: false }),
            memory.view(Seal(())),
        );
        Ok(Request::sending(self, memory, started))
    }

    /// As [`Self::start_send`], but the request ends only once a receive has matched the message.
    ///
    /// # Errors
    ///
    /// As for [`Self::start_send`].
    pub fn start_send_synchronous<M: Source>(
        &self,
        mut memory: M,
        target: Rank,
        tag: Tag,
    ) -> Result<Request<'_, M>> {
        let (target, bits) = self.address(target, tag)?;
        self.throttle(target)?;
        let started = self.queue(
            target,
            (bits, Manner { is_synchronous: true, is_blocking: false }),
            memory.view(Seal(())),
        );
        Ok(Request::sending(self, memory, started))
    }

    /// Receives the oldest message that matches `source` and `tag` into the start of `values`.
    /// Either may be a wildcard: [`ANY_SOURCE`](super::ANY_SOURCE) or [`ANY_TAG`](super::ANY_TAG).
    ///
    /// # Errors
    ///
    /// [`Truncated`](ErrorKind::Truncated) if the message is longer than `values`, which then hold its
    /// start, while [`Error::status`](crate::Error::status) has its length. Otherwise as for [`Self::send`].
    #[inline]
    pub fn receive<T: FromBytes + IntoBytes>(
        &self,
        values: &mut [T],
        source: impl Into<Option<Rank>>,
        tag: impl Into<Option<Tag>>,
    ) -> Result<Status> {
        self.start_receive(Borrowed::target(values), source, tag)?.wait_or_cancel(None)
    }

    /// As [`Self::receive`], but gives up if no message has matched within `timeout`.
    ///
    /// # Errors
    ///
    /// [`TimedOut`](ErrorKind::TimedOut), and then no message is taken. Otherwise as for [`Self::receive`].
    pub fn receive_timeout<T: FromBytes + IntoBytes>(
        &self,
        values: &mut [T],
        source: impl Into<Option<Rank>>,
        tag: impl Into<Option<Tag>>,
        timeout: impl Into<Option<Duration>>,
    ) -> Result<Status> {
        self.start_receive(Borrowed::target(values), source, tag)?.wait_or_cancel(timeout.into())
    }

    /// Starts receiving into the start of `memory`. It never blocks.
    ///
    /// # Errors
    ///
    /// As for [`Self::start_send`].
    #[inline(always)]
    pub fn start_receive<M: Memory>(
        &self,
        memory: M,
        source: impl Into<Option<Rank>>,
        tag: impl Into<Option<Tag>>,
    ) -> Result<Request<'_, M>> {
        self.start_receiving(memory, source.into(), tag.into())
    }

    #[inline(always)]
    pub(super) fn start_receiving<M: Held>(
        &self,
        mut memory: M,
        source: Option<Rank>,
        tag: Option<Tag>,
    ) -> Result<Request<'_, M>> {
        let pattern = self.pattern(source, tag)?;
        let into = Destination { buffer: memory.view(Seal(())), may_return: M::TENURE != Tenure::Borrowed };
        let started = self.try_serve(
            #[inline(always)]
            move |messages, portals| messages.receive(portals, pattern, into),
        );
        Ok(Request::receiving(self, memory, started.flatten()))
    }

    #[inline(always)]
    fn try_send(&self, target: u32, bits: u64, memory: &mut impl Held) -> Result<bool> {
        let Some(view) = memory.short_view(Seal(())).map(ManuallyDrop::new) else { return Ok(false) };
        let mut worker = self.node().runner().enter()?;
        let (messages, mut portals) = worker.service_and_portals::<Messages>();
        if messages.try_send(&mut portals, target, bits, &view) {
            return Ok(true);
        }
        worker.leave_out_of_line();
        Ok(false)
    }

    #[inline(never)]
    fn throttle(&self, target: u32) -> Result<()> {
        if !self.try_serve(|messages, _| messages.is_throttled(target))? {
            return Ok(());
        }
        self.serve(|messages, portals| {
            messages.pair(target).waiters += 1;
            messages.look_round_soon(portals);
        });
        let topic = || Topic::Other("sends whose requests were dropped to end, before it starts another");
        let waited =
            self.wait_until(None, topic, |messages, _| (!messages.is_throttled(target)).then_some(()));
        self.serve(|messages, _| messages.pair(target).waiters -= 1);
        waited.map(drop)
    }

    #[inline(never)]
    fn queue(&self, target: u32, bits: (u64, Manner), buffer: Buffer) -> Result<Key> {
        let mut worker = self.node().runner().enter()?;
        // A program that only sends would never see the credit and the room that have come back.
        if worker.serve(|messages: &mut Messages, _| buffer.len() <= messages.longest_eager) {
            worker.poll();
        }
        worker.serve(|messages: &mut Messages, portals| messages.send(portals, target, bits, buffer))
    }

    #[inline(never)]
    fn send_slowly(
        &self,
        mut memory: Borrowed<'_>,
        target: u32,
        bits: u64,
        is_synchronous: bool,
    ) -> Result<()> {
        let started =
            self.queue(target, (bits, Manner { is_synchronous, is_blocking: true }), memory.view(Seal(())));
        Request::sending(self, memory, started).wait_or_cancel(None)?;
        let has_room = |messages: &mut Messages, portals: &mut Portals<'_>| {
            (portals.core.active.backlog(messages.lanes[target as usize].peer) <= BACKLOG).then_some(())
        };
        let topic = || Topic::Other("room in the link to the rank that it sends to");
        self.node().runner().wait_on(topic, None, |worker| worker.serve(has_room)).map(drop)
    }
}
