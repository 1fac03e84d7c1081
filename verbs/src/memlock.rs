//! How much memory the kernel lets this process pin.

use std::fs;

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

/// How many bytes this process may pin, or `None` if there is no limit.
pub fn memlock_limit() -> Option<u64> {
    getrlimit(Resource::RLIMIT_MEMLOCK).ok().map(|(soft, _)| soft).filter(|&soft| soft != RLIM_INFINITY)
}

/// Whether this process is exempt from that limit. Root in a container usually is not.
pub fn may_pin_freely() -> bool {
    const CAP_IPC_LOCK: u64 = 1 << 14;
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let effective =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:\t")?, 16).ok());
    // The capability counts only in the first user namespace, which alone maps every id.
    let outermost = fs::read_to_string("/proc/self/uid_map").map_or(true, |map| map.contains("4294967295"));
    outermost && effective.is_some_and(|capabilities| capabilities & CAP_IPC_LOCK != 0)
}
