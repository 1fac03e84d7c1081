//! Atomics across the fabric. Their arithmetic has a model test of its own.

use portcullis::portals::*;
use portcullis::{Buffer, Rank};

use crate::harness::{Bench, TIMEOUT};

on_every_fabric! {
    fn concurrent_fetch_adds_each_see_a_different_value(fabric) {
        let seen = fabric.run(4, |job| {
            let (bench, word, old) = (Bench::new(job)?, Buffer::zeroed(8)?, Buffer::zeroed(8 * 50)?);
            bench.interface.append(bench.portal, MatchEntry::new(&word).with(EntryOptions::GET))?;
            let done = bench.interface.create_counter()?;
            let into = bench.interface.bind(MemoryDescriptor::new(&old).counting(done))?;
            let add = Transfer::new(bench.bind(&Buffer::from_slice(&[1_u64])?)?, 8, Rank(0), bench.portal);
            job.barrier()?;
            (0..50).try_for_each(|index| bench.interface.fetch(&add, &Fetch::new(Operation::Sum, Datatype::U64, into, index * 8)))?;
            bench.interface.wait_counter(done, 50, TIMEOUT)?;
            job.barrier().map(|()| old.to_vec::<u64>())
        });
        let mut seen = seen.concat();
        seen.sort_unstable();
        assert!(seen.into_iter().eq(0..200));
    }

    fn vectors_of_any_length_are_combined_in_order_and_in_gathered_entries(fabric) {
        fabric.run(1, |job| {
            let bench = Bench::new(job)?;
            for count in [0, 1, 2048, 2049, bench.interface.limits().fetch_size / 4] {
                let (whole, length) = (Buffer::from_slice(&(0..count as i32).collect::<Vec<_>>())?, count * 4);
                // The seam lies inside an element.
                let target = Buffer::gather([whole.slice(0, length.min(6))?, whole.slice(length.min(6), length.saturating_sub(6))?])?;
                let entry = bench.interface.append(bench.portal, MatchEntry::new(&target).with(EntryOptions::GET))?;
                let threes = Transfer::new(bench.bind(&Buffer::from_slice(&vec![-3_i32; count])?)?, length, Rank(0), bench.portal);
                let old = Buffer::zeroed(length)?;
                bench.interface.atomic(&threes, Operation::Sum, Datatype::I32)?;
                bench.interface.fetch(&threes, &Fetch::new(Operation::Product, Datatype::I32, bench.bind(&old)?, 0))?;
                assert_eq!(bench.outgoing(EventKind::Reply).length, length);
                assert_eq!(bench.incoming(EventKind::Atomic).arithmetic, Some((Operation::Sum, Datatype::I32)));
                bench.incoming(EventKind::Fetch);
                assert!(old.to_vec::<i32>().into_iter().eq((0..count as i32).map(|value| value - 3)));
                assert!(whole.to_vec::<i32>().into_iter().eq((0..count as i32).map(|value| (value - 3) * -3)));
                bench.interface.unlink(entry)?;
            }
            Ok(())
        });
    }

    fn a_compare_and_swap_swaps_only_if_its_operand_matches(fabric) {
        fabric.run(1, |job| {
            let (bench, word, old) = (Bench::new(job)?, Buffer::from_slice(&[5_u64])?, Buffer::zeroed(8)?);
            bench.interface.append(bench.portal, MatchEntry::new(&word).with(EntryOptions::GET))?;
            let nine = Transfer::new(bench.bind(&Buffer::from_slice(&[9_u64])?)?, 8, Rank(0), bench.portal);
            let (swap, now) = (Fetch::new(Operation::CompareSwap, Datatype::U64, bench.bind(&old)?, 0), bench.interface.create_counter()?);
            for (operand, after) in [(4_u64, 5_u64), (5, 9)] {
                bench.interface.trigger(now, 0, Action::Fetch(nine, swap.operand(operand)))?;
                bench.outgoing(EventKind::Reply);
                assert_eq!((old.get::<u64>(0)?, word.get::<u64>(0)?), (5, after));
            }
            Ok(())
        });
    }
}
