//! Limits, in both directions.

use std::ffi::c_int;

use portcullis::portals::Limits;

use crate::abi::{PTL_TARGET_BIND_INACCESSIBLE, PtlLimits};

/// A limit of zero or less gets the default: programs leave zero in the fields that they do not care about.
pub fn wanted(desired: Option<&PtlLimits>) -> Limits {
    let mut limits = Limits::default();
    let Some(desired) = desired else { return limits };
    let count = |count: c_int| usize::try_from(count).unwrap_or(0);
    for (limit, wish) in [
        (&mut limits.entries, count(desired.max_entries)),
        (&mut limits.unexpected_headers, count(desired.max_unexpected_headers)),
        (&mut limits.descriptors, count(desired.max_mds)),
        (&mut limits.counters, count(desired.max_cts)),
        (&mut limits.event_queues, count(desired.max_eqs)),
        (&mut limits.portal_index, count(desired.max_pt_index)),
        (&mut limits.buffer_parts, count(desired.max_iovecs)),
        (&mut limits.list_length, count(desired.max_list_size)),
        (&mut limits.triggers, count(desired.max_triggered_ops)),
        (&mut limits.message_size, desired.max_msg_size),
        (&mut limits.atomic_size, desired.max_atomic_size),
        (&mut limits.fetch_size, desired.max_fetch_atomic_size),
        (&mut limits.ordered_write_size, desired.max_waw_ordered_size),
        (&mut limits.ordered_read_size, desired.max_war_ordered_size),
        (&mut limits.volatile_size, desired.max_volatile_size),
    ] {
        if wish > 0 {
            *limit = wish;
        }
    }
    if desired.max_fetch_atomic_size == 0 {
        limits.fetch_size = limits.atomic_size;
    }
    limits
}

pub fn granted(limits: Limits, desired: Option<&PtlLimits>) -> PtlLimits {
    let count = |count: usize| c_int::try_from(count).unwrap_or(c_int::MAX);
    PtlLimits {
        max_entries: count(limits.entries),
        max_unexpected_headers: count(limits.unexpected_headers),
        max_mds: count(limits.descriptors),
        max_cts: count(limits.counters),
        max_eqs: count(limits.event_queues),
        max_pt_index: count(limits.portal_index),
        max_iovecs: count(limits.buffer_parts),
        max_list_size: count(limits.list_length),
        max_triggered_ops: count(limits.triggers),
        max_msg_size: limits.message_size,
        max_atomic_size: limits.atomic_size,
        max_fetch_atomic_size: limits.fetch_size,
        max_waw_ordered_size: limits.ordered_write_size,
        max_war_ordered_size: limits.ordered_read_size,
        max_volatile_size: limits.volatile_size,
        features: PTL_TARGET_BIND_INACCESSIBLE & desired.map_or(u32::MAX, |desired| desired.features),
    }
}
