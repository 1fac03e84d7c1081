//! The transport through an RDMA adapter: one reliable-connection queue pair (QP) for each peer.
//!
//! All of a worker's QPs share one completion queue (CQ), one pool of send buffers and, where the device
//! has one, a shared receive queue (SRQ). [`credits`] keep a receiver from being overrun, [`sending`] packs
//! frames into work requests, [`receiving`] turns completions back into frames, and [`stock`] replaces the
//! receives that they used. [`one_sided`] work goes over the same QPs. A link keeps a [`journal`], and if its QP fails,
//! another can [`replay`] what had not arrived.

mod adapter;
mod checked_reads;
mod credits;
mod ending;
mod grants;
mod journal;
mod one_sided;
mod packet;
mod pieces;
mod pool;
mod rail;
mod receiving;
mod replay;
mod sending;
mod soft_roce;
mod stock;
#[cfg(test)]
mod tests;
mod thresholds;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use portcullis_topology::Locality;
use portcullis_verbs::{
    AnyAdapter, Channel, Completion, CompletionQueue, Endpoint, Gid, QueuePair, QueuePairOptions, SendRequest,
};
use rustc_hash::FxHashMap;
use slab::Slab;

pub(crate) use self::adapter::Adapter;
use self::adapter::Inbox;
use self::credits::{Credits, FIRST_WINDOW, WIDEST_WINDOW};
pub(crate) use self::ending::DRAINING;
use self::journal::{Journal, LONGEST_INLINE};
pub(crate) use self::one_sided::{Local, ResultWord, Work};
use self::packet::PACKET;
use self::pieces::Pieces;
use self::pool::Pool;
pub(crate) use self::rail::{PassedOver, Rail, Survey};
use self::replay::Salvage;
use self::sending::{Filling, Held};
use self::soft_roce::Watchdog;
use self::stock::{OwnReceives, Stock};
pub(crate) use self::thresholds::READ_UNREGISTERED_FROM;
use super::{Bell, Events, Grant, Pace, Peer, Read, Receiver, Shape, Traits, Transport};
use crate::error::error;
use crate::memory::Exposed;
use crate::{FabricKind, Result, Settings};

const SEND_DEPTH: u32 = 128;

/// The CQ's first part serves 50 links and pins half a mebibyte, or 6 where the memlock limit is low.
fn first_completion_depth(memlock: Option<u64>) -> u32 {
    if memlock.is_some_and(|limit| limit < 64 << 20) { 1023 } else { 8191 }
}

struct Link {
    /// What the peer may read. Its windows go before the QP.
    granted: Slab<Exposed>,
    /// Once it is gone, the adapter touches none of the memory below.
    queue_pair: QueuePair<AnyAdapter>,
    peer: Peer,
    credits: Credits,
    /// The receives posted on its own queue, if it does not use the SRQ.
    own_receives: Option<Box<OwnReceives>>,
    /// The packet that frames are being added to.
    filling: Option<Filling>,
    /// Requests that wait for the doorbell, or for a slot.
    unposted: Vec<SendRequest>,
    /// What each request holds, with its number, oldest first.
    held: VecDeque<(u64, Held)>,
    /// How many requests must be retired for all its one-sided work to be done.
    awaited: u64,
    /// The QP's count of posts at which the burst ends that began after the poll numbered `burst_poll`.
    burst_end: u64,
    burst_poll: u64,
    /// Up to this count, a request may be posted at once and unsignalled. It is 0 unless the link is clear.
    lone_until: u64,
    /// Whether a new request would be the next to be posted: nothing is deferred, unposted or broken.
    is_clear: bool,
    /// Whether it is listed in [`Rc::deferred`].
    is_deferred: bool,
    /// Whether its QP has failed or been stopped, and whether that is past mending.
    is_broken: bool,
    is_condemned: bool,
    /// Whether a request has failed, so that a later success says nothing of those before it.
    has_lost_track: bool,
    /// Whether both of its ends are on one port, so that its packets cross no network.
    is_within_port: bool,
    /// Whether the device has said that it holds no receive of the SRQ any more.
    is_drained: bool,
    longest_inline: u8,
    /// The most bytes that one send may carry.
    longest_packet: usize,
    pieces: Pieces,
    journal: Journal,
    /// Packets that have come. This count and the others go on from those of the link that it has replaced.
    received: u64,
    first_packet: u64,
    first_request: u64,
    /// What it has yet to replay, and how many requests must be retired before all of that has arrived.
    salvage: Option<Box<Salvage>>,
    replay_end: u64,
    /// Until `work_resumes` requests are retired, only `work_done` count as done.
    work_resumes: u64,
    work_done: u64,
    /// Only for soft-RoCE to another host.
    watchdog: Option<Box<Watchdog>>,
}

pub(crate) struct Rc {
    // The queues come before the pools, so that they are destroyed first.
    links: Slab<Link>,
    /// The QPs of closed links, until they have let go of the SRQ.
    draining: Vec<ending::Draining>,
    stock: Stock,
    queue: CompletionQueue<AnyAdapter>,
    /// Each QP's link, by its number. A completion tries the place that the number's low bits point to first.
    by_number: FxHashMap<u32, usize>,
    by_low_bits: [u32; 256],
    /// What the CQ is polled into. The first is the completion in hand.
    polled: [Completion; receiving::BATCH],
    /// Completions that have been polled, and have yet to be looked at.
    unhandled: VecDeque<Completion>,
    /// The link whose packet is being handed over, until it is closed.
    reading: usize,
    /// The links whose windows have been widened, and how many packets have been reviewed.
    widened: Vec<usize>,
    reviews: u32,
    sends: Pool,
    results: one_sided::Results,
    /// What the device has last said is wrong with it, or with our port.
    outage: Option<String>,
    failure: Option<String>,
    /// When the links with a [`Watchdog`] are next looked at.
    next_round: Option<Duration>,
    /// Links with something to post at the next flush.
    deferred: Vec<usize>,
    polls: u64,
    is_bundling: bool,
    /// Whether frames wait for the next flush: in a bundle, or while more arrivals are in hand.
    is_holding: bool,
    traffic_class: u8,
    service_level: u8,
    inbox: Arc<Inbox>,
    pub channel: Channel<AnyAdapter>,
    pub adapter: Arc<Adapter>,
}

/// Indexing a slab would load the text of its panic ahead of every use.
#[cold]
fn no_such_link() -> ! {
    panic!("a closed link is not used")
}

impl Rc {
    /// `bell` is rung when another worker has read an event of the adapter.
    pub(crate) fn new(
        adapter: Arc<Adapter>,
        locality: Option<Locality>,
        bell: Option<Bell>,
        settings: &Settings,
    ) -> Result<Self> {
        let &Settings { traffic_class, service_level, .. } = settings;
        if service_level > 15 {
            return Err(error!(Setting, "the service level is {service_level}, but must be from 0 to 15"));
        }
        let channel = Channel::new(&adapter.rail.device)?;
        let mut sends = Pool::new(&adapter.registrar, None)?;
        Ok(Self {
            links: Slab::new(),
            draining: Vec::new(),
            stock: Stock::new(&adapter.registrar, locality)?,
            queue: CompletionQueue::new(
                &adapter.rail.device,
                first_completion_depth(adapter.rail.device.memlock_limit()),
                Some(&channel),
            )?,
            by_number: FxHashMap::default(),
            by_low_bits: [0; _],
            polled: [Completion::default(); _],
            unhandled: VecDeque::new(),
            reading: receiving::NO_LINK,
            results: one_sided::Results::new(&mut sends),
            sends,
            widened: Vec::new(),
            reviews: 0,
            outage: None,
            failure: None,
            next_round: None,
            deferred: Vec::new(),
            polls: 0,
            is_bundling: false,
            is_holding: false,
            traffic_class,
            service_level,
            inbox: adapter.subscribe(bell),
            channel,
            adapter,
        })
    }

    /// Makes a link with its first receives posted.
    pub(super) fn open(&mut self, peer: Peer, gid: Option<Gid>, sequence: u32) -> Result<(usize, Endpoint)> {
        self.failure.as_ref().map_or(Ok(()), |cause| Err(error!(Device, "{cause}")))?;
        let shared_receives = self.stock.shared_queue_with_room();
        let own_receives = shared_receives.is_none().then(Box::default);
        let options = QueuePairOptions {
            port: &self.adapter.rail.port,
            gid,
            partition_index: self.adapter.rail.partition.0,
            send_depth: SEND_DEPTH,
            receive_depth: u32::from(self.widest_window()) + 1,
            shared_receives,
            sequence,
            traffic_class: self.traffic_class,
            service_level: self.service_level,
        };
        let queue_pair = self
            .adapter
            .registrar
            .making_room(|| QueuePair::new(&self.adapter.domain, &mut self.queue, &options))?;
        let endpoint = *queue_pair.endpoint();
        let mut link = Link {
            longest_inline: queue_pair.max_inline().min(LONGEST_INLINE) as u8,
            granted: Slab::new(),
            queue_pair,
            peer,
            credits: Credits::new(own_receives.is_some()),
            own_receives,
            filling: None,
            unposted: Vec::new(),
            held: VecDeque::new(),
            awaited: 0,
            burst_end: 0,
            burst_poll: u64::MAX,
            lone_until: 0,
            is_clear: true,
            is_deferred: false,
            is_broken: false,
            is_condemned: false,
            has_lost_track: false,
            is_within_port: false,
            is_drained: false,
            longest_packet: PACKET,
            pieces: Pieces::default(),
            journal: Journal::new(),
            received: 0,
            first_packet: 0,
            first_request: 0,
            salvage: None,
            replay_end: 0,
            work_resumes: 0,
            work_done: 0,
            watchdog: None,
        };
        self.stock.provide(&mut link, 0, FIRST_WINDOW)?;
        let index = self.links.insert(link);
        self.by_number.insert(endpoint.number, index);
        Ok((index, endpoint))
    }

    /// A link's own receive queue holds its window, and one receive of slack.
    fn widest_window(&self) -> u8 {
        let depth = self.adapter.rail.device.description().capabilities.max_queue_depth;
        depth.saturating_sub(1).min(WIDEST_WINDOW.into()) as u8
    }

    pub(crate) fn connect(
        &mut self,
        index: usize,
        peer: &Endpoint,
        timeout: Duration,
    ) -> portcullis_verbs::Result<()> {
        self.links[index].is_within_port = peer.gid == self.endpoint(index).gid;
        if self.adapter.rail.device.description().is_software {
            return self.connect_in_software(index, peer);
        }
        self.links[index].queue_pair.connect(peer, timeout)
    }

    pub(crate) fn endpoint(&self, index: usize) -> Endpoint {
        *self.links[index].queue_pair.endpoint()
    }

    pub(super) fn set_bundling(&mut self, is_bundling: bool) {
        (self.is_bundling, self.is_holding) = (is_bundling, is_bundling);
    }

    /// Bytes that are pinned for packets and for users' memory.
    pub(crate) fn pinned(&self) -> usize {
        self.stock.pool.pinned() + self.sends.pinned() + self.adapter.registrar.pinned()
    }
}

impl Transport for Rc {
    #[inline(always)]
    fn try_send(
        &mut self,
        link: usize,
        shape: Shape,
        events: &mut Events,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        self.write(link, shape, events, fill)
    }

    #[inline(always)]
    fn poll(receiver: &mut impl Receiver<Self>, _: Pace) -> bool {
        receiving::poll(receiver)
    }

    fn grant(&mut self, link: usize, piece: Exposed) -> Grant {
        self.open_span(link, piece)
    }

    fn post_grants(&mut self, link: usize, is_awaited: bool, events: &mut Events) -> u64 {
        self.post_binds(link, is_awaited, events)
    }

    fn has_done(&self, link: usize, count: u64) -> bool {
        self.links[link].queue_pair.retired() >= count
    }

    fn revoke(&mut self, link: usize, grant: u32, events: &mut Events) {
        self.close_span(link, grant as usize, events);
    }

    fn read(&mut self, link: usize, read: Read, events: &mut Events) {
        self.start_read(link, read, events);
    }

    fn flush(&mut self, events: &mut Events) {
        self.is_holding = self.is_bundling;
        self.flush_deferred(events);
    }

    fn hold(&mut self) {
        self.is_holding = true;
    }

    fn arm(&mut self, events: &mut Events) -> bool {
        self.take_device_events(events);
        if let Err(cause) = self.queue.arm() {
            self.break_all(&cause.to_string(), events);
        }
        false
    }

    fn has_unread(&mut self, link: usize) -> bool {
        self.collect();
        let number = self.endpoint(link).number;
        self.unhandled.iter().any(|completion| completion.queue_pair() == number)
    }

    fn is_flushed(&mut self, link: usize, events: &mut Events) -> bool {
        self.confirm(link, events)
    }

    fn close(&mut self, link: usize, is_orderly: bool, events: &mut Events) {
        self.remove(link, is_orderly, events);
    }

    fn traits(&self, link: usize) -> Traits {
        Traits {
            kind: FabricKind::Verbs,
            needs_registration: true,
            is_readable: true,
            read_from: thresholds::read_from(self.adapter.rail.port.speed),
            read_attended_from: 0,
            read_pieces_from: 0,
            read_unregistered_from: READ_UNREGISTERED_FROM,
            credits: Some(self.links[link].credits.held()),
        }
    }
}
