//! Waiting as a future, on any executor: look, arm, look again, and leave a waker among the [`Tasks`](super::Tasks).

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use super::tasks::TaskKey;
use super::{Guard, Machine, Runner, Shared};
use crate::inspect::Topic;
use crate::{ProgressMode, Result};

/// Keeps a pending future among the machine's tasks and its waits, until it is dropped outside the lease.
/// It is boxed, to add one word to the future.
pub(crate) struct Listing<M: Machine> {
    shared: Arc<Shared<M>>,
    task: TaskKey,
    wait: Option<usize>,
}

impl<M: Machine> Drop for Listing<M> {
    fn drop(&mut self) {
        if self.shared.owner.is_ancestor() {
            return;
        }
        let mut machine = self.shared.lock();
        let waker = machine.tasks().remove(self.task);
        if let Some(wait) = self.wait {
            machine.unlist_future(wait);
        }
        drop(machine);
        drop(waker);
    }
}

impl<M: Machine> Runner<M> {
    /// [`Self::wait_on`] as a future. Whatever makes `ready` give a value must wake the tasks of `topic`.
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
        let polled = self.look_or_enlist(context, (topic, listing), ready);
        if polled.is_ready() {
            *listing = None;
        }
        polled
    }

    fn look_or_enlist<T>(
        &self,
        context: &Context<'_>,
        (topic, listing): (Topic, &mut Option<Box<Listing<M>>>),
        mut ready: impl FnMut(&mut M) -> Option<T>,
    ) -> Poll<Result<T>> {
        if let Some(value) = self.wait(Some(Duration::ZERO), &mut ready).transpose() {
            return Poll::Ready(value);
        }
        let waker = context.waker().clone();
        let mut machine = self.lock();
        machine.arm();
        let worked = machine.progress();
        if let Some(value) = ready(&mut machine) {
            return Poll::Ready(Ok(value));
        }
        if let Some(cause) = machine.aborted() {
            return Poll::Ready(Err(cause));
        }
        let task = listing.get_or_insert_with(|| self.list(&mut machine, topic)).task;
        let earlier = machine.tasks().sleep(task, waker);
        machine.note_sleeper();
        drop(machine);
        drop(earlier);
        if worked || self.shared.mode == ProgressMode::Manual {
            context.waker().wake_by_ref();
        }
        Poll::Pending
    }

    fn list(&self, machine: &mut Guard<'_, M>, topic: Topic) -> Box<Listing<M>> {
        let (task, wait) = (machine.tasks().insert(topic), machine.list_future(topic));
        Box::new(Listing { shared: Arc::clone(&self.shared), task, wait })
    }
}
