//! Finding ranks by the names of their sockets, and what `/proc` says of their processes.

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Context, bail, ensure};
use portcullis::inspect::SocketName;

/// This user's sockets: all of them, or those of a process and its descendants.
pub fn sockets(pid: Option<u32>) -> anyhow::Result<Vec<SocketName>> {
    let table = fs::read("/proc/net/unix").context("cannot list this host's sockets in /proc/net/unix")?;
    let mut names: BTreeSet<_> = String::from_utf8_lossy(&table)
        .lines()
        .filter_map(|line| SocketName::parse(line.rsplit_once(" @")?.1))
        .collect();
    if let Some(pid) = pid {
        ensure!(status(pid).is_some(), "there is no process {pid}");
        names.retain(|name| lineage(name.process).any(|ancestor| ancestor == pid));
    }
    let user = nix::unistd::geteuid().as_raw();
    let (ours, theirs): (Vec<_>, Vec<_>) = names.into_iter().partition(|name| name.user == user);
    if let (Some(pid), [], [other, ..]) = (pid, &ours[..], &theirs[..]) {
        bail!("process {pid} belongs to user {}, and only its owner may inspect it", other.user);
    }
    Ok(ours)
}

/// A process, its parent, and so on.
fn lineage(pid: u32) -> impl Iterator<Item = u32> {
    std::iter::successors(Some(pid), |&pid| Some(status(pid)?.1))
}

/// A process's state, as the letter that `ps` shows, and its parent.
pub fn status(pid: u32) -> Option<(char, u32)> {
    let line = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let line = String::from_utf8_lossy(&line);
    // The program's name comes before these, and may hold anything.
    let mut fields = line.rsplit_once(") ")?.1.split(' ');
    Some((fields.next()?.chars().next()?, fields.next()?.parse().ok()?))
}
