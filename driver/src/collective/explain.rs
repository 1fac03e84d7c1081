//! The collectives in flight, and whom they wait for. Ranks are those of the job.

use std::collections::BTreeSet;

use super::Collectives;
use super::operation::{Operation, Phase};
use super::schedule::Action;
use crate::Rank;
use crate::inspect::{Item, LISTED_ON_REQUEST, Report, Section, ranks};

/// Ascending ranks, as in `0-3, 8`.
fn runs_of(members: &[Rank]) -> String {
    let mut runs = members.chunk_by(|one, next| one.0 + 1 == next.0);
    let name = |run: &[Rank]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let first = runs.by_ref().take(LISTED_ON_REQUEST).map(name).collect::<Vec<_>>().join(", ");
    match runs.flatten().count() {
        0 => first,
        more => format!("{first} and {more} more"),
    }
}

impl Collectives {
    /// The ranks whose messages an operation could take now, or else those that have yet to take its own.
    pub(super) fn awaited(&self, operation: &Operation) -> Vec<Rank> {
        let run = operation.run.as_ref().filter(|_| operation.phase == Phase::Running);
        let fired = run.iter().flat_map(|run| run.unfinished()).filter(|(.., progress)| progress.has_fired());
        let (receives, sends): (Vec<_>, _) =
            fired.partition(|(action, ..)| matches!(action, Action::Receive { .. }));
        let mut ranks: Vec<Rank> =
            if receives.is_empty() { sends } else { receives }.iter().map(|it| it.1).collect();
        ranks.sort_unstable();
        ranks.dedup();
        ranks
    }

    /// What an operation that has been called is, with the members that this rank believes in.
    pub(super) fn title(&self, key: usize) -> String {
        let Operation { call, name, team, .. } = self.operations[key];
        let members = runs_of(&self.teams[team].plan.members);
        format!("{call}, collective {} of the group [{members}]", name.number)
    }

    /// What an operation that has been called is, and whom it waits for.
    pub(super) fn describe(&self, key: usize) -> Option<String> {
        let operation = self.operations.get(key).filter(|operation| operation.phase != Phase::Uncalled)?;
        let awaited = self.awaited(operation);
        let elsewhere = awaited.iter().find_map(|&rank| self.call_elsewhere(rank, operation.name.group));
        let whom = if operation.phase == Phase::Deferred {
            "the members to agree on its number".into()
        } else if awaited.is_empty() {
            "its data to be taken".into()
        } else {
            ranks(awaited) + &elsewhere.unwrap_or_default()
        };
        Some(format!("{}, waits for {whom}", self.title(key)))
    }

    pub(super) fn explain_operations(&self, report: &mut Report) {
        let mut keys: Vec<usize> = (0..self.operations.len()).collect();
        keys.sort_by_key(|&key| self.operations[key].name.number);
        for key in keys {
            let operation = &self.operations[key];
            let item = |text, awaited: &[Rank]| {
                let first: Vec<_> = awaited.iter().take(LISTED_ON_REQUEST).map(|rank| rank.0).collect();
                let item = Item::new(text).with("number", operation.name.number);
                item.with("called", operation.phase != Phase::Uncalled).with("waits_for", first)
            };
            if operation.phase != Phase::Uncalled {
                report.add(Section::Collectives, || {
                    item(self.describe(key).unwrap_or_default(), &self.awaited(operation))
                });
            } else if let Some(first) = operation.inbox.arrivals.first() {
                let (call, number) = (first.envelope.call, operation.name.number);
                report.add(Section::Collectives, || {
                    let others = ranks(
                        operation
                            .inbox
                            .arrivals
                            .iter()
                            .map(|it| Rank(it.envelope.source))
                            .collect::<BTreeSet<_>>(),
                    );
                    let group = match self.teams_by_id.get(&operation.name.group) {
                        Some(&team) => format!("the group [{}]", runs_of(&self.teams[team].plan.members)),
                        None => "a group that this rank has not made".into(),
                    };
                    let text = format!(
                        "{call}, collective {number} of {group}, was begun by {others}, but not here"
                    );
                    item(text, &[])
                });
            }
        }
    }
}
