//! Long messages.

use portcullis::Buffer;
use portcullis::message::{Messenger, Tag};

use super::{FIRST, SECOND, compute_until, run, tiny};
use crate::harness::{Fabric, TIMEOUT, pattern};

on_every_fabric! {
    fn a_long_message_moves_with_no_call_from_either_side(fabric) {
        let (data, inbox) = (pattern(1, 300_000), Buffer::zeroed(300_000).unwrap());
        run(fabric, 2, |options| options.fragment_size = 40_000, |_, messenger| {
            let mut request = match messenger.rank() {
                FIRST => messenger.start_send(Buffer::from_slice(&data)?, SECOND, Tag(0))?,
                _ => messenger.start_receive(inbox.clone(), FIRST, Tag(0))?,
            };
            compute_until(|| inbox.to_vec::<u8>() == data);
            request.wait_timeout(TIMEOUT)?;
            assert_eq!(messenger.statistics().fragments, if messenger.rank() == FIRST { 0 } else { 8 });
            Ok(())
        });
    }

    fn a_blocking_send_of_a_medium_message_lands_in_any_receive_early_or_late(fabric) {
        let shapes = [8193, 20_000, 65_536].into_iter().flat_map(|length| [0, length / 2, length].map(|room| (length, room)));
        let cases = Vec::from_iter(shapes.flat_map(|shape| [(shape, true), (shape, false)]).enumerate());
        run(fabric, 2, |_| (), |job, messenger| {
            for &(number, ((length, room), is_early)) in &cases {
                let mut data = pattern(number, length);
                if messenger.rank() == FIRST {
                    job.barrier()?;
                    messenger.send(&data, SECOND, Tag(0))?;
                    data.fill(0);
                    continue;
                }
                let inbox = Buffer::zeroed(room)?;
                let early = is_early.then(|| messenger.start_receive(inbox.clone(), FIRST, Tag(0))).transpose()?;
                job.barrier()?;
                let outcome = match early {
                    Some(mut request) => request.wait_timeout(TIMEOUT),
                    None => {
                        messenger.probe(FIRST, Tag(0), TIMEOUT)?;
                        messenger.start_receive(inbox.clone(), FIRST, Tag(0))?.wait_timeout(TIMEOUT)
                    }
                };
                assert_eq!(outcome.is_ok(), room == length);
                assert_eq!(outcome.unwrap_or_else(|error| error.status().unwrap()).length, length);
                assert!(inbox.to_vec::<u8>() == data[..room], "{room} of {length} bytes");
            }
            Ok(())
        });
    }

    fn a_medium_message_that_is_refused_while_it_is_being_written_is_sent_again(fabric) {
        run(fabric, 2, tiny(false), |job, messenger| {
            if messenger.rank() == FIRST {
                let fillers = Vec::from_iter((0..16).map(|_| messenger.start_send(Vec::<u8>::new(), SECOND, Tag(1))));
                fillers.into_iter().try_for_each(|send| send?.wait().map(drop))?;
                job.barrier()?;
                return messenger.send(&pattern(1, 65_536), SECOND, Tag(0));
            }
            job.barrier()?;
            compute_until(|| messenger.statistics().recoveries > 0);
            (0..16).try_for_each(|_| messenger.receive::<u8>(&mut [], FIRST, Tag(1)).map(drop))?;
            assert!(messenger.receive_vec::<u8>(FIRST, Tag(0))?.1 == pattern(1, 65_536));
            Ok(())
        });
    }

    fn memory_that_cannot_be_read_in_place_is_asked_for_again(fabric) {
        let pieces = |bytes: &[u8]| Buffer::gather(bytes.chunks(3000).map(|it| Buffer::from_slice(it).unwrap()));
        let (data, zeros) = (pattern(1, 300_000), vec![0; 300_000]);
        run(fabric, 2, tiny(true), |_, messenger| {
            for scattered in [FIRST, SECOND] {
                let bytes = if messenger.rank() == FIRST { &data } else { &zeros };
                let buffer = if messenger.rank() == scattered { pieces(bytes)? } else { Buffer::from_slice(bytes)? };
                let request = match messenger.rank() {
                    FIRST => messenger.start_send(buffer, SECOND, Tag(0))?,
                    _ => messenger.start_receive(buffer, FIRST, Tag(0))?,
                };
                assert!(request.wait()?.1.to_vec::<u8>() == data);
            }
            Ok(())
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
