//! `portcullis info`: what this host offers, what is wrong with it, and the cure.

mod problem;
mod report;
mod text;

use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

/// Show this host's RDMA devices, limits and topology, and the cure for each problem
#[derive(Debug, clap::Args)]
pub struct Info {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Info {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let report = report::Report::gather();
        let text = if self.json { serde_json::to_string(&report)? + "\n" } else { report.to_string() };
        match io::stdout().write_all(text.as_bytes()) {
            Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
            _ => Ok(ExitCode::SUCCESS),
        }
    }
}
