//! An operation of an [`Endpoint`] that has been started.

use std::fmt;
use std::future::Future;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use super::completion::{Completion, Fault, Notice, Queue};
use super::service::Endpoints;
use super::{Address, Endpoint};
use crate::inspect::Topic;
use crate::node::Worker;
use crate::node::progress::Listing;
use crate::portals::state::Portals;
use crate::{Error, ErrorKind, Result};

/// What an operation has done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The other end: a message's sender, or the target.
    pub peer: Address,
    /// A message's tag, and otherwise 0.
    pub tag: u64,
    /// The bytes that have moved.
    pub length: usize,
}

impl Status {
    pub(super) fn of(&Completion { peer, tag, length, .. }: &Completion) -> Self {
        Self { peer, tag, length }
    }
}

pub(super) enum Outcome {
    Pending,
    /// Its request is gone, and it goes too once it has ended.
    Dropped,
    Ended(Result<Status>),
}

impl Endpoints {
    /// Makes a place for a request's outcome, and returns the notice that leads there.
    pub(super) fn add_request(&mut self) -> Notice {
        let context = self.requests.insert(Outcome::Pending) as u64;
        Notice { context, queue: Queue::REQUESTS, is_quiet: false, ..Notice::NONE }
    }

    #[inline(never)]
    pub(super) fn end_request(
        &mut self,
        portals: &mut Portals<'_>,
        queue: Queue,
        completion: Completion,
        fault: Option<Fault>,
    ) {
        let key = completion.context as usize;
        if queue != Queue::REQUESTS {
            return;
        } else if matches!(self.requests[key], Outcome::Dropped) {
            self.requests.remove(key);
            return;
        }
        self.requests[key] = Outcome::Ended(match fault {
            None => Ok(Status::of(&completion)),
            Some(Fault::Other(cause)) => Err(cause),
            Some(fault @ Fault::Truncated(_)) => Err(Error::new(ErrorKind::Truncated, fault)),
            Some(fault) => Err(Error::new(ErrorKind::Cancelled, fault)),
        });
        portals.core.wake(Topic::Request(key));
    }

    fn outcome(&self, key: usize) -> Option<Result<Status>> {
        if let Outcome::Ended(outcome) = &self.requests[key] { Some(outcome.clone()) } else { None }
    }
}

/// A send, a receive, a read or a write that has been started. It is also a future, for any executor.
///
/// Dropping it cancels a receive that no message has matched. Anything else goes on, and holds its buffer meanwhile.
/// A message that has been matched is not given back, so [`cancel`](Self::cancel) a receive whose message matters.
#[must_use = "only its request says whether an operation has failed"]
pub struct Request<'a> {
    endpoint: &'a Endpoint,
    key: usize,
    is_receive: bool,
    listing: Option<Box<Listing<Worker>>>,
}

impl<'a> Request<'a> {
    pub(super) fn new(endpoint: &'a Endpoint, notice: Notice, is_receive: bool) -> Self {
        Self { endpoint, key: notice.context as usize, is_receive, listing: None }
    }

    fn look(&self, timeout: Option<Duration>) -> Result<Option<Status>> {
        let ready = |endpoints: &mut Endpoints, _: &mut Portals<'_>| endpoints.outcome(self.key);
        self.endpoint.domain.wait(Topic::Request(self.key), timeout, ready)?.transpose()
    }

    /// What it has done, if it is over.
    ///
    /// # Errors
    ///
    /// As for [`Self::wait`].
    pub fn test(&mut self) -> Result<Option<Status>> {
        self.look(Some(Duration::ZERO))
    }

    /// Waits until it is over.
    ///
    /// # Errors
    ///
    /// [`PeerFailed`](ErrorKind::PeerFailed) if the peer has died, has closed or cannot be reached;
    /// [`Truncated`](ErrorKind::Truncated) if a message is longer than its receive;
    /// [`InvalidArgument`](ErrorKind::InvalidArgument) if the peer does not offer that access to that memory.
    pub fn wait(mut self) -> Result<Status> {
        self.wait_timeout(None)
    }

    /// Waits for a while. After a time-out, the operation goes on.
    ///
    /// # Errors
    ///
    /// [`TimedOut`](ErrorKind::TimedOut), and those of [`Self::wait`].
    pub fn wait_timeout(&mut self, timeout: impl Into<Option<Duration>>) -> Result<Status> {
        self.look(timeout.into())?.ok_or_else(|| {
            let what = self.endpoint.node().runner().lock().describe(Topic::Request(self.key));
            Error::new(ErrorKind::TimedOut, format_args!("the time-out has passed: {what}"))
        })
    }

    /// Cancels a receive that no message has matched, and returns `None`. Anything else is waited for.
    ///
    /// # Errors
    ///
    /// As for [`Self::wait`].
    pub fn cancel(self) -> Result<Option<Status>> {
        if self.is_receive && self.endpoint.domain.cancel(self.endpoint.number, self.key as u64)? {
            return Ok(None);
        }
        self.wait().map(Some)
    }
}

impl Future for Request<'_> {
    type Output = Result<Status>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<Status>> {
        let (runner, key) = (self.endpoint.node().runner(), self.key);
        let ready = |worker: &mut Worker| worker.service::<Endpoints>().outcome(key);
        runner.poll(context, (Topic::Request(key), &mut self.listing), ready).map(|outcome| outcome?)
    }
}

impl Drop for Request<'_> {
    fn drop(&mut self) {
        self.listing = None;
        let _ = self.endpoint.domain.serve(|endpoints, portals| {
            if let Outcome::Ended(_) = std::mem::replace(&mut endpoints.requests[self.key], Outcome::Dropped)
            {
                endpoints.requests.remove(self.key);
            } else if self.is_receive {
                endpoints.cancel(portals, self.endpoint.number, self.key as u64);
            }
        });
    }
}

impl fmt::Debug for Request<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Request({} of {:?})", self.key, self.endpoint)
    }
}
