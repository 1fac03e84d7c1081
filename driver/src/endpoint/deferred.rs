//! Work that waits for a counter. Each piece is a [trigger](crate::portals) of the service's interface.

use std::collections::BTreeMap;

use super::completion::{Completion, Fault, Notice};
use super::receiving::Receive;
use super::service::Endpoints;
use super::transfer::Transfer;
use crate::Result;
use crate::portals::state::Portals;
use crate::portals::{Count, Counter};

pub enum Work {
    Transfer(Transfer),
    Receive(Receive),
    /// Adds to a counter's successes, or sets them.
    Add(Counter, u64),
    Set(Counter, u64),
}

impl Work {
    /// Who hears of its end, and what they hear if it never starts.
    pub(super) fn notice(&self) -> Option<(Notice, Completion)> {
        match self {
            Self::Transfer(it) => Some((it.notice, Completion::new(it.kind, it.endpoint(), it.to))),
            Self::Receive(it) => Some((it.notice, it.to_posted(None).unmatched())),
            Self::Add(..) | Self::Set(..) => None,
        }
    }
}

pub(super) struct Deferred {
    pub work: Work,
    pub counter: Counter,
    pub threshold: u64,
    /// What its caller knows it by.
    pub name: u64,
}

#[derive(Default)]
pub(super) struct Deferrals {
    /// By the numbers of their triggers. Work that is cancelled goes from here, and its trigger is swept up later.
    pub waiting: BTreeMap<u64, Deferred>,
    last_number: u64,
}

impl Endpoints {
    pub(super) fn defer(&mut self, portals: &mut Portals<'_>, mut deferred: Deferred) -> Result<()> {
        if let Work::Transfer(transfer) = &mut deferred.work
            && transfer.is_copied()
        {
            transfer.payload = transfer.payload.snapshot(&[]);
        }
        let waiting = &self.deferrals.waiting;
        portals.sweep_work(waiting.len(), |number| waiting.contains_key(&number));
        self.deferrals.last_number += 1;
        portals.trigger_work(deferred.counter, deferred.threshold, self.deferrals.last_number)?;
        self.deferrals.waiting.insert(self.deferrals.last_number, deferred);
        Ok(())
    }

    pub(super) fn do_due_work(&mut self, portals: &mut Portals<'_>) {
        while let Some(number) = portals.next_due_work() {
            let Some(Deferred { work, .. }) = self.deferrals.waiting.remove(&number) else { continue };
            let notice = work.notice();
            let started = match work {
                // There is no caller to try again, and the triggers have a limit of their own.
                Work::Transfer(transfer) => {
                    let peer = portals.connections().peer(transfer.to.node());
                    self.enqueue(portals, peer, transfer);
                    Ok(())
                }
                Work::Receive(receive) => self.receive(portals, receive),
                Work::Add(counter, more) => portals.increment(counter, Count::successes(more)),
                Work::Set(counter, success) => portals
                    .count(counter)
                    .and_then(|count| portals.set_count(counter, Count { success, ..count })),
            };
            if let (Err(cause), Some((notice, completion))) = (started, notice) {
                self.fail(portals, notice, completion, Fault::Other(cause));
            }
        }
    }

    /// Forgets the waiting work that `is_meant`, and returns it.
    pub(super) fn take_deferred(&mut self, is_meant: impl Fn(&Deferred) -> bool) -> Vec<Work> {
        let taken = self.deferrals.waiting.extract_if(.., |_, deferred| is_meant(deferred));
        taken.map(|(_, deferred)| deferred.work).collect()
    }
}
