//! Closing a node, and the record of data that never reached its receiver.
//!
//! A node stops taking operations first, and tells the ranks that might wait for it. So two nodes that
//! close at once never wait for each other. Then it waits, with no time-out, until all that it has sent
//! has left or its peer is lost, and says goodbye.

use super::{Core, Worker};
use crate::connection::Peer;
use crate::error::error;
use crate::{Error, Result};

/// The puts and messages that were lost, and that no call of the program has reported.
#[derive(Default)]
pub(super) struct Undelivered {
    count: u64,
    first: Option<Error>,
}

impl Undelivered {
    /// The error for closing to return, once.
    pub(super) fn take(&mut self) -> Result<()> {
        let Self { count, first: Some(cause) } = std::mem::take(self) else { return Ok(()) };
        let what = match count {
            1 => "a message was not delivered".to_owned(),
            _ => format!("{count} messages were not delivered; the first"),
        };
        Err(Error::new(cause.kind(), format_args!("{what}: {cause}")))
    }
}

impl Core {
    /// A message is lost, and no call is left to say so but [`Node::close`](crate::Node::close).
    #[cold]
    pub fn note_undelivered(&mut self, cause: impl FnOnce() -> Error) {
        if self.connections().check_open().is_ok() {
            self.undelivered.count += 1;
            self.undelivered.first.get_or_insert_with(cause);
        }
    }

    #[cold]
    pub fn note_lost_to(&mut self, peer: Peer) {
        let cause = self.connections().failure(peer);
        self.note_undelivered(|| cause.unwrap_or_else(|| error!(PeerFailed, "its peer is lost")));
    }

    /// Whether the links have taken all that was sent, and the handlers have heard of all that was lost.
    fn is_flushed(&mut self) -> bool {
        self.active.is_settled() && self.active.unflushed().is_none()
    }
}

impl Worker {
    /// Tells the handlers that the process is exiting, and says whether all that was sent has left.
    pub(super) fn prepare_to_exit(&mut self) -> bool {
        let busy =
            self.handlers.iter_mut().filter_map(|it| (!it.on_exit(&mut self.core)).then_some(())).count();
        self.core.is_flushed() && busy == 0
    }

    /// Takes closing as far as it can go now, and says whether the node has said goodbye.
    pub(super) fn wind_down(&mut self) -> bool {
        if self.core.connections().check_open().is_err() {
            return true;
        }
        let busy =
            self.handlers.iter_mut().filter_map(|it| (!it.wind_down(&mut self.core)).then_some(())).count();
        // The check and the goodbye are one step, or the helper thread could send a credit between them.
        let is_over = self.core.is_flushed() && busy == 0;
        if is_over {
            self.core.connections().say_goodbye();
        }
        is_over
    }
}
