//! Idle connections that close, and open again.

use std::time::Duration;

use portcullis::portals::*;
use portcullis::sim::{RankOutcome, World};
use portcullis::{Buffer, Node, Settings};

use crate::seeds;

struct Lone {
    interface: Interface,
    portal: Portal,
    events: EventQueue,
    descriptor: DescriptorHandle,
}

fn lone(connections: usize) -> Lone {
    let mut settings = Settings::default();
    settings.connections = Some(connections);
    let interface =
        Node::open(&settings).unwrap().interface(InterfaceKind::MatchingPhysical, Limits::default()).unwrap();
    let (events, memory) = (interface.create_event_queue(4096).unwrap(), Buffer::zeroed(100_000).unwrap());
    let portal = interface.open_portal(None, Some(events), PortalOptions::empty()).unwrap();
    interface.append(portal, MatchEntry::new(&memory)).unwrap();
    let descriptor = interface.bind(MemoryDescriptor::new(&memory)).unwrap();
    Lone { interface, portal, events, descriptor }
}

impl Lone {
    fn next_put(&self) -> Event {
        let mut events = std::iter::repeat_with(|| self.interface.wait_event(self.events, None).unwrap());
        events.find(|event| event.kind == EventKind::Put).unwrap()
    }
}

/// A server that meets so many peers in turn. Its value is the most queue pairs that it had.
fn serve(peers: u32) -> RankOutcome<u64> {
    let run = World::new(2, 0).with_ranks_per_host(1).run(|process| {
        let server = (process.rank() == 0).then(|| lone(8));
        process.rendezvous();
        let (mut clients, mut most) = (std::collections::VecDeque::new(), 0);
        for _ in 0..peers {
            if let Some(server) = &server {
                server.next_put();
                most = most.max(process.adapter().counts().queue_pairs);
            } else {
                let client = lone(8);
                client
                    .interface
                    .put(&Transfer::new(client.descriptor, 8, process.other(0).id().unwrap(), client.portal))
                    .unwrap();
                process.spend(Duration::from_millis(5));
                // Each lives on long after the server has closed its connection.
                clients.push_back(client);
                clients.drain(..clients.len().saturating_sub(100));
            }
        }
        process.rendezvous();
        most
    });
    run.unwrap().ranks.swap_remove(0)
}

/// `TEST_PEERS` makes them more.
#[test]
fn a_server_that_meets_peer_after_peer_stays_flat() {
    let [few, many] =
        [300, std::env::var("TEST_PEERS").map_or(900, |peers| peers.parse().unwrap())].map(serve);
    assert!(many.value <= Some(20) && many.peak_heap > 0, "{many:?}");
    assert!(many.peak_heap <= few.peak_heap * 11 / 10, "{few:?}, and then {many:?}");
    assert!(
        many.counts.peak_pinned_bytes <= few.counts.peak_pinned_bytes * 11 / 10,
        "{few:?}, and then {many:?}"
    );
}

#[test]
fn puts_arrive_once_and_in_order_while_their_connections_keep_closing() {
    const RANKS: u32 = 5;
    const PUTS: u64 = 30;
    for seed in seeds(20) {
        let run = World::new(RANKS, seed).run(|process| {
            let own = lone(1);
            process.rendezvous();
            let others = Vec::from_iter((0..RANKS).filter(|&rank| rank != process.rank()));
            for (number, &rank) in (0..PUTS).flat_map(|number| others.iter().map(move |rank| (number, rank)))
            {
                let (to, length) = (process.other(rank).id().unwrap(), [8, 9000][process.random(2) as usize]);
                let put = Transfer::new(own.descriptor, length, to, own.portal);
                own.interface.put(&put.header_data(u64::from(process.rank()) << 32 | number)).unwrap();
                process.spend(Duration::from_micros(process.random(40_000) >> process.random(12)));
            }
            let mut next = [0; RANKS as usize];
            for _ in 0..PUTS * u64::from(RANKS - 1) {
                let data = own.next_put().header_data;
                assert_eq!(data & 0xffff, next[(data >> 32) as usize]);
                next[(data >> 32) as usize] += 1;
            }
            process.rendezvous();
        });
        let connections: u64 = run.unwrap().ranks.iter().map(|rank| rank.counts.connections).sum();
        assert!(connections > u64::from(RANKS * RANKS), "only {connections} connections with seed {seed}");
    }
}
