//! `portcullis-soak`: every kind of operation at once, with faults, and every byte checked.
//!
//! A seed stands for one job: its [`plan`], and each rank's script. Every rank can work out what the
//! others do, so it knows what must arrive, and in which order.

#![forbid(unsafe_code)]

mod collectives;
mod data;
mod faults;
mod legs;
mod member;
mod messages;
mod plan;
mod transfers;
mod watchdog;
mod windows;

use std::ops::Range;
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;

use crate::plan::Leg;

/// Run jobs that mix every operation with faults, and check every byte
#[derive(Parser)]
struct Options {
    /// What the jobs run on
    leg: Leg,

    /// The jobs to run, one for each seed
    #[arg(long, value_name = "FROM..TO", value_parser = seeds, required_unless_present = "time")]
    seeds: Option<Range<u64>>,

    /// Start no job after this long
    #[arg(long, value_parser = humantime::parse_duration)]
    time: Option<Duration>,

    /// How long a rank may take over one step before it counts as hung
    #[arg(long, default_value = "60s", value_parser = humantime::parse_duration)]
    timeout: Duration,

    /// Go on after a failure
    #[arg(long)]
    keep_going: bool,

    /// What the program is to the job of the first seed, when it has started itself
    #[arg(long, hide = true)]
    role: Option<Role>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Role {
    Launcher,
    Rank,
}

fn seeds(text: &str) -> Result<Range<u64>, &'static str> {
    let range = text.split_once("..").and_then(|(from, to)| Some(from.parse().ok()?..to.parse().ok()?));
    range.filter(|range| !range.is_empty()).ok_or("it is a range, such as 100..200")
}

fn main() -> anyhow::Result<ExitCode> {
    let options = Options::parse();
    let seeds = options.seeds.clone().unwrap_or(0..u64::MAX);
    match options.role {
        None => legs::run(&options, seeds),
        Some(Role::Launcher) => legs::launch(&options, seeds.start),
        Some(Role::Rank) => legs::be_a_rank(&options, seeds.start),
    }
}
