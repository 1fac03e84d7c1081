//! Short cuts for the commonest put: one that fits a frame, and lands on the priority list.
//!
//! Each checks everything before it changes anything, and leaves whatever is unusual, errors
//! included, to [`initiator`](super::initiator) and [`target`](super::target). What they save is
//! the state that lets an operation outlive the call.

use super::entry::{Listed, Stage};
use super::initiator::send_event;
use super::matching::Key;
use super::responses::send_bytes;
use super::state::Portals;
use super::wire::{Message, kind};
use super::{Ack, Address, EntryOptions, Event, EventKind, Portal, Transfer};
use crate::fabric::Peer;

impl Portals<'_> {
    /// Writes a put that wants no ack into its link, and says whether it did.
    #[inline(always)]
    pub(super) fn put_at_once(&mut self, transfer: &Transfer) -> bool {
        let (state, &Transfer { local_offset, length, .. }) = (&mut *self.state, transfer);
        let (Address::Rank(rank), Ack::None) = (transfer.target, transfer.ack) else { return false };
        let Some(peer) = state.map.known_peer(rank) else { return false };
        let Some(bound) = state.descriptors.get(transfer.descriptor.0) else { return false };
        if length > bound.longest_plain_put || !bound.holds(local_offset, length) {
            return false;
        }
        let header = state.request(transfer).header();
        let sent = self.fabric.try_send(
            peer,
            header,
            length,
            #[inline(always)]
            move |payload| bound.buffer.copy_out(local_offset, payload),
        );
        if sent && !bound.is_silent_on_sending {
            state.report(bound.reporting, send_event(transfer));
            self.fire();
        }
        sent
    }

    /// Serves the put that has just arrived, and says whether it did.
    #[inline(always)]
    pub(super) fn serve_at_once(&mut self, peer: Peer, message: &Message) -> bool {
        let state = &mut *self.state;
        let (Some(payload), Some(Some(portal))) =
            (self.fabric.payload(), state.portals.get_mut(usize::from(message.portal)))
        else {
            return false;
        };
        let (source, match_bits) = state.kind.origin(self.fabric, peer, message);
        let (offset, requested) = (message.offset as usize, payload.len());
        let key = Key { bits: match_bits, source: source.to_bits() };
        let fits = move |entry: &Listed| entry.has_room_for(offset, requested);
        let Some(id) = portal.priority.find(&mut state.entries, key, fits) else { return false };
        let (entry, user) = (&mut state.entries[id], self.fabric.user_of(peer));
        let telling = EntryOptions::PUT | EntryOptions::MANAGE_LOCAL | EntryOptions::NO_ACKS;
        if !portal.is_enabled
            || entry.options & telling != EntryOptions::PUT
            || entry.user.is_some_and(|admitted| admitted != user)
            || !entry.buffer.covers(offset, requested)
            || portal.lacks_event_space(&state.event_queues)
        {
            return false;
        }

        entry.buffer.copy_in(offset, payload);
        let event = Event {
            peer: source,
            user,
            match_bits,
            header_data: message.data,
            requested,
            length: requested,
            remote_offset: offset,
            address: entry.buffer.address_of(offset),
            ..Event::new(EventKind::Put, Portal(message.portal), entry.context)
        };
        let voice = entry.voice();
        let is_last = voice.options.contains(EntryOptions::USE_ONCE);
        if is_last {
            entry.stage = Stage::Spent;
            portal.priority.remove(&mut state.entries, id);
        }
        state.report_operation(voice, event);
        if is_last {
            state.settle(id);
        }
        if message.ticket != 0 {
            let &Message { slot, ticket, offset, .. } = message;
            let ack = Message {
                kind: kind::RESPONSE,
                slot,
                ticket,
                data: requested as u64,
                offset,
                ..Message::default()
            };
            send_bytes(self.fabric, peer, &ack, &[]);
        }
        true
    }
}
