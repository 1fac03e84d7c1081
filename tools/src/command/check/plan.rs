//! Who is tried against whom. A rank has few partners, however large the job is.

use portcullis::{ProcessId, Rank};
use portcullis_topology::Hosts;

/// The most other hosts that each host is measured against.
const MOST_ROUNDS: usize = 16;

/// A rank's place in a ring of all ranks.
#[derive(Clone, Copy, PartialEq)]
pub struct Neighbours {
    pub previous: Rank,
    pub next: Rank,
}

#[derive(Clone)]
pub struct Plan {
    /// Each host's ranks, in order. The first leads it: it describes the host, and measures its links.
    pub hosts: Vec<Vec<Rank>>,
}

impl Plan {
    pub fn new(processes: &[ProcessId]) -> Self {
        let hosts = Hosts::new(processes.iter().map(|id| id.host));
        let ranks_on = |host| hosts.ranks_on(host).iter().copied().map(Rank).collect();
        Self { hosts: (0..hosts.count()).map(ranks_on).collect() }
    }

    /// How many ranks the host has, if `rank` leads one.
    pub fn host_led_by(&self, rank: Rank) -> Option<usize> {
        self.hosts.iter().find(|ranks| ranks[0] == rank).map(Vec::len)
    }

    /// How many rounds of measurements there are.
    pub fn rounds(&self) -> usize {
        1 + self.circle().min(MOST_ROUNDS)
    }

    /// In a tournament one seat stays put, and these go round it. With an odd number of hosts it is empty.
    fn circle(&self) -> usize {
        self.hosts.len().next_multiple_of(2) - 1
    }

    /// With whom `rank` measures a link in each round. In the first, a host's first two ranks meet.
    /// The others are rounds of a tournament among the leaders, spread over all that it would take.
    pub fn partners(&self, rank: Rank) -> Vec<Option<Rank>> {
        let within = self.hosts.iter().find_map(|ranks| match ranks[..] {
            [first, second, ..] if rank == first => Some(second),
            [first, second, ..] if rank == second => Some(first),
            _ => None,
        });
        let (circle, rounds) = (self.circle(), self.rounds() - 1);
        let opponent = |seat: usize, round: usize| match (2 * round + circle - seat) % circle {
            _ if seat == circle => round,
            other if other == seat => circle,
            other => other,
        };
        let seat = self.hosts.iter().position(|ranks| ranks[0] == rank);
        let between = seat.into_iter().flat_map(|seat| {
            (0..rounds).map(move |round| Some(self.hosts.get(opponent(seat, round * circle / rounds))?[0]))
        });
        std::iter::once(within).chain(between).collect()
    }

    /// Its place in a ring that keeps each host's ranks together, and in one that goes from host to
    /// host at every step, if that is another ring.
    pub fn rings(&self, rank: Rank) -> Vec<Neighbours> {
        let deepest = self.hosts.iter().map(Vec::len).max().unwrap_or(0);
        let across =
            (0..deepest).flat_map(|place| self.hosts.iter().filter_map(move |ranks| ranks.get(place)));
        let mut rings = vec![self.hosts.concat(), across.copied().collect()];
        rings.dedup();
        let neighbours = |ring: &Vec<Rank>| {
            let place = ring.iter().position(|&member| member == rank).expect("a ring has every rank");
            Neighbours {
                previous: ring[(place + ring.len() - 1) % ring.len()],
                next: ring[(place + 1) % ring.len()],
            }
        };
        rings.iter().map(neighbours).collect()
    }
}
