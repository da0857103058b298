//! Big-endian bit fields, each declared once.

use std::fmt;
use std::marker::PhantomData;

use crate::{Gid, Guid, Lid, Mtu, PKey, ParseError, Psn, QKey, Qpn, ServiceId};

/// A fixed-size structure that is nothing but its bytes on the wire.
///
/// Only ferrib implements it. Other attributes go in a MAD by [`with_data`](super::Mad::with_data).
pub trait Record: Copy + Default + fmt::Debug + Send + 'static {
    /// The name that errors use.
    #[doc(hidden)]
    const NAME: &'static str;
    /// The size in bytes.
    const SIZE: usize;
    #[doc(hidden)]
    const FIELDS: &'static [FieldInfo];

    /// The bytes as they are sent.
    fn bytes(&self) -> &[u8];

    /// The bytes, for filling in.
    fn bytes_mut(&mut self) -> &mut [u8];

    /// Copies the start of `bytes`. Whatever they lack reads as zero.
    fn from_prefix(bytes: &[u8]) -> Self {
        let mut record = Self::default();
        copy_prefix(record.bytes_mut(), bytes);
        record
    }
}

/// A record that a MAD names by its attribute ID. Only ferrib implements it.
pub trait Attribute: Record {
    /// The attribute ID, which has meaning only within its class.
    const ID: u16;
}

/// Reads a record from the start of `bytes`, which must hold all of it.
#[doc(hidden)]
pub fn parse_record<R: Record>(bytes: &[u8]) -> Result<R, ParseError> {
    if bytes.len() < R::SIZE {
        return Err(ParseError::Truncated { what: R::NAME, needed: R::SIZE, found: bytes.len() });
    }
    Ok(R::from_prefix(bytes))
}

/// Copies as much of `source` as fits.
pub(super) fn copy_prefix(target: &mut [u8], source: &[u8]) {
    let len = target.len().min(source.len());
    target[..len].copy_from_slice(&source[..len]);
}

/// A run of bits, counted from the most significant bit of the first byte.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub offset: usize,
    pub width: usize,
}

impl Span {
    /// The bytes that hold any of these bits.
    #[inline]
    pub fn bytes(self) -> std::ops::Range<usize> {
        self.offset / 8..(self.offset + self.width).div_ceil(8)
    }

    #[inline]
    fn shift(self) -> usize {
        self.bytes().end * 8 - self.offset - self.width
    }

    #[inline]
    fn mask(self) -> u128 {
        ((1 << self.width) - 1) << self.shift()
    }

    #[inline]
    fn word(self, bytes: &[u8]) -> u128 {
        bytes[self.bytes()].iter().fold(0, |word, &byte| word << 8 | u128::from(byte))
    }

    /// Reads a field of at most 64 bits.
    #[inline]
    pub fn read(self, bytes: &[u8]) -> u64 {
        ((self.word(bytes) & self.mask()) >> self.shift()) as u64
    }

    /// Writes the low bits of `value` to a field of at most 64 bits.
    #[inline]
    pub fn write(self, bytes: &mut [u8], value: u64) {
        let value = (u128::from(value) << self.shift()) & self.mask();
        let word = (self.word(bytes) & !self.mask() | value).to_be_bytes();
        let range = self.bytes();
        bytes[range.clone()].copy_from_slice(&word[word.len() - range.len()..]);
    }

    /// Whether two records agree on these bits.
    pub fn equal(self, a: &[u8], b: &[u8]) -> bool {
        match self.width {
            0..=64 => self.read(a) == self.read(b),
            _ => a[self.bytes()] == b[self.bytes()],
        }
    }
}

/// One line of a record's declaration.
#[doc(hidden)]
#[derive(Debug)]
pub struct FieldInfo {
    pub name: &'static str,
    pub width: usize,
    /// How many bits of an SA component mask stand for this field, each for an equal part.
    pub parts: usize,
    /// The fields of an embedded record, which have mask bits of their own.
    pub nested: &'static [FieldInfo],
    pub show: Option<Show>,
}

type Show = fn(&[u8], Span, &mut fmt::DebugStruct<'_, '_>, &str);

impl FieldInfo {
    /// The bits that `fields` cover.
    pub const fn total_width(mut fields: &[Self]) -> usize {
        let mut total = 0;
        while let [field, rest @ ..] = fields {
            total += field.width;
            fields = rest;
        }
        total
    }

    const fn components(&self) -> usize {
        let (mut fields, mut total) = (self.nested, 0);
        while let [field, rest @ ..] = fields {
            total += field.components();
            fields = rest;
        }
        if total == 0 { self.parts } else { total }
    }

    /// Appends the bits that each bit of a component mask stands for.
    pub(super) fn component_spans(fields: &[Self], mut offset: usize, spans: &mut Vec<Span>) {
        for field in fields {
            if field.nested.is_empty() {
                let width = field.width / field.parts;
                spans.extend((0..field.parts).map(|n| Span { offset: offset + n * width, width }));
            }
            Self::component_spans(field.nested, offset, spans);
            offset += field.width;
        }
    }
}

/// Prints each field that is not reserved.
#[doc(hidden)]
pub fn debug_fields<R: Record>(record: &R, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    let mut out = f.debug_struct(R::NAME);
    let mut offset = 0;
    for field in R::FIELDS {
        if let Some(show) = field.show {
            show(record.bytes(), Span { offset, width: field.width }, &mut out, field.name);
        }
        offset += field.width;
    }
    out.finish()
}

/// Names one field, of type `T`, in the record `R`; `PathRecord::DGID`, for instance.
pub struct Field<R, T> {
    span: Span,
    first_component: usize,
    components: usize,
    types: PhantomData<fn(R) -> T>,
}

impl<R, T> Clone for Field<R, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<R, T> Copy for Field<R, T> {}

impl<R, T> fmt::Debug for Field<R, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.span.fmt(f)
    }
}

impl<R, T> Field<R, T> {
    /// Evaluated while compiling, so an unknown name fails the build.
    #[doc(hidden)]
    pub const fn find(mut fields: &[FieldInfo], name: &str) -> Self {
        let (mut offset, mut first_component) = (0, 0);
        while let [field, rest @ ..] = fields {
            let components = field.components();
            if field.name.eq_ignore_ascii_case(name) {
                let span = Span { offset, width: field.width };
                return Self { span, first_component, components, types: PhantomData };
            }
            offset += field.width;
            first_component += components;
            fields = rest;
        }
        panic!("no such field")
    }

    #[doc(hidden)]
    pub const fn span(self) -> Span {
        self.span
    }

    /// The bits of an SA component mask that select this field.
    #[doc(hidden)]
    pub const fn mask(self) -> u64 {
        (((1u128 << self.components) - 1) << self.first_component) as u64
    }

    /// A field of the record that this field embeds.
    pub const fn then<U>(self, inner: Field<T, U>) -> Field<R, U> {
        Field {
            span: Span { offset: self.span.offset + inner.span.offset, width: inner.span.width },
            first_component: self.first_component + inner.first_component,
            components: inner.components,
            types: PhantomData,
        }
    }
}

/// What a [`Field`] can hold. Only ferrib implements it.
pub trait Value: fmt::Debug + Sized {
    #[doc(hidden)]
    const NESTED: &'static [FieldInfo] = &[];

    #[doc(hidden)]
    fn read(bytes: &[u8], span: Span) -> Self;
    #[doc(hidden)]
    fn write(self, bytes: &mut [u8], span: Span);

    #[doc(hidden)]
    fn show(bytes: &[u8], span: Span, out: &mut fmt::DebugStruct<'_, '_>, name: &str) {
        out.field(name, &Self::read(bytes, span));
    }
}

/// Lets a type that is a number of at most 64 bits be a field.
#[doc(hidden)]
#[macro_export]
macro_rules! number_value {
    ($($ty:ty: $from:expr, $into:expr;)*) => {$(
        impl $crate::mad::Value for $ty {
            #[inline]
            fn read(bytes: &[u8], span: $crate::mad::Span) -> Self {
                let from: fn(u64) -> Self = $from;
                from(span.read(bytes))
            }

            #[inline]
            fn write(self, bytes: &mut [u8], span: $crate::mad::Span) {
                let into: fn(Self) -> u64 = $into;
                span.write(bytes, into(self));
            }
        }
    )*};
}

number_value! {
    bool: |n| n != 0, u64::from;
    u8: |n| n as u8, u64::from;
    u16: |n| n as u16, u64::from;
    u32: |n| n as u32, u64::from;
    u64: |n| n, |n| n;
    Lid: |n| Lid::new(n as u16), |v| v.get().into();
    PKey: |n| PKey::new(n as u16), |v| v.get().into();
    QKey: |n| QKey::new(n as u32), |v| v.get().into();
    Qpn: |n| Qpn::new(n as u32), |v| v.get().into();
    Psn: |n| Psn::new(n as u32), |v| v.get().into();
    Guid: Guid::new, Guid::get;
    ServiceId: ServiceId::new, ServiceId::get;
    Option<Mtu>: |n| Mtu::from_code(n as u8), |v| v.map_or(0, |mtu| mtu.code().into());
}

impl Value for Gid {
    fn read(bytes: &[u8], span: Span) -> Self {
        Gid(Value::read(bytes, span))
    }

    fn write(self, bytes: &mut [u8], span: Span) {
        self.0.write(bytes, span);
    }
}

impl<T: Value, const N: usize> Value for [T; N] {
    fn read(bytes: &[u8], span: Span) -> Self {
        let width = span.width / N;
        std::array::from_fn(|n| T::read(bytes, Span { offset: span.offset + n * width, width }))
    }

    fn write(self, bytes: &mut [u8], span: Span) {
        let width = span.width / N;
        for (n, item) in self.into_iter().enumerate() {
            item.write(bytes, Span { offset: span.offset + n * width, width });
        }
    }
}
