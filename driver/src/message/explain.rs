//! What the message layer waits for, in words. Ranks are those of the job.

use super::reading::Read;
use super::sending::Stage;
use super::service::{Key, Messages, Operation};
use super::wire::{self, MESSAGES, ReceivePattern};
use crate::inspect::{Item, LISTED_UNASKED, Report, Section, Topic};
use crate::portals::explain::Dialect;
use crate::portals::state::Portals;

const DIALECT: Dialect = Dialect {
    layer: "messages",
    receive: "a receive",
    context: (wire::MOST_CONTEXTS as u64 - 1) << 32,
    source: 0,
    tag: u32::MAX as u64,
};

fn describe_pattern(pattern: ReceivePattern) -> String {
    let source = pattern.source.map_or("any rank".into(), |rank| format!("rank {rank}"));
    let tag = pattern.tag.map_or("any tag".into(), |tag| format!("tag {tag}"));
    format!("a message from {source} with {tag} in context {}", pattern.context)
}

impl Messages {
    pub(super) fn describe_limit(&self, sender: u32, receiver: u32) -> String {
        let part = match self.options.shares {
            true => format!("rank {sender}'s share, {} bytes, of ", self.options.share(self.lanes.len())),
            false => String::new(),
        };
        format!(
            "unreceived messages fill {part}rank {receiver}'s overflow space of {} bytes \
             (PORTCULLIS_OVERFLOW, or the option `overflow_size`)",
            self.options.overflow_size
        )
    }

    /// What an operation waits for.
    pub(super) fn describe(&self, key: Key) -> String {
        match &self.operations[key] {
            Operation::Posted(posted) => format!("a receive waits for {}", describe_pattern(posted.pattern)),
            Operation::Reading(read) => {
                let Read { wanted, summary, .. } = &self.reads[*read];
                format!("a receive is reading {wanted} bytes from rank {}", summary.source)
            }
            Operation::Sending(send) => {
                let reason = match send.stage {
                    Stage::Announced if !send.is_squeezed(self.longest_eager) => "its receive".into(),
                    Stage::Unacked if !self.pairs.get(&send.target).is_some_and(|pair| pair.is_barred) => {
                        "its ack".into()
                    }
                    _ => format!("room: {}", self.describe_limit(self.rank, send.target)),
                };
                let (length, tag) = (send.buffer.len(), wire::tag_of(send.bits));
                format!("a send of {length} bytes to rank {} with tag {tag} waits for {reason}", send.target)
            }
            Operation::Done(_) | Operation::Failed(_) | Operation::Vacant(_) => {
                "an operation has ended".into()
            }
        }
    }

    pub(super) fn describe_topic(&self, topic: Topic) -> Option<String> {
        match topic {
            Topic::Message(key) => {
                self.operations.get(key).filter(|_| !self.has_ended(key)).map(|_| self.describe(key))
            }
            Topic::Probe { context, source, tag } => Some(format!(
                "a probe waits for {}",
                describe_pattern(ReceivePattern { context, source, tag })
            )),
            _ => None,
        }
    }

    pub(super) fn explain_messages(&mut self, portals: &mut Portals<'_>, report: &mut Report) {
        let unreceived =
            Vec::from_iter(self.unreceived.envelopes().map(|it| (it.key(), it.summary.length as u64)));
        portals.explain_lists(MESSAGES, &DIALECT, &unreceived, report);
        for (key, operation) in self.operations.iter() {
            let (bytes, rank) = match operation {
                &Operation::Reading(read) => (self.reads[read].wanted, self.reads[read].summary.source),
                Operation::Sending(send) => (send.buffer.len(), send.target),
                _ => continue,
            };
            report.add(Section::Transfers, || {
                Item::new(self.describe(key)).with("bytes", bytes).with("rank", rank)
            });
        }
        self.recovery
            .describe()
            .into_iter()
            .for_each(|words| report.add(Section::Hints, || Item::new(words)));
        report.recoveries = self.statistics.recoveries;

        let share = self.options.share(self.lanes.len());
        let mut used: Vec<_> =
            (0_u32..).zip(&self.lanes).filter(|(_, it)| (it.credit as usize) < share).collect();
        used.sort_by_key(|(_, lane)| lane.credit);
        for (rank, lane) in used {
            report.add(Section::Shares, || {
                let item =
                    Item::new(format_args!("{} of {share} bytes are left at rank {rank}", lane.credit));
                item.with("rank", rank).with("left", lane.credit).with("bytes", share)
            });
        }
    }

    /// The lines of some sections of this layer's report.
    pub(super) fn lines(&mut self, portals: &mut Portals<'_>, sections: &[Section]) -> Vec<String> {
        let mut report = Report::new(LISTED_UNASKED);
        self.explain_messages(portals, &mut report);
        sections.iter().flat_map(|&section| report.lines(section)).collect()
    }

    /// A line for each thing that waits.
    pub(super) fn summary(&mut self, portals: &mut Portals<'_>) -> Vec<String> {
        self.lines(portals, &[Section::Receives, Section::Transfers, Section::Unexpected, Section::Hints])
    }
}
