//! Tagged messages when ranks die, and what they cost.

use std::time::Duration;

use portcullis::message::{ANY_SOURCE, Messenger, Options, Tag, wait_all};
use portcullis::sim::{Process, World};
use portcullis::{Error, ErrorKind, Job, Rank};

use crate::seeds;

fn join(change: impl FnOnce(&mut Options)) -> (Job, Messenger) {
    let job = Job::join().unwrap();
    let mut options = Options::new(job.node().settings());
    change(&mut options);
    let messenger = Messenger::with_options(&job, options).unwrap();
    Process::current().unwrap().rendezvous();
    (job, messenger)
}

#[track_caller]
fn assert_blames(error: &Error, rank: u32) {
    assert!(
        error.kind() == ErrorKind::PeerFailed && error.to_string().contains(&format!("rank {rank} ")),
        "{error}"
    );
}

#[test]
fn a_death_at_any_moment_of_a_rendezvous_ends_it_and_unpins_its_memory() {
    for seed in seeds(100) {
        let run = World::new(2, seed).run(|process| {
            let (job, messenger) = join(|options| options.fragment_size = 100_000);
            let (sends, dies) = (process.rank() == 0, u64::from(process.rank()) == seed % 2);
            let start = || match sends {
                true => messenger.start_send(vec![1_u8; 1 << 20], Rank(1), Tag(0)).unwrap(),
                false => messenger.start_receive(vec![0_u8; 1 << 20], Rank(0), Tag(0)).unwrap(),
            };
            start().wait().unwrap();
            process.rendezvous();
            let (pinned, mut requests) = (job.node().pinned_bytes(), [start(), start()]);
            if dies {
                process.spend(Duration::from_micros(process.random(150)));
                process.kill();
            }
            assert_blames(
                &wait_all(&mut requests, None).and(start().wait()).unwrap_err(),
                1 - process.rank(),
            );
            assert!(
                job.node().pinned_bytes() <= pinned + (1 << 19),
                "only the fabric's own pools may have grown"
            );
            assert_eq!(
                messenger.explain().iter().find(|line| line.contains("waits") || line.contains("pulling")),
                None
            );
        });
        run.unwrap();
    }
}

#[test]
fn survivors_finish_a_flood_whoever_dies_in_its_recoveries() {
    const COUNT: u32 = 30;
    for seed in seeds(120) {
        let (victim, receiver) = ((seed % 7) as u32, 7);
        let run = World::new(8, seed).run(|process| {
            let (_job, messenger) = join(|options| (options.overflow_size, options.shares) = (4096, false));
            if process.rank() != receiver {
                let start = |number| messenger.start_send(vec![number], Rank(receiver), Tag(0)).unwrap();
                let mut sends: Vec<_> = (0..COUNT).map(start).collect();
                if process.rank() == victim {
                    process.spend(Duration::from_micros(process.random(1500)));
                    process.kill();
                }
                wait_all(&mut sends, None).unwrap();
            }
            for (source, number) in (0..receiver).flat_map(|source| (0..COUNT).map(move |it| (source, it))) {
                if process.rank() == receiver {
                    process.spend(Duration::from_micros(20));
                    let mut value = [0];
                    match messenger.receive(&mut value, Rank(source), Tag(0)) {
                        Ok(_) => assert_eq!(value, [number]),
                        Err(error) => assert_blames(&error, victim),
                    }
                }
            }
            process.rendezvous();
        });
        run.unwrap();
    }
}

#[test]
fn a_wildcard_receive_reports_each_death_once_and_then_serves_the_living() {
    for seed in seeds(10) {
        let run = World::new(8, seed).run(|process| {
            let (_job, messenger) = join(|_| ());
            match process.rank() {
                0 => {
                    assert_blames(&messenger.receive(&mut [0_u8], ANY_SOURCE, Tag(0)).unwrap_err(), 7);
                    assert!(process.now() < Duration::from_secs(5));
                    assert_eq!(messenger.receive(&mut [0_u8], ANY_SOURCE, Tag(0)).unwrap().source, Rank(1));
                }
                1 => {
                    process.spend(Duration::from_secs(6));
                    messenger.send(&[1_u8], Rank(0), Tag(0)).unwrap();
                }
                7 => {
                    process.spend(Duration::from_secs(3));
                    process.kill();
                }
                _ => {}
            }
        });
        run.unwrap();
    }
}

#[test]
fn a_death_that_a_dropped_wildcard_had_goes_to_the_next() {
    let run = World::new(3, 0).run(|process| {
        let (_job, messenger) = join(|_| ());
        let start = || messenger.start_receive(vec![0_u8], ANY_SOURCE, Tag(0)).unwrap();
        match process.rank() {
            0 => {
                let posted = start();
                process.spend(Duration::from_secs(5));
                drop(posted);
                drop(start());
                let (unseen, mut next, other) = (start(), start(), start());
                drop(unseen);
                assert_blames(&next.test().unwrap_err(), 2);
                drop(other);
                assert_eq!(start().wait().unwrap().0.source, Rank(1));
            }
            1 => {
                process.spend(Duration::from_secs(6));
                messenger.send(&[1_u8], Rank(0), Tag(0)).unwrap();
            }
            _ => {
                process.spend(Duration::from_secs(1));
                process.kill();
            }
        }
    });
    run.unwrap();
}

#[test]
fn a_scope_that_fails_lets_no_send_overtake_one_that_it_cancels() {
    for delay in 0..40 {
        let run = World::new(2, 0).run(|process| {
            let (job, messenger) = join(|_| ());
            let messages = [0, 1, 2].map(|number| vec![number; 20_000]);
            job.barrier().unwrap();
            if process.rank() == 0 {
                let outcome = messenger.scope(|scope| {
                    messages.iter().try_for_each(|it| scope.start_send(it, Rank(1), Tag(0)).map(drop))?;
                    scope.start_send(&[0_u8], Rank(2), Tag(0)).map(drop)
                });
                assert_eq!(outcome.unwrap_err().kind(), ErrorKind::InvalidArgument);
                messenger.send(&[u8::MAX], Rank(1), Tag(0)).unwrap();
            } else {
                process.spend(Duration::from_micros(delay));
                let next = || messenger.receive_vec::<u8>(Rank(0), Tag(0)).map(|(_, bytes)| bytes[0]);
                let received =
                    std::iter::repeat_with(next).map(Result::unwrap).take_while(|&it| it != u8::MAX);
                assert!([0, 1, 2].starts_with(&Vec::from_iter(received)), "after {delay} µs");
            }
        });
        run.unwrap();
    }
}

#[test]
fn a_ping_pong_costs_one_work_request_a_message() {
    let run = World::new(2, 0).run(|process| {
        let (_job, messenger) = join(|_| ());
        let other = Rank(1 - process.rank());
        let bounce = |count: u32| {
            for turn in 0..2 * count {
                if turn % 2 == process.rank() {
                    messenger.send(&[0_u64], other, Tag(0)).unwrap();
                } else {
                    messenger.receive(&mut [0_u64], other, Tag(0)).unwrap();
                }
            }
            process.adapter().counts()
        };
        let (before, after) = (bounce(100), bounce(1000));
        process.rendezvous();
        assert_eq!(
            (after.work_requests - before.work_requests, after.doorbells - before.doorbells),
            (1000, 1000)
        );
        assert_eq!(after.registrations, before.registrations);
    });
    run.unwrap();
}

#[test]
fn a_receivers_memory_does_not_grow_with_the_flood() {
    let peak = |count: u32, shares| {
        let run = World::new(3, 0).run(|process| {
            let (_job, messenger) =
                join(|options| (options.overflow_size, options.shares) = (64 << 10, shares));
            if process.rank() > 0 {
                (0..count).for_each(|number| messenger.send(&[number], Rank(0), Tag(0)).unwrap());
                return 0;
            }
            let mut most = 0;
            for number in 0..2 * count {
                if number % 100 == 0 {
                    process.spend(Duration::from_millis(20));
                    let lines = messenger.explain();
                    let more = lines
                        .iter()
                        .find_map(|line| line.strip_prefix("and ")?.split(' ').next()?.parse().ok());
                    most = most.max(more.unwrap_or(0) + 8);
                }
                messenger.receive(&mut [0_u32], ANY_SOURCE, Tag(0)).unwrap();
            }
            most
        });
        run.unwrap().ranks[0].value.unwrap()
    };
    for shares in [true, false] {
        let held: [usize; 2] = [peak(300, shares), peak(3000, shares)];
        assert!(held[0] == held[1] && (170..=256).contains(&held[0]), "unreceived messages: {held:?}");
    }
}
