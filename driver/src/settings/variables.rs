//! The `PORTCULLIS_` variables: their names, and what each takes.

use std::ffi::OsString;
use std::net::{IpAddr, Ipv4Addr};

use tracing::level_filters::LevelFilter;

use super::spelling::{bare, byte, duration, number, one_of, switch};
use super::{EXPLAIN_AFTER, FabricKind, Network, ProgressMode, SOONEST_EXPLANATION, Settings};
use crate::Result;
use crate::error::error;

const PREFIX: &str = "PORTCULLIS_";

/// Stores a value, or returns `None` if it makes no sense.
type Store = fn(&mut Settings, &str) -> Option<()>;

/// Each variable's name, what it takes, and how it is stored.
const VARIABLES: &[(&str, &str, Store)] = &[
    ("FABRIC", "auto, verbs, shm or tcp", |settings, text| {
        let names = [
            ("verbs ibverbs rdma", FabricKind::Verbs),
            ("shm sm shmem shared-memory", FabricKind::SharedMemory),
            ("tcp socket sockets", FabricKind::Tcp),
        ];
        one_of(text, &names).map(|fabric| settings.fabric = Some(fabric))
    }),
    ("DEVICE", "a list of devices", |settings, text| {
        settings.device = Some(text.to_owned());
        Some(())
    }),
    (
        "ADDRESS",
        "an address of this host, a subnet such as 10.1.0.0/16, or an interface",
        |settings, text| {
            let named = one_of(text, &[("localhost", Ipv4Addr::LOCALHOST), ("any", Ipv4Addr::UNSPECIFIED)]);
            match named.map(|address| Network::Address(address.into())).or_else(|| Network::parse(text))? {
                // Peers could not call 0.0.0.0, which elsewhere means any address.
                Network::Address(address) if address.is_unspecified() => {}
                Network::Address(IpAddr::V4(address)) => settings.address = Some(address),
                network => settings.network = Some(network),
            }
            Some(())
        },
    ),
    ("IPV6_HOSTS", "a list of names or addresses", |settings, text| {
        settings.hosts = text.split([',', ' ']).filter(|name| !name.is_empty()).map(str::to_owned).collect();
        Some(())
    }),
    ("PKEY", "a partition key from 0x0001 to 0xffff", |settings, text| {
        number(text).filter(|key| key & 0x7fff != 0).map(|key| settings.partition_key = Some(key))
    }),
    ("TRAFFIC_CLASS", "a number from 0 to 255, such as 104 for DSCP 26", |settings, text| {
        byte(text).map(|class| settings.traffic_class = class)
    }),
    ("SERVICE_LEVEL", "a number from 0 to 15", |settings, text| {
        byte(text).filter(|&level| level < 16).map(|level| settings.service_level = level)
    }),
    ("PROGRESS", "auto, dedicated or manual", |settings, text| {
        use ProgressMode::{Auto, Dedicated, Manual};
        let switched = switch(text).map(|on| if on { Auto } else { Manual });
        let named = || one_of(text, &[("dedicated", Dedicated), ("manual", Manual)]);
        switched.or_else(named).map(|mode| settings.progress = mode)
    }),
    ("TIMEOUT", "a time from 1s to 1h, such as 30s", |settings, text| {
        duration(text).filter(|time| Settings::TIMEOUTS.contains(time)).map(|time| settings.timeout = time)
    }),
    ("OUTAGE", "off, or a time up to 168h, such as 10m", |settings, text| {
        let time = duration(text).or_else(|| (!switch(text)?).then_some(std::time::Duration::ZERO));
        time.filter(|&time| time <= Settings::LONGEST_OUTAGE).map(|time| settings.outage = time)
    }),
    ("CONNECTIONS", "a number, such as 1000", |settings, text| {
        text.parse().ok().map(|count| settings.connections = Some(count))
    }),
    ("EXPLAIN_AFTER", "off, or a time from 10ms, such as 5m", |settings, text| {
        settings.explain_after = match duration(text) {
            Some(time) if time.is_zero() => None,
            Some(time) if time >= SOONEST_EXPLANATION => Some(time),
            _ => switch(text)?.then_some(EXPLAIN_AFTER),
        };
        Some(())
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
        switch(text).or_else(|| one_of(text, &[("read", true)])).map(|on| settings.flush = on)
    }),
    ("QUEUE_PAIRS", "a number from 1 to 8", |settings, text| {
        let count = byte(text).filter(|count| (1..=Settings::MOST_QUEUE_PAIRS).contains(count));
        count.map(|count| settings.queue_pairs = count)
    }),
    ("LOG", "off, error, warn, info, debug or trace", |settings, text| {
        log_level(text).map(|level| settings.log = Some(level))
    }),
];

/// It takes the names that syslog, Python, NCCL and `RUST_LOG` use.
fn log_level(text: &str) -> Option<LevelFilter> {
    let text = text.strip_prefix("portcullis=").unwrap_or(text);
    let synonyms = [
        ("quiet silent", LevelFilter::OFF),
        ("err errors fatal critical", LevelFilter::ERROR),
        ("warning warnings", LevelFilter::WARN),
        ("information notice", LevelFilter::INFO),
        ("verbose", LevelFilter::DEBUG),
        ("all", LevelFilter::TRACE),
    ];
    let switched = switch(text).map(|on| if on { LevelFilter::DEBUG } else { LevelFilter::OFF });
    switched.or_else(|| one_of(text, &synonyms)).or_else(|| text.parse().ok())
}

/// The defaults, changed by these variables.
pub(super) fn read(variables: impl Iterator<Item = (OsString, OsString)>) -> Result<Settings> {
    let mut settings = Settings::default();
    for (name, value) in variables {
        let Some(name) = name.to_str().and_then(|name| name.strip_prefix(PREFIX)) else { continue };
        let Some((_, expected, store)) = VARIABLES.iter().find(|(known, ..)| *known == name) else {
            refuse_if_misspelt(name)?;
            continue;
        };
        let typed = value.to_string_lossy();
        let text = match bare(&typed) {
            // Every character of a secret counts.
            _ if name == "SECRET" => typed.trim(),
            text if one_of(text, &[("auto automatic default", ())]).is_some() => "",
            text => text,
        };
        if !text.is_empty() && store(&mut settings, text).is_none() {
            return Err(error!(Setting, "{PREFIX}{name} is {typed:?}, but takes {expected}"));
        }
    }
    Ok(settings)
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
    use std::time::Duration;

    use super::*;

    fn read(name: &str, value: &str) -> Result<Settings> {
        super::read([(name.into(), value.into())].into_iter())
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
    fn auto_and_default_leave_every_setting_but_the_secret_unset() {
        let unset = format!("{:?}", Settings::default());
        for (name, ..) in VARIABLES {
            for text in ["auto", "Default", "\"AUTO\"", "''"] {
                let settings = read(&format!("{PREFIX}{name}"), text).unwrap();
                assert_eq!(format!("{settings:?}") == unset, *name != "SECRET", "{name}={text}");
            }
        }
        assert_eq!(read("PORTCULLIS_SECRET", " 'Quoted'\r\n").unwrap().secret.unwrap().0, "'Quoted'");
    }

    #[test]
    fn usual_synonyms_mean_what_the_documented_values_do() {
        for (name, typed, documented) in [
            ("LOG", "WARNING", "warn"),
            ("LOG", "err", "error"),
            ("LOG", "verbose", "debug"),
            ("LOG", "none", "off"),
            ("LOG", "portcullis=trace", "trace"),
            ("FABRIC", "RDMA", "verbs"),
            ("FABRIC", "Shared Memory", "shm"),
            ("FABRIC", "\"shm\"\r", "shm"),
            ("ADDRESS", "192.0.2.7/24", "192.0.2.7"),
            ("ADDRESS", "localhost", "127.0.0.1"),
            ("ADDRESS", "0.0.0.0", ""),
            ("PROGRESS", "off", "manual"),
            ("TIMEOUT", "' 1.5 minutes '", "90"),
            ("EXPLAIN_AFTER", "never", "off"),
            ("EXPLAIN_AFTER", "0s", "off"),
            ("SHARES", "Disabled", "off"),
            ("FLUSH", "READ", ""),
        ] {
            let shown = |text| format!("{:?}", read(&format!("{PREFIX}{name}"), text).unwrap());
            assert_eq!(shown(typed), shown(documented), "{name}={typed}");
        }
    }

    #[test]
    fn a_wrong_value_is_refused_with_the_right_ones() {
        let error = read("PORTCULLIS_FABRIC", "udp").unwrap_err();
        assert_eq!(error.to_string(), "PORTCULLIS_FABRIC is \"udp\", but takes auto, verbs, shm or tcp");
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
