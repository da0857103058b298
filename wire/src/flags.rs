//! Sets of named bits for the promised API, where the `bitflags` crate would put its own types.

/// Declares a set of flags. Bits that have no name are kept.
#[doc(hidden)]
#[macro_export]
macro_rules! flags {
    ($(#[$doc:meta])* $vis:vis struct $name:ident: $int:ty {
        $($(#[$flag_doc:meta])* const $flag:ident = $value:expr;)*
    }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
        $vis struct $name($int);

        impl $name {
            $($(#[$flag_doc])* pub const $flag: Self = Self($value);)*

            /// No flags.
            #[inline]
            pub const fn empty() -> Self {
                Self(0)
            }

            /// Every flag that has a name. Later releases may name more.
            #[doc(hidden)]
            pub const fn all() -> Self {
                Self(0 $(| $value)*)
            }

            /// The set with these bits, named or not.
            #[inline]
            pub const fn from_bits_retain(bits: $int) -> Self {
                Self(bits)
            }

            /// The bits.
            #[inline]
            pub const fn bits(self) -> $int {
                self.0
            }

            /// Whether no flag is set.
            #[inline]
            pub const fn is_empty(self) -> bool {
                self.0 == 0
            }

            /// Whether every flag of `other` is set.
            #[inline]
            pub const fn contains(self, other: Self) -> bool {
                self.0 & other.0 == other.0
            }

            /// Whether any flag of `other` is set.
            #[inline]
            pub const fn intersects(self, other: Self) -> bool {
                self.0 & other.0 != 0
            }

            /// The flags of both, as `|` gives them, in a constant.
            #[inline]
            #[must_use]
            pub const fn union(self, other: Self) -> Self {
                Self(self.0 | other.0)
            }

            /// Sets or clears the flags of `other`.
            #[inline]
            pub fn set(&mut self, other: Self, on: bool) {
                *self = if on { *self | other } else { *self - other };
            }
        }

        $crate::flags!(@operator $name, BitOr bitor, BitOrAssign bitor_assign, |a, b| a | b);
        $crate::flags!(@operator $name, BitAnd bitand, BitAndAssign bitand_assign, |a, b| a & b);
        $crate::flags!(@operator $name, Sub sub, SubAssign sub_assign, |a, b| a & !b);

        impl ::std::fmt::Debug for $name {
            fn fmt(&self, f: &mut ::std::fmt::Formatter<'_>) -> ::std::fmt::Result {
                let named = [$((Self::$flag, stringify!($flag))),*].into_iter();
                let mut parts: Vec<_> =
                    named.filter(|it| self.contains(it.0)).map(|it| it.1.to_owned()).collect();
                let rest = *self - Self::all();
                if parts.is_empty() || !rest.is_empty() {
                    parts.push(format!("{:#x}", rest.0));
                }
                write!(f, "{}({})", stringify!($name), parts.join(" | "))
            }
        }
    };
    (@operator $name:ident, $trait:ident $method:ident, $assign:ident $assign_method:ident,
        |$a:ident, $b:ident| $result:expr
    ) => {
        impl ::std::ops::$trait for $name {
            type Output = Self;

            #[inline]
            fn $method(self, other: Self) -> Self {
                let ($a, $b) = (self.0, other.0);
                Self($result)
            }
        }

        impl ::std::ops::$assign for $name {
            #[inline]
            fn $assign_method(&mut self, other: Self) {
                *self = ::std::ops::$trait::$method(*self, other);
            }
        }
    };
}

#[cfg(test)]
mod tests {
    use crate::mad::sa::JoinState;

    #[test]
    fn bits_without_a_name_are_kept_and_shown() {
        let mut state = JoinState::from_bits_retain(0x43) - JoinState::NON_MEMBER;
        state.set(JoinState::SEND_ONLY, true);
        assert_eq!(format!("{state:?}"), "JoinState(FULL | SEND_ONLY | 0x40)");
        assert_eq!(format!("{:?}", state & JoinState::NON_MEMBER), "JoinState(0x0)");
    }
}
