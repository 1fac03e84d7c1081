//! What the driver takes from its process: processor time, allocations and pinned memory.
//!
//! These are measured for the whole process, so each test runs itself again in one of its own.

#[path = "faults/alone.rs"]
mod alone;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use nix::sys::resource::{UsageWho, getrusage};
use portcullis::message::{Messenger, Tag};
use portcullis::portals::*;
use portcullis::window::Window;
use portcullis::{Buffer, ErrorKind, FabricKind, Job, Node, Rank, Result, Settings};

use self::alone::{alone, limit_memlock};

const TIMEOUT: Duration = Duration::from_secs(60);

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

/// Bytes in use.
static HEAP: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: it is the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        HEAP.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HEAP.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn forcing(fabric: FabricKind) -> Settings {
    let mut settings = Settings::default();
    settings.fabric = Some(fabric);
    settings
}

/// Runs two ranks. `body` gets a call that sends `buffer` to the other rank, and waits for the other's.
fn exchanging(
    fabric: FabricKind,
    size: usize,
    body: impl Fn(&Job, &mut dyn FnMut() -> Result<()>) -> Result<()> + Sync,
) {
    Job::in_threads(2, &forcing(fabric), |job| {
        let (interface, inbox) = (job.interface()?, Buffer::zeroed(size)?);
        let events = interface.create_event_queue(16)?;
        let portal = interface.open_portal(None, Some(events), PortalOptions::empty())?;
        interface.append(portal, MatchEntry::new(&inbox))?;
        let data: Vec<u8> = (0..size).map(|index| (index % 251) as u8).collect();
        let put = Transfer::new(
            interface.bind(MemoryDescriptor::new(&Buffer::from_slice(&data)?))?,
            size,
            Rank(1 - job.rank().0),
            portal,
        );
        job.barrier()?;
        body(job, &mut || {
            interface.put(&put)?;
            assert_eq!(interface.wait_event(events, TIMEOUT)?.failure, None);
            Ok(())
        })?;
        job.barrier()?;
        assert!(inbox.to_vec::<u8>() == data);
        Ok(())
    })
    .unwrap();
}

fn an_idle_rank_is_never_woken(fabric: FabricKind) {
    exchanging(fabric, 8, |job, exchange| {
        exchange()?;
        let interface = job.interface()?;
        let (never, switches) = (interface.create_counter()?, || {
            getrusage(UsageWho::RUSAGE_SELF).unwrap().voluntary_context_switches()
        });
        let processor_time = || {
            let usage = getrusage(UsageWho::RUSAGE_SELF).unwrap();
            Duration::from_micros(nix::sys::time::TimeValLike::num_microseconds(
                &(usage.user_time() + usage.system_time()),
            ) as u64)
        };
        // One rank waits in the library, and the other outside it.
        let idle = |time| {
            if job.rank() == Rank(0) {
                drop(interface.poll_counters(&[(never, 1)], time))
            } else {
                std::thread::sleep(time)
            }
        };
        idle(Duration::from_millis(100));
        let before = (switches(), processor_time());
        idle(Duration::from_secs(1));
        let (woken, used) = (switches() - before.0, processor_time() - before.1);
        // A timer of 4 ms would be 500 wake-ups, and spinning a whole second.
        assert!(woken < 100 && used < Duration::from_millis(250), "{woken} wake-ups, {used:?}");
        Ok(())
    });
}

/// The allocations of 200 rounds in the steady state. Queues and credit windows grow a few times on the
/// way there, at moments that depend on timing, so it is the least of several stretches.
fn steady_allocations(mut round: impl FnMut(u64) -> Result<()>) -> Result<u64> {
    (0..8).try_fold(u64::MAX, |least, _| {
        let before = ALLOCATIONS.get();
        (0..200).try_for_each(&mut round).map(|()| least.min(ALLOCATIONS.get() - before))
    })
}

fn a_small_put_allocates_nothing(fabric: FabricKind) {
    Job::in_threads(1, &forcing(fabric), |job| {
        let (interface, buffer) = (job.interface()?, Buffer::zeroed(8)?);
        let events = interface.create_event_queue(16)?;
        let portal = interface.open_portal(None, Some(events), PortalOptions::empty())?;
        let put = Transfer::new(
            interface.bind(MemoryDescriptor::new(&buffer).reporting_to(events))?,
            8,
            Rank(0),
            portal,
        );
        let round = |_| {
            interface.append(portal, MatchEntry::new(&buffer).with(EntryOptions::USE_ONCE))?;
            interface.put(&put.ack(Ack::Full))?;
            // Send, put, unlink and ack. A wait that went to sleep would allocate its waker.
            (0..4).for_each(|_| while interface.poll_events(&[events], Duration::ZERO).unwrap().is_none() {});
            Ok(())
        };
        assert_eq!(steady_allocations(round)?, 0);
        Ok(())
    })
    .unwrap();
}

fn a_short_message_allocates_nothing(fabric: FabricKind) {
    Job::in_threads(1, &forcing(fabric), |job| {
        let (messenger, mut inbox) = (Messenger::new(job)?, vec![0_u64]);
        let round = |round: u64| {
            messenger.send(&[round], Rank(0), Tag(0))?;
            // Every other message is unexpected.
            while round.is_multiple_of(2) && messenger.try_probe(Rank(0), Tag(0))?.is_none() {}
            let mut receive = messenger.start_receive(std::mem::take(&mut inbox), Rank(0), Tag(0))?;
            while receive.test()?.is_none() {}
            (_, inbox) = receive.wait()?;
            assert_eq!(inbox, [round]);
            Ok(())
        };
        assert_eq!(steady_allocations(round)?, 0);
        Ok(())
    })
    .unwrap();
}

/// Sends a buffer to this same rank. On an adapter, a long one is then registered.
fn send_to_self(job: &Job, buffer: &Buffer) -> Result<()> {
    let messenger = Messenger::new(job)?;
    let send = messenger.start_send(buffer.clone(), Rank(0), Tag(0))?;
    messenger.receive(&mut vec![0_u8; buffer.len()], Rank(0), Tag(0))?;
    send.wait().map(drop)
}

/// A size in KiB from the kernel's status of this process.
fn status(field: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.trim_matches(|it: char| !it.is_ascii_digit()).parse().unwrap()
}

fn nodes_come_and_go_under_one_buffer(fabric: FabricKind) {
    let buffer = Buffer::zeroed(256 << 10).unwrap();
    let after = |nodes: usize| {
        for _ in 0..nodes {
            let job = Job::join_with(&forcing(fabric)).unwrap();
            send_to_self(&job, &buffer).unwrap();
            assert_eq!(status("VmPin") >= 256, fabric == FabricKind::Verbs);
        }
        (std::fs::read_dir("/proc/self/fd").unwrap().count(), status("VmPin"), HEAP.load(Relaxed))
    };
    let nodes = if fabric == FabricKind::Verbs { 8 } else { 300 };
    let ((descriptors, _, heap), (later_descriptors, pinned, later_heap)) = (after(2), after(nodes));
    assert_eq!((later_descriptors, pinned), (descriptors, 0));
    // The test harness's own thread allocates a little, at a moment of its choosing.
    assert!(later_heap < heap + 2048, "{heap} bytes became {later_heap}");
}

mod shm {
    use super::*;

    #[test]
    fn an_idle_rank_is_never_woken() {
        alone(|| super::an_idle_rank_is_never_woken(FabricKind::SharedMemory));
    }

    #[test]
    fn a_small_put_allocates_nothing() {
        super::a_small_put_allocates_nothing(FabricKind::SharedMemory);
    }

    #[test]
    fn a_short_message_allocates_nothing() {
        super::a_short_message_allocates_nothing(FabricKind::SharedMemory);
    }

    #[test]
    fn nodes_come_and_go_under_one_buffer() {
        alone(|| super::nodes_come_and_go_under_one_buffer(FabricKind::SharedMemory));
    }

    #[test]
    fn no_memlock_is_needed() {
        alone(|| {
            limit_memlock(0);
            exchanging(FabricKind::SharedMemory, 12 << 20, |_, exchange| exchange());
        });
    }
}

mod verbs {
    use super::*;

    #[test]
    #[ignore = "needs a verbs device"]
    fn an_idle_rank_is_never_woken() {
        alone(|| super::an_idle_rank_is_never_woken(FabricKind::Verbs));
    }

    #[test]
    #[ignore = "needs a verbs device"]
    fn a_small_put_allocates_nothing() {
        super::a_small_put_allocates_nothing(FabricKind::Verbs);
    }

    #[test]
    #[ignore = "needs a verbs device"]
    fn a_short_message_allocates_nothing() {
        super::a_short_message_allocates_nothing(FabricKind::Verbs);
    }

    #[test]
    #[ignore = "needs a verbs device"]
    fn nodes_come_and_go_under_one_buffer() {
        alone(|| super::nodes_come_and_go_under_one_buffer(FabricKind::Verbs));
    }

    #[test]
    #[ignore = "needs a verbs device"]
    fn an_idle_buffer_gives_up_its_registration_to_a_window() {
        alone(|| {
            limit_memlock(8 << 20);
            let (job, idle) =
                (Job::join_with(&forcing(FabricKind::Verbs)).unwrap(), Buffer::zeroed(3 << 20).unwrap());
            send_to_self(&job, &idle).unwrap();
            assert!(status("VmPin") >= 3 << 10);
            Window::allocate(&job.world(), 5 << 20).and_then(Window::free).unwrap();
            send_to_self(&job, &idle).unwrap();
        });
    }

    #[test]
    #[ignore = "needs a verbs device"]
    fn the_nodes_of_one_process_leave_memlock_for_connections_together() {
        alone(|| {
            limit_memlock(8 << 20);
            let buffer = Buffer::zeroed(3 << 20).unwrap();
            let join = |_| {
                let job = Job::join_with(&forcing(FabricKind::Verbs)).unwrap();
                send_to_self(&job, &buffer).map(|()| job).unwrap()
            };
            let jobs = [0, 1, 2].map(join);
            assert_eq!(jobs.iter().filter(|job| job.node().pinned_bytes() >= buffer.len()).count(), 1);
        });
    }

    #[test]
    #[ignore = "needs a verbs device"]
    fn a_put_larger_than_the_memlock_limit_is_copied() {
        alone(|| {
            limit_memlock(4 << 20);
            exchanging(FabricKind::Verbs, 5 << 20, |_, exchange| exchange());
        });
    }

    #[test]
    #[ignore = "needs a verbs device"]
    fn a_memlock_limit_too_low_to_start_is_named_with_its_cure() {
        alone(|| {
            limit_memlock(64 << 10);
            let error = Node::open(&forcing(FabricKind::Verbs)).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::LimitReached, "{error}");
            assert!(
                error.to_string().contains("limit of 64 KiB") && error.to_string().contains("ulimit -l"),
                "{error}"
            );
        });
    }
}
