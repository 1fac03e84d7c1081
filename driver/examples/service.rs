//! A service under tokio: `portcullis run -n 4 service`. Rank 0 answers each call in a task of its
//! own, and every other rank keeps many calls open at once. Portcullis's futures need no adapter for
//! the runtime, and no thread spins while they are pending.

use std::error::Error;
use std::time::Duration;

use portcullis::message::{ANY_SOURCE, ANY_TAG, Messenger, Status, Tag};
use portcullis::{Job, Rank};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

const SERVER: Rank = Rank(0);

/// A client's last message. Any other tag numbers a call, and its answer has the same.
const GOODBYE: Tag = Tag::MAX;

const CALLS_PER_CLIENT: u32 = 50;
const TIMEOUT: Duration = Duration::from_secs(60);

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// Stands for slow work, such as a query. Answers overtake one another.
async fn shout(text: Vec<u8>) -> Vec<u8> {
    sleep(Duration::from_millis(text.len() as u64 % 20)).await;
    text.to_ascii_uppercase()
}

/// Receives a message of any length.
async fn receive(messenger: &Messenger, source: Option<Rank>, tag: Option<Tag>) -> Result<(Status, Vec<u8>)> {
    let message = messenger.claim_async(source, tag).await?;
    let room = vec![0; message.status().length];
    Ok(message.start_receive(room).await?)
}

async fn serve(messenger: &Messenger) -> Result<()> {
    let (mut clients, mut calls) = (messenger.size() - 1, JoinSet::new());
    while clients > 0 {
        let (status, text) = receive(messenger, ANY_SOURCE, ANY_TAG).await?;
        if status.tag == GOODBYE {
            clients -= 1;
            continue;
        }
        let messenger = messenger.clone();
        calls.spawn(async move { messenger.start_send(shout(text).await, status.source, status.tag)?.await });
    }
    let answered = calls.join_all().await.into_iter().collect::<portcullis::Result<Vec<_>>>()?;
    println!("the server answered {} calls", answered.len());
    Ok(())
}

async fn call(messenger: Messenger, number: u32) -> Result<()> {
    let text = format!("call {number} of rank {}; ", messenger.rank()).repeat(1 + number as usize * 17);
    messenger.start_send(text.clone().into_bytes(), SERVER, Tag(number))?.await?;
    let (_, answer) = timeout(TIMEOUT, receive(&messenger, Some(SERVER), Some(Tag(number)))).await??;
    assert_eq!(answer, text.to_uppercase().into_bytes());
    Ok(())
}

async fn ask(messenger: &Messenger) -> Result<()> {
    let calls: JoinSet<_> = (0..CALLS_PER_CLIENT).map(|number| call(messenger.clone(), number)).collect();
    calls.join_all().await.into_iter().collect::<Result<()>>()?;
    messenger.start_send(Vec::<u8>::new(), SERVER, GOODBYE)?.await?;
    Ok(())
}

fn main() -> Result<()> {
    // Joining and leaving block, so they stay outside the runtime.
    let job = Job::join()?;
    let messenger = Messenger::new(&job)?;
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_time().build()?;
    runtime.block_on(async {
        if job.rank() == SERVER { serve(&messenger).await } else { ask(&messenger).await }
    })
}
