//! The header of the reliable multi-packet protocol (RMPP).

use crate::mad::{Class, Mad, Method};

crate::codes! {
    /// The part that a packet plays in a transfer.
    pub struct Kind(u8) {
        DATA = 1, "DATA";
        ACK = 2, "ACK";
        STOP = 3, "STOP";
        ABORT = 4, "ABORT";
    }

    /// Why a transfer was stopped or aborted.
    pub struct Reason(u8) {
        NONE = 0, "no error";
        RESOURCES = 1, "resources exhausted";
        TOO_SLOW = 118, "total time too long";
        BAD_LENGTH = 119, "inconsistent last segment and length";
        BAD_SEGMENT = 120, "inconsistent first segment and number";
        BAD_KIND = 121, "bad RMPP type";
        WINDOW_TOO_SMALL = 122, "new window too small";
        SEGMENT_TOO_BIG = 123, "segment number too big";
        BAD_STATUS = 124, "illegal status";
        BAD_VERSION = 125, "unsupported version";
        TOO_MANY_RETRIES = 126, "too many retries";
        UNSPECIFIED = 127, "unspecified error";
    }
}

crate::record! {
    /// Follows the common header in the classes that can send long messages.
    pub struct Header(12) {
        /// 1 when active.
        version: u8 = 8;
        /// The part that this packet plays.
        kind: Kind = 8;
        /// How long the sender may take to answer; 31 when it does not say.
        response_time: u8 = 5;
        /// The last segment.
        last: bool = 1;
        /// The first segment.
        first: bool = 1;
        /// Without this the MAD is a whole message, and the other fields mean nothing.
        active: bool = 1;
        /// Why it stops or aborts.
        reason: Reason = 8;
        /// This segment's number, from 1; in an ACK, the last one received.
        segment: u32 = 32;
        /// In DATA, the payload length; in an ACK, the last segment that may be sent.
        length_or_window: u32 = 32;
    }
}

impl Header {
    /// Where the header ends. Payload lengths count from here, so they include the class header.
    pub const END: usize = Mad::RMPP.span().offset / 8 + size_of::<Self>();

    /// An active header of this kind.
    pub fn of_kind(kind: Kind) -> Self {
        Self::new().with_version(1).with_kind(kind).with_response_time(31).with_active(true)
    }
}

crate::fields!(#[doc(hidden)] Mad {
    reserved = 192;
    /// In classes that have one: the RMPP header.
    rmpp: Header = 96;
});

/// Whether the MADs of a class have an RMPP header.
pub const fn has_rmpp(class: Class) -> bool {
    class.has_oui()
        || matches!(class, Class::SA | Class::DEVICE | Class::DEVICE_ADMIN | Class::BOOT)
}

/// Whether a MAD is a packet of an RMPP transfer.
pub fn is_rmpp(mad: &Mad) -> bool {
    has_rmpp(mad.class()) && mad.rmpp().active()
}

/// The method of the packets that flow against a transfer with `method`.
pub const fn reverse_method(method: Method) -> Method {
    Method::new(method.get() ^ Method::RESPONSE_BIT)
}
