//! Which ranks share a host.

use std::collections::HashMap;
use std::hash::Hash;

/// The ranks of a job or group, sorted by host. It takes 8 bytes a rank and 4 a host.
///
/// Hosts are numbered from 0 in the order of their lowest ranks, which are their *leaders*. So every
/// rank that is given the same identities arrives at the same numbers, and rank 0 leads host 0.
///
/// Every method panics when given a rank or host that does not exist.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hosts {
    host_of_rank: Box<[u32]>,
    /// All ranks, by host and then by rank.
    members: Box<[u32]>,
    /// Where each host begins in `members`, and where the last one ends.
    starts: Box<[u32]>,
}

impl Hosts {
    /// Groups ranks by `identities`, which names each rank's host, in rank order.
    pub fn new<Identity: Hash + Eq>(identities: impl IntoIterator<Item = Identity>) -> Self {
        let mut numbers = HashMap::new();
        let number = |identity| {
            let next = numbers.len() as u32;
            *numbers.entry(identity).or_insert(next)
        };
        let host_of_rank: Box<[u32]> = identities.into_iter().map(number).collect();
        let mut members: Box<[u32]> = (0..host_of_rank.len() as u32).collect();
        members.sort_by_key(|&rank| host_of_rank[rank as usize]);
        let start = |host| members.partition_point(|&rank| host_of_rank[rank as usize] < host) as u32;
        let starts = (0..=numbers.len() as u32).map(start).collect();
        Self { host_of_rank, members, starts }
    }

    /// The number of hosts.
    pub fn count(&self) -> u32 {
        self.starts.len() as u32 - 1
    }

    /// The host of `rank`.
    pub fn host_of(&self, rank: u32) -> u32 {
        self.host_of_rank[rank as usize]
    }

    /// The ranks on `host`, in ascending order.
    pub fn ranks_on(&self, host: u32) -> &[u32] {
        &self.members[self.starts[host as usize] as usize..self.starts[host as usize + 1] as usize]
    }

    /// Whether two ranks are on one host.
    pub fn share(&self, one: u32, other: u32) -> bool {
        self.host_of(one) == self.host_of(other)
    }

    /// The position of `rank` among the ranks of its host; 0 for a leader.
    pub fn local_rank(&self, rank: u32) -> u32 {
        self.ranks_on(self.host_of(rank)).partition_point(|&other| other < rank) as u32
    }

    /// The lowest rank on `host`.
    pub fn leader(&self, host: u32) -> u32 {
        self.ranks_on(host)[0]
    }

    /// Every host's leader, in ascending order.
    pub fn leaders(&self) -> impl ExactSizeIterator<Item = u32> + '_ {
        (0..self.count()).map(|host| self.leader(host))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scattered_ranks_are_grouped_and_led_by_the_lowest() {
        let hosts = Hosts::new(["z", "a", "z", "m", "a", "z"]);
        assert_eq!(hosts.leaders().collect::<Vec<_>>(), [0, 1, 3]);
        assert_eq!(hosts.ranks_on(0), [0, 2, 5]);
        assert_eq!((hosts.host_of(4), hosts.local_rank(4)), (1, 1));
        assert!(hosts.share(2, 5) && !hosts.share(2, 3));
    }

    #[test]
    fn a_hundred_thousand_ranks_dealt_round_robin_are_grouped() {
        let hosts = Hosts::new((0..100_000).map(|rank| rank % 1000));
        assert_eq!(hosts.count(), 1000);
        assert!(hosts.ranks_on(999).iter().copied().eq((999..100_000).step_by(1000)));
    }

    #[test]
    fn no_ranks_make_no_hosts() {
        assert_eq!(Hosts::new([0; 0]).count(), 0);
    }
}
