//! One collective on one rank, from its first message or its call until its result is taken.

use super::algorithms::{self, Shape};
use super::areas::Memory;
use super::call::{Call, Envelope, Name, kind, mix};
use super::inbox::Inbox;
use super::run::{Run, Signature};
use super::{Collectives, ragged};
use crate::active::{Body, Outcome};
use crate::error::error;
use crate::inspect::Topic;
use crate::node::Core;
use crate::{Error, Rank, Result};

/// The most collectives that a rank may have started, and not taken the results of.
const MOST_IN_FLIGHT: usize = 1 << 16;

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Phase {
    /// It is vacant, or has only messages.
    #[default]
    Uncalled,
    /// It has been called, and waits for a [retirement](super::retirement) to settle its number.
    Deferred,
    Running,
    /// It has failed, and transfers have yet to let go of its memory.
    Draining,
    Over,
}

#[derive(Default)]
pub(super) struct Operation {
    pub name: Name,
    pub phase: Phase,
    pub team: usize,
    pub call: Call,
    pub inbox: Inbox,
    /// It has one from its call on, unless that was refused.
    pub run: Option<Box<Run>>,
    /// Where the contributions to a [ragged] allgather are, once that is known.
    pub places: ragged::Places,
    /// Before its call, this is what another rank has reported.
    pub failure: Option<Error>,
    is_abandoned: bool,
}

#[cold]
fn objection(number: u32, (rank, ours): (Rank, Call), theirs: &Envelope) -> Error {
    let Envelope { source, call, .. } = *theirs;
    let theirs = match call.to_string() {
        text if text != ours.to_string() => text,
        _ if call.is_uneven() => "the same with other counts".into(),
        _ => "the same with the members in another order".into(),
    };
    error!(
        InvalidArgument,
        "the ranks disagree on their group's collective {number}: rank {rank} calls {ours}, and rank {source} {theirs}"
    )
}

impl Operation {
    /// Checks what has come early, and hands it to the steps.
    #[inline(never)]
    fn list_arrivals(&mut self, rank: Rank) -> Result<()> {
        for index in 0..self.inbox.arrivals.len() {
            let arrival = &self.inbox.arrivals[index];
            if arrival.envelope.call != self.call {
                return Err(objection(self.name.number, (rank, self.call), &arrival.envelope));
            } else if let Some(run) = self.run.as_mut().filter(|_| !arrival.is_listed) {
                run.list(&mut self.inbox, index as u32);
            }
        }
        Ok(())
    }
}

impl Collectives {
    /// Starts the next collective of a team, and returns its key.
    #[inline(always)]
    pub(super) fn start(
        &mut self,
        core: &mut Core,
        team: usize,
        shape: &Shape<'_>,
        memory: impl FnOnce() -> Memory,
    ) -> Result<usize> {
        let counts = if shape.call.is_uneven() { digest_of_counts(shape) } else { 0 };
        let signature = Signature { call: shape.call, order: shape.order, counts };
        let mut run = match self.cache.take(signature) {
            Some(run) if self.in_flight < MOST_IN_FLIGHT => run,
            _ => self.build(core, team, shape, signature).map_err(|cause| self.refuse(core, team, cause))?,
        };
        run.areas.bind(memory());
        let is_deferred = self.teams[team].retirement.is_some();
        let key = if is_deferred { self.defer(team) } else { self.next_operation(team) };
        let operation = &mut self.operations[key];
        (operation.team, operation.call, operation.run) = (team, shape.call, Some(run));
        self.in_flight += 1;
        if !is_deferred {
            self.launch(core, key);
        }
        Ok(key)
    }

    #[inline(never)]
    fn build(
        &mut self,
        core: &mut Core,
        team: usize,
        shape: &Shape<'_>,
        signature: Signature,
    ) -> Result<Box<Run>> {
        if self.in_flight >= MOST_IN_FLIGHT {
            return Err(error!(LimitReached, "{MOST_IN_FLIGHT} collectives are in flight; wait for some"));
        }
        Run::new(core, algorithms::schedule(&self.teams[team].plan, shape, 0), Some(signature))
    }

    /// The operation of a team's next collective.
    #[inline(always)]
    pub(super) fn next_operation(&mut self, team: usize) -> usize {
        let team = &mut self.teams[team];
        let name = Name { group: team.id, number: team.next };
        (team.next, team.in_flight) = (team.next.wrapping_add(1), team.in_flight + 1);
        self.operation_named(name)
    }

    /// Fires the first steps of an operation that has its name and its schedule.
    #[inline(always)]
    pub(super) fn launch(&mut self, core: &mut Core, key: usize) {
        let operation = &mut self.operations[key];
        let (Name { group, number }, call, Some(run)) = (operation.name, operation.call, &mut operation.run)
        else {
            return;
        };
        run.rewind(Envelope { group, call, number, source: self.rank.0, tag: 0, role: 0 }, key);
        operation.phase = Phase::Running;
        let team = &self.teams[operation.team];
        let is_usual = run.is_watching && team.is_watching && !team.has_failed && core.membership.is_whole();
        let outcome = if !is_usual || operation.failure.is_some() {
            self.launch_with_care(core, key)
        } else if operation.inbox.unread > 0 {
            operation.list_arrivals(self.rank)
        } else {
            Ok(())
        };
        self.drive(core, key, outcome);
    }

    /// For a new schedule, a team's first collective, or one in a job that ranks have gone from.
    #[inline(never)]
    fn launch_with_care(&mut self, core: &mut Core, key: usize) -> Result<()> {
        core.connections().check_open()?;
        self.watch_peers(core, key);
        if let Some(death) = self.death_in(&core.membership, self.operations[key].team) {
            return Err(death);
        }
        self.operations[key].list_arrivals(self.rank)?;
        self.operations[key]
            .failure
            .take()
            .or_else(|| self.absence(&core.membership, key))
            .map_or(Ok(()), Err)
    }

    /// Takes a running operation as far as it can go, after something that has had this `outcome`.
    #[inline(always)]
    fn drive(&mut self, core: &mut Core, key: usize, outcome: Result<()>) {
        let Operation { run: Some(run), inbox, call, .. } = &mut self.operations[key] else { return };
        let outcome = if outcome.is_ok() && run.has_due() { run.advance(core, inbox) } else { outcome };
        match outcome {
            Ok(()) if run.left > 0 => {}
            Ok(()) if call.kind() == kind::RAGGED => self.go_on_gathering(core, key),
            Ok(()) => self.finish(core, key),
            Err(cause) => self.fail(core, key, cause),
        }
    }

    #[inline(never)]
    fn go_on_gathering(&mut self, core: &mut Core, key: usize) {
        let Operation { run: Some(run), places, team, .. } = &mut self.operations[key] else { return };
        if !places.is_empty() {
            return self.finish(core, key);
        }
        let second;
        (*places, second) = match ragged::go_on(core, &self.teams[*team].plan, run) {
            Ok(rest) => rest,
            Err(cause) => return self.fail(core, key, cause),
        };
        let Some(second) = second else { return self.finish(core, key) };
        self.cache.keep(std::mem::replace(run, second));
        self.launch(core, key);
    }

    /// Takes a frame, or a rendezvous.
    #[inline(always)]
    pub(super) fn deliver(&mut self, core: &mut Core, envelope: &Envelope, data: &[u8], body: Option<Body>) {
        let Some(key) = self.operation_for(envelope.name()) else {
            return body.into_iter().for_each(|body| core.active.discard(body));
        };
        let operation = &mut self.operations[key];
        match (operation.phase, &mut operation.run) {
            (Phase::Running, Some(run)) if envelope.call == operation.call => {
                let outcome = run.on_message((core, &mut operation.inbox), envelope, data, body);
                self.drive(core, key, outcome);
            }
            (Phase::Uncalled, _) if operation.failure.is_none() => {
                _ = operation.inbox.keep(envelope, data, body)
            }
            _ => self.turn_away(core, key, envelope, body),
        }
    }

    #[cold]
    fn turn_away(&mut self, core: &mut Core, key: usize, envelope: &Envelope, body: Option<Body>) {
        let Operation { phase, name, call, .. } = self.operations[key];
        if phase == Phase::Running {
            self.fail(core, key, objection(name.number, (self.rank, call), envelope));
        }
        body.into_iter().for_each(|body| core.active.discard(body));
    }

    pub(super) fn take_token(&mut self, core: &mut Core, token: u64, outcome: Outcome) {
        let (key, step) = ((token >> 32) as usize, token as u32 as usize);
        let Operation { phase, run: Some(run), .. } = &mut self.operations[key] else { return };
        run.take_token(step);
        if *phase == Phase::Running {
            let outcome = run.resume(core, step, outcome);
            self.drive(core, key, outcome);
        } else {
            self.drain(core, key);
        }
    }

    /// Ends an operation that has failed, as soon as no transfer has its memory.
    pub(super) fn drain(&mut self, core: &mut Core, key: usize) {
        let operation = &mut self.operations[key];
        operation.phase = Phase::Draining;
        operation.inbox.discard(&mut core.active);
        operation.run.take_if(|run| run.in_transit == 0);
        if operation.run.is_none() {
            self.finish(core, key);
        }
    }

    /// Ends an operation that touches no memory any more.
    #[inline(always)]
    fn finish(&mut self, core: &mut Core, key: usize) {
        core.wake(Topic::Collective(key));
        let operation = &mut self.operations[key];
        operation.phase = Phase::Over;
        operation.inbox.discard(&mut core.active);
        self.open.remove(operation.name);
        if operation.is_abandoned {
            self.vacate(key);
        }
    }

    /// Once an operation is over, lets `take` have its result, and frees it.
    #[inline(always)]
    pub(super) fn claim<T>(&mut self, key: usize, take: impl FnOnce(&Operation) -> T) -> Option<Result<T>> {
        let operation = Some(&mut self.operations[key]).filter(|operation| operation.phase == Phase::Over)?;
        let outcome = operation.failure.take().map_or_else(|| Ok(take(operation)), Err);
        self.vacate(key);
        Some(outcome)
    }

    pub(super) fn abandon(&mut self, key: usize) {
        if self.claim(key, |_| ()).is_none() {
            self.operations[key].is_abandoned = true;
        }
    }

    #[inline(always)]
    fn vacate(&mut self, key: usize) {
        let operation = &mut self.operations[key];
        (operation.phase, operation.failure, operation.is_abandoned) = (Phase::Uncalled, None, false);
        if !operation.places.is_empty() {
            operation.places = Vec::new();
        }
        if let Some(run) = operation.run.take() {
            self.cache.keep(run);
        }
        self.teams[operation.team].in_flight -= 1;
        self.in_flight -= 1;
        self.vacant.push(key);
    }
}

fn digest_of_counts(shape: &Shape<'_>) -> u64 {
    let side = |digest, counts: &[usize]| {
        counts.iter().fold(mix(digest, counts.len() as u64), |it, &count| mix(it, count as u64))
    };
    shape.counts.into_iter().fold(0, side)
}
