//! The subcommands, one module each.

mod check;
mod info;
mod inspect;
mod run;
mod sim;

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;
use std::time::Duration;

use serde::Serialize;

/// Starts and examines Portcullis jobs.
#[derive(Debug, clap::Parser)]
#[command(name = "portcullis", version)]
pub enum Command {
    Run(run::Run),
    Info(info::Info),
    Check(check::Check),
    Inspect(inspect::Inspect),
    Sim(sim::Sim),
}

impl Command {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Run(run) => run.execute(),
            Self::Info(info) => info.execute(),
            Self::Check(check) => check.execute(),
            Self::Inspect(inspect) => inspect.execute(),
            Self::Sim(sim) => sim.execute(),
        }
    }
}

/// Parses a time as settings spell it, from `least` seconds to a day.
fn time(least: u64) -> impl Fn(&str) -> Result<Duration, String> + Clone + Send + Sync {
    move |text| {
        let time =
            portcullis::spelling::duration(text).filter(|time| (least..=86_400).contains(&time.as_secs()));
        time.ok_or_else(|| format!("give a time from {least}s to 24h, such as 30, 30s or 2m"))
    }
}

/// Prints a report for people, or as one line of JSON.
fn print_report(report: &(impl Display + Serialize), json: bool) -> anyhow::Result<()> {
    Ok(print(&if json { serde_json::to_string(report)? + "\n" } else { report.to_string() })?)
}

/// Writes to standard output. A reader that has seen enough, as `head` does, is no error.
fn print(text: &str) -> io::Result<()> {
    io::stdout().write_all(text.as_bytes()).or_else(|cause| match cause.kind() {
        ErrorKind::BrokenPipe => Ok(()),
        _ => Err(cause),
    })
}
