//! The receiving end: it offers its buffers, hears what was written there, and flushes.

use slab::Slab;

use super::ends::{Request, no_such_request};
use super::switch::Line;
use super::wire::{ControlMessage, Target, kind};
use super::{Id, MAX_PARTS, MAX_RECEIVES, Span};
use crate::connection::FlushTicket;
use crate::error::error;
use crate::inspect::Item;
use crate::memory::Registered;
use crate::node::Core;
use crate::{Buffer, Result};

#[derive(Default)]
struct Part {
    memory: Option<Id>,
    /// Its bytes, if the processor fills them.
    buffer: Option<Buffer>,
    room: u64,
    /// The length of its send, once that has come. If it is more than the room, nothing was written.
    sent: Option<u64>,
    /// How many pieces of that send have come.
    pieces: u8,
}

#[derive(Default)]
struct Pending {
    parts: [Part; MAX_PARTS],
    count: usize,
    /// A flush has no parts, but a read and the memory that it reads.
    flush: Option<(FlushTicket, Id)>,
}

impl Pending {
    fn parts(&self) -> &[Part] {
        &self.parts[..self.count]
    }
}

pub(super) struct Receiving {
    pub line: Line,
    requests: Slab<Pending>,
}

impl Receiving {
    pub fn new(line: Line) -> Self {
        Self { line, requests: Slab::new() }
    }

    pub fn receive(&mut self, core: &mut Core, parts: &[(Span<'_>, i32)]) -> Result<Option<Request>> {
        let mut ready = ControlMessage::new(kind::READY, self.line.usable()?, 0);
        if self.requests.len() == MAX_RECEIVES {
            return Ok(None);
        }
        let mut pending = Pending { count: parts.len(), ..Pending::default() };
        for (index, &(span, tag)) in parts.iter().enumerate() {
            let (place, length) = (span.parts(), span.len() as u64);
            let remote = place.map(|(_, registered, offset)| registered.remote(offset)).unwrap_or_default();
            ready.targets[index] = Target { address: remote.address, key: remote.key, length, tag };
            let (memory, buffer) = span.bytes().unzip();
            pending.parts[index] =
                Part { memory, buffer: buffer.filter(|_| place.is_none()), room: length, ..Part::default() };
        }
        let index = self.requests.insert(pending);
        (ready.count, ready.receive) = (parts.len() as u8, index as u32);
        ready.send(core, self.line.peer);
        Ok(Some(Request(index as u16)))
    }

    /// Where the payload of `length` bytes that comes with a `SENT` belongs.
    pub fn place_of(&self, message: &ControlMessage, length: usize) -> Option<Buffer> {
        let part = self.requests.get(message.receive as usize)?.parts().get(usize::from(message.part))?;
        part.buffer
            .as_ref()
            .filter(|_| part.sent.is_none() && message.value == length as u64)?
            .slice(0, length)
            .ok()
    }

    pub fn hear_sent(&mut self, message: &ControlMessage) -> Option<()> {
        let pending = self.requests.get_mut(message.receive as usize)?;
        let part = pending.parts[..pending.count].get_mut(usize::from(message.part))?;
        part.pieces = part.pieces.checked_add(1)?;
        if part.pieces < message.copies {
            return Some(());
        }
        part.sent.replace(message.value).is_none().then_some(())
    }

    /// The data is here already, so this works even if the sender has gone.
    pub fn flush(
        &mut self,
        core: &mut Core,
        memory: Id,
        source: &Registered,
        offset: usize,
    ) -> Result<Request> {
        if self.requests.len() == MAX_RECEIVES {
            return Err(error!(InUse, "cannot flush: the connection has {MAX_RECEIVES} requests in flight"));
        }
        let flush = Some((core.active.connections.start_flush(source, offset)?, memory));
        Ok(Request(self.requests.insert(Pending { flush, ..Pending::default() }) as u16))
    }

    pub fn test(
        &mut self,
        core: &mut Core,
        request: Request,
        lengths: &mut [usize; MAX_PARTS],
    ) -> Option<Result<usize>> {
        let Some(pending) = self.requests.get(request.index()) else { return Some(Err(no_such_request())) };
        let mut outcome = pending
            .flush
            .map_or(Some(Ok(())), |(ticket, _)| core.active.connections.flush_outcome(ticket))?;
        for (part, length) in pending.parts().iter().zip(lengths) {
            *length = part.sent.unwrap_or(0) as usize;
            if *length as u64 > part.room {
                let (sender, room) = (core.active.connections.name_of(self.line.peer), part.room);
                outcome =
                    Err(error!(InvalidArgument, "{sender} sent {length} bytes to a receive of {room} bytes"));
            }
        }
        if pending.parts().iter().any(|part| part.sent.is_none()) {
            // It keeps its place, for its other parts may yet be written.
            return outcome.err().or_else(|| self.line.failure.clone()).map(Err);
        }
        let count = self.requests.remove(request.index()).count;
        Some(outcome.map(|()| count))
    }

    pub fn is_busy(&self) -> bool {
        !self.requests.is_empty()
    }

    pub fn explain(&self, core: &Core) -> Item {
        let parts = self.requests.iter().flat_map(|(_, pending)| pending.parts());
        let (open, flushes) = (parts.filter(|part| part.sent.is_none()).count(), self.flushes().count());
        let detail = format!("; {open} buffers wait for a send, and {flushes} flushes are untested");
        self.line.item(core, "receive", self.requests.len(), &detail)
    }

    pub fn names(&self, memory: Id) -> bool {
        self.may_be_written(Some(memory)) || self.flushes().any(|(_, source)| source == memory)
    }

    pub fn may_be_written(&self, memory: Option<Id>) -> bool {
        let parts = self.requests.iter().flat_map(|(_, pending)| pending.parts());
        let mut open = parts.filter(|part| part.sent.is_none()).filter_map(|part| part.memory);
        !self.line.is_deserted && open.any(|target| memory.is_none_or(|it| it == target))
    }

    pub fn is_working(&self, core: &mut Core, memory: Option<Id>) -> bool {
        self.flushes().any(|(ticket, source)| {
            memory.is_none_or(|it| it == source) && core.active.connections.flush_outcome(ticket).is_none()
        })
    }

    fn flushes(&self) -> impl Iterator<Item = (FlushTicket, Id)> {
        self.requests.iter().filter_map(|(_, pending)| pending.flush)
    }
}
