//! Forwards the ranks' output in whole lines.
//!
//! It has a thread of its own, so that a reader that stalls holds up the ranks that write, but never a
//! signal or the end of the job. One thread serves both streams, which may well be one file.

use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::thread::{self, JoinHandle};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::unistd;

/// A longer line is passed on in pieces.
const LONGEST_LINE: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stream {
    Out,
    Err,
}

struct Source {
    /// `None` once it has ended.
    pipe: Option<OwnedFd>,
    stream: Stream,
    /// What came after the last newline.
    held: Vec<u8>,
}

/// The pipes to forward.
#[derive(Default)]
pub struct Output {
    sources: Vec<Source>,
    /// For each stream, the source that left it in the middle of a line.
    unfinished: [Option<usize>; 2],
    failure: Option<Errno>,
}

/// The thread that forwards them.
pub struct Forwarder {
    thread: JoinHandle<nix::Result<()>>,
    running: PipeWriter,
}

impl Forwarder {
    /// Forwards what has been written so far. Fails if any output was lost.
    pub fn finish(self) -> io::Result<()> {
        drop(self.running);
        Ok(self.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?)
    }
}

impl Output {
    pub fn add(&mut self, pipe: Option<impl Into<OwnedFd>>, stream: Stream) {
        self.sources.push(Source { pipe: pipe.map(Into::into), stream, held: Vec::new() });
    }

    pub fn start(self) -> io::Result<Forwarder> {
        let (stop, running) = io::pipe()?;
        let thread = thread::Builder::new().name("output".into()).spawn(move || self.forward(&stop))?;
        Ok(Forwarder { thread, running })
    }

    fn forward(mut self, stop: &PipeReader) -> nix::Result<()> {
        let mut buffer = vec![0; 1 << 16];
        while let ready @ [_, ..] = &self.wait(stop)?[..] {
            ready.iter().for_each(|&index| self.read(index, &mut buffer));
        }
        (0..self.sources.len()).for_each(|index| self.pass(index, self.sources[index].held.len()));
        self.failure.map_or(Ok(()), Err)
    }

    /// The sources that can be read. None can only once `stop` has been closed.
    fn wait(&self, stop: &PipeReader) -> nix::Result<Vec<usize>> {
        let open =
            || self.sources.iter().enumerate().filter_map(|(at, from)| Some((at, from.pipe.as_ref()?)));
        let pipes = [stop.as_fd()].into_iter().chain(open().map(|(_, pipe)| pipe.as_fd()));
        let mut pipes: Vec<_> = pipes.map(|pipe| PollFd::new(pipe, PollFlags::POLLIN)).collect();
        while let Err(error) = poll(&mut pipes, PollTimeout::NONE) {
            if error != Errno::EINTR {
                return Err(error);
            }
        }
        Ok(open()
            .zip(&pipes[1..])
            .filter(|(_, pipe)| pipe.any() == Some(true))
            .map(|((at, _), _)| at)
            .collect())
    }

    fn read(&mut self, index: usize, buffer: &mut [u8]) {
        let source = &mut self.sources[index];
        let Some(pipe) = &source.pipe else { return };
        let fresh = match unistd::read(pipe, buffer) {
            Err(Errno::EINTR) => return,
            result => &buffer[..result.unwrap_or(0)],
        };
        let before = source.held.len();
        source.held.extend_from_slice(fresh);
        if fresh.is_empty() {
            source.pipe = None;
        }
        let length = match fresh.iter().rposition(|&byte| byte == b'\n') {
            Some(newline) => before + newline + 1,
            None if fresh.is_empty() || source.held.len() > LONGEST_LINE => source.held.len(),
            None => 0,
        };
        self.pass(index, length);
    }

    /// Writes out the first `length` bytes that a source holds.
    fn pass(&mut self, index: usize, length: usize) {
        let Source { stream, ref mut held, .. } = self.sources[index];
        let Some(&last) = held[..length].last() else { return };
        let (stdout, stderr) = (io::stdout(), io::stderr());
        let sink = if stream == Stream::Out { stdout.as_fd() } else { stderr.as_fd() };
        let unfinished = &mut self.unfinished[stream as usize];
        let separator: &[u8] = if unfinished.is_some_and(|other| other != index) { b"\n" } else { b"" };
        let result = write_all(sink, separator).and_then(|()| write_all(sink, &held[..length]));
        *unfinished = (last != b'\n').then_some(index);
        held.drain(..length);
        if let Err(error) = result {
            // The ranks now meet a broken pipe themselves, as they would without us.
            for source in self.sources.iter_mut().filter(|source| source.stream == stream) {
                (source.pipe, source.held) = (None, Vec::new());
            }
            self.failure = self.failure.or((error != Errno::EPIPE).then_some(error));
        }
    }
}

/// Unlike the standard library's, this bears a sink that someone has made non-blocking.
fn write_all(sink: BorrowedFd<'_>, mut bytes: &[u8]) -> nix::Result<()> {
    while !bytes.is_empty() {
        match unistd::write(sink, bytes) {
            Ok(written) => bytes = &bytes[written..],
            Err(Errno::EAGAIN | Errno::EINTR) => {
                let _ = poll(&mut [PollFd::new(sink, PollFlags::POLLOUT)], PollTimeout::NONE);
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
