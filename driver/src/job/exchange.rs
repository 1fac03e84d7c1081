//! A job whose ranks find each other by the program's own means.

use std::io;

use super::Job;
use super::launcher::Exchange;
use crate::error::error;
use crate::{Node, Rank, Result, Settings};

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
        Self::assemble(Node::open(settings)?, Box::new(Exchange::new(rank.0, size, allgather)))
    }
}
