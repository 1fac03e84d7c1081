//! The names of a process: its id, which is also its address, and its rank.

use std::fmt;
use std::net::{AddrParseError, IpAddr, Ipv4Addr, SocketAddr};
use std::str::FromStr;

/// The name of a [`Node`](crate::Node): all that a peer needs to connect to it.
///
/// It prints and parses as `192.0.2.1:40000`, or as `[2001:db8::1]:40000`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ProcessId {
    /// Its host. Portals calls this the nid. An IPv6 host has a multicast address here that stands for its own,
    /// so pass its id to another process as text, which holds the whole address.
    pub host: Ipv4Addr,
    /// Which process of the host it is. Portals calls this the pid.
    pub port: u16,
}

impl ProcessId {
    /// Its host's address, as far as this process knows it.
    #[doc(hidden)]
    pub fn address(self) -> IpAddr {
        self.ipv6().map_or(self.host.into(), IpAddr::V6)
    }

    /// The host in the upper half, the port in the lower.
    #[inline]
    pub(crate) fn to_bits(self) -> u64 {
        u64::from(self.host.to_bits()) << 32 | u64::from(self.port)
    }

    #[inline]
    pub(crate) fn from_bits(bits: u64) -> Self {
        Self { host: Ipv4Addr::from_bits((bits >> 32) as u32), port: bits as u16 }
    }
}

impl fmt::Display for ProcessId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        SocketAddr::new(self.address(), self.port).fmt(formatter)
    }
}

impl fmt::Debug for ProcessId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

impl FromStr for ProcessId {
    type Err = AddrParseError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse().map(|address: SocketAddr| Self::at(address.ip(), address.port()))
    }
}

/// A place in a job or in a map, from 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Rank(pub u32);

impl fmt::Display for Rank {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}
