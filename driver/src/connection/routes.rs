//! Which of two nodes' ports may reach each other, and in which order they are tried.
//!
//! Both ends work this out from the same two lists, so a route's place in the result names it at both. Addresses
//! cannot say whether a router or a cable is really there, so a route is [proved](super::proving) before it is used.

use std::cmp::Reverse;

use portcullis_verbs::{Gid, GidKind};

use super::contact::{PortNote, RailNote};

/// Two limited members of a partition cannot talk.
const FULL_MEMBER: u16 = 0x8000;

/// A port at each end, as one end sees them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Route {
    /// The number of our rail, and the GID to send from.
    pub rail: u8,
    pub gid: Gid,
    /// The number that the peer has for its rail.
    pub far_rail: u8,
    /// The slower port's speed, in Mbit/s.
    pub speed: u32,
    /// Whether both ports are in one subnet. Otherwise it takes a router.
    pub is_in_subnet: bool,
    /// Whether it was tried in vain. Only the end that called knows.
    pub has_failed: bool,
}

/// The ports of the two ends of a call, each with its favourite first.
pub(super) struct Ports {
    pub ours: Vec<PortNote>,
    pub theirs: Vec<PortNote>,
    pub is_caller: bool,
    pub is_one_host: bool,
}

fn rails(ports: &[PortNote]) -> impl Iterator<Item = (usize, &str, &RailNote)> {
    ports.iter().enumerate().filter_map(|(place, port)| Some((place, &*port.name, port.rail.as_ref().ok()?)))
}

impl Ports {
    /// The fastest come first, then those within a subnet, then the two favourites, then ports of the same name,
    /// which clusters cable to the same switches.
    pub fn routes(&self) -> Vec<Route> {
        let mut found = Vec::new();
        for (our_place, our_name, ours) in rails(&self.ours) {
            for (their_place, their_name, theirs) in rails(&self.theirs) {
                let Ok((gid, is_in_subnet)) = self.pair(ours, theirs) else { continue };
                let speed = ours.speed.min(theirs.speed);
                let path = (ours.is_down || theirs.is_down, Reverse(speed), !is_in_subnet);
                let (sum, callers) =
                    (our_place + their_place, if self.is_caller { our_place } else { their_place });
                let liking = (sum != 0, our_name != their_name, our_place.min(their_place), sum, callers);
                let route = Route {
                    rail: ours.number,
                    gid,
                    far_rail: theirs.number,
                    speed,
                    is_in_subnet,
                    has_failed: false,
                };
                found.push(((path, liking), route));
            }
        }
        found.sort_by_key(|&(key, _)| key);
        found.into_iter().map(|(_, route)| route).collect()
    }

    /// Our GID of the best pair of two ports' GIDs and whether they share a subnet, or why there is no pair.
    fn pair(&self, ours: &RailNote, theirs: &RailNote) -> Result<(Gid, bool), &'static str> {
        let (mut best, mut obstacle) = (None, "one has no address");
        for (our_place, near) in ours.gids.iter().enumerate() {
            for (their_place, far) in theirs.gids.iter().enumerate() {
                if let Some(reason) = self.obstacle(near, far) {
                    obstacle = if our_place + their_place == 0 { reason } else { obstacle };
                    continue;
                }
                let places = if self.is_caller { (our_place, their_place) } else { (their_place, our_place) };
                let key = (near.kind != GidKind::RoceV2, !near.shares_subnet(far), places);
                if best.is_none_or(|(best, _)| key < best) {
                    best = Some((key, *near));
                }
            }
        }
        let ((_, is_routed, _), gid) = best.ok_or(obstacle)?;
        let (near, far) = (ours.partition_key, theirs.partition_key);
        match gid.kind {
            GidKind::InfiniBand if (near ^ far) & !FULL_MEMBER != 0 => {
                Err("they are in different partitions")
            }
            GidKind::InfiniBand if (near | far) & FULL_MEMBER == 0 => {
                Err("both are limited members of their partition")
            }
            _ => Ok((gid, !is_routed)),
        }
    }

    fn obstacle(&self, near: &Gid, far: &Gid) -> Option<&'static str> {
        let has = |ports, gid: &Gid| {
            rails(ports).any(|(.., rail)| rail.gids.iter().any(|it| it.address == gid.address))
        };
        let is_infiniband = near.kind == GidKind::InfiniBand;
        Some(if is_infiniband != (far.kind == GidKind::InfiniBand) {
            "one is InfiniBand, and the other Ethernet"
        } else if near.kind != far.kind {
            "they speak different versions of RoCE"
        } else if near.ipv4().is_some() != far.ipv4().is_some() {
            "one has IPv4, and the other IPv6"
        } else if !(near.shares_subnet(far) || near.is_routable() && far.is_routable()) {
            "they are in different subnets, which no router joins"
        } else if !is_infiniband && !self.is_one_host && (has(&self.ours, far) || has(&self.theirs, near)) {
            "both hosts have the same address"
        } else {
            return None;
        })
    }

    /// The names of a route's two ports, for a person.
    pub fn name_of(&self, route: &Route) -> String {
        let name = |ports, number| {
            rails(ports).find(|(.., rail)| rail.number == number).map_or("", |(_, name, _)| name)
        };
        format!("our {} to its {}", name(&self.ours, route.rail), name(&self.theirs, route.far_rail))
    }

    /// Each port at both ends, then why each route in `failures` failed, and why the other pairs are no routes.
    pub fn explain(&self, failures: &[(String, String)]) -> String {
        let listed =
            |whose, ports: &[PortNote]| Vec::from_iter(ports.iter().map(|port| format!("{whose} {port}")));
        let mut lines = [listed("our", &self.ours), listed("its", &self.theirs)].concat();
        let mut reasons = failures.to_vec();
        for (_, our_name, ours) in rails(&self.ours) {
            for (_, their_name, theirs) in rails(&self.theirs) {
                let pair = format!("our {our_name} to its {their_name}");
                reasons.extend(self.pair(ours, theirs).err().map(|reason| (pair, reason.to_owned())));
            }
        }
        // Eight ports at each end make 64 pairs, and most share a reason.
        while let Some((first, reason)) = reasons.first().cloned() {
            let others = reasons.extract_if(.., |(_, it)| *it == reason).count() - 1;
            let more = if others == 0 { String::new() } else { format!(", and {others} more pairs") };
            lines.push(format!("{first}{more}: {reason}"));
        }
        format!("no path joins our RDMA ports to its:\n  {}", lines.join("\n  "))
    }
}

#[cfg(test)]
mod tests {
    use portcullis_verbs::{Reach, mapped};

    use super::*;

    /// Each port is `NAME ADDRESS [SPEED]`. An address that starts with `fe` is InfiniBand's.
    fn ports(listed: &[&str]) -> Vec<PortNote> {
        let port = |(number, text): (u8, &&str)| {
            let words = Vec::from_iter(text.split(' '));
            let address = mapped(words[1].parse().unwrap());
            let kind = if words[1].starts_with("fe") { GidKind::InfiniBand } else { GidKind::RoceV2 };
            let prefix = if address.to_ipv4_mapped().is_some() { 120 } else { 64 };
            let gids = vec![Gid { index: 0, address, kind, prefix, reach: Reach::Network }];
            let speed = words.get(2).map_or(400, |it| it.parse().unwrap());
            PortNote {
                name: words[0].into(),
                rail: Ok(RailNote { number, is_down: false, speed, partition_key: 0xffff, gids }),
            }
        };
        (0..).zip(listed).map(port).collect()
    }

    fn call(ours: &[&str], theirs: &[&str]) -> Ports {
        Ports { ours: ports(ours), theirs: ports(theirs), is_caller: true, is_one_host: false }
    }

    /// The caller's routes, after checking that the callee finds the same.
    fn routes(ours: &[&str], theirs: &[&str]) -> Vec<(u8, u8)> {
        let callers = Vec::from_iter(call(ours, theirs).routes().iter().map(|it| (it.rail, it.far_rail)));
        let callee = Ports { is_caller: false, ..call(theirs, ours) };
        assert_eq!(callers, Vec::from_iter(callee.routes().iter().map(|it| (it.far_rail, it.rail))));
        callers
    }

    #[test]
    fn with_a_subnet_for_each_rail_ports_of_one_subnet_come_first_and_the_callers_favourite_leads() {
        let found = routes(&["a 10.0.0.1", "b 10.0.1.1"], &["b 10.0.1.2", "a 10.0.0.2"]);
        assert_eq!(found, [(0, 1), (1, 0), (0, 0), (1, 1)]);
    }

    #[test]
    fn on_one_network_the_favourites_come_first_and_then_ports_of_the_same_name() {
        assert_eq!(
            routes(&["a fe80::1", "b fe80::2"], &["b fe80::3", "a fe80::4"]),
            [(0, 0), (0, 1), (1, 0), (1, 1)]
        );
    }

    #[test]
    fn a_fast_routed_network_comes_before_a_slow_subnet() {
        assert_eq!(
            routes(&["a 10.0.0.1", "m 10.9.0.1 25"], &["a 10.0.7.1", "m 10.9.0.2 25"])[..2],
            [(0, 0), (1, 1)]
        );
    }

    #[test]
    fn ports_pair_only_within_a_link_layer_a_family_and_an_infiniband_subnet() {
        let ours = ["ib fe80::1", "four 10.0.0.1", "six 2001:db8::1", "other fec0::1"];
        assert_eq!(routes(&ours, &["six 2001:db8::2", "ib fe80::2"]), [(0, 1), (2, 0)]);
    }

    #[test]
    fn an_address_that_both_hosts_have_is_no_route_unless_they_are_one_host() {
        let (ours, theirs) = (["x 172.17.0.1", "a 10.0.0.1"], ["x 172.17.0.1", "a 10.0.0.2"]);
        assert_eq!(routes(&ours, &theirs), [(1, 1)]);
        assert_eq!(Ports { is_one_host: true, ..call(&ours, &theirs) }.routes().len(), 4);
    }

    #[test]
    fn with_no_route_each_port_at_both_ends_is_listed_with_the_reasons() {
        let mut ports =
            call(&["a:1 fe80::1", "b:1 fe80::2", "c:1 fe80::3"], &["a:1 10.0.0.2", "b:1 fe80::4"]);
        ports.ours[2].rail = Err("the link is down".into());
        ports.theirs[1].rail.as_mut().unwrap().partition_key = 0x8001;
        assert_eq!(ports.routes(), []);
        let expected = "no path joins our RDMA ports to its:
  our a:1, InfiniBand fe80::1/64, partition 0xffff
  our b:1, InfiniBand fe80::2/64, partition 0xffff
  our c:1, passed over: the link is down
  its a:1, RoCE v2 10.0.0.2/24
  its b:1, InfiniBand fe80::4/64, partition 0x8001
  our a:1 to its a:1, and 1 more pairs: one is InfiniBand, and the other Ethernet
  our a:1 to its b:1, and 1 more pairs: they are in different partitions";
        assert_eq!(ports.explain(&[]), expected);
    }
}
