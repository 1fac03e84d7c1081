//! What the workers of one context share: the open device, its protection domain and its registrations.
//!
//! A device has one queue of asynchronous events, whichever worker's QP they are about. So the worker
//! that reads an event copies it to every worker's [`Inbox`].

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use portcullis_verbs::{AnyAdapter, AsyncEvent, Domain};

use super::Rail;
use crate::Result;
use crate::memory::Registrar;
use crate::transport::Bell;

pub(crate) struct Adapter {
    pub registrar: Arc<Registrar>,
    pub(super) domain: Domain<AnyAdapter>,
    pub rail: Rail,
    inboxes: Mutex<Vec<Weak<Inbox>>>,
}

pub(super) struct Inbox {
    pub events: Mutex<Vec<AsyncEvent>>,
    bell: Option<Bell>,
}

impl Adapter {
    pub(crate) fn new(rail: Rail) -> Result<Arc<Self>> {
        let domain = Domain::new(&rail.device)?;
        let registrar = Arc::new(Registrar::new(domain.clone()));
        Ok(Arc::new(Self { registrar, domain, rail, inboxes: Mutex::default() }))
    }

    pub(super) fn subscribe(&self, bell: Option<Bell>) -> Arc<Inbox> {
        let (inbox, mut inboxes) = (Arc::new(Inbox { events: Mutex::default(), bell }), self.inboxes.lock());
        inboxes.retain(|inbox| inbox.strong_count() > 0);
        inboxes.push(Arc::downgrade(&inbox));
        inbox
    }

    /// Reads the device's events, on behalf of the worker whose inbox is `reader`.
    pub(super) fn distribute_events(&self, reader: &Arc<Inbox>) {
        while let Some(event) = self.rail.device.next_event() {
            let is_last = event == AsyncEvent::DeviceFailed;
            for inbox in self.inboxes.lock().iter().filter_map(Weak::upgrade) {
                inbox.events.lock().push(event.clone());
                if let Some(bell) = inbox.bell.as_ref().filter(|_| !Arc::ptr_eq(&inbox, reader)) {
                    bell.ring();
                }
            }
            // A removed device repeats this for ever.
            if is_last {
                return;
            }
        }
    }
}
