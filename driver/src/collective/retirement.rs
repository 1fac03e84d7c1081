//! Forgetting a group on all its members, or on none.
//!
//! A group's collectives meet by their numbers, and a rank that has forgotten a group starts again
//! from 0 if it makes it anew. So all members must go back to 0 together. They do that by a
//! two-phase commit on the group's tree, which its root begins.
//!
//! ```text
//! parent ─── proposal: forget it at number n ───▶ child
//!        ◀── vote: all below me are idle at n, or not
//!        ─── outcome ───────────────────────────▶
//! ```
//!
//! Between the proposal and the outcome, a member does not know the next collective's number. If
//! the program makes the group again just then, its calls are deferred until the outcome.

use super::call::{Name, notice};
use super::failure::tell;
use super::operation::Phase;
use super::{Collectives, WORLD};
use crate::error::error;
use crate::node::{Control, Core};
use crate::{Error, Rank};

/// A member's part, from the proposal until the outcome.
pub(super) struct Retirement {
    /// Children that have yet to vote.
    awaited: Vec<Rank>,
    is_unopposed: bool,
    deferred: Vec<Deferred>,
}

/// A call that waits for its number.
enum Deferred {
    Operation(usize),
    Refusal(Error),
}

impl Collectives {
    /// The team is idle here. Asks the children whether it is idle below.
    pub(super) fn begin_retirement(&mut self, core: &mut Core, place: usize) {
        let team = &mut self.teams[place];
        let awaited =
            team.plan.tree.children.iter().copied().filter(|it| core.membership.departure(*it).is_none());
        let awaited: Vec<Rank> = awaited.collect();
        let is_unopposed = awaited.len() == team.plan.tree.children.len();
        team.retirement = Some(Box::new(Retirement { awaited, is_unopposed, deferred: Vec::new() }));
        team.is_watching = false;
        self.tell_children(core, place, (notice::PROPOSAL, true));
        self.count_votes(core, place);
    }

    #[cold]
    pub(super) fn read_about_retirement(&mut self, core: &mut Core, control: &Control) {
        let (name, kind, detail) = Name::of_notice(control.words);
        let place = self.teams_by_id.get(&name.group).copied();
        let place = place.filter(|&place| place != WORLD && self.teams[place].next == name.number);
        let is_from_parent =
            place.is_some_and(|place| self.teams[place].plan.tree.parent == Some(control.source));
        match (kind, place) {
            (notice::PROPOSAL, Some(place)) if is_from_parent && self.teams[place].is_idle() => {
                self.begin_retirement(core, place);
            }
            (notice::PROPOSAL, _) => tell(core, control.source, name.notice(notice::VOTE, 0), &[]),
            (notice::VOTE, Some(place)) => self.take_vote(core, place, control.source, detail != 0),
            (notice::OUTCOME, Some(place)) if is_from_parent => self.end_retirement(core, place, detail != 0),
            _ => {}
        }
    }

    /// A rank that is gone neither votes nor tells an outcome. The members may then number the
    /// group's collectives differently, but every one of those fails for lack of that rank.
    pub(super) fn miss_in_retirements(&mut self, core: &mut Core, rank: Rank) {
        for place in 0..self.teams.len() {
            if self.teams[place].plan.tree.parent == Some(rank) {
                self.end_retirement(core, place, false);
            } else {
                self.take_vote(core, place, rank, false);
            }
        }
    }

    fn take_vote(&mut self, core: &mut Core, place: usize, child: Rank, is_idle: bool) {
        let Some(retirement) = &mut self.teams[place].retirement else { return };
        if let Some(index) = retirement.awaited.iter().position(|&awaited| awaited == child) {
            retirement.awaited.swap_remove(index);
            retirement.is_unopposed &= is_idle;
            self.count_votes(core, place);
        }
    }

    fn count_votes(&mut self, core: &mut Core, place: usize) {
        let team = &self.teams[place];
        let Some(retirement) = team.retirement.as_ref().filter(|it| it.awaited.is_empty()) else { return };
        let (name, is_unopposed) = (Name { group: team.id, number: team.next }, retirement.is_unopposed);
        match team.plan.tree.parent {
            None => self.end_retirement(core, place, is_unopposed),
            Some(parent) if core.membership.departure(parent).is_some() => {
                self.end_retirement(core, place, false)
            }
            Some(parent) => tell(core, parent, name.notice(notice::VOTE, is_unopposed.into()), &[]),
        }
    }

    fn end_retirement(&mut self, core: &mut Core, place: usize, is_agreed: bool) {
        let Some(retirement) = self.teams[place].retirement.take() else { return };
        self.tell_children(core, place, (notice::OUTCOME, is_agreed));
        let team = &mut self.teams[place];
        if is_agreed && team.is_idle() && retirement.deferred.is_empty() {
            return self.forget_team(place);
        }
        if is_agreed {
            team.next = 0;
        }
        if is_agreed || team.plan.tree.parent.is_none() {
            self.teams_by_age.push_back(team.id);
        }
        for call in retirement.deferred {
            match call {
                Deferred::Operation(key) => self.start_deferred(core, key),
                Deferred::Refusal(cause) => drop(self.refuse(core, place, cause)),
            }
        }
    }

    fn tell_children(&self, core: &mut Core, place: usize, (kind, is_yes): (u32, bool)) {
        let team = &self.teams[place];
        let words = Name { group: team.id, number: team.next }.notice(kind, is_yes.into());
        team.plan.tree.children.iter().for_each(|&child| tell(core, child, words, &[]));
    }

    /// An operation for a call that comes during its team's retirement.
    #[cold]
    pub(super) fn defer(&mut self, team: usize) -> usize {
        let key = self.vacant_operation();
        let (operation, team) = (&mut self.operations[key], &mut self.teams[team]);
        (operation.phase, operation.name) = (Phase::Deferred, Name { group: team.id, number: team.next });
        team.retirement.as_mut().expect("the caller has looked").deferred.push(Deferred::Operation(key));
        key
    }

    /// Keeps a refused call for its turn, if its team is in a retirement, and says whether it is.
    pub(super) fn defer_refusal(&mut self, team: usize, cause: &Error) -> bool {
        let Some(retirement) = &mut self.teams[team].retirement else { return false };
        retirement.deferred.push(Deferred::Refusal(cause.clone()));
        true
    }

    /// The caller has `key`, so that operation takes the name, and all that has come for it.
    fn start_deferred(&mut self, core: &mut Core, key: usize) {
        let early = self.next_operation(self.operations[key].team);
        let [operation, other] = self.operations.get_disjoint_mut([key, early]).expect("they differ");
        (operation.name, operation.failure) = (other.name, other.failure.take());
        std::mem::swap(&mut operation.inbox, &mut other.inbox);
        self.open.remove(operation.name);
        self.open.insert(operation.name, key);
        self.vacant.push(early);
        if operation.run.is_some() {
            self.launch(core, key);
        } else {
            self.fail(core, key, error!(Aborted, "rank {}'s wait for a collective was aborted", self.rank));
        }
    }
}
