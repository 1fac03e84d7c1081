//! Puts, gets and atomics, at once or triggered.
//!
//! The specification fixes their arguments. They stand in rows: the local end, the remote end, the rest.

use std::ffi::{c_int, c_void};

use portcullis::ErrorKind;
use portcullis::portals::{
    Ack, Action, Counter, Datatype, DescriptorHandle, Fetch, Interface, Operation, Transfer,
};

use crate::abi::*;
use crate::interfaces::portal;
use crate::library::on_object;
use crate::pointers::In;
use crate::refusal::{Outcome, invalid};

/// The arguments that every operation has.
struct Ends {
    md: Handle,
    offset: usize,
    length: usize,
    target: PtlProcess,
    index: u32,
    bits: u64,
    remote: usize,
    user: *mut c_void,
}

impl Ends {
    #[inline(always)]
    fn transfer(self, interface: &Interface, ack: u8, data: u64) -> Outcome<Transfer> {
        let ack = match ack {
            PTL_NO_ACK_REQ => Ack::None,
            PTL_ACK_REQ => Ack::Full,
            PTL_CT_ACK_REQ => Ack::Counting,
            PTL_OC_ACK_REQ => Ack::Completed,
            _ => return Err(invalid!("there is no kind of ack {}", { ack })),
        };
        let (descriptor, target) =
            (DescriptorHandle::from_bits(self.md), self.target.to_address(interface.kind())?);
        let transfer =
            Transfer::new(descriptor, self.length, target, portal(self.index)?).matching(self.bits);
        Ok(transfer
            .offsets(self.offset, self.remote)
            .context(self.user.addr() as u64)
            .header_data(data)
            .ack(ack))
    }
}

#[inline]
fn arithmetic(operation: u8, datatype: u8) -> Outcome<(Operation, Datatype)> {
    let in_portals = Datatype::from_code(datatype).filter(|_| datatype <= Datatype::ComplexLongDouble as u8);
    let known = Operation::from_code(operation).zip(in_portals);
    known.ok_or_else(|| invalid!("operation {} or datatype {} is unknown", { operation }, { datatype }))
}

/// `PtlSwap` has an operand, and takes exactly the operations that `PtlFetchAtomic` does not.
fn fetch(
    into: Handle,
    offset: usize,
    operand: Option<In<u8>>,
    operation: u8,
    datatype: u8,
) -> Outcome<Fetch> {
    let (operation, datatype) = arithmetic(operation, datatype)?;
    let mut fetch = Fetch::new(operation, datatype, DescriptorHandle::from_bits(into), offset);
    match operand {
        None if operation.is_swap() => return Err(invalid!("{operation:?} is for PtlSwap")),
        Some(_) if !operation.is_swap() => return Err(invalid!("{operation:?} is for PtlFetchAtomic")),
        Some(operand) if operation.takes_operand() => {
            // SAFETY: an operand is one element.
            let operand = unsafe { operand.array(datatype.size(), "operand") }?;
            fetch.operand[..operand.len()].copy_from_slice(operand);
        }
        _ => {}
    }
    Ok(fetch)
}

/// An abort ends a wait for room, but the operation has been started by then.
#[inline]
fn started(result: portcullis::Result<()>) -> Outcome {
    match result {
        Err(cause) if cause.kind() != ErrorKind::Aborted => Err(cause.into()),
        _ => Ok(PTL_OK),
    }
}

fn defer(interface: &Interface, counter: Handle, threshold: u64, action: Action) -> Outcome {
    Ok(interface.trigger(Counter::from_bits(counter), threshold, action).map(|()| PTL_OK)?)
}

#[unsafe(no_mangle)]
#[rustfmt::skip]
extern "C" fn PtlPut(
    md: Handle, offset: usize, length: usize, ack: u8,
    target: PtlProcess, index: u32, bits: u64, remote: usize, user: *mut c_void,
    data: u64,
) -> c_int {
    let ends = Ends { md, offset, length, target, index, bits, remote, user };
    on_object("PtlPut", md, |interface| {
        let transfer = ends.transfer(interface, ack, data)?;
        started(interface.put(&transfer))
    })
}

#[unsafe(no_mangle)]
#[rustfmt::skip]
extern "C" fn PtlGet(
    md: Handle, offset: usize, length: usize,
    target: PtlProcess, index: u32, bits: u64, remote: usize, user: *mut c_void,
) -> c_int {
    let ends = Ends { md, offset, length, target, index, bits, remote, user };
    on_object("PtlGet", md, |interface| {
        let transfer = ends.transfer(interface, PTL_NO_ACK_REQ, 0)?;
        started(interface.get(&transfer))
    })
}

#[unsafe(no_mangle)]
#[rustfmt::skip]
extern "C" fn PtlAtomic(
    md: Handle, offset: usize, length: usize, ack: u8,
    target: PtlProcess, index: u32, bits: u64, remote: usize, user: *mut c_void,
    data: u64, operation: u8, datatype: u8,
) -> c_int {
    let ends = Ends { md, offset, length, target, index, bits, remote, user };
    on_object("PtlAtomic", md, |interface| {
        let transfer = ends.transfer(interface, ack, data)?;
        let (operation, datatype) = arithmetic(operation, datatype)?;
        started(interface.atomic(&transfer, operation, datatype))
    })
}

#[unsafe(no_mangle)]
#[rustfmt::skip]
extern "C" fn PtlFetchAtomic(
    into: Handle, into_offset: usize, md: Handle, offset: usize, length: usize,
    target: PtlProcess, index: u32, bits: u64, remote: usize, user: *mut c_void,
    data: u64, operation: u8, datatype: u8,
) -> c_int {
    let ends = Ends { md, offset, length, target, index, bits, remote, user };
    on_object("PtlFetchAtomic", md, |interface| {
        let transfer = ends.transfer(interface, PTL_NO_ACK_REQ, data)?;
        let fetch = fetch(into, into_offset, None, operation, datatype)?;
        started(interface.fetch(&transfer, &fetch))
    })
}

#[unsafe(no_mangle)]
#[rustfmt::skip]
extern "C" fn PtlSwap(
    into: Handle, into_offset: usize, md: Handle, offset: usize, length: usize,
    target: PtlProcess, index: u32, bits: u64, remote: usize, user: *mut c_void,
    data: u64, operand: In<u8>, operation: u8, datatype: u8,
) -> c_int {
    let ends = Ends { md, offset, length, target, index, bits, remote, user };
    on_object("PtlSwap", md, |interface| {
        let transfer = ends.transfer(interface, PTL_NO_ACK_REQ, data)?;
        let fetch = fetch(into, into_offset, Some(operand), operation, datatype)?;
        started(interface.fetch(&transfer, &fetch))
    })
}

#[unsafe(no_mangle)]
#[rustfmt::skip]
extern "C" fn PtlTriggeredPut(
    md: Handle, offset: usize, length: usize, ack: u8,
    target: PtlProcess, index: u32, bits: u64, remote: usize, user: *mut c_void,
    data: u64, counter: Handle, threshold: u64,
) -> c_int {
    let ends = Ends { md, offset, length, target, index, bits, remote, user };
    on_object("PtlTriggeredPut", md, |interface| {
        let transfer = ends.transfer(interface, ack, data)?;
        defer(interface, counter, threshold, Action::Put(transfer))
    })
}

#[unsafe(no_mangle)]
#[rustfmt::skip]
extern "C" fn PtlTriggeredGet(
    md: Handle, offset: usize, length: usize,
    target: PtlProcess, index: u32, bits: u64, remote: usize, user: *mut c_void,
    counter: Handle, threshold: u64,
) -> c_int {
    let ends = Ends { md, offset, length, target, index, bits, remote, user };
    on_object("PtlTriggeredGet", md, |interface| {
        let transfer = ends.transfer(interface, PTL_NO_ACK_REQ, 0)?;
        defer(interface, counter, threshold, Action::Get(transfer))
    })
}

#[unsafe(no_mangle)]
#[rustfmt::skip]
extern "C" fn PtlTriggeredAtomic(
    md: Handle, offset: usize, length: usize, ack: u8,
    target: PtlProcess, index: u32, bits: u64, remote: usize, user: *mut c_void,
    data: u64, operation: u8, datatype: u8, counter: Handle, threshold: u64,
) -> c_int {
    let ends = Ends { md, offset, length, target, index, bits, remote, user };
    on_object("PtlTriggeredAtomic", md, |interface| {
        let transfer = ends.transfer(interface, ack, data)?;
        let (operation, datatype) = arithmetic(operation, datatype)?;
        defer(interface, counter, threshold, Action::Atomic(transfer, operation, datatype))
    })
}

#[unsafe(no_mangle)]
#[rustfmt::skip]
extern "C" fn PtlTriggeredFetchAtomic(
    into: Handle, into_offset: usize, md: Handle, offset: usize, length: usize,
    target: PtlProcess, index: u32, bits: u64, remote: usize, user: *mut c_void,
    data: u64, operation: u8, datatype: u8, counter: Handle, threshold: u64,
) -> c_int {
    let ends = Ends { md, offset, length, target, index, bits, remote, user };
    on_object("PtlTriggeredFetchAtomic", md, |interface| {
        let transfer = ends.transfer(interface, PTL_NO_ACK_REQ, data)?;
        let fetch = fetch(into, into_offset, None, operation, datatype)?;
        defer(interface, counter, threshold, Action::Fetch(transfer, fetch))
    })
}

#[unsafe(no_mangle)]
#[rustfmt::skip]
extern "C" fn PtlTriggeredSwap(
    into: Handle, into_offset: usize, md: Handle, offset: usize, length: usize,
    target: PtlProcess, index: u32, bits: u64, remote: usize, user: *mut c_void,
    data: u64, operand: In<u8>, operation: u8, datatype: u8, counter: Handle, threshold: u64,
) -> c_int {
    let ends = Ends { md, offset, length, target, index, bits, remote, user };
    on_object("PtlTriggeredSwap", md, |interface| {
        let transfer = ends.transfer(interface, PTL_NO_ACK_REQ, data)?;
        let fetch = fetch(into, into_offset, Some(operand), operation, datatype)?;
        defer(interface, counter, threshold, Action::Fetch(transfer, fetch))
    })
}
