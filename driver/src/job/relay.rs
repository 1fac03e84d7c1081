//! Carries bulletins over the job's tree, and around the ranks that have gone from it.
//!
//! ```text
//! origin ──Up──▶ parent ──Up──▶ root ──Down──▶ children ──Down──▶ ...
//!        ◀─Done─        ◀─Done─      ◀─Done───          ◀─Done───
//! ```
//!
//! A rank keeps a bulletin until each rank that it was passed to says that all beyond have it. If
//! that rank goes first, the bulletin is sent on to the next ancestor, or to the lost rank's
//! children. With no ancestor left, a rank does the root's work. A detour starts at the oldest
//! bulletin that is not done, so a rank may see one twice, but never sees a later one first.

use std::collections::{BTreeMap, BTreeSet};

use portcullis_topology::Tree;

use super::bulletin::{Bulletin, Subject};
use super::delivery::Inbox;
use super::watch::Watch;
use super::wireup::WireUp;
use crate::active::HandlerId;
use crate::connection::Peer;
use crate::error::error;
use crate::inspect::{Report, Topic};
use crate::node::{Addressed, Control, Core, Handler, Words};
use crate::{Error, Rank, Result};

const RADIX: u32 = 8;

/// The kinds of control message. The first word is the kind and, above it, a bulletin's origin. The second is
/// a ticket that `DONE` returns, and the third is the bulletin's number at its origin.
pub(super) mod kind {
    pub const IDS: u64 = 1;
    pub const WIRE_UP_FAILED: u64 = 2;
    pub const UP: u64 = 3;
    pub const DOWN: u64 = 4;
    /// Its data, if it has any, says what went wrong.
    pub const DONE: u64 = 5;
    /// Its second word says whether the sender's whole subtree has gone.
    pub const FAREWELL: u64 = 6;
    /// Opens a contact. Its second word asks for one in answer.
    pub const HELLO: u64 = 7;
}

/// Who published a bulletin, and which of theirs it is.
#[derive(Clone, Copy)]
pub(super) struct Stamp {
    pub origin: Rank,
    pub number: u64,
}

/// A bulletin that has yet to reach all who are to get it through this rank.
struct PendingBroadcast {
    bulletin: Bulletin,
    stamp: Stamp,
    client: Client,
    /// Its hops, and one more while it is being routed.
    unfinished: usize,
    failure: Option<Error>,
}

/// Who hears that a broadcast is done.
#[derive(Clone, Copy, PartialEq)]
enum Client {
    Sender(Rank, u64),
    Claimant,
    Nobody,
}

/// A broadcast's passage to one rank.
struct Hop {
    broadcast: u64,
    target: Rank,
    kind: u64,
}

pub(super) struct Relay {
    pub rank: Rank,
    pub tree: Tree,
    pub wire_up: WireUp,
    pub inbox: Inbox,
    /// The ranks that we have had to do with, and whether each is known to have been there.
    pub contacts: BTreeMap<Rank, (Peer, bool)>,
    /// The ranks that have left after all the ranks below them.
    pub bare: BTreeSet<Rank>,
    pub has_left: bool,
    pub watch: Watch,
    broadcasts: BTreeMap<u64, PendingBroadcast>,
    hops: BTreeMap<u64, Hop>,
    last_id: u64,
    published: u64,
}

impl Relay {
    pub fn new(rank: Rank, size: u32) -> Self {
        Self {
            rank,
            tree: Tree::new(size, RADIX),
            wire_up: WireUp::default(),
            inbox: Inbox::default(),
            contacts: BTreeMap::new(),
            bare: BTreeSet::new(),
            has_left: false,
            watch: Watch::default(),
            broadcasts: BTreeMap::new(),
            hops: BTreeMap::new(),
            last_id: 0,
            published: 0,
        }
    }

    /// Sends a bulletin to every rank, and returns an id to claim or abandon.
    pub fn publish(&mut self, core: &mut Core, bulletin: Bulletin) -> u64 {
        self.published += 1;
        let id =
            self.take_on(bulletin, Stamp { origin: self.rank, number: self.published }, Client::Claimant);
        self.climb(core, id);
        self.finish_part(core, id, None);
        id
    }

    pub fn claim(&mut self, id: u64) -> Option<Result<()>> {
        self.broadcasts.get(&id).filter(|broadcast| broadcast.unfinished == 0)?;
        Some(self.broadcasts.remove(&id)?.failure.map_or(Ok(()), Err))
    }

    pub fn abandon(&mut self, id: u64) {
        if self.claim(id).is_none() {
            self.broadcast(id).client = Client::Nobody;
        }
    }

    /// The ranks that have yet to answer for a broadcast.
    pub fn awaited_by(&self, id: u64) -> impl Iterator<Item = Rank> {
        self.hops.values().filter(move |hop| hop.broadcast == id).map(|hop| hop.target)
    }

    pub fn broadcast_count(&self) -> usize {
        self.broadcasts.len()
    }

    pub fn has_published_all(&self) -> bool {
        self.broadcasts
            .values()
            .all(|broadcast| broadcast.stamp.origin != self.rank || broadcast.unfinished == 0)
    }

    pub fn is_idle(&self) -> bool {
        self.hops.is_empty()
    }

    fn broadcast(&mut self, id: u64) -> &mut PendingBroadcast {
        self.broadcasts.get_mut(&id).expect("a broadcast stays while it is unfinished or unclaimed")
    }

    fn take_on(&mut self, bulletin: Bulletin, stamp: Stamp, client: Client) -> u64 {
        self.last_id += 1;
        let broadcast = PendingBroadcast { bulletin, stamp, client, unfinished: 1, failure: None };
        self.broadcasts.insert(self.last_id, broadcast);
        self.last_id
    }

    fn climb(&mut self, core: &mut Core, id: u64) {
        let mut ancestors = std::iter::successors(Some(self.rank.0), |&rank| self.tree.parent(rank)).skip(1);
        match ancestors.find(|&rank| core.membership.is_alive(Rank(rank))) {
            Some(ancestor) => self.pass(core, id, Rank(ancestor), kind::UP),
            None => self.cover(core, id, Rank(0)),
        }
    }

    /// Sees to it that `top` and all below it get a broadcast's bulletin.
    fn cover(&mut self, core: &mut Core, id: u64, top: Rank) {
        let (failure, goes_on) = if top == self.rank {
            let (bulletin, stamp) = (self.broadcast(id).bulletin.clone(), self.broadcast(id).stamp);
            (self.deliver(core, stamp, bulletin).err(), true)
        } else if !core.membership.is_alive(top) {
            (core.membership.death_of(top).cloned(), !self.bare.contains(&top))
        } else {
            return self.pass(core, id, top, kind::DOWN);
        };
        let broadcast = self.broadcast(id);
        broadcast.failure = broadcast.failure.take().or(failure);
        for child in self.tree.children(top.0).filter(|_| goes_on) {
            self.cover(core, id, Rank(child));
        }
    }

    fn pass(&mut self, core: &mut Core, id: u64, target: Rank, kind: u64) {
        let Some(peer) = core.peer_of(target) else { return };
        self.meet(core, target, peer, false);
        // No rank can leave before it has passed the map on, so that needs no answer.
        let mut ticket = 0;
        if self.broadcast(id).bulletin.subject != Subject::Map {
            self.last_id += 1;
            ticket = self.last_id;
            self.hops.insert(ticket, Hop { broadcast: id, target, kind });
            self.broadcast(id).unfinished += 1;
        }
        let PendingBroadcast { bulletin, stamp: Stamp { origin, number }, .. } = self.broadcast(id);
        core.send_shared_control(
            (peer, Self::ID),
            [kind | u64::from(origin.0) << 32, ticket, *number],
            &bulletin.bytes,
        );
    }

    fn finish_part(&mut self, core: &mut Core, id: u64, failure: Option<Error>) {
        let broadcast = self.broadcast(id);
        broadcast.failure = broadcast.failure.take().or(failure);
        broadcast.unfinished -= 1;
        if broadcast.unfinished == 0 && broadcast.client != Client::Claimant {
            let (client, failure) = (broadcast.client, broadcast.failure.take());
            self.broadcasts.remove(&id);
            self.report(core, client, failure);
        } else if broadcast.unfinished == 0 {
            core.wake(Topic::Broadcast(id));
        }
    }

    fn report(&self, core: &mut Core, client: Client, failure: Option<Error>) {
        if let Client::Sender(rank, ticket @ 1..) = client {
            let text = failure.map(|failure| failure.to_string()).unwrap_or_default();
            self.tell(core, rank, [kind::DONE, ticket, 0], text.as_bytes());
        }
    }

    /// Sends what a rank that has gone has not answered for around it.
    fn bypass(&mut self, core: &mut Core, rank: Rank) {
        for (_, hop) in self.hops.extract_if(.., |_, hop| hop.target == rank).collect::<Vec<_>>() {
            self.route(core, hop.broadcast, hop.kind, rank);
        }
        self.review_watch(core);
    }

    /// Does one unfinished part of a broadcast: sends it up from here, or down from `top`.
    fn route(&mut self, core: &mut Core, id: u64, kind: u64, top: Rank) {
        if kind == kind::UP {
            self.climb(core, id)
        } else {
            self.cover(core, id, top)
        }
        self.finish_part(core, id, None);
    }

    pub fn read(&mut self, core: &mut Core, source: Rank, words: Words, data: &[u8]) {
        let (kind, origin, [_, ticket, number]) =
            (words[0] as u32 as u64, Rank((words[0] >> 32) as u32), words);
        let text = || error!(PeerFailed, "{}", String::from_utf8_lossy(data));
        match kind {
            kind::IDS => self.take_ids(core, source, data),
            kind::WIRE_UP_FAILED => self.on_contact_lost(core, source, &text()),
            kind::FAREWELL => {
                self.bare.extend((ticket != 0).then_some(source));
                core.note_gone(source, &error!(PeerFailed, "rank {source} has left the job"));
            }
            kind::HELLO if ticket != 0 => self.tell(core, source, [kind::HELLO, 0, 0], &[]),
            kind::HELLO => self.end_search(),
            kind::DONE if self.hops.get(&ticket).is_some_and(|hop| hop.target == source) => {
                let Some(hop) = self.hops.remove(&ticket) else { return };
                self.finish_part(core, hop.broadcast, (!data.is_empty()).then(text));
            }
            kind::UP | kind::DOWN if origin.0 < self.tree.size() => match Bulletin::parse(data) {
                Ok(bulletin)
                    if core.membership.processes().is_empty() && bulletin.subject != Subject::Map =>
                {
                    self.wire_up.early.push((source, words, data.to_vec()));
                }
                Ok(bulletin) => {
                    let id = self.take_on(bulletin, Stamp { origin, number }, Client::Sender(source, ticket));
                    self.route(core, id, kind, self.rank);
                }
                Err(cause) => {
                    let failure = self.reject(core, origin, &cause);
                    self.report(core, Client::Sender(source, ticket), Some(failure));
                }
            },
            _ => {}
        }
    }
}

impl Handler for Relay {
    fn on_control(&mut self, core: &mut Core, &Control { peer, source, words }: &Control, data: &[u8]) {
        // A node may be connected to ranks of other jobs, and gets their farewells too.
        let (id, processes) = (core.active.connections.id_of(peer), core.membership.processes());
        if source.0 < self.tree.size() && processes.get(source.0 as usize).is_none_or(|&it| it == id) {
            self.meet(core, source, peer, true);
            self.read(core, source, words, data);
            self.go_on_wiring_up(core);
        }
    }

    fn on_alarm(&mut self, core: &mut Core) {
        self.watch_if_due(core);
    }

    fn on_connected(&mut self, core: &mut Core, peer: Peer) {
        if self.has_left && core.connections().connected().contains(&peer) {
            self.say_farewell(core, peer);
        }
    }

    fn on_peer_failure(&mut self, core: &mut Core, lost: Peer, cause: &Error) {
        if let Some((&rank, _)) = self.contacts.iter().find(|(_, (peer, _))| *peer == lost) {
            self.on_contact_lost(core, rank, cause);
        }
    }

    fn on_departure(&mut self, core: &mut Core, rank: Rank) {
        self.bypass(core, rank);
    }

    /// A rank that has not joined says no farewell, or its neighbours would go on waiting for the map.
    fn wind_down(&mut self, core: &mut Core) -> bool {
        let has_joined = !core.membership.processes().is_empty();
        if has_joined && self.has_published_all() {
            self.leave(core);
        }
        self.has_left || !has_joined
    }

    fn explain(&mut self, core: &mut Core, report: &mut Report) {
        self.explain_job(core, report);
    }

    fn describe_wait(&self, topic: Topic) -> Option<String> {
        self.describe(topic)
    }
}

/// It comes before the layers above it, so that they hear of a death as one.
impl Addressed for Relay {
    const ID: HandlerId = HandlerId(1);
}
