//! A job whose ranks are threads of this process.

use std::collections::HashMap;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use super::Job;
use super::launcher::{Launcher, LauncherError};
use crate::error::error;
use crate::{Error, Node, Result, Settings};

#[derive(Default)]
struct Board {
    values: HashMap<(u32, String), Vec<u8>>,
    arrivals: u64,
    /// The nodes of the ranks that are running, to abort if one fails.
    nodes: HashMap<u32, Node>,
    first_to_fail: Option<u32>,
}

#[derive(Default)]
struct Meeting {
    board: Mutex<Board>,
    changed: Condvar,
}

impl Meeting {
    fn board(&self) -> MutexGuard<'_, Board> {
        self.board.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn fail(&self, rank: u32) {
        let mut board = self.board();
        board.first_to_fail.get_or_insert(rank);
        board.nodes.values().for_each(Node::abort);
        self.changed.notify_all();
    }
}

#[derive(Clone)]
struct Seat {
    rank: u32,
    size: u32,
    meeting: Arc<Meeting>,
}

impl Launcher for Seat {
    fn rank(&self) -> u32 {
        self.rank
    }

    fn size(&self) -> u32 {
        self.size
    }

    fn put(&mut self, key: &str, value: &[u8]) -> Result<(), LauncherError> {
        self.meeting.board().values.insert((self.rank, key.into()), value.into());
        Ok(())
    }

    fn fence(&mut self) -> Result<(), LauncherError> {
        let mut board = self.meeting.board();
        board.arrivals += 1;
        let all = board.arrivals.next_multiple_of(self.size.into());
        self.meeting.changed.notify_all();
        let waiting = |board: &mut Board| board.arrivals < all && board.first_to_fail.is_none();
        match self
            .meeting
            .changed
            .wait_while(board, waiting)
            .unwrap_or_else(PoisonError::into_inner)
            .first_to_fail
        {
            Some(rank) => Err(LauncherError::Gone {
                request: "fence",
                cause: io::Error::other(format!("rank {rank} failed")),
            }),
            None => Ok(()),
        }
    }

    fn get(&mut self, rank: u32, key: &str) -> Result<Vec<u8>, LauncherError> {
        let value = self.meeting.board().values.get(&(rank, key.into())).cloned();
        value.ok_or_else(|| LauncherError::Missing { rank, key: key.into() })
    }

    fn abort(&mut self, _: i32, message: &str) {
        super::launcher::announce_abort(self.rank, message);
    }

    fn finalize(&mut self) -> Result<(), LauncherError> {
        Ok(())
    }
}

impl Seat {
    fn run<T>(
        &self,
        settings: &Settings,
        body: &impl Fn(&Job) -> Result<T>,
    ) -> std::thread::Result<Result<T>> {
        let mut job = None;
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let node = Node::open(settings)?;
            self.meeting.board().nodes.insert(self.rank, node.clone());
            body(job.insert(Job::assemble(node, Box::new(self.clone()))?))
        }));
        if !matches!(outcome, Ok(Ok(_))) {
            self.meeting.fail(self.rank);
        }
        // The node closes with the job, and must not do that while the board is locked.
        let node = self.meeting.board().nodes.remove(&self.rank);
        drop((job, node));
        outcome
    }
}

impl Job {
    /// Runs a job of `size` ranks as threads of this process, and returns their results in rank
    /// order. Each has a node of its own, so they talk as processes would. It suits tests.
    ///
    /// # Errors
    ///
    /// That of the first rank to fail, whose failure aborts the others.
    ///
    /// # Panics
    ///
    /// If `body` does.
    pub fn in_threads<T: Send>(
        size: u32,
        settings: &Settings,
        body: impl Fn(&Job) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let mut settings = settings.clone();
        if settings.secret.is_none() {
            let word = || getrandom::u64().map_err(|cause| error!(System, "cannot make a secret: {cause}"));
            settings.set_secret(&format!("{:016x}{:016x}", word()?, word()?));
        }
        let (meeting, settings, body) = (Arc::<Meeting>::default(), &settings, &body);
        let mut outcomes: Vec<_> = std::thread::scope(|scope| {
            let start = |rank| {
                let seat = Seat { rank, size, meeting: Arc::clone(&meeting) };
                let builder = std::thread::Builder::new().name(format!("rank {rank}"));
                builder
                    .spawn_scoped(scope, move || seat.run(settings, body))
                    .inspect_err(|_| meeting.fail(rank))
            };
            let threads: Vec<_> = (0..size).map(start).collect();
            let finish = |thread: io::Result<std::thread::ScopedJoinHandle<'_, _>>| match thread {
                Ok(thread) => thread.join().and_then(|outcome| outcome),
                Err(cause) => Ok(Err(Error::system("start a rank's thread")(cause))),
            };
            threads.into_iter().map(finish).collect()
        });
        if let Some(rank) = meeting.board().first_to_fail {
            outcomes.swap(0, rank as usize);
        }
        outcomes.into_iter().map(|outcome| outcome.unwrap_or_else(|panic| resume_unwind(panic))).collect()
    }
}
