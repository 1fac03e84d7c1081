//! Making a peer's queue pair: the caller tries the [routes](super::routes) in turn, until one carries a packet.
//!
//! ```text
//! caller                                              callee
//!   ◀─────────────────────────── Port, for each; Accept
//!   Port, for each ───────────────────────────────────▶
//!   Ready(route, its half) ───────────────────────────▶      again for each route that fails
//!   ◀─────────────── Answer(its half), or Unable(cause)
//!   ═══ an empty request, which the adapter acknowledges ═▶
//!   Go ───────────────────────────────────────────────▶
//! ```
//!
//! Each route gets a part of the time-out. If none answers, the network may be down for a moment, so the best
//! is tried once more, for as long as any link may be silent. In what may be an outage, all are tried again after a pause.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::Duration;

use portcullis_verbs::{self as verbs, Endpoint};

use super::contact::{Details, Line, PortNote, Step};
use super::peer::Stage;
use super::rails::MOST_RAILS;
use super::routes::{Ports, Route};
use super::{Connections, Peer, ProcessId};
use crate::Result;
use crate::error::error;
use crate::transport::LinkEvent;

/// A route that has others behind it gets the time-out divided by this.
const SHARES: u32 = 8;

/// What a call keeps until its queue pair is up.
pub(super) struct Search {
    ports: Ports,
    /// The caller's: the routes that are yet to be tried, and those that have failed, with the causes.
    untried: VecDeque<u8>,
    failures: Vec<(String, String)>,
}

/// A queue pair whose first request is on its way, and when another route is tried instead.
pub(super) struct Proof {
    peer: Peer,
    pub due: Option<Duration>,
}

/// Why a queue pair could not be connected.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Unable {
    pub cause: String,
    /// Whether the kernel was slow to resolve the peer's address, as it can be when a large job starts.
    pub was_slow: bool,
}

impl From<verbs::Error> for Unable {
    fn from(cause: verbs::Error) -> Self {
        Self { was_slow: cause.is_timeout(), cause: cause.to_string() }
    }
}

fn out_of_turn() -> crate::Error {
    error!(PeerFailed, "it spoke out of turn")
}

impl Connections {
    /// The pairs of ports that may reach a peer, the best first. Both ends number them alike.
    pub(crate) fn routes(&self, peer: Peer) -> &[Route] {
        &self.peers[peer].routes
    }

    /// The route of a peer's or a lane's queue pair, unless that is within this host's direct rails.
    pub(crate) fn route(&self, peer: Peer) -> Option<&Route> {
        self.routes(self.owner_of(peer)).get(usize::from(self.peers[peer].route?))
    }

    fn search(&mut self, line: Line) -> Result<&mut Search> {
        self.calls.get_mut(&line).and_then(|call| call.search.as_deref_mut()).ok_or_else(out_of_turn)
    }

    /// Starts a call's search, unless it has begun.
    fn begin_search(&mut self, line: Line) -> Result<&mut Search> {
        let call = self.calls.get_mut(&line).ok_or_else(out_of_turn)?;
        let ports =
            Ports { ours: Vec::new(), theirs: Vec::new(), is_caller: call.is_ours, is_one_host: false };
        Ok(call.search.get_or_insert_with(|| {
            Box::new(Search { ports, untried: VecDeque::new(), failures: Vec::new() })
        }))
    }

    pub(super) fn tell_ports(&mut self, line: Line) -> Result<()> {
        let mut notes = self.rails.notes();
        // No queue pair can be made on an adapter that has failed, so no route may use it.
        for note in &mut notes {
            if let Some(cause) = note.rail.as_ref().ok().and_then(|it| self.transports.failure_of(it.number))
            {
                note.rail = Err(cause.to_owned());
            }
        }
        notes.sort_by_key(|note| note.rail.is_err());
        notes.iter().try_for_each(|note| self.say(line, Step::Port(note.clone()), &[]))?;
        self.begin_search(line)?.ports.ours = notes;
        Ok(())
    }

    pub(super) fn hear_port(&mut self, line: Line, note: PortNote) -> Result<()> {
        let theirs = &mut self.begin_search(line)?.ports.theirs;
        let is_within_limits =
            theirs.len() < 2 * MOST_RAILS && (note.rail.is_err() || theirs.len() < MOST_RAILS);
        is_within_limits.then(|| theirs.push(note)).ok_or_else(out_of_turn)
    }

    fn find_routes(&mut self, line: Line, peer: Peer) -> Result<()> {
        let state = &self.peers[peer];
        let is_one_host =
            state.id.host == self.id().host || state.identity.host == self.manager.identity().host;
        let ports = &mut self.search(line)?.ports;
        ports.is_one_host = is_one_host;
        let rails = ports.theirs.iter().filter_map(|port| port.rail.as_ref().ok()?.gids.first());
        let addresses =
            Vec::from_iter(rails.filter(|gid| gid.is_routable()).map(|gid| gid.address.to_canonical()));
        let routes = ports.routes().into_iter().take(usize::from(u8::MAX)).collect();
        let state = &mut self.peers[peer];
        let is_further =
            |address: &IpAddr| state.listens_on_rails && ProcessId::at(*address, state.id.port) != state.id;
        (state.addresses, state.routes) = (addresses.into_iter().filter(is_further).collect(), routes);
        Ok(())
    }

    /// The callee has listed its ports.
    pub(super) fn start_search(&mut self, line: Line, peer: Peer) -> Result<()> {
        self.tell_ports(line)?;
        self.find_routes(line, peer)?;
        // A pair of rails that has failed to one peer will probably fail to the next.
        let mut order = Vec::from_iter((0..self.routes(peer).len()).map(|number| number as u8));
        let ports = &self.calls[&line].search.as_ref().ok_or_else(out_of_turn)?.ports;
        order.sort_by_cached_key(|&it| {
            self.distrusted.contains(&ports.name_of(&self.routes(peer)[usize::from(it)]))
        });
        if let [best, _, ..] = order[..] {
            order.push(best);
        }
        self.search(line)?.untried = order.into();
        self.try_next_route(line, peer)
    }

    fn try_next_route(&mut self, line: Line, peer: Peer) -> Result<()> {
        self.drop_link(peer);
        let search = self.search(line)?;
        let Some(route) = search.untried.pop_front() else {
            return Err(error!(PeerFailed, "{}", search.ports.explain(&search.failures)));
        };
        self.peers[peer].route = Some(route);
        let endpoint = self.open_queue_pair(peer)?;
        self.say(line, Step::Ready(Details { route, ..self.details(Some(endpoint)) }), &[])
    }

    /// The caller wants a queue pair on this route, in place of any earlier one.
    pub(super) fn hear_route(&mut self, line: Line, peer: Peer, route: u8, half: &Endpoint) -> Result<()> {
        self.find_routes(line, peer)?;
        self.routes(peer).get(usize::from(route)).ok_or_else(out_of_turn)?;
        self.drop_link(peer);
        self.peers[peer].route = Some(route);
        let ours = self.open_queue_pair(peer)?;
        let answer = match self.connect_queue_pair(peer, half).ok_or_else(out_of_turn)? {
            Ok(()) => Step::Answer(ours),
            Err(cause) => Step::Unable(cause.into()),
        };
        self.say(line, answer, &[])
    }

    pub(super) fn hear_answer(&mut self, line: Line, peer: Peer, half: &Endpoint) -> Result<()> {
        let is_last = self.search(line)?.untried.is_empty();
        match self.connect_queue_pair(peer, half).ok_or_else(out_of_turn)? {
            Ok(()) => self.prove(peer, (!is_last).then(|| self.now() + self.timeout / SHARES)),
            Err(cause) => return self.give_up_route(line, peer, cause.into()),
        }
        Ok(())
    }

    pub(super) fn give_up_route(
        &mut self,
        line: Line,
        peer: Peer,
        Unable { cause, was_slow }: Unable,
    ) -> Result<()> {
        let (now, since) = (self.now(), self.calls.get(&line).ok_or_else(out_of_turn)?.since);
        let (has_time, may_be_outage) =
            (now < since + self.timeout, self.patience() > self.timeout && now < since + self.patience());
        let routes = self.routes(peer).len() as u8;
        let number = self.peers[peer].route.ok_or_else(out_of_turn)?;
        let route = self.peers[peer].routes.get_mut(usize::from(number)).ok_or_else(out_of_turn)?;
        route.has_failed = true;
        let (route, search) = (*route, self.search(line)?);
        let name = search.ports.name_of(&route);
        if search.untried.is_empty() && was_slow && has_time {
            search.untried.push_back(number);
        }
        search.failures.retain(|(listed, _)| *listed != name);
        search.failures.push((name.clone(), cause.clone()));
        let starts_over = search.untried.is_empty() && may_be_outage;
        if starts_over {
            search.untried.extend(0..routes);
        }
        tracing::info!("no path to {} from {name}: {cause}", self.peers[peer]);
        self.distrusted.insert(name);
        if starts_over {
            self.drop_link(peer);
            self.proofs.push(Proof { peer, due: Some(now + self.timeout / SHARES) });
            return Ok(());
        }
        self.try_next_route(line, peer)
    }

    /// Closes a link that has no frames or work to lose.
    pub(super) fn drop_link(&mut self, peer: Peer) {
        self.proofs.retain(|proof| proof.peer != peer);
        if let Some(link) = self.peers[peer].link.take() {
            self.transports.close(link, true);
            self.transports.events.queue.retain(
                |event| !matches!(event, LinkEvent::Down(it, _) | LinkEvent::Broken(it, _) if *it == peer),
            );
        }
    }

    /// Has a connected queue pair come up once it has carried a request. One that stays within its port needs none.
    fn prove(&mut self, peer: Peer, due: Option<Duration>) {
        let Some((rc, index, events)) = self.transports.queue_pair_mut(self.peers[peer].link) else { return };
        if rc.probe(index, events) {
            self.proofs.push(Proof { peer, due });
            self.transports.flush();
            self.mark_pending();
        } else {
            self.on_proved(peer);
        }
    }

    fn on_proved(&mut self, peer: Peer) {
        let (Some(line), Some(number)) = (self.peers[peer].line, self.peers[peer].route) else { return };
        self.go_on(line, |this| {
            this.peers[peer].routes[usize::from(number)].has_failed = false;
            let route = this.routes(peer)[usize::from(number)];
            let name = this.search(line)?.ports.name_of(&route);
            this.distrusted.remove(&name);
            this.say(line, Step::Go, &[]).map(|()| this.bring_up(peer))
        });
    }

    /// Brings up the queue pairs whose first request has ended.
    pub(super) fn check_proofs(&mut self) {
        let has_ended = |this: &Self, peer| {
            this.transports.queue_pair(this.link(peer)).is_some_and(|(rc, index)| rc.is_proved(index))
        };
        while let Some(place) = self.proofs.iter().position(|proof| has_ended(self, proof.peer)) {
            let Proof { peer, .. } = self.proofs.swap_remove(place);
            self.on_proved(peer);
        }
    }

    pub(super) fn expire_proofs(&mut self, now: Duration) {
        let overdue = self.proofs.iter().filter(|proof| proof.due.is_some_and(|due| due <= now));
        for peer in Vec::from_iter(overdue.map(|proof| proof.peer)) {
            self.fail_proof(peer, "no packet was acknowledged");
        }
    }

    /// Says whether a queue pair that has broken was only being proved. Then its peer is not lost for that.
    pub(super) fn fail_proof(&mut self, peer: Peer, cause: &str) -> bool {
        if !self.proofs.iter().any(|proof| proof.peer == peer)
            || !matches!(self.peers[peer].stage, Stage::Joining)
        {
            return false;
        }
        if let Some(line) = self.peers[peer].line {
            let unable = Unable { cause: cause.to_owned(), was_slow: false };
            self.go_on(line, |this| match this.link(peer) {
                Some(_) => this.give_up_route(line, peer, unable),
                None => this.try_next_route(line, peer),
            });
        }
        true
    }

    pub(super) fn forget_proof(&mut self, peer: Peer) {
        self.proofs.retain(|proof| proof.peer != peer);
    }
}
