//! Making a window: two allgathers, each of which carries any member's failure to all.
//!
//! ```text
//! allocate ─▶ allgather(host, device, length) ─▶ choose who does atomics ─▶ register, connect,
//!             trade memory with neighbours ─▶ allgather(addresses, keys)
//! ```

use std::fs::File;
use std::sync::Arc;

use portcullis_verbs::{Access, Atomics, RemoteAddress};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Window;
use super::connect::{Mappings, Neighbour, Share, connect, direct_rails_meet};
use super::control::{Layout, RankSet};
use super::members::{ADDRESS_SPACE, Entry, Members, Method, Part};
use super::service::Windows;
use super::state::State;
use super::transfer::new_bounce;
#[cfg(doc)]
use crate::ErrorKind;
use crate::error::error;
use crate::memory::Registered;
use crate::node::{Node, Worker};
use crate::portals::state::Portals;
use crate::portals::{EntryOptions, MatchEntry};
use crate::{Buffer, Error, Group, ProgressMode, Rank, Result};

/// A group of up to this many connects as its window is made, so that a target need never run
/// again. In a larger one, a pair connects on first use, which takes the target's helper thread.
pub(super) const CONNECTED_AT_ONCE: u32 = 64;

const PART: &str = "its part of the window";

/// What each member says of itself first.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Introduction {
    /// 0 if it shares memory with nobody.
    neighbourhood: u64,
    /// How many bytes of data follow the control memory in its file.
    shared_data: u64,
    /// Its [`Group::order`]. Slots, fences and locks are laid out by rank, so all must number alike.
    order: u64,
    serial: u32,
    rails: u8,
    has_atomics: u8,
    is_mappable: u8,
    has_helper: u8,
}

/// This rank's memory.
struct Memory {
    data: Buffer,
    control: Buffer,
    file: Option<Arc<File>>,
    is_ours: bool,
}

/// What all members conclude from the introductions.
struct Plan {
    id: u64,
    methods: [Method; 2],
    is_registered: bool,
    neighbours: Vec<Neighbour>,
}

enum Wanted<'a> {
    Allocated(usize),
    Given(&'a Buffer),
}

impl Window {
    /// Makes a window with `length` zero bytes on this rank, rounded up to a multiple of eight.
    /// Every member must call this or [`Self::over`], each with a length of its own, which may be 0.
    ///
    /// # Errors
    ///
    /// It fails on every member if it fails on one: [`System`](ErrorKind::System) without the
    /// memory, [`LimitReached`](ErrorKind::LimitReached) at the memlock limit or beyond
    /// [`Self::MAX_RANKS`], and [`PeerFailed`](ErrorKind::PeerFailed) if a member is lost.
    /// [`InvalidArgument`](ErrorKind::InvalidArgument) if the members list the group in different orders.
    pub fn allocate(group: &Group, length: usize) -> Result<Self> {
        Self::create(group, Wanted::Allocated(length))
    }

    /// Makes a window of memory that the caller has. Other ranks of this host cannot map it, so in
    /// a group that is all on one host they reach it more slowly, through this rank's helper thread.
    ///
    /// Memory from [`Buffer::from_raw_parts`] must stay valid until the window is freed or dropped.
    ///
    /// # Errors
    ///
    /// As for [`Self::allocate`], and [`InvalidArgument`](ErrorKind::InvalidArgument) for an I/O vector.
    pub fn over(group: &Group, memory: &Buffer) -> Result<Self> {
        Self::create(group, Wanted::Given(memory))
    }

    fn create(group: &Group, wanted: Wanted<'_>) -> Result<Self> {
        let (layout, runner) = (Layout { members: group.size() }, group.node().runner());
        if layout.members > Self::MAX_RANKS {
            return Err(error!(
                LimitReached,
                "a window has at most {} members, not {}",
                Self::MAX_RANKS,
                layout.members
            ));
        }
        let neighbourhood = runner.enter()?.core.connections().neighbourhood();
        let memory = Memory::new(wanted, layout, neighbourhood.is_some());
        let introduction = memory.as_ref().map_err(Error::clone).and_then(|memory| {
            let mut worker = runner.lock();
            Windows::install(&mut worker, group.processes())?;
            Ok(memory.introduce(&mut worker, group, neighbourhood))
        });
        let introductions = group.agree(PART, introduction)?;
        let mut plan = Plan::new(group, &introductions)?;
        if plan.is_registered
            && introductions.iter().any(|member| member.rails > 1)
            && !direct_rails_meet(group, PART)?
        {
            (plan.methods, plan.is_registered) = ([Method::Portals; 2], false);
        }
        let memory = memory?;

        let place = runner.lock().serve(|windows: &mut Windows, _| {
            let place = windows.states.insert(State::new(
                plan.id,
                group.rank(),
                group.shared_members(),
                (memory.control.clone(), plan.methods[Part::Control as usize]),
            ));
            windows.by_id.insert(plan.id, place);
            place
        });
        let mappings = plan.meet_neighbours(group, &memory);
        let entry = mappings.as_ref().map_err(Error::clone).and_then(|_| {
            // The window may leave no memlock for it later.
            if plan.is_registered
                && runner.lock().serve(|windows: &mut Windows, _| windows.desk.bounces.is_empty())
            {
                let bounce = new_bounce(group.node())?;
                runner.lock().serve(|windows: &mut Windows, _| windows.desk.bounces.push(bounce));
            }
            let registrations =
                if plan.is_registered { memory.register(group.node())? } else { [None, None] };
            let entry = runner.lock().serve(|windows: &mut Windows, portals| {
                memory.open(&mut windows.states[place], portals, registrations)
            })?;
            if layout.members <= CONNECTED_AT_ONCE {
                connect(group, (0..layout.members).map(Rank).filter(|&member| member != group.rank()))?;
            }
            Ok(entry)
        });
        let entries = group.agree(PART, entry).and_then(|entries: Vec<Entry>| {
            let is_sound = entries.iter().all(Entry::is_sound)
                && mappings.iter().flatten().all(|(member, [data, _])| {
                    data.as_ref().is_none_or(|data| entries[member.0 as usize].describes(data))
                });
            is_sound
                .then_some(entries)
                .ok_or_else(|| error!(PeerFailed, "a member gave a misaligned address, or a wrong length"))
        });
        let entries = entries.inspect_err(|cause| {
            if !memory.data.is_allocated() {
                super::leave::close_data(group.node(), place);
            }
            runner.lock().serve(|windows: &mut Windows, portals| {
                // If the cause is a death, some members may have made the window, and would wait for us.
                windows.states[place].spread_fault(portals, cause);
                windows.states[place].say_that_we_left(portals, group);
                if cause.kind() != crate::ErrorKind::PeerFailed {
                    return windows.remove(portals, place);
                }
                // They may be using our keys too, so the memory stays open, as that of a dropped window does.
                let state = &mut windows.states[place];
                state.is_orphan = true;
                state.begin_leaving(portals);
            });
        })?;

        let mut members = Members::new(entries.into());
        members.add_near(group.rank(), [Some(memory.data.clone()), Some(memory.control)]);
        mappings?.into_iter().for_each(|(member, parts)| members.add_near(member, parts));
        let Plan { id, methods, is_registered, .. } = plan;
        let (group, targets) = (group.clone(), RankSet::new(layout.members));
        let (memory, timeout) = (memory.data, None);
        let may_stripe = introductions.iter().all(|member| member.rails > 1 && member.has_helper != 0);
        Ok(Self {
            group,
            id,
            place,
            memory,
            members,
            layout,
            methods,
            is_registered,
            may_stripe,
            targets,
            timeout,
        })
    }
}

impl Memory {
    fn new(wanted: Wanted<'_>, layout: Layout, is_shared: bool) -> Result<Self> {
        let (given, length) = match wanted {
            Wanted::Given(buffer) => (Some(buffer), buffer.len()),
            Wanted::Allocated(length) => (None, length),
        };
        let start = given.map_or(Some(0), |buffer| buffer.contiguous().map(<*mut u8>::addr));
        let start = start.ok_or_else(|| error!(InvalidArgument, "an I/O vector cannot be a window"))?;
        if start.saturating_add(length) as u64 >= ADDRESS_SPACE - 8 {
            return Err(error!(
                InvalidArgument,
                "a window of {length} bytes does not fit below address 2^48"
            ));
        }
        let allocated = if given.is_some() { 0 } else { length.next_multiple_of(8) };
        let (control, data, file) = if is_shared {
            let (whole, file) = Buffer::shareable(layout.len() + allocated)?;
            (whole.part(0, layout.len()), whole.part(layout.len(), allocated), Some(Arc::new(file)))
        } else {
            (Buffer::zeroed(layout.len())?, Buffer::zeroed(allocated)?, None)
        };
        Ok(Self { data: given.cloned().unwrap_or(data), control, file, is_ours: given.is_none() })
    }

    fn introduce(&self, worker: &mut Worker, group: &Group, neighbourhood: Option<u64>) -> Introduction {
        let serial = worker.serve(|windows: &mut Windows, _| {
            windows.desk.begun = windows.desk.begun.wrapping_add(1);
            windows.desk.begun
        });
        Introduction {
            neighbourhood: neighbourhood.unwrap_or(0),
            shared_data: if self.is_ours { self.data.len() as u64 } else { 0 },
            order: group.order(),
            serial,
            rails: worker.core.connections().rails.adapters.len() as u8,
            has_atomics: (worker.core.connections().atomics() != Atomics::None).into(),
            is_mappable: (self.is_ours || self.data.is_empty()).into(),
            has_helper: (group.node().settings().progress != ProgressMode::Manual).into(),
        }
    }

    /// Registers each part that has any bytes.
    fn register(&self, node: &Node) -> Result<[Option<Registered>; 2]> {
        let mut access = Access::LOCAL_WRITE | Access::REMOTE_WRITE | Access::REMOTE_READ;
        access.set(Access::REMOTE_ATOMIC, node.runner().lock().core.connections().atomics() != Atomics::None);
        let register =
            |part: &Buffer| (!part.is_empty()).then(|| node.register(part, access, None)).transpose();
        Ok([register(&self.data)?, register(&self.control)?])
    }

    /// Lets the members in, and says what they need for it.
    fn open(
        &self,
        state: &mut State,
        portals: &mut Portals<'_>,
        mut registrations: [Option<Registered>; 2],
    ) -> Result<Entry> {
        let mut addresses = [RemoteAddress::default(); 2];
        for (part, buffer) in [(Part::Data, &self.data), (Part::Control, &self.control)] {
            let (opening, address) = (&mut state.openings[part as usize], &mut addresses[part as usize]);
            let entry = MatchEntry::new(buffer).matching(state.id, 0).with(EntryOptions::GET);
            opening.entry = Some(portals.append(part.portal(), entry)?);
            address.address = buffer.address_of(0) as u64;
            if let Some(registration) = registrations[part as usize].take() {
                *address = opening.registration.insert(registration).remote(0);
            }
        }
        Ok(Entry::new(self.data.len(), addresses))
    }
}

impl Plan {
    fn new(group: &Group, all: &[Introduction]) -> Result<Self> {
        let (own, order) = (group.members()[group.rank().0 as usize], group.order());
        if let Some((other, _)) = group.members().iter().zip(all).find(|(_, other)| other.order != order) {
            return Err(error!(
                InvalidArgument,
                "ranks {own} and {other} list the window's group in different orders; give `Job::group` the \
                 same list on every member"
            ));
        }
        let here = all[group.rank().0 as usize].neighbourhood;
        let is_near = |other: &Introduction| here != 0 && other.neighbourhood == here;
        let (methods, is_registered) = if all.iter().all(is_near) {
            let is_mapped = all.len() == 1 || all.iter().all(|member| member.is_mappable != 0);
            ([if is_mapped { Method::Processor } else { Method::Portals }, Method::Processor], false)
        } else if all.iter().all(|member| member.has_atomics != 0) {
            ([Method::Adapter; 2], true)
        } else {
            ([Method::Portals; 2], all.iter().all(|member| member.rails != 0))
        };
        let members = (0..).map(Rank).zip(all.iter().copied());
        let neighbours = members
            .filter(|(member, other)| *member != group.rank() && is_near(other))
            .map(|(member, other)| Neighbour {
                member,
                shared_data: other.shared_data,
                is_mappable: other.is_mappable != 0,
            })
            .collect();
        Ok(Self {
            id: u64::from(group.members()[0].0) << 32 | u64::from(all[0].serial),
            methods,
            is_registered,
            neighbours,
        })
    }

    fn meet_neighbours(&self, group: &Group, memory: &Memory) -> Result<Mappings> {
        let Some(file) = &memory.file else { return Ok(Vec::new()) };
        let (control_length, needs_lane) = (memory.control.len(), self.is_registered);
        Share { window: self.id, file, control_length, needs_lane }.trade(group, &self.neighbours)
    }
}
