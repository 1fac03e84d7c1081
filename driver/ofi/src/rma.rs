//! Reads and writes of a peer's registered memory.

use portcullis::Buffer;
use portcullis::endpoint::Key;
use portcullis::endpoint::raw::{Place, Transfer};

use crate::abi::{DeferredWork, Descriptor, MsgRma, Piece, Pieces, RemotePiece};
use crate::endpoint::Endpoint;
use crate::object::{Object, Pointer, Result, code_of, refuse, status, table};
use crate::posting::Call;

/// `struct fi_ops_rma`.
pub fn calls() -> *const () {
    table![read, readv, readmsg, write, writev, writemsg, inject, writedata, injectdata]
}

pub fn place(offset: u64, key: u64) -> Place {
    Place { key: Key(key), offset }
}

/// The one remote piece of a transfer, and its length.
pub fn remote_place(pieces: Pointer<RemotePiece>, count: usize) -> Result<(Place, usize)> {
    match pieces.slice(count)? {
        [] => Ok((place(0, 0), 0)),
        [piece] => Ok((place(piece.addr, piece.key), piece.length)),
        _ => Err(refuse(libc::EINVAL, "the rma_iov_limit is 1")),
    }
}

fn start_read(it: &Endpoint, call: Call<'_>, place: Place, buffer: Buffer) -> Result {
    it.transmit(call, |ends| Transfer::read(ends, place, buffer))
}

fn start_write(it: &Endpoint, call: Call<'_>, place: Place, buffer: Buffer) -> Result {
    it.transmit(call, |ends| Transfer::write(ends, place, buffer))
}

impl MsgRma {
    /// The shorter side says how much moves.
    fn parts<'a>(&self, flags: u64, work: Option<&'a DeferredWork>) -> Result<(Call<'a>, Place, Buffer)> {
        let ((place, length), buffer) =
            (remote_place(self.remote, self.remote_count)?, self.pieces.buffer(1)?);
        let call = Call { data: self.data, work, ..Call::new(self.addr, self.context, flags) };
        Ok((call, place, buffer.slice(0, length.min(buffer.len()))?))
    }

    pub fn read(&self, it: &Endpoint, flags: u64, work: Option<&DeferredWork>) -> Result {
        self.parts(flags, work).and_then(|(call, place, buffer)| start_read(it, call, place, buffer))
    }

    pub fn write(&self, it: &Endpoint, flags: u64, work: Option<&DeferredWork>) -> Result {
        self.parts(flags, work).and_then(|(call, place, buffer)| start_write(it, call, place, buffer))
    }
}

extern "C" fn read(
    it: &Object<Endpoint>,
    start: Pointer<u8>,
    length: usize,
    _: Descriptor,
    peer: u64,
    offset: u64,
    key: u64,
    context: u64,
) -> isize {
    code_of(start_read(it, it.transmitting(peer, context), place(offset, key), start.buffer(length)))
}

extern "C" fn readv(
    it: &Object<Endpoint>,
    list: Pointer<Piece>,
    _: Descriptor,
    count: usize,
    peer: u64,
    offset: u64,
    key: u64,
    context: u64,
) -> isize {
    status(|| {
        start_read(
            it,
            it.transmitting(peer, context),
            place(offset, key),
            Pieces::new(list, count).buffer(1)?,
        )
    })
}

extern "C" fn readmsg(it: &Object<Endpoint>, message: Pointer<MsgRma>, flags: u64) -> isize {
    status(|| message.get()?.read(it, flags, None))
}

extern "C" fn write(
    it: &Object<Endpoint>,
    start: Pointer<u8>,
    length: usize,
    _: Descriptor,
    peer: u64,
    offset: u64,
    key: u64,
    context: u64,
) -> isize {
    code_of(start_write(it, it.transmitting(peer, context), place(offset, key), start.buffer(length)))
}

extern "C" fn writev(
    it: &Object<Endpoint>,
    list: Pointer<Piece>,
    _: Descriptor,
    count: usize,
    peer: u64,
    offset: u64,
    key: u64,
    context: u64,
) -> isize {
    status(|| {
        start_write(
            it,
            it.transmitting(peer, context),
            place(offset, key),
            Pieces::new(list, count).buffer(1)?,
        )
    })
}

extern "C" fn writemsg(it: &Object<Endpoint>, message: Pointer<MsgRma>, flags: u64) -> isize {
    status(|| message.get()?.write(it, flags, None))
}

extern "C" fn inject(
    it: &Object<Endpoint>,
    start: Pointer<u8>,
    length: usize,
    peer: u64,
    offset: u64,
    key: u64,
) -> isize {
    code_of(start_write(it, Call::inject(peer), place(offset, key), start.buffer(length)))
}

extern "C" fn writedata(
    it: &Object<Endpoint>,
    start: Pointer<u8>,
    length: usize,
    _: Descriptor,
    data: u64,
    peer: u64,
    offset: u64,
    key: u64,
    context: u64,
) -> isize {
    code_of(start_write(
        it,
        it.transmitting(peer, context).with_data(data),
        place(offset, key),
        start.buffer(length),
    ))
}

extern "C" fn injectdata(
    it: &Object<Endpoint>,
    start: Pointer<u8>,
    length: usize,
    data: u64,
    peer: u64,
    offset: u64,
    key: u64,
) -> isize {
    code_of(start_write(it, Call::inject(peer).with_data(data), place(offset, key), start.buffer(length)))
}
