//! Settings, and how they are read from `PORTCULLIS_` variables.

use std::ffi::OsString;
use std::fmt;
use std::net::Ipv4Addr;
use std::ops::RangeInclusive;
use std::time::Duration;

use tracing::level_filters::LevelFilter;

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
}

/// The name that `PORTCULLIS_FABRIC` takes.
impl fmt::Display for FabricKind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Verbs => "verbs",
            Self::SharedMemory => "shm",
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
    /// `PORTCULLIS_DEVICE`: the adapter, as `NAME` or `NAME:PORT`. By default, the nearest that works.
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
    /// `PORTCULLIS_TIMEOUT`: how long a host or a link may be silent before its peers have failed.
    /// It is from a second to an hour.
    pub timeout: Duration,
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
    pub(crate) secret: Option<SecretText>,
    pub(crate) log: Option<LevelFilter>,
    /// `PORTCULLIS_FLUSH`: whether the NCCL plugin flushes what it receives into a GPU's memory.
    #[doc(hidden)]
    pub flush: bool,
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
            explain_after: Some(EXPLAIN_AFTER),
            stats: false,
            overflow_size: 16 << 20,
            shares: true,
            secret: None,
            log: None,
            flush: true,
        }
    }
}

const PREFIX: &str = "PORTCULLIS_";

const EXPLAIN_AFTER: Duration = Duration::from_secs(60);
const SOONEST_EXPLANATION: Duration = Duration::from_millis(10);

/// Stores a value, or returns `None` if it makes no sense.
type Store = fn(&mut Settings, &str) -> Option<()>;

/// Each variable's name, what it takes, and how it is stored.
const VARIABLES: &[(&str, &str, Store)] = &[
    ("FABRIC", "auto, verbs or shm", |settings, text| {
        let names =
            [("auto", None), ("verbs", Some(FabricKind::Verbs)), ("shm", Some(FabricKind::SharedMemory))];
        one_of(text, &names).map(|fabric| settings.fabric = fabric)
    }),
    ("DEVICE", "a device name", |settings, text| {
        settings.device = Some(text.to_owned());
        Some(())
    }),
    ("ADDRESS", "an IPv4 address of this host", |settings, text| {
        text.parse().ok().map(|address| settings.address = Some(address))
    }),
    ("TRAFFIC_CLASS", "a number from 0 to 255, such as 104 for DSCP 26", |settings, text| {
        byte(text).map(|class| settings.traffic_class = class)
    }),
    ("SERVICE_LEVEL", "a number from 0 to 15", |settings, text| {
        byte(text).filter(|&level| level < 16).map(|level| settings.service_level = level)
    }),
    ("PROGRESS", "auto, dedicated or manual", |settings, text| {
        use ProgressMode::{Auto, Dedicated, Manual};
        one_of(text, &[("auto", Auto), ("dedicated", Dedicated), ("manual", Manual)])
            .map(|mode| settings.progress = mode)
    }),
    ("TIMEOUT", "a time from 1s to 1h, such as 30s", |settings, text| {
        duration(text).filter(|time| Settings::TIMEOUTS.contains(time)).map(|time| settings.timeout = time)
    }),
    ("EXPLAIN_AFTER", "off, or a time from 10ms, such as 5m", |settings, text| {
        let timed = duration(text).filter(|time| *time >= SOONEST_EXPLANATION).map(Some);
        let switched = || switch(text).map(|on| on.then_some(EXPLAIN_AFTER));
        timed.or_else(switched).map(|time| settings.explain_after = time)
    }),
    ("STATS", "on or off", |settings, text| switch(text).map(|on| settings.stats = on)),
    ("OVERFLOW", "a size from 1k to 2G, such as 64M", |settings, text| {
        let size = parse_size::Config::new().with_binary().parse_size(text).ok()? as usize;
        Settings::OVERFLOW_SIZES.contains(&size).then(|| settings.overflow_size = size)
    }),
    ("SHARES", "on or off", |settings, text| switch(text).map(|on| settings.shares = on)),
    ("SECRET", "any text", |settings, text| {
        settings.set_secret(text);
        Some(())
    }),
    ("FLUSH", "auto, read or off", |settings, text| {
        switch(text).or_else(|| one_of(text, &[("auto", true), ("read", true)])).map(|on| settings.flush = on)
    }),
    ("LOG", "off, error, warn, info, debug or trace", |settings, text| {
        let switched = switch(text).map(|on| if on { LevelFilter::DEBUG } else { LevelFilter::OFF });
        switched.or_else(|| text.parse().ok()).map(|level| settings.log = Some(level))
    }),
];

fn one_of<T: Copy>(text: &str, names: &[(&str, T)]) -> Option<T> {
    names.iter().find(|(name, _)| name.eq_ignore_ascii_case(text)).map(|&(_, value)| value)
}

fn switch(text: &str) -> Option<bool> {
    let among = |names: [&str; 5]| names.iter().any(|name| name.eq_ignore_ascii_case(text));
    let on = among(["1", "on", "yes", "y", "true"]);
    (on || among(["0", "off", "no", "n", "false"])).then_some(on)
}

/// Switches' manuals often give a traffic class in hexadecimal.
fn byte(text: &str) -> Option<u8> {
    match text.to_ascii_lowercase().strip_prefix("0x") {
        Some(digits) => u8::from_str_radix(digits, 16).ok(),
        None => text.parse().ok(),
    }
}

/// A bare number is seconds.
fn duration(text: &str) -> Option<Duration> {
    match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(&text.to_ascii_lowercase()).ok(),
    }
}

impl Settings {
    pub(crate) const OVERFLOW_SIZES: RangeInclusive<usize> = 1 << 10..=2 << 30;
    const TIMEOUTS: RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::from_secs(3600);

    /// The defaults, changed by this process's `PORTCULLIS_` variables. An empty one counts as unset.
    ///
    /// # Errors
    ///
    /// [`Setting`](crate::ErrorKind::Setting) for a value that makes no sense, or a misspelt name.
    pub fn from_env() -> Result<Self> {
        Self::from_variables(std::env::vars_os())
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
        match self.explain_after {
            Some(time) if time < SOONEST_EXPLANATION => {
                Err(error!(Setting, "`explain_after` is {time:?}, but takes None, or a time from 10ms"))
            }
            _ => Ok(()),
        }
    }

    fn from_variables(variables: impl Iterator<Item = (OsString, OsString)>) -> Result<Self> {
        let mut settings = Self::default();
        for (name, value) in variables {
            let Some(name) = name.to_str().and_then(|name| name.strip_prefix(PREFIX)) else { continue };
            let Some((_, expected, store)) = VARIABLES.iter().find(|(known, ..)| *known == name) else {
                refuse_if_misspelt(name)?;
                continue;
            };
            let text = value.to_string_lossy();
            if !text.trim().is_empty() && store(&mut settings, text.trim()).is_none() {
                return Err(error!(Setting, "{PREFIX}{name} is {text:?}, but takes {expected}"));
            }
        }
        Ok(settings)
    }

    /// Sends the log to standard error if that was asked for, and the program has no subscriber of its own.
    #[doc(hidden)]
    pub fn start_log(&self) {
        if let Some(level) = self.log {
            let _ = tracing_subscriber::fmt().with_max_level(level).with_writer(std::io::stderr).try_init();
        }
    }
}

/// A name far from all of ours may be a script's own, such as `PORTCULLIS_HOME`, and is let through.
fn refuse_if_misspelt(name: &str) -> Result<()> {
    let upper = name.to_ascii_uppercase();
    let is_near = |&(distance, known): &(usize, &str)| {
        distance <= known.len() / 3
            || upper.starts_with(known)
            || (upper.len() > 2 && known.starts_with(&upper))
    };
    let distances = VARIABLES.iter().map(|(known, ..)| (strsim::damerau_levenshtein(known, &upper), *known));
    distances.filter(is_near).min().map_or(Ok(()), |(_, nearest)| {
        Err(error!(Setting, "{PREFIX}{name} is not a setting; did you mean {PREFIX}{nearest}?"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(name: &str, value: &str) -> Result<Settings> {
        Settings::from_variables([(name.into(), value.into())].into_iter())
    }

    #[test]
    fn values_are_taken_as_people_type_them() {
        assert_eq!(read("PORTCULLIS_FABRIC", " SHM ").unwrap().fabric, Some(FabricKind::SharedMemory));
        assert_eq!(read("PORTCULLIS_FABRIC", "").unwrap().fabric, None);
        assert!(read("PORTCULLIS_STATS", "ON").unwrap().stats);
        for text in ["104", "0x68"] {
            assert_eq!(read("PORTCULLIS_TRAFFIC_CLASS", text).unwrap().traffic_class, 104);
        }
        assert_eq!(read("PORTCULLIS_SERVICE_LEVEL", "15").unwrap().service_level, 15);
        for text in ["64k", "64K", "64 KiB", "64kb", "65536", "0.0625M"] {
            assert_eq!(read("PORTCULLIS_OVERFLOW", text).unwrap().overflow_size, 64 << 10, "{text}");
        }
        for (text, time) in
            [("OFF", None), ("0", None), ("on", Some(60)), ("1", Some(1)), ("5 min", Some(300))]
        {
            let expected = time.map(Duration::from_secs);
            assert_eq!(read("PORTCULLIS_EXPLAIN_AFTER", text).unwrap().explain_after, expected, "{text}");
        }
        for text in ["90", "90s", "1m 30s", "90 S"] {
            assert_eq!(read("PORTCULLIS_TIMEOUT", text).unwrap().timeout, Duration::from_secs(90), "{text}");
        }
    }

    #[test]
    fn a_wrong_value_is_refused_with_the_right_ones() {
        let error = read("PORTCULLIS_FABRIC", "tcp").unwrap_err();
        assert_eq!(error.to_string(), "PORTCULLIS_FABRIC is \"tcp\", but takes auto, verbs or shm");
        assert!(read("PORTCULLIS_TRAFFIC_CLASS", "256").is_err());
        assert!(read("PORTCULLIS_SERVICE_LEVEL", "16").is_err());
    }

    #[test]
    fn a_misspelt_name_is_refused_with_the_nearest() {
        for (typed, meant) in [
            ("FABIRC", "FABRIC"),
            ("fabric", "FABRIC"),
            ("TIME_OUT", "TIMEOUT"),
            ("LOG_LEVEL", "LOG"),
            ("OVERFLOW_SIZE", "OVERFLOW"),
            ("DEV", "DEVICE"),
            ("EXPLAIN", "EXPLAIN_AFTER"),
        ] {
            let error = read(&format!("{PREFIX}{typed}"), "1").unwrap_err();
            assert!(error.to_string().ends_with(&format!("did you mean {PREFIX}{meant}?")), "{error}");
        }
        assert!(read("PORTCULLIS_HOME", "/opt").is_ok());
    }

    #[test]
    fn a_field_out_of_range_is_refused_as_its_variable_is() {
        for timeout in [Duration::ZERO, Duration::MAX] {
            let error = crate::Node::open(&Settings { timeout, ..Settings::default() }).unwrap_err();
            assert!(error.to_string().ends_with("but takes a time from 1s to 1h"), "{error}");
        }
        assert!(Settings { explain_after: Some(Duration::ZERO), ..Settings::default() }.check().is_err());
    }

    #[test]
    fn the_secret_is_never_printed() {
        assert!(!format!("{:?}", read("PORTCULLIS_SECRET", "hunter2").unwrap()).contains("hunter2"));
    }
}
