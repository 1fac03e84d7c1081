//! The comparison over TCP on loopback: ours beside UCX's own test, each a server and a client bound to a core.

use crate::program::{Reading, Source, Words, words};
use crate::report::{Figure, Row};
use crate::{Options, Plan};

const MEBIBYTE: usize = 1 << 20;

/// UCX prints MiB/s.
const MEBI: f64 = 1.048_576;

pub fn plan(options: &Options) -> Plan {
    let mut plan = Plan::default();
    let mut add = |name: String, test: &str, size: usize, target| {
        let mut pair = |who, [settings, program, flags]: [&str; 3], roles: [&str; 2], reading| {
            let program = vec![options.target.join(program).display().to_string()];
            let side = |core: usize| -> Words {
                let start = words(&format!("taskset -c {core} env {settings}"));
                [start, program.clone(), words(flags), words(roles[core])].concat()
            };
            plan.add(Figure::new(who, test, size), Source::Pair(side(0), side(1), reading))
        };
        let (steps, reading) = match test {
            "tag_lat" => (50_000 / (1 + size / 16_384) + 20, Reading::Column(3, 1.0)),
            _ => ((4096 * MEBIBYTE / size).min(200_000), Reading::Column(5, MEBI)),
        };
        let flags = format!("{test} -s {size} --fabric tcp --json");
        let ours = pair(
            "Portcullis",
            ["PORTCULLIS_ADDRESS=127.0.0.1", "release/portcullis-perf", &flags],
            ["--server 127.0.0.1", "--client 127.0.0.1"],
            Reading::Field("mean"),
        );
        let flags = format!("-t {test} -s {size} -n {steps} -w {} -f", steps / 10);
        let ucx = ["UCX_TLS=tcp UCX_NET_DEVICES=lo", "peers/bin/ucx_perftest", &flags];
        let peers = vec![pair("UCX", ucx, ["", "127.0.0.1"], reading)];
        plan.rows.push(Row { name, ours, peers, target });
    };
    add("tag_lat beside UCX".into(), "tag_lat", 8, Some(1.0));
    add("tag_bw beside UCX".into(), "tag_bw", MEBIBYTE, Some(1.0));
    for size in (6..=22).step_by(4).map(|power| 1 << power).filter(|_| options.sweep) {
        for test in ["tag_lat", "tag_bw"] {
            add(format!("sweep {test} {size}"), test, size, None);
        }
    }
    plan
}
