//! What a simulated run came to. Nothing in it depends on the real clock.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use indicatif::HumanBytes;
use portcullis::sim::{Failure, Outcome, RankOutcome, World};
use serde_json::Value;

thread_local! {
    /// The scenario's own figures. All ranks run in one thread.
    static FIGURES: RefCell<BTreeMap<&'static str, Value>> = const { RefCell::new(BTreeMap::new()) };
}

/// Adds a figure to the report, which shows the highest that any rank gave.
pub(super) fn note_figure(name: &'static str, value: impl Into<Value>) {
    let value = value.into();
    FIGURES.with_borrow_mut(|figures| {
        if figures.get(name).is_none_or(|earlier| earlier.as_f64() < value.as_f64()) {
            figures.insert(name, value);
        }
    });
}

#[derive(serde::Serialize)]
pub struct Report {
    scenario: &'static str,
    ranks: u32,
    seed: u64,
    ok: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    virtual_time_microseconds: f64,
    #[serde(flatten)]
    figures: BTreeMap<&'static str, Value>,
    /// Absent if the run was cut short.
    #[serde(flatten)]
    costs: Option<Costs>,
}

#[derive(serde::Serialize)]
struct Costs {
    messages: u64,
    bytes: u64,
    /// This and the rest are each the most that any rank had.
    max_bytes_sent: u64,
    max_connections: u64,
    max_memory_bytes: u64,
    max_pinned_bytes: u64,
    max_heap_bytes: u64,
}

impl Costs {
    fn of(ranks: &[RankOutcome<()>]) -> Self {
        let most = |figure: fn(&RankOutcome<()>) -> u64| ranks.iter().map(figure).max().unwrap_or(0);
        Self {
            messages: ranks.iter().map(|rank| rank.counts.messages).sum(),
            bytes: ranks.iter().map(|rank| rank.counts.bytes).sum(),
            max_bytes_sent: most(|rank| rank.counts.bytes_sent),
            max_connections: most(|rank| rank.counts.connections),
            max_memory_bytes: most(|rank| rank.counts.peak_pinned_bytes + rank.peak_heap),
            max_pinned_bytes: most(|rank| rank.counts.peak_pinned_bytes),
            max_heap_bytes: most(|rank| rank.peak_heap),
        }
    }
}

impl Report {
    /// A rank's own `error` comes first: it is often why the others then block.
    pub(super) fn new(
        scenario: &'static str,
        world: &World,
        outcome: &Result<Outcome<()>, Failure>,
        error: Option<String>,
    ) -> Self {
        let (time, failure) = match outcome {
            Ok(Outcome { time, abort, .. }) => (
                time,
                abort.as_ref().map(|abort| format!("rank {} aborted the job: {}", abort.rank, abort.message)),
            ),
            Err(failure) => (&failure.time, Some(failure.to_string())),
        };
        let error = error.or(failure);
        Self {
            scenario,
            ranks: world.ranks,
            seed: world.seed,
            ok: error.is_none(),
            error,
            virtual_time_microseconds: time.as_nanos() as f64 / 1e3,
            figures: FIGURES.take(),
            costs: outcome.as_ref().ok().map(|outcome| Costs::of(&outcome.ranks)),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { scenario, ranks, seed, ok, .. } = self;
        let verdict = if *ok { "ok" } else { "FAILED" };
        let plural = if *ranks == 1 { "" } else { "s" };
        writeln!(formatter, "{scenario}, {ranks} rank{plural}, seed {seed}: {verdict}")?;
        writeln!(
            formatter,
            "  virtual time   {:.3?}",
            Duration::from_secs_f64(self.virtual_time_microseconds / 1e6)
        )?;
        self.figures.iter().try_for_each(|(name, figure)| writeln!(formatter, "  {name:<14} {figure}"))?;
        let Some(costs) = &self.costs else { return Ok(()) };
        writeln!(formatter, "  messages       {} ({} moved)", costs.messages, HumanBytes(costs.bytes))?;
        writeln!(formatter, "  sent           {} by the busiest rank", HumanBytes(costs.max_bytes_sent))?;
        writeln!(formatter, "  connections    {} at the busiest rank", costs.max_connections)?;
        let [memory, pinned, heap] =
            [costs.max_memory_bytes, costs.max_pinned_bytes, costs.max_heap_bytes].map(HumanBytes);
        writeln!(
            formatter,
            "  memory         {memory} at the busiest rank (at most {pinned} pinned, {heap} of heap)"
        )
    }
}
