//! Long data, in segments that move through a binary tree each on its own, in the user's buffer.
//!
//! A segment of L bytes has one counter, which counts the bytes that land, and all that happens to
//! it is triggered from there. An allreduce on a rank with two children:
//!
//! ```text
//! count    after                                      fires
//! L        the first child's atomic                   a one-byte token to the second child
//! 2L + 1   the second's atomic, and our own token     an atomic to the parent
//! 3L + 1   the parent's put of the result             puts to both children
//! ```
//!
//! Tokens fix the order of the atomics, and so the floating-point bits. An eldest child needs none.
//! A broadcast has only the last row, with the tree hung from its root. A failed landing counts
//! one, and not L, so it fires nothing. Ranks that wait for nothing else start once the exchange
//! is over, which proves that all agree and have their entries in place.

use super::Collectives;
use super::call::kind;
use super::operation::{Operation, Phase};
use super::plan::Plan;
use crate::error::error;
use crate::portals::Address;
use crate::portals::state::Portals;
use crate::portals::{
    Action, Count, Counter, DescriptorHandle, EntryHandle, EntryOptions, Event, EventKind, MatchEntry,
    MemoryDescriptor, Portal, Transfer,
};
use crate::{Buffer, Rank, Result};

pub(super) const PORTAL: Portal = Portal(0);

/// Data is cut into this many segments, unless they would be shorter or longer than these.
const SEGMENTS: usize = 64;
const SHORTEST_SEGMENT: usize = 64 << 10;
const LONGEST_SEGMENT: usize = 512 << 10;

/// Segments start at multiples of this, which every datatype's size divides.
const ALIGNMENT: usize = 64;

pub(super) struct Pipeline {
    /// What its events come back with: its operation's key, and above it part of the name's digest.
    context: u64,
    descriptor: DescriptorHandle,
    counters: Vec<Counter>,
    entries: Vec<EntryHandle>,
    /// How many operations have yet to land from each neighbour.
    landings: Vec<(Rank, usize)>,
    sends: usize,
    /// Whether its counters need 1 from the end of the exchange.
    awaits_start: bool,
}

/// One segment, while its entries and triggers are being set.
struct Segment<'a, 'b> {
    pipeline: &'a mut Pipeline,
    portals: &'a mut Portals<'b>,
    counter: Counter,
    /// The match bits of its data. Its token has the next.
    bits: u64,
    offset: usize,
    memory: Buffer,
    /// What the counter reaches once all that is expected so far has come.
    expected: u64,
}

impl Segment<'_, '_> {
    fn expect(&mut self, source: Rank, bits: u64, memory: &Buffer) -> Result<()> {
        let options = EntryOptions::USE_ONCE | EntryOptions::COUNT_BYTES | EntryOptions::NO_UNLINK_EVENTS;
        let entry = MatchEntry::new(memory).matching(bits, 0).source(source).with(options);
        let entry = entry.counting(self.counter).context(self.pipeline.context);
        self.pipeline.entries.push(self.portals.append(PORTAL, entry)?);
        match self.pipeline.landings.iter_mut().find(|(rank, _)| *rank == source) {
            Some((_, count)) => *count += 1,
            None => self.pipeline.landings.push((source, 1)),
        }
        self.expected += memory.len() as u64;
        Ok(())
    }

    fn expect_data(&mut self, source: Rank) -> Result<()> {
        self.expect(source, self.bits, &self.memory.clone())
    }

    fn expect_start(&mut self) {
        self.pipeline.awaits_start = true;
        self.expected += 1;
    }

    fn data_to(&self, target: Rank) -> Transfer {
        let transfer = Transfer::new(self.pipeline.descriptor, self.memory.len(), target, PORTAL);
        transfer.offsets(self.offset, 0).matching(self.bits).context(self.pipeline.context)
    }

    /// Has `action` follow all that is expected so far.
    fn then(&mut self, action: Action) -> Result<()> {
        self.pipeline.sends += 1;
        self.portals.trigger(self.counter, self.expected, action)
    }

    fn broadcast(&mut self, plan: &Plan, upstream: Option<Rank>) -> Result<()> {
        match upstream {
            Some(source) => self.expect_data(source)?,
            None => self.expect_start(),
        }
        let mut onward = plan.binary.all().filter(|&rank| Some(rank) != upstream);
        onward.try_for_each(|target| self.then(Action::Put(self.data_to(target))))
    }

    fn allreduce(&mut self, plan: &Plan, atomic: impl Fn(Transfer) -> Action, token: &Buffer) -> Result<()> {
        let (family, token_bits) = (&plan.binary, self.bits.wrapping_add(1));
        for (index, &child) in family.children.iter().enumerate() {
            if index > 0 {
                self.then(Action::Put(Transfer { length: 1, ..self.data_to(child).matching(token_bits) }))?;
            }
            self.expect_data(child)?;
        }
        if let Some(parent) = family.parent {
            if !plan.is_eldest {
                self.expect(parent, token_bits, token)?;
            } else if family.children.is_empty() {
                self.expect_start();
            }
            self.then(atomic(self.data_to(parent)))?;
            self.expect_data(parent)?;
        }
        family.children.iter().try_for_each(|&child| self.then(Action::Put(self.data_to(child))))
    }
}

impl Pipeline {
    /// The neighbours that have more to send.
    pub fn awaited(&self) -> impl Iterator<Item = Rank> {
        self.landings.iter().filter(|(_, count)| *count > 0).map(|&(rank, _)| rank)
    }

    /// Gives back all that it can, and says whether the buffer is now untouched for good.
    fn dismantle(&mut self, portals: &mut Portals<'_>) -> bool {
        self.counters.drain(..).for_each(|counter| drop(portals.free_counter(counter)));
        let is_busy =
            |outcome: Result<()>| outcome.is_err_and(|error| error.kind() == crate::ErrorKind::InUse);
        if self.awaited().next().is_some() {
            self.entries.retain(|&entry| is_busy(portals.unlink(entry)));
        } else {
            self.entries.clear();
        }
        self.entries.is_empty() && !is_busy(portals.release(self.descriptor))
    }
}

impl Collectives {
    /// Sets every entry and trigger of a long operation.
    pub(super) fn lay_pipeline(
        &mut self,
        portals: &mut Portals<'_>,
        key: usize,
        buffer: &Buffer,
    ) -> Result<()> {
        let Operation { team, name, call, ref value, ref mut pipeline, .. } = self.operations[key];
        let (plan, digest, token) = (&self.teams[team].plan, name.digest(), value.part(0, 1));
        let pipeline = pipeline.insert(Box::new(Pipeline {
            context: key as u64 | digest << 32,
            descriptor: portals.bind(MemoryDescriptor::new(buffer).reporting_to(self.events))?,
            counters: Vec::new(),
            entries: Vec::new(),
            landings: Vec::new(),
            sends: 0,
            awaits_start: false,
        }));
        self.pipelines += 1;

        let length = buffer.len();
        let count = length.div_ceil((length / SEGMENTS).clamp(SHORTEST_SEGMENT, LONGEST_SEGMENT));
        let start_of = |index: usize| match (length as u128 * index as u128 / count as u128) as usize {
            start if index < count => start - start % ALIGNMENT,
            end => end,
        };
        let upstream = (call.kind == kind::BROADCAST).then(|| plan.towards(Rank(call.detail)));
        for index in 0..count {
            let (counter, offset) = (portals.create_counter()?, start_of(index));
            pipeline.counters.push(counter);
            let (memory, bits) =
                (buffer.part(offset, start_of(index + 1) - offset), digest.wrapping_add(2 * index as u64));
            let mut segment = Segment { pipeline, portals, counter, bits, offset, memory, expected: 0 };
            if let Some(upstream) = upstream {
                segment.broadcast(plan, upstream)?;
            } else if let Some((operation, datatype)) = call.arithmetic() {
                segment.allreduce(plan, |transfer| Action::Atomic(transfer, operation, datatype), &token)?;
            }
        }
        Ok(())
    }

    /// The exchange is over, or something has moved since.
    pub(super) fn run_pipeline(&mut self, portals: &mut Portals<'_>, key: usize) {
        let Some(pipeline) = &mut self.operations[key].pipeline else { return };
        if std::mem::take(&mut pipeline.awaits_start) {
            pipeline
                .counters
                .iter()
                .for_each(|&counter| drop(portals.increment(counter, Count::successes(1))));
        }
        if pipeline.sends == 0 && pipeline.awaited().next().is_none() {
            self.drain(portals, key);
        }
    }

    /// Ends an operation as soon as its pipeline, if it has one, has let go of the buffer.
    pub(super) fn drain(&mut self, portals: &mut Portals<'_>, key: usize) {
        let operation = &mut self.operations[key];
        operation.phase = Phase::Draining;
        if operation.pipeline.take_if(|pipeline| pipeline.dismantle(portals)).is_some() {
            self.pipelines -= 1;
        }
        if operation.pipeline.is_none() {
            self.finish(portals, key);
        }
    }

    pub(super) fn take_event(&mut self, portals: &mut Portals<'_>, event: &Event) {
        let key = event.context as u32 as usize;
        let Operation { phase, pipeline: Some(pipeline), .. } = &mut self.operations[key] else { return };
        let (Address::Rank(rank), true) = (event.peer, pipeline.context == event.context) else { return };
        if event.kind == EventKind::Send {
            pipeline.sends -= 1;
        } else if let Some((_, count)) = pipeline.landings.iter_mut().find(|(source, _)| *source == rank) {
            *count -= 1;
        }
        match (*phase, event.failure) {
            (Phase::Running, None) => self.drive(portals, key),
            (Phase::Running, Some(failure)) => {
                let lost =
                    portals.resolve(event.peer).ok().and_then(|peer| portals.connections().failure(peer));
                let cause = lost
                    .unwrap_or_else(|| error!(PeerFailed, "a transfer with rank {rank} failed: {failure}"));
                self.fail(portals, key, cause);
            }
            _ => self.drain(portals, key),
        }
    }
}
