//! An interface that anyone may put to and get from, and that checks what it moves.

use portcullis::portals::*;
use portcullis::{Buffer, Node, ProcessId, Result, Settings};

use crate::crew::Crew;

/// Bytes that differ from place to place, and from seed to seed.
pub fn pattern(seed: u32, length: usize) -> Vec<u8> {
    let mut bytes = Vec::from_iter((0..251).map(|byte: u8| byte ^ seed as u8)).repeat(length.div_ceil(251));
    bytes.truncate(length);
    bytes
}

pub struct Station {
    pub interface: Interface,
    pub portal: Portal,
    /// Counts the puts that have landed.
    pub arrived: Counter,
    pub events: EventQueue,
    /// Every put and get carries the start of [`pattern`] 0, so it never changes.
    pub memory: Buffer,
}

impl Station {
    pub fn on(interface: Interface, size: usize) -> Result<Self> {
        let (memory, arrived) = (Buffer::from_slice(&pattern(0, size))?, interface.create_counter()?);
        let portal = interface.open_portal(None, None, PortalOptions::empty())?;
        interface.append(portal, MatchEntry::new(&memory).with(EntryOptions::GET).counting(arrived))?;
        Ok(Self { events: interface.create_event_queue(64)?, interface, portal, arrived, memory })
    }

    /// A node of no job.
    pub fn lone(settings: &Settings, size: usize) -> Result<Self> {
        Self::on(Node::open(settings)?.interface(InterfaceKind::MatchingPhysical, Limits::default())?, size)
    }

    /// A node of no job on each rank, and all their ids.
    pub fn each(crew: &Crew, settings: &Settings, size: usize) -> Result<(Self, Vec<ProcessId>)> {
        let station = Self::lone(settings, size)?;
        let ids = crew.trade(station.id().to_string().as_bytes());
        Ok((station, ids.iter().map(|id| str::from_utf8(id).unwrap().parse().unwrap()).collect()))
    }

    pub fn id(&self) -> ProcessId {
        self.interface.node().id()
    }

    /// Starts a put of `buffer`, or a get into it, which [`Self::finish`] ends.
    pub fn start(&self, peer: impl Into<Address>, buffer: &Buffer, is_put: bool) -> Result<DescriptorHandle> {
        let descriptor = self.interface.bind(MemoryDescriptor::new(buffer).reporting_to(self.events))?;
        let transfer = Transfer::new(descriptor, buffer.len(), peer.into(), self.portal);
        if is_put { self.interface.put(&transfer.ack(Ack::Full)) } else { self.interface.get(&transfer) }?;
        Ok(descriptor)
    }

    /// Waits for every event of a transfer. If one has failed, it fails with why its peer was lost.
    pub fn finish(&self, descriptor: DescriptorHandle) -> Result<()> {
        let mut events = vec![self.interface.wait_event(self.events, None)?];
        if events[0].kind != EventKind::Reply {
            events.push(self.interface.wait_event(self.events, None)?);
        }
        self.interface.release(descriptor)?;
        let Some(failed) = events.iter().find(|event| event.failure.is_some()) else { return Ok(()) };
        assert_eq!(failed.failure, Some(Failure::Undeliverable));
        Err(self.interface.peer_failure(failed.peer).expect("the peer is lost"))
    }

    /// Puts `length` bytes, and gets them back into memory that is mapped for that transfer alone.
    pub fn visit(&self, peer: impl Into<Address> + Copy, length: usize) -> Result<()> {
        self.finish(self.start(peer, &self.memory.slice(0, length)?, true)?)?;
        let mut bytes = memmap2::MmapMut::map_anon(length).unwrap();
        bytes.fill(0xee);
        // SAFETY: the bytes are left alone until the get has ended.
        let target = unsafe { Buffer::from_raw_parts(bytes.as_mut_ptr(), length) };
        self.finish(self.start(peer, &target, false)?)?;
        assert!(*bytes == pattern(0, length), "{length} bytes came back wrong");
        Ok(())
    }

    /// Visits with a small, a medium and a large length: each travels in its own way.
    pub fn tour(&self, peer: impl Into<Address> + Copy) -> Result<()> {
        [8, 12_000, self.memory.len()].into_iter().try_for_each(|length| self.visit(peer, length))
    }
}
