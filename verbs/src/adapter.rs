//! The calls that a device provides. They mirror libibverbs, and check nothing.

use std::io;
use std::net::Ipv6Addr;
use std::os::fd::RawFd;

use ibverbs_sys::{ibv_cq, ibv_qp, ibv_recv_wr, ibv_send_wr, ibv_srq, ibv_wc};

use crate::{Completion, Description, Gid, Keys, Port, ReceiveRequest, Registration, SendRequest};

/// An adapter's name for one of its objects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Handle(pub usize);

/// The kinds of object that an adapter makes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Object {
    /// A protection domain.
    Domain,
    /// A memory region.
    Region,
    /// A memory window.
    Window,
    /// A completion channel.
    Channel,
    /// A completion queue.
    CompletionQueue,
    /// A shared receive queue.
    SharedReceiveQueue,
    /// A queue pair.
    QueuePair,
}

/// Where receives are posted.
#[derive(Clone, Copy, Debug)]
pub enum ReceiveQueue {
    /// On a queue pair.
    Own(Handle),
    /// On a shared receive queue.
    Shared(Handle),
}

/// What a reliable queue pair is made from.
#[derive(Clone, Copy, Debug)]
pub struct QueuePairShape {
    /// Its protection domain.
    pub domain: Handle,
    /// The completion queue of both its work queues.
    pub completions: Handle,
    /// The queue that its receives come from, if it has none of its own.
    pub shared_receives: Option<Handle>,
    /// The port that it uses.
    pub port: u8,
    /// The place of its partition key in the port's table.
    pub partition_index: u16,
    /// Slots in its send queue.
    pub send_depth: u32,
    /// Slots in its own receive queue.
    pub receive_depth: u32,
    /// Bytes that it is asked to take inline.
    pub inline: u32,
}

/// A new queue pair.
#[derive(Clone, Copy, Debug)]
pub struct NewQueuePair {
    /// The adapter's name for it.
    pub handle: Handle,
    /// Its number.
    pub number: u32,
    /// Bytes that it takes inline, which may be fewer than were asked for.
    pub inline: u32,
}

/// A provider's own data-path functions. Calling them directly spares each post and poll five loads.
#[derive(Clone, Copy, Default)]
pub struct DataPath {
    pub(crate) post_send:
        Option<unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> i32>,
    pub(crate) poll: Option<unsafe extern "C" fn(*mut ibv_cq, i32, *mut ibv_wc) -> i32>,
    pub(crate) post_shared:
        Option<unsafe extern "C" fn(*mut ibv_srq, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> i32>,
}

/// Everything that takes a queue pair to the ready-to-send state.
#[derive(Clone, Copy, Debug)]
pub struct Path {
    /// The local port.
    pub port: u8,
    /// The peer's LID.
    pub lid: u16,
    /// The local GID's index and the peer's GID, where packets carry a global route header.
    pub global: Option<(u8, Ipv6Addr)>,
    /// The traffic class in that header.
    pub traffic_class: u8,
    /// The service level, below 16.
    pub service_level: u8,
    /// The peer's queue pair.
    pub number: u32,
    /// The first packet sequence number that we send.
    pub send_sequence: u32,
    /// The first packet sequence number that the peer sends.
    pub receive_sequence: u32,
    /// The path MTU, in bytes.
    pub mtu: u16,
    /// Reads and atomics that we may have outstanding.
    pub reads_issued: u8,
    /// Reads and atomics that the peer may have outstanding.
    pub reads_served: u8,
    /// A packet is sent again after 4.096 µs times two to this power. At 0 it never is.
    pub timeout_exponent: u8,
    /// How often it is sent again before the request fails.
    pub retries: u8,
}

/// A chain of requests that was posted only in part.
#[derive(Debug)]
pub struct PostError {
    /// How many requests were taken.
    pub posted: usize,
    /// Why the next was not.
    pub cause: io::Error,
}

/// Something that a device reports outside any completion queue.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AsyncEvent {
    /// The device failed, or was removed.
    DeviceFailed,
    /// A port's link went down.
    PortDown(u8),
    /// A port's link came up.
    PortUp(u8),
    /// A queue pair entered the error state.
    QueuePairFailed {
        /// Its number.
        number: u32,
        /// The device's words.
        cause: String,
    },
    /// The queue pair of this number is in the error state, and every shared receive that it took has completed.
    LastReceiveReached(u32),
    /// A completion queue or a shared receive queue died, in the device's words.
    QueueFailed(String),
    /// Something that needs no action, in the device's words.
    Notice(String),
}

/// An open device.
///
/// Programs use the owned types instead, starting from [`Device`](crate::Device).
///
/// # Safety
///
/// Every `unsafe` method has the same contract: each handle came from this adapter, is of the
/// kind that its name says and has not been destroyed, and no two threads use one queue at once.
/// Those that take memory say what they need besides.
#[allow(clippy::missing_safety_doc, clippy::missing_errors_doc, reason = "stated once, above")]
pub trait Adapter: Send + Sync + 'static {
    /// The device, as it was when opened.
    fn description(&self) -> &Description;

    /// A port as it is now, if it can change and the device answers.
    fn survey_port(&self, _number: u8) -> Option<Port> {
        None
    }

    /// Where a GID is in a port's table now. It moves when its address is removed and added again.
    fn find_gid(&self, _port: u8, gid: &Gid) -> Option<u8> {
        Some(gid.index)
    }

    /// How many bytes may be pinned through it, or `None` if there is no limit.
    fn memlock_limit(&self) -> Option<u64> {
        crate::memlock_limit().filter(|_| !crate::may_pin_freely())
    }

    /// The functions that take this adapter's handles as pointers, if it is one that libibverbs drives.
    fn data_path(&self) -> DataPath {
        DataPath::default()
    }

    /// `ibv_alloc_pd`.
    fn create_domain(&self) -> io::Result<Handle>;

    /// `ibv_reg_mr`, or `ibv_reg_dmabuf_mr`. The memory must stay valid for the access that is
    /// granted until the region is destroyed.
    unsafe fn register(&self, domain: Handle, memory: &Registration<'_>) -> io::Result<(Handle, Keys)>;

    /// `ibv_alloc_mw`, for a window of type 2. Returns its first key too.
    unsafe fn create_window(&self, domain: Handle) -> io::Result<(Handle, u32)>;

    /// `ibv_create_comp_channel`, and its descriptor if it has one. Reading it never blocks.
    fn create_channel(&self) -> io::Result<(Handle, Option<RawFd>)>;

    /// Takes and acknowledges a channel's pending notifications, and says whether there were any.
    unsafe fn drain_channel(&self, channel: Handle) -> bool;

    /// `ibv_create_cq`.
    unsafe fn create_completion_queue(&self, depth: u32, channel: Option<Handle>) -> io::Result<Handle>;

    /// `ibv_req_notify_cq`, for the next completion of any kind.
    unsafe fn arm(&self, queue: Handle) -> io::Result<()>;

    /// `ibv_poll_cq`.
    unsafe fn poll(&self, queue: Handle, completions: &mut [Completion]) -> io::Result<usize>;

    /// `ibv_create_srq`.
    unsafe fn create_shared_receive_queue(&self, domain: Handle, depth: u32) -> io::Result<Handle>;

    /// `ibv_create_qp`, then the step to the init state.
    unsafe fn create_queue_pair(&self, shape: &QueuePairShape) -> io::Result<NewQueuePair>;

    /// The steps to the ready-to-receive and ready-to-send states.
    unsafe fn connect(&self, queue_pair: Handle, path: &Path) -> io::Result<()>;

    /// The step to the error state, which flushes what is outstanding.
    unsafe fn disconnect(&self, queue_pair: Handle) -> io::Result<()>;

    /// `ibv_post_send`, of one chain. The memory must stay valid until each request is done.
    unsafe fn post_send(&self, queue_pair: Handle, chain: &[SendRequest]) -> Result<(), PostError>;

    /// `ibv_post_recv` or `ibv_post_srq_recv`. The memory must stay valid until each request is done.
    unsafe fn post_receive(&self, queue: ReceiveQueue, chain: &[ReceiveRequest]) -> Result<(), PostError>;

    /// Destroys an object that nothing depends on any more.
    unsafe fn destroy(&self, kind: Object, handle: Handle);

    /// A descriptor that is readable while [`Self::next_event`] has something, if there is one.
    fn event_descriptor(&self) -> Option<RawFd>;

    /// `ibv_get_async_event`, acknowledged. Never blocks.
    fn next_event(&self) -> Option<AsyncEvent>;
}
