//! Operations that the target's Portals layer serves, where neither a mapping nor the adapter can.

use super::members::Part;
use super::service::Windows;
use super::transfer::Place;
use super::{Context, Window};
use crate::error::error;
use crate::portals::state::Portals;
use crate::portals::transfer::Request;
use crate::portals::{
    Ack, Datatype, DescriptorHandle, DescriptorOptions, Event, Fetch, MemoryDescriptor, Operation, Transfer,
};
use crate::{Buffer, Rank, Result};

/// The most software RMAs in flight to one target.
const MOST_IN_FLIGHT: u32 = 64;

pub(super) struct SoftwareRma {
    window: u64,
    target: Rank,
    descriptor: DescriptorHandle,
}

/// What a software RMA does with its buffer.
#[derive(Clone, Copy)]
pub(super) enum Task<'a> {
    Put,
    Get,
    Atomic(Operation, Datatype),
    /// Combines its first half into the target, with this operand. The second takes the old values.
    Fetch(Operation, Datatype, &'a [u8]),
}

impl Window {
    /// Starts a software RMA, once there is room for one.
    pub(super) fn send_software_rma(&self, place: Place, buffer: &Buffer, task: Task<'_>) -> Result<()> {
        self.until(|context| {
            let in_flight = context.state.busy.get(&place.target).map_or(0, |busy| busy.software_rmas);
            (in_flight < MOST_IN_FLIGHT).then(|| context.start_software_rma(place, buffer, task))
        })
    }
}

impl Context<'_, '_> {
    pub(super) fn start_software_rma(&mut self, place: Place, buffer: &Buffer, task: Task<'_>) -> Result<()> {
        let Place { target, part, offset } = place;
        self.check_alive(target)?;
        let memory = MemoryDescriptor::new(buffer).reporting_to(self.desk.events);
        let descriptor = self.portals.bind(memory.with(DescriptorOptions::NO_SEND_EVENTS))?;
        let (mut length, mut fetch) = (buffer.len(), None);
        let request = match task {
            Task::Put => Request::Put,
            Task::Get => Request::Get,
            Task::Atomic(operation, datatype) => Request::Atomic(operation, datatype),
            Task::Fetch(operation, datatype, operand) => {
                length /= 2;
                let fetch = fetch.insert(Fetch::new(operation, datatype, descriptor, length));
                fetch.operand[..operand.len()].copy_from_slice(operand);
                Request::Fetch(fetch)
            }
        };
        let transfer = Transfer::new(descriptor, length, self.in_job(target), Part::portal(part))
            .matching(self.window.id)
            .offsets(0, offset)
            .context(self.desk.software_rmas.vacant_key() as u64)
            .ack(Ack::Full);
        self.portals.issue(&transfer, request).inspect_err(|_| drop(self.portals.release(descriptor)))?;
        self.desk.software_rmas.insert(SoftwareRma { window: self.window.id, target, descriptor });
        let busy = self.state.busy.entry(target).or_default();
        (busy.software_rmas, busy.borrows, busy.is_reported) = (busy.software_rmas + 1, true, false);
        Ok(())
    }
}

impl Windows {
    pub(super) fn end_software_rma(&mut self, portals: &mut Portals<'_>, event: &Event) {
        let Some(rma) = self.desk.software_rmas.try_remove(event.context as usize) else { return };
        // Its answer comes after the last use of its memory.
        let _ = portals.release(rma.descriptor);
        let state = self.by_id.get(&rma.window).map(|&place| &mut self.states[place]);
        let Some(busy) = state.and_then(|state| state.busy.get_mut(&rma.target)) else { return };
        busy.software_rmas -= 1;
        if let Some(failure) = event.failure {
            let loss = portals.resolve(event.peer).ok().and_then(|peer| portals.connections().failure(peer));
            let refusal = || error!(PeerFailed, "{} has closed its window: {failure}", event.peer);
            busy.failure.get_or_insert_with(|| loss.unwrap_or_else(refusal));
        }
    }
}
