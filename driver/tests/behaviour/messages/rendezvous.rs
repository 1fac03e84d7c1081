//! Long messages, and gets that are refused.

use std::time::Duration;

use portcullis::message::{Messenger, Tag};
use portcullis::{Buffer, ErrorKind};

use super::{FIRST, SECOND, compute_until, messenger_with, run, tiny};
use crate::harness::{Fabric, PATIENCE, pattern};

on_every_fabric! {
    fn a_long_message_moves_with_no_call_from_either_side(fabric) {
        let (data, inbox) = (pattern(1, 300_000), Buffer::zeroed(300_000).unwrap());
        run(fabric, 2, |options| options.fragment_size = 40_000, |_, messenger| {
            let mut request = match messenger.rank() {
                FIRST => messenger.start_send(Buffer::from_slice(&data)?, SECOND, Tag(0))?,
                _ => messenger.start_receive(inbox.clone(), FIRST, Tag(0))?,
            };
            compute_until(|| inbox.to_vec::<u8>() == data);
            request.wait_timeout(PATIENCE)?;
            assert_eq!(messenger.statistics().fragments, if messenger.rank() == FIRST { 0 } else { 8 });
            Ok(())
        });
    }

    fn a_get_that_comes_before_the_link_is_reissued_for_its_fragment_alone(fabric) {
        run(fabric, 2, tiny(true), |job, messenger| {
            if messenger.rank() == FIRST {
                messenger.delay_links(true)?;
                let send = messenger.start_send(pattern(1, 10_000), SECOND, Tag(0))?;
                job.barrier()?;
                messenger.delay_links(false)?;
                return send.wait().map(drop);
            }
            let receive = messenger.start_receive(vec![0_u8; 10_000], FIRST, Tag(0))?;
            compute_until(|| messenger.statistics().reissued_gets > 8);
            assert_eq!(messenger.statistics().fragments, 4);
            job.barrier()?;
            assert_eq!(receive.wait()?.1, pattern(1, 10_000));
            assert_eq!(messenger.statistics().fragments, 10);
            Ok(())
        });
    }

    fn gets_that_are_always_refused_fail_once_and_give_their_slots_back(fabric) {
        let mut settings = fabric.settings();
        settings.timeout = Duration::from_secs(1);
        fabric.run_with(2, &settings, |job| {
            let messenger = messenger_with(job, tiny(false))?;
            if messenger.rank() == FIRST {
                messenger.delay_links(true)?;
                let error = messenger.send(&pattern(1, 10_000), SECOND, Tag(0)).unwrap_err();
                assert!(error.to_string().contains("could not pull"), "{error}");
                messenger.delay_links(false)?;
                (0..40).try_for_each(|seed| messenger.send(&pattern(seed, 500), SECOND, Tag(0)))?;
                messenger.send(&pattern(40, 10_000), SECOND, Tag(0))?;
                return job.barrier();
            }
            let error = messenger.receive(&mut [0_u8; 10_000], FIRST, Tag(0)).unwrap_err();
            assert!(error.kind() == ErrorKind::TimedOut && error.to_string().contains("rank 0"), "{error}");
            compute_until(|| messenger.statistics().recoveries > 0);
            for seed in 0..=40 {
                let length = if seed < 40 { 500 } else { 10_000 };
                assert_eq!(messenger.receive_vec::<u8>(FIRST, Tag(0))?.1, pattern(seed, length));
            }
            assert_eq!(messenger.explain().iter().find(|line| line.contains("receive")), None);
            job.barrier()
        });
    }
}

/// The message is one small buffer many times over, and so is the receive, so neither takes memory.
#[test]
fn a_message_beyond_four_gibibytes_arrives_whole() {
    const PIECE: usize = 1 << 20;
    const PIECES: usize = 4097;
    let fabric = Fabric::SharedMemory;
    fabric.run(2, |job| {
        let messenger = Messenger::new(job)?;
        let seed = job.rank().0 as usize * 10;
        let [body, tail] = [seed, seed + 1].map(|seed| Buffer::from_slice(&pattern(seed, PIECE)).unwrap());
        let whole = Buffer::gather(std::iter::repeat_n(body.clone(), PIECES - 1).chain([tail.clone()]))?;
        let request = match job.rank() {
            FIRST => messenger.start_send(whole, SECOND, Tag(0))?,
            _ => messenger.start_receive(whole, FIRST, Tag(0))?,
        };
        assert_eq!(request.wait()?.0.length, PIECE * PIECES);
        assert!(body.to_vec::<u8>() == pattern(0, PIECE) && tail.to_vec::<u8>() == pattern(1, PIECE));
        Ok(())
    });
}
