//! A forked child neither uses nor destroys what its parent has open.

#[path = "faults/alone.rs"]
#[expect(dead_code, reason = "no limit is set here")]
mod alone;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};
use portcullis::message::{Messenger, Tag};
use portcullis::portals::*;
use portcullis::window::{Assertions, LockKind, Window};
use portcullis::{Buffer, ErrorKind, FabricKind, Job, Node, Rank, Result, Settings};

const TIMEOUT: Duration = Duration::from_secs(60);

/// Long enough to be read in place, under a key.
const LARGE: usize = 200_000;

/// Gives a forked child's copy of `value` to `body`, and returns the parent's once the child has ended.
fn in_child<T>(value: T, body: impl FnOnce(T)) -> T {
    // SAFETY: the test is alone in its process, and the library's threads are what is being tested.
    let ForkResult::Parent { child } = unsafe { fork() }.unwrap() else {
        nix::unistd::alarm::set(TIMEOUT.as_secs() as u32);
        let has_failed = catch_unwind(AssertUnwindSafe(|| body(value))).is_err();
        // SAFETY: the call has no precondition.
        unsafe { libc::_exit(has_failed.into()) }
    };
    assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
    value
}

#[track_caller]
fn assert_refused<T>(outcome: Result<T>) {
    let error = outcome.err().expect("the child's call was let through");
    assert!(error.kind() == ErrorKind::StaleHandle && error.to_string().contains("forked child"), "{error}");
}

fn dropping_nodes_buffers_and_bundles(settings: &Settings) -> Result<()> {
    let open = || Node::open(settings)?.interface(InterfaceKind::MatchingPhysical, Limits::default());
    let (source, target) = (open()?, open()?);
    let (data, inbox, arrived) = (Buffer::zeroed(LARGE)?, Buffer::zeroed(LARGE)?, target.create_counter()?);
    let portal = target.open_portal(None, None, PortalOptions::empty())?;
    let mut all = (source, target, data, inbox);
    for round in 1..=3 {
        let (source, target, data, inbox) = &all;
        data.write(0, &[round as u8; LARGE])?;
        let entry = MatchEntry::new(inbox).counting(arrived);
        let (entry, sent) = (target.append(portal, entry)?, source.create_counter()?);
        let descriptor = source.bind(MemoryDescriptor::new(data).counting(sent))?;
        let put = |length| Transfer::new(descriptor, length, target.node().id(), portal).ack(Ack::Full);
        let bundle = source.bundle();
        source.put(&put(8))?;
        drop(in_child(bundle, drop));
        source.put(&put(LARGE))?;
        source.wait_counter(sent, 2, TIMEOUT)?;
        assert_eq!(target.wait_counter(arrived, 2 * round, TIMEOUT)?, Count::successes(2 * round));
        assert!(inbox.to_vec::<u8>() == [round as u8; LARGE]);
        // Then the child has the last handle of each buffer.
        target.unlink(entry).and(source.release(descriptor))?;
        all = in_child(all, drop);
    }
    Ok(())
}

fn dropping_requests_epochs_and_windows(settings: &Settings) -> Result<()> {
    let ranks = Job::in_threads(2, settings, |job| {
        let (messenger, other) = (Messenger::new(job)?, Rank(1 - job.rank().0));
        let window = in_child(Window::allocate(&job.world(), 8)?, drop);
        let receive = messenger.start_receive(vec![0_u8; LARGE], other, Tag(0))?;
        let epochs =
            (window.post(&[other], Assertions::empty())?, window.start(&[other], Assertions::empty())?);
        let (receive, (exposure, access), barrier) =
            in_child((receive, epochs, job.world().start_barrier()?), drop);
        access.put(other, 0, &[7_u64]).and(access.complete()).and(exposure.wait()).and(barrier.wait())?;
        messenger.send(&[5_u8; LARGE], other, Tag(0))?;
        assert!(receive.wait()?.1 == [5; LARGE] && window.memory().get::<u64>(0)? == 7);
        in_child(window.lock(other, LockKind::Exclusive, Assertions::empty())?, drop).unlock()?;
        in_child(messenger, drop);
        window.free()
    });
    ranks.map(drop)
}

fn calling(settings: &Settings) -> Result<()> {
    let job = Job::join_with(settings)?;
    let (messenger, window) = (Messenger::new(&job)?, Window::allocate(&job.world(), 8)?);
    let (interface, word) = (job.interface()?, Buffer::zeroed(8)?);
    let portal = interface.open_portal(None, None, PortalOptions::empty())?;
    let put = Transfer::new(interface.bind(MemoryDescriptor::new(&word))?, 8, Rank(0), portal);
    let lock = window.lock(Rank(0), LockKind::Exclusive, Assertions::empty())?;
    // So many calls in a row earn this thread the worker's lease, which the child must not inherit.
    (0..1000).for_each(|_| job.node().progress());
    let counter = interface.create_counter()?;
    in_child((), |()| {
        assert_refused(interface.put(&put));
        assert_refused(interface.clone().append(portal, MatchEntry::new(&word)));
        assert_refused(interface.wait_counter(counter, 1, None));
        assert_refused(interface.free_counter(counter));
        assert_refused(messenger.send(&[1_u8], Rank(0), Tag(0)));
        assert_refused(messenger.receive(&mut [0_u8], Rank(0), Tag(0)));
        assert_refused(Messenger::new(&job));
        assert_refused(job.world().barrier());
        assert_refused(job.start_tagged_broadcast(0, b"child"));
        assert_refused(lock.put(Rank(0), 0, &[1_u64]));
        assert_refused(window.fence(Assertions::empty()));
        Job::join_with(settings).and_then(|own| own.barrier()).unwrap();
    });
    lock.unlock()?;
    assert_eq!(window.memory().get::<u64>(0)?, 0);
    messenger.send(&[2_u8], Rank(0), Tag(0))?;
    assert_eq!(messenger.start_receive(vec![0_u8], Rank(0), Tag(0))?.wait()?.1, [2]);
    Ok(())
}

fn run(fabric: FabricKind, test: fn(&Settings) -> Result<()>) {
    let mut settings = Settings::default();
    settings.fabric = Some(fabric);
    alone::alone(|| test(&settings).unwrap());
}

macro_rules! on_both_fabrics {
    ($($name:ident: $test:ident,)*) => {$(
        mod $name {
            #[test]
            fn shm() {
                super::run(super::FabricKind::SharedMemory, super::$test);
            }

            #[test]
            #[ignore = "needs a verbs device"]
            fn verbs() {
                super::run(super::FabricKind::Verbs, super::$test);
            }
        }
    )*};
}

on_both_fabrics! {
    a_child_may_drop_nodes_buffers_and_bundles: dropping_nodes_buffers_and_bundles,
    a_child_may_drop_requests_epochs_and_windows: dropping_requests_epochs_and_windows,
    calls_on_inherited_handles_are_refused: calling,
}
