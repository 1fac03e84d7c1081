//! The connections' part in a [`Report`]: the peers, with their credits and backlogs.

use std::time::Duration;

use super::peer::Stage;
use super::{Connections, Peer};
use crate::inspect::{Item, Report, Section};

impl Connections {
    /// The favourite rail, as `NAME:PORT`.
    pub(crate) fn device_name(&self) -> Option<String> {
        self.rails.preferred().next().map(|(_, rail)| rail.name())
    }

    /// Since when, and why, no path has reached a peer that is waited for.
    fn outage_of(&self, peer: Peer) -> Option<(Duration, &str)> {
        let state = &self.peers[peer];
        let mending = state.mending.as_ref().zip(state.troubled_since).map(|(it, since)| (since, &*it.cause));
        mending.or(state.silence.as_ref().map(|silence| (silence.since, &*silence.cause)))
    }

    /// One line on the connection to a peer for which `backlog` messages wait.
    pub(crate) fn describe(&self, peer: Peer, backlog: usize) -> String {
        let state = &self.peers[peer];
        let link = match (&state.stage, self.traits(peer)) {
            (Stage::Parting(loss) | Stage::Lost(loss), _) => return loss.error.to_string(),
            (Stage::Idle, _) => "not connected".to_owned(),
            (Stage::Up, Some(traits)) => {
                traits.credits.map_or(traits.kind.to_string(), |it| format!("{}, {it} credits", traits.kind))
            }
            _ => "connecting".to_owned(),
        };
        let link = self.outage_of(peer).map_or(link, |(since, cause)| {
            let (seconds, limit) = ((self.now() - since).as_secs(), self.outage.as_secs());
            format!("no path for {seconds} s, of the {limit} s that PORTCULLIS_OUTAGE allows ({cause})")
        });
        format!("{state}: {link}, {backlog} messages waiting for room")
    }

    /// Lists the peers that have been called. Those in trouble come first, and those that have left last.
    pub(crate) fn explain(&self, backlog: impl Fn(Peer) -> usize, report: &mut Report) {
        let standing = |peer| match &self.peers[peer].stage {
            Stage::Idle => None,
            _ if self.outage_of(peer).is_some() => Some((0, "unreachable")),
            Stage::Up => Some((if backlog(peer) > 0 { 2 } else { 3 }, "up")),
            Stage::Parting(loss) | Stage::Lost(loss) if loss.orderly => Some((4, "left")),
            Stage::Parting(_) | Stage::Lost(_) => Some((0, "failed")),
            _ => Some((1, "connecting")),
        };
        let mut peers: Vec<_> = self.peers.all().filter_map(|peer| Some((standing(peer)?, peer))).collect();
        peers.sort_unstable();
        for ((_, standing), peer) in peers {
            report.add(Section::Peers, || {
                Item::new(self.describe(peer, backlog(peer)))
                    .with("rank", self.peers[peer].rank)
                    .with("id", self.id_of(peer).to_string())
                    .with("state", standing)
                    .with("fabric", self.kind_towards(peer).map(|kind| kind.to_string()))
                    .with("device", self.adapter_towards(peer).map(|adapter| adapter.rail.name()))
                    .with("credits", self.traits(peer).and_then(|traits| traits.credits))
                    .with("backlog", backlog(peer))
            });
        }
    }
}
