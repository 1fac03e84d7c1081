//! What a bulletin does to the rank that it reaches.

use std::collections::{BTreeMap, VecDeque};

use super::Broadcast;
use super::bulletin::{Bulletin, LONGEST_PAYLOAD, Subject};
use super::relay::{Relay, Stamp};
use crate::error::error;
use crate::inspect::Topic;
use crate::portals::state::Portals;
use crate::{Error, Rank, Result};

/// The most bytes of broadcasts that may wait to be received. Each counts [`OVERHEAD`] more.
const MOST_WAITING: usize = 2 * LONGEST_PAYLOAD;
const OVERHEAD: usize = 128;

#[derive(Default)]
pub(super) struct Inbox {
    by_tag: BTreeMap<u32, VecDeque<Broadcast>>,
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
    pub fn take(&mut self, tag: u32) -> Option<Broadcast> {
        let queue = self.by_tag.get_mut(&tag)?;
        let broadcast = queue.pop_front()?;
        if queue.is_empty() {
            self.by_tag.remove(&tag);
        }
        self.waiting_bytes -= broadcast.payload.len() + OVERHEAD;
        Some(broadcast)
    }

    pub fn tags(&self) -> impl Iterator<Item = u32> {
        self.by_tag.keys().copied()
    }

    /// Keeps a trouble for a receive to report, unless it repeats the last that none has.
    pub fn complain(&mut self, portals: &mut Portals<'_>, trouble: &Error) {
        portals.tasks().wake_range(Topic::BROADCAST_TAGS);
        if self.troubles[self.reported..].last().is_none_or(|last| last.to_string() != trouble.to_string()) {
            self.troubles.push(trouble.clone());
        }
    }
}

impl Relay {
    pub(super) fn deliver(
        &mut self,
        portals: &mut Portals<'_>,
        Stamp { origin, number }: Stamp,
        &Bulletin { subject, tag, .. }: &Bulletin,
        payload: Vec<u8>,
    ) -> Result<()> {
        let latest = self.inbox.latest.entry(origin).or_default();
        if number <= *latest {
            return Ok(());
        }
        *latest = number;
        let text = || String::from_utf8_lossy(&payload);
        match subject {
            Subject::User => return self.keep(portals, tag, Broadcast { origin, payload }),
            Subject::Map => self.take_map(portals, &payload),
            Subject::Obituary => self.note_death(portals, Rank(tag), error!(PeerFailed, "{}", text())),
            Subject::Abort if origin == self.rank => {}
            Subject::Abort => {
                let cause = error!(Aborted, "rank {origin} aborted the job: {}", text());
                portals.abort(cause.clone());
                self.inbox.abort.get_or_insert((tag as i32, cause));
            }
        }
        Ok(())
    }

    fn keep(&mut self, portals: &mut Portals<'_>, tag: u32, broadcast: Broadcast) -> Result<()> {
        let (inbox, cost) = (&mut self.inbox, broadcast.payload.len() + OVERHEAD);
        if inbox.waiting_bytes + cost > MOST_WAITING {
            let rank = self.rank;
            let refusal = error!(
                LimitReached,
                "rank {rank} dropped a broadcast: {MOST_WAITING} bytes of them are waiting to be received there"
            );
            inbox.complain(portals, &refusal);
            return Err(refusal);
        }
        inbox.waiting_bytes += cost;
        inbox.by_tag.entry(tag).or_default().push_back(broadcast);
        portals.tasks().wake_oldest(Topic::BroadcastTag(tag));
        Ok(())
    }

    /// A bulletin is damaged, and goes no further.
    pub(super) fn reject(&mut self, portals: &mut Portals<'_>, origin: Rank, cause: &Error) -> Error {
        let refusal =
            error!(PeerFailed, "rank {} refused a broadcast from rank {origin}: {cause}", self.rank);
        tracing::warn!("{refusal}");
        self.inbox.complain(portals, &refusal);
        refusal
    }
}
