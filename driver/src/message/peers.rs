//! What is kept about each rank and each context, and what becomes of it when a rank is lost.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::service::{Key, Messages, Operation};
use super::wire::{self, MOST_CONTEXTS};
use crate::error::error;
use crate::fabric::Peer;
use crate::portals::EntryHandle;
use crate::portals::direct::Wish;
use crate::portals::state::Portals;
use crate::{Error, Rank, Result};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Standing {
    /// Nothing has involved the rank yet.
    Unknown,
    /// A new message to it would overtake none.
    Clear,
    /// Messages to it wait, or may yet be refused.
    Held,
    Lost,
}

/// What the fast paths need to know of a rank.
#[derive(Clone, Copy)]
pub(super) struct Lane {
    pub standing: Standing,
    /// It means nothing while the rank is unknown.
    pub peer: Peer,
    /// What is left of our share of its overflow space.
    pub credit: u32,
    /// What it has free again of its share of ours, and does not know.
    pub owed: u32,
}

impl Lane {
    pub(super) fn new(share: usize) -> Self {
        Self { standing: Standing::Unknown, peer: Peer(0), credit: share as u32, owed: 0 }
    }
}

/// The rest, for a rank that has needed a slow path.
#[derive(Default)]
pub(super) struct Pair {
    /// Sends that have yet to go, in order.
    pub queue: VecDeque<Key>,
    /// Sends that go back to the front of the queue once no ack is awaited.
    pub refused: Vec<Key>,
    pub unacked: usize,
    /// Whether the rank has refused a send, and has accepted none since.
    pub is_barred: bool,
    /// Whether it is listed for a send slot.
    pub wants_slot: bool,
    /// Headers sent beyond our share, and not yet matched.
    pub beyond_share: usize,
    /// Those of them whose sends would be over by now, had there been room.
    pub squeezed: usize,
    /// When the pair was first seen to stand still for want of room.
    pub still_since: Option<Duration>,
    /// Receives with fragments yet to be asked for, in order.
    pub pulls: VecDeque<Key>,
    pub gets: usize,
    pub bytes_asked: usize,
    /// Entries that were in use when their sends were given up.
    pub abandoned: Vec<EntryHandle>,
    pub loss: Option<Error>,
    pub is_mourned: bool,
    /// Whether it is known to have died or been cut off, and not to have left.
    pub has_failed: bool,
}

impl Pair {
    /// Whether a send waits because the rank has no room for it.
    pub(super) fn lacks_room(&self) -> bool {
        self.loss.is_none() && (self.squeezed > 0 || !self.queue.is_empty() || !self.refused.is_empty())
    }
}

pub(super) struct Context {
    /// Its members' ranks in the job.
    pub members: Arc<[Rank]>,
    /// How many of the others are lost.
    lost: usize,
    /// Failures of members that no wildcard has reported yet.
    unreported: VecDeque<Error>,
    is_watched: bool,
}

impl Messages {
    /// Opens a context, and returns the number by which peers address it here.
    pub(super) fn open_context(&mut self, members: Arc<[Rank]>) -> Result<u32> {
        let id = self.next_context;
        if id == MOST_CONTEXTS {
            return Err(error!(LimitReached, "a rank can make {MOST_CONTEXTS} message contexts in its life"));
        }
        self.next_context += 1;
        self.contexts
            .insert(id, Context { members, lost: 0, unreported: VecDeque::new(), is_watched: false });
        Ok(id)
    }

    pub(super) fn pair(&mut self, rank: u32) -> &mut Pair {
        self.pairs.entry(rank).or_default()
    }

    /// Connects to a rank unless that is done, so that its loss is noticed. It fails if the rank is lost.
    pub(super) fn reach(&mut self, portals: &mut Portals<'_>, rank: u32) -> Result<()> {
        let lane = &mut self.lanes[rank as usize];
        if lane.standing == Standing::Unknown {
            (lane.peer, lane.standing) = (portals.resolve(Rank(rank).into())?, Standing::Clear);
            if !portals.fabric.reach(lane.peer)
                && let Some(cause) = portals.fabric.failure(lane.peer)
            {
                self.mourn(portals, rank, &cause);
            }
        }
        self.loss(rank).map_or(Ok(()), Err)
    }

    pub(super) fn loss(&self, rank: u32) -> Option<Error> {
        (self.lanes[rank as usize].standing == Standing::Lost).then(|| self.pairs.get(&rank)?.loss.clone())?
    }

    /// Sends nothing more to a rank that the fabric has lost, and returns why. It is mourned in due course.
    pub(super) fn note_loss(&mut self, portals: &mut Portals<'_>, rank: u32) -> Error {
        let lane = &mut self.lanes[rank as usize];
        lane.standing = Standing::Lost;
        let cause =
            portals.fabric.failure(lane.peer).unwrap_or_else(|| error!(PeerFailed, "rank {rank} is lost"));
        self.pair(rank).loss.get_or_insert(cause).clone()
    }

    /// Ends the connection to a rank. Nothing of ours is touched on its behalf afterwards.
    #[cold]
    pub(super) fn break_with(&mut self, portals: &mut Portals<'_>, rank: u32, cause: &str) {
        if let Ok(peer) = portals.resolve(Rank(rank).into()) {
            self.lanes[rank as usize].peer = peer;
            portals.fabric.lose(peer, cause);
            self.note_loss(portals, rank);
        }
    }

    /// Fails what involves a lost rank. What awaits an ack or a reply fails with that.
    #[cold]
    pub(super) fn mourn(&mut self, portals: &mut Portals<'_>, rank: u32, cause: &Error) {
        self.lanes[rank as usize].standing = Standing::Lost;
        let peer = portals.fabric.peer(self.processes[rank as usize]);
        let pair = self.pair(rank);
        let cause = pair.loss.get_or_insert_with(|| cause.clone()).clone();
        pair.abandoned.retain(|&entry| portals.unlink(entry).is_err());
        // A rank that could not be reached may have left, until the job says that it died.
        let has_failed = portals.fabric.has_failed(peer);
        let was_mourned = std::mem::replace(&mut pair.is_mourned, true);
        if was_mourned && (pair.has_failed || !has_failed) {
            return;
        }
        pair.has_failed = has_failed;
        for context in self.contexts.values_mut().filter(|context| context.members.contains(&Rank(rank))) {
            context.lost += usize::from(!was_mourned);
            context.unreported.extend(has_failed.then(|| cause.clone()));
        }
        self.fail_sends_to(portals, rank, &cause);
        self.fail_pulls_from(portals, rank, &cause);

        let mut told = Vec::new();
        for (key, wish) in self.posted() {
            let context = wire::context_of(wish.bits);
            let is_member = || self.contexts.get(&context).is_some_and(|it| it.members.contains(&Rank(rank)));
            if wish.source.map_or_else(|| has_failed && is_member(), |source| source == rank) {
                told.extend(wish.source.is_none().then_some(context));
                self.unpost(portals, key, cause.clone());
            }
        }
        self.contexts
            .iter_mut()
            .filter(|(id, _)| told.contains(id))
            .for_each(|(_, it)| _ = it.unreported.pop_back());
        self.recover_alone(portals);
        self.watch_without(portals, rank);
    }

    /// The receives that wait for a message.
    pub(super) fn posted(&self) -> Vec<(Key, Wish)> {
        let wish_of = |(key, operation): (Key, &Operation)| match operation {
            Operation::Posted(posted) => Some((key, posted.wish)),
            _ => None,
        };
        self.operations.iter().filter_map(wish_of).collect()
    }

    /// Fails if a wait for a message must not start or go on: its source is lost, or for a
    /// wildcard, a member has failed and no other wildcard has said so.
    pub(super) fn check_sources(&mut self, portals: &mut Portals<'_>, wish: Wish) -> Result<()> {
        match wish.source {
            Some(source) => self.reach(portals, source),
            None => {
                let context = self.contexts.get_mut(&wire::context_of(wish.bits));
                context.and_then(|context| context.unreported.pop_front()).map_or(Ok(()), Err)
            }
        }
    }

    /// Connects to every source of a wildcard that has waited a while. It fails if none is left.
    pub(super) fn watch_sources(&mut self, portals: &mut Portals<'_>, wish: Wish) -> Result<()> {
        let Some(context) = self.contexts.get_mut(&wire::context_of(wish.bits)) else { return Ok(()) };
        let (members, lost, own) = (Arc::clone(&context.members), context.lost, self.rank);
        let mut others = members.iter().map(|member| member.0).filter(|&member| member != own);
        if !std::mem::replace(&mut context.is_watched, true) {
            others.clone().for_each(|member| drop(self.reach(portals, member)));
        }
        if lost + 1 >= members.len()
            && let Some(cause) = others.find_map(|member| self.loss(member))
        {
            return Err(error!(PeerFailed, "no rank is left to send a message: {cause}"));
        }
        Ok(())
    }
}
