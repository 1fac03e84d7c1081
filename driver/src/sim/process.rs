//! A simulated rank's view of its world, and the parts that its nodes are made from.

use std::net::Ipv4Addr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use super::exchange::Extension;
use super::scene::{Activity, Cable, SharedScene, Station};
use super::{Adapter, Pose, scheduler};
use crate::assembly::host::Host;
use crate::connection::{Connections, Rails};
use crate::error::error;
use crate::job::launcher::Launcher;
use crate::node::Worker;
use crate::node::progress::{Helper, Runner, Sleeper};
use crate::transport::rc::Rail;
use crate::{Node, ProcessId, ProgressMode, Result, Settings};

/// A rank that keeps polling in vain oversleeps by this much more each time, as a real one may be
/// descheduled. So a loop of polls gets through seconds of virtual time quickly.
const OVERSLEEP: Duration = Duration::from_nanos(10);

/// One rank of a [`World`](super::World). Methods that block are for the running rank's own.
#[derive(Clone)]
pub struct Process {
    pub(super) scene: SharedScene,
    pub(super) rank: u32,
}

impl Process {
    /// The rank that is running, if the caller is inside a world.
    pub fn current() -> Option<Self> {
        scheduler::current()
    }

    /// Its rank.
    pub fn rank(&self) -> u32 {
        self.rank
    }

    /// How many ranks the world has.
    pub fn size(&self) -> u32 {
        self.scene.lock().world.ranks
    }

    /// Another rank of the same world.
    ///
    /// # Panics
    ///
    /// If there is no such rank.
    pub fn other(&self, rank: u32) -> Self {
        assert!(rank < self.size(), "the world has no rank {rank}");
        Self { scene: self.scene.clone(), rank }
    }

    /// The virtual time.
    pub fn now(&self) -> Duration {
        self.scene.lock().now()
    }

    /// A number below `bound`, which follows from the seed.
    pub fn random(&self, bound: u64) -> u64 {
        self.scene.lock().random.u64(..bound)
    }

    /// Computes for `time`, outside the library. Its nodes' helpers go on meanwhile.
    pub fn spend(&self, time: Duration) {
        let until = self.now() + time;
        while self.block(Activity::Computing, Some(until)).is_ok() && self.now() < until {}
    }

    /// Waits until every living rank has come here. It sends nothing.
    pub fn rendezvous(&self) {
        let mut scene = self.scene.lock();
        let opening = scene.rendezvous.openings;
        scene.rendezvous.waiting.push(self.rank);
        scene.open_rendezvous_if_full();
        drop(scene);
        while self.block(Activity::AtRendezvous, None).is_ok()
            && self.scene.lock().rendezvous.openings == opening
        {}
    }

    /// Runs a future to its end. Any other executor would put the whole world to sleep.
    pub fn block_on<T>(&self, future: impl IntoFuture<Output = T>) -> T {
        let rouser = Arc::new(Rouser { process: self.clone(), woken: AtomicBool::new(false) });
        let (waker, mut future) = (Waker::from(Arc::clone(&rouser)), pin!(future.into_future()));
        loop {
            if let Poll::Ready(value) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
                return value;
            }
            while !rouser.woken.swap(false, Relaxed) && self.block(Activity::Awaiting, None).is_ok() {}
        }
    }

    /// Kills it, as `SIGKILL` would. A rank that kills itself does not come back from the call.
    pub fn kill(&self) {
        self.scene.lock().end(self.rank);
        if Self::current().is_some_and(|running| running.rank == self.rank) && !std::thread::panicking() {
            scheduler::suspend();
        }
    }

    /// Cuts its links for good, the side channel's too. It runs on, and only time-outs tell anyone.
    pub fn cut_off(&self) {
        let rails = self.scene.lock().world.rails;
        (0..rails).map(Cable::Rail).chain([Cable::SideChannel]).for_each(|cable| self.cut(cable, None));
    }

    /// Cuts one of its cables, for a time or for good.
    pub fn cut(&self, cable: Cable, time: Option<Duration>) {
        self.scene.lock().cut(self.rank, cable, time);
    }

    /// Cuts its side channel for a time, once it has sent so many more records there, and one that is lost.
    pub fn cut_after_records(&self, records: u32, time: Duration) {
        self.scene.lock().rank(self.rank).planned_cut = Some((records, time));
    }

    /// The first adapter of its latest node, with its counts and its faults.
    ///
    /// # Panics
    ///
    /// If it has opened no node.
    pub fn adapter(&self) -> Adapter {
        self.adapters().swap_remove(0)
    }

    /// All of them, likewise.
    ///
    /// # Panics
    ///
    /// If it has opened no node.
    pub fn adapters(&self) -> Vec<Adapter> {
        self.scene.lock().latest_station(self.rank).expect("the rank has opened a node").adapters.clone()
    }

    /// The id of its latest node, if it has opened one.
    pub fn id(&self) -> Option<ProcessId> {
        self.scene.lock().latest_station(self.rank).map(|station| station.id)
    }

    /// Sets the kind of adapter that its later nodes get.
    pub fn set_pose(&self, pose: Pose) {
        self.scene.lock().rank(self.rank).pose = pose;
    }

    /// Says that other pages now lie under this memory. A region that is older than that breaks a rule if it is used.
    pub fn note_new_pages(&self, memory: &[u8]) {
        self.scene.lock().network.replace_pages(memory.as_ptr(), memory.len());
    }

    /// Replaces some bytes of a packet that its next node sends. They are numbered from 0.
    pub fn damage_packet(&self, packet: u64, offset: usize, bytes: Vec<u8>) {
        self.scene
            .lock()
            .rank(self.rank)
            .damage
            .extend((offset..).zip(bytes).map(|(at, byte)| (packet, at, byte)));
    }

    /// Lets others run until it is woken, or `until` has come.
    pub(super) fn block(&self, activity: Activity, until: Option<Duration>) -> Result<()> {
        let mut scene = self.scene.lock();
        // A stack that is unwinding must not be left, so its destructors' waits fail at once.
        if std::thread::panicking() {
            scene.end(self.rank);
        }
        if scene.rank(self.rank).activity == Activity::Ended {
            return Err(error!(Aborted, "the simulated rank {} has ended", self.rank));
        }
        scene.rank(self.rank).activity = activity;
        if let Some(until) = until {
            let time = until.max(scene.now());
            scene.resume_by(self.rank, time);
        }
        drop(scene);
        assert!(Self::current().is_some_and(|it| it.rank == self.rank), "rank {} is not running", self.rank);
        scheduler::suspend();
        Ok(())
    }
}

impl Host for Process {
    fn launcher(&self, timeout: Duration) -> Box<dyn Launcher> {
        self.rank_launcher(timeout)
    }

    /// Its host and adapter are the world's to choose.
    fn open_node(&self, settings: &Settings) -> Result<Node> {
        let mut scene = self.scene.lock();
        let (host, pose, station) =
            (scene.host_of(self.rank), scene.rank(self.rank).pose, scene.stations.len());
        let id = scene.exchange.plug(host, settings)?;
        let rails = u32::from(scene.world.rails);
        let attach =
            |rail: u32| scene.network.attach(Ipv4Addr::from_bits(host.to_bits() + (rail << 16)), pose);
        let adapters = Vec::from_iter((0..rails).map(attach));
        for (packet, offset, byte) in std::mem::take(&mut scene.rank(self.rank).damage) {
            adapters[0].node().damage(packet, offset, byte);
        }
        let (nodes, manual) =
            (adapters.iter().map(|it| it.node().clone()), settings.progress == ProgressMode::Manual);
        scene.stations.push(Station::new(self.rank, id, nodes.collect(), manual));
        scene.rank(self.rank).stations.push(station);
        scene.rank(self.rank).latest = Some(station);
        scene.apply_cuts(self.rank);
        drop(scene);

        let extension = Box::new(Extension { scene: self.scene.clone(), station });
        let mut own = settings.clone();
        // A simulated job leaves the user's key file alone.
        if own.secret.is_none() {
            own.set_secret("simulated");
        }
        let rails = adapters.into_iter().map(|adapter| Rail::new(adapter.into(), None, settings));
        let rails = Rails::of(rails.collect::<Result<_, _>>()?)?;
        if self.scene.lock().world.watches_memory {
            rails.adapters.iter().for_each(|adapter| adapter.registrar.watch_memory());
        }
        let connections = Connections::over(&own, extension, rails)?;
        let bed = Box::new(Bed { process: self.clone(), station });
        Ok(Node::new(Runner::simulated(Worker::new(connections), bed), settings))
    }
}

struct Rouser {
    process: Process,
    woken: AtomicBool,
}

impl Wake for Rouser {
    fn wake(self: Arc<Self>) {
        self.woken.store(true, Relaxed);
        let (mut scene, rank) = (self.process.scene.lock(), self.process.rank);
        if scene.rank(rank).activity == Activity::Awaiting {
            scene.release([rank], 2_000);
        }
    }
}

/// Where a rank sleeps while it waits in one node.
struct Bed {
    process: Process,
    station: usize,
}

impl Sleeper for Bed {
    fn now(&self) -> Duration {
        self.process.now()
    }

    fn sleep(&self, until: Option<Duration>) -> Result<()> {
        let mut scene = self.process.scene.lock();
        let rank = scene.rank(self.process.rank);
        let oversleep = OVERSLEEP * rank.vain_sleeps;
        rank.vain_sleeps = rank.vain_sleeps.saturating_add(1);
        drop(scene);
        self.process
            .block(Activity::Waiting(self.station), until.map(|until| until.saturating_add(oversleep)))
    }

    fn adopt(&self, helper: Helper) {
        self.process.scene.lock().stations[self.station].helper = Some(helper);
    }
}
