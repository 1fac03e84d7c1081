//! A launcher made of an allgather, for the jobs that no launcher started.

use std::io;

use super::{Launcher, LauncherError, Result, announce_abort, check_entry};

/// An entry is its key and its value, each behind a 16-bit length.
pub(crate) struct Exchange<F> {
    rank: u32,
    size: u32,
    allgather: F,
    ours: Vec<u8>,
    everyones: Vec<Vec<u8>>,
}

impl<F: FnMut(&[u8]) -> io::Result<Vec<Vec<u8>>>> Exchange<F> {
    /// `allgather` is given this rank's bytes, and returns every rank's in rank order.
    pub(crate) fn new(rank: u32, size: u32, allgather: F) -> Self {
        Self { rank, size, allgather, ours: Vec::new(), everyones: Vec::new() }
    }
}

fn take_field<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (length, rest) = bytes.split_first_chunk()?;
    let field;
    (field, *bytes) = rest.split_at_checked(u16::from_le_bytes(*length).into())?;
    Some(field)
}

impl<F: FnMut(&[u8]) -> io::Result<Vec<Vec<u8>>> + Send> Launcher for Exchange<F> {
    fn rank(&self) -> u32 {
        self.rank
    }

    fn size(&self) -> u32 {
        self.size
    }

    fn put(&mut self, key: &str, value: &[u8]) -> Result<()> {
        check_entry(key, value)?;
        for field in [key.as_bytes(), value] {
            self.ours.extend((field.len() as u16).to_le_bytes());
            self.ours.extend(field);
        }
        Ok(())
    }

    fn fence(&mut self) -> Result<()> {
        let gathered = (self.allgather)(&self.ours);
        self.everyones = gathered.map_err(|cause| LauncherError::Gone { request: "the exchange", cause })?;
        Ok(())
    }

    fn get(&mut self, rank: u32, key: &str) -> Result<Vec<u8>> {
        let mut bytes = self.everyones.get(rank as usize).map_or(&[][..], Vec::as_slice);
        let mut entries = std::iter::from_fn(|| Some((take_field(&mut bytes)?, take_field(&mut bytes)?)));
        let value = entries.find(|(found, _)| *found == key.as_bytes()).map(|(_, value)| value.to_vec());
        value.ok_or_else(|| LauncherError::Missing { rank, key: key.into() })
    }

    fn abort(&mut self, _: i32, message: &str) {
        announce_abort(self.rank, message);
    }

    fn finalize(&mut self) -> Result<()> {
        Ok(())
    }
}
