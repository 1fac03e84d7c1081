//! What libFuzzer calls. `FUZZ_TARGET` names the decoder.

#![no_main]

use std::sync::LazyLock;

use portcullis_fuzz::{TARGETS, Target};

static TARGET: LazyLock<Target> = LazyLock::new(|| {
    let name = std::env::var("FUZZ_TARGET").unwrap_or_default();
    TARGETS.into_iter().find(|(known, _)| *known == name).expect("FUZZ_TARGET names a target").1
});

/// A panic cannot leave this function, and so aborts, which is what libFuzzer takes for a finding.
#[unsafe(export_name = "LLVMFuzzerTestOneInput")]
unsafe extern "C" fn test_one_input(start: *const u8, length: usize) -> i32 {
    // SAFETY: libFuzzer lends that many bytes, at an address that is never null.
    TARGET(unsafe { std::slice::from_raw_parts(start, length) });
    0
}
