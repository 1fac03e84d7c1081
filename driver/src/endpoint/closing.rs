//! Ending operations early: one is cancelled, an endpoint or the node closes, or a peer is lost.

use std::collections::BTreeSet;

use super::Key;
use super::completion::{Fault, Notice, Queue};
use super::deferred::Deferred;
use super::flow::{Pair, cost};
use super::receiving::Posted;
use super::sending::{Outgoing, Stage as Progress};
use super::service::{Binding, Endpoints, Stage, Transit};
use super::transfer::Level;
use super::unexpected::Payload;
use super::wire::{Refusal, control};
use crate::Error;
use crate::connection::Peer;
use crate::error::error;
use crate::portals::state::Portals;

fn keys<T>(slab: &slab::Slab<T>, is_meant: impl Fn(&T) -> bool) -> Vec<usize> {
    slab.iter().filter(|(_, it)| is_meant(it)).map(|(key, _)| key).collect()
}

impl Endpoints {
    /// Cancels one receive or piece of deferred work that has this context and has not begun, and says whether it did.
    pub(super) fn cancel(&mut self, portals: &mut Portals<'_>, endpoint: u16, context: u64) -> bool {
        let is_meant =
            |it: &Posted| it.entry.is_some() && (it.endpoint, it.notice.context) == (endpoint, context);
        let posted = self.posted.iter().find_map(|(key, it)| is_meant(it).then_some(key));
        if let Some(key) = posted {
            return self.unpost(portals, key, Fault::Cancelled);
        }
        let found = self.deferrals.waiting.iter().find_map(|(&number, deferred)| {
            let (notice, completion) = deferred.work.notice()?;
            ((completion.endpoint, notice.context) == (endpoint, context))
                .then_some((number, notice, completion))
        });
        let Some((number, notice, completion)) = found else { return false };
        self.deferrals.waiting.remove(&number);
        self.fail(portals, notice, completion, Fault::Cancelled);
        true
    }

    /// Starts closing an endpoint. Its receives and its unexpected messages are dropped, and so are its messages that
    /// wait in the program's memory. Those that were copied go on, for their senders took them for sent.
    pub(super) fn close(&mut self, portals: &mut Portals<'_>, number: u16) {
        let endpoint = self.endpoint(number);
        (endpoint.stage, endpoint.binding) = (Stage::Closing, Binding::NONE);
        self.take_deferred(|it: &Deferred| it.work.notice().is_some_and(|(_, it)| it.endpoint == number));
        for key in self.posted.select(|it| it.endpoint == number) {
            self.posted[key].notice = last_notice(self.posted[key].notice);
            self.unpost(portals, key, closed());
        }
        for id in self.unexpected.messages.select(|it| it.value.envelope.endpoint == number) {
            self.discard(portals, id, Some(Refusal::Closed));
        }
        let transfers = keys(&self.outgoing, |it| it.transfer.endpoint() == number);
        for &key in &transfers {
            self.outgoing[key].transfer.notice = last_notice(self.outgoing[key].transfer.notice);
        }
        self.drop_unlaunched(portals, |it| it.transfer.endpoint() == number && it.borrows(), &closed());
        let offered =
            self.outgoing.iter().filter(|(_, it)| it.transfer.endpoint() == number && it.is_offered);
        for peer in BTreeSet::from_iter(offered.map(|(_, it)| it.peer.0)) {
            portals.send_control(Peer(peer), [control::WITHDRAW, number.into(), 0], &[]);
        }
    }

    /// The peers whose transfers keep a closing endpoint from letting go of the program's memory.
    pub(super) fn holders_of_endpoint(&self, portals: &mut Portals<'_>, number: u16) -> Vec<Peer> {
        let sends = self.outgoing.iter().filter(|(_, it)| it.transfer.endpoint() == number && it.borrows());
        let landings = self.transits.iter().filter_map(|(_, transit)| match transit {
            Transit::Landing(it) if it.completion.endpoint == number => Some(it.completion.peer.node()),
            _ => None,
        });
        sends.map(|(_, it)| it.peer).chain(landings.map(|node| portals.connections().peer(node))).collect()
    }

    /// The same for memory that is being withdrawn.
    pub(super) fn holders_of_region(&self, key: Key) -> Vec<Peer> {
        if self.regions.get(&key).is_none_or(|region| region.busy == 0) {
            return Vec::new();
        }
        let holder = |(_, transit): (usize, &Transit)| match transit {
            Transit::Serving(it) if it.message.match_bits == key.0 => Some(it.peer),
            _ => None,
        };
        self.transits.iter().filter_map(holder).collect()
    }

    /// The node is closing. It says whether nothing is left to wait for.
    pub(super) fn close_all(&mut self, portals: &mut Portals<'_>) -> bool {
        if !std::mem::replace(&mut self.is_winding_down, true) {
            (0..self.endpoints.len() as u16).for_each(|number| self.close(portals, number));
        }
        self.outgoing.is_empty() && self.transits.is_empty()
    }

    /// The process is exiting, and this says whether it may: a send whose payload was copied is over for the program,
    /// but the copy may still wait here for its receive. The endpoints stay open for the hooks that run later. So that
    /// two processes do not wait for each other, each tells the peers whose messages it has left unreceived.
    pub(super) fn prepare_to_exit(&mut self, portals: &mut Portals<'_>) -> bool {
        self.is_exiting = true;
        (0..self.pairs.len() as u32).for_each(|index| self.tell_of_exit(portals, Peer(index)));
        let is_owed = |it: &Outgoing| {
            let is_here = it.is_owned && (it.stage != Progress::Launched || it.is_offered);
            is_here && it.transfer.level == Level::Buffered && !self.pairs[it.peer.0 as usize].is_exiting
        };
        !self.outgoing.iter().any(|(_, it)| is_owed(it))
    }

    pub(super) fn tell_of_exit(&mut self, portals: &mut Portals<'_>, peer: Peer) {
        let (is_exiting, pair) = (self.is_exiting, self.pair(peer));
        if is_exiting && pair.headers > 0 && !std::mem::replace(&mut pair.knows_of_exit, true) {
            portals.send_control(peer, [control::EXITING, 0, 0], &[]);
        }
    }

    /// Ends the transfers that `is_meant` and that still wait behind a fence or for credit.
    fn drop_unlaunched(
        &mut self,
        portals: &mut Portals<'_>,
        is_meant: impl Fn(&Outgoing) -> bool,
        fault: &Fault,
    ) {
        let (mut fenced, mut starved, mut fed) = (Vec::new(), Vec::new(), Vec::new());
        let take = |list: &mut Vec<usize>, key: usize| {
            let is_taken = is_meant(&self.outgoing[key]);
            list.extend(is_taken.then_some(key));
            !is_taken
        };
        self.routes.retain(|_, route| {
            route.fenced.retain(|&key| take(&mut fenced, key));
            route.unfinished > 0 || !route.fenced.is_empty()
        });
        for (peer, pair) in self.pairs.iter_mut().enumerate() {
            pair.starved.retain(|&key| take(&mut starved, key));
            fed.extend((!pair.starved.is_empty()).then_some(Peer(peer as u32)));
        }
        self.fenced -= fenced.len();
        for key in starved.into_iter().chain(fenced) {
            self.outgoing[key].fault = Some(fault.clone());
            if self.outgoing[key].stage == Progress::Fenced {
                self.end(portals, key)
            } else {
                self.retire(portals, key)
            }
        }
        fed.into_iter().for_each(|peer| self.feed_starved(portals, peer));
    }

    /// Fails all that involves a lost peer, and keeps no trace of its number. Its eager messages can still be received.
    #[cold]
    pub(super) fn forget_peer(&mut self, portals: &mut Portals<'_>, peer: Peer, cause: &Error) {
        let (node, fault) = (portals.connections().id_of(peer), Fault::Other(cause.clone()));
        if !self.outgoing.is_empty() {
            self.drop_unlaunched(portals, |it| it.peer == peer, &fault);
        }
        for key in keys(&self.outgoing, |it| it.peer == peer) {
            self.outgoing[key].failed(cause.clone());
            self.retire_if_over(portals, key);
        }
        for id in self.unexpected.messages.select(|it| it.value.envelope.peer.node() == node) {
            match &mut self.unexpected.messages[id].value.payload {
                Payload::Eager { bytes, withheld_from } => {
                    self.unexpected.used += withheld_from.take().map_or(0, |_| cost(bytes.len()));
                }
                Payload::AtSender { .. } => self.give_up(portals, id, cause),
                Payload::Gone(_) => {}
            }
        }
        for key in self.posted.select(|it| it.source.is_some_and(|source| source.node() == node)) {
            if self.unpost(portals, key, fault.clone()) {
                self.announce(portals, peer);
            }
        }
        self.latest = None;
        if let Some(pair) = self.pairs.get_mut(peer.0 as usize) {
            *pair = Pair::default();
        }
    }
}

/// A closed endpoint's queues and counters hear nothing more, but a request must end.
fn last_notice(notice: Notice) -> Notice {
    if notice.queue == Queue::REQUESTS { notice } else { Notice::NONE }
}

fn closed() -> Fault {
    Fault::Other(error!(Closed, "the endpoint has been closed"))
}

impl Outgoing {
    /// Whether it may yet touch the program's memory.
    fn borrows(&self) -> bool {
        let needs_payload = !self.is_owned && (self.stage != Progress::Launched || self.tokens > 0);
        needs_payload || !self.transfer.result.is_empty()
    }
}
