//! The side channel, in memory. It behaves as TCP does, and is much slower than the adapter.

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::scene::{Action, Cable, Scene, SharedScene};
use crate::connection::contact::{ConnectionManager, Credentials, Identity, Line, LineEvent, Medium, Record};
use crate::error::error;
use crate::{ProcessId, Result, Settings};

const FIRST_PORT: u16 = 40_000;
const FIRST_PROCESS: u32 = 1000;
const USER: u32 = 1000;

/// The longest flight of a record, in nanoseconds, and of one in eight.
const FLIGHT: u64 = 60_000;
const SLOW_FLIGHT: u64 = 600_000;

/// What reaches one end of a line. The other end is `line ^ 1`.
pub(super) enum Signal {
    /// A call for whoever has this id.
    Ring(ProcessId),
    Answered,
    Heard(Box<Record>),
    Closed(Option<io::ErrorKind>),
}

/// An end of a line that is still open.
struct End {
    station: usize,
    /// When the last thing that it sent arrives. Nothing passes that.
    busy_until: Duration,
}

/// A station's part of the exchange.
struct Socket {
    inbox: VecDeque<(Line, Signal)>,
    lines: BTreeSet<Line>,
    timeout: Duration,
}

#[derive(Default)]
pub(super) struct Exchange {
    listeners: FxHashMap<ProcessId, usize>,
    /// How many ports each host has given out.
    ports: FxHashMap<Ipv4Addr, u16>,
    sockets: Vec<Socket>,
    ends: FxHashMap<Line, End>,
    next_line: Line,
}

impl Exchange {
    /// Gives the next station its id.
    pub fn plug(&mut self, host: Ipv4Addr, settings: &Settings) -> Result<ProcessId> {
        let given = self.ports.entry(host).or_default();
        let fresh = std::iter::repeat_with(|| {
            *given = (*given + 1) % (u16::MAX - FIRST_PORT);
            FIRST_PORT + *given
        });
        let tries = if settings.port.is_some() { 1 } else { usize::from(u16::MAX - FIRST_PORT) };
        let mut ids = settings.port.into_iter().chain(fresh).take(tries).map(|port| ProcessId { host, port });
        let id = ids.find(|id| !self.listeners.contains_key(id)).ok_or_else(|| {
            error!(InUse, "cannot listen on {host}:{}: Address already in use", settings.port.unwrap_or(0))
        })?;
        self.listeners.insert(id, self.sockets.len());
        self.sockets.push(Socket {
            inbox: VecDeque::new(),
            lines: BTreeSet::new(),
            timeout: settings.timeout,
        });
        Ok(id)
    }

    fn open(&mut self, line: Line, station: usize) {
        self.ends.insert(line, End { station, busy_until: Duration::ZERO });
        self.sockets[station].lines.insert(line);
    }
}

impl Scene {
    fn is_cut_off(&self, station: usize) -> bool {
        self.ranks[self.stations[station].rank as usize].cuts.contains(&Cable::SideChannel)
    }

    fn arrival(&mut self) -> Duration {
        if self.random.u8(..8) == 0 { self.within(SLOW_FLIGHT) } else { self.within(FLIGHT) }
    }

    /// Sends `signal` from one end of a line to the other.
    fn transmit(&mut self, line: Line, signal: Signal) {
        let arrival = self.arrival();
        let Some(end) = self.exchange.ends.get_mut(&line) else { return };
        end.busy_until = end.busy_until.max(arrival);
        let (time, station) = (end.busy_until, end.station);
        if !self.is_cut_off(station) {
            self.schedule(time, Action::Deliver(line ^ 1, signal));
        }
    }

    fn time_out(&mut self, line: Line) {
        if let Some(end) = self.exchange.ends.get(&line) {
            let time = self.now() + self.exchange.sockets[end.station].timeout;
            self.schedule(time, Action::Deliver(line, Signal::Closed(Some(io::ErrorKind::TimedOut))));
        }
    }

    pub fn deliver(&mut self, line: Line, signal: Signal) {
        if let Signal::Ring(id) = signal {
            match self.exchange.listeners.get(&id) {
                Some(&station) if self.is_cut_off(station) => return self.time_out(line ^ 1),
                Some(&station) => self.exchange.open(line, station),
                None => {
                    let (time, refused) = (self.arrival(), Some(io::ErrorKind::ConnectionRefused));
                    self.schedule(time, Action::Deliver(line ^ 1, Signal::Closed(refused)));
                    return;
                }
            }
            self.transmit(line, Signal::Answered);
        }
        let Some(&End { station, .. }) = self.exchange.ends.get(&line) else { return };
        if !self.is_cut_off(station) || matches!(signal, Signal::Closed(Some(io::ErrorKind::TimedOut))) {
            self.exchange.sockets[station].inbox.push_back((line, signal));
            self.alarm(station);
        }
    }

    fn hang_up(&mut self, line: Line) {
        self.transmit(line, Signal::Closed(None));
        if let Some(end) = self.exchange.ends.remove(&line) {
            let socket = &mut self.exchange.sockets[end.station];
            socket.lines.remove(&line);
            socket.inbox.retain(|(pending, _)| *pending != line);
        }
    }

    /// Closes a station's lines, and frees its id.
    pub fn unplug(&mut self, station: usize) {
        let id = self.stations[station].id;
        if self.exchange.listeners.get(&id) == Some(&station) {
            self.exchange.listeners.remove(&id);
        }
        self.exchange.sockets[station].lines.clone().into_iter().for_each(|line| self.hang_up(line));
    }

    /// Has a rank's lines time out, unless TCP would ride out an outage of this length. Says whether they do.
    pub fn silence_lines(&mut self, rank: u32, outage: Option<Duration>) -> bool {
        let stations = self.rank(rank).stations.clone();
        if stations.iter().any(|&it| outage.is_some_and(|time| time <= self.exchange.sockets[it].timeout)) {
            return false;
        }
        for line in Vec::from_iter(stations.iter().flat_map(|&it| self.exchange.sockets[it].lines.clone())) {
            self.time_out(line);
            self.time_out(line ^ 1);
        }
        true
    }
}

/// One node's access to the exchange.
pub(super) struct Extension {
    pub scene: SharedScene,
    pub station: usize,
}

impl ConnectionManager for Extension {
    fn id(&self) -> ProcessId {
        self.scene.lock().stations[self.station].id
    }

    fn identity(&self) -> Identity {
        let scene = self.scene.lock();
        let (rank, ranks_per_host) = (scene.stations[self.station].rank, scene.world.ranks_per_host);
        drop(scene);
        Identity { host: format!("host{}", rank / ranks_per_host), process: FIRST_PROCESS + rank, user: USER }
    }

    fn now(&self) -> Duration {
        self.scene.lock().now()
    }

    fn random(&mut self) -> [u8; 16] {
        self.scene.lock().random.u128(..).to_le_bytes()
    }

    fn dial(&mut self, to: ProcessId, _medium: Medium) -> io::Result<Line> {
        let mut scene = self.scene.lock();
        let line = scene.exchange.next_line;
        scene.exchange.next_line += 2;
        scene.exchange.open(line, self.station);
        scene.transmit(line, Signal::Ring(to));
        if scene.is_cut_off(self.station) {
            scene.time_out(line);
        }
        Ok(line)
    }

    fn credentials(&self, _line: Line) -> Option<Credentials> {
        None
    }

    fn send(&mut self, line: Line, record: &Record, _files: &[BorrowedFd<'_>]) -> io::Result<()> {
        // The box is made and freed under the lock, so that it is charged to neither rank.
        let mut scene = self.scene.lock();
        scene.transmit(line, Signal::Heard(Box::new(record.clone())));
        let rank = scene.stations[self.station].rank;
        match &mut scene.rank(rank).planned_cut {
            &mut Some((0, time)) => {
                scene.rank(rank).planned_cut = None;
                scene.cut(rank, Cable::SideChannel, Some(time));
            }
            Some((left, _)) => *left -= 1,
            None => {}
        }
        Ok(())
    }

    fn hang_up(&mut self, line: Line) {
        self.scene.lock().hang_up(line);
    }

    fn next(&mut self) -> Option<LineEvent> {
        let mut scene = self.scene.lock();
        let inbox = &mut scene.exchange.sockets[self.station].inbox;
        let ((line, signal), more) = (inbox.pop_front()?, !inbox.is_empty());
        if more {
            scene.alarm(self.station);
        }
        Some(match signal {
            Signal::Ring(_) => LineEvent::Incoming(line, Medium::Network),
            Signal::Answered => LineEvent::Answered(line),
            Signal::Closed(cause) => LineEvent::Closed(line, cause.map(io::Error::from)),
            Signal::Heard(boxed) => {
                let record = Record::clone(&boxed);
                drop((boxed, scene));
                LineEvent::Heard(line, Box::new(record), Vec::new())
            }
        })
    }
}

impl Drop for Extension {
    fn drop(&mut self) {
        let mut scene = self.scene.lock();
        scene.unplug(self.station);
        let rank = scene.stations[self.station].rank;
        scene.rank(rank).stations.retain(|&open| open != self.station);
    }
}
