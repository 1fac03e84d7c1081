//! What a sleeping node is woken by.

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use nix::sys::time::TimeSpec;
use portcullis_verbs::{AnyAdapter, Channel};

use crate::transport::Bell;

/// Why a sleep ended. With neither set, its time was up.
#[derive(Clone, Copy, Default)]
pub(crate) struct Woken {
    /// A frame or a completion may be waiting.
    pub traffic: bool,
    /// The side channel, the device or an inspector has something to say.
    pub contact: bool,
}

/// The descriptors of a worker, to sleep on without holding it.
#[derive(Clone)]
pub(crate) struct Alarms {
    pub bell: Bell,
    pub(super) channel: Option<Channel<AnyAdapter>>,
    pub(super) side_channel: Option<RawFd>,
    pub(super) device_events: Option<RawFd>,
    pub inspectors: Option<RawFd>,
    /// A removed device's descriptors are ready for ever, so each ends one sleep and no more.
    pub(super) are_hung_up: Arc<[AtomicBool; 5]>,
}

impl Alarms {
    /// Sleeps until something happens, a signal arrives or `timeout` has passed.
    pub(crate) fn wait(&self, timeout: Option<Duration>) -> Woken {
        let channel = self.channel.as_ref().and_then(Channel::descriptor);
        let descriptors = [
            Some(self.bell.as_fd().as_raw_fd()),
            channel,
            self.side_channel,
            self.device_events,
            self.inspectors,
        ];
        let mut watched: [libc::pollfd; 5] = std::array::from_fn(|index| {
            let descriptor = descriptors[index].filter(|_| !self.are_hung_up[index].load(Relaxed));
            libc::pollfd { fd: descriptor.unwrap_or(-1), events: libc::POLLIN, revents: 0 }
        });
        let timeout = timeout.map(|time| TimeSpec::from(time.min(Duration::from_secs(86_400))));
        let timeout = timeout.as_ref().map_or(std::ptr::null(), |time| time.as_ref());
        // SAFETY: the array and the time-out outlive the call, which skips negative descriptors.
        unsafe { libc::ppoll(watched.as_mut_ptr(), watched.len() as _, timeout, std::ptr::null()) };
        for (entry, is_hung_up) in watched.iter().zip(&*self.are_hung_up) {
            if entry.revents & (libc::POLLERR | libc::POLLHUP) != 0 {
                is_hung_up.store(true, Relaxed);
            }
        }
        let [bell, completion, side_channel, device, inspector] = watched.map(|entry| entry.revents != 0);
        if bell {
            let _ = nix::unistd::read(&self.bell, &mut [0; 8]);
        }
        if let Some(channel) = self.channel.as_ref().filter(|_| completion) {
            channel.drain();
        }
        Woken { traffic: bell || completion, contact: side_channel || device || inspector }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_that_has_hung_up_ends_one_sleep_only() {
        let (events, device) = nix::unistd::pipe2(nix::fcntl::OFlag::O_CLOEXEC).unwrap();
        let alarms = Alarms {
            bell: Bell::new().unwrap(),
            channel: None,
            side_channel: None,
            device_events: Some(events.as_raw_fd()),
            inspectors: None,
            are_hung_up: Arc::default(),
        };
        drop(device);
        assert!(alarms.wait(None).contact);
        assert!(!alarms.clone().wait(Some(Duration::ZERO)).contact);
    }
}
