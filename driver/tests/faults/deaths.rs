//! A rank is killed at a seeded moment of each protocol. `TEST_SEEDS=FIRST..END` chooses the seeds.
//!
//! Each survivor must get an error with the victim's rank, process, host and fate, and go on
//! working with the other survivors.

use std::cell::Cell;
use std::time::Duration;

use nix::sys::signal::{SigHandler, Signal, raise, signal};
use nix::sys::timer::Expiration;
use portcullis::message::{ANY_SOURCE, Messenger, Tag};
use portcullis::portals::{MemoryDescriptor, Transfer};
use portcullis::window::Window;
use portcullis::{Buffer, Error, ErrorKind, FabricKind, Job, Rank, Result};

use crate::crew::{Crew, assert_says, now, settings, signal_at, until, with_casualties};
use crate::protocols::{self, until_failure};
use crate::station::{Station, pattern};

const RANKS: u32 = 4;

/// More than all the packet buffers that a node may add.
const LARGE: usize = 4 << 20;

/// One run, as one rank sees it.
struct Plot<'a> {
    crew: &'a Crew,
    fabric: FabricKind,
    victim: Rank,
    /// Where in a protocol the death falls, from 0 to 1.
    moment: f64,
    death: Cell<Duration>,
}

impl Plot<'_> {
    /// How much slower than shared memory the fabric may be, for it may be emulated.
    fn slowness(&self) -> u32 {
        if self.fabric == FabricKind::Verbs { 30 } else { 1 }
    }

    fn join(&self) -> Result<Job> {
        self.crew.join(&settings(self.fabric))
    }

    fn is_victim(&self) -> bool {
        self.crew.rank == self.victim.0
    }

    /// The victim dies within so many microseconds from now, on shared memory.
    fn light(&self, micros: u64) {
        self.crew.meet();
        let due = now() + Duration::from_micros(micros).mul_f64(self.moment) * self.slowness();
        let dues = self.crew.trade(&(due.as_nanos() as u64).to_ne_bytes());
        let due = dues[self.victim.0 as usize].as_slice().try_into().unwrap();
        self.death.set(Duration::from_nanos(u64::from_ne_bytes(due)));
        if self.is_victim() {
            signal_at(Signal::SIGKILL, Expiration::OneShot(self.death.get().into()));
        }
    }

    /// Checks an error that has just come. One who had yet to connect knows the host's address alone.
    #[track_caller]
    fn check(&self, error: &Error) {
        let (text, delay) = (error.to_string(), now().saturating_sub(self.death.get()));
        let (pid, host) = (self.crew.pid(self.victim.0), nix::unistd::gethostname().unwrap());
        let name = format!("rank {} (pid {pid} on {}, ", self.victim, host.display());
        let is_unmet = ["no such process", "no process is listening"].iter().any(|it| text.contains(it));
        let is_named = text.contains(&name) || text.contains(&format!("rank {} (1", self.victim));
        assert!(is_named && (is_unmet || text.contains("its process died")), "{error:?}");
        assert_eq!(error.kind(), ErrorKind::PeerFailed, "{error}");
        assert!(delay < Duration::from_secs(2) * self.slowness().min(5), "after {delay:?}: {error}");
        eprintln!("rank {} heard after {delay:.1?}: {error}", self.crew.rank);
    }

    /// The survivors work together, and none leaves before all have heard.
    fn go_on(&self, job: &Job) -> Result<()> {
        self.crew.meet();
        let survivors = job.group(&protocols::others(self.victim, RANKS))?;
        (0..5).try_for_each(|round| protocols::collective(&survivors, round))?;
        self.crew.meet();
        Ok(())
    }

    fn expect(&self, job: &Job, round: impl FnMut(u32) -> Result<()>) -> Result<()> {
        self.check(&until_failure(round));
        self.go_on(job)
    }

    /// Survivors have the victim for their partner, and it has each of them in turn.
    fn partner(&self, round: u32) -> Rank {
        if self.is_victim() { Rank((self.victim.0 + 1 + round % (RANKS - 1)) % RANKS) } else { self.victim }
    }
}

/// Runs `story` once for each seed. The victims take turns.
fn tell(fabric: FabricKind, story: impl Fn(&Plot<'_>) -> Result<()>) {
    let chosen = std::env::var("TEST_SEEDS").ok().map(|text| {
        let (first, end) = text.split_once("..").expect("TEST_SEEDS is FIRST..END");
        first.parse().unwrap()..end.parse().unwrap()
    });
    for seed in chosen.unwrap_or(if fabric == FabricKind::Verbs { 0..2 } else { 0..8 }) {
        eprintln!("TEST_SEEDS={seed}..{}", seed + 1);
        let (victim, moment) = (Rank(seed as u32 % RANKS), fastrand::Rng::with_seed(seed).f64());
        let play = |crew: &Crew| story(&Plot { crew, fabric, victim, moment, death: Cell::default() });
        assert_eq!(with_casualties(RANKS, play), [victim.0]);
    }
}

/// All ranks trade bursts. The survivors' own lose nothing, and end in a round in which all have heard.
fn bursts(plot: &Plot<'_>, job: &Job, messenger: &Messenger, shape: (u32, usize)) -> Result<()> {
    let mut partners = protocols::others(job.rank(), RANKS);
    protocols::messages(messenger, shape, 0)?;
    plot.light(5000);
    for round in 1.. {
        let has_heard = partners.len() < RANKS as usize - 1;
        let mut have_all_heard = has_heard;
        for (partner, outcome) in partners.clone().into_iter().zip(protocols::burst(
            messenger,
            &partners,
            shape,
            (round, has_heard),
        )) {
            match outcome {
                Err(error) if partner == plot.victim => {
                    plot.check(&error);
                    partners.retain(|&other| other != partner);
                }
                outcome => have_all_heard &= outcome?,
            }
        }
        if have_all_heard {
            break;
        }
    }
    plot.go_on(job)
}

/// What the kernel says that this process has pinned.
pub fn pinned_by_kernel() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmPin:")).unwrap();
    line.trim().trim_end_matches(" kB").parse::<usize>().unwrap() << 10
}

extern "C" fn die(_: libc::c_int) {
    let _ = raise(Signal::SIGKILL);
}

on_real_fabrics! {
    fn while_the_job_is_wired_up(fabric) {
        tell(fabric, |plot| {
            let (crew, victim) = (plot.crew.clone(), plot.victim.0);
            let span = Duration::from_micros(1500).mul_f64(plot.moment) * plot.slowness();
            let exchange = move |ours: &[u8]| {
                let all = crew.trade(ours);
                if crew.rank == victim {
                    signal_at(Signal::SIGKILL, Expiration::OneShot((now() + span).into()));
                }
                Ok(all)
            };
            plot.crew.meet();
            plot.death.set(now() + span);
            let job = Job::join_by(&settings(fabric), Rank(plot.crew.rank), RANKS, exchange);
            let error = job.as_ref().map_or_else(Error::clone, |job| until_failure(|_| job.barrier()));
            plot.check(&error);
            plot.crew.meet();
            Ok(())
        });
    }

    fn while_connecting(fabric) {
        tell(fabric, |plot| {
            let job = plot.join()?;
            let station = Station::on(job.interface()?, 8)?;
            plot.light(1000);
            plot.expect(&job, |round| station.visit(plot.partner(round), 8))
        });
    }

    fn in_large_gets_and_puts_whose_pins_are_then_released(fabric) {
        tell(fabric, |plot| {
            let job = plot.join()?;
            let station = Station::on(job.interface()?, LARGE)?;
            // A buffer stays pinned from its first use until it is dropped.
            station.finish(station.start(job.rank(), &station.memory, true)?)?;
            let before = [job.node().pinned_bytes(), pinned_by_kernel()];
            plot.light(10_000);
            plot.expect(&job, |round| station.visit(plot.partner(round), LARGE))?;
            until(|| job.node().pinned_bytes() < before[0] + LARGE && pinned_by_kernel() < before[1] + LARGE);
            drop((station, job));
            assert_eq!(pinned_by_kernel(), 0);
            Ok(())
        });
    }

    fn in_eager_messages(fabric) {
        tell(fabric, |plot| plot.join().and_then(|job| bursts(plot, &job, &Messenger::new(&job)?, (6, 8000))));
    }

    fn in_a_rendezvous(fabric) {
        tell(fabric, |plot| plot.join().and_then(|job| bursts(plot, &job, &Messenger::new(&job)?, (2, 150_000))));
    }

    fn in_a_recovery(fabric) {
        tell(fabric, |plot| {
            let job = plot.join()?;
            let messenger = protocols::cramped(&job)?;
            bursts(plot, &job, &messenger, (16, 200))?;
            let refused = plot.crew.trade(&[(messenger.statistics().refused_sends > 0).into()]);
            assert!(refused.contains(&vec![1]), "nothing was overrun");
            Ok(())
        });
    }

    fn under_a_wildcard_receive(fabric) {
        tell(fabric, |plot| {
            let job = plot.join()?;
            let messenger = Messenger::new(&job)?;
            plot.light(3000);
            plot.expect(&job, |_| messenger.receive(&mut [0_u8], ANY_SOURCE, Tag(0)).map(drop))
        });
    }

    fn in_a_collective(fabric) {
        tell(fabric, |plot| {
            let job = plot.join()?;
            plot.light(6000);
            plot.expect(&job, |round| protocols::collective(&job.world(), round))
        });
    }

    fn while_windows_are_made_and_freed(fabric) {
        tell(fabric, |plot| {
            let job = plot.join()?;
            plot.light(6000);
            plot.expect(&job, |_| Window::allocate(&job.world(), 64)?.free())
        });
    }

    fn in_a_fence_epoch(fabric) {
        tell(fabric, |plot| {
            let job = plot.join()?;
            let window = Window::allocate(&job.world(), 16)?;
            plot.light(2000);
            plot.expect(&job, |round| protocols::fence(&window, round))
        });
    }

    fn in_an_epoch_of_post_and_start(fabric) {
        tell(fabric, |plot| {
            let job = plot.join()?;
            let window = Window::allocate(&job.world(), 8)?;
            plot.light(2000);
            plot.expect(&job, |round| protocols::post_and_start(&window, plot.partner(round)))
        });
    }

    fn while_holding_or_wanting_a_lock(fabric) {
        tell(fabric, |plot| {
            let job = plot.join()?;
            let window = Window::allocate(&job.world(), 8)?;
            let [contested, spared] = [1, 2].map(|step| Rank((plot.victim.0 + step) % RANKS));
            plot.light(2000);
            // If it dies between two turns, only its own lock says so.
            let target = |round| if round % 8 == 7 { plot.victim } else { contested };
            plot.expect(&job, |round| protocols::count_under_lock(&window, target(round)))?;
            protocols::count_under_lock(&window, spared)?;
            plot.crew.meet();
            assert!(job.rank() != spared || window.memory().get::<u64>(0)? == u64::from(RANKS - 1));
            Ok(())
        });
    }

    fn half_way_through_writing_a_frame_of_which_nothing_shows(fabric) {
        let killed = with_casualties(2, |crew| {
            let job = crew.join(&settings(fabric))?;
            let station = Station::on(job.interface()?, 8000)?;
            crew.meet();
            if crew.rank == 1 {
                station.visit(Rank(0), 8000)?;
                let mut pages = memmap2::MmapMut::map_anon(2 << 16).unwrap();
                // SAFETY: the copy faults half-way through, and the process goes no further.
                let source = unsafe {
                    signal(Signal::SIGSEGV, SigHandler::Handler(die)).unwrap();
                    libc::mprotect(pages.as_mut_ptr().add(1 << 16).cast(), 1 << 16, libc::PROT_NONE);
                    Buffer::from_raw_parts(pages.as_mut_ptr().add((1 << 16) - 4000), 8000)
                };
                let descriptor = station.interface.bind(MemoryDescriptor::new(&source))?;
                return station.interface.put(&Transfer::new(descriptor, 8000, Rank(0), station.portal));
            }
            assert_says(&job.barrier().unwrap_err(), ErrorKind::PeerFailed, &["rank 1 (pid", "died"]);
            assert!(station.interface.count(station.arrived)?.success == 2 && station.memory.to_vec::<u8>() == pattern(0, 8000));
            Ok(())
        });
        assert_eq!(killed, [1]);
    }

    fn with_a_forked_child_that_lives_on(fabric) {
        let killed = with_casualties(2, |crew| {
            let (station, ids) = Station::each(crew, &settings(fabric), 8)?;
            station.visit(ids[1 - crew.rank as usize], 8)?;
            crew.meet();
            if crew.rank == 1 {
                // SAFETY: the child only waits until rank 0 has gone, and exits.
                if unsafe { libc::fork() } == 0 {
                    crew.meet();
                    // SAFETY: as above.
                    unsafe { libc::_exit(0) }
                }
                die(0);
            }
            let error = until_failure(|_| station.visit(ids[1], 8));
            assert_says(&error, ErrorKind::PeerFailed, &["its process died"]);
            // Its id is free again, once the last of the process has gone.
            let mut successor = settings(fabric);
            successor.port = Some(ids[1].port);
            crate::crew::until(|| portcullis::Node::open(&successor).is_ok());
            Ok(())
        });
        assert_eq!(killed, [1]);
    }
}
