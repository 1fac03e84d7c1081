//! Putting a fabric together from the settings and from what the machine has.

use std::collections::{BTreeMap, VecDeque};

use portcullis_topology::Locality;
use portcullis_verbs::Hardware;
use rustc_hash::{FxHashMap, FxHashSet};
use slab::Slab;

use super::contact::{Secrets, Sockets, Switchboard, host_address};
use super::inbound::Incoming;
use super::links::Links;
use super::queues::Queues;
use super::{Alarms, Bell, Fabric, Peers, Rail, Totals};
use crate::error::error;
use crate::{FabricKind, Result, Settings};

/// What a node with an adapter holds before it has any peer.
const DESCRIPTORS_TO_OPEN: usize = 8;

impl Fabric {
    /// Opens this machine's adapter and sockets.
    pub(crate) fn open(settings: &Settings) -> Result<(Self, Alarms)> {
        let queues = open_adapter(settings)?;
        let rail_address = queues.as_ref().and_then(|queues| queues.rail.port.gid_towards(None)?.ipv4());
        let host = settings.address.or(rail_address).unwrap_or_else(host_address);
        let shares_memory = settings.fabric != Some(FabricKind::Verbs);
        let sockets = Sockets::bind(host, settings, shares_memory, queues.is_some())?;
        let alarms = Alarms {
            bell: Bell::new()?,
            channel: queues.as_ref().map(|queues| queues.channel.clone()),
            side_channel: Some(sockets.descriptor()),
            device_events: queues.as_ref().and_then(|queues| queues.rail.device.event_descriptor()),
            are_hung_up: Default::default(),
            inspectors: None,
        };
        let neighbourhood = shares_memory.then(|| alarms.bell.clone());
        Ok((Self::assemble(settings, Box::new(sockets), queues, neighbourhood), alarms))
    }

    /// Opens a fabric on a given adapter and side channel, with no shared memory.
    #[cfg(feature = "sim")]
    pub(crate) fn over(settings: &Settings, switchboard: Box<dyn Switchboard>, rail: Rail) -> Result<Self> {
        Ok(Self::assemble(settings, switchboard, Some(Queues::new(rail, None, settings)?), None))
    }

    fn assemble(
        settings: &Settings,
        switchboard: Box<dyn Switchboard>,
        queues: Option<Queues>,
        neighbourhood: Option<Bell>,
    ) -> Self {
        Self {
            links: Links::new(queues),
            peers: Peers::default(),
            by_id: FxHashMap::default(),
            notices: VecDeque::new(),
            incoming: Incoming::Whole,
            offers: Slab::new(),
            backlogged: Vec::new(),
            parting: Vec::new(),
            has_chores: false,
            bundles: 0,
            switchboard,
            secrets: Secrets::new(settings),
            calls: BTreeMap::new(),
            strangers: VecDeque::new(),
            redials: Vec::new(),
            absent: FxHashSet::default(),
            handovers: Default::default(),
            neighbourhood,
            loopback: None,
            parcels: Vec::new(),
            condemned: Vec::new(),
            flushes: Default::default(),
            patience: settings.timeout,
            totals: Totals::default(),
            is_closed: false,
        }
    }
}

/// An adapter that was asked for, by name or by fabric, must work. So must one whose link is up:
/// running without it would hide a limit that is too low until the first remote peer.
fn open_adapter(settings: &Settings) -> Result<Option<Queues>> {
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
        Ok(rail) => Queues::new(rail, Some(Locality::here()), settings).map(Some),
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
