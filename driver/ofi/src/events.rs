//! Event queues. Nothing here is asynchronous, so they hold only what the program writes itself.

use std::collections::VecDeque;
use std::ffi::{c_char, c_int, c_void};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Arc, OnceLock};
use std::task::Wake;
use std::time::Duration;

use nix::sys::eventfd::{EfdFlags, EventFd};
use parking_lot::{Condvar, Mutex};

use crate::constants::*;
use crate::fabric::Fabric;
use crate::object::{Class, Code, Held, Object, Pointer, Result, UNSUPPORTED, amount, refuse, status, table};

/// The descriptor that a program can sleep on. It is made when it is first asked for.
pub struct Doorbell {
    kind: u32,
    file: OnceLock<EventFd>,
}

impl Doorbell {
    pub fn new(kind: u32) -> Result<Self> {
        match kind {
            WAIT_NONE | WAIT_UNSPEC | WAIT_FD | WAIT_YIELD => Ok(Self { kind, file: OnceLock::new() }),
            _ => Err(refuse(libc::ENOSYS, "the only wait object is FI_WAIT_FD")),
        }
    }

    pub fn ring(&self) {
        // It fails only when it is ringing already.
        let _ = self.file.get().map(|file| file.write(1));
    }

    pub fn silence(&self) {
        // It fails only when it is silent already.
        let _ = self.file.get().map(EventFd::read);
    }

    pub fn control(&self, command: c_int, argument: Pointer<c_void>) -> Result {
        let has_file = matches!(self.kind, WAIT_UNSPEC | WAIT_FD);
        match command {
            GETWAITOBJ => argument.cast().set(if has_file { WAIT_FD } else { self.kind }),
            GETWAIT if has_file => {
                let file = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
                let file = file.map_err(|cause| Code(cause as c_int))?;
                argument.cast().set(self.file.get_or_init(|| file).as_fd().as_raw_fd())
            }
            GETWAIT => Err(Code(libc::ENODATA)),
            _ => Err(UNSUPPORTED),
        }
    }
}

impl Wake for Doorbell {
    fn wake(self: Arc<Self>) {
        self.ring();
    }
}

/// A time-out in milliseconds, of which a negative one is for ever.
#[inline(always)]
pub fn timeout(milliseconds: c_int) -> Option<Duration> {
    u64::try_from(milliseconds).ok().map(Duration::from_millis)
}

pub struct Events {
    entries: Mutex<VecDeque<(u32, Vec<u8>)>>,
    written: Condvar,
    doorbell: Doorbell,
    _fabric: Held<Fabric>,
}

#[repr(C)]
pub struct Attributes {
    size: usize,
    flags: u64,
    wait_object: u32,
}

impl Events {
    pub fn is_empty(&self) -> bool {
        self.entries.lock().is_empty()
    }
}

impl Class for Events {
    const CLASS: usize = 13;

    fn control(this: &Object<Self>, command: c_int, argument: Pointer<c_void>) -> Result {
        this.doorbell.control(command, argument)?;
        if !this.is_empty() {
            this.doorbell.ring();
        }
        Ok(())
    }
}

pub extern "C" fn open(
    fabric: &Object<Fabric>,
    attributes: Pointer<Attributes>,
    out: Pointer<Pointer<Object<Events>>>,
    context: u64,
) -> isize {
    status(|| {
        let doorbell = Doorbell::new(attributes.get()?.wait_object)?;
        let events =
            Events { entries: Mutex::default(), written: Condvar::new(), doorbell, _fabric: fabric.hold() };
        Object::open(events, &[table![read, read_error, write, wait, explain]], context, out)
    })
}

extern "C" fn read(
    events: &Object<Events>,
    event: Pointer<u32>,
    into: Pointer<u8>,
    room: usize,
    flags: u64,
) -> isize {
    wait(events, event, into, room, 0, flags)
}

extern "C" fn wait(
    events: &Object<Events>,
    event: Pointer<u32>,
    into: Pointer<u8>,
    room: usize,
    milliseconds: c_int,
    flags: u64,
) -> isize {
    amount(|| {
        let mut entries = events.entries.lock();
        match timeout(milliseconds) {
            Some(timeout) => _ = events.written.wait_while_for(&mut entries, |it| it.is_empty(), timeout),
            None => events.written.wait_while(&mut entries, |it| it.is_empty()),
        }
        let (kind, bytes) = entries.front().ok_or(Code(libc::EAGAIN))?;
        let length = Some(bytes.len()).filter(|&length| length <= room).ok_or(Code(ETOOSMALL))?;
        event.set_at(0, *kind);
        into.fill(room, bytes);
        if flags & PEEK == 0 && entries.pop_front().is_some() && entries.is_empty() {
            events.doorbell.silence();
        }
        Ok(length)
    })
}

extern "C" fn read_error() -> isize {
    status(|| Err(Code(libc::EAGAIN)))
}

extern "C" fn write(
    events: &Object<Events>,
    event: u32,
    entry: Pointer<u8>,
    length: usize,
    _flags: u64,
) -> isize {
    amount(|| {
        let mut entries = events.entries.lock();
        entries.push_back((event, entry.slice(length)?.to_vec()));
        events.doorbell.ring();
        events.written.notify_all();
        Ok(length)
    })
}

extern "C" fn explain(
    _: &Object<Events>,
    _: c_int,
    _: usize,
    into: Pointer<u8>,
    room: usize,
) -> *const c_char {
    let text = c"this provider reports no errors as events";
    into.fill_text(room, text.to_bytes());
    text.as_ptr()
}
