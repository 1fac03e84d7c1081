//! Links through the adapter: one reliable queue pair for each peer.
//!
//! All of them share one completion queue, one pool of send buffers and, where the device has
//! one, a receive queue. [`credits`] keep a receiver from being overrun, [`sending`] packs frames
//! into work requests, and [`receiving`] turns completions back into frames.

mod choose;
mod credits;
mod ending;
mod packet;
mod pieces;
mod pool;
mod receiving;
mod sending;
mod software;
mod working;

use std::collections::VecDeque;
use std::net::Ipv4Addr;
use std::time::Duration;

use portcullis_topology::Locality;
use portcullis_verbs::{
    AnyAdapter, Channel, Completion, CompletionQueue, Domain, Endpoint, QueuePair, QueuePairOptions,
    ReceiveRequest, SendRequest, SharedReceiveQueue,
};
use rustc_hash::FxHashMap;
use slab::Slab;

pub(crate) use self::choose::Rail;
use self::credits::{Credits, FIRST_WINDOW, WIDEST_WINDOW};
use self::packet::PACKET;
use self::pieces::Pieces;
use self::pool::{Pool, Slot};
use self::receiving::Reading;
use self::sending::{Filling, Held};
use self::software::Vigil;
use super::Peer;
use super::links::Happenings;
use super::memory::Registrar;
use crate::error::error;
use crate::{Result, Settings};

const SEND_DEPTH: u32 = 128;
const SHARED_RECEIVE_DEPTH: u32 = 4096;
const FIRST_COMPLETION_DEPTH: u32 = 1023;

/// Receive buffers that busy peers share, beyond each one's first window.
const SPARE_RECEIVES: usize = 256;

struct Link {
    /// Declared first: once it is gone, the adapter touches none of the memory below.
    queue_pair: QueuePair<AnyAdapter>,
    peer: Peer,
    credits: Credits,
    /// The receives posted on its own queue, if it does not use the shared one.
    own_receives: Option<VecDeque<Slot>>,
    /// The packet that frames are being added to.
    filling: Option<Filling>,
    /// Requests that wait for the doorbell, or for a slot.
    unposted: Vec<SendRequest>,
    /// What each request holds, with its number, oldest first.
    held: VecDeque<(u64, Held)>,
    /// How many requests must be retired for all its one-sided work to be done.
    awaited: u64,
    /// Packets posted since the poll numbered `burst_poll`.
    burst: u32,
    burst_poll: u64,
    /// Whether it is listed in [`Queues::deferred`].
    is_deferred: bool,
    is_broken: bool,
    /// Whether the device has said that it holds no shared receive any more.
    is_drained: bool,
    /// The most bytes that one send may carry.
    longest_packet: usize,
    pieces: Pieces,
    /// Only for soft-RoCE to another host.
    vigil: Option<Box<Vigil>>,
}

/// All the links through one adapter.
pub(super) struct Queues {
    // The queues come before the pools, so that they are destroyed first.
    links: Slab<Link>,
    shared_receives: Option<SharedReceiveQueue<AnyAdapter>>,
    queue: CompletionQueue<AnyAdapter>,
    by_number: FxHashMap<u32, usize>,
    /// Polled completions, of which those in `unhandled` have yet to be looked at.
    completions: Vec<Completion>,
    unhandled: std::ops::Range<usize>,
    reading: Option<Reading>,
    receives: Pool,
    /// Room for the requests of one post of receives.
    receive_chain: Vec<ReceiveRequest>,
    sends: Pool,
    /// The send buffer that takes the results of atomics which nobody reads.
    sink: Slot,
    /// Receives in the shared queue that were posted for peers now gone.
    orphaned_receives: usize,
    spare_receives: usize,
    written_off: usize,
    /// Whether the device is still expected to say when a link is drained.
    reports_draining: bool,
    /// What the device has last said is wrong with it, or with our port.
    outage: Option<String>,
    /// When the links with a [`Vigil`] are next looked at.
    next_round: Option<Duration>,
    /// Links with something to post at the next flush.
    deferred: Vec<usize>,
    flushes: u64,
    traffic_class: u8,
    service_level: u8,
    pub registrar: Registrar,
    pub channel: Channel<AnyAdapter>,
    pub domain: Domain<AnyAdapter>,
    pub rail: Rail,
}

impl Queues {
    pub(super) fn new(rail: Rail, locality: Option<Locality>, settings: &Settings) -> Result<Self> {
        let &Settings { traffic_class, service_level, .. } = settings;
        if service_level > 15 {
            return Err(error!(Setting, "the service level is {service_level}, but must be from 0 to 15"));
        }
        let domain = Domain::new(&rail.device)?;
        let channel = Channel::new(&rail.device)?;
        let mut sends = Pool::new(domain.clone(), None)?;
        Ok(Self {
            links: Slab::new(),
            shared_receives: SharedReceiveQueue::new(&domain, SHARED_RECEIVE_DEPTH)?,
            queue: CompletionQueue::new(&rail.device, FIRST_COMPLETION_DEPTH, Some(&channel))?,
            by_number: FxHashMap::default(),
            completions: vec![Completion::default(); receiving::BATCH],
            unhandled: 0..0,
            reading: None,
            receive_chain: Vec::with_capacity(WIDEST_WINDOW.into()),
            receives: Pool::new(domain.clone(), locality)?,
            sink: sends.take().expect("a new pool has buffers"),
            sends,
            orphaned_receives: 0,
            spare_receives: SPARE_RECEIVES,
            written_off: 0,
            reports_draining: true,
            outage: None,
            next_round: None,
            deferred: Vec::new(),
            flushes: 0,
            traffic_class,
            service_level,
            registrar: Registrar::new(domain.clone()),
            channel,
            domain,
            rail,
        })
    }

    /// Makes a link with its first receives posted. It carries nothing until it is [connected](Self::connect).
    pub(super) fn open(&mut self, peer: Peer, towards: Ipv4Addr, sequence: u32) -> Result<(usize, Endpoint)> {
        // Once the shared queue could fill up, further peers get queues of their own.
        let most_posted = (self.links.len() + 1) * usize::from(FIRST_WINDOW) + SPARE_RECEIVES;
        let shared_receives =
            self.shared_receives.as_ref().filter(|queue| most_posted <= queue.depth() as usize);
        let own_receives = shared_receives.is_none().then(VecDeque::new);
        let options = QueuePairOptions {
            port: &self.rail.port,
            towards: Some(towards),
            send_depth: SEND_DEPTH,
            receive_depth: WIDEST_WINDOW.into(),
            shared_receives,
            sequence,
            traffic_class: self.traffic_class,
            service_level: self.service_level,
        };
        let queue_pair = QueuePair::new(&self.domain, &mut self.queue, &options)?;
        self.stock_receives(FIRST_WINDOW)?;
        let endpoint = *queue_pair.endpoint();
        let index = self.links.insert(Link {
            queue_pair,
            peer,
            credits: Credits::new(),
            own_receives,
            filling: None,
            unposted: Vec::new(),
            held: VecDeque::new(),
            awaited: 0,
            burst: 0,
            burst_poll: 0,
            is_deferred: false,
            is_broken: false,
            is_drained: false,
            longest_packet: PACKET,
            pieces: Pieces::default(),
            vigil: None,
        });
        if let Err(cause) = self.post_receives(index, FIRST_WINDOW) {
            self.links.remove(index);
            return Err(cause);
        }
        self.by_number.insert(endpoint.number, index);
        Ok((index, endpoint))
    }

    pub(super) fn connect(&mut self, index: usize, peer: &Endpoint, patience: Duration) -> Result<()> {
        if self.rail.device.description().is_software {
            return self.connect_in_software(index, peer);
        }
        Ok(self.links[index].queue_pair.connect(peer, patience)?)
    }

    /// Asks for the channel to announce the next completion.
    pub(super) fn arm(&mut self, happenings: &mut Happenings) {
        if let Err(cause) = self.queue.arm() {
            self.break_all(&cause.to_string(), happenings);
        }
    }

    /// Bytes that are pinned for packets and for users' memory.
    pub(super) fn pinned(&self) -> usize {
        self.receives.pinned() + self.sends.pinned() + self.registrar.pinned()
    }

    /// How many packets a link may send now.
    pub(super) fn credits(&self, index: usize) -> u8 {
        self.links[index].credits.held()
    }
}
