//! Sends and receives, with tags and without.

use portcullis::Buffer;
use portcullis::endpoint::raw::Transfer;

use crate::abi::{DeferredWork, Descriptor, Msg, MsgTagged, Piece, Pieces};
use crate::endpoint::Endpoint;
use crate::object::{Object, Pointer, Result, code_of, status, table};
use crate::posting::Call;

/// `struct fi_ops_msg` and `struct fi_ops_tagged`.
pub fn calls() -> (*const (), *const ()) {
    (
        table![recv, recvv, recvmsg, send, sendv, sendmsg, inject, senddata, injectdata],
        table![trecv, trecvv, trecvmsg, tsend, tsendv, tsendmsg, tinject, tsenddata, tinjectdata],
    )
}

#[inline(always)]
fn start_send(it: &Endpoint, call: Call<'_>, tag: Option<u64>, buffer: Buffer) -> Result {
    it.transmit(
        call,
        #[inline(always)]
        |ends| Transfer::send(ends, tag, buffer),
    )
}

impl Msg {
    pub fn send(&self, it: &Endpoint, flags: u64, work: Option<&DeferredWork>) -> Result {
        let call = Call { data: self.data, work, ..Call::new(self.addr, self.context, flags) };
        start_send(it, call, None, self.pieces.buffer(1)?)
    }

    pub fn receive(&self, it: &Endpoint, flags: u64, work: Option<&DeferredWork>) -> Result {
        let call = Call { work, ..Call::new(self.addr, self.context, flags) };
        it.receive(call, self.pieces.buffer(1)?, None)
    }
}

impl MsgTagged {
    pub fn send(&self, it: &Endpoint, flags: u64, work: Option<&DeferredWork>) -> Result {
        let call = Call { data: self.data, work, ..Call::new(self.addr, self.context, flags) };
        start_send(it, call, Some(self.tag), self.pieces.buffer(1)?)
    }

    pub fn receive(&self, it: &Endpoint, flags: u64, work: Option<&DeferredWork>) -> Result {
        let call = Call { work, ..Call::new(self.addr, self.context, flags) };
        it.receive(call, self.pieces.buffer(1)?, Some((self.tag, self.ignore)))
    }
}

extern "C" fn recv(
    it: &Object<Endpoint>,
    start: Pointer<u8>,
    length: usize,
    _: Descriptor,
    peer: u64,
    context: u64,
) -> isize {
    code_of(it.receive(it.receiving(peer, context), start.buffer(length), None))
}

extern "C" fn recvv(
    it: &Object<Endpoint>,
    list: Pointer<Piece>,
    _: Descriptor,
    count: usize,
    peer: u64,
    context: u64,
) -> isize {
    let message = Msg { pieces: Pieces::new(list, count), addr: peer, context, data: 0 };
    code_of(message.receive(it, it.receiving(peer, context).flags, None))
}

extern "C" fn recvmsg(it: &Object<Endpoint>, message: Pointer<Msg>, flags: u64) -> isize {
    status(|| message.get()?.receive(it, flags, None))
}

extern "C" fn send(
    it: &Object<Endpoint>,
    start: Pointer<u8>,
    length: usize,
    _: Descriptor,
    peer: u64,
    context: u64,
) -> isize {
    code_of(start_send(it, it.transmitting(peer, context), None, start.buffer(length)))
}

extern "C" fn sendv(
    it: &Object<Endpoint>,
    list: Pointer<Piece>,
    _: Descriptor,
    count: usize,
    peer: u64,
    context: u64,
) -> isize {
    let message = Msg { pieces: Pieces::new(list, count), addr: peer, context, data: 0 };
    code_of(message.send(it, it.transmitting(peer, context).flags, None))
}

extern "C" fn sendmsg(it: &Object<Endpoint>, message: Pointer<Msg>, flags: u64) -> isize {
    status(|| message.get()?.send(it, flags, None))
}

extern "C" fn inject(it: &Object<Endpoint>, start: Pointer<u8>, length: usize, peer: u64) -> isize {
    code_of(start_send(it, Call::inject(peer), None, start.buffer(length)))
}

extern "C" fn senddata(
    it: &Object<Endpoint>,
    start: Pointer<u8>,
    length: usize,
    _: Descriptor,
    data: u64,
    peer: u64,
    context: u64,
) -> isize {
    code_of(start_send(it, it.transmitting(peer, context).with_data(data), None, start.buffer(length)))
}

extern "C" fn injectdata(
    it: &Object<Endpoint>,
    start: Pointer<u8>,
    length: usize,
    data: u64,
    peer: u64,
) -> isize {
    code_of(start_send(it, Call::inject(peer).with_data(data), None, start.buffer(length)))
}

extern "C" fn trecv(
    it: &Object<Endpoint>,
    start: Pointer<u8>,
    length: usize,
    _: Descriptor,
    peer: u64,
    tag: u64,
    ignore: u64,
    context: u64,
) -> isize {
    code_of(it.receive(it.receiving(peer, context), start.buffer(length), Some((tag, ignore))))
}

extern "C" fn trecvv(
    it: &Object<Endpoint>,
    list: Pointer<Piece>,
    _: Descriptor,
    count: usize,
    peer: u64,
    tag: u64,
    ignore: u64,
    context: u64,
) -> isize {
    let message = MsgTagged { pieces: Pieces::new(list, count), addr: peer, tag, ignore, context, data: 0 };
    code_of(message.receive(it, it.receiving(peer, context).flags, None))
}

extern "C" fn trecvmsg(it: &Object<Endpoint>, message: Pointer<MsgTagged>, flags: u64) -> isize {
    status(|| message.get()?.receive(it, flags, None))
}

extern "C" fn tsend(
    it: &Object<Endpoint>,
    start: Pointer<u8>,
    length: usize,
    _: Descriptor,
    peer: u64,
    tag: u64,
    context: u64,
) -> isize {
    code_of(start_send(it, it.transmitting(peer, context), Some(tag), start.buffer(length)))
}

extern "C" fn tsendv(
    it: &Object<Endpoint>,
    list: Pointer<Piece>,
    _: Descriptor,
    count: usize,
    peer: u64,
    tag: u64,
    context: u64,
) -> isize {
    let message =
        MsgTagged { pieces: Pieces::new(list, count), addr: peer, tag, ignore: 0, context, data: 0 };
    code_of(message.send(it, it.transmitting(peer, context).flags, None))
}

extern "C" fn tsendmsg(it: &Object<Endpoint>, message: Pointer<MsgTagged>, flags: u64) -> isize {
    status(|| message.get()?.send(it, flags, None))
}

extern "C" fn tinject(
    it: &Object<Endpoint>,
    start: Pointer<u8>,
    length: usize,
    peer: u64,
    tag: u64,
) -> isize {
    code_of(start_send(it, Call::inject(peer), Some(tag), start.buffer(length)))
}

extern "C" fn tsenddata(
    it: &Object<Endpoint>,
    start: Pointer<u8>,
    length: usize,
    _: Descriptor,
    data: u64,
    peer: u64,
    tag: u64,
    context: u64,
) -> isize {
    code_of(start_send(it, it.transmitting(peer, context).with_data(data), Some(tag), start.buffer(length)))
}

extern "C" fn tinjectdata(
    it: &Object<Endpoint>,
    start: Pointer<u8>,
    length: usize,
    data: u64,
    peer: u64,
    tag: u64,
) -> isize {
    code_of(start_send(it, Call::inject(peer).with_data(data), Some(tag), start.buffer(length)))
}
