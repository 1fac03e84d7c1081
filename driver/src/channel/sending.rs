//! The sending end: it learns of receives, and writes into them.

use std::collections::VecDeque;

use portcullis_verbs::{Operation, RemoteAddress};
use slab::Slab;

use super::ends::{Request, no_such_request};
use super::switch::{Copy, Line, Switch};
use super::wire::{ControlMessage, Paths, kind};
use super::{Id, MAX_RECEIVES, MAX_SENDS, Span};
use crate::active::{Protocol, Token};
use crate::connection::Ticket;
use crate::error::error;
use crate::inspect::Item;
use crate::node::{Addressed, Core};
use crate::transport::rc::{Local, Work};
use crate::{Result, Settings};

/// A shorter piece would cost more in work requests than a second path could save.
const SHORTEST_PIECE: usize = 64 << 10;

/// Pieces start at multiples of this. NCCL's LL128 protocol takes a flag in each 128 bytes as a sign of the rest.
const PIECE_ALIGNMENT: usize = 4096;

#[derive(Default)]
struct Send {
    length: usize,
    /// The memory that its writes read. An empty send has neither.
    source: Option<Id>,
    writes: [Option<Ticket>; Settings::MOST_QUEUE_PAIRS as usize],
    /// Whether its payload is being copied into frames, or was lost on the way.
    is_copying: bool,
    is_lost: bool,
    /// Whether its control message waits for credits, without which the receiver would never hear of it.
    is_held_back: bool,
}

impl Send {
    /// How its writes ended, once all have.
    fn outcome(&self, core: &Core) -> Option<Result<()>> {
        if self.is_copying {
            return None;
        }
        let mut writes = self.writes.iter().map_while(|ticket| *ticket);
        writes.try_fold(Ok(()), |so_far, ticket| Some(so_far.and(core.active.connections.outcome(ticket)?)))
    }
}

pub(super) struct Sending {
    pub line: Line,
    id: Id,
    /// The receives that still lack a send, oldest first, each with a bit for every such part.
    receives: VecDeque<(ControlMessage, u32)>,
    sends: Slab<Send>,
}

impl Sending {
    pub fn new(id: Id, line: Line) -> Self {
        Self { id, line, receives: VecDeque::new(), sends: Slab::new() }
    }

    pub fn hear_ready(&mut self, message: &ControlMessage) -> Option<()> {
        (message.count > 0 && self.receives.len() < MAX_RECEIVES)
            .then(|| self.receives.push_back((*message, (1 << message.count) - 1)))
    }

    /// The receiver has all that it wants.
    pub fn hear_close(&mut self) {
        self.sends.iter_mut().for_each(|(_, send)| send.is_held_back = false);
    }

    /// Starts a send, on up to `queue_pairs` of them.
    pub fn send(
        &mut self,
        (core, copies): (&mut Core, &mut Slab<Copy>),
        source: Span<'_>,
        tag: i32,
        queue_pairs: u8,
    ) -> Result<Option<Request>> {
        let (far, peer) = (self.line.usable()?, self.line.peer);
        let Some((ready, open)) = self.receives.front_mut().filter(|_| self.sends.len() < MAX_SENDS) else {
            return Ok(None);
        };
        let takes = |&part: &usize| *open >> part & 1 == 1 && ready.targets[part].tag == tag;
        let Some(part) = (0..ready.count.into()).find(takes) else { return Ok(None) };
        let (target, length) = (ready.targets[part], source.len());
        let mut sent = ControlMessage {
            receive: ready.receive,
            part: part as u8,
            ..ControlMessage::new(kind::SENT, far, length as u64)
        };
        *open &= !(1 << part);
        self.receives.pop_front_if(|(_, open)| *open == 0);

        let fits = length as u64 <= target.length;
        if fits
            && source.parts().is_none()
            && let Some((memory, payload)) = source.bytes()
        {
            let index =
                self.sends.insert(Send { length, source: Some(memory), is_copying: true, ..Send::default() });
            let token = Token { handler: Switch::ID, id: copies.insert(Copy::Out(self.id, index)) as u64 };
            core.active.send(
                (peer, Switch::ID),
                &sent.to_header(),
                (payload, Protocol::InOrder),
                Some(token),
            );
            return Ok(Some(Request(index as u16)));
        }
        let pieces = if fits { (length / SHORTEST_PIECE).clamp(1, queue_pairs.into()) } else { 1 };
        if pieces > 1 {
            core.active.connections.open_lanes(peer, queue_pairs - 1);
        }
        let (paths, place) = (Paths::to(core, peer, pieces), source.parts().filter(|_| fits));
        sent.copies = paths.all().len() as u8;
        self.line.has_spread |= sent.copies > 1;
        let stride = length.div_ceil(paths.all().len()).next_multiple_of(PIECE_ALIGNMENT);
        let mut send = Send { length, source: place.map(|(memory, ..)| memory.id), ..Send::default() };
        for (index, &path) in paths.all().iter().enumerate() {
            send.writes[index] = place.map(|(_, registered, offset)| {
                let start = index * stride;
                let address = target.address.wrapping_add(start as u64);
                let operation = Operation::Write(RemoteAddress { address, key: target.key });
                let local = Local::Registered(registered, offset + start, stride.min(length - start));
                core.active.connections.post(path, Work { operation, local, fenced: false })
            });
            // A write is placed before a later send on its queue pair, so the control message follows the data.
            send.is_held_back |= !sent.send(core, path);
        }
        if !fits {
            return Err(error!(
                InvalidArgument,
                "a send of {length} bytes with tag {tag} is larger than its receive of {} bytes at {}",
                target.length,
                core.active.connections.name_of(peer)
            ));
        }
        Ok(Some(Request(self.sends.insert(send) as u16)))
    }

    pub fn test(&mut self, core: &Core, request: Request) -> Option<Result<usize>> {
        let Some(send) = self.sends.get(request.index()) else { return Some(Err(no_such_request())) };
        let mut outcome = send.outcome(core)?;
        if send.is_lost {
            outcome = Err(self.line.failure.clone()?);
        } else if send.is_held_back {
            if let Some(cause) = core.active.connections.failure(self.line.peer) {
                outcome = Err(cause);
            } else if core.active.connections.with_lanes(self.line.peer).any(|it| core.active.backlog(it) > 0)
            {
                return None;
            }
        }
        Some(outcome.map(|()| self.sends.remove(request.index()).length))
    }

    pub fn end_copy(&mut self, index: usize, is_lost: bool) {
        (self.sends[index].is_copying, self.sends[index].is_lost) = (false, is_lost);
    }

    /// Whether a payload waits for the peer to take it; with `memory`, one in that.
    pub fn is_copying(&self, memory: Option<Id>) -> bool {
        self.sends.iter().any(|(_, send)| send.is_copying && (memory.is_none() || memory == send.source))
    }

    pub fn is_busy(&self) -> bool {
        !self.sends.is_empty() || !self.receives.is_empty()
    }

    pub fn explain(&self, core: &Core) -> Item {
        let detail =
            self.receives.front().map_or("; the receiver has posted nothing".into(), |(ready, open)| {
                let parts = (0..ready.count.into()).filter(|part: &usize| open >> part & 1 == 1);
                let tags: Vec<_> = parts.map(|part| ready.targets[part].tag).collect();
                format!("; the oldest of {} receives there lacks the tags {tags:?}", self.receives.len())
            });
        self.line.item(core, "send", self.sends.len(), &detail)
    }

    pub fn names(&self, memory: Id) -> bool {
        self.sends.iter().any(|(_, send)| send.source == Some(memory))
    }

    pub fn is_working(&self, core: &Core, memory: Option<Id>) -> bool {
        self.sends
            .iter()
            .any(|(_, send)| (memory.is_none() || memory == send.source) && send.outcome(core).is_none())
    }
}
