//! Atomics. Their arithmetic is that of Portals.

use portcullis::Buffer;
use portcullis::endpoint::raw::{LONGEST_ATOMIC, Place, Transfer};
use portcullis::portals::{Datatype, Operation};

use crate::abi::{DeferredWork, Descriptor, MsgAtomic, Piece, Pieces};
use crate::constants::{COMPARE_ATOMIC, FETCH_ATOMIC, TAGGED};
use crate::domain::Domain;
use crate::endpoint::Endpoint;
use crate::object::{Code, Object, Pointer, Result, refuse, status, table};
use crate::posting::Call;
use crate::rma::{place, remote_place};

/// `struct fi_ops_atomic`. The three classes of call take 0, 1 and 2 lists beside their operands: the results, and the
/// values to compare with.
pub fn calls() -> *const () {
    table![
        write,
        writev,
        writemsg,
        inject,
        fetch,
        fetchv,
        fetchmsg,
        compare,
        comparev,
        comparemsg,
        is_valid::<0>,
        is_valid::<1>,
        is_valid::<2>,
    ]
}

/// An operation, unless it only reads, and the type that it works on.
#[derive(Clone, Copy)]
struct Arithmetic(Option<Operation>, Datatype);

impl Arithmetic {
    /// What libfabric's numbers mean in a call of this class.
    fn of(datatype: u32, op: u32, class: usize) -> Result<Self> {
        use Datatype::*;
        const TYPES: [Datatype; 14] = [
            I8,
            U8,
            I16,
            U16,
            I32,
            U32,
            I64,
            U64,
            F32,
            F64,
            ComplexF32,
            ComplexF64,
            LongDouble,
            ComplexLongDouble,
        ];
        let decode = || {
            let operation = match (op, class) {
                (0..=9, 0 | 1) => Some(Operation::from_code(op as u8)?),
                (10, 1) => None,
                (11, 0 | 1) | (12..=18, 2) => Some(Operation::from_code(op as u8 - 1)?),
                _ => return None,
            };
            let &datatype = TYPES.get(datatype as usize)?;
            operation.is_none_or(|it| it.accepts(datatype)).then_some(Self(operation, datatype))
        };
        decode().ok_or(Code(libc::EOPNOTSUPP))
    }

    fn most_elements(self) -> usize {
        LONGEST_ATOMIC / self.1.size()
    }
}

/// `lists` is the operands, and then the lists of the call's class.
fn start(
    it: &Endpoint,
    call: Call<'_>,
    place: Place,
    (datatype, op): (u32, u32),
    lists: &[Pieces],
) -> Result {
    let Arithmetic(operation, datatype) = Arithmetic::of(datatype, op, lists.len() - 1)?;
    let list = |index: usize| lists.get(index).map(|list| list.buffer(datatype.size())).transpose();
    let result = list(1)?;
    let operands = if operation.is_some() { list(0)? } else { result.clone() }.unwrap_or_default();
    let length = operands.len();
    if length > LONGEST_ATOMIC {
        return Err(refuse(
            libc::EMSGSIZE,
            format_args!("an atomic works on {LONGEST_ATOMIC} bytes at most"),
        ));
    }
    let Some(operation) = operation else {
        return it.transmit(call, |ends| Transfer::atomic_read(ends, place, operands));
    };
    let result = result.map(|result| result.slice(0, length)).transpose()?;
    let payload = match list(2)? {
        Some(compared) => Buffer::gather([operands, compared.slice(0, length)?])?,
        None => operands,
    };
    it.transmit(call, |ends| Transfer::atomic(ends, place, (operation, datatype), (payload, result)))
}

/// The same for a call whose lists are one piece each, of `count` elements.
fn start_single<const N: usize>(
    it: &Endpoint,
    call: Call<'_>,
    (place, arithmetic): (Place, (u32, u32)),
    (starts, count): ([Pointer<u8>; N], usize),
) -> isize {
    let pieces = starts.map(|start| [Piece { start, length: count }]);
    status(|| start(it, call, place, arithmetic, &pieces.each_ref().map(|piece| Pieces::of(piece))))
}

impl MsgAtomic {
    pub fn start(&self, it: &Endpoint, more: &[Pieces], flags: u64, work: Option<&DeferredWork>) -> Result {
        let (call, mut lists) =
            (Call { data: self.data, work, ..Call::new(self.addr, self.context, flags) }, [self.pieces; 3]);
        lists[1..=more.len()].copy_from_slice(more);
        start(
            it,
            call,
            remote_place(self.remote, self.remote_count)?.0,
            (self.datatype, self.op),
            &lists[..=more.len()],
        )
    }
}

extern "C" fn is_valid<const CLASS: usize>(
    _: &Object<Endpoint>,
    datatype: u32,
    op: u32,
    count: Pointer<usize>,
) -> isize {
    status(|| Arithmetic::of(datatype, op, CLASS).map(|it| count.set_at(0, it.most_elements())))
}

/// `out` is a `struct fi_atomic_attr`: the most elements, and the size of one.
pub extern "C" fn query(
    _: &Object<Domain>,
    datatype: u32,
    op: u32,
    out: Pointer<[usize; 2]>,
    flags: u64,
) -> isize {
    status(|| {
        let class = match flags & (FETCH_ATOMIC | COMPARE_ATOMIC | TAGGED) {
            0 => 0,
            FETCH_ATOMIC => 1,
            COMPARE_ATOMIC => 2,
            _ => return Err(Code(libc::EOPNOTSUPP)),
        };
        Arithmetic::of(datatype, op, class).map(|it| out.set_at(0, [it.most_elements(), it.1.size()]))
    })
}

extern "C" fn write(
    it: &Object<Endpoint>,
    operands: Pointer<u8>,
    count: usize,
    _: Descriptor,
    peer: u64,
    offset: u64,
    key: u64,
    datatype: u32,
    op: u32,
    context: u64,
) -> isize {
    start_single(
        it,
        it.transmitting(peer, context),
        (place(offset, key), (datatype, op)),
        ([operands], count),
    )
}

extern "C" fn writev(
    it: &Object<Endpoint>,
    operands: Pointer<Piece>,
    _: Descriptor,
    operands_count: usize,
    peer: u64,
    offset: u64,
    key: u64,
    datatype: u32,
    op: u32,
    context: u64,
) -> isize {
    let lists = [Pieces::new(operands, operands_count)];
    status(|| start(it, it.transmitting(peer, context), place(offset, key), (datatype, op), &lists))
}

extern "C" fn writemsg(it: &Object<Endpoint>, message: Pointer<MsgAtomic>, flags: u64) -> isize {
    status(|| message.get()?.start(it, &[], flags, None))
}

extern "C" fn inject(
    it: &Object<Endpoint>,
    operands: Pointer<u8>,
    count: usize,
    peer: u64,
    offset: u64,
    key: u64,
    datatype: u32,
    op: u32,
) -> isize {
    start_single(it, Call::inject(peer), (place(offset, key), (datatype, op)), ([operands], count))
}

extern "C" fn fetch(
    it: &Object<Endpoint>,
    operands: Pointer<u8>,
    count: usize,
    _: Descriptor,
    results: Pointer<u8>,
    _: Descriptor,
    peer: u64,
    offset: u64,
    key: u64,
    datatype: u32,
    op: u32,
    context: u64,
) -> isize {
    start_single(
        it,
        it.transmitting(peer, context),
        (place(offset, key), (datatype, op)),
        ([operands, results], count),
    )
}

extern "C" fn fetchv(
    it: &Object<Endpoint>,
    operands: Pointer<Piece>,
    _: Descriptor,
    operands_count: usize,
    results: Pointer<Piece>,
    _: Descriptor,
    results_count: usize,
    peer: u64,
    offset: u64,
    key: u64,
    datatype: u32,
    op: u32,
    context: u64,
) -> isize {
    let lists = [Pieces::new(operands, operands_count), Pieces::new(results, results_count)];
    status(|| start(it, it.transmitting(peer, context), place(offset, key), (datatype, op), &lists))
}

extern "C" fn fetchmsg(
    it: &Object<Endpoint>,
    message: Pointer<MsgAtomic>,
    results: Pointer<Piece>,
    _: Descriptor,
    results_count: usize,
    flags: u64,
) -> isize {
    status(|| message.get()?.start(it, &[Pieces::new(results, results_count)], flags, None))
}

extern "C" fn compare(
    it: &Object<Endpoint>,
    operands: Pointer<u8>,
    count: usize,
    _: Descriptor,
    compared: Pointer<u8>,
    _: Descriptor,
    results: Pointer<u8>,
    _: Descriptor,
    peer: u64,
    offset: u64,
    key: u64,
    datatype: u32,
    op: u32,
    context: u64,
) -> isize {
    start_single(
        it,
        it.transmitting(peer, context),
        (place(offset, key), (datatype, op)),
        ([operands, results, compared], count),
    )
}

extern "C" fn comparev(
    it: &Object<Endpoint>,
    operands: Pointer<Piece>,
    _: Descriptor,
    operands_count: usize,
    compared: Pointer<Piece>,
    _: Descriptor,
    compared_count: usize,
    results: Pointer<Piece>,
    _: Descriptor,
    results_count: usize,
    peer: u64,
    offset: u64,
    key: u64,
    datatype: u32,
    op: u32,
    context: u64,
) -> isize {
    let lists = [
        Pieces::new(operands, operands_count),
        Pieces::new(results, results_count),
        Pieces::new(compared, compared_count),
    ];
    status(|| start(it, it.transmitting(peer, context), place(offset, key), (datatype, op), &lists))
}

extern "C" fn comparemsg(
    it: &Object<Endpoint>,
    message: Pointer<MsgAtomic>,
    compared: Pointer<Piece>,
    _: Descriptor,
    compared_count: usize,
    results: Pointer<Piece>,
    _: Descriptor,
    results_count: usize,
    flags: u64,
) -> isize {
    status(|| {
        message.get()?.start(
            it,
            &[Pieces::new(results, results_count), Pieces::new(compared, compared_count)],
            flags,
            None,
        )
    })
}
