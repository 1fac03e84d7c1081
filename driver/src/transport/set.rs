//! The transports that a worker has open. This is the one place that tells them apart.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use portcullis_verbs::{Endpoint, Gid};

use super::rc::Rc;
use super::shm::{self, Shm};
use super::tcp::Tcp;
use super::{Events, Grant, Pace, Peer, Read, Receiver, Shape, Traits, Transport};
use crate::Result;
use crate::error::error;
use crate::forking::Socket;
use crate::hint::cold_path;
use crate::memory::Exposed;

/// The path to one peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Link(Place);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
enum Place {
    /// A rail's number, and an index there.
    Rc(u8, u32),
    Shm(u32),
    Tcp(u32),
}

impl Link {
    /// The number of the rail that it is on, if it is a queue pair.
    #[inline]
    pub fn rail(self) -> Option<u8> {
        if let Place::Rc(rail, _) = self.0 { Some(rail) } else { None }
    }
}

pub(crate) struct Transports {
    shm: Shm,
    /// One for each rail of the context, by its number.
    rails: Vec<Rc>,
    /// A bit for each rail that has ever had a link. The others are not polled.
    used: u32,
    /// The rail that is being polled, or was last. It is no rail's number until one is used.
    polled_rail: usize,
    /// Whether there is TCP, or more than one rail in use.
    has_further: bool,
    tcp: Option<Box<Tcp>>,
    pub events: Events,
}

/// Takes the frames of all transports.
pub(crate) trait Sink {
    fn transports(&mut self) -> &mut Transports;

    fn on_frame(&mut self, peer: Peer, kind: u8, frame: &[u8]);
}

impl<S: Sink> Receiver<Shm> for S {
    #[inline(always)]
    fn transport(&mut self) -> (&mut Shm, &mut Events) {
        let Transports { shm, events, .. } = self.transports();
        (shm, events)
    }

    #[inline(always)]
    fn on_frame(&mut self, peer: Peer, kind: u8, frame: &[u8]) {
        Sink::on_frame(self, peer, kind, frame);
    }
}

impl<S: Sink> Receiver<Tcp> for S {
    #[inline(always)]
    fn transport(&mut self) -> (&mut Tcp, &mut Events) {
        let Transports { tcp, events, .. } = self.transports();
        (tcp.as_mut().expect("only an open transport is polled"), events)
    }

    #[inline(always)]
    fn on_frame(&mut self, peer: Peer, kind: u8, frame: &[u8]) {
        Sink::on_frame(self, peer, kind, frame);
    }
}

impl<S: Sink> Receiver<Rc> for S {
    #[inline(always)]
    fn transport(&mut self) -> (&mut Rc, &mut Events) {
        let Transports { rails, polled_rail, events, .. } = self.transports();
        (&mut rails[*polled_rail], events)
    }

    #[inline(always)]
    fn on_frame(&mut self, peer: Peer, kind: u8, frame: &[u8]) {
        Sink::on_frame(self, peer, kind, frame);
    }
}

/// Calls a method of the transport that has a link, with the link's index as its first argument.
macro_rules! on_link {
    ($set:ident.$borrow:ident(), $link:expr, $method:ident($($argument:expr),*)) => {
        match $link.0 {
            Place::Shm(index) => $set.shm.$method(index as usize, $($argument),*),
            Place::Tcp(index) => {
                $set.tcp.$borrow().expect("a link's transport is open").$method(index as usize, $($argument),*)
            }
            Place::Rc(rail, index) => $set.rails[usize::from(rail)].$method(index as usize, $($argument),*),
        }
    };
}

impl Transports {
    pub fn new(rails: Vec<Rc>, tcp: Option<Tcp>) -> Self {
        Self {
            shm: Shm::default(),
            rails,
            used: 0,
            polled_rail: usize::MAX,
            has_further: tcp.is_some(),
            tcp: tcp.map(Box::new),
            events: Events::default(),
        }
    }

    #[inline(always)]
    pub fn try_send(&mut self, link: &Option<Link>, shape: Shape, fill: impl FnOnce(&mut [u8])) -> bool {
        let Self { shm, rails, tcp, events, .. } = self;
        if let &Some(Link(Place::Rc(rail, index))) = link {
            return rails[usize::from(rail)].try_send(index as usize, shape, events, fill);
        }
        // Reading the link afresh keeps these cases out of a table of jumps.
        match (std::hint::black_box(link), tcp) {
            (&Some(Link(Place::Shm(index))), _) => shm.try_send(index as usize, shape, events, fill),
            (&Some(Link(Place::Tcp(index))), Some(tcp)) => {
                cold_path();
                tcp.try_send(index as usize, shape, events, fill)
            }
            _ => {
                cold_path();
                false
            }
        }
    }

    #[inline(always)]
    pub fn poll(sink: &mut impl Sink, pace: Pace) -> bool {
        let mut worked = sink.transports().shm.has_links() && Shm::poll(sink, pace);
        let Self { polled_rail, ref rails, .. } = *sink.transports();
        if polled_rail < rails.len() {
            worked |= Rc::poll(sink, pace);
        }
        if sink.transports().has_further {
            worked |= Self::poll_further(sink);
        }
        worked
    }

    /// Polls all but the rail that has just been.
    #[cold]
    fn poll_further(sink: &mut impl Sink) -> bool {
        let pace = Pace::Thorough;
        let Self { used, polled_rail, .. } = *sink.transports();
        let (mut worked, mut unpolled) = (false, used & !1_u32.wrapping_shl(polled_rail as u32));
        while unpolled != 0 {
            sink.transports().polled_rail = unpolled.trailing_zeros() as usize;
            worked |= Rc::poll(sink, pace);
            unpolled &= unpolled - 1;
        }
        worked | (sink.transports().tcp.is_some() && Tcp::poll(sink, pace))
    }

    pub fn grant(&mut self, link: Link, piece: Exposed) -> Grant {
        on_link!(self.as_mut(), link, grant(piece))
    }

    pub fn post_grants(&mut self, link: Link, is_awaited: bool) -> u64 {
        on_link!(self.as_mut(), link, post_grants(is_awaited, &mut self.events))
    }

    pub fn has_done(&self, link: Link, count: u64) -> bool {
        on_link!(self.as_ref(), link, has_done(count))
    }

    pub fn revoke(&mut self, link: Link, grant: u32) {
        on_link!(self.as_mut(), link, revoke(grant, &mut self.events))
    }

    pub fn read(&mut self, link: Link, read: Read) {
        on_link!(self.as_mut(), link, read(read, &mut self.events))
    }

    pub fn hold(&mut self) {
        self.shm.hold();
        self.tcp.iter_mut().for_each(|tcp| tcp.hold());
        self.rails.iter_mut().for_each(Rc::hold);
    }

    pub fn flush(&mut self) {
        self.shm.flush(&mut self.events);
        if let Some(tcp) = &mut self.tcp {
            tcp.flush(&mut self.events);
        }
        for rc in &mut self.rails {
            rc.flush(&mut self.events);
        }
    }

    pub fn arm(&mut self) -> bool {
        let needs_barrier =
            self.shm.arm(&mut self.events) | self.tcp.as_mut().is_some_and(|tcp| tcp.arm(&mut self.events));
        self.rails.iter_mut().fold(needs_barrier, |so_far, rc| so_far | rc.arm(&mut self.events))
    }

    pub fn nudge(&mut self) {
        self.shm.nudge();
        self.rails.iter_mut().for_each(Rc::nudge);
    }

    pub fn has_unread(&mut self, link: Link) -> bool {
        on_link!(self.as_mut(), link, has_unread())
    }

    pub fn is_flushed(&mut self, link: Link) -> bool {
        on_link!(self.as_mut(), link, is_flushed(&mut self.events))
    }

    pub fn close(&mut self, link: Link, is_orderly: bool) {
        on_link!(self.as_mut(), link, close(is_orderly, &mut self.events))
    }

    pub fn traits(&self, link: Link) -> Traits {
        on_link!(self.as_ref(), link, traits())
    }

    /// While this is on, frames may be packed together and wait for [`Self::flush`].
    pub fn set_bundling(&mut self, is_bundling: bool) {
        self.rails.iter_mut().for_each(|rc| rc.set_bundling(is_bundling));
        self.tcp.iter_mut().for_each(|tcp| tcp.set_bundling(is_bundling));
    }

    /// Serves the device's events, and with the time and the time-out, its timers.
    pub fn attend(&mut self, clock: Option<(Duration, Duration)>) {
        for rc in &mut self.rails {
            rc.attend(clock, &mut self.events);
        }
        if let (Some(tcp), Some((now, timeout))) = (&mut self.tcp, clock) {
            tcp.attend(now, timeout, &mut self.events);
        }
    }

    /// When [`Self::attend`] is next due.
    pub fn deadline(&self) -> Option<Duration> {
        self.rails
            .iter()
            .filter_map(Rc::deadline)
            .chain(self.tcp.as_ref().and_then(|tcp| tcp.deadline()))
            .min()
    }

    /// Why a rail's adapter has failed for good, if it has.
    pub fn failure_of(&self, rail: u8) -> Option<&str> {
        self.rails.get(usize::from(rail))?.failure()
    }

    /// What is wrong with our own adapter, if that could explain the failure of `link`, or of a link yet to be made.
    pub fn outage(&self, link: Option<Link>) -> Option<&str> {
        match link {
            Some(link) => self.rails[usize::from(link.rail()?)].outage(),
            None => self.rails.iter().find_map(Rc::outage),
        }
    }
}

/// Making links, and work that only an adapter can do.
impl Transports {
    pub fn create_segment(&mut self, end: shm::End) -> io::Result<Arc<File>> {
        self.shm.create_segment(end)
    }

    pub fn add_ring(&mut self, link: shm::Link) -> Link {
        Link(Place::Shm(self.shm.insert(link) as u32))
    }

    pub fn has_tcp(&self) -> bool {
        self.tcp.is_some()
    }

    pub fn add_stream(&mut self, socket: Socket, peer: Peer) -> Result<Link> {
        let tcp = self.tcp.as_mut().ok_or_else(|| error!(Setting, "TCP was not asked for"))?;
        tcp.insert(socket, peer).map(|index| Link(Place::Tcp(index as u32)))
    }

    /// Makes a queue pair, which carries nothing until it is [connected](Rc::connect).
    pub fn add_queue_pair(
        &mut self,
        peer: Peer,
        (rail, gid): (u8, Option<Gid>),
        sequence: u32,
    ) -> Result<(Link, Endpoint)> {
        let rc = self
            .rails
            .get_mut(usize::from(rail))
            .ok_or_else(|| error!(Device, "no RDMA adapter is in use"))?;
        self.used |= 1 << rail;
        if self.used.is_power_of_two() {
            self.polled_rail = rail.into();
        }
        self.has_further |= !self.used.is_power_of_two();
        rc.open(peer, gid, sequence).map(|(index, endpoint)| (Link(Place::Rc(rail, index as u32)), endpoint))
    }

    pub fn has_queue_pairs(&self) -> bool {
        self.used != 0
    }

    /// The transport of each rail, by its number.
    pub fn rails(&self) -> &[Rc] {
        &self.rails
    }

    /// The transport of the direct rail.
    #[inline(always)]
    pub fn rdma_mut(&mut self) -> Option<&mut Rc> {
        self.rails.first_mut()
    }

    /// The transport and the index of a link, if it can do RDMA writes and atomics.
    #[inline(always)]
    pub fn queue_pair(&self, link: Option<Link>) -> Option<(&Rc, usize)> {
        let Some(Link(Place::Rc(rail, index))) = link else { return None };
        Some((self.rails.get(usize::from(rail))?, index as usize))
    }

    #[inline(always)]
    pub fn queue_pair_mut(&mut self, link: Option<Link>) -> Option<(&mut Rc, usize, &mut Events)> {
        let Some(Link(Place::Rc(rail, index))) = link else { return None };
        Some((self.rails.get_mut(usize::from(rail))?, index as usize, &mut self.events))
    }
}
