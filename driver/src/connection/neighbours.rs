//! What one-sided work needs of the peers on this host, beyond their rings.
//!
//! A *parcel* is a file of shared memory, handed over the side channel under a label. It has no
//! name and needs no right to trace the peer.
//!
//! Atomics that must go through a neighbour's adapter need a [lane](super::lanes). Each side's half of
//! that rides on a parcel.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use portcullis_verbs::Endpoint;
use sha2::{Digest, Sha256};

use super::contact::Step;
use super::peer::Stage;
use super::{Connections, Peer, ProcessId};
use crate::Result;
use crate::error::error;

pub(super) struct Parcel {
    pub peer: Peer,
    pub label: u64,
    pub file: Option<OwnedFd>,
    pub lane: Option<Endpoint>,
}

impl Connections {
    /// A number that is the same for all nodes which reach each other through shared memory, and
    /// for no others. `None` if this node shares no memory.
    pub(crate) fn neighbourhood(&self) -> Option<u64> {
        self.neighbourhood.as_ref()?;
        // Local lines are abstract sockets, which belong to one network namespace of one kernel.
        let kernel = std::fs::read("/proc/sys/kernel/random/boot_id")
            .unwrap_or_else(|_| self.manager.identity().host.into());
        let namespace = std::fs::metadata("/proc/self/ns/net").map_or(0, |file| file.ino());
        let digest = Sha256::new().chain_update(kernel).chain_update(namespace.to_le_bytes()).finalize();
        digest.first_chunk().map(|bytes| u64::from_le_bytes(*bytes))
    }

    /// Whether the connection to a peer carries traffic, or will again once its link is mended.
    pub(crate) fn is_up(&self, peer: Peer) -> bool {
        matches!(self.peers[peer].stage, Stage::Up | Stage::Mending)
    }

    /// Whether there is a connection to a process, or the start of one.
    pub(crate) fn is_in_touch(&self, id: ProcessId) -> bool {
        self.by_id
            .get(&id)
            .is_some_and(|&peer| self.peers[peer].line.is_some() || self.peers[peer].silence.is_some())
    }

    /// Hands a file to a connected neighbour, with our half of a lane if one is wanted. The
    /// neighbour gets a parcel even if the lane cannot be made, so that it need not wait in vain.
    pub(crate) fn send_parcel(&mut self, peer: Peer, label: u64, file: &Arc<File>, lane: bool) -> Result<()> {
        let half = lane.then(|| self.open_parcel_lane(peer)).transpose();
        let step = Step::Parcel(label, half.as_ref().ok().copied().flatten());
        if let Some(line) = self.peers[peer].line {
            self.hand_over(line, step, vec![file.clone()]);
        }
        half.map(drop)
    }

    /// A neighbour's parcel, once it has come or never will. Our lane is joined to its half.
    pub(crate) fn take_parcel(&mut self, peer: Peer, label: u64) -> Option<Result<OwnedFd>> {
        let Some(position) = self.parcels.iter().position(|it| (it.peer, it.label) == (peer, label)) else {
            return self.failure(peer).map(Err);
        };
        let Parcel { file, lane, .. } = self.parcels.swap_remove(position);
        let joined = lane.map_or(Ok(()), |half| self.join_parcel_lane(peer, &half));
        let missing = || {
            let neighbour = &self.peers[peer];
            error!(System, "the memory of {neighbour} did not arrive; raise the limit with `ulimit -n`")
        };
        Some(joined.and_then(|()| file.ok_or_else(missing)))
    }
}
