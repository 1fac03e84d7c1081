//! Ranks that leave or die, and collectives that cannot finish.
//!
//! A rank watches those that it hears from. It fails a collective when one of them is gone with
//! its control message unsent, and tells its other neighbours why, so the first cause reaches every member.
//! A member that is late cannot pass that on, so the job's own news of a death fails them too.

use std::collections::BTreeSet;
use std::time::Duration;

use super::call::{Call, Name, kind};
use super::operation::{Operation, Phase};
use super::{Collectives, WORLD};
use crate::connection::Peer;
use crate::node::{Membership, Words};
use crate::portals::state::Portals;
use crate::{Error, ErrorKind, Rank};

/// How long a collective may go on after a member's death. That member may have done its part.
const GRACE: Duration = Duration::from_secs(1);

/// The kinds of error that keep their kind on other ranks, by their code in a control message.
const KINDS: [ErrorKind; 3] = [ErrorKind::PeerFailed, ErrorKind::InvalidArgument, ErrorKind::LimitReached];

/// What collectives add to the [membership](Membership).
#[derive(Default)]
pub(super) struct Watch {
    /// The ranks that have been called, so that their going is heard of.
    watched: BTreeSet<Rank>,
    /// How many of the membership's deaths have been looked at.
    deaths: usize,
    /// Operations that fail at the given time, unless they have finished.
    pub doomed: Vec<(Duration, Name, Error)>,
}

/// The way to a rank, unless it is gone.
#[inline]
pub(super) fn peer_of(portals: &mut Portals<'_>, rank: Rank) -> Option<Peer> {
    if portals.core.membership.departure(rank).is_some() { None } else { portals.resolve(rank.into()).ok() }
}

/// The words of a control message that fails a collective. Its data is the cause's text.
pub(super) fn failure_words(name: Name, cause: &Error) -> Words {
    let code = KINDS.iter().position(|&kind| kind == cause.kind()).unwrap_or(0);
    Call { detail: code as u32, ..Call::plain(kind::FAILED) }.to_words(name)
}

/// The error that a control message of the kind [`kind::FAILED`] carries.
pub(super) fn reported_failure(call: Call, text: &[u8]) -> Error {
    Error::new(*KINDS.get(call.detail as usize).unwrap_or(&KINDS[0]), String::from_utf8_lossy(text))
}

impl Collectives {
    pub(super) fn watch_neighbours(&mut self, portals: &mut Portals<'_>, team: usize, in_pipeline: bool) {
        let (is_world, team) = (team == WORLD, &mut self.teams[team]);
        // The neighbours in a group's first collective hear its name, in case they have no such group.
        let is_news = !std::mem::replace(&mut team.is_watching, true) && !is_world;
        let words =
            Call::plain(kind::WATCH).to_words(Name { group: team.id, number: team.next.wrapping_sub(1) });
        for rank in team.plan.neighbours().chain(team.plan.binary.all().filter(|_| in_pipeline)) {
            if let Some(peer) = peer_of(portals, rank).filter(|_| self.watch.watched.insert(rank) || is_news)
            {
                portals.send_control(peer, words, &[]);
            }
        }
    }

    fn running(&self) -> Vec<usize> {
        (0..self.operations.len()).filter(|&key| self.operations[key].phase == Phase::Running).collect()
    }

    /// A rank is gone or dead. Operations that have all they need from it go on.
    pub(super) fn miss(&mut self, portals: &mut Portals<'_>, rank: Rank) {
        while let Some((dead, cause)) = portals.core.membership.deaths().get(self.watch.deaths).cloned() {
            self.watch.deaths += 1;
            let deadline = portals.core.now() + GRACE;
            for key in self.running() {
                let Operation { team, name, .. } = self.operations[key];
                if self.teams[team].plan.has(dead) {
                    self.watch.doomed.push((deadline, name, cause.clone()));
                    portals.set_alarm(deadline);
                }
            }
        }
        if portals.core.membership.departure(rank).is_none() {
            return;
        }
        self.miss_in_retirements(portals, rank);
        for key in self.running() {
            let membership = &portals.core.membership;
            if let Some(absence) = self.absence(membership, key) {
                let cause = self.death_in(membership, self.operations[key].team).unwrap_or(absence);
                self.fail(portals, key, cause);
            }
        }
    }

    #[cold]
    pub(super) fn end_the_doomed(&mut self, portals: &mut Portals<'_>) {
        let now = portals.core.now();
        let due: Vec<_> = self.watch.doomed.extract_if(.., |(deadline, ..)| *deadline <= now).collect();
        for (_, name, cause) in due {
            if let Some(key) = self.open.get(name).filter(|&key| self.operations[key].phase == Phase::Running)
            {
                self.fail(portals, key, cause);
            }
        }
        self.watch.doomed.first().into_iter().for_each(|&(deadline, ..)| portals.set_alarm(deadline));
    }

    pub(super) fn death_in(&self, membership: &Membership, team: usize) -> Option<Error> {
        let mut deaths = membership.deaths().iter().filter(|(rank, _)| self.teams[team].plan.has(*rank));
        deaths.next().map(|(_, cause)| cause).or(self.teams[team].loss.as_ref()).cloned()
    }

    /// What `rank` has started, and this rank has not, outside `group`, as a clause for a person.
    /// That is how it looks when ranks disagree on a group's members.
    pub(super) fn call_elsewhere(&self, rank: Rank, group: u64) -> Option<String> {
        let others =
            self.operations.iter().filter(|it| it.phase == Phase::Uncalled && it.name.group != group);
        let call = others.flat_map(|it| &it.arrivals).find(|arrival| arrival.source == rank)?.call;
        Some(format!("; rank {rank} has started {call} in a group with other members"))
    }

    /// Why a rank that an operation still needs is gone, if one is.
    pub(super) fn absence(&self, membership: &Membership, key: usize) -> Option<Error> {
        let operation = &self.operations[key];
        let stages = self.teams[operation.team].plan.stages_of(operation.call.kind);
        let unheard =
            stages.iter().flat_map(|stage| &stage.sources).copied().filter(|&it| !operation.has_heard(it));
        let mut needed = unheard.chain(operation.pipeline.iter().flat_map(|pipeline| pipeline.awaited()));
        needed.find_map(|rank| membership.departure(rank)).cloned()
    }

    #[cold]
    pub(super) fn fail(&mut self, portals: &mut Portals<'_>, key: usize, cause: Error) {
        let Operation { team, name, counter, ref pipeline, .. } = self.operations[key];
        let _ = portals.cancel_triggers(counter);
        let plan = &self.teams[team].plan;
        let neighbours: BTreeSet<Rank> =
            plan.neighbours().chain(plan.binary.all().filter(|_| pipeline.is_some())).collect();
        let (words, text) = (failure_words(name, &cause), cause.to_string());
        for rank in neighbours {
            if let Some(peer) = peer_of(portals, rank) {
                portals.send_control(peer, words, text.as_bytes());
            }
        }
        if cause.kind() == ErrorKind::PeerFailed {
            self.teams[team].loss.get_or_insert_with(|| cause.clone());
        }
        self.operations[key].failure = Some(cause);
        self.teams[team].has_failed = true;
        self.drain(portals, key);
    }

    /// This rank cannot make the call. It still counts as the team's next, and fails on all the others.
    #[cold]
    pub(super) fn refuse(&mut self, portals: &mut Portals<'_>, team: usize, cause: Error) -> Error {
        if self.defer_refusal(team, &cause) {
            return cause;
        }
        let name = self.next_name(team);
        if let Ok(key) = self.operation_named(portals, name) {
            self.operations[key].team = team;
            self.in_flight += 1;
            self.fail(portals, key, Error::new(cause.kind(), format_args!("on rank {}, {cause}", self.rank)));
            self.abandon(key);
        }
        cause
    }
}
