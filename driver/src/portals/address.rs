//! How targets and initiators are named, and the map from ranks to processes.

use std::fmt;
use std::net::Ipv4Addr;
use std::sync::Arc;

use super::state::Portals;
use crate::connection::Peer;
use crate::error::error;
use crate::hint::cold_path;
use crate::{Error, ProcessId, Rank, Result};

/// The other end of an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Address {
    /// On a logical interface.
    Rank(Rank),
    /// On a physical interface.
    Process(ProcessId),
}

impl Address {
    /// What match entries compare.
    #[inline]
    pub(super) fn to_bits(self) -> u64 {
        match self {
            Self::Rank(rank) => rank.0.into(),
            Self::Process(id) => id.to_bits(),
        }
    }
}

impl From<Rank> for Address {
    #[inline]
    fn from(rank: Rank) -> Self {
        Self::Rank(rank)
    }
}

impl From<ProcessId> for Address {
    #[inline]
    fn from(id: ProcessId) -> Self {
        Self::Process(id)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rank(rank) => write!(formatter, "rank {rank}"),
            Self::Process(id) => id.fmt(formatter),
        }
    }
}

/// The initiators that a match entry takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Source {
    /// All of them.
    #[default]
    Any,
    /// One rank, on a logical interface.
    Rank(Rank),
    /// One process, on a physical interface.
    Process(ProcessId),
    /// Every process of a host, on a physical interface.
    Host(Ipv4Addr),
    /// The process with this port on any host, on a physical interface.
    Port(u16),
}

impl From<Rank> for Source {
    #[inline]
    fn from(rank: Rank) -> Self {
        Self::Rank(rank)
    }
}

impl From<ProcessId> for Source {
    fn from(id: ProcessId) -> Self {
        Self::Process(id)
    }
}

impl From<Address> for Source {
    fn from(address: Address) -> Self {
        match address {
            Address::Rank(rank) => Self::Rank(rank),
            Address::Process(id) => Self::Process(id),
        }
    }
}

impl Source {
    /// The bits that an [`Address::to_bits`] must have, and which of them count.
    #[inline(always)]
    pub(super) fn to_pattern(self, logical: bool) -> Result<(u64, u64)> {
        const HOST: u64 = u64::MAX << 32;
        Ok(match (self, logical) {
            (Self::Any, _) => (0, 0),
            (Self::Rank(rank), true) => (rank.0.into(), u64::MAX),
            (Self::Process(id), false) => (id.to_bits(), u64::MAX),
            (Self::Host(host), false) => (ProcessId { host, port: 0 }.to_bits(), HOST),
            (Self::Port(port), false) => (port.into(), !HOST),
            _ => return Err(wrong_addressing(logical)),
        })
    }
}

#[cold]
fn wrong_addressing(logical: bool) -> Error {
    let (kind, wanted) = if logical { ("logical", "ranks") } else { ("physical", "process ids") };
    error!(InvalidArgument, "a {kind} interface names its peers by {wanted}")
}

/// The processes of a logical interface.
pub(super) struct Map {
    pub ids: Arc<[ProcessId]>,
    /// One more than each rank's [`Peer`], or 0 until it is first named.
    peers: Vec<u32>,
    /// This process's rank, or [`NO_RANK`].
    pub own: Rank,
}

pub(super) const NO_RANK: Rank = Rank(u32::MAX);

impl Default for Map {
    fn default() -> Self {
        Self { ids: Arc::default(), peers: Vec::new(), own: NO_RANK }
    }
}

impl Map {
    /// The peer of a rank that has been named before.
    #[inline(always)]
    pub fn known_peer(&self, rank: Rank) -> Option<Peer> {
        self.peers.get(rank.0 as usize)?.checked_sub(1).map(Peer)
    }
}

impl Portals<'_> {
    pub(crate) fn set_map(&mut self, ids: Arc<[ProcessId]>) -> Result<()> {
        if !self.state.kind.is_logical() {
            return Err(wrong_addressing(false));
        }
        if ids.is_empty() || ids.len() >= u32::MAX as usize {
            return Err(error!(InvalidArgument, "a map holds from 1 to 2^32 - 2 ranks, not {}", ids.len()));
        }
        let us = self.core.connections().id();
        let own = ids.iter().position(|&id| id == us).map_or(NO_RANK, |rank| Rank(rank as u32));
        self.state.map = Map { peers: vec![0; ids.len()], ids, own };
        Ok(())
    }

    /// The peer that `address` names.
    #[inline(always)]
    pub(crate) fn resolve(&mut self, address: Address) -> Result<Peer> {
        match address {
            Address::Rank(rank) => match self.state.map.known_peer(rank) {
                Some(peer) => Ok(peer),
                None => self.reborrow().resolve_new(rank),
            },
            Address::Process(_) if self.state.kind.is_logical() => Err(wrong_addressing(true)),
            Address::Process(id) => {
                cold_path();
                Ok(self.core.connections().peer(id))
            }
        }
    }

    /// Lets errors name a peer by its rank in the map, though it has never been addressed.
    #[cold]
    pub(super) fn learn_rank(&mut self, peer: Peer) {
        if self.connections().rank_of(peer).is_none() {
            let id = self.core.connections().id_of(peer);
            let rank = self.state.map.ids.iter().position(|&listed| listed == id);
            rank.into_iter().for_each(|rank| self.core.connections().set_rank(peer, rank as u32));
        }
    }

    #[cold]
    fn resolve_new(self, rank: Rank) -> Result<Peer> {
        let map = &mut self.state.map;
        let id = *map.ids.get(rank.0 as usize).ok_or_else(|| match map.ids.len() {
            _ if !self.state.kind.is_logical() => wrong_addressing(false),
            0 => error!(InvalidArgument, "rank {rank} is unknown: the interface has no map yet"),
            size => error!(InvalidArgument, "rank {rank} is unknown: the ranks are 0 to {}", size - 1),
        })?;
        let peer = self.core.connections().peer(id);
        self.core.connections().set_rank(peer, rank.0);
        map.peers[rank.0 as usize] = peer.0 + 1;
        Ok(peer)
    }
}
