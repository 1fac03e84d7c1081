//! Portals 4 for ordinary InfiniBand and RoCE adapters, from user space.
//!
//! A [`Job`] is a set of ranks that a launcher has started. Each has a [`Node`], which reaches its
//! peers through shared memory or the adapter. On that stand four ways to communicate:
//!
//! | To | Use |
//! |---|---|
//! | Send and receive by source and tag | [`message`] |
//! | Synchronise, broadcast, reduce and gather | [`Group`] |
//! | Read and write a rank's memory without its help | [`window`] |
//! | Build a protocol from match lists, counters and triggered operations | [`portals`] |
//!
//! Processes that start apart, and come and go, need no job: they talk through an [`endpoint`].
//!
//! ```
//! use portcullis::portals::{MatchEntry, MemoryDescriptor, PortalOptions, Transfer};
//! use portcullis::{Buffer, Job, Rank, Settings};
//!
//! Job::in_threads(2, &Settings::default(), |job| {
//!     let interface = job.interface()?;
//!     let portal = interface.open_portal(None, None, PortalOptions::empty())?;
//!     let (inbox, arrived) = (Buffer::zeroed(5)?, interface.create_counter()?);
//!     interface.append(portal, MatchEntry::new(&inbox).counting(arrived))?;
//!     job.barrier()?;
//!
//!     if job.rank() == Rank(0) {
//!         let hello = interface.bind(MemoryDescriptor::new(&Buffer::from_slice(b"hello")?))?;
//!         interface.put(&Transfer::new(hello, 5, Rank(1), portal))?;
//!     } else {
//!         interface.wait_counter(arrived, 1, None)?;
//!         assert_eq!(inbox.to_vec::<u8>(), b"hello");
//!     }
//!     Ok(())
//! })?;
//! # Ok::<(), portcullis::Error>(())
//! ```
//!
//! # Waiting
//!
//! | Name | Meaning |
//! |---|---|
//! | `start_…` | Returns at once with a request: a [`Pending`] or a [`message::Request`]. |
//! | `test`, `wait`, `wait_timeout`, `.await` | Look at a request once, wait for it, wait for a while, or await it on any executor. |
//! | `try_…` | Looks once, and returns `None` if there is nothing yet. |
//! | `poll_…` | Waits on several objects, and returns `None` at the time-out. |
//! | `…_async` | The same call as a future, for any executor. |
//!
//! A time-out is the last argument, and is a `Duration`, or `None` for ever. A window has
//! [one for all its waits](window::Window::set_timeout), as a socket does. Operations move on while
//! the program computes, unless it has chosen [`ProgressMode::Manual`].
//!
//! # Errors
//!
//! There is one [`Error`]. Besides the kinds that its own documentation names, any call that waits
//! can fail with [`Aborted`](ErrorKind::Aborted), any that waits for a certain peer with
//! [`PeerFailed`](ErrorKind::PeerFailed), and any that needs the adapter or the operating system with
//! [`Device`](ErrorKind::Device) or [`System`](ErrorKind::System). A wrong argument is an error, and
//! not a panic.
//!
//! # Memory
//!
//! Nothing here needs `unsafe`, except to [wrap memory](Buffer::from_raw_parts) that something else
//! owns. What a peer can write is a [`Buffer`], or belongs to a request until that has ended. So any
//! value may be dropped or forgotten at any time, and sent to or shared with any thread.
//!
//! Values travel as bytes, so their types must be plain data in the sense of [`zerocopy`]:
//!
//! ```
//! use portcullis::zerocopy::{FromBytes, Immutable, IntoBytes};
//!
//! #[derive(FromBytes, IntoBytes, Immutable)]
//! #[zerocopy(crate = "portcullis::zerocopy")]
//! #[repr(C)]
//! struct Particle {
//!     position: [f64; 3],
//!     id: u64,
//! }
//!
//! let buffer = portcullis::Buffer::from_slice(&[Particle { position: [0.0; 3], id: 7 }])?;
//! assert_eq!(buffer.get::<Particle>(0)?.id, 7);
//! # Ok::<(), portcullis::Error>(())
//! ```
//!
//! # Stability
//!
//! Later versions keep all that this reference shows. What it hides, and the feature `sim`, serve
//! the project's own crates, and may change in any release.

#![warn(missing_debug_implementations, clippy::missing_errors_doc)]

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("Portcullis needs 64-bit Linux");

mod active;
mod assembly;
mod background;
mod barrier;
#[doc(hidden)]
#[allow(missing_debug_implementations)]
pub mod channel;
mod clock;
mod collective;
mod connection;
pub mod endpoint;
mod error;
mod fifo;
mod forking;
mod hint;
#[doc(hidden)]
pub mod inspect;
mod job;
#[cfg(doctest)]
mod manual;
mod memory;
pub mod message;
mod node;
pub mod portals;
mod settings;
#[cfg(feature = "sim")]
#[doc(hidden)]
#[allow(missing_debug_implementations)]
pub mod sim;
mod sync;
mod transport;
pub mod window;

pub use collective::Group;
pub use connection::{ProcessId, Rank};
pub use error::{Error, ErrorKind, Result};
pub use job::{Broadcast, Job, Pending};
pub use memory::Buffer;
#[doc(hidden)]
pub use memory::check_watching;
pub use node::Node;
#[doc(hidden)]
pub use node::progress::this_thread;
#[doc(hidden)]
pub use settings::spelling;
pub use settings::{FabricKind, ProgressMode, Settings};
#[doc(no_inline)]
pub use {bitflags, bytes, half, zerocopy};
