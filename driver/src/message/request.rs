//! Operations in progress.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use super::dropping::{Dropped, note_failed_send};
use super::memory::sealed::Seal;
use super::memory::{Held, Tenure};
use super::operations::SENT;
use super::service::{Key, Messages, Summary};
use super::several::sealed::{Locked, Stage, Waited};
use super::sources::Death;
use super::{Messenger, Status, Tag};
use crate::error::error;
use crate::inspect::Topic;
use crate::node::Worker;
use crate::node::progress::Listing;
use crate::{Error, ErrorKind, Rank, Result};

/// A send or a receive that has been started. It owns its memory, and gives it back at the end.
///
/// It moves without being looked at. It can be tested, waited for, or awaited on any executor.
///
/// Dropping it loses nothing. A send goes on. A receive is cancelled; if it has matched a message, and no
/// test or wait has reported that, the message goes to the next receive in its turn. So a receive
/// may lose a `select!` or a time-out. If a long message is landing in a [`Buffer`](crate::Buffer), which
/// the program may still hold a clone of, dropping waits for the fragments that are being written.
///
/// # Panics
///
/// If it is polled or waited for after it has been awaited to its end, and so has given its memory back.
#[must_use = "dropping a receive cancels it, and dropping a send leaves its failure for closing to report"]
pub struct Request<'a, M: Held> {
    pub(super) messenger: &'a Messenger,
    /// `None` once it has been given back.
    memory: Option<M>,
    /// Or else [`ENDED`] or [`REPORTED`]. Plain words, unlike an enum, let a request move in registers.
    key: Key,
    status: Status,
    /// [`SENT`] for a send. For a receive, that of its message, or 0 until it has one.
    sequence: u64,
    failure: Option<Error>,
    listing: Option<Box<Listing<Worker>>>,
}

/// The request has the operation's outcome.
const ENDED: Key = Key::MAX - 1;
/// And the program has been told.
const REPORTED: Key = Key::MAX;

const NO_STATUS: Status = Status { source: Rank(0), tag: Tag(0), length: 0 };

#[cold]
fn truncated(source: Rank, tag: Tag, length: usize, room: usize) -> Error {
    error!(
        Truncated,
        "the message from rank {source} with tag {tag} has {length} bytes, but the receive holds {room}"
    )
    .with_detail(Status { source, tag, length })
}

impl<'a, M: Held> Request<'a, M> {
    const IS_LENT: bool = matches!(M::TENURE, Tenure::Scoped);

    /// Its key and its memory, unless it has ended.
    pub(super) fn pending_view(&mut self) -> Option<(Key, crate::Buffer)> {
        Some((self.key()?, self.memory.as_mut()?.view(Seal(()))))
    }

    #[inline(always)]
    pub(super) fn sent(messenger: &'a Messenger, memory: M, status: Status) -> Self {
        Self {
            messenger,
            memory: Some(memory),
            key: ENDED,
            status,
            sequence: SENT,
            failure: None,
            listing: None,
        }
    }

    #[inline(always)]
    pub(super) fn sending(messenger: &'a Messenger, memory: M, started: Result<Key>) -> Self {
        Self::new(messenger, memory, started, SENT)
    }

    #[inline(always)]
    pub(super) fn receiving(messenger: &'a Messenger, memory: M, started: Result<Key>) -> Self {
        Self::new(messenger, memory, started, 0)
    }

    #[inline(always)]
    fn new(messenger: &'a Messenger, memory: M, started: Result<Key>, sequence: u64) -> Self {
        let mut request = Self::sent(messenger, memory, NO_STATUS);
        request.sequence = sequence;
        match started {
            Ok(key) => request.key = key,
            Err(cause) => request.end(Err(cause)),
        }
        request
    }

    #[inline(always)]
    fn end(&mut self, outcome: Result<Summary>) {
        self.key = ENDED;
        let failure = match outcome {
            Ok(summary) => {
                let room = self.memory.as_ref().map_or(0, M::byte_length);
                (self.status, self.sequence) = (self.messenger.status(summary), summary.sequence);
                if summary.length <= room {
                    return;
                }
                truncated(self.status.source, self.status.tag, summary.length, room)
            }
            Err(cause) => cause,
        };
        // It was pending, so there is nothing to drop.
        std::mem::forget(self.failure.replace(failure));
    }

    #[inline(always)]
    fn key(&self) -> Option<Key> {
        (self.key < ENDED).then_some(self.key)
    }

    #[inline(always)]
    fn outcome(&self) -> Option<Result<Status>> {
        (self.key >= ENDED).then(|| self.failure.clone().map_or(Ok(self.status), Err))
    }

    /// The outcome, for the program.
    #[inline(always)]
    fn report(&mut self) -> Option<Result<Status>> {
        self.outcome().inspect(|_| self.key = REPORTED)
    }

    /// Waits for the end, and fails only if the wait does.
    #[inline(always)]
    fn settle(&mut self, timeout: Option<Duration>) -> Result<()> {
        let Some(key) = self.key() else { return Ok(()) };
        // It is pending, so this changes nothing. It spares the compiler keeping both across the wait.
        self.status = NO_STATUS;
        std::mem::forget(self.failure.take());
        self.messenger.await_outcome(
            (key, Self::IS_LENT),
            timeout,
            #[inline(always)]
            |outcome| self.end(outcome),
        )
    }

    /// Takes the outcome if the operation has ended, and says whether it has.
    #[inline(always)]
    fn collect(&mut self, messages: &mut Messages) -> bool {
        self.key()
            .is_none_or(|key| messages.collect(key, Self::IS_LENT).map(|outcome| self.end(outcome)).is_some())
    }

    /// Makes progress once, and returns the status if the operation has ended.
    ///
    /// # Errors
    ///
    /// The operation's, as for [`Messenger::send`] and [`Messenger::receive`], or
    /// [`Cancelled`](ErrorKind::Cancelled).
    #[inline]
    pub fn test(&mut self) -> Result<Option<Status>> {
        self.settle(Some(Duration::ZERO))?;
        self.report().transpose().inspect_err(Death::note_reported)
    }

    /// Waits for the end, and gives the memory back.
    ///
    /// # Errors
    ///
    /// As for [`Self::test`]. To keep the memory after an error, use [`Self::wait_timeout`].
    #[inline(always)]
    pub fn wait(mut self) -> Result<(Status, M)> {
        let status = self.await_report(None)?;
        let Ok(memory) = self.into_memory() else { panic!("a request gives its memory back once") };
        Ok((status, memory))
    }

    /// Waits for the end, for at most `timeout` if there is one. It may be called again.
    ///
    /// # Errors
    ///
    /// As for [`Self::test`], or [`TimedOut`](ErrorKind::TimedOut), which says what the operation waits
    /// for. After that, and after [`LimitReached`](ErrorKind::LimitReached), the operation goes on.
    #[inline(always)]
    pub fn wait_timeout(&mut self, timeout: impl Into<Option<Duration>>) -> Result<Status> {
        self.await_report(timeout.into()).inspect_err(Death::note_reported)
    }

    /// A call that consumes the request leaves it to the drop to note a [`Death`], which keeps its own path short.
    #[inline(always)]
    fn await_report(&mut self, timeout: Option<Duration>) -> Result<Status> {
        self.settle(timeout)?;
        self.report().unwrap_or_else(|| Err(self.messenger.timed_out(timeout, Topic::Message(self.key))))
    }

    /// Cancels the operation if it has not been matched, and says whether that worked. Either way
    /// it has then ended. A send that has left takes a round trip to cancel, and a short one that
    /// has ended cannot be.
    ///
    /// # Errors
    ///
    /// [`Aborted`](ErrorKind::Aborted). The operation's own error is left for a wait to return.
    pub fn cancel(&mut self) -> Result<bool> {
        if let Some(key) = self.key() {
            self.messenger.serve(|messages, portals| messages.cancel(portals, key));
            let runner = self.messenger.node().runner();
            runner.wait_on(
                || Topic::Message(key),
                None,
                |worker| worker.serve(|messages, _| self.collect(messages).then_some(())),
            )?;
        }
        Ok(self.failure.as_ref().is_some_and(|cause| cause.kind() == ErrorKind::Cancelled))
    }

    /// Gives the memory back, if a test, a wait or a cancel has seen the operation end, well or badly.
    ///
    /// # Errors
    ///
    /// The request itself, if none has.
    #[inline(always)]
    pub fn into_memory(mut self) -> Result<M, Self> {
        if self.key().is_none()
            && let Some(memory) = self.memory.take()
        {
            self.key = REPORTED;
            if self.failure.is_none() && self.listing.is_none() {
                std::mem::forget(self);
            }
            Ok(memory)
        } else {
            Err(self)
        }
    }

    /// The wait of a blocking call, after which the operation has ended, unless the node is aborted.
    #[inline(always)]
    pub(super) fn wait_or_cancel(mut self, timeout: Option<Duration>) -> Result<Status> {
        match self.await_report(timeout) {
            Ok(status) => {
                // It has ended well, and a blocking call's memory is borrowed.
                std::mem::forget(self);
                Ok(status)
            }
            Err(cause) => self.give_up(cause),
        }
    }

    #[cold]
    fn give_up(&mut self, cause: Error) -> Result<Status> {
        if self.cancel()? { Err(cause) } else { self.report().unwrap_or(Err(cause)) }
    }
}

/// What is left of a request that is being dropped. It is moved out, so that the request's address
/// is never taken.
struct Remains<M> {
    memory: Option<M>,
    key: Key,
    status: Status,
    sequence: u64,
    failure: Option<Error>,
    _listing: Option<Box<Listing<Worker>>>,
}

#[inline(never)]
fn let_go<M: Held>(messenger: &Messenger, remains: Remains<M>) {
    let Remains { memory, key, status, sequence, failure, .. } = remains;
    let is_send = sequence == SENT;
    if (failure.is_none() && (key == REPORTED || (key == ENDED && is_send)))
        || messenger.node().runner().is_inherited()
    {
        return;
    }
    let (view, keeper) = memory.map(|mut it| (it.view(Seal(())), it.keep(Seal(())))).unwrap_or_default();
    let dropped = Dropped { context: messenger.context(), is_send, view, tenure: M::TENURE, keeper };
    if key < ENDED {
        match M::TENURE {
            // Its scope waits for it.
            Tenure::Scoped if is_send => return,
            Tenure::Scoped => drop(messenger.serve(|messages, _| messages.loans.remove(&key))),
            _ => {}
        }
        return messenger.detach(key, dropped);
    }
    messenger.serve(|messages, portals| match (key, failure) {
        (REPORTED, failure) => {
            failure.iter().for_each(Death::note_reported);
            messages.overlong.remove(&sequence);
        }
        (_, Some(cause)) if is_send => note_failed_send(portals, cause),
        (_, Some(cause)) if sequence == 0 => messages.pass_on(portals, dropped.context, cause),
        _ if sequence == 0 => {}
        _ => messages.take_back(portals, messenger.summary(status, sequence), &dropped),
    });
}

impl Messenger {
    #[cold]
    pub(super) fn detach(&self, key: Key, mut dropped: Dropped) {
        let topic = || Topic::Message(key);
        let detach = |worker: &mut Worker| {
            worker.serve(|messages: &mut Messages, portals| {
                messages.detach(portals, key, &mut dropped).then_some(())
            })
        };
        if self.node().runner().wait_on(topic, None, detach).is_err() {
            dropped.tenure = Tenure::Borrowed;
            self.serve(|messages, portals| messages.detach(portals, key, &mut dropped));
        }
    }
}

impl<M: Held> Waited for Request<'_, M> {
    #[inline(always)]
    fn messenger(&self) -> &Messenger {
        self.messenger
    }

    #[inline(always)]
    fn stage(&self) -> Stage {
        match self.key {
            REPORTED => Stage::Reported,
            ENDED => Stage::Ended,
            key => Stage::Pending(key),
        }
    }

    #[inline(always)]
    fn collect_from(&mut self, Locked(messages): Locked<'_>) -> bool {
        self.collect(messages)
    }

    fn await_end(&mut self, timeout: Option<Duration>, _: Seal) -> Result<()> {
        self.settle(timeout)
    }

    #[inline(always)]
    fn report_failure(&mut self, _: Seal) -> Option<Error> {
        self.key = REPORTED;
        self.failure.clone().inspect(Death::note_reported)
    }
}

/// Nothing points into a request, so it may move while it is awaited.
impl<M: Held> Unpin for Request<'_, M> {}

impl<M: Held> Future for Request<'_, M> {
    type Output = Result<(Status, M)>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if let Some(key) = self.key() {
            let runner = self.messenger.node().runner();
            let polled = runner.poll(context, (Topic::Message(key), &mut self.listing), |worker| {
                worker.serve(|messages: &mut Messages, _| messages.collect(key, Self::IS_LENT))
            });
            self.end(std::task::ready!(polled)?);
        }
        let status = self.wait_timeout(None)?;
        Poll::Ready(Ok((status, self.memory.take().expect("a request is not polled after it is ready"))))
    }
}

impl<M: Held> Drop for Request<'_, M> {
    #[inline(always)]
    fn drop(&mut self) {
        let &mut Self { messenger, key, status, sequence, .. } = self;
        let (memory, failure, _listing) = (self.memory.take(), self.failure.take(), self.listing.take());
        let_go(messenger, Remains { memory, key, status, sequence, failure, _listing });
    }
}

impl<M: Held> fmt::Debug for Request<'_, M> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.outcome() {
            None => formatter.write_str("Request(pending)"),
            Some(outcome) => write!(formatter, "Request({outcome:?})"),
        }
    }
}
