//! `put_lat` through `libportals.so.4`, loaded as a C program would load it.

use std::ffi::c_int;
use std::ptr::null_mut;

use anyhow::{Context, Result, ensure};
use libloading::Library;

use crate::run::{Run, Samples, pattern, verify};

const LIBRARY: &str = "libportals.so.4";

// From portals4.h.
const MATCHING_LOGICAL: u32 = 0b101;
const ANY: u32 = u32::MAX;
const ANY_PID: u32 = 0xffff;
const NO_QUEUE: u32 = 0x3fff_ffff;
const NO_COUNTER: u32 = 0x5fff_ffff;
const COUNTED_PUTS: u32 = 1 << 1 | 1 << 12;

#[repr(C)]
struct Descriptor {
    start: *const u8,
    length: usize,
    options: u32,
    queue: u32,
    counter: u32,
}

#[repr(C)]
struct Entry {
    start: *mut u8,
    length: usize,
    counter: u32,
    user: u32,
    options: u32,
    source: [u32; 2],
    match_bits: u64,
    ignore_bits: u64,
    min_free: usize,
}

type Put = unsafe extern "C" fn(u32, usize, usize, u8, u64, u32, u64, usize, usize, u64) -> c_int;
type Wait = unsafe extern "C" fn(u32, u64, &mut [u64; 2]) -> c_int;

/// Calls a function of the library with arguments of the given types, and checks its code.
macro_rules! call {
    ($library:ident.$name:ident($($value:expr => $type:ty),*)) => {{
        let function = $library.get::<unsafe extern "C" fn($($type),*) -> c_int>(stringify!($name).as_bytes())?;
        let code = function($($value),*);
        ensure!(code == 0, "{} returned {code}", stringify!($name));
    }};
}

/// The library beside this program or installed with it, or else the one that the loader finds.
fn load() -> Result<Library> {
    let program = std::env::current_exe()?;
    let near = [".", "../lib"].map(|folder| program.with_file_name(folder).join(LIBRARY));
    // SAFETY: loading it runs no code of its own.
    unsafe { Library::new(near.into_iter().find(|path| path.exists()).unwrap_or(LIBRARY.into())) }
        .with_context(|| format!("cannot load {LIBRARY}; `make` builds it, and `make install` installs it"))
}

/// Both ranks' words, in the order of their ranks.
fn trade(run: &Run<'_>, ours: u64) -> Result<Vec<u64>> {
    let words = run.job.world().allgather(&ours.to_ne_bytes())?.into_iter();
    words.map(|bytes| Ok(u64::from_ne_bytes(bytes[..].try_into()?))).collect()
}

pub fn put_lat(run: &Run<'_>) -> Result<Samples> {
    let (library, size, leads, peer) = (load()?, run.size, run.leads(), u64::from(run.peer().0));
    // Leaked, because after an error the library may still hold them.
    let (outbox, inbox) = (pattern(run.job.rank(), size).leak(), vec![0; size].leak());
    let (mut interface, mut id, mut portal, mut counter, mut entry, mut source) = (0, 0, 0, 0, 0, 0);
    // SAFETY: the signatures and layouts are those of portals4.h, and the memory outlives the interface.
    let samples = unsafe {
        call!(library.PtlInit());
        call!(library.PtlNIInit(ANY => u32, MATCHING_LOGICAL => u32, ANY_PID => u32, null_mut() => *mut u8,
            null_mut() => *mut u8, &mut interface => &mut u32));
        call!(library.PtlGetPhysId(interface => u32, &mut id => &mut u64));
        let map = trade(run, id)?;
        call!(library.PtlSetMap(interface => u32, map.len() => usize, map.as_ptr() => *const u64));
        call!(library.PtlPTAlloc(interface => u32, 0 => u32, NO_QUEUE => u32, ANY => u32, &mut portal => &mut u32));
        call!(library.PtlCTAlloc(interface => u32, &mut counter => &mut u32));
        let target = Entry {
            start: inbox.as_mut_ptr(),
            length: size,
            counter,
            user: ANY,
            options: COUNTED_PUTS,
            source: [ANY, 0],
            match_bits: 1,
            ignore_bits: 0,
            min_free: 0,
        };
        call!(library.PtlMEAppend(interface => u32, portal => u32, &target => &Entry, 0 => u8, 0 => usize,
            &mut entry => &mut u32));
        let descriptor = Descriptor {
            start: outbox.as_ptr(),
            length: size,
            options: 0,
            queue: NO_QUEUE,
            counter: NO_COUNTER,
        };
        call!(library.PtlMDBind(interface => u32, &descriptor => &Descriptor, &mut source => &mut u32));

        let (put, wait) = (*library.get::<Put>(b"PtlPut")?, *library.get::<Wait>(b"PtlCTWait")?);
        let (send, mut seen, mut count) =
            (|| put(source, 0, size, 0, peer, portal, 1, 0, 0, 0) == 0, 0, [0; 2]);
        let samples = run.time(2, || {
            seen += 1;
            let went_well = (!leads || send()) && wait(counter, seen, &mut count) == 0 && (leads || send());
            ensure!(went_well && count[1] == 0, "a put failed; PORTCULLIS_LOG=warn says why");
            Ok(())
        })?;
        run.job.barrier()?;
        library.get::<unsafe extern "C" fn()>(b"PtlFini")?();
        samples
    };
    verify(inbox, run.peer()).map(|()| samples)
}
