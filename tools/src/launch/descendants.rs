//! Finds and ends every process below this one.
//!
//! Process groups would miss a daemon that left its own. A subreaper misses nothing: whatever a rank
//! starts stays its descendant.

use std::collections::HashMap;
use std::fs;

use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;

/// Sends `signal` to every descendant, and returns the children that it reached.
pub fn signal(signal: Signal) -> Vec<Pid> {
    let mut families = families();
    let (mut reached, mut parents) = (Vec::new(), vec![Pid::this()]);
    while let Some(parent) = parents.pop() {
        for child in families.remove(&parent).unwrap_or_default() {
            if kill(child, signal).is_ok() && parent == Pid::this() {
                reached.push(child);
            }
            parents.push(child);
        }
    }
    reached
}

/// Kills and reaps every descendant, but for those that have become another user's.
pub fn destroy() {
    // Each round adopts what was forked during the one before.
    while any() {
        let children = signal(Signal::SIGKILL);
        if children.is_empty() {
            return;
        }
        for child in children {
            let _ = waitid(Id::Pid(child), WaitPidFlag::WEXITED);
        }
    }
}

/// Whether any descendant is left, without reading /proc.
pub fn any() -> bool {
    waitid(Id::All, WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT) != Err(Errno::ECHILD)
}

/// The children of every process.
fn families() -> HashMap<Pid, Vec<Pid>> {
    let mut families = HashMap::<Pid, Vec<Pid>>::new();
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        if let Some(pid) = entry.file_name().to_str().and_then(|name| name.parse().ok())
            && let Ok(stat) = fs::read(entry.path().join("stat"))
            && let Some(parent) = parent(&String::from_utf8_lossy(&stat))
        {
            families.entry(parent).or_default().push(Pid::from_raw(pid));
        }
    }
    families
}

/// Reads `pid (name) state parent ...`, where the name may hold anything.
fn parent(stat: &str) -> Option<Pid> {
    stat.rsplit_once(") ")?.1.split(' ').nth(1)?.parse().ok().map(Pid::from_raw)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_name_cannot_pose_as_the_parent_field() {
        assert_eq!(parent("12 (a) S 1 (b) R 34 12 12"), Some(Pid::from_raw(34)));
    }
}
