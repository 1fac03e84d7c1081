//! Groups and windows that come and go leave nothing behind. `TEST_GROUPS` sets how many there are.

use portcullis::window::Window;
use portcullis::{FabricKind, Job, Rank, Result};

use crate::crew::{in_processes, settings};

/// Bytes that have been allocated and not freed, descriptors, and mappings of shared memory.
fn holdings() -> [usize; 3] {
    let descriptors = std::fs::read_dir("/proc/self/fd").unwrap().count();
    let mappings = std::fs::read_to_string("/proc/self/maps").unwrap().matches("memfd:").count();
    // SAFETY: it only reads the allocator's counts.
    let heap = unsafe { libc::mallinfo2() };
    [heap.uordblks + heap.hblkhd, descriptors, mappings]
}

/// Makes, uses and drops the group of rank 0 and those whose bits are in `set`, and perhaps a window on it.
fn visit(job: &Job, set: u32) -> Result<()> {
    let members: Vec<_> = (0..job.size()).filter(|rank| (set << 1 | 1) >> rank & 1 == 1).map(Rank).collect();
    if !members.contains(&job.rank()) {
        return Ok(());
    }
    let group = job.group(&members)?;
    match set % 16 {
        0 => Window::allocate(&group, 4096)?.free(),
        1 => Window::allocate(&group, 4096).map(drop),
        2 => Ok(()),
        _ => group.barrier(),
    }
}

on_real_fabrics! {
    fn distinct_groups_and_their_windows_leave_everything_flat(fabric) {
        let usual = if fabric == FabricKind::Verbs { 512 } else { 2048 };
        let groups = std::env::var("TEST_GROUPS").map_or(usual, |it| it.parse::<u32>().unwrap().next_power_of_two());
        in_processes(groups.ilog2() + 1, |crew| {
            let job = crew.join(&settings(fabric))?;
            // An odd factor visits each set once, and mixes the ranks from the start.
            let run = |turns: std::ops::Range<u32>| {
                for turn in turns {
                    nix::unistd::alarm::set(crate::crew::TIMEOUT.as_secs() as u32);
                    visit(&job, turn.wrapping_mul(0x9e37_79b1) % groups)?;
                }
                // It connects every pair, and its notes follow those of the windows that were only dropped.
                Window::allocate(&job.world(), 0)?.free().and_then(|()| job.barrier()).map(|()| holdings())
            };
            let before = run(0..256)?;
            crew.meet();
            let after = run(256..groups)?;
            crew.meet();
            // A group that stayed would take most of a kilobyte.
            assert!(after[0] < before[0] + (128 << 10) && after[1..] == before[1..], "{before:?} became {after:?}");
            Ok(())
        });
    }
}
