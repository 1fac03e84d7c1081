//! What a worker's endpoints hold and wait for, in their users' words.

use std::collections::BTreeMap;

use super::Address;
use super::completion::{Kind, Notice, Queue};
use super::flow::SHARE;
use super::receiving::Posted;
use super::sending::{Outgoing, Stage};
use super::service::Endpoints;
use super::unexpected::{Kept, Payload};
use crate::connection::Peer;
use crate::inspect::{Item, Report, Section, Topic};
use crate::portals::state::Portals;

/// How many receives, and how many unexpected messages, are compared in the search for a near miss.
const COMPARED: usize = 64;

fn describe_receive(posted: &Posted) -> String {
    let source = posted.source.map_or("anyone".into(), |source| source.to_string());
    let tag = match posted.tag {
        None => "no tag".into(),
        Some((_, u64::MAX)) => "any tag".into(),
        Some((tag, 0)) => format!("tag {tag:#x}"),
        Some((tag, ignored)) => format!("tag {tag:#x}, ignoring {ignored:#x}"),
    };
    let verb = if posted.entry.is_some() { "wants" } else { "is taking" };
    format!("a receive of endpoint {} {verb} a message from {source} with {tag}", posted.endpoint)
}

fn describe_kept(Kept { envelope, payload, claimant }: &Kept) -> String {
    let tag =
        if envelope.kind == Kind::Receive { "no tag".into() } else { format!("tag {:#x}", envelope.tag) };
    let place = if matches!(payload, Payload::AtSender { .. }) { ", and waits at its sender" } else { "" };
    let claim = if claimant.is_some() { "; it is claimed" } else { "" };
    let (length, source, endpoint) = (envelope.length, envelope.peer, envelope.endpoint);
    format!(
        "a message of {length} bytes from {source} with {tag} has come for endpoint {endpoint}{place}{claim}"
    )
}

fn describe_transfer(outgoing: &Outgoing) -> String {
    let transfer = &outgoing.transfer;
    let (bits, length) = (transfer.message.match_bits, transfer.payload.len().max(transfer.result.len()));
    let what = match transfer.kind {
        Kind::Send => format!("a message of {length} bytes to"),
        Kind::TaggedSend => format!("a message of {length} bytes with tag {bits:#x} to"),
        Kind::Write => format!("a write of {length} bytes to"),
        Kind::Read => format!("a read of {length} bytes from"),
        _ => format!("an atomic of {length} bytes on"),
    };
    let state = match outgoing.stage {
        Stage::Fenced => "waits behind a fence",
        Stage::Starved => "waits for room at its receiver",
        Stage::Launched if outgoing.is_offered => "waits to be received",
        Stage::Launched if outgoing.tokens > 0 => "is on its way",
        Stage::Launched => "waits for its answer",
    };
    format!("{what} {} {state}", transfer.to)
}

impl Endpoints {
    pub(super) fn explain_endpoints(&mut self, portals: &mut Portals<'_>, report: &mut Report) {
        for (_, posted) in self.posted.iter() {
            report.add(Section::Receives, || {
                Item::new(describe_receive(posted)).with("endpoint", posted.endpoint)
            });
        }
        let kept = Vec::from_iter(
            self.unexpected
                .messages
                .select(|_| true)
                .into_iter()
                .map(|id| &self.unexpected.messages[id].value),
        );
        for kept in &kept {
            report.add(Section::Unexpected, || {
                Item::new(describe_kept(kept)).with("bytes", kept.envelope.length)
            });
        }
        for (_, posted) in
            self.posted.iter().filter(|(_, it)| it.entry.is_some() && it.tag.is_some()).take(COMPARED)
        {
            let is_near = |source: Address, kept: &Kept| {
                (kept.envelope.peer, kept.envelope.endpoint, kept.envelope.kind, kept.claimant)
                    == (source, posted.endpoint, Kind::TaggedReceive, None)
            };
            if let Some(kept) =
                kept.iter().take(COMPARED).find(|it| is_near(posted.source.unwrap_or(it.envelope.peer), it))
            {
                let (wanted, found) = (describe_receive(posted), describe_kept(kept));
                report.add(Section::Hints, || {
                    Item::new(format_args!("only the tag differs: {wanted}, and {found}"))
                });
            }
        }
        for (_, outgoing) in &self.outgoing {
            report.add(Section::Transfers, || Item::new(describe_transfer(outgoing)));
        }
        for (key, queue) in self.queues.iter().enumerate().filter(|(_, it)| it.is_open) {
            let count = queue.completions.len();
            report.add(Section::EventQueues, || {
                Item::new(format_args!("completion queue {key} holds {count} completions"))
                    .with("events", count)
            });
        }
        self.explain_deferred(portals, report);
        for (peer, pair) in self.pairs.iter().enumerate().filter(|(_, it)| it.withheld > 0) {
            let (name, withheld) =
                (portals.core.active.connections.name_of(Peer(peer as u32)), pair.withheld);
            report.add(Section::Shares, || {
                Item::new(format_args!(
                    "the overflow space is full, and {name} has {withheld} of its own {SHARE} bytes unreceived here"
                ))
            });
        }
    }

    fn explain_deferred(&self, portals: &Portals<'_>, report: &mut Report) {
        let mut counters = BTreeMap::new();
        for deferred in self.deferrals.waiting.values() {
            let (_, waiting, lowest) =
                counters.entry(deferred.counter.to_bits()).or_insert((deferred.counter, 0, u64::MAX));
            (*waiting, *lowest) = (*waiting + 1, deferred.threshold.min(*lowest));
        }
        for (handle, (counter, waiting, lowest)) in counters {
            let count = portals.count(counter).unwrap_or_default();
            report.add(Section::Counters, || {
                Item::new(format_args!(
                    "counter {handle:#x} is at {}, with {} failures; {waiting} operations wait for it, the first for {lowest}",
                    count.success, count.failure
                ))
            });
        }
    }

    pub(super) fn describe_topic(&self, topic: Topic) -> Option<String> {
        match topic {
            Topic::Completion(queue) => Some(format!("it waits for a completion on queue {queue}")),
            Topic::Request(key) => {
                let is_meant =
                    |notice: Notice| (notice.queue, notice.context) == (Queue::REQUESTS, key as u64);
                let receive = self.posted.iter().find(|(_, it)| is_meant(it.notice));
                let transfer = || self.outgoing.iter().find(|(_, it)| is_meant(it.transfer.notice));
                receive
                    .map(|(_, it)| describe_receive(it))
                    .or_else(|| transfer().map(|(_, it)| describe_transfer(it)))
            }
            _ => None,
        }
    }
}
