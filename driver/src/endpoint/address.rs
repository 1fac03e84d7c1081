//! The name of an endpoint.

use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;

use super::service::MOST_ENDPOINTS;
use crate::error::error;
use crate::{Error, ProcessId};

/// The name of an [`Endpoint`](super::Endpoint): its node's id, and its number there.
///
/// It prints and parses as `192.0.2.1:40000/2`. A node's first endpoint has the number 0, which is left out, so a
/// [`ProcessId`] serves as its address.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Address(u64);

impl Address {
    /// The number takes bits that an id leaves free.
    #[inline(always)]
    pub(super) fn new(node: ProcessId, number: u16) -> Self {
        Self(node.to_bits() | u64::from(number) << 16)
    }

    /// Its node.
    #[inline(always)]
    pub fn node(self) -> ProcessId {
        ProcessId::from_bits(self.0)
    }

    /// Which endpoint of that node it is.
    #[inline(always)]
    pub fn number(self) -> u16 {
        (self.0 >> 16) as u16
    }

    /// The endpoint with this number of the node that listens there, if there can be one.
    #[doc(hidden)]
    pub fn at(socket: SocketAddr, number: u32) -> Option<Self> {
        let is_sound =
            number < MOST_ENDPOINTS.into() && !socket.ip().is_unspecified() && !socket.ip().is_multicast();
        is_sound.then(|| Self::new(ProcessId::at(socket.ip(), socket.port()), number as u16))
    }

    /// It is never 0, and means something only in this process.
    #[doc(hidden)]
    #[inline(always)]
    pub fn to_bits(self) -> u64 {
        self.0
    }

    #[doc(hidden)]
    #[inline(always)]
    pub fn from_bits(bits: u64) -> Self {
        Self(bits)
    }
}

impl From<ProcessId> for Address {
    fn from(node: ProcessId) -> Self {
        Self::new(node, 0)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.number() {
            0 => self.node().fmt(formatter),
            number => write!(formatter, "{}/{number}", self.node()),
        }
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let (node, number) = text.split_once('/').unwrap_or((text, "0"));
        let parse = || Self::at(node.parse().ok()?, number.parse().ok()?);
        parse().ok_or_else(|| {
            error!(
                InvalidArgument,
                "{text:?} is no endpoint's address, such as 192.0.2.1:40000 or 192.0.2.1:40000/2"
            )
        })
    }
}
