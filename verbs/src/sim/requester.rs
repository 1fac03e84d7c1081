//! Queue pairs, and a request's life at the end that posts it.
//!
//! ```text
//! post ─ launch ─────► arrive ─┬─ send, write: lands piece by piece ─┬─► answer ─ complete, in order
//!   (waits for a fence         └─ read, atomic: served later, ───────┘
//!    or a read slot)              while later requests arrive
//! ```

use std::collections::VecDeque;
use std::io;
use std::ops::Range;

use super::Rule;
use super::memory::{Claim, Key, whole_pages};
use super::queues::Frees;
use super::state::{Id, Stage, State, Time, refusal};
use crate::{
    Access, AsyncEvent, Atomics, Completion, Operation, Path, PostError, QueuePairShape, ReceiveRequest,
    SendRequest, Status,
};

/// A send-queue slot is made of blocks of this size: one, and room for inline data.
const BLOCK: u64 = 64;

pub(super) struct Work {
    pub request: SendRequest,
    /// Its inline data, or the value that an atomic loaded.
    pub bytes: Vec<u8>,
    /// What is still to land, once the first piece has.
    pub pieces: Vec<Range<u32>>,
    /// When the processor has finished posting it.
    posted: Time,
    pub arrival: Time,
    pub tries: u8,
    /// Whether the responder is done with it.
    pub served: bool,
    pub status: Status,
    pub loses_result: bool,
    answered: bool,
}

impl Work {
    /// Whether it is a read or an atomic.
    pub fn fetches(&self) -> bool {
        matches!(self.request.operation, Operation::Read(_)) || self.is_atomic()
    }

    pub fn is_atomic(&self) -> bool {
        matches!(self.request.operation, Operation::FetchAdd(..) | Operation::CompareSwap { .. })
    }

    /// What it needs of local memory.
    pub fn claim(&self) -> Claim {
        let SendRequest { local, inline, .. } = self.request;
        Claim {
            key: Key::Local(local.key),
            address: local.address,
            length: if inline { 0 } else { local.length },
            access: if self.fetches() { Access::LOCAL_WRITE } else { Access::empty() },
        }
    }
}

pub(super) struct QueuePair {
    pub device: usize,
    pub domain: Id,
    pub completions: Id,
    pub receives: Id,
    pub path: Option<Path>,
    /// Whether its path has been checked against the peer's.
    pub vetted: bool,
    pub failed: bool,
    /// Whether its user has asked for the error state.
    pub disconnected: bool,
    /// The receive that a message is landing in.
    pub landing: Option<ReceiveRequest>,
    /// The memory windows that are bound to it.
    pub windows: u32,
    depth: u64,
    inline: u32,
    pinned: u64,
    /// The requests from number `completed` on.
    pub outstanding: VecDeque<Work>,
    pub freed: u64,
    pub completed: u64,
    pub arrived: u64,
    pub launched: u64,
    /// Reads and atomics that are launched and not completed.
    fetching: u8,
}

impl State {
    pub fn pair(&mut self, id: Id) -> &mut QueuePair {
        self.queue_pairs.get_mut(&id).expect("a live queue pair")
    }

    pub fn work(&mut self, id: Id, request: u64) -> &mut Work {
        let pair = self.pair(id);
        &mut pair.outstanding[(request - pair.completed) as usize]
    }

    pub fn is_outstanding(&self, id: Id, request: u64) -> bool {
        self.queue_pairs
            .get(&id)
            .is_some_and(|pair| request >= pair.completed && !self.devices[pair.device].dead)
    }

    /// Whether a queue pair is soft-RoCE's, and tries for ever.
    pub fn is_tireless(&self, id: Id) -> bool {
        let pair = &self.queue_pairs[&id];
        self.devices[pair.device].pose.is_software && pair.path.is_some_and(|path| path.retries == 7)
    }

    pub fn create_queue_pair(&mut self, device: usize, shape: &QueuePairShape) -> io::Result<Id> {
        let id = self.new_id();
        let owner = &mut self.devices[device];
        let limits = owner.pose.capabilities;
        if shape.port != owner.port.number
            || shape.inline > owner.pose.max_inline
            || shape.send_depth.max(shape.receive_depth) > limits.max_queue_depth
        {
            return Err(refusal(libc::EINVAL));
        }
        if owner.counts.queue_pairs >= limits.max_queue_pairs.into() {
            return Err(refusal(libc::ENOMEM));
        }
        let depth = u64::from(shape.send_depth);
        let pinned = whole_pages(depth * (u64::from(shape.inline) + 36).next_multiple_of(BLOCK));
        owner.pin(pinned)?;
        if shape.shared_receives.is_none() {
            self.create_receives(device, id, shape.receive_depth)
                .inspect_err(|_| self.devices[device].unpin(pinned))?;
        }
        self.devices[device].counts.queue_pairs += 1;
        let pair = QueuePair {
            device,
            domain: shape.domain.0 as Id,
            completions: shape.completions.0 as Id,
            receives: shape.shared_receives.map_or(id, |queue| queue.0 as Id),
            path: None,
            vetted: false,
            failed: false,
            disconnected: false,
            landing: None,
            windows: 0,
            depth,
            inline: shape.inline,
            pinned,
            outstanding: VecDeque::new(),
            freed: 0,
            completed: 0,
            arrived: 0,
            launched: 0,
            fetching: 0,
        };
        self.queue_pairs.insert(id, pair);
        Ok(id)
    }

    pub fn connect(&mut self, id: Id, path: &Path) -> io::Result<()> {
        let QueuePair { device, failed, path: old, .. } = self.queue_pairs[&id];
        if failed || old.is_some() {
            return Err(refusal(libc::EINVAL));
        }
        let (limits, port) = (self.devices[device].pose.capabilities, &self.devices[device].port);
        let routed = match path.global {
            Some((index, _)) => port.gids.iter().any(|gid| gid.index == index),
            None => !port.needs_global_route,
        };
        let broken = if !routed || path.port != port.number {
            Rule::Addressing
        } else if path.mtu > port.mtu {
            Rule::PathMtu
        } else if path.reads_issued > limits.max_reads_issued || path.reads_served > limits.max_reads_served {
            Rule::ReadDepth
        } else {
            self.pair(id).path = Some(*path);
            self.devices[device].counts.connections += 1;
            self.devices[device].latest_path = Some(*path);
            return Ok(());
        };
        self.violate(device, broken, format!("the port or the device cannot serve {path:?}"));
        Err(refusal(libc::EINVAL))
    }

    pub fn destroy_queue_pair(&mut self, id: Id) {
        let QueuePair { device, disconnected, windows, .. } = *self.pair(id);
        self.land_relaxed(device);
        if windows > 0 {
            self.violate(
                device,
                Rule::WindowMisused,
                format!("queue pair {id} went before {windows} of its windows"),
            );
        }
        if self.devices[device].draining.extract_if(.., |&mut it| it == id).count() > 0 && disconnected {
            let detail = format!("queue pair {id} may still have held a shared receive");
            self.violate(device, Rule::DestroyedTooSoon, detail);
        }
        while self.take_oldest(id).is_some() {}
        let pair = self.queue_pairs.remove(&id).expect("a live queue pair");
        if self.random.bool() {
            self.purge(pair.completions, id);
        }
        self.destroy_receives(id);
        self.devices[pair.device].unpin(pair.pinned);
        self.devices[pair.device].counts.queue_pairs -= 1;
    }

    /// # Safety
    ///
    /// As for [`Adapter::post_send`](crate::Adapter::post_send).
    pub unsafe fn post_sends(&mut self, id: Id, chain: &[SendRequest]) -> Result<(), PostError> {
        let device = self.pair(id).device;
        self.devices[device].counts.doorbells += 1;
        self.charge(
            self.costs.doorbell_nanoseconds + self.costs.work_request_nanoseconds * chain.len() as f64,
        );
        let outcome = chain.iter().enumerate().try_for_each(|(posted, request)| {
            // SAFETY: the caller's promise.
            unsafe { self.enqueue(id, request) }.map_err(|code| PostError { posted, cause: refusal(code) })
        });
        if self.pair(id).failed {
            self.fail(id)
        } else {
            self.launch(id)
        }
        outcome
    }

    /// # Safety
    ///
    /// Inline data must be readable.
    unsafe fn enqueue(&mut self, id: Id, request: &SendRequest) -> Result<(), i32> {
        let device = self.pair(id).device;
        match &mut self.devices[device].failing_posts {
            Some((0, code)) => return Err(*code),
            Some((left, _)) => *left -= 1,
            None => {}
        }
        let mut work = Work {
            request: *request,
            bytes: Vec::new(),
            pieces: Vec::new(),
            posted: self.processor_time(),
            arrival: 0,
            tries: 0,
            served: false,
            status: Status::SUCCESS,
            loses_result: false,
            answered: false,
        };
        work.loses_result = work.is_atomic()
            && (self.devices[device].loses_atomic_results
                || self.is_tireless(id)
                    && self.pair(id).outstanding.iter().any(|earlier| !earlier.fetches())
                    && self.random.bool());
        if work.fetches() && !work.is_atomic() {
            let left = &mut self.devices[device].reads_until_loss;
            work.loses_result = *left == Some(0);
            *left = left.and_then(|left| left.checked_sub(1));
        }
        if let Some((rule, detail)) = self.objection(id, &work) {
            self.violate(device, rule, detail);
            return Err(if rule == Rule::SendQueueOverrun { libc::ENOMEM } else { libc::EINVAL });
        }
        if request.inline {
            // SAFETY: the caller's promise.
            work.bytes = unsafe { self.load(device, request.local.address, request.local.length as usize) };
        }
        self.count_user(&work, 1);
        self.devices[device].counts.work_requests += 1;
        self.pair(id).outstanding.push_back(work);
        Ok(())
    }

    fn objection(&self, id: Id, work: &Work) -> Option<(Rule, String)> {
        let pair = &self.queue_pairs[&id];
        let (device, length) = (&self.devices[pair.device], work.request.local.length);
        Some(if pair.path.is_none() && !pair.failed {
            (Rule::NotConnected, "a request was posted before the connection was made".into())
        } else if pair.completed + pair.outstanding.len() as u64 - pair.freed >= pair.depth {
            let detail = format!("all {} slots wait for a signalled completion to be polled", pair.depth);
            (Rule::SendQueueOverrun, detail)
        } else if work.request.inline && (work.fetches() || length > pair.inline) {
            (
                Rule::Unsupported,
                format!("only sends and writes of {} bytes go inline, not this of {length}", pair.inline),
            )
        } else if length > device.port.max_message {
            (Rule::Unsupported, format!("a message of {length} bytes is too long for the port"))
        } else if self.is_tireless(id) && pair.path.is_some_and(|path| length > path.mtu.into()) {
            (Rule::Unsupported, format!("soft-RoCE cannot safely repeat a request of {length} bytes"))
        } else if device.pose.is_software
            && work.request.fenced
            && work.fetches()
            && pair.path.is_some_and(|path| path.timeout_exponent > 0)
        {
            (Rule::Unsupported, "soft-RoCE's timer can make a fenced read or atomic wait for itself".into())
        } else if work.is_atomic() && device.pose.capabilities.atomics == Atomics::None {
            (Rule::Unsupported, "the device has no atomics".into())
        } else if work.is_atomic() && length != 8 {
            (Rule::AtomicAlignment, format!("an atomic fetches 8 bytes, not {length}"))
        } else if work.fetches() && pair.path.is_some_and(|path| path.reads_issued == 0) {
            (Rule::ReadDepth, "the queue pair may issue no read or atomic".into())
        } else {
            return None;
        })
    }

    fn count_user(&mut self, work: &Work, change: i32) {
        let claim = work.claim();
        let region = claim.key.region().filter(|_| claim.length > 0);
        if let Some(region) = region.and_then(|id| self.regions.get_mut(&id)) {
            region.users = region.users.saturating_add_signed(change);
        }
    }

    /// Puts on the wire whatever neither a fence nor the read depth holds back.
    pub fn launch(&mut self, id: Id) {
        loop {
            let (now, pair) = (self.now, self.pair(id));
            let (request, device) = (pair.launched, pair.device);
            let (Some(work), Some(path)) =
                (pair.outstanding.get((request - pair.completed) as usize), pair.path)
            else {
                return;
            };
            if work.request.fenced && pair.fetching > 0
                || work.fetches() && pair.fetching >= path.reads_issued
            {
                return;
            }
            if work.posted > now {
                let delay = work.posted - now;
                return self.schedule(delay, Stage::Launch, id, request);
            }
            let (SendRequest { operation, local, .. }, first_in_line) =
                (work.request, pair.arrived == request);
            pair.fetching += u8::from(work.fetches());
            pair.launched += 1;
            let target = self.queue_pairs.get(&path.number).map_or(device, |peer| peer.device);
            let arrival = match operation {
                Operation::Bind { .. } | Operation::Invalidate(_) => now,
                Operation::Read(_) => self.transmit(device, target, 0),
                _ => self.transmit(device, target, local.length),
            };
            self.work(id, request).arrival = arrival;
            if first_in_line {
                self.schedule(arrival - self.now, Stage::Arrive, id, request);
            }
        }
    }

    pub fn answer(&mut self, id: Id, request: u64) {
        self.work(id, request).answered = true;
        while self.pair(id).outstanding.front().is_some_and(|work| work.answered) {
            let work = self.take_oldest(id).expect("seen above");
            self.pair(id).fetching -= u8::from(work.fetches());
            self.report(id, &work, work.status);
            if work.status != Status::SUCCESS {
                return self.fail(id);
            }
        }
        self.launch(id);
    }

    fn take_oldest(&mut self, id: Id) -> Option<Work> {
        let pair = self.pair(id);
        let work = pair.outstanding.pop_front()?;
        pair.completed += 1;
        self.count_user(&work, -1);
        Some(work)
    }

    fn report(&mut self, id: Id, work: &Work, status: Status) {
        if work.request.signalled || status != Status::SUCCESS {
            let frees = Frees::Sends(self.pair(id).completed);
            self.complete(Completion::new(work.request.id, id, status), frees);
        }
    }

    /// Enters the error state, in which everything is flushed, signalled or not.
    pub fn fail(&mut self, id: Id) {
        let QueuePair { device, receives, failed, .. } = *self.pair(id);
        self.pair(id).failed = true;
        while let Some(work) = self.take_oldest(id) {
            self.report(id, &work, Status::FLUSHED);
        }
        if receives == id {
            self.end_receive(id, Status::FLUSHED, 0, None);
            self.flush_receives(id);
        } else if !failed {
            self.devices[device].draining.push(id);
        }
    }

    /// Gives back the shared receives that failed queue pairs hold. It is left until the device's
    /// user asks for events, which is as late as it can be.
    pub fn drain(&mut self, device: usize) {
        for id in std::mem::take(&mut self.devices[device].draining) {
            self.end_receive(id, Status::FLUSHED, 0, None);
            self.devices[device].events.push_back(AsyncEvent::LastReceiveReached(id));
        }
    }
}
