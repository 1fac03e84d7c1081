//! Many links on one adapter.

use portcullis_verbs::sim::{Network, Pose};

use super::*;

struct Hub {
    rc: Rc,
    events: Events,
    heard: Vec<u32>,
}

impl Receiver<Rc> for Hub {
    fn transport(&mut self) -> (&mut Rc, &mut Events) {
        (&mut self.rc, &mut self.events)
    }

    fn on_frame(&mut self, peer: Peer, _: u8, frame: &[u8]) {
        assert_eq!(frame, (peer.0 ^ 1).to_ne_bytes());
        self.heard.push(peer.0);
    }
}

/// Joins so many links in pairs, and has each carry a frame. `step` lets the adapter work.
fn serve(rail: Rail, links: u32, step: impl Fn()) {
    let settings = Settings::default();
    let rc = Rc::new(Adapter::new(rail).unwrap(), None, None, &settings).unwrap();
    let mut hub = Hub { rc, events: Events::default(), heard: Vec::new() };
    let halves = Vec::from_iter((0..links).map(|peer| hub.rc.open(Peer(peer), None, peer).unwrap()));
    for (place, &(index, _)) in halves.iter().enumerate() {
        hub.rc.connect(index, &halves[place ^ 1].1, settings.timeout).unwrap();
    }
    for (peer, &(index, _)) in (0_u32..).zip(&halves) {
        let fill = |frame: &mut [u8]| frame.copy_from_slice(&peer.to_ne_bytes());
        assert!(hub.rc.try_send(index, Shape { kind: 1, length: 4 }, &mut hub.events, fill));
        while hub.heard.len() <= peer as usize {
            hub.rc.flush(&mut hub.events);
            step();
            Rc::poll(&mut hub, Pace::Thorough);
            assert!(hub.events.queue.is_empty());
        }
    }
    assert!(hub.heard.into_iter().eq((0..links).map(|peer| peer ^ 1)));
}

#[test]
fn each_kind_of_simulated_adapter_serves_4096_peers() {
    for (name, pose) in Pose::catalogue() {
        let network = Network::new(0);
        let adapter = network.attach([198, 18, 0, 1].into(), pose);
        serve(
            Rail::new(adapter.into(), None, &Settings::default()).unwrap(),
            4096,
            || while network.step() {},
        );
        assert_eq!(network.take_violation(), None, "{name}");
    }
}

#[test]
#[ignore = "needs a verbs device"]
fn a_verbs_device_serves_1024_peers_as_root() {
    serve(Survey::take(&Settings::default()).unwrap().rails.remove(0), 1024, || ());
}
