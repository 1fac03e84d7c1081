//! What a seed decides about its job as a whole.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};

use fastrand::Rng;
use portcullis::message::Options;
use portcullis::sim::Pose;
use portcullis::{ProgressMode, Rank, Settings};

/// Each rank owns one byte of the words that all update at once.
pub const MOST_RANKS: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Leg {
    /// The simulator
    Sim,
    /// Processes on shared memory
    Shm,
    /// Processes on this machine's adapter
    Verbs,
}

impl fmt::Display for Leg {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// A fault that the job does not survive.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Blow {
    Kill,
    CutOff,
    FailRequest,
    FailPosts,
}

/// The blow that is dealt, to whom, and after how many of the saboteur's steps in which round.
#[derive(Clone, Copy, Debug)]
pub struct Doom {
    pub blow: Blow,
    pub victim: Rank,
    pub round: u32,
    pub step: u32,
}

#[derive(Debug)]
pub struct Plan {
    pub leg: Leg,
    pub seed: u64,
    pub ranks: u32,
    pub rounds: u32,
    pub ranks_per_host: u32,
    pub rails: u8,
    pub adapter: &'static str,
    pub progress: ProgressMode,
    pub messages: Options,
    /// Whether a second thread of each rank deals with its messages.
    pub is_threaded: bool,
    /// Whether adapters now and then refuse to pin memory. Windows need it, so there are none.
    pub is_short_of_memlock: bool,
    /// Whether links fail for longer than the time-out, and so must be made again.
    pub has_outages: bool,
    pub has_windows: bool,
    /// The one rank that causes faults, so that two never stop each other.
    pub saboteur: Rank,
    pub doom: Option<Doom>,
}

impl Plan {
    pub fn new(leg: Leg, seed: u64) -> Self {
        let (mut random, is_simulated) = (Rng::with_seed(hash(seed)), leg == Leg::Sim);
        let (ranks, rounds) = match leg {
            Leg::Sim => (random.u32(2..=MOST_RANKS).min(random.u32(3..=MOST_RANKS)), 3),
            Leg::Shm => (random.u32(2..=6), 30),
            Leg::Verbs => (random.u32(2..=4), 6),
        };
        let blows: &[_] = match leg {
            Leg::Sim => &[Blow::Kill, Blow::Kill, Blow::CutOff, Blow::FailRequest, Blow::FailPosts],
            _ => &[Blow::Kill],
        };
        let doom = (random.u8(..3) == 0).then(|| Doom {
            blow: blows[random.usize(..blows.len())],
            victim: Rank(random.u32(..ranks)),
            round: random.u32(..rounds),
            step: random.u32(..60),
        });
        let mut messages = Options::new(&Settings::default());
        if random.u8(..4) > 0 {
            messages.overflow_size = 1 << random.u32(12..20);
            messages.fragment_size = 1 << random.u32(12..18);
            messages.send_slots = 1 << random.u32(..7);
            messages.shares = random.bool();
        }
        let is_short_of_memlock = is_simulated && random.u8(..10) == 0;
        let has_outages = is_simulated && !is_short_of_memlock && random.bool();
        Self {
            leg,
            seed,
            ranks,
            rounds,
            ranks_per_host: random.u32(1..=4),
            adapter: random.choice(Pose::catalogue()).expect("there are adapters").0,
            progress: if random.u8(..5) == 0 { ProgressMode::Manual } else { ProgressMode::Auto },
            messages,
            is_threaded: !is_simulated && doom.is_none() && random.bool(),
            rails: if is_simulated && !is_short_of_memlock { random.u8(1..=3) } else { 1 },
            is_short_of_memlock,
            has_outages,
            has_windows: !is_short_of_memlock && (!has_outages || random.u8(..3) == 0),
            saboteur: Rank(random.u32(..ranks)),
            doom,
        }
    }

    /// Random numbers that are the same on every rank that gives the same `subject`.
    pub fn random(&self, subject: impl Hash) -> Rng {
        Rng::with_seed(hash((self.seed, subject)))
    }

    pub fn everyone(&self) -> impl Iterator<Item = Rank> + use<> {
        (0..self.ranks).map(Rank)
    }

    /// Some of the ranks, in any order.
    pub fn some_ranks(&self, random: &mut Rng) -> Vec<Rank> {
        let mut ranks: Vec<_> = self.everyone().collect();
        random.shuffle(&mut ranks);
        ranks.truncate(random.usize(1..=ranks.len() + 1));
        ranks
    }

    /// Whether a rank may meet a failure in `round`. It may still be leaving the one before the blow.
    pub fn may_fail_in(&self, round: u32) -> bool {
        self.doom.is_some_and(|doom| round + 1 >= doom.round) || self.may_doubt_an_atomic()
    }

    /// Whether a link may fail under an adapter's atomic, which ends its connection.
    pub fn may_doubt_an_atomic(&self) -> bool {
        self.has_outages && self.has_windows
    }
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
