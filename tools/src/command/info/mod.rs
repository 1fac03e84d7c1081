//! `portcullis info`: what this host offers, what is wrong with it, and the cure.

mod problem;
mod report;
mod text;

use std::process::ExitCode;

pub use self::report::Report;

/// Show this host's RDMA devices, limits and topology, and the cure for each problem
#[derive(Debug, clap::Args)]
pub struct Info {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Info {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        super::print_report(&Report::gather(), self.json)?;
        Ok(ExitCode::SUCCESS)
    }
}
