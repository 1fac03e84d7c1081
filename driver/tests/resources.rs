//! What the driver takes from its process: processor time, allocations and pinned memory.
//!
//! These are measured for the whole process, so each test runs itself again in one of its own.

#[path = "faults/alone.rs"]
mod alone;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::time::Duration;

use nix::sys::resource::{UsageWho, getrusage};
use portcullis::message::{Messenger, Tag};
use portcullis::portals::*;
use portcullis::{Buffer, ErrorKind, FabricKind, Job, Node, Rank, Result, Settings};

use self::alone::{alone, limit_memlock};

const PATIENCE: Duration = Duration::from_secs(60);

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

// SAFETY: it is the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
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
            assert_eq!(interface.wait_event(events, PATIENCE)?.failure, None);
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
