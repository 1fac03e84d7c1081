//! Asking for a direct put, and looking among those that came unasked. Each call answers at once.

use super::{Envelope, NO_LABEL};
use crate::portals::entry::Listed;
use crate::portals::limits::check_room;
use crate::portals::matching::{Key, Pattern, Unexpected};
use crate::portals::state::{Portals, State};
use crate::portals::table::Id;
use crate::portals::{EntryHandle, Portal};
use crate::{Buffer, Result};

/// The direct puts that an entry or a search matches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Wish {
    pub bits: u64,
    pub ignored: u64,
    pub source: Option<u32>,
}

impl Wish {
    #[inline]
    fn pattern(self) -> Pattern {
        let (source, mask) = self.source.map_or((0, 0), |rank| (rank.into(), u64::MAX));
        Pattern::new(Key { bits: self.bits, source }, Key { bits: !self.ignored, source: mask })
    }

    #[inline(always)]
    pub(crate) fn matches(&self, envelope: &Envelope) -> bool {
        (envelope.bits ^ self.bits) & !self.ignored == 0
            && self.source.is_none_or(|rank| rank == envelope.rank)
    }
}

#[inline]
fn envelope_of(Unexpected { key, event, .. }: &Unexpected) -> Envelope {
    Envelope {
        bits: key.bits,
        data: event.header_data,
        label: event.remote_offset as u64,
        rank: key.source as u32,
        sequence: event.context,
    }
}

impl Envelope {
    #[inline(always)]
    pub(super) fn key(&self) -> Key {
        Key { bits: self.bits, source: self.rank.into() }
    }
}

impl State {
    fn find_header(&mut self, portal: Portal, pattern: Pattern) -> Option<Id> {
        let list = &mut self.portals.get_mut(usize::from(portal.0))?.as_mut()?.unexpected;
        list.find(&mut self.unexpected, pattern, |_| true)
    }

    /// Removes a header, and copies as much of its payload as fits into `buffer`.
    #[inline(never)]
    fn unpack(&mut self, id: Id, buffer: &Buffer) -> Envelope {
        let header = &self.unexpected[id];
        let (envelope, holder, event) = (envelope_of(header), header.holder, &header.event);
        let (portal, length) = (usize::from(event.portal.0), event.length.min(buffer.len()));
        let entry = &mut self.entries[holder];
        let offset = event.address - entry.buffer.address_of(0);
        buffer.copy_range(0, &entry.buffer, offset, length);
        entry.headers -= 1;
        self.portals[portal].iter_mut().for_each(|portal| portal.unexpected.remove(&mut self.unexpected, id));
        self.unexpected.remove(id);
        if envelope.label != NO_LABEL {
            self.direct.labelled.remove(&(envelope.rank, envelope.label));
        }
        self.settle(holder);
        envelope
    }
}

impl Portals<'_> {
    /// Removes the oldest unexpected header that `wish` matches, and copies as much of its payload as fits into `buffer`.
    pub(crate) fn claim(&mut self, portal: Portal, wish: Wish, buffer: &Buffer) -> Option<Envelope> {
        let id = self.state.find_header(portal, wish.pattern())?;
        if self.state.unexpected[id].event.length <= buffer.len() {
            return Some(self.state.unpack(id, buffer));
        }
        let (envelope, payload) = self.take_header(portal, wish)?;
        buffer.copy_range(0, &payload, 0, buffer.len());
        self.keep_overlong(envelope.sequence, payload);
        Some(envelope)
    }

    /// Whether there is no header to [claim](Self::claim), and [room](Self::check_room_to_post) for an entry.
    #[inline(always)]
    pub(crate) fn is_free_to_post(&self, promised: usize) -> bool {
        self.state.unexpected.len() == 0 && self.state.entries.len() + promised < self.state.limits.entries
    }

    /// Fails unless there is room for one more entry, beside `promised` that have yet to be posted.
    pub(crate) fn check_room_to_post(&self, promised: usize) -> Result<()> {
        check_room(self.state.entries.len() + promised, self.state.limits.entries, "entries")
    }

    /// Appends a use-once entry for a direct put to the priority list. No header may match it.
    pub(crate) fn post(&mut self, portal: Portal, wish: Wish, buffer: Buffer, context: usize) -> EntryHandle {
        let state = &mut *self.state;
        let Some(Some(open)) = state.portals.get_mut(usize::from(portal.0)) else {
            unreachable!("a service keeps its portals open")
        };
        let id = state.entries.vacancy().fill(Listed::posted(buffer, portal, wish.pattern(), context as u64));
        open.priority.push(&mut state.entries, id);
        EntryHandle(id)
    }

    /// Removes the oldest [posted](Self::post) entry that matches `envelope`, and returns its context.
    pub(crate) fn take_posted(&mut self, portal: Portal, envelope: &Envelope) -> Option<usize> {
        let state = &mut *self.state;
        let list = &mut state.portals.get_mut(usize::from(portal.0))?.as_mut()?.priority;
        let id = list.find(&mut state.entries, envelope.key(), |_| true)?;
        list.remove(&mut state.entries, id);
        state.entries.remove(id).map(|entry| entry.context as usize)
    }

    /// The envelope of the oldest unexpected header that `wish` matches.
    pub(crate) fn peek_header(&mut self, portal: Portal, wish: Wish) -> Option<Envelope> {
        self.state.find_header(portal, wish.pattern()).map(|id| envelope_of(&self.state.unexpected[id]))
    }

    /// Removes the oldest unexpected header that `wish` matches, and returns it with a copy of its payload.
    pub(crate) fn take_header(&mut self, portal: Portal, wish: Wish) -> Option<(Envelope, Buffer)> {
        let id = self.state.find_header(portal, wish.pattern())?;
        let payload = Buffer::scratch(self.state.unexpected[id].event.length);
        Some((self.state.unpack(id, &payload), payload))
    }

    /// Removes the unexpected header with this initiator and label, if it is still there.
    pub(crate) fn discard_header(&mut self, rank: u32, label: u64) -> Option<Envelope> {
        let &id = self.state.direct.labelled.get(&(rank, label))?;
        Some(self.state.unpack(id, &Buffer::empty()))
    }
}
