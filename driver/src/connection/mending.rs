//! Making a lane's queue pair, and replacing any that fails, while its connection stays up.
//!
//! The end that made the connection's first call *leads*, so that two attempts never cross. It tries the
//! [routes](super::routes) in turn, and numbers each attempt with an *epoch*.
//!
//! ```text
//! leader                                                        follower
//!   ◀─────────────────────────────────────────────── Down       if it is the first to notice
//!   stops and drains the old queue pair
//!   Offer(route, its new half, packets received) ────────▶      stops and drains the old one
//!   ◀──────────────── Answer(its new half, packets received)
//!   ═══ an empty request proves the route ═══════════════▶
//!   Go ──────────────────────────────────────────────────▶      each replays what the other lacks
//! ```
//!
//! Any of these may be lost with its line, so each end repeats its part on the [next](super::resuming). Only an attempt
//! that fails can end the wait, and so a peer that is stopped is waited for.

use std::time::Duration;

use portcullis_verbs::Endpoint;

use super::contact::Step;
use super::peer::Stage;
use super::{ConnectionEvent, Connections, Peer};
use crate::Result;
use crate::error::error;
use crate::transport::rc::DRAINING;

/// The number of a peer's own link, among its lanes.
pub(super) const OWN: u8 = u8::MAX;

/// The pause between attempts, in an outage that has lasted so long.
pub(super) fn pause(outage: Duration) -> Duration {
    (outage / 32).clamp(Duration::from_millis(100), Duration::from_secs(2))
}

/// The time between looks at a queue pair that drains.
const GLANCE: Duration = Duration::from_millis(5);

/// A route that has others behind it gets the time-out divided by this.
const SHARES: u32 = 8;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Mend {
    pub lane: u8,
    pub epoch: u32,
    pub what: Move,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Move {
    /// The follower wants a queue pair, and why it has none.
    Down(String),
    Offer {
        route: Option<u8>,
        half: Endpoint,
        received: u64,
    },
    Answer {
        half: Endpoint,
        received: u64,
    },
    Go,
    /// The leader does without a lane.
    GiveUp(String),
}

pub(super) struct Mending {
    pub cause: String,
    phase: Phase,
    /// When it is next looked at, if no event calls for that.
    due: Option<Duration>,
    /// When the old queue pair was stopped, or the latest offer made.
    began: Duration,
    /// The follower's: an offer that waits for the old queue pair to drain.
    offer: Option<(Option<u8>, Endpoint, u64)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// The old queue pair is stopped. It counts as drained by the first time, and the next is not made before the second.
    Stopped(Duration, Duration),
    /// The leader waits for the answer, or the follower for `Go`.
    Waiting,
    Proving,
    Replaying,
}

impl Connections {
    pub(super) fn next_mend(&self) -> Option<Duration> {
        self.mending.iter().filter_map(|&link| self.peers[link].mending.as_ref()?.due).min()
    }

    /// Whether what was sent by `time` has arrived at least `margin` ago, as far as the links can tell. A queue pair that
    /// is losing packets says so only after a time-out.
    pub(crate) fn has_delivered_since(&self, time: Duration, margin: Duration) -> bool {
        let doubt = if self.transports.has_queue_pairs() { self.timeout } else { Duration::ZERO };
        self.mending.iter().all(|&link| self.is_stripe(link))
            && self.now() >= time.max(self.last_mended) + doubt + margin
    }

    fn leads(&self, link: Peer) -> bool {
        self.peers[self.owner_of(link)].leads
    }

    fn phase(&self, link: Peer) -> Option<Phase> {
        self.peers[link].mending.as_ref().map(|mending| mending.phase)
    }

    fn enter(&mut self, link: Peer, phase: Phase, due: Option<Duration>) {
        if let Some(mending) = &mut self.peers[link].mending {
            (mending.phase, mending.due) = (phase, due);
        }
        self.mark_pending();
    }

    pub(super) fn end_mend(&mut self, link: Peer) {
        if self.peers[link].mending.take().is_some() {
            self.mending.retain(|&listed| listed != link);
        }
    }

    pub(super) fn tell_peer(&mut self, link: Peer, what: Move) {
        let mend = Mend { lane: self.peers[link].number, epoch: self.peers[link].epoch, what };
        if let Some(line) = self.peers[self.owner_of(link)].line {
            self.go_on(line, |this| this.say(line, Step::Mend(mend), &[]));
        }
    }

    /// A queue pair has failed, or a lane is wanted that has none.
    pub(super) fn on_link_down(&mut self, link: Peer, cause: String) {
        // An event of the device's may be the reason.
        self.transports.attend(None);
        let cause = match self.transports.outage(self.link(link)) {
            Some(outage) if !cause.contains(outage) => format!("{cause}; {outage}"),
            _ => cause,
        };
        if self.transports.rails().iter().all(|rc| rc.failure().is_some()) && self.link(link).is_some() {
            return self.lose(link, &cause);
        }
        let is_open = !matches!(self.peers[link].stage, Stage::Lost(_) | Stage::Parting(_));
        match self.peers[self.owner_of(link)].stage {
            Stage::Up | Stage::Mending if is_open => {}
            // The callee's half has failed before `Go` has come, and the caller may be sending.
            Stage::Joining if !self.leads(link) => return self.peers[link].troubled_since = Some(self.now()),
            _ => return,
        }
        let is_retry = self.stop(link, cause.clone());
        let since = self.peers[link].troubled_since.unwrap_or_default();
        let is_overdue = self.now() >= since + self.outage && (is_retry || self.outage.is_zero());
        if is_overdue && self.is_up(link) {
            self.lose(link, &self.given_up(&cause));
        } else if !self.leads(link) {
            self.tell_peer(link, Move::Down(cause));
        } else if is_retry && (is_overdue || !self.is_essential(link)) {
            self.give_up_lane(link, &cause);
        }
    }

    /// Ends the traffic on a link, and says whether an attempt at a new one has failed with that.
    fn stop(&mut self, link: Peer, cause: String) -> bool {
        let (now, phase) = (self.now(), self.phase(link));
        if let Some(Phase::Stopped(..)) = phase {
            return false;
        }
        let mut is_retry = phase.is_some();
        if let Some((rc, index, _)) = self.transports.queue_pair_mut(self.peers[link].link) {
            is_retry |= !rc.has_recovered(index);
            rc.stop(index);
        }
        if self.is_up(link) && !is_retry {
            tracing::warn!("the link to {} has failed, and is being made again: {cause}", self.peers[link]);
        }
        if self.is_stripe(link) {
            self.drop_link(link);
        }
        let is_up = self.is_up(link) && !self.is_stripe(link) || self.peers[link].is_from_parcel;
        let state = &mut self.peers[link];
        (state.stage, state.clear_link) = (if is_up { Stage::Mending } else { Stage::Joining }, None);
        let since = state.troubled_since.filter(|_| is_retry).unwrap_or(now);
        state.troubled_since = Some(since);
        state.is_from_parcel = false;
        let phase = Phase::Stopped(now + DRAINING, if is_retry { now + pause(now - since) } else { now });
        if state
            .mending
            .replace(Box::new(Mending { cause, phase, due: Some(now), began: now, offer: None }))
            .is_none()
        {
            self.mending.push(link);
        }
        self.mark_pending();
        is_retry
    }

    pub(super) fn advance_mends(&mut self) {
        if self.mending.is_empty() {
            return;
        }
        // A failure of an old queue pair must not be taken for its successor's.
        self.take_link_events();
        let now = self.now();
        for link in self.mending.clone() {
            match self.phase(link) {
                Some(Phase::Stopped(drained, earliest)) => {
                    self.replace_if_drained(link, now, drained, earliest)
                }
                Some(Phase::Proving) => self.check_proof(link, now),
                Some(Phase::Replaying) => self.replay(link),
                Some(Phase::Waiting) | None => {}
            }
        }
    }

    fn replace_if_drained(&mut self, link: Peer, now: Duration, drained: Duration, earliest: Duration) {
        let (old, phase) = (self.link(link), Phase::Stopped(drained, earliest));
        let is_drained =
            self.transports.queue_pair(old).is_none_or(|(rc, index)| rc.is_drained(index) || now >= drained);
        if !is_drained || old.is_some_and(|old| self.transports.has_unread(old)) {
            let due = self.peers[link].mending.as_ref().and_then(|it| it.due).filter(|&due| due > now);
            self.enter(link, phase, due.or(Some(now + GLANCE)));
        } else if let Some((route, half, received)) =
            self.peers[link].mending.as_mut().and_then(|it| it.offer.take())
        {
            self.attempt(link, |this| this.answer_offer(link, route, &half, received));
        } else if !self.leads(link) || self.peers[self.owner_of(link)].silence.is_some() {
            self.enter(link, phase, None);
        } else if now < earliest {
            self.enter(link, phase, Some(earliest));
        } else {
            self.attempt(link, |this| this.offer(link));
        }
    }

    /// Takes a step, whose failure is that of this attempt.
    fn attempt(&mut self, link: Peer, step: impl FnOnce(&mut Self) -> Result<()>) {
        let now = self.now();
        self.enter(link, Phase::Waiting, None);
        self.peers[link].mending.iter_mut().for_each(|mending| mending.began = now);
        if let Err(cause) = step(self) {
            self.on_link_down(link, cause.to_string());
        }
    }

    /// Whether a link may move to another route. A lane's keys and its purpose tie it to its own.
    fn may_move(&self, link: Peer) -> bool {
        self.peers[link].owner.is_none() && self.routes(link).len() > 1 && !self.has_work(link)
    }

    fn has_work(&self, link: Peer) -> bool {
        self.transports.queue_pair(self.link(link)).is_some_and(|(rc, index)| rc.has_work(index))
    }

    /// The route after this one, of those that share no rail with it if there are any. A failed rail takes all its routes.
    fn next_route(&self, peer: Peer) -> Option<u8> {
        let (routes, state) = (self.routes(peer), &self.peers[peer]);
        let disjoint = self.disjoint_routes(peer, |_| true);
        let is_first_round = self.now() < state.troubled_since.unwrap_or_default() + 2 * self.timeout;
        // Now and then, a pair of rails that cross may be all that is left.
        if disjoint.len() < 2 || !is_first_round && state.epoch.is_multiple_of(2) {
            return Some((state.epoch as usize / disjoint.len().min(2) % routes.len()) as u8);
        }
        let place = disjoint.iter().position(|&route| Some(route) == state.route);
        let next = place.filter(|_| is_first_round).map_or(state.epoch as usize / 2, |place| place + 1);
        Some(disjoint[next % disjoint.len()])
    }

    fn offer(&mut self, link: Peer) -> Result<()> {
        self.peers[link].epoch += 1;
        let route = if self.may_move(link) { self.next_route(link) } else { self.peers[link].route };
        let Some((half, received)) = self.transplant(link, route)? else { return Ok(()) };
        if self.peers[self.owner_of(link)].session.is_none() {
            return self.hear_new_half(link, &half, received);
        }
        self.tell_peer(link, Move::Offer { route, half, received });
        Ok(())
    }

    fn answer_offer(
        &mut self,
        link: Peer,
        route: Option<u8>,
        theirs: &Endpoint,
        their_count: u64,
    ) -> Result<()> {
        if route != self.peers[link].route && self.has_work(link) {
            return Err(error!(PeerFailed, "work is waiting for its former ports"));
        }
        let Some((half, received)) = self.transplant(link, route)? else { return Ok(()) };
        if self.join(link, theirs, their_count)? {
            self.tell_peer(link, Move::Answer { half, received });
        }
        Ok(())
    }

    /// Moves a link's salvage to a new queue pair, and returns that and its count. `None` means that the peer is lost.
    fn transplant(&mut self, link: Peer, route: Option<u8>) -> Result<Option<(Endpoint, u64)>> {
        let old = self.link(link);
        self.peers[link].route = route;
        let half = self.open_queue_pair(link)?;
        let Some((rc, index, _)) = self.transports.queue_pair_mut(old) else { return Ok(Some((half, 0))) };
        let (is_clean, received, salvage) =
            (!rc.may_hold_a_receive(index), rc.received(index), rc.salvage(index));
        let (salvage, unwanted) = match salvage {
            Ok(salvage) => (Ok(salvage), old),
            Err(cause) => (Err(cause), std::mem::replace(&mut self.peers[link].link, old)),
        };
        unwanted.into_iter().for_each(|unwanted| self.transports.close(unwanted, is_clean));
        match (salvage, self.transports.queue_pair_mut(self.peers[link].link)) {
            (Ok(salvage), Some((rc, index, _))) => rc.adopt(index, salvage),
            (salvage, _) => {
                self.lose(link, salvage.err().unwrap_or_default());
                return Ok(None);
            }
        }
        Ok(Some((half, received)))
    }

    /// Connects a new queue pair, and settles its salvage by the peer's count. `false` means that the peer is lost.
    fn join(&mut self, link: Peer, half: &Endpoint, count: u64) -> Result<bool> {
        let settled = self
            .transports
            .queue_pair_mut(self.peers[link].link)
            .map(|(rc, index, _)| rc.settle(index, count));
        if let Some(Err(cause)) = settled {
            self.lose(link, cause);
            return Ok(false);
        }
        Ok(self.connect_queue_pair(link, half).transpose()?.is_some())
    }

    fn hear_new_half(&mut self, link: Peer, half: &Endpoint, count: u64) -> Result<()> {
        if !self.join(link, half, count)? {
            return Ok(());
        }
        let due = self.may_move(link).then(|| self.now() + self.timeout / SHARES);
        if self
            .transports
            .queue_pair_mut(self.peers[link].link)
            .is_some_and(|(rc, index, events)| rc.probe(index, events))
        {
            self.transports.flush();
            self.enter(link, Phase::Proving, due);
        } else {
            self.go(link);
        }
        Ok(())
    }

    fn check_proof(&mut self, link: Peer, now: Duration) {
        if self.transports.queue_pair(self.link(link)).is_some_and(|(rc, index)| rc.is_proved(index)) {
            self.go(link);
        } else if self.peers[link].mending.as_ref().and_then(|it| it.due).is_some_and(|due| due <= now) {
            self.on_link_down(link, "no packet was acknowledged".into());
        }
    }

    fn go(&mut self, link: Peer) {
        self.enter(link, Phase::Replaying, None);
        if self.leads(link) {
            self.tell_peer(link, Move::Go);
        }
        if self.phase(link) == Some(Phase::Replaying) {
            self.replay(link);
        }
    }

    fn replay(&mut self, link: Peer) {
        let Some((rc, index, events)) = self.transports.queue_pair_mut(self.peers[link].link) else { return };
        if !rc.replay(index, events) {
            return;
        }
        self.end_mend(link);
        if !self.is_up(link) && !self.is_stripe(link) {
            return self.bring_up(link);
        }
        (self.peers[link].stage, self.last_mended) = (Stage::Up, self.now());
        tracing::info!("a new link is up to {}", self.describe(link, 0));
        self.post_early_work(link);
        self.tell(ConnectionEvent::Mended(link));
    }

    pub(super) fn hear_mend(&mut self, peer: Peer, Mend { lane, epoch, what }: Mend) -> Result<()> {
        let out_of_turn = || error!(PeerFailed, "it spoke out of turn");
        let link = self.link_numbered(peer, lane).ok_or_else(out_of_turn)?;
        let (is_current, phase) = (epoch == self.peers[link].epoch, self.phase(link));
        let is_waiting = is_current && phase == Some(Phase::Waiting);
        match (what, self.leads(link)) {
            (Move::Down(_), true) if phase.is_none() && self.link(link).is_none() => self.want_lane(link),
            (Move::Down(cause), true) if is_current => {
                self.on_link_down(link, format!("it says \"{cause}\""))
            }
            (Move::Answer { half, received }, true) if is_waiting => {
                // The time that a stopped peer takes to answer is no outage.
                let (now, state) = (self.now(), &mut self.peers[link]);
                let waited = state.mending.as_ref().map_or(Duration::ZERO, |mending| now - mending.began);
                state.troubled_since = state.troubled_since.map(|since| since + waited);
                self.attempt(link, |this| this.hear_new_half(link, &half, received));
            }
            (Move::Offer { route, half, received }, false) => {
                if route.is_some_and(|route| usize::from(route) >= self.routes(peer).len())
                    || epoch <= self.peers[link].epoch
                {
                    return Err(out_of_turn());
                }
                self.dress_lane(link);
                self.stop(link, "its end has failed".into());
                self.peers[link].epoch = epoch;
                self.peers[link].mending.iter_mut().for_each(|it| it.offer = Some((route, half, received)));
                self.mark_pending();
            }
            (Move::Go, false) if is_waiting => self.go(link),
            (Move::GiveUp(cause), false) if link != peer => self.abandon_lane(link, &cause),
            (Move::Down(_) | Move::Answer { .. }, true) | (Move::Go, false) => {}
            _ => return Err(out_of_turn()),
        }
        Ok(())
    }

    /// Says again, on a new line, what may have been lost with the old.
    pub(super) fn repeat_mends(&mut self, peer: Peer) {
        for link in Vec::from_iter(self.all_links(peer)) {
            let is_made = self.peers[link].epoch > 0 && self.link(link).is_some();
            match (self.phase(link), self.leads(link)) {
                (Some(Phase::Waiting), true) => _ = self.stop(link, "its host did not answer".into()),
                (None | Some(Phase::Replaying), true) if is_made => self.tell_peer(link, Move::Go),
                (Some(Phase::Stopped(..)), false) => {
                    let cause = self.peers[link].mending.as_ref().map(|it| it.cause.clone());
                    self.tell_peer(link, Move::Down(cause.unwrap_or_default()));
                }
                (None, true) if self.peers[link].epoch > 0 && link != peer => {
                    self.tell_peer(link, Move::GiveUp("it could not be made".into()));
                }
                _ => {}
            }
        }
        self.mark_pending();
    }
}
