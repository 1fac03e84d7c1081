//! Closing idle connections, so that a node which meets peer after peer does not grow.
//!
//! Beyond a bound, each new connection has a clock hand pass over the others. It [holds](Connections::hold) one that is
//! clear, and the next send undoes that. So one that is still held at the next pass has been idle since.
//!
//! ```text
//! asker                                        the other end
//!   Rest, as its last frame ─────────────────────▶
//!   ◀──────────── Resting, as its last; or Awake, if it waits for something
//!   hangs up ────────────────────────────────────▶
//! ```
//!
//! Frames arrive in order, so by then both ends have had all of them. What either has wanted to send meanwhile calls again.

use super::peer::Stage;
use super::{ConnectionEvent, Connections, Peer};

/// How many peers the hand passes for one new connection.
const STEPS: usize = 64;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Rest {
    Awake,
    /// We have asked, or agreed, and send nothing more.
    Asked,
    Agreed,
}

impl Connections {
    /// Whether a peer's connection may be closed, as far as this layer knows. A rank's tells of its death.
    pub(crate) fn may_rest(&self, peer: Peer) -> bool {
        let state = &self.peers[peer];
        matches!(state.stage, Stage::Up)
            && state.line.is_some()
            && state.rank.is_none()
            && state.rest == Rest::Awake
    }

    /// Some peers that have been idle, if there are too many connections.
    pub(crate) fn idle_peers(&mut self) -> Vec<Peer> {
        let (mut idle, count) = (Vec::new(), self.peers.all().len() as u32);
        let excess = (self.calls.len() - self.strangers.len()).saturating_sub(self.most_connections);
        for _ in 0..STEPS.min(count as usize) {
            // Two for one new connection work off what a burst has left.
            if idle.len() >= excess.min(2) {
                break;
            }
            self.hand = (self.hand + 1) % count;
            if self.may_rest(Peer(self.hand)) && self.peers[Peer(self.hand)].clear_link.take().is_none() {
                idle.push(Peer(self.hand));
            }
        }
        idle
    }

    pub(crate) fn rest_of(&self, peer: Peer) -> Rest {
        self.peers[peer].rest
    }

    pub(crate) fn set_rest(&mut self, peer: Peer, rest: Rest) {
        (self.peers[peer].rest, self.peers[peer].clear_link) = (rest, None);
        self.mark_pending();
    }

    /// Ends a connection on which nothing is in flight. Its peer is not lost.
    pub(crate) fn put_to_rest(&mut self, peer: Peer) {
        self.hang_up_on(peer);
        self.forget_repairs(peer);
        for link in Vec::from_iter(self.all_links(peer)) {
            self.drop_link(link);
            self.peers[link].forget_link(Stage::Idle);
        }
        tracing::debug!("closed the idle connection to {}", self.peers[peer]);
        self.tell(ConnectionEvent::Rested(peer));
    }
}
