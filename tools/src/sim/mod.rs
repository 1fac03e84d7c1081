//! The scenarios of `portcullis sim`, one module each, and the run that they share.

mod collectives;
mod flood;
mod pscw;
mod report;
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
    run: fn(&Job, &Process) -> anyhow::Result<()>,
}

pub static SCENARIOS: &[Scenario] = &[
    Scenario { name: "wireup", about: "Join the job, and check every rank's map of it", run: wireup::run },
    Scenario { name: "barrier", about: "Three barriers, each with one late rank", run: collectives::barrier },
    Scenario {
        name: "broadcast",
        about: "A short, a long and a tagged broadcast",
        run: collectives::broadcast,
    },
    Scenario {
        name: "allgather",
        about: "Gather up to four bytes from each rank",
        run: collectives::allgather,
    },
    Scenario { name: "allreduce", about: "Sum a short and a long vector", run: collectives::allreduce },
    Scenario {
        name: "flood",
        about: "Overrun a slow receiver with tagged messages, and recover",
        run: flood::run,
    },
    Scenario {
        name: "pscw",
        about: "Post, start, complete and wait among random groups, then from all ranks to one",
        run: pscw::run,
    },
];

/// How often each rank moves the progress bar: on starting, on joining and on finishing.
pub const STEPS_PER_RANK: u64 = 3;

impl Scenario {
    pub fn simulate(&self, world: &World, progress: &ProgressBar) -> Report {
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
                (self.run)(&job, process)
            });
            if let Err(error) = result {
                first_error.borrow_mut().get_or_insert(format!("rank {}: {error:#}", process.rank()));
            }
            step();
        });
        Report::new(self.name, world, &outcome, first_error.into_inner())
    }
}
