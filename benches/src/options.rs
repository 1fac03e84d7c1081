//! The command line.

use clap::Parser;
use portcullis_tools::{Fabric, Launch};

use crate::catalogue::{self, Test};

const LARGEST_SWEPT: usize = 16 << 20;
const LARGEST: u64 = 1 << 30;

/// Measures Portcullis. It starts its own ranks, unless a launcher started it or it is paired by hand.
#[derive(Parser)]
#[command(name = "portcullis-perf", version)]
pub struct Options {
    /// What to measure
    #[arg(value_parser = catalogue::parser())]
    pub test: &'static Test,
    /// Bytes in a message, such as 8 or 64k [default: 8; 1M for bandwidth; 16M for overlap]
    #[arg(short, long, value_name = "BYTES", value_parser = size)]
    pub size: Option<usize>,
    /// Sweep the sizes from 1 byte to 16 MiB
    #[arg(short, long, conflicts_with = "size")]
    pub all: bool,
    /// Timed steps, after a tenth as many to warm up [default: as many as take half a second]
    #[arg(short = 'n', long, value_parser = clap::value_parser!(u64).range(1..=1_000_000_000))]
    pub iterations: Option<u64>,
    /// Entries, headers or triggers that wait meanwhile, for the tests that have them
    #[arg(long, default_value_t = 4096, value_name = "COUNT")]
    pub depth: usize,
    /// The only fabric to use
    #[arg(long, ignore_case = true)]
    pub fabric: Option<Fabric>,
    /// Ranks to start, for the tests that take more than two
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u32).range(2..=i64::from(Launch::MAX_RANKS)))]
    pub ranks: u32,
    /// Pair by hand: wait for a client on this address of this host
    #[arg(long, value_name = "ADDRESS[:PORT]", conflicts_with = "client")]
    pub server: Option<String>,
    /// Pair by hand: connect to the server there, and print the results
    #[arg(long, value_name = "ADDRESS[:PORT]")]
    pub client: Option<String>,
    /// Print one JSON object a line
    #[arg(long)]
    pub json: bool,
}

fn size(text: &str) -> Result<usize, String> {
    match parse_size::Config::new().with_binary().parse_size(text) {
        Ok(size @ ..=LARGEST) => Ok(size as usize),
        Ok(_) => Err("the largest size is 1 GiB".into()),
        Err(cause) => Err(format!("{cause}; give a size such as 8, 64k or 1MiB")),
    }
}

impl Options {
    pub fn sizes(&self) -> Vec<usize> {
        if self.all {
            (0..=LARGEST_SWEPT.ilog2()).map(|power| 1 << power).collect()
        } else {
            vec![self.size.unwrap_or(self.test.metric.default_size())]
        }
    }
}
