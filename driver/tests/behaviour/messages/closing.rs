//! Closing waits for what can still be delivered, and reports what cannot.

use std::time::Duration;

use portcullis::message::{ANY_SOURCE, Messenger, Tag};
use portcullis::portals::{MemoryDescriptor, Portal, Transfer};
use portcullis::{Buffer, ErrorKind, Job, Rank, Result};

use super::{FIRST, SECOND};
use crate::harness::{Fabric, TIMEOUT, assert_refused, compute, pattern};

const SHORT_TIMEOUT: Duration = Duration::from_secs(1);

fn run_impatiently(fabric: Fabric, ranks: u32, body: impl Fn(&Job, &Messenger) -> Result<()> + Sync) {
    let mut settings = fabric.settings();
    settings.timeout = SHORT_TIMEOUT;
    fabric.run_with(ranks, &settings, |job| body(job, &Messenger::new(job)?));
}

fn drop_a_long_send(messenger: &Messenger, target: Rank) -> Result<()> {
    messenger.start_send(pattern(1, 100_000), target, Tag(7)).map(drop)
}

on_every_fabric! {
    fn closing_waits_for_a_receiver_that_is_slower_than_the_time_out(fabric) {
        run_impatiently(fabric, 2, |job, messenger| {
            for _ in 0..3 {
                if job.rank() == FIRST {
                    drop_a_long_send(messenger, SECOND)?;
                } else {
                    compute(SHORT_TIMEOUT * 3 / 4);
                    assert!(messenger.receive_vec::<u8>(FIRST, Tag(7))?.1 == pattern(1, 100_000));
                }
            }
            job.close()
        });
    }

    fn ranks_that_close_with_messages_to_each_other_both_get_an_error(fabric) {
        run_impatiently(fabric, 2, |job, messenger| {
            let other = Rank(1 - job.rank().0);
            drop_a_long_send(messenger, other)?;
            messenger.probe(other, Tag(7), TIMEOUT)?;
            job.barrier()?;
            let error = job.close().unwrap_err().to_string();
            assert!(error.contains("2 messages were not delivered") && error.contains("closed without receiving"), "{error}");
            Ok(())
        });
    }

    fn a_dropped_messenger_fails_the_sends_that_it_has_not_received(fabric) {
        fabric.run_with(2, &fabric.settings(), |job| {
            let messenger = Messenger::new(job)?;
            if job.rank() == SECOND {
                messenger.probe(FIRST, Tag(0), TIMEOUT)?;
                drop(messenger);
                job.barrier()?;
                assert_refused(job.close(), ErrorKind::Closed, "3 messages were not delivered");
                return Ok(());
            }
            let refusal = "rank 1 closed without receiving";
            assert_refused(messenger.send(&pattern(1, 100_000), SECOND, Tag(0)), ErrorKind::PeerFailed, refusal);
            messenger.send(&[1_u8], SECOND, Tag(1))?;
            assert_refused(messenger.send_synchronous(&[1_u8], SECOND, Tag(2)), ErrorKind::PeerFailed, refusal);
            job.barrier()?;
            job.close()
        });
    }

    fn receives_from_a_rank_that_is_closing_fail_while_its_last_message_waits(fabric) {
        run_impatiently(fabric, 3, |job, messenger| {
            match job.rank() {
                FIRST => drop_a_long_send(messenger, SECOND)?,
                SECOND => {
                    messenger.receive::<u8>(&mut [], Rank(2), Tag(0))?;
                    assert_refused(messenger.receive::<u8>(&mut [], ANY_SOURCE, Tag(0)), ErrorKind::PeerFailed, "no rank is left");
                    assert!(messenger.receive_vec::<u8>(FIRST, Tag(7))?.1 == pattern(1, 100_000));
                }
                _ => {
                    assert_refused(messenger.receive::<u8>(&mut [], FIRST, Tag(0)), ErrorKind::PeerFailed, "is closing");
                    messenger.send::<u8>(&[], SECOND, Tag(0))?;
                }
            }
            job.close()
        });
    }

    #[alone]
    fn closing_gives_up_on_a_receiver_that_can_only_be_woken_by_it(fabric) {
        run_impatiently(fabric, 2, |job, messenger| {
            if job.rank() == FIRST {
                drop_a_long_send(messenger, SECOND)?;
                assert_refused(job.close(), ErrorKind::PeerFailed, "a message was not delivered");
            } else {
                let interface = job.interface()?;
                let never = interface.wait_counter(interface.create_counter()?, 1, None);
                assert_refused(never, ErrorKind::PeerFailed, "no rank is left");
                assert_refused(job.close(), ErrorKind::Closed, "without receiving it from rank 0, with tag 7");
            }
            Ok(())
        });
    }

    fn calls_fail_after_closing_and_closing_again_does_nothing(fabric) {
        run_impatiently(fabric, 2, |job, messenger| {
            let (other, interface) = (Rank(1 - job.rank().0), job.interface()?);
            let put = Transfer::new(interface.bind(MemoryDescriptor::new(&Buffer::empty()))?, 0, other, Portal(0));
            let (posted, counter) = (messenger.start_receive(vec![0_u8], job.rank(), Tag(0))?, interface.create_counter()?);
            job.close()?;
            let outcomes = [
                posted.wait().map(drop),
                messenger.send(&[0_u8], other, Tag(0)),
                messenger.receive(&mut [0_u8], ANY_SOURCE, Tag(0)).map(drop),
                interface.put(&put),
                interface.wait_counter(counter, 1, None).map(drop),
                job.interface().map(drop),
            ];
            outcomes.into_iter().for_each(|outcome| assert_refused(outcome, ErrorKind::Closed, "has been closed"));
            assert!(job.barrier().is_err());
            job.close()
        });
    }
}
