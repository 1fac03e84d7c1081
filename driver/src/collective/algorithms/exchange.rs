//! The exchange along a group's [plan](crate::collective::plan), which every collective has.
//!
//! A rank sends a stage's messages only once it has those of the stage before, and each says what its sender was
//! called for. So none finishes before all have started and agree. A short vector rides in these messages.

use crate::Rank;
use crate::collective::builder::Builder;
use crate::collective::call::mix;
use crate::collective::schedule::{Action, Span};
use crate::portals::{Datatype, Operation};

impl Builder<'_> {
    /// Leaves the combination of all members' `value` in it, with the same bits on all.
    pub(super) fn exchange(&mut self, value: Span) {
        for stage in &self.plan.exchange {
            stage.targets.iter().for_each(|&target| self.send(target, value));
            let first = self.next();
            match stage.own_place {
                Some(place) if value.length > 0 => self.fold_around(value, stage.sources.split_at(place)),
                _ => stage.sources.iter().for_each(|&source| self.receive(source, value)),
            }
            self.after = (first..self.next()).collect();
        }
        self.after.clear();
    }

    /// Combines from left to right: the values of those `before`, this rank's, and the rest.
    fn fold_around(&mut self, value: Span, (before, after): (&[Rank], &[Rank])) {
        match *before {
            [] => {}
            [only] => self.fold(only, [value; 2], true),
            [first, ref rest @ ..] => {
                let left = self.scratch(value.length);
                self.receive(first, left);
                rest.iter().for_each(|&source| self.fold(source, [left; 2], false));
                self.add(Action::Combine { into: value, operands: [left, value] }, Vec::new());
            }
        }
        after.iter().for_each(|&source| self.fold(source, [value; 2], false));
    }

    pub(super) fn agree(&mut self) {
        self.exchange(Span::EMPTY);
    }

    /// For an algorithm that, in a flat group, starts with a message to every other member. That is an exchange.
    pub(super) fn agree_unless_flat(&mut self) {
        if !self.plan.is_flat() {
            self.agree();
        }
    }

    /// As [`Self::agree_unless_flat`], for one that starts with a message only where `sends` from one rank to another.
    pub(super) fn agree_beside(&mut self, sends: impl Fn(Rank, Rank) -> bool) {
        let (plan, own) = (self.plan, self.plan.rank());
        if !plan.is_flat() {
            return self.agree();
        }
        plan.others().filter(|&other| !sends(own, other)).for_each(|other| self.send(other, Span::EMPTY));
        plan.others().filter(|&other| !sends(other, own)).for_each(|other| self.receive(other, Span::EMPTY));
    }

    /// For counts that only the two ends of each message know. A member adds a digest of what it sends, and
    /// subtracts one of what it expects, so the exchange sums to zero if all agree.
    pub(super) fn agree_on_counts(&mut self, sent: &[(Rank, Span)], received: &[(Rank, Span)]) {
        let digest = |source: Rank, target: Rank, block: Span| {
            mix(mix(u64::from(source.0) << 32 | u64::from(target.0), 0), block.length as u64)
        };
        let own = self.plan.rank();
        let word = sent.iter().fold(0_u64, |sum, &(to, block)| sum.wrapping_add(digest(own, to, block)));
        let word =
            received.iter().fold(word, |sum, &(from, block)| sum.wrapping_sub(digest(from, own, block)));
        let into = self.scratch(size_of::<u64>());
        self.arithmetic = (Operation::Sum, Datatype::U64);
        self.add(Action::Set { into, word }, Vec::new());
        self.exchange(into);
        self.add(Action::CheckCounts(into), Vec::new());
    }

    /// Fills `whole` from the `part` of it that each member sets to `value`. The rest of what a member brings is zeros.
    pub(super) fn exchange_parts(&mut self, whole: Span, part: Span, value: Span) {
        if part != whole {
            let zeros = self.scratch(whole.length);
            self.copy(whole, zeros);
        }
        self.copy(part, value);
        self.exchange(whole);
    }
}
