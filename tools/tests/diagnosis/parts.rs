//! Programs that hang, for ranks to play. Each says when it is about to.

use std::io::Write;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::pin::pin;
use std::task::{Context, Waker};
use std::time::Duration;

use portcullis::channel::Endpoint;
use portcullis::message::{Messenger, Tag};
use portcullis::portals::{Ack, Action, EntryOptions, MatchEntry, MemoryDescriptor, PortalOptions, Transfer};
use portcullis::window::{Assertions, LockKind, Window};
use portcullis::{Buffer, Job, Node, Rank, Result, Settings};

pub const READY: &str = "about to hang";

fn compute_for_ever() -> ! {
    println!("{READY}");
    loop {
        std::thread::park();
    }
}

#[test]
#[ignore = "a part for ranks to play"]
fn mistyped_tag() -> Result<()> {
    let job = Job::join()?;
    let (messenger, other) = (Messenger::new(&job)?, Rank(1 - job.rank().0));
    messenger.send(&[1_u64, 2, 3], other, Tag(17))?;
    println!("{READY}");
    messenger.receive(&mut [0_u64; 3], other, Tag(71)).map(drop)
}

/// Of two futures, one is dropped and the other stays pending.
#[test]
#[ignore = "a part for ranks to play"]
fn pending_future() -> Result<()> {
    let job = Job::join()?;
    let messenger = Messenger::new(&job)?;
    let mut context = Context::from_waker(Waker::noop());
    let mut dropped = Box::pin(messenger.claim_async(Rank(0), Tag(5)));
    let mut kept = pin!(messenger.start_receive(vec![0_u8], Rank(0), Tag(6))?);
    assert!(
        dropped.as_mut().poll(&mut context).is_pending() && kept.as_mut().poll(&mut context).is_pending()
    );
    drop(dropped);
    compute_for_ever()
}

/// It polls as Open MPI does. One put finds no entry, and forty are kept as unexpected.
#[test]
#[ignore = "a part for ranks to play"]
fn mistyped_match_bits() -> Result<()> {
    let job = Job::join()?;
    let (interface, other, buffer) = (job.interface()?, Rank(1 - job.rank().0), Buffer::zeroed(8)?);
    let (events, counter) = (interface.create_event_queue(64)?, interface.create_counter()?);
    let portal = interface.open_portal(None, None, PortalOptions::empty())?;
    interface.append(portal, MatchEntry::new(&buffer).matching(0xa0, 0).with(EntryOptions::USE_ONCE))?;
    interface.append(portal, MatchEntry::new(&buffer).matching(0x100, 0xff).overflow())?;
    let descriptor = interface.bind(MemoryDescriptor::new(&buffer).reporting_to(events))?;
    let put = Transfer::new(descriptor, 8, other, portal);
    interface.trigger(counter, 5, Action::Put(put))?;
    job.barrier()?;
    (0x100..0x128).try_for_each(|bits| interface.put(&put.matching(bits)))?;
    interface.put(&put.matching(0xa1).ack(Ack::Full))?;
    println!("{READY}");
    loop {
        interface.poll_events(&[events], Duration::ZERO)?;
    }
}

/// Rank 0 computes with a lock held, rank 1 wants that lock, rank 2 wants posts, and rank 3 a barrier.
#[test]
#[ignore = "a part for ranks to play"]
fn everyone_waits_for_rank_0() -> Result<()> {
    let job = Job::join()?;
    let window = Window::allocate(&job.world(), 8)?;
    let lock = || window.lock(Rank(0), LockKind::Exclusive, Assertions::empty());
    let _held = (job.rank() == Rank(0)).then(lock).transpose()?;
    job.barrier()?;
    if job.rank() == Rank(0) {
        compute_for_ever();
    }
    println!("{READY}");
    match job.rank().0 {
        1 => lock().map(drop),
        2 => window.start(&[Rank(0), Rank(3)], Assertions::empty()).map(drop),
        _ => job.group(&[Rank(0), Rank(3)])?.barrier(),
    }
}

#[test]
#[ignore = "a part for ranks to play"]
fn idle_node() -> Result<()> {
    let _node = Node::open(&Settings::from_env()?)?;
    compute_for_ever()
}

#[test]
#[ignore = "a part for ranks to play"]
fn idle_channel() -> Result<()> {
    let endpoint = Endpoint::open(&Settings::from_env()?)?;
    let listener = endpoint.listen();
    let _sender = std::iter::repeat_with(|| endpoint.connect(listener.handle())).find_map(Result::transpose);
    compute_for_ever()
}

/// Becomes another user, opens a node, and then poses as one of root's.
#[test]
#[ignore = "a part for ranks to play"]
fn another_user() -> Result<()> {
    nix::unistd::seteuid(65_534.into()).expect("the test runs as root");
    let _node = Node::open(&Settings::from_env()?)?;
    let name = format!("portcullis-inspect/0/{}/helped/1", std::process::id());
    let bait = UnixListener::bind_addr(&SocketAddr::from_abstract_name(name).unwrap()).unwrap();
    println!("{READY}");
    bait.incoming().for_each(|caller| drop(caller.unwrap().write_all(b"{}\nforged\n\0")));
    Ok(())
}

/// Joins a job, and then takes no part in it.
#[test]
#[ignore = "a part for ranks to play"]
fn idle_rank() -> Result<()> {
    let _job = Job::join()?;
    loop {
        std::thread::park();
    }
}
