//! Requests that borrow or share their memory, and waits for requests of several types.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};

use portcullis::bytes::Bytes;
use portcullis::message::{Tag, wait_all_of, wait_any_of};
use portcullis::{Buffer, ErrorKind, Rank};

use super::{FIRST, SECOND, run};
use crate::harness::{assert_refused, pattern};

const LONG: usize = 100_000;

struct Panicking;

impl Wake for Panicking {
    fn wake(self: Arc<Self>) {
        std::panic::resume_unwind(Box::new("its executor has gone"));
    }
}

on_every_fabric! {
    fn one_wait_takes_borrowed_shared_and_owned_memory(fabric) {
        run(fabric, 2, |_| (), |_, messenger| {
            let peer = Rank(1 - messenger.rank().0);
            for length in [8, LONG] {
                let (ours, mut theirs) = (pattern(1, length), vec![0_u8; length]);
                messenger.scope(|scope| {
                    let mut sends = (
                        scope.start_send(&ours, peer, Tag(1))?,
                        messenger.start_send(Arc::<[u8]>::from(pattern(2, length)), peer, Tag(2))?,
                        messenger.start_send(Bytes::from(pattern(3, length)), peer, Tag(3))?,
                    );
                    let mut lent = scope.start_receive(&mut theirs, peer, Tag(1))?;
                    let mut owned = messenger.start_receive(vec![0_u8; length], peer, Tag(2))?;
                    let mut shared = messenger.start_receive(Buffer::zeroed(length)?, peer, Tag(3))?;
                    let mut ended = [(); 3].map(|()| wait_any_of(&mut [&mut lent, &mut owned, &mut shared], None).unwrap());
                    ended.sort_unstable();
                    assert_eq!(ended, [0, 1, 2]);
                    assert!(*lent.wait()?.1 == *ours && owned.wait()?.1 == pattern(2, length));
                    assert!(shared.wait()?.1.to_vec::<u8>() == pattern(3, length));
                    wait_all_of(&mut [&mut sends.0, &mut sends.1, &mut sends.2], None)
                })?;
                assert!(theirs == ours);
            }
            Ok(())
        });
    }

    fn a_scope_ends_the_requests_that_were_dropped_or_forgotten(fabric) {
        run(fabric, 2, |_| (), |job, messenger| {
            let mut bytes = pattern(1, LONG);
            if messenger.rank() == FIRST {
                messenger.scope(|scope| {
                    drop(scope.start_send(&bytes, SECOND, Tag(0))?);
                    std::mem::forget(scope.start_send(&bytes, SECOND, Tag(0))?);
                    job.barrier()
                })?;
                bytes.fill(0);
                return Ok(());
            }
            job.barrier()?;
            messenger.scope(|scope| scope.start_receive(&mut bytes, FIRST, Tag(0)).map(std::mem::forget))?;
            bytes.fill(9);
            for _ in 0..2 {
                assert!(messenger.receive_vec::<u8>(FIRST, Tag(0))?.1 == pattern(1, LONG));
            }
            assert!(bytes.iter().all(|&byte| byte == 9));
            Ok(())
        });
    }

    fn a_waker_that_panics_leaves_no_slice_lent(fabric) {
        run(fabric, 1, |_| (), |_, messenger| {
            let (mut first, mut second) = ([0_u8], [0_u8]);
            messenger.scope(|scope| {
                let mut awaited = scope.start_receive(&mut first, FIRST, Tag(0))?;
                let waker = Waker::from(Arc::new(Panicking));
                assert!(Pin::new(&mut awaited).poll(&mut Context::from_waker(&waker)).is_pending());
                std::mem::forget((awaited, scope.start_receive(&mut second, FIRST, Tag(1))?));
                Ok(())
            })?;
            messenger.send(&[7_u8], FIRST, Tag(1))?;
            assert_eq!((messenger.receive_vec::<u8>(FIRST, Tag(1))?.1, second), (vec![7], [0]));
            Ok(())
        });
    }

    fn a_scope_that_fails_takes_back_its_unmatched_sends(fabric) {
        run(fabric, 2, |_| (), |job, messenger| {
            if messenger.rank() == FIRST {
                let bytes = pattern(1, LONG);
                let outcome = messenger.scope(|scope| {
                    let _send = scope.start_send(&bytes, SECOND, Tag(0))?;
                    scope.start_send(&bytes, Rank(2), Tag(0)).map(drop)
                });
                assert_refused(outcome, ErrorKind::InvalidArgument, "rank 2");
            }
            job.barrier()?;
            assert!(messenger.try_probe(FIRST, Tag(0))?.is_none());
            Ok(())
        });
    }
}
