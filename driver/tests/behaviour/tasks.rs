//! A completion wakes the task that waits for it, and no other.

use std::pin::Pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Wake, Waker};

use portcullis::message::{Messenger, Tag};
use portcullis::portals::Count;
use portcullis::{ErrorKind, Rank, Result};

use crate::harness::{Fabric, TIMEOUT};

type Task<'a> = Pin<Box<dyn Future<Output = Result<()>> + 'a>>;

struct Waking(usize, mpsc::Sender<usize>);

impl Wake for Waking {
    fn wake(self: Arc<Self>) {
        let _ = self.1.send(self.0);
    }
}

/// So many that a cost which grows with their square would never end. A guest is too slow for them.
fn many(fabric: Fabric) -> usize {
    if fabric == Fabric::SharedMemory { 100_000 } else { 2000 }
}

/// Polls every task, then ends one at a time by calling `complete` with the number that have ended.
fn assert_few_polls<'a>(
    tasks: impl Iterator<Item = Task<'a>>,
    mut complete: impl FnMut(usize) -> Result<()>,
) -> Result<()> {
    let (queue, woken) = mpsc::channel();
    let wakeable = |(index, task)| Some((task, Waker::from(Arc::new(Waking(index, queue.clone())))));
    let mut tasks: Vec<_> = tasks.enumerate().map(wakeable).collect();
    let (count, mut polls) = (tasks.len(), 0);
    let mut has_ended = |index: usize| {
        let Some((task, waker)): &mut Option<(Task<'a>, Waker)> = &mut tasks[index] else { return false };
        polls += 1;
        assert!(polls <= 4 * count, "{count} tasks are polled too often");
        let outcome = task.as_mut().poll(&mut Context::from_waker(waker)).map(Result::unwrap);
        tasks[index].take_if(|_| outcome.is_ready()).is_some()
    };
    assert!(!(0..count).any(&mut has_ended));
    for ended in 0..count {
        complete(ended)?;
        while !has_ended(woken.recv_timeout(TIMEOUT).unwrap()) {}
    }
    Ok(())
}

on_every_fabric! {
    #[not_simulated]
    fn each_receive_and_claim_is_woken_by_its_own_message(fabric) {
        fabric.run(1, |job| {
            let (messenger, count) = (&Messenger::new(job)?, many(fabric));
            let send = |tag: usize| messenger.send(&[7_u8], Rank(0), Tag(tag as u32)).map(|()| job.node().progress());
            let receive = |tag| -> Task<'_> {
                Box::pin(async move { messenger.start_receive(vec![0_u8], Rank(0), Tag(tag as u32))?.await.map(drop) })
            };
            assert_few_polls((0..count).map(receive), |ended| send(count - 1 - ended))?;
            let claim = |_| -> Task<'_> { Box::pin(async { messenger.claim_async(None, None).await.map(drop) }) };
            assert_few_polls((0..count).map(claim), send)
        });
    }

    #[not_simulated]
    fn each_wait_for_a_count_or_a_broadcast_is_woken_in_its_turn(fabric) {
        fabric.run(1, |job| {
            let (interface, count) = (&job.interface()?, many(fabric));
            let counter = interface.create_counter()?;
            let reach = |threshold| -> Task<'_> {
                Box::pin(async move { interface.wait_counter_async(counter, threshold).await.map(drop) })
            };
            assert_few_polls((1..=count as u64).map(reach), |_| interface.increment(counter, Count::successes(1)))?;
            let hear = |_| -> Task<'_> { Box::pin(async { job.start_receive_broadcast(1).await.map(drop) }) };
            assert_few_polls((0..count).map(hear), |_| job.start_tagged_broadcast(1, &[])?.wait())
        });
    }

    #[not_simulated]
    fn very_many_sends_and_receives_are_cancelled_newest_first(fabric) {
        fabric.run(1, |job| {
            let (messenger, tags) = (Messenger::new(job)?, (0..many(fabric) as u32).map(Tag));
            let sends = tags.clone().map(|tag| messenger.start_send_synchronous(vec![0_u8; 100], Rank(0), tag));
            let receives = tags.map(|tag| messenger.start_receive(vec![0_u8], Rank(0), Tag(Tag::MAX.0 - tag.0)));
            for mut request in sends.chain(receives).collect::<Result<Vec<_>>>()?.into_iter().rev() {
                assert!(request.cancel()?);
                assert_eq!(request.test().unwrap_err().kind(), ErrorKind::Cancelled);
            }
            assert_eq!(messenger.try_probe(None, None)?, None);
            Ok(())
        });
    }
}
