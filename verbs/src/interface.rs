//! The addresses of this network namespace's interfaces, which RoCE's GIDs stand for.

use std::net::{IpAddr, Ipv6Addr};

use nix::net::if_::{InterfaceFlags, if_nametoindex};
use nix::sys::socket::SockaddrStorage;

/// How container and virtual machine managers name the interfaces that lead only to their guests.
const BRIDGES: [&str; 10] =
    ["docker", "br-", "virbr", "cni", "podman", "lxcbr", "lxdbr", "incusbr", "flannel", "vboxnet"];

/// One address of a network interface.
#[derive(Clone, Debug)]
pub struct Interface {
    /// The interface's name.
    pub name: String,
    /// The address.
    pub address: IpAddr,
    /// How many of its leading bits name its subnet.
    pub prefix: u8,
    /// Whether the interface is up, and has a carrier.
    pub is_running: bool,
}

fn ip(address: &SockaddrStorage) -> Option<IpAddr> {
    address.as_sockaddr_in().map(|it| it.ip().into()).or_else(|| Some(address.as_sockaddr_in6()?.ip().into()))
}

/// An address as a GID holds it.
pub fn mapped(address: IpAddr) -> Ipv6Addr {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped(),
        IpAddr::V6(address) => address,
    }
}

impl Interface {
    /// Every address, in the kernel's order.
    pub fn all() -> Vec<Self> {
        let listed = nix::ifaddrs::getifaddrs().into_iter().flatten();
        let describe = |it: nix::ifaddrs::InterfaceAddress| {
            let prefix = match ip(&it.netmask?)? {
                IpAddr::V4(mask) => mask.to_bits().count_ones(),
                IpAddr::V6(mask) => mask.to_bits().count_ones(),
            };
            Some(Self {
                address: ip(&it.address?)?,
                prefix: prefix as u8,
                is_running: it.flags.contains(InterfaceFlags::IFF_RUNNING),
                name: it.interface_name,
            })
        };
        listed.filter_map(describe).collect()
    }

    /// Whether it leads only to containers or virtual machines of this host, as `docker0` does.
    pub fn is_bridge(&self) -> bool {
        BRIDGES.iter().any(|start| self.name.starts_with(start))
    }

    /// Whether no router forwards its address.
    pub fn is_link_local(&self) -> bool {
        match self.address {
            IpAddr::V4(address) => address.is_link_local(),
            IpAddr::V6(address) => address.is_unicast_link_local(),
        }
    }

    /// The kernel's number for the interface. A second IPv4 address may be labelled `eth0:1`.
    pub(crate) fn index(&self) -> Option<u32> {
        if_nametoindex(self.name.split(':').next()?).ok()
    }
}
