//! The one way to declare a hardware structure.
//!
//! Offsets and widths are in bits and count from the most significant bit of the first big-endian
//! word, as in Linux's `mlx5_ifc.h`, whose names the structures and fields also bear.

/// What a structure holds, for logs, for the model's checks and for comparison with Linux.
#[derive(Debug)]
pub struct Description {
    /// Linux's name, without `mlx5_ifc_` and `_bits`.
    pub name: &'static str,
    /// The size in bytes, without any list that follows.
    pub len: usize,
    /// The fields that we declare.
    pub fields: &'static [Field],
}

/// One declared field.
#[derive(Debug)]
pub struct Field {
    /// Linux's name.
    pub name: &'static str,
    /// Bits from the start of the structure.
    pub offset: usize,
    /// Size in bits.
    pub width: usize,
    /// The structure that this field is, if it is one.
    pub nested: Option<&'static Description>,
}

/// A field that is no structure, with its place in the outermost one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Leaf {
    /// Names from the outermost field inwards, joined by dots.
    pub path: String,
    /// Bits from the start of the outermost structure.
    pub offset: usize,
    /// Size in bits.
    pub width: usize,
}

impl Leaf {
    /// The field's value in hexadecimal, unless it is zero or lies beyond `bytes`.
    pub fn show(&self, bytes: &[u8]) -> Option<String> {
        if self.width <= 32 || self.width == 64 {
            let value = read_bits(bytes, self.offset, self.width);
            return (value != 0).then(|| format!("{value:#x}"));
        }
        let field = bytes.get(self.offset / 8..(self.offset + self.width).div_ceil(8))?;
        let used = field.iter().rposition(|&byte| byte != 0)?;
        Some(field[..=used].iter().map(|byte| format!("{byte:02x}")).collect())
    }
}

impl Description {
    /// Every field, with nested structures opened.
    pub fn leaves(&self) -> Vec<Leaf> {
        let mut leaves = Vec::new();
        for &Field { name, offset, width, nested } in self.fields {
            let Some(nested) = nested else {
                leaves.push(Leaf { path: name.to_owned(), offset, width });
                continue;
            };
            leaves.extend(nested.leaves().into_iter().map(|leaf| Leaf {
                path: format!("{name}.{}", leaf.path),
                offset: offset + leaf.offset,
                width: leaf.width,
            }));
        }
        leaves
    }

    /// The offset of the first bit of this structure that is set in `bytes` but in no field.
    pub fn first_undeclared_bit(&self, bytes: &[u8]) -> Option<usize> {
        let bytes = &bytes[..self.len.min(bytes.len())];
        let set =
            bytes.iter().enumerate().filter(|(_, byte)| **byte != 0).flat_map(|(at, byte)| {
                (0..8).filter(move |bit| byte & (0x80 >> bit) != 0).map(move |b| at * 8 + b)
            });
        let mut declared_until = 0;
        for bit in set {
            if bit >= declared_until {
                let Some(end) = self.end_of_field_at(bit) else { return Some(bit) };
                declared_until = end;
            }
        }
        None
    }

    fn end_of_field_at(&self, bit: usize) -> Option<usize> {
        let mut around =
            self.fields.iter().filter(|it| (it.offset..it.offset + it.width).contains(&bit));
        around.find_map(|&Field { offset, width, nested, .. }| match nested {
            Some(nested) => Some(offset + nested.end_of_field_at(bit - offset)?.min(width)),
            None => Some(offset + width),
        })
    }
}

/// A structure declared by [`layout!`](crate::layout).
pub trait Layout: zerocopy::FromBytes + zerocopy::IntoBytes + zerocopy::Immutable + Copy {
    /// Its fields.
    const DESCRIPTION: &'static Description;
    /// Its size in bytes.
    const LEN: usize = Self::DESCRIPTION.len;

    /// Copies the start of `bytes`. Whatever a short input lacks reads as zero.
    fn parse(bytes: &[u8]) -> Self {
        ferrib_wire::internal::padded(bytes)
    }
}

/// Reads a field of up to 32 bits within one word, or of 64 bits. Beyond `bytes` lie zeros.
#[inline]
pub fn read_bits(bytes: &[u8], offset: usize, width: usize) -> u64 {
    let word = |at: usize| {
        let word = bytes.get(at / 32 * 4..).and_then(<[u8]>::first_chunk);
        u64::from(word.map_or(0, |word| u32::from_be_bytes(*word)))
    };
    if width == 64 {
        return word(offset) << 32 | word(offset + 32);
    }
    word(offset) >> 32_usize.saturating_sub(offset % 32 + width) & ((1 << width) - 1)
}

/// Writes the low `width` bits of `value` to a field that [`read_bits`] can read.
#[inline]
pub fn write_bits(bytes: &mut [u8], offset: usize, width: usize, value: u64) {
    if width == 64 {
        write_bits(bytes, offset, 32, value >> 32);
        return write_bits(bytes, offset + 32, 32, value);
    }
    if let Some(word) = bytes.get_mut(offset / 32 * 4..).and_then(<[u8]>::first_chunk_mut) {
        let shift = 32 - offset % 32 - width;
        let mask = (u32::MAX >> (32 - width)) << shift;
        *word = (u32::from_be_bytes(*word) & !mask | (value as u32) << shift & mask).to_be_bytes();
    }
}

/// Declares hardware structures: a type of that size, accessors, and a [`Description`].
///
/// | Field | Accessors |
/// |---|---|
/// | `name: u8 = offset, width;` (or `u16`, `u32`, `u64`, `bool`) | `name()`, `set_name(v)` |
/// | `name: [u8; 16] = offset;` | `name()`, `name_mut()`, `set_name(&v)` |
/// | `name: Other = offset;` | `name()`, `name_mut()` |
///
/// Where Linux's name is a keyword or unreadable, write `ours("theirs"): u8 = ...`.
///
/// ```
/// ferrib_hca::layout! {
///     /// The reply to ALLOC_PD.
///     pub struct AllocPdOut("alloc_pd_out", 0x10) {
///         status: u8 = 0x0, 8;
///         number("pd"): u32 = 0x48, 24;
///     }
/// }
/// let mut reply = AllocPdOut::new();
/// reply.set_status(1).set_number(0x12_3456);
/// assert_eq!(reply.bytes()[8..12], [0, 0x12, 0x34, 0x56]);
/// assert_eq!(reply.number(), 0x12_3456);
/// ```
#[doc(hidden)]
#[macro_export]
macro_rules! layout {
    ($(
        $(#[$doc:meta])*
        $vis:vis struct $name:ident($linux:literal, $len:literal) {
            $(
                $(#[$field_doc:meta])*
                $field:ident $(($alias:literal))? : $type:tt = $offset:literal $(, $width:literal)?;
            )*
        }
    )*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        #[derive(zerocopy::KnownLayout, zerocopy::Unaligned)]
        #[repr(transparent)]
        $vis struct $name([u8; $len]);

        #[allow(missing_docs, clippy::len_without_is_empty, clippy::wrong_self_convention)]
        impl $name {
            pub const fn new() -> Self {
                Self([0; $len])
            }

            pub const fn bytes(&self) -> &[u8; $len] {
                &self.0
            }

            $($crate::layout!(@access $(#[$field_doc])* $field: $type = $offset $(, $width)?);)*
        }

        impl $crate::mlx5::layout::Layout for $name {
            const DESCRIPTION: &'static $crate::mlx5::layout::Description =
                &$crate::mlx5::layout::Description {
                    name: $linux,
                    len: $len,
                    fields: &[$($crate::mlx5::layout::Field {
                        name: [$($alias,)? stringify!($field)][0],
                        offset: $offset,
                        width: $crate::layout!(@width $type $(, $width)?),
                        nested: $crate::layout!(@nested $type $(, $width)?),
                    }),*],
                };
        }

        const _: () = <$name as $crate::mlx5::layout::Layout>::DESCRIPTION.assert_sound();

        impl Default for $name {
            fn default() -> Self {
                Self::new()
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                <Self as $crate::mlx5::layout::Layout>::DESCRIPTION.format(&self.0, f)
            }
        }
    )*};

    (@width $type:tt, $width:literal) => { $width };
    (@width $type:tt) => { 8 * size_of::<$type>() };

    (@nested $type:ident) => { Some(<$type as $crate::mlx5::layout::Layout>::DESCRIPTION) };
    (@nested $($other:tt)*) => { None };

    (@access $(#[$doc:meta])* $field:ident: bool = $offset:literal, $width:literal) => {
        pastey::paste! {
            $(#[$doc])*
            #[inline]
            pub fn $field(&self) -> bool {
                $crate::mlx5::layout::read_bits(&self.0, $offset, $width) != 0
            }

            #[inline]
            pub fn [<set_ $field>](&mut self, value: bool) -> &mut Self {
                $crate::mlx5::layout::write_bits(&mut self.0, $offset, $width, value.into());
                self
            }
        }
    };
    (@access $(#[$doc:meta])* $field:ident: $type:tt = $offset:literal, $width:literal) => {
        pastey::paste! {
            $(#[$doc])*
            #[inline]
            pub fn $field(&self) -> $type {
                const { assert!($width <= $type::BITS && ($width == 64 || $offset % 32 + $width <= 32)) };
                $crate::mlx5::layout::read_bits(&self.0, $offset, $width) as $type
            }

            #[inline]
            pub fn [<set_ $field>](&mut self, value: $type) -> &mut Self {
                $crate::mlx5::layout::write_bits(&mut self.0, $offset, $width, value.into());
                self
            }
        }
    };
    (@access $(#[$doc:meta])* $field:ident: $type:tt = $offset:literal) => {
        pastey::paste! {
            $(#[$doc])*
            #[inline]
            pub fn $field(&self) -> &$type {
                $crate::mlx5::layout::part(&self.0, $offset)
            }

            #[inline]
            pub fn [<$field _mut>](&mut self) -> &mut $type {
                $crate::mlx5::layout::part_mut(&mut self.0, $offset)
            }

            #[inline]
            pub fn [<set_ $field>](&mut self, value: &$type) -> &mut Self {
                *self.[<$field _mut>]() = *value;
                self
            }
        }
    };
}

/// What the macro's expansions call.
impl Description {
    /// Stops the build if a field lies outside its structure.
    pub const fn assert_sound(&self) {
        let mut at = 0;
        while at < self.fields.len() {
            let field = &self.fields[at];
            assert!(field.offset + field.width <= self.len * 8, "a field leaves its structure");
            at += 1;
        }
    }

    /// Writes the fields of `bytes` that are not zero.
    pub fn format(&self, bytes: &[u8], f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.name)?;
        self.leaves().iter().try_for_each(|leaf| match leaf.show(bytes) {
            Some(value) => write!(f, " {}={value}", leaf.path),
            None => Ok(()),
        })
    }
}

const PART_FITS: &str = "a declared field lies inside its structure, as the build has checked";

/// A byte array or a nested structure that [`layout!`](crate::layout) declared.
#[inline]
pub fn part<T>(bytes: &[u8], offset: usize) -> &T
where
    T: zerocopy::FromBytes + zerocopy::KnownLayout + zerocopy::Immutable + zerocopy::Unaligned,
{
    T::ref_from_prefix(&bytes[offset / 8..]).map_err(drop).expect(PART_FITS).0
}

/// The same, to be changed.
#[inline]
pub fn part_mut<T>(bytes: &mut [u8], offset: usize) -> &mut T
where
    T: zerocopy::FromBytes + zerocopy::IntoBytes + zerocopy::KnownLayout + zerocopy::Unaligned,
{
    T::mut_from_prefix(&mut bytes[offset / 8..]).map_err(drop).expect(PART_FITS).0
}

#[cfg(test)]
mod tests {
    use super::Layout;

    layout! {
        struct Inner("inner", 0x8) {
            wide: u64 = 0x0, 64;
        }

        struct Outer("outer", 0x14) {
            flag: bool = 0x1, 1;
            kind("type"): u8 = 0xd, 5;
            inner: Inner = 0x20;
            name: [u8; 6] = 0x60;
        }
    }

    #[test]
    fn bits_count_from_the_top_of_big_endian_words() {
        let mut outer = Outer::new();
        outer
            .set_flag(true)
            .set_kind(0xff)
            .set_name(b"ab\0\0\0\0")
            .inner_mut()
            .set_wide(1 << 32 | 2);
        assert_eq!(outer.bytes()[..14], [0x40, 0x07, 0xc0, 0, 0, 0, 0, 1, 0, 0, 0, 2, b'a', b'b']);
        let inner = *outer.inner();
        assert_eq!(inner.bytes()[3], 1);
        assert!(outer.set_inner(&inner).flag() && outer.name().starts_with(b"ab"));
        assert_eq!((outer.kind(), outer.inner().wide()), (31, 1 << 32 | 2));
        assert_eq!(
            format!("{outer:?}"),
            "outer flag=0x1 type=0x1f inner.wide=0x100000002 name=6162"
        );
    }

    #[test]
    fn a_bit_outside_every_field_is_found() {
        assert_eq!(Outer::DESCRIPTION.first_undeclared_bit(&[0x40, 0x07, 0xc0, 0, 0xff]), None);
        assert_eq!(Outer::DESCRIPTION.first_undeclared_bit(&[0x40, 0x07, 0xe0]), Some(0x12));
    }
}
