//! Runs Portcullis and its peers in turns, several times, and reports medians, spread and ratios.
//! `benches/compare/run` builds what it needs, and starts it.

mod collectives;
mod floor;
mod model;
mod plot;
mod program;
mod report;
mod shared_memory;
mod tcp;
mod verbs;

use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, ValueEnum};

use crate::floor::Gauge;
use crate::program::{Printed, Program, Source};
use crate::report::{Figure, Results, Row};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Fabric {
    /// The simulator, which has no peers
    Model,
    Shm,
    Verbs,
    Tcp,
}

/// Compares Portcullis with its peers on one fabric.
#[derive(Parser)]
struct Options {
    fabric: Fabric,
    /// The folder that holds release/ and peers/, and gets compare/
    #[arg(long, default_value = "target")]
    target: PathBuf,
    /// How often each program runs
    #[arg(long, default_value_t = 6, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Only the rows whose names contain one of these
    #[arg(long)]
    only: Vec<String>,
    /// Also sweep the sizes in every third round, and plot them
    #[arg(long)]
    sweep: bool,
    /// For verbs: the address of the host that runs the servers. It needs the same files at the same paths
    #[arg(long, default_value = "127.0.0.1")]
    server: String,
    /// For verbs: the command that reaches that host, such as "ssh node2". It is given one shell line
    #[arg(long)]
    reach: Option<String>,
}

/// The programs of a comparison, and the rows that their figures fill.
#[derive(Default)]
struct Plan {
    programs: Vec<Program>,
    rows: Vec<Row>,
}

impl Plan {
    /// Adds a program, unless another already yields its figure.
    fn add(&mut self, figure: Figure, source: Source) -> Figure {
        if self.programs.iter().all(|program| program.figure != figure) {
            self.programs.push(Program { figure: figure.clone(), source });
        }
        figure
    }
}

fn main() -> Result<()> {
    let mut options = Options::parse();
    options.target = options.target.canonicalize()?;
    let (name, Plan { programs, mut rows }) = match options.fabric {
        Fabric::Model => return model::plot(&options.target),
        Fabric::Shm => ("shm", shared_memory::plan(&options)),
        Fabric::Tcp => ("tcp", tcp::plan(&options)),
        Fabric::Verbs => ("verbs", verbs::plan(&options)?),
    };
    rows.retain(|row| options.only.is_empty() || options.only.iter().any(|word| row.name.contains(word)));

    let (mut results, mut gauge) = (Results::default(), (options.fabric == Fabric::Shm).then(Gauge::new));
    for round in 1..=options.rounds {
        eprintln!("round {round} of {}", options.rounds);
        let mut printed = Printed::new();
        let due = rows.iter().filter(|row| !row.name.starts_with("sweep") || round % 3 == 1);
        let due: HashSet<&Figure> = due.flat_map(Row::figures).collect();
        for program in programs.iter().filter(|program| due.contains(&program.figure)) {
            let mut run = || program.run(&mut printed);
            results.record(&program.figure, || match &mut gauge {
                Some(gauge) => gauge.steadily(run),
                None => run(),
            });
        }
    }

    let (folder, outcomes) = (options.target.join("compare"), results.judge(&rows));
    outcomes.iter().for_each(|outcome| print!("{outcome}"));
    fs::create_dir_all(&folder)?;
    fs::write(folder.join(format!("{name}.json")), serde_json::to_string_pretty(&outcomes)?)?;
    let swept = outcomes.iter().filter_map(|outcome| outcome.name.strip_prefix("sweep ")?.split(' ').next());
    for test in swept.collect::<BTreeSet<_>>() {
        let rows =
            Vec::from_iter(outcomes.iter().filter(|it| it.name.starts_with(&format!("sweep {test} "))));
        if let Some(mean) = report::geometric_mean(&rows) {
            println!("sweep {test}: {mean:.2} x in the geometric mean");
        }
        plot::against_size(&folder.join(format!("{name}-{test}.svg")), test, name, &rows)?;
    }
    eprintln!("the results are in {}", folder.display());
    Ok(())
}
