//! The limits of the message layer, and what follows from them.

use super::wire::HEADER_COST;
use crate::active::{FRAGMENT, WHOLE_PAYLOAD};
use crate::error::error;
use crate::{Result, Settings};

/// How messages travel, and how much may wait unreceived. Every rank of a job must give the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Options {
    /// The most bytes that travel with their header: up to 8 KiB, which is the default. The
    /// receiver reads longer messages.
    pub eager_size: usize,
    /// The most bytes that one read moves: from 1 KiB to 1 GiB, and 2 MiB by default.
    pub fragment_size: usize,
    /// A rank's room for messages that it has yet to receive: [`Settings::overflow_size`] by
    /// default. Each counts as 256 bytes, and an eager one as its length too.
    pub overflow_size: usize,
    /// The most sends that may await an ack: from 1 to
    /// 65,536, and 64 by default.
    pub send_slots: usize,
    /// Whether each sender has a share of every receiver's room: [`Settings::shares`] by default.
    /// Without shares, every overrun takes a job-wide recovery.
    pub shares: bool,
}

impl Options {
    /// The defaults under these settings.
    pub fn new(settings: &Settings) -> Self {
        Self {
            eager_size: WHOLE_PAYLOAD,
            fragment_size: FRAGMENT,
            overflow_size: settings.overflow_size,
            send_slots: 64,
            shares: settings.shares,
        }
    }

    /// The default overflow space grows with the job, so that each sender's share holds two of the longest eager messages.
    pub(super) fn for_ranks(self, ranks: u32) -> Self {
        let enough =
            (2 * (HEADER_COST + self.eager_size) * ranks as usize).min(*Settings::OVERFLOW_SIZES.end());
        let is_default = self.overflow_size == Settings::default().overflow_size;
        Self {
            overflow_size: if is_default { self.overflow_size.max(enough) } else { self.overflow_size },
            ..self
        }
    }

    /// Each option's name, value and bounds.
    pub(super) fn table(&self) -> [(&'static str, usize, usize, usize); 5] {
        let overflow = Settings::OVERFLOW_SIZES;
        [
            ("eager_size", self.eager_size, 0, WHOLE_PAYLOAD),
            ("fragment_size", self.fragment_size, 1 << 10, 1 << 30),
            ("overflow_size", self.overflow_size, *overflow.start(), *overflow.end()),
            ("send_slots", self.send_slots, 1, 1 << 16),
            ("shares", self.shares.into(), 0, 1),
        ]
    }

    pub(super) fn check(&self) -> Result<()> {
        match self.table().into_iter().find(|&(_, value, least, most)| value < least || value > most) {
            Some((name, value, least, most)) => Err(error!(
                InvalidArgument,
                "the message option `{name}` is {value}, but takes {least} to {most}"
            )),
            None => Ok(()),
        }
    }

    /// The longest eager message. Even a very small overflow space holds eight.
    pub(super) fn longest_eager(&self) -> usize {
        self.eager_size.min(self.overflow_size / 8)
    }

    /// The bytes that one of `ranks` senders is assured of at each receiver.
    pub(super) fn share(&self, ranks: usize) -> usize {
        if self.shares { self.overflow_size / ranks } else { 0 }
    }

    /// The unexpected headers at which a receiver is overrun. With shares, a quarter lie beyond them.
    pub(super) fn headers(&self) -> usize {
        let within = self.overflow_size / HEADER_COST;
        if self.shares { within + within / 4 } else { within }
    }

    /// The headers that a sender may leave unmatched beyond its share. It takes more than eight
    /// such senders to overrun a receiver.
    pub(super) fn headers_beyond_share(&self) -> usize {
        if self.shares { (self.overflow_size / HEADER_COST / 32).max(1) } else { usize::MAX }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn by_default_the_longest_eager_message_fits_a_share_in_any_job() {
        for ranks in [1, 2048, 16_384, 65_536] {
            let options = Options::new(&Settings::default()).for_ranks(ranks);
            // A quarter of a share may wait to be given back.
            assert!(options.share(ranks as usize) * 3 / 4 >= HEADER_COST + WHOLE_PAYLOAD, "{ranks}");
            assert!(options.check().is_ok() && options.for_ranks(ranks) == options);
        }
    }
}
