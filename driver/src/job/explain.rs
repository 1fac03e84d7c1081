//! The job's part in a [`Report`]: its wire-up, its broadcasts and its dead.

use super::relay::Relay;
use crate::Rank;
use crate::inspect::{Item, LISTED_UNASKED, Report, Section, Topic, ranks};
use crate::node::Core;

impl Relay {
    pub(super) fn describe(&self, topic: Topic) -> Option<String> {
        match topic {
            Topic::Broadcast(id) => {
                self.awaited_by(id).next()?;
                Some(format!("a broadcast waits for {} to pass it on", ranks(self.awaited_by(id))))
            }
            Topic::BroadcastTag(tag) => {
                let others: Vec<_> = self.inbox.tags().take(LISTED_UNASKED).collect();
                let others = if others.is_empty() {
                    String::new()
                } else {
                    format!(", but some with the tags {others:?}")
                };
                Some(format!("no broadcast with the tag {tag} has come{others}"))
            }
            _ => None,
        }
    }

    pub(super) fn explain_job(&self, core: &Core, report: &mut Report) {
        report.place = Some((self.rank.0, self.tree.size()));
        if core.membership.processes().is_empty() {
            let awaited = self.silent_child().or(self.tree.parent(self.rank.0)).map(Rank);
            let awaited =
                awaited.map(|rank| format!(", and has not heard from rank {rank}")).unwrap_or_default();
            report.add(Section::Hints, || {
                Item::new(format_args!("this rank is still joining the job{awaited}"))
            });
        }
        for (_, death) in core.membership.deaths() {
            report.add(Section::Hints, || Item::new(death));
        }
        for tag in self.inbox.tags() {
            report.add(Section::Unexpected, || {
                let item = Item::new(format_args!("broadcasts with the tag {tag} are unreceived"));
                item.with("layer", "broadcast").with("tag", tag)
            });
        }
    }
}
