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

use super::call::{Call, Name, kind};
use super::failure::peer_of;
use super::operation::{Input, Phase};
use super::{Collectives, WORLD};
use crate::node::Control;
use crate::portals::state::Portals;
use crate::{Buffer, Error, Rank, Result};

/// A member's part, from the proposal until the outcome.
pub(super) struct Retirement {
    /// Children that have yet to vote.
    awaited: Vec<Rank>,
    is_unopposed: bool,
    deferred: Vec<Deferred>,
}

/// A call that waits for its number.
enum Deferred {
    Short(usize, Vec<u8>),
    Long(usize, Buffer),
    Refusal(Error),
}

impl Collectives {
    /// The team is idle here. Asks the children whether it is idle below.
    pub(super) fn begin_retirement(&mut self, portals: &mut Portals<'_>, place: usize) {
        let team = &mut self.teams[place];
        let awaited = team
            .plan
            .tree
            .children
            .iter()
            .copied()
            .filter(|it| portals.core.membership.departure(*it).is_none());
        let awaited: Vec<Rank> = awaited.collect();
        let is_unopposed = awaited.len() == team.plan.tree.children.len();
        team.retirement = Some(Box::new(Retirement { awaited, is_unopposed, deferred: Vec::new() }));
        team.is_watching = false;
        self.tell_children(portals, place, Call::plain(kind::PROPOSAL));
        self.count_votes(portals, place);
    }

    #[cold]
    pub(super) fn read_about_retirement(&mut self, portals: &mut Portals<'_>, control: &Control) {
        let (name, Call { kind, detail, .. }) = Call::from_words(control.words);
        let place = self.teams_by_id.get(&name.group).copied();
        let place = place.filter(|&place| place != WORLD && self.teams[place].next == name.number);
        let is_from_parent =
            place.is_some_and(|place| self.teams[place].plan.tree.parent == Some(control.source));
        match (kind, place) {
            (kind::PROPOSAL, Some(place)) if is_from_parent && self.teams[place].is_idle() => {
                self.begin_retirement(portals, place);
            }
            (kind::PROPOSAL, _) => self.tell(portals, control.source, name, answer(kind::VOTE, false)),
            (kind::VOTE, Some(place)) => self.take_vote(portals, place, control.source, detail != 0),
            (kind::OUTCOME, Some(place)) if is_from_parent => {
                self.end_retirement(portals, place, detail != 0)
            }
            _ => {}
        }
    }

    /// A rank that is gone neither votes nor tells an outcome. The members may then number the
    /// group's collectives differently, but every one of those fails for lack of that rank.
    pub(super) fn miss_in_retirements(&mut self, portals: &mut Portals<'_>, rank: Rank) {
        for place in 0..self.teams.len() {
            if self.teams[place].plan.tree.parent == Some(rank) {
                self.end_retirement(portals, place, false);
            } else {
                self.take_vote(portals, place, rank, false);
            }
        }
    }

    fn take_vote(&mut self, portals: &mut Portals<'_>, place: usize, child: Rank, is_idle: bool) {
        let Some(retirement) = &mut self.teams[place].retirement else { return };
        if let Some(index) = retirement.awaited.iter().position(|&awaited| awaited == child) {
            retirement.awaited.swap_remove(index);
            retirement.is_unopposed &= is_idle;
            self.count_votes(portals, place);
        }
    }

    fn count_votes(&mut self, portals: &mut Portals<'_>, place: usize) {
        let team = &self.teams[place];
        let Some(retirement) = team.retirement.as_ref().filter(|it| it.awaited.is_empty()) else { return };
        let (name, is_unopposed) = (Name { group: team.id, number: team.next }, retirement.is_unopposed);
        match team.plan.tree.parent {
            None => self.end_retirement(portals, place, is_unopposed),
            Some(parent) if portals.core.membership.departure(parent).is_some() => {
                self.end_retirement(portals, place, false)
            }
            Some(parent) => self.tell(portals, parent, name, answer(kind::VOTE, is_unopposed)),
        }
    }

    fn end_retirement(&mut self, portals: &mut Portals<'_>, place: usize, is_agreed: bool) {
        let Some(retirement) = self.teams[place].retirement.take() else { return };
        self.tell_children(portals, place, answer(kind::OUTCOME, is_agreed));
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
                Deferred::Short(key, data) => self.start_deferred(portals, key, Input::Short(&data)),
                Deferred::Long(key, buffer) => self.start_deferred(portals, key, Input::Long(&buffer)),
                Deferred::Refusal(cause) => drop(self.refuse(portals, place, cause)),
            }
        }
    }

    fn tell(&self, portals: &mut Portals<'_>, rank: Rank, name: Name, call: Call) {
        if let Some(peer) = peer_of(portals, rank) {
            portals.send_control(peer, call.to_words(name), &[]);
        }
    }

    fn tell_children(&self, portals: &mut Portals<'_>, place: usize, call: Call) {
        let team = &self.teams[place];
        for &child in &team.plan.tree.children {
            self.tell(portals, child, Name { group: team.id, number: team.next }, call);
        }
    }

    /// Takes a call that comes during its team's retirement, and returns its operation's key.
    #[cold]
    pub(super) fn defer(
        &mut self,
        portals: &mut Portals<'_>,
        team: usize,
        call: Call,
        input: Input<'_>,
    ) -> Result<usize> {
        let key = self.vacant_operation(portals)?;
        let operation = &mut self.operations[key];
        (operation.phase, operation.team, operation.call) = (Phase::Deferred, team, call);
        operation.name = Name { group: self.teams[team].id, number: self.teams[team].next };
        self.in_flight += 1;
        let retirement = self.teams[team].retirement.as_mut().expect("the caller has looked");
        retirement.deferred.push(match input {
            Input::Short(data) => Deferred::Short(key, data.to_vec()),
            Input::Long(buffer) => Deferred::Long(key, buffer.clone()),
        });
        Ok(key)
    }

    /// Keeps a refused call for its turn, if its team is in a retirement, and says whether it is.
    pub(super) fn defer_refusal(&mut self, team: usize, cause: &Error) -> bool {
        let Some(retirement) = &mut self.teams[team].retirement else { return false };
        retirement.deferred.push(Deferred::Refusal(cause.clone()));
        true
    }

    /// The caller has `key`, so that operation takes the name, and the control messages that have come for it.
    fn start_deferred(&mut self, portals: &mut Portals<'_>, key: usize, input: Input<'_>) {
        let (team, call) = (self.operations[key].team, self.operations[key].call);
        let name = Name { group: self.teams[team].id, number: self.teams[team].next };
        if let Some(early) = self.open.get(name) {
            self.operations[key].arrivals = std::mem::take(&mut self.operations[early].arrivals);
            self.operations[key].bytes = std::mem::take(&mut self.operations[early].bytes);
            self.open.remove(name);
            self.vacant.push(early);
        }
        self.operations[key].name = name;
        self.open.insert(name, key);
        self.in_flight -= 1;
        self.start(portals, team, call, input).expect("it has its operation, and was within the limit");
    }
}

fn answer(kind: u8, is_yes: bool) -> Call {
    Call { detail: is_yes.into(), ..Call::plain(kind) }
}
