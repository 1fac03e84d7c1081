//! Each target takes any bytes, feeds them to a decoder, and panics if that misbehaves.
//!
//! `make fuzz` drives them by coverage. The tests drive them by seeded changes to `corpus/`.

mod endpoints;
mod requests;
mod wire;

use portcullis::sim::decoders;

/// Panics if the input shows a bug.
pub type Target = fn(&[u8]);

/// Every target, by name.
pub const TARGETS: [(&str, Target); 7] = [
    ("wire", wire::damage_a_job),
    ("endpoints", endpoints::damage_endpoints),
    ("ofi-address", endpoints::addresses),
    ("handshake", decoders::handshake),
    ("broadcast", decoders::broadcast),
    ("pmi-reply", decoders::pmi_reply),
    ("pmi-request", requests::serve),
];
