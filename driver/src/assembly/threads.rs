//! A job whose ranks are threads of this process.

use std::collections::BTreeMap;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

use crate::error::error;
use crate::job::launcher::Exchange;
use crate::node::progress::threads::Threads;
use crate::{Error, Job, Node, Result, Settings};

#[derive(Default)]
struct Board {
    /// What each rank has brought to the exchange.
    entries: BTreeMap<u32, Vec<u8>>,
    /// The nodes of the ranks that are running, to abort if one fails.
    nodes: BTreeMap<u32, Node>,
    first_to_fail: Option<u32>,
}

struct Meeting {
    size: u32,
    settings: Settings,
    threads: Threads,
    board: Mutex<Board>,
    changed: Condvar,
}

impl Meeting {
    fn fail(&self, rank: u32) {
        let mut board = self.board.lock();
        board.first_to_fail.get_or_insert(rank);
        board.nodes.values().for_each(Node::abort);
        self.changed.notify_all();
    }

    /// It serves once, as often as a job needs it.
    fn allgather(&self, rank: u32, ours: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        let mut board = self.board.lock();
        board.entries.insert(rank, ours.to_vec());
        self.changed.notify_all();
        self.changed
            .wait_while(&mut board, |it| it.entries.len() < self.size as usize && it.first_to_fail.is_none());
        match board.first_to_fail {
            Some(rank) => Err(io::Error::other(format!("rank {rank} failed"))),
            None => Ok(board.entries.values().cloned().collect()),
        }
    }

    fn run<T>(
        self: &Arc<Self>,
        rank: u32,
        body: &impl Fn(&Job) -> Result<T>,
    ) -> std::thread::Result<Result<T>> {
        let mut job = None;
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let (node, meeting) = (Node::open(&self.settings)?, Arc::clone(self));
            node.with_threads(|threads| threads.merge_into(&self.threads));
            self.board.lock().nodes.insert(rank, node.clone());
            let exchange = Exchange::new(rank, self.size, move |ours| meeting.allgather(rank, ours));
            body(job.insert(Job::assemble(node, Box::new(exchange))?))
        }));
        if !matches!(outcome, Ok(Ok(_))) {
            self.fail(rank);
        }
        // The node closes with the job, and must not do that while the board is locked.
        let node = self.board.lock().nodes.remove(&rank);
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
        let meeting = &Arc::new(Meeting {
            size,
            settings,
            threads: Threads::default(),
            board: Mutex::default(),
            changed: Condvar::new(),
        });
        let body = &body;
        let mut outcomes: Vec<_> = std::thread::scope(|scope| {
            let start = |rank| {
                let builder = std::thread::Builder::new().name(format!("rank {rank}"));
                builder
                    .spawn_scoped(scope, move || meeting.run(rank, body))
                    .inspect_err(|_| meeting.fail(rank))
            };
            let threads: Vec<_> = (0..size).map(start).collect();
            let finish = |thread: io::Result<std::thread::ScopedJoinHandle<'_, _>>| match thread {
                Ok(thread) => thread.join().and_then(|outcome| outcome),
                Err(cause) => Ok(Err(Error::system("start a rank's thread")(cause))),
            };
            threads.into_iter().map(finish).collect()
        });
        if let Some(rank) = meeting.board.lock().first_to_fail {
            outcomes.swap(0, rank as usize);
        }
        outcomes.into_iter().map(|outcome| outcome.unwrap_or_else(|panic| resume_unwind(panic))).collect()
    }
}
