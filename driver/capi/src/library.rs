//! The process's one node and its four interfaces: opening, finding and closing them.
//!
//! A forked child forgets all of it, and may start afresh. A process that exits with interfaces
//! open has them closed, so that what it has sent still leaves.

use std::ffi::{c_int, c_uint};
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, fence};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use portcullis::portals::{Bundle, Interface, InterfaceKind};
use portcullis::{ErrorKind, Node, Settings};

use crate::abi::*;
use crate::limits;
use crate::pointers::{In, Out};
use crate::readers::{Shared, this_thread_is_reading};
use crate::refusal::{Outcome, Refusal, answer, invalid, refusal};

/// An interface that is open.
pub struct Open {
    pub bundles: Mutex<Vec<Bundle>>,
    pub interface: Interface,
}

/// What only opening and closing need.
#[derive(Default)]
struct Library {
    users: usize,
    /// It is open while any interface is.
    node: Option<Node>,
    /// For each kind of interface: its users, and its limits as they were reported.
    interfaces: [Option<(usize, PtlLimits)>; 4],
}

/// Leaked, so that a forked child can drop a lock that some other thread held.
static LIBRARY: AtomicPtr<Mutex<Library>> = AtomicPtr::new(std::ptr::null_mut());
static OPEN: [Shared<Open>; 4] = [const { Shared::empty() }; 4];
static IS_INITIALISED: AtomicBool = AtomicBool::new(false);
static IS_ABORTED: AtomicBool = AtomicBool::new(false);

fn library() -> MutexGuard<'static, Library> {
    let _ = LIBRARY.fetch_update(SeqCst, SeqCst, |it| it.is_null().then(|| Box::into_raw(Box::default())));
    // SAFETY: it is a leaked box, and becomes null only in a child that has no other thread.
    unsafe { &*LIBRARY.load(Acquire) }.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Every handle has its interface's kind in these two bits.
const KIND_SHIFT: u32 = 27;

#[inline]
fn slot_of(handle: Handle) -> usize {
    (handle >> KIND_SHIFT) as usize & 3
}

/// It is the same in every process, which programs rely on.
#[inline]
pub fn interface_handle(kind: InterfaceKind) -> Handle {
    (kind as u32) << KIND_SHIFT | 0x4e49
}

pub fn check_initialised() -> Outcome<()> {
    match IS_INITIALISED.load(Acquire) {
        true => Ok(()),
        false => Err(refusal!(PTL_NO_INIT, "this process has not called PtlInit, or has called PtlFini")),
    }
}

#[inline]
pub fn check_not_aborted() -> Outcome<()> {
    if IS_ABORTED.load(Relaxed) { Err(refusal!(PTL_ABORTED, "PtlAbort has been called")) } else { Ok(()) }
}

#[cold]
fn no_interface(handle: Handle, problem: &str) -> Refusal {
    check_initialised().err().unwrap_or_else(|| invalid!("the handle {handle:#x} {problem}"))
}

/// Runs `body` on the interface that owns `handle`. It is for the worker to check the rest of the handle.
#[inline(always)]
pub fn with_owner(handle: Handle, body: impl FnOnce(&Open) -> Outcome) -> Outcome {
    OPEN[slot_of(handle)]
        .read(|open| body(open.ok_or_else(|| no_interface(handle, "belongs to no open interface"))?))
}

#[inline(always)]
fn with_interface(handle: Handle, body: impl FnOnce(&Open) -> Outcome) -> Outcome {
    with_owner(handle, |open| match handle == interface_handle(open.interface.kind()) {
        true => body(open),
        false => Err(no_interface(handle, "is not an interface's")),
    })
}

/// Answers a call on an object.
#[inline(always)]
pub fn on_object(function: &str, handle: Handle, body: impl FnOnce(&Interface) -> Outcome) -> c_int {
    answer(function, || with_owner(handle, |open| body(&open.interface)))
}

/// Answers a call on an interface.
#[inline(always)]
pub fn on_interface(function: &str, handle: Handle, body: impl FnOnce(&Open) -> Outcome) -> c_int {
    answer(function, || with_interface(handle, body))
}

impl Library {
    fn node(&mut self, pid: u32) -> Outcome<Node> {
        let port = match pid {
            PTL_PID_ANY => None,
            _ if self.node.as_ref().is_some_and(|node| u32::from(node.id().port) == pid) => None,
            _ if self.node.is_some() => {
                return Err(invalid!("this process already has a pid other than {pid}"));
            }
            ..PTL_PID_MAX => Some(pid as u16),
            _ => return Err(invalid!("pid {pid} is not below PTL_PID_MAX")),
        };
        if let Some(node) = &self.node {
            return Ok(node.clone());
        }
        let mut settings = Settings::from_env()?;
        settings.port = port;
        let node = Node::open(&settings).map_err(|cause| match cause.kind() {
            ErrorKind::InUse => refusal!(PTL_PID_IN_USE, "{cause}"),
            _ => refusal!(PTL_FAIL, "{cause}"),
        })?;
        Ok(self.node.insert(node).clone())
    }

    fn close(&mut self, slot: usize) {
        self.interfaces[slot] = None;
        drop(OPEN[slot].remove(|open| open.interface.end_waits()));
        if self.interfaces.iter().all(Option::is_none) {
            self.node = None;
        }
    }

    fn shut_down(&mut self) {
        self.users = 0;
        IS_INITIALISED.store(false, SeqCst);
        (0..OPEN.len()).for_each(|slot| self.close(slot));
        IS_ABORTED.store(false, SeqCst);
    }
}

extern "C" fn forget_after_fork() {
    IS_INITIALISED.store(false, SeqCst);
    IS_ABORTED.store(false, SeqCst);
    OPEN.iter().for_each(Shared::abandon);
    LIBRARY.store(std::ptr::null_mut(), SeqCst);
}

extern "C" fn close_at_exit() {
    // SAFETY: as in `library`.
    let unlocked = unsafe { LIBRARY.load(Acquire).as_ref() }.and_then(|library| library.try_lock().ok());
    // A signal handler may have called `exit` from inside another call.
    if let Some(mut library) = unlocked.filter(|_| !this_thread_is_reading()) {
        answer("exit", || {
            library.shut_down();
            Ok(PTL_OK)
        });
    }
}

#[unsafe(no_mangle)]
extern "C" fn PtlInit() -> c_int {
    static HOOKS: Once = Once::new();
    answer("PtlInit", || {
        Settings::from_env()?;
        // SAFETY: the library is never unloaded, so the handlers stay valid.
        HOOKS.call_once(|| unsafe {
            libc::pthread_atfork(None, None, Some(forget_after_fork));
            libc::atexit(close_at_exit);
        });
        let mut library = library();
        library.users += 1;
        IS_INITIALISED.store(true, SeqCst);
        Ok(PTL_OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn PtlFini() {
    answer("PtlFini", || {
        let mut library = library();
        check_initialised()?;
        library.users -= 1;
        if library.users == 0 {
            library.shut_down();
        }
        Ok(PTL_OK)
    });
}

#[unsafe(no_mangle)]
extern "C" fn PtlAbort() {
    answer("PtlAbort", || {
        let library = library();
        check_initialised()?;
        IS_ABORTED.store(true, SeqCst);
        library.node.iter().for_each(Node::abort);
        Ok(PTL_OK)
    });
}

fn interface_kind(options: c_uint) -> Outcome<InterfaceKind> {
    let kinds = [
        (PTL_NI_MATCHING | PTL_NI_LOGICAL, InterfaceKind::MatchingLogical),
        (PTL_NI_MATCHING | PTL_NI_PHYSICAL, InterfaceKind::MatchingPhysical),
        (PTL_NI_NO_MATCHING | PTL_NI_LOGICAL, InterfaceKind::ListLogical),
        (PTL_NI_NO_MATCHING | PTL_NI_PHYSICAL, InterfaceKind::ListPhysical),
    ];
    kinds.into_iter().find_map(|(bits, kind)| (bits == options).then_some(kind)).ok_or_else(|| {
        invalid!("the options {options:#x} are not one of MATCHING and NO_MATCHING with one of LOGICAL and PHYSICAL")
    })
}

#[unsafe(no_mangle)]
extern "C" fn PtlNIInit(
    iface: c_uint,
    options: c_uint,
    pid: u32,
    desired: In<PtlLimits>,
    actual: Out<PtlLimits>,
    ni_handle: Out<Handle>,
) -> c_int {
    answer("PtlNIInit", || {
        let mut library = library();
        check_initialised()?;
        let (kind, handle) = (interface_kind(options)?, ni_handle.place("ni_handle")?);
        if ![PTL_IFACE_DEFAULT, 0].contains(&iface) {
            return Err(invalid!("there is no interface {iface}; choose an adapter with PORTCULLIS_DEVICE"));
        }
        let node = library.node(pid)?;
        let (users, granted) = match &mut library.interfaces[kind as usize] {
            Some(open) => open,
            vacant => {
                let desired = desired.optional();
                let interface = node.interface(kind, limits::wanted(desired))?;
                interface.connect_within_calls();
                interface.announce_losses();
                let granted = limits::granted(interface.limits(), desired);
                OPEN[kind as usize].fill(Open { bundles: Mutex::default(), interface });
                vacant.insert((0, granted))
            }
        };
        *users += 1;
        actual.optional().into_iter().for_each(|actual| actual.set(*granted));
        handle.set(interface_handle(kind));
        Ok(PTL_OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn PtlNIFini(ni_handle: Handle) -> c_int {
    answer("PtlNIFini", || {
        let (mut library, slot) = (library(), slot_of(ni_handle));
        with_interface(ni_handle, |_| Ok(PTL_OK))?;
        match &mut library.interfaces[slot] {
            Some((users @ 2.., _)) => *users -= 1,
            _ => library.close(slot),
        }
        Ok(PTL_OK)
    })
}

/// The processor applies every atomic, so only its own ordering is at stake.
#[unsafe(no_mangle)]
extern "C" fn PtlAtomicSync() -> c_int {
    fence(SeqCst);
    answer("PtlAtomicSync", || check_initialised().map(|()| PTL_OK))
}

#[unsafe(no_mangle)]
extern "C" fn PtlHandleIsEqual(handle1: Handle, handle2: Handle) -> c_int {
    (handle1 == handle2).into()
}
