//! Starts the library's own threads.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread::{self, JoinHandle};

use nix::sys::signal::{SigSet, SigmaskHow, Signal};

/// Starts a thread that takes none of the application's signals. Returns once it runs, with the kernel's id for it.
pub(crate) fn spawn(name: &str, run: impl FnOnce() + Send + 'static) -> io::Result<(JoinHandle<()>, i32)> {
    let mut blocked = SigSet::all();
    for fault in [Signal::SIGSEGV, Signal::SIGBUS, Signal::SIGILL, Signal::SIGFPE] {
        blocked.remove(fault);
    }
    // A new thread inherits this mask.
    let ours = blocked.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let (started, id) = std::sync::mpsc::sync_channel(1);
    let spawned = thread::Builder::new().name(name.into()).spawn(move || {
        let _ = { started }.send(nix::unistd::gettid().as_raw());
        // Without the thread the process would hang, and the panic has already said why.
        if catch_unwind(AssertUnwindSafe(run)).is_err() {
            std::process::abort();
        }
    });
    ours.thread_set_mask()?;
    let (spawned, first) = (spawned?, id.recv().expect("it says its id first of all"));
    // The thread is done with the channel, so it is this one that frees it.
    let _ = id.recv();
    Ok((spawned, first))
}
