//! The scenarios of `portcullis sim`, one module each, and the run that they share.

mod collectives;
mod flood;
mod pscw;
mod report;
mod stream;
mod wireup;

use std::cell::RefCell;

use indicatif::ProgressBar;
use portcullis::sim::{Meter, Process, World};
use portcullis::{Job, Settings};

pub use self::report::Report;

#[global_allocator]
static ALLOCATOR: Meter = Meter;

/// What every rank of a simulated job does once it has joined.
#[derive(Debug)]
pub struct Scenario {
    pub name: &'static str,
    pub about: &'static str,
    /// Does one rank's part, and checks that rank's results.
    run: fn(&Job, &Process, &Parameters) -> anyhow::Result<()>,
}

/// What the command line says to a scenario.
#[derive(Debug, clap::Args)]
pub struct Parameters {
    /// Bytes in a message, or in a collective's whole vector, such as 8 or 64k [default for stream: 1M]
    #[arg(short, long, value_name = "BYTES", value_parser = size)]
    pub size: Option<usize>,

    /// What a stream is sent from, and received into
    #[arg(long, value_name = "KIND", default_value = "buffer", ignore_case = true)]
    pub memory: MemoryKind,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum MemoryKind {
    /// Buffers of the library's
    Buffer,
    /// The program's own memory, again and again
    Reused,
    /// Other memory of the program's for each message
    Fresh,
}

/// Every rank's memory is in this one process.
const LARGEST: u64 = 256 << 20;

fn size(text: &str) -> Result<usize, String> {
    match parse_size::Config::new().with_binary().parse_size(text) {
        Ok(size @ ..=LARGEST) => Ok(size as usize),
        Ok(_) => Err("the largest size is 256 MiB".into()),
        Err(cause) => Err(format!("{cause}; give a size such as 8, 64k or 1MiB")),
    }
}

pub static SCENARIOS: &[Scenario] = &[
    Scenario {
        name: "wireup",
        about: "Join the job, and check every rank's map of it",
        run: |job, process, _| wireup::run(job, process),
    },
    Scenario {
        name: "barrier",
        about: "Three barriers, each with one late rank",
        run: |job, process, _| collectives::barrier(job, process),
    },
    Scenario {
        name: "broadcast",
        about: "A short, a long and a tagged broadcast",
        run: |job, process, given| collectives::broadcast(job, process, given.size),
    },
    Scenario {
        name: "allgather",
        about: "Gather up to four bytes from each rank",
        run: |job, process, given| collectives::allgather(job, process, given.size),
    },
    Scenario {
        name: "allreduce",
        about: "Sum a short and a long vector",
        run: |job, process, given| collectives::allreduce(job, process, given.size),
    },
    Scenario {
        name: "reduce-scatter",
        about: "Sum a short and a long vector, and leave each rank a block",
        run: |job, process, given| collectives::reduce_scatter(job, process, given.size),
    },
    Scenario {
        name: "alltoall",
        about: "Send each rank its block of a short vector",
        run: |job, process, given| collectives::alltoall(job, process, given.size),
    },
    Scenario {
        name: "flood",
        about: "Overrun a slow receiver with tagged messages, and recover",
        run: |job, process, _| flood::run(job, process),
    },
    Scenario {
        name: "pscw",
        about: "Post, start, complete and wait among random groups, then from all ranks to one",
        run: |job, process, _| pscw::run(job, process),
    },
    Scenario {
        name: STREAM,
        about: "Time one message, and a stream, from one rank to another",
        run: stream::run,
    },
];

/// It measures, so it runs on two hosts, with no random delays.
pub const STREAM: &str = "stream";

/// How often each rank moves the progress bar: on starting, on joining and on finishing.
pub const STEPS_PER_RANK: u64 = 3;

impl Scenario {
    pub fn simulate(&self, world: &World, parameters: &Parameters, progress: &ProgressBar) -> Report {
        let first_error = RefCell::new(None);
        let step = || {
            // The bar draws by the real clock, so its memory must stay out of the report.
            let account = Meter::charge(None);
            progress.inc(1);
            Meter::charge(account);
        };
        let outcome = world.run(|process| {
            step();
            let result = Job::join_with(&Settings::default()).map_err(Into::into).and_then(|job| {
                step();
                (self.run)(&job, process, parameters)
            });
            if let Err(error) = result {
                first_error.borrow_mut().get_or_insert(format!("rank {}: {error:#}", process.rank()));
            }
            step();
        });
        Report::new(self.name, world, &outcome, first_error.into_inner())
    }
}
