//! The rules that the simulator enforces.

use std::fmt;
use std::time::Duration;

/// A rule of verbs hardware.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rule {
    /// More requests were posted than a send queue has free slots.
    SendQueueOverrun,
    /// More buffers were posted than a receive queue has free slots.
    ReceiveQueueOverrun,
    /// A completion found its queue full.
    CompletionQueueOverrun,
    /// A key did not open the memory that a request named.
    UnregisteredMemory,
    /// A region was deregistered while a live queue pair had a request on it.
    RegionInUse,
    /// A region was used after its pages had been unmapped or replaced.
    StaleRegion,
    /// A memory window was bound twice, or to a region that does not allow it, or outlived its queue pair.
    WindowMisused,
    /// A disconnected queue pair of a shared receive queue was destroyed before its last receive was reached.
    DestroyedTooSoon,
    /// A message found no receive.
    ReceiverNotReady,
    /// A message was longer than its receive.
    ReceiveTooShort,
    /// A request was posted to, or arrived at, a queue pair that was not yet connected.
    NotConnected,
    /// A queue pair may issue more reads and atomics than its device or its peer allows.
    ReadDepth,
    /// The two ends disagree on the path MTU, or it exceeds a port's.
    PathMtu,
    /// A LID, GID, queue pair number or packet sequence number does not lead to the peer.
    Addressing,
    /// An atomic was not on an aligned 64-bit word.
    AtomicAlignment,
    /// A request asked for more than the device has: atomics, inline bytes or message length.
    Unsupported,
}

/// A broken rule.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Violation {
    /// The rule.
    pub rule: Rule,
    /// The [index](super::Node::index) of the device that broke it.
    pub device: usize,
    /// When, in virtual time.
    pub time: Duration,
    /// What exactly happened.
    pub detail: String,
}

impl fmt::Display for Violation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rule, device, time, detail } = self;
        write!(formatter, "device {device} broke the rule {rule:?} at {time:?}: {detail}")
    }
}

impl std::error::Error for Violation {}
