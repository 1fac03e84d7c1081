//! Stripes: a queue pair on each further rail, so that a long payload can use them all.
//!
//! A stripe is a [lane](super::lanes) that carries only the reads of a rendezvous, so it has nothing to replay. If it fails,
//! what it was reading is sent again by the peer's own link. A later payload has it made again.

use std::time::Duration;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::mending::OWN;
use super::peer::Stage;
use super::routes::Route;
use super::{Connections, Peer};
use crate::transport::Link;

/// Plus its route, a stripe's number.
pub(super) const FIRST_STRIPE: u8 = 128;

/// A stripe that could not be made is not tried again sooner.
const REST: Duration = Duration::from_secs(1);

/// A rail that is this many times slower than the best is probably the management network's.
const TOO_SLOW: u32 = 8;

/// Names one queue pair or ring of a connection, at both ends: a lane's number, and its epoch.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub(crate) struct Path(u32);

impl Connections {
    #[inline]
    pub(crate) fn own_path(&self, link: Peer) -> Path {
        Path(self.peers[link].epoch << 8 | u32::from(self.peers[link].number))
    }

    /// The link of a path to a peer, unless it has failed since.
    pub(crate) fn link_on(&self, peer: Peer, path: Path) -> Option<Link> {
        let mut links = std::iter::once(peer).chain(self.peers[peer].stripes.iter().copied());
        self.link(links.find(|&link| self.own_path(link) == path)?)
    }

    pub(super) fn is_stripe(&self, link: Peer) -> bool {
        (FIRST_STRIPE..OWN).contains(&self.peers[link].number)
    }

    /// The best routes to a peer that are `wanted`, and of which no two share a rail.
    pub(super) fn disjoint_routes(&self, peer: Peer, wanted: impl Fn(&Route) -> bool) -> Vec<u8> {
        let (mut near, mut far) = (0_u128, 0_u128);
        let mut is_free = |route: &Route| {
            let (ours, theirs) = (1 << (route.rail % 128), 1 << (route.far_rail % 128));
            let is_free = near & ours == 0 && far & theirs == 0;
            if is_free {
                (near, far) = (near | ours, far | theirs);
            }
            is_free
        };
        let routes = (0..OWN - FIRST_STRIPE).zip(self.routes(peer));
        routes.filter(|(_, route)| wanted(route) && is_free(route)).map(|(number, _)| number).collect()
    }

    /// At most so many paths for a payload, with their speeds, or none if it should take the peer's own link. It starts
    /// making those that are missing.
    pub(crate) fn stripes(&mut self, peer: Peer, most: usize) -> Vec<(Path, u32)> {
        let &[best, _, ..] = self.routes(peer) else { return Vec::new() };
        if most < 2 || self.peers[peer].owner.is_some() {
            return Vec::new();
        }
        let is_good = |route: &Route| {
            self.rails.is_near(route.rail)
                && route.is_in_subnet >= best.is_in_subnet
                && route.speed > best.speed / TOO_SLOW
        };
        let mut paths = Vec::new();
        for number in self.disjoint_routes(peer, is_good).into_iter().take(most) {
            let is_own = self.peers[peer].route == Some(number);
            let Some(link) = self.link_numbered(peer, if is_own { OWN } else { FIRST_STRIPE + number })
            else {
                break;
            };
            let state = &self.peers[link];
            match state.stage {
                Stage::Up => {
                    paths.push((self.own_path(link), self.routes(peer)[usize::from(number)].speed.max(1)))
                }
                Stage::Idle | Stage::Lost(_)
                    if state.troubled_since.is_none_or(|since| self.now() > since + REST) =>
                {
                    self.want_lane(link);
                }
                _ => {}
            }
        }
        paths.retain(|&(path, _)| self.link_on(peer, path).is_some());
        paths
    }
}
