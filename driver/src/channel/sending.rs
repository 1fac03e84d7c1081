//! The sending end: it learns of receives, and writes into them.

use std::collections::VecDeque;

use portcullis_verbs::{Operation, RemoteAddress};
use slab::Slab;

use super::ends::{Request, no_such_request};
use super::switch::Line;
use super::wire::{ControlMessage, kind};
use super::{Id, MAX_RECEIVES, MAX_SENDS, Span};
use crate::Result;
use crate::connection::Ticket;
use crate::error::error;
use crate::inspect::Item;
use crate::node::Core;
use crate::transport::rc::{Local, Work};

struct Send {
    length: usize,
    /// Its write, and the memory that this reads. An empty send has none.
    write: Option<(Ticket, Id)>,
    /// Whether its control message waits for credits, without which the receiver would never hear of it.
    is_held_back: bool,
}

pub(super) struct Sending {
    pub line: Line,
    /// The receives that still lack a send, oldest first, each with a bit for every such part.
    receives: VecDeque<(ControlMessage, u32)>,
    sends: Slab<Send>,
}

impl Sending {
    pub fn new(line: Line) -> Self {
        Self { line, receives: VecDeque::new(), sends: Slab::new() }
    }

    pub fn hear_ready(&mut self, message: &ControlMessage) -> Option<()> {
        (message.count > 0 && self.receives.len() < MAX_RECEIVES)
            .then(|| self.receives.push_back((*message, (1 << message.count) - 1)))
    }

    /// The receiver has all that it wants.
    pub fn hear_close(&mut self) {
        self.sends.iter_mut().for_each(|(_, send)| send.is_held_back = false);
    }

    pub fn send(&mut self, core: &mut Core, source: Span<'_>, tag: i32) -> Result<Option<Request>> {
        let (far, peer) = (self.line.usable()?, self.line.peer);
        let Some((ready, open)) = self.receives.front_mut().filter(|_| self.sends.len() < MAX_SENDS) else {
            return Ok(None);
        };
        let takes = |&part: &usize| *open >> part & 1 == 1 && ready.targets[part].tag == tag;
        let Some(part) = (0..ready.count.into()).find(takes) else { return Ok(None) };
        let (target, length) = (ready.targets[part], source.len());
        let sent = ControlMessage {
            receive: ready.receive,
            part: part as u16,
            ..ControlMessage::new(kind::SENT, far, length as u64)
        };
        *open &= !(1 << part);
        self.receives.pop_front_if(|(_, open)| *open == 0);

        // A write is placed before a later send on its queue pair, so the control message follows the data.
        let fits = length as u64 <= target.length;
        core.active.connections.start_bundle();
        let write = source.parts().filter(|_| fits).map(|(memory, registered, offset)| {
            let operation = Operation::Write(RemoteAddress { address: target.address, key: target.key });
            let local = Local::Registered(registered, offset, length);
            (core.active.connections.post(peer, Work { operation, local, fenced: false }), memory.id)
        });
        let is_held_back = !sent.send(core, peer);
        core.active.connections.end_bundle();
        if !fits {
            return Err(error!(
                InvalidArgument,
                "a send of {length} bytes with tag {tag} is larger than its receive of {} bytes at {}",
                target.length,
                core.active.connections.name_of(peer)
            ));
        }
        Ok(Some(Request(self.sends.insert(Send { length, write, is_held_back }) as u16)))
    }

    pub fn test(&mut self, core: &Core, request: Request) -> Option<Result<usize>> {
        let Some(send) = self.sends.get(request.index()) else { return Some(Err(no_such_request())) };
        let mut outcome =
            send.write.map_or(Some(Ok(())), |(ticket, _)| core.active.connections.outcome(ticket))?;
        if send.is_held_back {
            if let Some(cause) = core.active.connections.failure(self.line.peer) {
                outcome = Err(cause);
            } else if core.active.backlog(self.line.peer) > 0 {
                return None;
            }
        }
        Some(outcome.map(|()| self.sends.remove(request.index()).length))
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
        self.writes().any(|(_, source)| source == memory)
    }

    pub fn is_working(&self, core: &Core, memory: Option<Id>) -> bool {
        self.writes().any(|(ticket, source)| {
            memory.is_none_or(|it| it == source) && core.active.connections.outcome(ticket).is_none()
        })
    }

    fn writes(&self) -> impl Iterator<Item = (Ticket, Id)> {
        self.sends.iter().filter_map(|(_, send)| send.write)
    }
}
