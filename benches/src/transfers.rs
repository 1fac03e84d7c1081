//! Puts and gets between two ranks.

use anyhow::Result;
use portcullis::Buffer;
use portcullis::portals::{
    Ack, Action, Counter, EntryOptions, Interface, MatchEntry, MemoryDescriptor, PortalOptions, Transfer,
};

use crate::run::{Run, Samples, pattern, verify};

/// A counter, and how far it has been waited for.
pub struct Tally {
    pub counter: Counter,
    pub seen: u64,
}

impl Tally {
    pub fn new(interface: &Interface) -> Result<Self> {
        Ok(Self { counter: interface.create_counter()?, seen: 0 })
    }

    #[inline]
    pub fn wait(&mut self, interface: &Interface, more: usize) -> Result<()> {
        self.seen += more as u64;
        interface.wait_counter(self.counter, self.seen, None)?;
        Ok(())
    }
}

/// One rank's end of a test: a put to the peer, and an inbox for the peer's.
pub struct End {
    pub interface: Interface,
    pub put: Transfer,
    pub outbox: Buffer,
    pub inbox: Buffer,
    pub arrivals: Tally,
    pub acks: Tally,
}

impl End {
    /// An end whose inbox is on no list yet.
    pub fn closed(run: &Run<'_>) -> Result<Self> {
        let interface = run.job.interface()?;
        let portal = interface.open_portal(None, None, PortalOptions::empty())?;
        let (arrivals, acks) = (Tally::new(&interface)?, Tally::new(&interface)?);
        let outbox = Buffer::from_slice(&pattern(run.job.rank(), run.size))?;
        let source = interface.bind(MemoryDescriptor::new(&outbox).counting(acks.counter))?;
        let put = Transfer::new(source, run.size, run.peer(), portal).matching(1);
        Ok(Self { interface, put, outbox, inbox: Buffer::zeroed(run.size)?, arrivals, acks })
    }

    fn open(run: &Run<'_>) -> Result<Self> {
        let end = Self::closed(run)?;
        end.interface.append(
            end.put.portal,
            MatchEntry::new(&end.inbox).matching(1, 0).counting(end.arrivals.counter),
        )?;
        Ok(end)
    }

    #[inline]
    pub fn ping_pong(&mut self, leads: bool) -> Result<()> {
        if leads {
            self.interface.put(&self.put)?;
        }
        self.arrivals.wait(&self.interface, 1)?;
        if !leads {
            self.interface.put(&self.put)?;
        }
        Ok(())
    }

    /// Checks the inbox, once neither rank needs the other's interface any more.
    pub fn finish(self, run: &Run<'_>, received: bool, samples: Samples) -> Result<Samples> {
        run.job.barrier()?;
        if received {
            verify(&self.inbox.to_vec(), run.peer())?;
        }
        Ok(samples)
    }
}

pub fn put_lat(run: &Run<'_>) -> Result<Samples> {
    let (mut end, leads) = (End::open(run)?, run.leads());
    let samples = run.time(2, || end.ping_pong(leads))?;
    end.finish(run, true, samples)
}

/// Rank 1 only sets triggers, each while the round trip before it is under way.
pub fn trigger_lat(run: &Run<'_>) -> Result<Samples> {
    let (mut end, leads) = (End::open(run)?, run.leads());
    let arm = |end: &End, ahead| {
        end.interface.trigger(end.arrivals.counter, end.arrivals.seen + ahead, Action::Put(end.put))
    };
    if !leads {
        arm(&end, 1)?;
    }
    let samples = run.time(2, || {
        if leads {
            return end.ping_pong(true);
        }
        arm(&end, 2)?;
        end.arrivals.wait(&end.interface, 1)
    })?;
    end.finish(run, true, samples)
}

/// Rank 0 sends a window of puts, and then waits until the window before it has been acknowledged.
pub fn put_stream(run: &Run<'_>) -> Result<Samples> {
    let (mut end, leads) = (End::open(run)?, run.leads());
    let window = run.window();
    // Puts that land in order are all covered by an ack for the last.
    let acked = if run.size <= end.interface.limits().ordered_write_size { 1 } else { window };
    let (with_ack, mut owed) = (end.put.ack(Ack::Counting), 0);
    let samples = run.time(window, || {
        if !leads {
            return end.arrivals.wait(&end.interface, window);
        }
        (acked..window).try_for_each(|_| end.interface.put(&end.put))?;
        (0..acked).try_for_each(|_| end.interface.put(&with_ack))?;
        end.acks.wait(&end.interface, std::mem::replace(&mut owed, acked))
    })?;
    end.acks.wait(&end.interface, owed)?;
    end.finish(run, !leads, samples)
}

pub fn get_lat(run: &Run<'_>) -> Result<Samples> {
    let (mut end, leads) = (End::closed(run)?, run.leads());
    let shelf =
        MatchEntry::new(&end.outbox).matching(1, 0).with(EntryOptions::GET).counting(end.arrivals.counter);
    end.interface.append(end.put.portal, shelf)?;
    let mut get = end.put;
    get.descriptor = end.interface.bind(MemoryDescriptor::new(&end.inbox).counting(end.acks.counter))?;
    let samples = run.time(1, || {
        if !leads {
            return end.arrivals.wait(&end.interface, 1);
        }
        end.interface.get(&get)?;
        end.acks.wait(&end.interface, 1)
    })?;
    end.finish(run, leads, samples)
}
