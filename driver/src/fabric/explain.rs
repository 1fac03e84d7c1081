//! The fabric's part in a [`Report`]: its peers, with their credits and backlogs.

use super::Fabric;
use super::links::Route;
use super::peer::Stage;
use crate::inspect::{Item, Report, Section};

impl Fabric {
    /// The adapter in use, as `NAME:PORT`.
    pub(crate) fn device_name(&self) -> Option<String> {
        self.rail().map(|rail| format!("{}:{}", rail.device.description().name, rail.port.number))
    }

    /// Lists the peers that have been called. Those in trouble come first, and those that have left last.
    pub(crate) fn explain(&self, report: &mut Report) {
        let standing = |peer| match &self.peers[peer].stage {
            Stage::Idle => None,
            Stage::Up => Some((if self.backlog(peer) > 0 { 2 } else { 3 }, "up")),
            Stage::Parting(loss) | Stage::Lost(loss) if loss.orderly => Some((4, "left")),
            Stage::Parting(_) | Stage::Lost(_) => Some((0, "failed")),
            _ => Some((1, "connecting")),
        };
        let mut peers: Vec<_> = self.peers.all().filter_map(|peer| Some((standing(peer)?, peer))).collect();
        peers.sort_unstable();
        for ((_, standing), peer) in peers {
            report.add(Section::Peers, || {
                let state = &self.peers[peer];
                let credits = match (state.route, &self.links.queues) {
                    (Some(Route::Queued(index)), Some(queues)) => Some(queues.credits(index)),
                    _ => None,
                };
                Item::new(self.describe(peer))
                    .with("rank", state.rank)
                    .with("id", state.id.to_string())
                    .with("state", standing)
                    .with("fabric", self.kind_towards(peer).map(|kind| kind.to_string()))
                    .with("credits", credits)
                    .with("backlog", self.backlog(peer))
            });
        }
    }
}
