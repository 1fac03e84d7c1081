//! Receiving: each frame goes to its handler, and payloads land where that says.

use std::borrow::Cow;

use zerocopy::FromBytes;

use super::frame::{Answer, ControlHeader, First, HEADER, ReadyToSend, Span, kind, split_kind};
use super::progress::return_tokens;
use super::reads::{Sender, Sources};
use super::{Active, Dispatch, FRAGMENT, HandlerId, Outcome, ReadKey, Rendezvous, Token};
use crate::Buffer;
use crate::connection::Peer;
use crate::memory::order_stores;

/// The most data in a control message. Its memory is taken only as the pieces arrive.
const LONGEST_CONTROL: usize = (1 << 30) + (1 << 20);

/// A payload that has not come whole with its header.
pub(crate) enum Body {
    /// Its frames follow. Unless the handler [places](Active::place) it before it returns, they are dropped.
    Stream {
        peer: Peer,
        length: usize,
    },
    Rendezvous(Rendezvous),
}

impl Body {
    pub(crate) fn peer(&self) -> Peer {
        match self {
            Self::Stream { peer, .. } => *peer,
            Self::Rendezvous(rendezvous) => rendezvous.peer(),
        }
    }

    pub(crate) fn length(&self) -> usize {
        let (Self::Stream { length, .. } | Self::Rendezvous(Rendezvous { length, .. })) = self;
        *length
    }
}

/// A payload that arrives in frames.
pub(super) struct Landing {
    pub place: Place,
    /// The offsets of the next byte to come, and of the end.
    next: usize,
    end: usize,
}

pub(super) enum Place {
    /// What does not fit the buffer is dropped.
    Buffer(Buffer, Option<Token>),
    Read(ReadKey),
    /// A payload that is pushed under this ticket, which is dropped unless its handler reads it at once.
    Undecided(u32),
}

/// Hands a frame to its handler. This is the path of every short message.
#[inline(always)]
pub(super) fn on_frame(dispatch: &mut impl Dispatch, peer: Peer, kind: u8, frame: &[u8]) {
    if !dispatch.active().ended.is_empty() {
        return on_other_frame(dispatch, peer, kind, frame);
    }
    match frame.split_first_chunk::<HEADER>() {
        Some((header, payload)) if split_kind(kind).1 == kind::WHOLE => {
            dispatch.active().count_received(payload.len());
            dispatch.on_message(split_kind(kind).0, peer, header, payload);
        }
        _ => on_other_frame(dispatch, peer, kind, frame),
    }
}

#[cold]
fn on_other_frame(dispatch: &mut impl Dispatch, peer: Peer, kind: u8, frame: &[u8]) {
    if !dispatch.active().ended.is_empty() {
        return_tokens(dispatch);
        return on_frame(dispatch, peer, kind, frame);
    }
    let (handler, kind) = split_kind(kind);
    let handled = match kind {
        kind::CONTROL => on_control(dispatch, handler, peer, frame),
        kind::PIECE => {
            let pieces = &mut dispatch.active().traffic(peer).pieces;
            pieces.extend_from_slice(frame);
            (pieces.len() <= LONGEST_CONTROL).then_some(())
        }
        _ if dispatch.active().traffic(peer).landing.is_some() != (kind == kind::MORE) => None,
        kind::FIRST => on_first(dispatch, handler, peer, frame),
        kind::MORE => dispatch.active().absorb(peer, frame),
        kind::READY_TO_SEND => on_ready_to_send(dispatch, handler, peer, frame),
        kind::PUSHED => on_pushed(dispatch, handler, peer, frame),
        kind::FINISHED | kind::RESEND => Answer::read_from_bytes(frame)
            .ok()
            .and_then(|answer| dispatch.active().end_offer(peer, answer, kind == kind::RESEND)),
        kind::REST | kind::RESTING | kind::AWAKE => super::resting::on_rest_frame(dispatch, peer, kind),
        kind::RESENT => dispatch.active().on_resent(peer, frame),
        _ => None,
    };
    if handled.is_none() {
        dispatch.active().connections.lose(peer, "it sent a frame that makes no sense");
    }
}

#[inline(always)]
fn on_control(dispatch: &mut impl Dispatch, handler: HandlerId, peer: Peer, frame: &[u8]) -> Option<()> {
    let ((header, data), active) = (ControlHeader::read_from_prefix(frame).ok()?, dispatch.active());
    let data = active.with_earlier_pieces(peer, data);
    active.count_received(data.len());
    dispatch.on_control(handler, peer, header, &data);
    Some(())
}

fn on_first(dispatch: &mut impl Dispatch, handler: HandlerId, peer: Peer, frame: &[u8]) -> Option<()> {
    let ((First { header, length }, piece), active) =
        (First::read_from_prefix(frame).ok()?, dispatch.active());
    let length = length as usize;
    active.count_received(length);
    active.traffic(peer).landing =
        Some(Landing { place: Place::Buffer(Buffer::empty(), None), next: 0, end: length });
    dispatch.on_long_message(handler, &header, Body::Stream { peer, length }, &[]);
    dispatch.active().absorb(peer, piece)
}

fn on_ready_to_send(
    dispatch: &mut impl Dispatch,
    handler: HandlerId,
    peer: Peer,
    frame: &[u8],
) -> Option<()> {
    let (ReadyToSend { header, length, ticket, spans, first }, data) =
        ReadyToSend::read_from_prefix(frame).ok()?;
    let (active, length) = (dispatch.active(), length as usize);
    let data = active.with_earlier_pieces(peer, data);
    let (sources, start) = if spans == 0 {
        (data.is_empty() || data.len() == length).then_some((None, &data[..]))?
    } else {
        let rest = data
            .chunks(size_of::<Span>())
            .map(|span| Span::read_from_bytes(span).ok())
            .collect::<Option<_>>()?;
        (Some(Sources::new(first, rest, length)?), &[][..])
    };
    active.count_received(length);
    let rendezvous =
        Rendezvous { sender: Sender { peer, life: active.connections.life(peer), ticket }, length, sources };
    dispatch.on_long_message(handler, &header, Body::Rendezvous(rendezvous), start);
    Some(())
}

fn on_pushed(dispatch: &mut impl Dispatch, handler: HandlerId, peer: Peer, frame: &[u8]) -> Option<()> {
    let (ReadyToSend { header, length, ticket, .. }, piece) = ReadyToSend::read_from_prefix(frame).ok()?;
    let (active, length) = (dispatch.active(), length as usize);
    active.count_received(length);
    active.traffic(peer).landing = Some(Landing { place: Place::Undecided(ticket), next: 0, end: length });
    let sender = Sender { peer, life: active.connections.life(peer), ticket };
    dispatch.on_long_message(
        handler,
        &header,
        Body::Rendezvous(Rendezvous { sender, length, sources: None }),
        &[],
    );
    dispatch.active().absorb(peer, piece)
}

impl Active {
    /// Has a read take the frames that are pushed behind its header, if they have yet to come. It says whether it does.
    pub(super) fn catch_push(&mut self, Sender { peer, ticket, .. }: Sender, read: ReadKey) -> bool {
        let landing = self.traffic(peer).landing.as_mut();
        let landing =
            landing.filter(|it| it.next == 0 && matches!(it.place, Place::Undecided(it) if it == ticket));
        landing.map(|landing| landing.place = Place::Read(read)).is_some()
    }

    #[inline(always)]
    fn count_received(&mut self, length: usize) {
        order_stores();
        self.totals.messages_received += 1;
        self.totals.bytes_received = self.totals.bytes_received.wrapping_add(length as u64);
    }

    #[inline(always)]
    fn with_earlier_pieces<'a>(&mut self, peer: Peer, last: &'a [u8]) -> Cow<'a, [u8]> {
        match self.traffic.get_mut(peer.0 as usize).filter(|traffic| !traffic.pieces.is_empty()) {
            Some(traffic) => {
                traffic.pieces.extend_from_slice(last);
                Cow::Owned(std::mem::take(&mut traffic.pieces))
            }
            None => Cow::Borrowed(last),
        }
    }

    /// Puts the start of a payload into `target`, which is no longer than it. `token` comes back once it is there.
    pub(crate) fn place(&mut self, body: Body, target: Buffer, token: Token) {
        match body {
            Body::Stream { peer, .. } => {
                if let Some(landing) = &mut self.traffic(peer).landing {
                    landing.place = Place::Buffer(target, Some(token));
                }
            }
            Body::Rendezvous(rendezvous) => _ = self.read(rendezvous, target, FRAGMENT, token),
        }
    }

    /// Drops a payload that nothing wants.
    pub(crate) fn discard(&mut self, body: Body) {
        if let Body::Rendezvous(rendezvous) = body {
            self.finish(rendezvous, 0);
        }
    }

    fn on_resent(&mut self, peer: Peer, piece: &[u8]) -> Option<()> {
        let key = self.traffic(peer).asked_again.pop_front()?;
        let (next, end) = (self.reads[key].unreadable_from?, self.reads[key].target.len());
        self.traffic(peer).landing = Some(Landing { place: Place::Read(key), next, end });
        self.absorb(peer, piece)
    }

    /// Copies a piece into the peer's landing payload.
    fn absorb(&mut self, peer: Peer, piece: &[u8]) -> Option<()> {
        let slot = &mut self.traffic[peer.0 as usize].landing;
        let landing = slot.as_mut().filter(|landing| piece.len() <= landing.end - landing.next)?;
        let target = match &landing.place {
            Place::Buffer(buffer, _) => buffer,
            Place::Read(key) => &self.reads[*key].target,
            Place::Undecided(_) => &Buffer::empty(),
        };
        let start = landing.next.min(target.len());
        target.copy_in(start, &piece[..piece.len().min(target.len() - start)]);
        landing.next += piece.len();
        match slot.take_if(|landing| landing.next == landing.end).map(|landing| landing.place) {
            Some(Place::Buffer(_, token)) => self.end(peer, token, Outcome::Done),
            Some(Place::Read(key)) => self.end_read(key, Outcome::Done),
            Some(Place::Undecided(_)) | None => {}
        }
        Some(())
    }
}
