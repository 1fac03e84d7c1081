//! Puts nodes and jobs together. It alone chooses between the real world and the simulated one, and
//! installs the layers that must be listening before any peer knows a rank's address.

#![forbid(unsafe_code)]

pub(crate) mod host;
#[cfg(test)]
mod layers;
mod threads;

use std::io;

use crate::collective::Collectives;
use crate::endpoint::Endpoints;
use crate::error::error;
use crate::job::LAUNCHER_TIMEOUT;
use crate::job::launcher::{self, Exchange, Launcher};
use crate::portals::Interfaces;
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
        host::current().map_or_else(|| Self::open_real(settings), |host| host.open_node(settings))?.equip()
    }

    /// Opens another worker in this node's context: a node with an id, queues, links and a helper thread of its
    /// own. A thread that uses it shares no lock with other threads. The adapter and the registrations of
    /// [`Buffer`](crate::Buffer)s are shared.
    ///
    /// # Errors
    ///
    /// As for [`Self::open`], and [`Closed`](crate::ErrorKind::Closed).
    pub fn worker(&self) -> Result<Self> {
        let worker =
            host::current().map_or_else(|| self.open_beside(), |host| host.open_node(self.settings()))?;
        self.adopt(&worker);
        worker.equip()
    }

    fn equip(self) -> Result<Self> {
        self.runner().lock().install(Interfaces::default());
        Endpoints::install(&self)?;
        Ok(self)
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
        if let Some(host) = host::current() {
            return Self::assemble(Node::open(settings)?, host.launcher(LAUNCHER_TIMEOUT));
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

    /// The same job on a new [worker](Node::worker) of each rank, for one thread to use by itself. Every rank must
    /// call it, as a collective of the whole job. The new job has its own messengers, groups and windows, and
    /// talks only to the workers that the other ranks made in the same call.
    ///
    /// ```
    /// use portcullis::message::{Messenger, Tag};
    ///
    /// let job = portcullis::Job::join()?;
    /// let workers = [job.worker()?, job.worker()?];
    /// std::thread::scope(|scope| {
    ///     let threads = workers.each_ref().map(|job| {
    ///         scope.spawn(|| {
    ///             let messenger = Messenger::new(job)?;
    ///             messenger.send(&[7_u8], job.rank(), Tag(0))?;
    ///             messenger.receive(&mut [0_u8], job.rank(), Tag(0))
    ///         })
    ///     });
    ///     threads.into_iter().try_for_each(|thread| thread.join().unwrap().map(drop))
    /// })?;
    /// # Ok::<(), portcullis::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Those of [`Node::worker`], on any rank, and those of a collective.
    pub fn worker(&self) -> Result<Self> {
        let (world, node) = (self.world(), self.node().worker());
        world.agree("its worker", node.as_ref().map(|_| 0_u8).map_err(Clone::clone))?;
        // The new job keeps its launcher, which must not keep this job.
        let mut world = Some(world);
        let allgather = move |ours: &[u8]| {
            world.take().ok_or(io::ErrorKind::NotConnected)?.allgather(ours).map_err(io::Error::other)
        };
        Self::assemble(node?, Box::new(Exchange::new(self.rank().0, self.size(), allgather)))
    }

    fn assemble(node: Node, launcher: Box<dyn Launcher>) -> Result<Self> {
        node.runner().lock().install(Collectives::new(Rank(launcher.rank())));
        let job = Self::wire_up(node, launcher)?;
        job.node()
            .with_threads(|own| own.add_own(crate::node::progress::threads::named(launcher::CLIENT_THREAD)));
        job.node().runner().lock().with(Collectives::open);
        Ok(job)
    }
}
