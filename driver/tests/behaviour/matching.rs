//! Which entry an operation lands in.

use portcullis::portals::*;
use portcullis::{Buffer, ErrorKind, Rank};

use crate::harness::{Bench, SIZES, TIMEOUT, pattern};

/// Puts `bytes` to this rank itself, and waits for the ack.
pub fn put_here(bench: &Bench, match_bits: u64, offset: usize, bytes: &[u8]) -> Event {
    let (source, here) =
        (bench.bind(&Buffer::from_slice(bytes).unwrap()).unwrap(), bench.interface.rank().unwrap());
    let put = Transfer::new(source, bytes.len(), here, bench.portal).matching(match_bits).offsets(0, offset);
    bench.interface.put(&put.ack(Ack::Full)).unwrap();
    bench.outgoing(EventKind::Ack)
}

fn once(buffer: &Buffer) -> MatchEntry {
    MatchEntry::new(buffer).with(EntryOptions::USE_ONCE)
}

on_every_fabric! {
    fn the_oldest_entry_whose_bits_match_wins(fabric) {
        fabric.run(1, |job| {
            let (bench, nothing) = (Bench::new(job)?, Buffer::empty());
            for (context, (bits, ignored)) in (0..).zip([(0x21, 0), (0x10, 0x0f), (0x12, 0), (0, u64::MAX)]) {
                let entry = once(&nothing).with(EntryOptions::NO_UNLINK_EVENTS);
                bench.interface.append(bench.portal, entry.matching(bits, ignored).context(context))?;
            }
            let landed = [0x12, 0x12, 0x12, 0x21].map(|bits| {
                put_here(&bench, bits, 0, &[]);
                bench.incoming(EventKind::Put).context
            });
            assert_eq!(landed, [1, 2, 3, 0]);
            Ok(())
        });
    }

    fn an_entry_takes_only_its_source(fabric) {
        fabric.run(3, |job| {
            let (bench, nothing) = (Bench::new(job)?, Buffer::empty());
            bench.interface.append(bench.portal, MatchEntry::new(&nothing).source(Rank(2)).context(2))?;
            bench.interface.append(bench.portal, MatchEntry::new(&nothing).context(1))?;
            job.barrier()?;
            if job.rank() != Rank(0) {
                return bench.interface.put(&Transfer::new(bench.bind(&nothing)?, 0, Rank(0), bench.portal));
            }
            for event in [(); 2].map(|()| bench.incoming(EventKind::Put)) {
                assert_eq!(event.peer, Rank(event.context as u32).into());
            }
            Ok(())
        });
    }

    fn a_put_that_is_too_long_is_truncated_or_passes_the_entry_by(fabric) {
        fabric.run(1, |job| {
            let bench = Bench::new(job)?;
            bench.interface.append(bench.portal, MatchEntry::new(&Buffer::empty()).with(EntryOptions::NO_TRUNCATE))?;
            for size in SIZES.into_iter().filter(|&size| size > 1) {
                let (inbox, room) = (Buffer::zeroed(size)?, size / 2);
                bench.interface.append(bench.portal, once(&inbox.slice(0, room + 1)?))?;
                assert_eq!(put_here(&bench, 0, 1, &pattern(3, size)).length, room);
                let put = bench.incoming(EventKind::Put);
                assert_eq!((put.requested, put.length), (size, room));
                bench.incoming(EventKind::AutoUnlink);
                assert!(inbox.to_vec::<u8>() == [&[0], &pattern(3, room)[..], &vec![0; size - room - 1]].concat());
            }
            bench.interface.append(bench.portal, once(&Buffer::zeroed(8)?))?;
            let beyond = put_here(&bench, 0, usize::MAX, b"lost");
            assert_eq!((beyond.failure, beyond.length), (None, 0));
            Ok(())
        });
    }

    fn unexpected_puts_wait_in_an_overflow_entry_until_they_are_claimed(fabric) {
        fabric.run(1, |job| {
            let (bench, block) = (Bench::new(job)?, Buffer::zeroed(10)?);
            let overflow = MatchEntry::new(&block).overflow().matching(0, u64::MAX).managed(4).context(9);
            let overflow = bench.interface.append(bench.portal, overflow)?;
            for (bits, text, offset) in [(1, "one", 0), (2, "two", 3), (1, "tri", 6)] {
                let ack = put_here(&bench, bits, 99, text.as_bytes());
                assert_eq!((ack.list, ack.remote_offset), (List::Overflow, offset));
                assert_eq!(bench.incoming(EventKind::Put).list, List::Overflow);
                assert_eq!(bench.interface.unlink(overflow).unwrap_err().kind(), ErrorKind::InUse);
            }
            assert_eq!(bench.incoming(EventKind::AutoUnlink).context, 9);
            assert_eq!(put_here(&bench, 1, 0, b"x").failure, Some(Failure::Dropped));

            for (bits, text) in [(2, "two"), (1, "one"), (1, "tri")] {
                bench.assert_nothing_incoming();
                bench.interface.append(bench.portal, once(&Buffer::empty()).matching(bits, 0).context(bits))?;
                let claimed = bench.incoming(EventKind::PutOverflow);
                assert_eq!((claimed.context, claimed.match_bits), (bits, bits));
                assert_eq!(block.slice(block.offset_of(claimed.address).unwrap(), claimed.length)?.to_vec::<u8>(), text.as_bytes());
                if text == "tri" {
                    assert_eq!(bench.incoming(EventKind::AutoFree).context, 9);
                }
                assert_eq!(bench.incoming(EventKind::AutoUnlink).context, bits);
            }
            Ok(())
        });
    }

    fn a_header_that_is_claimed_while_its_data_lands_is_reported_with_the_data_there(fabric) {
        fabric.run(1, |job| {
            let (bench, size) = (Bench::new(job)?, 600_000);
            let quiet = EntryOptions::NO_OPERATION_EVENTS | EntryOptions::NO_UNLINK_EVENTS;
            // In parts, so that it is copied frame by frame.
            let source = bench.bind(&Buffer::gather([Buffer::from_slice(&pattern(4, size))?])?)?;
            put_here(&bench, 0, 0, &[]);
            for polls in 0..4 {
                let (block, direct) = (Buffer::zeroed(size)?, Buffer::zeroed(size)?);
                bench.interface.append(bench.portal, once(&block).overflow().matching(polls, 0).with(quiet))?;
                bench.interface.put(&Transfer::new(source, size, Rank(0), bench.portal).matching(polls))?;
                (0..polls).for_each(|_| job.node().progress());
                bench.interface.append(bench.portal, once(&direct).matching(polls, 0).with(EntryOptions::NO_UNLINK_EVENTS))?;
                let event = bench.interface.wait_event(bench.incoming, TIMEOUT)?;
                let holder = if event.kind == EventKind::PutOverflow { block } else { direct };
                assert!(holder.to_vec::<u8>() == pattern(4, size));
            }
            Ok(())
        });
    }

    fn a_search_reports_headers_and_claims_them_only_if_asked(fabric) {
        fabric.run(1, |job| {
            let (bench, nothing) = (Bench::new(job)?, Buffer::empty());
            let overflow = MatchEntry::new(&nothing).overflow().matching(0, u64::MAX);
            bench.interface.append(bench.portal, overflow.with(EntryOptions::NO_OPERATION_EVENTS))?;
            put_here(&bench, 7, 0, b"four");
            for _ in 0..2 {
                bench.interface.search(bench.portal, once(&nothing).matching(7, 0))?;
                let found = bench.incoming(EventKind::Search);
                assert_eq!((found.failure, found.requested, found.length), (None, 4, 0));
            }
            bench.interface.search_and_claim(bench.portal, once(&nothing).matching(7, 0))?;
            bench.incoming(EventKind::PutOverflow);
            bench.interface.search(bench.portal, once(&nothing).matching(7, 0))?;
            assert_eq!(bench.incoming(EventKind::Search).failure, Some(Failure::NoMatch));
            bench.assert_nothing_incoming();
            Ok(())
        });
    }

    fn of_an_unlink_and_a_put_that_race_for_an_entry_exactly_one_wins(fabric) {
        let outcomes = fabric.run(2, |job| {
            let bench = Bench::new(job)?;
            let source = bench.bind(&Buffer::from_slice(&pattern(5, 40_000))?)?;
            let mut put_won = Vec::new();
            for round in 0..60 {
                let (inbox, size) = (Buffer::zeroed(40_000)?, if round % 2 == 0 { 8 } else { 40_000 });
                let entry = bench.interface.append(bench.portal, once(&inbox).matching(round, 0))?;
                job.barrier()?;
                if job.rank() == Rank(0) {
                    bench.interface.put(&Transfer::new(source, size, Rank(1), bench.portal).matching(round).ack(Ack::Full))?;
                    put_won.push(bench.outgoing(EventKind::Ack).failure.is_none());
                } else {
                    (0..round * round / 16).for_each(|_| job.node().progress());
                    put_won.push(bench.interface.unlink(entry).is_err());
                }
                job.barrier()?;
                if job.rank() == Rank(1) {
                    assert_eq!(inbox.get::<u8>(0)? != 0, put_won[round as usize]);
                }
            }
            Ok(put_won)
        });
        assert_eq!(outcomes[0], outcomes[1]);
    }

    fn an_entry_refuses_other_users_and_other_operations(fabric) {
        fabric.run(1, |job| {
            let (bench, inbox) = (Bench::new(job)?, Buffer::zeroed(1)?);
            let (mut private, mut readable) = (MatchEntry::new(&inbox).matching(1, 0), MatchEntry::new(&inbox).matching(2, 0));
            (private.user, readable.options) = (Some(0xbad_cafe), EntryOptions::GET | EntryOptions::NO_LINK_EVENTS);
            bench.interface.append(bench.portal, private)?;
            bench.interface.append(bench.portal, readable)?;
            let failures = [1, 2, 3].map(|bits| put_here(&bench, bits, 0, b"x").failure.unwrap());
            assert_eq!(failures, [Failure::PermissionViolation, Failure::OperationViolation, Failure::Dropped]);
            let status = bench.interface.refusals();
            assert_eq!((status.permission_violations, status.operation_violations, status.dropped), (1, 1, 1));
            assert_eq!(inbox.get::<u8>(0)?, 0);
            bench.assert_nothing_incoming();
            Ok(())
        });
    }

    fn the_four_kinds_of_interface_work_side_by_side(fabric) {
        use InterfaceKind::*;
        fabric.run(2, |job| {
            let other = Rank(1 - job.rank().0);
            let benches = [MatchingLogical, MatchingPhysical, ListLogical, ListPhysical].map(|kind| {
                let bench = Bench::on(job.node().interface(kind, Limits::default()).unwrap(), PortalOptions::empty(), 8).unwrap();
                assert_eq!(bench.interface.set_map(job.processes()).is_ok(), kind.is_logical());
                bench.interface.append(bench.portal, MatchEntry::new(&Buffer::empty()).matching(1, 0)).unwrap();
                bench
            });
            job.barrier()?;
            for bench in &benches {
                let kind = bench.interface.kind();
                let peer = if kind.is_logical() { other.into() } else { Address::from(job.processes()[other.0 as usize]) };
                let put = Transfer::new(bench.bind(&Buffer::empty())?, 0, peer, bench.portal).header_data(kind as u64);
                bench.interface.put(&put.matching(if kind.is_matching() { 1 } else { 99 }))?;
                let event = bench.incoming(EventKind::Put);
                assert_eq!((event.peer, event.header_data), (peer, kind as u64));
            }
            Ok(())
        });
    }

    fn gathered_buffers_serve_at_either_end(fabric) {
        fabric.run(1, |job| {
            let bench = Bench::new(job)?;
            let in_parts = |bytes: &[u8]| Buffer::gather(bytes.chunks(bytes.len() / 3 + 1).map(|part| Buffer::from_slice(part).unwrap()));
            for (size, gathered_source) in SIZES.into_iter().flat_map(|size| [(size, true), (size, false)]) {
                let data = pattern(6, size);
                let (source, inbox) = match gathered_source {
                    true => (in_parts(&data)?, Buffer::zeroed(size)?),
                    false => (Buffer::from_slice(&data)?, in_parts(&vec![0; size])?),
                };
                let entry = bench.interface.append(bench.portal, MatchEntry::new(&inbox).with(EntryOptions::GET))?;
                bench.interface.put(&Transfer::new(bench.bind(&source)?, size, Rank(0), bench.portal))?;
                bench.incoming(EventKind::Put);
                assert!(inbox.to_vec::<u8>() == data, "{size} bytes");

                let basket = in_parts(&vec![0; size])?;
                bench.interface.get(&Transfer::new(bench.bind(&basket)?, size, Rank(0), bench.portal))?;
                bench.outgoing(EventKind::Reply);
                bench.incoming(EventKind::Get);
                assert!(basket.to_vec::<u8>() == data, "{size} bytes");
                bench.interface.unlink(entry)?;
            }
            Ok(())
        });
    }
}
