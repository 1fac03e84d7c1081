//! Puts nodes and jobs together. It alone chooses between the real world and the simulated one, and
//! installs the layers that must be listening before any peer knows a rank's address.

#![forbid(unsafe_code)]

#[cfg(test)]
mod layers;
mod threads;

use std::io;

use crate::collective::Collectives;
use crate::error::error;
use crate::job::LAUNCHER_TIMEOUT;
use crate::job::launcher::{self, Exchange, Launcher};
use crate::{Job, Node, Rank, Result, Settings};

impl Node {
    /// Opens a node.
    ///
    /// # Errors
    ///
    /// [`Setting`](crate::ErrorKind::Setting) for a field out of range;
    /// [`Device`](crate::ErrorKind::Device) if an adapter was asked for and cannot be used;
    /// [`LimitReached`](crate::ErrorKind::LimitReached) if the memlock limit is too low for it;
    /// [`InUse`](crate::ErrorKind::InUse) if the port is taken.
    pub fn open(settings: &Settings) -> Result<Self> {
        settings.check()?;
        settings.start_log();
        #[cfg(feature = "sim")]
        if let Some(process) = crate::sim::Process::current() {
            return process.open_node(settings);
        }
        Self::open_real(settings)
    }
}

impl Job {
    /// Joins the job that started this process, with the settings in its environment. Without a
    /// launcher, the process is a job of one.
    ///
    /// # Errors
    ///
    /// Those of [`Settings::from_env`] and [`Node::open`]; [`Launcher`](crate::ErrorKind::Launcher),
    /// also if this rank has joined before, here or in a process whose environment this one shares;
    /// [`PeerFailed`](crate::ErrorKind::PeerFailed) if a rank dies before the job is wired up.
    pub fn join() -> Result<Self> {
        Self::join_with(&Settings::from_env()?)
    }

    /// As [`Self::join`], with the given settings.
    ///
    /// # Errors
    ///
    /// As for [`Self::join`].
    pub fn join_with(settings: &Settings) -> Result<Self> {
        #[cfg(feature = "sim")]
        if let Some(process) = crate::sim::Process::current() {
            return Self::assemble(Node::open(settings)?, process.launcher(LAUNCHER_TIMEOUT));
        }
        let launcher = launcher::detect()?;
        Self::assemble(Node::open(settings)?, launcher.connect(LAUNCHER_TIMEOUT)?)
    }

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

    fn assemble(node: Node, launcher: Box<dyn Launcher>) -> Result<Self> {
        Collectives::install(&mut node.runner().lock(), Rank(launcher.rank()))?;
        let job = Self::wire_up(node, launcher, Collectives::leave)?;
        job.node().with_threads(|own| own.add_own(crate::progress::threads::named(launcher::CLIENT_THREAD)));
        job.node().runner().lock().serve(|collectives: &mut Collectives, portals| {
            collectives.open(portals, job.shared_processes())
        })?;
        Ok(job)
    }
}
