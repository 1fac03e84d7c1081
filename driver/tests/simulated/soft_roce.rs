//! What soft-RoCE gets wrong ends in right data or in an error, and never in silence.

use std::time::Duration;

use portcullis::message::{Messenger, Tag};
use portcullis::portals::{Failure, Operation};
use portcullis::sim::{Pose, World};
use portcullis::window::{Assertions, LockKind, Window};
use portcullis::{ErrorKind, Job, Rank, Settings};

use crate::member::{Member, pattern};
use crate::seeds;

const NONE: Assertions = Assertions::empty();

fn world(ranks: u32, seed: u64) -> World {
    let mut world =
        World::new(ranks, seed).with_ranks_per_host(1).with_pose(Pose::named("soft-roce").unwrap());
    world.time_limit = Duration::from_secs(400);
    world
}

#[test]
fn locks_and_fetches_behind_unfinished_writes_get_their_results() {
    for seed in seeds(10) {
        let run = world(3, seed).with_ranks_per_host(1 + seed as u32 % 3).run(|_| {
            let job = Job::join_with(&Settings::default()).unwrap();
            let window = Window::allocate(&job.world(), 64).unwrap();
            let add = |_| {
                let lock = window.lock(Rank(0), LockKind::Exclusive, NONE).unwrap();
                lock.put(Rank(0), 8, &[1_u64]).unwrap();
                let before = lock.fetch_and_op(Rank(0), 0, Operation::Sum, 1_u64).unwrap();
                lock.unlock().unwrap();
                before
            };
            let ours: Vec<u64> = (0..10).map(add).collect();
            let mut all = job.world().allgather(&ours).unwrap().concat();
            all.sort_unstable();
            assert!(all.into_iter().eq(0..30));
        });
        run.unwrap();
    }
}

#[test]
fn a_result_that_is_lost_all_the_same_is_an_error() {
    let run = world(2, 0).run(|process| {
        let job = Job::join_with(&Settings::default()).unwrap();
        let window = Window::allocate(&job.world(), 64).unwrap();
        if process.rank() == 1 {
            process.adapter().lose_atomic_results();
            let error = window.lock(Rank(0), LockKind::Exclusive, NONE).map(drop).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::PeerFailed);
            assert!(error.to_string().contains("lost the result of an atomic"), "{error}");
        }
        process.rendezvous();
    });
    run.unwrap();
}

#[test]
fn a_read_that_succeeds_with_no_data_is_repeated() {
    for (length, after) in
        [1, 7, 8, 1025, 10_000, 100_000].into_iter().flat_map(|it| [(it, 0), (it, 1), (it, 9)])
    {
        let run = world(2, after).run(|process| {
            let job = Job::join_with(&Settings::default()).unwrap();
            let (window, messenger) =
                (Window::allocate(&job.world(), length).unwrap(), Messenger::new(&job).unwrap());
            let (data, mut found) = (pattern(1, length), vec![0_u8; length]);
            window.memory().write(0, &data).unwrap();
            job.barrier().unwrap();
            if process.rank() == 0 {
                messenger.send(&data, Rank(1), Tag(0)).unwrap();
            } else {
                process.adapter().lose_read(after);
                let epoch = window.lock_all(Assertions::NO_CHECK).unwrap();
                epoch.get(Rank(0), 0, &mut found).and_then(|()| epoch.unlock()).unwrap();
                process.adapter().lose_read(after);
                let received = messenger.receive_vec::<u8>(Rank(0), Tag(0)).unwrap().1;
                assert!(found == data && received == data, "{length} bytes, after {after} reads");
            }
            window.free().unwrap();
        });
        run.unwrap();
    }
}

/// One of these reads finds the byte that its buffer was marked with.
#[test]
fn a_short_read_of_any_value_costs_no_link() {
    let run = world(2, 0).run(|process| {
        let job = Job::join_with(&Settings::default()).unwrap();
        let window = Window::allocate(&job.world(), 2).unwrap();
        window.memory().write(0, &[40_u8, 41]).unwrap();
        job.barrier().unwrap();
        let (epoch, made) =
            (window.lock_all(Assertions::NO_CHECK).unwrap(), process.adapter().counts().connections);
        for (offset, mut found) in (0..600).map(|turn| (turn / 300, [0_u8])) {
            epoch.get(Rank(1 - process.rank()), offset, &mut found).unwrap();
            assert_eq!(found, [40 + offset as u8]);
        }
        assert_eq!(process.adapter().counts().connections, made);
        epoch.unlock().and_then(|()| window.free()).unwrap();
    });
    run.unwrap();
}

/// Rank 1 has hardware, which cuts nothing but must join what it gets.
#[test]
fn frames_in_pieces_keep_their_order_and_leave_before_their_node_closes() {
    let lengths = || (940..1030).chain([8, 8192, 0, 2000, 8, 8, 8000]);
    for seed in seeds(10) {
        let run = world(2, seed).run(|process| {
            if process.rank() == 1 && seed % 2 == 0 {
                process.set_pose(Pose::default());
            }
            let job = Job::join_with(&Settings::default()).unwrap();
            let messenger = Messenger::new(&job).unwrap();
            for length in lengths() {
                let mut bytes = pattern(length as u32, length);
                if process.rank() == 0 {
                    messenger.send(&bytes, Rank(1), Tag(0)).unwrap();
                } else {
                    bytes.fill(0);
                    messenger.receive(&mut bytes, Rank(0), Tag(0)).unwrap();
                    assert!(bytes == pattern(length as u32, length), "{length} bytes");
                }
            }
            assert!(process.now() < Duration::from_secs(1));
        });
        assert!(run.unwrap().time < Duration::from_secs(1), "closing waited for its time-out");
    }
}

#[test]
fn the_driver_gives_up_on_a_silent_adapter_that_would_be_tried_for_ever() {
    let run = world(2, 0).run(|process| {
        let member = Member::join(process, 9000);
        if process.rank() == 0 {
            assert_eq!(member.put(1, 8).failure, None);
            process.adapter().set_silent(true);
            assert_eq!(member.put(1, 9000).failure, Some(Failure::Undeliverable));
            assert!(member.failure_of(1).contains("its adapter stopped answering"));
            assert!(process.now() < Duration::from_secs(330));
        }
        process.rendezvous();
    });
    run.unwrap();
}
