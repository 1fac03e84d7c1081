//! What becomes of an operation whose request is dropped.
//!
//! A send goes on as an *orphan*, and the service keeps its memory. A receive is cancelled, or
//! [returns](super::unreceived) the message that it has matched. A blocking call's slice cannot be kept, so
//! if its wait is aborted, the connection that could reach the slice is ended.

use rustc_hash::FxHashMap;

use super::memory::Tenure;
use super::operations::SENT;
use super::service::{Key, Messages, Operation, Summary};
use super::unreceived::{Rest, Unreceived};
use super::wire::HEADER_COST;
use crate::error::error;
use crate::portals::state::Portals;
use crate::{Buffer, Error, ErrorKind};

/// A call that starts a send waits while orphans hold more than this, and are more than a few.
pub(super) const MOST_ORPHANED_BYTES: usize = 128 << 20;
const FEW_ORPHANS: usize = 8;

#[derive(Default)]
pub(super) struct Orphans {
    memory: FxHashMap<Key, Option<Box<dyn Send>>>,
    bytes: usize,
}

/// A request that is being dropped.
pub(super) struct Dropped {
    pub context: u32,
    pub is_send: bool,
    pub view: Buffer,
    pub tenure: Tenure,
    /// What keeps `view` valid. A borrowed slice has none.
    pub keeper: Option<Box<dyn Send>>,
}

impl Messages {
    /// Whether a new send to `rank` must wait for orphans to end. One slow rank holds up no sends to others.
    pub(super) fn is_throttled(&self, rank: u32) -> bool {
        self.orphans.bytes > MOST_ORPHANED_BYTES
            && self.orphans.memory.len() > FEW_ORPHANS
            && self.pairs.get(&rank).is_some_and(|pair| pair.orphans > 0)
    }

    /// Takes an operation over from its request. It says `false`, and changes nothing, while data is
    /// landing in memory that the program can still reach.
    pub(super) fn detach(&mut self, portals: &mut Portals<'_>, key: Key, dropped: &mut Dropped) -> bool {
        if dropped.tenure == Tenure::Borrowed || matches!(self.operations[key], Operation::Posted(_)) {
            self.cancel(portals, key);
        }
        match self.operations[key] {
            Operation::Sending(_) => self.orphan(portals, key, dropped),
            Operation::Reading(read) => {
                let summary = self.reads[read].summary;
                if dropped.tenure == Tenure::Borrowed {
                    self.break_with(portals, summary.source, ABORTED);
                    self.disown_read(portals, read);
                } else if self.divert_read(portals, read, dropped) {
                    self.give_back(
                        portals,
                        Unreceived::returned(dropped.context, summary, Vec::new(), Rest::Reading(read)),
                    );
                } else {
                    return false;
                }
                self.operations.remove(key);
            }
            _ => match self.operations.remove(key) {
                Operation::Done(summary) => self.take_back(portals, summary, dropped),
                Operation::Failed(cause) if dropped.is_send => note_failed_send(portals, cause),
                Operation::Failed(cause) => self.pass_on(portals, dropped.context, cause),
                _ => {}
            },
        }
        true
    }

    fn orphan(&mut self, portals: &mut Portals<'_>, key: Key, dropped: &mut Dropped) {
        let target = self.outgoing(key).target;
        if dropped.tenure == Tenure::Borrowed {
            self.break_with(portals, target, ABORTED);
        }
        self.pair(target).orphans += 1;
        self.orphans.bytes += HEADER_COST + self.outgoing(key).buffer.len();
        self.orphans.memory.insert(key, dropped.keeper.take());
    }

    /// Frees a send that has ended if it is an orphan, and says whether it was.
    pub(super) fn end_orphan(&mut self, key: Key) -> bool {
        if self.orphans.memory.is_empty() || !self.orphans.memory.contains_key(&key) {
            return false;
        }
        let Operation::Sending(send) = self.operations.remove(key) else { unreachable!("orphans are sends") };
        self.pair(send.target).orphans -= 1;
        self.orphans.bytes -= HEADER_COST + send.buffer.len();
        self.orphans.memory.remove(&key);
        true
    }

    /// Returns the message of a receive that has ended unseen.
    pub(super) fn take_back(&mut self, portals: &mut Portals<'_>, summary: Summary, dropped: &Dropped) {
        let payload = match dropped.view.slice(0, summary.length) {
            _ if summary.sequence == SENT => return,
            Ok(received) => Some(received.to_vec()),
            Err(_) => self.overlong.remove(&summary.sequence),
        };
        match payload {
            Some(it) => {
                self.give_back(portals, Unreceived::returned(dropped.context, summary, it, Rest::Nothing))
            }
            None => portals.core.note_undelivered(|| {
                error!(Truncated, "a receive that was too short for its {} bytes was dropped", summary.length)
            }),
        }
    }
}

/// A send has failed, and its request will never say so.
pub(super) fn note_failed_send(portals: &mut Portals<'_>, cause: Error) {
    if cause.kind() != ErrorKind::Cancelled {
        portals.core.note_undelivered(|| cause);
    }
}

const ABORTED: &str = "a message was in transit when our wait for it was aborted";
