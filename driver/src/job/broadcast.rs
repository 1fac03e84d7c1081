//! Broadcasts that any rank may start, and that the others need not expect.

use std::time::Duration;

use super::bulletin::{Bulletin, Subject};
use super::pending::Claim;
use super::relay::Relay;
use super::{Job, Pending};
use crate::error::error;
use crate::inspect::Topic;
use crate::node::{Addressed, Worker};
use crate::{Error, Rank, Result};

/// The most broadcasts that may be passing through a rank when it starts another.
const MOST_IN_FLIGHT: usize = 1 << 16;

/// The time between two looks at whether another thread could still send a broadcast.
const BETWEEN_LOOKS: Duration = Duration::from_millis(250);

/// What [`Job::start_tagged_broadcast`] has brought.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Broadcast {
    /// Who sent it.
    pub origin: Rank,
    /// What was sent.
    pub payload: Vec<u8>,
}

impl Job {
    /// Sends up to 1 GiB to every rank, this one included, where it waits for
    /// [`Self::start_receive_broadcast`]. No other rank has to call anything for it to arrive.
    ///
    /// One rank's broadcasts arrive in order. Until a rank leaves or dies, all see the same order.
    /// The request finishes once every rank that is still in the job has the payload.
    ///
    /// # Errors
    ///
    /// [`LimitReached`](crate::ErrorKind::LimitReached) if the payload is too long, or 65,536
    /// broadcasts are in flight here. The request fails with
    /// [`PeerFailed`](crate::ErrorKind::PeerFailed) if a rank has died or had no room for it. The
    /// others get it all the same.
    pub fn start_tagged_broadcast(&self, tag: u32, payload: &[u8]) -> Result<Pending<()>> {
        let bulletin = Bulletin::encode(Subject::User, tag, payload)?;
        let id = self.node().runner().enter()?.with(|relay: &mut Relay, core| {
            if relay.broadcast_count() >= MOST_IN_FLIGHT {
                return Err(error!(LimitReached, "{MOST_IN_FLIGHT} broadcasts are in flight; wait for some"));
            }
            Ok(relay.publish(core, bulletin))
        })?;
        Ok(Pending::new(self, Sending(id)))
    }

    /// Asks for the oldest broadcast with this tag, from any rank. It is taken by the test or the
    /// wait that returns it, so dropping the request loses nothing.
    ///
    /// A rank that dies might have been the sender. So its death fails the requests that are open
    /// then, or else the next that finds nothing. Later ones wait as usual. A wait also fails once every other rank
    /// has left, unless another thread of this one could still send.
    pub fn start_receive_broadcast(&self, tag: u32) -> Pending<Broadcast> {
        let troubles = self.node().runner().lock().with(|relay: &mut Relay, _| relay.inbox.reported);
        Pending::new(self, Receiving { tag, troubles, next_look: Duration::ZERO, taken: None })
    }
}

struct Sending(u64);

impl Claim<()> for Sending {
    fn take(&mut self, worker: &mut Worker) -> Option<Result<()>> {
        worker.with(|relay: &mut Relay, _| relay.claim(self.0))
    }

    fn topic(&self) -> Topic {
        Topic::Broadcast(self.0)
    }

    fn abandon(&mut self, worker: &mut Worker) {
        worker.with(|relay: &mut Relay, _| relay.abandon(self.0));
    }
}

struct Receiving {
    tag: u32,
    /// How many troubles had been reported before it was started.
    troubles: usize,
    next_look: Duration,
    taken: Option<Bulletin>,
}

impl Claim<Broadcast> for Receiving {
    fn take(&mut self, worker: &mut Worker) -> Option<Result<Broadcast>> {
        worker.with(|Relay { inbox, .. }: &mut Relay, _| {
            if let Some((origin, bulletin)) = inbox.take(self.tag) {
                self.taken = Some(bulletin);
                return Some(Ok(Broadcast { origin, payload: Vec::new() }));
            }
            let trouble = inbox.troubles.get(self.troubles)?.clone();
            inbox.reported = inbox.reported.max(self.troubles + 1);
            Some(Err(trouble))
        })
    }

    fn finish(&mut self, Broadcast { origin, payload }: Broadcast) -> Result<Broadcast> {
        let payload = self.taken.take().map_or(Ok(payload), |bulletin| bulletin.payload());
        let damaged = |cause| error!(PeerFailed, "a broadcast from rank {origin} is damaged: {cause}");
        Ok(Broadcast { origin, payload: payload.map_err(damaged)? })
    }

    fn futility(&mut self, worker: &mut Worker, is_task: bool) -> Option<Error> {
        let is_in_vain = worker.with(|relay: &mut Relay, core| {
            if !relay.is_alone(core) || is_task {
                return relay.is_alone(core);
            }
            let now = core.now();
            let is_due = now >= self.next_look;
            if is_due {
                self.next_look = now + BETWEEN_LOOKS;
            }
            core.set_alarm(Relay::ID, self.next_look);
            is_due && core.is_only_thread_that_can_act()
        });
        is_in_vain
            .then(|| error!(PeerFailed, "no rank is left to send a broadcast with the tag {}", self.tag))
    }

    fn topic(&self) -> Topic {
        Topic::BroadcastTag(self.tag)
    }

    fn abandon(&mut self, _: &mut Worker) {}
}
