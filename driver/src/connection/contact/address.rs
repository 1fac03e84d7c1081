//! Where a node listens.
//!
//! Its id names both an abstract Unix socket, which leaves no file behind, and a TCP port. The
//! port is opened only by a node with an adapter or with TCP, and only on the id's address and its rails'.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::os::fd::AsRawFd;

use nix::errno::Errno;
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, UnixAddr};
use portcullis_verbs::{Gid, GidKind, Interface, mapped};

use crate::connection::alias::hosts_file;
use crate::error::error;
use crate::forking::Socket;
use crate::settings::Network;
use crate::{ProcessId, Result, Settings};

pub(super) const FLAGS: SockFlag = SockFlag::SOCK_CLOEXEC.union(SockFlag::SOCK_NONBLOCK);

/// Portals programs choose pids below 1024, which are not an ordinary user's TCP ports.
const LOW_PORTS_START_AT: u16 = 28_000;

/// The address to listen on. All processes of a host must choose alike, for equal hosts in their ids make them
/// neighbours in a collective's tree.
///
/// A network that leads to other hosts comes first, and IPv4 before IPv6. Then comes the network of one of these
/// rails, or IP over InfiniBand, which is the likeliest to reach every host that RDMA does.
pub(crate) fn contact_address(settings: &Settings, rails: &[Gid]) -> Result<IpAddr> {
    let mut candidates = match (settings.address, &settings.network) {
        (Some(address), _) => return Ok(address.into()),
        (_, &Some(Network::Address(address))) => return Ok(address),
        _ => Interface::all(),
    };
    // Such an address means nothing without the name of an interface, which differs from host to host.
    candidates.retain(|it| it.is_running && !(it.address.is_ipv6() && it.is_link_local()));
    let present =
        Vec::from_iter(candidates.iter().map(|it| format!("{} {}/{}", it.name, it.address, it.prefix)));
    if let Some(network) = &settings.network {
        candidates = network.select(candidates);
    }
    let (name, named) =
        (nix::unistd::gethostname().unwrap_or_default(), std::cell::LazyCell::new(hosts_file));
    let merit = |it: &&Interface| {
        let rail =
            rails.iter().position(|gid| gid.kind != GidKind::InfiniBand && gid.address == mapped(it.address));
        let is_named = || {
            named.iter().any(|(address, names)| *address == it.address && names.iter().any(|it| name == **it))
        };
        let leads_nowhere = (it.address.is_loopback(), it.is_bridge(), it.is_link_local());
        let is_rdma = (rail.is_none(), !it.name.starts_with("ib"));
        (leads_nowhere, it.address.is_ipv6(), is_rdma, !is_named(), rail)
    };
    match (candidates.iter().min_by_key(merit), &settings.network) {
        (Some(best), _) => Ok(best.address),
        (None, None) => Ok(Ipv4Addr::LOCALHOST.into()),
        (None, Some(network)) => Err(error!(
            Setting,
            "PORTCULLIS_ADDRESS names {network}, where this host has no address that is up; it has {}",
            present.join(", ")
        )),
    }
}

pub(super) fn local_address(ProcessId { host, port }: ProcessId) -> nix::Result<UnixAddr> {
    UnixAddr::new_abstract(format!("portcullis/{host}:{port}").as_bytes())
}

pub(super) fn network_address(host: IpAddr, port: u16) -> SocketAddr {
    SocketAddr::new(host, if port < 1024 { LOW_PORTS_START_AT + port } else { port })
}

/// Takes an id, or any free one if `port` is `None`.
pub(super) fn claim(
    host: IpAddr,
    port: Option<u16>,
    network: bool,
) -> io::Result<(ProcessId, Socket, Option<Socket>)> {
    let mut id = ProcessId::at(host, port.unwrap_or_else(|| fastrand::u16(1024..u16::MAX)));
    let mut listener = None;
    if network {
        let address = port.map_or(SocketAddr::new(host, 0), |port| network_address(host, port));
        let bound = Socket::open(|| {
            let bound = TcpListener::bind(address)?;
            bound.set_nonblocking(true)?;
            id = ProcessId::at(host, port.unwrap_or(bound.local_addr()?.port()));
            io::Result::Ok(bound.into())
        })?;
        listener = Some(bound);
    }
    // To Portals programs the highest port means "any".
    if id.port == u16::MAX {
        return Err(Errno::EADDRINUSE.into());
    }
    let local = stream(AddressFamily::Unix)?;
    socket::bind(local.as_raw_fd(), &local_address(id)?)?;
    Ok((id, local, listener))
}

pub(super) fn listen(address: SocketAddr) -> io::Result<Socket> {
    Socket::open(|| {
        let bound = TcpListener::bind(address)?;
        bound.set_nonblocking(true).map(|()| bound.into())
    })
}

pub(crate) fn stream(family: AddressFamily) -> nix::Result<Socket> {
    Socket::open(|| socket::socket(family, SockType::Stream, FLAGS, None))
}

/// Whether an address is surely another host's.
pub(super) fn is_elsewhere(host: IpAddr) -> bool {
    UdpSocket::bind((host, 0)).is_err_and(|cause| cause.kind() == io::ErrorKind::AddrNotAvailable)
}
