//! The client of PMIx, through the host's `libpmix`, which is loaded only when a launcher calls for it.
//!
//! The library's calls block, and some do so for good when its server has died. So each runs on a thread
//! of its own, which is abandoned at the time-out.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::ManuallyDrop;
use std::ptr::{null, null_mut};
use std::sync::mpsc;
use std::time::Duration;
use std::{io, slice, thread};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

use super::{Environment, Launcher, LauncherError, Result, announce_abort, check_entry};

// From the PMIx standard's binary interface, which has held since version 2.
const SONAME: &str = "libpmix.so.2";
const SUCCESS: Status = 0;
const NOT_FOUND: Status = -46;
const WHOLE_JOB: u32 = u32::MAX - 1;
const GLOBAL_SCOPE: u8 = 3;
const UINT32: u16 = 14;
const BYTE_OBJECT: u16 = 27;

type Status = c_int;
/// An array of `pmix_info_t`. Ours are all empty.
type Info = *const c_void;

/// `pmix_proc_t`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Process {
    namespace: [c_char; 256],
    rank: u32,
}

/// `pmix_value_t`.
#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
union Data {
    uint32: u32,
    bytes: Bytes,
    largest: [usize; 3],
}

/// `pmix_byte_object_t`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Bytes {
    start: *mut u8,
    length: usize,
}

/// A [`Value`] that is ours.
enum Owned {
    Number(u32),
    Bytes(Vec<u8>),
    Other,
}

#[derive(Clone, Copy)]
struct Functions {
    init: unsafe extern "C" fn(*mut Process, Info, usize) -> Status,
    put: unsafe extern "C" fn(u8, *const c_char, *mut Value) -> Status,
    commit: unsafe extern "C" fn() -> Status,
    fence: unsafe extern "C" fn(*const Process, usize, Info, usize) -> Status,
    get: unsafe extern "C" fn(*const Process, *const c_char, Info, usize, *mut *mut Value) -> Status,
    abort: unsafe extern "C" fn(c_int, *const c_char, *mut Process, usize) -> Status,
    finalize: unsafe extern "C" fn(Info, usize) -> Status,
    describe: unsafe extern "C" fn(Status) -> *const c_char,
}

impl Functions {
    fn load() -> std::result::Result<Self, libloading::Error> {
        // SAFETY: loading libpmix has no precondition, and each field's type is its function's prototype.
        // The library is never unloaded, so the pointers stay good. Its plug-ins need its symbols global.
        unsafe {
            let library = ManuallyDrop::new(Library::open(Some(SONAME), RTLD_NOW | RTLD_GLOBAL)?);
            Ok(Self {
                init: *library.get(b"PMIx_Init")?,
                put: *library.get(b"PMIx_Put")?,
                commit: *library.get(b"PMIx_Commit")?,
                fence: *library.get(b"PMIx_Fence")?,
                get: *library.get(b"PMIx_Get")?,
                abort: *library.get(b"PMIx_Abort")?,
                finalize: *library.get(b"PMIx_Finalize")?,
                describe: *library.get(b"PMIx_Error_string")?,
            })
        }
    }
}

/// The rank's place, for a [claim](super::claim). A namespace is unique only among one server's jobs, and
/// each version of PMIx has a variable of its own for the server.
pub(super) fn place(environment: Environment<'_>) -> String {
    let names =
        ["NAMESPACE", "RANK", "SERVER_URI2", "SERVER_URI21", "SERVER_URI3", "SERVER_URI4", "SERVER_URI41"];
    format!("PMIx {:?}", names.map(|name| environment(&format!("PMIX_{name}"))))
}

pub(super) struct Pmix {
    functions: Functions,
    timeout: Duration,
    me: Process,
    size: u32,
}

impl Pmix {
    pub(super) fn connect(timeout: Duration) -> Result<Self> {
        let functions = Functions::load().map_err(|error| {
            let cure = "install libpmix2, or add the launcher's own copy to LD_LIBRARY_PATH";
            LauncherError::Environment(format!(
                "it speaks PMIx, but {SONAME} does not load ({error}); {cure}"
            ))
        })?;
        let mut me = Process { namespace: [0; 256], rank: 0 };
        let mut pmix = Self { functions, timeout, me, size: 0 };
        // SAFETY: `me` is writable.
        pmix.me = pmix.call("PMIx_Init", move |pmix| (unsafe { (pmix.init)(&mut me, null(), 0) }, me))?;
        match pmix.fetch(WHOLE_JOB, c"pmix.job.size".into())? {
            Some(Owned::Number(size)) if pmix.me.rank < size => Ok(Self { size, ..pmix }),
            _ => Err(LauncherError::nonsense("PMIx_Get", b"a job size that leaves this rank out")),
        }
    }

    fn call<T: Send + 'static>(
        &self,
        request: &'static str,
        body: impl FnOnce(Functions) -> (Status, T) + Send + 'static,
    ) -> Result<T> {
        let (functions, (sender, receiver)) = (self.functions, mpsc::channel());
        let caller = thread::Builder::new().name(super::CLIENT_THREAD.into());
        let caller =
            caller.spawn(move || drop(sender.send(body(functions)))).map_err(|error: io::Error| {
                LauncherError::Environment(format!("cannot start a thread for {request}: {error}"))
            })?;
        let answer = receiver.recv_timeout(self.timeout);
        let (status, result) =
            answer.map_err(|_| LauncherError::TimedOut { request, after: self.timeout })?;
        let _ = caller.join();
        if status == SUCCESS {
            return Ok(result);
        }
        // SAFETY: the function returns a static string for any status.
        let name = unsafe { CStr::from_ptr((functions.describe)(status)) }.to_string_lossy();
        Err(LauncherError::Refused { request, reason: format!("{name} (code {status})") })
    }

    fn fetch(&self, rank: u32, key: CString) -> Result<Option<Owned>> {
        let owner = Process { rank, ..self.me };
        self.call("PMIx_Get", move |pmix| {
            let mut value = null_mut();
            // SAFETY: the process and the key outlive the call, and `value` is writable.
            match unsafe { (pmix.get)(&owner, key.as_ptr(), null(), 0, &mut value) } {
                // SAFETY: on success the value is the caller's.
                SUCCESS if !value.is_null() => (SUCCESS, Some(unsafe { take(value) })),
                NOT_FOUND => (SUCCESS, None),
                status => (status, None),
            }
        })
    }
}

/// Copies and frees a value.
///
/// # Safety
/// `value` came from `PMIx_Get`, and is not used again.
unsafe fn take(value: *mut Value) -> Owned {
    // SAFETY: `kind` says which member is set. The library allocates a value and its bytes with malloc.
    unsafe {
        let owned = match (*value).kind {
            UINT32 => Owned::Number((*value).data.uint32),
            BYTE_OBJECT => {
                let Bytes { start, length } = (*value).data.bytes;
                let bytes = if start.is_null() { &[] } else { slice::from_raw_parts(start, length) }.to_vec();
                libc::free(start.cast());
                Owned::Bytes(bytes)
            }
            _ => Owned::Other,
        };
        libc::free(value.cast());
        owned
    }
}

/// `text` with any NUL left out.
fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "")).unwrap_or_default()
}

fn qualified(key: &str) -> CString {
    c_string(&format!("portcullis.{key}"))
}

impl Launcher for Pmix {
    fn rank(&self) -> u32 {
        self.me.rank
    }

    fn size(&self) -> u32 {
        self.size
    }

    fn put(&mut self, key: &str, value: &[u8]) -> Result<()> {
        check_entry(key, value)?;
        let (key, mut bytes) = (qualified(key), value.to_vec());
        self.call("PMIx_Put", move |pmix| {
            let mut value = Value { kind: BYTE_OBJECT, data: Data { largest: [0; 3] } };
            value.data.bytes = Bytes { start: bytes.as_mut_ptr(), length: bytes.len() };
            // SAFETY: the key and the bytes outlive the call, which copies them.
            (unsafe { (pmix.put)(GLOBAL_SCOPE, key.as_ptr(), &mut value) }, ())
        })
    }

    fn fence(&mut self) -> Result<()> {
        // SAFETY: the library is initialised.
        self.call("PMIx_Commit", |pmix| (unsafe { (pmix.commit)() }, ()))?;
        // No data is collected: a rank gets only its few neighbours' entries, each on demand.
        // SAFETY: an empty list of processes means the whole job.
        self.call("PMIx_Fence", |pmix| (unsafe { (pmix.fence)(null(), 0, null(), 0) }, ()))
    }

    fn get(&mut self, rank: u32, key: &str) -> Result<Vec<u8>> {
        check_entry(key, &[])?;
        match if rank < self.size { self.fetch(rank, qualified(key))? } else { None } {
            Some(Owned::Bytes(bytes)) => Ok(bytes),
            Some(_) => Err(LauncherError::nonsense("PMIx_Get", b"a value of another type than was put")),
            None => Err(LauncherError::Missing { rank, key: key.into() }),
        }
    }

    fn abort(&mut self, status: i32, message: &str) {
        announce_abort(self.me.rank, message);
        let message = c_string(message);
        // SAFETY: the message outlives the call, and an empty list of processes means the whole job.
        let abort =
            move |pmix: Functions| (unsafe { (pmix.abort)(status, message.as_ptr(), null_mut(), 0) }, ());
        // With the launcher gone, the caller's exit is all that is left to do.
        let _ = self.call("PMIx_Abort", abort);
    }

    fn finalize(&mut self) -> Result<()> {
        // SAFETY: the library is initialised, and counts its users.
        self.call("PMIx_Finalize", |pmix| (unsafe { (pmix.finalize)(null(), 0) }, ()))
    }
}
