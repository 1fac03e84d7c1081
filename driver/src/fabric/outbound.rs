//! Sending: at once where there is room, and otherwise from a backlog, in order.

use portcullis_verbs::{Access, RemoteAddress};
use zerocopy::IntoBytes;

use super::frame::{Answer, First, HEADER, MAX_FRAME, Offer, WHOLE_PAYLOAD, kind};
use super::links::{Links, Route};
use super::memory::Pinned;
use super::peer::Stage;
use super::{Buffer, Fabric, Header, Notice, Peer, Token};

/// From these lengths on, one read by the receiver is cheaper than two copies.
const OFFER_FROM_SHARED: usize = 32 << 10;
const OFFER_FROM_PINNED: usize = 16 << 10;
const OFFER_FROM_UNPINNED: usize = 64 << 10;

/// How a payload may travel.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Handling {
    /// Copied, so that it lands before any later message.
    InOrder,
    /// Read by the receiver if it is large, while later messages pass it.
    MayOffer,
}

/// What is left to write of one message.
pub(super) struct Outgoing {
    /// The kind of its next frame.
    kind: u8,
    /// What its first frame holds ahead of the payload.
    lead: [u8; size_of::<Offer>()],
    lead_length: u8,
    payload: Buffer,
    sent: usize,
    pub token: Option<Token>,
}

/// A payload that the peer may read until it answers.
pub(super) struct Offered {
    /// Declared before the payload, so that it is revoked first.
    _pinned: Option<Pinned>,
    payload: Buffer,
    pub peer: Peer,
    pub token: Option<Token>,
}

impl Outgoing {
    fn new(kind: u8, bytes: &[u8], payload: Buffer, token: Option<Token>) -> Self {
        let mut lead = [0; _];
        lead[..bytes.len()].copy_from_slice(bytes);
        Self { kind, lead, lead_length: bytes.len() as u8, payload, sent: 0, token }
    }

    fn copied(header: &Header, payload: Buffer, token: Option<Token>) -> Self {
        if payload.len() <= WHOLE_PAYLOAD {
            return Self::new(kind::WHOLE, header.as_bytes(), payload, token);
        }
        let first = First { header: *header, length: payload.len() as u64 };
        Self::new(kind::FIRST, first.as_bytes(), payload, token)
    }

    /// Writes frames while there is room, and says whether that was all of them.
    fn write(&mut self, links: &mut Links, route: Route) -> bool {
        loop {
            let lead = &self.lead[..self.lead_length.into()];
            let piece = (self.payload.len() - self.sent).min((MAX_FRAME - lead.len()).min(WHOLE_PAYLOAD));
            let fill = |frame: &mut [u8]| {
                let (front, back) = frame.split_at_mut(lead.len());
                front.copy_from_slice(lead);
                self.payload.copy_out(self.sent, back);
            };
            if !links.write(route, self.kind, lead.len() + piece, fill) {
                return false;
            }
            (self.kind, self.lead_length, self.sent) = (kind::MORE, 0, self.sent + piece);
            if self.sent == self.payload.len() {
                return true;
            }
        }
    }
}

/// Writes a frame of the kind [`kind::WHOLE`]. The header goes word by word, straight from registers: a
/// wider copy would have to wait for its parts to be stored.
#[inline(always)]
fn whole([a, b, c, d, e]: Header, fill: impl FnOnce(&mut [u8])) -> impl FnOnce(&mut [u8]) {
    #[inline(always)]
    move |frame| {
        let (header, payload) = frame.split_at_mut(HEADER);
        let words = header.as_chunks_mut().0;
        (words[0], words[1], words[2]) = (a.to_ne_bytes(), b.to_ne_bytes(), c.to_ne_bytes());
        (words[3], words[4]) = (d.to_ne_bytes(), e.to_ne_bytes());
        fill(payload);
    }
}

impl Fabric {
    /// Sends a message whose `length` bytes `fill` writes in place, if it fits one frame and there
    /// is room now. Otherwise nothing happens, and the caller turns to [`Self::send`].
    #[inline(always)]
    pub(crate) fn try_send(
        &mut self,
        peer: Peer,
        header: Header,
        length: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        // Through `Links::write`, the header would be stored for the adapter's sake on either route.
        let (links, size) = (&mut self.links, HEADER + length);
        let written = match (self.peers[peer].clear_route, &mut links.queues) {
            _ if length > WHOLE_PAYLOAD => false,
            (Some(Route::Shared(index)), _) => {
                links.shared[index].write(kind::WHOLE, size, whole(header, fill))
            }
            (Some(Route::Queued(index)), Some(queues)) => queues.write(
                index,
                (kind::WHOLE, size),
                links.holding,
                &mut links.happenings,
                whole(header, fill),
            ),
            _ => false,
        };
        if written {
            self.totals.messages_sent += 1;
            self.totals.bytes_sent += length as u64;
        }
        written
    }

    /// Sends a message. `token` comes back once the payload is no longer needed.
    pub(crate) fn send(
        &mut self,
        peer: Peer,
        header: &Header,
        payload: Buffer,
        handling: Handling,
        token: Option<Token>,
    ) {
        self.totals.messages_sent += 1;
        self.totals.bytes_sent += payload.len() as u64;
        if !self.reach(peer) {
            // A payload comes back before its peer is reported lost.
            self.notices.retain(|notice| !matches!(notice, Notice::Lost(lost) if *lost == peer));
            self.notices.extend(token.map(|token| Notice::Done(token, false)));
            return self.tell(Notice::Lost(peer));
        }
        let exposed = if handling == Handling::MayOffer { self.expose(peer, &payload) } else { None };
        let outgoing = match exposed {
            Some((RemoteAddress { address, key }, pinned)) => {
                let length = payload.len() as u64;
                let ticket = self.offers.insert(Offered { _pinned: pinned, payload, peer, token }) as u32;
                let offer = Offer { header: *header, length, address, key, ticket };
                Outgoing::new(kind::OFFER, offer.as_bytes(), Buffer::empty(), None)
            }
            None => Outgoing::copied(header, payload, token),
        };
        self.enqueue(peer, outgoing);
    }

    /// Whether a payload waits for room in a link, or for its peer to read it.
    pub(crate) fn is_sending(&self) -> bool {
        !self.offers.is_empty() || self.backlogged.iter().any(|&peer| self.backlog(peer) > 0)
    }

    /// Lets the peer read a payload, if that is possible and worth it.
    fn expose(&self, peer: Peer, payload: &Buffer) -> Option<(RemoteAddress, Option<Pinned>)> {
        let start = payload.contiguous()?;
        let in_place = RemoteAddress { address: start.addr() as u64, key: 0 };
        match self.peers[peer].route {
            Some(Route::Shared(index)) => (payload.len() >= OFFER_FROM_SHARED
                && self.links.shared[index].is_readable_by_peer())
            .then_some((in_place, None)),
            None if self.links.queues.is_none() => {
                (payload.len() >= OFFER_FROM_SHARED).then_some((in_place, None))
            }
            // A pinned payload serves either fabric, so it does not matter which one is being dialled.
            _ => {
                let least = if payload.stays_pinned() { OFFER_FROM_PINNED } else { OFFER_FROM_UNPINNED };
                let registrar = &self.links.queues.as_ref().filter(|_| payload.len() >= least)?.registrar;
                let pinned = registrar.pin(payload, Access::REMOTE_READ)?;
                Some((pinned.region().remote(start), Some(pinned)))
            }
        }
    }

    /// Ends the peer's offer with [`kind::TAKEN`] or [`kind::RESEND`].
    pub(super) fn answer_offer(&mut self, peer: Peer, kind: u8, ticket: u32, length: usize) {
        let answer = Answer { ticket: ticket.into(), length: length as u64 };
        self.enqueue(peer, Outgoing::new(kind, answer.as_bytes(), Buffer::empty(), None));
    }

    /// The peer has ended an offer of ours. `None` means that its answer makes no sense.
    pub(super) fn end_offer(&mut self, peer: Peer, answer: Answer, resend: bool) -> Option<()> {
        let (ticket, length) = (answer.ticket as usize, answer.length as usize);
        self.offers.get(ticket).filter(|offered| offered.peer == peer && length <= offered.payload.len())?;
        let offered = self.offers.remove(ticket);
        if resend {
            self.enqueue(
                peer,
                Outgoing::new(kind::RESENT, &[], offered.payload.part(0, length), offered.token),
            );
        } else if let Some(token) = offered.token {
            self.tell(Notice::Done(token, true));
        }
        Some(())
    }

    fn enqueue(&mut self, peer: Peer, mut outgoing: Outgoing) {
        let state = &mut self.peers[peer];
        if let Some(route) = state.clear_route {
            if outgoing.write(&mut self.links, route) {
                return outgoing.token.into_iter().for_each(|token| self.tell(Notice::Done(token, true)));
            }
            state.clear_route = None;
            self.backlogged.push(peer);
            self.has_chores = true;
        }
        state.backlog.push_back(outgoing);
    }

    /// Writes what there is room for from every backlog, and says whether there was any.
    pub(super) fn drain_backlogs(&mut self) -> bool {
        let mut moved = false;
        self.backlogged.retain(|&peer| {
            let state = &mut self.peers[peer];
            let (Stage::Up, Some(route)) = (&state.stage, state.route) else { return false };
            while let Some(outgoing) = state.backlog.front_mut() {
                let before = outgoing.sent;
                if !outgoing.write(&mut self.links, route) {
                    moved |= outgoing.sent != before;
                    return true;
                }
                moved = true;
                self.notices.extend(outgoing.token.map(|token| Notice::Done(token, true)));
                state.backlog.pop_front();
            }
            state.clear_route = Some(route);
            false
        });
        moved
    }
}
