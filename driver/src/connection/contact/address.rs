//! Where a node listens.
//!
//! Its id names both an abstract Unix socket, which leaves no file behind, and a TCP port. The
//! port is opened only by a node with an adapter, and only on the id's address.

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4, TcpListener, UdpSocket};
use std::os::fd::AsRawFd;

use nix::errno::Errno;
use nix::net::if_::InterfaceFlags;
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, UnixAddr};

use crate::ProcessId;
use crate::forking::Socket;

pub(super) const FLAGS: SockFlag = SockFlag::SOCK_CLOEXEC.union(SockFlag::SOCK_NONBLOCK);

/// Portals programs choose pids below 1024, which are not an ordinary user's TCP ports.
const LOW_PORTS_START_AT: u16 = 28_000;

/// This host's address where no RoCE GID gives one: IP over InfiniBand first, and loopback last.
pub(crate) fn host_address() -> Ipv4Addr {
    let interfaces = nix::ifaddrs::getifaddrs().into_iter().flatten();
    let usable =
        interfaces.filter(|it| it.flags.contains(InterfaceFlags::IFF_RUNNING)).filter_map(|interface| {
            let address = interface.address?.as_sockaddr_in()?.ip();
            Some((
                address.is_loopback(),
                address.is_link_local(),
                !interface.interface_name.starts_with("ib"),
                address,
            ))
        });
    usable
        .min_by_key(|&(loopback, link_local, not_infiniband, _)| (loopback, link_local, not_infiniband))
        .map_or(Ipv4Addr::LOCALHOST, |(.., address)| address)
}

pub(super) fn local_address(id: ProcessId) -> nix::Result<UnixAddr> {
    UnixAddr::new_abstract(format!("portcullis/{id}").as_bytes())
}

pub(super) fn network_address(id: ProcessId) -> SocketAddrV4 {
    SocketAddrV4::new(id.host, if id.port < 1024 { LOW_PORTS_START_AT + id.port } else { id.port })
}

/// Takes an id, or any free one if `port` is `None`.
pub(super) fn claim(
    host: Ipv4Addr,
    port: Option<u16>,
    network: bool,
) -> io::Result<(ProcessId, Socket, Option<Socket>)> {
    let mut id = ProcessId { host, port: port.unwrap_or_else(|| fastrand::u16(1024..u16::MAX)) };
    let mut listener = None;
    if network {
        let address = if port.is_some() { network_address(id) } else { SocketAddrV4::new(host, 0) };
        let bound = Socket::open(|| {
            let bound = TcpListener::bind(address)?;
            bound.set_nonblocking(true)?;
            id.port = port.unwrap_or(bound.local_addr()?.port());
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

pub(super) fn stream(family: AddressFamily) -> nix::Result<Socket> {
    Socket::open(|| socket::socket(family, SockType::Stream, FLAGS, None))
}

/// Whether an address is surely another host's.
pub(super) fn is_elsewhere(host: Ipv4Addr) -> bool {
    UdpSocket::bind((host, 0)).is_err_and(|cause| cause.kind() == io::ErrorKind::AddrNotAvailable)
}
