//! Collectives, on any group.
//!
//! A [`call`] picks one of the [`algorithms`] for its size and its group's [`plan`]. A [`builder`] turns that
//! into this rank's [`schedule`]: steps that each fire when those before them are done, in whichever thread is
//! making progress. It is [`run`] in the caller's own memory, and kept in a [`cache`] for the next such call.
//!
//! Every message says what its sender was called for, and no rank finishes before word from every other has
//! reached it. So ranks that disagree get an error, and never a hang or a wrong result. [`failure`] ends what
//! cannot finish.
//!
//! The nth collective of a group on one rank meets the nth on the others. A message that comes before the local
//! call makes the [`Operation`] that the call will find. A [`team`] keeps that count, until its [`retirement`].

#![deny(unsafe_code)]

mod agreement;
mod algorithms;
mod areas;
mod builder;
mod cache;
mod call;
mod disagreement;
mod explain;
mod failure;
mod group;
mod hazards;
mod inbox;
mod open;
mod operation;
mod plan;
mod ragged;
mod requests;
mod retirement;
mod run;
mod schedule;
mod team;
#[cfg(all(test, feature = "sim"))]
mod tests;

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use self::cache::Cache;
use self::call::{Name, notice};
use self::disagreement::Doubts;
use self::failure::Watch;
pub use self::group::Group;
use self::open::Open;
use self::operation::Operation;
use self::team::Team;
use crate::active::{Body, HandlerId, Header, Outcome};
use crate::connection::Peer;
use crate::inspect::{Report, Topic};
use crate::node::{Addressed, Control, Core, Handler};
use crate::{ProcessId, Rank};

/// The place of the whole job's team.
const WORLD: usize = 0;

pub(crate) struct Collectives {
    rank: Rank,
    /// Empty until the job is wired up.
    processes: Arc<[ProcessId]>,
    /// Whether the ranks of this host are reached through shared memory.
    shares_memory: bool,
    teams: Vec<Team>,
    vacant_teams: Vec<usize>,
    teams_by_id: FxHashMap<u64, usize>,
    /// The ids of teams that this rank may have to let go of, oldest first.
    teams_by_age: VecDeque<u64>,
    /// Each is used again and again.
    operations: Vec<Operation>,
    vacant: Vec<usize>,
    open: Open,
    /// Operations that have been called and not claimed.
    in_flight: usize,
    cache: Cache,
    watch: Watch,
    doubts: Doubts,
}

impl Collectives {
    pub(crate) fn new(rank: Rank) -> Self {
        Self {
            rank,
            processes: Arc::default(),
            shares_memory: false,
            teams: Vec::new(),
            vacant_teams: Vec::new(),
            teams_by_id: FxHashMap::default(),
            teams_by_age: VecDeque::new(),
            operations: Vec::new(),
            vacant: Vec::new(),
            open: Open::default(),
            in_flight: 0,
            cache: Cache::default(),
            watch: Watch::default(),
            doubts: Doubts::default(),
        }
    }

    /// The job is wired up. Makes the team at [`WORLD`].
    pub(crate) fn open(&mut self, core: &mut Core) {
        self.processes = Arc::clone(core.membership.processes());
        self.shares_memory = core.connections().neighbourhood().is_some();
        self.team_of(core, (0..self.processes.len() as u32).map(Rank).collect());
    }

    /// The operation of this name, which is made if no message or call has made it yet.
    #[inline(always)]
    fn operation_named(&mut self, name: Name) -> usize {
        if let Some(key) = self.open.get(name) { key } else { self.open_operation(name) }
    }

    #[inline(always)]
    fn open_operation(&mut self, name: Name) -> usize {
        let key = self.vacant_operation();
        self.operations[key].name = name;
        self.open.insert(name, key);
        key
    }

    /// The operation that a message is for, unless that is over.
    #[inline(always)]
    fn operation_for(&mut self, name: Name) -> Option<usize> {
        match self.open.get(name) {
            None if !self.is_over(name) => Some(self.open_operation(name)),
            found => found,
        }
    }

    #[inline(always)]
    fn vacant_operation(&mut self) -> usize {
        self.vacant.pop().unwrap_or_else(|| {
            self.operations.push(Operation::default());
            self.operations.len() - 1
        })
    }

    #[inline]
    fn is_over(&self, name: Name) -> bool {
        let team = self.teams_by_id.get(&name.group).map(|&team| &self.teams[team]);
        // During a retirement, members that have heard its outcome may be counting from 0 again.
        team.is_some_and(|team| team.retirement.is_none() && (name.number.wrapping_sub(team.next) as i32) < 0)
    }
}

impl Addressed for Collectives {
    const ID: HandlerId = HandlerId(2);
}

impl Handler for Collectives {
    fn on_message(&mut self, core: &mut Core, _: Peer, header: &Header, payload: &[u8]) {
        self.deliver(core, &zerocopy::transmute!(*header), payload, None);
    }

    /// No step sends more than a frame, but by rendezvous.
    fn on_long_message(&mut self, core: &mut Core, header: &Header, body: Body, _: &[u8]) {
        if matches!(body, Body::Rendezvous(_)) {
            self.deliver(core, &zerocopy::transmute!(*header), &[], Some(body));
        }
    }

    fn on_control(&mut self, core: &mut Core, control: &Control, data: &[u8]) {
        match Name::of_notice(control.words) {
            (name, notice::FAILED, code) => self.read_failure(core, name, code, data),
            (name, notice::WATCH, _) => self.doubt(core, name),
            (name, notice::INQUIRY, _) => self.read_inquiry(core, name, data),
            _ => self.read_about_retirement(core, control),
        }
    }

    fn on_done(&mut self, core: &mut Core, _: Peer, token: u64, outcome: Outcome) {
        self.take_token(core, token, outcome);
    }

    fn on_alarm(&mut self, core: &mut Core) {
        self.end_the_doomed(core);
        if !self.doubts.unmade.is_empty() {
            self.look_into_doubts(core);
        }
    }

    fn on_departure(&mut self, core: &mut Core, rank: Rank) {
        self.miss(core, rank);
    }

    fn explain(&mut self, _: &mut Core, report: &mut Report) {
        self.explain_operations(report);
    }

    fn describe_wait(&self, topic: Topic) -> Option<String> {
        if let Topic::Collective(key) = topic { self.describe(key) } else { None }
    }
}
