//! The NCCL plugin's channels, with a peer that is stopped.

use std::time::Duration;

use nix::sys::signal::{Signal, raise};
use portcullis::channel::{Endpoint, Handle, Placement};
use portcullis::{Buffer, ErrorKind, FabricKind, Result};

use crate::alone::alone;
use crate::crew::{assert_says, in_processes, settings};

pub fn obtain<T>(mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    std::iter::from_fn(|| Some(attempt().transpose())).find_map(|outcome| outcome).unwrap()
}

#[test]
#[ignore = "needs a verbs device"]
fn a_sender_that_was_stopped_while_its_receiver_closed_writes_nothing_over_verbs() {
    alone(|| {
        in_processes(2, |crew| {
            let mut settings = settings(FabricKind::Verbs);
            settings.timeout = Duration::from_secs(2);
            let (endpoint, buffer) = (Endpoint::open(&settings)?, Buffer::from_slice(&[crew.rank; 2])?);
            let listener = endpoint.listen();
            let handle = crew.trade(&listener.handle().to_bytes()).remove(0);
            if crew.rank == 0 {
                let receiver = obtain(|| listener.accept())?;
                let memory = receiver.register(&buffer, Placement::HOST)?;
                for offset in [0, 4] {
                    receiver.receive(&[(memory.span(offset, 4)?, 0)])?;
                }
                crew.await_stop(1);
                drop(receiver);
                crew.signal(1, Signal::SIGCONT);
                crew.meet();
                assert_eq!(buffer.to_vec::<u32>(), [1, 0]);
            } else {
                let handle = Handle::from_bytes(handle.try_into().unwrap()).unwrap();
                let sender = obtain(|| endpoint.connect(handle))?;
                let memory = sender.register(&buffer, Placement::HOST)?;
                let send = || {
                    let request = obtain(|| sender.send(memory.span(0, 4)?, 0))?;
                    obtain(|| sender.test(request))
                };
                send()?;
                raise(Signal::SIGSTOP).unwrap();
                assert_says(&send().unwrap_err(), ErrorKind::PeerFailed, &[]);
                crew.meet();
            }
            Ok(())
        });
    });
}
