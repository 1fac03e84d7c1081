//! How operations end at their initiator: with an ack, with a reply, or with the loss of the peer.

use super::initiator::{Awaited, Transit, Wanted};
use super::state::{Portals, State};
use super::table::Id;
use super::wire::{Message, outcome};
use super::{Ack, DescriptorHandle, DescriptorOptions, EntryHandle, Event, EventKind, Failure};
use crate::Buffer;
use crate::active::{Body, HandlerId, Header, Outcome, Protocol};
use crate::connection::Peer;
use crate::node::Core;

/// Sends a message whose payload is copied now, and whose fate nobody waits for.
#[inline(always)]
pub(super) fn send_bytes(
    core: &mut Core,
    to: (Peer, HandlerId),
    message: impl Fn() -> Message + Copy,
    bytes: &[u8],
) {
    #[cold]
    fn send_copy(core: &mut Core, to: (Peer, HandlerId), header: Header, bytes: &[u8]) {
        core.active.send(to, &header, (Buffer::empty().snapshot(bytes), Protocol::InOrder), None);
    }
    if !core.active.try_send(
        to,
        move || message().header(),
        bytes.len(),
        move |payload| payload.copy_from_slice(bytes),
    ) {
        send_copy(core, to, message().header(), bytes);
    }
}

impl Portals<'_> {
    /// A response has arrived, with its payload or with a body that has yet to come.
    #[inline(always)]
    pub(super) fn take_response(&mut self, peer: Peer, response: &Message, payload: Result<&[u8], Body>) {
        let awaited = &mut self.state.awaited;
        let ticket =
            Id::new(response.ticket).filter(|&ticket| awaited.get(ticket).is_some_and(|it| it.peer == peer));
        // One that we do not know is for an interface that has been closed and opened again.
        let Some(awaited) = ticket.filter(|_| self.state.is_open).and_then(|ticket| awaited.remove(ticket))
        else {
            return self.discard(payload);
        };
        let mut event = Event {
            failure: Failure::from_code(response.failure),
            list: response.list(),
            length: awaited.requested.min(response.data as usize),
            remote_offset: response.offset as usize,
            ..awaited.event()
        };
        match awaited.wanted {
            Wanted::Ack(ack, mut reporting) => {
                self.discard(payload);
                if ack == Ack::Completed {
                    event.failure = None;
                    reporting.options.remove(DescriptorOptions::COUNT_BYTES);
                }
                if response.outcome & outcome::SILENT == 0 {
                    self.state.report(reporting, event);
                }
            }
            Wanted::Reply(descriptor, offset) => {
                self.state.copied_replies -= self.state.copied_of(awaited.requested);
                let buffer = &self.state.descriptors[descriptor.0].buffer;
                match payload {
                    Ok(payload) => {
                        event.length = event.length.min(payload.len());
                        buffer.copy_in(offset, &payload[..event.length]);
                        self.finish_with(descriptor, event);
                    }
                    Err(body) => {
                        event.length = event.length.min(body.length());
                        let target = buffer.part(offset, event.length);
                        let token = self.park(Transit::Own(peer, descriptor, event));
                        self.core.active.place(body, target, token);
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn discard(&mut self, payload: Result<&[u8], Body>) {
        if let Err(body) = payload {
            self.core.active.discard(body);
        }
    }

    /// An operation has finished with a descriptor's memory.
    #[inline]
    fn finish_with(&mut self, descriptor: DescriptorHandle, event: Event) {
        let bound = &mut self.state.descriptors[descriptor.0];
        bound.users -= 1;
        let reporting = bound.reporting;
        self.state.report(reporting, event);
    }

    /// The token of a transit has come back.
    pub(crate) fn end_transit(&mut self, token: u64, outcome: Outcome) {
        let succeeded = outcome == Outcome::Done;
        let failure = (!succeeded).then_some(Failure::Undeliverable);
        match Id::new(token as u32).and_then(|transit| self.state.transits.remove(transit)) {
            Some(Transit::Own(peer, descriptor, event)) => {
                if !succeeded && self.state.announces_losses {
                    self.core.connections().announce_loss(peer);
                }
                if !succeeded && event.kind == EventKind::Send {
                    self.note_failed_send(peer, descriptor);
                }
                self.finish_with(descriptor, Event { failure: event.failure.or(failure), ..event });
            }
            Some(Transit::Serving(parked)) => self.resume(parked, failure),
            None => {}
        }
        self.fire();
    }

    /// A payload has not left. Unless an event or an ack will tell the program, closing does.
    #[cold]
    fn note_failed_send(&mut self, peer: Peer, descriptor: DescriptorHandle) {
        let is_heard = self.state.descriptors[descriptor.0].reporting.reports_failed_send()
            || self.state.awaited.iter().any(|(_, awaited)| awaited.peer == peer);
        if !(is_heard && self.state.is_open) {
            self.core.note_lost_to(peer);
        }
    }

    /// Gives up on every peer whose operation is still moving an entry's data. They end at the next poll.
    #[cold]
    pub(crate) fn evict(&mut self, entry: EntryHandle, cause: &str) {
        for (_, transit) in self.state.transits.iter() {
            if let Transit::Serving(parked) = transit
                && parked.admitted.is_ok_and(|admitted| admitted.entry == entry.0)
            {
                self.core.connections().lose(parked.peer, cause);
            }
        }
    }

    /// Fails every operation that a lost peer has yet to answer.
    #[cold]
    pub(super) fn fail_awaited(&mut self, peer: Peer) {
        let tickets = self.state.awaited.select(|awaited| awaited.peer == peer);
        if self.state.announces_losses && (self.core.connections().has_failed(peer) || !tickets.is_empty()) {
            self.core.connections().announce_loss(peer);
        }
        for ticket in tickets {
            let Some(awaited) = self.state.awaited.remove(ticket) else { continue };
            let event = Event { failure: Some(Failure::Undeliverable), ..awaited.event() };
            match awaited.wanted {
                Wanted::Ack(_, reporting) => self.state.report(reporting, event),
                Wanted::Reply(descriptor, _) => {
                    self.state.copied_replies -= self.state.copied_of(awaited.requested);
                    self.finish_with(descriptor, event);
                }
            }
        }
        self.fire();
    }
}

impl State {
    /// How much of a reply its target copies, if there is no room to send it at once. It reads a
    /// longer one from its entry when there is.
    #[inline]
    pub(super) fn copied_of(&self, requested: usize) -> usize {
        if requested <= self.limits.ordered_read_size.max(self.limits.fetch_size) { requested } else { 0 }
    }
}

impl Awaited {
    #[inline]
    fn event(&self) -> Event {
        let kind = if let Wanted::Ack(..) = self.wanted { EventKind::Ack } else { EventKind::Reply };
        Event { peer: self.target, requested: self.requested, ..Event::new(kind, self.portal, self.context) }
    }
}
