//! The comparison through an adapter: ours beside perftest, UCX and libfabric.
//!
//! Every program is a server and a client, each bound to a core, on this host or on two.

use std::process::Command;

use anyhow::{Context, Result};

use crate::collectives::{Peer, Sweep};
use crate::program::{Reading, Source, Words, words};
use crate::report::{Figure, Row};
use crate::{Options, Plan};

const MEBIBYTE: usize = 1 << 20;

/// Perftest prints MiB/s.
const MEBI: f64 = 1.048_576;

/// Each test of ours, the peer's test, the size, and the ratio that it aims at.
const ROWS: [(&str, &str, usize, Option<f64>); 13] = [
    ("put_lat", "ib_send_lat", 8, Some(1.1)),
    ("tag_lat", "ib_send_lat", 8, Some(1.1)),
    ("tag_lat", "UCX", 8, Some(1.0)),
    ("tag_lat", "libfabric", 8, None),
    ("c_put_lat", "put_lat", 8, Some(1.1)),
    ("barrier_lat", "put_lat", 8, Some(1.5)),
    ("write_lat", "ib_write_lat", 8, Some(1.1)),
    ("read_lat", "ib_read_lat", 8, Some(1.1)),
    ("fadd_lat", "ib_atomic_lat", 8, Some(1.1)),
    ("put_bw", "ib_write_bw", MEBIBYTE, Some(0.95)),
    ("tag_bw", "ib_write_bw", MEBIBYTE, Some(0.95)),
    ("put_rate", "ib_send_bw", 8, Some(2.0)),
    ("tag_rate", "ib_send_bw", 8, Some(2.0)),
];

/// Which of a latency test's figures is read. Rates are always means.
#[derive(Clone, Copy, PartialEq)]
enum Statistic {
    Median,
    Mean,
}

impl Statistic {
    fn name(self, test: &str) -> String {
        if self == Self::Mean { format!("{test}, mean") } else { test.into() }
    }
}

struct Planner<'a> {
    plan: Plan,
    options: &'a Options,
    /// The device, the port and the GID index that Portcullis would choose.
    rail: [String; 3],
    /// How many times more steps than an emulated adapter a real one is given.
    scale: usize,
}

/// A line for a remote shell, in which nothing expands.
fn quoted(line: &[String]) -> String {
    line.iter().map(|word| format!("'{}'", word.replace('\'', r"'\''"))).collect::<Vec<_>>().join(" ")
}

impl Planner<'_> {
    fn path(&self, tail: &str) -> Words {
        vec![self.options.target.join(tail).display().to_string()]
    }

    /// `line` is both sides' command, to which `roles` adds the server's words or the client's.
    fn pair(&mut self, figure: Figure, line: Words, roles: [&str; 2], reading: Reading) -> Figure {
        let address = || vec![self.options.server.clone()];
        let listens_on = if roles[0].is_empty() { Vec::new() } else { address() };
        let mut server = [words("taskset -c 0"), line.clone(), words(roles[0]), listens_on].concat();
        if let Some(reach) = &self.options.reach {
            server = [words(reach), vec![quoted(&server)]].concat();
        }
        let client = [words("taskset -c 1"), line, words(roles[1]), address()].concat();
        self.plan.add(figure, Source::Pair(server, client, reading))
    }

    fn steps(&self, test: &str, size: usize) -> usize {
        self.scale
            * if test.contains("_lat") {
                1500 / (1 + size / 4096) + 10
            } else {
                (64 * MEBIBYTE / size).clamp(10, 10_000)
            }
    }

    fn ours(&mut self, test: &str, size: usize, statistic: Statistic) -> Figure {
        let is_latency = test.contains("_lat");
        let steps = self.steps(test, size) / if is_latency { 1 } else { (4 * MEBIBYTE / size).clamp(2, 64) };
        let line = [
            self.path("release/portcullis-perf"),
            words(&format!("{test} -s {size} -n {steps} --fabric verbs --json")),
        ];
        let reading =
            Reading::Field(if is_latency && statistic == Statistic::Median { "value" } else { "mean" });
        self.pair(
            Figure::new("Portcullis", &statistic.name(test), size),
            line.concat(),
            ["--server", "--client"],
            reading,
        )
    }

    fn peer(&mut self, peer: &str, size: usize, statistic: Statistic) -> Figure {
        let ([device, port, gid], lat_steps) = (self.rail.clone(), self.steps("_lat", size));
        let (figure, line, reading) = match peer {
            "UCX" => {
                let settings = format!("env UCX_TLS=rc,ud UCX_NET_DEVICES={device}:{port}");
                let flags = format!("-t tag_lat -s {size} -n {lat_steps} -w {} -f", lat_steps / 10);
                let line = [words(&settings), self.path("peers/bin/ucx_perftest"), words(&flags)];
                let column = if statistic == Statistic::Mean { 3 } else { 1 };
                (
                    Figure::new(peer, &statistic.name("tag_lat"), size),
                    line.concat(),
                    Reading::Column(column, 1.0),
                )
            }
            "libfabric" => {
                let line = format!("fi_pingpong -p verbs -e msg -d {device} -S {size} -I {lat_steps}");
                (Figure::new(peer, "fi_pingpong", size), words(&line), Reading::Column(6, 1.0))
            }
            _ if peer.starts_with("ib_") => {
                let sized = if peer == "ib_atomic_lat" { String::new() } else { format!("-s {size}") };
                let line = words(&format!(
                    "{peer} -d {device} -i {port} -x {gid} -F -n {} {sized}",
                    self.steps(peer, size)
                ));
                let reading = match peer {
                    "ib_write_bw" => Reading::Column(3, MEBI),
                    _ if statistic == Statistic::Mean => Reading::Column(5, 1.0),
                    // The rate of the one, and the typical latency of the others.
                    _ => Reading::Column(4, 1.0),
                };
                (Figure::new("perftest", &statistic.name(peer), size), line, reading)
            }
            _ => return self.ours(peer, size, statistic),
        };
        self.pair(figure, line, ["", ""], reading)
    }
}

fn chosen_rail(options: &Options) -> Result<[String; 3]> {
    let output = Command::new(options.target.join("release/portcullis")).args(["info", "--json"]).output()?;
    let info: serde_json::Value = serde_json::from_slice(&output.stdout)?;
    let list = |value: &serde_json::Value| value.as_array().cloned().unwrap_or_default();
    let rail = list(&info["devices"]).into_iter().find_map(|device| {
        let port = list(&device["ports"]).into_iter().find(|port| port["number"] == device["chosen_port"])?;
        Some([
            device["name"].as_str()?.to_owned(),
            port["number"].to_string(),
            port["chosen_gid"].to_string(),
        ])
    });
    rail.context("there is no usable RDMA device; see `portcullis info`")
}

pub fn plan(options: &Options) -> Result<Plan> {
    let rail = chosen_rail(options)?;
    let scale = if rail[0].starts_with("rxe") { 1 } else { 100 };
    let mut planner = Planner { plan: Plan::default(), options, rail, scale };
    let mut add = |name: String, (test, peer, size, target), statistic: Statistic| {
        let (ours, peers) = (planner.ours(test, size, statistic), vec![planner.peer(peer, size, statistic)]);
        planner.plan.rows.push(Row { name: statistic.name(&name), ours, peers, target });
    };
    for row @ (test, peer, ..) in ROWS {
        // libfabric gives only a mean.
        let statistics = match peer {
            "libfabric" => &[Statistic::Mean][..],
            _ if test.contains("_lat") => &[Statistic::Median, Statistic::Mean],
            _ => &[Statistic::Median],
        };
        statistics.iter().for_each(|&statistic| add(format!("{test} beside {peer}"), row, statistic));
    }
    for size in (6..=22).step_by(4).map(|power| 1 << power).filter(|_| options.sweep) {
        add(format!("sweep tag_lat {size}"), ("tag_lat", "ib_send_lat", size, None), Statistic::Median);
        add(format!("sweep tag_bw {size}"), ("tag_bw", "ib_write_bw", size, None), Statistic::Median);
    }
    let [device, port, _] = &planner.rail;
    let settings = format!(
        "env MPIR_CVAR_CH4_NETMOD=ucx MPIR_CVAR_NOLOCAL=1 UCX_TLS=rc,ud,self UCX_NET_DEVICES={device}:{port}"
    );
    let launcher = [words(&settings), planner.path("mpich/bin/mpiexec")].concat();
    let four = Sweep {
        prefix: "",
        suffix: ", 4 ranks of this host",
        ranks: 4,
        fabric: "verbs",
        confinement: "",
        sizes: &[8, MEBIBYTE],
        peers: &[Peer { name: "current MPICH + UCX", launcher, build: "current-mpich" }],
        target: Some(1.0),
    };
    four.add_to(&mut planner.plan, options);
    Ok(planner.plan)
}
