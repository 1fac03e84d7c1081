//! How a caller starts an operation, and comes by its result.

use super::Collectives;
use super::algorithms::Shape;
use super::areas::Memory;
use super::operation::Operation;
use crate::error::error;
use crate::inspect::Topic;
use crate::job::pending::Claim;
use crate::node::Worker;
use crate::{Error, Job, Pending, Result};

/// A team, as the job's threads reach it.
#[derive(Clone, Copy)]
pub(super) struct Caller<'a> {
    pub job: &'a Job,
    pub team: usize,
}

/// A blocking call's operation. If the call ends first, this takes the operation off the call's memory.
struct Lent<'a> {
    job: &'a Job,
    key: usize,
}

impl Drop for Lent<'_> {
    #[cold]
    fn drop(&mut self) {
        self.job.node().runner().lock().with(|it: &mut Collectives, core| it.withdraw(core, self.key));
    }
}

impl Caller<'_> {
    /// Passes on the outcome of checking a call's arguments. A refusal fails it on every member.
    #[inline(always)]
    pub fn check<T>(self, outcome: Result<T>) -> Result<T> {
        outcome.map_err(|cause| self.refuse(cause))
    }

    #[cold]
    fn refuse(self, cause: Error) -> Error {
        match self.job.node().runner().enter() {
            Ok(mut worker) => worker.with(|it: &mut Collectives, core| it.refuse(core, self.team, cause)),
            Err(inherited) => inherited,
        }
    }

    #[inline(always)]
    fn launch(self, shape: &Shape<'_>, memory: impl FnOnce() -> Memory) -> Result<usize> {
        let mut worker = self.job.node().runner().enter()?;
        let (collectives, core) = worker.handler::<Collectives>();
        collectives.start(core, self.team, shape, memory)
    }

    /// Runs an operation to its end, in the caller's own memory.
    #[inline(never)]
    pub fn run(self, shape: &Shape<'_>, input: &[u8], output: &mut [u8]) -> Result<()> {
        let key = self.launch(shape, || Memory::borrowed(input, output))?;
        let lent = Lent { job: self.job, key };
        let outcome = self.job.node().runner().wait_on(
            || Topic::Collective(key),
            None,
            #[inline(always)]
            move |worker| worker.handler::<Collectives>().0.claim(key, |_| ()),
        )?;
        let outcome = outcome.ok_or_else(|| error!(TimedOut, "{} did not finish", shape.call))?;
        std::mem::forget(lent);
        outcome
    }

    /// Starts an operation, whose `result` is made once it has ended well.
    pub fn start<T>(
        self,
        shape: &Shape<'_>,
        memory: Memory,
        result: impl Fn(&Operation) -> Result<T> + Send + Sync + 'static,
    ) -> Result<Pending<T>> {
        Ok(Pending::new(self.job, Started { key: self.launch(shape, || memory)?, result }))
    }
}

struct Started<F> {
    key: usize,
    result: F,
}

impl<T, F: Fn(&Operation) -> Result<T> + Send + Sync> Claim<T> for Started<F> {
    fn take(&mut self, worker: &mut Worker) -> Option<Result<T>> {
        worker.handler::<Collectives>().0.claim(self.key, &self.result).map(Result::flatten)
    }

    fn topic(&self) -> Topic {
        Topic::Collective(self.key)
    }

    fn abandon(&mut self, worker: &mut Worker) {
        worker.handler::<Collectives>().0.abandon(self.key);
    }
}
