//! What all transfers have in common: their flags, who hears of their ends, and when they start.

use std::sync::atomic::Ordering::Relaxed;

use portcullis::endpoint::Address;
use portcullis::endpoint::raw::{Kind, Level, Look, Notice, Queue, Receive, Transfer, Work};
use portcullis::{Buffer, portals};

use crate::abi::{DeferredWork, TriggeredContext};
use crate::constants::*;
use crate::endpoint::{Endpoint, Side};
use crate::object::{Code, Pointer, Result, refuse};

/// What a call says, beside what it moves.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    /// The peer's index in the address vector.
    pub peer: u64,
    pub context: u64,
    pub flags: u64,
    pub data: u64,
    /// The deferred work that it is, if any.
    pub work: Option<&'a DeferredWork>,
}

/// No flag of libfabric's: the call is one of those that never complete, unless they fail.
const SILENT: u64 = 1 << 63;

impl Call<'_> {
    #[inline(always)]
    pub fn new(peer: u64, context: u64, flags: u64) -> Self {
        Self { peer, context, flags: flags & !SILENT, data: 0, work: None }
    }

    #[inline(always)]
    pub fn inject(peer: u64) -> Self {
        Self { flags: INJECT | SILENT, ..Self::new(peer, 0, 0) }
    }

    #[inline(always)]
    pub fn with_data(self, data: u64) -> Self {
        Self { data, flags: self.flags | REMOTE_CQ_DATA, ..self }
    }

    #[inline(always)]
    fn notice(self, side: Side, counter: Option<portals::Counter>) -> Notice {
        let is_quiet = self.flags & SILENT != 0 || (self.flags | side.forced_flags) & COMPLETION == 0;
        let notice = Notice { context: self.context, queue: side.queue, is_quiet, counters: [counter, None] };
        self.work.map_or(notice, |work| {
            // Its endpoint hears of it only if it asks.
            let notice = if self.flags & COMPLETION != 0 {
                notice
            } else {
                Notice { queue: Queue::NONE, ..Notice::NONE }
            };
            let (ours, its) = (notice.counters[0], work.completion_counter.get().ok().map(|it| it.handle));
            Notice {
                context: self.context,
                counters: [its.or(ours), ours.filter(|_| its.is_some() && its != ours)],
                ..notice
            }
        })
    }

    #[inline(always)]
    fn is_deferred(self) -> bool {
        self.flags & TRIGGER != 0 || self.work.is_some()
    }
}

impl Endpoint {
    /// A call that takes no flags of its own.
    #[inline(always)]
    pub fn transmitting(&self, peer: u64, context: u64) -> Call<'static> {
        Call::new(peer, context, self.transmit_flags.load(Relaxed))
    }

    #[inline(always)]
    pub fn receiving(&self, peer: u64, context: u64) -> Call<'static> {
        Call::new(peer, context, self.receive_flags.load(Relaxed))
    }

    #[inline(always)]
    pub fn transmit(&self, call: Call<'_>, make: impl FnOnce((u16, Address)) -> Transfer) -> Result {
        let (enabled, flags) = (self.enabled()?, call.flags);
        let mut transfer = make((self.number, enabled.vector.get(call.peer)?));
        let counted = match transfer.kind() {
            Kind::Read | Kind::Fetch => 2,
            Kind::Write | Kind::Atomic => 3,
            _ => 0,
        };
        transfer.notice = call.notice(enabled.transmit, enabled.counters[counted]);
        transfer.is_fenced = flags & FENCE != 0;
        if flags & (TRANSMIT_COMPLETE | DELIVERY_COMPLETE | MATCH_COMPLETE | COMMIT_COMPLETE) != 0 {
            if flags & COMMIT_COMPLETE != 0 {
                return Err(Code(EBADFLAGS));
            }
            transfer.level = if flags & MATCH_COMPLETE != 0 { Level::Matched } else { Level::Delivered };
        }
        if flags & REMOTE_CQ_DATA != 0 {
            transfer.set_data(call.data);
        }
        if flags & INJECT != 0 {
            transfer.set_copied();
        }
        if call.is_deferred() {
            self.defer(call, Work::Transfer(transfer))
        } else if self.domain.worker.start(transfer)? {
            Ok(())
        } else {
            Err(Code(libc::EAGAIN))
        }
    }

    /// `tag` is a tag and its bits that are ignored.
    #[inline(always)]
    pub fn receive(&self, call: Call<'_>, buffer: Buffer, tag: Option<(u64, u64)>) -> Result {
        let (enabled, flags) = (self.enabled()?, call.flags);
        let is_directed = self.is_directed
            && call.peer != ADDR_UNSPEC
            && (tag.is_none() || flags & (CLAIM | PEEK) != CLAIM);
        let takes_many = tag.is_none() && flags & MULTI_RECV != 0;
        let receive = Receive {
            endpoint: self.number,
            source: if is_directed { Some(enabled.vector.get(call.peer)?) } else { None },
            tag,
            buffer,
            min_free: if takes_many { self.min_multi_receive.load(Relaxed).max(1) } else { 0 },
            notice: call.notice(enabled.receive, enabled.counters[1]),
        };
        if call.is_deferred() || tag.is_some() && flags & (PEEK | CLAIM) != 0 {
            let Call { context, flags, work, .. } = call;
            return self.receive_otherwise(context, flags, work, Receive { ..receive });
        }
        Ok(self.domain.worker.receive(receive)?)
    }

    /// It takes its call in parts, which leaves that in registers on the usual path.
    #[cold]
    fn receive_otherwise(
        &self,
        context: u64,
        flags: u64,
        work: Option<&DeferredWork>,
        receive: Receive,
    ) -> Result {
        let call = Call { work, ..Call::new(ADDR_UNSPEC, context, flags) };
        let (worker, discards) = (&self.domain.worker, call.flags & DISCARD != 0);
        match call.flags & (PEEK | CLAIM) {
            0 => self.defer(call, Work::Receive(receive)),
            _ if call.is_deferred() => Err(refuse(EBADFLAGS, "a peek or a claim cannot wait for a trigger")),
            CLAIM => Ok(worker.receive_claimed(&receive, discards)?),
            _ if discards => Ok(worker.look(&receive, Look::Discard)?),
            PEEK => Ok(worker.look(&receive, Look::Peek)?),
            _ => Ok(worker.look(&receive, Look::Claim)?),
        }
    }

    #[cold]
    fn defer(&self, call: Call<'_>, work: Work) -> Result {
        if let Some(deferred) = call.work {
            return self.domain.queue_work(deferred, work);
        }
        let context = Pointer::<TriggeredContext>::from_address(call.context).get()?;
        if context.event_type != TRIGGER_THRESHOLD {
            return Err(refuse(libc::ENOSYS, "the only trigger is a counter's threshold"));
        }
        let counter = context.counter.get()?;
        self.domain.check_same(&counter.domain)?;
        Ok(self.domain.worker.defer((counter.handle, context.threshold), 0, work)?)
    }
}
