//! The behaviour of the driver, written once and run on every fabric.

#[macro_use]
mod harness;

#[path = "../faults/alone.rs"]
#[expect(dead_code, reason = "no behaviour test limits its process")]
mod alone;
mod atomics;
mod bad_input;
mod channels;
mod collective_errors;
mod collective_reference;
mod collectives;
mod connections;
mod endpoints;
mod flush;
mod futile_waits;
mod groups;
mod job_broadcasts;
mod leaving_early;
mod matching;
mod messages;
mod not_a_number;
mod pressure;
mod progress;
mod put;
mod registrations;
#[path = "../simulated/seeds.rs"]
mod seeds;
mod tasks;
mod traits;
mod triggers;
mod window_abandoned;
mod window_access;
mod window_bulk;
mod window_epochs;
mod window_timeouts;
mod workers;
