//! A service's mailbox: a portal that keeps each put whole, header and data, until the service runs.
//!
//! It suits small messages that may come before the call that wants them. An entry would need
//! room for the worst burst, and a header to be claimed; a mailbox grows to what has come.
//! Any put reaches it, a triggered one included. [`Portals::send_note`] is a put with no descriptor,
//! which travels in pieces if it is longer than a frame.

use std::collections::BTreeMap;
use std::ops::Range;

use super::engine::Arrival;
use super::responses::send_bytes;
use super::state::Portals;
use super::wire::{Message, kind};
use super::{DescriptorHandle, Portal, Transfer};
use crate::fabric::{Handling, Peer, WHOLE_PAYLOAD};
use crate::{Buffer, Rank};

pub(super) const MAILBOX: Portal = Portal(u16::MAX);

/// The most data in a note. Its memory is taken only as the pieces arrive.
pub(crate) const LONGEST_NOTE: usize = (1 << 30) + (1 << 20);

/// The most memory that an empty mailbox keeps.
const KEPT: usize = 64 << 10;

/// A put's match bits, header data and offset, which mean what the service likes.
pub(crate) type Words = [u64; 3];

pub(crate) struct Note {
    pub peer: Peer,
    pub source: Rank,
    pub words: Words,
    data: Range<usize>,
}

/// Notes in the order of their arrival.
#[derive(Default)]
pub(crate) struct Mail {
    notes: Vec<Note>,
    bytes: Vec<u8>,
}

impl Mail {
    #[inline]
    pub(crate) fn iter(&self) -> impl Iterator<Item = (&Note, &[u8])> {
        self.notes.iter().map(|note| (note, &self.bytes[note.data.clone()]))
    }

    #[inline]
    pub(crate) fn clear(&mut self) {
        self.notes.clear();
        self.bytes.clear();
        self.bytes.shrink_to(KEPT);
    }
}

#[derive(Default)]
pub(super) struct Mailbox {
    mail: Mail,
    /// The first pieces of each peer's unfinished note.
    unfinished: BTreeMap<Peer, Vec<u8>>,
}

impl Mailbox {
    /// Drops the note that a lost peer was in the middle of.
    pub(super) fn forget(&mut self, peer: Peer) {
        self.unfinished.remove(&peer);
    }
}

impl Transfer {
    /// A put of at most a frame to the mailbox of `target`.
    #[inline]
    pub(crate) fn note(descriptor: DescriptorHandle, length: usize, target: Rank, words: Words) -> Self {
        let transfer = Self::new(descriptor, length, target, MAILBOX);
        transfer.matching(words[0]).header_data(words[1]).offsets(0, words[2] as usize)
    }
}

impl Portals<'_> {
    /// Opens the mailbox. Our notes come from `rank`, even before there is a map.
    pub(crate) fn open_mailbox(&mut self, rank: Rank) {
        self.state.mailbox = Some(Mailbox::default());
        self.state.map.own = Some(rank);
    }

    /// Swaps the mail that has come for an empty `mail`, and says whether there was any.
    #[inline]
    pub(crate) fn take_mail(&mut self, mail: &mut Mail) -> bool {
        let mailbox = self.state.mailbox.as_mut().filter(|mailbox| !mailbox.mail.notes.is_empty());
        mailbox.map(|mailbox| std::mem::swap(&mut mailbox.mail, mail)).is_some()
    }

    /// The source, the words and the data of a note that has come in one piece, with nothing unread before it.
    #[inline(always)]
    pub(crate) fn lone_note(&self, Arrival { message, .. }: &Arrival) -> Option<(Rank, Words, &[u8])> {
        let is_lone = (message.kind, message.portal, message.operation) == (kind::PUT, MAILBOX.0, 0)
            && !self.state.is_dirty
            && self.state.mailbox.as_ref()?.unfinished.is_empty();
        let words = [message.match_bits, message.data, message.offset];
        Some((Rank(message.rank), words, self.fabric.payload().filter(|_| is_lone)?))
    }

    #[inline]
    fn envelope(&self, [match_bits, data, offset]: Words) -> Message {
        let (slot, rank) = (self.state.slot, self.state.map.own.map_or(u32::MAX, |rank| rank.0));
        let message = Message { kind: kind::PUT, slot, portal: MAILBOX.0, rank, ..Message::default() };
        Message { match_bits, data, offset, ..message }
    }

    /// Sends a note, whose data is copied now.
    #[inline]
    pub(crate) fn send_note(&mut self, peer: Peer, words: Words, data: &[u8]) {
        if data.len() > WHOLE_PAYLOAD {
            return self.send_shared_note(peer, words, &Buffer::empty().snapshot(data));
        }
        let message = self.envelope(words);
        send_bytes(self.fabric, peer, &message, data);
    }

    /// Sends a note whose data will not change, so that many peers cost one copy.
    #[inline(never)]
    pub(crate) fn send_shared_note(&mut self, peer: Peer, words: Words, data: &Buffer) {
        for offset in (0..data.len().max(1)).step_by(WHOLE_PAYLOAD) {
            let piece = data.part(offset, WHOLE_PAYLOAD.min(data.len() - offset));
            // A put has no arithmetic, so that field says whether more pieces follow.
            let operation = (offset + piece.len() < data.len()).into();
            let header = Message { operation, ..self.envelope(words) }.header();
            self.fabric.send(peer, &header, piece, Handling::InOrder, None);
        }
    }

    #[inline(never)]
    pub(super) fn take_note(&mut self, peer: Peer, message: &Message) {
        let (Some(mailbox), Some(data)) = (&mut self.state.mailbox, self.fabric.payload()) else {
            self.discard_payload();
            return self.fabric.lose(peer, "it sent a piece of a note that is longer than a frame");
        };
        self.agenda.blocked.ignored_bytes += data.len() as u64;
        let start = mailbox.mail.bytes.len();
        if message.operation != 0 {
            let pieces = mailbox.unfinished.entry(peer).or_default();
            pieces.extend_from_slice(data);
            if pieces.len() > LONGEST_NOTE {
                mailbox.unfinished.remove(&peer);
                self.fabric.lose(peer, "it sent a note that is longer than any can be");
            }
            return;
        } else if !mailbox.unfinished.is_empty() {
            mailbox.mail.bytes.append(&mut mailbox.unfinished.remove(&peer).unwrap_or_default());
        }
        mailbox.mail.bytes.extend_from_slice(data);
        let (source, words) = (Rank(message.rank), [message.match_bits, message.data, message.offset]);
        mailbox.mail.notes.push(Note { peer, source, words, data: start..mailbox.mail.bytes.len() });
        self.state.is_dirty = true;
    }
}
