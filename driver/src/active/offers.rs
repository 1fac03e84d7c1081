//! The sender's side of a rendezvous: offering a payload, and the receiver's answer.

use portcullis_verbs::Access;
use zerocopy::IntoBytes;

use super::frame::{Answer, ReadyToSend, WHOLE_PAYLOAD, kind};
use super::pinning::Purpose;
use super::sending::{Outgoing, Step};
use super::{Active, Outcome, Protocol, Token};
use crate::Buffer;
use crate::connection::Peer;
use crate::memory::Exposed;

/// A payload that the peer may read until it answers.
pub(super) struct Offer {
    pub peer: Peer,
    pub payload: Exposed,
    pub token: Option<Token>,
    /// Whether the answer needs no call from the receiver's program.
    pub is_taken_at_once: bool,
}

impl Active {
    /// Decides how the first message for a connected peer travels.
    pub(super) fn choose_protocol(&mut self, peer: Peer, outgoing: &mut Outgoing, protocol: Protocol) {
        let payload = &outgoing.payload;
        let traits = self.connections.traits(peer).filter(|traits| {
            let least = if payload.stays_pinned() { traits.read_from } else { traits.read_unregistered_from };
            let is_worth_it = match protocol {
                Protocol::InOrder | Protocol::Confirmed => false,
                Protocol::Fastest => payload.len() >= least,
                // The receiver has to answer anyway, and a read spares the sender a second turn.
                Protocol::Rendezvous if !traits.needs_registration || payload.stays_pinned() => {
                    payload.len() > WHOLE_PAYLOAD
                }
                Protocol::Rendezvous => payload.len() >= least,
            };
            is_worth_it && traits.is_readable && payload.contiguous().is_some()
        });
        let exposed = match traits {
            Some(traits) if traits.needs_registration => {
                let Some(exposed) = self.pin(payload, Access::REMOTE_READ, (peer, Purpose::Offer)) else {
                    outgoing.step = Step::Pinning(protocol);
                    return;
                };
                Some(exposed)
            }
            readable => readable.map(|_| Exposed { pinned: None, buffer: payload.clone() }),
        };
        self.offer(peer, outgoing, protocol, exposed);
    }

    /// The payload of the first message for a peer has been registered, or could not be.
    pub(super) fn offer_pinned(&mut self, peer: Peer, exposed: Exposed) {
        let Some(mut outgoing) = self.traffic(peer).backlog.pop_front() else { return };
        if let Step::Pinning(protocol) = outgoing.step {
            self.offer(peer, &mut outgoing, protocol, Some(exposed).filter(|it| it.pinned.is_some()));
        }
        self.traffic(peer).backlog.push_front(outgoing);
    }

    /// Turns a message into a `ReadyToSend`, unless it can be copied and its payload is not `exposed`.
    fn offer(&mut self, peer: Peer, outgoing: &mut Outgoing, protocol: Protocol, exposed: Option<Exposed>) {
        if exposed.is_none() && matches!(protocol, Protocol::InOrder | Protocol::Fastest) {
            return outgoing.copy();
        }
        let source = exposed.as_ref().and_then(Exposed::remote).unwrap_or_default();
        let buffer = std::mem::take(&mut outgoing.payload);
        let start = if protocol == Protocol::Confirmed { buffer.clone() } else { Buffer::empty() };
        let (length, payload) = (buffer.len() as u64, exposed.unwrap_or(Exposed { pinned: None, buffer }));
        let is_taken_at_once = protocol == Protocol::Fastest;
        let ticket =
            self.offers.insert(Offer { peer, payload, token: outgoing.token, is_taken_at_once }) as u32;
        let ready = ReadyToSend {
            header: outgoing.header(),
            length,
            address: source.address,
            key: source.key,
            ticket,
        };
        *outgoing =
            Outgoing::new(outgoing.handler, Step::Frame(kind::READY_TO_SEND), ready.as_bytes(), start, None);
    }

    /// The peer has answered an offer of ours. `None` means that its answer makes no sense.
    pub(super) fn end_offer(&mut self, peer: Peer, answer: Answer, wants_frames: bool) -> Option<()> {
        let offer = self.offers.get(answer.ticket as usize).filter(|offer| offer.peer == peer)?;
        let range = offer.payload.buffer.slice(answer.offset as usize, answer.length as usize).ok()?;
        let Offer { payload, token, .. } = self.offers.remove(answer.ticket as usize);
        self.unpin(payload);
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
