//! Every kind of operation, with its data checked. Each rank acts on the next in a ring, and is
//! acted on by the one before.

use anyhow::{Context, ensure};
use portcullis::message::{Messenger, Tag};
use portcullis::portals::{
    Action, Datatype, EntryOptions, Fetch, Interface, MatchEntry, Operation, Portal, PortalOptions,
};
use portcullis::window::{Assertions, LockKind, Window};
use portcullis::{Buffer, Job, Rank};

use super::Examiner;
use super::findings::Finding;
use super::origin::{Clock, Origin, pattern, verify};
use super::plan::{Neighbours, Plan};

type Outcome = anyhow::Result<()>;
type Step = fn(&Rig<'_>) -> Outcome;

/// Their names are in the JSON.
pub const STEPS: [(&str, Step); 13] = [
    ("barrier", |rig| rig.barrier()),
    ("put", put),
    ("get", get),
    ("atomic", atomic),
    ("trigger", trigger),
    ("message", message),
    ("broadcast", broadcast),
    ("allreduce", allreduce),
    ("allgather", allgather),
    ("fence", fence),
    ("post", post),
    ("lock", lock),
    ("rails", super::rails::try_each),
];

/// One length for each protocol: inline, one frame, several, and read by the target.
const LENGTHS: [usize; 4] = [8, 1000, 12_000, 70_000];
const LONGEST: usize = LENGTHS[3];

const NONE: Assertions = Assertions::empty();

pub struct Rig<'a> {
    pub job: &'a Job,
    pub clock: &'a Clock,
    pub plan: &'a Plan,
    pub is_first_ring: bool,
    ring: Neighbours,
    interface: &'a Interface,
    /// A new one for each step and ring.
    portal: Portal,
}

/// Runs the steps until one fails.
pub fn run(&Examiner { job, interface, plan, clock, tell }: &Examiner<'_>) -> Outcome {
    // The ranks that measure links come last.
    job.world().start_barrier()?.wait_timeout(clock.limit)?;
    let rings = plan.rings(job.rank());
    for (_, step) in STEPS {
        for (index, &ring) in rings.iter().enumerate() {
            let portal = interface.open_portal(None, None, PortalOptions::empty())?;
            let rig = Rig { job, clock, plan, is_first_ring: index == 0, ring, interface, portal };
            step(&rig).and_then(|()| rig.barrier())?;
        }
        tell(Finding::Passed);
    }
    Ok(())
}

impl Rig<'_> {
    pub fn barrier(&self) -> Outcome {
        Ok(self.job.world().start_barrier()?.wait_timeout(self.clock.timeout)?)
    }

    fn own(&self, length: usize) -> Vec<u8> {
        pattern(self.job.rank(), length)
    }

    /// Appends an entry for each buffer, with its index for match bits, and waits until all ranks have.
    fn expose(&self, buffers: &[Buffer]) -> anyhow::Result<Origin<'_>> {
        for (bits, buffer) in (0..).zip(buffers) {
            self.interface
                .append(self.portal, MatchEntry::new(buffer).matching(bits, 0).with(EntryOptions::GET))?;
        }
        self.barrier()?;
        Origin::new(self.interface, self.ring.next, self.portal, self.clock)
    }

    fn verify_incoming(&self, what: &str, bytes: &[u8]) -> Outcome {
        verify(&format!("{what} from rank {}", self.ring.previous), bytes, self.ring.previous)
    }

    fn verify_fetched(&self, what: &str, bytes: &[u8]) -> Outcome {
        verify(&format!("{what} from rank {}", self.ring.next), bytes, self.ring.next)
    }
}

fn for_each_length(make: impl Fn(usize) -> portcullis::Result<Buffer>) -> portcullis::Result<Vec<Buffer>> {
    LENGTHS.into_iter().map(make).collect()
}

fn put(rig: &Rig<'_>) -> Outcome {
    let inboxes = for_each_length(Buffer::zeroed)?;
    let origin = rig.expose(&inboxes)?;
    for (bits, length) in (0..).zip(LENGTHS) {
        rig.interface.put(&origin.transfer(&Buffer::from_slice(&rig.own(length))?, bits)?)?;
        origin.finish()?;
    }
    rig.barrier()?;
    inboxes.iter().try_for_each(|inbox| rig.verify_incoming("a put", &inbox.to_vec()))
}

fn get(rig: &Rig<'_>) -> Outcome {
    let origin = rig.expose(&for_each_length(|length| Buffer::from_slice(&rig.own(length)))?)?;
    for (bits, inbox) in (0..).zip(for_each_length(Buffer::zeroed)?) {
        rig.interface.get(&origin.transfer(&inbox, bits)?)?;
        origin.finish()?;
        rig.verify_fetched("a get", &inbox.to_vec())?;
    }
    Ok(())
}

fn atomic(rig: &Rig<'_>) -> Outcome {
    let (word, old) = (Buffer::from_slice(&[100_u64])?, Buffer::zeroed(8)?);
    let origin = rig.expose(std::slice::from_ref(&word))?;
    let (seven, into) = (origin.transfer(&Buffer::from_slice(&[7_u64])?, 0)?, origin.bind(&old)?);
    rig.interface.atomic(&seven, Operation::Sum, Datatype::U64)?;
    origin.finish()?;
    let fetch = |operation| Fetch::new(operation, Datatype::U64, into, 0);
    for (fetch, expected) in
        [(fetch(Operation::Sum), 107), (fetch(Operation::CompareSwap).operand(114_u64), 114)]
    {
        rig.interface.fetch(&seven, &fetch)?;
        origin.finish()?;
        expect("an atomic's old value", old.get(0)?, expected)?;
    }
    rig.barrier()?;
    expect("the word that atomics changed", word.get(0)?, 7)
}

fn expect(what: &str, found: u64, expected: u64) -> Outcome {
    ensure!(found == expected, "{what} is {found}, and should be {expected}");
    Ok(())
}

/// The arrival of one put starts another.
fn trigger(rig: &Rig<'_>) -> Outcome {
    let (inbox, arrived) = (Buffer::zeroed(LENGTHS[1])?, rig.interface.create_counter()?);
    let spark = MatchEntry::new(&Buffer::empty()).matching(1, 0).counting(arrived);
    rig.interface.append(rig.portal, spark.with(EntryOptions::COUNT_OPERATIONS))?;
    let origin = rig.expose(std::slice::from_ref(&inbox))?;
    let put = origin.transfer(&Buffer::from_slice(&rig.own(inbox.len()))?, 0)?;
    rig.interface.trigger(arrived, 1, Action::Put(put))?;
    rig.barrier()?;
    rig.interface.put(&origin.transfer(&Buffer::empty(), 1)?)?;
    origin.finish().and_then(|()| origin.finish())?;
    rig.barrier()?;
    rig.verify_incoming("a triggered put", &inbox.to_vec())
}

/// Each length goes once to a receive that is posted, and once ahead of its receive.
fn message(rig: &Rig<'_>) -> Outcome {
    let (messenger, timeout) = (Messenger::new(rig.job)?, rig.clock.timeout);
    let (Neighbours { previous, next }, [awaited, unexpected]) = (rig.ring, [Tag(1), Tag(2)]);
    for length in LENGTHS {
        let posted = messenger.start_receive(vec![0_u8; length], previous, awaited)?;
        let mut sends = [
            messenger.start_send_synchronous(rig.own(length), next, awaited)?,
            messenger.start_send(rig.own(length), next, unexpected)?,
        ];
        let probed = messenger.probe(previous, unexpected, timeout)?;
        expect("a probed message's length", probed.length as u64, length as u64)?;
        for mut receive in [posted, messenger.start_receive(vec![0_u8; length], previous, unexpected)?] {
            receive.wait_timeout(timeout)?;
            rig.verify_incoming("a message", &receive.wait()?.1)?;
        }
        portcullis::message::wait_all(&mut sends, timeout)?;
    }
    Ok(())
}

fn broadcast(rig: &Rig<'_>) -> Outcome {
    let root = Rank(rig.job.size() - 1);
    for length in [LENGTHS[0], LONGEST] {
        let buffer = Buffer::from_slice(&rig.own(length))?;
        let copy = rig.job.world().start_broadcast(root, buffer)?.wait_timeout(rig.clock.timeout)?;
        verify("a broadcast", &copy.to_vec(), root)?;
    }
    Ok(())
}

fn allreduce(rig: &Rig<'_>) -> Outcome {
    let (rank, size) = (u64::from(rig.job.rank().0), u64::from(rig.job.size()));
    for count in [1, LONGEST as u64 / 8] {
        let terms = Buffer::from_slice(&(0..count).map(|index| rank + index).collect::<Vec<_>>())?;
        let sums = rig
            .job
            .world()
            .start_allreduce(Operation::Sum, Datatype::U64, terms)?
            .wait_timeout(rig.clock.timeout)?;
        for (index, sum) in (0..).zip(sums.to_vec()) {
            expect("a sum", sum, size * (size - 1) / 2 + size * index)?;
        }
    }
    Ok(())
}

fn allgather(rig: &Rig<'_>) -> Outcome {
    let all = rig.job.world().start_allgather(&rig.own(8))?.wait_timeout(rig.clock.timeout)?;
    ensure!(
        all.into_iter().eq((0..rig.job.size()).map(|rank| pattern(Rank(rank), 8))),
        "an allgather is wrong"
    );
    Ok(())
}

fn window(rig: &Rig<'_>, length: usize) -> anyhow::Result<Window> {
    Window::allocate(&rig.job.world(), length).context("cannot make a window")
}

fn fence(rig: &Rig<'_>) -> Outcome {
    let window = window(rig, 2 * LONGEST)?;
    window.memory().write(LONGEST, &rig.own(LONGEST))?;
    let (epoch, mut read) = (window.fence(NONE)?, vec![0_u8; LONGEST]);
    epoch.put(rig.ring.next, 0, &rig.own(LONGEST))?;
    epoch.get(rig.ring.next, LONGEST, &mut read)?;
    epoch.close()?;
    rig.verify_fetched("a window's get", &read)?;
    rig.verify_incoming("a window's put", &window.memory().to_vec()[..LONGEST])?;
    Ok(window.free()?)
}

fn post(rig: &Rig<'_>) -> Outcome {
    let window = window(rig, LENGTHS[1])?;
    let (exposure, access) =
        (window.post(&[rig.ring.previous], NONE)?, window.start(&[rig.ring.next], NONE)?);
    access.put(rig.ring.next, 0, &rig.own(LENGTHS[1]))?;
    access.complete().and_then(|()| exposure.wait())?;
    rig.verify_incoming("a put between start and complete", &window.memory().to_vec())?;
    Ok(window.free()?)
}

/// Both neighbours change each rank's words: one by a plain read and write, and two by atomics.
fn lock(rig: &Rig<'_>) -> Outcome {
    let window = window(rig, 24)?;
    for target in [rig.ring.next, rig.ring.previous] {
        let (lock, mut visits) = (window.lock(target, LockKind::Exclusive, NONE)?, [0_u64]);
        lock.get(target, 0, &mut visits)?;
        lock.put(target, 0, &[visits[0] + 1])?;
        expect("a window's fetch-add", lock.fetch_and_op(target, 8, Operation::Sum, 1_u64)?, visits[0])?;
        expect(
            "a window's compare-swap",
            lock.compare_and_swap(target, 16, visits[0], visits[0] + 1)?,
            visits[0],
        )?;
        lock.unlock()?;
    }
    rig.barrier()?;
    window
        .memory()
        .to_vec()
        .into_iter()
        .try_for_each(|word| expect("a word changed under a lock", word, 2))?;
    Ok(window.free()?)
}
