//! What is kept about each rank, and what becomes of it when the rank is lost.

use std::collections::BTreeMap;
use std::time::Duration;

use super::service::{Key, Messages};
use crate::connection::Peer;
use crate::error::error;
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
    /// It or this rank is closing, so only the transfers that have been started go on.
    Leaving,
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

    /// Turns its sends and receives away from the fast paths for good.
    pub(super) fn hold(&mut self) {
        if matches!(self.standing, Standing::Clear | Standing::Held) {
            self.standing = Standing::Leaving;
        }
    }
}

/// The rest, for a rank that has needed a slow path.
#[derive(Default)]
pub(super) struct Pair {
    /// Sends that have yet to go, by their sequence numbers.
    pub queue: BTreeMap<u64, Key>,
    /// Sends that go back to the front of the queue once no ack is awaited.
    pub refused: Vec<Key>,
    pub unacked: usize,
    /// Sends that have yet to end, and those of them whose requests were dropped.
    pub unfinished: usize,
    pub orphans: usize,
    /// The calls that wait for some of its sends to end, without holding their requests.
    pub waiters: usize,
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
    pub loss: Option<Error>,
    pub is_loss_handled: bool,
    /// Whether it is known to have died or been cut off, and not to have left.
    pub has_failed: bool,
    /// Whether it has been told that this node is closing.
    pub has_had_notice: bool,
}

impl Pair {
    /// Whether a send waits because the rank has no room for it.
    pub(super) fn lacks_room(&self) -> bool {
        self.loss.is_none() && (self.squeezed > 0 || !self.queue.is_empty() || !self.refused.is_empty())
    }

    /// Whether this rank waits for the other's program to receive something.
    pub(super) fn is_stuck(&self) -> bool {
        self.lacks_room() || (self.loss.is_none() && self.waiters > 0 && self.unfinished > 0)
    }

    /// Whether a send has yet to reach the rank's match lists.
    pub(super) fn is_held(&self) -> bool {
        self.unacked > 0 || !self.queue.is_empty() || !self.refused.is_empty()
    }
}

impl Messages {
    pub(super) fn pair(&mut self, rank: u32) -> &mut Pair {
        self.pairs.entry(rank).or_default()
    }

    /// Connects to a rank unless that is done, so that its loss is noticed. It fails if the rank is lost.
    pub(super) fn reach(&mut self, portals: &mut Portals<'_>, rank: u32) -> Result<()> {
        let lane = &mut self.lanes[rank as usize];
        if lane.standing == Standing::Unknown {
            let standing = if self.closing.has_begun { Standing::Leaving } else { Standing::Clear };
            (lane.peer, lane.standing) = (portals.resolve(Rank(rank).into())?, standing);
            if !portals.connections().reach(lane.peer)
                && let Some(cause) = portals.connections().failure(lane.peer)
            {
                self.on_rank_lost(portals, rank, &cause);
            }
        }
        self.loss(rank).map_or(Ok(()), Err)
    }

    pub(super) fn loss(&self, rank: u32) -> Option<Error> {
        (self.lanes[rank as usize].standing == Standing::Lost).then(|| self.pairs.get(&rank)?.loss.clone())?
    }

    /// Sends nothing more to a rank that is lost, and returns why. What involves it fails in due course.
    pub(super) fn note_loss(&mut self, portals: &mut Portals<'_>, rank: u32) -> Error {
        self.lanes[rank as usize].standing = Standing::Lost;
        let peer = portals.connections().peer(self.processes[rank as usize]);
        let cause =
            portals.connections().failure(peer).unwrap_or_else(|| error!(PeerFailed, "rank {rank} is lost"));
        self.pair(rank).loss.get_or_insert(cause).clone()
    }

    /// Ends the connection to a rank. Nothing of ours is touched on its behalf afterwards.
    #[cold]
    pub(super) fn break_with(&mut self, portals: &mut Portals<'_>, rank: u32, cause: &str) {
        if let Ok(peer) = portals.resolve(Rank(rank).into()) {
            self.lanes[rank as usize].peer = peer;
            portals.connections().lose(peer, cause);
            self.note_loss(portals, rank);
        }
    }

    /// Fails what involves a lost rank. What awaits a token fails with that.
    #[cold]
    pub(super) fn on_rank_lost(&mut self, portals: &mut Portals<'_>, rank: u32, cause: &Error) {
        self.lanes[rank as usize].standing = Standing::Lost;
        let peer = portals.connections().peer(self.processes[rank as usize]);
        let pair = self.pair(rank);
        let cause = pair.loss.get_or_insert_with(|| cause.clone()).clone();
        // A rank that could not be reached may have left, until the job says that it died.
        let has_failed = portals.connections().has_failed(peer);
        let was_handled = std::mem::replace(&mut pair.is_loss_handled, true);
        if was_handled && (pair.has_failed || !has_failed) {
            return;
        }
        pair.has_failed = has_failed;
        self.fail_sends_to(portals, rank, &cause);
        self.lose_source(portals, rank, &cause, has_failed);
        self.recover_alone(portals);
        self.watch_without(portals, rank);
    }
}
