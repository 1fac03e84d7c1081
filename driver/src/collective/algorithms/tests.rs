//! All members' schedules side by side, with no data: that they meet and end, and what they cost.

use std::collections::HashMap;
use std::sync::Arc;

use super::*;
use crate::collective::schedule::{Action, EAGER, Route};
use crate::portals::Datatype;

const KINDS: std::ops::RangeInclusive<u8> = kind::BARRIER..=kind::ALLTOALL;

fn schedules(size: u32, host_of: fn(Rank) -> u32, kind: u8, length: usize) -> Vec<Schedule> {
    let members: Arc<[Rank]> = (0..size).map(Rank).collect();
    let mut call = Call::new(kind, length);
    call = call.with_detail(size / 3);
    let reduces = (kind::ALLREDUCE..=kind::EXCLUSIVE_SCAN).contains(&kind);
    let call = if reduces { call.reducing(Operation::Average, Datatype::F16) } else { call };
    let shape = Shape { call, members: &members, order: 0, counts: [&[]; 2] };
    members
        .iter()
        .map(|&rank| schedule(&Plan::new(members.clone(), (rank, true), host_of), &shape, 0))
        .collect()
}

/// Runs every step, where a long send ends only with its receive. Gives the most messages on any path.
fn rounds(schedules: &[Schedule]) -> u32 {
    // Each step has what it still waits for, and the round in which the last of the rest ended.
    let mut state: Vec<Vec<(u32, u32)>> =
        schedules.iter().map(|it| it.steps.iter().map(|step| (step.needs, 0)).collect()).collect();
    let roots = |(rank, it): (usize, &Schedule)| {
        Vec::from_iter((0..it.steps.len()).filter(|&step| it.steps[step].needs == 0).map(|step| (rank, step)))
    };
    let mut due: Vec<(usize, usize)> = schedules.iter().enumerate().flat_map(roots).collect();
    let (mut halves, mut left, mut most) = (HashMap::new(), state.iter().map(Vec::len).sum::<usize>(), 0);
    while let Some((rank, step)) = due.pop() {
        let round = state[rank][step].1;
        let half = match schedules[rank].steps[step].action {
            Action::Send { to: Route { rank: to, tag }, from, .. } => {
                Some(((rank, to.0 as usize, tag), from.length))
            }
            Action::Receive { from, into, .. } => Some(((from.rank.0 as usize, rank, from.tag), into.length)),
            _ => None,
        };
        let is_eager = half.is_none_or(|((source, ..), length)| source == rank && length <= EAGER);
        let mut ended = Vec::from_iter(is_eager.then_some((rank, step, round)));
        if let Some((message, length)) = half
            && let Some(other) = halves.insert(message, ((rank, step, round), length))
        {
            assert_eq!(other.1, length, "{message:?}");
            halves.remove(&message);
            let both = [(rank, step, round), other.0];
            let [send, receive] = if message.0 == rank { both } else { [both[1], both[0]] };
            let arrival = receive.2.max(send.2 + 1);
            ended.push((receive.0, receive.1, arrival));
            ended.extend((length > EAGER).then_some((send.0, send.1, arrival)));
        }
        for (rank, step, round) in ended {
            (left, most) = (left - 1, most.max(round));
            for at in schedules[rank].steps[step].followers.clone() {
                let follower = schedules[rank].followers[at as usize] as usize;
                let (needs, latest) = &mut state[rank][follower];
                (*needs, *latest) = (*needs - 1, round.max(*latest));
                due.extend((*needs == 0).then_some((rank, follower)));
            }
        }
    }
    assert!(
        left == 0 && halves.is_empty(),
        "{left} steps never end, and {} messages lack an end",
        halves.len()
    );
    most
}

#[test]
fn every_message_has_both_ends_and_no_schedule_deadlocks() {
    let layouts: [fn(Rank) -> u32; 4] = [|_| 0, |rank| rank.0, |rank| rank.0 / 3, |rank| rank.0 * rank.0 % 7];
    for (size, host_of) in [1, 2, 3, 8, 9, 12, 21].into_iter().flat_map(|size| layouts.map(|it| (size, it))) {
        for (kind, length) in KINDS.flat_map(|kind| [0, 8, 5000, 70_000, 6_000_000].map(|it| (kind, it))) {
            rounds(&schedules(size, host_of, kind, length));
        }
    }
}

#[test]
fn a_short_allreduce_takes_at_most_one_round_more_than_the_logarithm_of_the_hosts() {
    for hosts in (2..70_u32).chain([200]) {
        let rounds = rounds(&schedules(hosts, |rank| rank.0, kind::ALLREDUCE, 8));
        let least = hosts.next_power_of_two().ilog2();
        assert!((least..=least + 1).contains(&rounds), "{rounds} rounds for {hosts} hosts");
    }
}

/// The bytes that each rank sends to those that `counts`.
fn sent(schedules: &[Schedule], counts: impl Fn(u32, u32) -> bool) -> Vec<usize> {
    let of = |(rank, schedule): (u32, &Schedule)| {
        let bytes = schedule.steps.iter().map(|step| match step.action {
            Action::Send { to, from, .. } if counts(rank, to.rank.0) => from.length,
            _ => 0,
        });
        bytes.sum()
    };
    (0..).zip(schedules).map(of).collect()
}

#[test]
fn the_busiest_of_many_hosts_sends_no_more_than_it_must() {
    const VECTOR: usize = 64 << 20;
    for hosts in [24, 61, 64] {
        let block = VECTOR / hosts / 8 * 8;
        for (kind, length, times) in [
            (kind::ALLREDUCE, VECTOR, 2),
            (kind::BROADCAST, VECTOR, 2),
            (kind::REDUCE, VECTOR, 2),
            (kind::REDUCE_SCATTER, block, 1),
            (kind::ALLGATHER, block, 1),
            (kind::SCAN, VECTOR, 1),
        ] {
            let schedules = schedules(hosts as u32, |rank| rank.0, kind, length);
            assert!(
                sent(&schedules, |_, _| true).iter().all(|&bytes| bytes <= times * VECTOR),
                "{kind}, {hosts}"
            );
            assert!(
                schedules.iter().all(|it| it.room.iter().sum::<usize>() <= VECTOR * 3 / 2),
                "{kind}, {hosts}"
            );
        }
    }
}

#[test]
fn the_ranks_of_a_host_share_what_leaves_it() {
    let schedules = schedules(24, |rank| rank.0 / 8, kind::ALLREDUCE, 24 << 20);
    assert_eq!(sent(&schedules, |source, target| source / 8 != target / 8), [4 << 20; 24]);
}

#[test]
fn the_data_of_a_long_collective_waits_for_no_agreement() {
    for kind in KINDS.filter(|&kind| kind != kind::BARRIER) {
        let is_data = |action| matches!(action, Action::Send { from, .. } if from.length > EAGER);
        let leaves_at_once = |schedule: &Schedule| {
            // Each step comes after those that it follows, so one pass finds all that follow a receive.
            let mut waits = vec![false; schedule.steps.len()];
            schedule.steps.iter().enumerate().any(|(index, step)| {
                let is_late = waits[index] || matches!(step.action, Action::Receive { .. });
                step.followers
                    .clone()
                    .for_each(|at| waits[schedule.followers[at as usize] as usize] |= is_late);
                !is_late && is_data(step.action)
            })
        };
        assert!(schedules(12, |rank| rank.0, kind, 1 << 20).iter().any(leaves_at_once), "{kind}");
    }
}
