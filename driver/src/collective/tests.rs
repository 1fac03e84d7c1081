//! What only a faulty peer or a very long run can cause. The rest is in the behaviour suite.

use std::cell::Cell;
use std::time::Duration;

use super::call::{Call, Envelope, kind};
use super::operation::Phase;
use super::{Collectives, WORLD};
use crate::active::Protocol;
use crate::node::Addressed;
use crate::portals::{Datatype, Operation};
use crate::sim::World;
use crate::{Buffer, Job, Rank, Settings};

#[test]
fn a_message_for_a_collective_that_is_over_leaves_nothing_behind() {
    let run = World::new(2, 0).run(|_| {
        let job = Job::join_with(&Settings::default()).unwrap();
        job.barrier().unwrap();
        job.node().runner().lock().with(|it: &mut Collectives, core| {
            let (group, call) = (it.teams[WORLD].id, Call::new(kind::BARRIER, 0));
            let echo =
                zerocopy::transmute!(Envelope { group, call, source: it.rank.0, ..Envelope::default() });
            let to = (core.peer_of(Rank(1 - it.rank.0)).unwrap(), Collectives::ID);
            core.active.send(to, &echo, (Buffer::scratch(100_000), Protocol::Rendezvous), None);
        });
        job.barrier().unwrap();
        assert!(job.node().runner().lock().with(|it: &mut Collectives, _| it.open.is_empty()));
    });
    run.unwrap();
}

#[test]
fn the_numbers_of_collectives_wrap() {
    let run = World::new(3, 0).run(|process| {
        let job = Job::join_with(&Settings::default()).unwrap();
        job.node().runner().lock().with(|it: &mut Collectives, _| it.teams[WORLD].next = u32::MAX - 2);
        process.rendezvous();
        for round in 0..6_u32 {
            let mut sum = [round];
            job.world().allreduce(Operation::Sum, &mut sum).unwrap();
            assert_eq!(sum, [3 * round]);
        }
    });
    run.unwrap();
}

/// Rank 0 proposes to forget a group after every round, while the others are making it again.
#[test]
fn calls_that_meet_a_retirement_get_their_numbers_whatever_its_outcome() {
    let (deferred, forgotten, kept) = (Cell::new(0), Cell::new(0), Cell::new(0));
    for seed in 0..12 {
        let run = World::new(7, seed).with_ranks_per_host(1 + seed as u32 % 3).run(|process| {
            let job = Job::join_with(&Settings::default()).unwrap();
            let (members, runner) = ([0, 1, 2, 3, 4, 5].map(Rank), job.node().runner());
            let id = super::call::digest_of(&members);
            for round in 0..20_u32 {
                process.rendezvous();
                if process.rank() == 6 {
                    continue;
                } else if process.rank() == 0 && round > 0 {
                    runner
                        .lock()
                        .with(|it: &mut Collectives, core| it.begin_retirement(core, it.teams_by_id[&id]));
                }
                let delay = Duration::from_nanos(process.random(2000 << (round % 8)));
                runner.wait(Some(delay), |_| None::<()>).unwrap();
                let group = job.group(&members).unwrap();
                let sums = [1, 1000].map(|count| {
                    group.start_allreduce(
                        Operation::Sum,
                        Datatype::U32,
                        Buffer::from_slice(&vec![round; count]).unwrap(),
                    )
                });
                let is_deferred =
                    |it: &mut Collectives| it.operations.iter().any(|it| it.phase == Phase::Deferred);
                deferred.set(deferred.get() + u32::from(runner.lock().with(|it, _| is_deferred(it))));
                if round == 19 {
                    let root = Rank(if process.rank() == 0 { 9 } else { 0 });
                    let error = group.broadcast(root, &mut [0_u8]).unwrap_err();
                    assert!(error.to_string().contains("root 9"), "{error}");
                }
                for sum in sums {
                    assert!(sum.unwrap().wait().unwrap().to_vec::<u32>().iter().all(|&sum| sum == 6 * round));
                }
                let next = runner.lock().with(|it: &mut Collectives, _| it.teams[it.teams_by_id[&id]].next);
                let count = if next == 2 { &forgotten } else { &kept };
                count.set(count.get() + u32::from((1..19).contains(&round)));
            }
            process.rendezvous();
        });
        run.unwrap();
    }
    assert!(
        [&deferred, &forgotten, &kept].iter().all(|count| count.get() > 0),
        "{deferred:?} {forgotten:?} {kept:?}"
    );
}
