//! Tagged messages: each must arrive once, whole, and in its sender's order.

use std::collections::VecDeque;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use portcullis::message::{ANY_SOURCE, ANY_TAG, Messenger, Request, Status, Tag, wait_all, wait_any};
use portcullis::{Buffer, ErrorKind, Rank};

use crate::data;
use crate::member::Member;

const TAGS: u32 = 3;
const LONGEST: usize = 300_000;

#[derive(Clone, Copy, Debug)]
struct Message {
    key: u64,
    target: Rank,
    tag: Tag,
    length: usize,
}

/// The source and the tag that a receive asks for.
type Pattern = (Option<Rank>, Option<Tag>);

/// What `sender` sends in this round. In some rounds, all send much to one rank.
fn script(member: &Member, sender: Rank) -> Vec<Message> {
    let mut common = member.random("flood");
    let flooded = (common.u8(..3) == 0).then(|| Rank(common.u32(..member.plan.ranks)));
    let mut random = member.random(("messages", sender));
    let (count, longest) =
        if flooded.is_some() { (random.usize(..60), 9000) } else { (random.usize(..12), LONGEST) };
    let message = |_| Message {
        key: random.u64(..),
        target: flooded.filter(|_| random.u8(..8) > 0).unwrap_or(Rank(random.u32(..member.plan.ranks))),
        tag: Tag(random.u32(..TAGS)),
        length: data::length(&mut random, longest),
    };
    (0..count).map(message).collect()
}

/// Sends that are under way, and what each rank has sent to this one that no receive has taken.
pub struct Flood<'a> {
    messenger: &'a Messenger,
    random: Rng,
    from_vectors: Vec<Request<'a, Vec<u8>>>,
    from_buffers: Vec<Request<'a, Buffer>>,
    owed: Vec<VecDeque<Message>>,
}

impl<'a> Flood<'a> {
    pub fn start(member: &Member, messenger: &'a Messenger) -> Result<Self> {
        let to_us =
            |sender| script(member, sender).into_iter().filter(|it| it.target == member.rank).collect();
        let (owed, random) =
            (member.plan.everyone().map(to_us).collect(), member.random(("receives", member.rank)));
        let mut flood = Self { messenger, random, from_vectors: Vec::new(), from_buffers: Vec::new(), owed };
        for Message { key, target, tag, length } in script(member, member.rank) {
            let bytes = data::bytes(key, length);
            match flood.random.u8(..8) {
                0 => flood.from_vectors.push(messenger.start_send_synchronous(bytes, target, tag)?),
                1..4 => flood.from_vectors.push(messenger.start_send(bytes, target, tag)?),
                _ => {
                    let buffer = data::buffer(&mut flood.random, &bytes)?;
                    flood.from_buffers.push(messenger.start_send(buffer, target, tag)?);
                }
            }
            if flood.random.u8(..4) == 0 {
                flood.claim_one(tag)?;
                member.step()?;
            }
        }
        Ok(flood)
    }

    pub fn finish(mut self, member: &Member) -> Result<()> {
        while let Some(debtor) = self.random.choice(self.debtors(member)) {
            // A wildcard goes on waiting when one sender leaves, so a doomed job names its source.
            let source = (member.plan.doom.is_some() || self.random.bool()).then_some(debtor);
            // A probe finds only what has room to wait, and without shares others may have taken it all.
            if self.random.u8(..5) == 0 && (source.is_none() || member.plan.messages.shares) {
                let (status, bytes) = self.messenger.receive_vec(source, ANY_TAG)?;
                self.check((source, ANY_TAG), status, &bytes)?;
            } else {
                self.receive_some(member, source)?;
            }
            member.step()?;
        }
        wait_all(&mut self.from_vectors, None)?;
        wait_all(&mut self.from_buffers, None)?;
        let extra = self.messenger.try_probe(ANY_SOURCE, ANY_TAG)?;
        ensure!(extra.is_none(), "a message came that nobody sent, or came twice: {extra:?}");
        Ok(())
    }

    fn debtors(&self, member: &Member) -> Vec<Rank> {
        member.plan.everyone().filter(|rank| !self.owed[rank.0 as usize].is_empty()).collect()
    }

    fn claim_one(&mut self, tag: Tag) -> Result<()> {
        let Some(message) = self.messenger.try_claim(ANY_SOURCE, tag)? else { return Ok(()) };
        let mut bytes = vec![0; message.status().length];
        let status = message.receive(&mut bytes)?;
        self.check((ANY_SOURCE, Some(tag)), status, &bytes)
    }

    /// Posts a few receives, of which the last must match, and cancels the rest when one has ended.
    fn receive_some(&mut self, member: &Member, source: Option<Rank>) -> Result<()> {
        let longest = self.owed.iter().flatten().map(|message| message.length).max().unwrap_or(0);
        let (random, mut receives) = (&mut self.random, Vec::new());
        let count = random.usize(..4);
        let pattern = |_| {
            let source = random.bool().then(|| Rank(random.u32(..member.plan.ranks)));
            (source, random.bool().then(|| Tag(random.u32(..TAGS))))
        };
        let patternes: Vec<Pattern> = (0..count).map(pattern).chain([(source, ANY_TAG)]).collect();
        for &(source, tag) in &patternes {
            let room = if random.u8(..10) == 0 { random.usize(..=longest) } else { longest };
            receives.push(self.messenger.start_receive(vec![0_u8; room], source, tag)?);
        }
        wait_any(&mut receives, None).with_context(|| self.messenger.explain().join("; "))?;
        for (mut receive, pattern) in receives.into_iter().zip(patternes) {
            if receive.cancel()? {
                continue;
            }
            let status = receive.wait_timeout(None).or_else(|error| {
                error.status().filter(|_| error.kind() == ErrorKind::Truncated).ok_or(error)
            })?;
            self.check(pattern, status, &receive.into_memory().ok().context("a receive has not ended")?)?;
        }
        Ok(())
    }

    /// Checks the next receive, in the order of posting: it has its sender's oldest message that matches.
    fn check(&mut self, pattern @ (source, tag): Pattern, status: Status, bytes: &[u8]) -> Result<()> {
        ensure!(source.is_none_or(|source| source == status.source), "{pattern:?} took {status:?}");
        let owed = &mut self.owed[status.source.0 as usize];
        let oldest = owed.iter().position(|message| tag.is_none_or(|tag| tag == message.tag));
        let message =
            oldest.and_then(|index| owed.remove(index)).with_context(|| format!("{status:?} came twice"))?;
        ensure!(
            (status.tag, status.length) == (message.tag, message.length),
            "{status:?} overtook {message:?}"
        );
        let length = bytes.len().min(message.length);
        data::compare(&bytes[..length], &data::bytes(message.key, message.length)[..length], status)
    }
}

/// Passes a message round some of the ranks, by blocking calls in a context of their own.
pub fn pass_round(member: &Member, messenger: &Messenger) -> Result<()> {
    let mut random = member.random("ring");
    let ranks = member.plan.some_ranks(&mut random);
    if ranks.len() < 2 || !ranks.contains(&member.rank) {
        return Ok(());
    }
    let ring = messenger.for_group(&member.job.group(&ranks)?)?;
    for hop in 0..ring.size() {
        let (from, to, is_synchronous) = (Rank(hop), Rank((hop + 1) % ring.size()), random.bool());
        let bytes = data::bytes(random.u64(..), data::length(&mut random, LONGEST));
        if ring.rank() == from {
            let send = if is_synchronous { Messenger::send_synchronous } else { Messenger::send };
            send(&ring, &bytes, to, Tag(hop))?;
        } else if ring.rank() == to {
            let mut received = vec![0; bytes.len()];
            let status = ring.receive(&mut received, from, ANY_TAG)?;
            ensure!((status.tag, status.length) == (Tag(hop), bytes.len()), "hop {hop} brought {status:?}");
            data::compare(&received, &bytes, status)?;
        }
        member.step()?;
    }
    Ok(())
}
