//! What a device says of itself, and how a port and a GID are chosen from that.

use std::cmp::Reverse;
use std::fmt;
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
    /// Its table of InfiniBand partition keys. The top bit of each marks a full member.
    pub partition_keys: Vec<u16>,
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
    /// How many of the address's 128 bits name its subnet.
    pub prefix: u8,
    /// How far it is likely to lead.
    pub reach: Reach,
}

/// How far a GID is likely to lead. The greater is the better.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    /// Nowhere: it belongs to another network namespace, and the kernel refuses it here.
    Foreign,
    /// Every interface has one, whether or not it was set up.
    LinkLocal,
    /// To the containers of this host, as `docker0` does.
    Bridge,
    /// To other hosts.
    Network,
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

    /// Whether a router would forward its packets.
    pub fn is_routable(&self) -> bool {
        let is_link_local = self.ipv4().map_or(self.address.is_unicast_link_local(), |it| it.is_link_local());
        self.kind == GidKind::RoceV2 && !is_link_local
    }

    /// Whether each is in the other's subnet.
    pub fn shares_subnet(&self, other: &Self) -> bool {
        let common = (self.address.to_bits() ^ other.address.to_bits()).leading_zeros();
        common >= self.prefix.max(other.prefix).into()
    }
}

impl fmt::Display for GidKind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::InfiniBand => "InfiniBand",
            Self::RoceV1 => "RoCE v1",
            Self::RoceV2 => "RoCE v2",
        })
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let prefix = if self.ipv4().is_some() { self.prefix.saturating_sub(96) } else { self.prefix };
        write!(formatter, "{} {}/{prefix}", self.kind, self.address.to_canonical())
    }
}

impl Port {
    /// The GID to use, unless a peer's subnet calls for another: the first of [`Self::usable_gids`].
    pub fn best_gid(&self) -> Option<&Gid> {
        self.gids.iter().filter(|gid| gid.reach != Reach::Foreign).min_by_key(|gid| Self::merit(gid))
    }

    /// The GIDs that lead the farthest: RoCE v2 first, then IPv4. The table's order only breaks ties.
    pub fn usable_gids(&self) -> Vec<Gid> {
        let best = self.best_gid().map(|gid| gid.reach);
        let mut gids = Vec::from_iter(self.gids.iter().copied().filter(|gid| Some(gid.reach) == best));
        gids.sort_by_key(Self::merit);
        gids
    }

    fn merit(gid: &Gid) -> impl Ord + use<> {
        Reverse((gid.reach, gid.kind == GidKind::RoceV2, gid.ipv4().is_some()))
    }

    /// Why it is unlikely to reach another host, though it works.
    pub fn doubt(&self) -> Option<&'static str> {
        match self.best_gid().map(|gid| gid.reach) {
            Some(Reach::Network) => None,
            Some(Reach::Bridge) => Some("it is on a bridge for containers or virtual machines"),
            _ if self.gids.iter().any(|gid| gid.reach == Reach::Foreign && gid.is_routable()) => {
                Some("its addresses belong to another network namespace")
            }
            _ => Some("it has no address; give its network interface one"),
        }
    }

    /// The index and the value of the partition key `wanted`, whose membership bit does not count. By default it
    /// is the first of a full member, for two limited members cannot talk. Ethernet has no partitions.
    ///
    /// # Errors
    ///
    /// The reason, if the table lacks it.
    pub fn partition(&self, wanted: Option<u16>) -> std::result::Result<(u16, u16), String> {
        const NUMBER: u16 = 0x7fff;
        if self.link_layer == LinkLayer::Ethernet {
            return Ok((0, u16::MAX));
        }
        let valid = || (0..).zip(self.partition_keys.iter().copied()).filter(|(_, key)| key & NUMBER != 0);
        let matching = valid().filter(|(_, key)| wanted.is_none_or(|wanted| (wanted ^ key) & NUMBER == 0));
        matching.min_by_key(|&(_, key)| key <= NUMBER).ok_or_else(|| match wanted {
            Some(wanted) => {
                let keys = Vec::from_iter(valid().map(|(_, key)| format!("{key:#06x}"))).join(", ");
                format!("it is not in the partition {wanted:#06x}, but has the keys [{keys}]")
            }
            None => "it is in no partition; check the subnet manager".into(),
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
        let active = candidates().rev().filter(|port| port.active);
        let best = active.max_by_key(|port| (port.best_gid().map(|gid| gid.reach), port.speed));
        best.filter(|port| port.best_gid().is_some())
            .ok_or_else(|| unusable(best.and_then(Port::doubt).unwrap_or_default().into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn port_with(table: &[(&str, GidKind, Reach)]) -> Port {
        let gids = (0..).zip(table).map(|(index, &(text, kind, reach))| Gid {
            index,
            address: text.parse().unwrap(),
            kind,
            prefix: 120,
            reach,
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
            partition_keys: Vec::new(),
        }
    }

    #[test]
    fn a_routable_roce_v2_ipv4_gid_of_this_namespace_wins_wherever_it_stands() {
        let port = port_with(&[
            ("fe80::1", GidKind::RoceV2, Reach::LinkLocal),
            ("::ffff:203.0.113.1", GidKind::RoceV2, Reach::Foreign),
            ("::ffff:172.17.0.1", GidKind::RoceV2, Reach::Bridge),
            ("2001:db8::1", GidKind::RoceV2, Reach::Network),
            ("::ffff:192.0.2.1", GidKind::RoceV1, Reach::Network),
            ("::ffff:192.0.2.1", GidKind::RoceV2, Reach::Network),
        ]);
        assert_eq!(Vec::from_iter(port.usable_gids().iter().map(|gid| gid.index)), [5, 3, 4]);
        let doubt =
            |count| Port { gids: port.gids[..count].to_vec(), ..port.clone() }.doubt().unwrap_or("none");
        for (count, words) in
            [(1, "no address"), (2, "another network namespace"), (3, "bridge"), (4, "none")]
        {
            assert!(doubt(count).contains(words), "{}", doubt(count));
        }
    }

    #[test]
    fn the_partition_is_the_first_of_a_full_member_or_the_one_asked_for() {
        let partition_keys = vec![0x7fff, 0x8000, 0x0002, 0x8001, 0x8002];
        let port = Port { link_layer: LinkLayer::InfiniBand, partition_keys, ..port_with(&[]) };
        let chosen = [None, Some(2), Some(0xffff)].map(|wanted| port.partition(wanted).unwrap());
        assert_eq!(chosen, [(3, 0x8001), (4, 0x8002), (0, 0x7fff)]);
        assert!(port.partition(Some(9)).unwrap_err().ends_with("[0x7fff, 0x0002, 0x8001, 0x8002]"));
    }
}
