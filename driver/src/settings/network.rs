//! What `PORTCULLIS_ADDRESS` names: an address of this host, a subnet that has one, or an interface.

use std::fmt;
use std::net::IpAddr;

use portcullis_verbs::{Interface, mapped};

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Network {
    Address(IpAddr),
    Subnet(IpAddr, u8),
    /// A name, or the start of one.
    Interface(String),
}

/// The bits of an address that a subnet of this length leaves to its hosts.
fn host_bits(address: IpAddr, length: u8) -> Option<u128> {
    let spare = if address.is_ipv4() { 32_u8 } else { 128 }.checked_sub(length)?;
    Some(u128::MAX.unbounded_shr(128 - u32::from(spare)))
}

impl Network {
    pub(super) fn parse(text: &str) -> Option<Self> {
        let (first, length) =
            text.split_once('/').map_or((text, None), |(first, length)| (first, Some(length)));
        let Ok(address) = first.trim_start_matches('[').trim_end_matches(']').parse::<IpAddr>() else {
            let is_name = text.len() < 16
                && text.starts_with(|it: char| it.is_ascii_alphabetic())
                && text.chars().all(|it| it.is_ascii_alphanumeric() || "._-".contains(it));
            return is_name.then(|| Self::Interface(text.to_owned()));
        };
        let Some(length) = length else { return Some(Self::Address(address)) };
        let length = length.parse().ok()?;
        let hosts = host_bits(address, length)?;
        // `ip address` prints the subnet's length after an address.
        let is_subnet = hosts != 0 && mapped(address).to_bits() & hosts == 0;
        Some(if is_subnet { Self::Subnet(address, length) } else { Self::Address(address) })
    }

    /// Those of a host's addresses that it names.
    pub(crate) fn select(&self, mut all: Vec<Interface>) -> Vec<Interface> {
        let is_exact = |name| all.iter().any(|it| it.name.eq_ignore_ascii_case(name));
        let is_whole_name = matches!(self, Self::Interface(name) if is_exact(name));
        all.retain(|it| match self {
            Self::Address(address) => it.address == *address,
            &Self::Subnet(subnet, length) => {
                let difference = mapped(it.address).to_bits() ^ mapped(subnet).to_bits();
                host_bits(subnet, length).is_some_and(|hosts| difference & !hosts == 0)
            }
            Self::Interface(name) if is_whole_name => it.name.eq_ignore_ascii_case(name),
            Self::Interface(start) => it.name.to_ascii_lowercase().starts_with(&start.to_ascii_lowercase()),
        });
        all
    }
}

impl fmt::Display for Network {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => write!(formatter, "the address {address}"),
            Self::Subnet(address, length) => write!(formatter, "the subnet {address}/{length}"),
            Self::Interface(name) => write!(formatter, "the interface {name}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_a_subnet_or_an_interface_selects_its_addresses() {
        let all =
            [("eth1", "10.1.2.3"), ("eth10", "10.1.9.3"), ("ib0", "2001:db8::3")].map(|(name, address)| {
                Interface {
                    name: name.into(),
                    address: address.parse().unwrap(),
                    prefix: 24,
                    is_running: true,
                }
            });
        for (text, expected) in [
            ("10.1.9.0/24", "eth10"),
            ("10.0.0.0/8", "eth1 eth10"),
            ("10.1.9.3/8", "eth10"),
            ("2001:db8::/32", "ib0"),
            ("[2001:db8::3]", "ib0"),
            ("ETH1", "eth1"),
            ("eth", "eth1 eth10"),
            ("192.0.2.0/24", ""),
        ] {
            let selected = Network::parse(text).unwrap().select(all.to_vec());
            assert_eq!(Vec::from_iter(selected.iter().map(|it| &*it.name)).join(" "), expected, "{text}");
        }
        for text in ["10.1.2", "10.0.0.0/33", "eth0/24", "10.1.2.3:80"] {
            assert_eq!(Network::parse(text), None, "{text}");
        }
    }
}
