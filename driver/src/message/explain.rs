//! What the message layer waits for, in words. Ranks are those of the job.

use super::sending::Stage;
use super::service::{Key, Messages, Operation};
use super::wire::{self, MESSAGES};
use crate::portals::direct::{Envelope, Wish};
use crate::portals::state::Portals;

/// How many operations, and how many unreceived messages, an explanation lists.
const LISTED: usize = 8;

pub(super) fn describe_wish(wish: Wish) -> String {
    let source = wish.source.map_or("any rank".into(), |rank| format!("rank {rank}"));
    let tag = wire::wished_tag(wish).map_or("any tag".into(), |tag| format!("tag {tag}"));
    format!("a message from {source} with {tag} in context {}", wire::context_of(wish.bits))
}

fn describe_message(Envelope { bits, data, rank, .. }: Envelope) -> String {
    let (tag, context) = (wire::tag_of(bits), wire::context_of(bits));
    format!("{data} bytes from rank {rank} with tag {tag} in context {context} are unreceived")
}

/// The first few lines, and then how many more there are.
fn abridge<T>(mut items: impl Iterator<Item = T>, describe: impl Fn(T) -> String, noun: &str) -> Vec<String> {
    let mut lines: Vec<String> = items.by_ref().take(LISTED).map(describe).collect();
    lines.extend(Some(items.count()).filter(|&more| more > 0).map(|more| format!("and {more} more {noun}")));
    lines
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
            Operation::Pulling(pull) => format!(
                "a receive is pulling {} bytes from rank {}, and has asked for {}",
                pull.wanted, pull.summary.source, pull.asked
            ),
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

    pub(super) fn describe_unreceived(portals: &Portals<'_>) -> Vec<String> {
        abridge(portals.headers(MESSAGES), |(_, envelope)| describe_message(envelope), "unreceived messages")
    }

    /// A line for each thing that waits.
    pub(crate) fn explain(&self, portals: &Portals<'_>) -> Vec<String> {
        let waiting = self.operations.iter().map(|(key, _)| key).filter(|&key| !self.has_ended(key));
        let mut lines = abridge(waiting, |key| self.describe(key), "operations");
        lines.extend(Self::describe_unreceived(portals));
        lines.extend(self.recovery.explain());
        lines
    }
}
