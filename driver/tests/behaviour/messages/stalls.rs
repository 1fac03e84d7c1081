//! A program that cannot move within its limits is told so, and one that is slow is not.

use std::time::Duration;

use portcullis::message::{Messenger, Tag};
use portcullis::{Error, ErrorKind, Job, Rank, Result};

use super::{FIRST, SECOND, compute_until, messenger_with, tiny};
use crate::harness::{Fabric, compute};

const TIMEOUT: Duration = Duration::from_secs(1);

fn run_impatiently(
    fabric: Fabric,
    ranks: u32,
    shares: bool,
    body: impl Fn(&Job, &Messenger) -> Result<()> + Sync,
) {
    let mut settings = fabric.settings();
    settings.timeout = TIMEOUT;
    fabric.run_with(ranks, &settings, |job| {
        body(job, &messenger_with(job, tiny(shares))?).and_then(|()| job.barrier())
    });
}

#[track_caller]
fn assert_names_the_limit(error: &Error, kind: ErrorKind) {
    let text = error.to_string();
    assert!(error.kind() == kind && text.contains("rank 1's overflow space of 4096 bytes"), "{error:?}");
    assert!(text.contains("PORTCULLIS_OVERFLOW"), "{text}");
}

on_every_fabric! {
    #[not_simulated]
    fn a_messenger_that_cannot_close_says_what_it_waits_for(fabric) {
        let closing = std::sync::OnceLock::new();
        fabric.run(2, |job| {
            let messenger = messenger_with(job, |_| ())?;
            if job.rank() == FIRST {
                closing.get_or_init(|| job.node().clone());
                return messenger.start_send_synchronous(vec![7_u8], SECOND, Tag(0)).map(drop);
            }
            let says_so = |line: &String| line.ends_with("before its last messenger closes");
            compute_until(|| closing.get().is_some_and(|node| node.waits().iter().any(says_so)));
            messenger.receive(&mut [0_u8], FIRST, Tag(0)).map(drop)
        });
    }

    #[alone]
    fn a_send_that_can_never_go_names_the_limit_and_is_not_sent(fabric) {
        for shares in [true, false] {
            run_impatiently(fabric, 2, shares, |_, messenger| {
                let mut sent = [0_u32];
                if messenger.rank() == FIRST {
                    let attempt = |number: u32| Some((number, messenger.send(&[number], SECOND, Tag(0)).err()?));
                    let (number, error) = (0..100).find_map(attempt).unwrap();
                    assert_names_the_limit(&error, ErrorKind::LimitReached);
                    return messenger.send(&[number], SECOND, Tag(1));
                }
                messenger.receive(&mut sent, FIRST, Tag(1))?;
                for number in 0..sent[0] {
                    assert_eq!(messenger.receive_vec::<u32>(FIRST, Tag(0))?.1, [number]);
                }
                assert_eq!(messenger.try_probe(FIRST, None)?, None);
                Ok(())
            });
        }
    }

    #[alone]
    fn a_scope_whose_sends_stall_takes_them_back_and_keeps_the_peer(fabric) {
        run_impatiently(fabric, 2, true, |_, messenger| {
            if messenger.rank() == SECOND {
                return messenger.receive::<u8>(&mut [], FIRST, Tag(1)).map(drop);
            }
            let bytes = vec![0_u8; 100_000];
            let outcome = messenger
                .scope(|scope| (0..30).try_for_each(|_| scope.start_send(&bytes, SECOND, Tag(0)).map(drop)));
            assert_names_the_limit(&outcome.unwrap_err(), ErrorKind::LimitReached);
            messenger.send::<u8>(&[], SECOND, Tag(1))
        });
    }

    #[alone]
    fn a_receive_that_waits_behind_its_own_ranks_sends_names_the_limit(fabric) {
        run_impatiently(fabric, 2, true, |job, messenger| {
            if messenger.rank() == SECOND {
                return messenger.receive::<u8>(&mut [], FIRST, Tag(1)).and_then(|_| job.barrier());
            }
            let start = |_| messenger.start_send(vec![0_u8], SECOND, Tag(0));
            let mut sends = (0..30).map(start).collect::<Result<Vec<_>>>()?;
            assert_names_the_limit(&sends[29].wait_timeout(Duration::ZERO).unwrap_err(), ErrorKind::TimedOut);
            assert_names_the_limit(&messenger.receive::<u8>(&mut [], SECOND, None).unwrap_err(), ErrorKind::LimitReached);
            sends.iter_mut().rev().try_for_each(|send| send.cancel().map(drop))?;
            messenger.send::<u8>(&[], SECOND, Tag(1))?;
            job.barrier()
        });
    }

    #[alone]
    #[not_simulated]
    fn a_stall_is_proved_among_threads_that_are_parked_or_joining(fabric) {
        run_impatiently(fabric, 2, true, |_, messenger| {
            let (wake, parked) = std::sync::mpsc::channel::<()>();
            let blocked = move || {
                let _wake = wake;
                if messenger.rank() == SECOND {
                    return messenger.receive::<u8>(&mut [], FIRST, Tag(1)).map(drop);
                }
                let error = (0..100).find_map(|_| messenger.send(&[0_u8], SECOND, Tag(0)).err()).unwrap();
                assert_names_the_limit(&error, ErrorKind::LimitReached);
                messenger.send::<u8>(&[], SECOND, Tag(1))
            };
            std::thread::scope(|scope| {
                scope.spawn(move || parked.recv());
                scope.spawn(blocked).join().unwrap()
            })
        });
    }

    #[alone]
    #[not_simulated]
    fn a_rank_with_one_thread_blocked_and_another_computing_is_not_stalled(fabric) {
        run_impatiently(fabric, 2, true, |_, messenger| {
            let other = Rank(1 - messenger.rank().0);
            std::thread::scope(|scope| {
                let listener = scope.spawn(|| messenger.receive::<u8>(&mut [], other, Tag(1)));
                if other == SECOND {
                    (0..50_u32).try_for_each(|number| messenger.send(&[number], SECOND, Tag(0)))?;
                } else {
                    compute(TIMEOUT * 5 / 2);
                    (0..50).try_for_each(|_| messenger.receive(&mut [0_u32], FIRST, Tag(0)).map(drop))?;
                }
                messenger.send::<u8>(&[], other, Tag(1))?;
                listener.join().unwrap().map(drop)
            })
        });
    }

    fn a_receiver_that_waits_for_a_slow_third_rank_is_not_stalled(fabric) {
        run_impatiently(fabric, 3, true, |_, messenger| match messenger.rank() {
            FIRST => (0..50_u32).try_for_each(|number| messenger.send(&[number], SECOND, Tag(0))),
            SECOND => {
                messenger.receive::<u8>(&mut [], None, Tag(1))?;
                (0..50).try_for_each(|_| messenger.receive(&mut [0_u32], FIRST, Tag(0)).map(drop))
            }
            Rank(_) => {
                compute(TIMEOUT * 5 / 2);
                messenger.send::<u8>(&[], SECOND, Tag(1))
            }
        });
    }
}
