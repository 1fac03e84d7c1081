//! Keeping every rank watched, as others leave.
//!
//! A death is seen only by ranks that are connected to the dead one. At first the tree connects them all.
//! A rank whose parent goes calls a *guardian*: its nearest ancestor that is still there, or else the next
//! lower rank that is. So the ranks that remain always form one tree, and some rank sees each death.
//!
//! A rank that waits for a broadcast must also learn when all the others have left. It stays connected to
//! one *witness*, round the ring from its own rank, and moves on when that one goes.

use std::time::Duration;

use super::relay::{Relay, kind};
use crate::Rank;
use crate::inspect::Topic;
use crate::portals::state::Portals;

/// At the end of a job all ranks leave at once, and none needs a new contact. So the first call waits.
const GRACE: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct Watch {
    due: Option<Duration>,
    /// Whether a call has been made since the last grace, so that the next needs none.
    is_searching: bool,
    wants_witness: bool,
    /// How many ranks after ours, round the ring, are known to be gone.
    passed: u32,
}

impl Relay {
    /// Whether every other rank is known to be gone. Asking starts the search that finds out.
    pub fn is_alone(&mut self, portals: &mut Portals<'_>) -> bool {
        if !std::mem::replace(&mut self.watch.wants_witness, true) {
            self.review_watch(portals);
        }
        self.tree.size() > 1 && self.witness().is_none()
    }

    fn guardian(&self) -> Option<Rank> {
        let ancestors = std::iter::successors(self.tree.parent(self.rank.0), |&rank| self.tree.parent(rank));
        ancestors.chain((0..self.rank.0).rev()).map(Rank).find(|rank| !self.gone.contains_key(rank))
    }

    fn witness(&mut self) -> Option<Rank> {
        while self.watch.passed + 1 < self.tree.size() {
            let rank = Rank((self.rank.0 + 1 + self.watch.passed) % self.tree.size());
            if !self.gone.contains_key(&rank) {
                return Some(rank);
            }
            self.watch.passed += 1;
        }
        None
    }

    /// The ranks that should be contacts, and are not.
    fn uncalled(&mut self) -> Vec<Rank> {
        let wanted = [self.guardian(), self.witness().filter(|_| self.watch.wants_witness)];
        wanted.into_iter().flatten().filter(|rank| !self.contacts.contains_key(rank)).collect()
    }

    /// A rank has gone, or a wait has begun.
    pub fn review_watch(&mut self, portals: &mut Portals<'_>) {
        if self.has_left || self.processes.is_empty() {
            return;
        }
        if self.witness().is_none() {
            portals.tasks().wake_range(Topic::BROADCAST_TAGS);
            portals.stir();
        }
        if self.watch.due.is_none() && !self.uncalled().is_empty() {
            let grace = if self.watch.is_searching { Duration::ZERO } else { GRACE };
            portals.set_alarm(*self.watch.due.insert(portals.fabric.now() + grace));
        }
    }

    pub fn watch_if_due(&mut self, portals: &mut Portals<'_>) {
        let Some(due) = self.watch.due.filter(|_| !self.has_left) else { return };
        if portals.fabric.now() < due {
            return portals.set_alarm(due);
        }
        (self.watch.due, self.watch.is_searching) = (None, true);
        for rank in self.uncalled() {
            let peer = portals.fabric.peer(self.processes[rank.0 as usize]);
            self.meet(portals, rank, peer, false);
            self.tell(portals, rank, [kind::HELLO, 1, 0], &[]);
        }
    }

    /// A rank has answered a call, so the next to go has a grace again.
    pub fn end_search(&mut self) {
        self.watch.is_searching = false;
    }
}
