//! `libportals.so.4`: the Portals 4.3 C interface, documented in `include/portals4.h`.
//!
//! It only translates: arguments into those of [`portcullis::portals`], and errors into return codes.
//! A handle carries its interface's kind, so a call finds its interface with one load, and takes
//! no lock and no reference count of its own. No panic crosses the boundary.

#![allow(non_snake_case, clippy::too_many_arguments, reason = "the specification fixes the signatures")]

mod abi;
mod counters;
mod entries;
mod events;
mod interfaces;
mod library;
mod limits;
mod memory;
mod pointers;
mod readers;
mod refusal;
mod transfers;
