//! What a test holds: the network with its clock, and each device's counts and faults.

use std::net::Ipv4Addr;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::memory::DeviceRange;
use super::state::{Device, State, nanoseconds};
use super::{Costs, Pose, Simulated, Unmetered, Violation};
use crate::{AsyncEvent, Path, Status};

/// A network of simulated devices. Clones share it.
#[derive(Clone)]
pub struct Network(Arc<Mutex<State>>);

impl Network {
    /// An empty network, whose every choice follows from `seed`.
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(State::new(seed))))
    }

    /// Sets what it charges. Devices that are attached later have ports of that speed.
    pub fn set_costs(&self, costs: Costs) {
        self.state().costs = costs;
    }

    /// Lets a process run whose processor is busy until `until`, and returns that time for the one before it.
    pub fn switch_processor(&self, until: Duration) -> Duration {
        Duration::from_nanos(std::mem::replace(&mut self.state().busy_until, nanoseconds(until)))
    }

    /// Notes that other pages now lie under these addresses, so that the regions over them are stale.
    pub fn replace_pages(&self, start: *const u8, length: usize) {
        self.state().replace_pages(start.addr() as u64..(start.addr() + length) as u64);
    }

    pub(super) fn state(&self) -> Unmetered<'_, State> {
        Unmetered::lock(&self.0)
    }

    /// Adds a device for one process on `host`.
    pub fn attach(&self, host: Ipv4Addr, pose: Pose) -> Simulated {
        let description = pose.describe(host, (self.state().costs.link_gb_s * 8e3) as u32);
        let devices = &mut self.state().devices;
        devices.push(Device::new(pose, description.ports[0].clone()));
        Simulated { node: Node { network: self.clone(), index: devices.len() - 1 }, description }
    }

    /// The virtual time, with what the running process has been charged.
    pub fn now(&self) -> Duration {
        Duration::from_nanos(self.state().processor_time())
    }

    /// When the next thing happens, or `None` if nothing is in flight.
    pub fn next_step(&self) -> Option<Duration> {
        self.state().next_time().map(Duration::from_nanos)
    }

    /// Moves the clock to the next thing that happens, and does it. Says whether there was one.
    pub fn step(&self) -> bool {
        self.state().step()
    }

    /// Takes every step up to `time`, and moves the clock there.
    pub fn run_until(&self, time: Duration) {
        let (mut state, time) = (self.state(), nanoseconds(time));
        while state.next_time().is_some_and(|next| next <= time) {
            state.step();
        }
        state.now = state.now.max(time);
    }

    /// The index of a device whose descriptors would have become readable: an armed queue got a
    /// completion, or there is an asynchronous event. Each is reported once.
    pub fn next_notified(&self) -> Option<usize> {
        let mut state = self.state();
        let index = state.notified.pop_front()?;
        state.devices[index].notified = false;
        Some(index)
    }

    /// Takes the first violation since the last call.
    pub fn take_violation(&self) -> Option<Violation> {
        self.state().violation.take()
    }
}

/// What a device has done, and what it holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// Requests posted to its send queues.
    pub work_requests: u64,
    /// Calls that posted them.
    pub doorbells: u64,
    /// Those of them that completed a peer's receive.
    pub messages: u64,
    /// The bytes that it sent, wrote and read.
    pub bytes: u64,
    /// The bytes that its process has [copied](Node::charge_copy).
    pub copied_bytes: u64,
    /// Regions that it has ever registered.
    pub registrations: u64,
    /// The bytes that left it: those that it sent and wrote, and those that peers read from it.
    pub bytes_sent: u64,
    /// Queue pairs that it has ever connected.
    pub connections: u64,
    /// Queue pairs that it has now.
    pub queue_pairs: u64,
    /// The bytes that its regions and queues pin now, in whole pages.
    pub pinned_bytes: u64,
    /// The most that they ever pinned.
    pub peak_pinned_bytes: u64,
}

impl std::iter::Sum for Counts {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |sum, it| Self {
            work_requests: sum.work_requests + it.work_requests,
            doorbells: sum.doorbells + it.doorbells,
            messages: sum.messages + it.messages,
            bytes: sum.bytes + it.bytes,
            bytes_sent: sum.bytes_sent + it.bytes_sent,
            copied_bytes: sum.copied_bytes + it.copied_bytes,
            registrations: sum.registrations + it.registrations,
            connections: sum.connections + it.connections,
            queue_pairs: sum.queue_pairs + it.queue_pairs,
            pinned_bytes: sum.pinned_bytes + it.pinned_bytes,
            peak_pinned_bytes: sum.peak_pinned_bytes + it.peak_pinned_bytes,
        })
    }
}

/// A device as the network sees it. It outlives the adapter.
#[derive(Clone)]
pub struct Node {
    pub(super) network: Network,
    pub(super) index: usize,
}

impl Node {
    pub(super) fn with<T>(&self, action: impl FnOnce(&mut Device) -> T) -> T {
        action(&mut self.network.state().devices[self.index])
    }

    /// How many devices were attached before it.
    pub fn index(&self) -> usize {
        self.index
    }

    /// What it has done so far.
    pub fn counts(&self) -> Counts {
        self.with(|device| device.counts)
    }

    /// Charges its process, which is running, for a copy.
    pub fn charge_copy(&self, bytes: usize) {
        let mut state = self.network.state();
        state.devices[self.index].counts.copied_bytes += bytes as u64;
        let nanoseconds = bytes as f64 / state.costs.copy_gb_s;
        state.charge(nanoseconds);
    }

    /// How its latest queue pair was connected.
    pub fn latest_path(&self) -> Option<Path> {
        self.with(|device| device.latest_path)
    }

    /// Stops it for good, as when its process is killed. An idle peer learns nothing.
    pub fn kill(&self) {
        self.with(|device| device.dead = true);
    }

    /// Drops every packet to or from it, or stops doing so. Requests that have retries left recover.
    pub fn set_silent(&self, silent: bool) {
        self.with(|device| device.silent = silent);
    }

    /// Makes every packet that it sends from now on take this much longer.
    pub fn set_delay(&self, delay: Duration) {
        self.with(|device| device.delay = nanoseconds(delay));
    }

    /// Changes how many bytes it may pin. What is pinned stays so.
    pub fn set_memlock(&self, limit: Option<u64>) {
        self.with(|device| device.pose.memlock = limit);
    }

    /// Lets it take `after` more requests, and refuses all later ones with the error number `code`.
    pub fn fail_posts(&self, after: u64, code: i32) {
        self.with(|device| device.failing_posts = Some((after, code)));
    }

    /// Lets it carry out `after` more requests, and ends the next with `status`, which fails that
    /// queue pair.
    pub fn fail_request(&self, after: u64, status: Status) {
        self.with(|device| device.failing_request = Some((after, status)));
    }

    /// Makes its atomics succeed from now on with their results unwritten, as soft-RoCE's can.
    pub fn lose_atomic_results(&self) {
        self.with(|device| device.loses_atomic_results = true);
    }

    /// Has one read succeed with no data, after so many others, as soft-RoCE's can.
    pub fn lose_read(&self, after: u64) {
        self.with(|device| device.reads_until_loss = Some(after));
    }

    /// Replaces one byte of a message on its way. Messages are numbered as [`Counts::messages`] counts them.
    pub fn damage(&self, message: u64, offset: usize, byte: u8) {
        self.with(|device| device.damage.push((message, offset, byte)));
    }

    /// Makes it report an asynchronous event.
    pub fn raise(&self, event: AsyncEvent) {
        self.network.state().raise(self.index, event);
    }

    /// Treats memory as a GPU's: what the adapter writes there stays out of sight, completion or
    /// not, until the adapter reads some memory that is marked so.
    ///
    /// # Safety
    ///
    /// The memory must stay writable until the result is dropped.
    pub unsafe fn mark_device_memory(&self, start: *const u8, length: usize) -> DeviceMemory {
        let start = start.expose_provenance() as u64;
        let range = start..start + length as u64;
        self.with(|device| {
            device.device_memory.push(DeviceRange { range: range.clone(), hidden: Vec::new() })
        });
        DeviceMemory { node: self.clone(), range }
    }
}

/// Keeps memory [marked](Node::mark_device_memory). Writes still out of sight are lost with it.
#[must_use]
pub struct DeviceMemory {
    node: Node,
    range: Range<u64>,
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        self.node.with(|device| device.device_memory.retain(|memory| memory.range != self.range));
    }
}
