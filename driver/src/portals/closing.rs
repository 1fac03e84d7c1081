//! Closing a node, and the record of data that never reached its receiver.
//!
//! A node stops taking operations first, and tells the ranks that might wait for it. So two nodes that
//! close at once never wait for each other. Then it waits, with no time-out, until all that it has sent
//! has left or its peer is lost, and says goodbye.

use super::engine::{Engine, PUBLIC, SERVICES};
use super::state::Portals;
use crate::fabric::{Fabric, Peer};
use crate::{Error, Result};

/// The puts and messages that were lost, and that no call of the program has reported.
#[derive(Default)]
pub(super) struct Undelivered {
    count: u64,
    first: Option<Error>,
}

impl Undelivered {
    fn note(&mut self, cause: impl FnOnce() -> Error) {
        self.count += 1;
        self.first.get_or_insert_with(cause);
    }

    #[cold]
    pub(super) fn note_lost_to(&mut self, fabric: &Fabric, peer: Peer) {
        self.note(|| {
            fabric.failure(peer).unwrap_or_else(|| crate::error::error!(PeerFailed, "its peer is lost"))
        });
    }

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

impl Portals<'_> {
    /// A message is lost, and no call is left to say so but [`Node::close`](crate::Node::close).
    #[cold]
    pub(crate) fn note_undelivered(&mut self, cause: impl FnOnce() -> Error) {
        self.agenda.undelivered.note(cause);
    }
}

impl Engine {
    /// Takes closing as far as it can go now, and says whether the node has said goodbye.
    pub(super) fn wind_down(&mut self) -> bool {
        if self.fabric.check_open().is_err() {
            return true;
        }
        let mut is_over = true;
        for state in self.states[..PUBLIC].iter_mut().flatten() {
            state.is_open = false;
            is_over &= state.transits.len() == 0;
        }
        for place in 0..SERVICES {
            if let Some((service, mut portals)) = self.resident(place) {
                is_over &= service.wind_down(&mut portals);
            }
        }
        self.run_services();
        // The check and the goodbye are one step, or the helper thread could send a credit between them.
        is_over &= self.fabric.is_settled() && self.fabric.unflushed().is_none();
        if is_over {
            self.fabric.say_goodbye();
        }
        is_over
    }
}
