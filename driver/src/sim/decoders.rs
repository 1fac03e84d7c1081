//! The decoders that no caller can reach, for `tests/fuzz/`. Each takes any bytes, and panics on a bug.

pub use crate::connection::contact::fuzz::handshake;
pub use crate::job::fuzz::broadcast;
pub use crate::job::launcher::fuzz::pmi_reply;
