//! Matching, sizes, probes, contexts and bad input.

use std::time::Duration;

use portcullis::message::{ANY_SOURCE, ANY_TAG, Messenger, Tag, wait_all};
use portcullis::{ErrorKind, Rank};

use super::{FIRST, SECOND, messenger_with, run, tiny};
use crate::harness::{SIZES, TIMEOUT, pattern};

on_every_fabric! {
    fn typed_values_go_round_a_ring_and_to_oneself(fabric) {
        run(fabric, 3, |_| (), |_, messenger| {
            let rank = messenger.rank();
            let (next, previous) = (Rank((rank.0 + 1) % 3), Rank((rank.0 + 2) % 3));
            messenger.send(&[f64::from(rank.0), 0.5], next, Tag(1))?;
            let mut values = [9.0_f64; 3];
            let status = messenger.receive(&mut values, ANY_SOURCE, ANY_TAG)?;
            assert_eq!((status.source, status.tag, status.length), (previous, Tag(1), 16));
            assert_eq!((status.count::<f64>(), values), (2, [f64::from(previous.0), 0.5, 9.0]));

            for length in [0, 5, 100_000] {
                let send = messenger.start_send(pattern(1, length), rank, Tag::MAX)?;
                assert_eq!(messenger.receive_vec::<u8>(rank, Tag::MAX)?.1, send.wait()?.1);
            }
            Ok(())
        });
    }

    fn every_size_arrives_whether_its_receive_is_early_or_late(fabric) {
        let around = |limit: usize| [limit - 1, limit, limit + 1];
        let small: Vec<usize> = [1, 512, 1024, 2048, 4096].into_iter().flat_map(around).collect();
        for (sizes, shares) in [(&small[..], Some(true)), (&small[..], Some(false)), (&SIZES[..], None)] {
            let change = |options: &mut _| shares.into_iter().for_each(|shares| tiny(shares)(options));
            run(fabric, 2, change, |_, messenger| {
                for (&length, is_early) in sizes.iter().flat_map(|length| [(length, true), (length, false)]) {
                    if messenger.rank() == FIRST {
                        messenger.receive::<u8>(&mut [], SECOND, Tag(0))?;
                        messenger.send(&pattern(length, length), SECOND, Tag(1))?;
                        continue;
                    }
                    let start = || messenger.start_receive(vec![0_u8; length + 1], FIRST, Tag(1));
                    let early = is_early.then(start).transpose()?;
                    messenger.send::<u8>(&[], FIRST, Tag(0))?;
                    if !is_early {
                        assert_eq!(messenger.probe(FIRST, Tag(1), TIMEOUT)?.length, length);
                    }
                    let (status, bytes) = early.map_or_else(start, Ok)?.wait()?;
                    assert_eq!(status.length, length);
                    assert!(bytes[..length] == pattern(length, length) && bytes[length] == 0, "{length} bytes");
                }
                Ok(())
            });
        }
    }

    fn a_message_takes_the_oldest_receive_however_far_back_that_lies(fabric) {
        for idle in [0, 3, 7, 8, 9, 40] {
            run(fabric, 2, |_| (), |job, messenger| {
                let start = |tag: Option<Tag>| messenger.start_receive(vec![0_u32], FIRST, tag);
                // The first message passes over all these, and its successors meet old and new receives alike.
                let waves = [&[Some(Tag(1)), Some(Tag(2)), Some(Tag(2))][..], &[Some(Tag(2)), None, Some(Tag(3))]];
                let tags = [&[1, 2][..], &[2, 2, 3, 3]];
                let _idle = (100..100 + idle).map(|tag| start(Some(Tag(tag)))).collect::<Result<Vec<_>, _>>()?;
                let (mut requests, mut number) = (Vec::new(), 0_u32);
                for (wave, tags) in waves.into_iter().zip(tags) {
                    for &tag in wave.iter().filter(|_| messenger.rank() == SECOND) {
                        requests.push(start(tag)?);
                    }
                    job.barrier()?;
                    for &tag in tags.iter().filter(|_| messenger.rank() == FIRST) {
                        messenger.send(&[number], SECOND, Tag(tag))?;
                        number += 1;
                    }
                    job.barrier()?;
                }
                for (request, number) in requests.into_iter().zip(0..) {
                    assert_eq!(request.wait()?.1, [number], "behind {idle} idle receives");
                }
                Ok(())
            });
        }
    }

    fn receives_pick_by_tag_and_otherwise_take_the_oldest(fabric) {
        run(fabric, 2, |_| (), |_, messenger| {
            if messenger.rank() == FIRST {
                let messages = [(1, 50_000), (2, 8), (1, 9), (3, 10)];
                let start = |(tag, length)| messenger.start_send(vec![0_u8; length], SECOND, Tag(tag));
                return wait_all(&mut messages.map(|message| start(message).unwrap()), TIMEOUT);
            }
            for (tag, length) in [(Some(Tag(3)), 10), (Some(Tag(1)), 50_000), (ANY_TAG, 8), (ANY_TAG, 9)] {
                assert_eq!(messenger.receive(&mut [0_u8; 50_000], FIRST, tag)?.length, length);
            }
            Ok(())
        });
    }

    fn a_short_receive_is_truncated_with_the_true_length_and_the_sender_completes(fabric) {
        let cases = || [100, 70_000].into_iter().flat_map(|length| [0, 7].map(|room| (length, room)));
        run(fabric, 2, |_| (), |_, messenger| {
            for ((length, room), is_early) in cases().flat_map(|case| [(case, true), (case, false)]) {
                if messenger.rank() == FIRST {
                    messenger.receive::<u8>(&mut [], SECOND, Tag(0))?;
                    messenger.send(&pattern(3, length), SECOND, Tag(1))?;
                    continue;
                }
                let start = || messenger.start_receive(vec![0_u8; room], FIRST, Tag(1));
                let early = is_early.then(start).transpose()?;
                messenger.send::<u8>(&[], FIRST, Tag(0))?;
                if !is_early {
                    messenger.probe(FIRST, Tag(1), TIMEOUT)?;
                }
                let mut request = early.map_or_else(start, Ok)?;
                let error = request.wait_timeout(TIMEOUT).unwrap_err();
                assert_eq!((error.kind(), error.status().map(|it| it.length)), (ErrorKind::Truncated, Some(length)));
                assert_eq!(request.into_memory().unwrap(), pattern(3, room));
            }
            Ok(())
        });
    }

    fn a_synchronous_send_ends_only_once_it_is_matched(fabric) {
        run(fabric, 2, |_| (), |job, messenger| {
            for length in [0, 8, 20_000] {
                if messenger.rank() == FIRST {
                    let mut send = messenger.start_send_synchronous(pattern(1, length), SECOND, Tag(1))?;
                    messenger.send_synchronous(&[1_u8], SECOND, Tag(2))?;
                    assert_eq!(send.test()?, None);
                    job.barrier()?;
                    assert_eq!(send.wait()?.0.length, length);
                } else {
                    messenger.receive(&mut [0_u8], FIRST, Tag(2))?;
                    job.barrier()?;
                    assert_eq!(messenger.receive_vec::<u8>(FIRST, Tag(1))?.1, pattern(1, length));
                }
            }
            Ok(())
        });
    }

    fn a_claimed_message_is_hidden_from_other_receives(fabric) {
        run(fabric, 2, |_| (), |_, messenger| {
            let lengths = [10, 40_000, 30_000, 11];
            if messenger.rank() == FIRST {
                let start = |length| messenger.start_send(pattern(length, length), SECOND, Tag(4)).unwrap();
                return wait_all(&mut lengths.map(start), TIMEOUT);
            }
            assert_eq!(messenger.probe(ANY_SOURCE, ANY_TAG, TIMEOUT)?.length, 10);
            assert_eq!(messenger.try_probe(FIRST, Tag(4))?.map(|status| status.length), Some(10));
            assert!(messenger.try_claim(FIRST, Tag(5))?.is_none());
            let [short, long, unwanted] = [(); 3].map(|()| messenger.claim(FIRST, Tag(4), TIMEOUT).unwrap());
            assert_eq!(messenger.receive_vec::<u8>(FIRST, Tag(4))?.1, pattern(11, 11));
            assert_eq!(unwanted.status().length, 30_000);
            drop(unwanted);
            assert!(long.start_receive(vec![0_u8; 40_000]).wait()?.1 == pattern(40_000, 40_000));
            let mut bytes = [0_u8; 10];
            short.receive(&mut bytes)?;
            assert_eq!(bytes[..], pattern(10, 10));
            assert_eq!(messenger.try_probe(ANY_SOURCE, ANY_TAG)?, None);
            Ok(())
        });
    }

    fn contexts_keep_their_messages_apart_and_have_their_groups_ranks(fabric) {
        run(fabric, 3, |_| (), |job, world| {
            let again = Messenger::new(job)?;
            let reversed = world.for_group(&job.group(&[Rank(2), Rank(1), Rank(0)])?)?;
            assert_eq!(reversed.rank(), Rank(2 - job.rank().0));
            let contexts = [world, &again, &reversed];
            for (value, context) in (0_u32..).zip(contexts) {
                context.send(&[value], Rank((context.rank().0 + 1) % 3), Tag(0))?;
            }
            for (value, context) in contexts.into_iter().enumerate().rev() {
                let (status, values) = context.receive_vec::<u32>(ANY_SOURCE, ANY_TAG)?;
                assert_eq!((status.source, values), (Rank((context.rank().0 + 2) % 3), vec![value as u32]));
            }
            Ok(())
        });
    }

    fn an_invalid_rank_or_tag_is_refused_at_the_call(fabric) {
        run(fabric, 1, |_| (), |_, messenger| {
            let (rank, tag) = ("rank 1 is not in the context, whose ranks are 0 to 0", "beyond the highest");
            let errors = [
                (messenger.send(&[0_u8], SECOND, Tag(0)).unwrap_err(), rank),
                (messenger.start_receive(vec![0_u8], SECOND, ANY_TAG).unwrap_err(), rank),
                (messenger.start_send(vec![0_u8], FIRST, Tag(Tag::MAX.0 + 1)).unwrap_err(), tag),
                (messenger.try_probe(ANY_SOURCE, Tag(u32::MAX)).unwrap_err(), tag),
            ];
            for (error, text) in errors {
                assert!(error.kind() == ErrorKind::InvalidArgument && error.to_string().contains(text), "{error}");
            }
            Ok(())
        });
    }

    fn options_that_are_out_of_range_or_differ_fail_on_every_rank(fabric) {
        fabric.run(2, |job| {
            let is_first = job.rank() == FIRST;
            let error = messenger_with(job, |options| options.send_slots = usize::from(is_first)).unwrap_err();
            assert!(error.to_string().contains("`send_slots` is 0, but takes 1 to"), "{error}");
            assert_eq!(error.to_string().starts_with("rank 1 could not make its messenger"), is_first);
            let error = messenger_with(job, |options| options.send_slots = 2 - usize::from(is_first)).unwrap_err();
            assert!(error.to_string().contains("`send_slots` is"), "{error}");
            Ok(())
        });
    }

    fn a_time_out_shows_a_mistyped_tag_and_takes_no_message(fabric) {
        run(fabric, 2, |_| (), |_, messenger| {
            if messenger.rank() == FIRST {
                return messenger.send(&[5_u16], SECOND, Tag(17));
            }
            messenger.probe(FIRST, ANY_TAG, TIMEOUT)?;
            let error = messenger.receive_timeout(&mut [0_u16], FIRST, Tag(71), Duration::from_millis(1)).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::TimedOut);
            let text = error.to_string();
            assert!(text.contains("from rank 0 with tag 71") && text.contains("2 bytes from rank 0 with tag 17"));
            assert_eq!(messenger.explain().len(), 1, "the receive is gone");
            assert_eq!(messenger.probe(FIRST, Tag(71), Duration::ZERO).unwrap_err().kind(), ErrorKind::TimedOut);
            assert_eq!(messenger.receive_vec::<u16>(FIRST, ANY_TAG)?.1, [5]);
            Ok(())
        });
    }
}
