//! The plan and the judgement at sizes that no test can start, and the check on simulated hosts.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use portcullis::ProcessId;
use portcullis::sim::{Process, World};

use super::findings::{Link, Speed};
use super::report::Verdict;
use super::*;

fn plan(hosts: u32, ranks: u32) -> Plan {
    let id = |rank| ProcessId { host: Ipv4Addr::from_bits(rank % hosts), port: (rank / hosts) as u16 };
    Plan::new(&(0..ranks).map(id).collect::<Vec<_>>())
}

#[test]
fn partners_agree_and_each_host_meets_all_others_or_sixteen() {
    for (hosts, ranks) in [(1, 1), (1, 3), (2, 2), (3, 7), (16, 16), (17, 40), (18, 18), (501, 2000)] {
        let plan = plan(hosts, ranks);
        let all: Vec<_> = (0..ranks).map(|rank| plan.partners(Rank(rank))).collect();
        for (rank, partners) in (0..).map(Rank).zip(&all) {
            for (round, partner) in
                partners.iter().enumerate().filter_map(|(round, it)| Some((round, (*it)?)))
            {
                assert_eq!(all[partner.0 as usize][round], Some(rank), "{hosts} hosts");
            }
            let met = partners[1..].iter().flatten().collect::<BTreeSet<_>>().len() as u32;
            let expected = if rank.0 < hosts { (hosts - 1).min(15)..=(hosts - 1).min(16) } else { 0..=0 };
            assert!(expected.contains(&met), "rank {rank} on one of {hosts} hosts meets {met}");
        }
    }
}

/// Runs the check on simulated hosts of two ranks. `before` may do harm first.
fn simulate(ranks: u32, before: impl Fn(&Process)) -> Report {
    // Each measurement is one operation, so a registration would make its pair look slow.
    let mut costs = portcullis::sim::Costs::default();
    (costs.registration_microseconds, costs.registration_nanoseconds_per_byte) = (0.0, 0.0);
    let outcome = World::new(ranks, 1).with_costs(costs).run(|process| {
        let job = super::join_impatiently().unwrap();
        let (interface, plan) = (job.interface().unwrap(), Plan::new(job.processes()));
        process.rendezvous();
        before(process);
        let (start, limit) = (process.now(), Duration::from_secs(55));
        let elapsed = {
            let process = process.clone();
            move || process.now() - start
        };
        let (mut clock, own) =
            (Clock::new(&job, limit, Box::new(elapsed)), RefCell::new(Findings::default()));
        clock.measurement = Duration::ZERO;
        // No thread stands by here to cut the first barrier short.
        clock.limit = limit * 4 / 5;
        let tell = |finding| own.borrow_mut().add(finding);
        examine(&Examiner { job: &job, interface: &interface, plan: &plan, clock: &clock, tell: &tell });
        drop(job.start_tagged_broadcast(FINDINGS, &serde_json::to_vec(&own).unwrap()));
        let left = || (2 * limit).saturating_sub(clock.now());
        let report = (job.rank() == Rank(0))
            .then(|| Report::new(&job, &plan, gather(&job, own.take(), left), clock.now()));
        process.rendezvous();
        report
    });
    outcome.unwrap().ranks.remove(0).value.flatten().unwrap()
}

/// `CHECK_RANKS` makes the job larger.
#[test]
fn sound_hosts_pass_and_their_report_stays_short() {
    let ranks = std::env::var("CHECK_RANKS").map_or(23, |ranks| ranks.parse().unwrap());
    let report = simulate(ranks, |_| ());
    assert!(report.verdict <= Verdict::Slow && report.pairs.iter().all(|it| it.speed.is_some()), "{report}");
    assert!(report.pairs.len() >= 11 + 66 && report.to_string().lines().count() < 70, "{report}");
}

#[test]
fn a_host_that_is_cut_off_fails_its_own_pairs_alone_and_is_the_suspect() {
    let report = simulate(12, |process| {
        if [6, 7].contains(&process.rank()) {
            process.cut_off();
        }
    });
    assert!(report.has_failed() && report.silent == [6, 7], "{report}");
    assert!(
        report.pairs.iter().all(|pair| pair.ranks.contains(&6) == (pair.verdict > Verdict::Slow)),
        "{report}"
    );
    assert_eq!(report.suspects, [report.hosts[3].name.clone()]);
}

#[test]
fn pairs_far_from_the_median_are_marked_slow() {
    let (ranks, verdicts) = (5, RefCell::new(Vec::new()));
    let findings = |rank: u32| {
        let link = |partner| {
            let latency_microseconds = if [rank, partner] == [0, 1] { 3.5 } else { 1.0 };
            let get_bytes_per_second = if partner == 4 && rank > 0 { 4e9 } else { 1e10 };
            let speed = Speed { latency_microseconds, put_bytes_per_second: 1e10, get_bytes_per_second };
            Link { partner, fabric: None, outcome: Ok(speed) }
        };
        Some(Findings {
            links: (rank + 1..ranks).map(link).collect(),
            passed: steps::STEPS.len(),
            ..Findings::default()
        })
    };
    let world = World::new(ranks, 1).with_ranks_per_host(1);
    let judge = |_: &Process| {
        let job = super::join_impatiently().unwrap();
        let report = Report::new(
            &job,
            &Plan::new(job.processes()),
            (0..ranks).map(findings).collect(),
            Duration::ZERO,
        );
        verdicts.borrow_mut().push(report);
    };
    world.run(judge).unwrap();
    let report = verdicts.take().remove(0);
    let slow = report.pairs.iter().filter(|pair| pair.verdict == Verdict::Slow).map(|pair| pair.ranks);
    assert!(slow.eq([[0, 1], [1, 4], [2, 4], [3, 4]]), "{report}");
    assert!(report.verdict == Verdict::Slow && report.suspects == [report.hosts[4].name.clone()], "{report}");
}
