//! The sender's side of a rendezvous: offering a payload, and the receiver's answer.

use zerocopy::IntoBytes;

use super::frame::{Answer, ReadyToSend, Span, WHOLE_PAYLOAD, kind};
use super::pinning::Piece;
use super::sending::{Outgoing, Step};
use super::{Active, FRAGMENT, Outcome, Protocol, Token};
use crate::Buffer;
use crate::connection::{Path, Peer};
use crate::transport::Grant;

/// Each piece of an I/O vector takes a read, so one of more pieces, or of shorter ones on average, is copied.
const MOST_PIECES: usize = 1 << 16;
const SHORTEST_PIECE: usize = 16 << 10;

/// The longest payload that is pushed. Two crossings are little beside the copy of a longer one, which may be in vain.
const LONGEST_PUSHED: usize = 64 << 10;

/// A further path is worth its work requests if it gets so many bytes.
const SHORTEST_STRIPE: usize = 128 << 10;
const STRIPE_ALIGNMENT: usize = 4096;

/// A payload that the peer may read until it answers.
pub(super) struct Offer {
    pub peer: Peer,
    payload: Buffer,
    grants: Vec<(Path, u32)>,
    pub token: Option<Token>,
    /// Whether the answer needs no call from the receiver's program.
    pub is_taken_at_once: bool,
}

pub(super) fn is_worth_reading(buffer: &Buffer) -> bool {
    let pieces = buffer.piece_count();
    pieces == 1 || pieces <= MOST_PIECES.min(buffer.len() / SHORTEST_PIECE)
}

/// Deals a payload out to paths in turn, by their speeds, about a fragment at a time.
fn stripe(payload: &Buffer, paths: &[(Path, u32)]) -> Vec<Piece> {
    let total = paths.iter().map(|&(_, speed)| u128::from(speed)).sum::<u128>();
    let round = payload.len().div_ceil(payload.len().div_ceil(paths.len() * FRAGMENT));
    let (mut pieces, mut offset) = (Vec::new(), 0);
    for &(path, speed) in paths.iter().cycle() {
        let share = (round as u128 * u128::from(speed)).div_ceil(total) as usize;
        let length = share.next_multiple_of(STRIPE_ALIGNMENT).min(payload.len() - offset);
        pieces.extend(Piece::all(&payload.part(offset, length), path));
        offset += length;
        if offset == payload.len() {
            break;
        }
    }
    pieces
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
                Protocol::Attended => {
                    payload.len() > WHOLE_PAYLOAD && payload.len() >= traits.read_attended_from
                }
            };
            let is_finely_cut =
                payload.piece_count() > 1 && payload.len() / payload.piece_count() < traits.read_pieces_from;
            is_long && traits.is_readable && is_worth_reading(payload) && !is_finely_cut
        });
        let Some(traits) = traits else { return self.offer(peer, outgoing, protocol, Vec::new()) };
        let pieces = match &self.connections.stripes(peer, payload.len() / SHORTEST_STRIPE)[..] {
            // Asking for a stripe may show that the peer is gone.
            [] if self.connections.link(peer).is_none() => return,
            [] => Piece::all(payload, self.connections.own_path(peer)).collect(),
            paths => stripe(payload, paths),
        };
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
    pub(super) fn offer_pinned(&mut self, peer: Peer, pieces: Vec<Piece>) {
        let Some(mut outgoing) = self.traffic(peer).backlog.pop_front() else { return };
        if let Step::Pinning(protocol) = outgoing.step {
            if pieces.iter().all(|piece| self.connections.link_on(peer, piece.path).is_some()) {
                self.offer(peer, &mut outgoing, protocol, pieces);
            } else {
                pieces.into_iter().for_each(|piece| self.unpin(piece.memory));
                outgoing.step = Step::Undecided(protocol);
            }
        }
        self.traffic(peer).backlog.push_front(outgoing);
    }

    /// Turns a message into a `ReadyToSend`, unless it has no readable `pieces` and can be copied.
    fn offer(&mut self, peer: Peer, outgoing: &mut Outgoing, protocol: Protocol, pieces: Vec<Piece>) {
        if pieces.is_empty() && matches!(protocol, Protocol::InOrder | Protocol::Fastest) {
            return outgoing.copy();
        }
        let (spans, grants) = self.grant(peer, pieces);
        let payload = std::mem::take(&mut outgoing.payload);
        let is_medium = (WHOLE_PAYLOAD + 1..=LONGEST_PUSHED).contains(&payload.len());
        let is_pushed = spans.is_empty() && protocol == Protocol::Attended && is_medium;
        let (first, data) = match spans.split_first() {
            Some((&first, later)) => (first, Buffer::empty().snapshot(later.as_bytes())),
            None if is_pushed || protocol == Protocol::Confirmed => (Span::default(), payload.clone()),
            None => Default::default(),
        };
        let (length, count) = (payload.len() as u64, spans.len() as u32);
        let offer = Offer {
            peer,
            payload,
            grants,
            token: outgoing.token,
            is_taken_at_once: protocol == Protocol::Fastest,
        };
        let ticket = self.offers.insert(offer) as u32;
        let ready = ReadyToSend { header: outgoing.header(), length, ticket, spans: count, first };
        let step = Step::Frame(if is_pushed { kind::PUSHED } else { kind::READY_TO_SEND });
        *outgoing = Outgoing::new(outgoing.handler, step, ready.as_bytes(), data, None);
        outgoing.ticket = is_pushed.then_some(ticket);
    }

    fn grant(&mut self, peer: Peer, pieces: Vec<Piece>) -> (Vec<Span>, Vec<(Path, u32)>) {
        let (own, connections) = (self.connections.own_path(peer), &mut self.connections);
        let grant = |Piece { path, memory }| {
            let (address, length) = (memory.buffer.address_of(0) as u64, memory.buffer.len() as u64);
            let link = connections.link_on(peer, path).expect("its path has just been found");
            let Grant { key, id } = connections.transports.grant(link, memory);
            (Span { address, length, key, path }, (path, id))
        };
        let (spans, grants): (Vec<_>, Vec<_>) = pieces.into_iter().map(grant).unzip();
        for &(path, _) in grants.iter().rev() {
            if let Some(link) = self.connections.link_on(peer, path)
                && !self.traffic(peer).awaited.iter().any(|&(listed, _)| listed == path)
            {
                let count = self.connections.transports.post_grants(link, path != own);
                self.traffic(peer).awaited.push((path, if path == own { 0 } else { count }));
            }
        }
        (spans, grants)
    }

    /// Whether every key of a peer's first message is good, or never will be.
    pub(super) fn has_granted(&mut self, peer: Peer) -> bool {
        let Some(traffic) = self.traffic.get_mut(peer.0 as usize) else { return true };
        traffic.awaited.retain(|&(path, count)| {
            self.connections
                .link_on(peer, path)
                .is_some_and(|link| !self.connections.transports.has_done(link, count))
        });
        traffic.awaited.is_empty()
    }

    /// The peer has answered an offer of ours. `None` means that its answer makes no sense.
    pub(super) fn end_offer(&mut self, peer: Peer, answer: Answer, wants_frames: bool) -> Option<()> {
        let offer = self.offers.get(answer.ticket as usize).filter(|offer| offer.peer == peer)?;
        let range = offer.payload.slice(answer.offset as usize, answer.length as usize).ok()?;
        let Offer { grants, token, .. } = self.offers.remove(answer.ticket as usize);
        for (path, grant) in grants {
            if let Some(link) = self.connections.link_on(peer, path) {
                self.connections.transports.revoke(link, grant);
            }
        }
        // The first frame of a push is answered, so the rest may still wait for room, and need the payload.
        let backlog = &mut self.traffic(peer).backlog;
        let pushing =
            backlog.front_mut().and_then(|it| it.ticket.take_if(|it| *it == answer.ticket).map(|_| it));
        match (answer.reason, pushing) {
            _ if wants_frames => {
                let handler = token.map_or(super::HandlerId(0), |token| token.handler);
                self.enqueue(peer, Outgoing::new(handler, Step::Frame(kind::RESENT), &[], range, token));
            }
            (0, Some(rest)) => rest.token = token,
            (0, None) => self.end(peer, token, Outcome::Done),
            (reason, pushing) => {
                if let Some(rest) = pushing {
                    rest.payload = rest.payload.snapshot(&[]);
                }
                self.end(peer, token, Outcome::Declined(reason));
            }
        }
        Some(())
    }
}
