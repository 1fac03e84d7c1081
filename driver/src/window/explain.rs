//! A window's open epochs, and whom they wait for. Ranks are those of its group.

use super::control::{RankSet, Slot, ranks_in};
use super::service::Windows;
use super::signal::Awaited;
use super::state::{Opened, State};
use crate::Rank;
use crate::inspect::{Item, LISTED_ON_REQUEST, Report, Section, ranks};

impl State {
    pub(super) fn epochs(&self) -> String {
        let access = match self.opened {
            Opened::Nothing => None,
            Opened::Start => Some("an access epoch".to_owned()),
            Opened::Fence => Some("a fence epoch".to_owned()),
            Opened::Locks => Some(format!("a lock on {}", ranks(sorted(self.locks.iter())))),
            Opened::AllLocks => Some("a lock on every rank".to_owned()),
        };
        let open: Vec<_> =
            access.into_iter().chain(self.is_exposed.then(|| "an exposure epoch".into())).collect();
        if open.is_empty() { "no epoch".into() } else { open.join(" and ") }
    }

    /// The targets whose posts a long `start` still lacks.
    fn missing_posts(&self) -> Vec<Rank> {
        let Some((Awaited::Posts, members)) = &self.waiting else { return Vec::new() };
        let targets = RankSet::new(self.layout.members);
        members.iter().for_each(|&member| _ = targets.flip(member));
        ranks_in(self.unsignalled(Slot::Post, &targets)).collect()
    }

    fn missing_completions(&self) -> Vec<Rank> {
        ranks_in(self.unsignalled(Slot::Completion, &self.origins)).collect()
    }

    /// The members that hold or want this rank's lock.
    fn lockers(&self) -> Vec<Rank> {
        let bytes = self.control.part(self.layout.interest(Rank(0)), self.layout.members as usize);
        (0..).map(Rank).zip(bytes.to_vec::<u8>()).filter(|&(_, byte)| byte != 0).map(|it| it.0).collect()
    }

    /// One line for a person.
    pub(super) fn describe(&self) -> String {
        let (id, members, epochs) = (self.id, self.layout.members, self.epochs());
        let mut clauses = vec![format!(
            "window {}.{}, as rank {} of {members}: {epochs} open",
            id >> 32,
            id as u32,
            self.rank
        )];
        let mut add = |words: &str, members: Vec<Rank>| {
            clauses.extend((!members.is_empty()).then(|| format!("{words} {}", ranks(members))));
        };
        add("no completion yet from", self.missing_completions());
        add("start waits for the post of", self.missing_posts());
        match self.waiting.clone() {
            Some((Awaited::Fence(_), members)) => {
                add(&format!("fence {} waits for word from", self.fences), members)
            }
            Some((Awaited::Leaving, members)) => add("free waits for word from", members),
            _ => {}
        }
        add("still queued for the lock of", sorted(self.queued_at.iter()));
        add("its own lock is held or wanted by", self.lockers());
        add("operations are unflushed to", sorted(self.busy.keys()));
        clauses.extend(self.fault.as_ref().map(ToString::to_string));
        clauses.extend(self.abandoned_fence.as_ref().map(|fence| fence.cause.to_string()));
        clauses.join("; ")
    }
}

fn sorted<'a>(members: impl Iterator<Item = &'a Rank>) -> Vec<Rank> {
    let mut members: Vec<_> = members.copied().collect();
    members.sort_unstable();
    members
}

impl Windows {
    /// Lists the windows, and first those with an open epoch or a waiter.
    pub(super) fn explain_windows(&self, report: &mut Report) {
        let mut states: Vec<_> = self.states.iter().map(|(_, state)| state).collect();
        states.sort_by_key(|state| {
            state.opened == Opened::Nothing && !state.is_exposed && state.waiting.is_none()
        });
        let first =
            |members: Vec<Rank>| members.iter().take(LISTED_ON_REQUEST).map(|it| it.0).collect::<Vec<_>>();
        for state in states {
            report.add(Section::Windows, || {
                let access = match state.opened {
                    Opened::Nothing => None,
                    Opened::Start => Some("start"),
                    Opened::Fence => Some("fence"),
                    Opened::Locks => Some("lock"),
                    Opened::AllLocks => Some("lock_all"),
                };
                Item::new(state.describe())
                    .with("access", access)
                    .with("exposed", state.is_exposed)
                    .with("missing_posts", first(state.missing_posts()))
                    .with("missing_completions", first(state.missing_completions()))
                    .with("queued_at", first(sorted(state.queued_at.iter())))
                    .with("lockers", first(state.lockers()))
            });
        }
    }
}
