//! What is known about each peer.

use std::collections::VecDeque;
use std::fmt;
use std::ops::{Index, IndexMut};
use std::time::Duration;

use super::contact::{Identity, Line};
use super::inbound::Landing;
use super::links::Route;
use super::one_sided::Ledger;
use super::outbound::Outgoing;
use super::{Fabric, ProcessId};
use crate::{Error, FabricKind};

/// A process that has been named. It stays valid for the fabric's life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Peer(pub(crate) u32);

/// How far a connection has got.
pub(super) enum Stage {
    Idle,
    /// We are calling it. `failing_since` is when it first hung up on us.
    Dialling {
        failing_since: Option<Duration>,
    },
    /// Both have proved the secret, and the link is being made.
    Joining,
    Up,
    /// It is gone, but its last frames have yet to be read.
    Parting(Loss),
    Lost(Loss),
}

#[derive(Clone)]
pub(super) struct Loss {
    pub error: Error,
    /// It said goodbye. Another node may take its id, so the next message dials again.
    pub orderly: bool,
}

pub(super) struct PeerState {
    /// The link, while it is up and nothing waits in the backlog.
    pub clear_route: Option<Route>,
    pub route: Option<Route>,
    pub id: ProcessId,
    pub identity: Identity,
    /// Its rank in the latest map that had it, for error messages.
    pub rank: Option<u32>,
    pub stage: Stage,
    pub line: Option<Line>,
    pub backlog: VecDeque<Outgoing>,
    /// The payload whose frames are arriving.
    pub landing: Option<Landing>,
    /// Payloads that it has been asked to send again, oldest first.
    pub asked_again: VecDeque<Landing>,
    pub ledger: Ledger,
    /// A neighbour's [lane](super::neighbours), or a lane's neighbour.
    pub twin: Option<Peer>,
}

/// Names the peer for a person.
impl fmt::Display for PeerState {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.rank {
            Some(rank) => write!(formatter, "rank {rank} (")?,
            None => write!(formatter, "the peer (")?,
        }
        if self.identity.process != 0 {
            write!(formatter, "pid {} on {}, ", self.identity.process, self.identity.host)?;
        }
        write!(formatter, "{})", self.id)
    }
}

#[derive(Default)]
pub(super) struct Peers(Vec<PeerState>);

impl Peers {
    pub(super) fn all(&self) -> impl Iterator<Item = Peer> + use<> {
        (0..self.0.len() as u32).map(Peer)
    }
}

impl Index<Peer> for Peers {
    type Output = PeerState;

    #[inline]
    fn index(&self, peer: Peer) -> &PeerState {
        &self.0[peer.0 as usize]
    }
}

impl IndexMut<Peer> for Peers {
    #[inline]
    fn index_mut(&mut self, peer: Peer) -> &mut PeerState {
        &mut self.0[peer.0 as usize]
    }
}

impl Fabric {
    /// The peer with this id. Naming it does not connect to it.
    #[inline]
    pub(crate) fn peer(&mut self, id: ProcessId) -> Peer {
        if let Some(&peer) = self.by_id.get(&id) {
            return peer;
        }
        let peer = self.add_peer(id);
        self.by_id.insert(id, peer);
        peer
    }

    #[cold]
    pub(super) fn add_peer(&mut self, id: ProcessId) -> Peer {
        self.peers.0.push(PeerState {
            clear_route: None,
            route: None,
            id,
            identity: Identity::default(),
            rank: None,
            stage: Stage::Idle,
            line: None,
            backlog: VecDeque::new(),
            landing: None,
            asked_again: VecDeque::new(),
            ledger: Ledger::default(),
            twin: None,
        });
        Peer(self.peers.0.len() as u32 - 1)
    }

    #[inline]
    pub(crate) fn id_of(&self, peer: Peer) -> ProcessId {
        self.peers[peer].id
    }

    /// The user that a connected peer runs as.
    #[inline]
    pub(crate) fn user_of(&self, peer: Peer) -> u32 {
        self.peers[peer].identity.user
    }

    /// Tells the fabric what to call a peer in error messages.
    #[inline]
    pub(crate) fn set_rank(&mut self, peer: Peer, rank: u32) {
        self.peers[peer].rank = Some(rank);
    }

    /// How many messages wait for room to a peer.
    #[inline]
    pub(crate) fn backlog(&self, peer: Peer) -> usize {
        self.peers[peer].backlog.len()
    }

    /// The fabric that reaches a peer, while it is connected.
    pub(crate) fn kind_towards(&self, peer: Peer) -> Option<FabricKind> {
        self.peers[peer].route.map(|route| match route {
            Route::Shared(_) => FabricKind::SharedMemory,
            Route::Queued(_) => FabricKind::Verbs,
        })
    }

    /// Why a peer was lost, if it was.
    pub(crate) fn failure(&self, peer: Peer) -> Option<Error> {
        if let Stage::Lost(loss) = &self.peers[peer].stage { Some(loss.error.clone()) } else { None }
    }

    /// Whether a peer was lost after it had connected, and without a goodbye.
    pub(crate) fn has_failed(&self, peer: Peer) -> bool {
        let state = &self.peers[peer];
        matches!(&state.stage, Stage::Lost(loss) if !loss.orderly) && state.identity.process != 0
    }

    /// A peer's rank, process and host, for a person.
    pub(crate) fn name_of(&self, peer: Peer) -> impl fmt::Display {
        &self.peers[peer]
    }

    /// One line on a peer's connection, for a person.
    pub(crate) fn describe(&self, peer: Peer) -> String {
        let state = &self.peers[peer];
        let link = match (&state.stage, state.route, &self.links.queues) {
            (Stage::Parting(loss) | Stage::Lost(loss), ..) => return loss.error.to_string(),
            (Stage::Idle, ..) => "not connected".to_owned(),
            (Stage::Dialling { .. } | Stage::Joining, ..) => "connecting".to_owned(),
            (Stage::Up, Some(Route::Queued(index)), Some(queues)) => {
                format!("verbs, {} credits", queues.credits(index))
            }
            (Stage::Up, ..) => "shm".to_owned(),
        };
        format!("{state}: {link}, {} messages waiting for room", state.backlog.len())
    }
}
