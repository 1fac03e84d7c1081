//! How every rank comes by the map of the job, though it asks the launcher only for its neighbours.
//!
//! ```text
//! put(id), fence, get(parent, children)
//! leaves ──Ids──▶ parent ──Ids──▶ root      a subtree is a range of ranks, so ids are only joined
//! leaves ◀──────── Map bulletin ─ root
//! ```
//!
//! A rank that loses a neighbour meanwhile tells its other neighbours why, and they tell theirs.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::LAUNCHER_TIMEOUT;
use super::bulletin::{Bulletin, Subject};
use super::launcher::Launcher;
use super::relay::{Relay, kind};
use crate::error::error;
use crate::inspect::Topic;
use crate::node::Core;
use crate::node::Words;
use crate::{Error, Node, ProcessId, Rank, Result};

/// The ids in `bytes`, if there are exactly `count`.
fn read_ids(mut bytes: &[u8], count: usize) -> Option<Arc<[ProcessId]>> {
    let mut is_whole = true;
    let mut next = || {
        ProcessId::read(&mut bytes).unwrap_or_else(|| {
            is_whole = false;
            ProcessId::from_bits(0)
        })
    };
    // An exact length lets the ids be collected in place.
    let ids = (0..count).map(|_| next()).collect();
    (is_whole && bytes.is_empty()).then_some(ids)
}

fn written(id: ProcessId) -> Vec<u8> {
    let mut bytes = Vec::new();
    id.write(&mut bytes);
    bytes
}

#[derive(Default)]
pub(super) struct WireUp {
    /// Whether the neighbours are known, and our subtree's ids have yet to go up.
    is_gathering: bool,
    /// The ids of each child's subtree.
    below: BTreeMap<Rank, Vec<u8>>,
    /// Bulletins that have overtaken the map.
    pub early: Vec<(Rank, Words, Vec<u8>)>,
    failure: Option<Error>,
}

/// Installs the relay, and returns each rank's id.
pub(super) fn run(node: &Node, launcher: &mut dyn Launcher) -> Result<Arc<[ProcessId]>> {
    let (runner, rank) = (node.runner(), Rank(launcher.rank()));
    let relay = Relay::new(rank, launcher.size());
    let neighbours: Vec<u32> =
        relay.tree.parent(rank.0).into_iter().chain(relay.tree.children(rank.0)).collect();
    let mut worker = runner.lock();
    worker.core.membership.set_own(rank);
    worker.install(relay);
    drop(worker);

    launcher.put("id", &written(node.id()))?;
    let watch = runner.watch(Topic::Other("the launcher, until every rank has begun to join the job"));
    launcher.fence()?;
    drop(watch);
    let mut ask = |rank| match read_ids(&launcher.get(rank, "id")?, 1) {
        Some(ids) => Ok((Rank(rank), ids[0])),
        None => Err(error!(Launcher, "the launcher gave a malformed id for rank {rank}")),
    };
    let neighbours = neighbours.into_iter().map(&mut ask).collect::<Result<Vec<_>>>()?;
    runner.lock().with(|relay: &mut Relay, core| relay.start_wiring_up(core, &neighbours));

    let outcome = runner.wait_on(
        || Topic::Other("the addresses of the other ranks"),
        Some(LAUNCHER_TIMEOUT),
        |worker| {
            worker.with(|relay: &mut Relay, core| match &relay.wire_up.failure {
                Some(failure) => Some(Err(failure.clone())),
                None => Some(Ok(Arc::clone(core.membership.processes())))
                    .filter(|_| !core.membership.processes().is_empty()),
            })
        },
    )?;
    outcome.unwrap_or_else(|| {
        runner.lock().with(|relay: &mut Relay, core| {
            let awaited = relay.silent_child().or(relay.tree.parent(rank.0)).unwrap_or_default();
            let cause = error!(
                TimedOut,
                "the job is not wired up after {LAUNCHER_TIMEOUT:?}: rank {rank} still waits for rank {awaited}"
            );
            relay.fail_wire_up(core, cause.clone());
            Err(cause)
        })
    })
}

impl Relay {
    fn start_wiring_up(&mut self, core: &mut Core, neighbours: &[(Rank, ProcessId)]) {
        // A neighbour that was quicker may have reported a failure already.
        let mut failure = self.wire_up.failure.take();
        for &(rank, id) in neighbours {
            let peer = core.connections().peer(id);
            self.meet(core, rank, peer, true);
            // Only a connection tells of a child that dies before it has called. One that has
            // called and died already was nobody that we knew.
            if !core.connections().reach(peer) {
                failure = failure.or(core.connections().failure(peer));
            }
        }
        match failure {
            Some(failure) => self.fail_wire_up(core, failure),
            None => self.wire_up.is_gathering = true,
        }
        self.go_on_wiring_up(core);
    }

    pub(super) fn silent_child(&self) -> Option<u32> {
        self.tree.children(self.rank.0).find(|&child| !self.wire_up.below.contains_key(&Rank(child)))
    }

    pub(super) fn take_ids(&mut self, core: &mut Core, child: Rank, ids: &[u8]) {
        if self.tree.parent(child.0) == Some(self.rank.0)
            && read_ids(ids, self.tree.subtree(child.0).len()).is_some()
        {
            self.wire_up.below.insert(child, ids.to_vec());
        } else {
            let (rank, size) = (self.rank, self.tree.size());
            let cause =
                error!(Launcher, "ranks {child} and {rank} disagree on whether the job has {size} ranks");
            self.fail_wire_up(core, cause);
        }
    }

    pub(super) fn take_map(&mut self, core: &mut Core, map: &[u8]) {
        let (rank, size) = (self.rank, self.tree.size());
        if let Some(ids) =
            read_ids(map, size as usize).filter(|ids| ids[rank.0 as usize] == core.connections().id())
        {
            core.membership.set_processes(ids);
        } else {
            let cause = error!(Launcher, "this is rank {rank} of {size}, which the job's map denies");
            self.fail_wire_up(core, cause);
        }
    }

    pub(super) fn go_on_wiring_up(&mut self, core: &mut Core) {
        if self.wire_up.is_gathering && self.silent_child().is_none() {
            self.wire_up.is_gathering = false;
            let mut ids = written(core.connections().id());
            std::mem::take(&mut self.wire_up.below).values().for_each(|below| ids.extend(below));
            if let Some(parent) = self.tree.parent(self.rank.0) {
                return self.tell(core, Rank(parent), [kind::IDS, 0, 0], &ids);
            }
            match Bulletin::encode(Subject::Map, 0, &ids) {
                Ok(map) => {
                    let id = self.publish(core, map);
                    self.abandon(id);
                }
                Err(cause) => self.fail_wire_up(core, cause),
            }
        }
        if !core.membership.processes().is_empty() {
            for (source, words, data) in std::mem::take(&mut self.wire_up.early) {
                self.read(core, source, words, &data);
            }
        }
    }

    pub(super) fn fail_wire_up(&mut self, core: &mut Core, cause: Error) {
        if self.wire_up.failure.is_some() || !core.membership.processes().is_empty() {
            return;
        }
        let text = cause.to_string();
        for &rank in self.contacts.keys() {
            self.tell(core, rank, [kind::WIRE_UP_FAILED, 0, 0], text.as_bytes());
        }
        core.mark_ready();
        (self.wire_up.failure, self.wire_up.is_gathering) = (Some(cause), false);
    }
}
