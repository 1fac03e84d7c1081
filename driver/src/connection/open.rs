//! Putting a worker's connections together from the settings and from what the machine has.

use std::sync::Arc;

use portcullis_topology::Locality;
use portcullis_verbs::Hardware;

use super::contact::{ConnectionManager, Secrets, Sockets, host_address};
use super::{Alarms, Connections};
use crate::error::error;
use crate::transport::rc::{Adapter, Rail, Rc};
use crate::transport::{Bell, Transports};
use crate::{FabricKind, Result, Settings};

/// What a node with an adapter holds before it has any peer.
const DESCRIPTORS_TO_OPEN: usize = 8;

impl Connections {
    /// Opens this machine's sockets, and queues on `adapter`.
    pub(crate) fn open(settings: &Settings, adapter: Option<Arc<Adapter>>) -> Result<(Self, Alarms)> {
        let (bell, rail) = (Bell::new()?, adapter.as_ref().map(|adapter| &adapter.rail));
        let rail_address = rail.and_then(|rail| rail.port.gid_towards(None)?.ipv4());
        let device_events = rail.and_then(|rail| rail.device.event_descriptor());
        let open = |adapter| Rc::new(adapter, Some(Locality::here()), Some(bell.clone()), settings);
        let rc = adapter.map(open).transpose()?;
        let host = settings.address.or(rail_address).unwrap_or_else(host_address);
        let shares_memory = settings.fabric != Some(FabricKind::Verbs);
        let sockets = Sockets::bind(host, settings, shares_memory, rc.is_some())?;
        let alarms = Alarms {
            bell,
            channel: rc.as_ref().map(|rc| rc.channel.clone()),
            side_channel: Some(sockets.descriptor()),
            device_events,
            are_hung_up: Default::default(),
            inspectors: None,
        };
        let neighbourhood = shares_memory.then(|| alarms.bell.clone());
        Ok((Self::assemble(settings, Box::new(sockets), rc, neighbourhood), alarms))
    }

    /// Opens connections over a given adapter and side channel, with no shared memory.
    #[cfg(feature = "sim")]
    pub(crate) fn over(settings: &Settings, manager: Box<dyn ConnectionManager>, rail: Rail) -> Result<Self> {
        let rc = Rc::new(Adapter::new(rail)?, None, None, settings)?;
        Ok(Self::assemble(settings, manager, Some(rc), None))
    }

    fn assemble(
        settings: &Settings,
        manager: Box<dyn ConnectionManager>,
        rc: Option<Rc>,
        neighbourhood: Option<Bell>,
    ) -> Self {
        Self {
            transports: Transports::new(rc),
            peers: Default::default(),
            by_id: Default::default(),
            events: Default::default(),
            is_reporting_loss: false,
            parting: Vec::new(),
            bundles: 0,
            manager,
            secrets: Secrets::new(settings),
            calls: Default::default(),
            strangers: Default::default(),
            redials: Vec::new(),
            handovers: Default::default(),
            neighbourhood,
            loopback: None,
            parcels: Vec::new(),
            absent: Default::default(),
            flushes: Default::default(),
            timeout: settings.timeout,
            is_closed: false,
        }
    }
}

/// An adapter that was asked for, by name or by fabric, must work. So must one whose link is up:
/// running without it would hide a limit that is too low until the first remote peer.
pub(crate) fn open_adapter(settings: &Settings) -> Result<Option<Arc<Adapter>>> {
    let required = settings.fabric == Some(FabricKind::Verbs) || settings.device.is_some();
    if settings.fabric == Some(FabricKind::SharedMemory) {
        return Ok(None);
    }
    // Short of descriptors, libibverbs finds no device and does not say why.
    drop((0..DESCRIPTORS_TO_OPEN).map(|_| Bell::new()).collect::<Result<Vec<_>>>()?);
    if !required && Hardware::names().is_empty() {
        return Ok(None);
    }
    match Rail::choose(settings.device.as_deref()) {
        Ok(rail) => Adapter::new(rail).map(Some),
        Err(cause) if settings.device.is_none() && required => {
            Err(error!(Device, "the verbs fabric was asked for, but {cause}"))
        }
        Err(cause) if required => Err(cause),
        Err(cause) => {
            tracing::warn!("only peers on this host can be reached: {cause}");
            Ok(None)
        }
    }
}
