//! A manager hands out ranges of numbers, and workers send back the primes in them:
//! `portcullis run -n 4 workers`. Each worker gets a new range when it has answered the last.

use portcullis::message::{ANY_SOURCE, ANY_TAG, Messenger, Tag};
use portcullis::{Job, Rank, Result};

const MANAGER: Rank = Rank(0);

const TASK: Tag = Tag(0);
const ANSWER: Tag = Tag(1);
const STOP: Tag = Tag(2);

const LIMIT: u64 = 1_000_000;
const STRIDE: u64 = 20_000;

fn main() -> Result<()> {
    let job = Job::join()?;
    let messenger = Messenger::new(&job)?;
    if messenger.rank() == MANAGER { manage(&messenger) } else { work(&messenger) }
}

fn manage(messenger: &Messenger) -> Result<()> {
    let mut tasks = (0..LIMIT).step_by(STRIDE as usize).map(|start| [start, start + STRIDE]);
    let mut idle: Vec<Rank> = (1..messenger.size()).map(Rank).collect();
    let (mut primes, mut busy) = (Vec::new(), 0);
    loop {
        for worker in idle.drain(..) {
            match tasks.next() {
                Some(task) => messenger.send(&task, worker, TASK).map(|()| busy += 1)?,
                None => messenger.send::<u64>(&[], worker, STOP)?,
            }
        }
        if busy == 0 {
            break;
        }
        // An answer has any length, and comes from whoever finishes first.
        let (status, found) = messenger.receive_vec::<u64>(ANY_SOURCE, ANSWER)?;
        primes.extend(found);
        idle.push(status.source);
        busy -= 1;
    }
    // Tasks are left only in a job of one.
    primes.extend(tasks.flat_map(primes_in));
    println!("{} workers found {} primes below {LIMIT}", messenger.size() - 1, primes.len());
    Ok(())
}

fn work(messenger: &Messenger) -> Result<()> {
    let mut task = [0_u64; 2];
    while messenger.receive(&mut task, MANAGER, ANY_TAG)?.tag == TASK {
        messenger.send(&primes_in(task), MANAGER, ANSWER)?;
    }
    Ok(())
}

fn primes_in([start, end]: [u64; 2]) -> Vec<u64> {
    let is_prime = |number: &u64| (2..=number.isqrt()).all(|divisor| !number.is_multiple_of(divisor));
    (start.max(2)..end).filter(is_prime).collect()
}
