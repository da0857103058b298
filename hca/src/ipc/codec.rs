//! Values as bytes, between two processes of one release on one machine.
//!
//! Deriving serde's traits would make them, and the fields' names, part of the promised API.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ferrib_wire::cm::RejectReason;
use ferrib_wire::internal::cm::{self, CommId, PortSpace, Transport};
use ferrib_wire::internal::rmpp;
use ferrib_wire::mad::sa::PathRecord;
use ferrib_wire::mad::smp::{Capabilities, PhysicalState, PortState};
use ferrib_wire::mad::{self, Class, Mad, Method, Rate, Record, Status, Timeout};
use ferrib_wire::{Gid, Guid, Lid, LinkLayer, Mac, Mtu, PKey, Psn, QKey, Qpn, ServiceId};

use crate::lock;

/// A value that can go to another process.
pub trait Codec: Sized {
    /// Appends it.
    fn put(&self, bytes: &mut Vec<u8>);

    /// Takes one from the front.
    fn take(bytes: &mut &[u8]) -> Option<Self>;
}

/// The bytes of `value`.
pub fn encode(value: &impl Codec) -> Vec<u8> {
    let mut bytes = Vec::new();
    value.put(&mut bytes);
    bytes
}

/// The value that all of `bytes` stand for.
pub fn decode<T: Codec>(mut bytes: &[u8]) -> Option<T> {
    T::take(&mut bytes).filter(|_| bytes.is_empty())
}

/// Implements [`Codec`] for a struct or an enum by listing its parts, or through another type.
#[doc(hidden)]
#[macro_export]
macro_rules! codec {
    (struct $name:ident { $($field:ident),* $(,)? }) => {
        impl $crate::ipc::Codec for $name {
            fn put(&self, bytes: &mut Vec<u8>) {
                $($crate::ipc::Codec::put(&self.$field, bytes);)*
            }

            fn take(bytes: &mut &[u8]) -> Option<Self> {
                Some(Self { $($field: $crate::ipc::Codec::take(bytes)?),* })
            }
        }
    };
    (enum $name:ident {
        $($variant:ident $(($($item:ident),*))? $({ $($field:ident),* $(,)? })?),* $(,)?
    }) => {
        const _: () = {
            enum Tag { $($variant),* }

            impl $crate::ipc::Codec for $name {
                fn put(&self, bytes: &mut Vec<u8>) {
                    match self {$(
                        Self::$variant $(($($item),*))? $({ $($field),* })? => {
                            bytes.push(Tag::$variant as u8);
                            $($($crate::ipc::Codec::put($item, bytes);)*)?
                            $($($crate::ipc::Codec::put($field, bytes);)*)?
                        }
                    )*}
                }

                fn take(bytes: &mut &[u8]) -> Option<Self> {
                    let tag = *bytes.split_off_first()?;
                    $(if tag == Tag::$variant as u8 {
                        $($(let $item = $crate::ipc::Codec::take(bytes)?;)*)?
                        $($(let $field = $crate::ipc::Codec::take(bytes)?;)*)?
                        return Some(Self::$variant $(($($item),*))? $({ $($field),* })?);
                    })*
                    None
                }
            }
        };
    };
    ($($name:ty as $other:ty: $to:expr, $from:expr;)*) => {$(
        impl $crate::ipc::Codec for $name {
            fn put(&self, bytes: &mut Vec<u8>) {
                let to: fn(&Self) -> $other = $to;
                $crate::ipc::Codec::put(&to(self), bytes);
            }

            fn take(bytes: &mut &[u8]) -> Option<Self> {
                let from: fn($other) -> Option<Self> = $from;
                from($crate::ipc::Codec::take(bytes)?)
            }
        }
    )*};
}

/// Declares the requests or the notices of a [`Topic`](super::Topic).
#[doc(hidden)]
#[macro_export]
macro_rules! messages {
    ($(#[$doc:meta])* $vis:vis enum $name:ident in $topic:ident {
        $($(#[$variant_doc:meta])* $variant:ident $({ $($field:ident: $type:ty),* $(,)? })?),* $(,)?
    }) => {
        $(#[$doc])*
        #[allow(missing_docs, clippy::large_enum_variant, reason = "it is sent or matched at once")]
        $vis enum $name { $($(#[$variant_doc])* $variant $({ $($field: $type),* })?),* }

        $crate::codec!(enum $name { $($variant $({ $($field),* })?),* });

        impl $crate::ipc::Message for $name {
            const TOPIC: $crate::ipc::Topic = $crate::ipc::Topic::$topic;
        }
    };
}

macro_rules! integers {
    ($($name:ty),*) => {$(
        impl Codec for $name {
            fn put(&self, bytes: &mut Vec<u8>) {
                bytes.extend(self.to_le_bytes());
            }

            fn take(bytes: &mut &[u8]) -> Option<Self> {
                Codec::take(bytes).map(Self::from_le_bytes)
            }
        }
    )*};
}
integers!(u8, u16, u32, u64, u128, usize);

/// Types that have `new` and `get`.
macro_rules! numbers {
    ($($($name:ty),*: $raw:ty;)*) => {
        codec!($($($name as $raw: |it| it.get(), |raw| Some(<$name>::new(raw));)*)*);
    };
}
numbers! {
    Class, Method, PhysicalState, PortState, Rate, Timeout, Transport, rmpp::Reason: u8;
    Lid, PKey, PortSpace, RejectReason, Status: u16;
    Psn, QKey, Qpn: u32;
    Guid, ServiceId: u64;
}

macro_rules! records {
    ($($name:ty),*) => {$(
        impl Codec for $name {
            fn put(&self, bytes: &mut Vec<u8>) {
                bytes.extend(self.bytes());
            }

            fn take(bytes: &mut &[u8]) -> Option<Self> {
                bytes.split_off(..Self::SIZE).map(Self::from_prefix)
            }
        }
    )*};
}
records!(Mad, PathRecord, mad::Notice, cm::Reply, cm::Request, cm::SidrReply);

codec!(
    enum IpAddr {
        V4(address),
        V6(address),
    }
);
codec!(
    enum LinkLayer {
        InfiniBand,
        Ethernet,
    }
);
codec! {
    bool as u8: |&it| it.into(), |raw| Some(raw != 0);
    String as Vec<u8>: |it| it.as_bytes().into(), |raw| String::from_utf8(raw).ok();
    &'static str as String: |&it| it.into(), intern;
    Duration as u64: |it| it.as_nanos() as u64, |raw| Some(Duration::from_nanos(raw));
    io::Error as String: |it| it.to_string(), |text| Some(io::Error::other(text));
    Ipv4Addr as u32: |it| it.to_bits(), |raw| Some(raw.into());
    Ipv6Addr as u128: |it| it.to_bits(), |raw| Some(raw.into());
    SocketAddr as (IpAddr, u16): |it| (it.ip(), it.port()), |raw| Some(raw.into());
    Capabilities as u32: |it| it.bits(), |raw| Some(Capabilities::from_bits_retain(raw));
    CommId as u32: |it| it.0, |raw| Some(CommId(raw));
    Gid as [u8; 16]: |it| it.0, |raw| Some(Gid(raw));
    Mac as [u8; 6]: |it| it.0, |raw| Some(Mac(raw));
    Mtu as u8: |it| it.code(), Mtu::from_code;
}

/// One of the owner's own literals, as errors hold them. No request has any.
fn intern(text: String) -> Option<&'static str> {
    const MAX_LITERALS: usize = 1024;
    static LITERALS: Mutex<BTreeSet<&'static str>> = Mutex::new(BTreeSet::new());

    let mut literals = lock(&LITERALS);
    if !literals.contains(&*text) && literals.len() < MAX_LITERALS {
        literals.insert(text.clone().leak());
    }
    literals.get(&*text).copied()
}

impl Codec for () {
    fn put(&self, _bytes: &mut Vec<u8>) {}

    fn take(_bytes: &mut &[u8]) -> Option<Self> {
        Some(())
    }
}

impl<A: Codec, B: Codec> Codec for (A, B) {
    fn put(&self, bytes: &mut Vec<u8>) {
        self.0.put(bytes);
        self.1.put(bytes);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        Some((A::take(bytes)?, B::take(bytes)?))
    }
}

impl<const N: usize> Codec for [u8; N] {
    fn put(&self, bytes: &mut Vec<u8>) {
        bytes.extend(self);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        bytes.split_off(..N)?.try_into().ok()
    }
}

impl<T: Codec> Codec for Vec<T> {
    fn put(&self, bytes: &mut Vec<u8>) {
        (self.len() as u32).put(bytes);
        self.iter().for_each(|item| item.put(bytes));
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        (0..u32::take(bytes)?).map(|_| T::take(bytes)).collect()
    }
}

impl<T: Codec> Codec for Option<T> {
    fn put(&self, bytes: &mut Vec<u8>) {
        self.is_some().put(bytes);
        self.iter().for_each(|value| value.put(bytes));
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        if bool::take(bytes)? { T::take(bytes).map(Some) } else { Some(None) }
    }
}

impl<T: Codec, E: Codec> Codec for Result<T, E> {
    fn put(&self, bytes: &mut Vec<u8>) {
        self.is_ok().put(bytes);
        match self {
            Ok(value) => value.put(bytes),
            Err(error) => error.put(bytes),
        }
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        if bool::take(bytes)? { T::take(bytes).map(Ok) } else { E::take(bytes).map(Err) }
    }
}

impl<T: Codec> Codec for Arc<T> {
    fn put(&self, bytes: &mut Vec<u8>) {
        T::put(self, bytes);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        T::take(bytes).map(Self::new)
    }
}
