//! Keeping every rank watched, as others leave.
//!
//! A death is seen only by ranks that are connected to the dead one. At first the tree connects them all.
//! A rank whose parent goes calls a *guardian*: its nearest ancestor that is still there, or else the next
//! lower rank that is. So the ranks that remain always form one tree, and some rank sees each death.
//!
//! A rank that waits for a broadcast must also learn when all the others have left, from a [`Witness`].

use std::time::Duration;

use super::relay::{Relay, kind};
use crate::Rank;
use crate::inspect::Topic;
use crate::node::{Addressed, Core, Witness};

/// At the end of a job all ranks leave at once, and none needs a new contact. So the first call waits.
const GRACE: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct Watch {
    due: Option<Duration>,
    /// Whether a call has been made since the last grace, so that the next needs none.
    is_searching: bool,
    /// `None` until a wait needs one.
    witness: Option<Witness>,
}

impl Relay {
    /// Whether every other rank is known to be gone. Asking starts the search that finds out.
    pub fn is_alone(&mut self, core: &mut Core) -> bool {
        if self.watch.witness.is_none() {
            let (size, own) = (self.tree.size() as usize, self.rank.0 as usize);
            self.watch.witness = Some(Witness::new(core, size, own, |place| Rank(place as u32)));
            self.review_watch(core);
        }
        self.tree.size() > 1 && self.witness(core).is_none()
    }

    fn guardian(&self, core: &Core) -> Option<Rank> {
        let ancestors = std::iter::successors(self.tree.parent(self.rank.0), |&rank| self.tree.parent(rank));
        ancestors.chain((0..self.rank.0).rev()).map(Rank).find(|&rank| core.membership.is_alive(rank))
    }

    fn witness(&mut self, core: &Core) -> Option<Rank> {
        let witness = self.watch.witness.as_mut()?;
        while !core.membership.is_alive(Rank(witness.place()? as u32)) {
            witness.pass();
        }
        witness.place().map(|place| Rank(place as u32))
    }

    /// The ranks that should be contacts, and are not.
    fn uncalled(&mut self, core: &Core) -> Vec<Rank> {
        let wanted = [self.guardian(core), self.witness(core)];
        wanted.into_iter().flatten().filter(|rank| !self.contacts.contains_key(rank)).collect()
    }

    /// A rank has gone, or a wait has begun.
    pub fn review_watch(&mut self, core: &mut Core) {
        if self.has_left || core.membership.processes().is_empty() {
            return;
        }
        if self.watch.witness.is_some() && self.witness(core).is_none() {
            core.tasks.wake_range(Topic::BROADCAST_TAGS);
            core.mark_ready();
        }
        if self.watch.due.is_none() && !self.uncalled(core).is_empty() {
            let grace = if self.watch.is_searching { Duration::ZERO } else { GRACE };
            core.set_alarm(Relay::ID, *self.watch.due.insert(core.now() + grace));
        }
    }

    pub fn watch_if_due(&mut self, core: &mut Core) {
        let Some(due) = self.watch.due.filter(|_| !self.has_left) else { return };
        if core.now() < due {
            return core.set_alarm(Relay::ID, due);
        }
        (self.watch.due, self.watch.is_searching) = (None, true);
        for rank in self.uncalled(core) {
            let Some(peer) = core.peer_of(rank) else { continue };
            self.meet(core, rank, peer, false);
            self.tell(core, rank, [kind::HELLO, 1, 0], &[]);
        }
    }

    /// A rank has answered a call, so the next to go has a grace again.
    pub fn end_search(&mut self) {
        self.watch.is_searching = false;
    }
}
