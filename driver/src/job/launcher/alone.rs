//! The job of one, for a program that no launcher started.

use std::collections::HashMap;

use super::{Launcher, LauncherError, Result, announce_abort, check_entry};

#[derive(Default)]
pub(super) struct Alone(HashMap<String, Vec<u8>>);

impl Launcher for Alone {
    fn rank(&self) -> u32 {
        0
    }

    fn size(&self) -> u32 {
        1
    }

    fn put(&mut self, key: &str, value: &[u8]) -> Result<()> {
        check_entry(key, value)?;
        self.0.insert(key.into(), value.into());
        Ok(())
    }

    fn fence(&mut self) -> Result<()> {
        Ok(())
    }

    fn get(&mut self, rank: u32, key: &str) -> Result<Vec<u8>> {
        let value = self.0.get(key).filter(|_| rank == 0);
        value.cloned().ok_or_else(|| LauncherError::Missing { rank, key: key.into() })
    }

    fn abort(&mut self, _status: i32, message: &str) {
        announce_abort(0, message);
    }

    fn finalize(&mut self) -> Result<()> {
        Ok(())
    }
}
