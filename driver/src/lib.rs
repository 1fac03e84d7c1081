//! Portals 4 for ordinary InfiniBand and RoCE adapters, from user space.
//!
//! A [`Job`] is a set of ranks that a launcher has started. Each has a [`Node`], which reaches
//! its peers through shared memory or the adapter, and offers the [`portals`] interface: match
//! lists, counters and triggered operations on [`Buffer`]s.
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

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("Portcullis needs 64-bit Linux");

mod assembly;
mod barrier;
#[doc(hidden)]
pub mod channel;
mod clock;
mod collective;
mod error;
mod fabric;
#[doc(hidden)]
pub mod inspect;
mod job;
pub mod message;
pub mod portals;
mod progress;
mod settings;
#[cfg(feature = "sim")]
#[doc(hidden)]
pub mod sim;
mod sync;
pub mod window;

pub use collective::Group;
pub use error::{Error, ErrorKind, Result};
pub use fabric::{Buffer, ProcessId};
pub use job::{Broadcast, Job, Pending};
pub use portals::address::Rank;
pub use portals::node::Node;
#[doc(hidden)]
pub use progress::this_thread;
pub use settings::{FabricKind, ProgressMode, Settings};
