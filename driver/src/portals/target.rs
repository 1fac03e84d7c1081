//! Serving puts, gets and atomics.
//!
//! ```text
//! arrive ──▶ admit ──▶ move the data ──────────────────────▶ finish
//!                      at once if it came whole, and         event, count, unlink,
//!                      otherwise parked until its token      ack
//!                      comes back
//! ```

use super::admission::{Arrival, Match};
use super::atomics::decode_atomic;
use super::entry::EventSink;
use super::initiator::Transit;
use super::state::Portals;
use super::wire::{Message, kind, outcome};
use super::{Datatype, EntryOptions, Event, EventKind, Failure, List, Operation, Portal};
use crate::Buffer;
use crate::active::{Body, Protocol, Token};
use crate::connection::Peer;
use crate::hint::cold_path;

/// An operation whose payload is still moving. It keeps its entry busy.
pub(super) struct Parked {
    pub peer: Peer,
    message: Message,
    kind: EventKind,
    requested: usize,
    arithmetic: Option<(Operation, Datatype)>,
    pub admitted: Result<Match, Failure>,
    /// Where an atomic's payload lands first.
    staged: Option<Buffer>,
}

#[inline(always)]
fn response(request: &Message, admitted: Result<Match, Failure>, is_heard: bool) -> Message {
    let response = Message {
        kind: kind::RESPONSE,
        interface: request.interface,
        ticket: request.ticket,
        ..Message::default()
    };
    match admitted {
        Ok(Match { offset, length, list, .. }) => {
            let outcome = if list == List::Overflow { outcome::OVERFLOW } else { 0 }
                | if is_heard { 0 } else { outcome::SILENT };
            Message { outcome, data: length as u64, offset: offset as u64, ..response }
        }
        Err(failure) => Message { failure: failure as u8, ..response },
    }
}

impl Portals<'_> {
    /// A message has come whole.
    #[inline(always)]
    pub(crate) fn on_message(&mut self, peer: Peer, message: &Message, payload: &[u8]) {
        let arrival = Arrival::put(peer, message, payload.len());
        if message.kind == kind::PUT
            && let Some(admitted) = self.admit_at_head(
                (arrival, self.key_of(arrival)),
                #[inline(always)]
                |buffer, offset| buffer.copy_in_truncated(offset, payload),
            )
        {
            self.finish(arrival, admitted, None);
        } else {
            cold_path();
            self.reborrow().on_other_message(peer, message, payload);
        }
        self.fire();
    }

    /// [`Self::on_message`], for the services whose speed does not rest on it.
    #[inline(never)]
    pub(crate) fn on_message_out_of_line(&mut self, peer: Peer, message: &Message, payload: &[u8]) {
        self.on_message(peer, message, payload);
    }

    #[inline(never)]
    fn on_other_message(mut self, peer: Peer, message: &Message, payload: &[u8]) {
        match message.kind {
            kind::PUT => {
                let arrival = Arrival::put(peer, message, payload.len());
                let copy = |buffer: &Buffer, offset| buffer.copy_in_truncated(offset, payload);
                match self.admit((arrival, self.key_of(arrival)), copy) {
                    Ok(admitted) => self.finish(arrival, admitted, None),
                    Err(failure) => self.refuse(arrival, failure),
                }
            }
            kind::RESPONSE => self.take_response(peer, message, Ok(payload)),
            kind::GET => self.take_get(peer, message),
            _ => {
                let Some(arrival) = self.atomic_of(peer, message, payload.len()) else { return };
                let admitted = self.admit_out_of_line(arrival).0;
                self.state.combine(arrival, admitted, |at, bytes| {
                    bytes.copy_from_slice(&payload[at..][..bytes.len()])
                });
                self.conclude(arrival, admitted, None);
            }
        }
    }

    /// The header of a message has come, and its payload has yet to.
    pub(crate) fn on_long_message(&mut self, message: &Message, body: Body) {
        let (peer, length) = (body.peer(), body.length());
        let arrival = match message.kind {
            kind::RESPONSE => return self.take_response(peer, message, Err(body)),
            kind::PUT => Some(Arrival::put(peer, message, length)),
            _ => self.atomic_of(peer, message, length),
        };
        let Some(arrival) = arrival else { return };
        let (admitted, memory) = self.admit_out_of_line(arrival);
        let staged = arrival.arithmetic.map(|_| Buffer::scratch(length));
        let target = staged.clone().unwrap_or(memory);
        let token = self.park_arrival(arrival, admitted, staged);
        self.core.active.place(body, target, token);
    }

    /// Also returns the part of its entry that the operation works on.
    #[inline(never)]
    fn admit_out_of_line(&mut self, arrival: Arrival<'_>) -> (Result<Match, Failure>, Buffer) {
        let mut memory = Buffer::empty();
        let admitted = self.admit((arrival, self.key_of(arrival)), |buffer, offset| {
            memory = buffer.part(offset.min(buffer.len()), arrival.length_in(buffer, offset));
            memory.len()
        });
        (admitted.map(|(admitted, _)| admitted), memory)
    }

    fn atomic_of<'a>(&mut self, peer: Peer, message: &'a Message, length: usize) -> Option<Arrival<'a>> {
        let Some((arithmetic, requested)) = decode_atomic(message, length) else {
            self.connections().lose(peer, "it sent a message that makes no sense");
            return None;
        };
        let kind = if message.kind == kind::FETCH { EventKind::Fetch } else { EventKind::Atomic };
        Some(Arrival { peer, message, kind, requested, arithmetic: Some(arithmetic) })
    }

    fn take_get(&mut self, peer: Peer, message: &Message) {
        let arrival = Arrival { kind: EventKind::Get, ..Arrival::put(peer, message, message.data as usize) };
        let (admitted, memory) = self.admit_out_of_line(arrival);
        let (to, header) = ((peer, self.state.handler), response(message, admitted, true).header());
        if memory.len() > self.state.limits.ordered_read_size {
            let token = self.park_arrival(arrival, admitted, None);
            return self.core.active.send(to, &header, (memory, Protocol::Fastest), Some(token));
        }
        if !self.core.active.try_send(to, || header, memory.len(), |payload| memory.copy_out(0, payload)) {
            // A later put must not show in the reply, however long that waits for room.
            self.core.active.send(to, &header, (memory.snapshot(&[]), Protocol::InOrder), None);
        }
        self.conclude(arrival, admitted, None);
    }

    fn park_arrival(
        &mut self,
        arrival: Arrival<'_>,
        admitted: Result<Match, Failure>,
        staged: Option<Buffer>,
    ) -> Token {
        let Arrival { peer, message: &message, kind, requested, arithmetic } = arrival;
        if let Ok(Match { entry, .. }) = admitted {
            self.state.entries[entry].busy += 1;
            self.state.park_on(Portal(message.portal));
        }
        self.park(Transit::Serving(Parked { peer, message, kind, requested, arithmetic, admitted, staged }))
    }

    /// A parked operation's payload has moved, or has failed to.
    pub(super) fn resume(&mut self, parked: Parked, failure: Option<Failure>) {
        let Parked { peer, message, kind, requested, arithmetic, admitted, staged } = parked;
        let arrival = Arrival { peer, message: &message, kind, requested, arithmetic };
        if let Some(staged) = staged {
            self.state
                .combine(arrival, failure.map_or(admitted, Err), |at, bytes| staged.copy_out(at, bytes));
        }
        if let Ok(Match { entry, .. }) = admitted {
            self.state.entries[entry].busy -= 1;
        }
        self.conclude(arrival, admitted, failure);
        if admitted.is_ok() {
            self.state.unpark_from(Portal(message.portal));
        }
    }

    #[inline(never)]
    fn conclude(&mut self, arrival: Arrival<'_>, admitted: Result<Match, Failure>, failure: Option<Failure>) {
        match admitted {
            Ok(admitted) => {
                self.finish(arrival, (admitted, self.state.entries[admitted.entry].sink()), failure)
            }
            Err(failure) => self.refuse(arrival, failure),
        }
    }

    /// Answers an operation whose data has moved, and tells its entry's queue and counter.
    #[inline(always)]
    fn finish(
        &mut self,
        arrival: Arrival<'_>,
        (admitted, sink): (Match, EventSink),
        failure: Option<Failure>,
    ) {
        // A get has been answered with its data.
        if arrival.message.ticket != 0 && arrival.kind != EventKind::Get {
            cold_path();
            let response =
                move || response(arrival.message, failure.map_or(Ok(admitted), Err), sink.takes_acks());
            let old = if arrival.kind == EventKind::Fetch && failure.is_none() {
                &self.state.scratch[..]
            } else {
                &[]
            };
            super::responses::send_bytes(self.core, (arrival.peer, self.state.handler), response, old);
        }
        if let Some(queue) = sink.queue(EntryOptions::NO_OPERATION_EVENTS, failure) {
            cold_path();
            let event = Event { failure, ..self.event_of(arrival, Ok(admitted)) };
            self.state.post(queue, sink.has_flow_control, event);
        }
        if let Some(counter) = sink.counter(EntryOptions::COUNT_OPERATIONS) {
            match failure {
                None => self.state.count_success(counter, sink.weight(admitted.length)),
                Some(_) => self
                    .state
                    .count_failure(counter, &Event { failure, ..self.event_of(arrival, Ok(admitted)) }),
            }
        }
        if let Some(header) = admitted.header {
            self.state.header_has_landed(header, failure);
        }
        // Handing a claimed header over may have been the end of the entry.
        if !sink.is_linked && self.state.entries.get(admitted.entry).is_some() {
            cold_path();
            self.state.settle(admitted.entry);
        }
    }

    #[cold]
    fn refuse(&mut self, arrival: Arrival<'_>, failure: Failure) {
        let (event, status) = (self.event_of(arrival, Err(failure)), &mut self.state.status);
        *match failure {
            Failure::PermissionViolation => &mut status.permission_violations,
            Failure::OperationViolation => &mut status.operation_violations,
            _ => &mut status.dropped,
        } += 1;
        self.state.last_refused = Some(event);
        let Event { kind, peer, portal, match_bits, .. } = event;
        tracing::debug!(
            "refused a {kind:?} from {peer} on portal {portal} with match bits {match_bits:#x}: {failure}"
        );
        if arrival.message.ticket != 0 && kind != EventKind::Get {
            let response = || response(arrival.message, Err(failure), true);
            super::responses::send_bytes(self.core, (arrival.peer, self.state.handler), response, &[]);
        }
    }
}
