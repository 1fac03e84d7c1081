//! Opening and closing connections, in every order.

use std::cell::RefCell;
use std::time::Duration;

use portcullis::portals::{InterfaceKind, Limits, MatchEntry, MemoryDescriptor, PortalOptions, Transfer};
use portcullis::sim::World;
use portcullis::{Buffer, Node, Settings};

use crate::member::{Member, pattern};
use crate::seeds;

/// A handshake takes about 400 µs, so the second call starts at every point of the first.
#[test]
fn two_nodes_that_dial_each_other_at_once_make_one_connection_and_lose_nothing() {
    for seed in seeds(500) {
        let outcome = World::new(2, seed).run(|process| {
            let node = Node::open(&Settings::default()).unwrap();
            let interface = node.interface(InterfaceKind::MatchingPhysical, Limits::default()).unwrap();
            let portal = interface.open_portal(None, None, PortalOptions::empty()).unwrap();
            let (inbox, arrived) = (Buffer::zeroed(10).unwrap(), interface.create_counter().unwrap());
            interface.append(portal, MatchEntry::new(&inbox).managed(0).counting(arrived)).unwrap();
            let outbox = Buffer::from_slice(&pattern(process.rank(), 10)).unwrap();
            let descriptor = interface.bind(MemoryDescriptor::new(&outbox)).unwrap();
            process.rendezvous();

            let other = process.other(1 - process.rank());
            process.spend(Duration::from_micros(process.random(1 + seed % 500)));
            for offset in 0..10 {
                interface
                    .put(&Transfer::new(descriptor, 1, other.id().unwrap(), portal).offsets(offset, 0))
                    .unwrap();
            }
            interface.wait_counter(arrived, 10, None).unwrap();
            assert_eq!(inbox.to_vec::<u8>(), pattern(other.rank(), 10));
            // Long enough for any second call to be made.
            process.spend(Duration::from_secs(1));
        });
        assert!(outcome.unwrap().ranks.iter().all(|rank| rank.counts.connections == 1), "seed {seed}");
    }
}

#[test]
fn what_a_rank_sent_before_it_left_still_arrives() {
    for seed in seeds(100) {
        let run = World::new(2, seed).run(|process| {
            let (member, length) = (Member::join(process, 100_000), [8, 9000, 100_000][seed as usize % 3]);
            if process.rank() == 0 {
                (0..50).for_each(|_| member.interface.put(&member.transfer(1, length)).unwrap());
            } else {
                member.await_arrivals(50);
                assert_eq!(member.inbox.to_vec::<u8>()[..length], pattern(0, length));
            }
        });
        run.unwrap();
    }
}

/// Nothing comes back but credits, which are no news to anyone.
#[test]
fn a_backlog_drains_while_its_sender_computes() {
    for seed in seeds(50) {
        let run = World::new(2, seed).run(|process| {
            let member = Member::join(process, 8192);
            if process.rank() == 0 {
                (0..300).for_each(|_| member.interface.put(&member.transfer(1, 8192)).unwrap());
            } else {
                member.await_arrivals(300);
            }
            process.rendezvous();
        });
        run.unwrap();
    }
}

#[test]
fn random_traffic_between_all_ranks_arrives_whole() {
    const RANKS: u32 = 6;
    const SLOT: usize = 40_000;
    for seed in seeds(40) {
        let sent = RefCell::new([[(0, 0); RANKS as usize]; RANKS as usize]);
        let run = World::new(RANKS, seed).run(|process| {
            let (member, rank) = (Member::join(process, RANKS as usize * SLOT), process.rank() as usize);
            for _ in 0..200 {
                let (target, most) = (process.random(RANKS.into()) as usize, SLOT >> process.random(14));
                let length = process.random(most as u64) as usize;
                member
                    .interface
                    .put(&member.transfer(target as u32, length).offsets(0, rank * SLOT))
                    .unwrap();
                let (count, longest) = sent.borrow()[target][rank];
                sent.borrow_mut()[target][rank] = (count + 1, length.max(longest));
                match process.random(16) {
                    0 => process.spend(Duration::from_micros(process.random(100))),
                    1 => member.job.node().progress(),
                    _ => {}
                }
            }
            process.rendezvous();
            let expected = sent.borrow()[rank];
            member.await_arrivals(expected.iter().map(|(count, _)| count).sum());
            for ((source, (_, longest)), slot) in
                (0..).zip(expected).zip(member.inbox.to_vec::<u8>().chunks(SLOT))
            {
                assert!(
                    slot[..longest] == pattern(source, longest)
                        && slot[longest..].iter().all(|&byte| byte == 0)
                );
            }
            process.rendezvous();
        });
        run.unwrap();
    }
}

#[test]
fn one_rank_serves_more_peers_than_its_shared_receive_queue_covers() {
    let run = World::new(1100, 0).run(|process| {
        let member = Member::join(process, 8);
        assert_eq!(member.put(0, 8).failure, None);
        process.rendezvous();
    });
    assert!(run.unwrap().ranks[0].counts.connections >= 1100);
}
