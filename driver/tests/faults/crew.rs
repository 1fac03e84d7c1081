//! Ranks that are forked processes, with lines between them that owe nothing to the driver.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::signal::{SigEvent, SigevNotify, Signal, kill};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::sys::wait::{WaitStatus, wait};
use nix::time::{ClockId, clock_gettime};
use nix::unistd::{ForkResult, Pid, fork};
use portcullis::{Error, ErrorKind, FabricKind, Job, Rank, Result, Settings};

/// After this long a rank counts as hung.
pub const TIMEOUT: Duration = Duration::from_secs(60);

pub const SECRET: &str = "the fault tests' own secret";

/// Makes each function a test on shared memory and one on verbs, each in a process of its own.
macro_rules! on_real_fabrics {
    ($(fn $name:ident($fabric:ident) $body:block)*) => {$(
        mod $name {
            use super::*;

            fn behaviour($fabric: portcullis::FabricKind) $body

            #[test]
            fn shm() {
                crate::alone::alone(|| behaviour(portcullis::FabricKind::SharedMemory));
            }

            #[test]
            fn tcp() {
                crate::alone::alone(|| behaviour(portcullis::FabricKind::Tcp));
            }

            #[test]
            #[ignore = "needs a verbs device"]
            fn verbs() {
                crate::alone::alone(|| behaviour(portcullis::FabricKind::Verbs));
            }
        }
    )*};
}

/// `None` leaves a node both fabrics. The time-out is so long that it explains no error.
pub fn settings(fabric: impl Into<Option<FabricKind>>) -> Settings {
    let mut settings = Settings::from_env().unwrap();
    (settings.fabric, settings.timeout) = (fabric.into(), 2 * TIMEOUT);
    if settings.fabric == Some(FabricKind::Tcp) {
        settings.address = Some([127, 0, 0, 1].into());
    }
    settings.set_secret(SECRET);
    settings
}

/// The time on a clock that all processes of a host share.
pub fn now() -> Duration {
    clock_gettime(ClockId::CLOCK_MONOTONIC).unwrap().into()
}

/// Has the kernel send this process a signal, whatever it is doing by then.
pub fn signal_at(signal: Signal, times: Expiration) {
    let event = SigEvent::new(SigevNotify::SigevSignal { signal, si_value: 0 });
    let mut timer = Timer::new(ClockId::CLOCK_MONOTONIC, event).unwrap();
    timer.set(times, TimerSetTimeFlags::TFD_TIMER_ABSTIME).unwrap();
    std::mem::forget(timer);
}

/// Waits for something that gives no notice.
#[track_caller]
pub fn until(mut is_so: impl FnMut() -> bool) {
    let start = now();
    while !is_so() {
        assert!(now() - start < TIMEOUT / 2, "it never came about");
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[track_caller]
pub fn assert_says(error: &Error, kind: ErrorKind, words: &[&str]) {
    let text = error.to_string();
    assert!(
        error.kind() == kind && words.iter().all(|word| text.contains(word)),
        "{error:?} lacks {words:?}"
    );
}

/// Each end of each line, by the rank that holds it and the rank that it leads to.
pub type Lines = BTreeMap<(u32, u32), OwnedFd>;

/// One rank's view of the others.
#[derive(Clone)]
pub struct Crew {
    pub rank: u32,
    pub size: u32,
    pids: Vec<Pid>,
    lines: Arc<BTreeMap<u32, File>>,
}

impl Crew {
    /// Gives `ours` to each of `ranks`, and returns what each gave. A dead rank gives nothing.
    pub fn trade_among(&self, ranks: &[u32], ours: &[u8]) -> Vec<Vec<u8>> {
        let receive = |mut line: &File| {
            let mut length = [0; 8];
            line.read_exact(&mut length)?;
            let mut bytes = vec![0; usize::from_ne_bytes(length)];
            line.read_exact(&mut bytes).map(|()| bytes)
        };
        // The first rank is told last, so it may stop another as soon as it has heard from that.
        for mut line in ranks.iter().rev().filter_map(|rank| self.lines.get(rank)) {
            let _ = line.write_all(&[&ours.len().to_ne_bytes(), ours].concat());
        }
        let given = |rank| self.lines.get(rank).map_or(io::Result::Ok(ours.to_vec()), receive);
        ranks.iter().map(|rank| given(rank).unwrap_or_default()).collect()
    }

    pub fn trade(&self, ours: &[u8]) -> Vec<Vec<u8>> {
        self.trade_among(&Vec::from_iter(0..self.size), ours)
    }

    /// Returns once every rank has called it, or has died.
    pub fn meet(&self) {
        self.trade(&[]);
    }

    pub fn join(&self, settings: &Settings) -> Result<Job> {
        let crew = self.clone();
        Job::join_by(settings, Rank(self.rank), self.size, move |ours| Ok(crew.trade(ours)))
    }

    pub fn pid(&self, rank: u32) -> Pid {
        self.pids[rank as usize]
    }

    pub fn signal(&self, rank: u32, signal: Signal) {
        kill(self.pid(rank), signal).unwrap();
    }

    /// Waits until every thread of a rank is stopped.
    pub fn await_stop(&self, rank: u32) {
        let is_stopped = |thread: io::Result<std::fs::DirEntry>| {
            std::fs::read_to_string(thread.unwrap().path().join("stat")).unwrap().contains(") T ")
        };
        until(|| std::fs::read_dir(format!("/proc/{}/task", self.pid(rank))).unwrap().all(is_stopped));
    }

    pub fn stop(&self, rank: u32) {
        self.signal(rank, Signal::SIGSTOP);
        self.await_stop(rank);
    }
}

/// Runs `body` in `size` processes, and returns the ranks that SIGKILL ended. The caller must be alone.
pub fn with_casualties(size: u32, body: impl Fn(&Crew) -> Result<()>) -> Vec<u32> {
    conduct(0..size, size, Lines::new(), body)
}

/// As [`with_casualties`], where there must be none.
pub fn in_processes(size: u32, body: impl Fn(&Crew) -> Result<()>) {
    assert_eq!(with_casualties(size, body), []);
}

/// Runs the ranks of this host. `lines` has those to the others.
pub fn conduct(
    here: std::ops::Range<u32>,
    size: u32,
    mut lines: Lines,
    body: impl Fn(&Crew) -> Result<()>,
) -> Vec<u32> {
    for (one, other) in here.clone().flat_map(|one| (one + 1..here.end).map(move |other| (one, other))) {
        let (near, far) = UnixStream::pair().unwrap();
        lines.extend([((one, other), near.into()), ((other, one), far.into())]);
    }
    let mut running = BTreeMap::new();
    for rank in here {
        // SAFETY: the only other thread of a test that is alone waits for it, and holds no lock.
        let ForkResult::Parent { child } = unsafe { fork() }.unwrap() else { play(rank, size, lines, body) };
        running.insert(child, rank);
    }
    drop(lines);
    let mut killed = Vec::new();
    while !running.is_empty() {
        let status = wait().unwrap();
        match (status, running.remove(&status.pid().unwrap()).unwrap()) {
            (WaitStatus::Exited(_, 0), _) => {}
            (WaitStatus::Signaled(_, Signal::SIGKILL, _), rank) => killed.push(rank),
            (_, rank) => {
                running.keys().for_each(|&other| _ = kill(other, Signal::SIGKILL));
                panic!("rank {rank} ended with {status:?}; SIGALRM means that it hung");
            }
        }
    }
    killed
}

fn play(rank: u32, size: u32, lines: Lines, body: impl Fn(&Crew) -> Result<()>) -> ! {
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        nix::sys::prctl::set_pdeathsig(Signal::SIGKILL).unwrap();
        nix::unistd::alarm::set(TIMEOUT.as_secs() as u32);
        let ours = lines.into_iter().filter(|&((holder, _), _)| holder == rank);
        let lines = Arc::new(ours.map(|((_, other), line)| (other, line.into())).collect());
        let mut crew = Crew { rank, size, pids: Vec::new(), lines };
        let pid = |bytes: Vec<u8>| Pid::from_raw(i32::from_ne_bytes(bytes.try_into().unwrap()));
        crew.pids = crew.trade(&std::process::id().to_ne_bytes()).into_iter().map(pid).collect();
        body(&crew).unwrap_or_else(|error| panic!("on rank {rank}: {error:?}"));
    }));
    // SAFETY: it runs nothing more of the test harness that this process is a copy of.
    unsafe { libc::_exit(outcome.is_err().into()) }
}
