//! The state of a worker's endpoints, and the dispatch of what happens to it.

use rustc_hash::FxHashMap;
use slab::Slab;

use super::completion::{Queue, QueueState};
use super::deferred::Deferrals;
use super::flow::Pair;
use super::receiving::{Landing, Posted};
use super::regions::{Region, Serving};
use super::request::Outcome as RequestOutcome;
use super::sending::{Outgoing, Route};
use super::unexpected::Store;
use super::wire::{self, control, kind};
use super::{Address, Key};
use crate::active::{Body, HandlerId, Outcome, Token};
use crate::connection::{Connections, Peer};
use crate::error::error;
use crate::inspect::{Report, Topic};
use crate::node::{Control, Core};
use crate::portals::matching::UnexpectedList;
use crate::portals::service::Service;
use crate::portals::state::Portals;
use crate::portals::table::{Table, Tag};
use crate::portals::wire::Message;
use crate::portals::{Counter, Limits, PortalOptions};
use crate::{Buffer, Error, Node, Result};

/// How many endpoints a node can have open.
pub const MOST_ENDPOINTS: u16 = 1024;

/// Who hears of what peers do to memory through an endpoint.
#[derive(Clone, Copy)]
pub struct Binding {
    /// For the writes and atomics that carry data.
    pub queue: Queue,
    pub writes: Option<Counter>,
    pub reads: Option<Counter>,
}

impl Binding {
    pub const NONE: Self = Self { queue: Queue::NONE, writes: None, reads: None };
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    /// A peer may know its address before it has been opened, so messages are kept for it.
    Unopened,
    Open,
    /// Its transfers have yet to let go of the program's memory.
    Closing,
    Closed,
}

pub(super) struct EndpointState {
    pub stage: Stage,
    pub binding: Binding,
    /// The messages with no tag, and those with one.
    pub unexpected: [UnexpectedList; 2],
}

/// A payload that is moving to or from this node as a target.
pub(super) enum Transit {
    Landing(Landing),
    /// An eager message of several frames that no receive had asked for. It arrives again once it is whole.
    Staging(Message, Buffer),
    Serving(Serving),
}

pub(crate) struct Endpoints {
    /// By number, as far as any has been opened or sent to.
    pub(super) endpoints: Vec<EndpointState>,
    /// By peer, as far as any has needed it.
    pub(super) pairs: Vec<Pair>,
    /// The address that was last named, until any connection ends. Most calls name the same as the one before.
    pub(super) latest: Option<(Address, Peer)>,
    pub(super) outgoing: Slab<Outgoing>,
    /// From one of our endpoints to an address, while there is an unfinished transfer.
    pub(super) routes: FxHashMap<(u16, Address), Route>,
    /// How many transfers wait behind fences, and the bytes of the payloads that have been copied.
    pub(super) fenced: usize,
    pub(super) copied_bytes: usize,
    pub(super) posted: Table<Posted>,
    pub(super) unexpected: Store,
    pub(super) transits: Slab<Transit>,
    pub(super) regions: FxHashMap<Key, Region>,
    /// A closed queue is left empty for the next. A slab would cost each completion three more checks.
    pub(super) queues: Vec<QueueState>,
    pub(super) closed_queues: Vec<Queue>,
    pub(super) requests: Slab<RequestOutcome>,
    pub(super) deferrals: Deferrals,
    /// Room in which an atomic is combined.
    pub(super) scratch: Vec<u8>,
    /// Whether the cause of a loss goes to standard error, for programs that print only a code.
    pub(super) announces_losses: bool,
    pub(super) is_winding_down: bool,
    pub(super) is_exiting: bool,
    /// The sources that probes are waiting for.
    pub(super) probed: Vec<Address>,
}

/// A token is the key of an [`Outgoing`] or of a [`Transit`], above a bit that says which.
pub(super) fn outgoing_token(key: usize) -> Token {
    Token { handler: Endpoints::ID, id: (key as u64) << 1 }
}

impl Endpoints {
    pub(crate) fn install(node: &Node) -> Result<()> {
        let limits = Limits { portal_index: 2 * usize::from(MOST_ENDPOINTS), ..Limits::default() };
        let endpoints = Self {
            endpoints: Vec::new(),
            pairs: Vec::new(),
            latest: None,
            outgoing: Slab::new(),
            routes: FxHashMap::default(),
            fenced: 0,
            copied_bytes: 0,
            posted: Table::new(Tag::Internal, 0),
            unexpected: Store::new(node.settings().overflow_size),
            transits: Slab::new(),
            regions: FxHashMap::default(),
            queues: Vec::new(),
            closed_queues: Vec::new(),
            requests: Slab::new(),
            deferrals: Deferrals::default(),
            scratch: Vec::new(),
            announces_losses: false,
            is_winding_down: false,
            is_exiting: false,
            probed: Vec::new(),
        };
        node.runner().lock().start_service(limits, |_| Ok(endpoints))
    }

    #[inline(always)]
    pub(super) fn peer_of(&mut self, portals: &mut Portals<'_>, address: Address) -> Peer {
        match self.latest {
            Some((latest, peer)) if latest == address => peer,
            _ => self.look_up(portals.connections(), address),
        }
    }

    #[inline(never)]
    fn look_up(&mut self, connections: &mut Connections, address: Address) -> Peer {
        let peer = connections.peer(address.node());
        self.latest = connections.link(peer).map(|_| (address, peer));
        peer
    }

    pub(super) fn start_transit(&mut self, transit: Transit) -> Token {
        Token { handler: Self::ID, id: (self.transits.insert(transit) as u64) << 1 | 1 }
    }

    /// The endpoint with a number that is below [`MOST_ENDPOINTS`].
    pub(super) fn endpoint(&mut self, number: u16) -> &mut EndpointState {
        let stage = if self.is_winding_down { Stage::Closed } else { Stage::Unopened };
        let unopened = || EndpointState { stage, binding: Binding::NONE, unexpected: Default::default() };
        self.endpoints.resize_with(self.endpoints.len().max(usize::from(number) + 1), unopened);
        &mut self.endpoints[usize::from(number)]
    }

    /// Opens the endpoint with the lowest free number.
    pub(super) fn open(&mut self, portals: &mut Portals<'_>) -> Result<u16> {
        self.check_open()?;
        let number = (0..MOST_ENDPOINTS)
            .find(|&number| matches!(self.endpoint(number).stage, Stage::Unopened | Stage::Closed))
            .ok_or_else(|| error!(LimitReached, "all {MOST_ENDPOINTS} endpoints of the node are open"))?;
        if self.endpoint(number).stage == Stage::Unopened {
            for is_tagged in [false, true] {
                portals.open_portal(Some(wire::portal(number, is_tagged)), None, PortalOptions::empty())?;
            }
        }
        self.endpoint(number).stage = Stage::Open;
        Ok(number)
    }

    pub(super) fn check_open(&self) -> Result<()> {
        if self.is_winding_down { Err(error!(Closed, "the node has been closed")) } else { Ok(()) }
    }

    #[inline(never)]
    fn on_other_message(&mut self, portals: &mut Portals<'_>, peer: Peer, message: &Message, payload: &[u8]) {
        match message.kind {
            kind::RESPONSE => self.on_response(portals, peer, message, Ok(payload)),
            kind::WRITE => self.on_write(portals, peer, message, Ok(payload)),
            kind::READ => self.on_read(portals, peer, message),
            kind::ATOMIC | kind::FETCH => self.on_atomic(portals, peer, message, payload),
            _ => wire::reject(portals.connections(), peer),
        }
    }
}

impl Service for Endpoints {
    const ID: HandlerId = HandlerId(6);

    fn advance(&mut self, portals: &mut Portals<'_>) {
        self.do_due_work(portals);
    }

    #[inline(always)]
    fn on_message(&mut self, portals: &mut Portals<'_>, peer: Peer, message: &Message, payload: &[u8]) {
        if message.kind == kind::MESSAGE {
            self.on_eager(portals, peer, message, payload);
        } else {
            self.on_other_message(portals, peer, message, payload);
        }
    }

    fn on_long_message(&mut self, portals: &mut Portals<'_>, message: &Message, body: Body, _: &[u8]) {
        let peer = body.peer();
        match message.kind {
            kind::MESSAGE => self.on_long(portals, message, body),
            kind::RESPONSE => self.on_response(portals, peer, message, Err(body)),
            kind::WRITE => self.on_write(portals, peer, message, Err(body)),
            _ => wire::reject(portals.connections(), peer),
        }
    }

    fn on_done(&mut self, portals: &mut Portals<'_>, peer: Peer, token: u64, outcome: Outcome) {
        let key = (token >> 1) as usize;
        if token & 1 == 0 {
            return self.on_payload_moved(portals, key, outcome);
        }
        match self.transits.remove(key) {
            Transit::Landing(landing) => self.on_landed(portals, peer, landing, outcome),
            Transit::Serving(serving) => self.on_served(portals, peer, serving, outcome),
            Transit::Staging(message, mut whole) if outcome == Outcome::Done => {
                whole.modify(whole.len(), |payload| self.on_other_eager(portals, peer, &message, payload));
            }
            Transit::Staging(..) => {}
        }
    }

    fn on_control(&mut self, portals: &mut Portals<'_>, control: &Control, _: &[u8]) {
        match control.words {
            [control::CREDIT, bytes, is_full] => self.on_credit(portals, control.peer, bytes, is_full != 0),
            [control::WITHDRAW, number, _] => self.on_withdrawal(portals, control.peer, number as u16),
            [control::EXITING, ..] => {
                self.pair(control.peer).is_exiting = true;
                portals.core.mark_ready();
            }
            _ => wire::reject(portals.connections(), control.peer),
        }
    }

    fn on_peer_failure(&mut self, portals: &mut Portals<'_>, peer: Peer, cause: &Error) {
        self.forget_peer(portals, peer, cause);
    }

    fn wind_down(&mut self, portals: &mut Portals<'_>) -> bool {
        self.close_all(portals)
    }

    fn on_exit(&mut self, portals: &mut Portals<'_>) -> bool {
        self.prepare_to_exit(portals)
    }

    fn needs_link(&self, core: &Core, peer: Peer) -> bool {
        let node = core.active.connections.id_of(peer);
        self.pairs.get(peer.0 as usize).is_some_and(|pair| pair.headers > 0 || pair.withheld > 0)
            || self.outgoing.iter().any(|(_, it)| it.peer == peer)
            || self.probed.iter().any(|source| source.node() == node)
            || self.posted.iter().any(|(_, it)| it.source.is_some_and(|source| source.node() == node))
    }

    fn on_rested(&mut self, portals: &mut Portals<'_>, peer: Peer) {
        self.latest = None;
        self.renew_share(portals, peer);
    }

    fn keeps_lost_peers(&self) -> bool {
        false
    }

    fn explain(&mut self, portals: &mut Portals<'_>, report: &mut Report) {
        self.explain_endpoints(portals, report);
    }

    fn describe_wait(&self, topic: Topic) -> Option<String> {
        self.describe_topic(topic)
    }
}
