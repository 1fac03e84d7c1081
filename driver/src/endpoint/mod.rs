//! Tagged messages, and reads and writes of offered memory, between any two [`Node`](crate::Node)s.
//!
//! There is no job. Processes start apart, learn each other's [`Address`]es in any way they like, and come and go.
//!
//! ```
//! use portcullis::endpoint::{Access, Endpoint, Key};
//! use portcullis::{Buffer, Node, Settings};
//!
//! let open = || Endpoint::open(&Node::open(&Settings::default())?);
//! let (server, client) = (open()?, open()?);
//!
//! // The client offers memory, and tells the server its key.
//! let inbox = Buffer::zeroed(5)?;
//! let offer = client.offer(&inbox, Access::WRITE)?;
//! client.send(&[offer.key().0], server.address(), 1)?;
//!
//! let (request, key) = server.receive_vec::<u64>(None, 1, None)?;
//! server.start_write(&Buffer::from_slice(b"hello")?, request.peer, Key(key[0]), 0)?.wait()?;
//! assert_eq!(inbox.to_vec::<u8>(), b"hello");
//! # Ok::<(), portcullis::Error>(())
//! ```
//!
//! Messages from one endpoint to another are matched in the order in which they were sent. Flow control is between
//! each pair of nodes, so a flood of messages that nobody receives takes bounded memory, loses nothing, and holds up
//! no other peer. What involves a peer that has died or left fails with [`PeerFailed`](crate::ErrorKind::PeerFailed).

// The layout, for readers of the source: `calls` and `request` are the public calls, and `domain` has those of the
// libfabric provider. They take the worker, and call the `service`. `sending` and `flow` are the initiator's side of its
// protocol; `receiving`, `unexpected` and `regions` the target's; `wire` is what they exchange. Every operation ends in
// `completion`, and may start from `deferred`. `closing` ends operations early.
#![forbid(unsafe_code)]
#![allow(missing_debug_implementations, reason = "what `raw` has serves only the provider")]

mod address;
mod calls;
mod closing;
#[doc(hidden)]
mod completion;
#[doc(hidden)]
mod deferred;
#[doc(hidden)]
mod domain;
mod explain;
mod flow;
#[doc(hidden)]
mod receiving;
mod regions;
mod request;
mod sending;
#[doc(hidden)]
mod service;
#[doc(hidden)]
mod transfer;
#[doc(hidden)]
mod unexpected;
mod wire;

pub use address::Address;
pub use calls::{Endpoint, Offer};
pub use regions::{Access, Key};
pub use request::{Request, Status};
pub(crate) use service::Endpoints;

/// What the libfabric provider translates to. It is not a stable interface.
#[doc(hidden)]
pub mod raw {
    pub use super::completion::{Completion, Fault, Found, Kind, Marks, Notice, Queue};
    pub use super::deferred::Work;
    pub use super::domain::{Domain, Listener, own_host};
    pub use super::receiving::Receive;
    pub use super::service::{Binding, MOST_ENDPOINTS};
    pub use super::transfer::{LONGEST_ATOMIC, LONGEST_ORDERED, Level, Place, Transfer};
    pub use super::unexpected::Look;
}
