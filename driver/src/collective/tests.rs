//! What only a faulty peer or a very long run can cause. The rest is in the behaviour suite.

use std::cell::Cell;
use std::time::Duration;

use super::call::{Call, Name, kind};
use super::operation::Phase;
use super::{Collectives, WORLD, gather};
use crate::portals::{Datatype, Operation};
use crate::sim::World;
use crate::{Buffer, Job, Rank, Settings};

#[test]
fn a_contribution_that_comes_twice_counts_once() {
    for seed in 0..8 {
        let run = World::new(5, seed).with_ranks_per_host(5).run(|_| {
            let job = Job::join_with(&Settings::default()).unwrap();
            let (world, own) = (job.world(), job.rank().0 as u8);
            let echo = |number| {
                job.node().runner().lock().serve(|collectives: &mut Collectives, portals| {
                    let name = Name { group: collectives.teams[WORLD].id, number };
                    let (root, record) =
                        (portals.resolve(Rank(0).into()), gather::record(job.rank(), &[own]));
                    portals.send_control(
                        root.unwrap(),
                        Call::plain(kind::ALLGATHER).to_words(name),
                        &record.unwrap(),
                    );
                });
            };
            for round in 0..3 {
                let gathering = world.start_allgather(&[own]).unwrap();
                (0..=round).filter(|_| own == 3).for_each(echo);
                assert_eq!(gathering.wait().unwrap(), [[0], [1], [2], [3], [4]]);
            }
            world.barrier().unwrap();
            assert!(job.node().runner().lock().serve(|it: &mut Collectives, _| it.open.is_empty()));
        });
        run.unwrap();
    }
}

#[test]
fn the_numbers_of_collectives_wrap() {
    let run = World::new(3, 0).run(|process| {
        let job = Job::join_with(&Settings::default()).unwrap();
        job.node().runner().lock().serve(|it: &mut Collectives, _| it.teams[WORLD].next = u32::MAX - 2);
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
                    runner.lock().serve(|it: &mut Collectives, portals| {
                        it.begin_retirement(portals, it.teams_by_id[&id])
                    });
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
                deferred.set(deferred.get() + u32::from(runner.lock().serve(|it, _| is_deferred(it))));
                if round == 19 {
                    let root = Rank(if process.rank() == 0 { 9 } else { 0 });
                    let error = group.broadcast(root, &mut [0_u8]).unwrap_err();
                    assert!(error.to_string().contains("root 9"), "{error}");
                }
                for sum in sums {
                    assert!(sum.unwrap().wait().unwrap().to_vec::<u32>().iter().all(|&sum| sum == 6 * round));
                }
                let next = runner.lock().serve(|it: &mut Collectives, _| it.teams[it.teams_by_id[&id]].next);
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
