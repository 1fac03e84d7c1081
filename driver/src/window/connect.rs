//! Reaching the members of a new window: connections to them, and the memory of those on this host.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::create::CONNECTED_AT_ONCE;
use super::members::ADDRESS_SPACE;
use super::service::Windows;
use crate::connection::Peer;
use crate::inspect::Topic;
use crate::node::Worker;
use crate::{Buffer, Group, Rank, Result};

/// Another member on this host.
pub(super) struct Neighbour {
    pub member: Rank,
    /// How many bytes of data follow the control memory in its file.
    pub shared_data: u64,
    pub is_mappable: bool,
}

/// Each neighbour's data, if it can be mapped, and its control memory.
pub(super) type Mappings = Vec<(Rank, [Option<Buffer>; 2])>;

/// What a member gives each of its neighbours.
pub(super) struct Share<'a> {
    pub window: u64,
    pub file: &'a Arc<File>,
    pub control_length: usize,
    /// Whether neighbours also need a queue pair to each other.
    pub needs_lane: bool,
}

impl Share<'_> {
    /// Gives our memory to every neighbour, and maps theirs. Each waits for all the others, so no
    /// failure cuts this short.
    pub fn trade(&self, group: &Group, neighbours: &[Neighbour]) -> Result<Mappings> {
        let (runner, control) = (group.node().runner(), self.control_length);
        let mut outcome = connect(group, neighbours.iter().map(|neighbour| neighbour.member));
        for neighbour in neighbours {
            let mut worker = runner.lock();
            let peer = peer_of(&mut worker, group, neighbour.member);
            outcome = outcome.and(worker.core.connections().send_parcel(
                peer,
                self.window,
                self.file,
                self.needs_lane,
            ));
        }
        let map = |neighbour: &Neighbour| {
            let data = neighbour.shared_data.min(ADDRESS_SPACE) as usize;
            let whole = Buffer::map(self.await_file(group, neighbour.member)?, control + data)?;
            let data = neighbour.is_mappable.then(|| whole.part(control, data));
            Ok((neighbour.member, [data, Some(whole.part(0, control))]))
        };
        let mappings: Vec<Result<_>> = neighbours.iter().map(map).collect();
        outcome.and(mappings.into_iter().collect())
    }

    /// A death can fail the first allgather on some members only. Those send no file though they
    /// live, so the death of any member ends this wait.
    fn await_file(&self, group: &Group, member: Rank) -> Result<OwnedFd> {
        let runner = group.node().runner();
        let peer = peer_of(&mut runner.lock(), group, member);
        let topic = || Topic::Other("a neighbour's part of a new window");
        let file = runner.wait_on(topic, None, |worker| {
            worker.core.connections().take_parcel(peer, self.window).or_else(|| group.death(worker).map(Err))
        });
        file?.expect("there is no time-out")
    }
}

fn peer_of(worker: &mut Worker, group: &Group, member: Rank) -> Peer {
    let in_job = group.members()[member.0 as usize];
    worker
        .serve(|_: &mut Windows, portals| portals.resolve(in_job.into()).expect("every member is in the map"))
}

/// Waits until the connection to each of `members` is up or lost.
pub(super) fn connect(group: &Group, members: impl Iterator<Item = Rank>) -> Result<()> {
    let runner = group.node().runner();
    let mut worker = runner.lock();
    let peers: Vec<_> = members.map(|member| peer_of(&mut worker, group, member)).collect();
    for &peer in &peers {
        worker.core.connections().reach(peer);
    }
    drop(worker);
    let outcomes = peers.into_iter().map(|peer| {
        let outcome = runner.wait_on(
            || Topic::Other("its connections to a new window's members"),
            None,
            |worker| {
                let connections = worker.core.connections();
                connections.is_up(peer).then_some(Ok(())).or_else(|| connections.failure(peer).map(Err))
            },
        );
        outcome?.expect("there is no time-out")
    });
    outcomes.fold(Ok(()), Result::and)
}

/// Whether the members' direct rails reach each other, which a link between other rails does not show. In a large
/// group, each member tries a sample. Every member must call it, and all get the same answer.
pub(super) fn direct_rails_meet(group: &Group, what: &str) -> Result<bool> {
    let (runner, size) = (group.node().runner(), group.size());
    // An odd stride meets members in every place of their hosts.
    let stride = (size / CONNECTED_AT_ONCE) | 1;
    let sample = (1..size).step_by(stride as usize).map(|step| Rank((group.rank().0 + step) % size));
    let tried = connect(group, sample.clone()).and_then(|()| {
        let mut worker = runner.lock();
        worker.core.connections().expect_several_rails();
        let peers = Vec::from_iter(sample.map(|member| peer_of(&mut worker, group, member)));
        let lanes = Vec::from_iter(peers.into_iter().map(|peer| worker.core.connections().lane(peer)));
        drop(worker);
        let topic = || Topic::Other("its queue pairs to a new window's members");
        let met = runner.wait_on(topic, Some(group.node().settings().timeout), |worker| {
            let connections = worker.core.connections();
            let has_failed = lanes.iter().any(|&lane| connections.failure(lane).is_some());
            (has_failed || lanes.iter().all(|&lane| connections.is_up(lane))).then_some(!has_failed)
        })?;
        Ok(u8::from(met == Some(true)))
    });
    let do_meet = !group.agree(what, tried)?.contains(&0);
    if !do_meet {
        tracing::warn!(
            "the members' adapters for windows do not all reach each other, so their processors serve this window; \
             leave out the ports that lead nowhere with PORTCULLIS_DEVICE"
        );
    }
    Ok(do_meet)
}
