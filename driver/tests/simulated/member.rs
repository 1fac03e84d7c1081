//! A simulated rank with an inbox that others put into and get from, and an outbox.

use portcullis::portals::{
    Ack, Counter, DescriptorHandle, EntryOptions, Event, EventKind, EventQueue, Interface, MatchEntry,
    MemoryDescriptor, Portal, PortalOptions, Transfer,
};
use portcullis::sim::Process;
use portcullis::{Buffer, Job, Rank};

pub struct Member {
    pub interface: Interface,
    pub portal: Portal,
    pub inbox: Buffer,
    pub outbox: Buffer,
    /// Counts the operations on the inbox.
    pub arrived: Counter,
    events: EventQueue,
    descriptor: DescriptorHandle,
    pub job: Job,
}

/// What `rank` has in its outbox.
pub fn pattern(rank: u32, length: usize) -> Vec<u8> {
    (0..length).map(|index| (index % 251) as u8 ^ rank as u8 ^ 0x80).collect()
}

impl Member {
    /// Returns once every rank is ready, having sent nothing beyond the job's own wire-up.
    pub fn join(process: &Process, bytes: usize) -> Self {
        let job = Job::join_with(&Default::default()).unwrap();
        let interface = job.interface().unwrap();
        let portal = interface.open_portal(None, None, PortalOptions::empty()).unwrap();
        let (inbox, arrived) = (Buffer::zeroed(bytes).unwrap(), interface.create_counter().unwrap());
        interface
            .append(
                portal,
                MatchEntry::new(&inbox).with(EntryOptions::PUT | EntryOptions::GET).counting(arrived),
            )
            .unwrap();
        let outbox = Buffer::from_slice(&pattern(process.rank(), bytes)).unwrap();
        let events = interface.create_event_queue(4096).unwrap();
        let descriptor = interface.bind(MemoryDescriptor::new(&outbox).reporting_to(events)).unwrap();
        process.rendezvous();
        Self { interface, portal, inbox, outbox, arrived, events, descriptor, job }
    }

    pub fn transfer(&self, rank: u32, length: usize) -> Transfer {
        Transfer::new(self.descriptor, length, Rank(rank), self.portal)
    }

    /// The next event of this kind on the outbox, or an earlier one that failed.
    pub fn event(&self, kind: EventKind) -> Event {
        let mut events = std::iter::repeat_with(|| self.interface.wait_event(self.events, None).unwrap());
        events.find(|event| event.kind == kind || event.failure.is_some()).unwrap()
    }

    /// Puts, and waits for the acknowledgement.
    pub fn put(&self, rank: u32, length: usize) -> Event {
        self.interface.put(&self.transfer(rank, length).ack(Ack::Full)).unwrap();
        self.event(EventKind::Ack)
    }

    /// Gets into the outbox, and waits for the reply.
    pub fn get(&self, rank: u32, length: usize) -> Event {
        self.interface.get(&self.transfer(rank, length)).unwrap();
        self.event(EventKind::Reply)
    }

    pub fn await_arrivals(&self, count: u64) {
        assert_eq!(self.interface.wait_counter(self.arrived, count, None).unwrap().failure, 0);
    }

    pub fn failure_of(&self, rank: u32) -> String {
        self.interface.peer_failure(Rank(rank)).expect("the peer has failed").to_string()
    }
}
