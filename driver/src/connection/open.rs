//! Putting a worker's connections together from the settings and from what the machine has.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit};
use portcullis_topology::Locality;

use super::contact::{ConnectionManager, Secrets, Sockets, contact_address};
use super::{Alarms, Connections, Rails};
use crate::transport::rc::{Adapter, Rc};
use crate::transport::tcp::Tcp;
use crate::transport::{Bell, Transports};
use crate::{FabricKind, Result, Settings};

const USUAL_CONNECTIONS: usize = 4096;

impl Connections {
    /// Opens this machine's sockets, and queues on each rail.
    pub(crate) fn open(settings: &Settings, rails: Arc<Rails>) -> Result<(Self, Alarms)> {
        let bell = Bell::new()?;
        let open = |adapter: &Arc<Adapter>| {
            Rc::new(adapter.clone(), Some(Locality::here()), Some(bell.clone()), settings)
        };
        let queues = rails.adapters.iter().map(open).collect::<Result<Vec<_>>>()?;
        let shares_memory = matches!(settings.fabric, None | Some(FabricKind::SharedMemory));
        let tcp = (settings.fabric == Some(FabricKind::Tcp)).then(Tcp::new).transpose()?;
        let host = contact_address(settings, &rails.addresses)?;
        let mut sockets = Sockets::bind(host, settings, shares_memory, !queues.is_empty() || tcp.is_some())?;
        // An address that the user has chosen may be the only one that is meant to be open.
        if settings.address.is_none() && settings.network.is_none() && !queues.is_empty() {
            let addresses =
                rails.addresses.iter().filter(|gid| gid.is_routable()).map(|gid| gid.address.to_canonical());
            sockets.listen_on_rails(BTreeSet::from_iter(addresses.filter(|&address| address != host)));
        }
        let alarms = Alarms {
            bell,
            channels: queues.iter().map(|rc| rc.channel.clone()).collect(),
            streams: tcp.as_ref().map(|tcp| tcp.alarm.clone()),
            side_channel: Some(sockets.descriptor()),
            device_events: rails.adapters.iter().filter_map(|it| it.rail.device.event_descriptor()).collect(),
            hung_up: Default::default(),
            inspectors: None,
        };
        let neighbourhood = shares_memory.then(|| alarms.bell.clone());
        let own_bell = (settings.fabric != Some(FabricKind::Verbs)).then(|| alarms.bell.clone());
        let rest = Self::assemble(settings, Box::new(sockets), rails, Transports::new(queues, tcp));
        // A connection takes up to two descriptors, and the program needs some of its own.
        let files = getrlimit(Resource::RLIMIT_NOFILE).map_or(usize::MAX, |(soft, _)| soft as usize);
        let most_connections = settings.connections.unwrap_or(USUAL_CONNECTIONS.min(files / 5 * 2));
        Ok((Self { neighbourhood, own_bell, most_connections, ..rest }, alarms))
    }

    /// Opens connections over given rails and a side channel, with no shared memory.
    #[cfg(feature = "sim")]
    pub(crate) fn over(
        settings: &Settings,
        manager: Box<dyn ConnectionManager>,
        rails: Rails,
    ) -> Result<Self> {
        let open = |adapter: &Arc<Adapter>| Rc::new(adapter.clone(), None, None, settings);
        let queues = rails.adapters.iter().map(open).collect::<Result<_>>()?;
        Ok(Self::assemble(settings, manager, Arc::new(rails), Transports::new(queues, None)))
    }

    fn assemble(
        settings: &Settings,
        manager: Box<dyn ConnectionManager>,
        rails: Arc<Rails>,
        transports: Transports,
    ) -> Self {
        Self {
            transports,
            rails,
            proofs: Vec::new(),
            distrusted: Default::default(),
            expects_several_rails: false,
            peers: Default::default(),
            by_id: Default::default(),
            events: Default::default(),
            reporting_loss: None,
            parting: Vec::new(),
            bundles: 0,
            manager,
            secrets: Secrets::new(settings),
            calls: Default::default(),
            strangers: Default::default(),
            redials: Vec::new(),
            streams_due: Vec::new(),
            handovers: Default::default(),
            neighbourhood: None,
            own_bell: None,
            streams: Default::default(),
            loopback: None,
            parcels: Vec::new(),
            absent: Default::default(),
            flushes: Default::default(),
            timeout: settings.timeout,
            outage: settings.outage,
            trusts_network: false,
            mending: Vec::new(),
            silent: Vec::new(),
            last_mended: Duration::ZERO,
            most_connections: settings.connections.unwrap_or(USUAL_CONNECTIONS),
            hand: 0,
            is_closed: false,
        }
    }
}
