//! Making a link over TCP: a second connection, which proves itself with the side channel's nonces.
//!
//! ```text
//! caller                       callee
//!   ◀─────────────────── Accept          on the side channel
//!   Ready ─────────────────────▶         on a new connection
//!   ◀─────────────────────── Go          its last record, before frames
//!   Go ────────────────────────▶         on the side channel
//! ```
//!
//! Until its `Ready`, the new connection is a stranger's, and may be hung up on. The caller then makes another.

use std::io;
use std::time::Duration;

use super::contact::{Heard, Line, LineEvent, Medium, Record, Step};
use super::dialling::{REDIAL_AFTER, may_pass};
use super::peer::Stage;
use super::{Connections, Peer};
use crate::error::error;
use crate::{Error, Result};

const MOST_TRIES: u32 = 200;

/// A connection that we have dialled for a link.
#[derive(Clone, Copy)]
pub(super) struct Stream {
    /// The side channel that it belongs to.
    call: Line,
    peer: Peer,
    tries: u32,
}

impl Connections {
    pub(super) fn dial_stream(&mut self, call: Line, peer: Peer, tries: u32) -> Result<()> {
        match self.manager.dial(self.peers[peer].id, Medium::Network) {
            Ok(line) => self.streams.insert(line, Stream { call, peer, tries }),
            Err(cause) => return self.outlast(call, peer, cause),
        };
        Ok(())
    }

    /// The second connection has failed. If an outage explains that, it is dialled again. The side channel stays, for
    /// the callee would take its end for our death.
    fn outlast(&mut self, call: Line, peer: Peer, cause: io::Error) -> Result<()> {
        let has_time = self.calls.get(&call).is_some_and(|call| self.now() < call.since + self.patience());
        if !(may_pass(&cause) && self.patience() > self.timeout && has_time) {
            return Err(Error::system("reach it")(cause));
        }
        self.streams_due.push((self.now() + REDIAL_AFTER, call, peer));
        self.mark_pending();
        Ok(())
    }

    pub(super) fn redial_streams_if_due(&mut self, now: Duration) {
        for (_, call, peer) in Vec::from_iter(self.streams_due.extract_if(.., |(due, ..)| *due <= now)) {
            self.go_on(call, |this| this.dial_stream(call, peer, 0));
        }
    }

    /// Serves an event if it belongs to a link that is being made, and otherwise gives it back.
    pub(super) fn take_stream_event(&mut self, event: LineEvent) -> Option<LineEvent> {
        let (LineEvent::Incoming(line, _)
        | LineEvent::Answered(line)
        | LineEvent::Heard(line, ..)
        | LineEvent::Closed(line, _)) = event;
        let Some(&stream @ Stream { call, peer, .. }) = self.streams.get(&line) else {
            return (!matches!(&event, LineEvent::Heard(_, record, _) if self.adopt_stream(line, record)))
                .then_some(event);
        };
        self.go_on(call, |this| match event {
            LineEvent::Heard(_, record, _) => {
                if this.hear_on_stream(call, &record) != Some(Step::Go) {
                    return Err(error!(PeerFailed, "it refused our TCP connection"));
                }
                this.streams.remove(&line);
                this.attach_stream(line, peer)?;
                this.say(call, Step::Go, &[]).map(|()| this.bring_up(peer))
            }
            LineEvent::Closed(_, cause) => this.redial_stream(line, stream, cause),
            _ => this.say_on_stream(call, line, Step::Ready(this.details(None))),
        });
        None
    }

    fn redial_stream(&mut self, line: Line, stream: Stream, cause: Option<io::Error>) -> Result<()> {
        self.streams.remove(&line);
        self.manager.hang_up(line);
        match cause.filter(|cause| cause.kind() != io::ErrorKind::ConnectionReset) {
            // The side channel is about to say why it has gone.
            Some(cause) if cause.kind() == io::ErrorKind::ConnectionRefused => Ok(()),
            Some(cause) => self.outlast(stream.call, stream.peer, cause),
            None if stream.tries < MOST_TRIES => self.dial_stream(stream.call, stream.peer, stream.tries + 1),
            None => Err(error!(PeerFailed, "it keeps hanging up; it may be out of file descriptors")),
        }
    }

    /// Makes a stranger's line a link, if its record is the `Ready` that a proven caller owes us.
    fn adopt_stream(&mut self, line: Line, record: &Record) -> bool {
        let is_strangers =
            self.transports.has_tcp() && self.calls.get(&line).is_some_and(|call| call.peer.is_none());
        let Some(&peer) = self.by_id.get(&record.sender()).filter(|_| is_strangers) else { return false };
        let state = &self.peers[peer];
        let is_owed = matches!(state.stage, Stage::Joining) && state.link.is_none();
        let Some(call) = state.line.filter(|call| is_owed && !self.calls[call].is_ours) else { return false };
        let Some(Step::Ready(details)) = self.hear_on_stream(call, record) else { return false };
        self.meet(peer, &details);
        self.go_on(call, |this| {
            this.say_on_stream(call, line, Step::Go).and_then(|()| this.attach_stream(line, peer))
        });
        self.hang_up(line);
        true
    }

    fn hear_on_stream(&mut self, call: Line, record: &Record) -> Option<Step> {
        let key = self.secrets.key(Medium::Network, None).ok()?;
        let Heard::Step(step) = self.calls.get_mut(&call)?.handshake.hear(key, record) else { return None };
        Some(step)
    }

    /// A connection that has failed says so in its turn.
    fn say_on_stream(&mut self, call: Line, line: Line, step: Step) -> Result<()> {
        let record = self.calls[&call].handshake.compose(self.secrets.key(Medium::Network, None)?, step);
        let _ = self.manager.send(line, &record, &[]);
        Ok(())
    }

    fn attach_stream(&mut self, line: Line, peer: Peer) -> Result<()> {
        // TCP mends itself, so an outage only has to be outlasted.
        self.peers[peer].line.inspect(|&call| self.manager.prolong(call, self.outage));
        let socket =
            self.manager.detach(line).ok_or_else(|| error!(PeerFailed, "its TCP connection is gone"))?;
        self.peers[peer].link = Some(self.transports.add_stream(socket, peer)?);
        Ok(())
    }

    /// Ends the connections that were dialled for a side channel.
    pub(super) fn hang_up_streams(&mut self, call: Line) {
        self.streams_due.retain(|&(_, listed, _)| listed != call);
        for (line, _) in self.streams.extract_if(|_, stream| stream.call == call) {
            self.manager.hang_up(line);
        }
    }
}
