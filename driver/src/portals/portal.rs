//! The portal table, and flow control.
//!
//! A portal with flow control disables itself when an operation finds no entry, no room for its
//! header or no room for its event. That operation and every later one is refused, once each, and
//! nothing that was admitted before is lost. [`EventKind::PortalDisabled`] is its last event.

use std::fmt;

use super::event_queue::EventQueueState;
use super::matching::{MatchList, UnexpectedList};
use super::state::{Portals, State};
use super::table::Table;
use super::{Event, EventKind, EventQueue, Failure, List};
use crate::Result;
use crate::error::error;

/// An index into an interface's portal table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Portal(pub u16);

impl fmt::Display for Portal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

bitflags::bitflags! {
    /// How a portal behaves. The bits are those of Portals.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct PortalOptions: u32 {
        /// All its entries will be used once. It changes nothing.
        #[doc(hidden)]
        const ONLY_USE_ONCE = 1 << 0;
        /// Rather than drop an operation or lose an event, it disables itself. It needs an event queue.
        const FLOW_CONTROL = 1 << 1;
        /// All its entries will truncate. It changes nothing.
        #[doc(hidden)]
        const ONLY_TRUNCATE = 1 << 2;
        /// Its entries need not match in order. They do all the same.
        #[doc(hidden)]
        const UNORDERED = 1 << 3;
        /// It starts disabled.
        const DISABLED = 1 << 4;
    }
}

pub(super) struct PortalState {
    pub priority: MatchList,
    pub overflow: MatchList,
    pub unexpected: UnexpectedList,
    pub events: Option<EventQueue>,
    pub has_flow_control: bool,
    pub is_enabled: bool,
    /// Whether it has disabled itself, and says so once nothing is parked.
    owes_announcement: bool,
    /// Admitted operations whose payloads are moving.
    pub parked: usize,
}

impl PortalState {
    /// Whether flow control has to refuse an operation that would post an event.
    #[inline(always)]
    pub fn lacks_event_space(&self, queues: &Table<EventQueueState>) -> bool {
        self.has_flow_control
            && self
                .events
                .and_then(|queue| queues.get(queue.0))
                .is_some_and(|queue| queue.is_full(self.parked))
    }

    #[inline]
    pub fn list(&mut self, list: List) -> &mut MatchList {
        match list {
            List::Priority => &mut self.priority,
            List::Overflow => &mut self.overflow,
        }
    }
}

impl State {
    #[inline]
    pub(super) fn portal(&mut self, index: Portal) -> Result<&mut PortalState> {
        #[cold]
        fn closed(index: Portal) -> crate::Error {
            error!(InvalidArgument, "portal {index} is not open")
        }
        self.portals.get_mut(usize::from(index.0)).and_then(Option::as_mut).ok_or_else(|| closed(index))
    }

    /// An operation has found its portal out of something. Returns how it fails.
    #[cold]
    pub(super) fn run_out(&mut self, index: Portal, announce: bool) -> Failure {
        let Some(portal) = self.portal(index).ok().filter(|portal| portal.has_flow_control) else {
            return Failure::Dropped;
        };
        (portal.is_enabled, portal.owes_announcement) = (false, announce);
        self.announce_if_quiet(index);
        Failure::PortalDisabled
    }

    pub(super) fn park_on(&mut self, index: Portal) {
        self.portal(index).into_iter().for_each(|portal| portal.parked += 1);
    }

    pub(super) fn unpark_from(&mut self, index: Portal) {
        self.portal(index).into_iter().for_each(|portal| portal.parked -= 1);
        self.announce_if_quiet(index);
    }

    fn announce_if_quiet(&mut self, index: Portal) {
        if let Ok(portal) = self.portal(index)
            && portal.parked == 0
            && std::mem::take(&mut portal.owes_announcement)
            && let Some(queue) = portal.events
        {
            let event = Event::new(EventKind::PortalDisabled, index, 0);
            self.post(queue, true, Event { failure: Some(Failure::PortalDisabled), ..event });
        }
    }

    pub(super) fn open_portal(
        &mut self,
        wanted: Option<Portal>,
        events: Option<EventQueue>,
        options: PortalOptions,
    ) -> Result<Portal> {
        let (highest, has_flow_control) =
            (self.limits.portal_index, options.contains(PortalOptions::FLOW_CONTROL));
        self.check_event_queue(events)?;
        if has_flow_control && events.is_none() {
            return Err(error!(InvalidArgument, "a portal with flow control needs an event queue"));
        }
        let is_free = |index: &usize| self.portals.get(*index).is_none_or(Option::is_none);
        let index = match wanted.map(|portal| usize::from(portal.0)) {
            None => (0..=highest)
                .find(is_free)
                .ok_or_else(|| error!(LimitReached, "all {} portals are open", highest + 1))?,
            Some(index) if index > highest => {
                return Err(error!(InvalidArgument, "portal {index} is beyond the highest, {highest}"));
            }
            Some(index) => {
                Some(index).filter(is_free).ok_or_else(|| error!(InUse, "portal {index} is already open"))?
            }
        };
        self.portals.resize_with(self.portals.len().max(index + 1), || None);
        self.portals[index] = Some(PortalState {
            priority: MatchList::default(),
            overflow: MatchList::default(),
            unexpected: UnexpectedList::default(),
            events,
            has_flow_control,
            is_enabled: !options.contains(PortalOptions::DISABLED),
            owes_announcement: false,
            parked: 0,
        });
        Ok(Portal(index as u16))
    }
}

impl Portals<'_> {
    pub(crate) fn open_portal(
        &mut self,
        wanted: Option<Portal>,
        events: Option<EventQueue>,
        options: PortalOptions,
    ) -> Result<Portal> {
        self.state.open_portal(wanted, events, options)
    }

    pub(crate) fn close_portal(&mut self, index: Portal) -> Result<()> {
        let portal = self.state.portal(index)?;
        let (entries, parked) = (portal.priority.len() + portal.overflow.len(), portal.parked);
        if entries + parked > 0 {
            return Err(error!(
                InUse,
                "portal {index} has {entries} entries, and {parked} operations in progress"
            ));
        }
        let portal = self.state.portals[usize::from(index.0)].take();
        let headers = portal
            .iter()
            .flat_map(|portal| portal.unexpected.iter(&self.state.unexpected))
            .map(|(id, _)| id)
            .collect();
        self.state.drop_headers(headers);
        Ok(())
    }

    /// Enables or disables a portal, and returns how many operations are still in progress on it.
    pub(crate) fn set_enabled(&mut self, index: Portal, enabled: bool) -> Result<usize> {
        let portal = self.state.portal(index)?;
        portal.is_enabled = enabled;
        Ok(portal.parked)
    }
}
