//! Calling ranks, and waiting a short while for their reports.

use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, UnixAddr, sockopt};
use portcullis::inspect::SocketName;
use serde_json::Value;

use super::finding;

/// How many ranks are called at once, within the usual limit on open files.
const AT_ONCE: usize = 512;

/// How long a rank has to answer. One in manual mode that is calling the library needs far less.
const TIMEOUT: Duration = Duration::from_secs(5);
const TIMEOUT_IF_MANUAL: Duration = Duration::from_secs(1);

/// A tracer may have stopped it for only a moment, or only one of its threads.
const TIMEOUT_IF_STOPPED: Duration = Duration::from_millis(250);

/// No report comes near this.
const LONGEST_ANSWER: u64 = 4 << 20;

pub enum Answer {
    /// As JSON, and as text.
    Report(Value, String),
    Silence(String),
    /// The node has closed, or the name was another user's bait.
    Gone,
}

/// Each socket's process, and its answer.
pub fn ask(names: &[SocketName]) -> Vec<(u32, Answer)> {
    let ask_at_once = |names: &[SocketName]| {
        let calls: Vec<_> = names.iter().map(|&name| (name, call(name))).collect();
        let start = Instant::now();
        calls.into_iter().map(move |(name, call)| match call {
            Ok(Some((process, stream))) => (process, listen(name, process, stream, start)),
            Ok(None) | Err(Errno::ECONNREFUSED) => (name.process, Answer::Gone),
            Err(Errno::EAGAIN) => (name.process, silence(name, name.process)),
            Err(cause) => (name.process, Answer::Silence(format!("it cannot be called: {}", cause.desc()))),
        })
    };
    names.chunks(AT_ONCE).flat_map(ask_at_once).collect()
}

/// Connects without waiting, and returns the process that listens, if it is this user's.
fn call(name: SocketName) -> nix::Result<Option<(u32, UnixStream)>> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let stream = socket::socket(AddressFamily::Unix, SockType::Stream, flags, None)?;
    socket::connect(stream.as_raw_fd(), &UnixAddr::new_abstract(name.to_string().as_bytes())?)?;
    let listener = socket::getsockopt(&stream, sockopt::PeerCredentials)?;
    Ok((listener.uid() == nix::unistd::geteuid().as_raw()).then(|| (listener.pid() as u32, stream.into())))
}

fn is_stopped(process: u32) -> bool {
    matches!(finding::status(process), Some(('T' | 't', _)))
}

fn listen(name: SocketName, process: u32, stream: UnixStream, start: Instant) -> Answer {
    let timeout = match (is_stopped(process), name.is_manual) {
        (true, _) => TIMEOUT_IF_STOPPED,
        (false, true) => TIMEOUT_IF_MANUAL,
        (false, false) => TIMEOUT,
    };
    let mut bytes = Vec::new();
    let read = stream.set_nonblocking(false).and_then(|()| {
        stream
            .set_read_timeout(Some(timeout.saturating_sub(start.elapsed()).max(Duration::from_millis(1))))?;
        BufReader::new(stream.take(LONGEST_ANSWER)).read_until(0, &mut bytes)
    });
    let answer = String::from_utf8_lossy(&bytes);
    let parts = answer.strip_suffix('\0').and_then(|whole| whole.split_once('\n'));
    match (parts.and_then(|(json, text)| Some((serde_json::from_str(json).ok()?, text))), read) {
        (Some((json, text)), _) => Answer::Report(json, text.to_owned()),
        _ if !bytes.is_empty() => Answer::Silence("its report is incomplete".into()),
        (None, Err(cause)) if cause.kind() == io::ErrorKind::WouldBlock => silence(name, process),
        (None, _) => Answer::Gone,
    }
}

fn silence(name: SocketName, process: u32) -> Answer {
    let why = match finding::status(process) {
        // A child that it forked holds the socket.
        None if process != 0 => return Answer::Gone,
        _ if is_stopped(process) => "it is stopped, by a signal or in a debugger",
        _ if name.is_manual => {
            "it has PORTCULLIS_PROGRESS=manual, and its program is not calling the library"
        }
        _ => "it is starved of processor time, out of file descriptors, or held up inside a call",
    };
    Answer::Silence(why.into())
}
