//! Overruns, shares and job-wide recovery.

use std::time::Duration;

use portcullis::message::{ANY_SOURCE, ANY_TAG, Messenger, Request, Tag, wait_all};
use portcullis::{Rank, Result};

use super::{FIRST, SECOND, compute_until, messenger_with, run, tiny};
use crate::harness::{TIMEOUT, compute, pattern};

/// Starts `count` numbered messages to the first rank.
fn start_flood(messenger: &Messenger, count: u32) -> Result<Vec<Request<'_, Vec<u32>>>> {
    (0..count)
        .map(|number| messenger.start_send(vec![number; 1 + number as usize % 9], FIRST, Tag(0)))
        .collect()
}

/// Receives `count` numbered messages from each other rank, in order.
fn absorb_flood(messenger: &Messenger, count: u32) -> Result<()> {
    let mut next = vec![0; messenger.size() as usize];
    for _ in 0..count * (messenger.size() - 1) {
        let mut numbers = [0_u32; 9];
        let status = messenger.receive(&mut numbers, ANY_SOURCE, Tag(0))?;
        let expected = &mut next[status.source.0 as usize];
        assert_eq!(numbers[..status.count::<u32>()], vec![*expected; 1 + *expected as usize % 9]);
        *expected += 1;
    }
    Ok(())
}

on_every_fabric! {
    fn seven_ranks_flood_a_slow_receiver_and_all_count_the_same_recoveries(fabric) {
        let recoveries = run(fabric, 8, tiny(false), |job, messenger| {
            if messenger.rank() == FIRST {
                compute_until(|| messenger.statistics().recoveries >= 2);
                absorb_flood(messenger, 60)?;
            } else {
                wait_all(&mut start_flood(messenger, 60)?, TIMEOUT)?;
            }
            // No alarm is raised after the first round, and none is under way after one that agrees.
            loop {
                job.barrier()?;
                let state = [messenger.statistics().recoveries, messenger.explain().len() as u64];
                let all = job.world().allgather(&state.map(u64::to_le_bytes).concat())?;
                if all.iter().all(|theirs| *theirs == all[0] && theirs[8..] == [0; 8]) {
                    return Ok(state[0]);
                }
            }
        });
        assert!(recoveries[0] >= 2 && recoveries.iter().all(|&count| count == recoveries[0]), "{recoveries:?}");
    }

    fn with_shares_a_flood_needs_no_recovery_and_other_pairs_go_on(fabric) {
        run(fabric, 8, |options| options.overflow_size = 32 << 10, |job, messenger| {
            let rank = messenger.rank();
            if rank == FIRST {
                job.barrier()?;
                absorb_flood(messenger, 150)?;
            } else {
                let mut flood = start_flood(messenger, 150)?;
                let (next, previous) = (Rank(rank.0 % 7 + 1), Rank((rank.0 + 5) % 7 + 1));
                for round in 0..20_u32 {
                    let send = messenger.start_send(vec![round], next, Tag(1))?;
                    assert_eq!(messenger.receive_vec::<u32>(previous, Tag(1))?.1, send.wait()?.1);
                }
                assert_eq!(flood.last_mut().unwrap().test()?, None);
                job.barrier()?;
                wait_all(&mut flood, TIMEOUT)?;
            }
            assert_eq!((messenger.statistics().recoveries, messenger.statistics().refused_sends), (0, 0));
            Ok(())
        });
    }

    fn when_too_many_go_beyond_their_shares_recovery_catches_them(fabric) {
        let change = |options: &mut portcullis::message::Options| options.overflow_size = 2048;
        run(fabric, 8, change, |_, messenger| {
            // Each share holds one empty message, and the space beyond them two headers.
            let start = |tag| messenger.start_send(Vec::<u8>::new(), FIRST, Tag(tag));
            let mut sends = (0..10).map(start).collect::<Result<Vec<_>>>()?;
            if messenger.rank() == FIRST {
                compute_until(|| messenger.statistics().recoveries > 0);
                for (source, tag) in (0..8).rev().flat_map(|source| (0..10).map(move |tag| (source, tag))) {
                    assert_eq!(messenger.receive::<u8>(&mut [], Rank(source), ANY_TAG)?.tag, Tag(tag));
                }
            }
            wait_all(&mut sends, TIMEOUT)
        });
    }

    fn messages_within_a_share_fit_however_the_blocks_are_pinned(fabric) {
        run(fabric, 2, |options| options.overflow_size = 64 << 10, |_, messenger| {
            // A message that lingers pins each of the four blocks in turn, and then some.
            for round in 0..30 {
                if messenger.rank() == FIRST {
                    messenger.send(&pattern(round, 40), SECOND, Tag(1))?;
                    messenger.send(&pattern(round, 8000), SECOND, Tag(2))?;
                    messenger.receive::<u8>(&mut [], SECOND, Tag(3))?;
                } else {
                    messenger.probe(FIRST, Tag(2), TIMEOUT)?;
                    assert_eq!(messenger.receive_vec::<u8>(FIRST, Tag(2))?.1, pattern(round, 8000));
                    messenger.send::<u8>(&[], FIRST, Tag(3))?;
                }
            }
            for round in (0..30).filter(|_| messenger.rank() == SECOND) {
                assert_eq!(messenger.receive_vec::<u8>(FIRST, Tag(1))?.1, pattern(round, 40));
            }
            assert_eq!(messenger.statistics(), Default::default(), "every message was eager");
            Ok(())
        });
    }

    fn recovery_does_not_wait_for_a_long_message_that_is_unmatched(fabric) {
        run(fabric, 2, tiny(false), |_, messenger| {
            if messenger.rank() == SECOND {
                let long = messenger.start_send(pattern(1, 50_000), FIRST, Tag(1))?;
                wait_all(&mut start_flood(messenger, 100)?, TIMEOUT)?;
                return long.wait().map(drop);
            }
            compute_until(|| messenger.statistics().recoveries > 0);
            absorb_flood(messenger, 100)?;
            assert!(messenger.receive_vec::<u8>(SECOND, Tag(1))?.1 == pattern(1, 50_000));
            Ok(())
        });
    }

    fn a_message_that_would_fit_does_not_pass_one_that_was_refused(fabric) {
        run(fabric, 2, tiny(false), |job, messenger| {
            if messenger.rank() == SECOND {
                job.barrier()?;
                let mut sends = start_flood(messenger, 17)?;
                sends.push(messenger.start_send(vec![0], FIRST, Tag(1))?);
                return wait_all(&mut sends, TIMEOUT);
            }
            let mut last = messenger.start_receive(vec![0_u32], SECOND, Tag(1))?;
            job.barrier()?;
            compute_until(|| messenger.statistics().recoveries >= 3);
            assert_eq!(last.test()?, None);
            absorb_flood(messenger, 17)?;
            last.wait().map(drop)
        });
    }

    fn a_posted_receive_is_served_while_another_sender_keeps_overrunning(fabric) {
        run(fabric, 3, tiny(false), |job, messenger| {
            let mut flood = start_flood(messenger, if messenger.rank() == SECOND { 40 } else { 0 })?;
            compute_until(|| messenger.statistics().recoveries > 0);
            for round in 0..5_u32 {
                match messenger.rank() {
                    FIRST => assert_eq!(messenger.start_receive(vec![9], Rank(2), Tag(1))?.wait()?.1, [round]),
                    Rank(2) => messenger.send(&[round], FIRST, Tag(1))?,
                    _ => {}
                }
            }
            job.barrier()?;
            for _ in (0..40).filter(|_| messenger.rank() == FIRST) {
                messenger.receive(&mut [0_u32; 9], SECOND, Tag(0))?;
            }
            wait_all(&mut flood, TIMEOUT)
        });
    }

    fn the_back_off_grows_while_recoveries_come_close_and_then_resets(fabric) {
        run(fabric, 2, tiny(false), |job, messenger| {
            if messenger.rank() == FIRST {
                job.barrier()?;
                absorb_flood(messenger, 17)?;
                job.barrier()?;
                job.barrier()?;
                return absorb_flood(messenger, 17);
            }
            let mut flood = start_flood(messenger, 17)?;
            compute_until(|| messenger.statistics().back_off >= Duration::from_millis(1));
            job.barrier()?;
            wait_all(&mut flood, TIMEOUT)?;
            job.barrier()?;
            compute_until(|| messenger.explain().is_empty());
            compute(Duration::from_millis(100));

            // Cancelling the one send too many lets a single recovery happen.
            wait_all(&mut start_flood(messenger, 16)?, TIMEOUT)?;
            let mut excess = messenger.start_send(vec![16_u32; 8], FIRST, Tag(0))?;
            assert!(excess.cancel()?);
            assert_eq!(messenger.statistics().back_off, Duration::ZERO);
            job.barrier()?;
            messenger.send(&[16_u32; 8], FIRST, Tag(0))
        });
    }

    fn ranks_leave_cleanly_in_the_middle_of_a_recovery_and_the_rest_go_on(fabric) {
        fabric.run_with(5, &fabric.settings(), |job| {
            let messenger = messenger_with(job, tiny(false))?;
            let mut flood = start_flood(&messenger, if job.rank() == Rank(3) { 80 } else { 0 })?;
            compute_until(|| messenger.statistics().recoveries > 0);
            job.barrier()?;
            for number in (0..80).filter(|_| job.rank() == FIRST) {
                compute(Duration::from_micros(100));
                let mut numbers = [0_u32; 9];
                messenger.receive(&mut numbers, Rank(3), Tag(0))?;
                assert_eq!(numbers[0], number);
            }
            wait_all(&mut flood, TIMEOUT)
        });
    }

    fn a_messenger_that_was_never_used_closes_cleanly(fabric) {
        let lines = fabric.run_with(3, &fabric.settings(), |job| Ok(Messenger::new(job)?.explain()));
        assert_eq!(lines.concat(), [""; 0]);
    }
}
