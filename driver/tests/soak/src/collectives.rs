//! Collectives on random groups, several at once, and tagged broadcasts.

use anyhow::{Context, Result};
use fastrand::Rng;
use portcullis::portals::{Datatype, Operation};
use portcullis::{Buffer, Group, Pending, Rank};

use crate::data;
use crate::member::Member;

/// More than two pieces of a message.
const LONGEST: usize = 1_200_000;

/// Waits for a collective, and checks its result.
type Finish = Box<dyn FnOnce() -> Result<()>>;

/// Does or starts this rank's part of the round's collectives.
pub fn start(member: &Member) -> Result<Vec<Finish>> {
    let mut started = Vec::new();
    for number in 0..member.random("collectives").u8(..6) {
        let mut random = member.random(("collective", number));
        let ranks = member.plan.some_ranks(&mut random);
        if ranks.contains(&member.rank) {
            let collective = [barrier, broadcast, allreduce, allgather, alltoall][random.usize(..5)];
            // One member may block where another does not.
            let blocks = member.random(("blocks", number, member.rank)).bool();
            started.extend(collective(&member.job.group(&ranks)?, &mut random, blocks)?);
            member.step()?;
        }
    }
    Ok(started)
}

fn later<T: 'static>(pending: Pending<T>, check: impl FnOnce(T) -> Result<()> + 'static) -> Option<Finish> {
    Some(Box::new(move || check(pending.wait()?)))
}

fn barrier(group: &Group, _: &mut Rng, blocks: bool) -> Result<Option<Finish>> {
    Ok(if blocks { group.barrier().map(|()| None)? } else { later(group.start_barrier()?, Ok) })
}

fn broadcast(group: &Group, random: &mut Rng, blocks: bool) -> Result<Option<Finish>> {
    let root = Rank(random.u32(..group.size()));
    let expected = data::bytes(random.u64(..), data::length(random, LONGEST));
    let mut ours = if group.rank() == root { expected.clone() } else { vec![0; expected.len()] };
    let check = move |found: &[u8]| data::compare(found, &expected, "a broadcast");
    if blocks {
        group.broadcast(root, &mut ours)?;
        return check(&ours).map(|()| None);
    }
    Ok(later(group.start_broadcast(root, Buffer::from_slice(&ours)?)?, move |buffer| check(&buffer.to_vec())))
}

/// A sum shows a contribution that is lost, and one that is counted twice.
fn allreduce(group: &Group, random: &mut Rng, blocks: bool) -> Result<Option<Finish>> {
    let (count, key) = (data::length(random, LONGEST) / 8, random.u64(..));
    let values =
        move |factor: u64| (1..=count as u64).map(move |index| index.wrapping_mul(key).wrapping_mul(factor));
    let mut ours: Vec<_> = values(1 << (2 * group.rank().0)).collect();
    let sum = (0..group.size()).map(|rank| 1 << (2 * rank)).sum();
    let check = move |found: Vec<u64>| {
        let wrong = found.into_iter().zip(values(sum)).position(|(found, expected)| found != expected);
        wrong.map_or(Ok(()), |index| Err(anyhow::anyhow!("an allreduce of {count} is wrong at {index}")))
    };
    if blocks {
        group.allreduce(Operation::Sum, &mut ours)?;
        return check(ours).map(|()| None);
    }
    let pending = group.start_allreduce(Operation::Sum, Datatype::U64, Buffer::from_slice(&ours)?)?;
    Ok(later(pending, move |buffer| check(buffer.to_vec())))
}

fn allgather(group: &Group, random: &mut Rng, blocks: bool) -> Result<Option<Finish>> {
    let all: Vec<_> =
        (0..group.size()).map(|_| data::bytes(random.u64(..), data::length(random, 70_000))).collect();
    let ours = all[group.rank().0 as usize].clone();
    let check = move |found: Vec<Vec<u8>>| (found == all).then_some(()).context("an allgather is wrong");
    if blocks {
        return check(group.allgather(&ours)?).map(|()| None);
    }
    Ok(later(group.start_allgather(&ours)?, check))
}

fn alltoall(group: &Group, random: &mut Rng, blocks: bool) -> Result<Option<Finish>> {
    let (own, size) = (group.rank().0 as usize, group.size() as usize);
    let all: Vec<_> = (0..size * size).map(|_| (random.u64(..), data::length(random, 70_000))).collect();
    let side = |first: usize, step: usize| {
        let blocks = all[first..].iter().step_by(step).take(size);
        let bytes = blocks.clone().flat_map(|&(seed, length)| data::bytes(seed, length));
        (Vec::from_iter(bytes), Vec::from_iter(blocks.map(|&(_, length)| length)))
    };
    let ((input, sent), (expected, received)) = (side(own * size, 1), side(own, size));
    let mut output = vec![0; expected.len()];
    let check = move |found: &[u8]| data::compare(found, &expected, "an all-to-all");
    if blocks {
        group.alltoall_uneven(&input, &sent, &mut output, &received)?;
        return check(&output).map(|()| None);
    }
    let (input, output) = (Buffer::from_slice(&input)?, Buffer::from_slice(&output)?);
    Ok(later(group.start_alltoall_uneven(input, &sent, output, &received)?, move |it| check(&it.to_vec())))
}

/// The round's tagged broadcasts, with their origins, and the requests for this rank's own.
pub struct Broadcasts {
    expected: Vec<(Rank, Vec<u8>)>,
    ours: Vec<Pending<()>>,
}

impl Broadcasts {
    pub fn start(member: &Member) -> Result<Self> {
        let mut random = member.random("broadcasts");
        let count = random.u8(..4);
        let broadcast = |_| {
            // A payload that repeats itself is compressed.
            let times = random.usize(1..4);
            let payload = data::bytes(random.u64(..), data::length(&mut random, 50_000)).repeat(times);
            (Rank(random.u32(..member.plan.ranks)), payload)
        };
        let expected: Vec<_> = (0..count).map(broadcast).collect();
        let ours = expected.iter().filter(|(origin, _)| *origin == member.rank);
        let ours = ours
            .map(|(_, payload)| member.job.start_tagged_broadcast(member.round, payload))
            .collect::<Result<_, _>>()?;
        Ok(Self { expected, ours })
    }

    /// Every rank must have started its own, for a receive does not know whom it waits for.
    pub fn finish(mut self, member: &Member) -> Result<()> {
        while !self.expected.is_empty() {
            let news = member.job.start_receive_broadcast(member.round).wait()?;
            let oldest = self.expected.iter().position(|(origin, _)| *origin == news.origin);
            let (_, payload) = self.expected.remove(oldest.context("a tagged broadcast came twice")?);
            data::compare(&news.payload, &payload, ("a tagged broadcast", news.origin))?;
        }
        Ok(self.ours.iter_mut().try_for_each(|pending| pending.wait_timeout(None))?)
    }
}
