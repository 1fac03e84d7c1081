//! The rails of a context, and the order in which it prefers them.
//!
//! The fastest come first, and of those the nearest. The processes of a host take turns among rails that are
//! equally good. A rail's *number* is its place in [`Rails::adapters`], and names it within its process.
//!
//! Rail 0 is the *direct* rail, for windows and channels. An adapter's atomics are atomic only against its
//! own, so all peers must reach a process's memory through one rail. That is its favourite, if all the fastest
//! are on one network. Where each has a subnet of its own, it is the host's first, which other hosts choose too.

use std::cmp::Reverse;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use nix::errno::Errno;
use nix::sys::socket::{self, AddressFamily, UnixAddr};
use portcullis_topology::Locality;
use portcullis_verbs::{Gid, Hardware};

use super::contact::{PortNote, stream};
use crate::error::error;
use crate::forking::Socket;
use crate::transport::Bell;
use crate::transport::rc::{Adapter, PassedOver, Rail, Survey};
use crate::{FabricKind, Result, Settings};

/// The most rails of a context. So many of the ports that are passed over are told to peers too.
pub(super) const MOST_RAILS: usize = 16;

/// What a node with an adapter holds before it has any peer.
const DESCRIPTORS_TO_OPEN: usize = 8;

/// More processes than this on each rail need not take exact turns.
const SEATS: usize = 256;

#[derive(Default)]
pub(crate) struct Rails {
    pub adapters: Vec<Arc<Adapter>>,
    /// Their numbers, the favourite first.
    pub(super) preference: Vec<u8>,
    /// A bit for each rail that is further away than the favourite.
    distant: u32,
    pub(super) passed_over: Vec<PassedOver>,
    /// The best GID of each rail, in an order that is the same for all processes of the host.
    pub(super) addresses: Vec<Gid>,
    _seat: Option<Socket>,
}

impl Rails {
    /// An adapter that was asked for, by name or by fabric, must work. So must one whose link is up:
    /// running without it would hide a limit that is too low until the first remote peer.
    pub(crate) fn open(settings: &Settings) -> Result<Self> {
        let required = settings.fabric == Some(FabricKind::Verbs) || settings.device.is_some();
        if !matches!(settings.fabric, None | Some(FabricKind::Verbs)) {
            return Ok(Self::default());
        }
        // Short of descriptors, libibverbs finds no device and does not say why.
        drop((0..DESCRIPTORS_TO_OPEN).map(|_| Bell::new()).collect::<Result<Vec<_>>>()?);
        if !required && Hardware::names().is_empty() {
            return Ok(Self::default());
        }
        let mut survey = Survey::take(settings)?;
        match survey.check() {
            Ok(()) => {}
            Err(cause) if settings.device.is_some() => return Err(cause),
            Err(cause) if required => {
                return Err(error!(Device, "the verbs fabric was asked for, but {cause}"));
            }
            Err(cause) => {
                tracing::warn!("only peers on this host can be reached: {cause}");
                return Ok(Self { passed_over: survey.passed_over, ..Self::default() });
            }
        }
        // A slower adapter is usually the management network's.
        survey.rails.sort_by_key(|rail| Reverse(rail.port.speed));
        for rail in survey.rails.split_off(survey.rails.len().min(MOST_RAILS)) {
            survey.pass_over(rail.name(), format_args!("a process uses at most {MOST_RAILS} ports"));
        }
        Self::arrange(survey)
    }

    fn arrange(Survey { mut rails, passed_over }: Survey) -> Result<Self> {
        let names = Vec::from_iter(rails.iter().map(|rail| rail.device.description().name.as_str()));
        let nearness = Locality::here().nearness_of(&names);
        let merit = |&index: &usize| Reverse((rails[index].port.speed, nearness[index]));
        let mut order = Vec::from_iter(0..rails.len());
        order.sort_by_key(merit);
        let equals = order.iter().take_while(|&index| merit(index) == merit(&order[0])).count();
        let seat = take_seat(&Vec::from_iter(order[..equals].iter().map(|&index| rails[index].name())));
        order[..equals].rotate_left(seat.as_ref().map_or(0, |&(turn, _)| turn));

        let addresses = Vec::from_iter(rails.iter().filter_map(|rail| rail.port.best_gid().copied()));
        let fastest = rails.iter().take_while(|rail| rail.port.speed == rails[0].port.speed).count();
        let is_one_network = addresses[..fastest].iter().all(|gid| gid.shares_subnet(&addresses[0]));
        let direct = if is_one_network { order[0] } else { 0 };
        rails.swap(0, direct);
        let number = |index| if index == direct { 0 } else if index == 0 { direct } else { index } as u8;
        let distant = order.iter().filter(|&&index| nearness[index] < nearness[order[0]]);
        Ok(Self {
            distant: distant.map(|&index| 1 << number(index)).sum(),
            adapters: rails.into_iter().map(Adapter::new).collect::<Result<_>>()?,
            preference: order.into_iter().map(number).collect(),
            passed_over,
            addresses,
            _seat: seat.map(|(_, socket)| socket),
        })
    }

    /// These rails, preferred in this order.
    #[cfg(feature = "sim")]
    pub(crate) fn of(rails: Vec<Rail>) -> Result<Self> {
        let preference = (0..rails.len() as u8).collect();
        let adapters = rails.into_iter().map(Adapter::new).collect::<Result<_>>()?;
        Ok(Self { adapters, preference, ..Self::default() })
    }

    pub(super) fn is_near(&self, rail: u8) -> bool {
        self.distant >> rail & 1 == 0
    }

    /// How often users' memory has been registered.
    pub(crate) fn registrations(&self) -> usize {
        self.adapters.iter().map(|adapter| adapter.registrar.registrations()).sum()
    }

    /// The rails with their numbers, the favourite first.
    pub(super) fn preferred(&self) -> impl Iterator<Item = (u8, &Rail)> {
        self.preference.iter().map(|&number| (number, &self.adapters[usize::from(number)].rail))
    }

    /// What a peer is told: each rail as it is now, the favourite first, and then the ports that are not used.
    pub(super) fn notes(&self) -> Vec<PortNote> {
        let rails = self.preferred().map(|(number, rail)| PortNote::of_rail(number, rail));
        rails.chain(self.passed_over.iter().take(MOST_RAILS).map(PortNote::of_unused)).collect()
    }
}

/// Which of these rails has the fewest processes, and the socket that counts this one among them. A seat is
/// an abstract socket's name, so it needs no launcher's help, and is freed however its process ends.
fn take_seat(rails: &[String]) -> Option<(usize, Socket)> {
    let socket = (rails.len() > 1).then(|| stream(AddressFamily::Unix))?.ok()?;
    for seat in 0..SEATS * rails.len() {
        let (turn, row) = (seat % rails.len(), seat / rails.len());
        let name =
            UnixAddr::new_abstract(format!("portcullis/rail/{}/{row}", rails[turn]).as_bytes()).ok()?;
        match socket::bind(socket.as_raw_fd(), &name) {
            Ok(()) => return Some((turn, socket)),
            Err(Errno::EADDRINUSE) => {}
            Err(_) => break,
        }
    }
    Some((fastrand::usize(..rails.len()), socket))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn processes_take_turns_among_equal_rails_and_a_seat_that_is_left_is_taken_next() {
        let rails = ["a", "b", "c"].map(|name| format!("{name}{}:1", std::process::id()));
        let mut seats = Vec::from_iter((0..5).map(|_| take_seat(&rails).unwrap()));
        assert_eq!(Vec::from_iter(seats.iter().map(|(turn, _)| *turn)), [0, 1, 2, 0, 1]);
        seats.remove(1);
        assert_eq!(take_seat(&rails).unwrap().0, 1);
    }
}
