//! `portcullis-perf`: latency, rate and bandwidth of each kind of operation.

mod c_interface;
mod catalogue;
mod collectives;
mod flush;
mod matching;
mod messages;
mod options;
mod overlap;
mod pairing;
mod report;
mod run;
mod threads;
mod transfers;
mod windows;

use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use portcullis::{Job, Rank, Settings};
use portcullis_tools::Launch;

use crate::options::Options;
use crate::report::Report;
use crate::run::Run;

/// What launchers leave in a rank's environment.
const LAUNCHER_MARKS: [&str; 4] = ["PMI_FD", "PMIX_NAMESPACE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE"];

fn main() -> ExitCode {
    start(&portcullis_tools::parse()).unwrap_or_else(|cause| {
        eprintln!("portcullis-perf: {cause:#}");
        ExitCode::FAILURE
    })
}

fn start(options: &Options) -> Result<ExitCode> {
    if let Some(fabric) = options.fabric {
        // SAFETY: there is no other thread yet. The C library takes its settings from here alone.
        unsafe { std::env::set_var("PORTCULLIS_FABRIC", fabric.name()) };
    }
    let settings = Settings::from_env()?;
    let job = if let Some(job) = pairing::by_hand(options, &settings)? {
        job
    } else if LAUNCHER_MARKS.iter().any(|mark| std::env::var_os(mark).is_some()) {
        Job::join_with(&settings)?
    } else {
        let mut launch = Launch::new(options.ranks, std::env::current_exe()?);
        launch.arguments = std::env::args_os().skip(1).collect();
        launch.direct_output = true;
        return Ok(launch.run().context("cannot start the ranks")?.into());
    };
    measure(options, &job).map(|()| ExitCode::SUCCESS)
}

fn measure(options: &Options, job: &Job) -> Result<()> {
    let (test, sizes) = (options.test, options.sizes());
    ensure!(job.size() >= 2, "{} needs two ranks, and the launcher started one", test.name);
    ensure!(
        job.size() == 2 || test.takes_any_ranks,
        "{} needs exactly two ranks, not {}",
        test.name,
        job.size()
    );
    let mut report = (job.rank() == Rank(0)).then(|| Report::new(options, sizes.len()));
    for size in sizes {
        job.barrier()?;
        let run = Run::new(job, options, size);
        let samples = (test.run)(&run).with_context(|| format!("{} at {size} bytes", test.name))?;
        job.barrier()?;
        if let Some(report) = &mut report {
            report.add(&run, &samples)?;
        }
    }
    Ok(job.barrier()?)
}
