//! Hints to the compiler.

/// Marks the branch that calls it as seldom taken, so that the other keeps its values in registers.
/// It stands in for `std::hint::cold_path`, which is newer than the oldest Rust that we support.
#[cold]
#[inline]
pub(crate) fn cold_path() {}

/// A condition that nearly always holds. The compiler then tests it by itself, and does not merge it with its neighbours.
#[inline(always)]
pub(crate) fn likely(holds: bool) -> bool {
    if !holds {
        cold_path();
    }
    holds
}
