//! A dropped receive loses no message, and dropped sends hold bounded memory.

use std::time::Duration;

use portcullis::message::{ANY_SOURCE, ANY_TAG, Memory, Messenger, Tag};
use portcullis::{Buffer, ErrorKind, Result};

use super::{FIRST, SECOND, compute_until, messenger_with, run, tiny};
use crate::harness::{SIZES, TIMEOUT, assert_refused, pattern};

/// Drops a receive once it has matched, and with `has_ended` once all its data has come.
fn match_and_drop(messenger: &Messenger, memory: impl Memory, tag: Tag, has_ended: bool) -> Result<()> {
    messenger.probe(FIRST, tag, TIMEOUT)?;
    let mut request = messenger.start_receive(memory, FIRST, tag)?;
    assert!(!has_ended || !request.cancel()?);
    Ok(())
}

on_every_fabric! {
    fn a_message_outlasts_dropped_receives_of_every_length_and_memory(fabric) {
        run(fabric, 2, |options| options.fragment_size = 16 << 10, |_, messenger| {
            for (seed, length) in SIZES.into_iter().enumerate() {
                for (room, has_ended) in [length, length / 2, 0, length + 9].into_iter().flat_map(|it| [(it, false), (it, true)]) {
                    if messenger.rank() == FIRST {
                        (0..2).try_for_each(|_| messenger.send(&pattern(seed, length), SECOND, Tag(0)))?;
                        continue;
                    }
                    match_and_drop(messenger, vec![0_u8; room], Tag(0), has_ended)?;
                    match_and_drop(messenger, vec![0_u8; length / 3], Tag(0), has_ended)?;
                    assert!(messenger.receive_vec::<u8>(FIRST, Tag(0))?.1 == pattern(seed, length));

                    let shared = Buffer::zeroed(room)?;
                    match_and_drop(messenger, shared.clone(), Tag(0), has_ended)?;
                    shared.write(0, &vec![0xee_u8; room])?;
                    assert!(messenger.receive_vec::<u8>(FIRST, Tag(0))?.1 == pattern(seed, length));
                    assert!(shared.to_vec::<u8>() == vec![0xee; room], "it was written after its receive was dropped");
                }
            }
            Ok(())
        });
    }

    fn a_posted_receive_that_is_too_short_returns_the_whole_message(fabric) {
        run(fabric, 2, |_| (), |job, messenger| {
            for length in [100, 100_000] {
                let short = (messenger.rank() == SECOND).then(|| messenger.start_receive(vec![0_u8; 4], FIRST, Tag(0)));
                job.barrier()?;
                if messenger.rank() == FIRST {
                    messenger.send_synchronous(&pattern(1, length), SECOND, Tag(0))?;
                }
                job.barrier()?;
                if let Some(short) = short {
                    drop(short?);
                    assert!(messenger.receive_vec::<u8>(FIRST, Tag(0))?.1 == pattern(1, length));
                }
            }
            Ok(())
        });
    }

    fn returned_messages_keep_their_places_among_the_unreceived(fabric) {
        run(fabric, 2, |_| (), |job, messenger| {
            if messenger.rank() == FIRST {
                (0..6_u32).try_for_each(|tag| messenger.send(&[tag], SECOND, Tag(tag)))?;
                return job.barrier();
            }
            messenger.probe(FIRST, Tag(5), TIMEOUT)?;
            drop([4, 1, 3].map(|tag| messenger.start_receive(vec![0_u32], FIRST, Tag(tag))));
            assert_eq!(messenger.probe(ANY_SOURCE, Tag(3), TIMEOUT)?.length, 4);
            for tag in 0..6 {
                assert_eq!(messenger.receive_vec::<u32>(ANY_SOURCE, ANY_TAG)?.1, [tag]);
            }
            job.barrier()
        });
    }

    fn a_returned_message_goes_to_the_oldest_receive_that_waits(fabric) {
        run(fabric, 2, |_| (), |job, messenger| {
            for length in [8, 300_000] {
                job.barrier()?;
                if messenger.rank() == FIRST {
                    messenger.send(&pattern(1, length), SECOND, Tag(0))?;
                    continue;
                }
                messenger.probe(FIRST, Tag(0), TIMEOUT)?;
                let [loser, oldest, mut newest] = [(); 3].map(|()| messenger.start_receive(vec![0_u8; 300_000], FIRST, Tag(0)).unwrap());
                drop(loser);
                let (status, bytes) = oldest.wait()?;
                assert!(newest.cancel()? && bytes[..status.length] == pattern(1, length));
            }
            Ok(())
        });
    }

    fn a_loop_that_drops_receives_at_random_gets_every_message_once_and_in_order(fabric) {
        let length = |number: usize| [0, 40, 500, 3000, 9000][number * 7 % 5];
        run(fabric, 2, tiny(true), |_, messenger| {
            if messenger.rank() == FIRST {
                return (0..200).try_for_each(|it| messenger.send(&pattern(it, length(it)), SECOND, Tag(it as u32)));
            }
            let (mut random, mut number) = (fastrand::Rng::with_seed(1), 0);
            while number < 200 {
                let mut request = messenger.start_receive(vec![0_u8; 9000], ANY_SOURCE, ANY_TAG)?;
                (0..random.u8(..4)).for_each(|_| messenger.try_probe(FIRST, Tag(999)).map(drop).unwrap());
                if random.bool() && request.test()?.is_some() {
                    let (status, bytes) = request.wait()?;
                    assert!(status.tag == Tag(number as u32) && bytes[..status.length] == pattern(number, length(number)));
                    number += 1;
                }
            }
            Ok(())
        });
    }

    #[not_simulated]
    fn a_send_waits_while_dropped_ones_hold_too_much(fabric) {
        let sender = std::sync::OnceLock::new();
        run(fabric, 2, |_| (), |job, messenger| {
            let data = Buffer::zeroed(16 << 20)?;
            if messenger.rank() == FIRST {
                sender.get_or_init(|| job.node().clone());
                return (0..12).try_for_each(|tag| messenger.start_send(data.clone(), SECOND, Tag(tag)).map(drop));
            }
            let says_so = |line: &String| line.contains("sends whose requests were dropped");
            compute_until(|| sender.get().is_some_and(|node| node.waits().iter().any(says_so)));
            messenger.probe(FIRST, Tag(8), TIMEOUT)?;
            assert_eq!(messenger.try_probe(FIRST, Tag(9))?, None);
            (0..12).try_for_each(|tag| messenger.claim(FIRST, Tag(tag), TIMEOUT).map(drop))
        });
    }

    #[alone]
    fn ranks_that_drop_too_many_sends_to_each_other_are_told_so(fabric) {
        let mut settings = fabric.settings();
        settings.timeout = Duration::from_secs(1);
        let refused = fabric.run_with(2, &settings, |job| {
            let (messenger, data) = (messenger_with(job, |_| ())?, Buffer::zeroed(16 << 20)?);
            let other = portcullis::Rank(1 - job.rank().0);
            let sent = (0..10).try_for_each(|_| messenger.start_send(data.clone(), other, Tag(0)).map(drop));
            let is_refused = sent.is_err();
            if is_refused {
                assert_refused(sent, ErrorKind::LimitReached, "sends whose requests were dropped");
            }
            (0..9).try_for_each(|_| messenger.claim(other, Tag(0), TIMEOUT).map(drop))?;
            job.barrier()?;
            drop(messenger.try_claim(other, Tag(0))?);
            Ok(is_refused)
        });
        assert!(refused.contains(&true));
    }
}
