//! A wait that nobody can satisfy any more fails, and one that somebody can does not.

use std::time::Duration;

use portcullis::message::{ANY_SOURCE, Messenger, Tag};
use portcullis::portals::{Count, Counter, Interface, MatchEntry, MemoryDescriptor, PortalOptions, Transfer};
use portcullis::{Buffer, ErrorKind, Job, Rank, Result};

use crate::harness::{Bench, TIMEOUT, assert_refused, block_on, compute};

/// Longer than a wait lingers before it is looked into twice.
const LONG: Duration = Duration::from_millis(1600);

/// A counter of the puts to portal 0, from `source` if there is one.
fn counting(job: &Job, source: Option<Rank>) -> Result<(Interface, Counter)> {
    let interface = job.interface()?;
    let (portal, counter) =
        (interface.open_portal(None, None, PortalOptions::empty())?, interface.create_counter()?);
    let entry = MatchEntry::new(&Buffer::empty()).counting(counter);
    interface.append(portal, if let Some(source) = source { entry.source(source) } else { entry })?;
    job.barrier().map(|()| (interface, counter))
}

on_every_fabric! {
    fn a_counted_failure_is_the_error_of_a_wait_and_the_value_of_a_poll(fabric) {
        fabric.run(2, |job| {
            let interface = job.interface()?;
            let (portal, done) = (interface.open_portal(None, None, PortalOptions::empty())?, interface.create_counter()?);
            job.barrier()?;
            let descriptor = interface.bind(MemoryDescriptor::new(&Buffer::zeroed(8)?).counting(done))?;
            interface.get(&Transfer::new(descriptor, 8, Rank(1 - job.rank().0), portal))?;
            assert_refused(interface.wait_counter(done, 1, None), ErrorKind::OperationFailed, "fail");
            assert_refused(block_on(interface.wait_counter_async(done, 1)), ErrorKind::OperationFailed, "fail");
            assert_eq!(interface.poll_counters(&[(done, 1)], None)?, Some((0, Count { success: 0, failure: 1 })));
            job.barrier()
        });
    }

    #[alone]
    fn waits_for_counts_events_and_broadcasts_fail_once_every_other_rank_has_left(fabric) {
        fabric.run_with(12, &fabric.settings(), |job| {
            let ((interface, counter), bench) = (counting(job, None)?, Bench::new(job)?);
            if job.rank() == Rank(10) {
                let outcomes = [
                    job.start_receive_broadcast(1).wait().map(drop),
                    block_on(job.start_receive_broadcast(1)).map(drop),
                    interface.wait_counter(counter, 1, None).map(drop),
                    interface.wait_event(bench.incoming, None).map(drop),
                    block_on(interface.wait_counter_async(counter, 1)).map(drop),
                    block_on(interface.wait_event_async(bench.incoming)).map(drop),
                ];
                outcomes.into_iter().for_each(|it| assert_refused(it, ErrorKind::PeerFailed, "no rank is left"));
                assert_eq!(job.start_receive_broadcast(1).test()?, None);
            }
            Ok(())
        });
    }

    #[alone]
    fn a_count_fails_once_the_one_source_of_its_entry_has_left(fabric) {
        fabric.run_with(3, &fabric.settings(), |job| {
            let ((interface, counter), messenger) = (counting(job, Some(Rank(2)))?, Messenger::new(job)?);
            match job.rank().0 {
                0 => {
                    assert_refused(interface.wait_counter(counter, 1, None), ErrorKind::PeerFailed, "rank 2");
                    messenger.send::<u8>(&[], Rank(1), Tag(0))
                }
                1 => messenger.receive::<u8>(&mut [], Rank(0), Tag(0)).map(drop),
                _ => Ok(()),
            }
        });
    }

    #[alone]
    #[not_simulated]
    fn a_rank_that_is_left_alone_still_waits_for_its_own_threads(fabric) {
        fabric.run_with(2, &fabric.settings(), |job| {
            let (interface, counter) = counting(job, None)?;
            if job.rank() == Rank(1) {
                return Ok(());
            }
            std::thread::scope(|scope| {
                let count = scope.spawn(|| interface.wait_counter(counter, 1, None));
                let broadcast = scope.spawn(|| job.start_receive_broadcast(1).wait());
                compute(LONG);
                interface.increment(counter, Count::successes(1))?;
                job.start_tagged_broadcast(1, b"late")?.wait()?;
                assert_eq!((count.join().unwrap()?.success, &*broadcast.join().unwrap()?.payload), (1, &b"late"[..]));
                Ok(())
            })
        });
    }

    fn an_idle_wildcard_connects_to_one_rank(fabric) {
        fabric.run(12, |job| {
            let (messenger, last) = (Messenger::new(job)?, Rank(11));
            let connections = || job.processes().iter().filter(|&&it| job.node().fabric_towards(it).is_some()).count();
            if job.rank() == Rank(0) {
                compute(LONG / 2);
                messenger.send::<u8>(&[], last, Tag(0))?;
            } else if job.rank() == last {
                let before = connections();
                messenger.receive_timeout::<u8>(&mut [], ANY_SOURCE, Tag(0), TIMEOUT)?;
                assert!(connections() <= before + 1, "{before} became {}", connections());
            }
            Ok(())
        });
    }
}
