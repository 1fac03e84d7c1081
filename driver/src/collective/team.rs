//! This rank's side of each group: how it is made, and when it may be forgotten.
//!
//! The same members are the same group however often it is made, so a team outlives the program's
//! handles. Making a team looks at a few of the oldest. One that never ran a collective is
//! forgotten at once. For any other, the members must first [agree](super::retirement).

use std::sync::Arc;

use super::plan::Plan;
use super::retirement::Retirement;
use super::{Collectives, WORLD, call};
use crate::node::Core;
use crate::{Error, Rank};

/// So many teams are left alone, so that a program which makes the same groups again pays nothing.
const KEPT: usize = 64;

/// How many teams are looked at for each that is made. More than one, so that their number can fall.
const LOOKS: usize = 3;

pub(super) struct Team {
    pub id: u64,
    pub plan: Plan,
    /// The number of its next collective.
    pub next: u32,
    /// Whether its neighbours in the exchange are being watched. Never during a retirement.
    pub is_watching: bool,
    /// Each [`Group`](super::Group) holds a clone.
    pub handles: Arc<()>,
    /// Its operations that have been called and not claimed.
    pub in_flight: usize,
    /// Messages of a collective that has failed may come at any time, so its number is never used again.
    pub has_failed: bool,
    /// The loss of a member that has failed one. The job's own news of it may still be on its way.
    pub loss: Option<Error>,
    pub retirement: Option<Box<Retirement>>,
}

impl Team {
    /// Whether the program has let go of it, and no control message is owed to it.
    pub fn is_idle(&self) -> bool {
        Arc::strong_count(&self.handles) == 1
            && self.in_flight == 0
            && !self.has_failed
            && self.retirement.is_none()
    }
}

impl Collectives {
    /// The place of the team of `members`, which ascend, and have this rank among them.
    pub(super) fn team_of(&mut self, core: &mut Core, members: Arc<[Rank]>) -> usize {
        let id = call::digest_of(&members);
        if let Some(&place) = self.teams_by_id.get(&id) {
            return place;
        }
        self.doubts.unmade.retain(|name| name.group != id);
        self.look_for_idle_teams(core);
        let team = Team {
            id,
            plan: Plan::new(members, (self.rank, self.shares_memory), |rank| {
                self.processes[rank.0 as usize].host
            }),
            next: 0,
            is_watching: false,
            handles: Arc::default(),
            in_flight: 0,
            has_failed: false,
            loss: None,
            retirement: None,
        };
        let place = self.vacant_teams.pop().unwrap_or(self.teams.len());
        match self.teams.get_mut(place) {
            Some(vacant) => *vacant = team,
            None => self.teams.push(team),
        }
        self.teams_by_id.insert(id, place);
        if place != WORLD {
            self.teams_by_age.push_back(id);
        }
        place
    }

    fn look_for_idle_teams(&mut self, core: &mut Core) {
        for _ in 0..LOOKS.min(self.teams_by_age.len().saturating_sub(KEPT)) {
            let Some(id) = self.teams_by_age.pop_front() else { return };
            let Some(&place) = self.teams_by_id.get(&id) else { continue };
            let team = &self.teams[place];
            let is_for_the_root = team.next != 0 && team.plan.tree.parent.is_some();
            if team.has_failed || is_for_the_root {
                continue;
            }
            if !team.is_idle() {
                self.teams_by_age.push_back(id);
            } else if team.next == 0 {
                self.forget_team(place);
            } else {
                self.begin_retirement(core, place);
            }
        }
    }

    pub(super) fn forget_team(&mut self, place: usize) {
        self.teams_by_id.remove(&self.teams[place].id);
        self.vacant_teams.push(place);
    }
}
