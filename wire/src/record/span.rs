//! Reading and writing a run of bits.
//!
//! The model reads packet headers through these. Their spans are constants, so once inlined an
//! access is a load, a swap and a mask.

use std::ops::Range;

/// A run of bits, counted from the most significant bit of the first byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// The first bit.
    pub offset: usize,
    /// How many bits.
    pub width: usize,
}

impl Span {
    /// The bytes that hold any of these bits.
    #[inline(always)]
    pub fn bytes(self) -> Range<usize> {
        self.offset / 8..(self.offset + self.width).div_ceil(8)
    }

    /// Whether these bits are `count` whole bytes.
    #[inline(always)]
    pub(super) fn is_bytes(self, count: usize) -> bool {
        self.offset.is_multiple_of(8) && self.width == count * 8
    }

    /// Where the aligned 32-bit word that holds all these bits starts, if `len` bytes have one.
    #[inline(always)]
    fn word_start(self, len: usize) -> Option<usize> {
        let start = self.offset / 32 * 4;
        if self.offset % 32 + self.width <= 32 && start + 4 <= len { Some(start) } else { None }
    }

    /// Reads a field of at most 64 bits.
    #[inline(always)]
    pub fn read(self, bytes: &[u8]) -> u64 {
        let Some(start) = self.word_start(bytes.len()) else { return self.read_bytewise(bytes) };
        let shift = 32 - self.offset % 32 - self.width;
        let mask = u32::MAX >> (32 - self.width);
        (word(bytes, start) >> shift & mask).into()
    }

    /// Writes the low bits of `value` to a field of at most 64 bits.
    #[inline(always)]
    pub fn write(self, bytes: &mut [u8], value: u64) {
        let Some(start) = self.word_start(bytes.len()) else {
            return self.write_bytewise(bytes, value);
        };
        let shift = 32 - self.offset % 32 - self.width;
        let mask = u32::MAX >> (32 - self.width);
        let merged = word(bytes, start) & !(mask << shift) | (value as u32 & mask) << shift;
        bytes[start..start + 4].copy_from_slice(&merged.to_be_bytes());
    }

    #[inline(always)]
    fn read_bytewise(self, bytes: &[u8]) -> u64 {
        let bytes = &bytes[self.bytes()];
        match bytes.first_chunk() {
            Some(&whole) if self.is_bytes(8) => u64::from_be_bytes(whole),
            _ => ((number(bytes) & self.mask()) >> self.shift()) as u64,
        }
    }

    #[inline(always)]
    fn write_bytewise(self, bytes: &mut [u8], value: u64) {
        let bytes = &mut bytes[self.bytes()];
        let len = bytes.len();
        if self.is_bytes(len) {
            return bytes.copy_from_slice(&value.to_be_bytes()[8 - len..]);
        }
        let value = (u128::from(value) << self.shift()) & self.mask();
        let merged = number(bytes) & !self.mask() | value;
        bytes.copy_from_slice(&merged.to_be_bytes()[16 - len..]);
    }

    /// How many bits of the last of [`Self::bytes`] follow the span.
    #[inline]
    fn shift(self) -> usize {
        self.bytes().end * 8 - self.offset - self.width
    }

    #[inline]
    fn mask(self) -> u128 {
        ((1 << self.width) - 1) << self.shift()
    }

    /// Whether two records agree on these bits.
    pub fn equal(self, a: &[u8], b: &[u8]) -> bool {
        match self.width {
            0..=64 => self.read(a) == self.read(b),
            _ => a[self.bytes()] == b[self.bytes()],
        }
    }
}

#[inline(always)]
fn word(bytes: &[u8], start: usize) -> u32 {
    u32::from_be_bytes([bytes[start], bytes[start + 1], bytes[start + 2], bytes[start + 3]])
}

#[inline]
fn number(bytes: &[u8]) -> u128 {
    bytes.iter().fold(0, |number, &byte| number << 8 | u128::from(byte))
}

#[cfg(test)]
mod tests {
    use super::Span;

    /// The length is no multiple of four, as an Ethernet header's is not.
    #[test]
    fn every_span_reads_and_writes_its_own_bits_and_no_others() {
        const LEN: usize = 14;
        let bits = |bytes: &[u8]| bytes.iter().map(|it| format!("{it:08b}")).collect::<String>();
        let before: [u8; LEN] = std::array::from_fn(|n| (n * 73 + 41) as u8);
        let value = 0x9e37_79b9_7f4a_7c15_u64;
        for width in 1..=64 {
            for offset in 0..=LEN * 8 - width {
                let span = Span { offset, width };
                let mut expected = bits(&before);
                let read = u64::from_str_radix(&expected[offset..][..width], 2).unwrap();
                assert_eq!(span.read(&before), read, "{span:?}");

                let mut after = before;
                span.write(&mut after, value);
                expected
                    .replace_range(offset..offset + width, &format!("{value:064b}")[64 - width..]);
                assert_eq!(bits(&after), expected, "{span:?}");
            }
        }
    }
}
