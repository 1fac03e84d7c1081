//! Looking at a message before receiving it.

use std::fmt;
use std::time::Duration;

use zerocopy::{FromBytes, IntoBytes};

use super::memory::sealed::Seal;
use super::memory::{Borrowed, Memory, Tenure};
use super::receiving::Destination;
use super::service::Messages;
use super::sources::Death;
use super::unreceived::Unreceived;
use super::waiting::BRIEF;
use super::wire::ReceivePattern;
use super::wire::Verdict;
use super::{Messenger, Request, Status, Tag};
#[cfg(doc)]
use crate::ErrorKind;
use crate::error::error;
use crate::portals::state::Portals;
use crate::{Rank, Result};

/// A way of finding an unreceived message.
type Look<T> = fn(&mut Messages, &mut Portals<'_>, ReceivePattern) -> Option<T>;

impl Messages {
    /// What `look` finds, or why it never will. A wildcard that `lingers` watches all its sources.
    fn seek<T>(
        &mut self,
        portals: &mut Portals<'_>,
        pattern: ReceivePattern,
        look: Look<T>,
        lingers: bool,
    ) -> Option<Result<T>> {
        look(self, portals, pattern).map(Ok).or_else(|| {
            let mut hope = self.check_sources(portals, pattern);
            if lingers && pattern.source.is_none() {
                hope = hope.and_then(|()| self.watch_sources(portals, pattern));
            }
            hope.err().inspect(Death::note_reported).map(Err)
        })
    }
}

impl Messenger {
    /// Waits until a message that matches has arrived, and leaves it unreceived.
    ///
    /// # Errors
    ///
    /// [`TimedOut`](ErrorKind::TimedOut), and those of [`Self::send`].
    pub fn probe(
        &self,
        source: impl Into<Option<Rank>>,
        tag: impl Into<Option<Tag>>,
        timeout: impl Into<Option<Duration>>,
    ) -> Result<Status> {
        let summary =
            self.look(self.pattern(source.into(), tag.into())?, timeout.into(), Messages::peek_unreceived)?;
        Ok(self.status(summary))
    }

    /// As [`Self::probe`], without waiting.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](ErrorKind::InvalidArgument) for a rank or a tag out of range;
    /// [`PeerFailed`](ErrorKind::PeerFailed) if the source has failed, but not if it has merely left.
    pub fn try_probe(
        &self,
        source: impl Into<Option<Rank>>,
        tag: impl Into<Option<Tag>>,
    ) -> Result<Option<Status>> {
        let summary = self.glance(self.pattern(source.into(), tag.into())?, Messages::peek_unreceived)?;
        Ok(summary.map(|summary| self.status(summary)))
    }

    /// A matched probe: as [`Self::probe`], but no other receive can take the message any more.
    ///
    /// # Errors
    ///
    /// As for [`Self::probe`].
    pub fn claim(
        &self,
        source: impl Into<Option<Rank>>,
        tag: impl Into<Option<Tag>>,
        timeout: impl Into<Option<Duration>>,
    ) -> Result<Claimed<'_>> {
        let pattern = self.pattern(source.into(), tag.into())?;
        self.look(pattern, timeout.into(), Messages::take_unreceived).map(|message| self.claimed(message))
    }

    /// As [`Self::claim`], without waiting.
    ///
    /// # Errors
    ///
    /// As for [`Self::try_probe`].
    pub fn try_claim(
        &self,
        source: impl Into<Option<Rank>>,
        tag: impl Into<Option<Tag>>,
    ) -> Result<Option<Claimed<'_>>> {
        let found = self.glance(self.pattern(source.into(), tag.into())?, Messages::take_unreceived)?;
        Ok(found.map(|message| self.claimed(message)))
    }

    /// [`Self::claim`] as a future, for any executor. Dropping it loses no message.
    ///
    /// # Errors
    ///
    /// As for [`Self::send`].
    pub async fn claim_async(
        &self,
        source: impl Into<Option<Rank>>,
        tag: impl Into<Option<Tag>>,
    ) -> Result<Claimed<'_>> {
        let pattern = self.pattern(source.into(), tag.into())?;
        let ready = |messages: &mut Messages, portals: &mut Portals<'_>| {
            messages.seek(portals, pattern, Messages::take_unreceived, true)
        };
        let found = self.node().runner().wait_async(pattern.topic(), |worker| worker.serve(ready));
        Ok(self.claimed(found.await??))
    }

    fn claimed(&self, message: Unreceived) -> Claimed<'_> {
        Claimed { messenger: self, status: self.status(message.envelope.summary), message: Some(message) }
    }

    /// Receives a message of any length into a new vector.
    ///
    /// # Errors
    ///
    /// [`Truncated`](ErrorKind::Truncated) if it is not a whole number of values;
    /// [`System`](ErrorKind::System) if there is no memory for it, and then it stays unreceived; and those of [`Self::send`].
    pub fn receive_vec<T: FromBytes + IntoBytes>(
        &self,
        source: impl Into<Option<Rank>>,
        tag: impl Into<Option<Tag>>,
    ) -> Result<(Status, Vec<T>)> {
        let (source, tag, mut values) = (source.into(), tag.into(), Vec::new());
        let mut reserve = |status: Status| {
            values
                .try_reserve_exact(status.count::<T>())
                .map_err(|_| error!(System, "there is no memory for a message of {} bytes", status.length))
        };
        // Only if another thread takes that message is there a different one to make room for.
        reserve(self.probe(source, tag, None)?)?;
        let message = self.claim(source, tag, None)?;
        let status = message.status();
        reserve(status)?;
        values.resize_with(status.count::<T>(), T::new_zeroed);
        message.receive(&mut values).map(|status| (status, values))
    }

    fn glance<T>(&self, pattern: ReceivePattern, look: Look<T>) -> Result<Option<T>> {
        let found = self.wait_until(
            Some(Duration::ZERO),
            || pattern.topic(),
            |messages, portals| look(messages, portals, pattern),
        )?;
        self.serve(|messages, portals| {
            // It may have come since, as its source's last word.
            let found = found.or_else(|| look(messages, portals, pattern));
            match found.is_none().then(|| messages.check_sources(portals, pattern)) {
                Some(Err(cause)) if pattern.source.is_none_or(|source| messages.pair(source).has_failed) => {
                    Death::note_reported(&cause);
                    Err(cause)
                }
                _ => Ok(found),
            }
        })
    }

    fn look<T>(&self, pattern: ReceivePattern, timeout: Option<Duration>, look: Look<T>) -> Result<T> {
        let wait = |timeout, lingers: bool| {
            let ready = |messages: &mut Messages, portals: &mut Portals<'_>| {
                messages.seek(portals, pattern, look, lingers)
            };
            self.wait_until(timeout, || pattern.topic(), ready)?.transpose()
        };
        let first = timeout.map_or(BRIEF, |timeout| timeout.min(BRIEF));
        let found = match wait(Some(first), false)? {
            None if timeout != Some(first) => wait(timeout.map(|timeout| timeout - first), true)?,
            found => found,
        };
        found.ok_or_else(|| self.timed_out(timeout, pattern.topic()))
    }
}

/// A message that [`Messenger::claim`] has taken. Dropping it discards the message, and its send ends.
#[must_use = "dropping it discards the message"]
pub struct Claimed<'a> {
    messenger: &'a Messenger,
    status: Status,
    /// `None` once it is being received.
    message: Option<Unreceived>,
}

impl<'a> Claimed<'a> {
    /// The message's source, tag and length.
    pub fn status(&self) -> Status {
        self.status
    }

    /// Receives it into the start of `values`.
    ///
    /// # Errors
    ///
    /// As for [`Messenger::receive`].
    pub fn receive<T: FromBytes + IntoBytes>(self, values: &mut [T]) -> Result<Status> {
        self.start_receive(Borrowed::target(values)).wait_or_cancel(None)
    }

    /// Starts receiving it into the start of `memory`.
    pub fn start_receive<M: Memory>(mut self, mut memory: M) -> Request<'a, M> {
        let message = self.message.take().expect("only this call and dropping take the message");
        let into = Destination { buffer: memory.view(Seal(())), may_return: M::TENURE != Tenure::Borrowed };
        let started =
            self.messenger.try_serve(|messages, portals| messages.receive_message(portals, message, into));
        Request::receiving(self.messenger, memory, started)
    }
}

impl Drop for Claimed<'_> {
    fn drop(&mut self) {
        if let Some(message) = self.message.take() {
            let _ = self
                .messenger
                .try_serve(|messages, portals| messages.discard(portals, message, Verdict::Received));
        }
    }
}

impl fmt::Debug for Claimed<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Claimed({:?})", self.status())
    }
}
