//! Completion queues.

use std::collections::VecDeque;
use std::ffi::{CString, c_char, c_int, c_void};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use portcullis::ErrorKind;
use portcullis::endpoint::raw::{self, Completion, Fault, Found, Kind, Listener, Marks};

use crate::constants::*;
use crate::domain::Domain;
use crate::events::{Doorbell, timeout};
use crate::object::{
    Class, Code, Held, INVALID, Object, Pointer, Result, UNSUPPORTED, amount, status, table,
};

/// How many of the latest failures can still be explained.
const EXPLAINED: usize = 64;

pub struct Queue {
    pub domain: Held<Domain>,
    pub handle: raw::Queue,
    doorbell: Arc<Doorbell>,
    listener: Mutex<Listener>,
    /// Each with the number that its entry has as `prov_errno`.
    explanations: Mutex<VecDeque<(c_int, CString)>>,
}

#[repr(C)]
pub struct Attributes {
    size: usize,
    flags: u64,
    format: u32,
    wait_object: u32,
}

/// The start of `struct fi_cq_err_entry`.
#[repr(C)]
struct ErrorEntry {
    entry: [u64; 6],
    excess: usize,
    error: c_int,
    explanation: c_int,
}

/// The word of that entry that points to its data. Version 1.5 added the data's size behind it, and 1.20 the source.
const ERROR_DATA: usize = size_of::<ErrorEntry>() / 8;

impl Class for Queue {
    const CLASS: usize = 14;

    fn close(&self) {
        *self.listener.lock() = Listener::default();
        // It fails only in a forked child, where the queue is the parent's.
        let _ = self.domain.worker.close_queue(self.handle);
    }

    fn control(this: &Object<Self>, command: c_int, argument: Pointer<c_void>) -> Result {
        this.doorbell.control(command, argument)
    }
}

/// A completion as a `struct fi_cq_tagged_entry`. Each other format is the start of that.
#[inline(always)]
fn entry(completion: &Completion) -> [u64; 6] {
    let kind = match completion.kind {
        Kind::Send => MSG | SEND,
        Kind::TaggedSend => TAGGED | SEND,
        Kind::Receive => MSG | RECV,
        Kind::TaggedReceive => TAGGED | RECV,
        Kind::Write => RMA | WRITE,
        Kind::Read => RMA | READ,
        Kind::Atomic => ATOMIC | WRITE,
        Kind::Fetch => ATOMIC | READ,
        Kind::RemoteWrite => RMA | REMOTE_WRITE,
        Kind::RemoteAtomic => ATOMIC | REMOTE_WRITE,
    };
    let flag = |marks, flag| if completion.marks.contains(marks) { flag } else { 0 };
    let flags = kind | flag(Marks::HAS_DATA, REMOTE_CQ_DATA) | flag(Marks::RELEASES, MULTI_RECV);
    [
        completion.context,
        flags,
        completion.length as u64,
        completion.start as u64,
        completion.data,
        completion.tag,
    ]
}

impl Queue {
    /// Has the descriptor ring at the next completion, and says whether there is none now.
    pub fn arm(&self) -> Result<bool> {
        let (waker, mut listener) = (Waker::from(self.doorbell.clone()), self.listener.lock());
        self.doorbell.silence();
        match self.domain.worker.poll_queue(self.handle, &Context::from_waker(&waker), &mut listener) {
            Poll::Ready(outcome) => Ok(outcome.map(|()| false)?),
            Poll::Pending => Ok(true),
        }
    }

    fn source_of(&self, completion: &Completion) -> u64 {
        let vectors = self.domain.vectors.lock();
        vectors
            .get(&completion.endpoint)
            .and_then(|vector| vector.index_of(completion.peer))
            .unwrap_or(ADDR_UNSPEC)
    }

    /// Takes completions as entries of so many words.
    #[inline(always)]
    fn take<const WORDS: usize>(
        &self,
        entries: Pointer<[u64; WORDS]>,
        limits: (usize, Option<Duration>),
        sources: Pointer<u64>,
    ) -> isize {
        amount(
            #[inline(always)]
            || {
                let found = self.domain.worker.read(
                    self.handle,
                    limits,
                    #[inline(always)]
                    move |index, completion| {
                        let entry = entry(completion);
                        entries.set_at(index, std::array::from_fn(|word| entry[word]));
                        if !sources.is_null() {
                            sources.set_at(index, self.source_of(completion));
                        }
                    },
                );
                match found? {
                    Found::Completions(count) => Ok(count),
                    Found::Failure => Err(Code(EAVAIL)),
                    Found::Nothing => Err(Code(libc::EAGAIN)),
                }
            },
        )
    }
}

fn calls<const WORDS: usize>() -> *const () {
    table![read::<WORDS>, read_from::<WORDS>, read_error, wait::<WORDS>, wait_from::<WORDS>, signal, explain]
}

pub extern "C" fn open(
    domain: &Object<Domain>,
    attributes: Pointer<Attributes>,
    out: Pointer<Pointer<Object<Queue>>>,
    context: u64,
) -> isize {
    status(|| {
        out.set(Pointer::default())?;
        let &Attributes { flags, format, wait_object, .. } = attributes.get()?;
        let calls = match format {
            _ if flags & PEER != 0 => return Err(UNSUPPORTED),
            0 | 1 => calls::<1>(),
            2 => calls::<3>(),
            3 => calls::<5>(),
            4 => calls::<6>(),
            _ => return Err(INVALID),
        };
        let (doorbell, handle) = (Arc::new(Doorbell::new(wait_object)?), domain.worker.open_queue()?);
        let (listener, explanations) = Default::default();
        Object::open(
            Queue { domain: domain.hold(), handle, doorbell, listener, explanations },
            &[calls],
            context,
            out,
        )
    })
}

extern "C" fn read<const WORDS: usize>(
    queue: &Object<Queue>,
    entries: Pointer<[u64; WORDS]>,
    most: usize,
) -> isize {
    queue.take(entries, (most, Some(Duration::ZERO)), Pointer::default())
}

extern "C" fn read_from<const WORDS: usize>(
    queue: &Object<Queue>,
    entries: Pointer<[u64; WORDS]>,
    most: usize,
    sources: Pointer<u64>,
) -> isize {
    wait_from(queue, entries, most, sources, 0, 0)
}

extern "C" fn wait<const WORDS: usize>(
    queue: &Object<Queue>,
    entries: Pointer<[u64; WORDS]>,
    most: usize,
    threshold: usize,
    milliseconds: c_int,
) -> isize {
    wait_from(queue, entries, most, Pointer::default(), threshold, milliseconds)
}

/// A threshold is only a hint, by the manual.
#[inline(never)]
extern "C" fn wait_from<const WORDS: usize>(
    queue: &Object<Queue>,
    entries: Pointer<[u64; WORDS]>,
    most: usize,
    sources: Pointer<u64>,
    _threshold: usize,
    milliseconds: c_int,
) -> isize {
    queue.take(entries, (most, timeout(milliseconds)), sources)
}

extern "C" fn signal(queue: &Object<Queue>) -> isize {
    queue.doorbell.ring();
    status(|| Ok(queue.domain.worker.signal(queue.handle)?))
}

extern "C" fn read_error(queue: &Object<Queue>, out: Pointer<ErrorEntry>, _flags: u64) -> isize {
    amount(|| {
        out.get()?;
        let (completion, fault) =
            queue.domain.worker.take_failure(queue.handle)?.ok_or(Code(libc::EAGAIN))?;
        let (error, excess) = match &fault {
            &Fault::Truncated(excess) => (ETRUNC, excess),
            Fault::Cancelled => (libc::ECANCELED, 0),
            Fault::NoMessage => (libc::ENOMSG, 0),
            Fault::Other(cause) if cause.kind() == ErrorKind::PeerFailed => (libc::EHOSTUNREACH, 0),
            Fault::Other(cause) if cause.kind() == ErrorKind::InvalidArgument => (libc::EACCES, 0),
            Fault::Other(cause) => (Code::from(cause.clone()).0, 0),
        };
        let mut explanations = queue.explanations.lock();
        // A program may peek in vain millions of times, and each has the same explanation.
        let is_repeated =
            matches!(fault, Fault::NoMessage) && explanations.back().is_some_and(|it| it.0 & 1 == 1);
        if !is_repeated {
            let serial = explanations.back().map_or(0, |&(number, _)| number >> 1) % (1 << 29) + 1;
            let text = Vec::from_iter(fault.to_string().bytes().filter(|&it| it != 0));
            let excess = (explanations.len() + 1).saturating_sub(EXPLAINED);
            explanations.drain(..excess);
            let number = serial << 1 | c_int::from(matches!(fault, Fault::NoMessage));
            explanations.push_back((number, CString::new(text).unwrap_or_default()));
        }
        let &(explanation, _) = explanations.back().ok_or(INVALID)?;
        // Programs reuse an entry without clearing it, so what we gave them may come back as if it were their own room
        // for the data. With no data there is nothing to come back, and the number finds the text.
        out.set(ErrorEntry { entry: entry(&completion), excess, error, explanation })?;
        let (later, api_version) = (out.cast::<u64>(), queue.domain.fabric.api_version);
        match api_version >= version(1, 5) {
            true => later.set_at(ERROR_DATA + 1, 0),
            false => later.set_at(ERROR_DATA, 0),
        }
        if api_version >= version(1, 20) {
            later.set_at(ERROR_DATA + 2, queue.source_of(&completion));
        }
        Ok(1)
    })
}

extern "C" fn explain(
    queue: &Object<Queue>,
    number: c_int,
    _data: usize,
    into: Pointer<u8>,
    room: usize,
) -> *const c_char {
    let explanations = queue.explanations.lock();
    let text =
        explanations.iter().find(|(it, _)| *it == number).map_or(c"the cause is forgotten", |(_, text)| text);
    if into.is_null() || room == 0 {
        return text.as_ptr();
    }
    into.fill_text(room, text.to_bytes());
    std::ptr::with_exposed_provenance(into.address() as usize)
}
