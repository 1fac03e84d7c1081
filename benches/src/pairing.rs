//! Pairing a client and a server by hand. Their socket carries only process ids: the two must still
//! share a secret, or a key file.

use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use portcullis::{Job, Rank, Settings};

use crate::options::Options;

const DEFAULT_PORT: u16 = 18_516;
const TIMEOUT: Duration = Duration::from_secs(60);

/// The job of two, if the options ask for one by hand. The client is rank 0.
pub fn by_hand(options: &Options, settings: &Settings) -> Result<Option<Job>> {
    let with_port = |text: &String| match text.trim_start_matches('[').trim_end_matches(']').parse::<IpAddr>()
    {
        Ok(address) => SocketAddr::new(address, DEFAULT_PORT).to_string(),
        Err(_) if text.contains(':') => text.clone(),
        Err(_) => format!("{text}:{DEFAULT_PORT}"),
    };
    let (rank, mut socket) = if let Some(address) = options.client.as_ref().map(with_port) {
        (
            Rank(0),
            TcpStream::connect(&address).with_context(|| format!("cannot reach a server at {address}"))?,
        )
    } else if let Some(address) = options.server.as_ref().map(with_port) {
        let listener = TcpListener::bind(&address).with_context(|| format!("cannot listen on {address}"))?;
        eprintln!("waiting for a client on {}", listener.local_addr()?);
        (Rank(1), listener.accept()?.0)
    } else {
        return Ok(None);
    };
    socket.set_read_timeout(Some(TIMEOUT))?;

    let ours = format!(
        "{} of {:?} bytes, -n {:?}, --depth {}",
        options.test.name,
        options.sizes(),
        options.iterations,
        options.depth
    );
    let theirs = swap(&mut socket, ours.as_bytes()).context("the other side is not portcullis-perf")?;
    ensure!(
        theirs == ours.as_bytes(),
        "the two sides differ: this runs {ours}, and the other {}",
        theirs.escape_ascii()
    );
    let allgather = move |ours: &[u8]| {
        let mut both = vec![swap(&mut socket, ours)?];
        both.insert(rank.0 as usize, ours.to_vec());
        Ok(both)
    };
    Ok(Some(Job::join_by(settings, rank, 2, allgather)?))
}

fn swap(socket: &mut TcpStream, ours: &[u8]) -> io::Result<Vec<u8>> {
    let mut length = u16::try_from(ours.len()).map_err(io::Error::other)?.to_le_bytes();
    socket.write_all(&[&length, ours].concat())?;
    socket.read_exact(&mut length)?;
    let mut theirs = vec![0; u16::from_le_bytes(length).into()];
    socket.read_exact(&mut theirs).map(|()| theirs)
}
