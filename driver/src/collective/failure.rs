//! Ranks that leave or die, and collectives that cannot finish.
//!
//! A rank watches those that it hears from. It fails a collective when one of them is gone with
//! its note unsent, and tells its other neighbours why, so the first cause reaches every member.
//! A member that is late cannot pass that on, so the job's own news of a death fails them too.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::call::{Call, Name, kind};
use super::operation::{Operation, Phase};
use super::{Collectives, WORLD};
use crate::error::error;
use crate::fabric::Peer;
use crate::portals::engine::Engine;
use crate::portals::mailbox::{Note, Words};
use crate::portals::state::Portals;
use crate::{Error, ErrorKind, ProcessId, Rank};

/// How long a collective may go on after a member's death. That member may have done its part.
const GRACE: Duration = Duration::from_secs(1);

/// The kinds of error that keep their kind on other ranks, by their code in a note.
const KINDS: [ErrorKind; 3] = [ErrorKind::PeerFailed, ErrorKind::InvalidArgument, ErrorKind::LimitReached];

/// Who is still there.
#[derive(Default)]
pub(super) struct Roll {
    /// Ranks that have left, died or cannot be reached.
    pub gone: BTreeMap<Rank, Error>,
    /// Those that the job knows to have died, in the order of [`Fabric::condemned`](crate::fabric::Fabric::condemned).
    dead: Vec<(Rank, Error)>,
    /// Operations that fail at the given time, unless they have finished.
    pub doomed: Vec<(Duration, Name, Error)>,
    watched: BTreeSet<Rank>,
    watchers: BTreeMap<Rank, Peer>,
    has_left: bool,
}

impl Roll {
    /// The way to a rank, unless it is gone.
    #[inline]
    pub fn peer_of(&self, portals: &mut Portals<'_>, rank: Rank) -> Option<Peer> {
        if self.gone.contains_key(&rank) { None } else { portals.resolve(rank.into()).ok() }
    }
}

/// The words of a note that fails a collective. Its data is the cause's text.
pub(super) fn failure_note(name: Name, cause: &Error) -> Words {
    let code = KINDS.iter().position(|&kind| kind == cause.kind()).unwrap_or(0);
    Call { detail: code as u32, ..Call::plain(kind::FAILED) }.to_words(name)
}

/// The error that a note of the kind [`kind::FAILED`] carries.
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
            if let Some(peer) =
                self.roll.peer_of(portals, rank).filter(|_| self.roll.watched.insert(rank) || is_news)
            {
                portals.send_note(peer, words, &[]);
            }
        }
    }

    /// Tells the watchers that this rank has left, for its node may stay open.
    pub(crate) fn leave(engine: &mut Engine) {
        engine.serve(|Self { roll, .. }: &mut Self, portals| {
            roll.has_left = true;
            for (_, &peer) in roll.watchers.iter().filter(|(rank, _)| !roll.gone.contains_key(rank)) {
                say_left(portals, peer);
            }
        });
    }

    #[cold]
    pub(super) fn read_about_peer(&mut self, portals: &mut Portals<'_>, note: &Note, kind: u8) {
        if kind == kind::LEFT {
            let cause = error!(PeerFailed, "rank {} has left the job", note.source);
            self.miss(portals, note.source, cause);
        } else if self.roll.has_left {
            say_left(portals, note.peer);
        } else {
            self.roll.watchers.insert(note.source, note.peer);
            self.doubt(portals, Call::from_words(note.words).0);
        }
    }

    pub(super) fn rank_of(&self, id: ProcessId) -> Option<Rank> {
        self.processes.iter().position(|&process| process == id).map(|rank| Rank(rank as u32))
    }

    fn running(&self) -> Vec<usize> {
        (0..self.operations.len()).filter(|&key| self.operations[key].phase == Phase::Running).collect()
    }

    /// A rank is gone. Operations that have all they need from it go on.
    pub(super) fn miss(&mut self, portals: &mut Portals<'_>, rank: Rank, cause: Error) {
        self.roll.gone.entry(rank).or_insert(cause);
        self.miss_in_retirements(portals, rank);
        for key in self.running() {
            if let Some(absence) = self.absence(key) {
                let cause = self.death_in(self.operations[key].team).unwrap_or(absence);
                self.fail(portals, key, cause);
            }
        }
    }

    /// Takes in the deaths that the job has heard of since the last time.
    pub(super) fn count_the_dead(&mut self, portals: &mut Portals<'_>) {
        while let Some((id, cause)) = portals.fabric.condemned().get(self.roll.dead.len()).cloned() {
            let Some(rank) = self.rank_of(id) else { return };
            self.roll.dead.push((rank, cause.clone()));
            let deadline = portals.fabric.now() + GRACE;
            for key in self.running() {
                let Operation { team, name, .. } = self.operations[key];
                if self.teams[team].plan.has(rank) {
                    self.roll.doomed.push((deadline, name, cause.clone()));
                    portals.set_alarm(deadline);
                }
            }
        }
    }

    #[cold]
    pub(super) fn end_the_doomed(&mut self, portals: &mut Portals<'_>) {
        let now = portals.fabric.now();
        let due: Vec<_> = self.roll.doomed.extract_if(.., |(deadline, ..)| *deadline <= now).collect();
        for (_, name, cause) in due {
            if let Some(key) = self.open.get(name).filter(|&key| self.operations[key].phase == Phase::Running)
            {
                self.fail(portals, key, cause);
            }
        }
        self.roll.doomed.first().into_iter().for_each(|&(deadline, ..)| portals.set_alarm(deadline));
    }

    #[inline]
    pub(super) fn is_everyone_there(&self) -> bool {
        self.roll.gone.is_empty() && self.roll.dead.is_empty()
    }

    pub(super) fn death_in(&self, team: usize) -> Option<Error> {
        let mut deaths = self.roll.dead.iter().filter(|(rank, _)| self.teams[team].plan.has(*rank));
        deaths.next().map(|(_, cause)| cause.clone())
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
    pub(super) fn absence(&self, key: usize) -> Option<Error> {
        let operation = &self.operations[key];
        let stages = self.teams[operation.team].plan.stages_of(operation.call.kind);
        let unheard =
            stages.iter().flat_map(|stage| &stage.sources).copied().filter(|&it| !operation.has_heard(it));
        let mut needed = unheard.chain(operation.pipeline.iter().flat_map(|pipeline| pipeline.awaited()));
        needed.find_map(|rank| self.roll.gone.get(&rank)).cloned()
    }

    #[cold]
    pub(super) fn fail(&mut self, portals: &mut Portals<'_>, key: usize, cause: Error) {
        let Operation { team, name, counter, ref pipeline, .. } = self.operations[key];
        let _ = portals.cancel_triggers(counter);
        let plan = &self.teams[team].plan;
        let neighbours: BTreeSet<Rank> =
            plan.neighbours().chain(plan.binary.all().filter(|_| pipeline.is_some())).collect();
        let (words, text) = (failure_note(name, &cause), cause.to_string());
        for rank in neighbours {
            if let Some(peer) = self.roll.peer_of(portals, rank) {
                portals.send_note(peer, words, text.as_bytes());
            }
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

fn say_left(portals: &mut Portals<'_>, peer: Peer) {
    portals.send_note(peer, Call::plain(kind::LEFT).to_words(Name::default()), &[]);
}
