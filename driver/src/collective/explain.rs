//! The collectives in flight, and whom they wait for. Ranks are those of the job.

use super::Collectives;
use super::call::kind;
use super::operation::{Operation, Phase};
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
    pub(super) fn awaited(&self, operation: &Operation) -> Vec<Rank> {
        let stage = self.teams[operation.team].plan.stages_of(operation.call.kind).get(operation.stage);
        match (stage, &operation.pipeline) {
            _ if operation.phase != Phase::Running => Vec::new(),
            (Some(stage), _) => {
                stage.sources.iter().copied().filter(|&it| !operation.has_heard(it)).collect()
            }
            (None, pipeline) => pipeline.iter().flat_map(|pipeline| pipeline.awaited()).collect(),
        }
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
            } else if let Some(first) = operation.arrivals.iter().find(|it| it.call.kind != kind::FAILED) {
                let (call, number) = (first.call, operation.name.number);
                report.add(Section::Collectives, || {
                    let others = ranks(operation.arrivals.iter().map(|arrival| arrival.source));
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
