//! Where things are: cores, memory and adapters within a host, and ranks within a job.
//!
//! - `Machine`, with the feature `hwloc`, is one host's processor hierarchy. It gives each rank a core.
//! - [`Locality`] is a rank's view of its host: the nearest adapter, and the nearest memory.
//! - [`Hosts`] says which ranks of a job share a host.
//! - [`Tree`] is the radix tree along which ranks broadcast and gather.
//!
//! It serves the `portcullis` crate and command, and may change in any release.

#![deny(unsafe_code)]

mod cpus;
mod hosts;
mod locality;
#[cfg(feature = "hwloc")]
mod machine;
mod tree;

pub use cpus::Cpus;
pub use hosts::Hosts;
pub use locality::{Locality, Nearness};
#[cfg(feature = "hwloc")]
pub use machine::{Census, Error, Machine};
pub use tree::Tree;
