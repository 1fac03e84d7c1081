//! The collectives beside each MPI's, which runs `mpi_collectives.c`.

use crate::program::{Reading, Source, Words, words};
use crate::report::{Figure, Row};
use crate::{Options, Plan};

const TESTS: [&str; 5] =
    ["allreduce_lat", "broadcast_lat", "allgather_lat", "reduce_scatter_lat", "alltoall_lat"];

/// An MPI's name, the line that starts its ranks, and the build of the program that it runs.
pub struct Peer {
    pub name: &'static str,
    pub launcher: Words,
    pub build: &'static str,
}

/// Every test, at some sizes, on one number of ranks.
pub struct Sweep<'a> {
    /// What the rows' names start with, and what follows a test's name in them.
    pub prefix: &'a str,
    pub suffix: &'a str,
    pub ranks: u32,
    pub fabric: &'a str,
    /// What every line starts with.
    pub confinement: &'a str,
    pub sizes: &'a [usize],
    pub peers: &'a [Peer],
    /// The ratio to the best peer that each row aims at.
    pub target: Option<f64>,
}

impl Sweep<'_> {
    pub fn add_to(&self, plan: &mut Plan, options: &Options) {
        let Self { prefix, suffix, ranks, fabric, target, .. } = *self;
        let path = |tail: &str| vec![options.target.join(tail).display().to_string()];
        for (test, &size) in
            TESTS.into_iter().flat_map(|test| self.sizes.iter().map(move |size| (test, size)))
        {
            let name = format!("{test}{suffix}");
            let mut add = |who: &str, line: Words, reading| {
                let line = [words(self.confinement), line].concat();
                plan.add(Figure::new(who, &name, size), Source::Command(line, reading))
            };
            let arguments = format!("{test} -s {size} --ranks {ranks} --fabric {fabric} --json");
            let ours = add(
                "Portcullis",
                [path("release/portcullis-perf"), words(&arguments)].concat(),
                Reading::Field("mean"),
            );
            let theirs = |Peer { name, launcher, build }: &Peer| {
                let program = path(&format!("compare/collectives-{build}"));
                let line = [
                    launcher.clone(),
                    words(&format!("-n {ranks}")),
                    program,
                    words(&format!("{test} {size}")),
                ];
                add(name, line.concat(), Reading::Column(2, 1.0))
            };
            let peers = self.peers.iter().map(theirs).collect();
            plan.rows.push(Row { name: format!("{prefix}{name} {size}"), ours, peers, target });
        }
    }
}
