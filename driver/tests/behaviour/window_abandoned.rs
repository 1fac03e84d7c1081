//! Windows: epochs that are dropped before their end, by an early return or by a panic.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Duration;

use portcullis::portals::Operation;
use portcullis::window::{Assertions, Fence, LockKind, Window};
use portcullis::{ErrorKind::PeerFailed, Rank, Result};

use crate::harness::{assert_refused, compute};
use crate::window_access::on_both_kinds;

const NONE: Assertions = Assertions::empty();

/// Drops a value while the thread unwinds.
fn drop_in_panic<T>(value: T) {
    let unwind = move || {
        let _held = value;
        resume_unwind(Box::new("on purpose"))
    };
    assert!(catch_unwind::<_, ()>(AssertUnwindSafe(unwind)).is_err());
}

/// An epoch in which two ranks write `value` to each other.
fn trade(window: &Window, value: u64) -> Result<()> {
    let peer = [Rank(1 - window.group().rank().0)];
    let (exposure, access) = (window.post(&peer, NONE)?, window.start(&peer, NONE)?);
    access.put(peer[0], 0, &[value])?;
    access.complete()?;
    exposure.wait()?;
    assert_eq!(window.memory().get::<u64>(0)?, value);
    Ok(())
}

on_every_fabric! {
    fn a_dropped_access_fails_each_targets_wait_once_its_other_origins_are_done(fabric) {
        let (origins, targets) = ([Rank(0), Rank(1)], [Rank(2), Rank(3)]);
        fabric.run(4, |job| on_both_kinds(job, 16, |window| {
            for (round, is_dropped) in (1_u64..).zip([true, false, true, true, false]) {
                if origins.contains(&job.rank()) {
                    let access = window.start(&targets, NONE)?;
                    compute(Duration::from_millis(3) * job.rank().0);
                    targets.iter().try_for_each(|&target| access.put(target, 8 * job.rank().0 as usize, &[round]))?;
                    if !(is_dropped && job.rank() == Rank(0)) {
                        access.complete()?;
                    }
                    continue;
                }
                let mut exposure = window.post(&origins, NONE)?;
                // One target polls first. Its wait then says the same.
                while job.rank() == Rank(3) && matches!(exposure.test(), Ok(false)) {}
                match exposure.wait() {
                    outcome if is_dropped => assert_refused(outcome, PeerFailed, "rank 0 abandoned its access epoch"),
                    outcome => outcome?,
                }
                assert_eq!(window.memory().to_vec::<u64>(), [round; 2]);
            }
            Ok(())
        }));
    }

    fn an_epoch_that_both_sides_drop_fails_no_later_one(fabric) {
        fabric.run(2, |job| on_both_kinds(job, 8, |window| {
            // The target hears before it drops its exposure, before its next post, or during that post.
            for moment in 0..3 {
                let peer = [Rank(1 - job.rank().0)];
                if job.rank() == Rank(0) {
                    let mut access = Some(window.start(&peer, NONE)?);
                    for step in 0..2 {
                        drop(access.take_if(|_| step == moment));
                        job.barrier()?;
                        job.barrier()?;
                    }
                    compute(Duration::from_millis(3));
                } else {
                    let exposure = window.post(&peer, NONE)?;
                    job.barrier()?;
                    drop(exposure);
                    (0..3).try_for_each(|_| job.barrier())?;
                }
                trade(window, moment + 1)?;
            }
            Ok(())
        }));
    }

    fn an_access_to_oneself_can_be_abandoned(fabric) {
        fabric.run(1, |job| on_both_kinds(job, 8, |window| {
            let exposure = window.post(&[Rank(0)], NONE)?;
            drop(window.start(&[Rank(0)], NONE)?);
            assert_refused(exposure.wait(), PeerFailed, "rank 0 abandoned its access epoch");
            Ok(())
        }));
    }

    fn a_dropped_fence_fails_every_later_fence_and_nothing_else(fabric) {
        for (size, tries_again) in [(2, true), (5, true), (5, false)] {
            fabric.run(size, |job| on_both_kinds(job, 16, |window| {
                let words = "rank 1 abandoned a fence epoch";
                let epoch = window.fence(NONE)?;
                if job.rank() == Rank(1) {
                    epoch.put(Rank(0), 0, &[1_u64])?;
                    drop(epoch);
                } else {
                    assert_refused(epoch.close(), PeerFailed, words);
                }
                if tries_again {
                    assert_refused(window.fence(NONE).and_then(Fence::close), PeerFailed, words);
                }
                job.barrier()?;
                window.lock(Rank(0), LockKind::Exclusive, NONE)?.unlock()
            }));
        }
    }

    fn a_last_fence_epoch_that_all_drop_fails_nothing(fabric) {
        fabric.run(7, |job| on_both_kinds(job, 8, |window| {
            let mut epoch = window.fence(NONE)?;
            epoch.accumulate(Rank(0), 0, Operation::Sum, &[1_u64])?;
            compute(Duration::from_millis(2) * job.rank().0);
            epoch.fence(NONE)?;
            assert!(job.rank() != Rank(0) || window.memory().get::<u64>(0)? == 7);
            Ok(())
        }));
    }

    fn a_lock_that_is_dropped_after_a_write_fails_its_waiters_present_and_later(fabric) {
        use LockKind::{Exclusive, Shared};
        for (held, wanted) in [(Some(Exclusive), Shared), (Some(Shared), Shared), (None, Exclusive)] {
            fabric.run(4, |job| {
                let window = Window::allocate(&job.world(), 8)?;
                let take = || held.map_or_else(|| window.lock_all(NONE), |kind| window.lock(Rank(0), kind, NONE));
                let mut lock = (job.rank() == Rank(1)).then(take).transpose()?;
                job.barrier()?;
                let words = "the lock of rank 0 cannot be had: rank 1 abandoned it";
                if let Some(lock) = lock.take() {
                    lock.put(Rank(0), 0, &[1_u64])?;
                    compute(Duration::from_millis(3));
                } else if job.rank() == Rank(2) && held != Some(Shared) {
                    assert_refused(window.lock(Rank(0), Exclusive, NONE), PeerFailed, words);
                }
                job.barrier()?;
                assert_refused(window.lock(Rank(0), wanted, NONE), PeerFailed, words);
                if held.is_some() {
                    window.lock(Rank(3), Exclusive, NONE)?.unlock()?;
                }
                drop(lock);
                window.free()
            });
        }
    }

    fn a_lock_that_is_dropped_with_nothing_changed_is_released(fabric) {
        fabric.run(3, |job| on_both_kinds(job, 8, |window| {
            let next = Rank((job.rank().0 + 1) % 3);
            let lock = window.lock(next, LockKind::Exclusive, NONE)?;
            lock.get(next, 0, &mut [0_u64])?;
            assert!(lock.put(next, 1, &[0_u64]).is_err());
            drop(lock);
            drop(window.lock_all(NONE)?);
            job.barrier()?;
            (0..3).try_for_each(|target| window.lock(Rank(target), LockKind::Exclusive, NONE)?.unlock())
        }));
    }

    #[not_simulated]
    fn a_panic_abandons_each_kind_of_epoch_and_the_rank_goes_on(fabric) {
        fabric.run(2, |job| on_both_kinds(job, 8, |window| {
            let lock = |target| window.lock(Rank(target), LockKind::Exclusive, NONE);
            if job.rank() == Rank(0) {
                drop_in_panic(window.start(&[Rank(1)], NONE)?);
                drop_in_panic(window.fence(NONE)?);
                drop_in_panic((lock(0)?, lock(1)?));
                job.barrier()?;
            } else {
                assert_refused(window.post(&[Rank(0)], NONE)?.wait(), PeerFailed, "rank 0 abandoned its access");
                assert_refused(window.fence(NONE)?.close(), PeerFailed, "rank 0 abandoned a fence");
                job.barrier()?;
                // The owner could have stored into its own memory. It sent nothing to ours.
                assert_refused(lock(0), PeerFailed, "rank 0 abandoned it");
                lock(1)?.unlock()?;
            }
            trade(window, 5)
        }));
    }

    #[not_simulated]
    fn a_window_that_a_panic_drops_does_not_keep_the_others_from_freeing_it(fabric) {
        fabric.run(3, |job| {
            let window = Window::allocate(&job.world(), 8)?;
            if job.rank() == Rank(1) {
                drop_in_panic(window);
                return Ok(());
            }
            assert_refused(window.start(&[Rank(1)], NONE), PeerFailed, "rank 1 has freed or dropped");
            window.free()
        });
    }
}
