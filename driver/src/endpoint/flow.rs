//! Flow control between two workers.
//!
//! A receiver must keep an eager message that no receive has asked for, so a sender may have only [`SHARE`] bytes of
//! them outstanding. The receiver gives that credit back as soon as a message is received, or has found room in the
//! overflow space that all senders have in common. Once that space is full, it *withholds* a message's credit until
//! the message is received, and says so. A sender with no credit then sends headers alone, and the payloads stay with
//! it. So a receive that is posted for a later message still finds it, and the receiver's memory is bounded.

use std::collections::VecDeque;

use super::service::Endpoints;
use super::transfer::{Level, Transfer};
use super::wire::control;
use crate::active::{Protocol, WHOLE_PAYLOAD};
use crate::connection::Peer;
use crate::portals::state::Portals;

pub(super) const SHARE: usize = 512 << 10;

/// Credit goes back once this much is owed.
const BATCH: usize = SHARE / 4;

/// What a message costs beside its payload, which is about the memory that keeping it takes.
const HEADER_COST: usize = 192;

/// No longer message is eager, however slow reading it would be.
pub(super) const LONGEST_EAGER: usize = 64 << 10;

/// How many of one sender's messages may wait with it, while the receiver keeps their headers.
pub(super) const MOST_HEADERS: usize = 1 << 17;

pub(super) struct Pair {
    /// What is left of our share, and whether the peer withholds some of the rest.
    pub credit: usize,
    pub is_full: bool,
    /// Our messages that went as headers, and whose payloads it has yet to take.
    pub offered: usize,
    /// Our reads, writes and atomics that are unfinished.
    pub accesses: usize,
    /// The cost of the payloads that we have copied for it, and still hold.
    pub copied_bytes: usize,
    /// Whether it has said that its process is exiting, and whether we have said so of ours.
    pub is_exiting: bool,
    pub knows_of_exit: bool,
    /// Our messages that wait for credit, in order.
    pub starved: VecDeque<usize>,
    /// Of its share: what is free again and it does not know, and what we withhold.
    owed: usize,
    pub withheld: usize,
    /// Its headers that we keep.
    pub headers: usize,
}

impl Default for Pair {
    fn default() -> Self {
        Self {
            credit: SHARE,
            is_full: false,
            offered: 0,
            accesses: 0,
            copied_bytes: 0,
            is_exiting: false,
            knows_of_exit: false,
            starved: VecDeque::new(),
            owed: 0,
            withheld: 0,
            headers: 0,
        }
    }
}

#[inline(always)]
pub(super) fn cost(length: usize) -> usize {
    HEADER_COST + length
}

impl Endpoints {
    #[inline(always)]
    pub(super) fn pair(&mut self, Peer(index): Peer) -> &mut Pair {
        #[cold]
        fn grow(pairs: &mut Vec<Pair>, index: usize) -> &mut Pair {
            pairs.resize_with(index + 1, Pair::default);
            &mut pairs[index]
        }
        let index = index as usize;
        if index < self.pairs.len() { &mut self.pairs[index] } else { grow(&mut self.pairs, index) }
    }

    /// Takes what the next message to a peer needs, and says how it travels. `None` means that it must wait.
    pub(super) fn take_credit(
        pair: &mut Pair,
        transfer: &Transfer,
        read_from: Option<usize>,
    ) -> Option<Protocol> {
        let length = transfer.payload.len();
        // What is eager on some link is so before there is one. And a copy would only wait here to be read.
        let read_from = read_from.filter(|_| !transfer.is_copied()).unwrap_or(LONGEST_EAGER);
        let is_short = length <= WHOLE_PAYLOAD || length < read_from.min(LONGEST_EAGER);
        if is_short && transfer.level != Level::Matched {
            if let Some(left) = pair.credit.checked_sub(cost(length)) {
                pair.credit = left;
                return Some(Protocol::InOrder);
            } else if !pair.is_full {
                return None;
            }
        }
        (pair.offered < MOST_HEADERS).then(|| {
            pair.offered += 1;
            Protocol::Rendezvous
        })
    }

    pub(super) fn on_credit(&mut self, portals: &mut Portals<'_>, peer: Peer, bytes: u64, is_full: bool) {
        let pair = self.pair(peer);
        (pair.credit, pair.is_full) = (pair.credit.saturating_add(bytes as usize).min(SHARE), is_full);
        self.feed_starved(portals, peer);
    }

    /// After an idle connection has closed, the peer may forget what it owes, so we start from a whole share. If it
    /// does not forget, we have had too much for a while: what had yet to leave, and what it owed.
    pub(super) fn renew_share(&mut self, portals: &mut Portals<'_>, peer: Peer) {
        if let Some(pair) = self.pairs.get_mut(peer.0 as usize) {
            pair.credit = SHARE;
            self.feed_starved(portals, peer);
        }
    }

    /// So many bytes of a peer's share are free again.
    #[inline(always)]
    pub(super) fn repay(&mut self, portals: &mut Portals<'_>, peer: Peer, cost: usize) {
        let pair = self.pair(peer);
        pair.owed += cost;
        if pair.owed >= BATCH {
            send_credit(portals, peer, pair);
        }
    }

    pub(super) fn withhold(&mut self, portals: &mut Portals<'_>, peer: Peer, cost: usize) {
        let pair = self.pair(peer);
        pair.withheld += cost;
        if pair.withheld > 3 * SHARE {
            portals.connections().lose(peer, "it sent more than its share");
        } else if pair.withheld == cost {
            send_credit(portals, peer, pair);
        }
    }

    pub(super) fn stop_withholding(&mut self, portals: &mut Portals<'_>, peer: Peer, cost: usize) {
        let pair = self.pair(peer);
        (pair.withheld, pair.owed) = (pair.withheld - cost, pair.owed + cost);
        if pair.withheld == 0 || pair.owed >= BATCH {
            send_credit(portals, peer, pair);
        }
    }
}

#[inline(never)]
fn send_credit(portals: &mut Portals<'_>, peer: Peer, pair: &mut Pair) {
    // Credit belongs to one connection, and must not start the next.
    if portals.connections().link(peer).is_some() {
        let words = [control::CREDIT, std::mem::take(&mut pair.owed) as u64, (pair.withheld > 0).into()];
        portals.send_control(peer, words, &[]);
    }
}
