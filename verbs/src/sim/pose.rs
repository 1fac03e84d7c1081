//! The kinds of device that the simulator can pose as.

use std::net::{Ipv4Addr, Ipv6Addr};

use crate::{Atomics, Capabilities, Description, Gid, GidKind, LinkLayer, Port, Reach};

/// What a simulated device claims to be, and is then held to.
#[derive(Clone, Copy, Debug)]
pub struct Pose {
    /// Its limits and optional features.
    pub capabilities: Capabilities,
    /// The most bytes that it takes inline. As on hardware, only a failed creation tells.
    pub max_inline: u32,
    /// Whether asking for more gets that many with no error, as on hfi1.
    pub trims_inline: bool,
    /// Whether it has memory windows of type 2.
    pub has_windows: bool,
    /// Whether it claims shared receive queues, and then fails to make one.
    pub refuses_shared_queues: bool,
    /// Whether it is soft-RoCE, which can try for ever, and then has [faults of its own](super#soft-roce).
    pub is_software: bool,
    /// What its port is cabled to.
    pub link_layer: LinkLayer,
    /// Whether its InfiniBand port needs a global route header.
    pub needs_global_route: bool,
    /// Whether its RoCE port's first GIDs are link-local or RoCE v1, and reach no other host.
    pub unroutable_first_gid: bool,
    /// Its port's MTU, in bytes.
    pub mtu: u16,
    /// How many bytes of regions and queues it may pin.
    pub memlock: Option<u64>,
}

impl Default for Pose {
    /// A RoCE adapter with every feature, whose atomics are not atomic against the processor's.
    fn default() -> Self {
        Self {
            capabilities: Capabilities {
                reliable_connections: true,
                max_queue_pairs: 1 << 17,
                max_queue_depth: 1 << 15,
                max_completions: (1 << 22) - 1,
                max_shared_receives: (1 << 15) - 1,
                max_reads_issued: 16,
                max_reads_served: 16,
                atomics: Atomics::Device,
            },
            max_inline: 512,
            trims_inline: false,
            has_windows: true,
            refuses_shared_queues: false,
            is_software: false,
            link_layer: LinkLayer::Ethernet,
            needs_global_route: false,
            unroutable_first_gid: false,
            mtu: 4096,
            memlock: None,
        }
    }
}

impl Pose {
    /// The devices that portable code must cope with, by name. The first is the default.
    pub fn catalogue() -> [(&'static str, Self); 9] {
        let roce = Self::default();
        let infiniband = Self { link_layer: LinkLayer::InfiniBand, ..roce };
        let with = |capabilities| Self { capabilities, ..roce };
        [
            ("roce", roce),
            ("no-inline", Self { max_inline: 0, trims_inline: true, has_windows: false, ..roce }),
            ("inline-101", Self { max_inline: 101, ..roce }),
            ("no-srq", with(Capabilities { max_shared_receives: 0, ..roce.capabilities })),
            ("no-atomics", with(Capabilities { atomics: Atomics::None, ..roce.capabilities })),
            ("infiniband", infiniband),
            (
                "infiniband-grh",
                Self {
                    needs_global_route: true,
                    has_windows: false,
                    refuses_shared_queues: true,
                    ..infiniband
                },
            ),
            ("unroutable-first-gid", Self { unroutable_first_gid: true, ..roce }),
            (
                "soft-roce",
                Self {
                    is_software: true,
                    mtu: 1024,
                    ..with(Capabilities { max_completions: 32_767, ..roce.capabilities })
                },
            ),
        ]
    }

    /// The entry of the [catalogue](Self::catalogue) with this name.
    pub fn named(name: &str) -> Option<Self> {
        Self::catalogue().into_iter().find_map(|(found, pose)| (found == name).then_some(pose))
    }

    /// The devices of one host share its addresses, as processes share an adapter.
    pub(super) fn describe(&self, host: Ipv4Addr, speed: u32) -> Description {
        let guid = 0x0200_0000_0000_0000 | u64::from(host.to_bits());
        let link_local = Ipv6Addr::from_bits(0xfe80 << 112 | u128::from(guid));
        let mapped = host.to_ipv6_mapped();
        let infiniband = self.link_layer == LinkLayer::InfiniBand;
        let table: &[_] = if infiniband {
            &[(link_local, GidKind::InfiniBand)]
        } else if self.unroutable_first_gid {
            &[
                (link_local, GidKind::RoceV1),
                (link_local, GidKind::RoceV2),
                (mapped, GidKind::RoceV1),
                (mapped, GidKind::RoceV2),
            ]
        } else {
            &[(mapped, GidKind::RoceV2)]
        };
        // Ethernet's hosts are a router apart.
        let gid = |(index, &(address, kind)): (u8, &(Ipv6Addr, GidKind))| {
            let reach = if infiniband || address == mapped { Reach::Network } else { Reach::LinkLocal };
            Gid { index, address, kind, prefix: if address == mapped { 128 } else { 64 }, reach }
        };
        let port = Port {
            number: 1,
            active: true,
            link_layer: self.link_layer,
            // Unicast LIDs run from 1 to 0xbfff.
            lid: if infiniband { (host.to_bits() % 0xbfff) as u16 + 1 } else { 0 },
            needs_global_route: !infiniband || self.needs_global_route,
            mtu: self.mtu,
            max_message: 1 << 30,
            speed,
            gids: (0..).zip(table).map(gid).collect(),
            partition_keys: vec![0xffff],
        };
        Description {
            name: "sim0".into(),
            guid,
            is_software: self.is_software,
            capabilities: self.capabilities,
            ports: vec![port],
        }
    }
}
