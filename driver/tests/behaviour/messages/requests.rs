//! Waiting for requests, cancelling them and dropping them.

use std::pin::pin;
use std::task::{Context, Waker};
use std::time::Duration;

use portcullis::message::{ANY_TAG, Messenger, Tag, wait_all, wait_any};
use portcullis::{Buffer, ErrorKind};

use super::{FIRST, SECOND, run, tiny};
use crate::harness::{TIMEOUT, block_on, compute, pattern};

on_every_fabric! {
    fn requests_are_awaited_and_give_the_same_memory_back(fabric) {
        run(fabric, 2, |_| (), |_, messenger| {
            block_on(async {
                for length in [8, 100_000] {
                    let mut bytes = pattern(1, length);
                    let address = bytes.as_ptr();
                    if messenger.rank() == FIRST {
                        compute(Duration::from_millis(5));
                        (_, bytes) = messenger.start_send_synchronous(bytes, SECOND, Tag(0))?.await?;
                    } else {
                        bytes.fill(0);
                        (_, bytes) = messenger.start_receive(bytes, FIRST, Tag(0))?.await?;
                    }
                    assert!(bytes.as_ptr() == address && bytes == pattern(1, length));
                }
                Ok(())
            })
        });
    }

    fn a_claim_is_awaited_loses_nothing_when_dropped_and_fails_when_no_source_is_left(fabric) {
        fabric.run_with(2, &fabric.settings(), |job| {
            let messenger = portcullis::message::Messenger::new(job)?;
            if messenger.rank() == FIRST {
                job.barrier()?;
                return [8, 100_000].into_iter().try_for_each(|length| {
                    compute(Duration::from_millis(5));
                    messenger.send_synchronous(&pattern(1, length), SECOND, Tag(0))
                });
            }
            let next = || messenger.claim_async(portcullis::message::ANY_SOURCE, Tag(0));
            assert!(pin!(next()).poll(&mut Context::from_waker(Waker::noop())).is_pending());
            job.barrier()?;
            block_on(async {
                for length in [8, 100_000] {
                    let message = next().await?;
                    let room = vec![0_u8; message.status().length];
                    assert!(message.start_receive(room).await?.1 == pattern(1, length));
                }
                assert_eq!(next().await.unwrap_err().kind(), ErrorKind::PeerFailed);
                Ok(())
            })
        });
    }

    fn a_wait_for_any_returns_the_one_that_has_ended(fabric) {
        run(fabric, 2, |_| (), |_, messenger| {
            let order = [2, 0, 1];
            if messenger.rank() == FIRST {
                return order.into_iter().try_for_each(|tag| {
                    messenger.receive::<u8>(&mut [], SECOND, ANY_TAG)?;
                    messenger.send(&[tag], SECOND, Tag(tag))
                });
            }
            let start = |tag| messenger.start_receive(Buffer::zeroed(4)?, FIRST, Tag(tag));
            let mut requests = (0..3).map(start).collect::<Result<Vec<_>, _>>()?;
            for tag in order {
                assert_eq!(wait_any(&mut requests, Duration::ZERO).unwrap_err().kind(), ErrorKind::TimedOut);
                messenger.send::<u8>(&[], FIRST, Tag(0))?;
                let index = wait_any(&mut requests, None)?;
                assert_eq!(requests.remove(index).wait()?.1.get::<u32>(0)?, tag);
            }
            assert_eq!(wait_any(&mut requests, None).unwrap_err().kind(), ErrorKind::InvalidArgument);
            Ok(())
        });
    }

    fn a_wait_for_any_reports_each_request_once(fabric) {
        run(fabric, 2, |_| (), |_, messenger| {
            let other = portcullis::Rank(1 - messenger.rank().0);
            let mut requests = Vec::new();
            for (tag, length) in [(0, 1), (1, 100_000), (2, 8)] {
                requests.push(messenger.start_receive(vec![0_u8; length], other, Tag(tag))?);
                requests.push(messenger.start_send(vec![7_u8; length], other, Tag(tag))?);
            }
            requests[4].wait_timeout(TIMEOUT)?;
            let mut reported = (0..5).map(|_| wait_any(&mut requests, TIMEOUT)).collect::<Result<Vec<_>, _>>()?;
            reported.sort_unstable();
            assert_eq!(reported, [0, 1, 2, 3, 5]);
            assert_eq!(wait_any(&mut requests, None).unwrap_err().kind(), ErrorKind::InvalidArgument);
            assert_eq!(requests.remove(2).wait()?.1, vec![7; 100_000]);
            drop(requests);
            assert_eq!(messenger.try_probe(other, ANY_TAG)?, None);
            Ok(())
        });
    }

    fn a_cancelled_or_dropped_receive_takes_no_message(fabric) {
        run(fabric, 2, |_| (), |job, messenger| {
            if messenger.rank() == FIRST {
                job.barrier()?;
                return (1..3_u8).try_for_each(|value| messenger.send(&[value], SECOND, Tag(value.into())));
            }
            let [mut cancelled, dropped, mut kept] =
                [(); 3].map(|()| messenger.start_receive(vec![0_u8], FIRST, Tag(1)).unwrap());
            assert!(cancelled.cancel()?);
            assert_eq!(cancelled.test().unwrap_err().kind(), ErrorKind::Cancelled);
            drop(dropped);
            job.barrier()?;
            messenger.receive(&mut [0_u8], FIRST, Tag(2))?;
            assert!(!kept.cancel()?, "it has matched");
            assert_eq!((kept.wait()?.1, cancelled.into_memory().unwrap()), (vec![1], vec![0]));
            Ok(())
        });
    }

    fn a_cancelled_send_is_never_received_wherever_it_waited(fabric) {
        for shares in [true, false] {
            run(fabric, 2, tiny(shares), |job, messenger| {
                let mut count = [0_u32];
                if messenger.rank() == SECOND {
                    job.barrier()?;
                    while messenger.receive(&mut count, FIRST, ANY_TAG)?.tag == Tag(0) {
                        assert!(count[0].is_multiple_of(2), "{count:?} was cancelled");
                    }
                    return Ok(());
                }
                let start = |value| messenger.start_send_synchronous(vec![value], SECOND, Tag(0));
                let mut sends = (0..40_u32).map(start).collect::<Result<Vec<_>, _>>()?;
                for send in sends.iter_mut().skip(1).step_by(2) {
                    assert!(send.cancel()?);
                }
                job.barrier()?;
                messenger.send(&count, SECOND, Tag(1))?;
                assert_eq!(wait_all(&mut sends, TIMEOUT).unwrap_err().kind(), ErrorKind::Cancelled);
                assert!(sends.iter_mut().step_by(2).all(|send| send.wait_timeout(None).is_ok()));
                Ok(())
            });
        }
    }

    fn dropped_and_forgotten_sends_arrive_even_if_their_rank_then_leaves(fabric) {
        fabric.run_with(2, &fabric.settings(), |job| {
            let messenger = Messenger::new(job)?;
            if messenger.rank() == FIRST {
                drop(messenger.start_send(pattern(1, 200_000), SECOND, Tag(0))?);
                std::mem::forget(messenger.start_send(pattern(2, 200_000), SECOND, Tag(0))?);
                drop(messenger.start_send(pattern(3, 200_000), SECOND, Tag(0))?);
                return Ok(());
            }
            compute(Duration::from_millis(10));
            for seed in 1..3 {
                assert!(messenger.receive_vec::<u8>(FIRST, Tag(0))?.1 == pattern(seed, 200_000));
            }
            // Its receiver closes while it is being pulled.
            messenger.probe(FIRST, Tag(0), TIMEOUT)?;
            drop(messenger.start_receive(vec![0_u8; 200_000], FIRST, Tag(0))?);
            assert_eq!(job.close().unwrap_err().kind(), ErrorKind::Closed);
            Ok(())
        });
    }

    fn a_receive_from_a_rank_that_has_left_gets_its_last_message_and_then_fails(fabric) {
        fabric.run_with(2, &fabric.settings(), |job| {
            let messenger = Messenger::new(job)?;
            if messenger.rank() == SECOND {
                return messenger.send(&[7_u8], FIRST, Tag(0));
            }
            for source in [Some(SECOND), None] {
                let error = messenger.receive(&mut [0_u8], source, Tag(1)).unwrap_err();
                assert!(error.kind() == ErrorKind::PeerFailed && error.to_string().contains("rank 1"), "{error}");
            }
            assert_eq!(messenger.probe(None, Tag(1), None).unwrap_err().kind(), ErrorKind::PeerFailed);
            assert_eq!(messenger.receive_vec::<u8>(SECOND, Tag(0))?.1, [7]);
            assert_eq!(messenger.send(&[0_u8], SECOND, Tag(0)).unwrap_err().kind(), ErrorKind::PeerFailed);
            Ok(())
        });
    }

    #[not_simulated]
    fn threads_share_a_messenger(fabric) {
        run(fabric, 2, tiny(true), |_, messenger| {
            let converse = |tag| {
                for round in 0..100_usize {
                    let bytes = pattern(round, round * 20);
                    if (round % 2 == 0) == (messenger.rank() == FIRST) {
                        messenger.send(&bytes, portcullis::Rank(1 - messenger.rank().0), tag).unwrap();
                    } else {
                        assert_eq!(messenger.receive_vec::<u8>(None, tag).unwrap().1, bytes);
                    }
                }
            };
            std::thread::scope(|scope| (0..3).for_each(|tag| drop(scope.spawn(move || converse(Tag(tag))))));
            Ok(())
        });
    }

    #[not_simulated]
    fn an_aborted_blocking_send_lets_go_of_its_slice(fabric) {
        fabric.run_with(2, &fabric.settings(), |job| {
            let messenger = Messenger::new(job)?;
            if messenger.rank() == SECOND {
                messenger.probe(FIRST, Tag(0), TIMEOUT)?;
                messenger.send::<u8>(&[], FIRST, Tag(1))?;
                assert_eq!(messenger.probe(FIRST, Tag(2), TIMEOUT).unwrap_err().kind(), ErrorKind::PeerFailed);
                assert_eq!(messenger.receive_vec::<u8>(FIRST, Tag(0)).unwrap_err().kind(), ErrorKind::PeerFailed);
                return Ok(());
            }
            std::thread::scope(|scope| {
                let send = scope.spawn(|| messenger.send(&pattern(0, 100_000), SECOND, Tag(0)));
                messenger.receive::<u8>(&mut [], SECOND, Tag(1))?;
                job.node().abort();
                assert_eq!(send.join().unwrap().unwrap_err().kind(), ErrorKind::Aborted);
                Ok(())
            })
        });
    }
}
