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
use super::call::{Name, notice};
use super::failure::{tell, tell_failure};
use super::operation::Phase;
use crate::Rank;
use crate::error::error;
use crate::inspect::Topic;
use crate::node::{Addressed, Core};

#[derive(Default)]
pub(super) struct Doubts {
    /// Collectives that neighbours have started, in groups that this rank has not made.
    pub unmade: Vec<Name>,
    next_look: Duration,
    inquiries: u32,
    /// For each asker and operation, the latest inquiry that was passed on for it.
    passed: BTreeMap<(u32, usize), u32>,
}

/// The data of a control message of the kind [`notice::INQUIRY`]. What the asker waits in follows, as text.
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
    pub(super) fn doubt(&mut self, core: &mut Core, name: Name) {
        if !self.teams_by_id.contains_key(&name.group) && !self.doubts.unmade.contains(&name) {
            self.doubts.unmade.push(name);
            self.doubts.next_look = core.now() + core.timeout();
            core.set_alarm(Self::ID, self.doubts.next_look);
        }
    }

    /// The collective that this rank's program has long been blocked in.
    fn blocked_in(&self, core: &Core) -> Option<usize> {
        let is_long = core.blocked_threads() == 1 && core.is_every_thread_blocked();
        let Some(Topic::Collective(key)) = core.latest_wait() else { return None };
        (is_long && self.operations[key].phase == Phase::Running).then_some(key)
    }

    fn has_failed_elsewhere(&self, name: Name) -> bool {
        self.open.get(name).is_some_and(|key| self.operations[key].failure.is_some())
    }

    #[cold]
    pub(super) fn look_into_doubts(&mut self, core: &mut Core) {
        let now = core.now();
        if self.doubts.next_look <= now {
            self.doubts.next_look = now + core.timeout();
            let mut unmade = std::mem::take(&mut self.doubts.unmade);
            unmade.retain(|&name| !self.has_failed_elsewhere(name));
            if let Some(key) = self.blocked_in(core) {
                unmade.iter().for_each(|&name| self.inquire(core, key, name));
            }
            self.doubts.unmade = unmade;
        }
        core.set_alarm(Self::ID, self.doubts.next_look);
    }

    fn inquire(&mut self, core: &mut Core, key: usize, unmade: Name) {
        self.doubts.inquiries += 1;
        let own = self.operations[key].name;
        let inquiry = Inquiry {
            groups: [own.group, unmade.group],
            numbers: [own.number, unmade.number],
            asker: self.rank.0,
            serial: self.doubts.inquiries,
        };
        self.pass_on(core, key, &[inquiry.as_bytes(), self.title(key).as_bytes()].concat());
    }

    fn pass_on(&self, core: &mut Core, key: usize, data: &[u8]) {
        let operation = &self.operations[key];
        for rank in self.awaited(operation) {
            tell(core, rank, operation.name.notice(notice::INQUIRY, 0), data);
        }
    }

    /// An inquiry has come from a rank that waits for this one in the collective `name`.
    #[cold]
    pub(super) fn read_inquiry(&mut self, core: &mut Core, name: Name, data: &[u8]) {
        let Ok((Inquiry { groups, numbers, asker, serial }, title)) = Inquiry::read_from_prefix(data) else {
            return;
        };
        let [askers, unmade] = [0, 1].map(|it| Name { group: groups[it], number: numbers[it] });
        let key = match self.open.get(name).filter(|&key| self.operations[key].phase == Phase::Running) {
            None if self.is_over(name) => None,
            None => self.blocked_in(core),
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
            tell_failure(core, Rank(asker), askers, &cause);
            // If the program tries again, that is announced as the group's first collective was.
            self.teams[self.operations[key].team].is_watching = false;
            self.fail(core, key, cause);
        } else if self.doubts.passed.insert((asker, key), serial) != Some(serial) {
            self.pass_on(core, key, data);
        }
    }
}
