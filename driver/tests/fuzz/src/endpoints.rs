//! What endpoints and the libfabric provider parse: headers from a peer, and addresses from a program.

use std::ffi::CString;
use std::time::Duration;

use portcullis::endpoint::raw::{Domain, Found, Level, Notice, Place, Receive, Transfer};
use portcullis::endpoint::{Access, Address, Key};
use portcullis::portals::{Datatype, Operation};
use portcullis::{Buffer, Job, Result};

#[path = "../../../ofi/src/address.rs"]
#[expect(dead_code, reason = "the provider has more uses for it")]
mod address;

pub fn damage_endpoints(input: &[u8]) {
    crate::wire::damage(input, &[exchange]);
}

/// Each rank does every kind of transfer to the next, and most messages come before their receives.
fn exchange(job: &Job) -> Result<()> {
    let (domain, memory) = (Domain::of(job.node()), Buffer::zeroed(100_000)?);
    let (endpoint, queue) = (domain.open_endpoint()?, domain.open_queue()?);
    let ends = (endpoint, Address::from(job.processes()[crate::wire::next(job).0 as usize]));
    let (place, notice) =
        (Place { key: Key(1), offset: 0 }, Notice { queue, is_quiet: false, ..Notice::NONE });
    let part = |length| memory.slice(0, length);
    let receive =
        |tag, min_free| Receive { endpoint, source: None, tag, buffer: memory.clone(), min_free, notice };
    domain.offer(place.key, memory.clone(), 0, Access::all())?;
    domain.receive(receive(None, 64))?;
    job.barrier()?;
    let mut transfers = vec![
        Transfer::atomic(ends, place, (Operation::Sum, Datatype::F64), (part(64)?, None)),
        Transfer::atomic(ends, place, (Operation::CompareSwap, Datatype::U32), (part(16)?, Some(part(8)?))),
    ];
    for length in [8, 9000, 70_000] {
        transfers.extend([
            Transfer::send(ends, None, part(length)?),
            Transfer::send(ends, Some(1), part(length)?),
        ]);
        transfers.extend([
            Transfer::write(ends, place, part(length)?),
            Transfer::read(ends, place, part(length)?),
        ]);
    }
    let completions = transfers.len() + 6;
    for mut transfer in transfers {
        (transfer.notice, transfer.level, transfer.is_fenced) =
            (notice, Level::Delivered, transfer.length() == 9000);
        domain.start(transfer)?;
    }
    job.barrier()?;
    (0..3).try_for_each(|_| domain.receive(receive(Some((1, 0)), 0)))?;
    for _ in 0..completions {
        if domain.read(queue, (1, Some(Duration::from_secs(10))), |_, _| ())? == Found::Failure {
            domain.take_failure(queue)?;
        }
    }
    job.barrier()?;
    domain.close_endpoint(endpoint).and_then(|()| domain.withdraw(place.key))
}

/// Takes `input` for a socket's address, and for the text of one. What is understood must come back as it was meant.
pub fn addresses(input: &[u8]) {
    for family in [libc::AF_INET, libc::AF_INET6, 0] {
        let bytes = [&(family as u16).to_ne_bytes(), input].concat();
        if let Some((socket, number)) = address::decode(&bytes) {
            assert_eq!(address::decode(&address::encode(socket, number)), Some((socket, number)));
        }
        if let Some(endpoint) = address::decode_endpoint(&bytes) {
            assert_eq!(address::decode_endpoint(&address::encode_endpoint(endpoint)), Some(endpoint));
            let text = CString::new(format!("portcullis://{endpoint}")).expect("it has no zero");
            let [(socket, number)] = address::resolve(&text, None, true)[..] else { panic!("{text:?}") };
            assert_eq!(Address::at(socket, number.into()), Some(endpoint));
        }
    }
    if let Ok(text) = CString::new(input) {
        address::resolve(&text, None, true);
        address::port_of(Some(&text));
    }
}
