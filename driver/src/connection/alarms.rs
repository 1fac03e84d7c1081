//! What a sleeping node is woken by.

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use nix::sys::time::TimeSpec;
use portcullis_verbs::{AnyAdapter, Channel};

use super::rails::MOST_RAILS;
use crate::transport::{Bell, tcp};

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
    pub(super) channels: Vec<Channel<AnyAdapter>>,
    pub(super) streams: Option<tcp::Alarm>,
    pub(super) side_channel: Option<RawFd>,
    pub(super) device_events: Vec<RawFd>,
    pub inspectors: Option<RawFd>,
    /// A removed device's descriptors are ready for ever, so each ends one sleep and no more. Each has a bit.
    pub(super) hung_up: Arc<AtomicU64>,
}

impl Alarms {
    /// Sleeps until something happens, a signal arrives or `timeout` has passed.
    pub(crate) fn wait(&self, timeout: Option<Duration>) -> Woken {
        let streams = self.streams.as_ref().map(|alarm| alarm.as_fd().as_raw_fd());
        let own = [Some(self.bell.as_fd().as_raw_fd()), streams, self.side_channel, self.inspectors];
        let channels = self.channels.iter().map(Channel::descriptor);
        let descriptors = own.into_iter().chain(channels).chain(self.device_events.iter().copied().map(Some));
        let mut watched = [libc::pollfd { fd: -1, events: libc::POLLIN, revents: 0 }; 4 + 2 * MOST_RAILS];
        let watched = &mut watched[..own.len() + self.channels.len() + self.device_events.len()];
        for (index, (entry, descriptor)) in watched.iter_mut().zip(descriptors).enumerate() {
            entry.fd = descriptor.filter(|_| self.hung_up.load(Relaxed) >> index & 1 == 0).unwrap_or(-1);
        }
        let timeout = timeout.map(|time| TimeSpec::from(time.min(Duration::from_secs(86_400))));
        let timeout = timeout.as_ref().map_or(std::ptr::null(), |time| time.as_ref());
        // SAFETY: the array and the time-out outlive the call, which skips negative descriptors.
        unsafe { libc::ppoll(watched.as_mut_ptr(), watched.len() as _, timeout, std::ptr::null()) };
        let mut woken = Woken::default();
        for (index, entry) in watched.iter().enumerate().filter(|(_, entry)| entry.revents != 0) {
            if entry.revents & (libc::POLLERR | libc::POLLHUP) != 0 {
                self.hung_up.fetch_or(1 << index, Relaxed);
            }
            if index == 0 {
                let _ = nix::unistd::read(&self.bell, &mut [0; 8]);
                woken.traffic = true;
            } else if let Some(alarm) = self.streams.as_ref().filter(|_| index == 1) {
                alarm.take();
                woken.traffic = true;
            } else if let Some(channel) = index.checked_sub(own.len()).and_then(|it| self.channels.get(it)) {
                channel.drain();
                woken.traffic = true;
            } else {
                woken.contact = true;
            }
        }
        woken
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
            channels: Vec::new(),
            streams: None,
            side_channel: None,
            device_events: vec![events.as_raw_fd()],
            inspectors: None,
            hung_up: Arc::default(),
        };
        drop(device);
        assert!(alarms.wait(None).contact);
        assert!(!alarms.clone().wait(Some(Duration::ZERO)).contact);
    }
}
