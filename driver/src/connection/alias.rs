//! IPv6 hosts, whose addresses do not fit the 32 bits that a process id and a Portals nid have for a host.
//!
//! Such a host's id holds an *alias*: a multicast IPv4 address, which no host can have, made from its address.
//!
//! ```text
//! 1110 │ 12 bits of a hash of the upper 112 │ the lower 16, mixed with more of that hash
//! ```
//!
//! This process remembers the address behind each alias that it meets. Jobs, handshakes, NCCL's handles and an id's
//! text all carry the address. A bare nid from C does not, so it is [looked for](ProcessId::locate).

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, ToSocketAddrs};
use std::sync::LazyLock;

use parking_lot::RwLock;
use portcullis_verbs::Interface;
use rustc_hash::FxHashMap;
use sha2::{Digest, Sha256};

use super::ProcessId;

#[derive(Default)]
struct Book {
    hosts: FxHashMap<Ipv4Addr, Ipv6Addr>,
    /// Two hosts may have one alias. The processes of the one that was met later are told apart by their ports.
    namesakes: FxHashMap<ProcessId, Ipv6Addr>,
}

static BOOK: LazyLock<RwLock<Book>> = LazyLock::new(RwLock::default);

fn alias(address: Ipv6Addr) -> Ipv4Addr {
    let [upper @ .., high, low] = address.octets();
    let hash = Sha256::digest(upper);
    Ipv4Addr::new(0xe0 | hash[0] & 0xf, hash[1], hash[2] ^ high, hash[3] ^ low)
}

/// The address with this alias that differs from `neighbour` only in its last group, if there is one.
fn beside(neighbour: Ipv6Addr, wanted: Ipv4Addr) -> Option<Ipv6Addr> {
    let difference = u16::try_from(alias(neighbour).to_bits() ^ wanted.to_bits()).ok()?;
    Some(Ipv6Addr::from_bits(neighbour.to_bits() ^ u128::from(difference)))
}

/// The addresses in `/etc/hosts`, each with its names.
pub(super) fn hosts_file() -> Vec<(IpAddr, Vec<String>)> {
    let entry = |line: &str| {
        let mut words = line.split('#').next()?.split_whitespace();
        Some((words.next()?.parse().ok()?, words.map(str::to_owned).collect()))
    };
    std::fs::read_to_string("/etc/hosts").unwrap_or_default().lines().filter_map(entry).collect()
}

impl ProcessId {
    /// The id of the process that listens there.
    pub(crate) fn at(address: IpAddr, port: u16) -> Self {
        let address = match address.to_canonical() {
            IpAddr::V4(host) => return Self { host, port },
            IpAddr::V6(address) => address,
        };
        let (id, mut book) = (Self { host: alias(address), port }, BOOK.write());
        if *book.hosts.entry(id.host).or_insert(address) == address {
            book.namesakes.remove(&id);
        } else {
            book.namesakes.insert(id, address);
        }
        id
    }

    /// The IPv6 address that its host stands for, if this process has met it.
    pub(crate) fn ipv6(self) -> Option<Ipv6Addr> {
        let book = self.host.is_multicast().then(|| BOOK.read())?;
        book.namesakes.get(&self).or(book.hosts.get(&self.host)).copied()
    }

    /// Its host's address. An alias that has not been met is looked for in `/etc/hosts`, among the hosts that
    /// `names` lists, and beside this host's own addresses.
    pub(super) fn locate(self, names: &mut Vec<String>) -> Option<IpAddr> {
        if !self.host.is_multicast() {
            return Some(self.host.into());
        }
        let named = std::iter::from_fn(|| names.pop()).flat_map(|name| (name.as_str(), 0).to_socket_addrs());
        let listed = std::iter::once_with(hosts_file).flatten().map(|(address, _)| address);
        let mut known = listed.chain(named.flatten().map(|socket| socket.ip()));
        // Each name is resolved once, so every address on the way is remembered.
        while self.ipv6().is_none() && known.next().map(|address| Self::at(address, 0)).is_some() {}
        let guess = || {
            let own = Interface::all().into_iter().filter(|it| !it.is_link_local());
            own.into_iter()
                .find_map(|it| if let IpAddr::V6(own) = it.address { beside(own, self.host) } else { None })
        };
        self.ipv6().or_else(guess).map(IpAddr::V6)
    }

    /// Appends what another process needs in order to call it: 8 bytes, and 16 more for an IPv6 host.
    pub(crate) fn write(self, bytes: &mut Vec<u8>) {
        bytes.extend(self.to_bits().to_le_bytes());
        if self.host.is_multicast() {
            bytes.extend(self.ipv6().unwrap_or(Ipv6Addr::UNSPECIFIED).octets());
        }
    }

    /// Takes one id that was [written](Self::write) from the start of `bytes`.
    pub(crate) fn read(bytes: &mut &[u8]) -> Option<Self> {
        let id = Self::from_bits(u64::from_le_bytes(bytes.split_off(..8)?.try_into().ok()?));
        if !id.host.is_multicast() {
            return Some(id);
        }
        id.learn(<[u8; 16]>::try_from(bytes.split_off(..16)?).ok()?.into()).then_some(id)
    }

    /// Remembers the address that its host stands for, and says whether it does.
    pub(super) fn learn(self, address: Ipv6Addr) -> bool {
        alias(address) == self.host && Self::at(address.into(), self.port) == self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(text: &str) -> Ipv6Addr {
        text.parse().unwrap()
    }

    #[test]
    fn an_ipv6_id_prints_parses_and_travels_with_its_address() {
        let (six, four): (ProcessId, ProcessId) =
            ("[2001:db8::7]:4000".parse().unwrap(), "192.0.2.1:9".parse().unwrap());
        assert!(six.host.is_multicast() && six.to_string() == "[2001:db8::7]:4000");
        let mut bytes = Vec::new();
        [six, four].iter().for_each(|id| id.write(&mut bytes));
        let mut rest = &bytes[..];
        assert_eq!([(); 3].map(|()| ProcessId::read(&mut rest)), [Some(six), Some(four), None]);
        bytes[20] ^= 1;
        assert_eq!(ProcessId::read(&mut &bytes[..]), None);
    }

    #[test]
    fn a_bare_alias_is_found_beside_a_neighbour_or_among_the_listed_hosts() {
        let (near, far) = (address("2001:db8:1::beef"), address("2001:db8:2:0:5054:ff:fe12:3456"));
        assert_eq!(beside(address("2001:db8:1::1"), alias(near)), Some(near));
        assert_eq!(beside(address("2001:db8:1::1"), alias(far)), None);
        let id = ProcessId { host: alias(far), port: 1 };
        assert_eq!(id.locate(&mut vec![far.to_string(), near.to_string()]), Some(far.into()));
    }

    #[test]
    fn two_hosts_with_one_alias_are_told_apart_by_their_ports() {
        let first = address("2001:db8:3::1");
        let others = (1..).map(|subnet: u128| Ipv6Addr::from_bits(first.to_bits() + (subnet << 16)));
        let second = others.into_iter().find_map(|other| beside(other, alias(first))).unwrap();
        let ids = [ProcessId::at(first.into(), 1), ProcessId::at(second.into(), 2)];
        assert_eq!((ids[0].host, ids.map(ProcessId::ipv6)), (ids[1].host, [Some(first), Some(second)]));
    }
}
