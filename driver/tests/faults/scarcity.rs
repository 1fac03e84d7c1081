//! The system refuses something, or interrupts. Either the work is done another way, or the error has the cure.

use std::fs::File;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use nix::sys::timer::Expiration;
use portcullis::message::Messenger;
use portcullis::window::Window;
use portcullis::{Buffer, ErrorKind, FabricKind, Job, Node, Rank, Result};

use crate::alone::{alone, limit_memlock};
use crate::crew::{assert_says, in_processes, now, settings, signal_at};
use crate::protocols;
use crate::station::Station;

const SHM: FabricKind = FabricKind::SharedMemory;

pub fn limit(resource: Resource, soft: u64) {
    setrlimit(resource, soft, getrlimit(resource).unwrap().1).unwrap();
}

/// Takes all the descriptors but `left`, until the result is dropped.
fn hoard(left: usize) -> Vec<File> {
    limit(Resource::RLIMIT_NOFILE, 100);
    let mut files = Vec::from_iter(std::iter::from_fn(|| File::open("/").ok()));
    files.truncate(files.len() - left);
    files
}

/// Makes a system call fail in all threads, as a container's filter does.
fn forbid(call: libc::c_long, error: libc::c_int) {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    let step = |code: u32, k: u32, jf: u8| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ, call as u32, 1),
        step(BPF_RET, libc::SECCOMP_RET_ERRNO | error as u32, 0),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    nix::sys::prctl::set_no_new_privs().unwrap();
    let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_TSYNC);
    // SAFETY: the kernel copies the program.
    assert_eq!(unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program) }, 0);
}

/// Uses every layer, with transfers of `large` bytes among the rest.
pub fn exercise(job: &Job, large: usize) -> Result<()> {
    let (station, messenger) = (Station::on(job.interface()?, large)?, Messenger::new(job)?);
    let next = Rank((job.rank().0 + job.size().div_ceil(2)) % job.size());
    station.tour(next)?;
    protocols::messages(&messenger, (4, 3000), 0)?;
    protocols::messages(&messenger, (1, large), 1)?;
    (0..8).try_for_each(|round| protocols::collective(&job.world(), round))?;
    for window in
        [Window::allocate(&job.world(), large)?, Window::over(&job.world(), &Buffer::zeroed(large)?)?]
    {
        protocols::count_under_lock(&window, Rank(0))?;
        job.barrier()?;
        protocols::fence(&window, 1)?;
        assert!(job.rank() != Rank(0) || window.memory().get::<u64>(0)? == u64::from(job.size()));
        let epoch = window.fence(protocols::NONE)?;
        epoch.put_from(next, 0, &station.memory)?;
        epoch.close()?;
        assert!(window.memory().to_vec::<u8>()[..large] == station.memory.to_vec::<u8>());
        window.free()?;
    }
    job.barrier()
}

/// Rank 1 calls rank 0 while one of them is `starved`. It gets in, or its error has one of `words`.
/// Rank 0's older connection to rank 2 goes on either way.
fn call_while_starved<T>(
    fabric: FabricKind,
    starved: u32,
    starve: impl Fn() -> T,
    words: &[&str],
    must_fail: bool,
) {
    in_processes(3, |crew| {
        let mut settings = settings(fabric);
        if crew.rank == 1 {
            settings.timeout = Duration::from_secs(1);
        }
        let (station, ids) = Station::each(crew, &settings, 100_000)?;
        let check = || if crew.rank == 2 { station.tour(ids[0]) } else { Ok(()) };
        check()?;
        crew.meet();
        let _hunger = (crew.rank == starved).then(&starve);
        crew.meet();
        match (crew.rank == 1).then(|| station.tour(ids[0])) {
            Some(Err(error)) => assert!(words.iter().any(|word| error.to_string().contains(word)), "{error}"),
            outcome => assert!(outcome.is_none() || !must_fail),
        }
        crew.meet();
        check()?;
        crew.meet();
        Ok(())
    });
}

static SIGNALS: AtomicU32 = AtomicU32::new(0);

extern "C" fn count_signal(_: libc::c_int) {
    SIGNALS.fetch_add(1, Relaxed);
}

on_real_fabrics! {
    fn a_node_that_lacks_descriptors_to_open_says_so_and_keeps_none(fabric) {
        let opened = (0..16).map(|left| {
            let files = hoard(left);
            let outcome = Node::open(&settings(fabric)).map(drop);
            assert_eq!(hoard(0).len(), left);
            drop(files);
            outcome.inspect_err(|error| assert!(error.to_string().contains("ulimit -n"), "with {left}: {error}")).is_ok()
        });
        let opened = Vec::from_iter(opened);
        assert!(!opened[0] && opened[15] && opened.is_sorted(), "{opened:?}");
    }

    fn descriptors_run_out_at_each_step_of_connecting(fabric) {
        let steps = if fabric == SHM { 4 } else { 2 };
        for (starved, left) in (0..2).flat_map(|starved| (0..steps).map(move |left| (starved, left))) {
            call_while_starved(fabric, starved, || hoard(left), &["ulimit -n", "out of file descriptors"], left == 0);
        }
    }

    fn signals_interrupt_nothing(fabric) {
        in_processes(2, |crew| {
            let action = SigAction::new(SigHandler::Handler(count_signal), SaFlags::empty(), SigSet::empty());
            // SAFETY: the handler only counts. Without `SA_RESTART`, calls fail with `EINTR`.
            unsafe { sigaction(Signal::SIGUSR1, &action) }.unwrap();
            let period = Duration::from_micros(if fabric == SHM { 100 } else { 2000 });
            signal_at(Signal::SIGUSR1, Expiration::IntervalDelayed(now().into(), period.into()));
            let job = crew.join(&settings(fabric))?;
            exercise(&job, if fabric == SHM { 8 << 20 } else { 200_000 })?;

            let (interface, start, nap) = (job.interface()?, now(), Duration::from_millis(100));
            assert!(interface.poll_counters(&[(interface.create_counter()?, 1)], nap)?.is_none());
            assert!(now() - start >= nap && SIGNALS.load(Relaxed) > 0);
            job.barrier()
        });
    }
}

#[test]
fn shared_memory_runs_out_while_connecting() {
    alone(|| {
        call_while_starved(
            SHM,
            0,
            || forbid(libc::SYS_fallocate, libc::ENOSPC),
            &["create shared memory: No space"],
            true,
        );
        call_while_starved(SHM, 0, || limit(Resource::RLIMIT_FSIZE, 100_000), &["ulimit -f"], true);
    });
}

#[test]
fn a_window_for_which_one_rank_lacks_shared_memory_fails_on_all_and_the_job_goes_on() {
    alone(|| {
        in_processes(3, |crew| {
            let job = crew.join(&settings(SHM))?;
            if crew.rank == 1 {
                limit(Resource::RLIMIT_FSIZE, 1 << 20);
            }
            let error = Window::allocate(&job.world(), 2 << 20).unwrap_err();
            assert_says(&error, ErrorKind::System, &["shared memory", "ulimit -f"]);
            exercise(&job, 100_000)
        });
    });
}

#[test]
fn a_collective_for_which_one_rank_lacks_memory_fails_on_all_and_the_job_goes_on() {
    in_processes(3, |crew| {
        let (job, large) = (crew.join(&settings(SHM))?, vec![0_u8; 256 << 20]);
        job.barrier()?;
        let plenty = getrlimit(Resource::RLIMIT_AS).unwrap().0;
        if crew.rank == 1 {
            let page = nix::unistd::sysconf(nix::unistd::SysconfVar::PAGE_SIZE).unwrap().unwrap() as u64;
            let pages = std::fs::read_to_string("/proc/self/statm").unwrap();
            let pages: u64 = pages.split(' ').next().unwrap().parse().unwrap();
            limit(Resource::RLIMIT_AS, pages * page + (128 << 20));
        }
        let error = job.world().allgather(if crew.rank == 1 { &large } else { &large[..1] }).unwrap_err();
        limit(Resource::RLIMIT_AS, plenty);
        assert_says(&error, ErrorKind::System, &[]);
        job.barrier()
    });
}

#[test]
fn large_transfers_work_where_cross_memory_attach_is_forbidden() {
    let by_ptrace_rules = || {
        limit_memlock(0);
        nix::sys::prctl::set_dumpable(false).unwrap();
    };
    let bans: [&dyn Fn(); 3] = [
        &|| forbid(libc::SYS_process_vm_readv, libc::EPERM),
        &|| forbid(libc::SYS_process_vm_readv, libc::ENOSYS),
        &by_ptrace_rules,
    ];
    alone(|| {
        for ban in bans {
            in_processes(2, |crew| {
                ban();
                exercise(&crew.join(&settings(SHM))?, 3 << 20)
            });
        }
    });
}

#[test]
#[ignore = "needs a verbs device"]
fn memlock_runs_out_while_connecting_over_verbs() {
    alone(|| {
        in_processes(1, |_| {
            limit_memlock(8 << 20);
            let settings = settings(FabricKind::Verbs);
            // Each caller takes a few buffers, and the first chunk has those of four.
            let (host, callers) =
                (Station::lone(&settings, 8)?, [(); 6].map(|()| Station::lone(&settings, 8).unwrap()));
            limit(Resource::RLIMIT_MEMLOCK, crate::deaths::pinned_by_kernel() as u64);
            let outcomes = callers.each_ref().map(|caller| caller.visit(host.id(), 8));
            let refusal = outcomes.into_iter().find_map(Result::err).unwrap();
            assert_says(&refusal, ErrorKind::PeerFailed, &["memlock limit", "ulimit -l"]);
            callers[0].visit(host.id(), 8)
        });
    });
}

#[test]
#[ignore = "needs a verbs device"]
fn a_window_beyond_one_ranks_memlock_limit_fails_on_all_over_verbs() {
    alone(|| {
        in_processes(2, |crew| {
            if crew.rank == 1 {
                limit_memlock(4 << 20);
            }
            let job = crew.join(&settings(FabricKind::Verbs))?;
            let error = Window::allocate(&job.world(), 8 << 20).unwrap_err();
            assert_says(&error, ErrorKind::LimitReached, &["memlock limit", "ulimit -l"]);
            exercise(&job, 100_000)
        });
    });
}
