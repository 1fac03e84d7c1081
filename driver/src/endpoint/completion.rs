//! How operations end: in an entry of a queue or in a request, and in counts.

use std::collections::VecDeque;
use std::fmt;

use super::Address;
use super::service::Endpoints;
use crate::Error;
use crate::fifo::Fifo;
use crate::inspect::Topic;
use crate::portals::state::Portals;
use crate::portals::{Count, Counter};

/// A queue of completions. It grows, so none is lost.
#[derive(Clone, Copy, PartialEq)]
pub struct Queue(pub(super) u32);

impl Queue {
    pub const NONE: Self = Self(u32::MAX);
    /// The context is the key of a [request](super::request), which takes the completion.
    pub(super) const REQUESTS: Self = Self(u32::MAX - 1);
}

/// Who hears of an operation's end.
#[derive(Clone, Copy)]
pub struct Notice {
    pub context: u64,
    pub queue: Queue,
    /// Whether the queue hears only of a failure.
    pub is_quiet: bool,
    /// The second counts only if there is a first.
    pub counters: [Option<Counter>; 2],
}

impl Notice {
    pub const NONE: Self = Self { context: 0, queue: Queue::NONE, is_quiet: true, counters: [None; 2] };
}

#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u8)]
pub enum Kind {
    Receive,
    TaggedReceive,
    Send,
    TaggedSend,
    Write,
    Read,
    Atomic,
    Fetch,
    /// A peer's write or atomic, which carried data.
    RemoteWrite,
    RemoteAtomic,
}

#[derive(Clone, Copy)]
pub struct Completion {
    pub context: u64,
    /// The bytes that have moved, and for a receive that takes many messages, where they start.
    pub length: usize,
    pub start: usize,
    pub tag: u64,
    pub data: u64,
    pub peer: Address,
    pub endpoint: u16,
    pub kind: Kind,
    pub marks: Marks,
}

bitflags::bitflags! {
    /// What else a completion says.
    #[derive(Clone, Copy)]
    pub struct Marks: u8 {
        /// It is the last of a receive that takes many messages.
        const RELEASES = 1;
        const HAS_DATA = 2;
        const HAS_FAILED = 4;
    }
}

impl Completion {
    #[inline(always)]
    pub(super) fn new(kind: Kind, endpoint: u16, peer: Address) -> Self {
        let (context, length, start, tag, data) = Default::default();
        Self { context, length, start, tag, data, peer, endpoint, kind, marks: Marks::empty() }
    }

    #[inline(always)]
    pub(super) fn marked(mut self, marks: Marks, is_so: bool) -> Self {
        self.marks.set(marks, is_so);
        self
    }

    #[inline(always)]
    fn has_failed(&self) -> bool {
        self.marks.contains(Marks::HAS_FAILED)
    }
}

/// Why an operation failed. The frequent ones take no allocation.
#[derive(Clone)]
pub enum Fault {
    /// The message had so many bytes more than its receive.
    Truncated(usize),
    Cancelled,
    /// A look at the unexpected messages found none.
    NoMessage,
    Other(Error),
}

impl fmt::Display for Fault {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Truncated(excess) => {
                write!(formatter, "the message is {excess} bytes longer than its receive")
            }
            Self::Cancelled => formatter.write_str("the operation was cancelled"),
            Self::NoMessage => formatter.write_str("no such message has come"),
            Self::Other(cause) => cause.fmt(formatter),
        }
    }
}

#[derive(Default)]
pub(super) struct QueueState {
    pub completions: Fifo<Completion>,
    /// One for each completion that has failed, in order.
    faults: VecDeque<Fault>,
    /// Whether the next wait that finds it empty ends at once.
    pub is_signalled: bool,
    /// How often it has been signalled. Each time ends all the waits that are under way.
    pub signals: u32,
    /// Whether the latest look found anything.
    pub was_fruitful: bool,
    pub is_open: bool,
}

/// What a look at a queue has found.
#[derive(Clone, Copy, PartialEq)]
pub enum Found {
    /// So many completions, which have been taken.
    Completions(usize),
    /// The oldest has failed, and is left for [`take_failure`](super::raw::Domain::take_failure).
    Failure,
    Nothing,
}

impl QueueState {
    /// Gives `take` up to `most` completions, each with its place. `None` means that a wait goes on.
    #[inline(always)]
    pub(super) fn take(
        &mut self,
        most: usize,
        may_wait: bool,
        take: &mut impl FnMut(usize, &Completion),
    ) -> Option<Found> {
        let Some(mut completion) = self.completions.oldest() else {
            return (may_wait && std::mem::take(&mut self.is_signalled)).then_some(Found::Nothing);
        };
        if completion.has_failed() {
            return Some(Found::Failure);
        }
        if most == 0 {
            return Some(Found::Completions(0));
        }
        let mut count = 0;
        loop {
            take(count, completion);
            count += 1;
            self.completions.pass();
            match self.completions.oldest() {
                Some(next) if count < most && !next.has_failed() => completion = next,
                _ => break,
            }
        }
        self.was_fruitful = true;
        Some(Found::Completions(count))
    }

    pub(super) fn take_failure(&mut self) -> Option<(Completion, Fault)> {
        let completion = *self.completions.oldest().filter(|oldest| oldest.has_failed())?;
        self.completions.pass();
        Some((completion, self.faults.pop_front()?))
    }
}

impl Endpoints {
    pub(super) fn open_queue(&mut self) -> Queue {
        let queue = self.closed_queues.pop().unwrap_or(Queue(self.queues.len() as u32));
        self.queues.resize_with(self.queues.len().max(queue.0 as usize + 1), QueueState::default);
        self.queues[queue.0 as usize] = QueueState { is_open: true, ..QueueState::default() };
        queue
    }

    pub(super) fn close_queue(&mut self, queue: Queue) {
        if self.queues.get_mut(queue.0 as usize).map(std::mem::take).is_some_and(|it| it.is_open) {
            self.closed_queues.push(queue);
        }
    }

    #[inline(always)]
    pub(super) fn succeed(&mut self, portals: &mut Portals<'_>, notice: Notice, completion: Completion) {
        if !notice.is_quiet || completion.marks.contains(Marks::RELEASES) {
            let (context, queue) = (notice.context, notice.queue);
            if let Some(state) = self.queues.get_mut(queue.0 as usize) {
                state.completions.push(Completion { context, ..completion });
                portals.core.wake(Topic::Completion(queue.0));
            } else {
                self.end_request(&mut portals.reborrow(), queue, Completion { context, ..completion }, None);
            }
        }
        if notice.counters[0].is_some() {
            count(portals, notice.counters, Count::successes(1));
        }
    }

    #[inline(never)]
    pub(super) fn fail(
        &mut self,
        portals: &mut Portals<'_>,
        notice: Notice,
        completion: Completion,
        fault: Fault,
    ) {
        let completion = Completion { context: notice.context, ..completion }.marked(Marks::HAS_FAILED, true);
        match self.queues.get_mut(notice.queue.0 as usize) {
            Some(queue) => {
                queue.completions.push(completion);
                queue.faults.push_back(fault);
                portals.core.wake(Topic::Completion(notice.queue.0));
            }
            None => self.end_request(portals, notice.queue, completion, Some(fault)),
        }
        count(portals, notice.counters, Count { success: 0, failure: 1 });
    }

    #[inline(always)]
    pub(super) fn report(
        &mut self,
        portals: &mut Portals<'_>,
        notice: Notice,
        completion: Completion,
        fault: Option<Fault>,
    ) {
        match fault {
            None => self.succeed(portals, notice, completion),
            Some(fault) => self.fail(portals, notice, completion, fault),
        }
    }
}

#[inline(never)]
pub(super) fn count(portals: &mut Portals<'_>, counters: [Option<Counter>; 2], more: Count) {
    for counter in counters.into_iter().flatten() {
        // Nobody is left to read a counter that has been freed.
        let _ = portals.increment(counter, more);
    }
}
