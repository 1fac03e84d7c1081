//! Serving puts, gets and atomics.
//!
//! ```text
//! arrive ──▶ admit ──▶ move the data ──────────────────────▶ finish
//!            match,     at once if it came whole, and         event, count, unlink,
//!            permit,    otherwise parked until the fabric     ack
//!            truncate   is done; then resume
//! ```
//!
//! Admission happens in the order of arrival, and decides everything before any memory is touched.

use super::arithmetic;
use super::engine::Arrival;
use super::entry::{Listed, Stage};
use super::initiator::{Transit, check_arithmetic};
use super::mailbox::MAILBOX;
use super::matching::Key;
use super::responses::send_bytes;
use super::state::{Portals, State};
use super::table::Id;
use super::transfer::operand_size;
use super::wire::{Message, kind, outcome};
use super::{
    Address, Datatype, EntryOptions, Event, EventKind, Failure, InterfaceKind, Limits, List, Operation,
    Portal,
};
use crate::fabric::{Fabric, Handling, Peer};
use crate::{Buffer, Rank};

/// An operation that is being served.
pub(super) struct Visit {
    pub peer: Peer,
    /// The initiator's ticket, or 0 if it wants no response.
    ticket: u32,
    /// The entry that admitted it. The visit keeps it busy.
    pub entry: Option<Id>,
    /// Where in the entry it works.
    offset: usize,
    /// Its unexpected header, if it left one.
    header: Option<Id>,
    outcome: u8,
    event: Event,
}

impl Visit {
    #[inline]
    fn response(&self, slot: u8) -> Message {
        Message {
            kind: kind::RESPONSE,
            slot,
            ticket: self.ticket,
            failure: self.event.failure.map_or(0, |failure| failure as u8),
            outcome: self.outcome,
            data: self.event.length as u64,
            offset: self.offset as u64,
            ..Message::default()
        }
    }
}

impl InterfaceKind {
    /// What a request is matched by: its initiator, and its match bits.
    #[inline(always)]
    pub(super) fn origin(self, fabric: &Fabric, peer: Peer, message: &Message) -> (Address, u64) {
        let source = if self.is_logical() { Rank(message.rank).into() } else { fabric.id_of(peer).into() };
        (source, if self.is_matching() { message.match_bits } else { 0 })
    }
}

impl State {
    /// Finds the entry for a visit, and settles its offset and length.
    #[inline(always)]
    fn admit(&mut self, visit: &mut Visit, needs: EntryOptions) -> Result<(), Failure> {
        let event = &mut visit.event;
        let portal = self
            .portals
            .get_mut(usize::from(event.portal.0))
            .and_then(Option::as_mut)
            .ok_or(Failure::Dropped)?;
        if !portal.is_enabled {
            return Err(Failure::PortalDisabled);
        }
        let key = Key { bits: event.match_bits, source: event.peer.to_bits() };
        let (offset, length) = (event.remote_offset, event.requested);
        let fits = move |entry: &Listed| entry.has_room_for(offset, length);
        let found = portal.priority.find(&mut self.entries, key, fits);
        let found = if found.is_some() { found } else { portal.overflow.find(&mut self.entries, key, fits) };
        let Some(id) = found else { return Err(self.run_out(event.portal, true)) };

        let entry = &mut self.entries[id];
        if entry.user.is_some_and(|user| user != event.user) {
            return Err(Failure::PermissionViolation);
        } else if !entry.options.contains(needs) {
            return Err(Failure::OperationViolation);
        }
        let keeps_header =
            entry.list == List::Overflow && !entry.options.contains(EntryOptions::NO_UNEXPECTED_HEADERS);
        let out_of_events = entry.posts_operations() && portal.lacks_event_space(&self.event_queues);
        if out_of_events || (keeps_header && self.unexpected.len() >= self.limits.unexpected_headers) {
            let announce = !entry.options.contains(EntryOptions::NO_FLOW_CONTROL_EVENTS);
            return Err(self.run_out(event.portal, announce));
        }

        let element = event.arithmetic.map_or(1, |(_, datatype)| datatype.size());
        (visit.offset, event.length) = entry.place(event.remote_offset, event.requested, element);
        (event.context, event.list, event.address) =
            (entry.context, entry.list, entry.buffer.address_of(visit.offset));
        visit.entry = Some(id);
        visit.outcome = if entry.list == List::Overflow { outcome::OVERFLOW } else { 0 }
            | if entry.options.contains(EntryOptions::NO_ACKS) { outcome::SILENT } else { 0 };
        entry.busy += 1;
        if entry.is_used_up() {
            entry.stage = Stage::Spent;
            portal.list(event.list).remove(&mut self.entries, id);
        }
        if keeps_header {
            visit.header = Some(self.keep_header(id, key, *event));
        }
        Ok(())
    }

    #[cold]
    fn note_refusal(&mut self, event: Event, failure: Failure) {
        *match failure {
            Failure::PermissionViolation => &mut self.status.permission_violations,
            Failure::OperationViolation => &mut self.status.operation_violations,
            _ => &mut self.status.dropped,
        } += 1;
        self.last_refused = Some(Event { failure: Some(failure), ..event });
        let Event { kind, peer, portal, match_bits, .. } = event;
        tracing::debug!(
            "refused a {kind:?} from {peer} on portal {portal} with match bits {match_bits:#x}: {failure}"
        );
    }
}

impl Portals<'_> {
    #[inline(never)]
    pub(super) fn receive(&mut self, &Arrival { peer, ref message, length }: &Arrival) {
        match message.kind {
            kind::PUT if self.serve_at_once(peer, message) => {}
            kind::PUT if message.portal == MAILBOX.0 && self.state.mailbox.is_some() => {
                self.take_note(peer, message)
            }
            kind::PUT => self.take_put(peer, message, length),
            kind::DIRECT => self.take_direct(peer, message),
            kind::RESPONSE => self.take_response(peer, message, length),
            kind::GET => self.take_get(peer, message),
            _ => self.take_atomic(peer, message, length),
        }
        self.fire();
    }

    #[inline(always)]
    fn welcome(&mut self, peer: Peer, message: &Message, event: Event, needs: EntryOptions) -> Visit {
        let (source, match_bits) = self.state.kind.origin(self.fabric, peer, message);
        let event = Event {
            peer: source,
            user: self.fabric.user_of(peer),
            match_bits,
            remote_offset: message.offset as usize,
            ..event
        };
        let mut visit =
            Visit { peer, ticket: message.ticket, entry: None, offset: 0, header: None, outcome: 0, event };
        if let Err(failure) = self.state.admit(&mut visit, needs) {
            self.state.note_refusal(Event { ..visit.event }, failure);
            visit.event.failure = Some(failure);
        }
        visit
    }

    /// The part of its entry that a visit works on.
    fn memory_of(&self, visit: &Visit) -> Buffer {
        let entry = visit.entry.filter(|_| visit.event.length > 0);
        entry.map_or(Buffer::empty(), |entry| {
            self.state.entries[entry].buffer.part(visit.offset, visit.event.length)
        })
    }

    #[inline(never)]
    fn take_put(&mut self, peer: Peer, message: &Message, length: usize) {
        let event = Event {
            requested: length,
            header_data: message.data,
            ..Event::new(EventKind::Put, Portal(message.portal), 0)
        };
        let visit = self.welcome(peer, message, event, EntryOptions::PUT);
        let Some(payload) = self.fabric.payload() else {
            // A copy, so that the visit itself can stay in registers.
            return self.land(Visit { ..visit }, None);
        };
        if let Some(entry) = visit.entry.filter(|_| visit.event.length > 0) {
            self.state.entries[entry].buffer.copy_in(visit.offset, &payload[..visit.event.length]);
        }
        self.finish(visit);
    }

    #[inline(never)]
    fn take_get(&mut self, peer: Peer, message: &Message) {
        self.discard_payload();
        let event = Event {
            requested: message.data as usize,
            ..Event::new(EventKind::Get, Portal(message.portal), 0)
        };
        let mut visit = self.welcome(peer, message, event, EntryOptions::GET);
        let (header, memory) = (visit.response(self.state.slot).header(), self.memory_of(&visit));
        visit.ticket = 0;
        if memory.len() > self.state.limits.ordered_read_size {
            let token = self.park_visit(visit, None);
            return self.fabric.send(peer, &header, memory, Handling::MayOffer, Some(token));
        }
        if !self.fabric.try_send(peer, header, memory.len(), |payload| memory.copy_out(0, payload)) {
            // A later put must not show in the reply, however long that waits for room.
            self.fabric.send(peer, &header, memory.snapshot(&[]), Handling::InOrder, None);
        }
        self.finish(visit);
    }

    #[inline(never)]
    fn take_atomic(&mut self, peer: Peer, message: &Message, length: usize) {
        let Some((arithmetic, requested)) = decode_atomic(message, length) else {
            return self.fabric.lose(peer, "it sent a message that makes no sense");
        };
        let (kind, needs) = match message.kind {
            kind::FETCH => (EventKind::Fetch, EntryOptions::PUT | EntryOptions::GET),
            _ => (EventKind::Atomic, EntryOptions::PUT),
        };
        let event = Event::new(kind, Portal(message.portal), 0);
        let event = Event { requested, header_data: message.data, arithmetic: Some(arithmetic), ..event };
        let visit = self.welcome(peer, message, event, needs);
        match self.fabric.payload() {
            Some(payload) => {
                self.state.combine(&visit, |at, bytes| bytes.copy_from_slice(&payload[at..][..bytes.len()]));
                self.finish_atomic(visit);
            }
            None => self.land(visit, Some(Buffer::scratch(length))),
        }
    }

    fn finish_atomic(&mut self, mut visit: Visit) {
        if visit.event.kind == EventKind::Fetch {
            let old = if visit.event.failure.is_none() { &self.state.scratch[..] } else { &[] };
            send_bytes(self.fabric, visit.peer, &visit.response(self.state.slot), old);
            visit.ticket = 0;
        }
        self.finish(visit);
    }

    #[inline(never)]
    fn land(&mut self, visit: Visit, staged: Option<Buffer>) {
        let target = staged.clone().unwrap_or_else(|| self.memory_of(&visit));
        let token = self.park_visit(visit, staged);
        self.fabric.land(target, token);
    }

    fn park_visit(&mut self, visit: Visit, staged: Option<Buffer>) -> u64 {
        if visit.entry.is_some() {
            self.state.park_on(visit.event.portal);
        }
        self.park(Transit::Visiting(visit, staged))
    }

    /// The fabric has moved a parked visit's payload, or failed to.
    pub(super) fn resume(&mut self, mut visit: Visit, staged: Option<Buffer>, failure: Option<Failure>) {
        let portal = visit.entry.map(|_| visit.event.portal);
        visit.event.failure = visit.event.failure.or(failure);
        match staged {
            Some(staged) => {
                self.state.combine(&visit, |at, bytes| staged.copy_out(at, bytes));
                self.finish_atomic(visit);
            }
            None => self.finish(visit),
        }
        portal.into_iter().for_each(|portal| self.state.unpark_from(portal));
    }

    #[inline(always)]
    fn finish(&mut self, visit: Visit) {
        if let Some(id) = visit.entry {
            self.state.report_operation(self.state.entries[id].voice(), visit.event);
            if let Some(header) = visit.header {
                self.state.header_has_landed(header, visit.event.failure);
            }
            self.state.leave(id);
        }
        if visit.ticket != 0 {
            send_bytes(self.fabric, visit.peer, &visit.response(self.state.slot), &[]);
        }
    }
}

/// How much of an atomic is combined at once: whole elements, which stay in the nearest cache.
const PIECE: usize = 4096;

impl State {
    /// Applies an atomic to its entry, and for a fetch leaves the old values in the scratch space.
    /// `read` fills a slice from an offset of the payload on.
    fn combine(&mut self, visit: &Visit, read: impl Fn(usize, &mut [u8])) {
        self.scratch.clear();
        let Event {
            failure: None, arithmetic: Some((operation, datatype)), length: length @ 1.., kind, ..
        } = visit.event
        else {
            return;
        };
        let Some(entry) = visit.entry else { return };
        let memory = &self.entries[entry].buffer;
        let operand = &mut [0; 32][..operand_size(operation, datatype)];
        read(0, operand);
        // The program may be using the entry's memory, so each piece is combined in a copy.
        let (kept, piece) = (if kind == EventKind::Fetch { length } else { 0 }, length.min(PIECE));
        self.scratch.resize(kept + 2 * piece, 0);
        let (old, room) = self.scratch.split_at_mut(kept);
        for start in (0..length).step_by(PIECE) {
            let count = piece.min(length - start);
            let (copy, source) = room[..2 * count].split_at_mut(count);
            memory.copy_out(visit.offset + start, copy);
            read(operand.len() + start, source);
            if kind == EventKind::Fetch {
                old[start..][..count].copy_from_slice(copy);
            }
            arithmetic::apply(operation, datatype, copy, source, operand);
            // A swap that fails writes nothing, so it cannot undo a store that the program makes meanwhile.
            if !(operation.takes_operand() && copy == old) {
                memory.copy_in(visit.offset + start, copy);
            }
        }
        self.scratch.truncate(kept);
    }
}

/// An atomic's arithmetic and the length of its data, if it is one that an initiator could have sent.
fn decode_atomic(message: &Message, payload: usize) -> Option<((Operation, Datatype), usize)> {
    let (operation, datatype) =
        (Operation::from_code(message.operation)?, Datatype::from_code(message.datatype)?);
    let length =
        payload.checked_sub(operand_size(operation, datatype)).filter(|&it| it <= Limits::LARGEST_COPY)?;
    check_arithmetic(operation, datatype, length, message.kind == kind::FETCH).ok()?;
    matches!(message.kind, kind::ATOMIC | kind::FETCH).then_some(((operation, datatype), length))
}
