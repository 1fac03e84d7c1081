//! Address vectors. Every `fi_addr_t` is an index, and a transfer reads it with no lock.

use std::collections::BTreeSet;
use std::ffi::{c_char, c_int};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};

use parking_lot::Mutex;
use portcullis::endpoint::Address;

use crate::address;
use crate::constants::*;
use crate::domain::Domain;
use crate::object::{
    Class, Code, Held, INVALID, Object, Pointer, Result, amount, refuse, status, table, unsupported,
};

pub struct Vector {
    /// The latest of `Book::tables`. Each place holds an address, or 0.
    start: AtomicPtr<AtomicU64>,
    length: AtomicUsize,
    book: Mutex<Book>,
    pub domain: Held<Domain>,
}

#[derive(Default)]
struct Book {
    /// Each is twice as long as the one before, which is kept, since a thread may still be reading it.
    tables: Vec<Vec<AtomicU64>>,
    used: usize,
    vacant: BTreeSet<usize>,
    indices: BTreeSet<(Address, usize)>,
}

#[repr(C)]
pub struct Attributes {
    kind: u32,
    receive_context_bits: c_int,
    count: usize,
    endpoints_per_node: usize,
    name: Pointer<c_char>,
    map_address: usize,
    flags: u64,
}

impl Class for Vector {
    const CLASS: usize = 11;
}

impl Vector {
    #[inline(always)]
    pub fn get(&self, index: u64) -> Result<Address> {
        #[cold]
        fn unknown(index: u64) -> Code {
            refuse(libc::EINVAL, format_args!("the address vector has nothing at {index:#x}"))
        }
        if index >= self.length.load(Acquire) as u64 {
            return Err(unknown(index));
        }
        // SAFETY: a table is published before its length, and lives as long as the vector.
        match unsafe { &*self.start.load(Acquire).add(index as usize) }.load(Relaxed) {
            0 => Err(unknown(index)),
            bits => Ok(Address::from_bits(bits)),
        }
    }

    /// The lowest index that holds an address.
    pub fn index_of(&self, address: Address) -> Option<u64> {
        self.book
            .lock()
            .indices
            .range((address, 0)..=(address, usize::MAX))
            .next()
            .map(|&(_, index)| index as u64)
    }

    fn add(&self, address: Address) -> Result<u64> {
        self.domain.worker.forgive(address)?;
        let book = &mut *self.book.lock();
        let index = book.vacant.pop_first().unwrap_or(book.used);
        book.used = book.used.max(index + 1);
        let latest = book.tables.last().map_or(&[][..], Vec::as_slice);
        if index == latest.len() {
            let copy =
                |index| AtomicU64::new(latest.get(index).map_or(0, |place: &AtomicU64| place.load(Relaxed)));
            let table = Vec::from_iter((0..(2 * index).max(64)).map(copy));
            self.start.store(table.as_ptr().cast_mut(), Release);
            self.length.store(table.len(), Release);
            book.tables.push(table);
        }
        book.tables[book.tables.len() - 1][index].store(address.to_bits(), Relaxed);
        book.indices.insert((address, index));
        Ok(index as u64)
    }

    /// All its addresses are of its domain's family.
    fn address_length(&self) -> usize {
        address::length_for(self.domain.worker.node().id().address())
    }

    /// Inserts what is sound of `addresses`, and returns how many those are.
    fn add_all(&self, addresses: impl Iterator<Item = Option<Address>>, out: Results) -> Result<usize> {
        if out.flags & AV_USER_ID != 0 {
            return Err(Code(EBADFLAGS));
        }
        let mut added = 0;
        for (place, address) in addresses.enumerate() {
            let index = address.map(|address| self.add(address)).transpose()?;
            out.indices.set_at(place, index.unwrap_or(ADDR_UNSPEC));
            if out.flags & SYNC_ERR != 0 {
                out.errors.set_at(place, index.map_or(libc::EADDRNOTAVAIL, |_| 0));
            }
            added += usize::from(index.is_some());
        }
        Ok(added)
    }
}

struct Results {
    indices: Pointer<u64>,
    flags: u64,
    errors: Pointer<c_int>,
}

pub extern "C" fn open(
    domain: &Object<Domain>,
    attributes: Pointer<Attributes>,
    out: Pointer<Pointer<Object<Vector>>>,
    context: u64,
) -> isize {
    status(|| {
        let &Attributes { kind, name, flags, .. } = attributes.get()?;
        if !name.is_null() || flags & (EVENT | AV_USER_ID | PEER) != 0 {
            return Err(refuse(
                libc::ENOSYS,
                "an address vector is neither shared nor asynchronous, and has no user ids",
            ));
        } else if kind == 0 {
            attributes.cast().set(AV_TABLE)?;
        }
        let (start, length, book) = Default::default();
        let calls = table![insert, insert_service, unsupported, remove, look_up, print, unsupported];
        Object::open(Vector { start, length, book, domain: domain.hold() }, &[calls], context, out)
    })
}

extern "C" fn insert(
    vector: &Object<Vector>,
    addresses: Pointer<u8>,
    count: usize,
    indices: Pointer<u64>,
    flags: u64,
    errors: Pointer<c_int>,
) -> isize {
    amount(|| {
        let length = vector.address_length();
        let addresses = addresses.slice(count.checked_mul(length).ok_or(INVALID)?)?.chunks(length);
        vector.add_all(addresses.map(address::decode_endpoint), Results { indices, flags, errors })
    })
}

extern "C" fn insert_service(
    vector: &Object<Vector>,
    node: Pointer<c_char>,
    service: Pointer<c_char>,
    indices: Pointer<u64>,
    flags: u64,
    errors: Pointer<c_int>,
) -> isize {
    amount(|| {
        let mut found = address::resolve(node.text().ok_or(INVALID)?, service.text(), false).into_iter();
        let found = found.find(|(socket, _)| address::length_for(socket.ip()) == vector.address_length());
        let address = found.and_then(|(socket, number)| Address::at(socket, number.into()));
        vector.add_all([address].into_iter(), Results { indices, flags, errors })
    })
}

extern "C" fn remove(vector: &Object<Vector>, indices: Pointer<u64>, count: usize, _flags: u64) -> isize {
    status(|| {
        let book = &mut *vector.book.lock();
        for &index in indices.slice(count)? {
            book.indices.remove(&(vector.get(index)?, index as usize));
            book.tables[book.tables.len() - 1][index as usize].store(0, Relaxed);
            book.vacant.insert(index as usize);
        }
        Ok(())
    })
}

extern "C" fn look_up(vector: &Object<Vector>, index: u64, into: Pointer<u8>, room: Pointer<usize>) -> isize {
    status(|| {
        let bytes = address::encode_endpoint(vector.get(index)?);
        into.fill(*room.get()?, &bytes);
        room.set(bytes.len())
    })
}

extern "C" fn print(
    vector: &Object<Vector>,
    address: Pointer<u8>,
    into: Pointer<u8>,
    room: &mut usize,
) -> Pointer<u8> {
    let address = address.slice(vector.address_length()).ok().and_then(address::decode_endpoint);
    let text = address.map_or("(no address)".into(), |address| format!("portcullis://{address}"));
    into.fill_text(std::mem::replace(room, text.len() + 1), text.as_bytes());
    into
}
