//! What is known about each peer.

use std::collections::VecDeque;
use std::fmt;
use std::net::IpAddr;
use std::ops::{Index, IndexMut};
use std::time::Duration;

use super::contact::{Identity, Line, Session};
use super::mending::Mending;
use super::one_sided::Ledger;
use super::resting::Rest;
use super::resuming::Silence;
use super::routes::Route;
use super::{Connections, Peer, ProcessId, Rank};
use crate::transport::{Link, Traits};
use crate::{Error, FabricKind};

/// How many peers with no rank are known to have gone.
const REMEMBERED: usize = 128;

const UNRANKED: &str = "the peer";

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
    /// It has been up, and its queue pair is being replaced. Traffic waits.
    Mending,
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
    /// The link, while it is up and not [held](Connections::hold).
    pub clear_link: Option<Link>,
    pub link: Option<Link>,
    /// How many of its connections have ended.
    pub life: u32,
    pub id: ProcessId,
    /// The same, as a source is matched.
    bits: u64,
    pub identity: Identity,
    /// Its rank in the latest map that had it, for error messages.
    pub rank: Option<u32>,
    pub stage: Stage,
    pub line: Option<Line>,
    pub ledger: Ledger,
    /// Its [lanes](super::lanes), by number, and how many we have asked for on this connection.
    pub lanes: Vec<Peer>,
    pub lanes_tried: u8,
    /// Its [stripes](super::stripes), as far as any has been wanted.
    pub stripes: Vec<Peer>,
    /// Itself or its lane, once one has been chosen for one-sided work.
    pub direct: Option<Peer>,
    /// The pairs of ports that may reach it, and the number of the one that its queue pair is on.
    pub routes: Box<[Route]>,
    pub route: Option<u8>,
    /// If it is a lane, whether its halves came with parcels.
    pub is_from_parcel: bool,
    /// If it is a lane, the peer that it leads to, and what both ends call it.
    pub owner: Option<Peer>,
    pub number: u8,
    /// How many queue pairs have been offered for it since its first.
    pub epoch: u32,
    pub mending: Option<Box<Mending>>,
    /// When its queue pair failed, if no later one has yet delivered what that left.
    pub troubled_since: Option<Duration>,
    /// What both ends call the connection, and whether this one made its first call. That end leads its repairs.
    pub session: Option<Session>,
    pub leads: bool,
    /// Where it can be called again, besides at its id's address.
    pub listens_on_rails: bool,
    pub addresses: Box<[IpAddr]>,
    pub silence: Option<Box<Silence>>,
    pub rest: Rest,
    /// Whether its latest loss has been [announced](Connections::announce_loss).
    pub is_announced: bool,
    /// Whether its kernel has closed its latest line.
    pub has_hung_up: bool,
    /// Whether another process has seen it die.
    pub is_known_dead: bool,
}

impl PeerState {
    /// Its link has been closed, and the next starts from nothing.
    pub(super) fn forget_link(&mut self, stage: Stage) {
        (self.stage, self.clear_link, self.rest) = (stage, None, Rest::Awake);
        (self.lanes_tried, self.direct, self.route, self.routes) = (0, None, None, Box::default());
        (self.epoch, self.session, self.troubled_since, self.is_from_parcel) = (0, None, None, false);
    }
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
    pub(super) fn all(&self) -> impl ExactSizeIterator<Item = Peer> + use<> {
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

impl Connections {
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
            clear_link: None,
            link: None,
            life: 0,
            id,
            bits: id.to_bits(),
            identity: Identity::default(),
            rank: None,
            stage: Stage::Idle,
            line: None,
            ledger: Ledger::default(),
            lanes: Vec::new(),
            lanes_tried: 0,
            stripes: Vec::new(),
            direct: None,
            routes: Box::default(),
            route: None,
            is_from_parcel: false,
            owner: None,
            number: super::mending::OWN,
            epoch: 0,
            mending: None,
            troubled_since: None,
            session: None,
            leads: false,
            listens_on_rails: false,
            addresses: Box::default(),
            silence: None,
            rest: Rest::Awake,
            is_announced: false,
            has_hung_up: false,
            is_known_dead: false,
        };
        if let Some(peer) = self.peers.vacant.pop() {
            self.peers[peer] = state;
            return peer;
        }
        self.peers.states.push(state);
        Peer(self.peers.states.len() as u32 - 1)
    }

    /// The layers above keep no lost peer that has no rank, and this is one more. Those whose nodes have
    /// ended, or whose connections rest, are forgotten in time, so that a node whose callers come and go does not grow.
    #[cold]
    pub(crate) fn let_go(&mut self, peer: Peer) {
        if self.peers[peer].owner.is_some() {
            return;
        }
        self.peers.departed.retain(|&listed| listed != peer);
        self.peers.departed.push_back(peer);
        while self.peers.departed.len() > REMEMBERED
            && self.is_settled()
            && let Some(oldest) = self.peers.departed.pop_front()
        {
            let state = &self.peers[oldest];
            let is_over = match &state.stage {
                Stage::Lost(loss) => loss.orderly || state.has_hung_up || self.absent.contains(&state.id),
                stage => matches!(stage, Stage::Idle),
            };
            if is_over && state.rank.is_none() {
                self.absent.remove(&state.id);
                self.by_id.remove(&state.id);
                let lanes = std::mem::take(&mut self.peers[oldest].lanes);
                let stripes = std::mem::take(&mut self.peers[oldest].stripes);
                self.peers.vacant.extend(lanes.into_iter().chain(stripes).chain([oldest]));
            }
        }
    }

    #[inline]
    pub(crate) fn id_of(&self, peer: Peer) -> ProcessId {
        self.peers[peer].id
    }

    #[inline(always)]
    pub(crate) fn bits_of(&self, peer: Peer) -> u64 {
        self.peers[peer].bits
    }

    /// The user that a connected peer runs as.
    #[inline]
    pub(crate) fn user_of(&self, peer: Peer) -> u32 {
        self.peers[peer].identity.user
    }

    /// Sets what to call a peer in error messages.
    #[inline]
    pub(crate) fn set_rank(&mut self, peer: Peer, rank: u32) {
        if self.peers[peer].rank.replace(rank).is_none() {
            self.name_in_loss(peer, rank);
        }
    }

    pub(crate) fn rank_of(&self, peer: Peer) -> Option<Rank> {
        self.peers[peer].rank.map(Rank)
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

    #[inline]
    pub(crate) fn link(&self, peer: Peer) -> Option<Link> {
        self.peers[peer].link
    }

    /// How many of a peer's connections have ended. What belongs to an earlier one is stale.
    #[inline]
    pub(crate) fn life(&self, peer: Peer) -> u32 {
        self.peers[peer].life
    }

    /// What the link to a peer is like, while there is one.
    pub(crate) fn traits(&self, peer: Peer) -> Option<Traits> {
        self.link(peer).map(|link| self.transports.traits(link))
    }

    /// The fabric that reaches a peer, while it is connected.
    pub(crate) fn kind_towards(&self, peer: Peer) -> Option<FabricKind> {
        self.traits(peer).map(|traits| traits.kind)
    }

    /// The peers whose connections are up, but for this node itself.
    pub(crate) fn connected(&self) -> Vec<Peer> {
        self.peers.all().filter(|&peer| self.is_up(peer) && self.peers[peer].session.is_some()).collect()
    }

    /// Why a peer was lost, if it was.
    pub(crate) fn failure(&self, peer: Peer) -> Option<Error> {
        if let Stage::Lost(loss) = &self.peers[peer].stage { Some(loss.error.clone()) } else { None }
    }

    /// Whether a peer was lost without a goodbye, after it had connected or on the job's word.
    pub(crate) fn has_failed(&self, peer: Peer) -> bool {
        let state = &self.peers[peer];
        matches!(&state.stage, Stage::Lost(loss) if !loss.orderly)
            && (state.identity.process != 0 || state.is_known_dead)
    }

    /// A peer's rank, process and host, for a person.
    pub(crate) fn name_of(&self, peer: Peer) -> impl fmt::Display {
        &self.peers[peer]
    }
}
