//! Counters, acks and triggered operations.

use std::time::Duration;

use portcullis::portals::*;
use portcullis::{Buffer, ErrorKind, Rank};

use crate::harness::{Bench, TIMEOUT};

const ONE: Count = Count::successes(1);

on_every_fabric! {
    fn triggers_fire_in_threshold_order_and_equals_in_the_order_they_were_set(fabric) {
        fabric.run(1, |job| {
            let (bench, nothing) = (Bench::new(job)?, Buffer::empty());
            bench.interface.append(bench.portal, MatchEntry::new(&nothing))?;
            let (counter, put) = (bench.interface.create_counter()?, Transfer::new(bench.bind(&nothing)?, 0, Rank(0), bench.portal));
            for (number, threshold) in (0..).zip([3, 1, 3, 2, 0, 1, 9]) {
                bench.interface.trigger(counter, threshold, Action::Put(put.header_data(number)))?;
            }
            assert_eq!(bench.incoming(EventKind::Put).header_data, 4);
            // Failures count towards a threshold too.
            bench.interface.increment(counter, Count { success: 2, failure: 1 })?;
            assert_eq!([(); 5].map(|()| bench.incoming(EventKind::Put).header_data), [1, 5, 3, 0, 2]);
            bench.assert_nothing_incoming();
            Ok(())
        });
    }

    fn a_trigger_reads_its_buffer_when_it_fires(fabric) {
        fabric.run(2, |job| {
            let (bench, word, shelf) = (Bench::new(job)?, Buffer::zeroed(8)?, Buffer::from_slice(&[41_u64, 0])?);
            bench.interface.append(bench.portal, MatchEntry::new(&shelf).with(EntryOptions::GET))?;
            job.barrier()?;
            if job.rank() == Rank(1) {
                bench.incoming(EventKind::Get);
                bench.incoming(EventKind::Put);
                assert_eq!(shelf.to_vec::<u64>(), [41, 41]);
                return Ok(());
            }
            let (go, fetched) = (bench.interface.create_counter()?, bench.interface.create_counter()?);
            let transfer = Transfer::new(bench.interface.bind(MemoryDescriptor::new(&word).counting(fetched))?, 8, Rank(1), bench.portal);
            bench.interface.trigger(fetched, 1, Action::Put(transfer.offsets(0, 8).ack(Ack::Counting)))?;
            bench.interface.trigger(go, 5, Action::Get(transfer))?;
            assert_eq!(bench.interface.release(transfer.descriptor).unwrap_err().kind(), ErrorKind::InUse);
            bench.interface.set_count(go, Count::successes(5))?;
            bench.interface.wait_counter(fetched, 2, TIMEOUT)?;
            bench.interface.release(transfer.descriptor)
        });
    }

    fn a_long_chain_of_counter_triggers_needs_no_stack(fabric) {
        fabric.run(1, |job| {
            let interface = job.interface()?;
            let (chain, end) = (interface.create_counter()?, interface.create_counter()?);
            (1..50_000).try_for_each(|threshold| interface.trigger(chain, threshold, Action::Increment(chain, ONE)))?;
            interface.trigger(chain, 50_000, Action::SetCount(end, Count { success: 7, failure: 8 }))?;
            interface.increment(chain, ONE)?;
            assert_eq!(interface.count(end)?, Count { success: 7, failure: 8 });
            Ok(())
        });
    }

    fn cancelled_triggers_never_fire_and_free_what_they_held(fabric) {
        fabric.run(1, |job| {
            let (bench, nothing) = (Bench::new(job)?, Buffer::empty());
            let (interface, source) = (&bench.interface, bench.bind(&nothing)?);
            let [cancelled, freed, effect] = [(); 3].map(|()| interface.create_counter().unwrap());
            for counter in [cancelled, freed] {
                interface.trigger(counter, 1, Action::Put(Transfer::new(source, 0, Rank(0), bench.portal)))?;
                interface.trigger(counter, 1, Action::Increment(effect, ONE))?;
                interface.trigger_append(counter, 1, bench.portal, MatchEntry::new(&nothing))?;
            }
            interface.cancel_triggers(cancelled)?;
            interface.free_counter(freed)?;
            interface.increment(cancelled, ONE)?;
            assert_eq!(interface.count(effect)?, Count::default());
            interface.release(source)?;
            interface.close_portal(bench.portal)
        });
    }

    fn a_trigger_can_append_and_unlink(fabric) {
        fabric.run(1, |job| {
            let bench = Bench::new(job)?;
            let counter = bench.interface.create_counter()?;
            let entry = bench.interface.trigger_append(counter, 1, bench.portal, MatchEntry::new(&Buffer::empty()))?;
            bench.interface.trigger(counter, 2, Action::Unlink(entry))?;
            for expected in [Some(Failure::Dropped), None, Some(Failure::Dropped)] {
                assert_eq!(crate::matching::put_here(&bench, 0, 0, &[]).failure, expected);
                bench.interface.increment(counter, ONE)?;
            }
            Ok(())
        });
    }

    fn each_kind_of_ack_counts_what_it_should(fabric) {
        fabric.run(1, |job| {
            let (bench, buffer) = (Bench::new(job)?, Buffer::zeroed(8)?);
            bench.interface.append(bench.portal, MatchEntry::new(&Buffer::zeroed(5)?))?;
            let failed = Count { success: 0, failure: 1 };
            for (ack, bits, expected) in [
                (Ack::Counting, 0, Count::successes(5)),
                (Ack::Counting, 1, failed),
                (Ack::Completed, 0, ONE),
                (Ack::Completed, 1, ONE),
            ] {
                let counter = bench.interface.create_counter()?;
                let options = DescriptorOptions::COUNT_BYTES | DescriptorOptions::NO_SEND_EVENTS;
                let source = bench.interface.bind(MemoryDescriptor::new(&buffer).reporting_to(bench.outgoing).counting(counter).with(options))?;
                bench.interface.put(&Transfer::new(source, 8, Rank(0), bench.portal).matching(bits).ack(ack))?;
                assert_eq!(bench.interface.poll_counters(&[(counter, 1)], TIMEOUT)?, Some((0, expected)), "{ack:?}");
            }
            assert_eq!(bench.interface.poll_events(&[bench.outgoing], Duration::ZERO)?, None);
            Ok(())
        });
    }

    fn a_poll_says_which_of_several_is_ready_or_that_time_is_up(fabric) {
        fabric.run(1, |job| {
            let (bench, moment) = (Bench::new(job)?, Duration::from_millis(5));
            let counters = [(); 2].map(|()| (bench.interface.create_counter().unwrap(), 1));
            assert_eq!(bench.interface.poll_counters(&counters, moment)?, None);
            assert_eq!(bench.interface.wait_event(bench.incoming, moment).unwrap_err().kind(), ErrorKind::TimedOut);
            bench.interface.increment(counters[1].0, ONE)?;
            assert_eq!(bench.interface.poll_counters(&counters, None)?, Some((1, ONE)));
            bench.interface.put(&Transfer::new(bench.bind(&Buffer::empty())?, 0, Rank(0), bench.portal))?;
            assert_eq!(bench.interface.poll_events(&[bench.incoming, bench.outgoing], TIMEOUT)?.unwrap().0, 1);
            Ok(())
        });
    }
}

#[test]
fn a_million_entries_and_a_million_triggers_fit_the_default_limits() {
    crate::harness::Fabric::SharedMemory.run(1, |job| {
        const MILLION: u64 = 1_000_000;
        let (interface, nothing) = (job.interface()?, Buffer::empty());
        let portal = interface.open_portal(None, None, PortalOptions::empty())?;
        let (go, arrived) = (interface.create_counter()?, interface.create_counter()?);
        let put = Transfer::new(interface.bind(MemoryDescriptor::new(&nothing))?, 0, Rank(0), portal);
        // The puts come in the reverse order, so that a scan would take hours.
        for number in 1..=MILLION {
            let entry = MatchEntry::new(&nothing).matching(number, 1 << 63).with(EntryOptions::USE_ONCE);
            interface.append(portal, entry.counting(arrived))?;
            interface.trigger(go, number, Action::Put(put.matching(MILLION + 1 - number)))?;
        }
        interface.set_count(go, Count::successes(MILLION))?;
        assert_eq!(interface.wait_counter(arrived, MILLION, TIMEOUT)?, Count::successes(MILLION));
        interface.close_portal(portal)
    });
}
