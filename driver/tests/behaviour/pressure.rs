//! Full queues: order, back-pressure and flow control.

use std::time::Duration;

use portcullis::portals::*;
use portcullis::{Buffer, Job, Rank, Result};

use crate::harness::{Bench, TIMEOUT, pattern};
use crate::matching::put_here;

/// Floods a portal with flow control that `prepare` has given room for three puts.
fn overrun(job: &Job, limits: Limits, capacity: usize, prepare: impl Fn(&Bench) -> Result<()>) -> Result<()> {
    let interface = job.node().interface(InterfaceKind::MatchingLogical, limits)?;
    interface.set_map(job.processes())?;
    let bench = Bench::on(interface, PortalOptions::FLOW_CONTROL, capacity)?;
    prepare(&bench)?;
    let put =
        Transfer::new(bench.bind(&Buffer::zeroed(40_000)?)?, 40_000, Rank(0), bench.portal).ack(Ack::Full);
    (0..8).try_for_each(|number| bench.interface.put(&put.context(number)))?;
    let mut acks = [(); 8].map(|()| bench.outgoing(EventKind::Ack)).map(|ack| (ack.context, ack.failure));
    acks.sort_by_key(|ack| ack.0);
    assert_eq!(
        acks,
        std::array::from_fn(|number| (number as u64, (number >= 3).then_some(Failure::PortalDisabled)))
    );

    for kind in [EventKind::Put, EventKind::Put, EventKind::Put, EventKind::PortalDisabled] {
        assert!(!bench.incoming(kind).lost_earlier);
    }
    bench.assert_nothing_incoming();
    bench.interface.append(bench.portal, MatchEntry::new(&Buffer::empty()).matching(1, 0))?;
    assert_eq!(put_here(&bench, 1, 0, &[]).failure, Some(Failure::PortalDisabled));
    bench.interface.enable_portal(bench.portal)?;
    assert_eq!(put_here(&bench, 1, 0, &[]).failure, None);
    Ok(())
}

fn append(bench: &Bench, shape: impl Fn(MatchEntry) -> MatchEntry) -> Result<()> {
    let entry = MatchEntry::new(&Buffer::zeroed(40_000)?).with(EntryOptions::NO_UNLINK_EVENTS);
    bench.interface.append(bench.portal, shape(entry)).map(drop)
}

on_every_fabric! {
    fn a_portal_that_runs_out_of_entries_disables_itself(fabric) {
        let three = |bench: &Bench| (0..3).try_for_each(|_| append(bench, |entry| entry.with(EntryOptions::USE_ONCE)));
        fabric.run(1, |job| overrun(job, Limits::default(), 100, three));
    }

    fn a_portal_that_runs_out_of_headers_disables_itself(fabric) {
        let mut limits = Limits::default();
        limits.unexpected_headers = 3;
        fabric.run(1, |job| overrun(job, limits, 100, |bench| append(bench, MatchEntry::overflow)));
    }

    fn a_portal_that_runs_out_of_event_space_disables_itself(fabric) {
        fabric.run(1, |job| overrun(job, Limits::default(), 3, |bench| append(bench, |entry| entry)));
    }

    fn without_flow_control_a_full_queue_loses_its_oldest_events_and_says_so(fabric) {
        fabric.run(1, |job| {
            let bench = Bench::on(job.interface()?, PortalOptions::empty(), 2)?;
            bench.interface.append(bench.portal, MatchEntry::new(&Buffer::empty()).matching(0, u64::MAX))?;
            (0..5).for_each(|bits| assert_eq!(put_here(&bench, bits, 0, &[]).failure, None));
            let kept = [(); 2].map(|()| bench.incoming(EventKind::Put)).map(|event| (event.match_bits, event.lost_earlier));
            assert_eq!(kept, [(3, true), (4, false)]);
            Ok(())
        });
    }

    fn nine_ranks_finish_an_all_to_all_that_overfills_every_queue(fabric) {
        // Each pair moves more than a ring holds, and more packets than a window, in each direction at once.
        const ROUNDS: usize = 12;
        const PIECE: usize = 8000;
        fabric.run(9, |job| {
            let (interface, (us, size)) = (job.interface()?, (job.rank().0 as usize, ROUNDS * PIECE));
            let portal = interface.open_portal(None, None, PortalOptions::empty())?;
            let (ours, pushed, pulled) = (Buffer::from_slice(&pattern(us, size))?, Buffer::zeroed(9 * size)?, Buffer::zeroed(9 * size)?);
            let done = interface.create_counter()?;
            interface.append(portal, MatchEntry::new(&pushed))?;
            interface.append(portal, MatchEntry::new(&ours).matching(1, 0).with(EntryOptions::GET))?;
            let [source, basket] = [&ours, &pulled].map(|buffer| interface.bind(MemoryDescriptor::new(buffer).counting(done)).unwrap());
            job.barrier()?;
            for (offset, peer) in (0..size).step_by(PIECE).flat_map(|offset| (0..9).map(move |peer| (offset, peer))) {
                let transfer = |descriptor| Transfer::new(descriptor, PIECE, Rank(peer as u32), portal);
                interface.put(&transfer(source).offsets(offset, us * size + offset).ack(Ack::Counting))?;
                interface.get(&transfer(basket).offsets(peer * size + offset, offset).matching(1))?;
            }
            assert_eq!(interface.wait_counter(done, 18 * ROUNDS as u64, 3 * TIMEOUT)?.failure, 0);
            job.barrier()?;
            let everyones: Vec<u8> = (0..9).flat_map(|rank| pattern(rank, size)).collect();
            assert!(pushed.to_vec::<u8>() == everyones && pulled.to_vec::<u8>() == everyones);
            Ok(())
        });
    }

    fn a_flood_of_every_size_is_matched_in_order(fabric) {
        const COUNT: u64 = 6000;
        fabric.run(2, |job| {
            let bench = Bench::new(job)?;
            let overflow = MatchEntry::new(&Buffer::zeroed(70_000)?).overflow();
            let arrived = bench.interface.create_counter()?;
            bench.interface.append(bench.portal, overflow.counting(arrived).with(EntryOptions::NO_OPERATION_EVENTS))?;
            let mut put = Transfer::new(bench.bind(&Buffer::zeroed(70_000)?)?, 0, Rank(1 - job.rank().0), bench.portal);
            job.barrier()?;
            for number in 0..COUNT {
                put.length = [70_000, 9000, 300].get(number as usize % 500).copied().unwrap_or(8);
                bench.interface.put(&put.header_data(number))?;
            }
            bench.interface.wait_counter(arrived, COUNT, TIMEOUT)?;
            bench.interface.append(bench.portal, MatchEntry::new(&Buffer::empty()))?;
            (0..COUNT).for_each(|number| assert_eq!(bench.incoming(EventKind::PutOverflow).header_data, number));
            Ok(())
        });
    }

    fn a_get_sees_the_value_from_before_a_later_put(fabric) {
        fabric.run(2, |job| {
            // So many replies that some must wait for room, while the put behind them lands.
            const GETS: usize = 40;
            let bench = Bench::new(job)?;
            let size = bench.interface.limits().ordered_read_size;
            bench.interface.append(bench.portal, MatchEntry::new(&Buffer::from_slice(&pattern(1, size))?).with(EntryOptions::GET))?;
            job.barrier()?;
            let (basket, other) = (Buffer::zeroed(GETS * size)?, Rank(1 - job.rank().0));
            let get = Transfer::new(bench.bind(&basket)?, size, other, bench.portal);
            (0..GETS).try_for_each(|index| bench.interface.get(&get.offsets(index * size, 0)))?;
            bench.interface.put(&Transfer::new(bench.bind(&Buffer::zeroed(size)?)?, size, other, bench.portal))?;
            (0..GETS).for_each(|_| assert_eq!(bench.outgoing(EventKind::Reply).failure, None));
            assert!(basket.to_vec::<u8>() == pattern(1, size).repeat(GETS));
            job.barrier()
        });
    }

    fn a_volatile_buffer_may_be_reused_at_once_even_behind_a_backlog(fabric) {
        fabric.run(1, |job| {
            let (bench, word, inbox) = (Bench::new(job)?, Buffer::zeroed(8)?, Buffer::zeroed(8 * 3000)?);
            let arrived = bench.interface.create_counter()?;
            bench.interface.append(bench.portal, MatchEntry::new(&inbox).managed(0).counting(arrived))?;
            let source = bench.interface.bind(MemoryDescriptor::new(&word).with(DescriptorOptions::VOLATILE))?;
            let bundle = bench.interface.bundle();
            for value in 0..3000_u64 {
                word.set(0, value)?;
                bench.interface.put(&Transfer::new(source, 8, Rank(0), bench.portal))?;
            }
            drop(bundle);
            bench.interface.wait_counter(arrived, 3000, TIMEOUT)?;
            assert!(inbox.to_vec::<u64>().into_iter().eq(0..3000));
            Ok(())
        });
    }

    fn buffers_that_are_dropped_in_flight_outlive_their_transfers(fabric) {
        const SIZE: usize = 1 << 20;
        fabric.run_with(2, &fabric.settings(), |job| {
            let (bench, inbox) = (Bench::new(job)?, Buffer::zeroed(SIZE)?);
            bench.interface.append(bench.portal, MatchEntry::new(&inbox))?;
            bench.interface.append(bench.portal, MatchEntry::new(&Buffer::zeroed(SIZE)?).matching(1, 0).with(EntryOptions::GET))?;
            job.barrier()?;
            if job.rank() == Rank(0) {
                // Buffers of this size are unmapped when freed, so a late access would be fatal. This
                // rank drops them, its interface and its node, and waits for nothing.
                let transfer = |buffer: Buffer| Transfer::new(bench.bind(&buffer).unwrap(), SIZE, Rank(1), bench.portal);
                bench.interface.get(&transfer(Buffer::zeroed(SIZE)?).matching(1))?;
                return bench.interface.put(&transfer(Buffer::from_slice(&pattern(8, SIZE))?));
            }
            let next = || bench.interface.wait_event(bench.incoming, TIMEOUT).unwrap();
            let put = std::iter::repeat_with(next).find(|event| event.kind == EventKind::Put).unwrap();
            assert!(put.failure.is_none() && inbox.to_vec::<u8>() == pattern(8, SIZE));
            Ok(())
        });
    }

    fn a_portal_that_is_disabled_by_hand_refuses_without_an_event(fabric) {
        fabric.run(1, |job| {
            let bench = Bench::new(job)?;
            bench.interface.append(bench.portal, MatchEntry::new(&Buffer::empty()))?;
            bench.interface.disable_portal(bench.portal)?;
            assert_eq!(put_here(&bench, 0, 0, &[]).failure, Some(Failure::PortalDisabled));
            assert_eq!(bench.interface.poll_events(&[bench.incoming], Duration::ZERO)?, None);
            Ok(())
        });
    }
}
