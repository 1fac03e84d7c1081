//! Puts and gets, at every size.

use portcullis::portals::*;
use portcullis::{Buffer, Rank};

use crate::harness::{Bench, SIZES, TIMEOUT, pattern};

on_every_fabric! {
    fn a_put_of_any_size_lands_and_is_reported_at_both_ends(fabric) {
        fabric.run(2, |job| {
            let bench = Bench::new(job)?;
            let inbox = Buffer::zeroed(SIZES[SIZES.len() - 1] + 4)?;
            bench.interface.append(bench.portal, MatchEntry::new(&inbox).matching(5, 0).context(11))?;
            for size in SIZES {
                job.barrier()?;
                if job.rank() == Rank(0) {
                    let source = bench.bind(&Buffer::from_slice(&pattern(size, size + 2))?)?;
                    let put = Transfer::new(source, size, Rank(1), bench.portal).offsets(2, 3).matching(5);
                    bench.interface.put(&put.header_data(77).context(9).ack(Ack::Full))?;
                    let (sent, ack) = (bench.outgoing(EventKind::Send), bench.outgoing(EventKind::Ack));
                    assert_eq!((sent.failure, sent.context), (None, 9));
                    assert_eq!((ack.failure, ack.context, ack.length, ack.remote_offset), (None, 9, size, 3));
                    bench.interface.release(source)?;
                } else {
                    let put = bench.incoming(EventKind::Put);
                    assert_eq!((put.failure, put.context, put.peer), (None, 11, Rank(0).into()));
                    assert_eq!((put.match_bits, put.header_data, put.requested, put.length), (5, 77, size, size));
                    assert_eq!(inbox.offset_of(put.address), Some(3));
                    assert!(inbox.slice(3, size)?.to_vec::<u8>() == pattern(size, size + 2)[2..], "{size} bytes");
                    assert_eq!(inbox.get::<u8>(3 + size)?, 0);
                }
            }
            Ok(())
        });
    }

    fn a_get_of_any_size_brings_the_data(fabric) {
        fabric.run(2, |job| {
            let (bench, longest) = (Bench::new(job)?, SIZES[SIZES.len() - 1] + 3);
            let shelf = Buffer::from_slice(&pattern(1, longest))?;
            bench.interface.append(bench.portal, MatchEntry::new(&shelf).with(EntryOptions::GET))?;
            job.barrier()?;
            for size in SIZES {
                if job.rank() == Rank(0) {
                    let basket = Buffer::zeroed(size + 2)?;
                    bench.interface.get(&Transfer::new(bench.bind(&basket)?, size, Rank(1), bench.portal).offsets(1, 3))?;
                    let reply = bench.outgoing(EventKind::Reply);
                    assert_eq!((reply.failure, reply.length), (None, size));
                    assert!(basket.to_vec::<u8>() == [&[0], &pattern(1, size + 3)[3..], &[0]].concat(), "{size} bytes");
                } else {
                    assert_eq!(bench.incoming(EventKind::Get).length, size);
                }
            }
            Ok(())
        });
    }

    fn a_rank_can_put_to_itself(fabric) {
        fabric.run(1, |job| {
            let bench = Bench::new(job)?;
            for size in SIZES {
                let inbox = Buffer::zeroed(size)?;
                let arrived = bench.interface.create_counter()?;
                let entry = MatchEntry::new(&inbox).counting(arrived).with(EntryOptions::USE_ONCE);
                bench.interface.append(bench.portal, entry)?;
                let source = bench.bind(&Buffer::from_slice(&pattern(2, size))?)?;
                bench.interface.put(&Transfer::new(source, size, Rank(0), bench.portal))?;
                assert_eq!(bench.interface.wait_counter(arrived, 1, TIMEOUT)?, Count::successes(1));
                assert!(inbox.to_vec::<u8>() == pattern(2, size), "{size} bytes");
            }
            bench.interface.poll_events(&[bench.incoming], TIMEOUT)?.expect("the puts were reported");
            Ok(())
        });
    }
}
