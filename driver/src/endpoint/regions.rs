//! Memory that is offered to peers, and the reads, writes and atomics that they do on it.
//!
//! A key that an adapter refuses would kill the queue pair, so key, access and bounds are checked here first. A long
//! transfer then moves by the [rendezvous](crate::active), and an atomic is combined under the worker's lock.

use super::completion::{Completion, Kind, Marks, Notice, count};
use super::sending::{respond, response};
use super::service::{Endpoints, Stage, Transit};
use super::transfer::{LONGEST_ATOMIC, LONGEST_ORDERED};
use super::wire::{self, Refusal, flag, kind};
use crate::active::{Body, Outcome, Protocol, Token};
use crate::connection::Peer;
use crate::error::error;
use crate::portals::service::Service;
use crate::portals::state::Portals;
use crate::portals::wire::Message;
use crate::portals::{Count, Counter, Datatype, Operation, arithmetic};
use crate::{Buffer, Result};

/// Nothing of ours paces the completions that peers cause, so a queue with this many takes no more of them.
const MOST_UNREAD: usize = 1 << 20;

/// What a peer must know to reach [offered](super::Endpoint::offer) memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key(pub u64);

bitflags::bitflags! {
    /// What peers may do with [offered](super::Endpoint::offer) memory.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Access: u8 {
        /// Read it.
        const READ = 1;
        /// Write it.
        const WRITE = 2;
    }
}

pub(super) struct Region {
    pub buffer: Buffer,
    /// The offset of its first byte.
    base: u64,
    /// `None` once it is being withdrawn.
    pub access: Option<Access>,
    pub counter: Option<Counter>,
    /// The transfers whose payloads are moving.
    pub busy: usize,
}

/// A read or a write whose payload is moving.
pub(super) struct Serving {
    pub peer: Peer,
    pub message: Message,
    length: usize,
}

impl Endpoints {
    pub(super) fn offer(&mut self, key: Key, buffer: Buffer, base: u64, access: Access) -> Result<()> {
        if self.regions.contains_key(&key) {
            return Err(error!(InUse, "other memory is offered under the key {:#x}", key.0));
        }
        self.regions.insert(key, Region { buffer, base, access: Some(access), counter: None, busy: 0 });
        Ok(())
    }

    /// The memory that a request is for.
    fn check(&self, message: &Message, length: usize, needs: Access) -> Result<Buffer, Refusal> {
        let endpoint = self.endpoints.get(usize::from(wire::target_of(message)));
        let endpoint = endpoint.filter(|it| it.stage == Stage::Open).ok_or(Refusal::Closed)?;
        if message.interface & flag::HAS_DATA != 0
            && let Some(queue) = self.queues.get(endpoint.binding.queue.0 as usize)
            && queue.completions.len() >= MOST_UNREAD
        {
            return Err(Refusal::QueueFull);
        } else if length == 0 {
            return Ok(Buffer::empty());
        }
        let region = self.regions.get(&Key(message.match_bits)).ok_or(Refusal::NoSuchKey)?;
        if !region.access.ok_or(Refusal::NoSuchKey)?.contains(needs) {
            return Err(Refusal::Forbidden);
        }
        let offset = { message.offset }.checked_sub(region.base).map(|offset| offset as usize);
        let offset =
            offset.filter(|&offset| region.buffer.covers(offset, length)).ok_or(Refusal::OutOfBounds)?;
        Ok(region.buffer.part(offset, length))
    }

    /// Tells the program of a request that has taken effect.
    fn note_access(&mut self, portals: &mut Portals<'_>, peer: Peer, message: &Message, length: usize) {
        let number = wire::target_of(message);
        let binding = self.endpoints[usize::from(number)].binding;
        if message.interface & flag::HAS_DATA != 0 {
            let kind = if message.kind == kind::WRITE { Kind::RemoteWrite } else { Kind::RemoteAtomic };
            let source = wire::source_of(portals.connections(), peer, message);
            let completion = Completion {
                length,
                data: message.data,
                marks: Marks::HAS_DATA,
                ..Completion::new(kind, number, source)
            };
            self.succeed(
                portals,
                Notice { queue: binding.queue, is_quiet: false, ..Notice::NONE },
                completion,
            );
        }
        let of_endpoint =
            if matches!(message.kind, kind::READ | kind::FETCH) { binding.reads } else { binding.writes };
        let region = self.regions.get(&Key(message.match_bits)).filter(|_| message.kind != kind::READ);
        count(portals, [of_endpoint, region.and_then(|region| region.counter)], Count::successes(1));
    }

    fn start_serving(&mut self, peer: Peer, &message: &Message, length: usize) -> Token {
        if let Some(region) = self.regions.get_mut(&Key(message.match_bits)).filter(|_| length > 0) {
            region.busy += 1;
        }
        self.start_transit(Transit::Serving(Serving { peer, message, length }))
    }

    pub(super) fn on_served(
        &mut self,
        portals: &mut Portals<'_>,
        peer: Peer,
        serving: Serving,
        outcome: Outcome,
    ) {
        let Serving { message, length, .. } = serving;
        if let Some(region) = self.regions.get_mut(&Key(message.match_bits)).filter(|_| length > 0) {
            region.busy = region.busy.saturating_sub(1);
        }
        if outcome == Outcome::Done {
            if message.kind == kind::WRITE {
                respond(portals, peer, message.ticket, Ok(&[]));
            }
            self.note_access(portals, peer, &message, length);
        }
    }

    /// A write has come with its data, or with the body that brings it.
    pub(super) fn on_write(
        &mut self,
        portals: &mut Portals<'_>,
        peer: Peer,
        message: &Message,
        data: Result<&[u8], Body>,
    ) {
        let length = data.as_ref().map_or_else(Body::length, |data| data.len());
        match (self.check(message, length, Access::WRITE), data) {
            (Ok(memory), Ok(data)) => {
                memory.copy_in(0, data);
                respond(portals, peer, message.ticket, Ok(&[]));
                self.note_access(portals, peer, message, length);
            }
            (Ok(memory), Err(body)) => {
                let token = self.start_serving(peer, message, length);
                portals.core.active.place(body, memory, token);
            }
            (Err(refusal), data) => {
                if let Err(body) = data {
                    portals.core.active.discard(body);
                }
                respond(portals, peer, message.ticket, Err(refusal));
            }
        }
    }

    pub(super) fn on_read(&mut self, portals: &mut Portals<'_>, peer: Peer, message: &Message) {
        let length = message.data as usize;
        let memory = match self.check(message, length, Access::READ) {
            Ok(memory) => memory,
            Err(refusal) => return respond(portals, peer, message.ticket, Err(refusal)),
        };
        let (to, header, active) =
            ((peer, Self::ID), response(message.ticket, None).header(), &mut portals.core.active);
        if length > LONGEST_ORDERED {
            let token = self.start_serving(peer, message, length);
            return active.send(to, &header, (memory, Protocol::Fastest), Some(token));
        } else if !active.try_send(to, || header, length, |frame| memory.copy_out(0, frame)) {
            // A later write must not show in the response, however long that waits for room.
            active.send(to, &header, (memory.snapshot(&[]), Protocol::InOrder), None);
        }
        self.note_access(portals, peer, message, length);
    }

    pub(super) fn on_atomic(
        &mut self,
        portals: &mut Portals<'_>,
        peer: Peer,
        message: &Message,
        payload: &[u8],
    ) {
        let Some((operation, datatype, length)) = decode_atomic(message, payload.len()) else {
            return wire::reject(portals.connections(), peer);
        };
        let fetches = message.kind == kind::FETCH;
        let memory = match self.check(message, length, if fetches { Access::all() } else { Access::WRITE }) {
            Ok(memory) => memory,
            Err(refusal) => return respond(portals, peer, message.ticket, Err(refusal)),
        };
        // The program may be using the memory, so it is combined in a copy.
        self.scratch.resize(2 * length, 0);
        let ((old, new), (operands, compared)) =
            (self.scratch.split_at_mut(length), payload.split_at(length));
        memory.copy_out(0, old);
        new.copy_from_slice(old);
        if operation.takes_operand() {
            let size = datatype.size();
            for start in (0..length).step_by(size) {
                let element = start..start + size;
                let value = &mut new[element.clone()];
                arithmetic::apply(
                    operation,
                    datatype,
                    value,
                    &operands[element.clone()],
                    &compared[element.clone()],
                );
                // A swap that fails writes nothing, so it cannot undo a store that the program makes meanwhile.
                if *value != old[element] {
                    memory.copy_in(start, value);
                }
            }
        } else {
            arithmetic::apply(operation, datatype, new, operands, &[]);
            memory.copy_in(0, new);
        }
        respond(portals, peer, message.ticket, Ok(if fetches { old } else { &[] }));
        self.note_access(portals, peer, message, length);
    }
}

/// An atomic's arithmetic and the bytes that it works on, if it is one that an initiator could have sent.
fn decode_atomic(message: &Message, payload: usize) -> Option<(Operation, Datatype, usize)> {
    let (operation, datatype) =
        (Operation::from_code(message.operation)?, Datatype::from_code(message.datatype)?);
    let parts = if operation.takes_operand() { 2 } else { 1 };
    let is_sound = operation.accepts(datatype) && payload.is_multiple_of(parts * datatype.size());
    (is_sound && payload / parts <= LONGEST_ATOMIC).then_some((operation, datatype, payload / parts))
}
