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
const ALL_TO_ALL: usize = 8;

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

    pub fn all(&self) -> impl Iterator<Item = Rank> {
        self.parent.into_iter().chain(self.children.iter().copied())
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
    /// For an allgather: the exchange with its peaks joined as a tree. The way up is the same in
    /// both, so ranks that disagree on which to run still hear from each other.
    pub gather: Vec<Stage>,
    /// This rank's neighbours in that tree.
    pub tree: Family,
    /// For pipelines, where few children matter more than few levels: a binary tree within each
    /// host, and one over the hosts.
    pub binary: Family,
    /// Whether this rank is its parent's first child in that tree.
    pub is_eldest: bool,
}

impl Plan {
    pub fn new<Host: Hash + Eq>(members: Arc<[Rank]>, rank: Rank, host_of: impl Fn(Rank) -> Host) -> Self {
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

        let mut binary = Family::in_tree(locals.len(), 2, local, neighbour);
        let mut is_eldest = local > 0 && binary.parent == Some(neighbour(local - 1));
        if local == 0 {
            let above = Family::in_tree(host_count, 2, host, leader);
            is_eldest = host > 0
                && above.parent == Some(leader(host - 1))
                && hosts.ranks_on(host as u32 - 1).len() == 1;
            binary.parent = above.parent;
            binary.children.extend(above.children);
        }
        Self {
            gather: family.stages(Vec::new()),
            tree: family,
            members,
            hosts,
            own,
            exchange,
            binary,
            is_eldest,
        }
    }

    pub fn has(&self, rank: Rank) -> bool {
        self.members.binary_search(&rank).is_ok()
    }

    /// Everyone in the exchange that this rank hears from, and so sends to.
    pub fn neighbours(&self) -> impl Iterator<Item = Rank> {
        self.exchange.iter().flat_map(|stage| stage.sources.iter().copied())
    }

    /// The first step of the way to `root` in the binary tree, unless this rank is the root.
    pub fn towards(&self, root: Rank) -> Option<Rank> {
        let (hosts, root) = (&self.hosts, index_of(&self.members, root));
        let (host, local) = (hosts.host_of(self.own), hosts.local_rank(self.own));
        let child_above = |size: u32, node, sought| {
            let tree = Tree::new(size, 2);
            tree.children(node).find(|&child| tree.subtree(child).contains(&sought))
        };
        let child = if root == self.own {
            return None;
        } else if hosts.share(root, self.own) {
            let locals = hosts.ranks_on(host);
            child_above(locals.len() as u32, local, hosts.local_rank(root))
                .map(|child| locals[child as usize])
        } else {
            let child = child_above(hosts.count(), host, hosts.host_of(root)).filter(|_| local == 0);
            child.map(|child| hosts.leader(child))
        };
        child.map(|child| self.members[child as usize]).or(self.binary.parent)
    }
}

fn index_of(members: &[Rank], rank: Rank) -> u32 {
    members.partition_point(|&member| member < rank) as u32
}

/// A member's family below the peaks, its rounds if it is a peak, and its family among the peaks.
type Shape = (Family, Vec<Stage>, Family);

fn on_one_host(members: &[Rank], own: usize) -> Shape {
    let block = members.len().div_ceil(ALL_TO_ALL);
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

#[cfg(test)]
mod tests {
    use super::*;

    fn layouts() -> impl Iterator<Item = Vec<Plan>> {
        let hosts_of: [fn(Rank) -> u32; 4] =
            [|_| 0, |rank| rank.0, |rank| rank.0 / 11, |rank| rank.0 * rank.0 % 7];
        (1..40).chain([100]).flat_map(move |size| {
            let members: Arc<[Rank]> = (0..size).map(Rank).collect();
            hosts_of.map(|host_of| {
                members.iter().map(|&rank| Plan::new(members.clone(), rank, host_of)).collect()
            })
        })
    }

    /// The expression that `rank` holds before a stage.
    fn value(plans: &[Plan], stages: fn(&Plan) -> &[Stage], rank: Rank, before: usize) -> String {
        let Some(index) = before.checked_sub(1) else { return rank.to_string() };
        let stage = &stages(&plans[rank.0 as usize])[index];
        let sent_by = |&source: &Rank| {
            let when = stages(&plans[source.0 as usize]).iter().position(|it| it.targets.contains(&rank));
            value(plans, stages, source, when.expect("every source sends"))
        };
        let mut terms: Vec<String> = stage.sources.iter().map(sent_by).collect();
        stage.own_place.into_iter().for_each(|place| terms.insert(place, value(plans, stages, rank, index)));
        terms.into_iter().reduce(|left, right| format!("({left} {right})")).unwrap()
    }

    #[test]
    fn every_member_computes_the_same_expression_with_each_member_in_it_once() {
        let both: [fn(&Plan) -> &[Stage]; 2] = [|plan| &plan.exchange, |plan| &plan.gather];
        for (plans, stages) in layouts().map(Arc::new).flat_map(|plans| both.map(|it| (plans.clone(), it))) {
            let result = |rank: usize| value(&plans, stages, Rank(rank as u32), stages(&plans[rank]).len());
            let first = result(0);
            assert!((1..plans.len()).all(|rank| result(rank) == first));
            let mut terms: Vec<usize> =
                first.split(['(', ' ', ')']).filter_map(|it| it.parse().ok()).collect();
            terms.sort_unstable();
            assert!(terms.into_iter().eq(0..plans.len()), "{first}");
        }
    }

    #[test]
    fn the_ranks_of_a_host_combine_first() {
        let members: Arc<[Rank]> = (0..6).map(Rank).collect();
        let plans: Vec<_> =
            members.iter().map(|&rank| Plan::new(members.clone(), rank, |it| it.0 % 2)).collect();
        assert_eq!(value(&plans, |plan| &plan.exchange, Rank(5), 1), "(((0 2) 4) ((1 3) 5))");
    }

    #[test]
    fn the_binary_tree_leads_from_every_member_to_every_root() {
        for plans in layouts() {
            for (rank, plan) in (0..).map(Rank).zip(&plans) {
                let eldest = plan.binary.parent.map(|parent| plans[parent.0 as usize].binary.children[0]);
                assert_eq!(plan.is_eldest, eldest == Some(rank));
                for &root in plan.members.iter() {
                    let way = std::iter::successors(Some(rank), |at| plans[at.0 as usize].towards(root));
                    assert_eq!(way.take(30).last(), Some(root));
                }
            }
        }
    }
}
