//! The ports that endpoints can be opened on.

use std::path::PathBuf;

use portcullis_verbs::{self as verbs, Hardware, Port};

use crate::transport::rc::Rail;
use crate::{Result, Settings};

/// One working port of an adapter.
#[derive(Clone, Debug)]
pub struct Adapter {
    /// The kernel's name for the adapter.
    pub name: String,
    /// The port's number.
    pub port: u8,
    /// The adapter's node GUID.
    pub guid: u64,
    /// The link's speed, in Mbit/s.
    pub speed: u32,
    /// Its folder under `/sys`, if it is a PCI device.
    pub pci_path: Option<PathBuf>,
    /// Whether a GPU's memory can be registered by its address.
    pub has_peer_memory: bool,
    /// Whether memory can be registered by its dma-buf.
    pub takes_dma_bufs: bool,
}

/// The port that [`Settings::device`] names, or else every one that works.
///
/// # Errors
///
/// [`Device`](crate::ErrorKind::Device), with the reason, if there is none.
pub fn adapters(settings: &Settings) -> Result<Vec<Adapter>> {
    if let Some(wanted) = &settings.device {
        let rail = Rail::choose(Some(wanted))?;
        return Ok(vec![describe(&rail, &rail.port)]);
    }
    let (mut found, mut failure) = (Vec::new(), verbs::Error::NoDevice.into());
    for name in Hardware::names() {
        match Rail::choose(Some(&name)) {
            Ok(rail) => {
                let device = rail.device.description();
                let working =
                    device.ports.iter().filter_map(|port| device.choose_port(Some(port.number)).ok());
                found.extend(working.map(|port| describe(&rail, port)));
            }
            Err(cause) => failure = cause,
        }
    }
    if found.is_empty() { Err(failure) } else { Ok(found) }
}

fn describe(rail: &Rail, port: &Port) -> Adapter {
    let device = rail.device.description();
    let path = std::fs::canonicalize(format!("/sys/class/infiniband/{}/device", device.name)).ok();
    let is_pci = |path: &PathBuf| path.join("subsystem").read_link().is_ok_and(|bus| bus.ends_with("pci"));
    Adapter {
        name: device.name.clone(),
        port: port.number,
        guid: device.guid,
        speed: port.speed,
        pci_path: path.filter(is_pci),
        has_peer_memory: Rail::has_peer_memory(),
        takes_dma_bufs: rail.takes_dma_bufs(),
    }
}
