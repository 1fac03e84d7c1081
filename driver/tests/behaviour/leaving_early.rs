//! Ranks that shut down before the job, or its messages, have been wired up, or before a window is freed.

use std::io;
use std::sync::{Arc, Barrier, Mutex};

use portcullis::message::Messenger;
use portcullis::window::Window;
use portcullis::{ErrorKind, Job, Rank};

on_every_fabric! {
    #[not_simulated]
    fn a_rank_that_shuts_down_before_wire_up_is_named_by_the_rest(fabric) {
        const SIZE: u32 = 4;
        let mut settings = fabric.settings();
        settings.set_secret("leaving early");
        for quitter in [0, SIZE - 1] {
            let shared = Arc::new((Mutex::new(vec![Vec::new(); SIZE as usize]), Barrier::new(SIZE as usize)));
            let join = |rank: u32| {
                let shared = Arc::clone(&shared);
                let exchange = move |ours: &[u8]| {
                    let (board, meeting) = &*shared;
                    board.lock().unwrap()[rank as usize] = ours.to_vec();
                    meeting.wait();
                    if rank == quitter { Err(io::Error::other("called off")) } else { Ok(board.lock().unwrap().clone()) }
                };
                let error = Job::join_by(&settings, Rank(rank), SIZE, exchange).unwrap_err();
                let (kind, words) = match rank == quitter {
                    true => (ErrorKind::Launcher, "called off".to_owned()),
                    false => (ErrorKind::PeerFailed, format!("rank {quitter} (")),
                };
                assert!(error.kind() == kind && error.to_string().contains(&words), "rank {rank}: {error:?}");
            };
            std::thread::scope(|scope| (0..SIZE).for_each(|rank| drop(scope.spawn(move || join(rank)))));
        }
    }

    fn members_that_drop_a_window_and_shut_down_do_not_fail_the_others_free(fabric) {
        for (size, stayers) in [(4, &[3][..]), (7, &[0, 4]), (8, &[1, 2, 3, 5])] {
            fabric.run_with(size, &fabric.settings(), |job| {
                let window = Window::allocate(&job.world(), 8)?;
                if !stayers.contains(&job.rank().0) {
                    return Ok(());
                }
                for quitter in (0..size).filter(|rank| !stayers.contains(rank)) {
                    assert!(job.group(&[job.rank(), Rank(quitter)])?.barrier().is_err());
                }
                window.free()
            });
        }
    }

    fn a_rank_that_shuts_down_before_making_its_messenger_is_named_by_the_rest(fabric) {
        for quitter in [0, 3] {
            fabric.run_with(4, &fabric.settings(), |job| {
                if job.rank() != Rank(quitter) {
                    let error = Messenger::new(job).unwrap_err();
                    let is_named = error.to_string().contains(&format!("rank {quitter} "));
                    assert!(error.kind() == ErrorKind::PeerFailed && is_named, "{error:?}");
                }
                Ok(())
            });
        }
    }
}
