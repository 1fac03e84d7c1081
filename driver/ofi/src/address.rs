//! Addresses as programs see them: a `sockaddr_in` or a `sockaddr_in6`.
//!
//! That names a node. A node's first endpoint needs no more, so a host and a port reach it. Any other has its number
//! in four bytes that such an address leaves unused, behind a mark that tells it from what a program left there.

use std::ffi::CStr;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};

use portcullis::endpoint::Address;

const MARK: [u8; 2] = *b"Pc";
const LENGTHS: [usize; 2] = [size_of::<libc::sockaddr_in>(), size_of::<libc::sockaddr_in6>()];

pub fn length_for(host: IpAddr) -> usize {
    LENGTHS[usize::from(host.is_ipv6())]
}

pub fn encode(socket: SocketAddr, number: u16) -> Vec<u8> {
    let spare = if number == 0 { [[0; 2]; 2] } else { [MARK, number.to_le_bytes()] };
    let (port, spare) = (socket.port().to_be_bytes(), spare.as_flattened());
    match socket.ip() {
        IpAddr::V4(host) => {
            [&(libc::AF_INET as u16).to_ne_bytes(), &port, &host.octets()[..], spare, &[0; 4]].concat()
        }
        IpAddr::V6(host) => {
            [&(libc::AF_INET6 as u16).to_ne_bytes(), &port, spare, &host.octets()[..], &[0; 4]].concat()
        }
    }
}

pub fn encode_endpoint(address: Address) -> Vec<u8> {
    encode(SocketAddr::new(address.node().address(), address.node().port), address.number())
}

pub fn decode(bytes: &[u8]) -> Option<(SocketAddr, u16)> {
    let (&[family @ .., high, low], rest) = bytes.split_first_chunk::<4>()?;
    let (host, spare): (IpAddr, _) = match i32::from(u16::from_ne_bytes(family)) {
        libc::AF_INET if bytes.len() >= LENGTHS[0] => {
            (Ipv4Addr::from(*rest.first_chunk::<4>()?).into(), &rest[4..8])
        }
        libc::AF_INET6 if bytes.len() >= LENGTHS[1] => {
            (Ipv6Addr::from(*rest[4..].first_chunk::<16>()?).into(), &rest[..4])
        }
        _ => return None,
    };
    let number = if spare[..2] == MARK { u16::from_le_bytes([spare[2], spare[3]]) } else { 0 };
    Some((SocketAddr::new(host, u16::from_be_bytes([high, low])), number))
}

pub fn decode_endpoint(bytes: &[u8]) -> Option<Address> {
    decode(bytes).and_then(|(socket, number)| Address::at(socket, number.into()))
}

pub fn unspecified(is_ipv6: bool) -> IpAddr {
    if is_ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() }
}

/// The addresses of a host and a port. The host may be a name, or a whole address as `fi_av_straddr` or `fi_tostr` prints it.
pub fn resolve(node: &CStr, service: Option<&CStr>, is_numeric: bool) -> Vec<(SocketAddr, u16)> {
    let (Ok(node), Some(port)) = (node.to_str(), port_of(service)) else { return Vec::new() };
    let node = node.split_once("://").map_or(node, |(_, rest)| rest);
    if let Ok(address) = node.parse::<Address>() {
        return vec![(SocketAddr::new(address.node().address(), address.node().port), address.number())];
    } else if is_numeric && node.parse::<IpAddr>().is_err() {
        return Vec::new();
    }
    (node, port).to_socket_addrs().into_iter().flatten().map(|socket| (socket, 0)).collect()
}

pub fn port_of(service: Option<&CStr>) -> Option<u16> {
    service.map_or(Some(0), |service| service.to_str().ok()?.parse().ok())
}
