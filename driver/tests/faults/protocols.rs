//! Rounds of each protocol, which check every byte. Faults strike while they are repeated.

use portcullis::message::{Messenger, Options, Tag};
use portcullis::portals::Operation;
use portcullis::window::{Assertions, LockKind, Window};
use portcullis::{Error, Group, Job, Rank, Result};

use crate::station::pattern;

pub const NONE: Assertions = Assertions::empty();

/// Repeats a round until it fails.
pub fn until_failure(round: impl FnMut(u32) -> Result<()>) -> Error {
    (0..).try_for_each(round).unwrap_err()
}

pub fn others(ours: Rank, size: u32) -> Vec<Rank> {
    (0..size).map(Rank).filter(|&rank| rank != ours).collect()
}

/// A messenger with room for 16 headers and no shares, so that every burst takes a recovery.
pub fn cramped(job: &Job) -> Result<Messenger> {
    let mut options = Options::new(job.node().settings());
    (options.overflow_size, options.send_slots, options.shares) = (4096, 4, false);
    Messenger::with_options(job, options)
}

/// Every rank sends `count` messages to each of `partners`, and only then receives as many. Returns
/// how it went with each partner, and the `flag` that it gave.
pub fn burst(
    messenger: &Messenger,
    partners: &[Rank],
    (count, length): (u32, usize),
    (round, flag): (u32, bool),
) -> Vec<Result<bool>> {
    let content = |source: Rank, number| pattern(source.0 + 7 * (round * count + number), length);
    let start = |&partner: &Rank| -> Vec<_> {
        let send =
            |number| messenger.start_send(content(messenger.rank(), number), partner, Tag(flag.into()));
        (0..count).map(send).collect()
    };
    let sends: Vec<_> = partners.iter().map(start).collect();
    let receive = |&partner: &Rank| {
        (0..count).try_fold(false, |_, number| {
            let mut bytes = vec![0_u8; length];
            let status = messenger.receive(&mut bytes, partner, None)?;
            let expected = content(partner, number);
            let mut wrong = (0..length).filter(|&place| bytes[place] != expected[place]);
            if let Some(first) = wrong.next() {
                let last = wrong.next_back().unwrap_or(first);
                panic!("message {number} of round {round} from rank {partner} is wrong at {first}..={last}");
            }
            Ok(status.tag == Tag(1))
        })
    };
    let received: Vec<Result<bool>> = partners.iter().map(receive).collect();
    let sent = sends.into_iter().map(|sends| sends.into_iter().try_for_each(|send| send?.wait().map(drop)));
    sent.zip(received).map(|(sent, received)| sent.and(received)).collect()
}

/// As [`burst`] between all ranks, none of which may fail.
pub fn messages(messenger: &Messenger, shape: (u32, usize), round: u32) -> Result<()> {
    let partners = others(messenger.rank(), messenger.size());
    burst(messenger, &partners, shape, (round, false)).into_iter().try_for_each(|outcome| outcome.map(drop))
}

/// One collective, whose kind and length go round.
pub fn collective(group: &Group, round: u32) -> Result<()> {
    let (own, size, count) = (group.rank().0, group.size(), [1, 20_000][round as usize / 4 % 2]);
    let mut values = vec![own; count];
    match round % 4 {
        0 => group
            .allreduce(Operation::Sum, &mut values)
            .map(|()| assert!(values == vec![size * (size - 1) / 2; count])),
        1 => group.broadcast(Rank(size - 1), &mut values).map(|()| assert!(values == vec![size - 1; count])),
        2 => group
            .allgather(&pattern(own, count))
            .map(|all| assert!((0..size).map(|rank| pattern(rank, count)).eq(all))),
        _ => group.barrier(),
    }
}

/// A fence epoch in which each rank writes to the next. The window has 16 bytes or more.
pub fn fence(window: &Window, round: u32) -> Result<()> {
    let (own, size, offset) = (window.group().rank().0, window.group().size(), 8 + round as usize % 2 * 4);
    let epoch = window.fence(NONE)?;
    epoch.put(Rank((own + 1) % size), offset, &[round])?;
    epoch.close()?;
    window.memory().get(offset).map(|written: u32| assert_eq!(written, round))
}

/// An epoch in which two ranks are each other's origin and target.
pub fn post_and_start(window: &Window, partner: Rank) -> Result<()> {
    let exposure = window.post(&[partner], NONE)?;
    let access = window.start(&[partner], NONE)?;
    access.accumulate(partner, 0, Operation::Sum, &[1_u64])?;
    access.complete()?;
    exposure.wait()
}

/// Adds one to a word in two steps, which only the lock makes safe.
pub fn count_under_lock(window: &Window, target: Rank) -> Result<()> {
    let (lock, mut word) = (window.lock(target, LockKind::Exclusive, NONE)?, [0_u64]);
    lock.get(target, 0, &mut word)?;
    lock.put(target, 0, &[word[0] + 1])?;
    lock.unlock()
}
