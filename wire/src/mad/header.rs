//! The header that every MAD starts with.

use crate::record::{Attribute, Record, copy_prefix};

crate::codes! {
    /// A management class: the agent that a MAD is for.
    pub struct Class(u8) {
        SMP_LID = 0x01, "Subn";
        SA = 0x03, "SubnAdm";
        PERF = 0x04, "PerfMgt";
        BASEBOARD = 0x05, "BM";
        DEVICE = 0x06, "DevMgt";
        CM = 0x07, "CM";
        DEVICE_ADMIN = 0x10, "DevAdm";
        BOOT = 0x12, "BIS";
        CONGESTION = 0x21, "CC";
        PING = 0x32, "Ping";
        SYSSTAT = 0x33, "Sysstat";
        SMP_DIRECTED = 0x81, "SubnDirected";
    }

    /// What a MAD asks for, or answers.
    pub struct Method(u8) {
        GET = 0x01, "Get";
        SET = 0x02, "Set";
        SEND = 0x03, "Send";
        TRAP = 0x05, "Trap";
        REPORT = 0x06, "Report";
        TRAP_REPRESS = 0x07, "TrapRepress";
        GET_TABLE = 0x12, "GetTable";
        GET_MULTI = 0x14, "GetMulti";
        DELETE = 0x15, "Delete";
        GET_RESPONSE = 0x81, "GetResp";
        REPORT_RESPONSE = 0x86, "ReportResp";
        GET_TABLE_RESPONSE = 0x92, "GetTableResp";
        GET_MULTI_RESPONSE = 0x94, "GetMultiResp";
        DELETE_RESPONSE = 0x95, "DeleteResp";
    }

    /// How a request went. The high byte belongs to the class; the names for it here are the SA's.
    pub struct Status(u16) {
        OK = 0x0000, "success";
        BUSY = 0x0001, "busy";
        REDIRECT = 0x0002, "redirected";
        BAD_VERSION = 0x0004, "class version not supported";
        UNSUPPORTED_METHOD = 0x0008, "method not supported";
        UNSUPPORTED = 0x000C, "method and attribute not supported";
        INVALID_FIELD = 0x001C, "invalid attribute or modifier";
        NO_RESOURCES = 0x0100, "out of resources";
        REQUEST_INVALID = 0x0200, "request invalid";
        NO_RECORDS = 0x0300, "no records";
        TOO_MANY_RECORDS = 0x0400, "too many records";
        INVALID_GID = 0x0500, "invalid GID";
        INSUFFICIENT_COMPONENTS = 0x0600, "insufficient components";
        DENIED = 0x0700, "request denied";
    }
}

impl Class {
    /// Whether it travels on QP0.
    pub const fn is_smp(self) -> bool {
        matches!(self, Self::SMP_LID | Self::SMP_DIRECTED)
    }

    /// Whether it is one of the vendor classes whose MADs carry an OUI.
    pub const fn has_oui(self) -> bool {
        matches!(self.0, 0x30..=0x4F)
    }

    /// The class version that this crate speaks.
    pub const fn version(self) -> u8 {
        if matches!(self, Self::SA | Self::CM | Self::CONGESTION) { 2 } else { 1 }
    }
}

/// Where the headers of a class end and the attribute starts.
pub const fn data_offset(class: Class) -> usize {
    match class {
        Class::SMP_LID | Class::SMP_DIRECTED | Class::PERF => 64,
        Class::DEVICE | Class::DEVICE_ADMIN | Class::BOOT => 64,
        Class::SA => 56,
        _ if class.has_oui() => 40,
        _ => 24,
    }
}

impl Method {
    pub(crate) const RESPONSE_BIT: u8 = 0x80;

    /// Whether it answers a request.
    pub const fn is_response(self) -> bool {
        self.0 & Self::RESPONSE_BIT != 0 || matches!(self, Self::TRAP_REPRESS)
    }

    /// The method that answers this one.
    pub const fn response(self) -> Self {
        match self {
            Self::SET => Self::GET_RESPONSE,
            Self::TRAP => Self::TRAP_REPRESS,
            _ => Self(self.0 | Self::RESPONSE_BIT),
        }
    }
}

crate::record! {
    /// A management datagram. Fields that only some classes have say so.
    pub struct Mad(256) {
        /// Always 1.
        base_version: u8 = 8;
        /// The management class.
        class: Class = 8;
        /// The version of that class.
        class_version: u8 = 8;
        /// The method.
        method: Method = 8;
        /// The status with a directed SMP's direction bit; see [`Mad::status`].
        raw_status: u16 = 16;
        /// Two bytes that belong to the class.
        class_specific: u16 = 16;
        /// Pairs a response with its request.
        transaction_id: u64 = 64;
        /// Which attribute the data is.
        attribute_id: u16 = 16;
        reserved = 16;
        /// Which instance of the attribute: a port or a block, for example.
        modifier: u32 = 32;
        reserved = 1856;
    }
}

impl Mad {
    /// The size of every MAD.
    pub const SIZE: usize = <Self as Record>::SIZE;

    /// A MAD about `attribute_id` with no data. A directed SMP starts with an empty route.
    pub fn with_header(class: Class, method: Method, attribute_id: u16) -> Self {
        let mut mad = Self::new();
        mad.set_base_version(1).set_class(class).set_class_version(class.version());
        mad.set_method(method).set_attribute_id(attribute_id);
        if class == Class::SMP_DIRECTED {
            mad.set_route(&[]);
        }
        mad
    }

    /// A MAD about the attribute `A` with no data.
    pub fn request<A: Attribute>(class: Class, method: Method) -> Self {
        Self::with_header(class, method, A::ID)
    }

    /// The answer to this request: a copy with the response method and `status`.
    #[must_use]
    pub fn response(&self, status: Status) -> Self {
        let mut mad = self.with_method(self.method().response()).with_raw_status(status.get());
        if self.class() == Class::SMP_DIRECTED {
            mad.set_returning(true);
        }
        mad
    }

    /// How the request went.
    pub fn status(&self) -> Status {
        match self.class() {
            Class::SMP_DIRECTED => Status(self.with_returning(false).raw_status()),
            _ => Status(self.raw_status()),
        }
    }

    fn data_range(&self) -> std::ops::Range<usize> {
        let start = data_offset(self.class());
        if self.class().is_smp() {
            start..Self::INITIAL_PATH.span().bytes().start
        } else {
            start..Self::SIZE
        }
    }

    /// The bytes after the headers of this MAD's class.
    pub fn data(&self) -> &[u8] {
        &self.0[self.data_range()]
    }

    /// The same bytes, for filling in.
    pub fn data_mut(&mut self) -> &mut [u8] {
        let range = self.data_range();
        &mut self.0[range]
    }

    /// A copy whose data is as much of `data` as fits, and then zeros.
    #[must_use]
    pub fn with_data(mut self, data: &[u8]) -> Self {
        self.data_mut().fill(0);
        copy_prefix(self.data_mut(), data);
        self
    }

    /// The data, read as an `A` whatever the attribute ID says.
    pub fn attribute<A: Record>(&self) -> A {
        A::from_prefix(self.data())
    }

    /// A copy that carries `attribute` and its ID.
    #[must_use]
    pub fn with_attribute<A: Attribute>(self, attribute: &A) -> Self {
        self.with_attribute_id(A::ID).with_data(attribute.bytes())
    }
}
