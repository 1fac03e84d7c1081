//! `fi_getinfo`: what is offered, and the reason for each request that is declined.

use std::ffi::{CStr, c_char};
use std::net::SocketAddr;
use std::sync::LazyLock;

use portcullis::Settings;
use portcullis::endpoint::raw::{LONGEST_ORDERED, MOST_ENDPOINTS, own_host};

use crate::abi::{DomainAttr, EpAttr, FabricAttr, Info, RxAttr, TxAttr};
use crate::constants::*;
use crate::object::{Code, Pointer, Result, refuse, status};
use crate::{NAME, address};

/// The longest payload that a call copies, so that its caller need not wait. No link reads so short a one.
pub const INJECT_SIZE: usize = 16 << 10;
pub const LONGEST_MESSAGE: usize = isize::MAX as usize;

/// The depths that are advertised, unless more is asked for, and the most that can be.
pub const DEPTH: usize = 4096;
const MOST_DEPTH: usize = 1 << 20;
const MOST_PIECES: usize = 256;
const MOST_OBJECTS: usize = 1 << 16;
const PROTOCOL: u32 = 1 << 31 | 0x5043;

const KINDS: u64 = MSG | TAGGED | RMA | ATOMIC;
const REACH: u64 = LOCAL_COMM | REMOTE_COMM;
const TX_CAPS: u64 = KINDS | SEND | READ | WRITE | TRIGGER | FENCE;
const RX_CAPS: u64 =
    KINDS | RECV | REMOTE_READ | REMOTE_WRITE | DIRECTED_RECV | MULTI_RECV | RMA_EVENT | SOURCE | TRIGGER;
const CAPS: u64 = TX_CAPS | RX_CAPS | REACH;
const LEVELS: u64 = INJECT_COMPLETE | TRANSMIT_COMPLETE | DELIVERY_COMPLETE | MATCH_COMPLETE;
const TX_FLAGS: u64 = COMPLETION | INJECT | LEVELS | TRIGGER | FENCE;
const RX_FLAGS: u64 = COMPLETION | MULTI_RECV | LEVELS | TRIGGER;

const NO_DATA: Code = Code(libc::ENODATA);

/// The settings in the environment, and whether this host's own address is IPv6.
static ENVIRONMENT: LazyLock<Option<(Settings, bool)>> = LazyLock::new(|| {
    let read = || {
        let settings = Settings::from_env()?;
        settings.start_log();
        own_host(&settings).map(|host| (settings, host.is_ipv6()))
    };
    read().inspect_err(|cause| eprintln!("portcullis: {cause}")).ok()
});

pub fn settings() -> Result<&'static Settings> {
    ENVIRONMENT.as_ref().map(|(settings, _)| settings).ok_or(NO_DATA)
}

fn require(holds: bool, what: impl std::fmt::Display) -> Result {
    if holds { Ok(()) } else { Err(refuse(libc::ENODATA, format_args!("it asks for {what}"))) }
}

fn require_bits(asked: u64, offered: u64, what: &str) -> Result {
    require(asked & !offered == 0, format_args!("the {what} {:#x}", asked & !offered))
}

fn require_sizes(sizes: &[(usize, usize, &str)]) -> Result {
    sizes.iter().try_for_each(|&(asked, most, name)| {
        require(asked <= most, format_args!("a {name} of {asked}, where {most} is the most"))
    })
}

fn is_ours(name: Pointer<c_char>) -> bool {
    name.text().is_none_or(|name| name.to_bytes().eq_ignore_ascii_case(NAME.to_bytes()))
}

fn name() -> Pointer<c_char> {
    Pointer::allocate(NAME.to_bytes_with_nul()).cast()
}

/// A program that takes the best of all providers would otherwise change its network when the package is installed.
fn is_chosen(fabric: FabricAttr) -> bool {
    let lists = |list: &[u8]| {
        list.split(|byte| b",;".contains(byte)).any(|it| it.eq_ignore_ascii_case(NAME.to_bytes()))
    };
    let variable = std::env::var_os("FI_PROVIDER").unwrap_or_default();
    lists(variable.as_encoded_bytes()) || fabric.prov_name.text().is_some_and(|name| lists(name.to_bytes()))
}

/// What was asked for, and what that implies. Nothing that changes how calls behave is added.
fn capabilities(asked: u64) -> u64 {
    let mut caps = if asked == 0 { CAPS } else { asked | REACH };
    if caps & KINDS == 0 {
        caps |= KINDS;
    }
    for (kinds, modifiers) in
        [(MSG | TAGGED, SEND | RECV), (RMA | ATOMIC, READ | WRITE | REMOTE_READ | REMOTE_WRITE)]
    {
        if caps & kinds != 0 && caps & modifiers == 0 {
            caps |= modifiers;
        }
    }
    caps
}

fn transmit_side(asked: TxAttr, caps: u64) -> Result<TxAttr> {
    require_bits(asked.caps, CAPS, "capabilities")?;
    require_bits(asked.op_flags, TX_FLAGS, "transmit flags")?;
    require_bits(asked.msg_order, ORDERS, "orders")?;
    require_bits(asked.comp_order, 0, "completion orders")?;
    require_sizes(&[
        (asked.inject_size, INJECT_SIZE, "inject_size"),
        (asked.size, MOST_DEPTH, "size"),
        (asked.iov_limit, MOST_PIECES, "iov_limit"),
        (asked.rma_iov_limit, 1, "rma_iov_limit"),
    ])?;
    let (size, iov_limit) = (asked.size.max(DEPTH), MOST_PIECES);
    let caps = (caps | asked.caps) & TX_CAPS;
    Ok(TxAttr {
        caps,
        mode: 0,
        msg_order: ORDERS,
        inject_size: INJECT_SIZE,
        size,
        iov_limit,
        rma_iov_limit: 1,
        ..asked
    })
}

fn receive_side(asked: RxAttr, caps: u64) -> Result<RxAttr> {
    require_bits(asked.caps, CAPS, "capabilities")?;
    require_bits(asked.op_flags, RX_FLAGS, "receive flags")?;
    require_bits(asked.msg_order, ORDERS, "orders")?;
    require_bits(asked.comp_order, 0, "completion orders")?;
    require_sizes(&[(asked.size, MOST_DEPTH, "size"), (asked.iov_limit, MOST_PIECES, "iov_limit")])?;
    let (caps, size) = ((caps | asked.caps) & RX_CAPS, asked.size.max(DEPTH));
    Ok(RxAttr { caps, mode: 0, msg_order: ORDERS, size, iov_limit: MOST_PIECES, ..asked })
}

fn endpoint(asked: EpAttr) -> Result<EpAttr> {
    require(matches!(asked.kind, 0 | EP_RDM), "another kind of endpoint than FI_EP_RDM")?;
    require(matches!(asked.protocol, 0 | PROTOCOL), "another provider's protocol")?;
    require_sizes(&[
        (asked.max_msg_size, LONGEST_MESSAGE, "max_msg_size"),
        (asked.max_order_sizes.into_iter().fold(0, usize::max), LONGEST_ORDERED, "max_order_size"),
        (asked.tx_ctx_cnt, 1, "tx_ctx_cnt"),
        (asked.rx_ctx_cnt, 1, "rx_ctx_cnt"),
        (asked.auth_key_size, 0, "auth_key_size"),
    ])?;
    Ok(EpAttr {
        kind: EP_RDM,
        protocol: PROTOCOL,
        protocol_version: 1,
        max_msg_size: LONGEST_MESSAGE,
        msg_prefix_size: 0,
        max_order_sizes: [LONGEST_ORDERED; 3],
        // All 64 bits count, and any may be ignored, so every format that is asked for holds.
        mem_tag_format: if asked.mem_tag_format == 0 { 0xaaaa_aaaa_aaaa_aaaa } else { asked.mem_tag_format },
        tx_ctx_cnt: 1,
        rx_ctx_cnt: 1,
        auth_key_size: 0,
    })
}

fn domain(asked: DomainAttr, api_version: u32) -> Result<DomainAttr> {
    let endpoints = usize::from(MOST_ENDPOINTS);
    require(is_ours(asked.name), "another domain")?;
    require_bits(asked.caps, REACH, "domain capabilities")?;
    require_sizes(&[
        (asked.cq_data_size, 8, "cq_data_size"),
        (asked.ep_cnt.max(asked.tx_ctx_cnt).max(asked.rx_ctx_cnt), endpoints, "number of endpoints"),
        (asked.max_ep_tx_ctx.max(asked.max_ep_rx_ctx), 1, "number of contexts"),
        (asked.max_ep_stx_ctx.max(asked.max_ep_srx_ctx), 0, "number of shared contexts"),
        (asked.cq_cnt.max(asked.cntr_cnt), MOST_OBJECTS, "number of queues or counters"),
        (asked.mr_iov_limit, MOST_PIECES, "mr_iov_limit"),
        (asked.auth_key_size, 0, "auth_key_size"),
    ])?;
    // Each of these is at its strongest whatever is asked for, and programs insist on seeing their own choice.
    let or = |asked: u32, default: u32| if asked == 0 { default } else { asked };
    Ok(DomainAttr {
        domain: asked.domain,
        threading: or(asked.threading, THREAD_SAFE),
        control_progress: or(asked.control_progress, PROGRESS_AUTO),
        data_progress: or(asked.data_progress, PROGRESS_AUTO),
        resource_mgmt: or(asked.resource_mgmt, RM_ENABLED),
        av_type: asked.av_type,
        mr_mode: match asked.mr_mode {
            MR_BASIC | MR_SCALABLE => asked.mr_mode,
            _ if api_version < version(1, 5) => MR_SCALABLE,
            _ => 0,
        },
        mr_key_size: 8,
        cq_data_size: 8,
        cq_cnt: MOST_OBJECTS,
        ep_cnt: endpoints,
        tx_ctx_cnt: endpoints,
        rx_ctx_cnt: endpoints,
        max_ep_tx_ctx: 1,
        max_ep_rx_ctx: 1,
        cntr_cnt: MOST_OBJECTS,
        mr_iov_limit: MOST_PIECES,
        caps: REACH,
        mr_cnt: 1 << 24,
        ..DomainAttr::default()
    })
}

/// A socket's address, and the number of an endpoint there.
type Place = (SocketAddr, u16);

/// The source and any destination, which are of one family.
fn addresses(
    (node, service): (Option<&CStr>, Option<&CStr>),
    flags: u64,
    hints: Option<&Info>,
) -> Result<(Place, Option<Place>)> {
    let given = |start: Pointer<u8>, length| match start.is_null() {
        true => Ok(None),
        false => address::decode(start.slice(length)?)
            .map(Some)
            .ok_or_else(|| refuse(libc::ENODATA, "an address is no socket's")),
    };
    let mut source = hints.map_or(Ok(None), |it| given(it.src_addr, it.src_addrlen))?;
    let mut destination = hints.map_or(Ok(None), |it| given(it.dest_addr, it.dest_addrlen))?;
    let wants_ipv6 = match hints.map_or(0, |hints| hints.addr_format) {
        0 | SOCKADDR => source.or(destination).map(|(socket, _)| socket.is_ipv6()),
        format @ (SOCKADDR_IN | SOCKADDR_IN6) => Some(format == SOCKADDR_IN6),
        _ => return Err(refuse(libc::ENODATA, "it asks for addresses that are no sockets'")),
    };
    let is_ipv6_here = ENVIRONMENT.as_ref().ok_or(NO_DATA)?.1;
    if node.is_some() || service.is_some() {
        let port = address::port_of(service)
            .ok_or_else(|| refuse(libc::ENODATA, "the service is no port number"))?;
        let found = match node {
            Some(node) => address::resolve(node, service, flags & NUMERICHOST != 0),
            None => {
                vec![(SocketAddr::new(address::unspecified(wants_ipv6.unwrap_or(is_ipv6_here)), port), 0)]
            }
        };
        let fitting =
            found.into_iter().filter(|(it, _)| wants_ipv6.is_none_or(|wanted| it.is_ipv6() == wanted));
        let found = fitting.min_by_key(|(socket, _)| socket.is_ipv6() != is_ipv6_here);
        require(found.is_some(), "a host that has no address of that family")?;
        *if flags & SOURCE != 0 || node.is_none() { &mut source } else { &mut destination } = found;
    }
    let is_ipv6 =
        source.or(destination).map(|(socket, _)| socket.is_ipv6()).or(wants_ipv6).unwrap_or(is_ipv6_here);
    let source = source.unwrap_or((SocketAddr::new(address::unspecified(is_ipv6), 0), 0));
    let is_one_family =
        wants_ipv6.into_iter().chain(destination.map(|it| it.0.is_ipv6())).all(|it| it == is_ipv6);
    require(
        is_one_family && (!source.0.ip().is_unspecified() || is_ipv6 == is_ipv6_here),
        "another family of addresses",
    )?;
    Ok((source, destination))
}

pub extern "C" fn get(
    api_version: u32,
    node: Pointer<c_char>,
    service: Pointer<c_char>,
    flags: u64,
    hints: Option<&Info>,
    out: Pointer<Pointer<Info>>,
) -> isize {
    fn part<T: Copy + Default>(hints: Option<&Info>, pick: fn(&Info) -> Pointer<T>) -> T {
        hints.and_then(|hints| pick(hints).get().ok().copied()).unwrap_or_default()
    }
    status(|| {
        let fabric = part(hints, |it| it.fabric_attr);
        if !is_chosen(fabric) {
            return Err(NO_DATA);
        }
        settings()?;
        // libfabric's own layers ask too, for other kinds of endpoint. This declines them first.
        let endpoint = endpoint(part(hints, |it| it.ep_attr))?;
        let asked = hints.map_or(0, |hints| hints.caps);
        require(is_ours(fabric.name), "another fabric")?;
        require_bits(asked, CAPS, "capabilities")?;
        let transmit = transmit_side(part(hints, |it| it.tx_attr), capabilities(asked))?;
        let receive = receive_side(part(hints, |it| it.rx_attr), capabilities(asked))?;
        let domain = domain(part(hints, |it| it.domain_attr), api_version)?;
        let (source, destination) = addresses((node.text(), service.text()), flags, hints)?;
        let (length, format) =
            (address::length_for(source.0.ip()), hints.map_or(0, |hints| hints.addr_format));
        let encode = |(socket, number)| Pointer::allocate(&address::encode(socket, number));
        out.set(Pointer::allocate(&[Info {
            next: Pointer::default(),
            caps: transmit.caps | receive.caps | REACH,
            mode: 0,
            addr_format: match format {
                0 if source.0.is_ipv6() => SOCKADDR_IN6,
                0 => SOCKADDR_IN,
                _ => format,
            },
            src_addrlen: length,
            dest_addrlen: destination.map_or(0, |_| length),
            src_addr: encode(source),
            dest_addr: destination.map(encode).unwrap_or_default(),
            handle: Pointer::default(),
            tx_attr: Pointer::allocate(&[transmit]),
            rx_attr: Pointer::allocate(&[receive]),
            ep_attr: Pointer::allocate(&[endpoint]),
            domain_attr: Pointer::allocate(&[DomainAttr { name: name(), ..domain }]),
            fabric_attr: Pointer::allocate(&[FabricAttr {
                fabric: fabric.fabric,
                name: name(),
                ..Default::default()
            }]),
        }]))
    })
}

impl Info {
    /// Where it asks to listen. The host may be unspecified, and the port 0.
    pub fn source(&self) -> Option<SocketAddr> {
        address::decode(self.src_addr.slice(self.src_addrlen).ok()?).map(|(socket, _)| socket)
    }
}
