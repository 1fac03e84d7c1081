//! Triggered operations.
//!
//! A trigger is checked when it is set, and reads its buffer when it fires. Those of one counter
//! fire in the order of their thresholds, and equals in the order in which they were set. Firing
//! is a loop over a queue, so a chain of any length needs no stack.

use super::entry::Stage;
use super::limits::check_room;
use super::state::{Portals, State};
use super::table::Id;
use super::transfer::Request;
use super::{
    Count, Counter, Datatype, DescriptorHandle, EntryHandle, Fetch, MatchEntry, Operation, Portal, Transfer,
};
use crate::Result;

/// What a trigger does. Each is the [`Interface`](super::Interface) call of the same name.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Action {
    /// A put.
    Put(Transfer),
    /// A get.
    Get(Transfer),
    /// An atomic.
    Atomic(Transfer, Operation, Datatype),
    /// An atomic that fetches.
    Fetch(Transfer, Fetch),
    /// Adds to a counter.
    Increment(Counter, Count),
    /// Sets a counter.
    SetCount(Counter, Count),
    /// Unlinks an entry, unless it is gone or in use by then.
    Unlink(EntryHandle),
}

impl Action {
    #[inline]
    fn request(&self) -> Option<(&Transfer, Request<'_>)> {
        match self {
            Self::Put(transfer) => Some((transfer, Request::Put)),
            Self::Get(transfer) => Some((transfer, Request::Get)),
            Self::Atomic(transfer, operation, datatype) => {
                Some((transfer, Request::Atomic(*operation, *datatype)))
            }
            Self::Fetch(transfer, fetch) => Some((transfer, Request::Fetch(fetch))),
            _ => None,
        }
    }

    /// The descriptors that must not be released while it waits.
    #[inline]
    fn descriptors(&self) -> impl Iterator<Item = DescriptorHandle> + use<> {
        let into = if let Self::Fetch(_, fetch) = self { Some(fetch.into) } else { None };
        self.request().map(|(transfer, _)| transfer.descriptor).into_iter().chain(into)
    }
}

pub(super) enum Deferred {
    Action(Action),
    /// Links an entry that is [dormant](Stage::Dormant).
    Append(Id),
    /// Work that the interface's service keeps under this number, and does itself.
    Work(u64),
}

impl Portals<'_> {
    #[inline]
    pub(crate) fn trigger(&mut self, counter: Counter, threshold: u64, action: Action) -> Result<()> {
        self.state.check_counter(Some(counter))?;
        match (&action, action.request()) {
            (_, Some((transfer, request))) => self.check(transfer, request).map(drop)?,
            (Action::Increment(target, _) | Action::SetCount(target, _), _) => {
                self.state.check_counter(Some(*target))?
            }
            (Action::Unlink(entry), _) if self.state.entries.get(entry.0).is_none() => {
                return Err(entry.stale());
            }
            _ => {}
        }
        check_room(self.state.triggers.len(), self.state.limits.triggers, "triggers")?;
        action.descriptors().for_each(|descriptor| self.state.descriptors[descriptor.0].users += 1);
        self.defer(counter, threshold, Deferred::Action(action));
        Ok(())
    }

    pub(crate) fn trigger_append(
        &mut self,
        counter: Counter,
        threshold: u64,
        portal: Portal,
        entry: MatchEntry,
    ) -> Result<EntryHandle> {
        self.state.check_counter(Some(counter))?;
        check_room(self.state.triggers.len(), self.state.limits.triggers, "triggers")?;
        let id = self.state.enrol(portal, entry, Stage::Dormant)?;
        self.defer(counter, threshold, Deferred::Append(id));
        Ok(EntryHandle(id))
    }

    /// As [`Self::trigger`], for a service's own work. Its number comes back from [`Self::next_due_work`].
    pub(crate) fn trigger_work(&mut self, counter: Counter, threshold: u64, work: u64) -> Result<()> {
        self.state.check_counter(Some(counter))?;
        check_room(self.state.triggers.len(), self.state.limits.triggers, "triggers")?;
        self.defer(counter, threshold, Deferred::Work(work));
        Ok(())
    }

    /// Removes the triggers of work that is no longer `wanted`, of which there are `count`. It takes a look at every
    /// trigger, so it waits until those are the greater part, or their room is needed.
    pub(crate) fn sweep_work(&mut self, count: usize, wanted: impl Fn(u64) -> bool) {
        let State { triggers, counters, limits, .. } = &mut *self.state;
        if triggers.len() <= count || triggers.len() < limits.triggers.min(2 * count + counters.len()) {
            return;
        }
        for counter in counters.select(|_| true) {
            counters[counter].retain_triggers(|trigger| match triggers[trigger] {
                Deferred::Work(work) if !wanted(work) => triggers.remove(trigger).is_none(),
                _ => true,
            });
        }
    }

    #[inline]
    pub(crate) fn next_due_work(&mut self) -> Option<u64> {
        self.state.due_work.pop_front()
    }

    #[inline]
    fn defer(&mut self, counter: Counter, threshold: u64, deferred: Deferred) {
        let trigger = self.state.triggers.insert(deferred);
        self.state.counters[counter.0].add_trigger(threshold, trigger, &mut self.state.due);
        self.fire();
    }

    pub(crate) fn cancel_triggers(&mut self, counter: Counter) -> Result<()> {
        for trigger in self.state.counters.get_mut(counter.0).ok_or_else(|| counter.stale())?.take_triggers()
        {
            if let Deferred::Append(entry) = self.withdraw(trigger) {
                self.state.entries.discard(entry);
            }
        }
        Ok(())
    }

    #[inline]
    fn withdraw(&mut self, trigger: Id) -> Deferred {
        let deferred = self.state.triggers.remove(trigger).expect("a trigger is listed once");
        if let Deferred::Action(action) = &deferred {
            action.descriptors().for_each(|descriptor| self.state.descriptors[descriptor.0].users -= 1);
        }
        deferred
    }

    /// Runs the triggers that are due, and those that they bring due. Whatever can move a counter ends with this.
    #[inline]
    pub(super) fn fire(&mut self) {
        if !self.state.due.is_empty() {
            self.reborrow().fire_due();
        }
    }

    #[cold]
    fn fire_due(mut self) {
        while let Some(trigger) = self.state.due.pop_front() {
            let outcome = match self.withdraw(trigger) {
                Deferred::Append(entry) => self.state.activate(entry),
                Deferred::Action(action) => self.perform(&action),
                Deferred::Work(work) => {
                    self.state.due_work.push_back(work);
                    self.state.is_dirty = true;
                    Ok(())
                }
            };
            if let Err(cause) = outcome {
                tracing::debug!("a trigger fired in vain: {cause}");
            }
        }
    }

    #[inline]
    fn perform(&mut self, action: &Action) -> Result<()> {
        match (action, action.request()) {
            (Action::Put(transfer), _) => self.start(transfer, Request::Put).map(drop),
            (_, Some((transfer, request))) => self.start(transfer, request).map(drop),
            (&Action::Increment(counter, more), _) => {
                self.state.add_count(counter, more).ok_or_else(|| counter.stale())
            }
            (&Action::SetCount(counter, count), _) => {
                self.state.set_count(counter, count).ok_or_else(|| counter.stale())
            }
            (&Action::Unlink(entry), _) => self.unlink(entry),
            _ => Ok(()),
        }
    }
}
