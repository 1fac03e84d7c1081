//! A public interface's counters and their triggers, its queues, portals and unanswered operations.
//! Objects go by the handles that C programs hold.

use crate::connection::Connections;
use crate::inspect::{Item, List, Report, Section, Topic};
use crate::portals::address::NO_RANK;
use crate::portals::counter::CounterState;
use crate::portals::initiator::Wanted;
use crate::portals::state::State;
use crate::portals::table::Id;
use crate::portals::trigger::Deferred;
use crate::portals::{Action, Count, Event, Refusals, Transfer};

/// How many triggers of one counter are shown.
const LISTED_TRIGGERS: usize = 3;

impl State {
    pub(in crate::portals) fn explain(&self, connections: &Connections, report: &mut Report) {
        report.place =
            report.place.or((self.map.own != NO_RANK).then_some((self.map.own.0, self.map.ids.len() as u32)));
        self.explain_lists(report);
        self.explain_refusals(report);
        for (_, awaited) in self.awaited.iter() {
            report.add(Section::Transfers, || {
                let (bytes, target, portal) =
                    (awaited.requested, connections.name_of(awaited.peer), awaited.portal);
                let wanted = if let Wanted::Ack(..) = awaited.wanted { "ack" } else { "reply" };
                let text = format!(
                    "an operation of {bytes} bytes on portal {portal} of {target} waits for its {wanted}"
                );
                Item::new(text).with("bytes", bytes)
            });
        }
        for (_, transit) in self.transits.iter() {
            let peer = connections.name_of(transit.peer());
            report
                .add(Section::Transfers, || Item::new(format_args!("data is on its way to or from {peer}")));
        }
        // Those that hold triggers back come first.
        for has_triggers in [true, false] {
            for id in self.counters.select(|counter| counter.triggers().next().is_some() == has_triggers) {
                report.add(Section::Counters, || self.explain_counter(id, &self.counters[id]));
            }
        }
        for id in self.event_queues.select(|_| true) {
            report.add(Section::EventQueues, || {
                let (events, capacity) = self.event_queues[id].fill();
                let item = Item::new(format_args!("queue {id:#x} holds {events} of {capacity} events"));
                item.with("handle", id.get()).with("events", events).with("capacity", capacity)
            });
        }
        self.explain_portals(report);
    }

    fn explain_refusals(&self, report: &mut Report) {
        let Refusals { dropped, permission_violations, operation_violations } = self.status;
        if let Some(Event { kind, peer, portal, match_bits, failure: Some(failure), .. }) = self.last_refused
        {
            let count = dropped + permission_violations + operation_violations;
            report.add(Section::Hints, || {
                Item::new(format_args!(
                    "operations refused here: {count}; the latest was a {kind:?} from {peer} with match bits \
                     {match_bits:#x} on portal {portal}, because {failure}"
                ))
            });
        }
    }

    fn explain_portals(&self, report: &mut Report) {
        for (index, portal) in
            self.portals.iter().enumerate().filter_map(|(it, open)| Some((it, open.as_ref()?)))
        {
            report.add(Section::Portals, || {
                let (priority, overflow) = (portal.priority.len(), portal.overflow.len());
                let queue = portal.events.map_or("no queue".into(), |queue| format!("queue {:#x}", queue.0));
                let standing = if portal.is_enabled { "" } else { " is DISABLED, and" };
                Item::new(format_args!(
                    "portal {index} ({:?}){standing} has {priority} entries, {overflow} overflow entries and {queue}",
                    self.kind
                ))
                .with("portal", index)
                .with("enabled", portal.is_enabled)
            });
        }
    }

    fn explain_counter(&self, id: Id, counter: &CounterState) -> Item {
        let Count { success, failure } = counter.count();
        let mut triggers: Vec<_> = counter.triggers().collect();
        triggers.sort_unstable();
        let mut text = format!("counter {id:#x} is at {success}, with {failure} failures");
        let mut listed = Vec::new();
        for &(threshold, _, trigger) in triggers.iter().take(LISTED_TRIGGERS) {
            let action = self.describe_trigger(&self.triggers[trigger]);
            text += &format!("; at {threshold}, {action}");
            listed.push(Item::new(action).with("threshold", threshold));
        }
        if triggers.len() > listed.len() {
            text += &format!("; and {} more triggers", triggers.len() - listed.len());
        }
        let item = Item::new(text).with("handle", id.get()).with("success", success).with("failure", failure);
        item.with("triggers", List { count: triggers.len(), items: listed })
    }

    fn describe_trigger(&self, trigger: &Deferred) -> String {
        let transfer = |what, Transfer { length, target, portal, match_bits, .. }: &Transfer| {
            format!("{what} of {length} bytes on portal {portal} of {target} with match bits {match_bits:#x}")
        };
        match trigger {
            Deferred::Action(Action::Put(it)) => transfer("a put", it),
            Deferred::Action(Action::Get(it)) => transfer("a get", it),
            Deferred::Action(Action::Atomic(it, ..) | Action::Fetch(it, _)) => transfer("an atomic", it),
            Deferred::Action(Action::Increment(counter, more)) => {
                format!("counter {:#x} rises by {}", counter.0, more.success)
            }
            Deferred::Action(Action::SetCount(counter, count)) => {
                format!("counter {:#x} is set to {}", counter.0, count.success)
            }
            Deferred::Action(Action::Unlink(entry)) => format!("entry {:#x} is unlinked", entry.0),
            Deferred::Work(_) => "deferred work".into(),
            Deferred::Append(entry) => format!("entry {entry:#x} is appended"),
        }
    }

    /// What a wait is for, if that is an object of this interface.
    pub(in crate::portals) fn describe(&self, topic: Topic) -> Option<String> {
        let (words, others) = match topic {
            Topic::Event { queue, others } => {
                self.event_queues.get(Id::new(queue)?)?;
                (format!("it waits for an event on queue {queue:#x}"), others)
            }
            Topic::Count { counter, threshold, others } => {
                let success = self.counters.get(Id::new(counter)?)?.count().success;
                let goal = threshold.map_or("move".into(), |threshold| format!("reach {threshold}"));
                (format!("it waits for counter {counter:#x} to {goal} from {success}"), others)
            }
            _ => return None,
        };
        Some(if others == 0 { words } else { format!("{words}, or for one of {others} more") })
    }
}
