//! Receiving: posting, and what follows a match.
//!
//! Each endpoint has two portals, for the messages with a tag and for those with none. A receive is an entry on one of
//! them, and a message takes the same [admission](crate::portals::admission) as a put. One that finds no entry becomes
//! [unexpected](super::unexpected).

use super::Address;
use super::completion::{Completion, Fault, Kind, Marks, Notice};
use super::flow::{LONGEST_EAGER, cost};
use super::sending::{loss_of, reach, respond};
use super::service::{Endpoints, Transit};
use super::wire::{self, flag};
use crate::active::{Body, Outcome};
use crate::connection::Peer;
use crate::hint::likely;
use crate::portals::EntryHandle;
use crate::portals::admission::Arrival;
use crate::portals::matching::{Key, Pattern};
use crate::portals::state::Portals;
use crate::portals::table::Id;
use crate::portals::wire::Message;
use crate::{Buffer, Result};

pub struct Receive {
    pub endpoint: u16,
    /// `None` is a wildcard.
    pub source: Option<Address>,
    /// The tag and its bits that are not compared, or `None` for a message with no tag.
    pub tag: Option<(u64, u64)>,
    pub buffer: Buffer,
    /// Unless it is 0, the buffer takes one message behind another, until less room than this is left.
    pub min_free: usize,
    pub notice: Notice,
}

impl Receive {
    #[inline(always)]
    pub(super) fn pattern(&self) -> Pattern {
        let (source, source_mask) = self.source.map_or((0, 0), |source| (source.to_bits(), u64::MAX));
        let (bits, ignored) = self.tag.unwrap_or((0, u64::MAX));
        Pattern::new(Key { bits, source }, Key { bits: !ignored, source: source_mask })
    }

    #[inline(always)]
    pub(super) fn to_posted(&self, entry: Option<EntryHandle>) -> Posted {
        let &Self { endpoint, source, tag, notice, .. } = self;
        Posted {
            entry,
            notice,
            source,
            tag,
            endpoint,
            takes_many: self.min_free != 0,
            landing: 0,
            fault: None,
        }
    }
}

/// A receive that has yet to end.
pub(super) struct Posted {
    /// `None` once it matches nothing more.
    pub entry: Option<EntryHandle>,
    pub notice: Notice,
    pub source: Option<Address>,
    pub tag: Option<(u64, u64)>,
    pub endpoint: u16,
    pub takes_many: bool,
    /// Its messages whose payloads are moving.
    pub landing: u32,
    /// Why it was ended while some were. The program hears once its buffer is free.
    pub fault: Option<Box<Fault>>,
}

impl Posted {
    /// Its completion if no message comes.
    pub(super) fn unmatched(&self) -> Completion {
        let kind = if self.tag.is_some() { Kind::TaggedReceive } else { Kind::Receive };
        let source = self.source.unwrap_or(Address::from_bits(0));
        Completion { tag: self.tag.map_or(0, |(tag, _)| tag), ..Completion::new(kind, self.endpoint, source) }
    }
}

/// The receive that an entry's context names.
#[inline(always)]
fn key_in(context: u64) -> Id {
    Id::new(context as u32).expect("no id is 0")
}

/// A message that has been matched.
pub(super) struct Landing {
    pub receive: Id,
    pub completion: Completion,
    /// Its bytes that do not fit.
    pub excess: usize,
    pub ticket: u32,
}

/// What a message's header says of it.
#[inline(always)]
pub(super) fn envelope(message: &Message, source: Address, length: usize) -> Completion {
    let kind = if wire::is_tagged(message) { Kind::TaggedReceive } else { Kind::Receive };
    let completion = Completion::new(kind, wire::target_of(message), source);
    Completion { length, tag: message.match_bits, data: message.data, ..completion }
        .marked(Marks::HAS_DATA, message.interface & flag::HAS_DATA != 0)
}

impl Landing {
    /// `part` is where the message of this `envelope` lands.
    #[inline(always)]
    pub(super) fn new(receive: Id, envelope: Completion, part: &Buffer, ticket: u32) -> Self {
        let completion = Completion { length: part.len(), start: part.address_of(0), ..envelope };
        Self { receive, completion, excess: envelope.length - part.len(), ticket }
    }
}

impl Endpoints {
    /// Takes the oldest unexpected message that matches, or else posts the receive.
    #[inline(always)]
    pub(super) fn receive(&mut self, portals: &mut Portals<'_>, receive: Receive) -> Result<()> {
        portals.check_room_to_post()?;
        let list =
            &self.endpoints[usize::from(receive.endpoint)].unexpected[usize::from(receive.tag.is_some())];
        if !list.is_empty() || receive.min_free != 0 {
            self.receive_unexpected(portals, Receive { ..receive });
            return Ok(());
        }
        let place = self.posted.vacancy();
        let (source, posted) = (receive.source, receive.to_posted(None));
        let portal = wire::portal(receive.endpoint, receive.tag.is_some());
        let entry = portals.post(portal, receive.pattern(), receive.buffer, place.id().get().into());
        let key = place.fill(Posted { entry: Some(entry), ..posted });
        if let Some(source) = source {
            self.watch(portals, source, key);
        }
        Ok(())
    }

    /// A receive that names its source must end if that is lost, which only a connection shows.
    #[inline(always)]
    pub(super) fn watch(&mut self, portals: &mut Portals<'_>, source: Address, key: Id) {
        let peer = self.peer_of(portals, source);
        if portals.connections().link(peer).is_none() {
            self.watch_unconnected(portals, peer, key);
        }
    }

    #[cold]
    fn watch_unconnected(&mut self, portals: &mut Portals<'_>, peer: Peer, key: Id) {
        if let Err(cause) = reach(portals.connections(), peer) {
            self.announce(portals, peer);
            self.unpost(portals, key, Fault::Other(cause));
        }
    }

    /// Ends a receive with `fault`, if it still waits for a message, and says whether it did.
    pub(super) fn unpost(&mut self, portals: &mut Portals<'_>, key: Id, fault: Fault) -> bool {
        let posted = &mut self.posted[key];
        let Some(entry) = posted.entry.take() else { return false };
        portals.unlink(entry).expect("a posted entry is never busy");
        if posted.landing > 0 {
            posted.fault = Some(Box::new(fault));
        } else {
            self.fail_posted(portals, key, fault);
        }
        true
    }

    #[cold]
    fn fail_posted(&mut self, portals: &mut Portals<'_>, key: Id, fault: Fault) {
        let posted = self.posted.remove(key).expect("a receive ends once");
        self.fail(
            portals,
            posted.notice,
            posted.unmatched().marked(Marks::RELEASES, posted.takes_many),
            fault,
        );
    }

    /// Finds the receive for a message of `length` bytes, and copies `payload` there. It also returns the message's
    /// part of the receive's buffer.
    #[inline(always)]
    fn admit(
        &mut self,
        portals: &mut Portals<'_>,
        (peer, message): (Peer, &Message),
        length: usize,
        payload: &[u8],
    ) -> Option<(Landing, Buffer)> {
        let source = wire::source_of(portals.connections(), peer, message);
        let key = Key { bits: message.match_bits, source: source.to_bits() };
        let (admitted, _) = portals
            .admit(
                (Arrival::put(peer, message, length), key),
                #[inline(always)]
                |buffer, offset| {
                    buffer.copy_in_truncated(offset, payload);
                    length.min(buffer.len().saturating_sub(offset))
                },
            )
            .ok()?;
        let (receive, part, is_spent) = portals.take_posted_part(admitted);
        let receive = key_in(receive);
        if is_spent {
            self.posted[receive].entry = None;
        }
        Some((Landing::new(receive, envelope(message, source, length), &part, message.ticket), part))
    }

    /// A message has come with its payload. This is the path of every short one.
    #[inline(always)]
    pub(super) fn on_eager(
        &mut self,
        portals: &mut Portals<'_>,
        peer: Peer,
        message: &Message,
        payload: &[u8],
    ) {
        let source = wire::source_of(portals.connections(), peer, message);
        let key = Key { bits: message.match_bits, source: source.to_bits() };
        let Some((admitted, _)) = portals.admit_at_head(
            (Arrival::put(peer, message, payload.len()), key),
            #[inline(always)]
            |buffer, _| buffer.copy_in_truncated(0, payload),
        ) else {
            return self.on_other_eager(&mut portals.reborrow(), peer, message, payload);
        };
        let receive = key_in(portals.end_posted(admitted));
        // The order of these two is free, and this one leaves less to keep across their calls.
        self.answer_eager(portals, peer, message, payload);
        if likely(admitted.length == payload.len()) {
            let notice = self.posted[receive].notice;
            // Such an entry takes one message, so no other has left a fault there.
            self.posted.remove_for(receive, std::mem::forget);
            self.succeed(portals, notice, envelope(message, source, payload.len()));
        } else {
            let excess = payload.len() - admitted.length;
            self.truncate(&mut portals.reborrow(), receive, (message, source), (admitted.length, excess));
        }
    }

    #[cold]
    fn truncate(
        &mut self,
        portals: &mut Portals<'_>,
        receive: Id,
        (message, source): (&Message, Address),
        (length, excess): (usize, usize),
    ) {
        self.posted[receive].entry = None;
        let completion = envelope(message, source, length);
        self.deliver(portals, Landing { receive, completion, excess, ticket: message.ticket }, None);
    }

    /// The same for one that the oldest receive does not take.
    #[inline(never)]
    pub(super) fn on_other_eager(
        &mut self,
        portals: &mut Portals<'_>,
        peer: Peer,
        message: &Message,
        payload: &[u8],
    ) {
        let Some((landing, _)) = self.admit(portals, (peer, message), payload.len(), payload) else {
            return self.keep_eager(portals, peer, message, payload);
        };
        self.deliver(portals, landing, None);
        self.answer_eager(portals, peer, message, payload);
    }

    #[inline(always)]
    fn answer_eager(&mut self, portals: &mut Portals<'_>, peer: Peer, message: &Message, payload: &[u8]) {
        respond(portals, peer, message.ticket, Ok(&[]));
        self.repay(portals, peer, cost(payload.len()));
    }

    /// The header of a message has come, and its payload has yet to.
    pub(super) fn on_long(&mut self, portals: &mut Portals<'_>, message: &Message, body: Body) {
        let (peer, length, is_eager) = (body.peer(), body.length(), matches!(body, Body::Stream { .. }));
        if is_eager && length > LONGEST_EAGER {
            return wire::reject(portals.connections(), peer);
        }
        match (self.admit(portals, (peer, message), length, &[]), body) {
            (Some((landing, part)), body) => {
                self.land(portals, landing, body, part);
                if is_eager {
                    self.repay(portals, peer, cost(length));
                }
            }
            (None, Body::Rendezvous(rendezvous)) => self.keep_header(portals, message, rendezvous),
            // It is whole before the peer's next message is handled, so it keeps its place among them.
            (None, body) => {
                let whole = Buffer::scratch(length.max(1));
                let token = self.start_transit(Transit::Staging(*message, whole.clone()));
                portals.core.active.place(body, whole, token);
            }
        }
    }

    pub(super) fn land(&mut self, portals: &mut Portals<'_>, landing: Landing, body: Body, part: Buffer) {
        self.posted[landing.receive].landing += 1;
        let token = self.start_transit(Transit::Landing(landing));
        portals.core.active.place(body, part, token);
    }

    pub(super) fn on_landed(
        &mut self,
        portals: &mut Portals<'_>,
        peer: Peer,
        landing: Landing,
        outcome: Outcome,
    ) {
        let posted = &mut self.posted[landing.receive];
        // A receive that has been ended meanwhile outlasts this message, and then reports its own fault.
        let (key, ending) = (landing.receive, posted.fault.take_if(|_| posted.landing == 1));
        posted.landing -= u32::from(ending.is_none());
        if outcome == Outcome::Done {
            respond(portals, peer, landing.ticket, Ok(&[]));
            self.deliver(portals, landing, None);
        } else {
            self.announce(portals, peer);
            let cause = loss_of(portals.connections(), peer);
            self.deliver(portals, landing, Some(Fault::Other(cause)));
        }
        if let Some(fault) = ending {
            self.fail_posted(portals, key, *fault);
        }
    }

    /// Reports a message whose payload has landed, or has failed to.
    #[inline(always)]
    pub(super) fn deliver(&mut self, portals: &mut Portals<'_>, landing: Landing, fault: Option<Fault>) {
        let Posted { entry, notice, takes_many, landing: moving, .. } = self.posted[landing.receive];
        let is_last = entry.is_none() && moving == 0;
        if is_last {
            self.posted.discard(landing.receive);
        }
        let fault = fault.or((landing.excess > 0).then_some(Fault::Truncated(landing.excess)));
        let start = if takes_many { landing.completion.start } else { 0 };
        let completion = Completion { start, ..landing.completion };
        self.report(portals, notice, completion.marked(Marks::RELEASES, is_last && takes_many), fault);
    }
}
