//! What a device says of itself, and how a port and a GID are chosen from that.

use std::net::{Ipv4Addr, Ipv6Addr};

use crate::{Error, Result};

/// A device, its limits and its ports.
#[derive(Clone, Debug)]
pub struct Description {
    /// The kernel's name for it, such as `mlx5_0`.
    pub name: String,
    /// The node GUID.
    pub guid: u64,
    /// Whether it is soft-RoCE, which the kernel runs over any Ethernet interface.
    pub is_software: bool,
    /// Its limits and optional features.
    pub capabilities: Capabilities,
    /// Its ports, active or not.
    pub ports: Vec<Port>,
}

/// A device's limits and optional features.
#[derive(Clone, Copy, Debug)]
pub struct Capabilities {
    /// Whether it offers reliable connections that are addressed by LID or GID. EFA and iWARP do not.
    pub reliable_connections: bool,
    /// The most queue pairs.
    pub max_queue_pairs: u32,
    /// The deepest work queue.
    pub max_queue_depth: u32,
    /// The deepest completion queue.
    pub max_completions: u32,
    /// The deepest shared receive queue; 0 if the device has none.
    pub max_shared_receives: u32,
    /// How many reads and atomics one queue pair may have outstanding.
    pub max_reads_issued: u8,
    /// How many reads and atomics one queue pair can serve at once.
    pub max_reads_served: u8,
    /// What its atomics are atomic against.
    pub atomics: Atomics,
}

/// What a device's 64-bit atomics are atomic against.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Atomics {
    /// The device has none.
    None,
    /// Other atomics of the same device.
    Device,
    /// The processors and other devices too.
    Global,
}

/// What a port is cabled to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkLayer {
    /// InfiniBand, addressed by LID.
    InfiniBand,
    /// RoCE, addressed by GID.
    Ethernet,
}

/// One port of a device.
#[derive(Clone, Debug)]
pub struct Port {
    /// Its number, from 1.
    pub number: u8,
    /// Whether the link is up and configured.
    pub active: bool,
    /// What it is cabled to.
    pub link_layer: LinkLayer,
    /// Its InfiniBand address.
    pub lid: u16,
    /// Whether InfiniBand packets must carry a global route header.
    pub needs_global_route: bool,
    /// The active MTU, in bytes.
    pub mtu: u16,
    /// The longest message, in bytes.
    pub max_message: u32,
    /// The link's speed, in Mbit/s.
    pub speed: u32,
    /// The entries of its GID table that are in use.
    pub gids: Vec<Gid>,
}

/// An entry of a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gid {
    /// Its place in the table.
    pub index: u8,
    /// The address.
    pub address: Ipv6Addr,
    /// The encapsulation that it selects.
    pub kind: GidKind,
}

/// The encapsulation that a GID selects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GidKind {
    /// InfiniBand.
    InfiniBand,
    /// RoCE v1, which no router forwards.
    RoceV1,
    /// RoCE v2, over UDP.
    RoceV2,
}

impl Gid {
    /// The IPv4 address that this GID stands for, if any.
    pub fn ipv4(&self) -> Option<Ipv4Addr> {
        self.address.to_ipv4_mapped()
    }

    fn is_routable(&self) -> bool {
        match self.ipv4() {
            Some(address) => !address.is_link_local(),
            None => !self.address.is_unicast_link_local(),
        }
    }
}

impl Port {
    /// The best GID for reaching `peer`: RoCE v2, then routable, then IPv4, then the nearest subnet.
    /// The table's order only breaks ties, for its first entries are often link-local.
    pub fn gid_towards(&self, peer: Option<Ipv4Addr>) -> Option<&Gid> {
        let shared_prefix = |gid: &Gid| Some((gid.ipv4()?.to_bits() ^ peer?.to_bits()).leading_zeros());
        self.gids.iter().rev().max_by_key(|gid| {
            (gid.kind == GidKind::RoceV2, gid.is_routable(), gid.ipv4().is_some(), shared_prefix(gid))
        })
    }
}

impl Description {
    /// The port to use: `wanted`, or else the fastest one that works.
    ///
    /// # Errors
    ///
    /// [`Error::Unusable`], with the reason, if there is none.
    pub fn choose_port(&self, wanted: Option<u8>) -> Result<&Port> {
        let unusable = |reason: String| Error::Unusable { device: self.name.clone(), reason };
        if !self.capabilities.reliable_connections {
            return Err(unusable("it offers no InfiniBand or RoCE reliable connections".into()));
        }
        let candidates =
            || self.ports.iter().filter(|port| wanted.is_none_or(|number| port.number == number));
        if candidates().next().is_none() {
            return Err(unusable(format!("it has no port {}", wanted.unwrap_or(1))));
        }
        if !candidates().any(|port| port.active) {
            return Err(unusable("the link is down; check the cable, and the subnet manager".into()));
        }
        candidates()
            .rev()
            .filter(|port| port.active)
            .filter_map(|port| Some((port, port.gid_towards(None)?)))
            .max_by_key(|(port, gid)| {
                (port.link_layer == LinkLayer::InfiniBand || gid.is_routable(), port.speed)
            })
            .map(|(port, _)| port)
            .ok_or_else(|| unusable("it has no GID; give its network interface an IP address".into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn port_with(table: &[(&str, GidKind)]) -> Port {
        let gids = (0..).zip(table).map(|(index, &(text, kind))| Gid {
            index,
            address: text.parse().unwrap(),
            kind,
        });
        Port {
            number: 1,
            active: true,
            link_layer: LinkLayer::Ethernet,
            lid: 0,
            needs_global_route: true,
            mtu: 1024,
            max_message: 1 << 30,
            speed: 100_000,
            gids: gids.collect(),
        }
    }

    #[test]
    fn a_routable_roce_v2_ipv4_gid_wins_wherever_it_stands() {
        let port = port_with(&[
            ("fe80::1", GidKind::RoceV2),
            ("::ffff:169.254.0.9", GidKind::RoceV2),
            ("2001:db8::1", GidKind::RoceV2),
            ("::ffff:192.0.2.1", GidKind::RoceV1),
            ("::ffff:192.0.2.1", GidKind::RoceV2),
        ]);
        assert_eq!(port.gid_towards(None).unwrap().index, 4);
    }

    #[test]
    fn the_gid_in_the_peers_subnet_wins() {
        let port =
            port_with(&[("::ffff:192.0.2.1", GidKind::RoceV2), ("::ffff:198.51.100.1", GidKind::RoceV2)]);
        assert_eq!(port.gid_towards(None).unwrap().index, 0);
        assert_eq!(port.gid_towards(Some(Ipv4Addr::new(198, 51, 100, 7))).unwrap().index, 1);
    }
}
