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

// The layout, for readers of the source: `interface`, `interfaces`, `starting`, `waiting` and `awaiting` are the
// public calls. They take the worker, and call methods of `Portals`, one file for each kind of object.
// `initiator` and `responses` are one half of the protocol, `admission` and `target` the other, and `wire`
// is what they exchange. `service` gives the layers above an interface of their own.

#![deny(unsafe_code)]

mod address;
pub(crate) mod admission;
pub(crate) mod arithmetic;
mod atomics;
mod awaiting;
mod claims;
mod counter;
mod descriptor;
mod entry;
mod event;
mod event_queue;
pub(crate) mod explain;
mod foreign;
mod futility;
mod handle;
mod initiator;
mod interface;
mod interfaces;
mod limits;
mod match_entry;
pub(crate) mod matching;
mod portal;
mod responses;
pub(crate) mod service;
mod starting;
pub(crate) mod state;
#[allow(unsafe_code, reason = "it spares each look-up two checks")]
pub(crate) mod table;
mod target;
pub(crate) mod transfer;
mod trigger;
mod waiting;
pub(crate) mod wire;

pub use address::{Address, Source};
pub use arithmetic::{Complex, Datatype, Element, Operation};
pub use counter::Count;
pub use descriptor::{DescriptorOptions, MemoryDescriptor};
pub use event::{Event, EventKind, Failure};
pub use handle::{Counter, DescriptorHandle, EntryHandle, EventQueue};
pub use interface::Interface;
pub(crate) use interfaces::Interfaces;
pub use limits::Limits;
pub use match_entry::{EntryOptions, List, MatchEntry};
pub use portal::{Portal, PortalOptions};
pub use state::{InterfaceKind, Refusals};
pub use transfer::{Ack, Fetch, Transfer};
pub use trigger::Action;
pub use waiting::Bundle;
