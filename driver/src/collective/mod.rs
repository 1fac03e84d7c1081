//! Barrier, broadcast, allreduce and allgather, on any group.
//!
//! Every collective starts with one [`exchange`] of control messages along its group's [`plan`]. Each control message
//! says what its sender was [`call`]ed for, and no rank finishes before word from every other has
//! reached it. So ranks that disagree get an error, and never a hang or a wrong result. Short data
//! rides in the control messages. Long data follows in a [`pipeline`]. Both are chains of triggered
//! operations, which go on in whichever thread is making progress. [`failure`] ends what cannot.
//!
//! The nth collective of a group on one rank meets the nth on the others. A control message that comes before
//! the local call makes the [`Operation`] that the call will find. A [`team`] keeps that count, until
//! its [`retirement`].

#![forbid(unsafe_code)]

mod agreement;
mod call;
mod disagreement;
mod exchange;
mod explain;
mod failure;
mod gather;
mod group;
mod open;
mod operation;
mod pipeline;
mod plan;
mod requests;
mod retirement;
mod team;
#[cfg(all(test, feature = "sim"))]
mod tests;

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use self::call::{Call, Name, kind};
use self::disagreement::Doubts;
use self::failure::Watch;
pub use self::group::Group;
use self::open::Open;
use self::operation::{Operation, Phase};
use self::team::Team;
use crate::active::HandlerId;
use crate::inspect::{Report, Topic};
use crate::node::{Control, Worker};
use crate::portals::service::Service;
use crate::portals::state::Portals;
use crate::portals::{EventQueue, Limits, PortalOptions};
use crate::{ProcessId, Rank, Result};

/// The place of the whole job's team.
const WORLD: usize = 0;

pub(crate) struct Collectives {
    rank: Rank,
    /// Empty until the job is wired up.
    processes: Arc<[ProcessId]>,
    teams: Vec<Team>,
    vacant_teams: Vec<usize>,
    teams_by_id: FxHashMap<u64, usize>,
    /// The ids of teams that this rank may have to let go of, oldest first.
    teams_by_age: VecDeque<u64>,
    /// Each is used again and again, with its memory and counter.
    operations: Vec<Operation>,
    vacant: Vec<usize>,
    open: Open,
    /// Operations that have been called and not claimed.
    in_flight: usize,
    watch: Watch,
    doubts: Doubts,
    /// Where pipelines report.
    events: EventQueue,
    pipelines: u32,
}

impl Collectives {
    pub(crate) fn install(worker: &mut Worker, rank: Rank) -> Result<()> {
        let most = usize::MAX;
        let limits = Limits {
            entries: most,
            list_length: most,
            counters: most,
            triggers: most,
            atomic_size: most,
            ..Limits::default()
        };
        worker.start_service(limits, |portals| {
            let events = portals.create_event_queue(usize::MAX)?;
            portals.open_portal(Some(pipeline::PORTAL), Some(events), PortalOptions::empty())?;
            Ok(Self {
                rank,
                processes: Arc::default(),
                teams: Vec::new(),
                vacant_teams: Vec::new(),
                teams_by_id: FxHashMap::default(),
                teams_by_age: VecDeque::new(),
                operations: Vec::new(),
                vacant: Vec::new(),
                open: Open::default(),
                in_flight: 0,
                watch: Watch::default(),
                doubts: Doubts::default(),
                events,
                pipelines: 0,
            })
        })
    }

    /// Takes the job's map, and makes the team at [`WORLD`].
    pub(crate) fn open(&mut self, portals: &mut Portals<'_>, processes: Arc<[ProcessId]>) -> Result<()> {
        portals.set_map(Arc::clone(&processes))?;
        self.processes = processes;
        self.team_of(portals, (0..self.processes.len() as u32).map(Rank).collect());
        Ok(())
    }

    /// The operation of this name, which is made if no control message or call has made it yet.
    #[inline(always)]
    fn operation_named(&mut self, portals: &mut Portals<'_>, name: Name) -> Result<usize> {
        if let Some(key) = self.open.get(name) {
            return Ok(key);
        }
        let key = self.vacant_operation(portals)?;
        self.operations[key].name = name;
        self.open.insert(name, key);
        Ok(key)
    }

    #[inline(always)]
    fn vacant_operation(&mut self, portals: &mut Portals<'_>) -> Result<usize> {
        if let Some(key) = self.vacant.pop() {
            return Ok(key);
        }
        self.operations.push(Operation::new(portals)?);
        Ok(self.operations.len() - 1)
    }

    #[inline(always)]
    fn read(&mut self, portals: &mut Portals<'_>, control: &Control, data: &[u8]) {
        let (name, call) = Call::from_words(control.words);
        match call.kind {
            ..kind::WATCH => {}
            kind::WATCH => return self.doubt(portals, name),
            kind::INQUIRY => return self.read_inquiry(portals, name, data),
            _ => return self.read_about_retirement(portals, control),
        }
        let key = match self.open.get(name) {
            Some(key) => key,
            None if self.is_over(name) => return,
            None => match self.operation_named(portals, name) {
                Ok(key) => key,
                Err(cause) => return portals.core.abort(cause),
            },
        };
        let operation = &mut self.operations[key];
        operation.keep(control.source, call, data);
        if operation.phase == Phase::Running {
            self.drive(portals, key);
        }
    }

    #[inline]
    fn is_over(&self, name: Name) -> bool {
        let team = self.teams_by_id.get(&name.group).map(|&team| &self.teams[team]);
        // During a retirement, members that have heard its outcome may be counting from 0 again.
        team.is_some_and(|team| team.retirement.is_none() && (name.number.wrapping_sub(team.next) as i32) < 0)
    }
}

impl Service for Collectives {
    const ID: HandlerId = HandlerId(2);

    fn explain(&mut self, _: &mut Portals<'_>, report: &mut Report) {
        self.explain_operations(report);
    }

    fn describe_wait(&self, topic: Topic) -> Option<String> {
        if let Topic::Collective(key) = topic { self.describe(key) } else { None }
    }

    fn advance(&mut self, portals: &mut Portals<'_>) {
        while self.pipelines > 0
            && let Ok(Some(event)) = portals.take_event(self.events)
        {
            self.take_event(portals, &event);
        }
    }

    fn on_control(&mut self, portals: &mut Portals<'_>, control: &Control, data: &[u8]) {
        self.read(portals, control, data);
    }

    fn on_alarm(&mut self, portals: &mut Portals<'_>) {
        self.end_the_doomed(portals);
        if !self.doubts.unmade.is_empty() {
            self.look_into_doubts(portals);
        }
    }

    fn on_departure(&mut self, portals: &mut Portals<'_>, rank: Rank) {
        self.miss(portals, rank);
    }
}
