//! A launcher in memory, with the limits of the real ones.

use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::scene::{Activity, Gate};
use super::{Abort, Process};
use crate::job::launcher::{Launcher, LauncherError, check_entry};

/// How far apart ranks leave a fence, in nanoseconds.
const FENCE_SPREAD: u64 = 200_000;

/// How many fences had ended when a value was put, and the value.
type Entry = (u64, Arc<[u8]>);

#[derive(Default)]
pub(super) struct Store {
    entries: FxHashMap<(u32, String), Entry>,
    fence: Gate,
}

struct InMemory {
    process: Process,
    timeout: Duration,
}

impl Process {
    pub(super) fn rank_launcher(&self, timeout: Duration) -> Box<dyn Launcher> {
        Box::new(InMemory { process: self.clone(), timeout })
    }
}

impl Launcher for InMemory {
    fn rank(&self) -> u32 {
        self.process.rank
    }

    fn size(&self) -> u32 {
        self.process.size()
    }

    fn put(&mut self, key: &str, value: &[u8]) -> Result<(), LauncherError> {
        check_entry(key, value)?;
        let store = &mut self.process.scene.lock().store;
        store.entries.insert((self.process.rank, key.to_owned()), (store.fence.openings, value.into()));
        Ok(())
    }

    fn fence(&mut self) -> Result<(), LauncherError> {
        let mut scene = self.process.scene.lock();
        let (opening, deadline) = (scene.store.fence.openings, scene.now().saturating_add(self.timeout));
        scene.store.fence.waiting.push(self.process.rank);
        if scene.store.fence.waiting.len() == scene.ranks.len() {
            scene.store.fence.openings += 1;
            let waiting = std::mem::take(&mut scene.store.fence.waiting);
            scene.release(waiting, FENCE_SPREAD);
        }
        drop(scene);
        let woken = self.process.block(Activity::AtFence, Some(deadline));
        let fence = &mut self.process.scene.lock().store.fence;
        if woken.is_ok() && fence.openings != opening {
            return Ok(());
        }
        fence.waiting.retain(|&rank| rank != self.process.rank);
        Err(LauncherError::TimedOut { request: "fence", after: self.timeout })
    }

    fn get(&mut self, rank: u32, key: &str) -> Result<Vec<u8>, LauncherError> {
        let scene = self.process.scene.lock();
        let entry = scene.store.entries.get(&(rank, key.to_owned()));
        let value =
            entry.filter(|(put, _)| *put < scene.store.fence.openings).map(|(_, value)| Arc::clone(value));
        drop(scene);
        value.map(|value| value.to_vec()).ok_or_else(|| LauncherError::Missing { rank, key: key.into() })
    }

    fn abort(&mut self, status: i32, message: &str) {
        let mut scene = self.process.scene.lock();
        scene.abort.get_or_insert(Abort { rank: self.process.rank, status, message: message.into() });
        (0..scene.world.ranks).for_each(|rank| scene.end(rank));
        drop(scene);
        self.process.kill();
    }

    fn finalize(&mut self) -> Result<(), LauncherError> {
        Ok(())
    }
}
