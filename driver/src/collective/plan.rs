//! Whom a member talks to, and in what order it combines what they say. It follows from the
//! members and their hosts alone, so the same job gives the same floating-point bits in every run.
//!
//! ```text
//! one host      up to 8 peaks, all to all     0 ⇄ 1 ⇄ 2 ⇄ ... in one stage
//! many hosts    2ⁿ peaks, by doubling         0 ⇄ 1, 0 ⇄ 2, 0 ⇄ 4, ... in n stages
//!                                             │
//!               below each peak, a tree of    ├─ the rest of its host
//!               radix 8 rolls up and down     └─ a host beyond the 2ⁿ
//! ```

use std::hash::Hash;
use std::sync::Arc;

use portcullis_topology::{Hosts, Tree};

use crate::Rank;

const RADIX: u32 = 8;

/// With more ranks than cores, each stage costs every rank a turn, so a few do all in one.
pub(super) const FLAT: usize = 8;

/// A member sends its value to the targets, hears from the sources, and combines.
pub(super) struct Stage {
    pub targets: Vec<Rank>,
    pub sources: Vec<Rank>,
    /// How many of the sources' values come before its own. `None` if the one source's replaces it.
    pub own_place: Option<usize>,
}

/// A member's neighbours in a tree.
#[derive(Default)]
pub(super) struct Family {
    pub parent: Option<Rank>,
    pub children: Vec<Rank>,
}

impl Family {
    /// That of `node`, in a tree of `size` whose nodes `name` names.
    fn in_tree(size: usize, radix: u32, node: usize, name: impl Fn(usize) -> Rank) -> Self {
        let (tree, name) = (Tree::new(size as u32, radix), |node| name(node as usize));
        Self {
            parent: tree.parent(node as u32).map(name),
            children: tree.children(node as u32).map(name).collect(),
        }
    }

    /// Rolls up, does the `rounds` if this is a peak, and releases.
    fn stages(&self, rounds: Vec<Stage>) -> Vec<Stage> {
        let up = Stage { targets: Vec::new(), sources: self.children.clone(), own_place: Some(0) };
        let above =
            self.parent.map(|parent| Stage { targets: vec![parent], sources: vec![parent], own_place: None });
        let down = Stage { targets: self.children.clone(), sources: Vec::new(), own_place: Some(0) };
        let stages = [up].into_iter().chain(above).chain(rounds).chain([down]);
        stages.filter(|stage| stage.targets.len() + stage.sources.len() > 0).collect()
    }
}

pub(super) struct Plan {
    /// In ascending order.
    pub members: Arc<[Rank]>,
    hosts: Hosts,
    /// This rank's index among the members.
    own: u32,
    pub exchange: Vec<Stage>,
    /// This rank's neighbours in the exchange, with its peaks joined as a tree.
    pub tree: Family,
    /// Whether this rank reaches those of its host through shared memory. The members need not agree on that.
    shares_memory: bool,
}

impl Plan {
    pub fn new<Host: Hash + Eq>(
        members: Arc<[Rank]>,
        (rank, shares_memory): (Rank, bool),
        host_of: impl Fn(Rank) -> Host,
    ) -> Self {
        let (hosts, own) =
            (Hosts::new(members.iter().map(|&member| host_of(member))), index_of(&members, rank));
        let (host, host_count) = (hosts.host_of(own) as usize, hosts.count() as usize);
        let (locals, local) = (hosts.ranks_on(host as u32), hosts.local_rank(own) as usize);
        let neighbour = |local: usize| members[locals[local] as usize];
        let leader = |host: usize| members[hosts.leader(host as u32) as usize];

        let (mut family, rounds, peaks) = if host_count == 1 {
            on_one_host(&members, local)
        } else {
            let family = Family::in_tree(locals.len(), RADIX, local, neighbour);
            across_hosts(family, host, host_count, leader)
        };
        let exchange = family.stages(rounds);
        family.parent = family.parent.or(peaks.parent);
        family.children.extend(peaks.children);
        Self { tree: family, members, hosts, own, exchange, shares_memory }
    }

    pub fn rank(&self) -> Rank {
        self.members[self.own as usize]
    }

    /// The other members, from the next one round.
    pub fn others(&self) -> impl Iterator<Item = Rank> {
        let (before, rest) = self.members.split_at(self.own as usize);
        rest[1..].iter().chain(before).copied()
    }

    /// Whether its exchange is one stage, of all with all.
    pub fn is_flat(&self) -> bool {
        self.hosts.count() == 1 && self.members.len() <= FLAT
    }

    pub fn shares_memory_with(&self, rank: Rank) -> bool {
        self.shares_memory && self.hosts.share(self.own, index_of(&self.members, rank))
    }

    /// The members, host by host.
    pub fn by_host(&self) -> Vec<Rank> {
        let indices = (0..self.hosts.count()).flat_map(|host| self.hosts.ranks_on(host));
        indices.map(|&index| self.members[index as usize]).collect()
    }

    /// The greatest common divisor of the hosts' numbers of members.
    pub fn row_width(&self) -> usize {
        fn divisor(one: usize, other: usize) -> usize {
            if other == 0 { one } else { divisor(other, one % other) }
        }
        (0..self.hosts.count()).map(|host| self.hosts.ranks_on(host).len()).fold(0, divisor)
    }

    pub fn has(&self, rank: Rank) -> bool {
        self.members.binary_search(&rank).is_ok()
    }

    /// Everyone in the exchange that this rank hears from, and so sends to.
    pub fn neighbours(&self) -> impl Iterator<Item = Rank> {
        self.exchange.iter().flat_map(|stage| stage.sources.iter().copied())
    }
}

fn index_of(members: &[Rank], rank: Rank) -> u32 {
    members.partition_point(|&member| member < rank) as u32
}

/// A member's family below the peaks, its rounds if it is a peak, and its family among the peaks.
type Shape = (Family, Vec<Stage>, Family);

fn on_one_host(members: &[Rank], own: usize) -> Shape {
    let block = members.len().div_ceil(FLAT);
    let (peak, node) = (own / block, own % block);
    let below = &members[peak * block..members.len().min((peak + 1) * block)];
    let family = Family::in_tree(below.len(), RADIX, node, |node| below[node]);
    if node > 0 {
        return (family, Vec::new(), Family::default());
    }
    let others: Vec<Rank> =
        members.iter().step_by(block).copied().filter(|&other| other != below[0]).collect();
    let peaks = match peak {
        0 => Family { parent: None, children: others.clone() },
        _ => Family { parent: Some(members[0]), children: Vec::new() },
    };
    (family, vec![Stage { targets: others.clone(), sources: others, own_place: Some(peak) }], peaks)
}

fn across_hosts(mut family: Family, host: usize, hosts: usize, leader: impl Fn(usize) -> Rank) -> Shape {
    let (peak_count, mut rounds, mut peaks) = (1 << hosts.ilog2(), Vec::new(), Family::default());
    if family.parent.is_none() && host >= peak_count {
        family.parent = Some(leader(host - peak_count));
    }
    if family.parent.is_some() {
        return (family, rounds, peaks);
    }
    family.children.extend((host + peak_count < hosts).then(|| leader(host + peak_count)));
    for bit in (0..hosts.ilog2()).map(|round| 1 << round) {
        let (partner, is_upper) = (leader(host ^ bit), host & bit != 0);
        rounds.push(Stage {
            targets: vec![partner],
            sources: vec![partner],
            own_place: Some(is_upper.into()),
        });
        match peaks.parent {
            None if is_upper => peaks.parent = Some(partner),
            None => peaks.children.push(partner),
            Some(_) => {}
        }
    }
    (family, rounds, peaks)
}
