//! `portcullis sim`.

use std::process::ExitCode;

use clap::builder::{PossibleValue, PossibleValuesParser};
use indicatif::{ProgressBar, ProgressStyle};
use portcullis::sim::{Costs, Pose, World};

use crate::sim::{MemoryKind, Parameters, SCENARIOS, STEPS_PER_RANK, STREAM};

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

    /// How many ranks the job has [default: 64, and 2 for stream]
    #[arg(short = 'n', long, value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(World::MAX_RANKS)))]
    ranks: Option<u32>,

    /// What every delay and reordering follows from
    #[arg(long, value_name = "S", default_value_t = 1)]
    seed: u64,

    /// How many consecutive ranks share a host [default: 8, and 1 for stream]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    ranks_per_host: Option<u32>,

    /// How many adapters each host has
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(u8).range(1..=i64::from(World::MAX_RAILS)))]
    rails: u8,

    /// The kind of adapter to pose as
    #[arg(long, value_name = "KIND", default_value = "roce", ignore_case = true)]
    #[arg(value_parser = Pose::catalogue().map(|(name, _)| name))]
    adapter: String,

    /// Print the report as one JSON object
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    parameters: Parameters,

    #[command(flatten)]
    model: Model,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "The model of hardware")]
struct Model {
    /// What a link carries each way
    #[arg(long, value_name = "GB/S", default_value_t = Costs::default().link_gb_s, value_parser = rate)]
    link_gb_s: f64,

    /// One way across the network
    #[arg(long, value_name = "MICROSECONDS", default_value_t = Costs::default().latency_microseconds, value_parser = time)]
    latency_us: f64,

    /// Each registration
    #[arg(long, value_name = "MICROSECONDS", default_value_t = Costs::default().registration_microseconds, value_parser = time)]
    registration_us: f64,

    /// Each byte of a registration
    #[arg(long, value_name = "NANOSECONDS", default_value_t = Costs::default().registration_nanoseconds_per_byte, value_parser = time)]
    registration_ns_per_byte: f64,

    /// What the processor copies
    #[arg(long, value_name = "GB/S", default_value_t = Costs::default().copy_gb_s, value_parser = rate)]
    copy_gb_s: f64,

    /// Posting each work request
    #[arg(long, value_name = "NANOSECONDS", default_value_t = Costs::default().work_request_nanoseconds, value_parser = time)]
    work_request_ns: f64,

    /// Ringing each doorbell
    #[arg(long, value_name = "NANOSECONDS", default_value_t = Costs::default().doorbell_nanoseconds, value_parser = time)]
    doorbell_ns: f64,
}

fn number_from(least: f64, text: &str) -> Result<f64, String> {
    const MOST: f64 = 100_000.0;
    text.trim()
        .parse()
        .ok()
        .filter(|it| (least..=MOST).contains(it))
        .ok_or_else(|| format!("give a number from {least} to {MOST}"))
}

fn rate(text: &str) -> Result<f64, String> {
    number_from(0.001, text)
}

fn time(text: &str) -> Result<f64, String> {
    number_from(0.0, text)
}

impl Model {
    fn costs(&self, is_steady: bool) -> Costs {
        let mut costs = Costs::default();
        (costs.link_gb_s, costs.latency_microseconds, costs.copy_gb_s) =
            (self.link_gb_s, self.latency_us, self.copy_gb_s);
        (costs.registration_microseconds, costs.registration_nanoseconds_per_byte) =
            (self.registration_us, self.registration_ns_per_byte);
        (costs.work_request_nanoseconds, costs.doorbell_nanoseconds, costs.is_steady) =
            (self.work_request_ns, self.doorbell_ns, is_steady);
        costs
    }
}

impl Sim {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let Self { scenario: name, ranks, seed, ranks_per_host, rails, adapter, json, parameters, model } =
            self;
        let (name, adapter) = (name.to_ascii_lowercase(), adapter.to_ascii_lowercase());
        let scenario = SCENARIOS.iter().find(|it| it.name == name).expect("the parser allows no other");
        let pose = Pose::named(&adapter).expect("the parser allows no other");
        let is_stream = name == STREAM;
        let (usual_ranks, usual_per_host) = if is_stream { (2, 1) } else { (64, 8) };
        let (ranks, ranks_per_host) =
            (ranks.unwrap_or(usual_ranks), ranks_per_host.unwrap_or(usual_per_host));
        let mut world = World::new(ranks, seed)
            .with_ranks_per_host(ranks_per_host)
            .with_rails(rails)
            .with_pose(pose)
            .with_costs(model.costs(is_stream));
        world.watches_memory = parameters.memory != MemoryKind::Buffer;

        let style = ProgressStyle::with_template("{msg} {wide_bar} {percent}% {elapsed}")?;
        let progress =
            ProgressBar::new(u64::from(ranks) * STEPS_PER_RANK).with_style(style).with_message(scenario.name);
        let report = scenario.simulate(&world, &parameters, &progress);
        progress.finish_and_clear();

        super::print_report(&report, json)?;
        let size = parameters.size.map(|size| format!(" --size {size}")).unwrap_or_default();
        match report.error {
            None => Ok(ExitCode::SUCCESS),
            Some(error) => anyhow::bail!(
                "{error}\nto replay it: portcullis sim {name} --ranks {ranks} --seed {seed} \
                 --ranks-per-host {ranks_per_host} --rails {rails} --adapter {adapter}{size}"
            ),
        }
    }
}
