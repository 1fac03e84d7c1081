//! The ports that endpoints can be opened on.

use std::path::PathBuf;

use sha2::{Digest, Sha256};

use crate::transport::rc::{Rail, Survey};
use crate::{Result, Settings};

/// One working port of an adapter.
#[derive(Clone, Debug)]
pub struct Adapter {
    /// The kernel's name for the adapter.
    pub name: String,
    /// The port's number.
    pub port: u8,
    /// The adapter's node GUID, or where that does not tell it from the host's others, a number that does.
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

/// Every port that works, and that [`Settings::device`] allows.
///
/// # Errors
///
/// [`Device`](crate::ErrorKind::Device), with the reason, if there is none.
pub fn adapters(settings: &Settings) -> Result<Vec<Adapter>> {
    let survey = Survey::take(settings)?;
    survey.check()?;
    let mut adapters = Vec::from_iter(survey.rails.iter().map(describe));
    tell_apart(&mut adapters);
    Ok(adapters)
}

/// NCCL takes devices with one GUID for ports of one adapter. Virtual functions may have 0, or their parent's.
fn tell_apart(adapters: &mut [Adapter]) {
    let guids = Vec::from_iter(adapters.iter().map(|it| (it.guid, it.name.clone())));
    for adapter in adapters {
        if adapter.guid == 0
            || guids.iter().any(|(guid, name)| *guid == adapter.guid && *name != adapter.name)
        {
            let digest =
                Sha256::new().chain_update(adapter.guid.to_le_bytes()).chain_update(&adapter.name).finalize();
            adapter.guid = digest.first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes));
        }
    }
}

fn describe(rail: &Rail) -> Adapter {
    let (device, port) = (rail.device.description(), &rail.port);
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_ports_of_one_device_share_a_guid() {
        let mut adapters = [("vf0", 0), ("vf1", 0), ("hfi0", 7), ("hfi1", 7), ("dual", 9), ("dual", 9)].map(
            |(name, guid)| Adapter {
                name: name.into(),
                port: 1,
                guid,
                speed: 1,
                pci_path: None,
                has_peer_memory: false,
                takes_dma_bufs: false,
            },
        );
        tell_apart(&mut adapters);
        let guids = adapters.map(|adapter| adapter.guid);
        assert_eq!(std::collections::BTreeSet::from(guids).len(), 5);
        assert!(guids[4..] == [9, 9] && !guids.contains(&0));
    }
}
