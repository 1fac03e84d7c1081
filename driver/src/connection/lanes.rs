//! Lanes: further queue pairs to a peer that is connected.
//!
//! A lane is a [`Peer`] of its own, which takes work and frames. Nothing orders it against its *owner* or
//! against another lane, and once it is up, they are lost together. Lane 0 joins the two ends'
//! [direct rails](super::rails), for one-sided work where the owner's own link does not. The others take their
//! owner's route. A routed network picks a path for each queue pair, so they let one transfer use several.
//!
//! ```text
//!   Lane(number, its half) ───────────────▶   either end may start, or both at once
//!   ◀─────────────── Lane(number, its half)
//!   LaneJoined(number) ◀─────────────────▶   from each, once it can receive; the other then proves the lane
//! ```

use portcullis_verbs::Endpoint;

use super::contact::Step;
use super::peer::{Loss, Stage};
use super::{ConnectionEvent, Connections, Peer};
use crate::Result;
use crate::error::error;

const DIRECT: u8 = 0;

impl Connections {
    /// Starts making `count` lanes on a connected peer's route, unless that was tried. One that either end
    /// cannot make never comes up.
    pub(crate) fn open_lanes(&mut self, peer: Peer, count: u8) {
        if self.peers[peer].line.is_some() && self.is_up(peer) {
            for number in std::mem::replace(&mut self.peers[peer].lanes_tried, count) + 1..=count {
                self.step_lane(peer, number, |this| this.offer_lane(peer, number));
            }
        }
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
        let is_direct =
            self.is_up(peer) && self.route(peer).is_some_and(|it| (it.rail, it.far_rail) == (0, 0));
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
            self.step_lane(peer, DIRECT, |this| this.offer_lane(peer, DIRECT));
        }
    }

    fn step_lane(&mut self, peer: Peer, number: u8, step: impl FnOnce(&mut Self) -> Result<()>) {
        if let Err(cause) = step(self) {
            let lane = self.lane_numbered(peer, number);
            self.abandon_lane(lane, &cause.to_string());
        }
    }

    /// Gives up a lane that has never been up. Its owner goes on, unless work waits for the lane.
    pub(super) fn abandon_lane(&mut self, lane: Peer, cause: &str) {
        if self.peers[lane].ledger.has_early_work() {
            return self.lose(lane, cause);
        }
        let error =
            error!(PeerFailed, "a further queue pair to {} cannot be made: {cause}", self.peers[lane]);
        tracing::info!("{error}");
        self.drop_unproved_link(lane);
        self.peers[lane].stage = Stage::Lost(Loss { error, orderly: false });
        self.tell(ConnectionEvent::Parcel);
    }

    /// Tells the peer of our half of a lane, unless it has been told.
    fn offer_lane(&mut self, peer: Peer, number: u8) -> Result<()> {
        let lane = self.lane_numbered(peer, number);
        let Some(line) = self.peers[peer].line.filter(|_| self.link(lane).is_none()) else { return Ok(()) };
        let half = self.open_lane(peer, number)?;
        self.say(line, Step::Lane(number, half), &[])
    }

    pub(super) fn hear_lane(&mut self, peer: Peer, number: u8, half: &Endpoint) {
        self.step_lane(peer, number, |this| {
            this.offer_lane(peer, number)?;
            this.join_lane(peer, number, half)?;
            let Some(line) = this.peers[peer].line else { return Ok(()) };
            this.say(line, Step::LaneJoined(number), &[])
        });
    }

    pub(super) fn hear_lane_joined(&mut self, peer: Peer, number: u8) {
        let lane = self.lane_numbered(peer, number);
        if matches!(self.peers[lane].stage, Stage::Joining) {
            self.prove(lane, None);
        }
    }

    fn lane_numbered(&mut self, peer: Peer, number: u8) -> Peer {
        while self.peers[peer].lanes.len() <= usize::from(number) {
            let lane = self.add_peer(self.peers[peer].id);
            (self.peers[lane].owner, self.peers[lane].rank) = (Some(peer), self.peers[peer].rank);
            self.peers[peer].lanes.push(lane);
        }
        self.peers[peer].lanes[usize::from(number)]
    }

    /// The route of a lane, which both ends must work out alike. A neighbour's has none.
    fn route_of_lane(&self, peer: Peer, number: u8) -> Result<Option<u8>> {
        if number != DIRECT || self.peers[peer].route.is_none() {
            return Ok(self.peers[peer].route);
        }
        let direct = self.routes(peer).iter().position(|route| (route.rail, route.far_rail) == (0, 0));
        let direct =
            direct.ok_or_else(|| error!(Device, "the ports that serve windows cannot reach each other"))?;
        Ok(Some(direct as u8))
    }

    /// Our half of a lane, which is made unless it exists.
    fn open_lane(&mut self, peer: Peer, number: u8) -> Result<Endpoint> {
        let lane = self.lane_numbered(peer, number);
        if let Some((rc, index)) = self.transports.queue_pair(self.link(lane)) {
            return Ok(rc.endpoint(index));
        }
        (self.peers[lane].rank, self.peers[lane].identity) =
            (self.peers[peer].rank, self.peers[peer].identity.clone());
        (self.peers[lane].stage, self.peers[lane].route) =
            (Stage::CALLING, self.route_of_lane(peer, number)?);
        self.open_queue_pair(lane)
    }

    /// Says whether the lane was waiting for its other half.
    fn join_lane(&mut self, peer: Peer, number: u8, half: &Endpoint) -> Result<bool> {
        let lane = self.lane_numbered(peer, number);
        let is_joined = matches!(self.peers[lane].stage, Stage::Dialling { .. })
            && self.connect_queue_pair(lane, half).transpose()?.is_some();
        if is_joined {
            (self.peers[lane].stage, self.peers[lane].is_from_parcel) = (Stage::Joining, false);
        }
        Ok(is_joined)
    }

    /// Our half of the direct lane to a neighbour, for a parcel to carry.
    pub(super) fn open_parcel_lane(&mut self, peer: Peer) -> Result<Endpoint> {
        self.open_lane(peer, DIRECT)
    }

    pub(super) fn join_parcel_lane(&mut self, peer: Peer, half: &Endpoint) -> Result<()> {
        if self.join_lane(peer, DIRECT, half)? {
            let lane = self.lane_numbered(peer, DIRECT);
            self.peers[lane].is_from_parcel = true;
        }
        Ok(())
    }
}
