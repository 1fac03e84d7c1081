//! The messages that no receive had asked for: keeping them, finding them, and letting them go.

use rustc_hash::FxHashMap;

use super::Address;
use super::completion::{Completion, Fault, Kind, Notice};
use super::flow::{MOST_HEADERS, cost};
use super::receiving::{Landing, Receive, envelope};
use super::sending::respond;
use super::service::{Endpoints, MOST_ENDPOINTS, Stage};
use super::wire::{self, Refusal, flag};
use crate::active::{Body, Rendezvous};
use crate::connection::Peer;
use crate::error::error;
use crate::portals::matching::{Key, Unexpected, UnexpectedList};
use crate::portals::state::Portals;
use crate::portals::table::{Id, Table, Tag};
use crate::portals::wire::Message;
use crate::{Buffer, Error, Result};

pub(super) struct Kept {
    pub envelope: Completion,
    pub payload: Payload,
    /// The context under which it has been claimed. It is on no list then.
    pub claimant: Option<u64>,
}

pub(super) enum Payload {
    /// It is here, in the overflow space or else in the share of the peer whose credit is withheld.
    Eager {
        bytes: Vec<u8>,
        withheld_from: Option<Peer>,
    },
    AtSender {
        rendezvous: Rendezvous,
        ticket: u32,
        is_copied: bool,
    },
    /// It was claimed, and then its sender was lost or withdrew it.
    Gone(Error),
}

pub(super) struct Store {
    pub messages: Table<Unexpected<Kept>>,
    /// By endpoint and context.
    claimed: FxHashMap<(u16, u64), Id>,
    /// What is used of the overflow space, and its size.
    pub used: usize,
    pub size: usize,
}

impl Store {
    pub fn new(size: usize) -> Self {
        Self { messages: Table::new(Tag::Internal, 0), claimed: FxHashMap::default(), used: 0, size }
    }
}

/// What becomes of a message that is looked for, and not received.
#[derive(Clone, Copy, PartialEq)]
pub enum Look {
    Peek,
    /// Only a receive of the claimed message, with the same context, can take it.
    Claim,
    Discard,
}

impl Endpoints {
    /// Whether the endpoint that a message is for keeps messages.
    fn keeps(&mut self, message: &Message) -> bool {
        let number = wire::target_of(message);
        number < MOST_ENDPOINTS && matches!(self.endpoint(number).stage, Stage::Unopened | Stage::Open)
    }

    fn list(
        &mut self,
        endpoint: u16,
        is_tagged: bool,
    ) -> (&mut UnexpectedList, &mut Table<Unexpected<Kept>>) {
        let lists = &mut self.endpoints[usize::from(endpoint)].unexpected;
        (&mut lists[usize::from(is_tagged)], &mut self.unexpected.messages)
    }

    fn keep(&mut self, envelope: Completion, payload: Payload) {
        let key = Key { bits: envelope.tag, source: envelope.peer.to_bits() };
        let (list, messages) = self.list(envelope.endpoint, envelope.kind == Kind::TaggedReceive);
        let id = messages.insert(Unexpected::new(key, Kept { envelope, payload, claimant: None }));
        list.push(messages, id);
    }

    #[inline(never)]
    pub(super) fn keep_eager(
        &mut self,
        portals: &mut Portals<'_>,
        peer: Peer,
        message: &Message,
        payload: &[u8],
    ) {
        let (cost, is_kept) = (cost(payload.len()), self.keeps(message));
        let fits = self.unexpected.used + cost <= self.unexpected.size;
        respond(portals, peer, message.ticket, if is_kept { Ok(&[]) } else { Err(Refusal::Closed) });
        if is_kept {
            let source = wire::source_of(portals.connections(), peer, message);
            let eager = Payload::Eager { bytes: payload.to_vec(), withheld_from: (!fits).then_some(peer) };
            self.keep(envelope(message, source, payload.len()), eager);
            self.unexpected.used += if fits { cost } else { 0 };
        }
        if fits || !is_kept { self.repay(portals, peer, cost) } else { self.withhold(portals, peer, cost) }
    }

    pub(super) fn keep_header(
        &mut self,
        portals: &mut Portals<'_>,
        message: &Message,
        rendezvous: Rendezvous,
    ) {
        let peer = rendezvous.peer();
        if !self.keeps(message) {
            return portals.core.active.finish(rendezvous, Refusal::Closed as u32);
        } else if self.pair(peer).headers >= MOST_HEADERS {
            return portals.connections().lose(peer, "it sent more than its share");
        }
        self.pair(peer).headers += 1;
        let envelope =
            envelope(message, wire::source_of(portals.connections(), peer, message), rendezvous.length);
        let is_copied = message.interface & flag::COPIED != 0;
        self.keep(envelope, Payload::AtSender { rendezvous, ticket: message.ticket, is_copied });
        self.tell_of_exit(portals, peer);
    }

    /// The oldest message that a receive matches.
    pub(super) fn find(&mut self, receive: &Receive) -> Option<Id> {
        let (list, messages) = self.list(receive.endpoint, receive.tag.is_some());
        list.find(messages, receive.pattern(), |_| true)
    }

    fn unlist(&mut self, id: Id) {
        let Kept { envelope, claimant, .. } = self.unexpected.messages[id].value;
        match claimant {
            Some(context) => _ = self.unexpected.claimed.remove(&(envelope.endpoint, context)),
            None => {
                let (list, messages) = self.list(envelope.endpoint, envelope.kind == Kind::TaggedReceive);
                list.remove(messages, id);
            }
        }
    }

    /// Takes a message out, and frees its room.
    fn take(&mut self, portals: &mut Portals<'_>, id: Id) -> Kept {
        self.unlist(id);
        let kept = self.unexpected.messages.remove(id).expect("it has just been listed").value;
        match kept.payload {
            Payload::Eager { ref bytes, withheld_from: None } => self.unexpected.used -= cost(bytes.len()),
            Payload::Eager { ref bytes, withheld_from: Some(peer) } => {
                self.stop_withholding(portals, peer, cost(bytes.len()));
            }
            Payload::AtSender { ref rendezvous, .. } => self.pair(rendezvous.peer()).headers -= 1,
            Payload::Gone(_) => {}
        }
        kept
    }

    /// Gives a message to the receive at `key`, whose buffer has `room` left.
    fn hand_over(&mut self, portals: &mut Portals<'_>, kept: Kept, key: Id, room: &Buffer) {
        let part = room.part(0, kept.envelope.length.min(room.len()));
        let landing = Landing::new(key, kept.envelope, &part, 0);
        match kept.payload {
            Payload::Eager { bytes, .. } => {
                part.copy_in(0, &bytes[..part.len()]);
                self.deliver(portals, landing, None);
            }
            Payload::AtSender { rendezvous, ticket, .. } => {
                self.land(portals, Landing { ticket, ..landing }, Body::Rendezvous(rendezvous), part);
            }
            Payload::Gone(cause) => self.deliver(portals, landing, Some(Fault::Other(cause))),
        }
    }

    /// Gives a receive the messages that it matches, and posts it unless they use it up.
    #[inline(never)]
    pub(super) fn receive_unexpected(&mut self, portals: &mut Portals<'_>, receive: Receive) {
        let (key, mut room) = (self.posted.insert(receive.to_posted(None)), receive.buffer.clone());
        while let Some(id) = self.find(&receive) {
            let kept = self.take(portals, id);
            let left = room.len().saturating_sub(kept.envelope.length);
            if receive.min_free == 0 || left < receive.min_free {
                return self.hand_over(portals, kept, key, &room);
            }
            // It has no entry yet, and this keeps it from ending with the message.
            self.posted[key].landing += 1;
            self.hand_over(portals, kept, key, &room);
            self.posted[key].landing -= 1;
            room = room.part(room.len() - left, left);
        }
        let portal = wire::portal(receive.endpoint, receive.tag.is_some());
        let entry = portals.post(portal, receive.pattern(), room, key.get().into());
        if receive.min_free != 0 {
            portals.manage(entry, receive.min_free);
        }
        self.posted[key].entry = Some(entry);
        if let Some(source) = receive.source {
            self.watch(portals, source, key);
        }
    }

    /// Reports the oldest message that a receive matches, or that there is none. Nothing is posted.
    pub(super) fn look(&mut self, portals: &mut Portals<'_>, receive: &Receive, look: Look) -> Result<()> {
        let (notice, claim) =
            (Notice { counters: [None; 2], ..receive.notice }, (receive.endpoint, receive.notice.context));
        if look == Look::Claim && self.unexpected.claimed.contains_key(&claim) {
            return Err(error!(InUse, "a message is claimed under that context already"));
        }
        let Some(id) = self.find(receive) else {
            let death = receive.source.and_then(|source| self.death_of(portals, source));
            let fault = death.map_or(Fault::NoMessage, Fault::Other);
            self.fail(portals, notice, receive.to_posted(None).unmatched(), fault);
            return Ok(());
        };
        self.succeed(portals, notice, self.unexpected.messages[id].value.envelope);
        match look {
            Look::Peek => {}
            Look::Claim => {
                self.unlist(id);
                self.unexpected.messages[id].value.claimant = Some(notice.context);
                self.unexpected.claimed.insert(claim, id);
            }
            Look::Discard => self.discard(portals, id, None),
        }
        Ok(())
    }

    /// A program may look for a peer's message until it comes, so it must hear if that peer dies. One that has closed, or
    /// has yet to start, is no error: the program may only be asking.
    fn death_of(&mut self, portals: &mut Portals<'_>, source: Address) -> Option<Error> {
        let peer = self.peer_of(portals, source);
        let connections = portals.connections();
        let death = connections.watch(peer).filter(|_| connections.has_failed(peer))?;
        self.announce(portals, peer);
        Some(death)
    }

    /// Receives the message that was claimed under the receive's context, or else discards it.
    pub(super) fn receive_claimed(
        &mut self,
        portals: &mut Portals<'_>,
        receive: &Receive,
        discards: bool,
    ) -> Result<()> {
        let claimed = self.unexpected.claimed.get(&(receive.endpoint, receive.notice.context));
        let &id =
            claimed.ok_or_else(|| error!(InvalidArgument, "no message is claimed under that context"))?;
        if discards {
            self.succeed(portals, receive.notice, self.unexpected.messages[id].value.envelope);
            self.discard(portals, id, None);
        } else {
            let (kept, key) = (self.take(portals, id), self.posted.insert(receive.to_posted(None)));
            self.hand_over(portals, kept, key, &receive.buffer);
        }
        Ok(())
    }

    /// Forgets a message. With no refusal, its sender takes it for received.
    pub(super) fn discard(&mut self, portals: &mut Portals<'_>, id: Id, refusal: Option<Refusal>) {
        if let Payload::AtSender { rendezvous, ticket, .. } = self.take(portals, id).payload {
            let peer = rendezvous.peer();
            portals.core.active.finish(rendezvous, refusal.map_or(0, |refusal| refusal as u32));
            if refusal.is_none() {
                respond(portals, peer, ticket, Ok(&[]));
            }
        }
    }

    /// The payload of a message that waits at its sender is not to be had any more.
    pub(super) fn give_up(&mut self, portals: &mut Portals<'_>, id: Id, cause: &Error) {
        let Unexpected { key, value: Kept { envelope, claimant, .. }, .. } = self.unexpected.messages[id];
        self.discard(portals, id, Some(Refusal::Withdrawn));
        if let Some(context) = claimant {
            let gone = Kept { envelope, payload: Payload::Gone(cause.clone()), claimant };
            let id = self.unexpected.messages.insert(Unexpected::new(key, gone));
            self.unexpected.claimed.insert((envelope.endpoint, context), id);
        }
    }

    /// An endpoint of a peer is closing, and wants its memory back.
    pub(super) fn on_withdrawal(&mut self, portals: &mut Portals<'_>, peer: Peer, number: u16) {
        let source = Address::new(portals.connections().id_of(peer), number);
        let is_meant = |it: &Unexpected<Kept>| {
            it.value.envelope.peer == source
                && matches!(it.value.payload, Payload::AtSender { is_copied: false, .. })
        };
        let cause = error!(PeerFailed, "the endpoint {source} closed before its message was received");
        for id in self.unexpected.messages.select(is_meant) {
            self.give_up(portals, id, &cause);
        }
    }
}
