//! The exchange of control messages that every collective is, or starts with.
//!
//! ```text
//! call ──▶ send to the first stage's targets
//!          trigger the sends of stage n on the count n
//!
//! note ──▶ does it agree with the call? ──▶ stage complete? ──▶ combine in the plan's order,
//!                                                               count 1 ──▶ the next sends fire
//! ```
//!
//! A stage is counted once it is combined, and not as its control messages land: the order of arrival must
//! not show in the result. Two ranks have one stage, so they pay one one-way latency.

use super::Collectives;
use super::call::kind;
use super::failure::peer_of;
use super::failure::reported_failure;
use super::operation::{Arrival, Operation};
use super::plan::{Plan, Stage};
use crate::error::error;
use crate::node::Words;
use crate::portals::state::Portals;
use crate::portals::{Count, arithmetic};
use crate::{Error, Rank, Result};

impl Plan {
    #[inline]
    pub(super) fn stages_of(&self, kind: u8) -> &[Stage] {
        if kind == kind::ALLGATHER { &self.gather } else { &self.exchange }
    }
}

impl Collectives {
    #[inline(always)]
    pub(super) fn send_first(
        &self,
        portals: &mut Portals<'_>,
        team: usize,
        words: Words,
        kind: u8,
        data: &[u8],
    ) {
        for &target in self.teams[team].plan.stages_of(kind).first().into_iter().flat_map(|it| &it.targets) {
            if let Some(peer) = peer_of(portals, target) {
                portals.send_control(peer, words, data);
            }
        }
    }

    /// An allgather has none: its control messages grow, so their lengths are not known yet.
    #[inline(always)]
    pub(super) fn set_triggers(&self, portals: &mut Portals<'_>, key: usize) -> Result<()> {
        let &Operation { team, call, name, ref value, counter, .. } = &self.operations[key];
        let stages = &self.teams[team].plan.exchange;
        if stages.len() < 2 || call.kind == kind::ALLGATHER {
            return Ok(());
        }
        portals.set_count(counter, Count::default())?;
        for (finished, stage) in (0..).zip(stages).skip(1) {
            for &target in &stage.targets {
                if let Some(peer) = peer_of(portals, target) {
                    portals.trigger_control(
                        (counter, finished),
                        peer,
                        call.to_words(name),
                        value.part(0, call.short_length()),
                    );
                }
            }
        }
        Ok(())
    }

    /// Takes a running operation as far as what has come allows.
    #[inline(always)]
    pub(super) fn drive(&mut self, portals: &mut Portals<'_>, key: usize) {
        match self.run_stages(portals, key) {
            Ok(false) => {}
            Ok(true) if self.operations[key].pipeline.is_none() => self.finish(portals, key),
            Ok(true) => self.run_pipeline(portals, key),
            Err(cause) => self.fail(portals, key, cause),
        }
    }

    /// Says whether the exchange is over.
    #[inline(always)]
    fn run_stages(&mut self, portals: &mut Portals<'_>, key: usize) -> Result<bool> {
        let operation = &mut self.operations[key];
        if operation.checked < operation.arrivals.len() {
            operation.check_arrivals(self.rank)?;
        }
        let stages = self.teams[operation.team].plan.stages_of(operation.call.kind);
        while let Some(stage) = stages.get(operation.stage) {
            while let Some(&source) = stage.sources.get(operation.heard) {
                if !operation.has_heard(source) {
                    return Ok(false);
                }
                operation.heard += 1;
            }
            (operation.stage, operation.heard) = (operation.stage + 1, 0);
            let next = stages.get(operation.stage);
            if operation.call.kind == kind::ALLGATHER {
                operation.join(stage)?;
                let targets = next.into_iter().flat_map(|next| &next.targets);
                operation.send_joined(portals, targets.copied());
            } else {
                if operation.call.short_length() > 0 {
                    operation.combine(stage);
                }
                if next.is_some() {
                    portals.increment(operation.counter, Count::successes(1))?;
                }
            }
        }
        Ok(true)
    }
}

impl Operation {
    pub(super) fn check_arrivals(&mut self, rank: Rank) -> Result<()> {
        for arrival in &self.arrivals[self.checked..] {
            let fits = self.call.kind == kind::ALLGATHER || arrival.data.len() == self.call.short_length();
            if arrival.call != self.call || !fits {
                return Err(self.objection(rank, arrival));
            }
        }
        self.checked = self.arrivals.len();
        Ok(())
    }

    #[cold]
    fn objection(&self, rank: Rank, Arrival { source, call, data }: &Arrival) -> Error {
        let (ours, number) = (self.call, self.name.number);
        match call.kind {
            kind::FAILED => reported_failure(*call, &self.bytes[data.clone()]),
            _ if *call == ours => error!(PeerFailed, "rank {source} sent {} bytes for {ours}", data.len()),
            _ => error!(
                InvalidArgument,
                "the ranks disagree on their group's collective {number}: rank {rank} calls {ours}, and rank {source} {call}"
            ),
        }
    }

    /// Combines a stage's values from left to right, as every rank that has them does.
    #[inline(never)]
    fn combine(&mut self, stage: &Stage) {
        let length = self.call.short_length();
        let Some((operation, datatype)) = self.call.arithmetic() else { return };
        let data_of = |&source: &Rank| data_from(&self.arrivals, &self.bytes, source);
        let Some(own_place) = stage.own_place else {
            return self.value.copy_in(0, data_of(&stage.sources[0]));
        };
        let fold = |value: &mut [u8], term: &[u8]| arithmetic::apply(operation, datatype, value, term, &[]);
        let (before, after) = stage.sources.split_at(own_place);
        self.spare.resize(2 * length, 0);
        let (value, own) = self.spare.split_at_mut(length);
        if let [first, rest @ ..] = before {
            value.copy_from_slice(data_of(first));
            rest.iter().for_each(|source| fold(value, data_of(source)));
            self.value.copy_out(0, own);
            fold(value, own);
        } else {
            self.value.copy_out(0, value);
        }
        after.iter().for_each(|source| fold(value, data_of(source)));
        self.value.copy_in(0, value);
    }
}

/// The data of the first control message from `source`.
#[inline]
pub(super) fn data_from<'a>(arrivals: &[Arrival], bytes: &'a [u8], source: Rank) -> &'a [u8] {
    arrivals
        .iter()
        .find(|arrival| arrival.source == source)
        .map_or(&[], |arrival| &bytes[arrival.data.clone()])
}
