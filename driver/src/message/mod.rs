//! Tagged messages, as in MPI: matched by source and tag, delivered once and in order, in bounded memory.
//!
//! ```
//! use portcullis::message::{ANY_SOURCE, Messenger, Tag};
//! use portcullis::{Job, Rank, Settings};
//!
//! Job::in_threads(2, &Settings::default(), |job| {
//!     let messenger = Messenger::new(job)?;
//!     if messenger.rank() == Rank(0) {
//!         messenger.send(&[1.5_f64, 2.5], Rank(1), Tag(7))?;
//!     } else {
//!         let request = messenger.start_receive(vec![0.0_f64; 4], ANY_SOURCE, Tag(7))?;
//!         let (status, values) = request.wait()?;
//!         assert_eq!(values[..status.count::<f64>()], [1.5, 2.5]);
//!     }
//!     Ok(())
//! })?;
//! # Ok::<(), portcullis::Error>(())
//! ```
//!
//! A short message travels with its header, into its receive or into the receiver's overflow
//! space. The receiver reads a long one, with no call needed from either side. Each sender has a
//! share of that space; beyond it, it sends headers alone, and then waits. If a receiver is overrun
//! all the same, the job recovers and replays what was refused.
//!
//! A request owns its memory until it has ended, so what is in flight cannot be touched:
//!
//! ```compile_fail,E0382
//! # use portcullis::{Rank, message::{Messenger, Tag}};
//! # fn misuse(messenger: &Messenger) -> portcullis::Result<()> {
//! let mut values = vec![1_u8; 1 << 20];
//! let request = messenger.start_send(values, Rank(1), Tag(0))?;
//! values[0] = 2;
//! # request.wait().map(drop)
//! # }
//! ```
//!
//! A slice's borrow would end if the request were forgotten, so it takes a [scope](Messenger::scope):
//!
//! ```compile_fail,E0277
//! # use portcullis::{Rank, message::{Messenger, Tag}};
//! # fn misuse(messenger: &Messenger, values: &mut [u8]) -> portcullis::Result<()> {
//! std::mem::forget(messenger.start_receive(values, Rank(1), Tag(0))?);
//! # Ok(())
//! # }
//! ```
//!
//! Values are plain data, in the sense of the [`zerocopy`] traits: numbers, arrays of them, and
//! structs that derive those traits. They travel as bytes.

// The layout, for readers of the source: `context`, `calls`, `probing`, `request`, `scope`, `several` and `waiting` are
// the public calls. They take the worker, and call the `service`, whose protocols are `sending`,
// `receiving`, `reading`, `overflow`, `recovery` and `stall`. `cancelling`, `dropping`, `unreceived`, `sources` and
// `closing` end operations early. `wire` is what the protocols exchange.

#![deny(unsafe_code)]

mod calls;
mod cancelling;
mod closing;
mod context;
mod dropping;
mod explain;
mod memory;
mod operations;
mod options;
mod overflow;
mod peers;
mod probing;
mod reading;
mod receiving;
mod recovery;
mod request;
mod scope;
mod sending;
mod service;
mod several;
mod sources;
mod stall;
mod status;
mod unreceived;
mod waiting;
mod wire;

pub use context::Messenger;
pub use memory::{Held, Lent, Memory, Source};
pub use options::Options;
pub use probing::Claimed;
pub use request::Request;
pub use scope::Scope;
pub use several::{AnyRequest, wait_all, wait_all_of, wait_any, wait_any_of};
#[doc(hidden)]
pub use status::Statistics;
pub use status::{ANY_SOURCE, ANY_TAG, Status, Tag};
