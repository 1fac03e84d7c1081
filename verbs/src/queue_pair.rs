//! Reliable queue pairs, and the count of their send-queue slots.

use std::net::Ipv6Addr;
use std::sync::Arc;
use std::time::Duration;

use crate::completion_queue::Reservation;
use crate::device::Owned;
use crate::hardware::{pointer, send};
use crate::prebuilt::InlineSend;
use crate::{
    Adapter, Completion, CompletionQueue, DataPath, Domain, Error, Gid, LinkLayer, NewQueuePair, Object,
    Operation, Path, Port, QueuePairShape, ReceiveQueue, ReceiveRequest, Refusal, Result, SendRequest,
    SharedReceiveQueue,
};

/// No call reports the inline limit, and asking for too much fails, so these are tried in turn. A provider may
/// also grant less than it was asked for, with no error.
const INLINE_SIZES: [u32; 6] = [220, 128, 96, 64, 48, 0];

/// Seven would mean "for ever" on soft-RoCE.
const RETRIES: u8 = 6;

/// How to make a [`QueuePair`].
pub struct QueuePairOptions<'a, A: Adapter> {
    /// The port that it uses.
    pub port: &'a Port,
    /// The GID that it sends from. By default, the port's best.
    pub gid: Option<Gid>,
    /// The place of its partition key in the port's table.
    pub partition_index: u16,
    /// Slots in its send queue.
    pub send_depth: u32,
    /// The most receives that the peer can complete between two polls.
    pub receive_depth: u32,
    /// The queue that its receives come from, in place of one of its own.
    pub shared_receives: Option<&'a SharedReceiveQueue<A>>,
    /// Its first packet sequence number. A random one keeps an old connection's packets out.
    pub sequence: u32,
    /// The traffic class of its packets, where they carry a global route header, as on RoCE.
    pub traffic_class: u8,
    /// Their service level, below 16.
    pub service_level: u8,
}

/// What a peer must know to connect to a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Endpoint {
    /// The port's GID.
    pub gid: Ipv6Addr,
    /// The queue pair's number.
    pub number: u32,
    /// Its first packet sequence number.
    pub sequence: u32,
    /// The port's LID.
    pub lid: u16,
    /// The port's MTU, in bytes.
    pub mtu: u16,
    /// How many reads and atomics it serves at once.
    pub reads_served: u8,
    /// Whether packets to it must carry a global route header.
    pub global: bool,
}

/// A reliable queue pair.
///
/// Requests are numbered from 0 in the order of posting, and complete in that order: one
/// completion retires all the unsignalled requests before it.
pub struct QueuePair<A: Adapter> {
    owned: Owned<A>,
    _room: Reservation<A>,
    data_path: DataPath,
    endpoint: Endpoint,
    port: u8,
    gid: Gid,
    traffic_class: u8,
    service_level: u8,
    inline: u32,
    prebuilt: InlineSend,
    depth: u64,
    posted: u64,
    retired: u64,
    /// The value of `posted` after the latest signalled request.
    signalled: u64,
    /// One in so many requests is signalled, even if none asks to be.
    signal_every: u64,
}

impl<A: Adapter> QueuePair<A> {
    /// Creates a queue pair that takes receives, but is not yet connected.
    ///
    /// # Errors
    ///
    /// [`Error::Memlock`], or if the device refuses.
    ///
    /// # Panics
    ///
    /// If the arguments belong to different devices.
    pub fn new(
        domain: &Domain<A>,
        completions: &mut CompletionQueue<A>,
        options: &QueuePairOptions<'_, A>,
    ) -> Result<Self> {
        let (device, port) = (domain.device(), options.port);
        let shared = options.shared_receives.map(|queue| Arc::clone(&queue.owned));
        let capabilities = device.description().capabilities;
        let gid = options.gid.or(port.best_gid().copied()).ok_or_else(|| Error::Unusable {
            device: device.description().name.clone(),
            reason: format!("port {} has no GID", port.number),
        })?;
        let send_depth = options.send_depth.min(capabilities.max_queue_depth);
        let room = completions.reserve(send_depth + options.receive_depth)?;
        assert!(shared.iter().chain([&room.queue]).all(|it| std::ptr::eq(it.adapter(), device.adapter())));
        let mut shape = QueuePairShape {
            domain: domain.0.handle,
            completions: room.queue.handle,
            shared_receives: shared.as_ref().map(|queue| queue.handle),
            port: port.number,
            partition_index: options.partition_index,
            send_depth,
            receive_depth: if shared.is_some() { 0 } else { options.receive_depth },
            inline: 0,
        };
        let mut created = Err(std::io::ErrorKind::InvalidInput.into());
        for inline in INLINE_SIZES {
            shape.inline = inline;
            // SAFETY: the three handles are this device's, and are kept alive below.
            created = unsafe { device.adapter().create_queue_pair(&shape) };
            if created.is_ok() {
                break;
            }
        }
        let NewQueuePair { handle, number, inline } =
            created.map_err(|cause| Error::pinning("ibv_create_qp", cause, device.memlock_limit()))?;
        let parents = (domain.clone(), shared);
        Ok(Self {
            owned: device.own(Object::QueuePair, handle, parents),
            _room: room,
            data_path: device.adapter().data_path(),
            endpoint: Endpoint {
                gid: gid.address,
                number,
                sequence: options.sequence & 0xff_ffff,
                lid: port.lid,
                mtu: port.mtu,
                reads_served: capabilities.max_reads_served,
                global: port.link_layer == LinkLayer::Ethernet || port.needs_global_route,
            },
            port: port.number,
            gid,
            traffic_class: options.traffic_class,
            service_level: options.service_level,
            inline,
            prebuilt: InlineSend::new(),
            depth: shape.send_depth.into(),
            posted: 0,
            retired: 0,
            signalled: 0,
            signal_every: (shape.send_depth * 3).div_ceil(4).into(),
        })
    }

    /// What the peer must know to connect.
    #[inline]
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// Connects to `peer`. A request fails once the peer has been silent for at most `timeout`.
    ///
    /// # Errors
    ///
    /// If the peer's address cannot be resolved, or the device refuses.
    pub fn connect(&mut self, peer: &Endpoint, timeout: Duration) -> Result<()> {
        self.connect_with(peer, Some(timeout / u32::from(RETRIES + 1)), RETRIES)
    }

    /// Connects to a `peer` that no packet can fail to reach. Nothing is sent again, and nothing times out.
    ///
    /// # Errors
    ///
    /// As for [`Self::connect`].
    pub fn connect_untimed(&mut self, peer: &Endpoint) -> Result<()> {
        self.connect_with(peer, None, RETRIES)
    }

    /// Connects to `peer`, and sends again after at most `pause` of silence. Soft-RoCE then never
    /// gives up, so the caller must: every request is signalled, for it to see which are stuck.
    /// Hardware gives up after eight tries.
    ///
    /// # Errors
    ///
    /// As for [`Self::connect`].
    pub fn connect_tirelessly(&mut self, peer: &Endpoint, pause: Duration) -> Result<()> {
        self.signal_every = 1;
        self.connect_with(peer, Some(pause), RETRIES + 1)
    }

    fn connect_with(&mut self, peer: &Endpoint, pause: Option<Duration>, retries: u8) -> Result<()> {
        let (ours, capabilities) = (&self.endpoint, self.owned.device.description().capabilities);
        let other_subnet = ours.gid.octets()[..8] != peer.gid.octets()[..8];
        let gid_index =
            self.owned.adapter().find_gid(self.port, &self.gid).ok_or_else(|| Error::Unusable {
                device: self.owned.device.description().name.clone(),
                reason: format!(
                    "port {} has lost its address {}",
                    self.port,
                    self.gid.address.to_canonical()
                ),
            })?;
        let path = Path {
            port: self.port,
            lid: peer.lid,
            global: (ours.global || peer.global || other_subnet).then_some((gid_index, peer.gid)),
            traffic_class: self.traffic_class,
            service_level: self.service_level,
            number: peer.number,
            send_sequence: ours.sequence,
            receive_sequence: peer.sequence,
            mtu: ours.mtu.min(peer.mtu),
            reads_issued: capabilities.max_reads_issued.min(peer.reads_served),
            reads_served: ours.reads_served,
            timeout_exponent: pause.map_or(0, |pause| (pause.as_nanos() / 4096).max(2).ilog2().min(31) as u8),
            retries,
        };
        // SAFETY: the queue pair is alive, and `&mut self` keeps other threads out.
        unsafe { self.owned.adapter().connect(self.owned.handle, &path) }
            .map_err(|cause| Error::call("ibv_modify_qp", cause))
    }

    /// Stops all traffic. Outstanding requests complete as flushed. With a shared receive queue, keep it until
    /// [`LastReceiveReached`](crate::AsyncEvent::LastReceiveReached), or a receive that it has taken may be lost.
    ///
    /// # Errors
    ///
    /// If the device is gone.
    pub fn disconnect(&mut self) -> Result<()> {
        // SAFETY: as in `connect`.
        unsafe { self.owned.adapter().disconnect(self.owned.handle) }
            .map_err(|cause| Error::call("ibv_modify_qp", cause))
    }

    /// The most bytes that a request may carry inline.
    #[inline]
    pub fn max_inline(&self) -> usize {
        self.inline as usize
    }

    /// How many more requests fit in the send queue.
    #[inline]
    pub fn room(&self) -> usize {
        (self.depth - (self.posted - self.retired)) as usize
    }

    /// How many requests have been posted: the number of the next one.
    #[inline]
    pub fn posted(&self) -> u64 {
        self.posted
    }

    /// Has its requests numbered from `first`, to go on where another queue pair left off.
    ///
    /// # Panics
    ///
    /// If any has been posted.
    pub fn number_from(&mut self, first: u64) {
        assert_eq!(self.posted, 0);
        (self.posted, self.retired, self.signalled) = (first, first, first);
    }

    /// How many requests are known to be done.
    #[inline]
    pub fn retired(&self) -> u64 {
        self.retired
    }

    /// Whether a completion will come for the latest request.
    pub fn last_is_signalled(&self) -> bool {
        self.signalled == self.posted
    }

    /// Posts a chain of requests with one doorbell. One in each half of the queue's depth is
    /// signalled even if it did not ask to be, so that slots come back.
    ///
    /// # Safety
    ///
    /// Local memory that is not inline must stay valid until its request is retired or the queue
    /// pair is dropped, and no reference may point into memory that a read or an atomic fills.
    ///
    /// # Errors
    ///
    /// [`Error::QueueFull`] if the chain is longer than [`Self::room`], and nothing was posted.
    /// After any other error a part of it may have been, and the queue pair should be dropped.
    #[inline(always)]
    pub unsafe fn post(&mut self, chain: &mut [SendRequest]) -> Result<()> {
        if chain.len() > self.room() {
            return Err(Error::QueueFull);
        }
        for request in chain.iter_mut() {
            (request.id, request.signalled) = self.number(request.signalled);
        }
        // SAFETY: the queue pair is alive and ours alone, and the caller answers for the memory.
        unsafe { self.owned.adapter().post_send(self.owned.handle, chain) }.map_err(|error| {
            self.posted -= (chain.len() - error.posted) as u64;
            self.signalled = self.signalled.min(self.retired);
            Error::call("ibv_post_send", error.cause)
        })
    }

    /// How many requests can have been posted before one finds no room, or has to be signalled.
    #[inline]
    pub fn unsignalled_limit(&self) -> u64 {
        (self.retired + self.depth).min(self.signalled + self.signal_every - 1)
    }

    /// Posts from one to [`Self::max_inline`] bytes as an unsignalled send. [`Self::posted`] must be below
    /// [`Self::unsignalled_limit`].
    ///
    /// # Errors
    ///
    /// As for [`Self::post`].
    #[inline(always)]
    pub fn post_inline(&mut self, bytes: &[u8]) -> Result<(), Refusal> {
        debug_assert!(self.posted < self.unsignalled_limit());
        let Some(post) = self.data_path.post_send else {
            // SAFETY: inline data is not used after the post.
            return unsafe { self.post_by_adapter(SendRequest::inline(Operation::Send, bytes)) };
        };
        self.posted += 1;
        let mut failed = std::mem::MaybeUninit::uninit();
        // SAFETY: the queue pair is alive and ours alone, and inline data is not used after the post.
        Refusal::of(unsafe { post(pointer(self.owned.handle), self.prebuilt.of(bytes), failed.as_mut_ptr()) })
    }

    /// Posts one request, and asks for its completion. There must be [room](Self::room).
    ///
    /// # Errors
    ///
    /// As for [`Self::post`].
    ///
    /// # Safety
    ///
    /// As for [`Self::post`].
    #[inline(always)]
    pub unsafe fn post_signalled(&mut self, request: SendRequest) -> Result<(), Refusal> {
        debug_assert!(self.room() > 0);
        // SAFETY: the queue pair is alive and ours alone, and the caller answers for the memory.
        unsafe {
            let Some(post) = self.data_path.post_send else {
                return self.post_by_adapter(request.signalled());
            };
            let (id, signalled) = self.number(true);
            Refusal::of(send(post, pointer(self.owned.handle), &SendRequest { id, signalled, ..request }))
        }
    }

    /// # Safety
    ///
    /// As for [`Self::post`].
    #[cold]
    unsafe fn post_by_adapter(&mut self, request: SendRequest) -> Result<(), Refusal> {
        // SAFETY: the caller's promise.
        match unsafe { self.post(&mut [request]) } {
            Ok(()) => Ok(()),
            Err(Error::Call { source, .. }) => Refusal::of(source.raw_os_error().unwrap_or(libc::EIO)),
            Err(_) => Refusal::of(libc::ENOMEM),
        }
    }

    /// Counts a request, and returns its id and whether it is signalled.
    #[inline(always)]
    fn number(&mut self, wants_signal: bool) -> (u64, bool) {
        self.posted += 1;
        let is_signalled = wants_signal || self.posted - self.signalled >= self.signal_every;
        if is_signalled {
            self.signalled = self.posted;
        }
        (self.posted, is_signalled)
    }

    /// Frees the slots of the request that `completion` ends, and of all before it.
    /// It must be a send-side completion of this queue pair.
    #[inline]
    pub fn retire(&mut self, completion: &Completion) {
        self.retired = completion.id().min(self.posted).max(self.retired);
    }

    /// Posts receives on a queue pair that has a receive queue of its own.
    ///
    /// # Safety
    ///
    /// No reference may point into a buffer until its completion is polled or the queue pair is dropped.
    ///
    /// # Errors
    ///
    /// If the queue is full, or the queue pair uses a shared one.
    #[inline]
    pub unsafe fn post_receive(&mut self, chain: &[ReceiveRequest]) -> Result<()> {
        // SAFETY: as in `post`.
        unsafe { self.owned.adapter().post_receive(ReceiveQueue::Own(self.owned.handle), chain) }
            .map_err(|error| Error::call("ibv_post_recv", error.cause))
    }
}
