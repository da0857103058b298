//! Declares a header once, as named big-endian bit fields over an array of bytes.

use std::net::Ipv4Addr;

use super::Opcode;
use crate::{Gid, Lid, PKey, Psn, QKey, Qpn};

/// A value that occupies `width` bits, `at` bits from the start of a header.
pub(super) trait Field {
    fn get(bytes: &[u8], at: usize, width: usize) -> Self;
    fn put(self, bytes: &mut [u8], at: usize, width: usize);
}

/// The bytes around a field of at most 32 bits: its aligned word, or the header's last two bytes.
/// With constant arguments, as all are, access compiles to a load, a swap and a mask.
#[inline(always)]
fn window(header: usize, at: usize, width: usize) -> (std::ops::Range<usize>, usize, u32) {
    let start = at / 32 * 4;
    let end = if start + 4 < header { start + 4 } else { header };
    (start..end, 32 - at % 32 - width, u32::MAX >> (32 - width))
}

#[inline(always)]
fn word(bytes: &[u8]) -> u32 {
    match *bytes {
        [a, b, c, d] => u32::from_be_bytes([a, b, c, d]),
        _ => u32::from_be_bytes([bytes[0], bytes[1], 0, 0]),
    }
}

impl Field for u32 {
    #[inline(always)]
    fn get(bytes: &[u8], at: usize, width: usize) -> Self {
        let (range, shift, mask) = window(bytes.len(), at, width);
        word(&bytes[range]) >> shift & mask
    }

    #[inline(always)]
    fn put(self, bytes: &mut [u8], at: usize, width: usize) {
        let (range, shift, mask) = window(bytes.len(), at, width);
        let bytes = &mut bytes[range];
        let merged = word(bytes) & !(mask << shift) | (self & mask) << shift;
        let len = bytes.len();
        bytes.copy_from_slice(&merged.to_be_bytes()[..len]);
    }
}

impl<const N: usize> Field for [u8; N] {
    #[inline(always)]
    fn get(bytes: &[u8], at: usize, _: usize) -> Self {
        let mut value = [0; N];
        value.copy_from_slice(&bytes[at / 8..][..N]);
        value
    }

    #[inline(always)]
    fn put(self, bytes: &mut [u8], at: usize, _: usize) {
        bytes[at / 8..][..N].copy_from_slice(&self);
    }
}

macro_rules! stored_as {
    ($($type:ty: $raw:ty, $from:expr, $into:expr;)*) => {$(
        impl Field for $type {
            #[inline(always)]
            fn get(bytes: &[u8], at: usize, width: usize) -> Self {
                $from(<$raw>::get(bytes, at, width))
            }

            #[inline(always)]
            fn put(self, bytes: &mut [u8], at: usize, width: usize) {
                <$raw>::put($into(self), bytes, at, width);
            }
        }
    )*};
}

stored_as! {
    bool: u32, |raw| raw != 0, u32::from;
    u8: u32, |raw| raw as u8, u32::from;
    u16: u32, |raw| raw as u16, u32::from;
    u64: [u8; 8], u64::from_be_bytes, u64::to_be_bytes;
    Ipv4Addr: u32, Ipv4Addr::from_bits, Ipv4Addr::to_bits;
    Opcode: u8, Opcode::from_raw, Opcode::raw;
    Lid: u16, Lid::new, Lid::get;
    PKey: u16, PKey::new, PKey::get;
    QKey: u32, QKey::new, QKey::get;
    Qpn: u32, Qpn::new, Qpn::get;
    Psn: u32, Psn::new, Psn::get;
    Gid: [u8; 16], Gid, |gid: Gid| gid.0;
}

/// `name: Type = first bit, width;` gives `name()`, `set_name()` and `with_name()`.
macro_rules! header {
    ($(#[$doc:meta])* $header:ident[$len:literal] {
        $($(#[$field_doc:meta])* $field:ident: $type:ty = $at:literal, $width:literal;)*
    }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        #[derive(zerocopy::KnownLayout, zerocopy::Unaligned)]
        #[repr(transparent)]
        pub struct $header([u8; $len]);

        pastey::paste! {
            impl $header {
                /// The header's length in bytes.
                pub const LEN: usize = $len;

                $(
                    $(#[$field_doc])*
                    #[inline(always)]
                    pub fn $field(&self) -> $type {
                        super::field::Field::get(&self.0, $at, $width)
                    }

                    #[doc = concat!("Sets [`Self::", stringify!($field), "`].")]
                    #[inline(always)]
                    pub fn [<set_ $field>](&mut self, value: $type) {
                        super::field::Field::put(value, &mut self.0, $at, $width);
                    }

                    #[doc = concat!("This header with another [`Self::", stringify!($field), "`].")]
                    #[inline(always)]
                    #[must_use]
                    pub fn [<with_ $field>](mut self, value: $type) -> Self {
                        self.[<set_ $field>](value);
                        self
                    }
                )*
            }
        }

        impl Default for $header {
            #[inline(always)]
            fn default() -> Self {
                Self([0; $len])
            }
        }

        impl std::fmt::Debug for $header {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($header))
                    $(.field(stringify!($field), &self.$field()))*
                    .finish()
            }
        }
    };
}

pub(super) use header;
