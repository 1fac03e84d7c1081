//! What links and steps share: their allowance of time, their data, and starting Portals operations.

use std::time::Duration;

use anyhow::{Context, bail};
use portcullis::portals::{
    Ack, DescriptorHandle, DescriptorOptions, EventQueue, Failure, Interface, MemoryDescriptor, Portal,
    Transfer,
};
use portcullis::{Buffer, Job, Rank};

pub struct Clock {
    /// How long the whole check may take.
    pub limit: Duration,
    /// How long one operation may. The library gets to give a peer up first, for it can say why.
    pub timeout: Duration,
    /// How long one figure is measured for.
    pub measurement: Duration,
    elapsed: Box<dyn Fn() -> Duration>,
}

impl Clock {
    pub fn new(job: &Job, limit: Duration, elapsed: Box<dyn Fn() -> Duration>) -> Self {
        let timeout = (job.node().settings().timeout * 6 / 5).min(limit / 4);
        Self { limit, timeout, measurement: Duration::from_millis(150).min(limit / 200), elapsed }
    }

    /// The time since the check began.
    pub fn now(&self) -> Duration {
        (self.elapsed)()
    }
}

/// Bytes that differ from place to place, from rank to rank, and from length to length.
pub fn pattern(rank: Rank, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(u64::from(rank.0) << 32 | length as u64).fill(&mut bytes);
    bytes
}

/// Fails unless `bytes` are the pattern of `rank`.
pub fn verify(what: &str, bytes: &[u8], rank: Rank) -> anyhow::Result<()> {
    match bytes.iter().zip(pattern(rank, bytes.len())).position(|(&found, expected)| found != expected) {
        Some(offset) => bail!("{what} of {} bytes has wrong data from offset {offset}", bytes.len()),
        None => Ok(()),
    }
}

/// Starts operations on one portal of one rank, and hears how they end.
pub struct Origin<'a> {
    pub interface: &'a Interface,
    pub target: Rank,
    portal: Portal,
    events: EventQueue,
    clock: &'a Clock,
}

impl<'a> Origin<'a> {
    pub fn new(
        interface: &'a Interface,
        target: Rank,
        portal: Portal,
        clock: &'a Clock,
    ) -> anyhow::Result<Self> {
        Ok(Self { interface, target, portal, events: interface.create_event_queue(64)?, clock })
    }

    pub fn bind(&self, buffer: &Buffer) -> anyhow::Result<DescriptorHandle> {
        let descriptor = MemoryDescriptor::new(buffer).reporting_to(self.events);
        Ok(self.interface.bind(descriptor.with(DescriptorOptions::NO_SEND_EVENTS))?)
    }

    /// An operation on all of `buffer`, which the target answers.
    pub fn transfer(&self, buffer: &Buffer, bits: u64) -> anyhow::Result<Transfer> {
        Ok(Transfer::new(self.bind(buffer)?, buffer.len(), self.target, self.portal)
            .matching(bits)
            .ack(Ack::Full))
    }

    /// Waits for the next answer.
    pub fn finish(&self) -> anyhow::Result<()> {
        let (target, timeout) = (self.target, self.clock.timeout);
        let answer = self.interface.poll_events(&[self.events], timeout)?;
        let (_, event) =
            answer.with_context(|| format!("rank {target} did not answer within {timeout:.1?}"))?;
        match (event.failure, self.interface.peer_failure(target)) {
            (None, _) => Ok(()),
            (Some(_), Some(cause)) => Err(cause.into()),
            (Some(failure), None) => {
                Err(failure).with_context(|| format!("rank {target} refused an operation"))
            }
        }
    }

    /// Puts no bytes to the entry with these bits, which the target may have yet to append.
    pub fn knock(&self, bits: u64) -> anyhow::Result<()> {
        let (knock, start) = (self.transfer(&Buffer::empty(), bits)?, self.clock.now());
        loop {
            self.interface.put(&knock)?;
            match self.finish() {
                Err(cause) if cause.is::<Failure>() && self.clock.now() - start < self.clock.timeout => {
                    self.interface.poll_events(&[self.events], Duration::from_millis(1))?;
                }
                outcome => return outcome,
            }
        }
    }
}
