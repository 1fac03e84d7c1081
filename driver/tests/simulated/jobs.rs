//! Jobs whose ranks die, and what a job costs.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use portcullis::portals::Operation;
use portcullis::sim::{Outcome, Process, World};
use portcullis::{Error, ErrorKind, Group, Job, Rank, Result, Settings};

use crate::seeds;

fn join() -> Job {
    Job::join_with(&Settings::default()).unwrap()
}

#[track_caller]
fn assert_names(error: &Error, rank: u32) {
    assert!(
        error.kind() == ErrorKind::PeerFailed && error.to_string().contains(&format!("rank {rank} (")),
        "{error}"
    );
}

fn collective(group: &Group, kind: u64) -> Result<()> {
    match kind % 5 {
        0 => group.barrier(),
        1 => group.allgather(&[7_u8; 900]).map(|all| assert!(all.iter().all(|share| *share == [7; 900]))),
        2 => {
            let mut values = vec![group.rank().0; 40_000];
            group.broadcast(Rank(1), &mut values).map(|()| assert!(values.iter().all(|&value| value == 1)))
        }
        short_or_long => {
            let mut values = vec![1; if short_or_long == 3 { 1 } else { 40_000 }];
            let outcome = group.allreduce(Operation::Sum, &mut values);
            outcome.map(|()| assert!(values.iter().all(|&sum| sum == group.size())))
        }
    }
}

#[test]
fn a_death_at_any_moment_of_a_collective_is_named_on_every_survivor_and_they_go_on() {
    for seed in seeds(60) {
        let (size, victim) = (13, (seed % 13) as u32);
        let run =
            World::new(size + 1, seed).with_ranks_per_host([1, 3, 16][seed as usize % 3]).run(|process| {
                let job = join();
                process.rendezvous();
                if process.rank() == size {
                    process.spend(Duration::from_micros(process.random(3000)));
                    process.other(victim).kill();
                    return process.rendezvous();
                }
                let members =
                    |without| (0..size).filter(|&rank| Some(rank) != without).map(Rank).collect::<Vec<_>>();
                let all = job.group(&members(None)).unwrap();
                let error = std::iter::repeat_with(|| collective(&all, seed)).find_map(Result::err).unwrap();
                assert_names(&error, victim);
                let survivors = job.group(&members(Some(victim))).unwrap();
                collective(&survivors, seed).unwrap();
                assert_names(&all.barrier().unwrap_err(), victim);
                process.rendezvous();
            });
        assert!(run.unwrap().ranks.iter().all(|rank| rank.value.is_none() || rank.counts.pinned_bytes == 0));
    }
}

#[test]
fn a_death_ends_a_collective_within_two_seconds_though_the_ranks_between_are_late() {
    let run = World::new(33, 1).run(|process| {
        let job = join();
        process.rendezvous();
        match process.rank() {
            30 => {
                process.spend(Duration::from_millis(10));
                process.kill();
            }
            7 => {
                assert_names(&job.barrier().unwrap_err(), 30);
                assert!(process.now() < Duration::from_secs(2));
            }
            _ => process.spend(Duration::from_secs(60)),
        }
    });
    run.unwrap();
}

#[test]
fn a_death_is_heard_of_though_the_dead_ranks_neighbours_have_left() {
    let run = World::new(33, 1).run(|process| {
        let job = join();
        process.rendezvous();
        match process.rank() {
            30 => {
                process.spend(Duration::from_secs(10));
                process.kill();
            }
            12 => assert_names(&job.start_receive_broadcast(0).wait().unwrap_err(), 30),
            13 => process.spend(Duration::from_secs(60)),
            _ => {}
        }
    });
    run.unwrap();
}

#[test]
fn the_death_of_an_interior_rank_is_named_on_every_survivor_and_broadcasts_go_around_it() {
    for (seed, victim) in seeds(12).zip([0, 1, 5, 32].into_iter().cycle()) {
        let run = World::new(33, seed).run(|process| {
            let job = join();
            process.rendezvous();
            if process.rank() == victim {
                process.kill();
            }
            assert_names(&job.start_receive_broadcast(0).wait().unwrap_err(), victim);
            assert_names(&job.world().allgather(&[1]).unwrap_err(), victim);
            process.rendezvous();
            if process.rank() == 2 {
                assert_names(
                    &job.start_tagged_broadcast(0, b"still here").unwrap().wait().unwrap_err(),
                    victim,
                );
            }
            assert_eq!(job.start_receive_broadcast(0).wait().unwrap().payload, b"still here");
        });
        run.unwrap();
    }
}

#[test]
fn a_death_during_wire_up_is_named_by_every_survivor() {
    for seed in seeds(40) {
        let (victim, board) = ([0, 1, 2, 9][seed as usize % 4], Arc::new(Mutex::new(vec![Vec::new(); 20])));
        let run = World::new(20, seed).run(|process| {
            let (own, board) = (process.clone(), Arc::clone(&board));
            // Wire-up cannot end without the last rank, which kills the victim before it starts.
            let exchange = move |ours: &[u8]| {
                board.lock().unwrap()[own.rank() as usize] = ours.to_vec();
                own.rendezvous();
                if own.rank() == 19 {
                    own.spend(Duration::from_micros(own.random(20 << (seed % 8))));
                    own.other(victim).kill();
                }
                Ok(board.lock().unwrap().clone())
            };
            let job = Job::join_by(&Settings::default(), Rank(process.rank()), 20, exchange);
            let outcome = job.and_then(|job| job.start_receive_broadcast(0).wait());
            assert_names(&outcome.unwrap_err(), victim);
            process.rendezvous();
        });
        run.unwrap();
    }
}

#[test]
fn an_abort_ends_the_waits_of_every_rank_and_sets_the_status() {
    let seen = std::cell::Cell::new(0);
    let run = World::new(33, 3).run(|process| {
        let job = join();
        process.rendezvous();
        if process.rank() == 17 {
            job.abort(9, "enough");
        }
        let error = job.barrier().unwrap_err();
        assert_eq!(
            (error.kind(), &*error.to_string()),
            (ErrorKind::Aborted, "rank 17 aborted the job: enough")
        );
        seen.set(seen.get() + 1);
        process.spend(Duration::from_secs(60));
    });
    let abort = run.unwrap().abort.unwrap();
    assert_eq!((abort.rank, abort.status), (17, 9));
    assert!(seen.get() > 16, "the launcher may end a few before they look, but not {}", 32 - seen.get());
}

fn costs(world: World, program: impl Fn(&Job, &Process)) -> Outcome<()> {
    world.run(|process| program(&join(), process)).unwrap()
}

#[test]
fn connections_grow_with_the_logarithm_of_the_job() {
    for (size, per_host) in [(64_u32, 1), (256, 1), (256, 8), (200, 200)] {
        let outcome = costs(World::new(size, 1).with_ranks_per_host(per_host), |job, process| {
            [0, 1, 3].into_iter().for_each(|kind| collective(&job.world(), kind).unwrap());
            process.rendezvous();
        });
        let most = outcome.ranks.iter().map(|rank| rank.counts.connections).max().unwrap();
        let bound = if size == per_host {
            9 + 8 + 7 + size.ilog2()
        } else {
            9 + (per_host - 1) + (size / per_host).ilog2()
        };
        assert!(most <= bound.into(), "{most} connections in a job of {size}");
    }
}

#[test]
fn a_barrier_of_two_is_one_message_each_way() {
    costs(World::new(2, 1), |job, process| {
        (0..100).for_each(|_| job.barrier().unwrap());
        let before = process.adapter().counts().messages;
        (0..100).for_each(|_| job.barrier().unwrap());
        let sent = process.adapter().counts().messages - before;
        // Two notes may share a packet, and credits take one of their own now and then.
        assert!((50..=110).contains(&sent), "{sent} messages");
        process.rendezvous();
    });
}

#[test]
fn a_large_broadcast_is_relayed_compressed() {
    let outcome = costs(World::new(33, 1), |job, _| {
        if job.rank() == Rank(20) {
            drop(job.start_tagged_broadcast(0, &vec![3; 1 << 20]).unwrap());
        }
        assert!(job.start_receive_broadcast(0).wait().unwrap().payload == vec![3; 1 << 20]);
    });
    assert!(outcome.ranks.iter().map(|rank| rank.counts.bytes).sum::<u64>() < 1 << 20);
}

#[test]
fn a_rank_that_shuts_down_before_wire_up_is_named_by_all_and_nothing_stays_pinned() {
    for seed in seeds(24) {
        let (quitter, board) = ([0, 1, 2, 19][seed as usize % 4], Arc::new(Mutex::new(vec![Vec::new(); 20])));
        let run = World::new(20, seed).run(|process| {
            let (own, board) = (process.clone(), Arc::clone(&board));
            let exchange = move |ours: &[u8]| {
                board.lock().unwrap()[own.rank() as usize] = ours.to_vec();
                own.rendezvous();
                if own.rank() != quitter {
                    return Ok(board.lock().unwrap().clone());
                }
                // Its neighbours have not called yet, are calling, or have sent their ids.
                own.spend(Duration::from_micros(own.random(20 << (2 * (seed / 4 % 6)))));
                Err(std::io::Error::other("called off"))
            };
            let error = Job::join_by(&Settings::default(), Rank(process.rank()), 20, exchange).unwrap_err();
            if process.rank() != quitter {
                assert_names(&error, quitter);
            }
            assert!(process.now() < Duration::from_secs(3), "it took {:?}", process.now());
        });
        assert!(run.unwrap().ranks.iter().all(|rank| rank.counts.pinned_bytes == 0));
    }
}
