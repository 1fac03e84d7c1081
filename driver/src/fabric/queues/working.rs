//! From one-sided work to work requests. They join the same queue as packets, and are held back
//! in the same cases. The last of each chain is signalled, so their end is never asked for.

use portcullis_verbs::{Endpoint, LocalSlice, Operation, RemoteAddress, SendRequest};

use super::packet::PACKET;
use super::sending::{Held, SEND_BUFFERS};
use super::{Queues, SEND_DEPTH};
use crate::fabric::links::Happenings;
use crate::fabric::one_sided::{Local, Work};

/// The part of a write or a read that starts `offset` bytes in.
fn advanced(operation: Operation, offset: usize) -> Operation {
    let on = |at: RemoteAddress| RemoteAddress { address: at.address.wrapping_add(offset as u64), ..at };
    match operation {
        Operation::Write(target) => Operation::Write(on(target)),
        Operation::Read(source) => Operation::Read(on(source)),
        other => other,
    }
}

impl Queues {
    /// Starts `work`, and returns how many requests the link has retired once it is done.
    #[inline]
    pub(in crate::fabric) fn work(
        &mut self,
        index: usize,
        Work { operation, local, fenced }: Work<'_>,
        hold: bool,
        happenings: &mut Happenings,
    ) -> u64 {
        let link = &mut self.links[index];
        link.seal(&self.sends);
        let at_once = !link.note_packet(self.flushes) && !hold && link.is_clear();
        let request = |offset, local| SendRequest {
            fenced: fenced && offset == 0,
            ..SendRequest::new(advanced(operation, offset), local)
        };
        match local {
            Local::Copied(bytes) if at_once && !fenced && bytes.len() <= link.queue_pair.max_inline() => {
                let address = bytes.as_ptr().expose_provenance() as u64;
                let local = LocalSlice { address, length: bytes.len() as u32, key: 0 };
                link.unposted.push(SendRequest { inline: true, ..request(0, local) });
            }
            Local::Copied(bytes) => {
                for offset in (0..bytes.len().max(1)).step_by(PACKET) {
                    let piece = &bytes[offset..bytes.len().min(offset + PACKET)];
                    if self.sends.available() == 0
                        && let Err(cause) = self.sends.grow()
                    {
                        link.break_off(cause.to_string(), happenings);
                        return link.next_number() + 1;
                    }
                    let slot = self.sends.take().expect("the pool has a free buffer");
                    // SAFETY: the buffer was free, so no request names it.
                    let buffer = unsafe { self.sends.bytes(slot) };
                    buffer[..piece.len()].copy_from_slice(piece);
                    let (whole, inline) =
                        (self.sends.slice(slot), piece.len() <= link.queue_pair.max_inline());
                    for start in (0..piece.len().max(1)).step_by(link.longest_packet) {
                        let length = (piece.len() - start).min(link.longest_packet) as u32;
                        let local = LocalSlice { address: whole.address + start as u64, length, ..whole };
                        link.unposted.push(SendRequest { inline, ..request(offset + start, local) });
                    }
                    link.held.push_back((link.next_number() - 1, Held::Packet(slot)));
                }
            }
            Local::Registered(memory, start, length) => {
                let longest = link.longest(&self.rail.port);
                let is_guarded = link.guard_result(operation, memory, start);
                let inline = matches!(operation, Operation::Write(_))
                    && memory.is_readable_here()
                    && length <= link.queue_pair.max_inline();
                for offset in (0..length.max(1)).step_by(longest) {
                    let local = memory.local(start + offset, (length - offset).min(longest));
                    let request = request(offset, local);
                    link.unposted.push(SendRequest {
                        inline,
                        fenced: request.fenced || is_guarded,
                        ..request
                    });
                }
                link.held.push_back((link.next_number() - 1, Held::Memory(memory.clone())));
            }
            Local::Discarded => {
                link.unposted.push(request(0, LocalSlice { length: 8, ..self.sends.slice(self.sink) }));
            }
        }
        link.awaited = link.next_number();
        let number = link.awaited;
        if at_once {
            link.post(&mut self.sends, happenings);
        } else {
            self.defer(index);
        }
        number
    }

    pub(in crate::fabric) fn endpoint(&self, index: usize) -> Endpoint {
        *self.links[index].queue_pair.endpoint()
    }

    /// How many requests a link has finished.
    #[inline]
    pub(in crate::fabric) fn retired(&self, index: usize) -> u64 {
        self.links[index].queue_pair.retired()
    }

    /// Whether one more request would neither wait long for a slot, nor pin more than its share.
    #[inline]
    pub(in crate::fabric) fn has_room(&mut self, index: usize) -> bool {
        self.links[index].unposted.len() < SEND_DEPTH as usize
            && (self.sends.available() > 0 || self.add_send_buffers(index))
    }

    /// Says whether there are buffers now. If not, the completion that returns one will be news.
    #[cold]
    fn add_send_buffers(&mut self, index: usize) -> bool {
        // A link that holds no buffer should not wait for another, whose peer may be silent.
        let may_grow = self.sends.len() < SEND_BUFFERS || self.links[index].held.is_empty();
        // Growth fails where windows have taken the rest of the memlock limit.
        if may_grow && self.sends.grow().is_ok() {
            return true;
        }
        for (_, link) in self.links.iter_mut().filter(|(_, link)| !link.held.is_empty()) {
            link.awaited = link.awaited.max(link.next_number());
        }
        false
    }
}
