//! Has the C compiler check the header against the Rust side.

use std::io::Write;
use std::process::{Command, Stdio};

use portcullis::portals::{
    Datatype, DescriptorOptions, EntryOptions, EventKind, Failure, List, Operation, PortalOptions,
};

use super::{CONSTANTS, STRUCTURES};

pub struct Structure {
    pub name: &'static str,
    pub size: usize,
    pub alignment: usize,
    /// Each one's name, offset and size.
    pub fields: &'static [(&'static str, usize, usize)],
}

/// Asserts that each C expression has the value beside it.
fn header_agrees(facts: impl IntoIterator<Item = (String, u64)>) {
    let mut source = String::from("#include <stddef.h>\n#include <portals4.h>\n");
    for (expression, value) in facts {
        source += &format!("_Static_assert({expression} == {value}ull, \"{expression} is not {value}\");\n");
    }
    let mut compiler = Command::new("cc")
        .args(["-std=c11", "-pedantic", "-Werror", "-fsyntax-only", "-xc", "-"])
        .arg(concat!("-I", env!("CARGO_MANIFEST_DIR"), "/include"))
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    assert!(compiler.wait().unwrap().success());
}

/// Pairs values with the names, separated by spaces, that they have after `prefix`.
fn named<T: Into<u64>>(prefix: &str, names: &str, values: impl IntoIterator<Item = T>) -> Vec<(String, u64)> {
    let (names, values): (Vec<_>, Vec<_>) =
        (names.split_whitespace().collect(), values.into_iter().collect());
    assert_eq!(names.len(), values.len(), "{prefix}");
    names.iter().zip(values).map(|(name, value)| (format!("{prefix}{name}"), value.into())).collect()
}

#[test]
fn structures_have_the_headers_layout() {
    header_agrees(STRUCTURES.iter().flat_map(|&Structure { name, size, alignment, fields }| {
        let fields = fields.iter().flat_map(move |&(field, offset, size)| {
            let within = if name == "ptl_process_t" { "phys." } else { "" };
            let field = format!("{within}{}", field.trim_start_matches("r#"));
            [
                (format!("offsetof({name}, {field})"), offset),
                (format!("sizeof((({name} *)0)->{field})"), size),
            ]
        });
        let whole = [(format!("sizeof({name})"), size), (format!("_Alignof({name})"), alignment)];
        fields.chain(whole).map(|(expression, value)| (expression, value as u64))
    }));
}

#[test]
fn structures_keep_the_sizes_that_existing_binaries_use() {
    let sizes: Vec<_> = STRUCTURES.iter().map(|structure| structure.size).collect();
    assert_eq!(sizes, [8, 16, 16, 32, 32, 64, 80, 96]);
}

#[test]
fn constants_have_the_headers_values() {
    header_agrees(CONSTANTS.iter().map(|&(name, value)| (name.to_owned(), value)));
}

#[test]
fn option_bits_pass_through_unchanged() {
    let portal = "ONLY_USE_ONCE FLOWCTRL ONLY_TRUNCATE MATCH_UNORDERED ALLOC_DISABLED";
    header_agrees(named("PTL_PT_", portal, PortalOptions::all().iter().map(|it| it.bits())));

    let descriptor = "EVENT_CT_SEND EVENT_CT_REPLY EVENT_CT_ACK UNORDERED EVENT_SUCCESS_DISABLE VOLATILE
        EVENT_SEND_DISABLE UNRELIABLE EVENT_CT_BYTES";
    header_agrees(named("PTL_MD_", descriptor, DescriptorOptions::all().iter().map(|it| it.bits())));

    let list =
        "OP_PUT OP_GET USE_ONCE UNEXPECTED_HDR_DISABLE IS_ACCESSIBLE EVENT_LINK_DISABLE EVENT_COMM_DISABLE
        EVENT_FLOWCTRL_DISABLE EVENT_SUCCESS_DISABLE EVENT_OVER_DISABLE EVENT_UNLINK_DISABLE EVENT_CT_COMM
        EVENT_CT_OVERFLOW EVENT_CT_BYTES";
    let matching = format!("{list} MANAGE_LOCAL NO_TRUNCATE MAY_ALIGN LOCAL_INC_UH_RLENGTH");
    let within = |mask| EntryOptions::from_bits_retain(mask - 1).iter().map(|it| it.bits());
    header_agrees(named("PTL_LE_", list, within(super::PTL_LE_APPEND_OPTIONS_MASK)));
    header_agrees(named("PTL_ME_", &matching, within(super::PTL_ME_APPEND_OPTIONS_MASK)));
}

#[test]
fn arithmetic_passes_through_unchanged() {
    use Datatype::*;
    use Operation::*;
    let names = "MIN MAX SUM PROD LOR LAND LXOR BOR BAND BXOR";
    let combining =
        [Min, Max, Sum, Product, LogicalOr, LogicalAnd, LogicalXor, BitwiseOr, BitwiseAnd, BitwiseXor];
    header_agrees(named("PTL_", names, combining.map(|it| it as u8)));

    let swaps = [Swap, MaskedSwap, CompareSwap, CompareSwapNotEqual, CompareSwapLess, CompareSwapGreater];
    let swaps = swaps.into_iter().chain([CompareSwapLessOrEqual, CompareSwapGreaterOrEqual]);
    let names = "SWAP MSWAP CSWAP CSWAP_NE CSWAP_LT CSWAP_GT CSWAP_LE CSWAP_GE";
    header_agrees(named("PTL_", names, swaps.map(|it| it as u8)));

    let names = "INT8_T UINT8_T INT16_T UINT16_T INT32_T UINT32_T INT64_T UINT64_T FLOAT DOUBLE LONG_DOUBLE
        FLOAT_COMPLEX DOUBLE_COMPLEX LONG_DOUBLE_COMPLEX";
    let types = [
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
        LongDouble,
        ComplexF32,
        ComplexF64,
        ComplexLongDouble,
    ];
    header_agrees(named("PTL_", names, types.map(|it| it as u8)));
}

#[test]
fn event_codes_pass_through_unchanged() {
    use EventKind::*;
    let names = "GET PUT ATOMIC FETCH_ATOMIC GET_OVERFLOW PUT_OVERFLOW ATOMIC_OVERFLOW FETCH_ATOMIC_OVERFLOW";
    let operations = [Get, Put, Atomic, Fetch, GetOverflow, PutOverflow, AtomicOverflow, FetchOverflow];
    header_agrees(named("PTL_EVENT_", names, operations.map(|it| it as u8)));

    let names = "REPLY SEND ACK PT_DISABLED LINK AUTO_UNLINK AUTO_FREE SEARCH";
    let others = [Reply, Send, Ack, PortalDisabled, Link, AutoUnlink, AutoFree, Search];
    header_agrees(named("PTL_EVENT_", names, others.map(|it| it as u8)));

    use Failure::{Dropped, NoMatch, OperationViolation, PermissionViolation, Undeliverable};
    let names = "UNDELIVERABLE DROPPED PT_DISABLED PERM_VIOLATION OP_VIOLATION NO_MATCH";
    let failures =
        [Undeliverable, Dropped, Failure::PortalDisabled, PermissionViolation, OperationViolation, NoMatch];
    header_agrees(named("PTL_NI_", names, failures.map(|it| it as u8)));
    header_agrees(named("PTL_", "PRIORITY_LIST OVERFLOW_LIST", [List::Priority as u8, List::Overflow as u8]));
}
