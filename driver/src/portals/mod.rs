//! The Portals 4 interface: match lists, events, counters, atomics and triggered operations.
//!
//! An initiator binds a [`MemoryDescriptor`], and starts a [`Transfer`] to a portal of a target.
//! The target has appended [`MatchEntry`]s to that portal, and the first that matches says where
//! the data goes. Neither side needs to be looking: each learns what happened from [`Event`]s or
//! from [`Counter`]s, and a counter that reaches a threshold can start the next [`Action`].
//!
//! ```text
//! initiator                        target
//!   put(match bits, data) ───────▶   priority list ──▶ entry: data lands; Put event, count
//!   Send event                       overflow list ──▶ entry: data lands; the header waits for
//!                                                      a later append, which gets PutOverflow
//!   Ack event ◀───────────────────   neither ────────▶ dropped, or the portal disables itself
//! ```
//!
//! Operations from one initiator to one target are matched in the order in which they were started.
//! Matching and triggers run on the host's processor, in whichever thread is making progress.
//! Everything starts from an [`Interface`].

// The layout, for readers of the source: `node`, `interface`, `starting` and `waiting` are the public
// calls. They take the `engine`, and call methods of `Portals`, one file for each kind of object.
// `initiator` and `target` are the two halves of the protocol, and `wire` is what they exchange.

#![deny(unsafe_code)]

pub(crate) mod address;
pub(crate) mod arithmetic;
mod awaiting;
mod blocked;
mod claims;
mod closing;
mod counter;
mod descriptor;
pub(crate) mod direct;
#[allow(unsafe_code, reason = "it finds a service by its place, without asking its type")]
pub(crate) mod engine;
mod entry;
mod event;
mod event_queue;
#[allow(unsafe_code, reason = "it registers a hook with the C library")]
mod exiting;
pub(crate) mod explain;
mod express;
mod foreign;
mod futility;
mod handle;
mod initiator;
mod interface;
mod limits;
pub(crate) mod mailbox;
mod match_entry;
mod matching;
pub(crate) mod node;
mod portal;
mod responses;
mod starting;
pub(crate) mod state;
pub(crate) mod table;
mod target;
pub(crate) mod tenant;
pub(crate) mod transfer;
mod trigger;
mod waiting;
mod wire;

pub use address::{Address, Source};
pub use arithmetic::{Complex, Datatype, Element, Operation};
pub use counter::Count;
pub use descriptor::{DescriptorOptions, MemoryDescriptor};
pub use event::{Event, EventKind, Failure};
pub use handle::{Counter, DescriptorHandle, EntryHandle, EventQueue};
pub use interface::Interface;
pub use limits::Limits;
pub use match_entry::{EntryOptions, List, MatchEntry};
pub use portal::{Portal, PortalOptions};
pub use state::{InterfaceKind, Refusals};
pub use transfer::{Ack, Fetch, Transfer};
pub use trigger::Action;
pub use waiting::Bundle;
