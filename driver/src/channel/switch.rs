//! An endpoint's listeners and channels: how they open and close, and which one a control message is for.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use slab::Slab;

use super::Id;
use super::receiving::Receiving;
use super::sending::Sending;
use super::wire::{ControlMessage, Handle, Paths, kind};
use crate::active::{Body, HandlerId, Header, Outcome, Token};
use crate::connection::Peer;
use crate::error::error;
use crate::inspect::{Item, Report, Section};
use crate::node::Core;
use crate::node::{Addressed, Control, Handler};
use crate::{Buffer, Error, Result};

/// The most connections that wait at one listener. More are refused.
const MAX_UNACCEPTED: usize = 4096;

const NONSENSE: &str = "it sent a channel a message that makes no sense";

/// What both ends of a channel know.
pub(super) struct Line {
    pub peer: Peer,
    /// The other end, once it has answered.
    pub far: Option<Id>,
    /// Why no request may start any more.
    pub failure: Option<Error>,
    /// Whether the other end has closed, or its process is lost.
    pub is_deserted: bool,
    /// Whether this end has written on more queue pairs than the first.
    pub has_spread: bool,
    closes_heard: u8,
}

impl Line {
    fn new(peer: Peer, far: Option<Id>) -> Self {
        Self { peer, far, failure: None, is_deserted: false, has_spread: false, closes_heard: 0 }
    }

    /// The other end, if requests may start.
    pub fn usable(&self) -> Result<Id> {
        self.failure.clone().map_or(Ok(self.far.unwrap_or_default()), Err)
    }

    /// One end of a channel, with so many requests in flight, in a report.
    pub fn item(&self, core: &Core, direction: &'static str, requests: usize, detail: &str) -> Item {
        let peer = core.active.connections.name_of(self.peer);
        let text = match (&self.failure, self.far) {
            (Some(cause), _) => format!("{direction} channel with {peer} has ended: {cause}"),
            (None, None) => format!("{direction} channel with {peer} is connecting"),
            _ => format!("{direction} channel with {peer} has {requests} requests in flight{detail}"),
        };
        let item = Item::new(text).with("direction", direction).with("requests", requests);
        item.with("peer", core.active.connections.id_of(self.peer).to_string())
    }

    /// Fails the channel, and tells the other end unless it had failed before.
    fn shut(&mut self, core: &mut Core, cause: Error) {
        if let (None, Some(far)) = (&self.failure, self.far) {
            let paths = Paths::to(core, self.peer, if self.has_spread { usize::MAX } else { 1 });
            let close = ControlMessage {
                copies: paths.all().len() as u8,
                ..ControlMessage::new(kind::CLOSE, far, 0)
            };
            for &path in paths.all() {
                close.send(core, path);
            }
        }
        self.failure.get_or_insert(cause);
    }
}

/// A payload that travels in frames, by its token.
pub(super) enum Copy {
    /// A sender, and its request.
    Out(Id, usize),
    /// What is heard once it has landed.
    In(ControlMessage),
}

#[derive(Default)]
pub(super) struct Switch {
    copies: Slab<Copy>,
    pub last_id: Id,
    /// Each listener's connections that have yet to be accepted.
    listeners: FxHashMap<Id, VecDeque<Id>>,
    /// The senders that `connect` has yet to return.
    connecting: FxHashMap<Handle, Id>,
    senders: FxHashMap<Id, Sending>,
    receivers: FxHashMap<Id, Receiving>,
}

impl Switch {
    pub fn new_id(&mut self) -> Id {
        self.last_id += 1;
        self.last_id
    }

    pub fn sender(&mut self, id: Id) -> &mut Sending {
        self.senders.get_mut(&id).expect("a sender keeps its channel")
    }

    pub fn sender_with_copies(&mut self, id: Id) -> (&mut Sending, &mut Slab<Copy>) {
        (self.senders.get_mut(&id).expect("a sender keeps its channel"), &mut self.copies)
    }

    pub fn receiver(&mut self, id: Id) -> &mut Receiving {
        self.receivers.get_mut(&id).expect("a receiver keeps its channel")
    }

    pub fn listen(&mut self) -> Id {
        let id = self.new_id();
        self.listeners.insert(id, VecDeque::new());
        id
    }

    pub fn accept(&mut self, listener: Id) -> Option<Id> {
        self.listeners.get_mut(&listener)?.pop_front()
    }

    pub fn stop_listening(&mut self, core: &mut Core, listener: Id) {
        for id in self.listeners.remove(&listener).unwrap_or_default() {
            self.shut(core, id, "its listener was closed");
            self.forget(id);
        }
    }

    pub fn connect(&mut self, core: &mut Core, handle: Handle) -> Result<Option<Id>> {
        let Some(&id) = self.connecting.get(&handle) else {
            let (id, peer) = (self.new_id(), core.active.connections.peer(handle.process));
            ControlMessage::new(kind::CONNECT, handle.listener, id).send(core, peer);
            self.senders.insert(id, Sending::new(id, Line::new(peer, None)));
            self.connecting.insert(handle, id);
            return Ok(None);
        };
        let outcome = match &self.sender(id).line {
            Line { far: Some(_), .. } => Ok(Some(id)),
            Line { failure: Some(cause), .. } => Err(cause.clone()),
            _ => return Ok(None),
        };
        self.connecting.remove(&handle);
        outcome.inspect_err(|_| self.forget(id))
    }

    /// Lets no more requests start on either end of a channel.
    pub fn shut(&mut self, core: &mut Core, id: Id, why: &str) {
        if let Some(line) = self.line(id) {
            line.shut(core, error!(StaleHandle, "the connection is closed: {why}"));
        }
    }

    pub fn forget(&mut self, id: Id) {
        self.senders.remove(&id);
        self.receivers.remove(&id);
    }

    /// The channels with a request that names `memory`.
    pub fn users_of(&self, memory: Id) -> Vec<Id> {
        let senders = self.senders.iter().filter(|(_, end)| end.names(memory)).map(|(id, _)| *id);
        senders.chain(self.receivers.iter().filter(|(_, end)| end.names(memory)).map(|(id, _)| *id)).collect()
    }

    /// Whether the peer may yet write to a channel's receives; with `memory`, to that.
    pub fn may_be_written(&self, id: Id, memory: Option<Id>) -> bool {
        self.receivers.get(&id).is_some_and(|end| end.may_be_written(memory))
    }

    /// Whether a channel's memory is in use until its peer acts: it may yet write, or has yet to take a payload.
    pub fn waits_for_peer(&self, id: Id, memory: Option<Id>) -> bool {
        self.may_be_written(id, memory) || self.senders.get(&id).is_some_and(|end| end.is_copying(memory))
    }

    /// Ends the connection to a peer that is [waited for](Self::waits_for_peer).
    pub fn cut_off(&mut self, core: &mut Core, id: Id, memory: Option<Id>) {
        let cause = match self.receivers.contains_key(&id) {
            true => "receives were withdrawn, and the sender did not answer in PORTCULLIS_TIMEOUT",
            false => "sends were withdrawn, and the receiver did not take them in PORTCULLIS_TIMEOUT",
        };
        if self.waits_for_peer(id, memory)
            && let Some(line) = self.line(id)
        {
            core.active.connections.lose(line.peer, cause);
        }
    }

    /// What a data message says, and where its payload belongs. A channel that is gone wants none.
    fn place_of(
        &self,
        core: &mut Core,
        peer: Peer,
        header: &Header,
        length: usize,
    ) -> Option<(ControlMessage, Buffer)> {
        let message = ControlMessage::from_header(header);
        let end = message.and_then(|message| self.receivers.get(&message.to));
        let place = end
            .filter(|end| end.line.peer == peer)
            .zip(message)
            .and_then(|(end, it)| end.place_of(&it, length));
        if message.is_none() || end.is_some() && place.is_none() {
            core.active.connections.lose(peer, NONSENSE);
        }
        message.zip(place)
    }

    /// Whether our adapter has work of a channel; with `memory`, on that.
    pub fn is_working(&self, core: &mut Core, id: Id, memory: Option<Id>) -> bool {
        self.senders.get(&id).is_some_and(|end| end.is_working(core, memory))
            || self.receivers.get(&id).is_some_and(|end| end.is_working(core, memory))
    }

    fn line(&mut self, id: Id) -> Option<&mut Line> {
        let sending = self.senders.get_mut(&id).map(|end| &mut end.line);
        sending.or_else(|| self.receivers.get_mut(&id).map(|end| &mut end.line))
    }

    fn admit(&mut self, core: &mut Core, peer: Peer, listener: Id, far: Id) {
        let id = self.new_id();
        let answer = match self.listeners.get_mut(&listener).filter(|waiting| waiting.len() < MAX_UNACCEPTED)
        {
            Some(waiting) => {
                waiting.push_back(id);
                self.receivers.insert(id, Receiving::new(Line::new(peer, Some(far))));
                kind::ACCEPT
            }
            None => kind::CLOSE,
        };
        ControlMessage::new(answer, far, id).send(core, peer);
    }

    /// `None` means that the control message makes no sense.
    fn follow(&mut self, core: &mut Core, peer: Peer, message: &ControlMessage) -> Option<()> {
        if message.kind == kind::CONNECT {
            self.admit(core, peer, message.to, message.value);
            return Some(());
        }
        // What the other end said before it heard of our closing is of no more use.
        let Some(line) = self.line(message.to) else { return Some(()) };
        match message.kind {
            _ if line.peer != peer => None,
            kind::ACCEPT => line.far.replace(message.value).is_none().then_some(()),
            kind::READY => self.senders.get_mut(&message.to)?.hear_ready(message),
            kind::SENT => self.receivers.get_mut(&message.to)?.hear_sent(message),
            kind::CLOSE => {
                line.closes_heard = line.closes_heard.saturating_add(1);
                if line.closes_heard < message.copies {
                    return Some(());
                }
                let what = match line.far {
                    Some(_) => "has closed the connection",
                    None => "refused the connection: its listener is closed, or accepts none",
                };
                let cause = error!(PeerFailed, "{} {what}", core.active.connections.name_of(peer));
                line.shut(core, cause);
                line.is_deserted = true;
                self.senders.get_mut(&message.to).into_iter().for_each(Sending::hear_close);
                Some(())
            }
            _ => None,
        }
    }
}

impl Addressed for Switch {
    const ID: HandlerId = HandlerId(5);
}

impl Handler for Switch {
    /// The ends that have requests in flight come first.
    fn explain(&mut self, core: &mut Core, report: &mut Report) {
        for is_busy in [true, false] {
            for end in self.receivers.values().filter(|end| end.is_busy() == is_busy) {
                report.add(Section::Channels, || end.explain(core));
            }
            for end in self.senders.values().filter(|end| end.is_busy() == is_busy) {
                report.add(Section::Channels, || end.explain(core));
            }
        }
        let unaccepted: usize = self.listeners.values().map(VecDeque::len).sum();
        if unaccepted > 0 {
            report.add(Section::Hints, || {
                Item::new(format_args!("{unaccepted} NCCL channels wait to be accepted"))
            });
        }
    }

    fn on_control(&mut self, core: &mut Core, &Control { peer, .. }: &Control, data: &[u8]) {
        let peer = core.active.connections.owner_of(peer);
        if ControlMessage::decode(data).and_then(|message| self.follow(core, peer, &message)).is_none() {
            core.active.connections.lose(peer, NONSENSE);
        }
    }

    fn on_message(&mut self, core: &mut Core, peer: Peer, header: &Header, payload: &[u8]) {
        if let Some((message, place)) = self.place_of(core, peer, header, payload.len()) {
            place.copy_in(0, payload);
            self.follow(core, peer, &message);
        }
    }

    fn on_long_message(&mut self, core: &mut Core, header: &Header, body: Body, _: &[u8]) {
        let Some((message, place)) = self.place_of(core, body.peer(), header, body.length()) else {
            return core.active.discard(body);
        };
        core.active.place(
            body,
            place,
            Token { handler: Self::ID, id: self.copies.insert(Copy::In(message)) as u64 },
        );
    }

    fn on_done(&mut self, core: &mut Core, peer: Peer, token: u64, outcome: Outcome) {
        match self.copies.remove(token as usize) {
            Copy::Out(id, index) => {
                if let Some(sender) = self.senders.get_mut(&id) {
                    sender.end_copy(index, outcome != Outcome::Done);
                }
            }
            Copy::In(message) if outcome == Outcome::Done => drop(self.follow(core, peer, &message)),
            Copy::In(_) => {}
        }
    }

    fn needs_link(&self, _: &Core, peer: Peer) -> bool {
        let senders = self.senders.values().map(|end| &end.line);
        senders.chain(self.receivers.values().map(|end| &end.line)).any(|line| line.peer == peer)
    }

    fn on_peer_failure(&mut self, _: &mut Core, peer: Peer, cause: &Error) {
        let senders = self.senders.values_mut().map(|end| &mut end.line);
        for line in senders.chain(self.receivers.values_mut().map(|end| &mut end.line)) {
            if line.peer == peer {
                line.failure.get_or_insert_with(|| cause.clone());
                line.is_deserted = true;
            }
        }
    }
}
