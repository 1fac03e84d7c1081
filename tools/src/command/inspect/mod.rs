//! `portcullis inspect`: what running ranks wait for. Each rank writes its own report.

mod asking;
mod finding;

use std::process::ExitCode;

use anyhow::bail;
use serde_json::{Value, json};

use self::asking::Answer;

/// Show what running ranks are waiting for, without stopping them
///
/// It works on any program that uses Portcullis, C, MPI and NCCL included, and only for the user who
/// runs it. The exit status is 1 if no rank is found, or one does not answer.
#[derive(Debug, clap::Args)]
pub struct Inspect {
    /// A rank's process, or one that started ranks, such as mpirun [default: all your ranks on this host]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    pid: Option<u32>,

    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Inspect {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let (mut reports, mut silent) = (Vec::new(), Vec::new());
        for (process, answer) in asking::ask(&finding::sockets(self.pid)?) {
            match answer {
                Answer::Report(json, text) => reports.push((json, text)),
                Answer::Silence(why) => silent.push((process, why)),
                Answer::Gone => {}
            }
        }
        reports.sort_by_key(|(json, _)| ["size", "rank", "pid"].map(|field| json[field].as_u64()));
        let found = reports.len() + silent.len();
        if self.json {
            let ranks: Value = reports.into_iter().map(|(json, _)| json).collect();
            let silent: Value = silent.iter().map(|(pid, why)| json!({ "pid": pid, "text": why })).collect();
            super::print(&format!("{}\n", json!({ "ranks": ranks, "silent": silent })))?;
        } else {
            let silent = silent.iter().map(|(pid, why)| format!("pid {pid} does not answer: {why}\n"));
            super::print(
                &reports.into_iter().map(|(_, text)| text).chain(silent).collect::<Vec<_>>().join("\n"),
            )?;
        }
        match self.pid {
            None if found == 0 => bail!("none of your processes on this host has Portcullis open"),
            Some(pid) if found == 0 => {
                bail!("neither process {pid} nor any that it started has Portcullis open")
            }
            _ => Ok(if silent.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }),
        }
    }
}
