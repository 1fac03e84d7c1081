//! A rail: one port of an open adapter. Also which of a machine's ports may be rails, and why the others may not.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use portcullis_verbs::{self as verbs, AnyAdapter, Device, Hardware, Port};

use crate::error::error;
use crate::{Result, Settings};

/// Addresses come and go, but reading them for each of a thousand connections would be slow.
const SURVEY_LASTS: Duration = Duration::from_secs(1);

/// An open adapter, and the port to use.
pub(crate) struct Rail {
    pub device: Device<AnyAdapter>,
    /// The port, as it was when opened.
    pub port: Port,
    /// The place of our partition key in the port's table, and the key.
    pub partition: (u16, u16),
    latest: Mutex<(Instant, Port)>,
}

/// A port or a device that is not used, and why.
#[derive(Clone, Debug)]
pub(crate) struct PassedOver {
    pub name: String,
    pub reason: String,
}

/// What a machine has, in the kernel's order.
#[derive(Default)]
pub(crate) struct Survey {
    pub rails: Vec<Rail>,
    pub passed_over: Vec<PassedOver>,
}

impl Rail {
    pub(crate) fn new(adapter: AnyAdapter, port: Option<u8>, settings: &Settings) -> verbs::Result<Self> {
        let device = Device::new(adapter);
        let port = device.description().choose_port(port)?.clone();
        let partition = port
            .partition(settings.partition_key)
            .map_err(|reason| verbs::Error::Unusable { device: device.description().name.clone(), reason })?;
        Ok(Self { device, latest: Mutex::new((Instant::now(), port.clone())), port, partition })
    }

    /// As `NAME:PORT`.
    pub(crate) fn name(&self) -> String {
        format!("{}:{}", self.device.description().name, self.port.number)
    }

    /// The port as it is now. One that has lost its addresses counts as down, and keeps its last, for they may return.
    pub(crate) fn current(&self) -> Port {
        let (time, port) = &mut *self.latest.lock();
        if (!port.active || time.elapsed() > SURVEY_LASTS)
            && let Some(fresh) = self.device.survey_port(port.number)
        {
            match fresh.best_gid().is_some_and(|gid| gid.reach >= self.best_reach()) {
                true => *port = fresh,
                false => port.active = false,
            }
            *time = Instant::now();
        }
        port.clone()
    }

    fn best_reach(&self) -> verbs::Reach {
        self.port.best_gid().map_or(verbs::Reach::Foreign, |gid| gid.reach)
    }
}

/// `PORTCULLIS_DEVICE`: devices or ports, either to use or, after a `^`, not to.
#[derive(Debug, Default, PartialEq)]
struct Selection<'a> {
    included: Vec<(&'a str, Option<u8>)>,
    excluded: Vec<(&'a str, Option<u8>)>,
}

impl<'a> Selection<'a> {
    fn parse(text: &'a str) -> Result<Self> {
        let mut selection = Self::default();
        for item in text.split(',').map(str::trim).filter(|item| !item.is_empty()) {
            let is_excluded = item.starts_with('^') || !selection.excluded.is_empty();
            // NCCL marks an exact name with `=`, and `rdma link` prints NAME/PORT.
            let item = item.trim_start_matches(['^', '=', ' ']);
            let refuse =
                || error!(Setting, "the device {item:?} should be NAME or NAME:PORT, such as mlx5_0:1");
            let place = match item.split_once([':', '/']) {
                Some((name, port)) => (name.trim(), Some(port.trim().parse().map_err(|_| refuse())?)),
                None if item.is_empty() || item.contains(' ') => return Err(refuse()),
                None => (item, None),
            };
            if is_excluded { &mut selection.excluded } else { &mut selection.included }.push(place);
        }
        Ok(selection)
    }

    /// Whether a port may be used. With `None`, whether any of the device's may.
    fn allows(&self, name: &str, port: Option<u8>) -> bool {
        let is_it = |listed: &str| listed.eq_ignore_ascii_case(name);
        let includes = |&(listed, number): &(_, Option<u8>)| {
            is_it(listed) && (number.is_none() || port.is_none() || number == port)
        };
        let excludes =
            |&(listed, number): &(_, Option<u8>)| is_it(listed) && (number.is_none() || number == port);
        (self.included.is_empty() || self.included.iter().any(includes))
            && !self.excluded.iter().any(excludes)
    }
}

const EXCLUDED: &str = "PORTCULLIS_DEVICE leaves it out";

impl Survey {
    /// Opens every port that works and that the settings allow. One whose addresses are unlikely to lead to
    /// another host is a rail only if it was named, or if there is no other.
    pub(crate) fn take(settings: &Settings) -> Result<Self> {
        let selection = Selection::parse(settings.device.as_deref().unwrap_or_default())?;
        let (present, mut survey) = (Hardware::names(), Self::default());
        let is_absent = |name: &&str| !present.iter().any(|it| it.eq_ignore_ascii_case(name));
        if let Some(name) = selection.included.iter().map(|&(name, _)| name).find(is_absent) {
            let unknown = verbs::Error::UnknownDevice { name: name.to_owned(), present: present.clone() };
            return Err(if present.is_empty() { verbs::Error::NoDevice } else { unknown }.into());
        }
        for name in &present {
            match selection.allows(name, None) {
                true => survey.add_device(name, &selection, settings),
                false => survey.pass_over(name.clone(), EXCLUDED),
            }
        }
        if selection.included.is_empty() && survey.rails.iter().any(|rail| rail.port.doubt().is_none()) {
            for rail in Vec::from_iter(survey.rails.extract_if(.., |rail| rail.port.doubt().is_some())) {
                survey.pass_over(rail.name(), rail.port.doubt().unwrap_or_default());
            }
        }
        Ok(survey)
    }

    fn add_device(&mut self, name: &str, selection: &Selection<'_>, settings: &Settings) {
        let mut opened = match Hardware::open(name) {
            Ok(adapter) => Some(adapter),
            Err(cause) => return self.pass_over(name.to_owned(), cause),
        };
        let ports =
            opened.iter().flat_map(|it| &verbs::Adapter::description(it).ports).map(|port| port.number);
        let named = selection.included.iter().filter(|(it, _)| it.eq_ignore_ascii_case(name));
        for number in std::collections::BTreeSet::from_iter(ports.chain(named.filter_map(|&(_, port)| port)))
        {
            let place = format!("{name}:{number}");
            if !selection.allows(name, Some(number)) {
                self.pass_over(place, EXCLUDED);
                continue;
            }
            // Each rail opens the device for itself, so that it has the device's events to itself.
            let adapter = opened.take().map_or_else(|| Hardware::open(name), Ok);
            match adapter.and_then(|adapter| Rail::new(adapter.into(), Some(number), settings)) {
                Ok(rail) => self.rails.push(rail),
                Err(verbs::Error::Unusable { reason, .. }) => self.pass_over(place, reason),
                Err(cause) => self.pass_over(place, cause),
            }
        }
    }

    pub(crate) fn pass_over(&mut self, name: String, reason: impl ToString) {
        self.passed_over.push(PassedOver { name, reason: reason.to_string() });
    }

    /// Fails, with each port's reason, if there is no rail.
    pub(crate) fn check(&self) -> Result<()> {
        if !self.rails.is_empty() {
            return Ok(());
        }
        let reasons = self.passed_over.iter().map(|PassedOver { name, reason }| format!("{name}: {reason}"));
        Err(match Vec::from_iter(reasons).join("; ") {
            reasons if reasons.is_empty() => verbs::Error::NoDevice.into(),
            reasons => error!(Device, "no RDMA port is usable ({reasons})"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_names_the_ports_to_use_or_after_a_caret_those_not_to() {
        let ports = [("mlx5_0", 1), ("mlx5_0", 2), ("mlx5_1", 1), ("mlx5_10", 1)];
        for (text, expected) in [
            ("", "yyyy"),
            ("MLX5_1", "--y-"),
            ("=mlx5_0/2, mlx5_10,", "-y-y"),
            ("^mlx5_1", "yy-y"),
            ("^=mlx5_0:1,mlx5_1", "-y-y"),
            ("mlx5_0,^mlx5_0:2", "y---"),
        ] {
            let selection = Selection::parse(text).unwrap();
            let allows = |(name, port)| selection.allows(name, None) && selection.allows(name, Some(port));
            assert_eq!(
                String::from_iter(ports.map(|it| if allows(it) { 'y' } else { '-' })),
                expected,
                "{text}"
            );
        }
        for text in ["^", "mlx5_0:one", "mlx5_0 mlx5_1"] {
            assert!(Selection::parse(text).unwrap_err().to_string().contains("NAME or NAME:PORT"), "{text}");
        }
    }

    #[test]
    #[ignore = "needs a verbs device"]
    fn a_verbs_device_is_found_as_people_and_tools_spell_it() {
        let first = |device| {
            let survey = Survey::take(&Settings { device, ..Settings::default() }).unwrap();
            survey.check().map(|()| survey.rails[0].name())
        };
        let name = first(None).unwrap();
        for typed in [name.to_uppercase(), name.replace(':', "/"), format!("={}", name.replace(':', " : "))] {
            assert_eq!(first(Some(typed.clone())).unwrap(), name, "{typed}");
        }
        assert!(first(Some(format!("{name}9"))).unwrap_err().to_string().contains("it has no port 19"));
    }
}
