//! What the side channel carries, and how it is laid out.

use std::fmt;
use std::net::Ipv6Addr;

use portcullis_verbs::Endpoint;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::port::{PackedPort, PortNote};
use crate::ProcessId;
use crate::connection::mending::{Mend, Move};
use crate::connection::proving::Unable;

/// Reads differently in the other byte order.
const MAGIC: u32 = u32::from_be_bytes(*b"PCLS");

/// The version of everything on the wire, and in shared memory.
const VERSION: u16 = 4;

const HAS_ENDPOINT: u8 = 1;
const GLOBAL_ROUTE: u8 = 2;
const HAS_BARRIER: u8 = 4;
const WAS_SLOW: u8 = 8;
const HAS_TCP: u8 = 16;
const LISTENS_ON_RAILS: u8 = 32;

/// The route of a queue pair that has none.
const NO_ROUTE: u16 = u16::MAX;

/// One step of a handshake. Its size, its magic and its version stay put in every version.
#[derive(Clone, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Record {
    magic: u32,
    pub(super) version: u16,
    step: u8,
    flags: u8,
    pub(super) from: u64,
    pub(super) to: u64,
    pub(super) nonce: [u8; 16],
    gid: [u8; 16],
    number: u32,
    sequence: u32,
    lid: u16,
    mtu: u16,
    reads_served: u16,
    route: u16,
    user: u32,
    process: u32,
    text: [u8; 272],
    pub(super) mac: [u8; 32],
}

/// Who a process says it is.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Identity {
    pub host: String,
    pub process: u32,
    pub user: u32,
}

/// One half of a link.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Details {
    pub identity: Identity,
    pub has_barrier: bool,
    /// Whether its links are TCP connections.
    pub has_tcp: bool,
    /// Whether it can also be called at the first address of each of its rails.
    pub listens_on_rails: bool,
    /// Half of a queue pair, and its route. Shared memory has none: its descriptors travel beside the record.
    pub endpoint: Option<Endpoint>,
    pub route: u8,
    /// What the host of its id stands for, if that is an alias.
    pub address: Option<Ipv6Addr>,
}

/// Why a call is refused before anything has been proved.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Refusal {
    Nonsense,
    Secret,
    /// The other side speaks this version.
    Version(u16),
}

impl fmt::Display for Refusal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Nonsense => write!(formatter, "the other end is not the Portcullis node that was meant"),
            Self::Secret => write!(
                formatter,
                "our secrets differ; give both the same PORTCULLIS_SECRET, or the same ~/.config/portcullis/key"
            ),
            Self::Version(theirs) => write!(
                formatter,
                "it speaks wire version {theirs}, and we speak {VERSION}; run the same Portcullis on both"
            ),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Step {
    Hello,
    Challenge,
    Refuse(Refusal),
    Proof,
    Accept(Details),
    Busy,
    Ready(Details),
    /// One of its ports.
    Port(PortNote),
    /// The callee's half of a queue pair, or why it has none on that route.
    Answer(Endpoint),
    Unable(Unable),
    Go,
    /// Its half of the link could not be made, and why.
    Fail(String),
    Goodbye,
    /// A label for the file that travels beside the record, and perhaps half of a lane.
    Parcel(u64, Option<Endpoint>),
    /// A step in making or replacing a queue pair of a connection that is up.
    Mend(Mend),
    /// The answers to a call that resumes a connection, besides `Busy`.
    Resumed,
    Unknown,
}

impl Record {
    pub(super) fn new(from: u64, to: u64, step: &Step) -> Self {
        let mut record = Self { magic: MAGIC, version: VERSION, from, to, ..Self::new_zeroed() };
        record.step = match step {
            Step::Hello => 1,
            Step::Challenge => 2,
            Step::Refuse(Refusal::Secret) => 3,
            Step::Refuse(_) => 4,
            Step::Proof => 5,
            Step::Accept(_) => 6,
            Step::Busy => 7,
            Step::Ready(_) => 8,
            Step::Go => 9,
            Step::Fail(_) => 10,
            Step::Goodbye => 11,
            Step::Parcel(..) => 12,
            Step::Resumed => 13,
            Step::Unknown => 14,
            Step::Port(_) => 15,
            Step::Answer(_) => 16,
            Step::Unable(_) => 17,
            Step::Mend(mend) => match mend.what {
                Move::Down(_) => 18,
                Move::Offer { .. } => 19,
                Move::Answer { .. } => 20,
                Move::Go => 21,
                Move::GiveUp(_) => 22,
            },
        };
        match step {
            Step::Accept(details) | Step::Ready(details) => record.put_details(details),
            Step::Fail(cause) => put_text(&mut record.text, cause),
            Step::Port(note) => {
                record.text[..size_of::<PackedPort>()].copy_from_slice(note.pack().as_bytes())
            }
            &Step::Answer(endpoint) => record.put_labelled(0, Some(endpoint)),
            Step::Unable(unable) => {
                put_text(&mut record.text, &unable.cause);
                record.flags = if unable.was_slow { WAS_SLOW } else { 0 };
            }
            &Step::Parcel(label, endpoint) => record.put_labelled(label, endpoint),
            Step::Mend(mend) => record.put_mend(mend),
            _ => {}
        }
        record
    }

    pub(super) fn step(&self) -> Result<Step, Refusal> {
        Ok(match self.step {
            _ if self.magic != MAGIC => return Err(Refusal::Nonsense),
            _ if self.version != VERSION => return Err(Refusal::Version(self.version)),
            1 => Step::Hello,
            2 => Step::Challenge,
            3 => Step::Refuse(Refusal::Secret),
            4 => Step::Refuse(Refusal::Nonsense),
            5 => Step::Proof,
            6 => Step::Accept(self.details()),
            7 => Step::Busy,
            8 => Step::Ready(self.details()),
            9 => Step::Go,
            10 => Step::Fail(text(&self.text)),
            11 => Step::Goodbye,
            12 => Step::Parcel(u128::from_le_bytes(self.nonce) as u64, self.details().endpoint),
            13 => Step::Resumed,
            14 => Step::Unknown,
            15 => {
                let packed = PackedPort::read_from_prefix(&self.text).ok();
                Step::Port(packed.and_then(|(port, _)| PortNote::unpack(&port)).ok_or(Refusal::Nonsense)?)
            }
            16 => Step::Answer(self.details().endpoint.ok_or(Refusal::Nonsense)?),
            17 => Step::Unable(Unable { cause: text(&self.text), was_slow: self.flags & WAS_SLOW != 0 }),
            _ => Step::Mend(self.mend().ok_or(Refusal::Nonsense)?),
        })
    }

    fn put_mend(&mut self, Mend { lane, epoch, what }: &Mend) {
        match what {
            Move::Down(cause) | Move::GiveUp(cause) => put_text(&mut self.text, cause),
            &Move::Offer { route, half, received } => {
                self.put_labelled(received, Some(half));
                self.route = route.map_or(NO_ROUTE, u16::from);
            }
            &Move::Answer { half, received } => self.put_labelled(received, Some(half)),
            Move::Go => {}
        }
        (self.user, self.process) = ((*lane).into(), *epoch);
    }

    fn mend(&self) -> Option<Mend> {
        let (half, received) = (self.details().endpoint, u128::from_le_bytes(self.nonce) as u64);
        let what = match self.step {
            18 => Move::Down(text(&self.text)),
            19 => Move::Offer { route: self.route.try_into().ok(), half: half?, received },
            20 => Move::Answer { half: half?, received },
            21 => Move::Go,
            22 => Move::GiveUp(text(&self.text)),
            _ => return None,
        };
        Some(Mend { lane: self.user.try_into().ok()?, epoch: self.process, what })
    }

    /// Who it claims to be from.
    pub(crate) fn sender(&self) -> ProcessId {
        ProcessId::from_bits(self.from)
    }

    /// The bytes that its MAC covers.
    pub(super) fn signed(&self) -> &[u8] {
        &self.as_bytes()[..std::mem::offset_of!(Self, mac)]
    }

    fn put_labelled(&mut self, label: u64, endpoint: Option<Endpoint>) {
        self.put_details(&Details { endpoint, ..Details::default() });
        self.nonce = u128::from(label).to_le_bytes();
    }

    fn put_details(
        &mut self,
        Details { identity, has_barrier, has_tcp, listens_on_rails, endpoint, route, address }: &Details,
    ) {
        put_text(&mut self.text, &identity.host);
        (self.route, self.nonce) = ((*route).into(), address.map_or([0; _], |it| it.octets()));
        (self.user, self.process) = (identity.user, identity.process);
        self.flags = if *has_barrier { HAS_BARRIER } else { 0 } | if *has_tcp { HAS_TCP } else { 0 };
        self.flags |= if *listens_on_rails { LISTENS_ON_RAILS } else { 0 };
        if let Some(endpoint) = endpoint {
            self.flags |= HAS_ENDPOINT | if endpoint.global { GLOBAL_ROUTE } else { 0 };
            (self.gid, self.number, self.sequence) =
                (endpoint.gid.octets(), endpoint.number, endpoint.sequence);
            (self.lid, self.mtu, self.reads_served) =
                (endpoint.lid, endpoint.mtu, endpoint.reads_served.into());
        }
    }

    fn details(&self) -> Details {
        Details {
            identity: Identity { host: text(&self.text), process: self.process, user: self.user },
            route: self.route as u8,
            address: (self.nonce != [0; _]).then(|| self.nonce.into()),
            has_tcp: self.flags & HAS_TCP != 0,
            listens_on_rails: self.flags & LISTENS_ON_RAILS != 0,
            has_barrier: self.flags & HAS_BARRIER != 0,
            endpoint: (self.flags & HAS_ENDPOINT != 0).then(|| Endpoint {
                gid: Ipv6Addr::from(self.gid),
                number: self.number,
                sequence: self.sequence,
                lid: self.lid,
                mtu: self.mtu,
                reads_served: self.reads_served as u8,
                global: self.flags & GLOBAL_ROUTE != 0,
            }),
        }
    }
}

/// Stores as much of a text as fits.
pub(super) fn put_text(field: &mut [u8], text: &str) {
    let bytes = text.bytes().map(|byte| if byte == b'\n' { b';' } else { byte });
    field.iter_mut().zip(bytes).for_each(|(slot, byte)| *slot = byte);
}

pub(super) fn text(field: &[u8]) -> String {
    String::from_utf8_lossy(field).chars().filter(|character| !character.is_control()).collect()
}
