//! A key-value store on a window: `portcullis run -n 4 store`. It has no server. A key's hash picks
//! a rank and a bucket there, which clients lock, read and write with no help from that rank.

use std::error::Error;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::Duration;

use portcullis::window::{Assertions, Lock, LockKind, Window};
use portcullis::{Group, Job, Rank};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const BUCKETS_PER_RANK: u64 = 256;
const SLOTS_PER_BUCKET: usize = 8;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Plain data, so it can be copied to and from a window. All zeros is an empty slot.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Slot {
    key: [u8; 24],
    value: u64,
}

struct Store(Window);

/// A bucket whose rank is locked, and where it lies.
struct Bucket<'a> {
    lock: Lock<'a>,
    owner: Rank,
    offset: usize,
    slots: [Slot; SLOTS_PER_BUCKET],
}

fn padded(text: &str) -> Result<[u8; 24]> {
    let mut key = [0; 24];
    let start = key.get_mut(..text.len()).filter(|_| !text.is_empty() && !text.contains('\0'));
    start.ok_or("a key has 1 to 24 bytes, and none of them is zero")?.copy_from_slice(text.as_bytes());
    Ok(key)
}

impl Store {
    fn new(group: &Group) -> Result<Self> {
        let length = BUCKETS_PER_RANK as usize * size_of::<[Slot; SLOTS_PER_BUCKET]>();
        let mut window = Window::allocate(group, length)?;
        // A client that is stuck with a lock then fails the others, and does not hang them.
        window.set_timeout(Duration::from_secs(60))?;
        Ok(Self(window))
    }

    fn open(&self, key: &[u8; 24], kind: LockKind) -> Result<Bucket<'_>> {
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(key);
        let owner = Rank((hash / BUCKETS_PER_RANK % u64::from(self.0.group().size())) as u32);
        let mut slots = [Slot::default(); SLOTS_PER_BUCKET];
        let offset = (hash % BUCKETS_PER_RANK) as usize * size_of_val(&slots);
        let lock = self.0.lock(owner, kind, Assertions::empty())?;
        lock.get(owner, offset, &mut slots)?;
        Ok(Bucket { lock, owner, offset, slots })
    }

    fn get(&self, key: &str) -> Result<Option<u64>> {
        let key = padded(key)?;
        let Bucket { lock, slots, .. } = self.open(&key, LockKind::Shared)?;
        lock.unlock()?;
        Ok(slots.iter().find(|slot| slot.key == key).map(|slot| slot.value))
    }

    /// Replaces a key's value, which is at first 0. No other client comes between the read and the write.
    fn update(&self, key: &str, change: impl FnOnce(u64) -> u64) -> Result<()> {
        let key = padded(key)?;
        let Bucket { lock, owner, offset, slots } = self.open(&key, LockKind::Exclusive)?;
        // Slots fill in order and are never emptied, so a key stands before the first empty one.
        let index = slots.iter().position(|slot| slot.key == key || slot.key == [0; 24]);
        let index = index.ok_or("the key's bucket is full")?;
        let slot = Slot { key, value: change(slots[index].value) };
        lock.put(owner, offset + index * size_of::<Slot>(), &[slot])?;
        Ok(lock.unlock()?)
    }
}

fn main() -> Result<()> {
    const KEYS_PER_RANK: u64 = 25;
    let job = Job::join()?;
    let (store, rank) = (Store::new(&job.world())?, job.rank());
    for number in 0..KEYS_PER_RANK {
        store.update(&format!("square {rank}/{number}"), |_| number * number)?;
        store.update("total", |total| total + 1)?;
    }
    job.barrier()?;

    let next = (rank.0 + 1) % job.size();
    for number in 0..KEYS_PER_RANK {
        assert_eq!(store.get(&format!("square {next}/{number}"))?, Some(number * number));
    }
    assert_eq!(store.get("absent")?, None);
    let total = store.get("total")?.unwrap_or_default();
    println!("rank {rank} found the keys of rank {next}, and a total of {total}");
    Ok(store.0.free()?)
}
