//! Random traffic under tiny limits, against a model: each message once, and in order.

use std::collections::VecDeque;
use std::time::Duration;

use fastrand::Rng;
use portcullis::message::{ANY_SOURCE, ANY_TAG, Messenger, Status, Tag, wait_all, wait_any};
use portcullis::{Rank, Result};

use super::{run, tiny};
use crate::harness::{TIMEOUT, compute, pattern};

const RANKS: u32 = 4;
const MESSAGES: usize = 60;
const TAGS: u32 = 3;
const LONGEST: usize = 3000;

#[derive(Clone, Copy)]
struct Message {
    number: usize,
    target: Rank,
    tag: Tag,
    length: usize,
    is_synchronous: bool,
}

/// What `sender` sends, in order. Half of it goes to the first rank.
fn script(seed: u64, sender: u32) -> Vec<Message> {
    let mut random = Rng::with_seed(seed << 8 | u64::from(sender));
    let message = |number| {
        let longest = [0, 16, 16, 600, LONGEST][random.usize(..5)];
        Message {
            number,
            target: Rank(random.u32(..2 * RANKS).saturating_sub(RANKS)),
            tag: Tag(random.u32(..TAGS)),
            length: random.usize(..=longest),
            is_synchronous: random.u8(..8) == 0,
        }
    };
    (0..MESSAGES).map(message).collect()
}

/// What each sender has sent to one rank that no receive has taken.
struct Model(Vec<VecDeque<Message>>);

impl Model {
    /// Checks the next receive, in the order of posting: it has its sender's oldest message that matches.
    fn check(&mut self, (source, tag): (Option<Rank>, Option<Tag>), status: Status, bytes: &[u8]) {
        assert!(source.is_none_or(|source| source == status.source));
        let queue = &mut self.0[status.source.0 as usize];
        let oldest = queue.iter().position(|message| tag.is_none_or(|tag| tag == message.tag));
        let message = queue.remove(oldest.expect("a message came twice")).unwrap();
        assert_eq!((status.tag, status.length), (message.tag, message.length), "message {}", message.number);
        assert_eq!(bytes[..status.length], pattern(message.number, message.length));
    }

    fn is_empty(&self) -> bool {
        self.0.iter().all(VecDeque::is_empty)
    }
}

/// Posts a few receives, waits for one, and cancels those that have not matched by then.
fn receive_some(messenger: &Messenger, model: &mut Model, random: &mut Rng) -> Result<()> {
    let count = random.usize(..5);
    let wish = |_| {
        (random.bool().then(|| Rank(random.u32(..RANKS))), random.bool().then(|| Tag(random.u32(..TAGS))))
    };
    let wishes: Vec<_> = (0..count).map(wish).chain([(ANY_SOURCE, ANY_TAG)]).collect();
    let start =
        |&(source, tag): &(Option<Rank>, Option<Tag>)| messenger.start_receive(vec![0; LONGEST], source, tag);
    let mut receives = wishes.iter().map(start).collect::<Result<Vec<_>>>()?;
    wait_any(&mut receives, TIMEOUT)?;
    for (mut receive, wish) in receives.into_iter().zip(wishes) {
        if !receive.cancel()? {
            let (status, bytes) = receive.wait()?;
            model.check(wish, status, &bytes);
        }
    }
    Ok(())
}

fn take_part(seed: u64, messenger: &Messenger) -> Result<u64> {
    let rank = messenger.rank();
    let mut random = Rng::with_seed(!seed ^ u64::from(rank.0));
    let to_us = |sender| script(seed, sender).into_iter().filter(|message| message.target == rank).collect();
    let (mut model, mut sends) = (Model((0..RANKS).map(to_us).collect()), Vec::new());
    for Message { number, target, tag, length, is_synchronous } in script(seed, rank.0) {
        let start = if is_synchronous { Messenger::start_send_synchronous } else { Messenger::start_send };
        sends.push(start(messenger, pattern(number, length), target, tag)?);
        if let Some(message) =
            random.bool().then(|| messenger.try_claim(ANY_SOURCE, tag)).transpose()?.flatten()
        {
            let (status, bytes) = message.start_receive(vec![0; LONGEST]).wait()?;
            model.check((ANY_SOURCE, Some(tag)), status, &bytes);
        }
    }
    while !model.is_empty() {
        match random.u8(..10) {
            0 => compute(Duration::from_micros(random.u64(..300))),
            1 => {
                let (status, bytes) = messenger.receive_vec(ANY_SOURCE, ANY_TAG)?;
                model.check((ANY_SOURCE, ANY_TAG), status, &bytes);
            }
            _ => receive_some(messenger, &mut model, &mut random)?,
        }
    }
    wait_all(&mut sends, TIMEOUT).map(|()| messenger.statistics().refused_sends)
}

on_every_fabric! {
    fn random_traffic_arrives_exactly_once_and_in_order(fabric) {
        let seeds = match fabric {
            Fabric::Simulated { seed } => seed * 4..seed * 4 + 4,
            Fabric::SharedMemory => 0..12,
            Fabric::Verbs | Fabric::Tcp => 0..2,
        };
        let mut refused = 0;
        for seed in seeds {
            println!("traffic of seed {seed}");
            let refusals = run(fabric, RANKS, tiny(seed % 2 == 0), |job, messenger| {
                let refusals = take_part(seed, messenger)?;
                job.barrier()?;
                assert_eq!(messenger.try_probe(ANY_SOURCE, ANY_TAG)?, None);
                Ok(refusals)
            });
            refused += refusals.iter().sum::<u64>();
        }
        assert!(refused > 0, "no receiver was ever overrun");
    }
}
