//! A prefill server sends a paged cache to decoders that come, go and die. There is no job and no launcher.
//!
//! ```text
//! cargo run --release --example prefill    # the server, which starts four decoders in turn
//! ```
//!
//! A decoder offers its pool of pages, and asks for a prompt's cache with the numbers of the pages that are free. The
//! server writes each page to its place, says so, and keeps its own copy until the decoder has answered.

use std::process::Command;
use std::time::Duration;

use portcullis::endpoint::{Access, Address, Endpoint, Key};
use portcullis::{Buffer, ErrorKind, Node, Result, Settings};

const PAGE: usize = 64 << 10;
const POOL: usize = 32;

/// The tags. A request is the pool's key, the prompt, and the free pages.
const REQUEST: u64 = 0;
const READY: u64 = 1;
const THANKS: u64 = 2;

const PATIENCE: Duration = Duration::from_secs(60);

/// Stands for a model's keys and values.
fn page_of(prompt: u64, index: usize) -> Vec<u64> {
    vec![prompt << 32 | index as u64; PAGE / 8]
}

fn decode(endpoint: &Endpoint, server: Address, dies: bool) -> Result<()> {
    let (pool, prompt) = (Buffer::zeroed(POOL * PAGE)?, u64::from(std::process::id()));
    let (offer, free) = (endpoint.offer(&pool, Access::WRITE)?, [29, 3, 17, 4, 11, 30, 0, 8]);
    endpoint.send(&[&[offer.key().0, prompt], &free[..]].concat(), server, REQUEST)?;
    endpoint.receive_vec::<u8>(server, READY, PATIENCE)?;
    if dies {
        // Nothing is closed, so the server sees a death.
        std::process::exit(1);
    }
    for (index, page) in free.into_iter().enumerate() {
        assert!(pool.slice(page as usize * PAGE, PAGE)?.to_vec::<u64>() == page_of(prompt, index));
    }
    println!("a decoder has its {} pages", free.len());
    endpoint.send::<u8>(&[], server, THANKS)
}

fn serve(endpoint: &Endpoint, decoder: Address, request: &[u64]) -> Result<()> {
    let [key, prompt, pages @ ..] = request else { return Ok(()) };
    let write = |(index, &page): (usize, &u64)| {
        let cache = Buffer::from_slice(&page_of(*prompt, index))?;
        endpoint.start_write(&cache, decoder, Key(*key), (page as usize).saturating_mul(PAGE))
    };
    for write in pages.iter().enumerate().map(write).collect::<Result<Vec<_>>>()? {
        write.wait()?;
    }
    endpoint.send::<u8>(&[], decoder, READY)?;
    endpoint.receive_vec::<u8>(decoder, THANKS, PATIENCE).map(drop)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let endpoint = Endpoint::open(&Node::open(&Settings::from_env()?)?)?;
    if let Some(server) = std::env::args().nth(1) {
        return Ok(decode(&endpoint, server.parse()?, std::env::args().len() > 2)?);
    }
    println!("the server is at {}", endpoint.address());
    let (mut served, mut lost) = (0, 0);
    for dies in [false, true, false, false] {
        let mut command = Command::new(std::env::current_exe()?);
        let mut process = command.arg(endpoint.address().to_string()).args(dies.then_some("die")).spawn()?;
        let (status, request) = endpoint.receive_vec::<u64>(None, REQUEST, PATIENCE)?;
        match serve(&endpoint, status.peer, &request) {
            Ok(()) => served += 1,
            Err(cause) if cause.kind() == ErrorKind::PeerFailed => {
                println!("the server goes on, though {cause}");
                lost += 1;
            }
            Err(cause) => return Err(cause.into()),
        }
        process.wait()?;
    }
    println!("the server served {served} decoders, and lost {lost}");
    Ok(())
}
