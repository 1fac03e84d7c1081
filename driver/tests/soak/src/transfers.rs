//! Portals: puts, gets and atomics, started by a call or by a trigger.
//!
//! Each operation has an entry of its own. Those that a call starts share their match bits, so one
//! that is matched out of order lands in another's entry. All ranks also add to one word of each.

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use portcullis::portals::{
    Ack, Action, Counter, Datatype, DescriptorHandle, DescriptorOptions, EntryOptions, Event, EventKind,
    EventQueue, Fetch, Interface, MatchEntry, MemoryDescriptor, Operation, Portal, PortalOptions, Transfer,
};
use portcullis::{Buffer, Job, Rank};

use crate::data;
use crate::member::Member;

const IN_ORDER: u64 = 1 << 62;
const TALLY: u64 = 1 << 63;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Put,
    /// A put that lands on the overflow list, and is matched afterwards.
    Unexpected,
    Get,
    Atomic,
    Fetch,
    /// Adds one to the origin's byte of the target's tally, and fetches it.
    Tally,
}

#[derive(Clone, Copy, Debug)]
struct Planned {
    /// Unique in the job. The origin's bytes follow from it, and the target's from its complement.
    key: u64,
    kind: Kind,
    origin: Rank,
    target: Rank,
    length: usize,
    /// The length of its entry, which may cut it short.
    room: usize,
    is_triggered: bool,
}

impl Planned {
    fn bits(&self) -> u64 {
        match self.kind {
            Kind::Tally => TALLY,
            _ if self.is_in_order() => IN_ORDER,
            _ => self.key >> 2 & !3,
        }
    }

    fn is_in_order(&self) -> bool {
        !self.is_triggered && !matches!(self.kind, Kind::Unexpected | Kind::Tally)
    }

    fn moved(&self) -> usize {
        self.length.min(self.room)
    }

    fn at_origin(&self) -> Vec<u8> {
        match self.kind {
            Kind::Tally => (1_u64 << (8 * self.origin.0)).to_ne_bytes().into(),
            _ => data::bytes(self.key, self.length),
        }
    }

    fn at_target(&self) -> Vec<u8> {
        data::bytes(!self.key, self.room)
    }
}

fn script(member: &Member, origin: Rank) -> Vec<Planned> {
    use Kind::*;
    let mut random = member.random(("transfers", origin));
    let count = random.usize(..12);
    let plan = |_| {
        let kind = [Put, Put, Unexpected, Get, Get, Atomic, Fetch, Tally][random.usize(..8)];
        let length = match kind {
            Tally => 8,
            Atomic | Fetch => data::length(&mut random, 64 << 10),
            _ => data::length(&mut random, 400_000),
        };
        Planned {
            key: random.u64(..),
            kind,
            origin,
            target: Rank(random.u32(..member.plan.ranks)),
            length,
            room: if kind != Tally && random.u8(..4) == 0 { random.usize(..length + 100) } else { length },
            is_triggered: kind != Tally && random.u8(..4) == 0,
        }
    };
    (0..count).map(plan).collect()
}

/// What lasts from round to round.
pub struct Port {
    interface: Interface,
    portal: Portal,
    incoming: EventQueue,
    outgoing: EventQueue,
    tally: Buffer,
}

/// One round's operations, each with this rank's memory for it.
pub struct Transfers<'a> {
    port: &'a Port,
    /// Counts the arrivals that are matched in order, and fires this rank's triggers.
    arrived: Counter,
    descriptors: Vec<DescriptorHandle>,
    sent: Vec<(Planned, Buffer)>,
    awaited: Vec<(Planned, Buffer)>,
    tally: u64,
}

impl Port {
    pub fn open(job: &Job) -> Result<Self> {
        let (interface, tally) = (job.interface()?, Buffer::zeroed(8)?);
        let (incoming, outgoing) = (interface.create_event_queue(256)?, interface.create_event_queue(256)?);
        let portal = interface.open_portal(None, Some(incoming), PortalOptions::empty())?;
        let options = EntryOptions::GET | EntryOptions::NO_OPERATION_EVENTS;
        interface.append(portal, MatchEntry::new(&tally).matching(TALLY, 0).with(options))?;
        Ok(Self { interface, portal, incoming, outgoing, tally })
    }

    pub fn start(&self, member: &Member) -> Result<Transfers<'_>> {
        let (arrived, mut random) =
            (self.interface.create_counter()?, member.random(("memory", member.rank)));
        let (descriptors, sent, awaited) = Default::default();
        let mut transfers = Transfers { port: self, arrived, descriptors, sent, awaited, tally: 0 };
        self.tally.set(0, 0_u64)?;
        let all = member.plan.everyone().flat_map(|origin| script(member, origin));
        for plan in all.filter(|plan| plan.target == member.rank) {
            transfers.expect(plan, &mut random)?;
        }
        member.job.barrier()?;
        let _bundle = random.bool().then(|| self.interface.bundle());
        for plan in script(member, member.rank) {
            transfers.send(plan, &mut random)?;
            member.step()?;
        }
        Ok(transfers)
    }

    fn entry(&self, plan: &Planned, buffer: &Buffer) -> MatchEntry {
        let options = EntryOptions::GET | EntryOptions::USE_ONCE | EntryOptions::NO_UNLINK_EVENTS;
        let entry = MatchEntry::new(buffer).with(options).context(plan.key).source(plan.origin);
        // Entries with different masks are kept in different tables.
        entry.matching(plan.bits(), plan.key & 3)
    }

    /// Takes the next event of `queue`, and the one of `open` that it ends.
    fn next(
        &self,
        queue: EventQueue,
        open: &mut Vec<(Planned, Buffer)>,
    ) -> Result<(Event, Planned, Vec<u8>)> {
        let event = self.interface.wait_event(queue, None)?;
        event.failure.map_or(Ok(()), Err).with_context(|| format!("{event:?}"))?;
        let index = open.iter().position(|(plan, _)| plan.key == event.context);
        let (plan, buffer) = open.remove(index.with_context(|| format!("{event:?} came twice"))?);
        ensure!(event.length == plan.moved() && !event.lost_earlier, "{plan:?} ended with {event:?}");
        Ok((event, plan, buffer.to_vec()))
    }
}

impl Transfers<'_> {
    fn expect(&mut self, plan: Planned, random: &mut Rng) -> Result<()> {
        if plan.kind == Kind::Tally {
            self.tally += 1 << (8 * plan.origin.0);
            return Ok(());
        }
        let buffer = data::buffer(random, &plan.at_target())?;
        let entry = match self.port.entry(&plan, &buffer) {
            entry if plan.kind == Kind::Unexpected => {
                entry.overflow().with(EntryOptions::NO_OPERATION_EVENTS)
            }
            entry if plan.is_in_order() => entry.counting(self.arrived),
            entry => entry,
        };
        self.port.interface.append(self.port.portal, entry)?;
        self.awaited.push((plan, buffer));
        Ok(())
    }

    fn send(&mut self, plan: Planned, random: &mut Rng) -> Result<()> {
        let Port { interface, portal, outgoing, .. } = self.port;
        let mut bind = || {
            let buffer = data::buffer(random, &plan.at_origin())?;
            let descriptor = MemoryDescriptor::new(&buffer).reporting_to(*outgoing);
            let descriptor = interface.bind(descriptor.with(DescriptorOptions::NO_SEND_EVENTS))?;
            self.descriptors.push(descriptor);
            anyhow::Ok((descriptor, buffer))
        };
        let (descriptor, mut buffer) = bind()?;
        let transfer = Transfer::new(descriptor, plan.length, plan.target, *portal);
        let transfer = transfer.matching(plan.bits()).context(plan.key).header_data(plan.key);
        let mut fetch = |operation, datatype| {
            let into;
            (into, buffer) = bind()?;
            anyhow::Ok(Action::Fetch(transfer, Fetch::new(operation, datatype, into, 0)))
        };
        let action = match plan.kind {
            Kind::Put | Kind::Unexpected => Action::Put(transfer.ack(Ack::Full)),
            Kind::Get => Action::Get(transfer),
            Kind::Atomic => Action::Atomic(transfer.ack(Ack::Full), Operation::BitwiseXor, Datatype::U8),
            Kind::Fetch => fetch(Operation::BitwiseXor, Datatype::U8)?,
            Kind::Tally => fetch(Operation::Sum, Datatype::U64)?,
        };
        self.sent.push((plan, buffer));
        let arrivals = self.awaited.iter().filter(|(plan, _)| plan.is_in_order()).count() as u64;
        Ok(match action {
            _ if plan.is_triggered => interface.trigger(self.arrived, random.u64(..=arrivals), action),
            Action::Put(transfer) => interface.put(&transfer),
            Action::Get(transfer) => interface.get(&transfer),
            Action::Atomic(transfer, operation, datatype) => interface.atomic(&transfer, operation, datatype),
            Action::Fetch(transfer, fetch) => interface.fetch(&transfer, &fetch),
            _ => unreachable!("no other action is made"),
        }?)
    }

    /// A rank waits only for what it knows to be under way, since only that fails if a peer dies.
    pub fn finish(mut self, member: &Member) -> Result<()> {
        let (port, mut tallies) = (self.port, vec![Vec::new(); member.plan.ranks as usize]);
        for (plan, buffer) in self.sent.iter().filter(|(plan, _)| plan.kind == Kind::Tally) {
            tallies[plan.target.0 as usize].push(buffer.clone());
        }
        while self.sent.iter().any(|(plan, _)| !plan.is_triggered) {
            self.finish_at_origin()?;
        }
        member.job.barrier()?;
        while !self.sent.is_empty() {
            self.finish_at_origin()?;
        }
        member.job.barrier()?;
        for (plan, _) in self.awaited.iter().filter(|(plan, _)| plan.kind == Kind::Unexpected) {
            port.interface.append(port.portal, port.entry(plan, &Buffer::empty()))?;
        }
        while !self.awaited.is_empty() {
            self.finish_at_target()?;
        }
        for (earlier, old) in tallies.iter().flat_map(|olds| (0..).zip(olds)) {
            let ours = (old.get::<u64>(0)? >> (8 * member.rank.0)) as u8;
            ensure!(ours == earlier, "a fetch that followed {earlier} others saw {ours} of them");
        }
        let tally = port.tally.get::<u64>(0)?;
        ensure!(tally == self.tally, "the tally is {tally:#x}, not {:#x}", self.tally);
        self.descriptors.iter().try_for_each(|&descriptor| port.interface.release(descriptor))?;
        Ok(port.interface.free_counter(self.arrived)?)
    }

    fn finish_at_origin(&mut self) -> Result<()> {
        let (_, plan, found) = self.port.next(self.port.outgoing, &mut self.sent)?;
        let (mut expected, moved) = (plan.at_origin(), plan.moved());
        match plan.kind {
            Kind::Tally => return Ok(()),
            Kind::Get | Kind::Fetch => expected[..moved].copy_from_slice(&plan.at_target()[..moved]),
            _ => {}
        }
        data::compare(&found, &expected, ("the origin's memory", plan))
    }

    fn finish_at_target(&mut self) -> Result<()> {
        let (event, plan, found) = self.port.next(self.port.incoming, &mut self.awaited)?;
        let (mut expected, moved) = (plan.at_target(), plan.moved());
        match plan.kind {
            Kind::Put | Kind::Unexpected => expected[..moved].copy_from_slice(&plan.at_origin()[..moved]),
            Kind::Atomic | Kind::Fetch => data::xor(&mut expected, &plan.at_origin()),
            _ => {}
        }
        let is_ours =
            if plan.kind == Kind::Get { event.kind == EventKind::Get } else { event.header_data == plan.key };
        ensure!(is_ours, "the entry of {plan:?} took {event:?}");
        data::compare(&found, &expected, ("the target's memory", plan))
    }
}
