//! The state that a world's ranks share, and the agenda of what happens next.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use portcullis_verbs::sim::{Network, Unmetered};

use super::exchange::{Exchange, Signal};
use super::launcher::Store;
use super::{Abort, Adapter, Pose, World};
use crate::ProcessId;
use crate::connection::contact::Line;
use crate::node::progress::Helper;

/// The range set aside for benchmarks, which has room for a host for every rank.
const FIRST_HOST: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);

/// A place on the agenda: a time, and a number that orders equal times.
type Slot = (Duration, u64);

pub(super) enum Action {
    /// A rank goes on.
    Resume(u32),
    /// A node's helper makes progress.
    Help(usize),
    /// Something reaches one end of a line of the side channel.
    Deliver(Line, Signal),
    /// An outage of one of a rank's networks ends.
    Restore(u32, Cable),
}

/// One of a rank's ways into the network.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cable {
    /// That of the adapter with this number.
    Rail(u8),
    /// That of first contact.
    SideChannel,
}

/// What a rank is doing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Activity {
    /// It runs, or spends time, outside the library.
    Computing,
    /// It is blocked in a wait of this node.
    Waiting(usize),
    Awaiting,
    AtRendezvous,
    AtFence,
    /// It has returned, or been killed.
    Ended,
}

pub(super) struct Rank {
    pub activity: Activity,
    /// Its open nodes, and the one that it opened last.
    pub stations: Vec<usize>,
    pub latest: Option<usize>,
    pub pose: Pose,
    /// Its cables that are cut, once for each outage.
    pub cuts: Vec<Cable>,
    /// After how many more records its side channel is cut, and for how long.
    pub planned_cut: Option<(u32, Duration)>,
    /// What is done to the packets of its next node, as for [`Adapter::damage`].
    pub damage: Vec<(u64, usize, u8)>,
    /// Its sleeps since one of its nodes last had news.
    pub vain_sleeps: u32,
    /// When its processor has done all that it was charged for.
    pub busy_until: Duration,
    turn: Option<Slot>,
}

/// A node. Its adapters' indices follow each other, and those of the nodes before it.
pub(super) struct Station {
    pub rank: u32,
    pub id: ProcessId,
    pub adapters: Vec<Adapter>,
    pub helper: Option<Helper>,
    /// Whether progress is made only inside the application's calls.
    pub manual: bool,
    /// Whether one of its descriptors would be readable.
    pub alarmed: bool,
    turn: Option<Slot>,
}

impl Station {
    pub fn new(rank: u32, id: ProcessId, adapters: Vec<Adapter>, manual: bool) -> Self {
        Self { rank, id, adapters, helper: None, manual, alarmed: false, turn: None }
    }
}

/// Ranks that wait for the rest.
#[derive(Default)]
pub(super) struct Gate {
    pub waiting: Vec<u32>,
    pub openings: u64,
}

pub(super) struct Scene {
    pub world: World,
    pub network: Network,
    pub random: fastrand::Rng,
    pub ranks: Vec<Rank>,
    pub living: u32,
    pub stations: Vec<Station>,
    pub exchange: Exchange,
    pub store: Store,
    pub rendezvous: Gate,
    pub abort: Option<Abort>,
    agenda: BTreeMap<Slot, Action>,
    scheduled: u64,
}

/// The lock is never held while a rank or a helper runs.
#[derive(Clone)]
pub(super) struct SharedScene(Arc<Mutex<Scene>>);

impl SharedScene {
    pub fn new(world: &World) -> Self {
        let mut random = fastrand::Rng::with_seed(world.seed);
        let rank = |_| Rank {
            activity: Activity::Computing,
            stations: Vec::new(),
            latest: None,
            pose: world.pose,
            cuts: Vec::new(),
            planned_cut: None,
            damage: Vec::new(),
            vain_sleeps: 0,
            busy_until: Duration::ZERO,
            turn: None,
        };
        let network = Network::new(random.u64(..));
        network.set_costs(world.costs);
        Self(Arc::new(Mutex::new(Scene {
            world: *world,
            network,
            random,
            ranks: (0..world.ranks).map(rank).collect(),
            living: world.ranks,
            stations: Vec::new(),
            exchange: Exchange::default(),
            store: Store::default(),
            rendezvous: Gate::default(),
            abort: None,
            agenda: BTreeMap::new(),
            scheduled: 0,
        })))
    }

    pub fn lock(&self) -> Unmetered<'_, Scene> {
        Unmetered::lock(&self.0)
    }
}

impl Scene {
    pub fn now(&self) -> Duration {
        self.network.now()
    }

    pub fn rank(&mut self, rank: u32) -> &mut Rank {
        &mut self.ranks[rank as usize]
    }

    pub fn latest_station(&self, rank: u32) -> Option<&Station> {
        self.ranks[rank as usize].latest.map(|latest| &self.stations[latest])
    }

    pub fn host_of(&self, rank: u32) -> Ipv4Addr {
        Ipv4Addr::from_bits(FIRST_HOST.to_bits() + rank / self.world.ranks_per_host)
    }

    pub fn station_of(&self, adapter: usize) -> usize {
        adapter / usize::from(self.world.rails)
    }

    /// Silences the adapters whose cables are cut, and no others.
    pub fn apply_cuts(&self, rank: u32) {
        let Rank { cuts, stations, .. } = &self.ranks[rank as usize];
        for (rail, adapter) in
            stations.iter().flat_map(|&station| (0..).zip(&self.stations[station].adapters))
        {
            adapter.set_silent(cuts.contains(&Cable::Rail(rail)));
        }
    }

    /// Cuts a cable, for a time or for good.
    pub fn cut(&mut self, rank: u32, cable: Cable, time: Option<Duration>) {
        if cable == Cable::SideChannel && !self.silence_lines(rank, time) {
            return;
        }
        self.rank(rank).cuts.push(cable);
        self.apply_cuts(rank);
        if let Some(time) = time {
            self.schedule(self.now() + time, Action::Restore(rank, cable));
        }
    }

    pub fn restore(&mut self, rank: u32, cable: Cable) {
        let cuts = &mut self.rank(rank).cuts;
        cuts.iter().position(|&cut| cut == cable).map(|place| cuts.swap_remove(place));
        self.apply_cuts(rank);
    }

    /// A random time, at most `nanoseconds` from now.
    pub fn within(&mut self, nanoseconds: u64) -> Duration {
        self.now() + Duration::from_nanos(self.random.u64(1..=nanoseconds))
    }

    pub fn schedule(&mut self, time: Duration, action: Action) -> Slot {
        self.scheduled += 1;
        self.agenda.insert((time, self.scheduled), action);
        (time, self.scheduled)
    }

    /// Moves the action in `turn` forward to `time`, unless it comes sooner already.
    fn bring_forward(&mut self, turn: Option<Slot>, time: Duration, action: Action) -> Option<Slot> {
        match turn {
            Some((planned, _)) if planned <= time => return turn,
            Some(slot) => _ = self.agenda.remove(&slot),
            None => {}
        }
        Some(self.schedule(time, action))
    }

    pub fn resume_by(&mut self, rank: u32, time: Duration) {
        let Rank { activity, turn, .. } = *self.rank(rank);
        if activity != Activity::Ended {
            self.rank(rank).turn = self.bring_forward(turn, time, Action::Resume(rank));
        }
    }

    pub fn help_by(&mut self, station: usize, time: Duration) {
        self.stations[station].turn =
            self.bring_forward(self.stations[station].turn, time, Action::Help(station));
    }

    /// A rank that waits in the node reacts at once. A helper thread has to wake up first.
    pub fn help_soon(&mut self, station: usize) {
        let time = match self.is_waited_in(station) {
            true if self.world.costs.is_steady => self.now(),
            true => self.within(200),
            false => self.within(50_000),
        };
        self.help_by(station, time);
    }

    pub fn alarm(&mut self, station: usize) {
        self.stations[station].alarmed = true;
        self.help_soon(station);
    }

    pub fn is_waited_in(&self, station: usize) -> bool {
        self.ranks[self.stations[station].rank as usize].activity == Activity::Waiting(station)
    }

    pub fn next_time(&self) -> Option<Duration> {
        self.agenda.first_key_value().map(|(&(time, _), _)| time)
    }

    pub fn take_next(&mut self) -> Option<Action> {
        let (_, action) = self.agenda.pop_first()?;
        match action {
            Action::Resume(rank) => self.rank(rank).turn = None,
            Action::Help(station) => self.stations[station].turn = None,
            Action::Deliver(..) | Action::Restore(..) => {}
        }
        Some(action)
    }

    /// Puts an action off while its rank's processor is busy, and says whether it did.
    pub fn puts_off(&mut self, action: &Action) -> bool {
        let (now, busy_until) = (self.now(), |scene: &Self, rank: u32| scene.ranks[rank as usize].busy_until);
        match *action {
            Action::Resume(rank) if busy_until(self, rank) > now => {
                self.resume_by(rank, busy_until(self, rank))
            }
            Action::Help(station) if busy_until(self, self.stations[station].rank) > now => {
                self.help_by(station, busy_until(self, self.stations[station].rank));
            }
            _ => return false,
        }
        true
    }

    /// Lets ranks go on, in any order and up to `spread` nanoseconds apart.
    pub fn release(&mut self, ranks: impl IntoIterator<Item = u32>, spread: u64) {
        for rank in ranks {
            let time = self.within(spread);
            self.resume_by(rank, time);
        }
    }

    pub fn open_rendezvous_if_full(&mut self) {
        if self.rendezvous.waiting.len() >= self.living as usize {
            self.rendezvous.openings += 1;
            let waiting = std::mem::take(&mut self.rendezvous.waiting);
            self.release(waiting, 2_000);
        }
    }

    /// Ends a rank's process: its adapters stop, and its kernel closes its sockets.
    pub fn end(&mut self, rank: u32) {
        let state = self.rank(rank);
        let (turn, stations) = (state.turn.take(), state.stations.clone());
        if std::mem::replace(&mut state.activity, Activity::Ended) == Activity::Ended {
            return;
        }
        turn.map(|slot| self.agenda.remove(&slot));
        for station in stations {
            self.stations[station].adapters.iter().for_each(Adapter::kill);
            self.unplug(station);
        }
        self.living -= 1;
        self.rendezvous.waiting.retain(|&waiting| waiting != rank);
        self.open_rendezvous_if_full();
    }

    /// The ranks that have not ended, and what each is doing.
    pub fn unfinished(&self) -> Vec<(u32, &'static str)> {
        let describe = |(rank, state): (u32, &Rank)| match state.activity {
            Activity::Computing => Some((rank, "computes")),
            Activity::Waiting(_) => Some((rank, "waits in the library")),
            Activity::Awaiting => Some((rank, "awaits a future")),
            Activity::AtRendezvous => Some((rank, "waits at a rendezvous")),
            Activity::AtFence => Some((rank, "waits at the launcher's fence")),
            Activity::Ended => None,
        };
        (0..).zip(&self.ranks).filter_map(describe).collect()
    }
}
