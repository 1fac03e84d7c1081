//! Mistakes are refused by name, and leave the interface usable.

use portcullis::ErrorKind::{InUse, InvalidArgument, LimitReached, StaleHandle};
use portcullis::portals::*;
use portcullis::{Buffer, Rank, Result};

use crate::harness::{Bench, SIZES, assert_refused};
use crate::matching::put_here;

fn assert_usable(bench: &Bench) -> Result<()> {
    bench.interface.append(bench.portal, MatchEntry::new(&Buffer::zeroed(2)?).matching(77, 0))?;
    assert_eq!(put_here(bench, 77, 0, b"ok").length, 2);
    Ok(())
}

on_every_fabric! {
    fn a_wrong_target_range_or_arithmetic_is_refused_at_the_call(fabric) {
        fabric.run(1, |job| {
            let bench = Bench::new(job)?;
            let (interface, source) = (&bench.interface, bench.bind(&Buffer::zeroed(16)?)?);
            let to = |target: Address| Transfer::new(source, 16, target, bench.portal);
            let good = to(Rank(0).into());
            assert_refused(interface.put(&to(Rank(1).into())), InvalidArgument, "rank 1 is unknown: the ranks are 0 to 0");
            assert_refused(interface.put(&to(job.node().id().into())), InvalidArgument, "names its peers by ranks");
            assert_refused(interface.get(&good.offsets(1, 0)), InvalidArgument, "16 bytes at offset 1 are out of bounds");
            assert_refused(interface.put(&good.offsets(usize::MAX, 0)), InvalidArgument, "out of bounds");
            assert_refused(interface.atomic(&good, Operation::BitwiseOr, Datatype::F64), InvalidArgument, "not defined");
            assert_refused(interface.atomic(&good, Operation::Swap, Datatype::U64), InvalidArgument, "must fetch");
            let swap = Fetch::new(Operation::CompareSwap, Datatype::U64, source, 0);
            assert_refused(interface.fetch(&good, &swap), InvalidArgument, "one element");
            assert_refused(interface.append(Portal(9), MatchEntry::default()), InvalidArgument, "portal 9 is not open");
            assert_refused(interface.open_portal(Some(bench.portal), None, PortalOptions::empty()), InUse, "already open");
            assert_usable(&bench)
        });
    }

    fn a_stale_handle_is_refused_however_often_its_place_is_reused(fabric) {
        fabric.run(1, |job| {
            let bench = Bench::new(job)?;
            let interface = &bench.interface;
            let (counter, queue, source) = (interface.create_counter()?, interface.create_event_queue(1)?, bench.bind(&Buffer::empty())?);
            let entry = interface.append(bench.portal, MatchEntry::new(&Buffer::empty()))?;
            interface.free_counter(counter)?;
            interface.free_event_queue(queue)?;
            interface.release(source)?;
            interface.unlink(entry)?;
            for _ in 0..300 {
                let successor = interface.append(bench.portal, MatchEntry::new(&Buffer::empty()))?;
                assert_refused(interface.unlink(entry), StaleHandle, "the entry");
                interface.unlink(successor)?;
            }
            assert_refused(interface.wait_counter(counter, 1, None), StaleHandle, "the counter");
            assert_refused(interface.wait_event(queue, None), StaleHandle, "the event queue");
            assert_refused(interface.put(&Transfer::new(source, 0, Rank(0), bench.portal)), StaleHandle, "the memory descriptor");
            let foreign = job.node().interface(InterfaceKind::ListPhysical, Limits::default())?;
            assert_refused(interface.count(foreign.create_counter()?), StaleHandle, "not this interface's");
            assert_usable(&bench)
        });
    }

    fn an_operation_that_finds_nothing_fails_with_an_event(fabric) {
        fabric.run(1, |job| {
            let bench = Bench::new(job)?;
            for size in SIZES {
                assert_eq!(put_here(&bench, 0, 0, &vec![1; size]).failure, Some(Failure::Dropped));
                bench.interface.get(&Transfer::new(bench.bind(&Buffer::zeroed(size)?)?, size, Rank(0), Portal(40)))?;
                let reply = bench.outgoing(EventKind::Reply);
                assert_eq!((reply.failure, reply.length), (Some(Failure::Dropped), 0));
            }
            assert_eq!(bench.interface.refusals().dropped, 2 * SIZES.len() as u64);
            assert_usable(&bench)
        });
    }

    fn a_put_to_an_interface_that_is_not_open_is_dropped(fabric) {
        fabric.run(2, |job| {
            for size in SIZES.into_iter().filter(|_| job.rank() == Rank(0)) {
                let bench = Bench::new(job)?;
                bench.interface.put(&Transfer::new(bench.bind(&Buffer::zeroed(size)?)?, size, Rank(1), bench.portal).ack(Ack::Full))?;
                assert_eq!(bench.outgoing(EventKind::Ack).failure, Some(Failure::Dropped));
            }
            Ok(())
        });
    }

    fn one_past_a_limit_is_refused_by_the_limits_name(fabric) {
        fabric.run(1, |job| {
            let mut limits = Limits::default();
            (limits.entries, limits.counters, limits.triggers, limits.descriptors) = (1, 1, 1, 1);
            let interface = job.node().interface(InterfaceKind::MatchingPhysical, limits)?;
            assert_eq!(interface.limits(), limits);
            let (portal, counter) = (interface.open_portal(None, None, PortalOptions::empty())?, interface.create_counter()?);
            let append = || interface.append(portal, MatchEntry::default());
            let trigger = || interface.trigger(counter, 1, Action::SetCount(counter, Count::default()));
            let (entry, _, ()) = (append()?, interface.bind(MemoryDescriptor::default())?, trigger()?);
            assert_refused(append(), LimitReached, "`entries`");
            assert_refused(trigger(), LimitReached, "`triggers`");
            assert_refused(interface.create_counter(), LimitReached, "`counters`");
            assert_refused(interface.bind(MemoryDescriptor::default()), LimitReached, "`descriptors`");
            interface.unlink(entry)?;
            append().map(drop)
        });
    }
}
