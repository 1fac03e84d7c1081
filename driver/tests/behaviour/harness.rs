//! Runs a test's ranks on a fabric.

use std::time::Duration;

use portcullis::portals::{
    DescriptorHandle, Event, EventKind, EventQueue, Interface, MemoryDescriptor, Portal, PortalOptions,
};
use portcullis::sim::{Pose, Process, World};
use portcullis::{Buffer, ErrorKind, FabricKind, Job, Result, Settings};

/// Ends a wait that would otherwise hang the suite. No test that passes comes near it.
pub const TIMEOUT: Duration = Duration::from_secs(60);

/// Lengths on both sides of each change of protocol: inline, one frame, several, offered.
pub const SIZES: [usize; 11] = [0, 1, 8, 17, 300, 8192, 8193, 16_385, 32_768, 70_001, 600_000];

/// Declares tests that take a [`Fabric`], and runs each on all of them.
///
/// Simulated ranks take turns on one thread, so a test must [`compute`] in place of sleeping. One
/// that needs threads, processes or the real clock is marked `#[not_simulated]`. One that needs
/// every thread of its process to be idle is marked `#[alone]`.
macro_rules! on_every_fabric {
    ($($(#[$mark:ident])* fn $name:ident($fabric:ident) $body:block)*) => {$(
        mod $name {
            use super::*;
            use crate::harness::Fabric;

            fn behaviour($fabric: Fabric) $body

            #[test]
            fn shm() {
                on_every_fabric!(@real behaviour(Fabric::SharedMemory), $($mark)*);
            }

            #[test]
            fn tcp() {
                on_every_fabric!(@real behaviour(Fabric::Tcp), $($mark)*);
            }

            #[test]
            #[ignore = "needs a verbs device"]
            fn verbs() {
                on_every_fabric!(@real behaviour(Fabric::Verbs), $($mark)*);
            }

            on_every_fabric!(@simulated $($mark)*);
        }
    )*};
    (@real $test:expr, alone $($mark:ident)?) => { crate::alone::alone(|| $test) };
    (@real $test:expr, $(not_simulated)?) => { $test };
    (@simulated $(alone)? not_simulated) => {};
    (@simulated $(alone)?) => {
        #[test]
        fn simulated() {
            Fabric::simulated().for_each(behaviour);
        }
    };
}

/// Keeps a rank away from the library for a while, on the real or the virtual clock.
pub fn compute(time: Duration) {
    Process::current().map_or_else(|| std::thread::sleep(time), |process| process.spend(time));
}

/// Runs a future to its end, on a real or a simulated rank.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    match Process::current() {
        Some(process) => process.block_on(future),
        None => crate::progress::block_on(future, || ()),
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fabric {
    SharedMemory,
    Verbs,
    Tcp,
    /// The seed also picks the kind of adapter.
    Simulated {
        seed: u64,
    },
}

impl Fabric {
    /// One seed for each kind of adapter, or those in `SIM_SEEDS`, such as `100..200`.
    pub fn simulated() -> impl Iterator<Item = Self> {
        crate::seeds::seeds(Pose::catalogue().len() as u64).map(|seed| Self::Simulated { seed })
    }

    /// Settings that force this fabric.
    pub fn settings(self) -> Settings {
        let mut settings = Settings::from_env().unwrap();
        settings.fabric = Some(match self {
            Self::SharedMemory => FabricKind::SharedMemory,
            Self::Tcp => FabricKind::Tcp,
            _ => FabricKind::Verbs,
        });
        settings.address = settings.address.or((self == Self::Tcp).then_some([127, 0, 0, 1].into()));
        settings
    }

    /// Runs `body` on each of `ranks` ranks, and keeps them all until the last has finished.
    pub fn run<T: Send>(self, ranks: u32, body: impl Fn(&Job) -> Result<T> + Sync) -> Vec<T> {
        self.run_with(ranks, &self.settings(), |job| {
            body(job).and_then(|value| job.barrier().map(|()| value))
        })
    }

    /// Runs `body` on each of `ranks` ranks, which leave as they finish.
    pub fn run_with<T: Send>(
        self,
        ranks: u32,
        settings: &Settings,
        body: impl Fn(&Job) -> Result<T> + Sync,
    ) -> Vec<T> {
        let Self::Simulated { seed } = self else { return Job::in_threads(ranks, settings, body).unwrap() };
        let poses = Pose::catalogue();
        let (name, pose) = poses[seed as usize % poses.len()];
        // Shown if the test fails, in the world or after it.
        println!("on a simulated {name} adapter; replay with SIM_SEEDS={seed}..{}", seed + 1);
        let world = World::new(ranks, seed).with_pose(pose);
        // Soft-RoCE is special only between hosts.
        let world = if pose.is_software { world.with_ranks_per_host(1) } else { world };
        let outcome = world.run(|_| body(&Job::join_with(settings).unwrap()).unwrap()).unwrap();
        assert_eq!(outcome.abort, None);
        outcome.ranks.into_iter().filter_map(|rank| rank.value).collect()
    }
}

#[track_caller]
pub fn assert_refused<T>(outcome: Result<T>, kind: ErrorKind, words: &str) {
    let Err(error) = outcome else { panic!("it was not refused with {words:?}") };
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

/// Bytes that differ from place to place, and from seed to seed.
pub fn pattern(seed: usize, length: usize) -> Vec<u8> {
    (0..length)
        .map(|index| (index ^ index >> 8 ^ index >> 16).wrapping_mul(31).wrapping_add(seed * 7 + 1) as u8)
        .collect()
}

/// An interface with one portal, and a queue for each side of an operation.
pub struct Bench {
    pub interface: Interface,
    pub portal: Portal,
    pub incoming: EventQueue,
    pub outgoing: EventQueue,
}

impl Bench {
    pub fn new(job: &Job) -> Result<Self> {
        Self::on(job.interface()?, PortalOptions::empty(), 1 << 20)
    }

    pub fn on(interface: Interface, options: PortalOptions, capacity: usize) -> Result<Self> {
        let (incoming, outgoing) =
            (interface.create_event_queue(capacity)?, interface.create_event_queue(1 << 20)?);
        let portal = interface.open_portal(None, Some(incoming), options)?;
        Ok(Self { interface, portal, incoming, outgoing })
    }

    /// Binds a descriptor that reports to the outgoing queue.
    pub fn bind(&self, buffer: &Buffer) -> Result<DescriptorHandle> {
        self.interface.bind(MemoryDescriptor::new(buffer).reporting_to(self.outgoing))
    }

    /// The next event at the target, which must be of this kind.
    #[track_caller]
    pub fn incoming(&self, kind: EventKind) -> Event {
        let event = self.interface.wait_event(self.incoming, TIMEOUT).unwrap();
        assert_eq!(event.kind, kind, "{event:?}");
        event
    }

    /// The next event of this kind at the initiator. Only successful sends may come before it.
    #[track_caller]
    pub fn outgoing(&self, kind: EventKind) -> Event {
        loop {
            let event = self.interface.wait_event(self.outgoing, TIMEOUT).unwrap();
            if event.kind == kind {
                return event;
            }
            assert_eq!((event.kind, event.failure), (EventKind::Send, None), "{event:?}");
        }
    }

    #[track_caller]
    pub fn assert_nothing_incoming(&self) {
        assert_eq!(self.interface.poll_events(&[self.incoming], Duration::ZERO).unwrap(), None);
    }
}
