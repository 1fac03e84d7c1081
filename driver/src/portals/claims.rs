//! Unexpected headers: kept when an overflow entry takes an operation, and claimed by an entry
//! that is appended later, or by a search.
//!
//! A header can be claimed while its data is still landing. That fixes the match in its proper
//! order, and the claimant's event follows once the data is there.

use super::entry::{Listed, Stage};
use super::matching::{Key, Unexpected};
use super::state::{Portals, State};
use super::table::Id;
use super::{EntryOptions, Event, EventKind, Failure, List, MatchEntry, Portal};
use crate::Result;

/// An operation that an overflow entry took.
pub(super) struct Kept {
    pub event: Event,
    /// The overflow entry that has its data.
    holder: Id,
    has_landed: bool,
    /// The entry that matched it before its data had landed.
    claimant: Option<Id>,
}

impl Portals<'_> {
    /// Keeps the header of an operation that the overflow entry `holder` has admitted.
    #[inline(never)]
    pub(super) fn keep_header(&mut self, key: Key, event: Event, holder: Id) -> Id {
        let state = &mut *self.state;
        state.entries[holder].headers += 1;
        let id = state
            .unexpected
            .insert(Unexpected::new(key, Kept { event, holder, has_landed: false, claimant: None }));
        let portal =
            state.portals[usize::from(event.portal.0)].as_mut().expect("it has just admitted the operation");
        portal.unexpected.push(&mut state.unexpected, id);
        id
    }
}

impl State {
    pub(super) fn header_has_landed(&mut self, id: Id, failure: Option<Failure>) {
        let header = &mut self.unexpected[id].value;
        (header.has_landed, header.event.failure) = (true, failure);
        if let Some(claimant) = header.claimant {
            self.hand_over(id, claimant);
            self.leave(claimant);
        }
    }

    /// Tells the entry that claimed a header where its data is.
    fn hand_over(&mut self, id: Id, claimant: Id) {
        let Kept { event, holder, .. } = self.unexpected.remove(id).expect("a header is claimed once").value;
        let event = Event { kind: event.kind.overflowed(), context: self.entries[claimant].context, ..event };
        self.report_to_entry(
            claimant,
            event,
            EntryOptions::NO_OVERFLOW_EVENTS,
            EntryOptions::COUNT_OVERFLOWS,
        );
        self.entries[holder].headers -= 1;
        self.settle(holder);
    }

    /// The oldest header that an entry matches.
    #[inline]
    fn first_header_for(&mut self, id: Id) -> Option<Id> {
        let entry = &self.entries[id];
        let portal = self.portals[usize::from(entry.portal.0)].as_mut()?;
        portal.unexpected.find(&mut self.unexpected, entry.place.pattern, |header| fits(entry, header))
    }

    /// Claims the oldest header that an entry matches, and returns the length that it asked for.
    #[inline]
    fn claim(&mut self, claimant: Id) -> Option<usize> {
        let id = self.first_header_for(claimant)?;
        let Kept { event: Event { portal, requested, .. }, has_landed, .. } = self.unexpected[id].value;
        self.portals[usize::from(portal.0)].as_mut()?.unexpected.remove(&mut self.unexpected, id);
        if has_landed {
            self.hand_over(id, claimant);
        } else {
            self.unexpected[id].value.claimant = Some(claimant);
            self.entries[claimant].busy += 1;
        }
        Some(requested)
    }

    /// Claims headers for an entry that is being appended, and says whether they used it up.
    pub(super) fn claim_until_used_up(&mut self, id: Id) -> bool {
        while let Some(requested) = self.claim(id) {
            let entry = &mut self.entries[id];
            let skips = entry.options.contains(EntryOptions::MANAGE_LOCAL | EntryOptions::SKIP_UNEXPECTED);
            if skips {
                entry.local_offset = entry.local_offset.saturating_add(requested).min(entry.buffer.len());
            }
            if entry.options.contains(EntryOptions::USE_ONCE) {
                return true;
            } else if skips && entry.is_used_up() {
                self.filled_at_once = Some(id);
                return true;
            }
        }
        false
    }

    /// Reports the headers that a search matches without claiming them, and says whether there were any.
    fn peek(&mut self, id: Id) -> bool {
        let found: Vec<Id> = if self.entries[id].options.contains(EntryOptions::USE_ONCE) {
            return self.first_header_for(id).map(|header| self.report_found(id, header)).is_some();
        } else {
            let entry = &self.entries[id];
            let list = self.portals[usize::from(entry.portal.0)]
                .iter()
                .flat_map(|portal| portal.unexpected.iter(&self.unexpected));
            list.filter(|(_, header)| entry.place.pattern.matches(header.key) && fits(entry, header))
                .map(|(id, _)| id)
                .collect()
        };
        found.iter().for_each(|&header| self.report_found(id, header));
        !found.is_empty()
    }

    fn report_found(&mut self, id: Id, header: Id) {
        let event = Event {
            kind: EventKind::Search,
            context: self.entries[id].context,
            ..self.unexpected[header].value.event
        };
        self.report_to_entry(id, event, EntryOptions::NO_OPERATION_EVENTS, EntryOptions::COUNT_OVERFLOWS);
    }

    /// Forgets the headers of a portal that is being closed.
    pub(super) fn drop_headers(&mut self, headers: Vec<Id>) {
        for id in headers {
            let Some(Unexpected { value: Kept { holder, .. }, .. }) = self.unexpected.remove(id) else {
                continue;
            };
            self.entries[holder].headers -= 1;
            self.settle(holder);
        }
    }
}

#[inline]
fn fits(entry: &Listed, header: &Unexpected<Kept>) -> bool {
    entry.has_room_for(header.value.event.remote_offset, header.value.event.requested)
}

impl Portals<'_> {
    /// Searches the unexpected headers, and with `claim` removes those that it finds.
    pub(crate) fn search(&mut self, portal: Portal, entry: MatchEntry, claim: bool) -> Result<()> {
        let (options, counter, context) = (entry.options, entry.counter, entry.context);
        let state = &mut *self.state;
        let id = state.enrol(portal, MatchEntry { list: List::Priority, ..entry }, Stage::Searching)?;
        let once = options.contains(EntryOptions::USE_ONCE);
        let found = match claim {
            true => {
                std::iter::from_fn(|| state.claim(id)).take(if once { 1 } else { usize::MAX }).count() > 0
            }
            false => state.peek(id),
        };
        let nothing =
            Event { failure: Some(Failure::NoMatch), ..Event::new(EventKind::Search, portal, context) };
        if !found {
            let silenced = if claim { EntryOptions::empty() } else { EntryOptions::NO_OPERATION_EVENTS };
            state.report_to_entry(id, nothing, silenced, EntryOptions::COUNT_OVERFLOWS);
        } else if let Some(counter) =
            counter.filter(|_| !once && options.contains(EntryOptions::COUNT_OVERFLOWS))
        {
            // A search for all ends with the look that finds no more.
            state.count_event(counter, &nothing, 1);
        }
        state.settle(id);
        self.fire();
        Ok(())
    }
}
