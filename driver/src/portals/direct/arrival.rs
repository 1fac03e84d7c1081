//! Admitting a direct put: to a posted entry, to overflow space, or not at all.

use super::{Admission, Delivery, Envelope, NO_LABEL};
use crate::fabric::Peer;
use crate::portals::engine::Arrival;
use crate::portals::entry::{Listed, Stage};
use crate::portals::matching::{Key, MatchList};
use crate::portals::responses::send_bytes;
use crate::portals::state::{Portals, State};
use crate::portals::table::{Id, Table};
use crate::portals::wire::{Message, kind};
use crate::portals::{EntryOptions, Event, EventKind, Failure, MatchEntry, Portal};
use crate::{Buffer, Rank};

impl Arrival {
    #[inline(always)]
    pub(crate) fn is_direct(&self) -> bool {
        self.message.kind == kind::DIRECT
    }

    /// The match bits and the initiator of a direct put.
    #[inline(always)]
    pub(crate) fn origin(&self) -> (u64, u32) {
        (self.message.match_bits, self.message.rank)
    }
}

impl Portals<'_> {
    /// The envelope and the payload of a direct put, if it is assured and no entry of `portal` matches it.
    #[inline(always)]
    pub(crate) fn unclaimed(&mut self, portal: Portal, arrival: &Arrival) -> Option<(Envelope, &[u8])> {
        let (state, message) = (&mut *self.state, &arrival.message);
        let list = &mut state.portals.get_mut(usize::from(portal.0))?.as_mut()?.priority;
        let is_unclaimed = (message.portal, message.operation) == (portal.0, Admission::Assured as u8)
            && (message.rank as usize) < state.map.ids.len()
            && (list.len() == 0 || !has_match(list, &mut state.entries, key_of(message)));
        let envelope = envelope_of(message, self.fabric.totals().messages_received);
        Some((envelope, self.fabric.payload().filter(|_| is_unclaimed)?))
    }

    #[inline(never)]
    pub(in crate::portals) fn take_direct(&mut self, peer: Peer, message: &Message) {
        let is_known = (message.rank as usize) < self.state.map.ids.len()
            && self.state.direct.portal == Some(Portal(message.portal));
        let envelope = envelope_of(message, self.fabric.totals().messages_received);
        match self.fabric.payload() {
            Some(payload) if is_known && message.operation == Admission::Assured as u8 => {
                if !self.state.deliver(Portal(message.portal), &envelope, payload) {
                    self.state.keep(Portal(message.portal), &envelope, payload, true);
                }
            }
            Some(payload) if is_known => {
                let failure = self.state.try_admit(message, &envelope, payload).err();
                self.agenda.blocked.ignored_bytes += failure.map_or(0, |_| payload.len() as u64);
                self.acknowledge(peer, message, failure);
            }
            _ => {
                self.discard_payload();
                self.fabric.lose(peer, "it sent a message that makes no sense");
            }
        }
    }

    #[inline(never)]
    fn acknowledge(&mut self, peer: Peer, &Message { slot, ticket, .. }: &Message, failure: Option<Failure>) {
        let failure = failure.map_or(0, |failure| failure as u8);
        let ack = Message { kind: kind::RESPONSE, slot, ticket, failure, ..Message::default() };
        send_bytes(self.fabric, peer, &ack, &[]);
    }
}

#[inline(never)]
fn has_match(list: &mut MatchList, entries: &mut Table<Listed>, key: Key) -> bool {
    list.find(entries, key, |_| true).is_some()
}

#[inline(always)]
fn envelope_of(
    &Message { match_bits: bits, data, offset: label, rank, .. }: &Message,
    sequence: u64,
) -> Envelope {
    Envelope { bits, data, label, rank, sequence }
}

#[inline(always)]
fn key_of(message: &Message) -> Key {
    Key { bits: message.match_bits, source: message.rank.into() }
}

impl State {
    /// Lands a put in the first posted entry that matches, if there is one.
    #[inline(always)]
    fn deliver(&mut self, index: Portal, envelope: &Envelope, payload: &[u8]) -> bool {
        let Some(Some(portal)) = self.portals.get_mut(usize::from(index.0)) else { return false };
        let Some(id) = portal.priority.find(&mut self.entries, envelope.key(), |_| true) else {
            return false;
        };
        portal.priority.remove(&mut self.entries, id);
        let entry = &self.entries[id];
        entry.buffer.copy_in(0, &payload[..payload.len().min(entry.buffer.len())]);
        if payload.len() > entry.buffer.len() {
            self.direct.overlong.insert(envelope.sequence, Buffer::empty().snapshot(payload));
        }
        self.direct.deliveries.push_back(Delivery { envelope: *envelope, context: entry.context as usize });
        self.entries.discard(id);
        self.is_dirty = true;
        true
    }

    #[inline(never)]
    fn try_admit(&mut self, message: &Message, envelope: &Envelope, payload: &[u8]) -> Result<(), Failure> {
        let index = Portal(message.portal);
        let portal = self.portal(index).map_err(|_| Failure::Dropped)?;
        let resumes = message.operation == Admission::Resumed as u8;
        portal.is_enabled |= resumes;
        let was_enabled = portal.is_enabled;
        if resumes {
            self.direct.barred.remove(&message.rank);
        }
        if !self.direct.barred.contains(&message.rank) {
            let has_room = was_enabled && self.unexpected.len() < self.limits.unexpected_headers;
            if self.deliver(index, envelope, payload)
                || (has_room && self.keep(index, envelope, payload, false))
            {
                return Ok(());
            }
            if was_enabled {
                self.run_out(index, true);
            }
            self.direct.barred.insert(message.rank);
        }
        self.status.dropped += 1;
        Err(Failure::PortalDisabled)
    }

    /// Lands a put in overflow space and keeps its header, if there is room or it is assured of some.
    #[inline(never)]
    fn keep(&mut self, index: Portal, envelope: &Envelope, payload: &[u8], is_assured: bool) -> bool {
        let key = envelope.key();
        let Some(Some(portal)) = self.portals.get_mut(usize::from(index.0)) else { return false };
        let holder =
            match portal.overflow.find(&mut self.entries, key, |it| it.has_room_for(0, payload.len())) {
                Some(id) => id,
                None if is_assured => self.spill(index, payload.len()),
                None => return false,
            };
        let entry = &mut self.entries[holder];
        let (offset, length) = entry.place(0, payload.len(), 1);
        entry.buffer.copy_in(offset, &payload[..length]);
        let event = Event {
            peer: Rank(envelope.rank).into(),
            match_bits: envelope.bits,
            header_data: envelope.data,
            remote_offset: envelope.label as usize,
            requested: payload.len(),
            length,
            address: entry.buffer.address_of(offset),
            ..Event::new(EventKind::Put, index, envelope.sequence)
        };
        let is_last = entry.stage == Stage::Linked && entry.is_used_up();
        let header = self.keep_header(holder, key, event);
        self.unexpected[header].has_landed = true;
        if envelope.label != NO_LABEL {
            self.direct.labelled.insert((envelope.rank, envelope.label), header);
        }
        if let (true, Some(portal)) = (is_last, &mut self.portals[usize::from(index.0)]) {
            portal.overflow.remove(&mut self.entries, holder);
            self.entries[holder].stage = Stage::Spent;
            self.settle(holder);
        }
        true
    }

    /// An overflow entry for one put, which is on no list and goes with its header.
    #[cold]
    fn spill(&mut self, index: Portal, length: usize) -> Id {
        let entry = MatchEntry::new(&Buffer::scratch(length)).overflow().with(EntryOptions::NO_UNLINK_EVENTS);
        // A search is the one kind of entry that no limit refuses.
        let id = self.enrol(index, entry, Stage::Searching).expect("the portal is open");
        self.entries[id].stage = Stage::Retired;
        id
    }
}
