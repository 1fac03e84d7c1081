//! The lengths from which a read beats frames, by a model of hardware and the port's speed.
//!
//! Frames are copied at both ends. The copies and the wire overlap, so the slowest sets the pace, and one frame's copy
//! is left over. A read copies nothing, but its payload starts two crossings later.

use crate::transport::MAX_FRAME;

/// One crossing of the network, in nanoseconds.
const CROSSING: f64 = 1250.0;

/// Nanoseconds for each byte that the processor copies.
const COPY: f64 = 0.1;

/// Nanoseconds for each registration, and for each byte of one.
const REGISTRATION: (f64, f64) = (16_000.0, 0.06);

/// On a slow port the copies hide behind the wire, but from here on they keep the program from computing.
const LONGEST_COPIED: f64 = 65_536.0;

/// For registered memory, on a port of so many megabits a second.
pub(super) fn read_from(speed: u32) -> usize {
    let saved_per_byte = (COPY - 8e3 / f64::from(speed.max(1))).max(f64::MIN_POSITIVE);
    ((2.0 * CROSSING - COPY * MAX_FRAME as f64) / saved_per_byte).min(LONGEST_COPIED) as usize
}

/// For memory that is registered for one transfer: where that costs the processor less than a copy.
pub(crate) const READ_UNREGISTERED_FROM: usize = (REGISTRATION.0 / (COPY - REGISTRATION.1)) as usize;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_faster_port_reads_sooner() {
        assert_eq!([400_000, 200_000, 100_000, 2_500].map(|speed| read_from(speed) >> 10), [20, 27, 64, 64]);
        assert_eq!(READ_UNREGISTERED_FROM >> 10, 390);
    }
}
