//! A job whose ranks find each other by the program's own means.

use std::io;

use super::Job;
use super::launcher::{Launcher, LauncherError, announce_abort};
use crate::error::error;
use crate::{Node, Rank, Result, Settings};

/// A launcher made of an allgather. An entry is its key and its value, each behind a 16-bit length.
struct Exchange<F> {
    rank: u32,
    size: u32,
    allgather: F,
    ours: Vec<u8>,
    everyones: Vec<Vec<u8>>,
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

    fn put(&mut self, key: &str, value: &[u8]) -> Result<(), LauncherError> {
        for field in [key.as_bytes(), value] {
            self.ours.extend((field.len() as u16).to_le_bytes());
            self.ours.extend(field);
        }
        Ok(())
    }

    fn fence(&mut self) -> Result<(), LauncherError> {
        let gathered = (self.allgather)(&self.ours);
        self.everyones = gathered.map_err(|cause| LauncherError::Gone { request: "the exchange", cause })?;
        Ok(())
    }

    fn get(&mut self, rank: u32, key: &str) -> Result<Vec<u8>, LauncherError> {
        let mut bytes = self.everyones.get(rank as usize).map_or(&[][..], Vec::as_slice);
        let mut entries = std::iter::from_fn(|| Some((take_field(&mut bytes)?, take_field(&mut bytes)?)));
        let value = entries.find(|(found, _)| *found == key.as_bytes()).map(|(_, value)| value.to_vec());
        value.ok_or_else(|| LauncherError::Missing { rank, key: key.into() })
    }

    fn abort(&mut self, _: i32, message: &str) {
        announce_abort(self.rank, message);
    }

    fn finalize(&mut self) -> Result<(), LauncherError> {
        Ok(())
    }
}

impl Job {
    /// Joins a job that no launcher started, as `rank` of `size`.
    ///
    /// `allgather` is the program's own way between the ranks, such as a socket or another
    /// library. It is given this rank's bytes, and returns every rank's in rank order.
    ///
    /// # Errors
    ///
    /// Those of [`Node::open`]; [`Launcher`](crate::ErrorKind::Launcher) if `allgather` fails;
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) unless `rank` is below `size`.
    pub fn join_by(
        settings: &Settings,
        rank: Rank,
        size: u32,
        allgather: impl FnMut(&[u8]) -> io::Result<Vec<Vec<u8>>> + Send + 'static,
    ) -> Result<Self> {
        if rank.0 >= size {
            return Err(error!(InvalidArgument, "rank {rank} is outside a job of {size}"));
        }
        let exchange = Exchange { rank: rank.0, size, allgather, ours: Vec::new(), everyones: Vec::new() };
        Self::assemble(Node::open(settings)?, Box::new(exchange))
    }
}
