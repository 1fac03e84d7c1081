//! What executors need of the futures. These hold if they compile, and `tools/surface` keeps the
//! named types `Send` and `Sync`.

use portcullis::message::{ANY_SOURCE, ANY_TAG, Messenger, Request};
use portcullis::portals::{Counter, EventQueue, Interface};
use portcullis::{Buffer, Pending};

fn moves_between_threads(_: impl Future + Send) {}

const _: fn(&Interface, EventQueue, Counter, &Messenger) = |interface, queue, counter, messenger| {
    moves_between_threads(interface.wait_event_async(queue));
    moves_between_threads(interface.wait_counter_async(counter, 1));
    moves_between_threads(messenger.claim_async(ANY_SOURCE, ANY_TAG));
};

const fn needs_no_pinning<T: Future + Send + Sync + Unpin>() {}

const _: () = {
    needs_no_pinning::<Pending<Buffer>>();
    needs_no_pinning::<Request<'_, Buffer>>();
    needs_no_pinning::<Request<'_, Vec<f64>>>();
};
