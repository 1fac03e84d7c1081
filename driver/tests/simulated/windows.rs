//! Windows: what they cost, many ranks, long waits, and faults.

use std::cell::RefCell;
use std::time::Duration;

use portcullis::portals::Operation;
use portcullis::sim::{Pose, Process, Status, World};
use portcullis::window::{Assertions, LockKind, Window};
use portcullis::{Error, ErrorKind, Job, Rank, Result, Settings};

use crate::seeds;

const NONE: Assertions = Assertions::empty();
const MILLISECOND: Duration = Duration::from_millis(1);

/// Runs `body` on a window of each rank, and returns what the survivors return.
fn run<T>(world: World, body: impl Fn(&Process, &Window) -> Result<T>) -> Vec<T> {
    let outcome = world.run(|process| {
        let job = Job::join_with(&Settings::default()).unwrap();
        let window = Window::allocate(&job.world(), 64).unwrap();
        process.rendezvous();
        let value = body(process, &window).unwrap();
        process.rendezvous();
        value
    });
    outcome.unwrap().ranks.into_iter().filter_map(|rank| rank.value).collect()
}

/// A world for each seed, with and without atomics.
fn worlds(ranks: u32) -> impl Iterator<Item = World> {
    let pose = |seed: u64| Pose::named(if seed % 3 == 2 { "no-atomics" } else { "roce" }).unwrap();
    seeds(12).map(move |seed| World::new(ranks, seed).with_pose(pose(seed)))
}

/// The work requests that this rank posts during `work`, which all ranks start together.
fn cost<T>(process: &Process, work: impl FnOnce() -> Result<T>) -> (u64, T) {
    process.spend(50 * MILLISECOND);
    process.rendezvous();
    let before = process.adapter().counts().work_requests;
    let value = work().unwrap();
    (process.adapter().counts().work_requests - before, value)
}

#[track_caller]
fn assert_names(error: &Error, rank: u32) {
    let text = error.to_string();
    assert!(
        error.kind() == ErrorKind::PeerFailed && text.contains(&format!("rank {rank} (pid")),
        "{error:?}"
    );
}

#[test]
fn a_post_and_a_complete_are_one_work_request_each_and_assertions_save_theirs() {
    run(World::new(2, 1), |process, window| {
        let peer = [Rank(1 - process.rank())];
        for (assertions, posts) in [(NONE, 1), (Assertions::NO_CHECK, 0)] {
            let (post, exposure) = cost(process, || window.post(&peer, assertions));
            let (start, access) = cost(process, || window.start(&peer, assertions));
            let (put, ()) = cost(process, || access.put(peer[0], 0, &[1_u64]));
            let (add, _) = cost(process, || access.fetch_and_op(peer[0], 8, Operation::Sum, 1_u64));
            let (complete, ()) = cost(process, || access.complete());
            let (wait, ()) = cost(process, || exposure.wait());
            assert_eq!([post, start, put, add, complete, wait], [posts, 0, 1, 1, 1, 0]);
        }
        assert_eq!(cost(process, || window.fence(Assertions::NO_SUCCEED).map(drop)).0, 1);
        assert_eq!(
            cost(process, || window.fence(Assertions::NO_PRECEDE | Assertions::NO_SUCCEED).map(drop)).0,
            0
        );
        assert_eq!(cost(process, || window.lock_all(Assertions::NO_CHECK)?.unlock()).0, 0);
        assert_eq!(cost(process, || window.lock(peer[0], LockKind::Exclusive, NONE)?.unlock()).0, 4);
        Ok(())
    });
}

#[test]
fn any_number_of_ranks_may_post_to_one_that_is_not_looking() {
    for world in worlds(70).take(3) {
        run(world, |process, window| {
            let others: Vec<_> = (1..70).map(Rank).collect();
            let exposure = window.post(if process.rank() == 0 { &[] } else { &[Rank(0)] }, NONE)?;
            window.group().barrier()?;
            if process.rank() == 0 {
                let access = window.start(&others, NONE)?;
                others.iter().try_for_each(|&other| access.put(other, 0, &[other.0]))?;
                access.complete()?;
            }
            exposure.wait()?;
            assert_eq!(window.memory().get::<u32>(0)?, process.rank());
            Ok(())
        });
    }
}

#[test]
fn a_long_wait_sends_little_and_ends_promptly() {
    for world in worlds(2) {
        let ends = run(world, |process, window| {
            let (requests, ()) = cost(process, || {
                process.spend(Duration::from_millis(60_123) * process.rank());
                window.fence(Assertions::NO_SUCCEED).map(drop)
            });
            assert!(requests < 10, "{requests} work requests");
            Ok(process.now())
        });
        assert!(ends[0].abs_diff(ends[1]) < 2 * MILLISECOND, "{ends:?} in {world:?}");
    }
}

#[test]
fn locks_are_granted_in_order_and_waiters_leave_the_target_alone() {
    for world in worlds(9) {
        let order = RefCell::new(Vec::new());
        run(world, |process, window| {
            let rank = process.rank();
            let kind = if rank % 3 == 1 { LockKind::Exclusive } else { LockKind::Shared };
            let (requests, lock) = cost(process, || {
                process.spend(MILLISECOND * rank);
                window.lock(Rank(0), kind, NONE)
            });
            order.borrow_mut().push(rank);
            process.spend(20 * MILLISECOND);
            assert!(rank == 0 || requests <= 14, "rank {rank} posted {requests} work requests");
            lock.unlock()
        });
        let mut order = order.into_inner();
        // Readers that enter together return in any order.
        order[2..4].sort();
        order[5..7].sort();
        assert_eq!(order, [0, 1, 2, 3, 4, 5, 6, 7, 8], "{world:?}");
    }
}

#[test]
fn contended_locks_exclude_and_never_wait_for_a_patrol() {
    for world in worlds(6) {
        let inside = RefCell::new((0, 0));
        run(world, |process, window| {
            for _ in 0..40 {
                let (is_writer, asked) = (process.random(3) == 0, process.now());
                let lock = window.lock(
                    Rank(1),
                    if is_writer { LockKind::Exclusive } else { LockKind::Shared },
                    NONE,
                )?;
                assert!(process.now() - asked < 100 * MILLISECOND, "a wake-up was lost");
                let (readers, writers) = *inside.borrow();
                assert!(writers == 0 && (readers == 0 || !is_writer));
                *inside.borrow_mut() = (readers + u32::from(!is_writer), u32::from(is_writer));
                process.spend(Duration::from_nanos(process.random(20_000)));
                inside.replace_with(|&mut (readers, _)| (readers - u32::from(!is_writer), 0));
                lock.unlock()?;
            }
            Ok(())
        });
    }
}

#[test]
fn the_death_of_a_holder_or_a_queued_rank_ends_the_waits_for_that_lock_alone() {
    for (world, victim) in worlds(5).zip([1, 2].into_iter().cycle()) {
        run(world, |process, window| {
            let rank = process.rank();
            process.spend(MILLISECOND * rank);
            if rank == 0 {
                process.spend(10 * MILLISECOND);
                process.other(victim).kill();
            } else {
                let asked = process.now();
                let outcome = window.lock(Rank(0), LockKind::Exclusive, NONE);
                if rank > victim {
                    assert_names(&outcome.unwrap_err(), victim);
                    assert!(process.now() - asked < Duration::from_secs(2));
                } else {
                    process.spend(20 * MILLISECOND);
                    outcome?.unlock()?;
                }
            }
            let lock = window.lock(Rank(4), LockKind::Exclusive, NONE)?;
            process.spend(500 * MILLISECOND);
            lock.unlock()
        });
    }
}

#[test]
fn a_death_ends_every_survivors_fence_with_its_name() {
    for world in worlds(11) {
        let victim = world.seed as u32 % 11;
        let errors = run(world, |process, window| {
            let mut epoch = window.fence(NONE)?;
            for round in 0.. {
                if process.rank() == victim && round == 3 {
                    process.spend(Duration::from_nanos(process.random(10_000)));
                    process.kill();
                }
                let next = Rank((process.rank() + 1) % 11);
                let _ = epoch.put(next, 0, &[round]);
                if let Err(error) = epoch.fence(NONE) {
                    return Ok(error);
                }
            }
            unreachable!("the rounds are endless")
        });
        assert_eq!(errors.len(), 10);
        errors.iter().for_each(|error| assert_names(error, victim));
    }
}

#[test]
fn a_death_ends_the_epochs_that_name_it_and_survivors_go_on() {
    for world in worlds(3) {
        run(world, |process, window| {
            if process.rank() == 2 {
                process.spend(30 * MILLISECOND);
                process.kill();
            }
            let peer = Rank(1 - process.rank());
            let exposure = window.post(&[peer, Rank(2)], NONE)?;
            assert_names(&window.start(&[peer, Rank(2)], NONE).unwrap_err(), 2);
            assert_names(&exposure.wait().unwrap_err(), 2);
            window.start(&[peer], NONE)?.complete()?;
            assert_names(&window.post(&[peer, Rank(2)], NONE).unwrap_err(), 2);

            let (exposure, access) = (window.post(&[peer], NONE)?, window.start(&[peer], NONE)?);
            access.put(peer, 0, &[9_u8])?;
            access.complete()?;
            exposure.wait()?;
            assert_eq!(window.memory().get::<u8>(0)?, 9);
            Ok(())
        });
    }
}

#[test]
fn an_atomic_that_completes_with_an_error_is_reported() {
    run(World::new(2, 3), |process, window| {
        if process.rank() == 0 {
            let lock = window.lock(Rank(1), LockKind::Shared, Assertions::NO_CHECK)?;
            process.spend(50 * MILLISECOND);
            process.adapter().fail_request(0, Status::REMOTE_ACCESS);
            lock.accumulate(Rank(1), 0, Operation::Sum, &[1_u64])?;
            let error = lock.flush(Rank(1)).unwrap_err();
            assert_names(&error, 1);
            assert!(error.to_string().contains("access error"), "{error}");
        }
        Ok(())
    });
}

#[test]
fn a_signal_to_oneself_that_fails_ends_the_wait_for_it() {
    run(World::new(2, 3), |process, window| {
        if process.rank() == 0 {
            process.spend(50 * MILLISECOND);
            process.adapter().fail_request(0, Status::REMOTE_ACCESS);
            let _exposure = window.post(&[Rank(0)], NONE)?;
            assert_names(&window.start(&[Rank(0)], NONE).unwrap_err(), 0);
        }
        Ok(())
    });
}

#[test]
fn a_member_that_drops_a_large_window_before_it_is_connected_is_not_polled_for_ever() {
    let outcome = World::new(70, 1).run(|process| {
        let job = Job::join_with(&Settings::default()).unwrap();
        let window = Some(Window::allocate(&job.world(), 8).unwrap()).filter(|_| process.rank() != 13);
        process.rendezvous();
        if let Some(window) = window.as_ref().filter(|_| process.rank() == 43) {
            let mut exposure = window.post(&[Rank(13)], NONE).unwrap();
            let error = (0..100_000).find_map(|_| exposure.test().err()).unwrap();
            assert!(error.to_string().contains("rank 13 has freed or dropped"), "{error}");
        }
        process.rendezvous();
    });
    outcome.unwrap();
}

#[test]
fn free_waits_for_the_last_member_of_a_large_window_whose_others_have_shut_down() {
    for seed in seeds(4) {
        let stayers = [3, 40, 41 + seed as u32 % 29];
        let outcome = World::new(70, seed).run(|process| {
            let job = Job::join_with(&Settings::default()).unwrap();
            let window = Window::allocate(&job.world(), 8).unwrap();
            let Some(order) = stayers.iter().position(|&rank| rank == process.rank()) else { return };
            process.spend(Duration::from_secs(2 + 2 * order as u64));
            let lock = window.lock(Rank(3), LockKind::Shared, NONE).unwrap();
            lock.accumulate(Rank(3), 0, Operation::Sum, &[1_u64]).and_then(|()| lock.unlock()).unwrap();
            let memory = window.memory().clone();
            window.free().unwrap();
            assert_eq!(memory.get::<u64>(0).unwrap(), if order == 0 { 3 } else { 0 });
        });
        outcome.unwrap();
    }
}

#[test]
fn a_death_fails_a_free_that_would_hear_of_it_only_through_members_that_dropped_the_window() {
    for victim in 1..8 {
        let outcome = World::new(8, victim.into()).run(|process| {
            let job = Job::join_with(&Settings::default()).unwrap();
            let window = Window::allocate(&job.world(), 8).unwrap();
            process.rendezvous();
            match process.rank() {
                0 => assert_names(&window.free().unwrap_err(), victim),
                rank if rank == victim => process.kill(),
                _ => drop(window),
            }
            process.rendezvous();
        });
        outcome.unwrap();
    }
}

#[test]
fn a_death_while_a_window_is_made_leaves_nobody_waiting_for_a_member_that_has_none() {
    for seed in seeds(60) {
        let outcome = World::new(5, seed).with_ranks_per_host(1).run(|process| {
            let job = Job::join_with(&Settings::default()).unwrap();
            Window::allocate(&job.world(), 8).unwrap().free().unwrap();
            process.rendezvous();
            if process.rank() == 4 {
                // It takes no part in what follows, so that it can choose the moment.
                process.spend(Duration::from_nanos(process.random(60_000)));
                process.other(seed as u32 % 2).kill();
            } else {
                let group = job.group(&[0, 1, 2, 3].map(Rank)).unwrap();
                let outcome = Window::allocate(&group, 8).and_then(|window| {
                    let peer = [Rank(process.rank() ^ 1)];
                    let _exposure = window.post(&peer, NONE)?;
                    window.start(&peer, NONE)?.complete()
                });
                assert!(outcome.err().is_none_or(|error| error.kind() == ErrorKind::PeerFailed));
            }
            process.rendezvous();
        });
        outcome.unwrap();
    }
}

#[test]
fn a_window_that_takes_the_last_of_the_memlock_limit_can_be_used() {
    const LENGTH: usize = 1 << 20;
    for world in worlds(3) {
        let outcome = world.run(|process| {
            let job = Job::join_with(&Settings::default()).unwrap();
            let window = Window::allocate(&job.world(), LENGTH).unwrap();
            process.adapter().set_memlock(Some(process.adapter().counts().pinned_bytes));
            let next = Rank((process.rank() + 1) % 3);
            let (ours, mut read) = (vec![process.rank() as u8 + 1; LENGTH], vec![0_u8; LENGTH]);
            // Its packets hold the buffers that the put needs.
            let gathered = job.world().start_allgather(&ours[..200_000]).unwrap();
            let lock = window.lock(next, LockKind::Exclusive, NONE).unwrap();
            lock.put(next, 0, &ours).and_then(|()| lock.flush(next)).unwrap();
            lock.get(next, 0, &mut read).and_then(|()| lock.unlock()).unwrap();
            assert!(read == ours && gathered.wait().unwrap().len() == 3);
            window.free().unwrap();
        });
        outcome.unwrap();
    }
}

#[test]
fn a_registration_that_fails_on_one_rank_fails_the_window_on_all() {
    let outcome = World::new(4, 5).run(|process| {
        let world = Job::join_with(&Settings::default()).unwrap().world();
        if process.rank() == 2 {
            process.adapter().set_memlock(Some(4 << 20));
        }
        let error = Window::allocate(&world, 8 << 20).unwrap_err();
        assert!(
            error.kind() == ErrorKind::LimitReached && error.to_string().contains("memlock"),
            "{error:?}"
        );
        assert!(process.rank() == 2 || error.to_string().starts_with("rank 2 could not"), "{error}");
        assert!(process.adapter().counts().pinned_bytes < 8 << 20);
        Window::allocate(&world, 8).unwrap().free().unwrap();
    });
    outcome.unwrap();
}
