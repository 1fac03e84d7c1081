//! Ranks that leave or die, and collectives that cannot finish.
//!
//! A rank watches those that it hears from. It fails a collective when one of them is gone with its part undone,
//! and tells its neighbours in the exchange why, and all that still have steps with it. So the first cause reaches
//! every member. A member that is late cannot pass that on, so the job's own news of a death fails them too.

use std::collections::BTreeSet;
use std::time::Duration;

use super::call::{Name, notice};
use super::operation::{Operation, Phase};
use super::run::Run;
use super::{Collectives, WORLD};
use crate::error::error;
use crate::node::{Addressed, Core, Membership, Words};
use crate::{Error, ErrorKind, Rank};

/// How long a collective may go on after a member's death. That member may have done its part.
const GRACE: Duration = Duration::from_secs(1);

/// The kinds of error that keep their kind on other ranks, by their code in a control message.
const KINDS: [ErrorKind; 4] =
    [ErrorKind::PeerFailed, ErrorKind::InvalidArgument, ErrorKind::LimitReached, ErrorKind::System];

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

/// Sends a notice to a rank, unless it is gone.
pub(super) fn tell(core: &mut Core, rank: Rank, words: Words, data: &[u8]) {
    if core.membership.departure(rank).is_none()
        && let Some(peer) = core.peer_of(rank)
    {
        core.send_control((peer, Collectives::ID), words, data);
    }
}

pub(super) fn tell_failure(core: &mut Core, rank: Rank, name: Name, cause: &Error) {
    let code = KINDS.iter().position(|&kind| kind == cause.kind()).unwrap_or(0);
    tell(core, rank, name.notice(notice::FAILED, code as u32), cause.to_string().as_bytes());
}

impl Collectives {
    /// Connects to the ranks that an operation has steps with, so that their going is heard of.
    pub(super) fn watch_peers(&mut self, core: &mut Core, key: usize) {
        let Operation { team, name, run: Some(run), .. } = &mut self.operations[key] else { return };
        let (is_world, team, words) = (*team == WORLD, &mut self.teams[*team], name.notice(notice::WATCH, 0));
        // The neighbours in a group's first collective hear its name, in case they have no such group.
        let is_news = !std::mem::replace(&mut team.is_watching, true) && !is_world;
        for rank in team.plan.neighbours().filter(|&rank| self.watch.watched.insert(rank) || is_news) {
            tell(core, rank, words, &[]);
        }
        if !std::mem::replace(&mut run.is_watching, true) {
            let peers = run.unfinished().map(|(_, rank, _)| rank);
            peers
                .filter(|&rank| self.watch.watched.insert(rank))
                .for_each(|rank| tell(core, rank, words, &[]));
        }
    }

    /// Another rank says that a collective has failed.
    #[cold]
    pub(super) fn read_failure(&mut self, core: &mut Core, name: Name, code: u32, text: &[u8]) {
        let Some(key) = self.operation_for(name) else { return };
        let cause = Error::new(*KINDS.get(code as usize).unwrap_or(&KINDS[0]), String::from_utf8_lossy(text));
        let operation = &mut self.operations[key];
        match operation.phase {
            Phase::Running => self.fail(core, key, cause),
            Phase::Uncalled => {
                operation.inbox.discard(&mut core.active);
                operation.failure.get_or_insert(cause);
            }
            _ => {}
        }
    }

    fn running(&self) -> Vec<usize> {
        (0..self.operations.len()).filter(|&key| self.operations[key].phase == Phase::Running).collect()
    }

    /// A rank is gone or dead. Operations that have all they need from it go on.
    pub(super) fn miss(&mut self, core: &mut Core, rank: Rank) {
        while let Some((dead, cause)) = core.membership.deaths().get(self.watch.deaths).cloned() {
            self.watch.deaths += 1;
            let deadline = core.now() + GRACE;
            for key in self.running() {
                let Operation { team, name, .. } = self.operations[key];
                if self.teams[team].plan.has(dead) {
                    self.watch.doomed.push((deadline, name, cause.clone()));
                    core.set_alarm(Self::ID, deadline);
                }
            }
        }
        if core.membership.departure(rank).is_none() {
            return;
        }
        self.miss_in_retirements(core, rank);
        for key in self.running() {
            let membership = &core.membership;
            if let Some(absence) = self.absence(membership, key) {
                let cause = self.death_in(membership, self.operations[key].team).unwrap_or(absence);
                self.fail(core, key, cause);
            }
        }
    }

    #[cold]
    pub(super) fn end_the_doomed(&mut self, core: &mut Core) {
        let now = core.now();
        let due: Vec<_> = self.watch.doomed.extract_if(.., |(deadline, ..)| *deadline <= now).collect();
        for (_, name, cause) in due {
            if let Some(key) = self.open.get(name).filter(|&key| self.operations[key].phase == Phase::Running)
            {
                self.fail(core, key, cause);
            }
        }
        self.watch.doomed.first().into_iter().for_each(|&(deadline, ..)| core.set_alarm(Self::ID, deadline));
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
        let mut envelopes = others.flat_map(|it| &it.inbox.arrivals).map(|arrival| arrival.envelope);
        let call = envelopes.find(|envelope| envelope.source == rank.0)?.call;
        Some(format!("; rank {rank} has started {call} in a group with other members"))
    }

    /// Why a rank that an operation still needs is gone, if one is.
    pub(super) fn absence(&self, membership: &Membership, key: usize) -> Option<Error> {
        let Operation { run, inbox, .. } = &self.operations[key];
        let steps = run.iter().flat_map(|run| run.unfinished());
        let mut needed = steps.filter(|(action, _, progress)| Run::needs_peer(action, progress, inbox));
        needed.find_map(|(_, rank, _)| membership.departure(rank)).cloned()
    }

    #[cold]
    pub(super) fn fail(&mut self, core: &mut Core, key: usize, cause: Error) {
        let Operation { team, name, ref run, .. } = self.operations[key];
        let peers = run.iter().flat_map(|run| run.unfinished()).map(|(_, rank, _)| rank);
        for rank in self.teams[team].plan.neighbours().chain(peers).collect::<BTreeSet<_>>() {
            tell_failure(core, rank, name, &cause);
        }
        if cause.kind() == ErrorKind::PeerFailed {
            self.teams[team].loss.get_or_insert_with(|| cause.clone());
        }
        self.operations[key].failure = Some(cause);
        self.teams[team].has_failed = true;
        self.drain(core, key);
    }

    /// This rank cannot make the call. It still counts as the team's next, and fails on all the others.
    #[cold]
    pub(super) fn refuse(&mut self, core: &mut Core, team: usize, cause: Error) -> Error {
        if self.defer_refusal(team, &cause) {
            return cause;
        }
        let key = self.next_operation(team);
        self.operations[key].team = team;
        self.in_flight += 1;
        self.fail(core, key, Error::new(cause.kind(), format_args!("on rank {}, {cause}", self.rank)));
        self.abandon(key);
        cause
    }

    /// A blocking call's wait has been aborted, and its slices are about to go. The connections that could reach
    /// them are ended. The other ranks are told nothing, for the abort is on its way to them.
    #[cold]
    pub(super) fn withdraw(&mut self, core: &mut Core, key: usize) {
        let operation = &mut self.operations[key];
        for peer in operation.run.iter().flat_map(|run| run.peers_in_transit()) {
            core.connections().lose(peer, "a collective was in transit when our wait for it was aborted");
        }
        match operation.phase {
            Phase::Running => {
                operation.failure = Some(error!(Aborted, "the wait for a collective was aborted"));
                self.teams[operation.team].has_failed = true;
                self.drain(core, key);
            }
            Phase::Deferred => operation.run = None,
            _ => {}
        }
        self.abandon(key);
    }
}
