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

use std::collections::BTreeMap;
use std::sync::Arc;

use portcullis_topology::Tree;

use super::bulletin::{Bulletin, Subject};
use super::contacts::Gone;
use super::delivery::Inbox;
use super::watch::Watch;
use super::wireup::WireUp;
use crate::error::error;
use crate::fabric::Peer;
use crate::inspect::{Report, Topic};
use crate::portals::engine::{Resident, Service};
use crate::portals::mailbox::{Mail, Words};
use crate::portals::state::Portals;
use crate::{Error, ProcessId, Rank, Result};

const RADIX: u32 = 8;

/// The kinds of note. The first word is the kind and, above it, a bulletin's origin. The second is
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
struct Errand {
    bulletin: Bulletin,
    stamp: Stamp,
    client: Client,
    /// Its hops, and one more while it is being routed.
    unfinished: usize,
    failure: Option<Error>,
}

/// Who hears that an errand is done.
#[derive(Clone, Copy, PartialEq)]
enum Client {
    Sender(Rank, u64),
    Claimant,
    Nobody,
}

/// An errand's passage to one rank.
struct Hop {
    errand: u64,
    target: Rank,
    kind: u64,
}

pub(super) struct Relay {
    pub rank: Rank,
    pub tree: Tree,
    /// Empty until the map has come.
    pub processes: Arc<[ProcessId]>,
    pub wire_up: WireUp,
    pub inbox: Inbox,
    /// The ranks that we have had to do with, and whether each is known to have been there.
    pub contacts: BTreeMap<Rank, (Peer, bool)>,
    pub gone: BTreeMap<Rank, Gone>,
    pub has_left: bool,
    pub watch: Watch,
    errands: BTreeMap<u64, Errand>,
    hops: BTreeMap<u64, Hop>,
    last_id: u64,
    published: u64,
}

impl Relay {
    pub fn new(rank: Rank, size: u32) -> Self {
        Self {
            rank,
            tree: Tree::new(size, RADIX),
            processes: Arc::default(),
            wire_up: WireUp::default(),
            inbox: Inbox::default(),
            contacts: BTreeMap::new(),
            gone: BTreeMap::new(),
            has_left: false,
            watch: Watch::default(),
            errands: BTreeMap::new(),
            hops: BTreeMap::new(),
            last_id: 0,
            published: 0,
        }
    }

    /// Sends a bulletin to every rank, and returns an id to claim or abandon.
    pub fn publish(&mut self, portals: &mut Portals<'_>, bulletin: Bulletin) -> u64 {
        self.published += 1;
        let id =
            self.take_on(bulletin, Stamp { origin: self.rank, number: self.published }, Client::Claimant);
        self.climb(portals, id);
        self.finish_part(portals, id, None);
        id
    }

    pub fn claim(&mut self, id: u64) -> Option<Result<()>> {
        self.errands.get(&id).filter(|errand| errand.unfinished == 0)?;
        Some(self.errands.remove(&id)?.failure.map_or(Ok(()), Err))
    }

    pub fn abandon(&mut self, id: u64) {
        if self.claim(id).is_none() {
            self.errand(id).client = Client::Nobody;
        }
    }

    /// The ranks that have yet to answer for an errand.
    pub fn awaited_by(&self, id: u64) -> impl Iterator<Item = Rank> {
        self.hops.values().filter(move |hop| hop.errand == id).map(|hop| hop.target)
    }

    pub fn errand_count(&self) -> usize {
        self.errands.len()
    }

    pub fn has_published_all(&self) -> bool {
        self.errands.values().all(|errand| errand.stamp.origin != self.rank || errand.unfinished == 0)
    }

    pub fn is_idle(&self) -> bool {
        self.hops.is_empty()
    }

    fn errand(&mut self, id: u64) -> &mut Errand {
        self.errands.get_mut(&id).expect("an errand stays while it is unfinished or unclaimed")
    }

    fn take_on(&mut self, bulletin: Bulletin, stamp: Stamp, client: Client) -> u64 {
        self.last_id += 1;
        let errand = Errand { bulletin, stamp, client, unfinished: 1, failure: None };
        self.errands.insert(self.last_id, errand);
        self.last_id
    }

    fn climb(&mut self, portals: &mut Portals<'_>, id: u64) {
        let mut ancestors = std::iter::successors(Some(self.rank.0), |&rank| self.tree.parent(rank)).skip(1);
        match ancestors.find(|&rank| !self.gone.contains_key(&Rank(rank))) {
            Some(ancestor) => self.pass(portals, id, Rank(ancestor), kind::UP),
            None => self.cover(portals, id, Rank(0)),
        }
    }

    /// Sees to it that `top` and all below it get an errand's bulletin.
    fn cover(&mut self, portals: &mut Portals<'_>, id: u64, top: Rank) {
        let (failure, goes_on) = if top == self.rank {
            let (bulletin, stamp) = (self.errand(id).bulletin.clone(), self.errand(id).stamp);
            match bulletin.payload() {
                Ok(payload) => (self.deliver(portals, stamp, &bulletin, payload).err(), true),
                Err(cause) => (Some(self.reject(portals, stamp.origin, &cause)), false),
            }
        } else if let Some(gone) = self.gone.get(&top) {
            (gone.death.clone(), !gone.is_bare)
        } else {
            return self.pass(portals, id, top, kind::DOWN);
        };
        let errand = self.errand(id);
        errand.failure = errand.failure.take().or(failure);
        for child in self.tree.children(top.0).filter(|_| goes_on) {
            self.cover(portals, id, Rank(child));
        }
    }

    fn pass(&mut self, portals: &mut Portals<'_>, id: u64, target: Rank, kind: u64) {
        let Some(&process) = self.processes.get(target.0 as usize) else { return };
        let peer = portals.fabric.peer(process);
        self.meet(portals, target, peer, false);
        // No rank can leave before it has passed the map on, so that needs no answer.
        let mut ticket = 0;
        if self.errand(id).bulletin.subject != Subject::Map {
            self.last_id += 1;
            ticket = self.last_id;
            self.hops.insert(ticket, Hop { errand: id, target, kind });
            self.errand(id).unfinished += 1;
        }
        let Errand { bulletin, stamp: Stamp { origin, number }, .. } = self.errand(id);
        portals.send_shared_note(peer, [kind | u64::from(origin.0) << 32, ticket, *number], &bulletin.bytes);
    }

    fn finish_part(&mut self, portals: &mut Portals<'_>, id: u64, failure: Option<Error>) {
        let errand = self.errand(id);
        errand.failure = errand.failure.take().or(failure);
        errand.unfinished -= 1;
        if errand.unfinished == 0 && errand.client != Client::Claimant {
            let (client, failure) = (errand.client, errand.failure.take());
            self.errands.remove(&id);
            self.report(portals, client, failure);
        } else if errand.unfinished == 0 {
            portals.tasks().wake(Topic::Broadcast(id));
        }
    }

    fn report(&self, portals: &mut Portals<'_>, client: Client, failure: Option<Error>) {
        if let Client::Sender(rank, ticket @ 1..) = client {
            let text = failure.map(|failure| failure.to_string()).unwrap_or_default();
            self.tell(portals, rank, [kind::DONE, ticket, 0], text.as_bytes());
        }
    }

    /// Takes a rank out of the tree, and sends what it has not answered for around it.
    pub fn bypass(&mut self, portals: &mut Portals<'_>, rank: Rank, gone: Gone) {
        let known = self.gone.entry(rank).or_insert(Gone { is_bare: gone.is_bare, death: None });
        known.death = known.death.take().or(gone.death);
        for (_, hop) in self.hops.extract_if(.., |_, hop| hop.target == rank).collect::<Vec<_>>() {
            self.route(portals, hop.errand, hop.kind, rank);
        }
        self.review_watch(portals);
    }

    /// Does one unfinished part of an errand: sends it up from here, or down from `top`.
    fn route(&mut self, portals: &mut Portals<'_>, id: u64, kind: u64, top: Rank) {
        if kind == kind::UP {
            self.climb(portals, id)
        } else {
            self.cover(portals, id, top)
        }
        self.finish_part(portals, id, None);
    }

    pub fn read(&mut self, portals: &mut Portals<'_>, source: Rank, words: Words, data: &[u8]) {
        let (kind, origin, [_, ticket, number]) =
            (words[0] as u32 as u64, Rank((words[0] >> 32) as u32), words);
        let text = || error!(PeerFailed, "{}", String::from_utf8_lossy(data));
        match kind {
            kind::IDS => self.take_ids(portals, source, data),
            kind::WIRE_UP_FAILED => self.mourn(portals, source, &text()),
            kind::FAREWELL => self.bypass(portals, source, Gone { is_bare: ticket != 0, death: None }),
            kind::HELLO if ticket != 0 => self.tell(portals, source, [kind::HELLO, 0, 0], &[]),
            kind::HELLO => self.end_search(),
            kind::DONE if self.hops.get(&ticket).is_some_and(|hop| hop.target == source) => {
                let Some(hop) = self.hops.remove(&ticket) else { return };
                self.finish_part(portals, hop.errand, (!data.is_empty()).then(text));
            }
            kind::UP | kind::DOWN if origin.0 < self.tree.size() => match Bulletin::parse(data) {
                Ok(bulletin) if self.processes.is_empty() && bulletin.subject != Subject::Map => {
                    self.wire_up.early.push((source, words, data.to_vec()));
                }
                Ok(bulletin) => {
                    let id = self.take_on(bulletin, Stamp { origin, number }, Client::Sender(source, ticket));
                    self.route(portals, id, kind, self.rank);
                }
                Err(cause) => {
                    let failure = self.reject(portals, origin, &cause);
                    self.report(portals, Client::Sender(source, ticket), Some(failure));
                }
            },
            _ => {}
        }
    }
}

impl Service for Relay {
    fn explain(&mut self, _: &mut Portals<'_>, report: &mut Report) {
        self.explain_job(report);
    }

    fn describe_wait(&self, topic: Topic) -> Option<String> {
        self.describe(topic)
    }

    fn advance(&mut self, portals: &mut Portals<'_>) {
        let mut mail = Mail::default();
        portals.take_mail(&mut mail);
        let size = self.tree.size();
        for (note, data) in mail.iter().filter(|(note, _)| note.source.0 < size) {
            self.meet(portals, note.source, note.peer, true);
            self.read(portals, note.source, note.words, data);
            self.go_on_wiring_up(portals);
        }
        self.watch_if_due(portals);
    }

    fn wind_down(&mut self, portals: &mut Portals<'_>) -> bool {
        // A rank that has not joined says no farewell, or its neighbours would go on waiting for the map.
        if !self.processes.is_empty() && self.has_published_all() {
            self.leave(portals);
        }
        self.has_left || self.processes.is_empty()
    }

    fn peer_lost(&mut self, portals: &mut Portals<'_>, id: ProcessId, cause: &Error) {
        let lost = portals.fabric.peer(id);
        if let Some((&rank, _)) = self.contacts.iter().find(|(_, (peer, _))| *peer == lost) {
            self.mourn(portals, rank, cause);
        }
    }
}

impl Resident for Relay {
    const PLACE: usize = 0;
}
