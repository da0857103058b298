//! Big-endian bit fields, each declared once: in packet headers, MADs and CM messages alike.
//!
//! A bit-field crate would give accessors and no more. The SA also needs a constant that names each
//! field, and the table of fields from which its component masks follow.

mod macros;
mod span;
mod value;

use std::fmt;
use std::marker::PhantomData;

pub use self::span::Span;
pub use self::value::Value;
use crate::ParseError;

/// A fixed-size structure that is nothing but its bytes on the wire.
///
/// Only ferrib implements it. Other attributes go in a MAD by [`with_data`](crate::mad::Mad::with_data).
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
pub fn parse_record<R: Record>(bytes: &[u8]) -> Result<R, ParseError> {
    if bytes.len() < R::SIZE {
        return Err(ParseError::Truncated { what: R::NAME, needed: R::SIZE, found: bytes.len() });
    }
    Ok(R::from_prefix(bytes))
}

/// Copies as much of `source` as fits.
pub(crate) fn copy_prefix(target: &mut [u8], source: &[u8]) {
    let len = target.len().min(source.len());
    target[..len].copy_from_slice(&source[..len]);
}

/// One line of a record's declaration.
#[derive(Debug)]
pub struct FieldInfo {
    /// The field's name, or `reserved`.
    pub name: &'static str,
    /// In bits.
    pub width: usize,
    /// How many bits of an SA component mask stand for this field, each for an equal part.
    pub parts: usize,
    /// The fields of an embedded record, which have mask bits of their own.
    pub nested: &'static [FieldInfo],
    /// Prints the field. Reserved bits have none.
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
    pub(crate) fn component_spans(fields: &[Self], mut offset: usize, spans: &mut Vec<Span>) {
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

/// Prints one field of type `T`.
pub fn show<T: Value>(bytes: &[u8], span: Span, out: &mut fmt::DebugStruct<'_, '_>, name: &str) {
    out.field(name, &T::read(bytes, span));
}

/// Prints each field that is not reserved.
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

// These are methods because constants call them, and a trait's methods cannot be `const`.
#[doc(hidden)]
impl<R, T> Field<R, T> {
    /// Evaluated while compiling, so an unknown name fails the build.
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

    #[inline(always)]
    pub const fn span(self) -> Span {
        self.span
    }

    /// The bits of an SA component mask that select this field.
    pub const fn mask(self) -> u64 {
        (((1u128 << self.components) - 1) << self.first_component) as u64
    }
}

impl<R, T> Field<R, T> {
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
