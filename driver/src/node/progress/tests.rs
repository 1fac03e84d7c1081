//! Races that real traffic meets too rarely to test, staged with a scripted machine.

use std::sync::mpsc::{Sender, channel};
use std::task::{Context, Poll};

use super::*;
use crate::connection::Connections;
use crate::error::error;
use crate::transport::Pace;
use crate::{ErrorKind, FabricKind, Settings};

/// Its one piece of work turns up, with no alarm, after it has been armed and found quiet.
struct Scripted {
    polls_since_armed: Option<u32>,
    has_worked: bool,
    /// Told when it is armed after its work.
    armed_again: Sender<()>,
    /// Whether being armed stands for another thread's abort.
    aborts_when_armed: bool,
    tasks: Tasks,
}

impl Machine for Scripted {
    fn progress_at(&mut self, _: Pace) -> bool {
        self.polls_since_armed = self.polls_since_armed.map(|polls| polls + 1);
        self.polls_since_armed == Some(2) && !std::mem::replace(&mut self.has_worked, true)
    }

    fn arm(&mut self) -> bool {
        self.polls_since_armed = Some(0);
        if self.has_worked {
            let _ = self.armed_again.send(());
        }
        true
    }

    fn aborted(&self) -> Option<Error> {
        (self.aborts_when_armed && self.polls_since_armed.is_some()).then(|| error!(Aborted, "on purpose"))
    }

    fn tasks(&mut self) -> &mut Tasks {
        &mut self.tasks
    }

    fn attend(&mut self) {}

    fn nudge(&mut self) {}

    fn count_blocked(&mut self, _: isize) {}

    fn deadline(&self) -> Option<Duration> {
        None
    }

    fn has_pending_work(&self) -> bool {
        false
    }

    fn news(&mut self) -> u64 {
        0
    }

    fn note_deadline(&mut self) {}
}

/// The connections only keep the alarms' descriptors open.
fn start(
    mode: ProgressMode,
    armed_again: Sender<()>,
    aborts_when_armed: bool,
) -> (Runner<Scripted>, Connections) {
    let settings = Settings { fabric: Some(FabricKind::SharedMemory), ..Settings::default() };
    let (fabric, alarms) = Connections::open(&settings, Default::default()).unwrap();
    let machine = Scripted {
        polls_since_armed: None,
        has_worked: false,
        armed_again,
        aborts_when_armed,
        tasks: Tasks::default(),
    };
    (Runner::start(machine, alarms, mode).unwrap(), fabric)
}

#[test]
fn the_helper_arms_again_after_work_that_it_found_at_the_end_of_a_nap() {
    let (armed_again, heard) = channel();
    let _running = start(ProgressMode::Auto, armed_again, false);
    assert_eq!(heard.recv_timeout(Duration::from_secs(60)), Ok(()));
}

#[test]
fn a_future_sees_an_abort_that_comes_between_its_two_looks() {
    let (runner, _fabric) = start(ProgressMode::Manual, channel().0, true);
    let outcome =
        runner.poll(&Context::from_waker(Waker::noop()), (Topic::UNNAMED, &mut None), |_| None::<()>);
    assert_eq!(outcome.map_err(|cause| cause.kind()), Poll::Ready(Err(ErrorKind::Aborted)));
}

#[test]
fn a_wait_that_the_helper_has_ended_still_shows_that_the_application_is_back() {
    let (armed_again, heard) = channel();
    let (runner, _fabric) = start(ProgressMode::Auto, armed_again, false);
    heard.recv().unwrap();
    assert!(runner.wait(None, |machine| machine.has_worked.then_some(())).unwrap().is_some());
    assert_eq!(runner.shared.polls.load(Relaxed), 1);
}
