//! Waiting as a future, on any executor: look, arm, look again, and leave a waker for the next news.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use super::{Machine, Runner, Shared};
use crate::inspect::Topic;
use crate::{ProgressMode, Result};

/// Shows a pending future among the machine's waits, until it is dropped outside the lease.
/// It is boxed, to add one word to the future.
pub(crate) struct Listing<M: Machine> {
    shared: Arc<Shared<M>>,
    key: usize,
}

impl<M: Machine> Drop for Listing<M> {
    fn drop(&mut self) {
        if !self.shared.owner.is_ancestor() {
            self.shared.lock().unlist_future(self.key);
        }
    }
}

impl<M: Machine> Runner<M> {
    /// [`Self::wait_on`] as a future.
    pub(crate) async fn wait_async<T>(
        &self,
        topic: Topic,
        mut ready: impl FnMut(&mut M) -> Option<T>,
    ) -> Result<T> {
        let mut listing = None;
        poll_fn(|context| self.poll(context, (topic, &mut listing), &mut ready)).await
    }

    /// One poll of such a future, which keeps its `listing` from one to the next.
    pub(crate) fn poll<T>(
        &self,
        context: &Context<'_>,
        (topic, listing): (Topic, &mut Option<Box<Listing<M>>>),
        ready: impl FnMut(&mut M) -> Option<T>,
    ) -> Poll<Result<T>> {
        let polled = self.look_or_enlist(context, ready);
        let earlier = listing.take();
        if polled.is_pending() {
            *listing = earlier.or_else(|| self.list(topic));
        }
        polled
    }

    fn look_or_enlist<T>(
        &self,
        context: &Context<'_>,
        mut ready: impl FnMut(&mut M) -> Option<T>,
    ) -> Poll<Result<T>> {
        if let Some(value) = self.wait(Some(Duration::ZERO), &mut ready).transpose() {
            return Poll::Ready(value);
        }
        let mut machine = self.lock();
        machine.arm();
        let worked = machine.progress();
        if let Some(value) = ready(&mut machine) {
            return Poll::Ready(Ok(value));
        }
        machine.aborted().map_or(Ok(()), Err)?;
        if worked || self.shared.mode == ProgressMode::Manual {
            drop(machine);
            context.waker().wake_by_ref();
        } else {
            machine.enlist(context.waker());
        }
        Poll::Pending
    }

    fn list(&self, topic: Topic) -> Option<Box<Listing<M>>> {
        let key = self.lock().list_future(topic)?;
        Some(Box::new(Listing { shared: Arc::clone(&self.shared), key }))
    }
}
