//! Tagged broadcasts over the job's tree.

use std::time::Duration;

use portcullis::{ErrorKind, Rank, Result};

use crate::harness::{TIMEOUT, block_on, pattern};

on_every_fabric! {
    fn every_rank_gets_every_broadcast_in_the_same_order(fabric) {
        for size in [1, 2, 12] {
            let orders = fabric.run(size, |job| {
                let payload = |origin: Rank, round: usize| pattern(origin.0 as usize, [20, 0, 9000][round]);
                let sent = (0..3).map(|round| job.start_tagged_broadcast(7, &payload(job.rank(), round))).collect::<Result<Vec<_>>>()?;
                let mut origins = Vec::new();
                for _ in 0..3 * size {
                    let broadcast = job.start_receive_broadcast(7).wait_timeout(TIMEOUT)?;
                    let round = origins.iter().filter(|&&origin| origin == broadcast.origin).count();
                    assert!(broadcast.payload == payload(broadcast.origin, round));
                    origins.push(broadcast.origin);
                }
                sent.into_iter().try_for_each(block_on).map(|()| origins)
            });
            assert!(orders.iter().all(|order| *order == orders[0]));
        }
    }

    fn broadcasts_wait_by_tag_and_a_wrong_tag_is_pointed_out(fabric) {
        fabric.run(3, |job| {
            let large = vec![5; 1 << 20];
            if job.rank() == Rank(2) {
                drop(job.start_tagged_broadcast(1, &large)?);
                job.start_tagged_broadcast(2, b"second")?.wait_timeout(TIMEOUT)?;
            }
            assert_eq!(block_on(job.start_receive_broadcast(2))?.payload, b"second");
            let error = job.start_receive_broadcast(3).wait_timeout(Duration::ZERO).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::TimedOut);
            assert!(error.to_string().ends_with("the tag 3 has come, but some with the tags [1]"), "{error}");
            assert!(job.start_receive_broadcast(1).test()?.is_some_and(|first| first.payload == large));
            Ok(())
        });
    }

    fn broadcasts_go_around_ranks_that_are_leaving(fabric) {
        // Of 12 ranks, 0 is the root, and 1, 3 and 5 each have the next for a child.
        fabric.run_with(12, &fabric.settings(), |job| {
            let (own, senders) = (job.rank().0, [2, 11]);
            let (mut next, rounds) = ([0; 2], 6);
            for round in (0..rounds).filter(|_| senders.contains(&own)) {
                drop(job.start_tagged_broadcast(0, &[round])?);
            }
            for _ in 0..if [0, 1, 3, 5].contains(&own) { own as u8 } else { 2 * rounds } {
                let broadcast = job.start_receive_broadcast(0).wait_timeout(TIMEOUT)?;
                let next = &mut next[usize::from(broadcast.origin.0 == senders[1])];
                assert_eq!(broadcast.payload, [*next]);
                *next += 1;
            }
            Ok(())
        });
    }
}
