//! Turns valid inputs into nearly valid ones.

use fastrand::Rng;

/// One of `samples`, with up to eight edits. Most edits keep the length, so that fixed layouts
/// still parse.
pub(super) fn mutation(random: &mut Rng, samples: &[&[u8]]) -> Vec<u8> {
    let mut input = samples[random.usize(..samples.len())].to_vec();
    for _ in 0..[1, 1, 2, 3, 8][random.usize(..5)] {
        let other = samples[random.usize(..samples.len())];
        if input.is_empty() || random.u8(..4) == 0 {
            reshape(random, &mut input, other);
        } else {
            overwrite(random, &mut input, other);
        }
    }
    input
}

/// An offset below `len`. Headers come first, so half of them fall in the first 64 bytes.
fn place(random: &mut Rng, len: usize) -> usize {
    let end = if random.bool() { len.min(64) } else { len };
    random.usize(..end.max(1))
}

/// Up to 64 bytes of `bytes`.
fn piece<'a>(random: &mut Rng, bytes: &'a [u8]) -> &'a [u8] {
    let rest = &bytes[place(random, bytes.len())..];
    &rest[..rest.len().min(random.usize(1..=64))]
}

fn overwrite(random: &mut Rng, input: &mut [u8], other: &[u8]) {
    let at = place(random, input.len());
    let patch = match random.u8(..6) {
        0 => vec![input[at] ^ 1 << random.u8(..8)],
        1 => vec![random.u8(..)],
        2 => vec![input[at].wrapping_add_signed(random.i8(-4..=4))],
        3 => other.iter().skip(at).take(random.usize(1..=16)).copied().collect(),
        4 => piece(random, other).to_vec(),
        _ => return put_edge_value(random, input, at),
    };
    input[at..].iter_mut().zip(patch).for_each(|(byte, value)| *byte = value);
}

/// Writes an aligned integer, in either byte order, where arithmetic tends to go wrong.
fn put_edge_value(random: &mut Rng, input: &mut [u8], at: usize) {
    let width = 1 << random.usize(..4);
    let (power, len) = (1u64 << random.usize(..8 * width), input.len() as u64);
    let value = [0, 0, power, 1 << (8 * width - 1), len][random.usize(..5)];
    let value = value.wrapping_add_signed(random.i64(-1..=1)).to_le_bytes();
    let mut value = value[..width].to_vec();
    if random.u8(..3) > 0 {
        value.reverse();
    }
    input[at - at % width..].iter_mut().zip(value).for_each(|(byte, value)| *byte = value);
}

fn reshape(random: &mut Rng, input: &mut Vec<u8>, other: &[u8]) {
    let at = place(random, input.len());
    match random.u8(..6) {
        0 => input.truncate(at),
        1 => input.truncate(input.len().saturating_sub(random.usize(1..=8))),
        2 => _ = input.drain(at..input.len().min(at + random.usize(1..=16))),
        3 => _ = input.splice(at..at, piece(random, other).iter().copied()),
        4 => input.insert(at, random.u8(..)),
        _ => input.extend_from_slice(other),
    }
}
