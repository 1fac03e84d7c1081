//! Why a call failed: a code for the program, and a sentence for the log.

use std::ffi::c_int;
use std::fmt;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Once;

use portcullis::{Error, ErrorKind, Settings};

use crate::abi::{PTL_ABORTED, PTL_ARG_INVALID, PTL_FAIL, PTL_IGNORED, PTL_IN_USE, PTL_NO_SPACE};

/// By default, the code of a call that had nothing to complain of.
pub type Outcome<T = c_int> = Result<T, Refusal>;

pub struct Refusal(Box<(c_int, String)>);

impl Refusal {
    #[cold]
    pub fn new(code: c_int, cause: fmt::Arguments<'_>) -> Self {
        Self(Box::new((code, cause.to_string())))
    }

    /// For a call that has a code of its own for a common cause.
    pub fn recode(mut self, common: c_int, own: c_int) -> Self {
        if self.0.0 == common {
            self.0.0 = own;
        }
        self
    }

    #[cold]
    #[inline(never)]
    fn report(self, function: &str) -> c_int {
        let (code, cause) = *self.0;
        start_log();
        match code {
            // The code says nothing, and the cure is the user's, not the programmer's.
            PTL_FAIL => {
                drop(std::io::stderr().write_all(format!("portcullis: {function}: {cause}\n").as_bytes()))
            }
            // Correct programs meet these.
            PTL_IN_USE | PTL_IGNORED | PTL_ABORTED => tracing::debug!("{function} returns {code}: {cause}"),
            _ => tracing::warn!("{function} returns {code}: {cause}"),
        }
        code
    }
}

/// A call can fail before any node has been opened, which is what otherwise starts the log.
fn start_log() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| Settings::from_env().iter().for_each(Settings::start_log));
}

impl From<Error> for Refusal {
    #[cold]
    fn from(cause: Error) -> Self {
        let code = match cause.kind() {
            ErrorKind::InvalidArgument | ErrorKind::StaleHandle => PTL_ARG_INVALID,
            ErrorKind::InUse => PTL_IN_USE,
            ErrorKind::LimitReached => PTL_NO_SPACE,
            ErrorKind::Aborted => PTL_ABORTED,
            _ => PTL_FAIL,
        };
        Self::new(code, format_args!("{cause}"))
    }
}

/// A [`Refusal`] with this code and a formatted cause.
macro_rules! refusal {
    ($code:expr, $($cause:tt)+) => { $crate::refusal::Refusal::new($code, format_args!($($cause)+)) };
}

/// A [`Refusal`] of an argument.
macro_rules! invalid {
    ($($cause:tt)+) => { $crate::refusal::refusal!($crate::abi::PTL_ARG_INVALID, $($cause)+) };
}
pub(crate) use {invalid, refusal};

/// Runs the body of an exported function, and returns its code.
#[inline(always)]
pub fn answer(function: &str, body: impl FnOnce() -> Outcome) -> c_int {
    catch_unwind(AssertUnwindSafe(body))
        .unwrap_or_else(|_| Err(refusal!(PTL_FAIL, "a bug in Portcullis made it panic")))
        .unwrap_or_else(|refusal| refusal.report(function))
}

/// Refuses option bits outside `mask`.
#[inline]
pub fn check_options(options: u32, mask: u32) -> Outcome<u32> {
    let unknown = options & !mask;
    if unknown == 0 {
        Ok(options)
    } else {
        Err(invalid!("the option bits {:#x} are unknown here", { unknown }))
    }
}
