//! Who could still send a message, so that a receive or a probe that nobody can satisfy fails.
//!
//! A receive that names its source is connected to it, and so sees it go. A wildcard hears of a death
//! from the job, and learns from a [`Witness`] that all the other members have left. So an idle wildcard opens
//! no connection while any member that it is connected to is there.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustc_hash::FxHashMap;

use super::peers::Standing;
use super::service::{Key, Messages, Operation};
use super::wire::MOST_CONTEXTS;
use super::wire::ReceivePattern;
use crate::error::error;
use crate::inspect::Topic;
use crate::node::Witness;
use crate::portals::state::Portals;
use crate::{Error, Rank, Result};

pub(super) struct Context {
    /// Its members' ranks in the job.
    members: Arc<[Rank]>,
    own_place: usize,
    /// `None` until a wildcard has waited.
    witness: Option<Witness>,
    /// Failures of members that no wildcard has reported yet.
    unreported: VecDeque<Error>,
}

/// The detail of an error that tells a context's wildcards of a member's death. Several may fail with the same one, and
/// any of them may be dropped unseen, so it notes whether one has told the program.
#[derive(Default)]
pub(super) struct Death {
    is_reported: AtomicBool,
}

impl Death {
    /// The program has been given `cause`.
    pub(super) fn note_reported(cause: &Error) {
        if let Some(death) = cause.detail::<Self>() {
            death.is_reported.store(true, Relaxed);
        }
    }

    fn is_unreported(cause: &Error) -> bool {
        cause.detail::<Self>().is_some_and(|death| !death.is_reported.load(Relaxed))
    }
}

impl Messages {
    /// Opens a context, and returns the number by which peers address it here.
    pub(super) fn open_context(&mut self, members: Arc<[Rank]>, own: Rank) -> Result<u32> {
        let id = self.next_context;
        if id == MOST_CONTEXTS {
            return Err(error!(LimitReached, "a rank can make {MOST_CONTEXTS} message contexts in its life"));
        }
        self.next_context += 1;
        let context =
            Context { members, own_place: own.0 as usize, witness: None, unreported: VecDeque::new() };
        self.contexts.insert(id, context);
        Ok(id)
    }

    /// Connects to a rank, and fails if it sends and receives no more messages.
    pub(super) fn check_partner(&mut self, portals: &mut Portals<'_>, rank: u32) -> Result<()> {
        self.closing.check()?;
        self.reach(portals, rank)?;
        if self.lanes[rank as usize].standing == Standing::Leaving { Err(leaving(rank)) } else { Ok(()) }
    }

    /// A rank is closing, and all its messages have come.
    pub(super) fn on_leaving(&mut self, portals: &mut Portals<'_>, rank: u32) {
        if self.reach(portals, rank).is_ok() {
            self.lanes[rank as usize].standing = Standing::Leaving;
            self.lose_source(portals, rank, &leaving(rank), false);
            self.look_round_soon(portals);
        }
    }

    /// Fails the receives from a rank that is gone. If it `has_failed`, so do the wildcards of its contexts.
    pub(super) fn lose_source(
        &mut self,
        portals: &mut Portals<'_>,
        rank: u32,
        cause: &Error,
        has_failed: bool,
    ) {
        for (key, _) in self.posted().into_iter().filter(|(_, pattern)| pattern.source == Some(rank)) {
            self.unpost(portals, key, cause.clone());
        }
        let hit = self.contexts.iter().filter(|(_, it)| has_failed && it.members.contains(&Rank(rank)));
        let deaths = hit.map(|(&id, _)| (id, cause.clone().with_detail(Death::default())));
        self.fail_wildcards(portals, deaths.collect());
    }

    /// A receive has been dropped with a failure. If that is a [`Death`], the program has yet to hear of it.
    pub(super) fn pass_on(&mut self, portals: &mut Portals<'_>, context: u32, cause: Error) {
        if Death::is_unreported(&cause) {
            self.fail_wildcards(portals, FxHashMap::from_iter([(context, cause)]));
        }
    }

    /// Gives each context's death to the wildcards that are posted there, or else keeps it for the next.
    fn fail_wildcards(&mut self, portals: &mut Portals<'_>, deaths: FxHashMap<u32, Error>) {
        let mut untaken = deaths.clone();
        for (key, pattern) in self.posted().into_iter().filter(|(_, pattern)| pattern.source.is_none()) {
            if let Some(cause) = deaths.get(&pattern.context) {
                untaken.remove(&pattern.context);
                self.unpost(portals, key, cause.clone());
            }
        }
        for (id, cause) in untaken {
            self.contexts.entry(id).and_modify(|context| context.unreported.push_back(cause));
        }
        portals.core.mark_ready();
        portals.core.tasks.wake_range(Topic::PROBES);
    }

    /// The receives that wait for a message.
    pub(super) fn posted(&self) -> Vec<(Key, ReceivePattern)> {
        let pattern_of = |(key, operation): (Key, &Operation)| match operation {
            Operation::Posted(posted) => Some((key, posted.pattern)),
            _ => None,
        };
        self.operations.iter().filter_map(pattern_of).collect()
    }

    /// Fails if a wait for a message must not start or go on: its source is gone, or for a
    /// wildcard, a member has failed and no other wildcard has said so.
    pub(super) fn check_sources(&mut self, portals: &mut Portals<'_>, pattern: ReceivePattern) -> Result<()> {
        if let Some(source) = pattern.source {
            return self.check_partner(portals, source);
        }
        self.closing.check()?;
        let Some(context) = self.contexts.get_mut(&pattern.context) else { return Ok(()) };
        std::iter::from_fn(|| context.unreported.pop_front()).find(Death::is_unreported).map_or(Ok(()), Err)
    }

    /// Stays connected to one source of a wildcard that has waited a while. It fails if none is left.
    pub(super) fn watch_sources(&mut self, portals: &mut Portals<'_>, pattern: ReceivePattern) -> Result<()> {
        let Some(context) = self.contexts.get_mut(&pattern.context) else { return Ok(()) };
        let members = Arc::clone(&context.members);
        let new = || Witness::new(portals.core, members.len(), context.own_place, |place| members[place]);
        let mut witness = context.witness.take().unwrap_or_else(new);
        let mut outcome = Ok(());
        while let Some(Err(cause)) =
            witness.place().map(|place| self.check_partner(portals, members[place].0))
        {
            // The last stays the witness, so that a later wildcard finds its cause too.
            if witness.is_last() {
                outcome = Err(error!(PeerFailed, "no rank is left to send a message: {cause}"));
                break;
            }
            witness.pass();
        }
        self.contexts.entry(pattern.context).and_modify(|context| context.witness = Some(witness));
        outcome
    }
}

#[cold]
fn leaving(rank: u32) -> Error {
    error!(PeerFailed, "rank {rank} is gone: it is closing its node")
}
