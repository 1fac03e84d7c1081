//! The request that a collective or a broadcast yields.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use super::Job;
use crate::error::error;
use crate::inspect::Topic;
use crate::node::Worker;
use crate::node::progress::Listing;
use crate::{Error, Result};

/// The right to one operation's result.
pub(crate) trait Claim<T>: Send + Sync {
    /// The result, if there is one. After that, the claim is dropped.
    fn take(&mut self, worker: &mut Worker) -> Option<Result<T>>;

    /// Does what is too slow for [`Self::take`], which holds the worker's lock.
    fn finish(&mut self, value: T) -> Result<T> {
        Ok(value)
    }

    /// Why the result can no longer come, if that is so. It is asked while a thread or a task waits for it.
    fn futility(&mut self, _: &mut Worker, _is_task: bool) -> Option<Error> {
        None
    }

    /// What a wait for it is for.
    fn topic(&self) -> Topic;

    /// Nobody will take the result.
    fn abandon(&mut self, worker: &mut Worker);
}

/// A collective or a broadcast that has been started. Test it, wait for it, or await it.
///
/// It goes on while the program does other things, and also if this is dropped.
///
/// ```
/// # let job = portcullis::Job::join()?;
/// let pending = job.world().start_allgather(&[job.rank().0])?;
/// // Other work.
/// assert_eq!(pending.wait()?[0], [0]);
/// # Ok::<(), portcullis::Error>(())
/// ```
#[must_use = "its result and its failure show only when it is tested, waited for or awaited"]
pub struct Pending<T> {
    job: Job,
    claim: Option<Box<dyn Claim<T>>>,
    listing: Option<Box<Listing<Worker>>>,
}

impl<T> Pending<T> {
    pub(crate) fn new(job: &Job, claim: impl Claim<T> + 'static) -> Self {
        Self { job: job.clone(), claim: Some(Box::new(claim)), listing: None }
    }

    /// Its result, if it has finished.
    ///
    /// # Errors
    ///
    /// The operation's own; [`Aborted`](crate::ErrorKind::Aborted);
    /// [`StaleHandle`](crate::ErrorKind::StaleHandle) if the result has been taken already.
    pub fn test(&mut self) -> Result<Option<T>> {
        self.wait_at_most(Some(Duration::ZERO))
    }

    /// Waits for its result.
    ///
    /// # Errors
    ///
    /// As for [`Self::test`].
    pub fn wait(mut self) -> Result<T> {
        self.wait_timeout(None)
    }

    /// Waits for its result, for at most `timeout` if there is one.
    ///
    /// # Errors
    ///
    /// As for [`Self::test`], and [`TimedOut`](crate::ErrorKind::TimedOut), which says what it is
    /// waiting for. It can then be waited for again.
    pub fn wait_timeout(&mut self, timeout: impl Into<Option<Duration>>) -> Result<T> {
        let timeout = timeout.into();
        if let Some(value) = self.wait_at_most(timeout)? {
            return Ok(value);
        }
        let state = self.job.node().runner().lock().describe(self.claim.as_ref().ok_or_else(spent)?.topic());
        Err(error!(TimedOut, "after {:?}, {state}", timeout.unwrap_or_default()))
    }

    fn wait_at_most(&mut self, timeout: Option<Duration>) -> Result<Option<T>> {
        let claim = self.claim.as_mut().ok_or_else(spent)?;
        let topic = claim.topic();
        self.listing = None;
        let waits = timeout != Some(Duration::ZERO);
        let ready = |worker: &mut Worker| {
            claim.take(worker).or_else(|| waits.then(|| claim.futility(worker, false))?.map(Err))
        };
        let outcome = self.job.node().runner().wait_on(|| topic, timeout, ready)?;
        let outcome = outcome.map(|taken| taken.and_then(|value| claim.finish(value)));
        outcome.inspect(|_| self.claim = None).transpose()
    }
}

#[cold]
fn spent() -> Error {
    error!(StaleHandle, "the request has finished, and its result has been taken")
}

impl<T> Future for Pending<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        let this = self.get_mut();
        let claim = this.claim.as_mut().ok_or_else(spent)?;
        let listing = (claim.topic(), &mut this.listing);
        let ready =
            |worker: &mut Worker| claim.take(worker).or_else(|| claim.futility(worker, true).map(Err));
        let outcome = std::task::ready!(this.job.node().runner().poll(context, listing, ready))?;
        let outcome = outcome.and_then(|value| claim.finish(value));
        this.claim = None;
        Poll::Ready(outcome)
    }
}

impl<T> Drop for Pending<T> {
    fn drop(&mut self) {
        let runner = self.job.node().runner();
        if let Some(claim) = self.claim.as_mut().filter(|_| !runner.is_inherited()) {
            claim.abandon(&mut runner.lock());
        }
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Pending").field("is_taken", &self.claim.is_none()).finish_non_exhaustive()
    }
}
