//! Which adapter and port a node uses.

use portcullis_topology::Locality;
use portcullis_verbs::{self as verbs, AnyAdapter, Device, Hardware, Port};

use crate::Result;
use crate::error::error;

/// An open adapter, and the port to use.
pub(crate) struct Rail {
    pub device: Device<AnyAdapter>,
    pub port: Port,
}

impl Rail {
    pub(crate) fn new(adapter: AnyAdapter, port: Option<u8>) -> Result<Self> {
        let device = Device::new(adapter);
        let port = device.description().choose_port(port)?.clone();
        Ok(Self { device, port })
    }

    /// Opens `wanted`, which is `NAME` or `NAME:PORT`; or else the nearest of the fastest adapters that work.
    pub(crate) fn choose(wanted: Option<&str>) -> Result<Self> {
        let open = |name: &str, port| Self::new(Hardware::open(name)?.into(), port);
        if let Some(wanted) = wanted {
            // NCCL marks an exact name with `=`, and `rdma link` prints NAME/PORT.
            let wanted = wanted.trim_start_matches('=');
            let Some((name, port)) = wanted.split_once([':', '/']) else { return open(wanted, None) };
            let refuse =
                |_| error!(Setting, "the device {wanted:?} should be NAME or NAME:PORT, such as mlx5_0:1");
            return open(name.trim(), Some(port.trim().parse().map_err(refuse)?));
        }
        let (mut rails, mut failure) = (Vec::new(), verbs::Error::NoDevice.into());
        for name in Hardware::names() {
            match open(&name, None) {
                Ok(rail) => rails.push(rail),
                Err(cause) => failure = cause,
            }
        }
        // A slower adapter is usually the management network's.
        let fastest = rails.iter().map(|rail| rail.port.speed).max().ok_or(failure)?;
        rails.retain(|rail| rail.port.speed == fastest);
        let names: Vec<&str> = rails.iter().map(|rail| rail.device.description().name.as_str()).collect();
        let nearest = if names.len() > 1 { Locality::here().nearest_adapter(&names) } else { None };
        Ok(rails.swap_remove(nearest.unwrap_or(0)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs a verbs device"]
    fn a_verbs_device_is_found_as_people_and_tools_spell_it() {
        let shown = |rail: Rail| (rail.device.description().name.clone(), rail.port.number);
        let (name, port) = shown(Rail::choose(None).unwrap());
        let upper = name.to_uppercase();
        for typed in [format!("{upper}:{port}"), format!("{name}/{port}"), format!("={name} : {port}"), upper]
        {
            assert_eq!(shown(Rail::choose(Some(&typed)).unwrap()), (name.clone(), port), "{typed}");
        }
    }
}
