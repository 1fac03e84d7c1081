//! Finding devices, opening them, and asking what they are.

use std::io;
use std::net::Ipv6Addr;
use std::ptr::NonNull;

use ibverbs_sys as sys;

use super::events::{never_block, text};
use super::{Context, Hardware, checked};
use crate::{
    Atomics, Capabilities, Description, Error, Gid, GidKind, Interface, LinkLayer, Owner, Port, Reach,
    Result, mapped,
};

/// `IBV_QPF_GRH_REQUIRED`, a macro that the bindings lack.
const GLOBAL_ROUTE_REQUIRED: u8 = 1;

const SOFT_ROCE_VENDOR: u32 = 0xff_ffff;

/// An address handle names its GID in eight bits.
const GID_TABLE_LIMIT: i32 = 256;

struct DeviceList {
    first: *mut *mut sys::ibv_device,
    count: usize,
}

impl DeviceList {
    /// A kernel without RDMA support answers ENOSYS, which is the same as having no device.
    fn get() -> Option<Self> {
        let mut count = 0;
        // SAFETY: the call has no precondition.
        let first = unsafe { sys::ibv_get_device_list(&mut count) };
        (!first.is_null()).then(|| Self { first, count: count as usize })
    }

    fn named(&self) -> impl Iterator<Item = (String, *mut sys::ibv_device)> {
        // SAFETY: the list has `count` devices, each with a name.
        (0..self.count).map(|index| unsafe {
            let device = *self.first.add(index);
            (text(sys::ibv_get_device_name(device)), device)
        })
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        // SAFETY: the list came from `ibv_get_device_list`. Opened devices outlive it.
        unsafe { sys::ibv_free_device_list(self.first) }
    }
}

impl Hardware {
    /// The names of this machine's RDMA devices.
    pub fn names() -> Vec<String> {
        DeviceList::get().map(|list| list.named().map(|(name, _)| name).collect()).unwrap_or_default()
    }

    /// Opens a device. The case of its name counts only where it tells two apart.
    ///
    /// # Errors
    ///
    /// [`Error::NoDevice`], [`Error::UnknownDevice`], or if the device cannot be opened.
    pub fn open(name: &str) -> Result<Self> {
        let list = DeviceList::get().filter(|list| list.count > 0).ok_or(Error::NoDevice)?;
        let alike = list.named().filter(|(found, _)| found.eq_ignore_ascii_case(name));
        let (name, device) =
            alike.min_by_key(|(found, _)| found != name).ok_or_else(|| Error::UnknownDevice {
                name: name.to_owned(),
                present: list.named().map(|(name, _)| name).collect(),
            })?;
        // SAFETY: the device is in the live list, and the context is used only if it is not null.
        let (context, transport) = unsafe {
            // Before Linux 5.12 a fork could move pinned pages from under the adapter. This fails
            // if another library has registered memory already, and then nothing can be done.
            if sys::ibv_is_fork_initialized() == sys::IBV_FORK_DISABLED {
                sys::ibv_fork_init();
            }
            let context = NonNull::new(sys::ibv_open_device(device))
                .ok_or_else(|| Error::call("ibv_open_device", io::Error::last_os_error()))?;
            never_block(context.as_ref().async_fd);
            (Context(context, Owner::current()), (*device).transport_type)
        };
        let description = context.describe(&name, transport == sys::IBV_TRANSPORT_IB)?;
        Ok(Self { context, description })
    }
}

impl Context {
    fn describe(&self, name: &str, reliable_connections: bool) -> Result<Description> {
        let mut device = sys::ibv_device_attr::default();
        // SAFETY: the context is open.
        checked(unsafe { sys::ibv_query_device(self.0.as_ptr(), &mut device) })
            .map_err(|cause| Error::call("ibv_query_device", cause))?;
        let count = |value: i32| value.max(0) as u32;
        let capabilities = Capabilities {
            reliable_connections,
            max_queue_pairs: count(device.max_qp),
            max_queue_depth: count(device.max_qp_wr),
            max_completions: count(device.max_cqe),
            max_shared_receives: if device.max_srq > 0 { count(device.max_srq_wr) } else { 0 },
            max_reads_issued: device.max_qp_init_rd_atom.clamp(0, 128) as u8,
            max_reads_served: device.max_qp_rd_atom.clamp(0, 128) as u8,
            atomics: match device.atomic_cap {
                sys::IBV_ATOMIC_HCA => Atomics::Device,
                sys::IBV_ATOMIC_GLOB => Atomics::Global,
                _ => Atomics::None,
            },
        };
        let port = |number| {
            let port = self.port(name, number)?;
            let is_infiniband = port.link_layer == LinkLayer::InfiniBand;
            let table = 0..if is_infiniband { device.max_pkeys.max(1) } else { 0 };
            Ok(Port {
                partition_keys: table.map_while(|index| self.partition_key(number, index)).collect(),
                ..port
            })
        };
        let ports = (1..=device.phys_port_cnt).map(port).collect::<Result<_>>()?;
        let (guid, is_software) = (u64::from_be(device.node_guid), device.vendor_id == SOFT_ROCE_VENDOR);
        Ok(Description { name: name.to_owned(), guid, is_software, capabilities, ports })
    }

    /// A port, without its partition keys.
    pub(super) fn port(&self, device: &str, number: u8) -> Result<Port> {
        let mut port = sys::ibv_port_attr::default();
        // SAFETY: the context is open, and the older structure that the symbol fills is a prefix of this one.
        checked(unsafe { sys::ibv_query_port(self.0.as_ptr(), number, (&raw mut port).cast()) })
            .map_err(|cause| Error::call("ibv_query_port", cause))?;
        let ethernet = u32::from(port.link_layer) == sys::IBV_LINK_LAYER_ETHERNET;
        // An InfiniBand port's own GID is its first; the rest are aliases.
        let table = if ethernet { port.gid_tbl_len.min(GID_TABLE_LIMIT) } else { 1 };
        let entries = (0..table).filter_map(|index| self.gid_entry(number, index as u8));
        let interfaces = if ethernet { Interface::all() } else { Vec::new() };
        // `active_speed` has no value for XDR and later, but the kernel's own figure does.
        let rate = std::fs::read_to_string(format!("/sys/class/infiniband/{device}/ports/{number}/rate"));
        let speed = rate.ok().and_then(|text| parse_rate(&text));
        Ok(Port {
            number,
            active: port.state == sys::ibv_port_state::IBV_PORT_ACTIVE,
            link_layer: if ethernet { LinkLayer::Ethernet } else { LinkLayer::InfiniBand },
            lid: port.lid,
            needs_global_route: ethernet || port.flags & GLOBAL_ROUTE_REQUIRED != 0,
            mtu: 128 << port.active_mtu.clamp(1, 5),
            max_message: port.max_msg_sz,
            speed: speed.unwrap_or_else(|| lanes(port.active_width) * lane_speed(port.active_speed)),
            gids: entries
                .map(|(gid, index)| if ethernet { locate(gid, index, &interfaces) } else { gid })
                .collect(),
            partition_keys: Vec::new(),
        })
    }

    fn partition_key(&self, port: u8, index: u16) -> Option<u16> {
        let mut key = 0;
        // SAFETY: the context is open.
        checked(unsafe { sys::ibv_query_pkey(self.0.as_ptr(), port, index.into(), &mut key) }).ok()?;
        Some(u16::from_be(key))
    }

    /// A GID as InfiniBand would have it, and the index of its network interface, or 0.
    pub(super) fn gid_entry(&self, port: u8, index: u8) -> Option<(Gid, u32)> {
        let mut entry = sys::ibv_gid_entry::default();
        // SAFETY: the context is open, the size is the entry's, and any bytes are a GID.
        let address = unsafe {
            let size = size_of_val(&entry);
            checked(sys::_ibv_query_gid_ex(self.0.as_ptr(), port.into(), index.into(), &mut entry, 0, size))
                .ok()?;
            Ipv6Addr::from(entry.gid.raw)
        };
        let kind = match entry.gid_type {
            sys::IBV_GID_TYPE_ROCE_V2 => GidKind::RoceV2,
            sys::IBV_GID_TYPE_ROCE_V1 => GidKind::RoceV1,
            _ => GidKind::InfiniBand,
        };
        let gid = Gid { index, address, kind, prefix: 64, reach: Reach::Network };
        (!address.is_unspecified()).then_some((gid, entry.ndev_ifindex))
    }
}

/// Gives a RoCE GID the subnet of its interface. The table also has the addresses of other network namespaces.
fn locate(gid: Gid, interface: u32, ours: &[Interface]) -> Gid {
    let is_it = |it: &&Interface| {
        mapped(it.address) == gid.address && (interface == 0 || it.index() == Some(interface))
    };
    let Some(found) = ours.iter().find(is_it) else {
        // The GID that is made from the MAC address exists even where IPv6 is turned off.
        let is_ours = gid.address.is_unicast_link_local()
            && nix::net::if_::if_nameindex().is_ok_and(|all| all.iter().any(|it| it.index() == interface));
        return Gid { reach: if is_ours { Reach::LinkLocal } else { Reach::Foreign }, ..gid };
    };
    let reach = match found {
        it if it.is_link_local() => Reach::LinkLocal,
        it if it.is_bridge() => Reach::Bridge,
        _ => Reach::Network,
    };
    Gid { prefix: found.prefix + if found.address.is_ipv4() { 96 } else { 0 }, reach, ..gid }
}

/// From `800 Gb/sec (4X XDR)` to Mbit/s.
fn parse_rate(text: &str) -> Option<u32> {
    let gigabits: f64 = text.split_once(" Gb/sec")?.0.parse().ok()?;
    (gigabits > 0.0).then_some((gigabits * 1000.0) as u32)
}

fn lanes(width: u8) -> u32 {
    match width {
        2 => 4,
        4 => 8,
        8 => 12,
        16 => 2,
        _ => 1,
    }
}

/// In Mbit/s.
fn lane_speed(speed: u8) -> u32 {
    match speed {
        2 => 5_000,
        4 | 8 => 10_000,
        16 => 14_000,
        32 => 25_000,
        64 => 50_000,
        128 => 100_000,
        _ => 2_500,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernels_rates_are_read_up_to_xdr() {
        let rates = ["2.5 Gb/sec (1X SDR)\n", "800 Gb/sec (4X XDR)\n", "0 GB/sec", ""].map(parse_rate);
        assert_eq!(rates, [Some(2_500), Some(800_000), None, None]);
    }
}
