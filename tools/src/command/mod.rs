//! The subcommands, one module each.

mod info;
mod run;
mod sim;

use std::process::ExitCode;

/// Starts and examines Portcullis jobs.
#[derive(Debug, clap::Parser)]
#[command(name = "portcullis", version)]
pub enum Command {
    Run(run::Run),
    Info(info::Info),
    Sim(sim::Sim),
}

impl Command {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Run(run) => run.execute(),
            Self::Info(info) => info.execute(),
            Self::Sim(sim) => sim.execute(),
        }
    }
}
