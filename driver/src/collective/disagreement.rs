//! Ranks that disagree on a group's members, and so wait for each other in different groups.
//!
//! A control message for a group that this rank has not made proves nothing, for it may make the group later.
//! But if it has been blocked in another collective for a whole time-out, it sends an inquiry to those
//! whom it waits for, and they to those whom they wait for. A rank that is not blocked ends it. If it
//! comes to one that waits in the unmade group, the circle is closed, and both collectives fail.

use std::collections::BTreeMap;
use std::time::Duration;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Collectives;
use super::call::{Call, Name, kind};
use super::failure::failure_words;
use super::failure::peer_of;
use super::operation::Phase;
use crate::Rank;
use crate::error::error;
use crate::inspect::Topic;
use crate::portals::state::Portals;

#[derive(Default)]
pub(super) struct Doubts {
    /// Collectives that neighbours have started, in groups that this rank has not made.
    pub unmade: Vec<Name>,
    next_look: Duration,
    inquiries: u32,
    /// For each asker and operation, the latest inquiry that was passed on for it.
    passed: BTreeMap<(u32, usize), u32>,
}

/// The data of a control message of the kind [`kind::INQUIRY`]. What the asker waits in follows, as text.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Inquiry {
    /// The group of the collective that the asker waits in, and of one that it cannot call.
    groups: [u64; 2],
    /// Their numbers.
    numbers: [u32; 2],
    asker: u32,
    serial: u32,
}

impl Collectives {
    /// A neighbour has started its first collective of a group.
    pub(super) fn doubt(&mut self, portals: &mut Portals<'_>, name: Name) {
        if !self.teams_by_id.contains_key(&name.group) && !self.doubts.unmade.contains(&name) {
            self.doubts.unmade.push(name);
            self.doubts.next_look = portals.core.now() + portals.core.timeout();
            portals.set_alarm(self.doubts.next_look);
        }
    }

    /// The collective that this rank's program has long been blocked in.
    fn blocked_in(&self, portals: &Portals<'_>) -> Option<usize> {
        let is_long = portals.core.blocked_threads() == 1 && portals.core.is_every_thread_blocked();
        let Some(Topic::Collective(key)) = portals.core.latest_wait() else { return None };
        (is_long && self.operations[key].phase == Phase::Running).then_some(key)
    }

    fn has_failed_elsewhere(&self, name: Name) -> bool {
        let mut arrivals = self.open.get(name).into_iter().flat_map(|key| &self.operations[key].arrivals);
        arrivals.any(|arrival| arrival.call.kind == kind::FAILED)
    }

    #[cold]
    pub(super) fn look_into_doubts(&mut self, portals: &mut Portals<'_>) {
        let now = portals.core.now();
        if self.doubts.next_look <= now {
            self.doubts.next_look = now + portals.core.timeout();
            let mut unmade = std::mem::take(&mut self.doubts.unmade);
            unmade.retain(|&name| !self.has_failed_elsewhere(name));
            if let Some(key) = self.blocked_in(portals) {
                unmade.iter().for_each(|&name| self.inquire(portals, key, name));
            }
            self.doubts.unmade = unmade;
        }
        portals.set_alarm(self.doubts.next_look);
    }

    fn inquire(&mut self, portals: &mut Portals<'_>, key: usize, unmade: Name) {
        self.doubts.inquiries += 1;
        let own = self.operations[key].name;
        let inquiry = Inquiry {
            groups: [own.group, unmade.group],
            numbers: [own.number, unmade.number],
            asker: self.rank.0,
            serial: self.doubts.inquiries,
        };
        self.pass_on(portals, key, &[inquiry.as_bytes(), self.title(key).as_bytes()].concat());
    }

    fn pass_on(&self, portals: &mut Portals<'_>, key: usize, data: &[u8]) {
        let operation = &self.operations[key];
        for rank in self.awaited(operation) {
            if let Some(peer) = peer_of(portals, rank) {
                portals.send_control(peer, Call::plain(kind::INQUIRY).to_words(operation.name), data);
            }
        }
    }

    /// An inquiry has come from a rank that waits for this one in the collective `name`.
    #[cold]
    pub(super) fn read_inquiry(&mut self, portals: &mut Portals<'_>, name: Name, data: &[u8]) {
        let Ok((Inquiry { groups, numbers, asker, serial }, title)) = Inquiry::read_from_prefix(data) else {
            return;
        };
        let [askers, unmade] = [0, 1].map(|it| Name { group: groups[it], number: numbers[it] });
        let key = match self.open.get(name).filter(|&key| self.operations[key].phase == Phase::Running) {
            None if self.is_over(name) => None,
            None => self.blocked_in(portals),
            running => running,
        };
        let Some(key) = key.filter(|_| (asker as usize) < self.processes.len()) else { return };
        if self.operations[key].name == unmade {
            let cause = error!(
                InvalidArgument,
                "the ranks disagree on a group's members, and wait for each other: rank {} is in {}; rank {asker} \
                 has made no such group, and is in {}",
                self.rank,
                self.title(key),
                String::from_utf8_lossy(title)
            );
            if let Some(peer) = peer_of(portals, Rank(asker)) {
                portals.send_control(peer, failure_words(askers, &cause), cause.to_string().as_bytes());
            }
            // If the program tries again, that is announced as the group's first collective was.
            self.teams[self.operations[key].team].is_watching = false;
            self.fail(portals, key, cause);
        } else if self.doubts.passed.insert((asker, key), serial) != Some(serial) {
            self.pass_on(portals, key, data);
        }
    }
}
