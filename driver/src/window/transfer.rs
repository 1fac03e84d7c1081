//! Writing and reading a member's memory, and waiting for what is in flight.
//!
//! Mapped memory is copied by the CPU. Registered memory is reached through the adapter. Anything
//! else takes an [software RMA](super::software). Callers have checked the bounds.

use portcullis_verbs::{Access, Operation};

use super::members::Part;
use super::software::Task;
use super::{Context, Window};
use crate::connection::{Connections, Peer, Ticket};
use crate::memory::Registered;
use crate::transport::rc::{Local, READ_UNREGISTERED_FROM, Work};
use crate::{Buffer, Error, Rank, Result};

/// The size of a bounce buffer, and of the pieces in which bytes are copied for the adapter.
pub(super) const PIECE: usize = 8 << 10;

/// The size of the pieces in which bytes are copied for a software RMA.
const SOFTWARE_PIECE: usize = 64 << 10;

/// From this length on, a put waits for its slice to be written, which is then no slower than copying it.
const IN_PLACE_FROM: usize = 32 << 10;

/// A window's keys are good on one rail. From this length on, all rails save more time than a helper thread takes to wake.
const STRIPED_FROM: usize = 8 << 20;

/// A byte of a member's memory.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub target: Rank,
    pub part: Part,
    pub offset: usize,
}

impl Place {
    #[inline]
    pub fn control(target: Rank, offset: usize) -> Self {
        Self { target, part: Part::Control, offset }
    }

    #[inline]
    pub fn plus(self, bytes: usize) -> Self {
        Self { offset: self.offset + bytes, ..self }
    }
}

/// What is in flight to one target. It stays for good once something has failed.
#[derive(Default)]
pub(super) struct Busy {
    /// The latest work on its queue pair.
    pub ticket: Option<Ticket>,
    pub software_rmas: u32,
    pub failure: Option<Error>,
    /// Whether any of it uses a caller's buffer.
    pub borrows: bool,
    /// Whether the caller has heard of its failure, and started nothing since.
    pub is_reported: bool,
}

impl Busy {
    #[inline]
    fn outcome(&self, ticket: Option<Ticket>, connections: &Connections) -> Option<Result<()>> {
        let work = ticket.map_or(Some(Ok(())), |ticket| connections.outcome(ticket))?;
        (self.software_rmas == 0).then(|| work.and(self.failure.clone().map_or(Ok(()), Err)))
    }
}

pub(super) fn new_bounce(node: &crate::Node) -> Result<Registered> {
    node.register(&Buffer::zeroed(PIECE)?, Access::LOCAL_WRITE, None)
}

impl Context<'_, '_> {
    /// The peer whose queue pair leads to a member's adapter.
    #[inline(always)]
    pub(super) fn queue_pair(&mut self, member: Rank) -> Peer {
        if member == self.state.rank {
            return self.portals.connections().loopback();
        }
        let peer = self.peer(member);
        self.portals.connections().lane(peer)
    }

    #[inline]
    pub(super) fn start_work(&mut self, target: Rank, work: Work<'_>) -> Result<()> {
        self.check_alive(target)?;
        let peer = self.queue_pair(target);
        let ticket = self.portals.connections().post(peer, work);
        let busy = self.state.busy.entry(target).or_default();
        busy.borrows |= matches!(work.local, Local::Registered(..));
        (busy.ticket, busy.is_reported) = (Some(ticket), false);
        Ok(())
    }

    /// Forgets the targets whose operations have all succeeded.
    pub(super) fn prune(&mut self) {
        let connections = &self.portals.core.active.connections;
        self.state.busy.retain(|_, busy| !matches!(busy.outcome(busy.ticket, connections), Some(Ok(()))));
        self.state.busy.shrink_to(16);
    }
}

impl Window {
    /// Starts work on a target's queue pair, once it has room.
    #[inline]
    pub(super) fn send_work(&self, target: Rank, work: Work<'_>) -> Result<()> {
        self.until(|context| {
            let peer = context.queue_pair(target);
            context.portals.connections().has_room(peer).then(|| context.start_work(target, work))
        })
    }

    /// Whether so many bytes should go as a software RMA, which is striped.
    pub(super) fn should_stripe(&self, target: Rank, length: usize) -> bool {
        self.may_stripe
            && length >= STRIPED_FROM
            && self.with(|context| {
                let peer = context.peer(target);
                context.portals.connections().stripes(peer, usize::MAX).len() > 1
            })
    }

    /// Lends `call` registered memory of [`PIECE`] bytes.
    #[inline]
    pub(super) fn with_bounce<T>(&self, call: impl FnOnce(&Registered) -> Result<T>) -> Result<T> {
        let bounce = match self.with(|context| context.desk.bounces.pop()) {
            Some(bounce) => bounce,
            None => new_bounce(self.group.node())?,
        };
        // After a failure it may still be written, so it is not lent again.
        call(&bounce).inspect(|_| self.with(|context| context.desk.bounces.push(bounce)))
    }

    /// Starts writing a copy of `bytes`.
    #[inline]
    pub(super) fn write(&self, place: Place, bytes: &[u8]) -> Result<()> {
        match self.members.mapped(place.target, place.part) {
            Some(memory) => {
                memory.copy_in(place.offset, bytes);
                Ok(())
            }
            None if bytes.len() < IN_PLACE_FROM => self.write_afar(place, bytes),
            None => self.write_in_place(place, bytes).unwrap_or_else(|| self.write_afar(place, bytes)),
        }
    }

    fn write_afar(&self, place: Place, bytes: &[u8]) -> Result<()> {
        let size = if self.is_registered { PIECE } else { SOFTWARE_PIECE };
        for (index, piece) in bytes.chunks(size).enumerate() {
            let place = place.plus(index * size);
            if self.is_registered {
                let operation = Operation::Write(self.members.remote(place.target, place.part, place.offset));
                self.send_work(place.target, Work { operation, local: Local::Copied(piece), fenced: false })?;
            } else {
                self.send_software_rma(place, &Buffer::from_slice(piece)?, Task::Put)?;
            }
        }
        Ok(())
    }

    /// Reads into `bytes`, and waits for them.
    #[inline]
    pub(super) fn read(&self, place: Place, bytes: &mut [u8]) -> Result<()> {
        if let Some(memory) = self.members.mapped(place.target, place.part) {
            memory.read(place.offset, bytes)?;
            return self.with(|context| context.check_alive(place.target));
        }
        if bytes.len() > PIECE
            && let Some(outcome) = self.read_in_place(place, bytes)
        {
            return outcome;
        }
        if self.is_registered && bytes.len() < 8 * PIECE {
            return self.read_in_pieces(place, bytes.len(), |offset, bounce, length| {
                bounce.copy_out(0, &mut bytes[offset..][..length]);
            });
        }
        let copy = Buffer::zeroed(bytes.len())?;
        self.read_into(place, &copy)?;
        self.drain(place.target)?;
        copy.read(0, bytes)
    }

    fn read_in_pieces(
        &self,
        place: Place,
        total: usize,
        mut take: impl FnMut(usize, &Buffer, usize),
    ) -> Result<()> {
        self.with_bounce(|bounce| {
            for offset in (0..total).step_by(PIECE) {
                let length = PIECE.min(total - offset);
                let operation =
                    Operation::Read(self.members.remote(place.target, place.part, place.offset + offset));
                let local = Local::Registered(bounce, 0, length);
                self.send_work(place.target, Work { operation, local, fenced: false })?;
                self.drain(place.target)?;
                take(offset, bounce.buffer(), length);
            }
            Ok(())
        })
    }

    pub(super) fn pin(&self, buffer: &Buffer) -> Option<Registered> {
        self.group.node().pin(buffer, READ_UNREGISTERED_FROM)
    }

    /// Starts writing `source` from where it lies, if it can be pinned.
    pub(super) fn write_from(&self, place: Place, source: &Buffer) -> Result<()> {
        if let Some(memory) = self.members.mapped(place.target, place.part) {
            memory.copy_from(place.offset, source);
            return Ok(());
        }
        if !self.is_registered || self.should_stripe(place.target, source.len()) {
            return self.send_software_rma(place, source, Task::Put);
        }
        if let Some(pinned) = self.pin(source) {
            let operation = Operation::Write(self.members.remote(place.target, place.part, place.offset));
            let local = Local::Registered(&pinned, 0, source.len());
            return self.send_work(place.target, Work { operation, local, fenced: false });
        }
        let mut piece = [0; PIECE];
        (0..source.len()).step_by(PIECE).try_for_each(|offset| {
            let piece = &mut piece[..PIECE.min(source.len() - offset)];
            source.copy_out(offset, piece);
            self.write_afar(place.plus(offset), piece)
        })
    }

    /// Starts reading into `buffer`. If it cannot be pinned, the read ends before this returns.
    pub(super) fn read_into(&self, place: Place, buffer: &Buffer) -> Result<()> {
        if let Some(memory) = self.members.mapped(place.target, place.part) {
            buffer.copy_from(0, &memory.part(place.offset, buffer.len()));
            return Ok(());
        }
        if !self.is_registered || self.should_stripe(place.target, buffer.len()) {
            return self.send_software_rma(place, buffer, Task::Get);
        }
        let Some(pinned) = self.pin(buffer) else {
            return self.read_in_pieces(place, buffer.len(), |offset, bounce, length| {
                buffer.copy_from(offset, &bounce.part(0, length));
            });
        };
        let operation = Operation::Read(self.members.remote(place.target, place.part, place.offset));
        let local = Local::Registered(&pinned, 0, buffer.len());
        self.send_work(place.target, Work { operation, local, fenced: false })
    }

    /// Waits until what has been started on a target has ended there.
    #[inline]
    pub(super) fn drain(&self, target: Rank) -> Result<()> {
        self.drain_if(target, |_| true)
    }

    #[inline]
    pub(super) fn drain_if(&self, target: Rank, matters: impl Fn(&Busy) -> bool) -> Result<()> {
        // Other threads may start more meanwhile, which is not waited for.
        let mut awaited = None;
        self.until(|context| {
            let Some(busy) = context.state.busy.get_mut(&target).filter(|busy| matters(busy)) else {
                return Some(context.check_alive(target));
            };
            let ticket = *awaited.get_or_insert(busy.ticket);
            let outcome = busy.outcome(ticket, context.portals.connections())?;
            busy.is_reported = outcome.is_err();
            if outcome.is_ok() && busy.ticket == ticket {
                context.state.busy.remove(&target);
            }
            Some(outcome)
        })
    }

    /// Waits for every target that `matters`, and reports the first failure that is news.
    #[inline]
    pub(super) fn drain_all(&self, matters: impl Fn(Rank, &Busy) -> bool) -> Result<()> {
        let mut failure = None;
        self.until(|context| {
            if context.state.busy.is_empty() {
                return Some(Ok(()));
            }
            let (connections, mut is_over) = (&context.portals.core.active.connections, true);
            context.state.busy.retain(|&target, busy| {
                if busy.is_reported || !matters(target, busy) {
                    return true;
                }
                match busy.outcome(busy.ticket, connections) {
                    Some(Ok(())) => return false,
                    Some(Err(cause)) => (busy.is_reported, failure) = (true, failure.take().or(Some(cause))),
                    None => is_over = false,
                }
                true
            });
            is_over.then(|| {
                context.state.busy.shrink_to(16);
                Ok(())
            })
        })?;
        failure.map_or(Ok(()), Err)
    }
}
