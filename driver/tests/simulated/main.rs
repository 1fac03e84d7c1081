//! What only the simulator can show: its own guarantees, every order of events, faults and costs.

mod connecting;
mod costs;
mod devices;
mod faults;
mod jobs;
mod member;
mod messages;
mod model;
mod outages;
mod resting;
mod seeds;
mod soft_roce;
mod window_timeouts;
mod windows;
mod world;

#[global_allocator]
static METER: portcullis::sim::Meter = portcullis::sim::Meter;

use self::seeds::seeds;
