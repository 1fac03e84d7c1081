//! The C boundary: the program's pointers, the objects that it holds, and the codes that it gets back.

use std::cell::UnsafeCell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::Deref;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use portcullis::{Buffer, Error, ErrorKind};

use crate::abi::{Piece, Pieces};
use crate::constants::{EOPBADSTATE, EOTHER};

/// An error's number, which is positive.
#[derive(Clone, Copy, PartialEq)]
pub struct Code(pub c_int);

pub type Result<T = ()> = std::result::Result<T, Code>;

pub const INVALID: Code = Code(libc::EINVAL);
pub const UNSUPPORTED: Code = Code(libc::ENOSYS);

/// The program gets a bare number, so the log gets the reason.
#[cold]
pub fn refuse(code: c_int, reason: impl std::fmt::Display) -> Code {
    tracing::info!("libfabric's call is refused: {reason}");
    Code(code)
}

impl From<Error> for Code {
    #[cold]
    fn from(cause: Error) -> Self {
        let code = match cause.kind() {
            ErrorKind::InvalidArgument | ErrorKind::Setting => libc::EINVAL,
            ErrorKind::InUse => libc::EBUSY,
            ErrorKind::LimitReached => libc::ENOSPC,
            ErrorKind::StaleHandle | ErrorKind::Closed => EOPBADSTATE,
            ErrorKind::Device => libc::ENODEV,
            _ => EOTHER,
        };
        refuse(code, cause)
    }
}

/// What a call returns. One that returns an `int` leaves the upper half unread.
#[inline(always)]
pub fn status(call: impl FnOnce() -> Result) -> isize {
    code_of(call())
}

#[inline(always)]
pub fn code_of(outcome: Result) -> isize {
    outcome.map_or_else(|Code(code)| -(code as isize), |()| 0)
}

#[inline(always)]
pub fn amount(call: impl FnOnce() -> Result<usize>) -> isize {
    call().map_or_else(|Code(code)| -(code as isize), |amount| amount as isize)
}

/// Stands for any call that is not offered, whatever its arguments.
pub extern "C" fn unsupported() -> isize {
    status(|| Err(UNSUPPORTED))
}

/// A pointer that the program has passed, or that it will free. It is trusted to be null, or to lead to what
/// libfabric's manual says: as many values as the call was told of, for as long as the call or its operation lasts.
#[repr(transparent)]
pub struct Pointer<T>(*mut T);

impl<T> Clone for Pointer<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Pointer<T> {}

impl<T> Default for Pointer<T> {
    fn default() -> Self {
        Self(ptr::null_mut())
    }
}

impl<T> Pointer<T> {
    /// What the program has passed as an integer, such as a context.
    pub fn from_address(address: u64) -> Self {
        Self(ptr::with_exposed_provenance_mut(address as usize))
    }

    pub fn address(self) -> u64 {
        self.0.expose_provenance() as u64
    }

    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    pub fn cast<U>(self) -> Pointer<U> {
        Pointer(self.0.cast())
    }

    #[inline(always)]
    pub fn get<'a>(self) -> Result<&'a T> {
        // SAFETY: see the type.
        unsafe { self.0.as_ref() }.ok_or(INVALID)
    }

    #[inline(always)]
    pub fn slice<'a>(self, count: usize) -> Result<&'a [T]> {
        match count {
            0 => Ok(&[]),
            _ if self.is_null() => Err(INVALID),
            // SAFETY: see the type.
            _ => Ok(unsafe { std::slice::from_raw_parts(self.0, count) }),
        }
    }

    /// Stores the value at `index`, unless the pointer is null.
    #[inline(always)]
    pub fn set_at(self, index: usize, value: T) {
        if !self.is_null() {
            // SAFETY: see the type.
            unsafe { self.0.add(index).write_unaligned(value) }
        }
    }

    #[inline(always)]
    pub fn set(self, value: T) -> Result {
        self.set_at(0, value);
        if self.is_null() { Err(INVALID) } else { Ok(()) }
    }

    /// Copies `values` to the C heap, where libfabric frees them. A later version's structures are longer, so zeroes follow.
    pub fn allocate(values: &[T]) -> Self {
        const SPARE: usize = 512;
        // SAFETY: it takes any size.
        let start = unsafe { libc::calloc(1, size_of_val(values) + SPARE) }.cast::<T>();
        assert!(!start.is_null(), "there is no memory left");
        // SAFETY: the new memory is large enough, and the values are plain data.
        unsafe { start.copy_from_nonoverlapping(values.as_ptr(), values.len()) };
        Self(start)
    }
}

impl Pointer<u8> {
    #[inline(always)]
    pub fn buffer(self, length: usize) -> Buffer {
        // SAFETY: the program leaves the memory to the operation until that has completed.
        unsafe { Buffer::from_raw_parts(self.0, length) }
    }

    /// Stores as much of `bytes` as there is room for.
    pub fn fill(self, room: usize, bytes: &[u8]) {
        bytes.iter().take(room).enumerate().for_each(|(index, &byte)| self.set_at(index, byte));
    }

    /// The same for a text, which always ends in a zero.
    pub fn fill_text(self, room: usize, text: &[u8]) {
        if let Some(last) = room.checked_sub(1) {
            self.fill(last, text);
            self.set_at(last.min(text.len()), 0);
        }
    }
}

impl Pointer<c_char> {
    pub fn text<'a>(self) -> Option<&'a CStr> {
        // SAFETY: see the type.
        (!self.is_null()).then(|| unsafe { CStr::from_ptr(self.0) })
    }
}

impl Pieces {
    #[inline(always)]
    pub fn new(list: Pointer<Piece>, count: usize) -> Self {
        Self { list, descriptors: 0, count }
    }

    /// It must not outlive `pieces`.
    pub fn of(pieces: &[Piece]) -> Self {
        Self::new(Pointer(pieces.as_ptr().cast_mut()), pieces.len())
    }

    /// The memory of pieces whose lengths count elements of `size` bytes.
    #[inline(always)]
    pub fn buffer(self, size: usize) -> Result<Buffer> {
        match self.list.slice(self.count)? {
            [] => Ok(Buffer::empty()),
            [piece] => Ok(piece.start.buffer(piece.length.saturating_mul(size))),
            pieces => {
                Ok(Buffer::gather(pieces.iter().map(|it| it.start.buffer(it.length.saturating_mul(size))))?)
            }
        }
    }
}

/// One of libfabric's tables of calls: its size, and the calls in the order of its header.
#[repr(C)]
pub struct Table<const N: usize>(pub usize, pub [*const (); N]);

// SAFETY: it points only to code.
unsafe impl<const N: usize> Sync for Table<N> {}

/// The address of a constant [`Table`] of these calls.
macro_rules! table {
    ($($call:expr),* $(,)?) => {
        std::ptr::from_ref(const {
            &$crate::object::Table(8 + size_of_val(&[$($call as *const ()),*]), [$($call as *const ()),*])
        })
        .cast::<()>()
    };
}
pub(crate) use table;

/// What a program can open.
pub trait Class: Sized {
    /// Its `FI_CLASS_…`.
    const CLASS: usize;

    /// The program is closing it, and nothing else uses it. It is dropped next.
    fn close(&self) {}

    fn bind(&self, _other: Pointer<Fid>, _flags: u64) -> Result {
        Err(UNSUPPORTED)
    }

    fn control(_this: &Object<Self>, _command: c_int, _argument: Pointer<c_void>) -> Result {
        Err(UNSUPPORTED)
    }
}

/// `struct fid`.
#[repr(C)]
pub struct Fid {
    class: usize,
    context: UnsafeCell<u64>,
    calls: *const (),
}

/// A `struct fid_…`, and behind it what we keep.
#[repr(C)]
pub struct Object<T> {
    fid: Fid,
    /// What its class has after the `fid`. These are mostly tables of calls.
    words: UnsafeCell<[*const (); 7]>,
    value: T,
    users: AtomicUsize,
}

impl Pointer<Fid> {
    /// The object, if it is of this class.
    pub fn object<'a, T: Class>(self) -> Option<&'a Object<T>> {
        self.get().ok().filter(|fid| fid.class == T::CLASS).and_then(|_| self.cast().get().ok())
    }
}

impl<T: Class> Object<T> {
    /// Hands a new object to the program.
    pub fn open(value: T, words: &[*const ()], context: u64, out: Pointer<Pointer<Self>>) -> Result {
        out.set(Pointer::default())?;
        let calls = table![Self::close, Self::bind, Self::control, unsupported];
        let fid = Fid { class: T::CLASS, context: context.into(), calls };
        let words = std::array::from_fn(|index| words.get(index).copied().unwrap_or(ptr::null())).into();
        out.set(Pointer(Box::into_raw(Box::new(Self { fid, words, value, users: AtomicUsize::new(0) }))))
    }

    pub fn context(&self) -> u64 {
        // SAFETY: the program does not change it during a call on the object.
        unsafe { *self.fid.context.get() }
    }

    /// Keeps it from being closed.
    pub fn hold(&self) -> Held<T> {
        self.users.fetch_add(1, Relaxed);
        Held(NonNull::from(self))
    }

    extern "C" fn close(this: Pointer<Self>) -> isize {
        status(|| {
            if this.get()?.users.load(Acquire) > 0 {
                return Err(refuse(libc::EBUSY, "an object is closed while others use it"));
            }
            this.get()?.value.close();
            // SAFETY: `open` made the box, nothing holds it, and the program is done with it.
            drop(unsafe { Box::from_raw(this.0) });
            Ok(())
        })
    }

    extern "C" fn bind(&self, other: Pointer<Fid>, flags: u64) -> isize {
        status(|| self.value.bind(other, flags))
    }

    extern "C" fn control(&self, command: c_int, argument: Pointer<c_void>) -> isize {
        status(|| T::control(self, command, argument))
    }
}

impl<T> Deref for Object<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.value
    }
}

/// An object that cannot be closed meanwhile.
pub struct Held<T>(NonNull<Object<T>>);

impl<T> Deref for Held<T> {
    type Target = Object<T>;

    #[inline(always)]
    fn deref(&self) -> &Object<T> {
        // SAFETY: it is not freed while it has users.
        unsafe { self.0.as_ref() }
    }
}

impl<T> Drop for Held<T> {
    fn drop(&mut self) {
        self.users.fetch_sub(1, Release);
    }
}
