//! What the machine itself allows.

use std::hint::black_box;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

use anyhow::Result;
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
    bounce_for(500_000)
}

fn bounce_for(trips: u64) -> f64 {
    let flags = [Flag::default(), Flag::default()];
    let play = |side: usize| {
        bind(side);
        let start = Instant::now();
        for trip in 1..=trips {
            while flags[side].0.load(Acquire) < trip - 1 + side as u64 {}
            flags[1 - side].0.store(trip, Release);
        }
        start.elapsed().as_secs_f64() * 1e6 / (2 * trips) as f64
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

/// Tells when the two cores are as near to each other as they usually get. A virtual machine's move about
/// on their host, which changes every latency severalfold from one second to the next.
pub struct Gauge {
    readings: Vec<f64>,
}

impl Gauge {
    /// How often a program runs at most, and how often the gauge is read before each run.
    const RUNS: usize = 3;
    const LOOKS: usize = 100;

    pub fn new() -> Self {
        let mut gauge = Self { readings: Vec::new() };
        (0..Self::LOOKS).for_each(|_| _ = gauge.is_steady());
        gauge
    }

    fn is_steady(&mut self) -> bool {
        std::thread::sleep(Duration::from_millis(5));
        let reading = bounce_for(10_000);
        self.readings.insert(self.readings.partition_point(|&it| it < reading), reading);
        (0.7..1.4).contains(&(reading / self.readings[self.readings.len() / 10]))
    }

    /// The figure of the first run with the cores near before and after it, or else of the last. Which run
    /// is kept never depends on its figure.
    pub fn steadily(&mut self, mut run: impl FnMut() -> Result<f64>) -> Result<f64> {
        for _ in 1..Self::RUNS {
            let was_steady = (0..Self::LOOKS).any(|_| self.is_steady());
            let figure = run()?;
            if !was_steady || self.is_steady() {
                return Ok(figure);
            }
        }
        run()
    }
}
