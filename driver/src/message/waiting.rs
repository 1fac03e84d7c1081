//! How the calls of this layer wait.

use std::time::Duration;

use super::Messenger;
use super::service::{Key, Messages, Operation, Summary};
use crate::error::error;
use crate::inspect::{Section, Topic};
use crate::node::Worker;
use crate::node::progress::Guard;
use crate::portals::state::Portals;
use crate::{Error, Result};

/// A wait that lasts this long makes itself known, so that it can be found to be part of a stall.
pub(super) const BRIEF: Duration = Duration::from_millis(250);

impl Messages {
    /// The one rank on which a wait depends, if it is one.
    fn partner(&self, topic: Topic) -> Option<u32> {
        let key = match topic {
            Topic::Message(key) => key,
            Topic::Probe { source, .. } => return source,
            _ => return None,
        };
        match &self.operations[key] {
            Operation::Posted(posted) => posted.pattern.source,
            Operation::Reading(read) => Some(self.reads[*read].summary.source),
            Operation::Sending(send) => Some(send.target),
            Operation::Done(_) | Operation::Failed(_) | Operation::Vacant(_) => None,
        }
    }
}

impl Messenger {
    /// Makes progress until `ready` gives a value, or else `timeout` has passed.
    #[inline(always)]
    pub(super) fn wait_until<T>(
        &self,
        timeout: Option<Duration>,
        topic: impl Fn() -> Topic,
        mut ready: impl FnMut(&mut Messages, &mut Portals<'_>) -> Option<T>,
    ) -> Result<Option<T>> {
        let mut worker = self.node().runner().enter()?;
        match worker.try_once(|worker| worker.serve(&mut ready)) {
            None => self.wait_further(worker, timeout, topic, ready),
            found => Ok(found),
        }
    }

    /// Waits for an operation to end, frees its place, and gives its outcome to `end`, unless the time is up.
    #[inline(always)]
    pub(super) fn await_outcome(
        &self,
        (key, is_lent): (Key, bool),
        timeout: Option<Duration>,
        end: impl FnOnce(Result<Summary>),
    ) -> Result<()> {
        let mut worker = self.node().runner().enter()?;
        if let Some(summary) = worker.try_once(
            #[inline(always)]
            |worker| worker.service::<Messages>().collect_success(key, is_lent),
        ) {
            drop(worker);
            end(Ok(summary));
        } else if let Some(outcome) = self.await_outcome_further(worker, (key, is_lent), timeout)? {
            end(outcome);
        }
        Ok(())
    }

    #[inline(never)]
    fn await_outcome_further(
        &self,
        mut worker: Guard<'_, Worker>,
        (key, is_lent): (Key, bool),
        timeout: Option<Duration>,
    ) -> Result<Option<Result<Summary>>> {
        if let failure @ Some(_) = worker.service::<Messages>().collect(key, is_lent) {
            return Ok(failure);
        }
        self.wait_further(
            worker,
            timeout,
            || Topic::Message(key),
            |messages, _| messages.collect(key, is_lent),
        )
    }

    fn wait_further<T>(
        &self,
        worker: Guard<'_, Worker>,
        timeout: Option<Duration>,
        topic: impl Fn() -> Topic,
        mut ready: impl FnMut(&mut Messages, &mut Portals<'_>) -> Option<T>,
    ) -> Result<Option<T>> {
        match self
            .node()
            .runner()
            .wait_further(worker, &topic, timeout.or(Some(BRIEF)), |worker| worker.serve(&mut ready))?
        {
            None if timeout.is_none() => self.block(topic(), &mut ready),
            value => Ok(value),
        }
    }

    #[cold]
    fn block<T>(
        &self,
        topic: Topic,
        ready: &mut dyn FnMut(&mut Messages, &mut Portals<'_>) -> Option<T>,
    ) -> Result<Option<T>> {
        let (partner, stalls) = self.serve(|messages, _| {
            let partner = messages.partner(topic);
            messages.watch.waits.push(partner);
            (partner, messages.watch.stalls.0)
        });
        let mut ends = |messages: &mut Messages, portals: &mut Portals<'_>| {
            let value = ready(messages, portals).map(Ok);
            value.or_else(|| {
                messages.watch.stalls.1.clone().filter(|_| messages.watch.stalls.0 != stalls).map(Err)
            })
        };
        let outcome = self.node().runner().wait_on(|| topic, None, |worker| worker.serve(&mut ends));
        self.serve(|messages, _| {
            let waits = &mut messages.watch.waits;
            waits.iter().position(|&listed| listed == partner).map(|place| waits.swap_remove(place))
        });
        outcome?.transpose()
    }

    /// The error of a wait whose time is up. It lists what is unreceived, which shows up a mistyped tag.
    #[cold]
    pub(super) fn timed_out(&self, timeout: Option<Duration>, topic: Topic) -> Error {
        let lines = self.serve(|messages, portals| {
            [Vec::from_iter(messages.describe_topic(topic)), messages.lines(portals, &[Section::Unexpected])]
        });
        error!(TimedOut, "timed out after {:?}: {}", timeout.unwrap_or_default(), lines.concat().join("; "))
    }
}
