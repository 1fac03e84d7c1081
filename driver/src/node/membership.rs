//! Which ranks of the job are still there. Every layer reads it here, and hears of a change by
//! [`Handler::on_departure`](super::Handler::on_departure).
//!
//! A rank is *gone* once nothing more will come from it: it has said farewell, or its connection has ended
//! or cannot be made. It has *died* if any rank has seen it end with no farewell. The job's tree spreads that
//! news, so hearing of a death takes no connection to the dead rank. Its last frames may still be on their
//! way then, so a dead rank need not be gone yet.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::Core;
use crate::connection::Peer;
use crate::{Error, ProcessId, Rank};

pub(crate) struct Membership {
    /// Empty until the job is wired up, and for a node with no job.
    processes: Arc<[ProcessId]>,
    own: Rank,
    gone: BTreeMap<Rank, Error>,
    /// In the order in which they were heard of.
    deaths: Vec<(Rank, Error)>,
    /// Ranks whose departures the handlers have yet to hear of.
    pub(super) unannounced: VecDeque<Rank>,
}

impl Default for Membership {
    fn default() -> Self {
        let (processes, gone, deaths, unannounced) = Default::default();
        Self { processes, own: Rank(u32::MAX), gone, deaths, unannounced }
    }
}

impl Membership {
    #[inline(always)]
    pub fn own(&self) -> Rank {
        self.own
    }

    pub fn set_own(&mut self, rank: Rank) {
        self.own = rank;
    }

    pub fn processes(&self) -> &Arc<[ProcessId]> {
        &self.processes
    }

    pub fn set_processes(&mut self, processes: Arc<[ProcessId]>) {
        self.processes = processes;
    }

    pub fn rank_of(&self, id: ProcessId) -> Option<Rank> {
        self.processes.iter().position(|&process| process == id).map(|rank| Rank(rank as u32))
    }

    #[inline(always)]
    pub fn is_whole(&self) -> bool {
        self.gone.is_empty() && self.deaths.is_empty()
    }

    /// Why a rank is gone, if it is.
    #[inline]
    pub fn departure(&self, rank: Rank) -> Option<&Error> {
        self.gone.get(&rank)
    }

    pub fn deaths(&self) -> &[(Rank, Error)] {
        &self.deaths
    }

    pub fn death_of(&self, rank: Rank) -> Option<&Error> {
        self.deaths.iter().find(|(dead, _)| *dead == rank).map(|(_, cause)| cause)
    }

    /// Whether a rank is neither gone nor dead.
    pub fn is_alive(&self, rank: Rank) -> bool {
        self.departure(rank).is_none() && self.death_of(rank).is_none()
    }
}

impl Core {
    /// The peer of a rank, once the job is wired up.
    pub fn peer_of(&mut self, rank: Rank) -> Option<Peer> {
        let peer = self.active.connections.peer(*self.membership.processes.get(rank.0 as usize)?);
        self.connections().set_rank(peer, rank.0);
        Some(peer)
    }

    pub fn note_gone(&mut self, rank: Rank, cause: &Error) {
        if self.membership.departure(rank).is_none() {
            self.membership.gone.insert(rank, cause.clone());
            self.membership.unannounced.push_back(rank);
        }
    }

    /// Records a death, and says whether that is news.
    pub fn note_death(&mut self, rank: Rank, cause: &Error) -> bool {
        let is_news = rank != self.membership.own && self.membership.death_of(rank).is_none();
        let Some(peer) = self.peer_of(rank).filter(|_| is_news) else { return false };
        self.membership.deaths.push((rank, cause.clone()));
        self.membership.unannounced.push_back(rank);
        self.connections().mark_failed(peer, cause);
        true
    }
}

/// Finds out when all the other members of a group have left, with at most one connection.
///
/// Leaving is not spread as a death is, since at the end of a job every rank leaves. So a wait that any member
/// could end watches one *witness*, and moves on round the ring when that one is gone. It starts at a member to
/// which it is connected anyway.
pub(crate) struct Witness {
    size: usize,
    own: usize,
    /// The witness's place, and how many of the others are not known to be gone.
    place: usize,
    left: usize,
}

impl Witness {
    /// `rank_at` gives the rank in the job of each of `size` members, of which this one is at the place `own`.
    pub fn new(core: &Core, size: usize, own: usize, rank_at: impl Fn(usize) -> Rank) -> Self {
        let mut ring = (1..size).map(|step| (own + step) % size);
        let is_connected = |&place: &usize| {
            let id = core.membership.processes.get(rank_at(place).0 as usize);
            id.is_some_and(|&id| core.active.connections.is_connected(id))
        };
        Self { size, own, place: ring.find(is_connected).unwrap_or((own + 1) % size), left: size - 1 }
    }

    /// The witness's place in the group, unless all the others are gone.
    pub fn place(&self) -> Option<usize> {
        (self.left > 0).then_some(self.place)
    }

    pub fn is_last(&self) -> bool {
        self.left == 1
    }

    /// The witness is gone.
    pub fn pass(&mut self) {
        self.left -= 1;
        self.place = (self.place + 1) % self.size;
        if self.place == self.own {
            self.place = (self.place + 1) % self.size;
        }
    }
}
