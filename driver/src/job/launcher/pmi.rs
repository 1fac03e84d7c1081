//! The client of PMI-1 and PMI-2: one request, then one reply, on an inherited socket.
//!
//! Both open with the same line of PMI-1, which names the version wanted; the server's reply settles it.

use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{MsgFlags, send};
use nix::sys::stat::fstat;

use super::reply::{Reply, Version, decode_value, encode_value};
use super::{Environment, Launcher, LauncherError, Result, announce_abort, check_entry};

/// How long an aborting rank gives the launcher to kill it. Were it to exit first, the launcher might
/// report that exit, and not the abort.
const ABORT_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct Pmi {
    socket: UnixStream,
    version: Version,
    timeout: Duration,
    /// Set while a reply is owed. If one is never read, it could be taken for the next request's.
    out_of_step: bool,
    rank: u32,
    size: u32,
    /// The name of the job's key-value store.
    store: String,
}

/// A duplicate of the socket that `PMI_FD` names. The original is left to an MPI library, if there is one.
///
/// With it comes the rank's place for a [claim](super::claim): the socket's inode, since two jobs may have
/// the same variables.
pub(super) fn inherited_socket(environment: Environment<'_>) -> Result<(UnixStream, String)> {
    let number: RawFd = number(environment, "PMI_FD")?;
    let unusable = |cause: io::Error| {
        let cure = "a program between the launcher and a rank has to leave that descriptor open, and a rank's \
                    child gets a job of its own with `portcullis run`";
        LauncherError::Environment(format!("PMI_FD is {number}, which is no socket ({cause}); {cure}"))
    };
    // SAFETY: the call touches no memory, and fails if the descriptor is not open.
    let duplicate = Errno::result(unsafe { libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 3) });
    let duplicate = duplicate.map_err(|errno| unusable(errno.into()))?;
    // SAFETY: the duplicate is new, so nothing else owns it.
    let socket = unsafe { UnixStream::from_raw_fd(duplicate) };
    socket.take_error().map_err(unusable)?;
    let inode = fstat(&socket).map_err(|errno| unusable(errno.into()))?.st_ino;
    Ok((socket, format!("PMI {inode}")))
}

fn number<T: std::str::FromStr>(environment: Environment<'_>, name: &str) -> Result<T> {
    let text = environment(name).ok_or_else(|| LauncherError::Environment(format!("{name} is not set")))?;
    text.parse().map_err(|_| LauncherError::Environment(format!("{name} is {text:?}, which is no number")))
}

impl Pmi {
    pub(super) fn connect(
        socket: UnixStream,
        environment: Environment<'_>,
        timeout: Duration,
    ) -> Result<Self> {
        let (rank, size) = (number(environment, "PMI_RANK")?, number(environment, "PMI_SIZE")?);
        if rank >= size {
            return Err(LauncherError::Environment(format!("PMI_RANK is {rank}, but PMI_SIZE is {size}")));
        }
        let mut pmi = Self {
            socket,
            version: Version::One,
            timeout,
            out_of_step: false,
            rank,
            size,
            store: String::new(),
        };
        // Slurm, which alone sets this variable, is a PMI-2 server first, and keeps PMI-1 for old programs.
        let job = environment("PMI_JOBID").filter(|job| is_word(job));
        let (major, minor) = if job.is_some() { ("2", "0") } else { ("1", "1") };
        let greeting = pmi.ask("init", &[("pmi_version", major), ("pmi_subversion", minor)])?;
        let (request, field) = match greeting.field("pmi_version") {
            Some("1") => ("get_my_kvsname", "kvsname"),
            Some("2") => {
                pmi.version = Version::Two;
                let rank = rank.to_string();
                let job = job.as_deref().map(|job| ("pmijobid", job));
                let fields: Vec<_> =
                    job.into_iter().chain([("pmirank", &*rank), ("threaded", "FALSE")]).collect();
                pmi.ask("fullinit", &fields)?;
                ("job-getid", "jobid")
            }
            other => {
                let answer = format!("pmi_version={}", other.unwrap_or_default());
                return Err(LauncherError::nonsense("init", answer.as_bytes()));
            }
        };
        pmi.store = pmi.ask(request, &[])?.field(field).unwrap_or_default().into();
        if !is_word(&pmi.store) {
            return Err(LauncherError::nonsense(request, format!("{field}={}", pmi.store).as_bytes()));
        }
        Ok(pmi)
    }

    /// Makes a request that has to succeed.
    fn ask(&mut self, request: &'static str, fields: &[(&str, &str)]) -> Result<Reply> {
        let reply = self.exchange(request, fields)?;
        reply.refusal().map_or(Ok(reply), |reason| Err(LauncherError::Refused { request, reason }))
    }

    fn exchange(&mut self, request: &'static str, fields: &[(&str, &str)]) -> Result<Reply> {
        if std::mem::replace(&mut self.out_of_step, true) {
            return Err(LauncherError::Gone {
                request,
                cause: io::Error::other("an earlier request failed"),
            });
        }
        let failed = |cause: io::Error| match cause.kind() {
            ErrorKind::TimedOut => LauncherError::TimedOut { request, after: self.timeout },
            _ => LauncherError::Gone { request, cause },
        };
        let (start, mut input) = (Instant::now(), Vec::new());
        let left = || self.timeout.saturating_sub(start.elapsed());
        self.send(&self.version.encode(request, fields), &left).map_err(failed)?;
        loop {
            self.receive(&mut input, &left).map_err(failed)?;
            match self.version.decode(&input) {
                Ok(None) => {}
                Ok(Some(reply)) if reply.field("cmd") == Some(&answer_to(request, self.version)) => {
                    self.out_of_step = false;
                    return Ok(reply);
                }
                _ => return Err(LauncherError::nonsense(request, &input)),
            }
        }
    }

    fn send(&self, mut bytes: &[u8], left: &dyn Fn() -> Duration) -> io::Result<()> {
        while !bytes.is_empty() {
            self.wait(PollFlags::POLLOUT, left)?;
            // A C program does not ignore SIGPIPE, and would die without a word.
            match send(self.socket.as_raw_fd(), bytes, MsgFlags::MSG_NOSIGNAL | MsgFlags::MSG_DONTWAIT) {
                Ok(sent) => bytes = &bytes[sent..],
                Err(Errno::EINTR | Errno::EAGAIN) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(())
    }

    fn receive(&self, input: &mut Vec<u8>, left: &dyn Fn() -> Duration) -> io::Result<()> {
        self.wait(PollFlags::POLLIN, left)?;
        let mut buffer = [0; 1024];
        match (&self.socket).read(&mut buffer) {
            Ok(0) => return Err(io::Error::new(ErrorKind::UnexpectedEof, "it closed the connection")),
            Ok(length) => input.extend_from_slice(&buffer[..length]),
            Err(error) if matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::WouldBlock) => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Polls, because a time-out set on the socket would also bind whoever shares it.
    fn wait(&self, event: PollFlags, left: &dyn Fn() -> Duration) -> io::Result<()> {
        loop {
            let timeout = PollTimeout::try_from(left()).unwrap_or(PollTimeout::MAX);
            match poll(&mut [PollFd::new(self.socket.as_fd(), event)], timeout) {
                Ok(0) if timeout == PollTimeout::ZERO => return Err(ErrorKind::TimedOut.into()),
                Ok(0) | Err(Errno::EINTR) => {}
                result => return Ok(result.map(drop)?),
            }
        }
    }
}

/// The command of the reply to `request`.
fn answer_to(request: &str, version: Version) -> String {
    match request {
        "init" => "response_to_init".into(),
        "get_my_kvsname" => "my_kvsname".into(),
        "barrier_in" => "barrier_out".into(),
        "finalize" if version == Version::One => "finalize_ack".into(),
        "put" | "get" => format!("{request}_result"),
        _ => format!("{request}-response"),
    }
}

/// Whether `text` can be sent back as a field.
fn is_word(text: &str) -> bool {
    (1..=256).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_graphic() && byte != b';')
}

/// The whole job shares one store, so a key has to name its rank.
fn qualified(rank: u32, key: &str) -> String {
    format!("portcullis-{rank}-{key}")
}

impl Launcher for Pmi {
    fn rank(&self) -> u32 {
        self.rank
    }

    fn size(&self) -> u32 {
        self.size
    }

    fn put(&mut self, key: &str, value: &[u8]) -> Result<()> {
        check_entry(key, value)?;
        let (store, key, value) = (self.store.clone(), qualified(self.rank, key), encode_value(value));
        match self.version {
            Version::One => self.ask("put", &[("kvsname", &store), ("key", &key), ("value", &value)]),
            Version::Two => self.ask("kvs-put", &[("key", &key), ("value", &value)]),
        }
        .map(drop)
    }

    fn fence(&mut self) -> Result<()> {
        self.ask(if self.version == Version::One { "barrier_in" } else { "kvs-fence" }, &[]).map(drop)
    }

    fn get(&mut self, rank: u32, key: &str) -> Result<Vec<u8>> {
        check_entry(key, &[])?;
        let (store, name) = (self.store.clone(), qualified(rank, key));
        let (request, fields) = match self.version {
            Version::One => ("get", vec![("kvsname", &*store), ("key", &name)]),
            Version::Two => ("kvs-get", vec![("jobid", &*store), ("srcid", "-1"), ("key", &name)]),
        };
        let reply = self.exchange(request, &fields)?;
        if reply.refusal().is_some() || reply.field("found") == Some("FALSE") {
            return Err(LauncherError::Missing { rank, key: key.into() });
        }
        let value = reply.field("value").unwrap_or_default();
        decode_value(value)
            .ok_or_else(|| LauncherError::nonsense(request, format!("value={value}").as_bytes()))
    }

    fn abort(&mut self, status: i32, message: &str) {
        announce_abort(self.rank, message);
        let request = match self.version {
            Version::One => self.version.encode("abort", &[("exitcode", &status.to_string())]),
            Version::Two => {
                self.version.encode("abort", &[("isworld", "TRUE"), ("msg", &format!("status {status}"))])
            }
        };
        let start = Instant::now();
        let left = || ABORT_TIMEOUT.saturating_sub(start.elapsed());
        // With the launcher gone, the caller's exit is all that is left to do.
        let _ = self.send(&request, &left).and_then(|()| self.wait(PollFlags::POLLIN, &left));
    }

    fn finalize(&mut self) -> Result<()> {
        self.ask("finalize", &[]).map(drop)
    }
}
