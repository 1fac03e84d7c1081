//! One collective on one rank, from its first control message or its call until its result is taken.

use std::ops::Range;

use super::Collectives;
use super::call::{Call, Name, SHORT, kind};
use super::pipeline::Pipeline;
use crate::error::error;
use crate::inspect::Topic;
use crate::portals::Counter;
use crate::portals::state::Portals;
use crate::{Buffer, Error, Rank, Result};

/// The most collectives that a rank may have started, and not taken the results of.
const MOST_IN_FLIGHT: usize = 1 << 16;

/// The most memory for control messages that a vacant operation keeps.
const KEPT: usize = 16 * SHORT;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Phase {
    /// It is vacant, or has only control messages.
    Uncalled,
    /// It has been called, and waits for a [retirement](super::retirement) to settle its number.
    Deferred,
    Running,
    /// It has failed, and its pipeline has yet to let go of the buffer.
    Draining,
    Over,
}

/// A control message that has come.
pub(super) struct Arrival {
    pub source: Rank,
    pub call: Call,
    pub data: Range<usize>,
}

/// What a rank brings to a collective.
#[derive(Clone, Copy)]
pub(super) enum Input<'a> {
    /// Data for the control messages.
    Short(&'a [u8]),
    /// Memory for a pipeline.
    Long(&'a Buffer),
}

pub(super) struct Operation {
    pub name: Name,
    pub phase: Phase,
    pub team: usize,
    pub call: Call,
    pub arrivals: Vec<Arrival>,
    /// How many of them are known to agree with the call.
    pub checked: usize,
    /// Their data.
    pub bytes: Vec<u8>,
    /// Its stage of the exchange, and how many of that stage's sources have been heard.
    pub stage: usize,
    pub heard: usize,
    /// The short data as combined so far, and what triggered puts send it from.
    pub value: Buffer,
    /// Counts the stages that are finished.
    pub counter: Counter,
    /// An allgather's value. Others use it while they combine.
    pub spare: Vec<u8>,
    pub pipeline: Option<Box<Pipeline>>,
    pub failure: Option<Error>,
    is_abandoned: bool,
}

impl Operation {
    #[cold]
    pub fn new(portals: &mut Portals<'_>) -> Result<Self> {
        let value = Buffer::scratch(SHORT);
        Ok(Self {
            name: Name::default(),
            phase: Phase::Uncalled,
            team: 0,
            call: Call::default(),
            arrivals: Vec::new(),
            checked: 0,
            bytes: Vec::new(),
            stage: 0,
            heard: 0,
            value,
            counter: portals.create_counter()?,
            spare: Vec::new(),
            pipeline: None,
            failure: None,
            is_abandoned: false,
        })
    }

    /// Keeps a control message. Only the first from each source is ever combined.
    #[inline(always)]
    pub fn keep(&mut self, source: Rank, call: Call, data: &[u8]) {
        let start = self.bytes.len();
        if !data.is_empty() {
            self.bytes.extend_from_slice(data);
        }
        self.arrivals.push(Arrival { source, call, data: start..self.bytes.len() });
    }

    #[inline]
    pub fn has_heard(&self, source: Rank) -> bool {
        self.arrivals.iter().any(|arrival| arrival.source == source)
    }
}

impl Collectives {
    /// Starts the next collective of a team, and returns its key.
    #[inline(always)]
    pub(super) fn start(
        &mut self,
        portals: &mut Portals<'_>,
        team: usize,
        call: Call,
        input: Input<'_>,
    ) -> Result<usize> {
        if self.in_flight >= MOST_IN_FLIGHT {
            let cause = error!(LimitReached, "{MOST_IN_FLIGHT} collectives are in flight; wait for some");
            return Err(self.refuse(portals, team, cause));
        }
        let is_usual = self.teams[team].is_watching
            && !self.teams[team].has_failed
            && portals.core.membership.is_whole();
        if !is_usual && self.teams[team].retirement.is_some() {
            return self.defer(portals, team, call, input);
        }
        let name = self.next_name(team);
        // Everything else is set up while the first control messages are on their way.
        let has_sent = match input {
            Input::Short(data) if is_usual => {
                self.send_first(portals, team, call.to_words(name), call.kind, data);
                true
            }
            _ => false,
        };
        let key = self.operation_named(portals, name)?;
        let operation = &mut self.operations[key];
        (operation.phase, operation.team, operation.call) = (Phase::Running, team, call);
        self.in_flight += 1;
        match input {
            Input::Short(data) if call.kind == kind::ALLGATHER => operation.spare = data.to_vec(),
            Input::Short(data) => operation.value.copy_in(0, data),
            Input::Long(_) => {}
        }
        let started = if has_sent { Ok(()) } else { self.start_with_care(portals, key, input) };
        match started.and_then(|()| self.set_triggers(portals, key)) {
            Ok(()) => self.drive(portals, key),
            Err(cause) => self.fail(portals, key, cause),
        }
        Ok(key)
    }

    /// Starts a team's first collective, a long one, or one in a job that ranks have gone from.
    #[inline(never)]
    fn start_with_care(&mut self, portals: &mut Portals<'_>, key: usize, input: Input<'_>) -> Result<()> {
        let Operation { team, name, call, .. } = self.operations[key];
        portals.connections().check_open()?;
        self.watch_neighbours(portals, team, matches!(input, Input::Long(_)));
        if let Some(death) = self.death_in(&portals.core.membership, team) {
            return Err(death);
        }
        self.operations[key].check_arrivals(self.rank)?;
        let data = match input {
            Input::Short(data) => data,
            // Whoever has heard our control message may send, so the entries come first.
            Input::Long(buffer) => self.lay_pipeline(portals, key, buffer).map(|()| &[])?,
        };
        if let Some(absence) = self.absence(&portals.core.membership, key) {
            return Err(absence);
        }
        self.send_first(portals, team, call.to_words(name), call.kind, data);
        Ok(())
    }

    #[inline(always)]
    pub(super) fn next_name(&mut self, team: usize) -> Name {
        let team = &mut self.teams[team];
        let number = team.next;
        team.next = number.wrapping_add(1);
        team.in_flight += 1;
        Name { group: team.id, number }
    }

    /// Ends an operation that touches no memory any more.
    #[inline(always)]
    pub(super) fn finish(&mut self, portals: &mut Portals<'_>, key: usize) {
        portals.core.wake(Topic::Collective(key));
        let operation = &mut self.operations[key];
        operation.phase = Phase::Over;
        self.open.remove(operation.name);
        if operation.is_abandoned {
            self.vacate(key);
        }
    }

    /// Once an operation is over, lets `take` have its result, and frees it.
    #[inline(always)]
    pub(super) fn claim<T>(
        &mut self,
        key: usize,
        take: impl FnOnce(&mut Operation) -> T,
    ) -> Option<Result<T>> {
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
        (operation.checked, operation.stage, operation.heard) = (0, 0, 0);
        operation.arrivals.clear();
        for bytes in [&mut operation.bytes, &mut operation.spare] {
            bytes.clear();
            bytes.shrink_to(KEPT);
        }
        self.teams[operation.team].in_flight -= 1;
        self.in_flight -= 1;
        self.vacant.push(key);
    }
}
