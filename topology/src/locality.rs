//! What is near the calling thread.

use std::fs;
use std::mem::MaybeUninit;
use std::sync::OnceLock;

use crate::{Cpus, Machine};

/// A rank's view of its host. Every answer is best effort: a poor one costs speed, never correctness.
///
/// hwloc is loaded on first need, and never on a host with one NUMA node, where all is equally near.
#[derive(Debug)]
pub struct Locality {
    machine: OnceLock<Option<Machine>>,
}

impl Locality {
    /// The view of this host. It costs nothing until asked.
    pub fn here() -> Self {
        Self { machine: OnceLock::new() }
    }

    /// The index in `names` of the verbs device nearest to the CPUs that the calling thread is bound
    /// to. The first wins a tie. `None` only when `names` is empty.
    pub fn nearest_adapter(&self, names: &[&str]) -> Option<usize> {
        if names.len() > 1
            && let Some(machine) = self.machine()
            && let Ok(binding) = Cpus::of_this_thread()
        {
            let places: Vec<_> = names.iter().map(|name| Cpus::near_adapter(name)).collect();
            return machine.nearest(&binding, &places);
        }
        (!names.is_empty()).then_some(0)
    }

    /// Prefers the calling thread's NUMA node for the untouched pages of `memory`, whichever thread,
    /// process or adapter touches them first.
    pub fn place(&self, memory: &[MaybeUninit<u8>]) {
        if let Some(machine) = self.machine()
            && let Ok(cpu) = nix::sched::sched_getcpu()
        {
            // Containers often forbid the request. First touch then decides.
            machine.prefer(cpu, memory);
        }
    }

    fn machine(&self) -> Option<&Machine> {
        let load = || {
            let nodes = fs::read_to_string("/sys/devices/system/node/online").ok()?;
            nodes.contains([',', '-']).then(Machine::load)?.ok()
        };
        self.machine.get_or_init(load).as_ref()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn there_is_a_nearest_adapter_whenever_there_is_an_adapter() {
        let examined = Locality { machine: Some(Machine::load().unwrap()).into() };
        for locality in [Locality::here(), examined] {
            assert_eq!(locality.nearest_adapter(&[]), None);
            assert_eq!(locality.nearest_adapter(&["absent_0", "absent_1"]), Some(0));
        }
    }

    #[test]
    fn threads_can_share_a_locality() {
        let locality = std::sync::Arc::new(Locality::here());
        assert_eq!(std::thread::spawn(move || locality.nearest_adapter(&["rxe0"])).join().unwrap(), Some(0));
    }
}
