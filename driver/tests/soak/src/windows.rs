//! A window on a random group, taken through fences, posts and locks with no barrier between them.
//!
//! ```text
//! | shelf | ledger | area of step 0 | area of step 1 | ...      area: | sums | a slot for each origin |
//! ```
//!
//! The shelf is only read. The ledger is rewritten under exclusive locks, and read under any. What a
//! rank sees is judged after a last barrier, since a rank that fails drops its epoch half done.

use anyhow::{Result, ensure};
use portcullis::portals::Operation;
use portcullis::window::{Assertions, Epoch, LockKind, Window};
use portcullis::{Buffer, Rank};

use crate::data;
use crate::member::Member;

const NONE: Assertions = Assertions::empty();

/// An integer that the adapter sums, and a float that it cannot.
const SUMS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Step {
    Fence,
    Post,
    LockAll,
    Lock,
}

struct Holder<'a, 'job> {
    member: &'a Member<'job>,
    window: &'a Window,
    rank: Rank,
    ranks: Vec<Rank>,
    /// The length of the shelf, of the ledger and of each slot.
    slot: usize,
    /// What was seen, what it should be, and where.
    sightings: Vec<(Buffer, Vec<u8>, String)>,
}

pub fn use_one(member: &Member) -> Result<()> {
    let mut random = member.random("window");
    let ranks = member.plan.some_ranks(&mut random);
    if !ranks.contains(&member.rank) {
        return Ok(());
    }
    let (group, slot) =
        (member.job.group(&ranks)?, data::length(&mut random, 70_000).next_multiple_of(8) + 8);
    let kinds = [Step::Fence, Step::Post, Step::LockAll, Step::Lock];
    let steps: Vec<_> = (0..random.usize(1..5)).map(|_| kinds[random.usize(..4)]).collect();
    let length = 2 * slot + steps.len() * (SUMS + ranks.len() * slot);
    let is_given = random.bool() && member.random(("given", member.rank)).bool();
    let window = if is_given {
        Window::over(&group, &Buffer::zeroed(length)?)
    } else {
        Window::allocate(&group, length)
    }?;
    let (rank, ranks) = (group.rank(), (0..group.size()).map(Rank).collect());
    let mut holder = Holder { member, window: &window, rank, ranks, slot, sightings: Vec::new() };
    window.memory().write(0, &[holder.shelf(rank), holder.ledger(0)].concat())?;
    group.barrier()?;
    steps.iter().enumerate().try_for_each(|(number, &step)| holder.take(number, step))?;
    group.barrier()?;
    holder.judge(&steps)?;
    if random.bool() { Ok(window.free()?) } else { Ok(()) }
}

impl Holder<'_, '_> {
    fn take(&mut self, number: usize, step: Step) -> Result<()> {
        let (window, targets) = (self.window, self.targets(number, self.rank));
        match step {
            Step::Fence => {
                let epoch = window.fence(NONE)?;
                targets.iter().try_for_each(|&target| self.access(&epoch, number, target))?;
                epoch.close()?;
                self.look_at_area(number)
            }
            Step::Post => {
                let exposure = window.post(&self.origins(number), NONE)?;
                let epoch = window.start(&targets, NONE)?;
                targets.iter().try_for_each(|&target| self.access(&epoch, number, target))?;
                epoch.complete()?;
                exposure.wait()?;
                self.look_at_area(number)
            }
            Step::LockAll => {
                let epoch = window.lock_all(NONE)?;
                for target in targets {
                    self.access(&epoch, number, target)?;
                    self.read_ledger(&epoch, target)?;
                    epoch.flush(target)?;
                    let (offset, bytes) = self.deposit(number, self.rank, target);
                    self.read(&epoch, (target, offset), bytes)?;
                }
                Ok(epoch.unlock()?)
            }
            Step::Lock => targets.into_iter().try_for_each(|target| {
                let is_exclusive = self.writes_ledger(number, self.rank);
                let epoch = window.lock(
                    target,
                    if is_exclusive { LockKind::Exclusive } else { LockKind::Shared },
                    NONE,
                )?;
                let entries = self.read_ledger(&epoch, target)?;
                self.access(&epoch, number, target)?;
                if is_exclusive {
                    epoch.put(target, self.slot, &self.ledger(entries + 1))?;
                }
                Ok(epoch.unlock()?)
            }),
        }
    }

    /// Writes this rank's slot, adds to the sums, and reads some of the shelf.
    fn access(&mut self, epoch: &Epoch, number: usize, target: Rank) -> Result<()> {
        let mut random = self.member.random(("access", number, self.rank, target));
        let ((offset, bytes), area) = (self.deposit(number, self.rank, target), self.area(number));
        match random.bool() {
            true => epoch.put(target, offset, &bytes)?,
            false => epoch.put_from(target, offset, &data::buffer(&mut random, &bytes)?)?,
        }
        let one = 1_u64 << (8 * self.rank.0);
        epoch.accumulate(target, area, Operation::Sum, &[one])?;
        epoch.accumulate(target, area + 8, Operation::Sum, &[f64::from(1 << (2 * self.rank.0))])?;
        self.member.step()?;
        let start = random.usize(..self.slot);
        self.read(epoch, (target, start), self.shelf(target)[start..].to_vec())?;
        let ours = epoch.fetch_and_op(target, area, Operation::Sum, one)? / one % 256;
        ensure!(ours == 1, "a fetch that followed one accumulate saw {ours}");
        Ok(())
    }

    fn read(&mut self, epoch: &Epoch, (target, offset): (Rank, usize), expected: Vec<u8>) -> Result<()> {
        let buffer = Buffer::zeroed(expected.len())?;
        epoch.get_into(target, offset, &buffer)?;
        self.sightings.push((buffer, expected, format!("a get at {offset} of member {target}")));
        Ok(())
    }

    /// How often it has been rewritten, which also says what else it must hold.
    fn read_ledger(&mut self, epoch: &Epoch, target: Rank) -> Result<u64> {
        let mut bytes = vec![0_u8; self.slot];
        epoch.get(target, self.slot, &mut bytes)?;
        let entries = u64::from_ne_bytes(bytes[..8].try_into()?);
        self.sightings.push((
            Buffer::from_slice(&bytes)?,
            self.ledger(entries),
            format!("member {target}'s ledger"),
        ));
        Ok(entries)
    }

    fn look_at_area(&mut self, number: usize) -> Result<()> {
        let (area, origins) = (self.area(number), self.origins(number));
        let mut expected = vec![0; self.area(number + 1) - area];
        for (offset, bytes) in origins.iter().map(|&origin| self.deposit(number, origin, self.rank)) {
            expected[offset - area..][..bytes.len()].copy_from_slice(&bytes);
        }
        let integer: u64 = origins.iter().map(|origin| 2 << (8 * origin.0)).sum();
        let float = f64::from(origins.iter().map(|origin| 1 << (2 * origin.0)).sum::<u32>());
        expected[..SUMS].copy_from_slice(&[integer.to_ne_bytes(), float.to_ne_bytes()].concat());
        let found = self.window.memory().slice(area, expected.len())?.to_vec::<u8>();
        self.sightings.push((Buffer::from_slice(&found)?, expected, format!("the area of step {number}")));
        Ok(())
    }

    fn judge(mut self, steps: &[Step]) -> Result<()> {
        (0..steps.len()).try_for_each(|number| self.look_at_area(number))?;
        let writers =
            |number| self.origins(number).iter().filter(|&&it| self.writes_ledger(number, it)).count();
        let entries: usize =
            (0..steps.len()).filter(|&number| steps[number] == Step::Lock).map(writers).sum();
        let ledger = self.window.memory().slice(self.slot, self.slot)?;
        self.sightings.push((ledger, self.ledger(entries as u64), "the ledger at the end".into()));
        let compare = |(found, expected, place): &(Buffer, Vec<u8>, String)| {
            data::compare(&found.to_vec(), expected, (place, steps))
        };
        self.sightings.iter().try_for_each(compare)
    }

    fn targets(&self, number: usize, origin: Rank) -> Vec<Rank> {
        let mut random = self.member.random(("targets", number, origin));
        self.ranks.iter().copied().filter(|_| random.bool()).collect()
    }

    fn origins(&self, number: usize) -> Vec<Rank> {
        self.ranks
            .iter()
            .copied()
            .filter(|&origin| self.targets(number, origin).contains(&self.rank))
            .collect()
    }

    fn writes_ledger(&self, number: usize, origin: Rank) -> bool {
        self.member.random(("exclusive", number, origin)).u8(..3) > 0
    }

    fn area(&self, number: usize) -> usize {
        2 * self.slot + number * (SUMS + self.ranks.len() * self.slot)
    }

    /// Where `origin` puts what, within its slot.
    fn deposit(&self, number: usize, origin: Rank, target: Rank) -> (usize, Vec<u8>) {
        let mut random = self.member.random(("deposit", number, origin, target));
        let margin = random.usize(..8);
        let offset = self.area(number) + SUMS + origin.0 as usize * self.slot + margin;
        (offset, data::bytes(random.u64(..), self.slot - margin - random.usize(..2)))
    }

    fn shelf(&self, owner: Rank) -> Vec<u8> {
        data::bytes(self.member.random(("shelf", owner)).u64(..), self.slot)
    }

    fn ledger(&self, entries: u64) -> Vec<u8> {
        [&entries.to_ne_bytes()[..], &data::bytes(entries, self.slot - 8)].concat()
    }
}
