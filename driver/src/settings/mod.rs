//! What a node is opened with. [`variables`] reads it from the environment.

mod network;
pub mod spelling;
mod variables;

use std::fmt;
use std::net::Ipv4Addr;
use std::ops::RangeInclusive;
use std::time::Duration;

use tracing::level_filters::LevelFilter;

pub(crate) use self::network::Network;
use crate::Result;
use crate::error::error;

/// A way of moving bytes between two processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FabricKind {
    /// Reliable queue pairs on an RDMA adapter.
    Verbs,
    /// Shared memory, within one host.
    SharedMemory,
    /// TCP, for hosts with no adapter. It is never chosen unasked.
    Tcp,
}

/// The name that `PORTCULLIS_FABRIC` takes.
impl fmt::Display for FabricKind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Verbs => "verbs",
            Self::SharedMemory => "shm",
            Self::Tcp => "tcp",
        })
    }
}

/// Who makes progress while no thread of the application is inside the library.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ProgressMode {
    /// A helper thread takes over, and sleeps when there is nothing to do.
    #[default]
    Auto,
    /// A helper thread takes over, and never sleeps. Give it a core.
    Dedicated,
    /// Nobody. There is no helper thread.
    Manual,
}

/// How a [`Node`](crate::Node) is opened. The defaults suit nearly everyone.
///
/// ```
/// let mut settings = portcullis::Settings::from_env()?;
/// settings.timeout = std::time::Duration::from_secs(30);
/// let job = portcullis::Job::join_with(&settings)?;
/// # Ok::<(), portcullis::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// `PORTCULLIS_FABRIC`: the only fabric to use. By default it is chosen for each peer.
    pub fabric: Option<FabricKind>,
    /// `PORTCULLIS_DEVICE`: the adapters, as a list of `NAME` or `NAME:PORT`. Those after a `^` are left out.
    /// By default, all that work.
    pub device: Option<String>,
    /// `PORTCULLIS_ADDRESS`: this host's address in process ids. By default, the adapter's.
    pub address: Option<Ipv4Addr>,
    /// The [`ProcessId::port`](crate::ProcessId::port) to take. By default, any free one.
    pub port: Option<u16>,
    /// `PORTCULLIS_TRAFFIC_CLASS`: the traffic class of RDMA packets. On RoCE v2 it is four times the DSCP.
    pub traffic_class: u8,
    /// `PORTCULLIS_SERVICE_LEVEL`: their InfiniBand service level, from 0 to 15.
    pub service_level: u8,
    /// `PORTCULLIS_PROGRESS`: who makes progress while the program computes.
    pub progress: ProgressMode,
    /// `PORTCULLIS_TIMEOUT`: how long a host or a link may be silent before another path is looked for.
    /// It is from a second to an hour.
    pub timeout: Duration,
    /// `PORTCULLIS_OUTAGE`: how long a peer is then waited for while no path reaches it. It is at most a week.
    pub outage: Duration,
    /// `PORTCULLIS_CONNECTIONS`: beyond how many connections idle ones are closed. With `None` it is 4,096, or
    /// two fifths of the limit on open files if that is less.
    pub connections: Option<usize>,
    /// `PORTCULLIS_EXPLAIN_AFTER`: how long a wait may last before its explanation is logged, if ever.
    /// It is at least 10 ms.
    pub explain_after: Option<Duration>,
    /// `PORTCULLIS_STATS`: whether totals are printed to standard error on closing.
    pub stats: bool,
    /// `PORTCULLIS_OVERFLOW`: a rank's room, in bytes, for tagged messages that it has yet to receive.
    /// It is from 1 KiB to 2 GiB.
    pub overflow_size: usize,
    /// `PORTCULLIS_SHARES`: whether each sender has a share of that room, and waits beyond it.
    pub shares: bool,
    /// `PORTCULLIS_ADDRESS`, where it is no IPv4 address.
    pub(crate) network: Option<Network>,
    /// `PORTCULLIS_IPV6_HOSTS`: the names or addresses of IPv6 hosts that a bare nid may stand for.
    pub(crate) hosts: Vec<String>,
    /// `PORTCULLIS_PKEY`: the InfiniBand partition.
    pub(crate) partition_key: Option<u16>,
    pub(crate) secret: Option<SecretText>,
    pub(crate) log: Option<LevelFilter>,
    /// `PORTCULLIS_FLUSH`: whether the NCCL plugin flushes what it receives into a GPU's memory.
    #[doc(hidden)]
    pub flush: bool,
    /// `PORTCULLIS_QUEUE_PAIRS`: over how many queue pairs the NCCL plugin spreads a large send.
    pub(crate) queue_pairs: u8,
}

/// Text that never shows in a log.
#[derive(Clone)]
pub(crate) struct SecretText(pub(crate) String);

impl fmt::Debug for SecretText {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("(hidden)")
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            fabric: None,
            device: None,
            address: None,
            port: None,
            traffic_class: 0,
            service_level: 0,
            progress: ProgressMode::Auto,
            timeout: Duration::from_secs(10),
            outage: Duration::from_secs(300),
            connections: None,
            explain_after: Some(EXPLAIN_AFTER),
            stats: false,
            overflow_size: 16 << 20,
            shares: true,
            network: None,
            hosts: Vec::new(),
            partition_key: None,
            secret: None,
            log: None,
            flush: true,
            queue_pairs: 4,
        }
    }
}

const EXPLAIN_AFTER: Duration = Duration::from_secs(60);
const SOONEST_EXPLANATION: Duration = Duration::from_millis(10);

impl Settings {
    pub(crate) const OVERFLOW_SIZES: RangeInclusive<usize> = 1 << 10..=2 << 30;
    pub(crate) const MOST_QUEUE_PAIRS: u8 = 8;
    const TIMEOUTS: RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::from_secs(3600);
    const LONGEST_OUTAGE: Duration = Duration::from_secs(7 * 24 * 3600);

    /// The defaults, changed by this process's `PORTCULLIS_` variables. An empty one counts as unset.
    ///
    /// # Errors
    ///
    /// [`Setting`](crate::ErrorKind::Setting) for a value that makes no sense, or a misspelt name.
    pub fn from_env() -> Result<Self> {
        variables::read(std::env::vars_os())
    }

    /// Sets what peers must know to connect, as `PORTCULLIS_SECRET` does.
    pub fn set_secret(&mut self, secret: &str) {
        self.secret = Some(SecretText(secret.to_owned()));
    }

    /// Holds fields that a program has set to the ranges of their variables.
    pub(crate) fn check(&self) -> Result<()> {
        if !Self::TIMEOUTS.contains(&self.timeout) {
            return Err(error!(Setting, "`timeout` is {:?}, but takes a time from 1s to 1h", self.timeout));
        }
        if self.outage > Self::LONGEST_OUTAGE {
            return Err(error!(Setting, "`outage` is {:?}, but takes a time up to 168h", self.outage));
        }
        match self.explain_after {
            Some(time) if time < SOONEST_EXPLANATION => {
                Err(error!(Setting, "`explain_after` is {time:?}, but takes None, or a time from 10ms"))
            }
            _ => Ok(()),
        }
    }

    /// Sends the log to standard error if that was asked for, and the program has no subscriber of its own.
    #[doc(hidden)]
    pub fn start_log(&self) {
        if let Some(level) = self.log {
            let _ = tracing_subscriber::fmt().with_max_level(level).with_writer(std::io::stderr).try_init();
        }
    }
}
