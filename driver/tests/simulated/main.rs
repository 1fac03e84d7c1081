//! What only the simulator can show: its own guarantees, every order of events, faults and costs.

mod connecting;
mod costs;
mod devices;
mod faults;
mod jobs;
mod member;
mod messages;
mod model;
mod seeds;
mod soft_roce;
mod window_timeouts;
mod windows;
mod world;

use self::seeds::seeds;
