//! Lanes: further queue pairs to a peer that is connected.
//!
//! A lane is a [`Peer`] of its own, which takes work and frames. Nothing orders it against its *owner* or
//! against another lane, and all of them are lost together. A routed network picks a path for each queue pair,
//! so lanes let one transfer use several. A neighbour's first lane carries the atomics that must go through
//! its adapter.
//!
//! ```text
//!   Lane(number, its half) ───────────────▶   either end may start, or both at once
//!   ◀─────────────── Lane(number, its half)
//!   LaneJoined(number) ◀─────────────────▶   from each, once it can receive
//! ```

use portcullis_verbs::Endpoint;

use super::contact::Step;
use super::peer::Stage;
use super::{Connections, Peer};
use crate::Result;

impl Connections {
    /// Starts making `count` lanes to a connected peer, unless that was tried. One that either end cannot
    /// make never comes up.
    pub(crate) fn open_lanes(&mut self, peer: Peer, count: u8) {
        if self.peers[peer].line.is_some() && self.is_up(peer) {
            for number in std::mem::replace(&mut self.peers[peer].lanes_tried, count)..count {
                if let Err(cause) = self.offer_lane(peer, number) {
                    tracing::info!("no more queue pairs to {}: {cause}", self.peers[peer]);
                }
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

    /// Tells the peer of our half of a lane, unless it has been told.
    fn offer_lane(&mut self, peer: Peer, number: u8) -> Result<()> {
        let lane = self.lane_numbered(peer, number);
        let Some(line) = self.peers[peer].line.filter(|_| self.link(lane).is_none()) else { return Ok(()) };
        let half = self.open_lane(peer, number)?;
        self.say(line, Step::Lane(number, half), &[])
    }

    pub(super) fn hear_lane(&mut self, peer: Peer, number: u8, half: &Endpoint) {
        let joined = self.offer_lane(peer, number).and_then(|()| self.join_lane(peer, number, half));
        let told = joined.and_then(|()| match self.peers[peer].line {
            Some(line) => self.say(line, Step::LaneJoined(number), &[]),
            None => Ok(()),
        });
        if let Err(cause) = told {
            tracing::info!("no more queue pairs to {}: {cause}", self.peers[peer]);
        }
    }

    /// Brings a lane up, once its other half is known to have been joined to ours.
    pub(super) fn confirm_lane(&mut self, peer: Peer, number: u8) -> Option<Peer> {
        let &lane = self.peers[peer].lanes.get(usize::from(number))?;
        if matches!(self.peers[lane].stage, Stage::Joining) {
            self.bring_up(lane);
        }
        Some(lane)
    }

    fn lane_numbered(&mut self, peer: Peer, number: u8) -> Peer {
        while self.peers[peer].lanes.len() <= usize::from(number) {
            let lane = self.add_peer(self.peers[peer].id);
            self.peers[lane].owner = Some(peer);
            self.peers[peer].lanes.push(lane);
        }
        self.peers[peer].lanes[usize::from(number)]
    }

    /// Our half of a lane, which is made unless it exists.
    pub(super) fn open_lane(&mut self, peer: Peer, number: u8) -> Result<Endpoint> {
        let lane = self.lane_numbered(peer, number);
        if let Some((rc, index)) = self.transports.queue_pair(self.link(lane)) {
            return Ok(rc.endpoint(index));
        }
        (self.peers[lane].rank, self.peers[lane].identity) =
            (self.peers[peer].rank, self.peers[peer].identity.clone());
        self.peers[lane].stage = Stage::CALLING;
        self.open_queue_pair(lane)
    }

    pub(super) fn join_lane(&mut self, peer: Peer, number: u8, half: &Endpoint) -> Result<()> {
        if let Some(&lane) = self.peers[peer].lanes.get(usize::from(number))
            && matches!(self.peers[lane].stage, Stage::Dialling { .. })
            && self.connect_queue_pair(lane, half).transpose()?.is_some()
        {
            self.peers[lane].stage = Stage::Joining;
        }
        Ok(())
    }
}
