//! Sending: at once where there is room, and otherwise from a backlog, in order.

use zerocopy::IntoBytes;

use super::frame::{ControlHeader, First, HEADER, ReadyToSend, WHOLE_PAYLOAD, kind, shape};
use super::{Active, HandlerId, Header, Outcome, Token};
use crate::Buffer;
use crate::connection::{Connections, Peer};

/// How a payload travels.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Protocol {
    /// In frames, so that it lands before any later message.
    InOrder,
    /// By rendezvous if that is faster, while later messages pass it. Its receiver takes it at once.
    Fastest,
    /// By rendezvous, so that it stays here until its receiver wants it.
    Rendezvous,
    /// The same, from a sender that waits for it and so is there to copy. A medium payload is *pushed*: its frames
    /// follow at once, which saves two crossings. They are dropped, and asked for again, if it is not wanted yet.
    Attended,
    /// In one frame, with a rendezvous's ticket, so that its token comes back when its receiver says.
    Confirmed,
}

/// What is left to write of one message.
pub(super) struct Outgoing {
    pub handler: HandlerId,
    pub step: Step,
    /// What its next frame holds ahead of the payload.
    lead: [u8; size_of::<ReadyToSend>()],
    lead_length: u8,
    pub payload: Buffer,
    sent: usize,
    pub token: Option<Token>,
    /// The ticket of its offer, if its payload is being pushed.
    pub ticket: Option<u32>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Step {
    /// Its protocol depends on the link, and is chosen when its turn has come. Its lead is its header.
    Undecided(Protocol),
    /// Its payload is being registered.
    Pinning(Protocol),
    /// Its next frame is of this kind.
    Frame(u8),
}

impl Outgoing {
    pub(super) fn new(
        handler: HandlerId,
        step: Step,
        bytes: &[u8],
        payload: Buffer,
        token: Option<Token>,
    ) -> Self {
        let mut lead = [0; _];
        lead[..bytes.len()].copy_from_slice(bytes);
        Self { handler, step, lead, lead_length: bytes.len() as u8, payload, sent: 0, token, ticket: None }
    }

    pub(super) fn header(&self) -> Header {
        *self.lead.first_chunk().expect("a lead is longer than a header")
    }

    /// Has an undecided message sent in frames.
    pub(super) fn copy(&mut self) {
        self.step = Step::Frame(kind::WHOLE);
        if self.payload.len() > WHOLE_PAYLOAD {
            let first = First { header: self.header(), length: self.payload.len() as u64 };
            *self = Self::new(
                self.handler,
                Step::Frame(kind::FIRST),
                first.as_bytes(),
                std::mem::take(&mut self.payload),
                self.token,
            );
        }
    }

    /// Writes frames while there is room, and says whether that was all of them.
    fn write(&mut self, connections: &mut Connections, peer: Peer) -> bool {
        while let Step::Frame(first) = self.step {
            let left = self.payload.len() - self.sent;
            let (piece, lead) = (left.min(WHOLE_PAYLOAD), &self.lead[..self.lead_length.into()]);
            // A payload follows its lead. Data that the receiver needs whole goes ahead of it.
            let is_ahead = piece < left && matches!(first, kind::CONTROL | kind::READY_TO_SEND);
            let (kind, lead) = if is_ahead { (kind::PIECE, &[][..]) } else { (first, lead) };
            let fill = |frame: &mut [u8]| {
                let (front, back) = frame.split_at_mut(lead.len());
                front.copy_from_slice(lead);
                self.payload.copy_out(self.sent, back);
            };
            if !connections.try_send(peer, shape(self.handler, kind, lead.len() + piece), fill) {
                break;
            } else if piece == left {
                return true;
            } else if !is_ahead {
                (self.step, self.lead_length) = (Step::Frame(kind::MORE), 0);
            }
            self.sent += piece;
        }
        false
    }
}

/// Writes `words` and then a payload. Each word goes straight from its register: a wider copy would have to
/// wait for its parts to be stored.
#[inline(always)]
fn lead_with<const N: usize>(words: [u64; N], fill: impl FnOnce(&mut [u8])) -> impl FnOnce(&mut [u8]) {
    #[inline(always)]
    move |frame| {
        let (header, payload) = frame.split_at_mut(8 * N);
        for (place, word) in header.as_chunks_mut().0.iter_mut().zip(words) {
            *place = word.to_ne_bytes();
        }
        fill(payload);
    }
}

impl Active {
    #[inline(always)]
    fn count_sent(&mut self, length: usize) {
        self.totals.messages_sent += 1;
        self.totals.bytes_sent += length as u64;
    }

    /// Sends a data message whose `length` bytes `fill` writes in place, if it fits one frame and there is room
    /// now. Otherwise nothing happens, and the caller turns to [`Self::send`]. The header is made only once it has
    /// a place, so that it goes there from its sources and is kept nowhere.
    #[inline(always)]
    pub(crate) fn try_send(
        &mut self,
        (peer, handler): (Peer, HandlerId),
        header: impl FnOnce() -> Header,
        length: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        let is_sent = length <= WHOLE_PAYLOAD
            && self.connections.try_send(
                peer,
                shape(handler, kind::WHOLE, HEADER + length),
                #[inline(always)]
                move |frame| lead_with::<5>(zerocopy::transmute!(header()), fill)(frame),
            );
        if is_sent {
            self.count_sent(length);
        }
        is_sent
    }

    /// Sends a data message. `token` comes back once the payload is no longer needed.
    pub(crate) fn send(
        &mut self,
        (peer, handler): (Peer, HandlerId),
        header: &Header,
        (payload, protocol): (Buffer, Protocol),
        token: Option<Token>,
    ) {
        self.count_sent(payload.len());
        self.enqueue(peer, Outgoing::new(handler, Step::Undecided(protocol), header, payload, token));
    }

    /// Copies the payload that has just been sent [in order](Protocol::InOrder) with this token, if some of it waits
    /// for room. Either way, its memory is not touched any more.
    pub(crate) fn copy_latest(&mut self, peer: Peer, token: Token) {
        if let Some(latest) = self.traffic(peer).backlog.back_mut().filter(|it| it.token == Some(token)) {
            latest.payload = latest.payload.snapshot(&[]);
        }
    }

    /// Sends a control message, whose data is copied now. `false` means that it has not left yet, or never will.
    #[inline]
    pub(crate) fn send_control(
        &mut self,
        (peer, handler): (Peer, HandlerId),
        header: ControlHeader,
        data: &[u8],
    ) -> bool {
        let shape = shape(handler, kind::CONTROL, size_of::<ControlHeader>() + data.len());
        let fill = lead_with(header, |frame| frame.copy_from_slice(data));
        let is_sent = data.len() <= WHOLE_PAYLOAD && self.connections.try_send(peer, shape, fill);
        if is_sent {
            self.count_sent(data.len());
        } else {
            self.send_shared_control((peer, handler), header, Buffer::empty().snapshot(data));
        }
        is_sent
    }

    /// Sends a control message whose data will not change, so that many peers cost one copy.
    #[inline(never)]
    pub(crate) fn send_shared_control(
        &mut self,
        (peer, handler): (Peer, HandlerId),
        header: ControlHeader,
        data: Buffer,
    ) {
        self.count_sent(data.len());
        self.enqueue(peer, Outgoing::new(handler, Step::Frame(kind::CONTROL), header.as_bytes(), data, None));
    }

    pub(super) fn enqueue(&mut self, peer: Peer, mut outgoing: Outgoing) {
        if !self.connections.reach(peer) {
            self.end(peer, outgoing.token, Outcome::Lost);
            return self.connections.report_loss(peer);
        }
        if self.backlog(peer) == 0 {
            if self.connections.release(peer) && self.advance(peer, &mut outgoing) {
                return;
            }
            self.connections.hold(peer);
            self.backlogged.push(peer);
            self.connections.mark_pending();
        }
        self.traffic(peer).backlog.push_back(outgoing);
    }

    /// Takes the first message for a peer as far as it can go, and says whether it has left.
    fn advance(&mut self, peer: Peer, outgoing: &mut Outgoing) -> bool {
        if let Step::Undecided(protocol) = outgoing.step {
            self.choose_protocol(peer, outgoing, protocol);
        }
        let has_left = self.has_granted(peer) && outgoing.write(&mut self.connections, peer);
        if has_left {
            self.end(peer, outgoing.token, Outcome::Done);
            self.note_last_frame(peer, outgoing.step);
        }
        has_left
    }

    /// Writes what there is room for from every backlog, and says whether there was any.
    pub(super) fn drain_backlogs(&mut self) -> bool {
        let (mut backlogged, mut moved) = (std::mem::take(&mut self.backlogged), false);
        backlogged.retain(|&peer| {
            while self.connections.release(peer) {
                let Some(mut outgoing) = self.traffic(peer).backlog.pop_front() else { return false };
                let before = (outgoing.sent, outgoing.step);
                if !self.advance(peer, &mut outgoing) {
                    moved |= (outgoing.sent, outgoing.step) != before;
                    self.traffic(peer).backlog.push_front(outgoing);
                    self.connections.hold(peer);
                    return true;
                }
                moved = true;
            }
            self.backlog(peer) > 0
        });
        self.backlogged = backlogged;
        moved
    }
}
