//! What a bulletin does to the rank that it reaches.

use std::collections::{BTreeMap, VecDeque};

use super::bulletin::{Bulletin, LONGEST_PAYLOAD, Subject};
use super::relay::{Relay, Stamp};
use crate::error::error;
use crate::inspect::Topic;
use crate::node::Core;
use crate::{Error, Rank, Result};

/// The most bytes of broadcasts that may wait to be received. Each counts [`OVERHEAD`] more.
const MOST_WAITING: usize = 2 * LONGEST_PAYLOAD;
const OVERHEAD: usize = 128;

#[derive(Default)]
pub(super) struct Inbox {
    by_tag: BTreeMap<u32, VecDeque<(Rank, Bulletin)>>,
    waiting_bytes: usize,
    /// The number of each origin's latest bulletin.
    latest: BTreeMap<Rank, u64>,
    /// Each reason why a broadcast may never come.
    pub troubles: Vec<Error>,
    /// How many of them a receive has reported.
    pub reported: usize,
    /// The status with which another rank has aborted the job, and why.
    pub abort: Option<(i32, Error)>,
}

impl Inbox {
    /// The oldest broadcast with a tag, and its origin. It is decompressed by the thread that asked for it.
    pub fn take(&mut self, tag: u32) -> Option<(Rank, Bulletin)> {
        let queue = self.by_tag.get_mut(&tag)?;
        let broadcast = queue.pop_front()?;
        if queue.is_empty() {
            self.by_tag.remove(&tag);
        }
        self.waiting_bytes -= broadcast.1.length + OVERHEAD;
        Some(broadcast)
    }

    pub fn tags(&self) -> impl Iterator<Item = u32> {
        self.by_tag.keys().copied()
    }

    /// Keeps a trouble for a receive to report, unless it repeats the last that none has.
    pub fn complain(&mut self, core: &mut Core, trouble: &Error) {
        core.mark_ready();
        core.tasks.wake_range(Topic::BROADCAST_TAGS);
        if self.troubles[self.reported..].last().is_none_or(|last| last.to_string() != trouble.to_string()) {
            self.troubles.push(trouble.clone());
        }
    }
}

impl Relay {
    pub(super) fn deliver(
        &mut self,
        core: &mut Core,
        Stamp { origin, number }: Stamp,
        bulletin: Bulletin,
    ) -> Result<()> {
        let latest = self.inbox.latest.entry(origin).or_default();
        if number <= *latest {
            return Ok(());
        }
        *latest = number;
        let Bulletin { subject, tag, .. } = bulletin;
        let payload = if subject == Subject::User { Ok(Vec::new()) } else { bulletin.payload() };
        let payload = payload.map_err(|cause| self.reject(core, origin, &cause))?;
        let text = || String::from_utf8_lossy(&payload);
        match subject {
            Subject::User => return self.keep(core, origin, bulletin),
            Subject::Map => self.take_map(core, &payload),
            Subject::Obituary => self.note_death(core, Rank(tag), &error!(PeerFailed, "{}", text())),
            Subject::Abort if origin == self.rank => {}
            Subject::Abort => {
                let cause = error!(Aborted, "rank {origin} aborted the job: {}", text());
                core.abort(cause.clone());
                self.inbox.abort.get_or_insert((tag as i32, cause));
            }
        }
        Ok(())
    }

    fn keep(&mut self, core: &mut Core, origin: Rank, bulletin: Bulletin) -> Result<()> {
        let (inbox, tag, cost) = (&mut self.inbox, bulletin.tag, bulletin.length + OVERHEAD);
        if inbox.waiting_bytes + cost > MOST_WAITING {
            let rank = self.rank;
            let refusal = error!(
                LimitReached,
                "rank {rank} dropped a broadcast: {MOST_WAITING} bytes of them are waiting to be received there"
            );
            inbox.complain(core, &refusal);
            return Err(refusal);
        }
        inbox.waiting_bytes += cost;
        inbox.by_tag.entry(tag).or_default().push_back((origin, bulletin));
        core.mark_ready();
        core.tasks.wake_oldest(Topic::BroadcastTag(tag));
        Ok(())
    }

    /// A bulletin is damaged.
    pub(super) fn reject(&mut self, core: &mut Core, origin: Rank, cause: &Error) -> Error {
        let refusal =
            error!(PeerFailed, "rank {} refused a broadcast from rank {origin}: {cause}", self.rank);
        tracing::warn!("{refusal}");
        self.inbox.complain(core, &refusal);
        refusal
    }
}
