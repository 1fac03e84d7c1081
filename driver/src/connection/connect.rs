//! Opening a connection on first use: the handshake on a line, and making the link.
//!
//! Two peers may dial each other at once. The call of the one with the lower id wins: it answers
//! the other's with "busy", and the other drops its own when the winning call arrives. No link is
//! made before that is settled.

use std::fs::File;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use portcullis_verbs::Endpoint;

use super::contact::{Details, Handshake, Heard, Identity, Line, LineEvent, Medium, Record, Step};
use super::neighbours::Parcel;
use super::peer::Stage;
use super::proving::Search;
use super::{ConnectionEvent, Connections, Peer};
use crate::error::error;
use crate::transport::Bell;
use crate::transport::shm::{self, End, Neighbour};
use crate::{Error, Result, barrier};

const EVENTS_AT_ONCE: usize = 1024;

/// One line of the side channel.
pub(super) struct Call {
    pub handshake: Handshake,
    pub medium: Medium,
    /// Who is there: known when we dialled, or once the caller has proved it.
    pub peer: Option<Peer>,
    pub since: Duration,
    /// Shared memory that we have offered, until the caller sends its bell.
    pub segment: Option<Arc<File>>,
    /// Whether we dialled.
    pub is_ours: bool,
    pub search: Option<Box<Search>>,
}

impl Call {
    /// It is ours if its `peer` is known already.
    pub(super) fn new(handshake: Handshake, medium: Medium, peer: Option<Peer>, since: Duration) -> Self {
        Self { handshake, medium, peer, since, segment: None, is_ours: peer.is_some(), search: None }
    }
}

impl Connections {
    /// When [`Self::attend`] must next be called, even if no alarm is raised.
    pub(crate) fn deadline(&self) -> Option<Duration> {
        let redials =
            self.redials.iter().map(|&(due, _)| due).chain(self.streams_due.iter().map(|&(due, ..)| due));
        let redials = redials.chain(self.proofs.iter().filter_map(|proof| proof.due));
        let redials = redials.chain(self.next_mend()).chain(self.next_resumption());
        redials.chain(self.next_dismissal()).chain(self.handovers.due).chain(self.transports.deadline()).min()
    }

    /// Serves the side channel, the device's events and the timers. It makes system calls.
    pub(crate) fn attend(&mut self) {
        self.transports.attend(None);
        // Bounded, so that a flood of strangers cannot keep the lease. What is left raises the alarm again.
        for _ in 0..EVENTS_AT_ONCE {
            let Some(event) = self.manager.next() else { break };
            match self.take_stream_event(event) {
                None => {}
                Some(LineEvent::Incoming(line, medium)) => self.pick_up(line, medium),
                Some(LineEvent::Answered(line)) => self.go_on(line, |this| this.say(line, Step::Hello, &[])),
                Some(LineEvent::Heard(line, record, files)) => {
                    self.go_on(line, |this| this.hear(line, &record, files))
                }
                Some(LineEvent::Closed(line, cause)) => self.line_closed(line, cause),
            }
        }
        let now = self.now();
        self.dismiss_strangers(now);
        self.redial_if_due(now);
        self.retry_handovers(now);
        self.expire_proofs(now);
        self.resume_if_due(now);
        self.transports.attend(Some((now, self.timeout)));
        self.advance_mends();
    }

    /// Takes one step on a line. If it fails, the line ends, and its peer with it.
    pub(super) fn go_on(&mut self, line: Line, step: impl FnOnce(&mut Self) -> Result<()>) {
        if !self.calls.contains_key(&line) {
            return;
        }
        let Err(cause) = step(self) else { return };
        match self.calls.get(&line).and_then(|call| call.peer) {
            Some(peer) if self.peers[peer].line != Some(line) && self.peers[peer].silence.is_some() => {
                self.hang_up(line);
                self.fail_to_resume(peer, None);
            }
            Some(peer) => self.lose(peer, &cause.to_string()),
            None => {
                tracing::info!("turned a caller away: {cause}");
                self.hang_up(line);
            }
        }
    }

    pub(super) fn say(&mut self, line: Line, step: Step, files: &[BorrowedFd<'_>]) -> Result<()> {
        self.send_record(line, step, files)?.map_err(Error::system("write to the side channel"))
    }

    /// The outer error is the secret's, and the inner one the socket's.
    pub(super) fn send_record(
        &mut self,
        line: Line,
        step: Step,
        files: &[BorrowedFd<'_>],
    ) -> Result<io::Result<()>> {
        let Some(call) = self.calls.get(&line) else { return Ok(Ok(())) };
        let key = self.secrets.key(call.medium, self.manager.credentials(line))?;
        match self.manager.send(line, &call.handshake.compose(key, step), files) {
            // The line's end will be reported in its turn, after whatever the peer said last.
            Err(cause)
                if matches!(cause.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset) =>
            {
                Ok(Ok(()))
            }
            sent => Ok(sent),
        }
    }

    fn hear(&mut self, line: Line, record: &Record, files: Vec<OwnedFd>) -> Result<()> {
        let call = self.calls.get_mut(&line).expect("the caller has looked it up");
        let key = self.secrets.key(call.medium, self.manager.credentials(line))?;
        match (call.handshake.hear(key, record), call.peer) {
            (Heard::Reply(step), _) => self.say(line, step, &[]),
            (Heard::Reject(reason), _) => {
                self.say(line, Step::Refuse(reason), &[])?;
                Err(error!(PeerFailed, "{reason}"))
            }
            (Heard::Proven(id), _) => match call.handshake.resumes {
                Some(session) => self.readmit(line, id, session),
                None => {
                    let peer = self.peer(id);
                    self.admit(line, peer)
                }
            },
            (Heard::Step(step), Some(peer)) if self.peers[peer].line != Some(line) => {
                self.hear_on_resuming(line, peer, step);
                Ok(())
            }
            (Heard::Step(step), Some(peer)) => self.follow(line, peer, step, files),
            (Heard::Step(_), None) => Err(error!(PeerFailed, "it spoke out of turn")),
        }
    }

    /// A caller has proved the secret: it gets our half of the link, unless another call has won.
    fn admit(&mut self, line: Line, peer: Peer) -> Result<()> {
        if self.is_closed {
            return self.say(line, Step::Goodbye, &[]).inspect(|()| self.hang_up(line));
        }
        if matches!(self.peers[peer].stage, Stage::Joining) && self.peers[peer].silence.is_some() {
            self.start_afresh(peer);
        }
        let busy = match self.peers[peer].stage {
            Stage::Idle => false,
            Stage::Lost(_) => !self.is_settled(),
            Stage::Dialling { .. } => self.id() < self.peers[peer].id,
            Stage::Joining | Stage::Up | Stage::Mending | Stage::Parting(_) => true,
        };
        if busy {
            return self.say(line, Step::Busy, &[]);
        }
        self.hang_up_on(peer);
        self.absent.remove(&self.peers[peer].id);
        self.strangers.retain(|stranger| stranger.line != line);
        (self.peers[peer].stage, self.peers[peer].line) = (Stage::Joining, Some(line));
        let call = self.calls.get_mut(&line).expect("the caller has looked it up");
        call.peer = Some(peer);
        (self.peers[peer].session, self.peers[peer].leads) = (Some(call.handshake.session()), false);
        let (Medium::Local, Some(bell)) = (call.medium, self.neighbourhood.clone()) else {
            self.tell_ports(line)?;
            return self.say(line, Step::Accept(self.details(None)), &[]);
        };
        let segment =
            self.transports.create_segment(End::Creator).map_err(Error::system("create shared memory"))?;
        call.segment = Some(Arc::clone(&segment));
        self.hand_over(line, Step::Accept(self.details(None)), vec![Arc::new(bell), segment]);
        Ok(())
    }

    /// Acts on what a proven peer has said.
    fn follow(&mut self, line: Line, peer: Peer, step: Step, files: Vec<OwnedFd>) -> Result<()> {
        let Call { medium, is_ours, .. } = self.calls[&line];
        let is_joining = matches!(self.peers[peer].stage, Stage::Joining);
        match step {
            Step::Port(note) => self.hear_port(line, note)?,
            Step::Accept(details) => {
                let state = &mut self.peers[peer];
                (state.stage, state.leads) = (Stage::Joining, true);
                state.session = Some(self.calls[&line].handshake.session());
                self.meet(peer, &details);
                let (Medium::Local, Some(bell)) = (medium, self.neighbourhood.clone()) else {
                    return match (self.transports.has_tcp(), details.has_tcp) {
                        (true, true) => self.dial_stream(line, peer, 0),
                        (false, false) => self.start_search(line, peer),
                        _ => Err(error!(
                            PeerFailed,
                            "only one of us has PORTCULLIS_FABRIC=tcp; set it on both, or on neither"
                        )),
                    };
                };
                self.join_ring(line, peer, &details, files)?;
                // A ring is up once this is sent.
                self.hand_over(line, Step::Ready(self.details(None)), vec![Arc::new(bell)]);
            }
            Step::Ready(details) if is_joining && !is_ours => {
                self.meet(peer, &details);
                if let Some(half) = &details.endpoint {
                    return self.hear_route(line, peer, details.route, half);
                }
                self.join_ring(line, peer, &details, files)?;
                self.bring_up(peer);
            }
            Step::Answer(half) if is_joining && is_ours => self.hear_answer(line, peer, &half)?,
            Step::Unable(cause) if is_joining && is_ours => self.give_up_route(line, peer, cause)?,
            Step::Go if is_joining && !is_ours && self.link(peer).is_some() => self.bring_up(peer),
            Step::Parcel(label, lane) => {
                self.parcels.push(Parcel { peer, label, file: files.into_iter().next(), lane });
                self.tell(ConnectionEvent::Parcel);
            }
            Step::Mend(mend) if self.is_up(peer) => self.hear_mend(peer, mend)?,
            Step::Busy => self.redial_later(peer),
            Step::Goodbye => {
                self.hang_up(line);
                self.part(peer, "it closed its node", true);
            }
            Step::Refuse(reason) => self.lose(peer, &reason.to_string()),
            Step::Fail(cause) => {
                self.hang_up(line);
                self.part(peer, &format!("it gave up the connection, saying \"{cause}\""), false);
            }
            _ => return Err(error!(PeerFailed, "it spoke out of turn")),
        }
        Ok(())
    }

    pub(super) fn details(&self, endpoint: Option<Endpoint>) -> Details {
        let has_barrier = self.neighbourhood.is_some() && barrier::available();
        Details {
            identity: self.manager.identity(),
            has_barrier,
            has_tcp: self.transports.has_tcp(),
            listens_on_rails: self.manager.listens_on_rails(),
            endpoint,
            route: 0,
            address: self.id().ipv6(),
        }
    }

    pub(super) fn meet(&mut self, peer: Peer, details: &Details) {
        (self.peers[peer].identity, self.peers[peer].listens_on_rails) =
            (details.identity.clone(), details.listens_on_rails);
        if let Some(address) = details.address {
            self.peers[peer].id.learn(address);
        }
    }

    /// Makes our half of a queue pair, on the peer's route. With none, it is on the direct rail.
    pub(super) fn open_queue_pair(&mut self, peer: Peer) -> Result<Endpoint> {
        let [a, b, c, ..] = self.manager.random();
        let source = match self.route(peer) {
            Some(route) => (route.rail, Some(route.gid)),
            None => (0, self.rail().and_then(|rail| rail.current().best_gid().copied())),
        };
        let (link, endpoint) =
            self.transports.add_queue_pair(peer, source, u32::from_le_bytes([a, b, c, 0]))?;
        self.peers[peer].link = Some(link);
        Ok(endpoint)
    }

    /// Connects the queue pair that we have opened for a peer to its other half, if there is one.
    pub(super) fn connect_queue_pair(
        &mut self,
        peer: Peer,
        half: &Endpoint,
    ) -> Option<portcullis_verbs::Result<()>> {
        let (rc, index, _) = self.transports.queue_pair_mut(self.peers[peer].link)?;
        Some(rc.connect(index, half, self.timeout))
    }

    /// Maps the rings that a neighbour has sent, or that we have offered it.
    fn join_ring(&mut self, line: Line, peer: Peer, details: &Details, files: Vec<OwnedFd>) -> Result<()> {
        let mut files = files.into_iter();
        let ours = self.calls.get_mut(&line).and_then(|call| call.segment.take());
        let end = if ours.is_some() { End::Creator } else { End::Guest };
        let (Some(bell), Some(segment), Some(credentials)) = (
            files.next(),
            ours.and_then(Arc::into_inner).map(OwnedFd::from).or_else(|| files.next()),
            self.manager.credentials(line),
        ) else {
            return Err(error!(
                System,
                "its shared memory did not arrive; raise the limit on open files with `ulimit -n`"
            ));
        };
        self.peers[peer].identity.user = credentials.user;
        let neighbour = Neighbour {
            peer,
            bell: bell.into(),
            process: credentials.process,
            has_barrier: details.has_barrier,
        };
        self.attach(segment, end, neighbour)
    }

    fn attach(&mut self, segment: OwnedFd, end: End, neighbour: Neighbour) -> Result<()> {
        let peer = neighbour.peer;
        let link = shm::Link::new(segment, end, neighbour).map_err(Error::system("map shared memory"))?;
        self.peers[peer].link = Some(self.transports.add_ring(link));
        // The link is not armed, and the caller may do all its pending work before a sleeping helper hears of them.
        self.own_bell.iter().for_each(Bell::ring);
        Ok(())
    }

    /// Links this node to itself, with no side channel.
    pub(super) fn loop_back(&mut self, peer: Peer) -> Result<()> {
        let identity @ Identity { process, .. } = self.manager.identity();
        (self.peers[peer].identity, self.peers[peer].leads) = (identity, true);
        if let Some(bell) = self.own_bell.clone().filter(|_| self.loopback != Some(peer)) {
            let segment = self
                .transports
                .create_segment(End::Loop)
                .and_then(|file| file.try_clone())
                .map_err(Error::system("create shared memory"))?;
            let neighbour = Neighbour { peer, bell, process: process as i32, has_barrier: true };
            self.attach(segment.into(), End::Loop, neighbour)?;
        } else {
            let endpoint = self.open_queue_pair(peer)?;
            self.connect_queue_pair(peer, &endpoint).transpose()?;
        }
        self.bring_up(peer);
        Ok(())
    }

    pub(super) fn bring_up(&mut self, peer: Peer) {
        self.peers[peer].stage = Stage::Up;
        self.redials.retain(|&(_, listed)| listed != peer);
        if let Some(call) = self.peers[peer].line.and_then(|line| self.calls.get_mut(&line)) {
            call.search = None;
        }
        if self.peers[peer].id.host != self.id().host {
            self.trusts_network = true;
        }
        self.post_early_work(peer);
        self.offer_direct_lane(peer);
        self.tell(ConnectionEvent::Connected(peer));
        tracing::debug!("connected to {}", self.describe(peer, 0));
        if self.peers[peer].owner.is_none() && self.peers[peer].troubled_since.is_some() {
            self.on_link_down(peer, "its first queue pair has failed".into());
        }
    }

    pub(super) fn hang_up_on(&mut self, peer: Peer) {
        self.peers[peer].line.into_iter().for_each(|line| self.hang_up(line));
    }

    pub(super) fn hang_up(&mut self, line: Line) {
        self.manager.hang_up(line);
        self.hang_up_streams(line);
        match self.calls.remove(&line).and_then(|call| call.peer) {
            Some(peer) => _ = self.peers[peer].line.take_if(|own| *own == line),
            None => self.strangers.retain(|stranger| stranger.line != line),
        }
    }
}
