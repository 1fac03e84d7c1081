//! How a caller starts an operation, and comes by its result.

use std::sync::Arc;

use zerocopy::{FromBytes, IntoBytes};

use super::call::{Call, SHORT};
use super::operation::{Input, Operation};
use super::{Collectives, gather};
use crate::error::error;
use crate::inspect::Topic;
use crate::job::pending::Claim;
use crate::node::Worker;
use crate::{Buffer, Error, Job, Pending, Rank, Result};

/// A team, as the job's threads reach it.
#[derive(Clone, Copy)]
pub(super) struct Caller<'a> {
    pub job: &'a Job,
    pub team: usize,
}

impl Caller<'_> {
    /// Passes on the outcome of checking a call's arguments. A refusal fails it on every member.
    #[inline]
    pub fn check<T>(self, outcome: Result<T>) -> Result<T> {
        outcome.map_err(|cause| self.refuse(cause))
    }

    #[cold]
    fn refuse(self, cause: Error) -> Error {
        let mut worker = self.job.node().runner().lock();
        worker.serve(|collectives: &mut Collectives, portals| collectives.refuse(portals, self.team, cause))
    }

    #[inline(always)]
    fn start(self, call: Call, input: Input<'_>) -> Result<usize> {
        let mut worker = self.job.node().runner().enter()?;
        worker.serve(
            #[inline(always)]
            |collectives: &mut Collectives, portals| collectives.start(portals, self.team, call, input),
        )
    }

    /// Runs an operation to its end, with no allocation if `data` is short. The result replaces
    /// `data`, which is sent only if this rank `contributes`.
    #[inline]
    pub fn run(self, call: Call, data: &mut [u8], contributes: bool) -> Result<()> {
        if data.len() > SHORT {
            return self.run_long(call, data, contributes);
        }
        let key = self.start(call, Input::Short(if contributes { data } else { &ZEROS[..data.len()] }))?;
        let runner = self.job.node().runner();
        let outcome = runner.wait_on(
            || Topic::Collective(key),
            None,
            |worker| {
                worker.serve(|it: &mut Collectives, _| {
                    it.claim(key, |operation| operation.value.copy_out(0, data))
                })
            },
        );
        match outcome {
            Ok(Some(outcome)) => outcome,
            unfinished => {
                runner.lock().serve(|collectives: &mut Collectives, _| collectives.abandon(key));
                Err(unfinished.err().unwrap_or_else(|| error!(TimedOut, "{call} did not finish")))
            }
        }
    }

    /// A wait can be aborted, so peers must not be given the caller's own memory.
    #[inline(never)]
    fn run_long(self, call: Call, data: &mut [u8], contributes: bool) -> Result<()> {
        let buffer =
            self.check(if contributes { Buffer::from_slice(data) } else { Buffer::zeroed(data.len()) })?;
        self.start_in(call, buffer, contributes)?.wait()?.read(0, data)
    }

    /// Starts an operation whose result replaces what `buffer` holds.
    pub fn start_in(self, call: Call, buffer: Buffer, contributes: bool) -> Result<Pending<Buffer>> {
        let key = match buffer.len() {
            length if length > SHORT => self.start(call, Input::Long(&buffer)),
            _ if contributes => self.start(call, Input::Short(&buffer.to_vec())),
            length => self.start(call, Input::Short(&ZEROS[..length])),
        }?;
        Ok(self.pending(key, move |operation| {
            let length = operation.call.short_length();
            buffer.copy_range(0, &operation.value, 0, length);
            Ok(buffer.clone())
        }))
    }

    pub fn start_barrier(self, call: Call) -> Result<Pending<()>> {
        Ok(self.pending(self.start(call, Input::Short(&[]))?, |_| Ok(())))
    }

    pub fn start_allgather<T: FromBytes + IntoBytes>(
        self,
        call: Call,
        contribution: &[u8],
        members: Arc<[Rank]>,
    ) -> Result<Pending<Vec<Vec<T>>>> {
        let record = self.check(gather::record(self.job.rank(), contribution))?;
        let key = self.start(call, Input::Short(&record))?;
        Ok(self.pending(key, move |operation| gather::contributions(&operation.spare, &members)))
    }

    fn pending<T>(
        self,
        key: usize,
        result: impl Fn(&mut Operation) -> Result<T> + Send + Sync + 'static,
    ) -> Pending<T> {
        Pending::new(self.job, Started { key, result })
    }
}

static ZEROS: [u8; SHORT] = [0; SHORT];

struct Started<F> {
    key: usize,
    result: F,
}

impl<T, F: Fn(&mut Operation) -> Result<T> + Send + Sync> Claim<T> for Started<F> {
    fn take(&mut self, worker: &mut Worker) -> Option<Result<T>> {
        worker
            .serve(|collectives: &mut Collectives, _| collectives.claim(self.key, &self.result))
            .map(Result::flatten)
    }

    fn topic(&self) -> Topic {
        Topic::Collective(self.key)
    }

    fn abandon(&mut self, worker: &mut Worker) {
        worker.serve(|collectives: &mut Collectives, _| collectives.abandon(self.key));
    }
}
