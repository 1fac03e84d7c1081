//! Every header that a peer sends, through the worker's own receive path.
//!
//! A simulated job uses each layer once, and the input says which bytes of which packets are changed
//! on their way. So a damaged header meets the state that a sound one would. The job may then fail, or
//! wait for what never comes, but no rank may panic, spin, or take memory that it was merely told to.

use std::time::Duration;

use portcullis::message::{ANY_SOURCE, ANY_TAG, Messenger, Options, Tag, wait_all};
use portcullis::portals::{
    Ack, Datatype, EntryOptions, Fetch, MatchEntry, MemoryDescriptor, Operation, PortalOptions, Transfer,
};
use portcullis::sim::{Cause, Pose, Process, Rule, World};
use portcullis::window::{Assertions, LockKind, Window};
use portcullis::{Buffer, Job, Rank, Result, Settings};

const RANKS: u32 = 3;

/// More than a rank sends.
const PACKETS: u8 = 160;

/// What a packet has ahead of its first header.
const PREFIX: usize = 4;

pub fn damage_a_job(input: &[u8]) {
    damage(input, &[portals, messages, collectives, windows]);
}

/// The input is a seed, and then four bytes for each change: whose and how, the packet, the place and the value.
pub fn damage(input: &[u8], layers: &[fn(&Job) -> Result<()>]) {
    let (&seed, changes) = input.split_first().unwrap_or((&0, &[]));
    // Without the adapter's atomics, windows send messages too.
    let pose = Pose::named(["roce", "no-atomics"][usize::from(seed % 2)]).expect("it is in the catalogue");
    let mut world = World::new(RANKS, u64::from(seed % 4)).with_pose(pose);
    world.time_limit = Duration::from_secs(1);
    let outcome = world.run(|process| {
        let job = join(process, changes.as_chunks::<4>().0)?;
        // A layer that fails leaves the others to be tried.
        let failures: Vec<_> =
            layers.iter().filter_map(|layer| layer(&job).and(job.barrier()).err()).collect();
        failures.into_iter().next().map_or(Ok(()), Err)
    });
    let is_damaged = changes.len() >= 4;
    match outcome {
        Ok(outcome) => {
            outcome.ranks.into_iter().filter(|_| !is_damaged).for_each(|rank| rank.value.unwrap().unwrap())
        }
        Err(failure) => assert!(is_damaged && is_to_be_expected(&failure.cause), "{failure}"),
    }
}

/// Only an adapter can tell a false key, address or credit from a true one.
fn is_to_be_expected(cause: &Cause) -> bool {
    match cause {
        Cause::Violation(_, broken) => {
            matches!(broken.rule, Rule::UnregisteredMemory | Rule::AtomicAlignment | Rule::ReceiverNotReady)
        }
        _ => matches!(cause, Cause::Deadlock(_) | Cause::TimeLimit(_)),
    }
}

fn join(process: &Process, changes: &[[u8; 4]]) -> Result<Job> {
    for &[how, packet, place, value] in
        changes.iter().filter(|[how, ..]| u32::from(how / 4) % RANKS == process.rank())
    {
        let word = |word: u64| (PREFIX + usize::from(place % 16) * 8, word.to_ne_bytes().to_vec());
        let (offset, bytes) = match how % 4 {
            0 => word(u64::from(value).wrapping_sub(128)),
            1 => word(1 << (value % 64)),
            2 => (usize::from(place % 20), vec![value % 12]),
            _ => (usize::from(place % 128), vec![value]),
        };
        process.damage_packet((packet % PACKETS).into(), offset, bytes);
    }
    Job::join_with(&Settings::default())
}

pub fn next(job: &Job) -> Rank {
    Rank((job.rank().0 + 1) % RANKS)
}

fn portals(job: &Job) -> Result<()> {
    let (interface, memory) = (job.interface()?, Buffer::zeroed(20_000)?);
    let (events, done) = (interface.create_event_queue(64)?, interface.create_counter()?);
    let portal = interface.open_portal(None, Some(events), PortalOptions::FLOW_CONTROL)?;
    interface.append(portal, MatchEntry::new(&memory).with(EntryOptions::GET))?;
    interface.append(portal, MatchEntry::new(&memory).matching(0, !0).overflow().managed(64))?;
    let descriptor = interface.bind(MemoryDescriptor::new(&memory).counting(done))?;
    let transfer = |length| Transfer::new(descriptor, length, next(job), portal).ack(Ack::Full);
    job.barrier()?;
    for length in [8, 9000, 20_000] {
        interface.put(&transfer(length))?;
        interface.get(&transfer(length))?;
    }
    interface.put(&transfer(100).matching(1))?;
    interface.atomic(&transfer(9000), Operation::Sum, Datatype::F64)?;
    interface.fetch(&transfer(8), &Fetch::new(Operation::CompareSwap, Datatype::U64, descriptor, 8))?;
    interface.wait_counter(done, 9, None)?;
    job.barrier()?;
    interface.append(portal, MatchEntry::new(&memory).matching(0, !0)).map(drop)
}

/// There is so little room that a recovery follows.
fn messages(job: &Job) -> Result<()> {
    let mut options = Options::new(job.node().settings());
    (options.overflow_size, options.fragment_size, options.shares) = (1024, 4096, false);
    let messenger = Messenger::with_options(job, options)?;
    let lengths = [8, 9000, 0, 100, 100, 100];
    let start = |length| messenger.start_send(vec![1_u8; length], next(job), Tag(1));
    let mut sends = lengths.into_iter().map(start).collect::<Result<Vec<_>>>()?;
    sends.push(messenger.start_send_synchronous(vec![2], next(job), Tag(2))?);
    job.barrier()?;
    messenger.receive_vec::<u8>(ANY_SOURCE, ANY_TAG)?;
    lengths.iter().try_for_each(|_| messenger.receive(&mut [0_u8; 9000], ANY_SOURCE, ANY_TAG).map(drop))?;
    wait_all(&mut sends, None)?;
    job.barrier()?;
    messenger.start_send_synchronous(vec![3_u8], next(job), Tag(3))?.cancel().map(drop)
}

fn collectives(job: &Job) -> Result<()> {
    let world = job.world();
    world.allreduce(Operation::Sum, &mut [1_u64])?;
    world.allreduce(Operation::Sum, &mut [1_u64; 600])?;
    world.broadcast(Rank(1), &mut [1_u8; 3000])?;
    world.alltoall_uneven(&[1_u8; 3], &[1; 3], &mut [0; 3], &[1; 3])?;
    world.allgather(&[1, 2, 3][job.rank().0 as usize..])?;
    if job.rank() == Rank(1) {
        job.start_tagged_broadcast(7, &[9; 5000])?.wait()?;
    }
    job.start_receive_broadcast(7).wait().map(drop)
}

fn windows(job: &Job) -> Result<()> {
    let (window, none) = (Window::over(&job.world(), &Buffer::zeroed(64)?)?, Assertions::empty());
    let fence = window.fence(none)?;
    fence.accumulate(next(job), 0, Operation::Sum, &[1.0_f64])?;
    fence.close()?;
    let lock = window.lock(Rank(0), LockKind::Exclusive, none)?;
    lock.put(Rank(0), 8, &[1_u64])?;
    lock.unlock()?;
    window.free()
}
