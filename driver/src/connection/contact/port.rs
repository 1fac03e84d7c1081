//! What one end tells the other of each of its ports, and how that fits in a record.

use std::fmt;
use std::net::Ipv6Addr;

use portcullis_verbs::{Gid, GidKind, Reach};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::record::{put_text, text};
use crate::transport::rc::{PassedOver, Rail};

/// Of a port with more addresses, only the best are told.
const MOST_GIDS: usize = 8;

const KINDS: [GidKind; 3] = [GidKind::InfiniBand, GidKind::RoceV1, GidKind::RoceV2];

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct PortNote {
    /// As `NAME:PORT`.
    pub name: String,
    /// What it offers, or why it is not used.
    pub rail: Result<RailNote, String>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct RailNote {
    pub number: u8,
    pub is_down: bool,
    /// In Mbit/s.
    pub speed: u32,
    pub partition_key: u16,
    /// The best first.
    pub gids: Vec<Gid>,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct PackedGid {
    address: [u8; 16],
    prefix: u8,
    kind: u8,
}

/// A port with no GID is not used, and has the reason in their place.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct PackedPort {
    speed: u32,
    partition_key: u16,
    number: u8,
    is_down: u8,
    count: u32,
    name: [u8; 68],
    gids: [PackedGid; MOST_GIDS],
}

impl PortNote {
    pub fn of_rail(number: u8, rail: &Rail) -> Self {
        let port = rail.current();
        let gids = port.usable_gids().into_iter().take(MOST_GIDS).collect();
        let note = RailNote {
            number,
            is_down: !port.active,
            speed: port.speed,
            partition_key: rail.partition.1,
            gids,
        };
        Self { name: rail.name(), rail: Ok(note) }
    }

    pub fn of_unused(port: &PassedOver) -> Self {
        Self { name: port.name.clone(), rail: Err(port.reason.clone()) }
    }

    pub(super) fn pack(&self) -> PackedPort {
        let mut packed = PackedPort::new_zeroed();
        put_text(&mut packed.name, &self.name);
        match &self.rail {
            Ok(rail) => {
                (packed.speed, packed.partition_key) = (rail.speed, rail.partition_key);
                (packed.number, packed.is_down, packed.count) =
                    (rail.number, rail.is_down.into(), rail.gids.len() as u32);
                for (slot, gid) in packed.gids.iter_mut().zip(&rail.gids) {
                    let kind = KINDS.iter().position(|&kind| kind == gid.kind).unwrap_or(0) as u8;
                    *slot = PackedGid { address: gid.address.octets(), prefix: gid.prefix, kind };
                }
            }
            Err(reason) => put_text(packed.gids.as_mut_bytes(), reason),
        }
        packed
    }

    /// A GID's index and reach matter only to its own end, and do not travel.
    pub(super) fn unpack(packed: &PackedPort) -> Option<Self> {
        let unpack = |gid: &PackedGid| {
            let (address, &kind) = (Ipv6Addr::from(gid.address), KINDS.get(usize::from(gid.kind))?);
            (gid.prefix <= 128).then_some(Gid {
                index: 0,
                address,
                kind,
                prefix: gid.prefix,
                reach: Reach::Network,
            })
        };
        let rail = match packed.gids.get(..packed.count as usize)? {
            [] => Err(text(packed.gids.as_bytes())),
            gids => Ok(RailNote {
                number: packed.number,
                is_down: packed.is_down != 0,
                speed: packed.speed,
                partition_key: packed.partition_key,
                gids: gids.iter().map(unpack).collect::<Option<_>>()?,
            }),
        };
        Some(Self { name: text(&packed.name), rail })
    }
}

impl fmt::Display for PortNote {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rail = match &self.rail {
            Ok(rail) => rail,
            Err(reason) => return write!(formatter, "{}, passed over: {reason}", self.name),
        };
        write!(formatter, "{}", self.name)?;
        let mut shown = Vec::new();
        for gid in &rail.gids {
            if !shown.contains(&gid.address) {
                shown.push(gid.address);
                write!(formatter, ", {gid}")?;
            }
        }
        if rail.gids.iter().any(|gid| gid.kind == GidKind::InfiniBand) {
            write!(formatter, ", partition {:#06x}", rail.partition_key)?;
        }
        formatter.write_str(if rail.is_down { ", whose link is down" } else { "" })
    }
}
