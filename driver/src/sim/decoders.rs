//! The decoders that no caller can reach, for `fuzz/`. Each takes any bytes, and panics on a bug.

pub use crate::fabric::contact::forgery::handshake;
pub use crate::job::forgery::broadcast;
pub use crate::job::launcher::forgery::pmi_reply;
