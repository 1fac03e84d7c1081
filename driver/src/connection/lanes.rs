//! Lanes: further queue pairs to a peer that is connected.
//!
//! A lane is a [`Peer`] of its own, which takes work and frames. Nothing orders it against its *owner* or
//! against another lane, and once it is up, they are lost together. Lane 0 joins the two ends'
//! [direct rails](super::rails), for one-sided work where the owner's own link does not. The others take their
//! owner's route. A routed network picks a path for each queue pair, so they let one transfer use several.
//! [`stripes`](super::stripes) are lanes too, and [`mending`](super::mending) makes them all.

use portcullis_verbs::Endpoint;

use super::mending::{Move, OWN};
use super::peer::{Loss, Stage};
use super::stripes::FIRST_STRIPE;
use super::{ConnectionEvent, Connections, Peer};
use crate::error::error;
use crate::{Result, Settings};

const DIRECT: u8 = 0;

impl Connections {
    /// Starts making `count` lanes on a connected peer's route, unless that was tried. One that either end
    /// cannot make never comes up.
    pub(crate) fn open_lanes(&mut self, peer: Peer, count: u8) {
        if self.peers[peer].session.is_some() && self.is_up(peer) {
            for number in std::mem::replace(&mut self.peers[peer].lanes_tried, count) + 1..=count {
                let lane = self.lane_numbered(peer, number);
                self.want_lane(lane);
            }
        }
    }

    /// A peer, its lanes and its stripes.
    pub(super) fn all_links(&self, peer: Peer) -> impl Iterator<Item = Peer> {
        let state = &self.peers[peer];
        std::iter::once(peer).chain(state.lanes.iter().chain(&state.stripes).copied())
    }

    /// A peer, and then its lanes that are up.
    pub(crate) fn with_lanes(&self, peer: Peer) -> impl Iterator<Item = Peer> {
        std::iter::once(peer).chain(self.peers[peer].lanes.iter().copied().filter(|&lane| self.is_up(lane)))
    }

    /// The peer that a lane leads to. Any other peer is its own.
    pub(crate) fn owner_of(&self, peer: Peer) -> Peer {
        self.peers[peer].owner.unwrap_or(peer)
    }

    /// From now on, a peer's link is not taken for one between the direct rails until it is known to be.
    pub(crate) fn expect_several_rails(&mut self) {
        self.expects_several_rails = true;
    }

    /// The peer or the lane whose queue pair joins the two ends' direct rails.
    #[inline]
    pub(crate) fn lane(&mut self, peer: Peer) -> Peer {
        self.peers[peer].direct.unwrap_or_else(|| self.choose_direct(peer))
    }

    #[cold]
    fn choose_direct(&mut self, peer: Peer) -> Peer {
        // With another route to move to, the peer's own link would leave the work's keys behind.
        let is_direct =
            self.is_up(peer) && matches!(self.routes(peer), [only] if (only.rail, only.far_rail) == (0, 0));
        let has_lane = self.peers[peer].lanes.first().is_some_and(|&lane| self.link(lane).is_some());
        if is_direct || !(has_lane || self.expects_several_rails && self.reach(peer)) {
            self.peers[peer].direct = is_direct.then_some(peer);
            return peer;
        }
        let lane = self.lane_numbered(peer, DIRECT);
        self.peers[peer].direct = Some(lane);
        match self.peers[lane].stage {
            // The halves have come with a parcel, and both ends have said since that they joined them.
            Stage::Joining if self.peers[lane].is_from_parcel => self.bring_up(lane),
            Stage::Idle | Stage::Lost(_) => {
                self.peers[lane].stage = Stage::CALLING;
                self.offer_direct_lane(peer);
            }
            _ => {}
        }
        lane
    }

    /// Goes on with a direct lane that was chosen, once its owner is up.
    pub(super) fn offer_direct_lane(&mut self, peer: Peer) {
        if self.is_up(peer) && self.peers[peer].direct.is_some_and(|direct| direct != peer) {
            let lane = self.lane_numbered(peer, DIRECT);
            self.want_lane(lane);
        }
    }

    /// Starts making a lane, unless that has begun.
    pub(super) fn want_lane(&mut self, lane: Peer) {
        if self.link(lane).is_some() || self.peers[lane].mending.is_some() {
            return;
        }
        self.dress_lane(lane);
        self.peers[lane].stage = Stage::Joining;
        match self.route_of_lane(self.owner_of(lane), self.peers[lane].number) {
            Ok(route) => {
                self.peers[lane].route = route;
                self.on_link_down(lane, "it has yet to be made".into());
            }
            Err(cause) => self.give_up_lane(lane, &cause.to_string()),
        }
    }

    /// Names a lane as its owner is named.
    pub(super) fn dress_lane(&mut self, lane: Peer) {
        let owner = &self.peers[self.owner_of(lane)];
        (self.peers[lane].rank, self.peers[lane].identity) = (owner.rank, owner.identity.clone());
    }

    /// Whether a link is waited for through an outage. Any other is given up when an attempt at it fails.
    pub(super) fn is_essential(&self, link: Peer) -> bool {
        self.is_up(link) && !self.is_stripe(link) || self.peers[link].number == DIRECT
    }

    pub(super) fn give_up_lane(&mut self, lane: Peer, cause: &str) {
        if self.peers[self.owner_of(lane)].leads {
            self.tell_peer(lane, Move::GiveUp(cause.to_owned()));
        }
        self.abandon_lane(lane, cause);
    }

    /// Does without a lane that is not up. Its owner goes on, unless work waits for the lane.
    pub(super) fn abandon_lane(&mut self, lane: Peer, cause: &str) {
        if self.peers[lane].ledger.has_early_work() || self.is_up(lane) && !self.is_stripe(lane) {
            return self.lose(lane, cause);
        }
        let error =
            error!(PeerFailed, "a further queue pair to {} cannot be made: {cause}", self.peers[lane]);
        tracing::info!("{error}");
        self.end_mend(lane);
        self.drop_link(lane);
        self.peers[lane].troubled_since = Some(self.now());
        self.peers[lane].stage = Stage::Lost(Loss { error, orderly: false });
        self.tell(ConnectionEvent::Parcel);
    }

    /// The peer itself, its lane or its stripe, if there can be one with this number.
    pub(super) fn link_numbered(&mut self, peer: Peer, number: u8) -> Option<Peer> {
        if number == OWN {
            return self.transports.queue_pair(self.link(peer)).map(|_| peer);
        }
        let Some(route) = number.checked_sub(FIRST_STRIPE) else {
            return (number < Settings::MOST_QUEUE_PAIRS).then(|| self.lane_numbered(peer, number));
        };
        self.routes(peer).get(usize::from(route))?;
        self.peers[peer].stripes.iter().copied().find(|&it| self.peers[it].number == number).or_else(|| {
            let stripe = self.add_lane(peer, number);
            self.peers[peer].stripes.push(stripe);
            Some(stripe)
        })
    }

    fn add_lane(&mut self, peer: Peer, number: u8) -> Peer {
        let lane = self.add_peer(self.peers[peer].id);
        (self.peers[lane].owner, self.peers[lane].number) = (Some(peer), number);
        self.peers[lane].rank = self.peers[peer].rank;
        lane
    }

    fn lane_numbered(&mut self, peer: Peer, number: u8) -> Peer {
        while self.peers[peer].lanes.len() <= usize::from(number) {
            let lane = self.add_lane(peer, self.peers[peer].lanes.len() as u8);
            self.peers[peer].lanes.push(lane);
        }
        self.peers[peer].lanes[usize::from(number)]
    }

    /// The route of a lane. A neighbour's has none.
    fn route_of_lane(&self, peer: Peer, number: u8) -> Result<Option<u8>> {
        if number >= FIRST_STRIPE {
            return Ok(Some(number - FIRST_STRIPE));
        }
        if number != DIRECT || self.peers[peer].route.is_none() {
            return Ok(self.peers[peer].route);
        }
        let direct = self.routes(peer).iter().position(|route| (route.rail, route.far_rail) == (0, 0));
        let direct =
            direct.ok_or_else(|| error!(Device, "the ports that serve windows cannot reach each other"))?;
        Ok(Some(direct as u8))
    }

    /// Our half of the direct lane to a neighbour, for a parcel to carry. It is made unless it exists.
    pub(super) fn open_parcel_lane(&mut self, peer: Peer) -> Result<Endpoint> {
        let lane = self.lane_numbered(peer, DIRECT);
        if let Some((rc, index)) = self.transports.queue_pair(self.link(lane)) {
            return Ok(rc.endpoint(index));
        }
        self.dress_lane(lane);
        (self.peers[lane].stage, self.peers[lane].route) = (Stage::CALLING, None);
        self.open_queue_pair(lane)
    }

    pub(super) fn join_parcel_lane(&mut self, peer: Peer, half: &Endpoint) -> Result<()> {
        let lane = self.lane_numbered(peer, DIRECT);
        if matches!(self.peers[lane].stage, Stage::Dialling { .. })
            && self.connect_queue_pair(lane, half).transpose()?.is_some()
        {
            (self.peers[lane].stage, self.peers[lane].is_from_parcel) = (Stage::Joining, true);
        }
        Ok(())
    }
}
