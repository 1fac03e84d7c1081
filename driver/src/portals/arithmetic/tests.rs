//! Every operation on every datatype, against a model that works on wide integers.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::Operation::*;
use super::*;

/// A real and an imaginary part. Floating types are given small whole numbers, on which they are exact.
type Value = (i128, i128);

fn operations() -> impl Iterator<Item = Operation> {
    (0..=u8::MAX).filter_map(Operation::from_code)
}

/// Those on which the model is exact.
fn datatypes() -> impl Iterator<Item = Datatype> {
    (0..=u8::MAX).filter_map(Datatype::from_code).filter(|it| ![Datatype::F16, Datatype::BF16].contains(it))
}

fn model(operation: Operation, old: Value, new: Value, operand: Value) -> Value {
    let swap_if = |condition| if condition { new } else { old };
    let (a, b) = (old.0, new.0);
    match operation {
        Min => old.min(new),
        Max => old.max(new),
        Sum => (a + b, old.1 + new.1),
        Product => (a.wrapping_mul(b) - old.1 * new.1, a * new.1 + old.1 * b),
        LogicalOr => ((a != 0 || b != 0).into(), 0),
        LogicalAnd => ((a != 0 && b != 0).into(), 0),
        LogicalXor => (((a != 0) != (b != 0)).into(), 0),
        BitwiseOr => (a | b, 0),
        BitwiseAnd => (a & b, 0),
        BitwiseXor => (a ^ b, 0),
        Swap => new,
        CompareSwap => swap_if(operand == old),
        CompareSwapNotEqual => swap_if(operand != old),
        CompareSwapLessOrEqual => swap_if(operand <= old),
        CompareSwapLess => swap_if(operand < old),
        CompareSwapGreaterOrEqual => swap_if(operand >= old),
        CompareSwapGreater => swap_if(operand > old),
        Average => unreachable!("it has no Portals value"),
        MaskedSwap => (a ^ ((a ^ b) & operand.0), 0),
    }
}

/// Brings random bits into the range of `datatype`.
fn narrow(datatype: Datatype, (real, imaginary): (i64, i64)) -> Value {
    let spare = 128 - 8 * datatype.size().min(8);
    match datatype {
        Datatype::I8 | Datatype::I16 | Datatype::I32 | Datatype::I64 => {
            (i128::from(real) << spare >> spare, 0)
        }
        _ if datatype.is_integer() => (i128::from(real) & (u128::MAX >> spare) as i128, 0),
        _ if datatype.is_complex() => (i128::from(real % 1000), i128::from(imaginary % 1000)),
        _ => (i128::from(real % 1000), 0),
    }
}

/// A whole number as a float of `size` bytes. The widest is x87's on x86-64, and binary128 elsewhere.
fn float(size: usize, value: i128) -> Vec<u8> {
    match size {
        4 => (value as f32).to_ne_bytes().to_vec(),
        8 => (value as f64).to_ne_bytes().to_vec(),
        _ if value == 0 => vec![0; 16],
        _ => {
            let (magnitude, power) = (value.unsigned_abs(), value.unsigned_abs().ilog2());
            let head = u128::from(value < 0) << 15 | u128::from(16383 + power);
            let x87 = head << 64 | magnitude << (63 - power);
            let binary128 = head << 112 | (magnitude - (1 << power)) << (112 - power);
            if cfg!(target_arch = "x86_64") { x87 } else { binary128 }.to_ne_bytes().to_vec()
        }
    }
}

fn encode(datatype: Datatype, values: &[Value]) -> Vec<u8> {
    let size = datatype.size();
    let one = |&(real, imaginary): &Value| match datatype {
        _ if datatype.is_integer() => real.to_le_bytes()[..size].to_vec(),
        _ if datatype.is_complex() => [float(size / 2, real), float(size / 2, imaginary)].concat(),
        _ => float(size, real),
    };
    values.iter().flat_map(one).collect()
}

fn bits() -> impl Strategy<Value = (i64, i64)> {
    // Small values make ties and zeros common.
    prop_oneof![(-1i64..2, 0i64..2), any::<(i64, i64)>()]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn every_pair_agrees_with_the_model(pairs in vec((bits(), bits()), 1..80), operand in bits(), skew in 0..8usize) {
        for (operation, datatype) in operations().flat_map(|o| datatypes().map(move |d| (o, d))) {
            let pairs = if operation.takes_operand() { &pairs[..1] } else { &pairs };
            let operand = narrow(datatype, operand);
            let (old, new): (Vec<_>, Vec<_>) =
                pairs.iter().map(|&(old, new)| (narrow(datatype, old), narrow(datatype, new))).unzip();
            let expected: Vec<_> = match operation.accepts(datatype) {
                true => old.iter().zip(&new).map(|(&old, &new)| model(operation, old, new, operand)).collect(),
                false => old.clone(),
            };
            let mut target = [vec![0; skew], encode(datatype, &old)].concat();
            let source = [vec![0; 7 - skew], encode(datatype, &new)].concat();
            apply(operation, datatype, &mut target[skew..], &source[7 - skew..], &encode(datatype, &[operand]));
            if !datatype.is_integer() {
                // The model has no negative zero, and adding zero removes it.
                apply(Sum, datatype, &mut target[skew..], &vec![0; source.len()], &[]);
            }
            prop_assert_eq!(&target[skew..], encode(datatype, &expected), "{:?} on {:?}", operation, datatype);
        }
    }
}

#[test]
fn codes_are_the_discriminants() {
    assert!(operations().map(|operation| operation as u8).eq(0..18));
    assert!(datatypes().map(|datatype| datatype as u8).eq(0..14));
}

/// Every value meets several others, so this covers ties, subnormal numbers, overflow and NaNs.
#[test]
fn sixteen_bit_floats_are_combined_in_f32_and_rounded_once() {
    use half::{bf16, f16};
    use zerocopy::IntoBytes;

    use super::float::Float;

    type Conversions = (Datatype, fn(u16) -> f32, fn(f32) -> u16);
    let types: [Conversions; 2] = [
        (Datatype::F16, |bits| f16::from_bits(bits).to_f32(), |value| f16::from_f32(value).to_bits()),
        (Datatype::BF16, |bits| bf16::from_bits(bits).to_f32(), |value| bf16::from_f32(value).to_bits()),
    ];
    let models: [fn(f32, f32) -> f32; 4] = [|a, b| a + b, |a, b| a * b, f32::smaller, f32::larger];
    for (datatype, widen, round) in types {
        for ((operation, model), step) in
            [Sum, Product, Min, Max].into_iter().zip(models).zip([3, 77, 257, 40_503])
        {
            let mut values: Vec<u16> = (0..=u16::MAX).chain(1..6).collect();
            let others: Vec<u16> = values.iter().map(|value| value.wrapping_mul(step)).collect();
            let expected: Vec<_> =
                values.iter().zip(&others).map(|(&a, &b)| model(widen(a), widen(b))).collect();
            apply(operation, datatype, values.as_mut_bytes(), others.as_bytes(), &[]);
            for (found, expected) in values.into_iter().zip(expected) {
                let is_nan = expected.is_nan() && widen(found).is_nan();
                assert!(is_nan || found == round(expected), "{operation:?} on {datatype:?} gives {expected}");
            }
        }
    }
}

#[test]
fn a_partial_element_is_left_alone() {
    let mut target = [1, 1, 1, 1, 1, 1];
    apply(Sum, Datatype::U32, &mut target, &[1; 8], &[]);
    assert_eq!(target, [2, 2, 2, 2, 1, 1]);
}

#[test]
fn not_a_number_equals_nothing() {
    let nan = f64::NAN.to_ne_bytes();
    let mut target = nan;
    apply(CompareSwap, Datatype::F64, &mut target, &[0; 8], &nan);
    assert_eq!(target, nan);
    apply(CompareSwapNotEqual, Datatype::F64, &mut target, &[0; 8], &nan);
    assert_eq!(target, [0; 8]);
}

/// For a float of `size` bytes: numbers in rising order, from -∞ through both zeros to ∞; and NaNs, of
/// which the first is the default one.
fn special_floats(size: usize) -> [Vec<Vec<u8>>; 2] {
    let (sign, infinity, quiet): (u128, u128, u128) = match size {
        4 => (1 << 31, 0xff << 23, 1 << 22),
        8 => (1 << 63, 0x7ff << 52, 1 << 51),
        _ if cfg!(target_arch = "x86_64") => (1 << 79, 0xffff << 63, 1 << 62),
        _ => (1 << 127, 0x7fff << 112, 1 << 111),
    };
    let bytes = |bits: u128| bits.to_le_bytes()[..size].to_vec();
    let numbers =
        [bytes(sign | infinity), float(size, -3), bytes(sign), bytes(0), float(size, 2), bytes(infinity)];
    [numbers.into(), [quiet, sign | quiet, quiet | 5, 1].map(|bits| bytes(infinity | bits)).into()]
}

#[test]
fn minimum_and_maximum_propagate_a_nan_and_order_the_zeros_whichever_side_has_them() {
    for datatype in [Datatype::F32, Datatype::F64, Datatype::LongDouble] {
        let [numbers, nans] = special_floats(datatype.size());
        let all = [&numbers[..], &nans].concat();
        for (old, new) in (0..all.len()).flat_map(|old| (0..all.len()).map(move |new| (old, new))) {
            for (operation, place) in [(Min, old.min(new)), (Max, old.max(new))] {
                let expected = if old.max(new) < numbers.len() { &numbers[place] } else { &nans[0] };
                // Long enough for a vectorised loop and its remainder.
                let mut target = all[old].repeat(37);
                apply(operation, datatype, &mut target, &all[new].repeat(37), &[]);
                assert_eq!(target, expected.repeat(37), "{operation:?} of {datatype:?} {old} and {new}");
            }
        }
    }
}

#[test]
fn a_sum_or_a_product_of_any_nans_is_the_default_one() {
    for (datatype, operation) in
        [Datatype::F32, Datatype::F64].into_iter().flat_map(|it| [(it, Sum), (it, Product)])
    {
        let [_, nans] = special_floats(datatype.size());
        for (old, new) in nans.iter().flat_map(|old| nans.iter().map(move |new| (old, new))) {
            let mut target = old.repeat(37);
            apply(operation, datatype, &mut target, &new.repeat(37), &[]);
            assert_eq!(target, nans[0].repeat(37), "{operation:?} of {datatype:?} {old:?} and {new:?}");
        }
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn the_padding_of_a_long_double_does_not_reach_a_maximum() {
    let padded = |value| [&float(16, value)[..10], &[0xa5; 6]].concat();
    for (old, new) in [(1, 2), (2, 1)] {
        let mut target = padded(old);
        apply(Max, Datatype::LongDouble, &mut target, &padded(new), &[]);
        assert_eq!(target, float(16, 2));
    }
}
