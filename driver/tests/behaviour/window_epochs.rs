//! Windows: post, start, complete and wait; fences; locks.

use std::time::Duration;

use portcullis::portals::Operation;
use portcullis::window::{Assertions, Epoch, LockKind, Window};
use portcullis::{Buffer, ErrorKind, Job, Rank, Result};

use crate::harness::{assert_refused, compute, pattern};
use crate::window_access::on_both_kinds;

const NONE: Assertions = Assertions::empty();

fn everyone(job: &Job) -> Vec<Rank> {
    (0..job.size()).map(Rank).collect()
}

/// Adds one to a word of rank 0 by reading and writing it, which loses updates unless it is alone.
fn increment(epoch: &Epoch<'_>, offset: usize) -> Result<()> {
    let mut word = [0_u64];
    epoch.get(Rank(0), offset, &mut word)?;
    epoch.put(Rank(0), offset, &[word[0] + 1])
}

on_every_fabric! {
    fn eight_ranks_lose_no_increment_under_any_synchronisation(fabric) {
        const ROUNDS: u64 = 4;
        fabric.run(8, |job| {
            let window = Window::allocate(&job.world(), 8)?;
            let add = |epoch: &Epoch<'_>| epoch.accumulate(Rank(0), 0, Operation::Sum, &[1_u64]);
            let expect = |kinds: u64| {
                job.barrier()?;
                assert!(job.rank() != Rank(0) || window.memory().get::<u64>(0)? == 8 * ROUNDS * kinds);
                job.barrier()
            };
            let mut epoch = window.fence(NONE)?;
            (0..ROUNDS).try_for_each(|_| add(&epoch).and_then(|()| epoch.fence(NONE)))?;
            epoch.close()?;
            expect(1)?;
            for _ in 0..ROUNDS {
                let origins = if job.rank() == Rank(0) { everyone(job) } else { Vec::new() };
                let (exposure, access) = (window.post(&origins, NONE)?, window.start(&[Rank(0)], NONE)?);
                add(&access)?;
                access.complete()?;
                exposure.wait()?;
            }
            expect(2)?;
            for _ in 0..ROUNDS {
                let lock = window.lock(Rank(0), LockKind::Exclusive, NONE)?;
                increment(&lock, 0)?;
                lock.unlock()?;
            }
            expect(3)?;
            for _ in 0..ROUNDS {
                let lock = window.lock(Rank(0), LockKind::Shared, NONE)?;
                add(&lock)?;
                lock.unlock()?;
            }
            expect(4)?;
            let all = window.lock_all(NONE)?;
            (0..ROUNDS).try_for_each(|_| add(&all).and_then(|()| all.flush_all()))?;
            all.unlock()?;
            expect(5)?;
            window.free()
        });
    }

    fn a_post_for_a_later_group_is_kept_for_its_own_epoch(fabric) {
        fabric.run(3, |job| on_both_kinds(job, 8, |window| {
            if job.rank() == Rank(0) {
                job.barrier()?;
                for target in [Rank(1), Rank(2)] {
                    let access = window.start(&[target], NONE)?;
                    assert_eq!(access.fetch_and_op(target, 0, Operation::Sum, 1_u64)?, 10, "{target} had not posted");
                    access.complete()?;
                }
                return Ok(());
            }
            if job.rank() == Rank(1) {
                job.barrier()?;
                compute(Duration::from_millis(20));
            }
            window.memory().set(0, 10_u64)?;
            let exposure = window.post(&[Rank(0)], NONE)?;
            if job.rank() == Rank(2) {
                job.barrier()?;
            }
            exposure.wait()?;
            assert_eq!(window.memory().get::<u64>(0)?, 11);
            Ok(())
        }));
    }

    fn a_large_put_and_slow_atomics_have_landed_when_the_targets_epoch_ends(fabric) {
        const SIZE: usize = 200_000;
        fabric.run(2, |job| on_both_kinds(job, SIZE + 8, |window| {
            let peer = [Rank(1 - job.rank().0)];
            for round in 1..=4 {
                let data = pattern(round, SIZE);
                let send = |epoch: &Epoch<'_>| {
                    epoch.put_from(peer[0], 8, &Buffer::from_slice(&data)?)?;
                    epoch.accumulate(peer[0], 0, Operation::Sum, &[1_u64])
                };
                if round % 2 == 0 {
                    let epoch = window.fence(NONE)?;
                    send(&epoch)?;
                    epoch.close()?;
                } else {
                    let (mut exposure, access) = (window.post(&peer, NONE)?, window.start(&peer, NONE)?);
                    send(&access)?;
                    access.complete()?;
                    while !exposure.test()? {}
                }
                assert_eq!(window.memory().get::<u64>(0)?, round as u64);
                assert!(window.memory().to_vec::<u8>()[8..] == data);
            }
            Ok(())
        }));
    }

    fn empty_groups_and_a_group_with_oneself_work(fabric) {
        fabric.run(1, |job| on_both_kinds(job, 8, |window| {
            let exposure = window.post(&[], NONE)?;
            window.start(&[], NONE)?.complete()?;
            exposure.wait()?;
            let mut exposure = window.post(&[Rank(0)], NONE)?;
            let access = window.start(&[Rank(0)], NONE)?;
            access.put(Rank(0), 0, &[3_u64])?;
            assert!(!exposure.test()?);
            access.complete()?;
            exposure.wait()?;
            assert_eq!(window.memory().get::<u64>(0)?, 3);
            window.fence(NONE)?.close()
        }));
    }

    fn epochs_that_must_not_overlap_are_refused_and_change_nothing(fabric) {
        use ErrorKind::{InUse, InvalidArgument as Invalid};
        fabric.run(2, |job| {
            let (window, us) = (Window::allocate(&job.world(), 8)?, [job.rank()]);
            assert_refused(window.post(&[us[0], us[0]], NONE), Invalid, "named twice");
            assert_refused(window.start(&[us[0], Rank(2)], NONE), Invalid, "rank 2 is not in the window's group");
            assert_refused(window.start(&us, Assertions::NO_PRECEDE), Invalid, "does not take");
            let exposure = window.post(&us, NONE)?;
            assert_refused(window.post(&us, NONE), InUse, "an exposure epoch");
            assert_refused(window.fence(NONE), InUse, "an exposure epoch");
            let access = window.start(&us, NONE)?;
            assert!(format!("{window:?}").contains(&format!("no completion yet from rank {}", us[0])));
            assert_refused(access.put(Rank(1 - us[0].0), 0, &[1_u8]), Invalid, "not among the targets");
            assert_refused(window.start(&us, NONE), InUse, "an access epoch");
            assert_refused(window.lock(us[0], LockKind::Shared, NONE), InUse, "an access epoch");
            access.complete()?;
            exposure.wait()?;

            let lock = window.lock(us[0], LockKind::Shared, NONE)?;
            assert_refused(window.lock(us[0], LockKind::Shared, NONE), InUse, "a lock on rank");
            assert_refused(window.lock_all(NONE), InUse, "a lock on rank");
            window.lock(Rank(1 - us[0].0), LockKind::Shared, NONE)?.unlock()?;
            assert_refused(window.fence(NONE), InUse, "a lock on rank");
            lock.unlock()?;

            let mut epoch = window.fence(NONE)?;
            assert_refused(window.fence(NONE), InUse, "a fence epoch");
            assert_refused(window.post(&us, NONE), InUse, "a fence epoch");
            epoch.put(us[0], 0, &[1_u8])?;
            assert_refused(epoch.fence(Assertions::NO_PRECEDE), Invalid, "operations precede it");
            epoch.close()?;
            window.free()
        });
    }

    fn a_fence_with_no_precede_and_no_succeed_leaves_no_epoch_open(fabric) {
        fabric.run(2, |job| {
            let window = Window::allocate(&job.world(), 8)?;
            let mut epoch = window.fence(NONE)?;
            epoch.fence(Assertions::NO_PRECEDE | Assertions::NO_SUCCEED)?;
            assert_refused(epoch.put(Rank(0), 0, &[1_u8]), ErrorKind::InvalidArgument, "no epoch is open");
            window.lock(Rank(0), LockKind::Exclusive, NONE)?.unlock()?;
            drop(epoch);
            window.free()
        });
    }

    fn unchecked_epochs_and_dropped_exposures_leave_later_ones_in_step(fabric) {
        fabric.run(2, |job| {
            let (window, peer) = (Window::allocate(&job.world(), 8)?, [Rank(1 - job.rank().0)]);
            for round in 1..=6_u64 {
                let assertions = if round == 2 { Assertions::NO_CHECK } else { NONE };
                let exposure = window.post(&peer, assertions)?;
                if round == 2 {
                    job.barrier()?;
                }
                let access = window.start(&peer, assertions)?;
                compute(Duration::from_millis(3) * job.rank().0);
                access.put(peer[0], 0, &[round])?;
                access.complete()?;
                if round != 4 {
                    exposure.wait()?;
                    assert_eq!(window.memory().get::<u64>(0)?, round);
                }
            }
            window.free()
        });
    }

    fn readers_share_a_lock_and_never_see_half_a_write(fabric) {
        fabric.run(5, |job| on_both_kinds(job, 16, |window| {
            let together = window.lock(Rank(0), LockKind::Shared, NONE)?;
            job.barrier()?;
            together.unlock()?;
            for round in 0..20 {
                if (round + job.rank().0) % 2 == 0 {
                    let lock = window.lock(Rank(0), LockKind::Exclusive, NONE)?;
                    increment(&lock, 0)?;
                    lock.flush(Rank(0))?;
                    increment(&lock, 8)?;
                    lock.unlock()?;
                } else {
                    let (lock, mut first, mut second) = (window.lock(Rank(0), LockKind::Shared, NONE)?, [0_u64], [0_u64]);
                    lock.get(Rank(0), 8, &mut second)?;
                    lock.get(Rank(0), 0, &mut first)?;
                    assert_eq!(first, second);
                }
            }
            job.barrier()?;
            assert!(job.rank() != Rank(0) || window.memory().to_vec::<u64>() == [50, 50]);
            Ok(())
        }));
    }

    #[not_simulated]
    fn threads_share_one_epoch(fabric) {
        fabric.run(2, |job| on_both_kinds(job, 8, |window| {
            let all = window.lock_all(NONE)?;
            std::thread::scope(|scope| {
                for _ in 0..3 {
                    scope.spawn(|| {
                        let tickets = (0..50).map(|_| all.fetch_and_op(Rank(0), 0, Operation::Sum, 1_u64).unwrap());
                        assert!(tickets.is_sorted_by(|earlier, later| earlier < later));
                    });
                }
            });
            all.unlock()?;
            job.barrier()?;
            assert!(job.rank() != Rank(0) || window.memory().get::<u64>(0)? == 300);
            Ok(())
        }));
    }
}
