//! The sender's side of a rendezvous: offering a payload, and the receiver's answer.

use zerocopy::IntoBytes;

use super::frame::{Answer, ReadyToSend, WHOLE_PAYLOAD, kind};
use super::sending::{Outgoing, Step};
use super::{Active, Outcome, Protocol, Token};
use crate::Buffer;
use crate::connection::Peer;
use crate::memory::Exposed;
use crate::transport::Span;

/// Each piece of an I/O vector takes a read, so one of more pieces, or of shorter ones on average, is copied.
const MOST_PIECES: usize = 1 << 16;
const SHORTEST_PIECE: usize = 16 << 10;

/// A payload that the peer may read until it answers.
pub(super) struct Offer {
    pub peer: Peer,
    payload: Buffer,
    spans: Vec<Span>,
    pub token: Option<Token>,
    /// Whether the answer needs no call from the receiver's program.
    pub is_taken_at_once: bool,
}

pub(super) fn is_worth_reading(buffer: &Buffer) -> bool {
    let pieces = buffer.piece_count();
    pieces == 1 || pieces <= MOST_PIECES.min(buffer.len() / SHORTEST_PIECE)
}

impl Active {
    /// Decides how the first message for a connected peer travels.
    pub(super) fn choose_protocol(&mut self, peer: Peer, outgoing: &mut Outgoing, protocol: Protocol) {
        let payload = &outgoing.payload;
        let traits = self.connections.traits(peer).filter(|traits| {
            let is_long = match protocol {
                Protocol::InOrder | Protocol::Confirmed => false,
                Protocol::Fastest => payload.len() >= traits.read_from,
                // The receiver has to answer anyway, and a read spares the sender a second turn.
                Protocol::Rendezvous => payload.len() > WHOLE_PAYLOAD,
            };
            is_long && traits.is_readable && is_worth_reading(payload)
        });
        let Some(traits) = traits else { return self.offer(peer, outgoing, protocol, Vec::new()) };
        let pieces = payload.pieces().into_iter().map(Exposed::from).collect();
        let ready = match traits.needs_registration {
            true => self.pin_source(peer, pieces, traits.read_unregistered_from),
            false => Some(pieces),
        };
        match ready {
            Some(pieces) => self.offer(peer, outgoing, protocol, pieces),
            None => outgoing.step = Step::Pinning(protocol),
        }
    }

    /// The payload of the first message for a peer has been registered. With no pieces, it could not be.
    pub(super) fn offer_pinned(&mut self, peer: Peer, pieces: Vec<Exposed>) {
        let Some(mut outgoing) = self.traffic(peer).backlog.pop_front() else { return };
        if let Step::Pinning(protocol) = outgoing.step {
            self.offer(peer, &mut outgoing, protocol, pieces);
        }
        self.traffic(peer).backlog.push_front(outgoing);
    }

    /// Turns a message into a `ReadyToSend`, unless it has no readable `pieces` and can be copied.
    fn offer(&mut self, peer: Peer, outgoing: &mut Outgoing, protocol: Protocol, pieces: Vec<Exposed>) {
        let spans = match self.connections.link(peer).filter(|_| !pieces.is_empty()) {
            Some(link) => self.connections.transports.grant(link, pieces),
            None if matches!(protocol, Protocol::InOrder | Protocol::Fastest) => return outgoing.copy(),
            None => Vec::new(),
        };
        let payload = std::mem::take(&mut outgoing.payload);
        let (first, data) = match spans.split_first() {
            Some((&first, later)) => (first, Buffer::empty().snapshot(later.as_bytes())),
            None if protocol == Protocol::Confirmed => (Span::default(), payload.clone()),
            None => Default::default(),
        };
        let (length, count) = (payload.len() as u64, spans.len() as u32);
        let offer = Offer {
            peer,
            payload,
            spans,
            token: outgoing.token,
            is_taken_at_once: protocol == Protocol::Fastest,
        };
        let ticket = self.offers.insert(offer) as u32;
        let ready = ReadyToSend { header: outgoing.header(), length, ticket, spans: count, first };
        *outgoing =
            Outgoing::new(outgoing.handler, Step::Frame(kind::READY_TO_SEND), ready.as_bytes(), data, None);
    }

    /// The peer has answered an offer of ours. `None` means that its answer makes no sense.
    pub(super) fn end_offer(&mut self, peer: Peer, answer: Answer, wants_frames: bool) -> Option<()> {
        let offer = self.offers.get(answer.ticket as usize).filter(|offer| offer.peer == peer)?;
        let range = offer.payload.slice(answer.offset as usize, answer.length as usize).ok()?;
        let Offer { spans, token, .. } = self.offers.remove(answer.ticket as usize);
        if let Some(link) = self.connections.link(peer).filter(|_| !spans.is_empty()) {
            self.connections.transports.revoke(link, &spans);
        }
        match answer.reason {
            _ if wants_frames => {
                let handler = token.map_or(super::HandlerId(0), |token| token.handler);
                self.enqueue(peer, Outgoing::new(handler, Step::Frame(kind::RESENT), &[], range, token));
            }
            0 => self.end(peer, token, Outcome::Done),
            reason => self.end(peer, token, Outcome::Declined(reason)),
        }
        Some(())
    }
}
