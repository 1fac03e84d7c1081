//! Timing a test's steps, and checking its data.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use portcullis::{Job, Rank};

use crate::options::Options;

/// How long a test runs, unless it is told how many steps to take.
const DURATION: Duration = Duration::from_millis(500);

/// Reading the clock takes tens of nanoseconds, so steps are timed in batches at least this long.
const SHORTEST_BATCH: Duration = Duration::from_micros(10);

/// A window of a stream has this many operations, or as many as fill `WINDOW_BYTES`.
const WINDOW: usize = 64;
const WINDOW_BYTES: usize = 4 << 20;

/// One test at one size.
pub struct Run<'a> {
    pub job: &'a Job,
    pub size: usize,
    pub depth: usize,
    pub iterations: Option<u64>,
    /// What the test reports besides its times.
    pub figures: RefCell<BTreeMap<&'static str, u64>>,
    /// What a collective's bus bandwidth counts in each step.
    pub bus_bytes: Cell<Option<f64>>,
}

/// Microseconds for one operation, in each batch, in the order in which they ran.
pub struct Samples {
    pub micros: Vec<f64>,
    pub iterations: u64,
}

impl<'a> Run<'a> {
    pub fn new(job: &'a Job, options: &Options, size: usize) -> Self {
        Self {
            job,
            size,
            depth: options.depth,
            iterations: options.iterations,
            figures: RefCell::default(),
            bus_bytes: Cell::default(),
        }
    }

    /// Adds a figure to the report.
    pub fn note(&self, name: &'static str, value: u64) {
        self.figures.borrow_mut().insert(name, value);
    }

    /// Whether this is rank 0, whose times are reported.
    pub fn leads(&self) -> bool {
        self.job.rank() == Rank(0)
    }

    /// The other rank of two.
    pub fn peer(&self) -> Rank {
        Rank(u32::from(self.leads()))
    }

    /// How many operations of a stream are in flight together.
    pub fn window(&self) -> usize {
        (WINDOW_BYTES / self.size.max(1)).clamp(2, WINDOW)
    }

    /// Warms up, and then times `step`, which stands for `operations` operations. Every rank takes
    /// the same number of steps, and may be held between any two.
    pub fn time(&self, operations: usize, mut step: impl FnMut() -> Result<()>) -> Result<Samples> {
        let mut repeat = |count: u64| {
            let start = Instant::now();
            (0..count).try_for_each(|_| step()).map(|()| start.elapsed())
        };
        self.job.barrier()?;
        repeat(2)?;
        let iterations = match self.iterations {
            Some(given) => given,
            None => {
                let mut trial = 2;
                while self.agree((repeat(trial)? < DURATION / 50).into())? == 1 {
                    trial *= 2;
                }
                self.agree(((DURATION.div_duration_f64(repeat(trial)?) * trial as f64) as u64).max(5))?
            }
        };
        let warm_up = iterations.div_ceil(10);
        let one_step = repeat(warm_up)?.as_secs_f64() / warm_up as f64;
        let batch = ((SHORTEST_BATCH.as_secs_f64() / one_step).ceil() as u64).clamp(1, iterations);
        let mut micros = Vec::with_capacity(iterations.div_ceil(batch) as usize);
        let (mut left, mut before) = (iterations, Instant::now());
        while left > 0 {
            let count = left.min(batch);
            (0..count).try_for_each(|_| step())?;
            let now = Instant::now();
            micros.push((now - before).as_secs_f64() * 1e6 / (count as f64 * operations as f64));
            (left, before) = (left - count, now);
        }
        Ok(Samples { micros, iterations })
    }

    /// Rank 0's `value`, on every rank.
    fn agree(&self, value: u64) -> Result<u64> {
        let mut word = [value];
        self.job.world().broadcast(Rank(0), &mut word)?;
        Ok(word[0])
    }
}

/// The bytes that `rank` sends.
pub fn pattern(rank: Rank, length: usize) -> Vec<u8> {
    (0..length)
        .map(|index| (index ^ index >> 8 ^ index >> 16) as u8 ^ (rank.0 as u8).wrapping_add(0x5b))
        .collect()
}

/// Checks that `received` is what `rank` sends.
pub fn verify(received: &[u8], rank: Rank) -> Result<()> {
    let wrong = received.iter().zip(pattern(rank, received.len())).position(|(&got, sent)| got != sent);
    ensure!(wrong.is_none(), "the data from rank {rank} is wrong at byte {}", wrong.unwrap_or_default());
    Ok(())
}
