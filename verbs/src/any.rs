//! One type for every adapter, so that code above need not be generic.

use std::io;
use std::os::fd::RawFd;

#[cfg(feature = "sim")]
use crate::sim::Simulated;
use crate::{
    Adapter, AsyncEvent, Completion, DataPath, Description, Device, Gid, Handle, Hardware, Keys,
    NewQueuePair, Object, Path, Port, PostError, QueuePairShape, ReceiveQueue, ReceiveRequest, Registration,
    SendRequest,
};

/// A real or a simulated adapter. Without the `sim` feature it has one variant, and costs nothing.
///
/// Cargo unifies features, so a library may be built with both. The simulated one is reached through a
/// virtual call, which lets the linker drop the simulator from any program that never starts it.
#[non_exhaustive]
pub enum AnyAdapter {
    /// A device that libibverbs drives.
    Hardware(Hardware),
    /// A device on a simulated network.
    #[cfg(feature = "sim")]
    Simulated(Box<dyn Adapter>),
}

impl Device<AnyAdapter> {
    /// Whether libibverbs drives it, and not the simulator.
    pub fn is_hardware(&self) -> bool {
        matches!(self.adapter(), AnyAdapter::Hardware(_))
    }
}

impl From<Hardware> for AnyAdapter {
    fn from(adapter: Hardware) -> Self {
        Self::Hardware(adapter)
    }
}

#[cfg(feature = "sim")]
impl From<Simulated> for AnyAdapter {
    fn from(adapter: Simulated) -> Self {
        Self::Simulated(Box::new(adapter))
    }
}

/// Keeps the simulator's branch out of the way of the hardware's.
#[cfg(feature = "sim")]
#[cold]
fn unlikely<T>(value: T) -> T {
    value
}

macro_rules! dispatch {
    ($any:ident.$method:ident($($argument:ident),*)) => {
        match $any {
            AnyAdapter::Hardware(adapter) => adapter.$method($($argument),*),
            #[cfg(feature = "sim")]
            AnyAdapter::Simulated(adapter) => unlikely(adapter).$method($($argument),*),
        }
    };
}

macro_rules! forward {
    ($(fn $method:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        #[inline]
        fn $method(&self, $($argument: $type),*) -> $result {
            dispatch!(self.$method($($argument),*))
        }
    )*};
    ($(unsafe fn $method:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        #[inline(always)]
        unsafe fn $method(&self, $($argument: $type),*) -> $result {
            // SAFETY: the caller's promise is the one that the inner adapter needs.
            unsafe { dispatch!(self.$method($($argument),*)) }
        }
    )*};
}

impl Adapter for AnyAdapter {
    forward! {
        fn description() -> &Description;
        fn survey_port(number: u8) -> Option<Port>;
        fn find_gid(port: u8, gid: &Gid) -> Option<u8>;
        fn memlock_limit() -> Option<u64>;
        fn data_path() -> DataPath;
        fn create_domain() -> io::Result<Handle>;
        fn create_channel() -> io::Result<(Handle, Option<RawFd>)>;
        fn event_descriptor() -> Option<RawFd>;
        fn next_event() -> Option<AsyncEvent>;
    }

    forward! {
        unsafe fn register(domain: Handle, memory: &Registration<'_>) -> io::Result<(Handle, Keys)>;
        unsafe fn drain_channel(channel: Handle) -> bool;
        unsafe fn create_completion_queue(depth: u32, channel: Option<Handle>) -> io::Result<Handle>;
        unsafe fn create_window(domain: Handle) -> io::Result<(Handle, u32)>;
        unsafe fn arm(queue: Handle) -> io::Result<()>;
        unsafe fn poll(queue: Handle, completions: &mut [Completion]) -> io::Result<usize>;
        unsafe fn create_shared_receive_queue(domain: Handle, depth: u32) -> io::Result<Handle>;
        unsafe fn create_queue_pair(shape: &QueuePairShape) -> io::Result<NewQueuePair>;
        unsafe fn connect(queue_pair: Handle, path: &Path) -> io::Result<()>;
        unsafe fn disconnect(queue_pair: Handle) -> io::Result<()>;
        unsafe fn post_send(queue_pair: Handle, chain: &[SendRequest]) -> Result<(), PostError>;
        unsafe fn post_receive(queue: ReceiveQueue, chain: &[ReceiveRequest]) -> Result<(), PostError>;
        unsafe fn destroy(kind: Object, handle: Handle) -> ();
    }
}
