//! The registrations that outlive their transfers, found again by address.
//!
//! An entry is in memory that a [`Buffer`](super::Buffer) owns, which removes it when it is freed, or in memory
//! that the [`monitor`](super::monitor) watches. No entry contains another of its kind, so the last that starts at
//! or below an address is the one that reaches furthest.

use std::collections::BTreeMap;
use std::ops::Range;

use parking_lot::Mutex;
use portcullis_verbs::Owner;

use super::Pinned;
use super::monitor::{Monitor, Probe, Process};

/// The most entries. Adapters have room for far more regions.
const MOST_ENTRIES: usize = 1 << 16;

/// Whether an entry holds only bytes that have been offered to peers, and where it starts.
type Key = (bool, usize);

struct Entry {
    end: usize,
    pinned: Pinned,
    /// Its pages in each mapping, if they are watched.
    watched: Box<[Range<usize>]>,
    used: u64,
}

#[derive(Default)]
struct Entries {
    by_address: BTreeMap<Key, Entry>,
    by_use: BTreeMap<u64, Key>,
    uses: u64,
    /// How many of the monitor's changes have been applied.
    seen: u64,
    /// Registrations that are to be ended once no lock is held.
    removed: Vec<Pinned>,
}

pub(super) struct Cache {
    entries: Mutex<Entries>,
    process: &'static Process,
    owner: Owner,
}

/// The cache cannot answer without being slow.
pub(super) struct Busy;

impl Entries {
    fn remove(&mut self, key: Key) {
        if let Some(entry) = self.by_address.remove(&key) {
            self.by_use.remove(&entry.used);
            self.removed.push(entry.pinned);
        }
    }

    fn remove_overlapping(&mut self, range: &Range<usize>, is_meant: impl Fn(&Entry) -> bool) {
        for is_exact in [false, true] {
            let below = self.by_address.range((is_exact, 0)..(is_exact, range.end)).rev();
            let overlapping =
                below.take_while(|(_, entry)| entry.end > range.start).filter(|(_, entry)| is_meant(entry));
            for key in Vec::from_iter(overlapping.map(|(&key, _)| key)) {
                self.remove(key);
            }
        }
    }

    fn apply_changes(&mut self, monitor: Option<&Monitor>) {
        while let Some(changed) = monitor.and_then(|monitor| monitor.next_change(&mut self.seen)) {
            self.remove_overlapping(&changed, |entry| !entry.watched.is_empty());
        }
    }

    fn covering(&self, is_exact: bool, range: &Range<usize>) -> Option<Key> {
        let (&key, entry) = self.by_address.range((is_exact, 0)..=(is_exact, range.start)).next_back()?;
        (entry.end >= range.end).then_some(key)
    }

    fn find(
        &mut self,
        is_exact: bool,
        range: &Range<usize>,
        monitor: Option<&Monitor>,
    ) -> Result<Option<Pinned>, Busy> {
        let Some(mut key) = self.covering(is_exact, range) else { return Ok(None) };
        if let Some(monitor) = monitor.filter(|_| !self.by_address[&key].watched.is_empty()) {
            self.apply_changes(Some(monitor));
            let Some(found) = self.covering(is_exact, range) else { return Ok(None) };
            key = found;
            match self.by_address[&key]
                .watched
                .iter()
                .map(|pages| monitor.probe(pages))
                .find(|it| *it != Probe::Watched)
            {
                Some(Probe::Changing) => return Err(Busy),
                Some(_) => self.remove(key),
                // A change may have ended between the look at the log and the probe.
                None => self.apply_changes(Some(monitor)),
            }
        }
        let Some(entry) = self.by_address.get_mut(&key) else { return Ok(None) };
        self.uses += 1;
        self.by_use.remove(&std::mem::replace(&mut entry.used, self.uses));
        self.by_use.insert(self.uses, key);
        Ok(Some(entry.pinned.clone()))
    }
}

impl Cache {
    pub(super) fn new() -> Self {
        Self { entries: Mutex::default(), process: Process::get(), owner: Owner::current() }
    }

    /// Lets `change` have the entries, and then ends the registrations that have been removed.
    fn change<T>(&self, change: impl FnOnce(&mut Entries) -> T) -> T {
        let mut entries = self.entries.lock();
        let (value, removed) = (change(&mut entries), std::mem::take(&mut entries.removed));
        drop(entries);
        drop(removed);
        value
    }

    /// A registration that covers `range`, of one of these kinds. It ends none, and so is never slow.
    pub(super) fn find(&self, kinds: &[bool], range: &Range<usize>) -> Result<Option<Pinned>, Busy> {
        let mut entries = self.entries.lock();
        for &is_exact in kinds {
            if let found @ Some(_) = entries.find(is_exact, range, self.process.started_monitor())? {
                return Ok(found);
            }
        }
        Ok(None)
    }

    /// `range`, joined with the watched entries that overlap it, as far as that no more than doubles it. An allocator hands
    /// out nearly the same memory again and again, and each shift would otherwise pin all of it once more.
    pub(super) fn joined(&self, is_exact: bool, range: Range<usize>) -> Range<usize> {
        self.change(|entries| {
            entries.apply_changes(self.process.started_monitor());
            let (below, most) =
                (entries.by_address.range((is_exact, 0)..(is_exact, range.end)).rev(), 2 * range.len());
            let overlapping = below.take_while(|(_, entry)| entry.end > range.start);
            overlapping.filter(|(_, entry)| !entry.watched.is_empty()).fold(
                range.clone(),
                |joined, (&(_, start), entry)| {
                    let wider = joined.start.min(start)..joined.end.max(entry.end);
                    let shared = range.end.min(entry.end) - range.start.max(start);
                    if wider.len() <= most && 2 * shared > range.len() { wider } else { joined }
                },
            )
        })
    }

    pub(super) fn insert(
        &self,
        (is_exact, range): (bool, Range<usize>),
        pinned: Pinned,
        (watched, mut seen): (Box<[Range<usize>]>, u64),
    ) {
        self.change(|entries| {
            entries.apply_changes(self.process.started_monitor());
            // A transfer may fail, and its memory be freed, while that is being registered.
            let monitor = self.process.started_monitor().filter(|_| !watched.is_empty());
            let has_changed = std::iter::from_fn(|| monitor?.next_change(&mut seen))
                .any(|changed| changed.start < range.end && range.start < changed.end);
            if has_changed || entries.covering(is_exact, &range).is_some() {
                return;
            }
            let from_here = entries.by_address.range((is_exact, range.start)..(is_exact, range.end));
            let contained = from_here.take_while(|(_, entry)| entry.end <= range.end).map(|(&key, _)| key);
            let oldest =
                entries.by_use.values().next().copied().filter(|_| entries.by_use.len() >= MOST_ENTRIES);
            for key in Vec::from_iter(contained.chain(oldest)) {
                entries.remove(key);
            }
            entries.uses += 1;
            entries.by_use.insert(entries.uses, (is_exact, range.start));
            entries.by_address.insert(
                (is_exact, range.start),
                Entry { end: range.end, pinned, watched, used: entries.uses },
            );
        });
    }

    /// Ends the registrations of memory that has gone.
    pub(super) fn forget_changed(&self) {
        self.change(|entries| entries.apply_changes(self.process.started_monitor()));
    }

    /// Ends the registrations of memory that is about to be freed. A forked child has none.
    pub(super) fn forget(&self, range: &Range<usize>) {
        if !self.owner.is_ancestor() {
            self.change(|entries| entries.remove_overlapping(range, |_| true));
        }
    }

    /// Ends the least recently used registration that no transfer holds, and says whether there was one.
    pub(super) fn evict(&self) -> bool {
        self.change(|entries| {
            entries.apply_changes(self.process.started_monitor());
            let idle = entries.by_use.values().copied().find(|key| entries.by_address[key].pinned.is_sole());
            if let Some(key) = idle.filter(|_| entries.removed.is_empty()) {
                entries.remove(key);
            }
            !entries.removed.is_empty()
        })
    }
}
