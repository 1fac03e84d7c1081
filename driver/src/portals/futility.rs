//! Ending a wait for a count or an event that can no longer come.
//!
//! A Portals wait names no peer. But in a job only its ranks send to a logical interface, and an entry
//! may name the one that it takes. A wait that lingers stays connected to one rank that could still
//! end it, and moves on to the next when that one is gone. So an idle wait costs one connection.
//!
//! Once all are gone, only this rank could end the wait, by a call or by sending to itself. It fails
//! if no other thread [can act](crate::node::progress::threads). There is no such proof for a future, nor
//! time for one after a death. Those fail, as a wildcard receive does, if they wait for what peers
//! feed, and every other rank is gone.

use std::time::Duration;

use super::state::{Portals, State};
use super::table::Id;
use crate::connection::Peer;
use crate::error::error;
use crate::node::{Core, Witness};
use crate::{Error, Rank};

/// How long a wait lasts before it is looked into, and the time between two looks.
pub(super) const LINGERING: Duration = Duration::from_millis(500);

/// What is known of the ranks that may send to a logical interface.
#[derive(Default)]
pub(super) struct Senders {
    witness: Option<Witness>,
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
    /// `None` if there never were any others, or there is no job.
    fn search(&mut self, core: &mut Core) -> Option<Search> {
        let (size, own) = (core.membership.processes().len(), core.membership.own().0 as usize);
        let new = || (size > 1).then(|| Witness::new(core, size, own, |place| Rank(place as u32)));
        self.witness = self.witness.take().or_else(new);
        let witness = self.witness.as_mut()?;
        while let Some(peer) = witness.place().and_then(|place| core.peer_of(Rank(place as u32))) {
            let Some(cause) = core.connections().watch(peer) else { return Some(Search::Found(peer)) };
            if !self.has_death {
                (self.cause, self.has_death) = (Some(cause), core.connections().has_failed(peer));
            }
            witness.pass();
        }
        self.cause.clone().map(Search::AllGone)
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
        self.state.kind.is_logical().then(|| self.state.senders.search(self.core))?
    }

    /// Whether a wait has looked for a sender, and all are gone.
    pub(super) fn has_lost_all_senders(&mut self) -> bool {
        self.state.senders.witness.is_some() && matches!(self.search_job(), Some(Search::AllGone(_)))
    }

    fn search_senders(&mut self, ids: &[Id]) -> Option<Search> {
        let anyone = self.search_job()?;
        let mut named = self.state.named_senders(ids).unwrap_or_default();
        named.retain(|&rank| rank != self.state.map.own);
        let mut found = anyone;
        for rank in named {
            let peer = self.resolve(rank.into()).ok()?;
            match self.core.connections().watch(peer) {
                Some(cause) => found = Search::AllGone(cause),
                None => return Some(Search::Found(peer)),
            }
        }
        Some(found)
    }

    /// Whether only peers have ever fed these objects, as far as the library can tell.
    fn rely_on_peers(&mut self, ids: &[Id]) -> bool {
        let own = self.core.active.connections.id();
        let own = self.connections().peer(own);
        self.core.connections().kind_towards(own).is_none() && ids.iter().all(|&id| self.state.is_fed(id))
    }

    /// Why the calling thread waits in vain for the counters or queues with these ids, if it does.
    pub(super) fn futility(&mut self, ids: &[Id], prospect: &mut Prospect) -> Option<Error> {
        let earlier = match *prospect {
            Prospect::Open => return None,
            Prospect::Watching(peer) if self.core.connections().failure(peer).is_none() => return None,
            Prospect::Doubtful { next_look, .. } if self.core.now() < next_look => {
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
        let is_alone = self.has_lost_all_senders();
        let is_over = (is_alone && self.state.senders.has_death && self.rely_on_peers(ids))
            || self.core.is_only_thread_that_can_act()
            || (is_alone && self.core.is_every_thread_blocked());
        let messages = Some(self.core.active.totals.messages_received)
            .filter(|_| is_over && !self.state.has_operations_in_flight());
        if messages.is_some() && messages == earlier {
            return Some(in_vain(&cause));
        }
        let next_look = self.core.now() + LINGERING;
        *prospect = Prospect::Doubtful { next_look, messages };
        self.set_alarm(next_look);
        None
    }

    /// As [`Self::futility`], for a future.
    pub(super) fn futility_of_task(&mut self, id: Id) -> Option<Error> {
        let Search::AllGone(cause) = self.search_job()? else { return None };
        if self.state.has_operations_in_flight() {
            self.set_alarm(self.core.now() + LINGERING);
            return None;
        }
        self.rely_on_peers(&[id]).then(|| in_vain(&cause))
    }
}
