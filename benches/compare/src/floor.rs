//! What the machine itself allows.

use std::hint::black_box;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Instant;

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

#[derive(Default)]
#[repr(align(128))]
struct Flag(AtomicU64);

/// Binds this thread to the `nth` processor that it may use, if there is one.
fn bind(nth: usize) -> Option<()> {
    let (allowed, mut only) = (sched_getaffinity(Pid::from_raw(0)).ok()?, CpuSet::new());
    only.set((0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true)).nth(nth)?).ok()?;
    sched_setaffinity(Pid::from_raw(0), &only).ok()
}

/// Microseconds for a flag to get from one core to another.
pub fn bounce() -> f64 {
    const TRIPS: u64 = 500_000;
    let flags = [Flag::default(), Flag::default()];
    let play = |side: usize| {
        bind(side);
        let start = Instant::now();
        for trip in 1..=TRIPS {
            while flags[side].0.load(Acquire) < trip - 1 + side as u64 {}
            flags[1 - side].0.store(trip, Release);
        }
        start.elapsed().as_secs_f64() * 1e6 / (2 * TRIPS) as f64
    };
    std::thread::scope(|scope| {
        scope.spawn(|| play(1));
        scope.spawn(|| play(0)).join().expect("it does not panic")
    })
}

/// MB/s of one core copying 4 MiB, the bytes of a window of the bandwidth test.
pub fn memcpy() -> f64 {
    const COPIES: usize = 200;
    let (source, mut target) = (vec![1_u8; 4 << 20], vec![2_u8; 4 << 20]);
    let start = Instant::now();
    (0..COPIES).for_each(|_| black_box(&mut target).copy_from_slice(&source));
    (COPIES * source.len()) as f64 / start.elapsed().as_secs_f64() / 1e6
}
