//! How a member learns that all the others have let go of a window.
//!
//! They tell each other in the rounds of a [fence](super::fence), but by control messages, which the service passes
//! on by itself. A member *in round k* knows that it and the 2^k − 1 members before it have let go.
//!
//! A member that only drops the window may close its node before it has passed everything on. Whoever
//! lacks its control message then asks the members that it would have heard from.
//!
//! ```text
//! round k:                 rank r ─── I am in round k ──────────▶ rank r + 2^k
//! if rank r has ended:     rank r + 2^k ─── are you in round j? ───▶ rank r − 2^j, for each j < k
//! ```

use std::collections::BTreeMap;

use super::service::ControlKind;
use super::state::State;
use crate::Rank;
use crate::portals::state::Portals;

/// Word that a member has reached a round.
#[derive(Clone, Copy)]
struct Need {
    member: Rank,
    round: u32,
    /// Whether the member will send it with no more asking.
    is_coming: bool,
}

#[derive(Default)]
pub(super) struct Rounds {
    /// The round that this rank is in, once it has let go.
    pub current: Option<u32>,
    /// What it lacks for the next. It waits for the last.
    needs: Vec<Need>,
    /// The latest round that each member has told us of.
    heard: BTreeMap<Rank, u32>,
    /// Members that want word when we reach a round.
    askers: Vec<(Rank, u32)>,
}

impl State {
    pub(super) fn is_leaving(&self) -> bool {
        self.leaving.current.is_some()
    }

    /// Whether every member is known to have let go.
    pub(super) fn has_left(&self) -> bool {
        self.leaving.current == Some(self.layout.rounds())
    }

    /// The member whose word this rank waits for.
    pub(super) fn awaited_in_leaving(&self) -> Option<Rank> {
        self.leaving.needs.last().map(|need| need.member)
    }

    pub(super) fn begin_leaving(&mut self, portals: &mut Portals<'_>) {
        self.enter_round(0, portals);
        self.go_on_leaving(portals);
    }

    pub(super) fn on_round_reached(&mut self, member: Rank, round: u32) {
        let latest = self.leaving.heard.entry(member).or_default();
        *latest = round.max(*latest);
    }

    pub(super) fn on_round_asked(&mut self, portals: &mut Portals<'_>, asker: Rank, round: u32) {
        if self.leaving.current >= Some(round) {
            self.send(portals, self.in_job(asker), ControlKind::Leaving(round));
        } else {
            self.leaving.askers.push((asker, round));
        }
    }

    fn enter_round(&mut self, round: u32, portals: &mut Portals<'_>) {
        self.leaving.current = Some(round);
        if let Some(&partner) = self.partners.get(round as usize) {
            self.send(portals, partner, ControlKind::Leaving(round));
            let member = self.layout.partners(self.rank, round).1;
            self.leaving.needs.push(Need { member, round, is_coming: true });
        }
        for (asker, wanted) in std::mem::take(&mut self.leaving.askers) {
            self.on_round_asked(portals, asker, wanted);
        }
    }

    /// Goes through as many rounds as the news allows. The loss of a member that may still be using
    /// the window is a fault, which reaches those that wait behind us.
    pub(super) fn go_on_leaving(&mut self, portals: &mut Portals<'_>) {
        while let Some(current) = self.leaving.current.filter(|_| !self.has_left()) {
            let Some(need @ Need { member, round, .. }) = self.leaving.needs.pop() else {
                self.enter_round(current + 1, portals);
                continue;
            };
            if member == self.rank || self.leaving.heard.get(&member) >= Some(&round) {
                continue;
            }
            let peer = portals.resolve(self.in_job(member).into()).expect("every member is in the map");
            if portals.connections().failure(peer).is_none() {
                portals.connections().reach(peer);
            }
            let loss = portals.connections().failure(peer);
            if loss.is_some()
                && (portals.connections().has_ended(peer) || self.leaving.heard.contains_key(&member))
            {
                let source = |round| self.layout.partners(member, round).1;
                let sources = (0..round).map(|round| Need { member: source(round), round, is_coming: false });
                self.leaving.needs.extend(sources);
                continue;
            }
            self.leaving.needs.push(Need { is_coming: true, ..need });
            match loss {
                Some(cause) => self.spread_fault(portals, &cause),
                None if need.is_coming => {}
                None => self.send(portals, self.in_job(member), ControlKind::RoundInquiry(member, round)),
            }
            return;
        }
    }
}
