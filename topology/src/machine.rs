//! One host's packages, NUMA nodes, cores and hardware threads.

use std::num::NonZeroUsize;

use hwlocality::Topology;
use hwlocality::object::types::ObjectType;

use crate::Cpus;

/// hwloc could not describe the host.
#[derive(Debug, thiserror::Error)]
#[error("hwloc cannot read this host's topology: {0}")]
pub struct Error(String);

/// How many of each thing a host has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Census {
    /// Processor sockets.
    pub packages: usize,
    /// Memory nodes.
    pub numa_nodes: usize,
    /// Physical cores.
    pub cores: usize,
    /// Hardware threads, which the kernel calls CPUs.
    pub threads: usize,
}

/// A host's processor hierarchy.
#[derive(Debug)]
pub struct Machine(Topology);

impl Machine {
    /// Examines this host, which takes some milliseconds.
    ///
    /// # Errors
    /// When hwloc fails to.
    pub fn load() -> Result<Self, Error> {
        Topology::new().map(Self).map_err(|error| Error(error.to_string()))
    }

    /// Counts what this process is allowed to use.
    pub fn census(&self) -> Census {
        let count = |kind| self.0.objects_with_type(kind).len();
        Census {
            packages: count(ObjectType::Package),
            numa_nodes: count(ObjectType::NUMANode),
            cores: count(ObjectType::Core),
            threads: count(ObjectType::PU),
        }
    }

    /// Gives each of `ranks` its own `cores_each` cores out of `allowed`, neighbours side by side so
    /// that they share caches. Where cores run short, hardware threads count as cores. `None` means
    /// that those run short too: ranks must then share, and the kernel's scheduler does that best.
    pub fn assign(&self, allowed: &Cpus, ranks: usize, cores_each: NonZeroUsize) -> Option<Vec<Cpus>> {
        [ObjectType::Core, ObjectType::PU].into_iter().find_map(|kind| {
            let units: Vec<Cpus> = (self.0.objects_with_type(kind))
                .filter_map(|unit| {
                    Some(Cpus::from_iter(unit.cpuset()?.iter_set().map(usize::from)).shared_with(allowed))
                })
                .filter(|cpus| cpus.iter().len() > 0)
                .collect();
            let shares = units.chunks_exact(cores_each.get());
            (shares.len() >= ranks).then(|| {
                shares.take(ranks).map(|share| share.iter().flat_map(Cpus::iter).collect()).collect()
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// CPUs 0-7 are in the first package, 0-3 in its first NUMA node, 0-1 in its first core.
    fn server() -> Machine {
        let builder = Topology::builder().from_synthetic("package:2 numa:2 core:2 pu:2").unwrap();
        Machine(builder.build().unwrap())
    }

    fn cpus(list: &str) -> Cpus {
        Cpus::parse(list).unwrap()
    }

    fn assigned(allowed: &str, ranks: usize, each: usize) -> Option<String> {
        let shares = server().assign(&cpus(allowed), ranks, each.try_into().unwrap())?;
        Some(shares.iter().map(Cpus::to_string).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn the_census_counts_every_level() {
        assert_eq!(server().census(), Census { packages: 2, numa_nodes: 4, cores: 8, threads: 16 });
    }

    #[test]
    fn ranks_get_whole_cores_side_by_side() {
        assert_eq!(assigned("0-15", 3, 1).unwrap(), "0-1 2-3 4-5");
        assert_eq!(assigned("0-15", 2, 3).unwrap(), "0-5 6-11");
    }

    #[test]
    fn ranks_stay_within_the_allowed_cpus() {
        assert_eq!(assigned("5,8-9", 2, 1).unwrap(), "5 8-9");
    }

    #[test]
    fn hardware_threads_serve_when_cores_run_short() {
        assert_eq!(assigned("0-3", 3, 1).unwrap(), "0 1 2");
        assert_eq!(assigned("0-3", 5, 1), None);
    }
}
