//! The comparison within one host: ours beside each MPI, which runs `mpi_yardstick.c`.

use crate::collectives::{Peer, Sweep};
use crate::program::{Reading, Source, Words, words};
use crate::report::{Figure, Row};
use crate::{Options, Plan, floor};

const OURS: &str = "Portcullis";
const HOSTED: &str = "Open MPI on Portcullis";
const OPEN_MPI: &str = "Open MPI";
const MEBIBYTE: usize = 1 << 20;

/// Each test, its size, and the ratio to the best peer that it aims at.
const ROWS: [(&str, usize, f64); 8] = [
    ("tag_lat", 8, 0.9),
    ("tag_depth", 8, 0.9),
    ("tag_rate", 8, 1.5),
    ("tag_bw", MEBIBYTE, 1.0),
    ("barrier_lat", 8, 0.9),
    ("allreduce_lat", 8, 0.9),
    ("fence_lat", 8, 0.9),
    ("pscw_lat", 8, 0.6),
];

struct Mpi {
    name: &'static str,
    launcher: Words,
    /// What binds two ranks to cores, and what lets eight share two.
    bound: &'static str,
    crowded: &'static str,
    /// Which build of our C programs it runs.
    build: &'static str,
    yardstick: String,
}

struct Planner<'a> {
    plan: Plan,
    options: &'a Options,
    mpis: Vec<Mpi>,
}

impl Planner<'_> {
    fn path(&self, tail: &str) -> String {
        self.options.target.join(tail).display().to_string()
    }

    fn find_mpis(&mut self) {
        let ucx = "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any -x UCX_TLS=sm,self";
        // Open MPI 5 refuses to keep its own sockets on loopback, and within one host it sends nothing on them.
        let loopback = |build| words(if build == "current" { "" } else { "--mca oob_tcp_if_include lo" });
        for (name, launcher, flags, build) in [
            (OPEN_MPI, "mpirun.openmpi".into(), "--mca pml ob1 --mca btl self,vader --mca osc sm", "openmpi"),
            ("Open MPI + UCX", "mpirun.openmpi".into(), ucx, "openmpi"),
            ("current Open MPI + UCX", self.path("peers/bin/mpirun"), ucx, "current"),
            (HOSTED, self.path("openmpi/mpirun"), "", "openmpi"),
        ] {
            let launcher =
                [vec![launcher], words("--allow-run-as-root"), loopback(build), words(flags)].concat();
            let crowded = "--oversubscribe --bind-to none --mca mpi_yield_when_idle 1";
            let yardstick = self.path(&format!("compare/yardstick-{build}"));
            self.mpis.push(Mpi { name, launcher, bound: "--bind-to core", crowded, build, yardstick });
        }
        for (name, launcher, build) in [
            ("MPICH", "mpiexec.hydra".into(), "mpich"),
            ("current MPICH", self.path("mpich/bin/mpiexec"), "current-mpich"),
        ] {
            let (launcher, yardstick) = (vec![launcher], self.path(&format!("compare/yardstick-{build}")));
            self.mpis.push(Mpi { name, launcher, bound: "-bind-to core", crowded: "", build, yardstick });
        }
    }

    /// The collectives at each size, on two ranks with a core each, and on eight that share two.
    fn sweep_collectives(&mut self) {
        let peers = |is_crowded: bool| {
            let mpis =
                self.mpis.iter().filter(|mpi| mpi.name != HOSTED && !(is_crowded && mpi.crowded.is_empty()));
            Vec::from_iter(mpis.map(|mpi| {
                let launcher =
                    [mpi.launcher.clone(), words(if is_crowded { mpi.crowded } else { mpi.bound })];
                Peer { name: mpi.name, launcher: launcher.concat(), build: mpi.build }
            }))
        };
        let (sizes, [bound, crowded]) =
            (Vec::from_iter((3..=24).step_by(3).map(|power| 1 << power)), [false, true].map(peers));
        let pair = Sweep {
            prefix: "sweep ",
            suffix: "",
            ranks: 2,
            fabric: "shm",
            confinement: "",
            sizes: &sizes,
            peers: &bound,
            target: Some(1.0),
        };
        pair.add_to(&mut self.plan, self.options);
        let (suffix, confinement) = ("-crowded", "taskset -c 0,1");
        Sweep { suffix, ranks: 8, confinement, peers: &crowded, target: None, ..pair }
            .add_to(&mut self.plan, self.options);
    }

    /// Our figure is the mean, since the yardstick's is.
    fn ours(&mut self, test: &str, size: usize) -> Figure {
        let line = [
            vec![self.path("release/portcullis-perf")],
            words(&format!("{test} -s {size} --fabric shm --json")),
        ];
        self.plan.add(Figure::new(OURS, test, size), Source::Command(line.concat(), Reading::Field("mean")))
    }

    fn mpis(&mut self, wanted: impl Fn(&str) -> bool, test: &str, size: usize) -> Vec<Figure> {
        // Enough steps for about a tenth of a second.
        let arguments = words(&format!(
            "{} {test} {size}",
            if test == "tag_bw" { 20_000 } else { 40_000 / (1 + size / 2048) + 20 }
        ));
        let add = |mpi: &Mpi| {
            let line =
                [&mpi.launcher, &words(mpi.bound), &words("-n 2"), &vec![mpi.yardstick.clone()], &arguments];
            self.plan.add(
                Figure::new(mpi.name, test, size),
                Source::Command(line.map(Vec::clone).concat(), Reading::Column(1, 1.0)),
            )
        };
        self.mpis.iter().filter(|mpi| wanted(mpi.name)).map(add).collect()
    }

    fn against_all(&mut self, name: String, test: &str, size: usize, target: Option<f64>) {
        let (ours, peers) = (self.ours(test, size), self.mpis(|name| name != HOSTED, test, size));
        self.plan.rows.push(Row { name, ours, peers, target });
    }

    /// Eight ranks on two cores: a collective, or the whole life of a job that does one.
    fn crowd(&mut self, test: &str, ours: Words, iterations: &str, reading: (Reading, Reading)) {
        let confined = |line: Words| [words("taskset -c 0,1"), line].concat();
        let ours = self.plan.add(Figure::new(OURS, test, 8), Source::Command(confined(ours), reading.0));
        let add = |mpi: &Mpi| {
            let line = [
                mpi.launcher.clone(),
                words(mpi.crowded),
                words("-n 8"),
                vec![mpi.yardstick.clone()],
                words(iterations),
            ];
            self.plan.add(Figure::new(mpi.name, test, 8), Source::Command(confined(line.concat()), reading.1))
        };
        // MPICH never yields, so each of its barriers takes a time slice.
        let peers = self
            .mpis
            .iter()
            .filter(|mpi| mpi.name != HOSTED && (test == "start" || !mpi.crowded.is_empty()))
            .map(add)
            .collect();
        self.plan.rows.push(Row {
            name: format!("{test}, 8 ranks on 2 cores"),
            ours,
            peers,
            target: Some(1.0),
        });
    }
}

pub fn plan(options: &Options) -> Plan {
    let mut planner = Planner { plan: Plan::default(), options, mpis: Vec::new() };
    planner.find_mpis();
    for (test, measure) in [("flag_lat", floor::bounce as fn() -> f64), ("memcpy_bw", floor::memcpy)] {
        let ours = planner.plan.add(Figure::new("the machine", test, 0), Source::Function(measure));
        planner.plan.rows.push(Row { name: format!("floor {test}"), ours, peers: Vec::new(), target: None });
    }
    for (test, size, target) in ROWS {
        planner.against_all(test.into(), test, size, Some(target));
    }

    for test in ["overlap", "allreduce_overlap"] {
        planner.against_all(test.into(), test, 16 * MEBIBYTE, None);
    }

    let (ours, peers) = (planner.ours("put_lat", 8), planner.mpis(|name| name == OPEN_MPI, "tag_lat", 8));
    planner.plan.rows.push(Row { name: "put_lat".into(), ours, peers, target: Some(1.25) });
    for (test, plain, size, target) in [
        ("c_put_lat", "put_lat", 8, 1.1),
        ("match_lat", "match_lat --depth 0", 8, 1.2),
        ("unexpected_lat", "unexpected_lat --depth 0", 8, 1.2),
        ("tag_depth", "tag_lat", 8, 1.2),
        ("thread_rate", "tag_rate", 8, 0.9),
        ("worker_rate", "self_rate", 8, 1.8),
        ("paged_bw", "tag_bw", 32 * MEBIBYTE, 0.9),
    ] {
        let (ours, peers) = (planner.ours(test, size), vec![planner.ours(plain, size)]);
        planner.plan.rows.push(Row { name: format!("own {test}"), ours, peers, target: Some(target) });
    }
    for (test, size, target) in [("tag_lat", 8, 1.5), ("tag_bw", MEBIBYTE, 0.8), ("tag_depth", 8, 0.1)] {
        let (ours, peers) = (
            planner.mpis(|name| name == HOSTED, test, size).remove(0),
            planner.mpis(|name| name == OPEN_MPI, test, size),
        );
        planner.plan.rows.push(Row { name: format!("hosted {test}"), ours, peers, target: Some(target) });
    }

    let program = planner.path("release/portcullis-perf");
    let perf =
        |tail: &str| [vec![program.clone()], words(tail), words("--ranks 8 --fabric shm --json")].concat();
    for test in ["barrier_lat", "alltoall_lat"] {
        let (ours, theirs) = (perf(&format!("{test} -n 5000")), format!("1000 {test}"));
        planner.crowd(
            &format!("crowded {test}"),
            ours,
            &theirs,
            (Reading::Field("mean"), Reading::Column(1, 1.0)),
        );
    }
    planner.crowd("start", perf("barrier_lat -n 1"), "1 barrier_lat", (Reading::Elapsed, Reading::Elapsed));

    for size in (6..=24).step_by(2).map(|power| 1 << power).filter(|_| options.sweep) {
        planner.against_all(format!("sweep tag_bw {size}"), "tag_bw", size, Some(1.0));
        planner.against_all(format!("sweep tag_lat {size}"), "tag_lat", size, Some(1.0));
    }
    if options.sweep {
        planner.sweep_collectives();
    }
    planner.plan
}
