//! Sets of hardware threads, in the kernel's numbering.

use std::collections::BTreeSet;
use std::{fmt, fs, io};

use nix::sched;
use nix::unistd::Pid;

/// The kernel's own ceiling on CPU numbers.
const LIMIT: usize = 1 << 13;

/// A set of hardware threads. It prints as the kernel's lists do: `0-3,8`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cpus(BTreeSet<usize>);

impl Cpus {
    /// The CPUs on which the calling thread may run.
    ///
    /// # Errors
    /// The kernel's, when it does not tell.
    pub fn of_this_thread() -> io::Result<Self> {
        let mask = sched::sched_getaffinity(Pid::from_raw(0))?;
        Ok((0..sched::CpuSet::count()).filter(|&cpu| mask.is_set(cpu) == Ok(true)).collect())
    }

    /// The CPUs beside the verbs device `name`, or `None` for one that sits on no bus, as soft-RoCE.
    pub fn near_adapter(name: &str) -> Option<Self> {
        // hwloc knows this too, but only after a scan of every PCI device, which each rank would repeat.
        Self::parse(&fs::read_to_string(format!("/sys/class/infiniband/{name}/device/local_cpulist")).ok()?)
    }

    /// The members, in ascending order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = usize> + '_ {
        self.0.iter().copied()
    }

    pub(crate) fn parse(list: &str) -> Option<Self> {
        let mut cpus = BTreeSet::new();
        for run in list.trim().split(',') {
            let (first, last) = run.split_once('-').unwrap_or((run, run));
            let (first, last) = (first.parse().ok()?, last.parse().ok().filter(|&last| last < LIMIT)?);
            cpus.extend::<std::ops::RangeInclusive<usize>>(first..=last);
        }
        Some(Self(cpus))
    }

    pub(crate) fn shared_with(&self, other: &Self) -> Self {
        Self(&self.0 & &other.0)
    }
}

impl FromIterator<usize> for Cpus {
    fn from_iter<I: IntoIterator<Item = usize>>(cpus: I) -> Self {
        Self(cpus.into_iter().collect())
    }
}

impl fmt::Display for Cpus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cpus: Vec<usize> = self.iter().collect();
        for (index, run) in cpus.chunk_by(|a, b| a + 1 == *b).enumerate() {
            write!(f, "{}{}", if index == 0 { "" } else { "," }, run[0])?;
            if let [_, .., last] = run {
                write!(f, "-{last}")?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_list_prints_as_it_was_read() {
        for list in ["0", "0-1", "0-3,8,10-11"] {
            assert_eq!(Cpus::parse(&format!("{list}\n")).unwrap().to_string(), list);
        }
    }

    #[test]
    fn a_malformed_or_absurd_list_is_refused() {
        for list in ["", "a", "1-", "0-99999999999"] {
            assert_eq!(Cpus::parse(list), None, "{list}");
        }
    }
}
