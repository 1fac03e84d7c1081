//! From one-sided work to work requests. They join the same queue as packets, and are held back
//! in the same cases. The last of each chain is signalled, so their end is never asked for.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Acquire;

use portcullis_verbs::{LocalSlice, Operation, RemoteAddress, SendRequest};

use super::packet::PACKET;
use super::pool::Pool;
use super::sending::{Held, SEND_BUFFERS};
use super::{Link, Rc, SEND_DEPTH, no_such_link};
use crate::hint::cold_path;
use crate::memory::Registered;
use crate::transport::Events;

/// This node's end of a piece of [`Work`].
#[derive(Clone, Copy)]
pub(crate) enum Local<'a> {
    /// Bytes to write, which are copied during the post: inline if they are few.
    Copied(&'a [u8]),
    /// An offset and a length in registered memory, which is kept until the work has ended.
    Registered(&'a Registered, usize, usize),
    /// A word for an atomic's result, or `None` if nobody wants it.
    Result(Option<&'a ResultWord>),
}

/// A write, a read or an atomic. One that is too long for the adapter is split.
#[derive(Clone, Copy)]
pub(crate) struct Work<'a> {
    pub operation: Operation,
    pub local: Local<'a>,
    /// Whether it waits for earlier reads and atomics, which it may otherwise overtake.
    pub fenced: bool,
}

impl Work<'_> {
    /// A copy for a call that is seldom made. The original's address is then never taken, and it stays in registers.
    #[inline(always)]
    pub(crate) fn moved(self) -> Self {
        Self { ..self }
    }
}

/// The loan of one registered word.
#[derive(Clone)]
pub(crate) struct ResultWord(u32);

/// One send buffer, cut into words for the results of atomics. The first takes those that nobody reads.
pub(super) struct Results {
    buffer: LocalSlice,
    free: Vec<ResultWord>,
}

impl Results {
    pub(super) fn new(sends: &mut Pool) -> Self {
        let slot = sends.take().expect("a new pool has buffers");
        Self { buffer: sends.slice(slot), free: (1..PACKET as u32 / 8).map(ResultWord).collect() }
    }

    #[inline(always)]
    fn slice(&self, word: Option<&ResultWord>) -> LocalSlice {
        let offset = word.map_or(0, |word| 8 * u64::from(word.0));
        LocalSlice { address: self.buffer.address + offset, length: 8, key: self.buffer.key }
    }
}

/// The part of a write or a read that starts `offset` bytes in.
fn advanced(operation: Operation, offset: usize) -> Operation {
    let on = |at: RemoteAddress| RemoteAddress { address: at.address.wrapping_add(offset as u64), ..at };
    match operation {
        Operation::Write(target) => Operation::Write(on(target)),
        Operation::Read(source) => Operation::Read(on(source)),
        other => other,
    }
}

impl Link {
    /// Queues a request of one-sided work.
    ///
    /// # Safety
    ///
    /// If it is inline, its bytes must be readable.
    pub(super) unsafe fn add_work(&mut self, request: SendRequest) {
        // SAFETY: the caller's promise.
        unsafe { self.journal.add_work(request, self.next_number(), self.queue_pair.retired()) };
        self.unposted.push(request);
    }
}

impl Rc {
    /// Starts `work`, and returns how many requests the link has retired once it is done.
    #[inline(always)]
    pub(crate) fn work(&mut self, index: usize, work: Work<'_>, events: &mut Events) -> u64 {
        let Some(link) = self.links.get_mut(index) else { no_such_link() };
        let is_lone = (link.may_post_plainly(&self.polls) || link.may_post_now()) && !self.is_holding;
        // A request that holds no memory needs no place in the link's lists.
        let request = match work.local {
            _ if !is_lone || link.watchdog.is_some() => {
                cold_path();
                return self.queue_work(index, work.moved(), is_lone, events);
            }
            Local::Copied(bytes) if bytes.len() <= link.queue_pair.max_inline() => {
                let request =
                    SendRequest { fenced: work.fenced, ..SendRequest::inline(work.operation, bytes) };
                // SAFETY: the bytes are borrowed.
                unsafe {
                    link.journal.add_work(request, link.queue_pair.posted(), link.queue_pair.retired())
                };
                request
            }
            Local::Result(word) => {
                link.journal.lone_atomics = link.queue_pair.posted() + 1;
                SendRequest {
                    fenced: work.fenced,
                    ..SendRequest::new(work.operation, self.results.slice(word))
                }
            }
            _ => return self.queue_work(index, work.moved(), is_lone, events),
        };
        let number = link.queue_pair.posted() + 1;
        link.awaited = number;
        // SAFETY: inline data is not used after the post, and the result words outlive the QP.
        if let Err(cause) = unsafe { link.queue_pair.post_signalled(request) } {
            link.fail(cause, events);
        }
        number
    }

    #[inline(never)]
    fn queue_work(&mut self, index: usize, work: Work<'_>, is_lone: bool, events: &mut Events) -> u64 {
        let (link, Work { operation, local, fenced }) = (&mut self.links[index], work);
        link.seal(&mut self.sends);
        // A read that has ended unseen would be repeated after the writes behind it.
        let request = |offset, local| SendRequest {
            signalled: matches!(operation, Operation::Read(_)),
            fenced: fenced && offset == 0,
            ..SendRequest::new(advanced(operation, offset), local)
        };
        match local {
            Local::Copied(bytes) => {
                for offset in (0..bytes.len().max(1)).step_by(PACKET) {
                    let piece = &bytes[offset..bytes.len().min(offset + PACKET)];
                    if self.sends.available() == 0
                        && let Err(cause) = self.sends.grow()
                    {
                        link.break_off(cause.to_string(), events);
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
                        // SAFETY: the bytes have just been copied there.
                        unsafe { link.add_work(SendRequest { inline, ..request(offset + start, local) }) };
                    }
                    link.held.push_back((link.next_number() - 1, Held::Copy(slot)));
                }
            }
            Local::Registered(memory, start, length) => {
                let longest = link.longest(&self.adapter.rail.port);
                let inline = matches!(operation, Operation::Write(_))
                    && memory.is_readable_here()
                    && length <= link.queue_pair.max_inline();
                for (offset, length) in link.cut(operation, length, longest) {
                    let local = memory.local(start + offset, length);
                    let mut request = request(offset, local);
                    // SAFETY: `held` keeps the memory, and the adapter refuses an atomic that is not aligned.
                    unsafe {
                        link.guard_result(&mut request);
                        link.journal.add_work(request, link.next_number(), link.queue_pair.retired());
                    }
                    link.unposted.push(SendRequest { inline, ..request });
                }
                link.held.push_back((link.next_number() - 1, Held::Memory(memory.clone())));
            }
            Local::Result(word) => {
                let mut request = request(0, self.results.slice(word));
                // SAFETY: the result words are aligned, and outlive the QP.
                unsafe {
                    if word.is_some() {
                        link.guard_result(&mut request);
                    }
                    link.add_work(request);
                }
            }
        }
        link.awaited = link.next_number();
        let number = link.awaited;
        if is_lone {
            link.post(&mut self.sends, events);
        } else {
            self.defer(index, events);
        }
        number
    }

    /// Lends a word for an atomic's result, unless all are lent.
    #[inline(always)]
    pub(crate) fn lend_word(&mut self) -> Option<ResultWord> {
        self.results.free.pop()
    }

    /// Takes a word back once its atomic has ended, and returns what it holds.
    #[inline(always)]
    pub(crate) fn return_word(&mut self, word: ResultWord) -> u64 {
        let address = std::ptr::with_exposed_provenance_mut(self.results.slice(Some(&word)).address as usize);
        self.results.free.push(word);
        // SAFETY: the word lies in a buffer of our pool, and is aligned.
        unsafe { AtomicU64::from_ptr(address) }.load(Acquire)
    }

    /// How many requests a link has finished.
    #[inline]
    pub(crate) fn retired(&self, index: usize) -> u64 {
        let Some(link) = self.links.get(index) else { no_such_link() };
        if link.queue_pair.retired() < link.work_resumes { link.work_done } else { link.queue_pair.retired() }
    }

    /// Whether one more request would neither wait long for a slot, nor pin more than its share. The last buffer is
    /// left for frames: after a link's failure, those may have to go ahead of the work that holds the others.
    #[inline]
    pub(crate) fn has_room(&mut self, index: usize) -> bool {
        self.links[index].unposted.len() < SEND_DEPTH as usize
            && (self.sends.available() > 1 || self.add_send_buffers(index))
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
