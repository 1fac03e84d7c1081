//! What is near the calling thread. It is read from the kernel's files, so a library needs no hwloc for it.

use std::fs;
use std::mem::MaybeUninit;
use std::sync::OnceLock;

use nix::libc;

use crate::Cpus;

/// A rank's view of its host. Every answer is best effort: a poor one costs speed, never correctness.
#[derive(Debug)]
pub struct Locality {
    has_several_nodes: OnceLock<bool>,
}

/// How near an adapter is. The greater is the nearer, and one that sits on no bus is the farthest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Nearness {
    /// Its place is not known.
    Unknown,
    /// It is beside another package.
    Far,
    /// It is beside another NUMA node of the thread's package.
    SamePackage,
    /// It is beside CPUs that the thread may run on.
    Beside,
}

fn nearness(binding: &Cpus, place: Option<Cpus>, package_of: impl Fn(usize) -> Option<Cpus>) -> Nearness {
    let meets = |cpus: &Cpus| binding.shared_with(cpus).iter().len() > 0;
    match place {
        None => Nearness::Unknown,
        Some(place) if meets(&place) => Nearness::Beside,
        Some(place) if place.iter().next().and_then(package_of).is_some_and(|it| meets(&it)) => {
            Nearness::SamePackage
        }
        Some(_) => Nearness::Far,
    }
}

impl Locality {
    /// The view of this host. It costs nothing until asked.
    pub fn here() -> Self {
        Self { has_several_nodes: OnceLock::new() }
    }

    /// How near each of these verbs devices is to the CPUs that the calling thread is bound to.
    pub fn nearness_of(&self, names: &[&str]) -> Vec<Nearness> {
        let binding = Cpus::of_this_thread().unwrap_or_default();
        let package_of = |cpu| {
            Cpus::parse(
                &fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/core_siblings_list"))
                    .ok()?,
            )
        };
        names.iter().map(|name| nearness(&binding, Cpus::near_adapter(name), package_of)).collect()
    }

    /// Prefers the calling thread's NUMA node for the untouched pages of `memory`, which starts at a page,
    /// whichever thread, process or adapter touches them first.
    pub fn place(&self, memory: &[MaybeUninit<u8>]) {
        let nodes = || fs::read_to_string("/sys/devices/system/node/online");
        if *self.has_several_nodes.get_or_init(|| nodes().is_ok_and(|list| list.contains([',', '-']))) {
            // Containers often forbid the request. First touch then decides.
            prefer_own_node(memory);
        }
    }
}

/// It is only a preference, so a full node is no reason to fail.
#[allow(unsafe_code, reason = "the C library has no wrapper for these calls")]
fn prefer_own_node(memory: &[MaybeUninit<u8>]) {
    let (mut node, mut nodes) = (0_u32, [0_u64; 16]);
    // SAFETY: the first call writes one number, and the second reads the mask. Neither changes any byte of `memory`.
    unsafe {
        if libc::syscall(libc::SYS_getcpu, 0_usize, &raw mut node, 0_usize) == 0
            && let Some(word) = nodes.get_mut(node as usize / 64)
        {
            *word = 1 << (node % 64);
            let (policy, bits) = (libc::MPOL_PREFERRED as usize, 64 * nodes.len() + 1);
            libc::syscall(
                libc::SYS_mbind,
                memory.as_ptr(),
                memory.len(),
                policy,
                nodes.as_ptr(),
                bits,
                0_usize,
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_own_node_beats_the_own_package_which_beats_the_rest() {
        let package_of = |cpu| Cpus::parse(if cpu < 8 { "0-7" } else { "8-15" });
        let from = |binding| {
            ["0-3", "4-7", "8-11", ""]
                .map(|place| nearness(&Cpus::parse(binding).unwrap(), Cpus::parse(place), package_of))
        };
        assert!(from("0").is_sorted_by(|a, b| a > b));
        assert_eq!(from("0-15")[..3], [Nearness::Beside; 3]);
    }
}
