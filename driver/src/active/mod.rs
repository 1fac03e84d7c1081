//! Active messages: each names the handler that takes it at its receiver.
//!
//! A *data message* is a [`Header`] and a payload, which the handler places after it has seen the header. A
//! *control message* is a few words and some bytes, which the handler gets whole however long they are.
//!
//! ```text
//! short    Whole(header, payload) ───────────────────────────────▶ the handler copies it
//!
//! medium   First(header, length, piece), More(piece), ... ───────▶ it lands where the handler says
//!
//! long     ReadyToSend(header, length, ticket, spans) ───────────▶ the handler may keep it for later
//!                  ◀═══════════ RDMA read, or cross-memory attach ═══════════
//!          ◀──────────────────────────────────────── Finished(ticket)
//!
//!          ... or, for what the receiver cannot read:
//!          ◀───────────────────────────── Resend(ticket, offset, length)
//!          Resent(piece), More(piece), ... ──────────────────────▶
//! ```
//!
//! The long way is the one *rendezvous*, which every layer uses: [`offers`] is its sender's side, and [`reads`]
//! its receiver's. A *span* is the address and the key of one contiguous piece of the payload. Each names its
//! [`Path`], which is how a payload is striped over several rails. This layer guarantees that:
//!
//! - Messages arrive once, and in the order in which they were sent to that peer.
//! - A short or medium payload has landed before the next message is handled. A long one may land later.
//! - Sending never blocks and never fails at the call. What finds no room waits in a backlog.
//! - Every [`Token`] comes back exactly once, even if the peer is lost, and before any reply to its message.

#![forbid(unsafe_code)]

mod frame;
mod offers;
mod pinning;
mod progress;
mod reads;
mod receiving;
mod resting;
mod sending;

use std::collections::VecDeque;

use slab::Slab;

pub(crate) use self::frame::{ControlHeader, HANDLERS, HandlerId, Header, WHOLE_PAYLOAD};
use self::offers::Offer;
use self::pinning::Pinning;
pub(crate) use self::progress::poll;
pub(crate) use self::reads::{FRAGMENT, ReadKey, Rendezvous};
use self::reads::{Fragment, Reading};
pub(crate) use self::receiving::Body;
use self::receiving::Landing;
use self::sending::Outgoing;
pub(crate) use self::sending::Protocol;
use crate::connection::{Connections, Path, Peer};
use crate::inspect::Report;

/// A handler's name for a payload on its way.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Token {
    pub handler: HandlerId,
    pub id: u64,
}

/// What has become of a payload. Its memory is not touched any more.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Outcome {
    /// It has left, or has landed.
    Done,
    /// The receiver has [declined](Active::finish) it, for this reason.
    Declined(u32),
    Lost,
}

/// Owns an [`Active`], and the handlers that it delivers to.
pub(crate) trait Dispatch {
    fn active(&mut self) -> &mut Active;

    fn on_message(&mut self, handler: HandlerId, peer: Peer, header: &Header, payload: &[u8]);

    /// `start` is as much of the payload as came with a [confirmed](Protocol::Confirmed) message.
    fn on_long_message(&mut self, handler: HandlerId, header: &Header, body: Body, start: &[u8]);

    fn on_control(&mut self, handler: HandlerId, peer: Peer, header: ControlHeader, data: &[u8]);

    fn on_done(&mut self, peer: Peer, token: Token, outcome: Outcome);

    fn on_connected(&mut self, peer: Peer);

    /// Whether a handler waits for something of a peer's, and so must hear of its death.
    fn needs_link(&mut self, peer: Peer) -> bool;

    /// An idle connection has been closed.
    fn on_rested(&mut self, peer: Peer);

    /// A peer has no connection any more, and nothing waits to be sent to it.
    fn let_go(&mut self, peer: Peer);

    /// A peer is lost, and its tokens have all come back. It may run again for the same peer.
    fn on_lost(&mut self, peer: Peer);
}

/// What a worker has moved since it was opened.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct Totals {
    // Side by side, the two of one direction would be added as a vector, which takes three times the instructions.
    pub messages_sent: u64,
    pub messages_received: u64,
    pub bytes_sent: u64,
    pub bytes_received: u64,
}

/// What is in progress with one peer.
#[derive(Default)]
struct Traffic {
    backlog: VecDeque<Outgoing>,
    /// What other paths must have done before the first message of the backlog may name their keys.
    awaited: Vec<(Path, u64)>,
    /// The payload whose frames are arriving.
    landing: Option<Landing>,
    /// The first pieces of a control message's data, or of a list of spans.
    pieces: Vec<u8>,
    /// Reads with fragments yet to start, in order; the fragments in flight; and their bytes.
    reads: VecDeque<ReadKey>,
    fragments: usize,
    bytes_in_flight: usize,
    /// Reads whose rest it has been asked to send again, oldest first.
    asked_again: VecDeque<ReadKey>,
}

/// One worker's active messages.
pub(crate) struct Active {
    /// Declared first, so that peers lose their access to memory before it is released.
    pub connections: Connections,
    /// By peer, as far as any has needed it.
    traffic: Vec<Traffic>,
    /// Peers with a backlog, and peers with reads to start.
    backlogged: Vec<Peer>,
    readable: Vec<Peer>,
    offers: Slab<Offer>,
    reads: Slab<Reading>,
    fragments: Slab<Fragment>,
    pinning: Pinning,
    /// Tokens that have yet to be given back.
    ended: VecDeque<(Peer, Token, Outcome)>,
    pub totals: Totals,
}

impl Active {
    pub(crate) fn new(connections: Connections) -> Self {
        Self {
            connections,
            traffic: Vec::new(),
            backlogged: Vec::new(),
            readable: Vec::new(),
            offers: Slab::new(),
            reads: Slab::new(),
            fragments: Slab::new(),
            pinning: Pinning::default(),
            ended: VecDeque::new(),
            totals: Totals::default(),
        }
    }

    fn traffic(&mut self, Peer(index): Peer) -> &mut Traffic {
        self.traffic.resize_with(self.traffic.len().max(index as usize + 1), Traffic::default);
        &mut self.traffic[index as usize]
    }

    /// Has a token given back before the next frame is handled.
    fn end(&mut self, peer: Peer, token: Option<Token>, outcome: Outcome) {
        if let Some(token) = token {
            self.ended.push_back((peer, token, outcome));
            self.connections.mark_pending();
        }
    }

    /// How many messages wait for room to a peer.
    #[inline]
    pub(crate) fn backlog(&self, Peer(index): Peer) -> usize {
        self.traffic.get(index as usize).map_or(0, |traffic| traffic.backlog.len())
    }

    /// Whether a payload is on its way. One that its receiver keeps for later is not.
    pub(crate) fn is_moving(&self) -> bool {
        !self.reads.is_empty()
            || self.offers.iter().any(|(_, offer)| offer.is_taken_at_once)
            || self.backlogged.iter().any(|&peer| self.backlog(peer) > 0)
    }

    /// A peer that has yet to get all that it was sent, if there is one.
    pub(crate) fn unflushed(&mut self) -> Option<Peer> {
        let offered =
            self.offers.iter().find(|(_, offer)| offer.is_taken_at_once).map(|(_, offer)| offer.peer);
        let backlogged = self.backlogged.iter().copied().find(|&peer| self.backlog(peer) > 0);
        self.connections.unflushed().or(offered).or(backlogged)
    }

    /// Whether the handlers have heard of all that has happened.
    pub(crate) fn is_settled(&self) -> bool {
        self.ended.is_empty() && self.connections.is_settled()
    }

    /// One line on a peer's connection, for a person.
    pub(crate) fn describe(&self, peer: Peer) -> String {
        self.connections.describe(peer, self.backlog(peer))
    }

    pub(crate) fn explain(&self, report: &mut Report) {
        self.connections.explain(|peer| self.backlog(peer), report);
    }
}
