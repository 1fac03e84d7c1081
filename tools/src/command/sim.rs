//! `portcullis sim`.

use std::process::ExitCode;

use clap::builder::{PossibleValue, PossibleValuesParser};
use indicatif::{ProgressBar, ProgressStyle};
use portcullis::sim::{Pose, World};

use crate::sim::{SCENARIOS, STEPS_PER_RANK};

/// Run a job on simulated adapters, and check its results
///
/// All ranks run the real driver in this one process, in virtual time, on an adapter that enforces
/// the rules of hardware. The same arguments give the same report.
#[derive(Debug, clap::Args)]
pub struct Sim {
    /// What the ranks do
    #[arg(ignore_case = true)]
    #[arg(value_parser = PossibleValuesParser::new(SCENARIOS.iter().map(|it| PossibleValue::new(it.name).help(it.about))))]
    scenario: String,

    /// How many ranks the job has
    #[arg(short = 'n', long, value_name = "N", default_value_t = 64)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(World::MAX_RANKS)))]
    ranks: u32,

    /// What every delay and reordering follows from
    #[arg(long, value_name = "S", default_value_t = 1)]
    seed: u64,

    /// How many consecutive ranks share a host
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = clap::value_parser!(u32).range(1..))]
    ranks_per_host: u32,

    /// The kind of adapter to pose as
    #[arg(long, value_name = "KIND", default_value = "roce", ignore_case = true)]
    #[arg(value_parser = Pose::catalogue().map(|(name, _)| name))]
    adapter: String,

    /// Print the report as one JSON object
    #[arg(long)]
    json: bool,
}

impl Sim {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let Self { scenario: name, ranks, seed, ranks_per_host, adapter, json } = self;
        let (name, adapter) = (name.to_ascii_lowercase(), adapter.to_ascii_lowercase());
        let scenario = SCENARIOS.iter().find(|it| it.name == name).expect("the parser allows no other");
        let pose = Pose::named(&adapter).expect("the parser allows no other");
        let world = World::new(ranks, seed).with_ranks_per_host(ranks_per_host).with_pose(pose);

        let style = ProgressStyle::with_template("{msg} {wide_bar} {percent}% {elapsed}")?;
        let progress =
            ProgressBar::new(u64::from(ranks) * STEPS_PER_RANK).with_style(style).with_message(scenario.name);
        let report = scenario.simulate(&world, &progress);
        progress.finish_and_clear();

        super::print_report(&report, json)?;
        match report.error {
            None => Ok(ExitCode::SUCCESS),
            Some(error) => anyhow::bail!(
                "{error}\nto replay it: portcullis sim {name} --ranks {ranks} --seed {seed} \
                 --ranks-per-host {ranks_per_host} --adapter {adapter}"
            ),
        }
    }
}
