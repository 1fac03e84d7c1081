//! Owned RDMA verbs objects, over a real or a simulated adapter.
//!
//! This crate knows no protocol. [`Adapter`] is the thin layer that a device provides, and the
//! owned types above it ([`Device`], [`Domain`], [`Region`], [`CompletionQueue`], [`QueuePair`]
//! and the rest) keep each other alive, so that they are destroyed in the order verbs demands.
//!
//! Soft-RoCE forgives much that hardware punishes. The types here follow the hardware's rules:
//!
//! - A send-queue slot is free only once a later signalled completion has been polled.
//!   [`QueuePair`] counts slots, and signals often enough that they always come back.
//! - A completion queue that overruns is dead. Every queue reserves its depth in its
//!   [`CompletionQueue`], which adds room without resizing.
//! - A request may overtake an earlier read or atomic unless it is [fenced](SendRequest::fenced).
//! - The bytes of one message land in any order, so only a completion says that they have.
//! - With [relaxed ordering](Access::RELAXED_ORDERING), one write may pass another.
//! - Inline size, read depth, path MTU and GID are probed or negotiated, never assumed.
//!
//! A forked child may drop any of them: it destroys nothing of its parent's.
//!
//! It is the lower half of the `portcullis` crate, and may change in any release: depend on that instead.

mod adapter;
mod any;
mod completion;
mod completion_queue;
mod description;
mod device;
mod error;
mod hardware;
mod interface;
mod memlock;
mod owner;
mod prebuilt;
mod queue_pair;
mod region;
mod request;
mod shared_queue;
#[cfg(feature = "sim")]
pub mod sim;

pub use adapter::{
    Adapter, AsyncEvent, DataPath, Handle, NewQueuePair, Object, Path, PostError, QueuePairShape,
    ReceiveQueue,
};
pub use any::AnyAdapter;
pub use completion::{Completion, Status};
pub use completion_queue::{Channel, CompletionQueue};
pub use description::{Atomics, Capabilities, Description, Gid, GidKind, LinkLayer, Port, Reach};
pub use device::{Device, Domain};
pub use error::{Error, Refusal, Result};
pub use hardware::Hardware;
pub use interface::{Interface, mapped};
pub use memlock::{may_pin_freely, memlock_limit};
pub use owner::Owner;
pub use prebuilt::PrebuiltReceive;
pub use queue_pair::{Endpoint, QueuePair, QueuePairOptions};
pub use region::{Access, Keys, MemoryWindow, Region, Registration};
pub use request::{LocalSlice, Operation, ReceiveRequest, RemoteAddress, SendRequest};
pub use shared_queue::{ReceiveChain, SharedReceiveQueue};
