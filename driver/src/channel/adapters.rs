//! The ports that endpoints can be opened on.

use std::path::PathBuf;

use portcullis_verbs::Interface;
use sha2::{Digest, Sha256};

use crate::connection::contact_address;
use crate::transport::rc::{Rail, Survey};
use crate::{FabricKind, Result, Settings};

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

/// Every port that works, and that [`Settings::device`] allows. Over TCP, the one network interface in use.
///
/// # Errors
///
/// [`Device`](crate::ErrorKind::Device), with the reason, if there is none.
pub fn adapters(settings: &Settings) -> Result<Vec<Adapter>> {
    if settings.fabric == Some(FabricKind::Tcp) {
        return Ok(vec![interface(settings)?]);
    }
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

fn pci_path(device: &str) -> Option<PathBuf> {
    let path = std::fs::canonicalize(format!("{device}/device")).ok()?;
    path.join("subsystem").read_link().is_ok_and(|bus| bus.ends_with("pci")).then_some(path)
}

fn interface(settings: &Settings) -> Result<Adapter> {
    /// What NCCL assumes of an interface that does not tell its speed.
    const USUAL_SPEED: u32 = 10_000;
    let address = contact_address(settings, &[])?;
    let name =
        Interface::all().into_iter().find(|it| it.address == address).map_or("tcp".into(), |it| it.name);
    let folder = format!("/sys/class/net/{name}");
    let speed =
        std::fs::read_to_string(format!("{folder}/speed")).ok().and_then(|text| text.trim().parse().ok());
    let (speed, pci_path) = (speed.unwrap_or(USUAL_SPEED), pci_path(&folder));
    Ok(Adapter { name, port: 1, guid: 1, speed, pci_path, has_peer_memory: false, takes_dma_bufs: false })
}

fn describe(rail: &Rail) -> Adapter {
    let (device, port) = (rail.device.description(), &rail.port);
    Adapter {
        name: device.name.clone(),
        port: port.number,
        guid: device.guid,
        speed: port.speed,
        pci_path: pci_path(&format!("/sys/class/infiniband/{}", device.name)),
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
