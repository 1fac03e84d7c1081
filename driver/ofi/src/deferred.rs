//! A domain's deferred work queue. Each piece is known by the address of its `struct fi_deferred_work`.

use std::ffi::c_int;

use portcullis::endpoint::raw::Work;

use crate::abi::{DeferredWork, Msg, MsgAtomic, MsgRma, MsgTagged, Op, OpCounter};
use crate::constants::*;
use crate::domain::Domain;
use crate::endpoint::Endpoint;
use crate::object::{Code, Pointer, Result, UNSUPPORTED, refuse};

impl Domain {
    pub fn queue_work(&self, deferred: &DeferredWork, work: Work) -> Result {
        let counter = deferred.triggering_counter.get()?;
        self.check_same(&counter.domain)?;
        if let Ok(completion) = deferred.completion_counter.get() {
            self.check_same(&completion.domain)?;
        }
        let name = std::ptr::from_ref(deferred).addr() as u64;
        Ok(self.worker.defer((counter.handle, deferred.threshold), name, work)?)
    }

    /// Makes the call that `work` stands for.
    fn queue_call<M, const N: usize>(
        &self,
        work: &DeferredWork,
        call: impl FnOnce(&Endpoint, &Op<M, N>) -> Result,
    ) -> Result {
        let op = work.op.cast::<Op<M, N>>().get()?;
        self.check_same(&op.endpoint.get()?.domain)?;
        call(op.endpoint.get()?, op)
    }

    fn queue(&self, work: &DeferredWork) -> Result {
        let later = Some(work);
        match work.op_type {
            0 => self.queue_call(work, |it, op: &Op<Msg>| op.message.receive(it, op.flags, later)),
            1 => self.queue_call(work, |it, op: &Op<Msg>| op.message.send(it, op.flags, later)),
            2 => self.queue_call(work, |it, op: &Op<MsgTagged>| op.message.receive(it, op.flags, later)),
            3 => self.queue_call(work, |it, op: &Op<MsgTagged>| op.message.send(it, op.flags, later)),
            4 => self.queue_call(work, |it, op: &Op<MsgRma>| op.message.read(it, op.flags, later)),
            5 => self.queue_call(work, |it, op: &Op<MsgRma>| op.message.write(it, op.flags, later)),
            6 => self
                .queue_call(work, |it, op: &Op<MsgAtomic>| op.message.start(it, &op.lists, op.flags, later)),
            7 => self.queue_call(work, |it, op: &Op<MsgAtomic, 1>| {
                op.message.start(it, &op.lists, op.flags, later)
            }),
            8 => self.queue_call(work, |it, op: &Op<MsgAtomic, 2>| {
                op.message.start(it, &op.lists, op.flags, later)
            }),
            9 | 10 if !work.completion_counter.is_null() => {
                Err(refuse(libc::EINVAL, "work on a counter takes no completion counter"))
            }
            9 | 10 => {
                let &OpCounter { counter, value } = work.op.cast().get()?;
                self.check_same(&counter.get()?.domain)?;
                let change = if work.op_type == 9 { Work::Set } else { Work::Add };
                self.queue_work(work, change(counter.get()?.handle, value))
            }
            _ => Err(UNSUPPORTED),
        }
    }
}

pub fn control(domain: &Domain, command: c_int, work: Pointer<DeferredWork>) -> Result {
    match command {
        QUEUE_WORK => domain.queue(work.get()?),
        CANCEL_WORK => match domain.worker.drop_deferred(|_, name| name != 0 && name == work.address())? {
            0 => Err(Code(libc::ENOENT)),
            _ => Ok(()),
        },
        FLUSH_WORK => {
            let only =
                work.get().and_then(|work| work.triggering_counter.get()).ok().map(|counter| counter.handle);
            domain
                .worker
                .drop_deferred(|counter, name| name != 0 && only.is_none_or(|only| only == counter))?;
            Ok(())
        }
        _ => Err(UNSUPPORTED),
    }
}
