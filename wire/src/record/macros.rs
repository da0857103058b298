//! The macros that declare records and named numbers.

/// Declares a [`Record`](crate::mad::Record): fields in wire order, each with its width in bits.
///
/// ```
/// ferrib_wire::record! {
///     /// An example. `= 0x11` also makes it the `Attribute` with that ID.
///     pub struct Example(4) = 0x11 {
///         /// Gets `ready()`, `set_ready()`, `with_ready()` and `Example::READY`.
///         ready: bool = 1;
///         reserved = 7;
///         /// `/ 3` gives it three bits of an SA component mask.
///         digits: [u8; 3] = 24 / 3;
///     }
/// }
/// assert_eq!(Example::new().with_ready(true).with_digits([1, 2, 3]).emit(), [0x80, 1, 2, 3]);
/// ```
#[doc(hidden)]
#[macro_export]
macro_rules! record {
    ($($(#[$doc:meta])* $vis:vis struct $name:ident($size:literal) $(= $id:literal)? {
        $($fields:tt)*
    })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, Hash)]
        $vis struct $name([u8; $size]);

        impl $name {
            /// Every field zero.
            #[inline(always)]
            pub const fn new() -> Self {
                Self([0; $size])
            }

            /// Reads one from the start of `bytes`.
            pub fn parse(bytes: &[u8]) -> Result<Self, $crate::ParseError> {
                $crate::internal::parse_record(bytes)
            }

            /// The bytes as they are sent.
            pub const fn emit(&self) -> [u8; $size] {
                self.0
            }
        }

        impl From<[u8; $size]> for $name {
            fn from(bytes: [u8; $size]) -> Self {
                Self(bytes)
            }
        }

        impl Default for $name {
            #[inline(always)]
            fn default() -> Self {
                Self::new()
            }
        }

        impl ::std::fmt::Debug for $name {
            fn fmt(&self, f: &mut ::std::fmt::Formatter<'_>) -> ::std::fmt::Result {
                $crate::internal::debug_fields(self, f)
            }
        }

        impl $crate::mad::Value for $name {
            const NESTED: &'static [$crate::internal::FieldInfo] = <Self as $crate::mad::Record>::FIELDS;

            fn read(bytes: &[u8], span: $crate::internal::Span) -> Self {
                $crate::mad::Record::from_prefix(&bytes[span.bytes()])
            }

            fn write(self, bytes: &mut [u8], span: $crate::internal::Span) {
                bytes[span.bytes()].copy_from_slice(&self.0);
            }
        }

        $(impl $crate::mad::Attribute for $name {
            const ID: u16 = $id;
        })?

        const _: () = {
            $crate::fields!($name { $($fields)* });
            assert!($crate::internal::FieldInfo::total_width(FIELDS) == $size * 8, "widths miss the size");

            impl $crate::mad::Record for $name {
                const NAME: &'static str = stringify!($name);
                const SIZE: usize = $size;
                const FIELDS: &'static [$crate::internal::FieldInfo] = FIELDS;

                #[inline(always)]
                fn bytes(&self) -> &[u8] {
                    &self.0
                }

                #[inline(always)]
                fn bytes_mut(&mut self) -> &mut [u8] {
                    &mut self.0
                }
            }
        };
    )*};
}

/// The accessors of [`record!`], which can also lay further fields over an existing record.
#[doc(hidden)]
#[macro_export]
macro_rules! fields {
    ($(#[$attribute:meta])* $record:ident {
        $($(#[$doc:meta])* $name:ident $(: $ty:ty)? = $width:literal $(/ $parts:literal)?;)*
    }) => {
        const FIELDS: &[$crate::internal::FieldInfo] = &[$($crate::internal::FieldInfo {
            name: stringify!($name),
            width: $width,
            parts: $crate::fields!(@first $($parts,)? 1),
            nested: $crate::fields!(@first $(<$ty as $crate::mad::Value>::NESTED,)? &[]),
            show: $crate::fields!(@first $(Some($crate::internal::show::<$ty>),)? None),
        }),*];

        $(#[$attribute])*
        impl $record {
            $($crate::fields!(@access $(#[$doc])* $name $(: $ty)?);)*
        }
    };
    (@first $first:expr $(, $rest:expr)?) => { $first };
    (@access reserved) => {};
    (@access $(#[$doc:meta])* $name:ident: $ty:ty) => { $crate::internal::paste! {
        $(#[$doc])*
        pub const [<$name:upper>]: $crate::mad::Field<Self, $ty> =
            $crate::mad::Field::find(FIELDS, stringify!($name));

        $(#[$doc])*
        #[inline(always)]
        pub fn $name(&self) -> $ty {
            $crate::mad::Value::read($crate::mad::Record::bytes(self), Self::[<$name:upper>].span())
        }

        #[doc = concat!("Sets [`Self::", stringify!($name), "`], dropping bits that do not fit.")]
        #[inline(always)]
        pub fn [<set_ $name>](&mut self, value: $ty) -> &mut Self {
            let bytes = $crate::mad::Record::bytes_mut(self);
            $crate::mad::Value::write(value, bytes, Self::[<$name:upper>].span());
            self
        }

        #[doc = concat!("A copy with another [`Self::", stringify!($name), "`].")]
        #[inline(always)]
        #[must_use]
        pub fn [<with_ $name>](mut self, value: $ty) -> Self {
            self.[<set_ $name>](value);
            self
        }
    }};
}

/// Declares a number whose known values have names. Unknown values are kept, and print in hex.
#[doc(hidden)]
#[macro_export]
macro_rules! codes {
    ($($(#[$doc:meta])* $vis:vis struct $name:ident($int:ty) {
        $($constant:ident = $value:literal, $text:literal;)*
    })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        $vis struct $name($int);

        impl $name {
            $(#[doc = $text] pub const $constant: Self = Self($value);)*

            /// The value with this number.
            pub const fn new(number: $int) -> Self {
                Self(number)
            }

            /// The number on the wire.
            pub const fn get(self) -> $int {
                self.0
            }

            /// The name of a known value.
            pub const fn name(self) -> Option<&'static str> {
                match self.0 {
                    $($value => Some($text),)*
                    _ => None,
                }
            }
        }

        impl ::std::fmt::Display for $name {
            fn fmt(&self, f: &mut ::std::fmt::Formatter<'_>) -> ::std::fmt::Result {
                match self.name() {
                    Some(name) => f.pad(name),
                    None => write!(f, "{:#x}", self.0),
                }
            }
        }

        impl ::std::fmt::Debug for $name {
            fn fmt(&self, f: &mut ::std::fmt::Formatter<'_>) -> ::std::fmt::Result {
                ::std::fmt::Display::fmt(self, f)
            }
        }

        $crate::number_value!($name: |n| $name(n as $int), |v| v.0.into(););
    )*};
}
