//! The initiator's side of every transfer.
//!
//! ```text
//! start ──▶ behind a fence ──▶ a message waits for credit ──▶ launched ──▶ over, once its payload has moved
//!                                                                          and any response has come
//! ```
//!
//! An eager message that can go at once and wants no response passes all of that, and leaves no state.

use std::collections::VecDeque;

use super::Address;
use super::completion::{Completion, Fault, Queue};
use super::flow::cost;
use super::service::{Endpoints, outgoing_token};
use super::transfer::{Level, Transfer};
use super::wire::{self, Refusal};
use crate::active::{Body, Outcome, Protocol};
use crate::connection::{Connections, Peer};
use crate::error::error;
use crate::portals::service::Service;
use crate::portals::state::Portals;
use crate::portals::wire::Message;
use crate::{Buffer, Error, Result};

/// The limits beyond which [`Endpoints::has_room_for`] says no.
const MOST_TRANSFERS: usize = 1 << 22;
const MOST_ACCESSES: usize = 4096;
const MOST_COPIED_BYTES: usize = 64 << 20;
const OWN_COPIED_BYTES: usize = 64 << 10;
const MOST_WAITING_COPIES: usize = 64;

pub(super) struct Outgoing {
    pub transfer: Transfer,
    pub peer: Peer,
    pub stage: Stage,
    /// Its payloads that are moving: its own, and the response's.
    pub tokens: u8,
    pub awaits_response: bool,
    /// Whether it went as a header alone.
    pub is_offered: bool,
    /// Whether its payload is the library's copy.
    pub is_owned: bool,
    pub fault: Option<Fault>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    Fenced,
    Starved,
    Launched,
}

#[derive(Default)]
pub(super) struct Route {
    /// The transfers that have passed the fences, and those that have yet to.
    pub unfinished: usize,
    pub fenced: VecDeque<usize>,
}

/// Connects to a peer unless that is done. One that was never there is called again, for it may have started since.
pub(super) fn reach(connections: &mut Connections, peer: Peer) -> Result<()> {
    if connections.reach(peer) {
        return Ok(());
    } else if connections.has_ended(peer) || !connections.has_failed(peer) {
        connections.forgive(connections.id_of(peer));
    }
    if connections.reach(peer) { Ok(()) } else { Err(loss_of(connections, peer)) }
}

pub(super) fn loss_of(connections: &Connections, peer: Peer) -> Error {
    connections.failure(peer).unwrap_or_else(|| error!(PeerFailed, "{} is lost", connections.name_of(peer)))
}

#[inline(always)]
fn completion_of(transfer: &Transfer) -> Completion {
    let length = transfer.payload.len().max(transfer.result.len());
    let tag = if transfer.is_message() { transfer.message.match_bits } else { 0 };
    Completion { length, tag, ..Completion::new(transfer.kind, transfer.endpoint(), transfer.to) }
}

impl Endpoints {
    /// Starts a transfer, unless too many are under way, and says whether it did. Any failure is reported as its end.
    #[inline(always)]
    pub(super) fn start(&mut self, portals: &mut Portals<'_>, transfer: &Transfer) -> bool {
        let peer = self.peer_of(portals, transfer.to);
        let (message, payload, cost) = (transfer.message, &transfer.payload, cost(transfer.payload.len()));
        if transfer.is_message()
            && transfer.level == Level::Buffered
            && !transfer.is_fenced
            && self.fenced == 0
            && let Some(pair) = self.pairs.get_mut(peer.0 as usize)
            && pair.starved.is_empty()
            && pair.credit >= cost
            && portals.core.active.try_send(
                (peer, Self::ID),
                move || message.header(),
                payload.len(),
                #[inline(always)]
                |frame| payload.copy_out(0, frame),
            )
        {
            pair.credit -= cost;
            self.succeed(portals, transfer.notice, completion_of(transfer));
            return true;
        }
        let (payload, result) = (payload.clone(), transfer.result.clone());
        self.start_if_room(portals, peer, Transfer { payload, result, ..*transfer })
    }

    #[inline(never)]
    fn start_if_room(&mut self, portals: &mut Portals<'_>, peer: Peer, transfer: Transfer) -> bool {
        let has_room = self.has_room_for(portals, peer, &transfer);
        if has_room {
            self.enqueue(portals, peer, transfer);
        }
        has_room
    }

    /// Waiting messages that stay in the program's memory cost little, and refusing them could end in a deadlock.
    /// Copies and accesses take memory here or at the target. A peer that receives nothing may use up the room for
    /// copies, so each has a little of its own besides.
    fn has_room_for(&mut self, portals: &Portals<'_>, peer: Peer, transfer: &Transfer) -> bool {
        let (transfers, copied_bytes, pair) = (self.outgoing.len(), self.copied_bytes, self.pair(peer));
        let waiting = pair.starved.len() + portals.core.active.backlog(peer);
        let has_room_to_copy = copied_bytes < MOST_COPIED_BYTES || pair.copied_bytes < OWN_COPIED_BYTES;
        transfers < MOST_TRANSFERS
            && (transfer.is_message() || pair.accesses < MOST_ACCESSES)
            && (!transfer.is_copied() || waiting < MOST_WAITING_COPIES && has_room_to_copy)
    }

    pub(super) fn enqueue(&mut self, portals: &mut Portals<'_>, peer: Peer, transfer: Transfer) {
        if let Err(cause) = reach(portals.connections(), peer) {
            self.announce(portals, peer);
            return self.fail(portals, transfer.notice, completion_of(&transfer), Fault::Other(cause));
        }
        self.pair(peer).accesses += usize::from(!transfer.is_message());
        let route = self.routes.entry((transfer.endpoint(), transfer.to)).or_default();
        let must_wait = !route.fenced.is_empty() || transfer.is_fenced && route.unfinished > 0;
        let (tokens, awaits_response, is_offered, is_owned, fault) = Default::default();
        let stage = Stage::Fenced;
        let key = self.outgoing.insert(Outgoing {
            transfer,
            peer,
            stage,
            tokens,
            awaits_response,
            is_offered,
            is_owned,
            fault,
        });
        if must_wait {
            route.fenced.push_back(key);
            self.fenced += 1;
            self.own(key);
        } else {
            route.unfinished += 1;
            self.go_on(portals, key);
        }
    }

    /// Copies a payload that cannot go now, if its caller was promised that.
    fn own(&mut self, key: usize) {
        let outgoing = &mut self.outgoing[key];
        if outgoing.transfer.is_copied() && !std::mem::replace(&mut outgoing.is_owned, true) {
            outgoing.transfer.payload = outgoing.transfer.payload.snapshot(&[]);
            self.count_copy(key);
        }
    }

    fn count_copy(&mut self, key: usize) {
        let (peer, cost) = (self.outgoing[key].peer, cost(self.outgoing[key].transfer.payload.len()));
        self.copied_bytes += cost;
        self.pair(peer).copied_bytes += cost;
    }

    /// Takes a transfer on that no fence holds.
    fn go_on(&mut self, portals: &mut Portals<'_>, key: usize) {
        let Outgoing { peer, ref transfer, .. } = self.outgoing[key];
        if !transfer.is_message() {
            let protocol = if transfer.is_copied() { Protocol::InOrder } else { Protocol::Fastest };
            return self.launch(portals, key, protocol);
        }
        match self.pair(peer).starved.is_empty().then(|| self.protocol_for(portals, key)).flatten() {
            Some(protocol) => self.launch(portals, key, protocol),
            None => {
                self.pair(peer).starved.push_back(key);
                self.outgoing[key].stage = Stage::Starved;
                self.own(key);
            }
        }
    }

    fn protocol_for(&mut self, portals: &mut Portals<'_>, key: usize) -> Option<Protocol> {
        let Outgoing { peer, transfer, .. } = &self.outgoing[key];
        let read_from = portals.connections().traits(*peer).map(|traits| traits.read_from);
        Self::take_credit(&mut self.pairs[peer.0 as usize], transfer, read_from)
    }

    /// Launches as many of the messages that wait for a peer as may go.
    pub(super) fn feed_starved(&mut self, portals: &mut Portals<'_>, peer: Peer) {
        while portals.connections().failure(peer).is_none()
            && let Some(&key) = self.pair(peer).starved.front()
            && let Some(protocol) = self.protocol_for(portals, key)
        {
            self.pair(peer).starved.pop_front();
            self.launch(portals, key, protocol);
        }
    }

    fn launch(&mut self, portals: &mut Portals<'_>, key: usize, protocol: Protocol) {
        let outgoing = &mut self.outgoing[key];
        let Transfer { message, ref payload, level, .. } = outgoing.transfer;
        outgoing.awaits_response = !outgoing.transfer.is_message() || level != Level::Buffered;
        (outgoing.stage, outgoing.is_offered) = (Stage::Launched, protocol == Protocol::Rendezvous);
        let ticket = if outgoing.awaits_response { key as u32 + 1 } else { 0 };
        let (to, header) = ((outgoing.peer, Self::ID), Message { ticket, ..message }.header());
        let active = &mut portals.core.active;
        if !outgoing.is_offered
            && active.try_send(to, || header, payload.len(), |frame| payload.copy_out(0, frame))
        {
            // Whatever brought it here goes on with the transfers behind it.
            if !outgoing.awaits_response {
                self.retire(portals, key);
            }
            return;
        }
        if outgoing.is_offered {
            self.own(key);
        }
        let outgoing = &mut self.outgoing[key];
        let payload = &outgoing.transfer.payload;
        outgoing.tokens = 1;
        active.send(to, &header, (payload.clone(), protocol), Some(outgoing_token(key)));
        // Frames mostly leave at once, and then need no copy.
        if outgoing.transfer.is_copied() && !std::mem::replace(&mut outgoing.is_owned, true) {
            active.copy_latest(outgoing.peer, outgoing_token(key));
            self.count_copy(key);
        }
    }

    pub(super) fn on_payload_moved(&mut self, portals: &mut Portals<'_>, key: usize, outcome: Outcome) {
        let outgoing = &mut self.outgoing[key];
        let (peer, was_offered) = (outgoing.peer, std::mem::take(&mut outgoing.is_offered));
        outgoing.tokens -= 1;
        match outcome {
            Outcome::Done => {}
            Outcome::Declined(code) => outgoing.refused(Refusal::from_code(code)),
            Outcome::Lost => outgoing.failed(loss_of(portals.connections(), peer)),
        }
        self.retire_if_over(portals, key);
        if was_offered {
            let pair = self.pair(peer);
            pair.offered = pair.offered.saturating_sub(1);
            self.feed_starved(portals, peer);
        }
    }

    /// A response has come with its data, or with the body that brings it.
    pub(super) fn on_response(
        &mut self,
        portals: &mut Portals<'_>,
        peer: Peer,
        message: &Message,
        data: Result<&[u8], Body>,
    ) {
        let (key, length) = (
            (message.ticket as usize).wrapping_sub(1),
            data.as_ref().map_or_else(Body::length, |it| it.len()),
        );
        let is_meant = |it: &&mut Outgoing| {
            it.peer == peer
                && it.awaits_response
                && length == if message.failure == 0 { it.transfer.result.len() } else { 0 }
        };
        let Some(outgoing) = self.outgoing.get_mut(key).filter(is_meant) else {
            return wire::reject(portals.connections(), peer);
        };
        outgoing.awaits_response = false;
        match data {
            _ if message.failure != 0 => outgoing.refused(Refusal::from_code(message.failure.into())),
            Ok(data) => outgoing.transfer.result.copy_in(0, data),
            Err(body) => {
                outgoing.tokens += 1;
                portals.core.active.place(body, outgoing.transfer.result.clone(), outgoing_token(key));
            }
        }
        self.retire_if_over(portals, key);
    }

    pub(super) fn retire_if_over(&mut self, portals: &mut Portals<'_>, key: usize) {
        let outgoing = &self.outgoing[key];
        if outgoing.tokens == 0 && !outgoing.awaits_response {
            self.retire(portals, key);
        }
    }

    /// Ends a transfer that is in no queue and has passed the fences, and lets those go that waited for it.
    pub(super) fn retire(&mut self, portals: &mut Portals<'_>, key: usize) {
        let (ends, peer) = (self.outgoing[key].ends(), self.outgoing[key].peer);
        self.end(portals, key);
        let Some(route) = self.routes.get_mut(&ends) else { return };
        route.unfinished -= 1;
        if route.unfinished == 0 && route.fenced.is_empty() {
            self.routes.remove(&ends);
        } else if route.unfinished == 0 && portals.connections().failure(peer).is_none() {
            self.lift_fences(portals, ends);
        }
    }

    /// Lets transfers go until a fenced one finds an earlier one unfinished.
    fn lift_fences(&mut self, portals: &mut Portals<'_>, ends: (u16, Address)) {
        // This counts as one, so that a transfer which is over at once does not start another such loop.
        self.routes.entry(ends).or_default().unfinished += 1;
        while let Some(route) = self.routes.get_mut(&ends) {
            let is_clear = route.unfinished == 1;
            let Some(key) =
                route.fenced.pop_front_if(|key| is_clear || !self.outgoing[*key].transfer.is_fenced)
            else {
                route.unfinished -= 1;
                if route.unfinished == 0 {
                    self.routes.remove(&ends);
                }
                return;
            };
            (route.unfinished, self.fenced) = (route.unfinished + 1, self.fenced - 1);
            self.go_on(portals, key);
        }
    }

    /// Forgets a transfer, and reports how it ended.
    pub(super) fn end(&mut self, portals: &mut Portals<'_>, key: usize) {
        let Outgoing { transfer, peer, is_owned, fault, .. } = self.outgoing.remove(key);
        let copied = if is_owned { cost(transfer.payload.len()) } else { 0 };
        self.copied_bytes -= copied;
        let pair = self.pair(peer);
        pair.copied_bytes = pair.copied_bytes.saturating_sub(copied);
        pair.accesses = pair.accesses.saturating_sub(usize::from(!transfer.is_message()));
        if let Some(Fault::Other(cause)) = &fault {
            self.announce(portals, peer);
            // Its sender took it for sent, and has closed its endpoint since.
            if is_owned && transfer.notice.queue == Queue::NONE {
                portals.core.note_undelivered(|| cause.clone());
            }
        }
        self.report(portals, transfer.notice, completion_of(&transfer), fault);
    }

    pub(super) fn announce(&self, portals: &mut Portals<'_>, peer: Peer) {
        if self.announces_losses {
            portals.connections().announce_loss(peer);
        }
    }
}

impl Outgoing {
    pub(super) fn ends(&self) -> (u16, Address) {
        (self.transfer.endpoint(), self.transfer.to)
    }

    pub(super) fn failed(&mut self, cause: Error) {
        self.awaits_response = false;
        self.fault.get_or_insert(Fault::Other(cause));
    }

    fn refused(&mut self, refusal: Refusal) {
        let to = self.transfer.to;
        self.failed(match refusal {
            Refusal::Closed | Refusal::Withdrawn => error!(PeerFailed, "the endpoint {to} {refusal}"),
            Refusal::QueueFull => error!(LimitReached, "the endpoint {to} {refusal}"),
            _ => error!(InvalidArgument, "the endpoint {to} {refusal}"),
        });
    }
}

/// Answers a request, if it has a ticket.
#[inline(always)]
pub(super) fn respond(portals: &mut Portals<'_>, peer: Peer, ticket: u32, outcome: Result<&[u8], Refusal>) {
    #[inline(never)]
    fn send(portals: &mut Portals<'_>, peer: Peer, response: Message, data: &[u8]) {
        let (to, header, active) = ((peer, Endpoints::ID), response.header(), &mut portals.core.active);
        if !active.try_send(to, || header, data.len(), |frame| frame.copy_from_slice(data))
            && active.connections.link(peer).is_some()
        {
            active.send(to, &header, (Buffer::empty().snapshot(data), Protocol::InOrder), None);
        }
    }
    if ticket != 0 {
        send(portals, peer, response(ticket, outcome.err()), outcome.unwrap_or_default());
    }
}

pub(super) fn response(ticket: u32, refusal: Option<Refusal>) -> Message {
    let failure = refusal.map_or(0, |refusal| refusal as u8);
    Message { kind: wire::kind::RESPONSE, ticket, failure, ..Message::default() }
}
