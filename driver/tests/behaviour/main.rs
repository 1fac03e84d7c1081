//! The behaviour of the driver, written once and run on every fabric.

#[macro_use]
mod harness;

mod put;
