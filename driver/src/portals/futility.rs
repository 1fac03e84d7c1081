//! Ending a wait for a count or an event that can no longer come.
//!
//! A Portals wait names no peer. But in a job only its ranks send to a logical interface, and an entry
//! may name the one that it takes. A wait that lingers stays connected to one rank that could still
//! end it, and moves on to the next when that one is gone. So an idle wait costs one connection.
//!
//! Once all are gone, only this rank could end the wait, by a call or by sending to itself. It fails
//! if no other thread [can act](crate::progress::threads). There is no such proof for a future, nor
//! time for one after a death. Those fail, as a wildcard receive does, if they wait for what peers
//! feed, and every other rank is gone.

use std::sync::Arc;
use std::time::Duration;

use super::state::{Portals, State};
use super::table::Id;
use crate::error::error;
use crate::fabric::{Fabric, Peer};
use crate::{Error, ProcessId, Rank};

/// How long a wait lasts before it is looked into, and the time between two looks.
pub(super) const LINGERING: Duration = Duration::from_millis(500);

/// The processes that may send to the node's logical interfaces. It is empty if anyone may.
#[derive(Default)]
pub(super) struct Senders {
    processes: Arc<[ProcessId]>,
    own: usize,
    /// How many of those after our own place, round the ring, are known to be gone.
    passed: usize,
    /// Why one of them is: a death, if there has been any.
    cause: Option<Error>,
    has_death: bool,
}

/// Who could still send.
enum Search {
    Found(Peer),
    AllGone(Error),
}

impl Senders {
    pub(super) fn new(processes: Arc<[ProcessId]>, own: Rank) -> Self {
        Self { processes, own: own.0 as usize, ..Self::default() }
    }

    /// `None` if there never were any others.
    fn search(&mut self, fabric: &mut Fabric) -> Option<Search> {
        while self.passed + 1 < self.processes.len() {
            let rank = (self.own + 1 + self.passed) % self.processes.len();
            let peer = fabric.peer(self.processes[rank]);
            fabric.set_rank(peer, rank as u32);
            let Some(cause) = fabric.watch(peer) else { return Some(Search::Found(peer)) };
            if !self.has_death {
                (self.cause, self.has_death) = (Some(cause), fabric.has_failed(peer));
            }
            self.passed += 1;
        }
        self.cause.clone().map(Search::AllGone)
    }

    pub(super) fn are_all_gone(&mut self, fabric: &mut Fabric) -> bool {
        matches!(self.search(fabric), Some(Search::AllGone(_)))
    }
}

/// What a thread's wait has found out so far.
#[derive(Default)]
pub(super) enum Prospect {
    #[default]
    Unknown,
    /// Nothing says who could send.
    Open,
    /// This peer could.
    Watching(Peer),
    /// No peer could at the last look. A put to itself may have been on its way then, so it takes two
    /// looks with no message between them.
    Doubtful { next_look: Duration, messages: Option<u64> },
}

impl State {
    /// Whether peers' operations are reported to the counter or the queue with this id.
    fn is_fed(&self, id: Id) -> bool {
        self.counters.get(id).is_some_and(|counter| counter.is_fed)
            || self.portals.iter().flatten().any(|portal| portal.events.is_some_and(|queue| queue.0 == id))
    }

    /// The ranks whose operations could reach these counters or queues, unless any could.
    fn named_senders(&self, ids: &[Id]) -> Option<Vec<Rank>> {
        let is_awaited = |id: Option<Id>| id.is_some_and(|id| ids.contains(&id));
        // Any rank can overrun a portal, and any count can fire a trigger.
        let mut portals = self.portals.iter().flatten();
        if portals.any(|portal| portal.has_flow_control && is_awaited(portal.events.map(|it| it.0))) {
            return None;
        }
        let feeding = self.entries.iter().map(|(_, entry)| entry).filter(|entry| {
            is_awaited(entry.counter.map(|it| it.0))
                || is_awaited(entry.events.map(|it| it.0))
                || (entry.counter.is_some() && self.triggers.len() > 0)
        });
        let patterns = feeding.map(|entry| entry.place.pattern);
        patterns.map(|it| (it.mask.source != 0).then_some(Rank(it.value.source as u32))).collect()
    }

    fn has_operations_in_flight(&self) -> bool {
        self.awaited.len() + self.transits.len() > 0
    }
}

fn in_vain(cause: &Error) -> Error {
    error!(PeerFailed, "no rank is left that could end this wait: {cause}")
}

impl Portals<'_> {
    fn search_job(&mut self) -> Option<Search> {
        self.state.kind.is_logical().then(|| self.agenda.senders.search(self.fabric))?
    }

    fn search_senders(&mut self, ids: &[Id]) -> Option<Search> {
        let anyone = self.search_job()?;
        let mut named = self.state.named_senders(ids).unwrap_or_default();
        named.retain(|&rank| Some(rank) != self.state.map.own);
        let mut found = anyone;
        for rank in named {
            let peer = self.resolve(rank.into()).ok()?;
            match self.fabric.watch(peer) {
                Some(cause) => found = Search::AllGone(cause),
                None => return Some(Search::Found(peer)),
            }
        }
        Some(found)
    }

    /// Whether only peers have ever fed these objects, as far as the library can tell.
    fn rely_on_peers(&mut self, ids: &[Id]) -> bool {
        let own = self.fabric.peer(self.fabric.id());
        self.fabric.kind_towards(own).is_none() && ids.iter().all(|&id| self.state.is_fed(id))
    }

    /// Why the calling thread waits in vain for the counters or queues with these ids, if it does.
    pub(super) fn futility(&mut self, ids: &[Id], prospect: &mut Prospect) -> Option<Error> {
        let earlier = match *prospect {
            Prospect::Open => return None,
            Prospect::Watching(peer) if self.fabric.failure(peer).is_none() => return None,
            Prospect::Doubtful { next_look, .. } if self.fabric.now() < next_look => {
                self.set_alarm(next_look);
                return None;
            }
            Prospect::Doubtful { messages, .. } => messages,
            Prospect::Unknown | Prospect::Watching(_) => None,
        };
        let cause = match self.search_senders(ids) {
            Some(Search::AllGone(cause)) => cause,
            Some(Search::Found(peer)) => {
                *prospect = Prospect::Watching(peer);
                return None;
            }
            None => {
                *prospect = Prospect::Open;
                return None;
            }
        };
        let is_alone = self.agenda.senders.are_all_gone(self.fabric);
        let is_over = (is_alone && self.agenda.senders.has_death && self.rely_on_peers(ids))
            || self.is_only_thread_that_can_act()
            || (is_alone && self.is_every_thread_blocked());
        let messages = Some(self.fabric.totals().messages_received)
            .filter(|_| is_over && !self.state.has_operations_in_flight());
        if messages.is_some() && messages == earlier {
            return Some(in_vain(&cause));
        }
        let next_look = self.fabric.now() + LINGERING;
        *prospect = Prospect::Doubtful { next_look, messages };
        self.set_alarm(next_look);
        None
    }

    /// As [`Self::futility`], for a future.
    pub(super) fn futility_of_task(&mut self, id: Id) -> Option<Error> {
        let Search::AllGone(cause) = self.search_job()? else { return None };
        if self.state.has_operations_in_flight() {
            self.set_alarm(self.fabric.now() + LINGERING);
            return None;
        }
        self.rely_on_peers(&[id]).then(|| in_vain(&cause))
    }
}
