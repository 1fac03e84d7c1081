//! Windows: waits that time out, and what they leave.

use std::time::Duration;

use portcullis::window::{Assertions, Lock, LockKind, Window};
use portcullis::{Buffer, ErrorKind, ProgressMode, Rank};

use crate::harness::{assert_refused, compute};

const NONE: Assertions = Assertions::empty();
const BRIEF: Duration = Duration::from_millis(20);

on_every_fabric! {
    fn a_start_or_a_wait_that_times_out_loses_no_signal(fabric) {
        fabric.run(2, |job| {
            let (mut window, peer) = (Window::allocate(&job.world(), 8)?, [Rank(1 - job.rank().0)]);
            assert_refused(window.set_timeout(Duration::ZERO), ErrorKind::InvalidArgument, "cannot be zero");
            if job.rank() == Rank(0) {
                window.set_timeout(BRIEF)?;
                assert_refused(window.start(&peer, NONE), ErrorKind::TimedOut, "rank 0 waited 20ms in vain for the post of rank 1");
                assert_refused(window.post(&peer, NONE)?.wait(), ErrorKind::TimedOut, "the completion of rank 1");
                assert_refused(window.post(&peer, NONE), ErrorKind::TimedOut, "the completion of rank 1");
                window.set_timeout(None)?;
            }
            job.barrier()?;
            if job.rank() == Rank(1) {
                window.start(&peer, NONE)?.complete()?;
            }
            let (exposure, access) = (window.post(&peer, NONE)?, window.start(&peer, NONE)?);
            access.put(peer[0], 0, &[7_u64])?;
            access.complete()?;
            exposure.wait()?;
            assert_eq!(window.memory().get::<u64>(0)?, 7);
            window.free()
        });
    }

    fn nothing_lands_in_the_callers_memory_once_its_window_is_dropped_after_an_abort(fabric) {
        const LENGTH: usize = 1 << 20;
        fabric.run_with(2, &fabric.settings(), |job| {
            let mut bytes = vec![0_u8; LENGTH];
            // SAFETY: the vector outlives the window, and is reached only through the buffer.
            let memory = unsafe { Buffer::from_raw_parts(bytes.as_mut_ptr(), LENGTH) };
            let window = Window::over(&job.world(), &memory)?;
            if job.rank() == Rank(1) {
                let (epoch, ones) = (window.lock_all(Assertions::NO_CHECK)?, vec![1_u8; LENGTH]);
                while epoch.put(Rank(0), 0, &ones).and_then(|()| epoch.flush(Rank(0))).is_ok() {}
                return Ok(());
            }
            while memory.get::<u8>(0)? == 0 {
                compute(Duration::from_micros(10));
            }
            job.node().abort();
            drop(window);
            memory.write(0, &vec![0_u8; LENGTH])?;
            (0..100).for_each(|_| job.node().progress());
            assert!(!memory.to_vec::<u8>().contains(&1));
            Ok(())
        });
    }

    fn a_fence_that_times_out_fails_the_fences_of_all_and_locks_go_on(fabric) {
        fabric.run(4, |job| {
            let mut window = Window::allocate(&job.world(), 8)?;
            let words = "rank 0 waited 20ms in vain for word of the fence from rank 3";
            if job.rank() == Rank(0) {
                window.fence(NONE)?.close()?;
                // With nothing left in flight, only the wait for others can time out.
                window.lock_all(Assertions::NO_CHECK)?.unlock()?;
                window.set_timeout(BRIEF)?;
                assert_refused(window.fence(NONE), ErrorKind::TimedOut, words);
                window.set_timeout(None)?;
                job.barrier()?;
            } else {
                // The fault may overtake this fence's last signal.
                let _ = window.fence(NONE).and_then(|epoch| epoch.close());
                job.barrier()?;
                let failed = std::iter::repeat_with(|| window.fence(Assertions::NO_SUCCEED)).find(|fence| fence.is_err());
                assert_refused(failed.unwrap(), ErrorKind::PeerFailed, words);
            }
            window.lock(Rank(1), LockKind::Exclusive, NONE)?.unlock()?;
            job.barrier()
        });
    }

    fn windows_that_fail_while_a_member_is_away_each_tell_it_their_own_cause(fabric) {
        let mut settings = fabric.settings();
        settings.progress = ProgressMode::Manual;
        fabric.run_with(2, &settings, |job| {
            let make = |timeout| Window::allocate(&job.world(), 8).map(|window| (window, timeout));
            let mut windows = [make(BRIEF / 2)?, make(BRIEF)?];
            let words = |timeout: Duration| format!("rank 0 waited {timeout:?} in vain");
            if job.rank() == Rank(0) {
                for (window, timeout) in &mut windows {
                    window.set_timeout(*timeout)?;
                    assert_refused(window.fence(NONE), ErrorKind::TimedOut, &words(*timeout));
                }
                job.barrier()?;
            } else {
                compute(5 * BRIEF);
                job.barrier()?;
                for (window, timeout) in &windows {
                    let failed = std::iter::repeat_with(|| window.fence(Assertions::NO_SUCCEED)).find(|fence| fence.is_err());
                    assert_refused(failed.unwrap(), ErrorKind::PeerFailed, &words(*timeout));
                }
            }
            job.barrier()
        });
    }

    fn a_rank_whose_lock_times_out_gives_up_and_nobody_waits_for_it(fabric) {
        fabric.run(3, |job| {
            let mut window = Window::allocate(&job.world(), 8)?;
            let lock = |window: &Window, target| window.lock(Rank(target), LockKind::Exclusive, NONE)?.unlock();
            if job.rank() == Rank(1) {
                job.barrier()?;
                window.set_timeout(BRIEF)?;
                let words = "and has given the window up";
                assert_refused(lock(&window, 0), ErrorKind::TimedOut, words);
                assert_refused(lock(&window, 2), ErrorKind::TimedOut, words);
                assert_refused(window.post(&[], NONE), ErrorKind::TimedOut, words);
                job.barrier()?;
            } else {
                let take = || window.lock(Rank(0), LockKind::Exclusive, NONE);
                let held = (job.rank() == Rank(0)).then(take).transpose()?;
                job.barrier()?;
                job.barrier()?;
                held.map_or(Ok(()), Lock::unlock)?;
                assert_refused(window.start(&[Rank(1)], NONE), ErrorKind::PeerFailed, "rank 1 has");
                lock(&window, 2)?;
            }
            job.barrier()
        });
    }
}
