//! What the message layer waits for, in words. Ranks are those of the job.

use super::pulling::Pull;
use super::sending::Stage;
use super::service::{Key, Messages, Operation};
use super::wire::{self, MESSAGES};
use crate::inspect::{Item, LISTED_UNASKED, Report, Section, Topic};
use crate::portals::direct::{Envelope, Wish};
use crate::portals::explain::Dialect;
use crate::portals::state::Portals;

const DIALECT: Dialect = Dialect {
    layer: "messages",
    receive: "a receive",
    context: (wire::MOST_CONTEXTS as u64 - 1) << 32,
    source: 0,
    tag: u32::MAX as u64,
    length: |event| event.header_data,
};

fn describe_wish(wish: Wish) -> String {
    let source = wish.source.map_or("any rank".into(), |rank| format!("rank {rank}"));
    let tag = wire::wished_tag(wish).map_or("any tag".into(), |tag| format!("tag {tag}"));
    format!("a message from {source} with {tag} in context {}", wire::context_of(wish.bits))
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
            Operation::Posted(posted) => format!("a receive waits for {}", describe_wish(posted.wish)),
            Operation::Pulling(pull) => {
                let Pull { wanted, summary, asked, .. } = &self.fragments.pulls[*pull];
                format!(
                    "a receive is pulling {wanted} bytes from rank {}, and has asked for {asked}",
                    summary.source
                )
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
            Operation::Done(_) | Operation::Failed(_) => "an operation has ended".into(),
        }
    }

    pub(super) fn describe_topic(&self, topic: Topic) -> Option<String> {
        match topic {
            Topic::Message(key) => {
                self.operations.get(key).filter(|_| !self.has_ended(key)).map(|_| self.describe(key))
            }
            Topic::Probe { bits, ignored, source } => {
                Some(format!("a probe waits for {}", describe_wish(Wish { bits, ignored, source })))
            }
            _ => None,
        }
    }

    pub(super) fn explain_messages(&mut self, portals: &mut Portals<'_>, report: &mut Report) {
        self.link_fresh(portals);
        portals.explain_lists(MESSAGES, &DIALECT, report);
        for (key, operation) in self.operations.iter() {
            let (bytes, rank) = match operation {
                &Operation::Pulling(pull) => {
                    (self.fragments.pulls[pull].wanted, self.fragments.pulls[pull].summary.source)
                }
                Operation::Sending(send) => (send.buffer.len(), send.target),
                _ => continue,
            };
            report.add(Section::Transfers, || {
                Item::new(self.describe(key)).with("bytes", bytes).with("rank", rank)
            });
        }
        for &Envelope { bits, data, rank, .. } in self.returned.envelopes() {
            report.add(Section::Unexpected, || {
                let (tag, context) = (wire::tag_of(bits), wire::context_of(bits));
                let words = format!("a dropped receive returned {data} bytes from rank {rank} with tag {tag} in context {context}");
                Item::new(words).with("bytes", data).with("rank", rank).with("tag", tag)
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
