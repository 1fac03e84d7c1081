//! `portcullis run`.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::process::ExitCode;
use std::time::Duration;

use portcullis_tools::{Fabric, Launch};

/// Start a job's ranks on this host
///
/// Each rank is bound to a core, while there are enough. Rank 0 gets the standard input. When a rank
/// fails, the rest are ended and the exit status is that rank's. No process outlives the job.
#[derive(Debug, clap::Args)]
pub struct Run {
    /// How many ranks to start
    #[arg(short = 'n', long, alias = "np", value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(Launch::MAX_RANKS)))]
    ranks: u32,

    /// Use only this fabric, by setting PORTCULLIS_FABRIC
    #[arg(long, ignore_case = true)]
    fabric: Option<Fabric>,

    /// How many cores to bind each rank to; 0 binds nothing
    #[arg(long, value_name = "N", default_value_t = 1)]
    cores: usize,

    /// Let the other ranks go on when one fails
    #[arg(long)]
    keep_going: bool,

    /// How long ranks that are told to end may take, before they are killed [default: 2]
    #[arg(long, value_name = "SECONDS", value_parser = super::time(0))]
    grace: Option<Duration>,

    /// The program, and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Run {
    pub fn execute(mut self) -> anyhow::Result<ExitCode> {
        let mut launch = Launch::new(self.ranks, self.command.remove(0));
        launch.arguments = self.command;
        launch.fabric = self.fabric;
        launch.cores = NonZeroUsize::new(self.cores);
        launch.keep_going = self.keep_going;
        launch.grace = self.grace.unwrap_or(Launch::GRACE);
        Ok(launch.run()?.into())
    }
}
