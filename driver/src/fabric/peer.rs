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

/// How many peers that have said goodbye are known as such.
const REMEMBERED: usize = 128;

const UNRANKED: &str = "the peer";

/// A process that has been named. It stays valid until it is [let go of](Fabric::let_go).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Peer(pub(crate) u32);

/// How far a connection has got.
pub(super) enum Stage {
    Idle,
    /// We are calling it. `wasted` is the time that has gone on calls which failed.
    Dialling {
        wasted: Duration,
    },
    /// Both have proved the secret, and the link is being made.
    Joining,
    Up,
    /// It is gone, but its last frames have yet to be read.
    Parting(Loss),
    Lost(Loss),
}

impl Stage {
    pub(super) const CALLING: Self = Self::Dialling { wasted: Duration::ZERO };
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
    /// Whether its latest loss has been [announced](Fabric::announce_loss).
    pub is_announced: bool,
}

/// Names the peer for a person.
impl fmt::Display for PeerState {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.rank {
            Some(rank) => write!(formatter, "rank {rank} (")?,
            None => write!(formatter, "{UNRANKED} (")?,
        }
        if self.identity.process != 0 {
            write!(formatter, "pid {} on {}, ", self.identity.process, self.identity.host)?;
        }
        write!(formatter, "{})", self.id)
    }
}

#[derive(Default)]
pub(super) struct Peers {
    states: Vec<PeerState>,
    /// Peers that have been let go of, oldest first.
    departed: VecDeque<Peer>,
    /// The places of those that are forgotten.
    vacant: Vec<Peer>,
}

impl Peers {
    pub(super) fn all(&self) -> impl Iterator<Item = Peer> + use<> {
        (0..self.states.len() as u32).map(Peer)
    }
}

impl Index<Peer> for Peers {
    type Output = PeerState;

    #[inline]
    fn index(&self, peer: Peer) -> &PeerState {
        &self.states[peer.0 as usize]
    }
}

impl IndexMut<Peer> for Peers {
    #[inline]
    fn index_mut(&mut self, peer: Peer) -> &mut PeerState {
        &mut self.states[peer.0 as usize]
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
        let state = PeerState {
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
            is_announced: false,
        };
        if let Some(peer) = self.peers.vacant.pop() {
            self.peers[peer] = state;
            return peer;
        }
        self.peers.states.push(state);
        Peer(self.peers.states.len() as u32 - 1)
    }

    /// The layers above keep no lost peer that has no rank, and this is one more. Those that said
    /// goodbye are forgotten in time, so that a node whose callers come and go does not grow.
    #[cold]
    pub(crate) fn let_go(&mut self, peer: Peer) {
        self.peers.departed.retain(|&listed| listed != peer);
        self.peers.departed.push_back(peer);
        while self.peers.departed.len() > REMEMBERED
            && self.notices.is_empty()
            && let Some(oldest) = self.peers.departed.pop_front()
        {
            let state = &self.peers[oldest];
            if matches!(state.stage, Stage::Lost(Loss { orderly: true, .. })) && state.rank.is_none() {
                self.by_id.remove(&state.id);
                self.peers.vacant.push(oldest);
            }
        }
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
        if self.peers[peer].rank.replace(rank).is_none() {
            self.name_in_loss(peer, rank);
        }
    }

    pub(crate) fn has_rank(&self, peer: Peer) -> bool {
        self.peers[peer].rank.is_some()
    }

    /// A peer may have called and been lost before anything here knew its rank.
    #[cold]
    fn name_in_loss(&mut self, peer: Peer, rank: u32) {
        if let Stage::Parting(loss) | Stage::Lost(loss) = &mut self.peers[peer].stage
            && let Some(rest) = loss.error.to_string().strip_prefix(UNRANKED)
        {
            loss.error = Error::new(loss.error.kind(), format_args!("rank {rank}{rest}"));
        }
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

    /// Whether a peer was lost without a goodbye, after it had connected or on the job's word.
    pub(crate) fn has_failed(&self, peer: Peer) -> bool {
        let state = &self.peers[peer];
        matches!(&state.stage, Stage::Lost(loss) if !loss.orderly)
            && (state.identity.process != 0 || self.condemned.iter().any(|(id, _)| *id == state.id))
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
