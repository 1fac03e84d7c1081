//! A request's life at the end that serves it.

use std::ops::Range;

use super::Rule;
use super::memory::{Claim, Key};
use super::queues::Frees;
use super::state::{Id, Stage, State, Time};
use crate::{
    Access, AsyncEvent, Atomics, Completion, GidKind, LinkLayer, Operation, Path, Port, RemoteAddress,
    SendRequest, Status,
};

const NOT_READY_DELAY: Time = 640_000;
const HELD_UP: Time = 30_000_000;
/// The longest time between two pieces of a message, or an atomic's load and its store.
const GAP: Time = 200;

/// A request, and the queue pairs and devices at its two ends.
#[derive(Clone, Copy)]
struct Transfer {
    requester: Id,
    number: u64,
    request: SendRequest,
    origin: usize,
    responder: Id,
    target: usize,
}

/// Why a request did not get further.
enum Setback {
    /// Nothing answered.
    Silence,
    /// There was no receive for it.
    NotReady,
    /// It ends with this status.
    Failed(Status),
}

/// Whether packets that follow `path` out of the port `from` reach the port `to`.
fn reaches(path: &Path, from: &Port, to: &Port) -> bool {
    let gid = |address| to.gids.iter().any(|gid| gid.address == address);
    match (from.link_layer, path.global) {
        _ if from.link_layer != to.link_layer => false,
        (LinkLayer::InfiniBand, None) => path.lid == to.lid && !to.needs_global_route,
        (LinkLayer::InfiniBand, Some((_, address))) => path.lid == to.lid && gid(address),
        (LinkLayer::Ethernet, None) => false,
        // Hosts are a router apart, which only RoCE v2 with a routable address crosses.
        (LinkLayer::Ethernet, Some((index, address))) => {
            let source = &from.gids[usize::from(index)];
            let routable =
                source.kind == GidKind::RoceV2 && source.ipv4().and(address.to_ipv4_mapped()).is_some();
            gid(address) && (routable || source.address == address)
        }
    }
}

impl State {
    pub fn arrive(&mut self, id: Id, number: u64) {
        let request = self.work(id, number).request;
        let outcome = match self.serve_locally(id, request) {
            Some(is_sound) => {
                let work = self.work(id, number);
                (work.served, work.status) =
                    (true, if is_sound { Status::SUCCESS } else { Status::LOCAL_PROTECTION });
                self.schedule(0, Stage::Answer, id, number);
                Ok(true)
            }
            None => self.meet(id, number).and_then(|transfer| self.accept(transfer)),
        };
        match outcome {
            Ok(true) => {
                let pair = self.pair(id);
                pair.arrived += 1;
                if pair.arrived < pair.launched {
                    let delay = self.work(id, number + 1).arrival.saturating_sub(self.now);
                    self.schedule(delay, Stage::Arrive, id, number + 1);
                }
            }
            Ok(false) => self.continue_soon(Stage::Arrive, id, number),
            Err(setback) => self.suffer(setback, Stage::Arrive, id, number),
        }
    }

    pub fn serve(&mut self, id: Id, number: u64) {
        match self.meet(id, number).and_then(|transfer| self.fetch(transfer)) {
            Ok(true) => self.finish(id, number, Status::SUCCESS),
            Ok(false) => self.continue_soon(Stage::Serve, id, number),
            Err(setback) => self.suffer(setback, Stage::Serve, id, number),
        }
    }

    fn continue_soon(&mut self, stage: Stage, id: Id, number: u64) {
        let gap = self.random.u64(1..=GAP);
        self.schedule(gap, stage, id, number);
    }

    fn suffer(&mut self, setback: Setback, stage: Stage, id: Id, number: u64) {
        let path = self.pair(id).path.expect("only a connected queue pair launches");
        let is_tireless = self.is_tireless(id);
        let work = self.work(id, number);
        match setback {
            Setback::NotReady => self.schedule(NOT_READY_DELAY, stage, id, number),
            Setback::Failed(status) => self.finish(id, number, status),
            // A path with no timer is for where nothing is lost, so a silence only holds its packets up.
            Setback::Silence if path.timeout_exponent == 0 => {
                work.tries = 1;
                self.schedule(HELD_UP, stage, id, number);
            }
            Setback::Silence if work.tries < path.retries || is_tireless => {
                work.tries = work.tries.saturating_add(1);
                self.schedule(4096 << path.timeout_exponent, stage, id, number);
            }
            Setback::Silence => {
                (work.served, work.status) = (true, Status::RETRIES_EXCEEDED);
                self.schedule(4096 << path.timeout_exponent, Stage::Answer, id, number);
            }
        }
    }

    fn finish(&mut self, id: Id, number: u64, status: Status) {
        let work = self.work(id, number);
        (work.served, work.status) = (true, status);
        let bytes = if work.fetches() { work.request.local.length } else { 0 };
        let pair = &self.queue_pairs[&id];
        let peer = pair.path.and_then(|path| self.queue_pairs.get(&path.number));
        let arrival = self.transmit(peer.unwrap_or(pair).device, pair.device, bytes);
        self.schedule(arrival - self.now, Stage::Answer, id, number);
    }

    /// Finds the responder, and checks the request's local memory.
    fn meet(&mut self, requester: Id, number: u64) -> Result<Transfer, Setback> {
        let work = self.work(requester, number);
        let (request, claim) = (work.request, work.claim());
        let pair = &self.queue_pairs[&requester];
        let (origin, vetted) = (pair.device, pair.vetted);
        let path = pair.path.expect("only a connected queue pair launches");
        if !self.admits(requester, claim, origin) {
            return Err(Setback::Failed(Status::LOCAL_PROTECTION));
        }
        let peer = self.queue_pairs.get(&path.number).filter(|peer| !peer.failed).ok_or(Setback::Silence)?;
        let (from, to) = (&self.devices[origin], &self.devices[peer.device]);
        // Soft-RoCE hands its own packets straight back, whatever has become of its link.
        let stays_inside = origin == peer.device && from.pose.is_software;
        if to.dead || (to.silent || from.silent) && !stays_inside {
            return Err(Setback::Silence);
        }
        let transfer =
            Transfer { requester, number, request, origin, responder: path.number, target: peer.device };
        if !vetted {
            let broken = match peer.path {
                None => Some(Rule::NotConnected),
                Some(back) if back.number != requester || back.receive_sequence != path.send_sequence => {
                    Some(Rule::Addressing)
                }
                Some(back)
                    if !reaches(&path, &from.port, &to.port) || !reaches(&back, &to.port, &from.port) =>
                {
                    Some(Rule::Addressing)
                }
                Some(back) if back.mtu != path.mtu => Some(Rule::PathMtu),
                Some(back) if back.reads_served < path.reads_issued => Some(Rule::ReadDepth),
                Some(_) => None,
            };
            if let Some(rule) = broken {
                let detail = format!("queue pair {requester} has {path:?}, and its peer {:?}", peer.path);
                self.violate(origin, rule, detail);
                return Err(Setback::Silence);
            }
            self.pair(requester).vetted = true;
        }
        Ok(transfer)
    }

    /// Takes a request's next piece, and says whether the one behind it may follow.
    fn accept(&mut self, transfer: Transfer) -> Result<bool, Setback> {
        let Transfer { requester, number, request, origin, responder, target } = transfer;
        let (length, first) = (request.local.length, self.work(requester, number).pieces.is_empty());
        if first {
            self.inject_failure(origin)?;
        }
        let (address, immediate) = match request.operation {
            Operation::Send => (self.open_receive(transfer, length)?, None),
            Operation::Write(remote) => (self.open(transfer, remote, Access::REMOTE_WRITE)?, None),
            Operation::WriteWithImmediate(remote, value) => {
                self.open_receive(transfer, 0)?;
                (self.open(transfer, remote, Access::REMOTE_WRITE)?, Some(value))
            }
            Operation::Read(_) | Operation::FetchAdd(..) | Operation::CompareSwap { .. } => {
                let delay = self.jitter() * 4;
                self.schedule(delay, Stage::Serve, requester, number);
                return Ok(true);
            }
            Operation::Bind { .. } | Operation::Invalidate(_) => unreachable!("they concern no peer"),
        };
        let key = match request.operation {
            Operation::Write(remote) | Operation::WriteWithImmediate(remote, _) => Key::Remote(remote.key),
            _ => Key::Local(self.queue_pairs[&responder].landing.map_or(0, |receive| receive.local.key)),
        };
        let (piece, last) = self.next_piece(transfer, address);
        let mut bytes = if request.inline {
            self.work(requester, number).bytes[piece.start as usize..piece.end as usize].to_vec()
        } else {
            // SAFETY: `meet` found the memory registered.
            unsafe { self.load(origin, request.local.address + u64::from(piece.start), piece.len()) }
        };
        if request.operation == Operation::Send {
            self.damage(origin, piece.start as usize, &mut bytes);
        }
        // SAFETY: the memory was found registered for writing above.
        unsafe { self.store_through((target, key), address + u64::from(piece.start), bytes) };
        if last {
            self.devices[origin].counts.messages += u64::from(self.queue_pairs[&responder].landing.is_some());
            self.end_receive(responder, Status::SUCCESS, length, immediate);
            self.finish(requester, number, Status::SUCCESS);
        }
        Ok(last)
    }

    /// Changes the piece of a message that starts at `start`.
    fn damage(&self, device: usize, start: usize, piece: &mut [u8]) {
        let device = &self.devices[device];
        for &(_, offset, value) in
            device.damage.iter().filter(|(message, ..)| *message == device.counts.messages)
        {
            offset
                .checked_sub(start)
                .and_then(|at| piece.get_mut(at))
                .into_iter()
                .for_each(|byte| *byte = value);
        }
    }

    fn inject_failure(&mut self, device: usize) -> Result<(), Setback> {
        let fault = &mut self.devices[device].failing_request;
        if let Some((_, status)) = fault.take_if(|(left, _)| *left == 0) {
            return Err(Setback::Failed(status));
        }
        if let Some((left, _)) = fault {
            *left -= 1;
        }
        Ok(())
    }

    fn next_piece(&mut self, transfer: Transfer, destination: u64) -> (Range<u32>, bool) {
        let Transfer { requester, number, request, origin, target, .. } = transfer;
        if self.work(requester, number).pieces.is_empty() {
            self.work(requester, number).pieces = self.cut(destination, request.local.length);
            self.devices[origin].counts.bytes += u64::from(request.local.length);
            let sender = if matches!(request.operation, Operation::Read(_)) { target } else { origin };
            self.devices[sender].counts.bytes_sent += u64::from(request.local.length);
        }
        let pieces = &mut self.work(requester, number).pieces;
        (pieces.pop().expect("a message has a piece"), pieces.is_empty())
    }

    /// Does the next step of a read or an atomic, and says whether it was the last.
    fn fetch(&mut self, transfer: Transfer) -> Result<bool, Setback> {
        let Transfer { requester, number, request, origin, target, .. } = transfer;
        let remote = match request.operation {
            Operation::FetchAdd(word, addend) => {
                return self.atomic(transfer, word, |old| old.wrapping_add(addend));
            }
            Operation::CompareSwap { word, expected, new } => {
                return self.atomic(transfer, word, |old| if old == expected { new } else { old });
            }
            Operation::Read(remote) => remote,
            _ => unreachable!("sends and writes are served as they arrive"),
        };
        // A read overtakes nothing.
        let pair = self.pair(requester);
        let mut earlier = pair.outstanding.range(..(number - pair.completed) as usize);
        if let Some(unserved) = earlier.find(|work| !work.served) {
            return if unserved.tries == 0 { Ok(false) } else { Err(Setback::Silence) };
        }
        let address = self.open(transfer, remote, Access::REMOTE_READ)?;
        if self.work(requester, number).loses_result {
            return Ok(true);
        }
        let (piece, last) = self.next_piece(transfer, request.local.address);
        // SAFETY: `open` and `meet` found both ends registered.
        unsafe {
            let bytes = self.load(target, address + u64::from(piece.start), piece.len());
            self.store_through(
                (origin, Key::Local(request.local.key)),
                request.local.address + u64::from(piece.start),
                bytes,
            );
        }
        Ok(last)
    }

    fn atomic(
        &mut self,
        transfer: Transfer,
        word: RemoteAddress,
        update: impl Fn(u64) -> u64,
    ) -> Result<bool, Setback> {
        let Transfer { requester, number, request, origin, target, .. } = transfer;
        let atomics = self.devices[target].pose.capabilities.atomics;
        if atomics == Atomics::None {
            self.violate(origin, Rule::Unsupported, "the peer's device has no atomics".into());
            return Err(self.reject(transfer, Status::REMOTE_INVALID_REQUEST));
        }
        if !word.address.is_multiple_of(8) {
            self.violate(origin, Rule::AtomicAlignment, "the word is not aligned to 8 bytes".into());
            return Err(self.reject(transfer, Status::REMOTE_INVALID_REQUEST));
        }
        let address = self.open(transfer, word, Access::REMOTE_ATOMIC)?;
        let holder = self.devices[target].atomic_holder;
        if holder != Some((requester, number)) {
            // A holder that has lost its peer waits for a time-out, and holds up no one.
            if holder
                .is_some_and(|(id, held)| self.is_outstanding(id, held) && self.work(id, held).tries == 0)
            {
                return Ok(false);
            }
            // SAFETY: `open` found the word registered.
            self.work(requester, number).bytes = unsafe { self.load(target, address, 8) };
            if atomics == Atomics::Device {
                self.devices[target].atomic_holder = Some((requester, number));
                return Ok(false);
            }
        }
        self.devices[target].atomic_holder = None;
        let old = std::mem::take(&mut self.work(requester, number).bytes);
        let new = update(u64::from_ne_bytes(old[..].try_into().expect("a word was loaded")));
        // SAFETY: `open` and `meet` found both ends registered for writing.
        unsafe {
            self.store(target, address, new.to_ne_bytes().into());
            if !self.work(requester, number).loses_result {
                self.store(origin, request.local.address, old);
            }
        }
        Ok(true)
    }

    /// Checks the remote memory of a request, and returns its address.
    fn open(&mut self, transfer: Transfer, remote: RemoteAddress, access: Access) -> Result<u64, Setback> {
        let length = transfer.request.local.length;
        let claim = Claim { key: Key::Remote(remote.key), address: remote.address, length, access };
        if self.admits(transfer.responder, claim, transfer.origin) {
            Ok(remote.address)
        } else {
            Err(self.reject(transfer, Status::REMOTE_ACCESS))
        }
    }

    /// Checks the receive that `length` bytes are landing in, or takes one, and returns its address.
    fn open_receive(&mut self, transfer: Transfer, length: u32) -> Result<u64, Setback> {
        let Transfer { origin, responder, target, .. } = transfer;
        let pair = &self.queue_pairs[&responder];
        let (landing, queue) = (pair.landing, pair.receives);
        let Some(receive) = landing.or_else(|| self.receive_queue(queue).posted.pop_front()) else {
            self.violate(origin, Rule::ReceiverNotReady, format!("device {target} had no receive posted"));
            return Err(Setback::NotReady);
        };
        self.pair(responder).landing = Some(receive);
        let buffer = receive.local;
        let claim = Claim {
            key: Key::Local(buffer.key),
            address: buffer.address,
            length,
            access: Access::LOCAL_WRITE,
        };
        let (here, there) = if length > buffer.length {
            let detail = format!("{length} bytes were sent into a receive of {}", buffer.length);
            self.violate(origin, Rule::ReceiveTooShort, detail);
            (Status::LOCAL_LENGTH, Status::REMOTE_INVALID_REQUEST)
        } else if !self.admits(responder, claim, target) {
            (Status::LOCAL_PROTECTION, Status::REMOTE_OPERATION)
        } else {
            return Ok(buffer.address);
        };
        self.end_receive(responder, here, 0, None);
        Err(self.reject(transfer, there))
    }

    /// Completes the receive that a message was landing in, if there is one.
    pub fn end_receive(&mut self, id: Id, status: Status, length: u32, immediate: Option<u32>) {
        let pair = self.pair(id);
        if let Some(receive) = pair.landing.take() {
            let frees = Frees::Receive(pair.receives);
            self.complete(
                Completion::new(receive.completion_id(), id, status).with_message(length, immediate),
                frees,
            );
        }
    }

    /// A request that the responder cannot serve puts both queue pairs into the error state.
    fn reject(&mut self, transfer: Transfer, status: Status) -> Setback {
        self.raise(
            transfer.target,
            AsyncEvent::QueuePairFailed { number: transfer.responder, cause: status.to_string() },
        );
        // A queue pair that is connected to itself fails when the answer comes.
        if transfer.responder != transfer.requester {
            self.fail(transfer.responder);
        }
        Setback::Failed(status)
    }
}
