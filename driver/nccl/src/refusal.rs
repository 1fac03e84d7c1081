//! Why a call failed: a code for NCCL, and a sentence for its log.

use std::panic::{AssertUnwindSafe, catch_unwind};

use portcullis::{Error, ErrorKind};

use crate::abi::Code;

pub type Outcome<T = ()> = Result<T, Refusal>;

pub struct Refusal(pub Code, pub String);

impl From<Error> for Refusal {
    #[cold]
    fn from(cause: Error) -> Self {
        let code = match cause.kind() {
            ErrorKind::PeerFailed => Code::RemoteError,
            ErrorKind::InvalidArgument | ErrorKind::Setting => Code::InvalidUsage,
            ErrorKind::StaleHandle | ErrorKind::InUse => Code::InternalError,
            _ => Code::SystemError,
        };
        Self(code, cause.to_string())
    }
}

/// A [`Refusal`] of a call that breaks the interface's rules.
macro_rules! misuse {
    ($($cause:tt)+) => { $crate::refusal::Refusal($crate::abi::Code::InternalError, format!($($cause)+)) };
}
pub(crate) use misuse;

/// Runs the body of a function that NCCL calls, and logs why it failed.
#[inline]
pub fn answer(function: &str, body: impl FnOnce() -> Outcome) -> Code {
    let outcome = catch_unwind(AssertUnwindSafe(body));
    match outcome.unwrap_or_else(|_| Err(misuse!("a bug in Portcullis made it panic"))) {
        Ok(()) => Code::Success,
        Err(Refusal(code, cause)) => {
            tracing::warn!("{function}: {cause}");
            code
        }
    }
}

/// What an argument points to.
///
/// # Safety
///
/// It must be null, or valid for `'a`.
pub unsafe fn given<'a, T>(pointer: *const T, name: &str) -> Outcome<&'a T> {
    // SAFETY: the caller's promise.
    unsafe { pointer.as_ref() }.ok_or_else(|| misuse!("the {name} is null"))
}

/// Where a result goes, after `first` has been stored there.
///
/// # Safety
///
/// It must be null, or writable for `'a`.
pub unsafe fn result<'a, T>(pointer: *mut T, first: T) -> Outcome<&'a mut T> {
    if pointer.is_null() {
        return Err(misuse!("the place for its result is null"));
    }
    // SAFETY: the caller's promise. It is initialised before it is borrowed.
    unsafe {
        pointer.write(first);
        Ok(&mut *pointer)
    }
}
