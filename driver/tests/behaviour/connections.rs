//! Nodes with no launcher, which know only each other's process ids.

use std::sync::Barrier;

use portcullis::portals::*;
use portcullis::{Buffer, ErrorKind, FabricKind, Node, ProcessId, Settings};

use crate::harness::{Bench, Fabric, TIMEOUT, assert_refused};

/// A node with a portal that takes anything.
pub fn lone_node(settings: &Settings) -> Bench {
    let interface =
        Node::open(settings).unwrap().interface(InterfaceKind::MatchingPhysical, Limits::default());
    let bench = Bench::on(interface.unwrap(), PortalOptions::empty(), 1000).unwrap();
    bench.interface.append(bench.portal, MatchEntry::new(&Buffer::zeroed(1 << 20).unwrap())).unwrap();
    bench
}

pub fn with_secret(fabric: Fabric, secret: &str) -> Settings {
    let mut settings = fabric.settings();
    settings.set_secret(secret);
    settings
}

pub fn id(bench: &Bench) -> ProcessId {
    bench.interface.node().id()
}

/// Puts `size` bytes, and returns how the ack says that it went.
pub fn put(from: &Bench, to: ProcessId, size: usize) -> Option<Failure> {
    let source = from.bind(&Buffer::zeroed(size).unwrap()).unwrap();
    from.interface.put(&Transfer::new(source, size, to, from.portal).ack(Ack::Full)).unwrap();
    let [send, ack] = [(); 2].map(|()| from.interface.wait_event(from.outgoing, TIMEOUT).unwrap());
    assert_eq!((send.kind, ack.kind), (EventKind::Send, EventKind::Ack));
    ack.failure
}

#[track_caller]
fn assert_lost(from: &Bench, to: ProcessId, words: &str) {
    assert_eq!(put(from, to, 8), Some(Failure::Undeliverable));
    assert_refused(from.interface.peer_failure(to).map_or(Ok(()), Err), ErrorKind::PeerFailed, words);
}

on_every_fabric! {
    #[not_simulated]
    fn a_process_id_is_enough_to_connect(fabric) {
        let [one, other] = [(); 2].map(|()| lone_node(&with_secret(fabric, "s")));
        let parsed = id(&other).to_string().parse().unwrap();
        assert_eq!(one.interface.node().fabric_towards(parsed), None);
        assert_eq!(put(&one, parsed, 1 << 20), None);
        assert_eq!(other.incoming(EventKind::Put).peer, id(&one).into());
        assert_eq!(one.interface.node().fabric_towards(parsed), fabric.settings().fabric);
    }

    #[not_simulated]
    fn a_peer_with_another_secret_is_refused_and_others_still_get_in(fabric) {
        let [host, friend, stranger] = ["ours", "ours", "theirs"].map(|secret| lone_node(&with_secret(fabric, secret)));
        assert_lost(&stranger, id(&host), "our secrets differ");
        host.assert_nothing_incoming();
        assert_eq!(put(&friend, id(&host), 8), None);
    }

    #[not_simulated]
    fn a_peer_that_has_closed_or_never_was_is_an_error_that_names_it(fabric) {
        let [one, other, latecomer] = [(); 3].map(|()| lone_node(&with_secret(fabric, "s")));
        let gone = id(&other);
        assert_eq!(put(&one, gone, 8), None);
        drop(other);
        assert_lost(&one, gone, &gone.to_string());
        assert_lost(&latecomer, gone, "no ");
        assert_eq!(put(&one, id(&latecomer), 8), None);
    }

    #[not_simulated]
    fn idle_connections_close_beyond_a_bound_and_open_again_on_use(fabric) {
        let mut settings = with_secret(fabric, "s");
        settings.connections = Some(2);
        let (server, clients) = (lone_node(&settings), [(); 6].map(|()| lone_node(&settings)));
        for client in clients.iter().cycle().take(18) {
            assert_eq!((put(client, id(&server), 8), put(&server, id(client), 8)), (None, None));
        }
        let is_connected = |client: &&Bench| server.interface.node().fabric_towards(id(client)).is_some();
        while clients.iter().filter(is_connected).count() > 4 {
            server.interface.node().progress();
        }
        assert!(clients.iter().all(|client| server.interface.peer_failure(id(client)).is_none()));
    }

    #[not_simulated]
    fn two_nodes_that_dial_each_other_at_once_lose_nothing(fabric) {
        for _ in 0..20 {
            let (nodes, start) = ([(); 2].map(|()| lone_node(&with_secret(fabric, "s"))), Barrier::new(2));
            let talk = |ours: &Bench, theirs: &Bench| {
                let put = Transfer::new(ours.bind(&Buffer::empty()).unwrap(), 0, id(theirs), ours.portal);
                start.wait();
                (0..10).for_each(|number| ours.interface.put(&put.header_data(number)).unwrap());
                (0..10).for_each(|number| assert_eq!(ours.incoming(EventKind::Put).header_data, number));
            };
            std::thread::scope(|scope| {
                scope.spawn(|| talk(&nodes[0], &nodes[1]));
                talk(&nodes[1], &nodes[0]);
            });
        }
    }

    #[not_simulated]
    fn a_port_serves_one_node_at_a_time_and_its_successor_is_reached(fabric) {
        let mut settings = with_secret(fabric, "s");
        let [caller, first] = [(); 2].map(|()| lone_node(&settings));
        let place = id(&first);
        assert_eq!(put(&caller, place, 8), None);
        settings.port = Some(place.port);
        assert_refused(Node::open(&settings), ErrorKind::InUse, &place.to_string());
        drop(first);
        assert_lost(&caller, place, &place.to_string());
        let second = lone_node(&settings);
        assert_eq!(put(&second, id(&caller), 8), None);
        assert_eq!(put(&caller, place, 8), None);
    }
}

#[test]
fn a_wrong_device_name_is_refused_by_name() {
    let mut settings = Settings::default();
    settings.device = Some("mlx9_9".into());
    let words = if portcullis_verbs::Hardware::names().is_empty() { "no RDMA device" } else { "mlx9_9" };
    assert_refused(Node::open(&settings), ErrorKind::Device, words);
}

#[test]
fn verbs_is_never_replaced_in_silence() {
    let mut settings = Settings::default();
    settings.fabric = Some(FabricKind::Verbs);
    match Node::open(&settings) {
        Ok(node) => assert!(node.device().is_some()),
        refused => assert_refused(refused, ErrorKind::Device, "the verbs fabric was asked for, but"),
    }
}

#[test]
#[ignore = "needs a verbs device"]
fn the_fabric_is_chosen_for_each_peer_and_an_idle_verbs_node_pins_little() {
    let mut free = with_secret(Fabric::Verbs, "s");
    let forced = lone_node(&free);
    free.fabric = None;
    let [one, neighbour] = [(); 2].map(|()| lone_node(&free));
    for (peer, fabric) in [(&neighbour, FabricKind::SharedMemory), (&forced, FabricKind::Verbs)] {
        assert_eq!(put(&one, id(peer), 8), None);
        assert_eq!(one.interface.node().fabric_towards(id(peer)), Some(fabric));
    }
    assert!(one.interface.node().pinned_bytes() <= 1 << 20);

    free.device = Some("mlx9_9".into());
    assert_refused(
        Node::open(&free),
        ErrorKind::Device,
        "no RDMA device is named \"mlx9_9\"; this machine has: ",
    );
}

#[test]
fn tcp_is_never_chosen_unasked_and_the_error_names_it() {
    let (listener, settings) =
        (Node::open(&Fabric::Tcp.settings()).unwrap(), Fabric::SharedMemory.settings());
    let caller =
        Node::open(&settings).unwrap().interface(InterfaceKind::MatchingPhysical, Limits::default()).unwrap();
    let done = caller.create_counter().unwrap();
    let descriptor = caller.bind(MemoryDescriptor::new(&Buffer::empty()).counting(done)).unwrap();
    caller.get(&Transfer::new(descriptor, 0, listener.id(), Portal(0))).unwrap();
    assert!(caller.wait_counter(done, 1, TIMEOUT).is_err());
    let cause = caller.peer_failure(listener.id()).unwrap().to_string();
    assert!(cause.contains("PORTCULLIS_FABRIC=tcp needs none"), "{cause}");
}
