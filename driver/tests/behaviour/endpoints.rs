//! Endpoints: tagged messages and offered memory between nodes that share no job.

use std::time::Duration;

use portcullis::endpoint::{Access, Address, Endpoint, Key};
use portcullis::{Buffer, ErrorKind, Job, Node, Result};

use crate::connections::with_secret;
use crate::harness::{Fabric, SIZES, TIMEOUT, assert_refused, block_on, pattern};

/// Runs `body` on two nodes, with the address of the other's endpoint. The job only starts them, and keeps them in step.
fn between_two(fabric: Fabric, overflow: usize, body: impl Fn(&Job, Endpoint, Address) -> Result<()> + Sync) {
    let mut settings = fabric.settings();
    settings.overflow_size = overflow;
    fabric.run_with(2, &settings, |job| {
        let (endpoint, peer) = (Endpoint::open(job.node())?, job.processes()[1 - job.rank().0 as usize]);
        body(job, endpoint, peer.into()).and_then(|()| job.barrier())
    });
}

fn is_first(job: &Job) -> bool {
    job.rank().0 == 0
}

on_every_fabric! {
    #[not_simulated]
    fn idle_connections_close_and_credit_is_neither_lost_nor_refused(fabric) {
        let mut settings = with_secret(fabric, "s");
        settings.connections = Some(1);
        let open = || Endpoint::open(&Node::open(&settings).unwrap()).unwrap();
        let (server, watched, clients) = (open(), open(), [(); 5].map(|()| open()));
        let named = server.start_receive(&Buffer::empty(), watched.address(), 99).unwrap();
        for (visit, client) in clients.iter().cycle().take(35).enumerate() {
            // Each visit leaves most of a batch of credit owed.
            let data = pattern(8000, visit);
            (0..14).for_each(|tag| client.send(&data, server.address(), tag).unwrap());
            for tag in 0..14 {
                let (status, received) = server.receive_vec::<u8>(None, None, TIMEOUT).unwrap();
                assert!((status.peer, status.tag) == (client.address(), tag) && received == data);
            }
        }
        let is_connected = |other: &&Endpoint| server.node().fabric_towards(other.node().id()).is_some();
        while clients.iter().filter(is_connected).count() > 3 {
            server.node().progress();
        }
        assert!(is_connected(&&watched));
        watched.send::<u8>(&[], server.address(), 99).unwrap();
        named.wait().unwrap();
    }

    fn a_message_of_any_size_arrives_whether_or_not_it_is_expected(fabric) {
        between_two(fabric, 1 << 20, |job, endpoint, peer| {
            for (size, is_expected) in SIZES.into_iter().flat_map(|size| [(size, true), (size, false)]) {
                let (data, room) = (Buffer::from_slice(&pattern(size, size))?, Buffer::zeroed(size + 1)?);
                let early = is_expected.then(|| endpoint.start_receive(&room, peer, 7)).transpose()?;
                job.barrier()?;
                let send = endpoint.start_send(&data, peer, 7)?;
                let receive = match early {
                    Some(receive) => receive,
                    None => {
                        assert_eq!(endpoint.probe(None, None, TIMEOUT)?.length, size);
                        endpoint.start_receive(&room, None, None)?
                    }
                };
                let status = block_on(receive)?;
                assert_eq!((status.peer, status.tag, status.length), (peer, 7, size));
                assert!(room.to_vec::<u8>() == [pattern(size, size), vec![0]].concat());
                send.wait()?;
            }
            Ok(())
        });
    }

    fn a_flood_loses_nothing_keeps_its_order_and_lets_its_last_message_be_received_first(fabric) {
        const COUNT: usize = 200;
        between_two(fabric, 4096, |job, endpoint, peer| {
            if is_first(job) {
                let start = |index| endpoint.start_send(&Buffer::from_slice(&pattern(index, 4000))?, peer, (index / COUNT) as u64);
                let mut sends = (0..=COUNT).map(start).collect::<Result<Vec<_>>>()?;
                sends.pop().unwrap().wait()?;
                // The receiver has no room for this one, so it still waits here.
                assert_eq!(sends[COUNT - 1].test()?, None);
                job.barrier()?;
                return sends.into_iter().try_for_each(|send| send.wait().map(drop));
            }
            assert!(endpoint.receive_vec::<u8>(peer, 1, TIMEOUT)?.1 == pattern(COUNT, 4000));
            job.barrier()?;
            for index in 0..COUNT {
                assert!(endpoint.receive_vec::<u8>(peer, None, TIMEOUT)?.1 == pattern(index, 4000), "{index}");
            }
            Ok(())
        });
    }

    fn offered_memory_is_read_and_written_within_its_bounds_and_its_access(fabric) {
        between_two(fabric, 1 << 20, |job, endpoint, peer| {
            let (memory, fixed) = (Buffer::zeroed(600_003)?, Buffer::from_slice(&[5_u8])?);
            let offers = [endpoint.offer(&memory, Access::all())?, endpoint.offer(&fixed, Access::READ)?];
            endpoint.send(&offers.each_ref().map(|offer| offer.key().0), peer, 0)?;
            let keys = Vec::from_iter(endpoint.receive_vec::<u64>(peer, 0, TIMEOUT)?.1.into_iter().map(Key));
            for size in SIZES {
                let (data, back) = (Buffer::from_slice(&pattern(size, size))?, Buffer::zeroed(size)?);
                endpoint.start_write(&data, peer, keys[0], 3)?.wait()?;
                assert_eq!(endpoint.start_read(&back, peer, keys[0], 3)?.wait()?.length, size);
                assert!(back.to_vec::<u8>() == pattern(size, size));
            }
            let (byte, long) = (Buffer::zeroed(1)?, Buffer::zeroed(600_000)?);
            let refused = ErrorKind::InvalidArgument;
            assert_refused(endpoint.start_write(&long, peer, keys[0], 4)?.wait(), refused, "less memory");
            assert_refused(endpoint.start_read(&byte, peer, keys[0], usize::MAX)?.wait(), refused, "less memory");
            assert_refused(endpoint.start_write(&byte, peer, keys[1], 0)?.wait(), refused, "does not allow");
            job.barrier()?;
            assert!(memory.to_vec::<u8>()[3..] == pattern(600_000, 600_000) && fixed.get::<u8>(0)? == 5);
            drop(offers);
            job.barrier()?;
            assert_refused(endpoint.start_read(&byte, peer, keys[1], 0)?.wait(), refused, "no memory under that key");
            job.barrier()
        });
    }

    fn a_receive_can_be_too_short_time_out_or_be_cancelled(fabric) {
        between_two(fabric, 1 << 20, |job, endpoint, peer| {
            let room = Buffer::zeroed(4)?;
            let mut receive = endpoint.start_receive(&room, peer, 1)?;
            assert_refused(receive.wait_timeout(Duration::from_millis(1)), ErrorKind::TimedOut, "with tag 0x1");
            assert_eq!(receive.cancel()?, None);
            drop(endpoint.start_receive(&room, None, None)?);
            job.barrier()?;
            for size in [5, 20_000, 300_000] {
                let send = endpoint.start_send_synchronous(&Buffer::from_slice(&pattern(size, size))?, peer, 1)?;
                let excess = format!("{} bytes longer", size - 4);
                assert_refused(endpoint.start_receive(&room, peer, 1)?.wait(), ErrorKind::Truncated, &excess);
                assert_eq!(room.to_vec::<u8>(), pattern(size, 4));
                send.wait()?;
            }
            Ok(())
        });
    }

    fn endpoints_of_one_node_stay_apart_and_one_that_closes_ends_what_waits_for_it(fabric) {
        between_two(fabric, 1 << 20, |job, first, peer| {
            let (later, long): (Address, _) = (format!("{peer}/1").parse()?, Buffer::zeroed(300_000)?);
            first.send(&[1_u8], later, 0)?;
            job.barrier()?;
            let second = Endpoint::open(job.node())?;
            let (status, early) = second.receive_vec::<u8>(None, None, TIMEOUT)?;
            assert_eq!((status.peer, early), (peer, vec![1]));
            assert_refused(first.probe(None, 0, Duration::ZERO), ErrorKind::TimedOut, "no such message");

            let (unreceived, withdrawn) = (first.start_send(&long, later, 2)?, second.start_send(&long, peer, 3)?);
            second.probe(peer, 2, TIMEOUT).and(first.probe(later, 3, TIMEOUT))?;
            job.barrier()?;
            drop(withdrawn);
            drop(second);
            assert_refused(unreceived.wait(), ErrorKind::PeerFailed, "has closed");
            job.barrier()?;
            assert_refused(first.probe(None, 3, Duration::ZERO), ErrorKind::TimedOut, "no such message");
            Ok(())
        });
    }
}

#[test]
fn an_address_prints_and_parses() {
    for text in ["192.0.2.1:40000", "192.0.2.1:40000/1023", "[2001:db8::1]:9/2"] {
        assert_eq!(text.parse::<Address>().unwrap().to_string(), text);
    }
    for text in ["192.0.2.1", "192.0.2.1:1/1024", "0.0.0.0:1", "192.0.2.1:1/"] {
        assert_refused(text.parse::<Address>(), ErrorKind::InvalidArgument, "no endpoint's address");
    }
}
