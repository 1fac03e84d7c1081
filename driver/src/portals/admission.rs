//! Admitting an operation: the one match path, which puts, gets, atomics and tagged messages all take.
//!
//! Admission happens in the order of arrival. It finds the entry, checks what that permits, and truncates, all
//! before any memory is touched. What it admits then ends in an event, a count or a service's request.

use super::entry::{EventSink, Listed, Stage};
use super::matching::Key;
use super::state::Portals;
use super::table::Id;
use super::wire::Message;
use super::{Address, Datatype, EntryOptions, Event, EventKind, Failure, List, Operation, Portal};
use crate::connection::Peer;
use crate::hint::cold_path;
use crate::{Buffer, Rank};

/// An operation that has arrived.
#[derive(Clone, Copy)]
pub(crate) struct Arrival<'a> {
    pub peer: Peer,
    pub message: &'a Message,
    pub kind: EventKind,
    /// The bytes that it asks to move.
    pub requested: usize,
    pub arithmetic: Option<(Operation, Datatype)>,
}

impl<'a> Arrival<'a> {
    #[inline(always)]
    pub fn put(peer: Peer, message: &'a Message, requested: usize) -> Self {
        Self { peer, message, kind: EventKind::Put, requested, arithmetic: None }
    }

    fn element(self) -> usize {
        self.arithmetic.map_or(1, |(_, datatype)| datatype.size())
    }

    /// The bytes of its whole elements that fit `buffer` from `offset` on.
    pub(super) fn length_in(self, buffer: &Buffer, offset: usize) -> usize {
        self.requested.min(buffer.len().saturating_sub(offset)) & !(self.element() - 1)
    }

    /// What its entry must permit.
    #[inline(always)]
    fn needs(self) -> EntryOptions {
        match self.kind {
            EventKind::Get => EntryOptions::GET,
            EventKind::Fetch => EntryOptions::PUT | EntryOptions::GET,
            _ => EntryOptions::PUT,
        }
    }
}

/// Where an operation has been admitted.
#[derive(Clone, Copy)]
pub(crate) struct Match {
    pub(super) entry: Id,
    pub(super) offset: usize,
    /// The bytes that it moves.
    pub length: usize,
    pub(super) list: List,
    /// Its unexpected header, if it left one.
    pub(super) header: Option<Id>,
}

impl Portals<'_> {
    /// What an operation is matched by: its initiator, and its match bits.
    #[inline(always)]
    fn origin(&self, Arrival { peer, message, .. }: Arrival<'_>) -> (Address, u64) {
        let kind = self.state.kind;
        let source = match kind.is_logical() {
            true => Rank(message.rank).into(),
            false => self.core.active.connections.id_of(peer).into(),
        };
        (source, if kind.is_matching() { message.match_bits } else { 0 })
    }

    /// What an operation on any interface is matched by.
    #[inline(always)]
    pub(super) fn key_of(&self, arrival: Arrival<'_>) -> Key {
        let (source, bits) = self.origin(arrival);
        Key { bits, source: source.to_bits() }
    }

    /// Finds the entry for an operation. `access` gets its buffer and the offset there, and returns how many bytes fit.
    #[inline(always)]
    pub(crate) fn admit(
        &mut self,
        (arrival, key): (Arrival<'_>, Key),
        mut access: impl FnMut(&Buffer, usize) -> usize,
    ) -> Result<(Match, EventSink), Failure> {
        if let Some(admitted) = self.admit_head::<true>(
            (arrival, key),
            #[inline(always)]
            |buffer, offset| access(buffer, offset),
        ) {
            return Ok(admitted);
        }
        let Arrival { peer, message, kind, requested, arithmetic } = arrival;
        let admitted = self.search_lists((peer, key), message, requested, (kind, arithmetic))?;
        let entry = &self.state.entries[admitted.entry];
        access(&entry.buffer, admitted.offset);
        Ok((admitted, entry.sink()))
    }

    /// The first step of [`Self::admit`], and the whole of it for most operations: they match the head of the
    /// priority list, and its entry asks nothing more. `None` leaves all as it was.
    #[inline(always)]
    pub(crate) fn admit_at_head(
        &mut self,
        (arrival, key): (Arrival<'_>, Key),
        access: impl FnOnce(&Buffer, usize) -> usize,
    ) -> Option<(Match, EventSink)> {
        let admitted = self.admit_head::<false>((arrival, key), access);
        if admitted.is_none() {
            cold_path();
        }
        admitted
    }

    /// Older entries may be in an index. Unless it `LOOKS_UP` the key there, any such entry makes it give up.
    #[inline(always)]
    fn admit_head<const LOOKS_UP: bool>(
        &mut self,
        (arrival, key): (Arrival<'_>, Key),
        access: impl FnOnce(&Buffer, usize) -> usize,
    ) -> Option<(Match, EventSink)> {
        let state = &mut *self.state;
        if let Some(Some(portal)) = state.portals.get_mut(usize::from(arrival.message.portal))
            && let Some(id) = portal.priority.head()
            && let Some(entry) = state.entries.get_mut(id)
            && entry.place.pattern.matches(key)
            && entry.grants_plainly.contains(arrival.needs())
            && portal.is_enabled
            && (portal.priority.has_no_index() || LOOKS_UP && portal.priority.indexes_none(key))
        {
            let offset = arrival.message.offset as usize;
            let (length, mut sink) = (access(&entry.buffer, offset), entry.sink());
            sink.is_linked = !entry.options.contains(EntryOptions::USE_ONCE);
            if !sink.is_linked {
                entry.stage = Stage::Spent;
                let position = entry.place.position();
                portal.priority.remove_at(&mut state.entries, id, position);
            }
            return Some((Match { entry: id, offset, length, list: List::Priority, header: None }, sink));
        }
        None
    }

    /// Searches both lists, and holds an operation to all that its portal and its entry demand.
    #[inline(never)]
    fn search_lists(
        &mut self,
        (peer, key): (Peer, Key),
        message: &Message,
        requested: usize,
        (kind, arithmetic): (EventKind, Option<(Operation, Datatype)>),
    ) -> Result<Match, Failure> {
        let arrival = Arrival { peer, message, kind, requested, arithmetic };
        let state = &mut *self.state;
        let (index, asked) = (Portal(message.portal), message.offset as usize);
        let portal = state.portals.get_mut(usize::from(index.0)).and_then(Option::as_mut);
        let portal = portal.filter(|_| state.is_open).ok_or(Failure::Dropped)?;
        if !portal.is_enabled {
            return Err(Failure::PortalDisabled);
        }
        let fits = move |entry: &Listed| entry.has_room_for(asked, requested);
        let found = [&mut portal.priority, &mut portal.overflow]
            .into_iter()
            .find_map(|list| list.find(&mut state.entries, key, fits));
        let Some(id) = found else { return Err(state.run_out(index, true)) };

        let entry = &mut state.entries[id];
        if entry.user.is_some_and(|user| user != self.core.active.connections.user_of(peer)) {
            return Err(Failure::PermissionViolation);
        } else if !entry.options.contains(arrival.needs()) {
            return Err(Failure::OperationViolation);
        }
        let (keeps_header, list) = (entry.keeps_headers(), entry.list);
        if (portal.lacks_event_space(&state.event_queues) && entry.posts_operations())
            || (keeps_header && state.unexpected.len() >= state.limits.unexpected_headers)
        {
            let announce = !entry.options.contains(EntryOptions::NO_FLOW_CONTROL_EVENTS);
            return Err(state.run_out(index, announce));
        }

        let offset = entry.place(asked, requested, arrival.element());
        let length = arrival.length_in(&entry.buffer, offset);
        if entry.is_used_up() {
            entry.stage = Stage::Spent;
            let position = entry.place.position();
            portal.list(list).remove_at(&mut state.entries, id, position);
        }
        let admitted = Match { entry: id, offset, length, list, header: None };
        let header = keeps_header.then(|| self.keep_header(key, self.event_of(arrival, Ok(admitted)), id));
        Ok(Match { header, ..admitted })
    }

    /// The event that tells of an operation.
    #[inline(always)]
    pub(super) fn event_of(&self, arrival: Arrival<'_>, admitted: Result<Match, Failure>) -> Event {
        let ((peer, match_bits), message) = (self.origin(arrival), arrival.message);
        let entry = admitted.ok().map(|admitted| (&self.state.entries[admitted.entry], admitted.offset));
        Event {
            failure: admitted.err(),
            peer,
            user: self.core.active.connections.user_of(arrival.peer),
            list: entry.map_or(List::Priority, |(entry, _)| entry.list),
            match_bits,
            header_data: if arrival.kind == EventKind::Get { 0 } else { message.data },
            requested: arrival.requested,
            length: admitted.map_or(0, |admitted| admitted.length),
            remote_offset: message.offset as usize,
            address: entry.map_or(0, |(entry, offset)| entry.buffer.address_of(offset)),
            arithmetic: arrival.arithmetic,
            ..Event::new(arrival.kind, Portal(message.portal), entry.map_or(0, |(entry, _)| entry.context))
        }
    }

    /// Ends an operation that a [posted](Self::post) entry has admitted. It gives that entry's context and buffer.
    #[inline(always)]
    pub(crate) fn take_posted(&mut self, admitted: Match) -> (u64, Buffer) {
        let entry = self.state.entries.remove(admitted.entry).expect("it has just matched");
        (entry.context, entry.buffer)
    }

    /// The same, where the data is in place and the buffer is of no more use.
    #[inline(always)]
    pub(crate) fn end_posted(&mut self, admitted: Match) -> u64 {
        self.state.entries.remove_for(admitted.entry, |entry| entry.context).expect("it has just matched")
    }

    /// The same for an entry that may be [managed](Self::manage). It gives the context, the bytes that the
    /// operation has taken, and whether the entry is gone.
    #[inline(always)]
    pub(crate) fn take_posted_part(&mut self, admitted: Match) -> (u64, Buffer, bool) {
        let entry = &self.state.entries[admitted.entry];
        let part = entry.buffer.part(admitted.offset.min(entry.buffer.len()), admitted.length);
        let (context, is_spent) = (entry.context, entry.stage == Stage::Spent);
        if is_spent {
            self.state.entries.discard(admitted.entry);
        }
        (context, part, is_spent)
    }
}
