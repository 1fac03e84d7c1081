//! What the simulated hardware charges.

use super::state::{State, Time};

/// The longest message that never waits for a link.
const SHORT: u32 = 256;

/// A model of a 400 Gb/s adapter and its host. The registration's cost is UCX's estimate; the rest is assumed.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Costs {
    /// What a link carries each way, in GB/s.
    pub link_gb_s: f64,
    /// One way across the network, in microseconds.
    pub latency_microseconds: f64,
    /// Each registration, in microseconds.
    pub registration_microseconds: f64,
    /// And each byte of it, in nanoseconds.
    pub registration_nanoseconds_per_byte: f64,
    /// What the processor copies, in GB/s.
    pub copy_gb_s: f64,
    /// The processor's time for each work request, in nanoseconds.
    pub work_request_nanoseconds: f64,
    /// And for each doorbell.
    pub doorbell_nanoseconds: f64,
    /// Whether nothing takes a random time more. Races then stay hidden, so it is for measuring.
    pub is_steady: bool,
}

impl Default for Costs {
    fn default() -> Self {
        Self {
            link_gb_s: 50.0,
            latency_microseconds: 1.25,
            registration_microseconds: 16.0,
            registration_nanoseconds_per_byte: 0.06,
            copy_gb_s: 10.0,
            work_request_nanoseconds: 30.0,
            doorbell_nanoseconds: 100.0,
            is_steady: false,
        }
    }
}

impl State {
    /// The running process's own time. Its work takes no step of the network, so it may be ahead of that.
    pub fn processor_time(&self) -> Time {
        self.now.max(self.busy_until)
    }

    /// Keeps the running process's processor busy for so many nanoseconds.
    pub fn charge(&mut self, nanoseconds: f64) {
        self.busy_until = self.processor_time() + nanoseconds.round() as Time;
    }

    /// Sends `bytes` after all that either link has been given, and returns when they arrive.
    pub fn transmit(&mut self, from: usize, to: usize, bytes: u32) -> Time {
        let duration = (f64::from(bytes) / self.costs.link_gb_s).round() as Time;
        let latency = (self.costs.latency_microseconds * 1e3) as Time;
        let mut arrival = self.now + latency;
        // Queue pairs take turns by the packet, so a short message does not wait for another's long one.
        if bytes <= SHORT {
            arrival += duration;
        } else {
            let sender = &mut self.devices[from];
            sender.sending_until = sender.sending_until.max(self.now) + duration;
            arrival = sender.sending_until + latency;
            let receiver = &mut self.devices[to];
            arrival = arrival.max(receiver.receiving_until + duration);
            receiver.receiving_until = arrival;
        }
        arrival + self.devices[from].delay + self.jitter()
    }
}
