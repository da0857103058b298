//! The types that a field can have.

use std::fmt;
use std::net::Ipv4Addr;

use super::{FieldInfo, Span};
use crate::{Gid, Guid, Lid, Mtu, PKey, Psn, QKey, Qpn, ServiceId};

/// What a [`Field`](super::Field) can hold. Only ferrib implements it.
pub trait Value: fmt::Debug + Sized {
    #[doc(hidden)]
    const NESTED: &'static [FieldInfo] = &[];

    #[doc(hidden)]
    fn read(bytes: &[u8], span: Span) -> Self;
    #[doc(hidden)]
    fn write(self, bytes: &mut [u8], span: Span);

    #[doc(hidden)]
    fn read_array<const N: usize>(bytes: &[u8], span: Span) -> [Self; N] {
        read_each(bytes, span)
    }

    #[doc(hidden)]
    fn write_array<const N: usize>(array: [Self; N], bytes: &mut [u8], span: Span) {
        write_each(array, bytes, span);
    }
}

/// Lets a type that is a number of at most 64 bits be a field.
#[doc(hidden)]
#[macro_export]
macro_rules! number_value {
    ($($ty:ty: $from:expr, $into:expr;)*) => {$(
        impl $crate::mad::Value for $ty {
            #[inline(always)]
            fn read(bytes: &[u8], span: $crate::internal::Span) -> Self {
                let from: fn(u64) -> Self = $from;
                from(span.read(bytes))
            }

            #[inline(always)]
            fn write(self, bytes: &mut [u8], span: $crate::internal::Span) {
                let into: fn(Self) -> u64 = $into;
                span.write(bytes, into(self));
            }
        }
    )*};
}

number_value! {
    bool: |n| n != 0, u64::from;
    u16: |n| n as u16, u64::from;
    u32: |n| n as u32, u64::from;
    u64: |n| n, |n| n;
    Lid: |n| Lid::new(n as u16), |v| v.get().into();
    PKey: |n| PKey::new(n as u16), |v| v.get().into();
    QKey: |n| QKey::new(n as u32), |v| v.get().into();
    Qpn: |n| Qpn::new(n as u32), |v| v.get().into();
    Psn: |n| Psn::new(n as u32), |v| v.get().into();
    Ipv4Addr: |n| Ipv4Addr::from_bits(n as u32), |v| v.to_bits().into();
    Guid: Guid::new, Guid::get;
    ServiceId: ServiceId::new, ServiceId::get;
    Option<Mtu>: |n| Mtu::from_code(n as u8), |v| v.map_or(0, |mtu| mtu.code().into());
}

impl Value for Gid {
    #[inline(always)]
    fn read(bytes: &[u8], span: Span) -> Self {
        Gid(Value::read(bytes, span))
    }

    #[inline(always)]
    fn write(self, bytes: &mut [u8], span: Span) {
        self.0.write(bytes, span);
    }
}

impl<T: Value, const N: usize> Value for [T; N] {
    #[inline(always)]
    fn read(bytes: &[u8], span: Span) -> Self {
        T::read_array(bytes, span)
    }

    #[inline(always)]
    fn write(self, bytes: &mut [u8], span: Span) {
        T::write_array(self, bytes, span);
    }
}

/// An array of whole bytes, such as a GID or private data, is copied in one piece.
impl Value for u8 {
    #[inline(always)]
    fn read(bytes: &[u8], span: Span) -> Self {
        span.read(bytes) as u8
    }

    #[inline(always)]
    fn write(self, bytes: &mut [u8], span: Span) {
        span.write(bytes, self.into());
    }

    #[inline(always)]
    fn read_array<const N: usize>(bytes: &[u8], span: Span) -> [Self; N] {
        match bytes[span.bytes()].first_chunk() {
            Some(&array) if span.is_bytes(N) => array,
            _ => read_each(bytes, span),
        }
    }

    #[inline(always)]
    fn write_array<const N: usize>(array: [Self; N], bytes: &mut [u8], span: Span) {
        match span.is_bytes(N) {
            true => bytes[span.bytes()].copy_from_slice(&array),
            false => write_each(array, bytes, span),
        }
    }
}

fn read_each<T: Value, const N: usize>(bytes: &[u8], span: Span) -> [T; N] {
    let width = span.width / N;
    std::array::from_fn(|n| T::read(bytes, Span { offset: span.offset + n * width, width }))
}

fn write_each<T: Value, const N: usize>(array: [T; N], bytes: &mut [u8], span: Span) {
    let width = span.width / N;
    for (n, item) in array.into_iter().enumerate() {
        item.write(bytes, Span { offset: span.offset + n * width, width });
    }
}
