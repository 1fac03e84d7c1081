//! Waiting for all, or for any, of several requests.

use std::time::Duration;

use self::sealed::{Locked, Stage, Waited};
use super::memory::Held;
use super::memory::sealed::Seal;
use super::service::Messages;
use super::waiting::BRIEF;
use super::{Messenger, Request};
#[cfg(doc)]
use crate::ErrorKind;
use crate::Result;
use crate::error::error;
use crate::inspect::Topic;
use crate::portals::state::Portals;

/// A [`Request`], whatever memory it holds. It cannot be implemented outside this crate.
pub trait AnyRequest: Waited {}

impl<M: Held> AnyRequest for Request<'_, M> {}

pub(super) mod sealed {
    use super::{Duration, Messages, Messenger, Result, Seal};

    #[derive(Clone, Copy, Debug, PartialEq)]
    pub enum Stage {
        Pending(usize),
        Ended,
        /// And the program has been told.
        Reported,
    }

    #[allow(missing_debug_implementations)]
    pub struct Locked<'a>(pub(in crate::message) &'a mut Messages);

    pub trait Waited {
        fn messenger(&self) -> &Messenger;

        fn stage(&self) -> Stage;

        /// Takes the outcome if the operation has ended, and says whether it has.
        fn collect_from(&mut self, messages: Locked<'_>) -> bool;

        /// Waits for the end, and fails only if the wait does.
        fn await_end(&mut self, timeout: Option<Duration>, seal: Seal) -> Result<()>;

        /// Counts a request that has ended as reported.
        fn report_failure(&mut self, seal: Seal) -> Option<crate::Error>;
    }
}

/// An element of a slice of requests.
trait Element {
    type Request: Waited + ?Sized;

    fn request(&mut self) -> &mut Self::Request;
}

impl<M: Held> Element for Request<'_, M> {
    type Request = Self;

    #[inline(always)]
    fn request(&mut self) -> &mut Self {
        self
    }
}

impl<'a> Element for &mut (dyn AnyRequest + 'a) {
    type Request = dyn AnyRequest + 'a;

    fn request(&mut self) -> &mut Self::Request {
        *self
    }
}

/// Waits until every request has ended, with `timeout` for each in turn.
///
/// # Errors
///
/// That of a wait, as for [`Request::wait_timeout`]; or else, once all have ended, the first request's that failed.
#[inline]
pub fn wait_all<M: Held>(
    requests: &mut [Request<'_, M>],
    timeout: impl Into<Option<Duration>>,
) -> Result<()> {
    let Some(messenger) = requests.first().map(|request| request.messenger) else { return Ok(()) };
    all(messenger, requests, timeout.into())
}

/// As [`wait_all`], for requests that hold different types of memory.
///
/// # Errors
///
/// As for that.
pub fn wait_all_of(requests: &mut [&mut dyn AnyRequest], timeout: impl Into<Option<Duration>>) -> Result<()> {
    let Some(messenger) = requests.first().map(|request| request.messenger().clone()) else { return Ok(()) };
    all(&messenger, requests, timeout.into())
}

/// Waits until one of the requests has ended, well or badly, and returns its index. Its own
/// [`Request::wait`] then returns at once.
///
/// Each is reported once: one whose end this call, a test or a wait has already reported is passed over.
///
/// # Errors
///
/// [`InvalidArgument`](ErrorKind::InvalidArgument) if no request is left to report, or they belong to several
/// jobs; and those of a wait, as for [`Request::wait_timeout`].
pub fn wait_any<M: Held>(
    requests: &mut [Request<'_, M>],
    timeout: impl Into<Option<Duration>>,
) -> Result<usize> {
    any(requests, timeout.into())
}

/// As [`wait_any`], for requests that hold different types of memory.
///
/// # Errors
///
/// As for that.
pub fn wait_any_of(
    requests: &mut [&mut dyn AnyRequest],
    timeout: impl Into<Option<Duration>>,
) -> Result<usize> {
    any(requests, timeout.into())
}

#[inline(always)]
fn all(messenger: &Messenger, requests: &mut [impl Element], timeout: Option<Duration>) -> Result<()> {
    // Most end soon, and are collected in one visit to the worker.
    let mut next = requests
        .iter_mut()
        .position(|it| matches!(it.request().stage(), Stage::Pending(_)))
        .unwrap_or(requests.len());
    let is_any_pending = next < requests.len();
    let collect = |messages: &mut Messages, _: &mut Portals<'_>| {
        while let Some(request) = requests
            .get_mut(next)
            .map(Element::request)
            .filter(|it| it.messenger().shares_a_job_with(messenger))
        {
            request.collect_from(Locked(messages)).then(|| next += 1)?;
        }
        Some(())
    };
    if is_any_pending {
        messenger.wait_until(
            Some(timeout.map_or(BRIEF, |_| Duration::ZERO)),
            || Topic::Other("all of several messages"),
            collect,
        )?;
    }
    for request in requests[next..].iter_mut().map(Element::request) {
        request.await_end(timeout, Seal(()))?;
        if let Stage::Pending(key) = request.stage() {
            return Err(request.messenger().timed_out(timeout, Topic::Message(key)));
        }
    }
    let mut outcome = Ok(());
    for request in requests {
        if let Some(cause) = request.request().report_failure(Seal(())) {
            outcome = outcome.and(Err(cause));
        }
    }
    outcome
}

fn any(requests: &mut [impl Element], timeout: Option<Duration>) -> Result<usize> {
    let first = requests.iter_mut().map(Element::request).find(|request| request.stage() != Stage::Reported);
    let first = first.ok_or_else(|| error!(InvalidArgument, "there is no request left to wait for"))?;
    let topic = if let Stage::Pending(key) = first.stage() { Topic::Message(key) } else { Topic::UNNAMED };
    let messenger = first.messenger().clone();
    if !requests.iter_mut().all(|it| it.request().messenger().shares_a_job_with(&messenger)) {
        return Err(error!(InvalidArgument, "the requests of one wait must belong to one job"));
    }
    let found = messenger.wait_until(
        timeout,
        || Topic::Other("any of several messages"),
        |messages, _| {
            let mut requests = requests.iter_mut().map(Element::request);
            requests.position(|it| it.stage() != Stage::Reported && it.collect_from(Locked(messages)))
        },
    )?;
    let index = found.ok_or_else(|| messenger.timed_out(timeout, topic))?;
    requests[index].request().report_failure(Seal(()));
    Ok(index)
}
