//! Operations in progress.

use std::fmt;
use std::mem::ManuallyDrop;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use super::memory::Memory;
use super::memory::sealed::Seal;
use super::service::{Key, Messages, Started, Summary};
use super::waiting::BRIEF;
use super::{Messenger, Status};
use crate::error::error;
use crate::inspect::Topic;
use crate::portals::state::Portals;
use crate::{Error, ErrorKind, Result};

/// A send or a receive that has been started. It owns its memory, and gives it back at the end.
///
/// It moves without being looked at. It can be tested, waited for, or awaited on any executor.
/// Dropping it is safe: a send goes on, and a receive is cancelled unless it has matched.
///
/// # Panics
///
/// If it is polled or waited for after it has been awaited to its end, and so has given its memory back.
#[must_use = "dropping a receive cancels it, and dropping a send hides its failure"]
pub struct Request<'a, M: Memory> {
    messenger: &'a Messenger,
    /// `None` once it has been given back.
    memory: Option<M>,
    state: State,
}

enum State {
    Pending(Key),
    Ended(Result<Status>),
}

#[cold]
fn truncated(status: Status, room: usize) -> Error {
    let Status { source, tag, length } = status;
    error!(
        Truncated,
        "the message from rank {source} with tag {tag} has {length} bytes, but the receive holds {room}"
    )
    .with_detail(status)
}

impl<'a, M: Memory> Request<'a, M> {
    #[inline(always)]
    pub(super) fn ended(messenger: &'a Messenger, memory: M, status: Status) -> Self {
        Self { messenger, memory: Some(memory), state: State::Ended(Ok(status)) }
    }

    #[inline(always)]
    pub(super) fn new(messenger: &'a Messenger, memory: M, started: Result<Started>) -> Self {
        let state = match started {
            Ok(Started::Pending(key)) => State::Pending(key),
            Ok(Started::Done(summary)) => State::Ended(judge(messenger, &memory, summary)),
            Err(cause) => State::Ended(Err(cause)),
        };
        Self { messenger, memory: Some(memory), state }
    }

    #[inline(always)]
    fn end(&mut self, outcome: Result<Summary>) {
        let memory = self.memory.as_ref().expect("a pending request has its memory");
        let ended = State::Ended(outcome.and_then(|summary| judge(self.messenger, memory, summary)));
        // It was pending, so there is nothing to drop.
        std::mem::forget(std::mem::replace(&mut self.state, ended));
    }

    #[inline]
    fn key(&self) -> Option<Key> {
        if let State::Pending(key) = self.state { Some(key) } else { None }
    }

    #[inline]
    fn outcome(&self) -> Option<Result<Status>> {
        if let State::Ended(outcome) = &self.state { Some(outcome.clone()) } else { None }
    }

    /// Waits for the end, and fails only if the wait does.
    #[inline(always)]
    fn settle(&mut self, timeout: Option<Duration>) -> Result<()> {
        self.key().map_or(Ok(()), |key| self.await_end(key, timeout))
    }

    #[inline(never)]
    fn await_end(&mut self, key: Key, timeout: Option<Duration>) -> Result<()> {
        self.messenger
            .wait_until(
                timeout,
                move || Topic::Message(key),
                #[inline(always)]
                |messages, _| self.collect(messages).then_some(()),
            )
            .map(drop)
    }

    /// Takes the outcome if the operation has ended, and says whether it has.
    #[inline(always)]
    fn collect(&mut self, messages: &mut Messages) -> bool {
        self.key()
            .is_none_or(|key| messages.operations.collect(key).map(|outcome| self.end(outcome)).is_some())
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
        self.outcome().transpose()
    }

    /// Waits for the end, and gives the memory back.
    ///
    /// # Errors
    ///
    /// As for [`Self::test`]. To keep the memory after an error, use [`Self::wait_timeout`].
    #[inline]
    pub fn wait(mut self) -> Result<(Status, M)> {
        let status = self.wait_timeout(None)?;
        // A request that has ended well holds nothing else.
        Ok((status, ManuallyDrop::new(self).memory.take().expect("a request gives its memory back once")))
    }

    /// Waits for the end, for at most `timeout` if there is one. It may be called again.
    ///
    /// # Errors
    ///
    /// As for [`Self::test`], or [`TimedOut`](ErrorKind::TimedOut), which says what the operation waits
    /// for. After that, and after [`LimitReached`](ErrorKind::LimitReached), the operation goes on.
    #[inline]
    pub fn wait_timeout(&mut self, timeout: impl Into<Option<Duration>>) -> Result<Status> {
        let timeout = timeout.into();
        self.settle(timeout)?;
        match &self.state {
            State::Ended(outcome) => outcome.clone(),
            &State::Pending(key) => Err(self.messenger.timed_out(timeout, Topic::Message(key))),
        }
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
                |engine| engine.serve(|messages, _| self.collect(messages).then_some(())),
            )?;
        }
        Ok(matches!(&self.state, State::Ended(Err(cause)) if cause.kind() == ErrorKind::Cancelled))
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
            if let State::Ended(Ok(_)) = self.state {
                std::mem::forget(self);
            }
            Ok(memory)
        } else {
            Err(self)
        }
    }

    /// The wait of a blocking call, after which the operation has ended, unless the node is aborted.
    #[inline]
    pub(super) fn wait_or_cancel(mut self, timeout: Option<Duration>) -> Result<Status> {
        self.wait_timeout(timeout).or_else(|cause| self.give_up(cause))
    }

    #[cold]
    fn give_up(&mut self, cause: Error) -> Result<Status> {
        if self.cancel()? { Err(cause) } else { self.outcome().unwrap_or(Err(cause)) }
    }

    #[cold]
    fn detach(&mut self, key: Key) {
        let memory = self.memory.take().and_then(|memory| memory.keep(Seal(())));
        if !self.messenger.node().runner().is_inherited() {
            self.messenger.serve(|messages, portals| messages.detach(portals, key, memory));
        }
    }
}

#[inline(always)]
fn judge(messenger: &Messenger, memory: &impl Memory, summary: Summary) -> Result<Status> {
    let (status, room) = (messenger.status(summary), memory.byte_length());
    if status.length <= room { Ok(status) } else { Err(truncated(status, room)) }
}

/// Waits until every request has ended, with `timeout` for each in turn.
///
/// # Errors
///
/// That of a wait, as for [`Request::wait_timeout`]; or else, once all have ended, the first request's that failed.
#[inline]
pub fn wait_all<M: Memory>(
    requests: &mut [Request<'_, M>],
    timeout: impl Into<Option<Duration>>,
) -> Result<()> {
    let (timeout, mut first_failure) = (timeout.into(), None);
    // Most end soon, and are collected in one visit to the engine.
    if let Some(first) = requests.iter().position(|request| request.key().is_some()) {
        let (messenger, mut next) = (requests[first].messenger, first);
        let collect = |messages: &mut Messages, _: &mut Portals<'_>| {
            while let Some(request) =
                requests.get_mut(next).filter(|it| it.messenger.shares_a_job_with(messenger))
            {
                request.collect(messages).then(|| next += 1)?;
            }
            Some(())
        };
        messenger.wait_until(
            Some(timeout.map_or(BRIEF, |_| Duration::ZERO)),
            || Topic::Other("all of several messages"),
            collect,
        )?;
    }
    for request in requests.iter_mut().filter(|request| !matches!(request.state, State::Ended(Ok(_)))) {
        match request.wait_timeout(timeout) {
            Ok(_) => {}
            Err(cause) if request.key().is_some() => return Err(cause),
            Err(cause) => first_failure = first_failure.or(Some(cause)),
        }
    }
    first_failure.map_or(Ok(()), Err)
}

/// Waits until one of the requests has ended, well or badly, and returns the index of the first that
/// has. Take it out before the next call: its own [`Request::wait`] returns at once.
///
/// # Errors
///
/// [`InvalidArgument`](ErrorKind::InvalidArgument) if there is no request, or they belong to several
/// jobs; and those of a wait, as for [`Request::wait_timeout`].
pub fn wait_any<M: Memory>(
    requests: &mut [Request<'_, M>],
    timeout: impl Into<Option<Duration>>,
) -> Result<usize> {
    let first = requests.first().ok_or_else(|| error!(InvalidArgument, "there is no request to wait for"))?;
    let (messenger, timeout) = (first.messenger, timeout.into());
    if !requests.iter().all(|request| request.messenger.shares_a_job_with(messenger)) {
        return Err(error!(InvalidArgument, "the requests of one wait must belong to one job"));
    }
    let has_ended = |messages: &Messages, key: Option<Key>| key.is_none_or(|key| messages.has_ended(key));
    let found = messenger.wait_until(
        timeout,
        || Topic::Other("any of several messages"),
        |messages, _| requests.iter().position(|request| has_ended(messages, request.key())),
    )?;
    let index = found
        .ok_or_else(|| messenger.timed_out(timeout, first.key().map_or(Topic::UNNAMED, Topic::Message)))?;
    requests[index].settle(None).map(|()| index)
}

/// Nothing points into a request, so it may move while it is awaited.
impl<M: Memory> Unpin for Request<'_, M> {}

impl<M: Memory> Future for Request<'_, M> {
    type Output = Result<(Status, M)>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if let Some(key) = self.key() {
            let runner = self.messenger.node().runner();
            let polled = runner.poll(context, |engine| {
                engine.serve(|messages: &mut Messages, _| messages.operations.collect(key))
            });
            self.end(std::task::ready!(polled)?);
        }
        let status = self.wait_timeout(None)?;
        Poll::Ready(Ok((status, self.memory.take().expect("a request is not polled after it is ready"))))
    }
}

impl<M: Memory> Drop for Request<'_, M> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(key) = self.key() {
            self.detach(key);
        }
    }
}

impl<M: Memory> fmt::Debug for Request<'_, M> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.state {
            State::Pending(_) => formatter.write_str("Request(pending)"),
            State::Ended(outcome) => write!(formatter, "Request({outcome:?})"),
        }
    }
}
