//! Faults and strangers, with real processes: they are killed, stopped, starved and cut off.

#[macro_use]
mod crew;

mod alone;
mod channels;
mod churn;
mod closing;
mod deaths;
mod endpoints;
mod hosts;
mod outages;
mod paths;
mod protocols;
mod scarcity;
mod station;
mod stops;
mod strangers;
mod windows;
