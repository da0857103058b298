//! Messages: single MADs, and the longer ones that RMPP carries.

use std::fmt;

use ferrib_wire::internal::rmpp::is_rmpp;
use ferrib_wire::internal::{data_offset, rmpp};
use ferrib_wire::mad::{Class, Mad, Method, Record, Status};

use crate::{Address, Error, Result};

/// One MAD, or a header with data of any length.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    mad: Mad,
    long_data: Option<Box<[u8]>>,
}

impl Message {
    /// A message that travels by RMPP, however little `data` is. Its class must have RMPP, as the
    /// SA's, device management and the vendor classes 0x30 to 0x4F do.
    pub fn long(header: Mad, data: Vec<u8>) -> Self {
        Self { mad: header.with_data(&data), long_data: Some(data.into()) }
    }

    /// The headers, and as much of the data as one MAD holds.
    pub fn mad(&self) -> &Mad {
        &self.mad
    }

    /// All the data after the headers. Only a long message has a length: a single MAD's data is
    /// padded with zeros.
    pub fn data(&self) -> &[u8] {
        self.long_data.as_deref().unwrap_or(self.mad.data())
    }

    /// Whether it travels by RMPP.
    pub fn is_long(&self) -> bool {
        self.long_data.is_some()
    }
}

/// A [`Message`] in libibumad's form.
pub trait MessageExt {
    /// The headers and the data in one piece, as libibumad has them.
    fn to_vec(&self) -> Vec<u8>;

    /// The reverse of [`to_vec`](Self::to_vec). The RMPP header says whether the message is long.
    fn from_bytes(bytes: &[u8]) -> Self;

    /// The same under another transaction ID.
    #[must_use]
    fn with_transaction_id(self, id: u64) -> Self;
}

impl MessageExt for Message {
    fn to_vec(&self) -> Vec<u8> {
        match &self.long_data {
            Some(data) => [&self.mad.bytes()[..data_offset(self.mad.class())], data].concat(),
            None => self.mad.bytes().to_vec(),
        }
    }

    fn from_bytes(bytes: &[u8]) -> Self {
        let mad = Mad::from_prefix(bytes);
        if is_rmpp(&mad) {
            let data = bytes.get(data_offset(mad.class())..).unwrap_or_default();
            return Self::long(mad, data.to_vec());
        }
        mad.into()
    }

    fn with_transaction_id(mut self, id: u64) -> Self {
        self.mad.set_transaction_id(id);
        self
    }
}

impl From<Mad> for Message {
    fn from(mad: Mad) -> Self {
        // A short answer to a long request would otherwise pass for the first of many segments.
        let mad = if is_rmpp(&mad) { mad.with_rmpp(rmpp::Header::new()) } else { mad };
        Self { mad, long_data: None }
    }
}

/// A message that has arrived, and who sent it.
#[derive(Clone, Debug)]
pub struct Received {
    pub(crate) message: Message,
    pub(crate) source: Address,
}

impl Received {
    /// The message.
    pub fn message(&self) -> &Message {
        &self.message
    }

    /// Its headers, and as much of its data as one MAD holds.
    pub fn mad(&self) -> &Mad {
        self.message.mad()
    }

    /// All its data.
    pub fn data(&self) -> &[u8] {
        self.message.data()
    }

    /// The address that reaches its sender, in the same partition and with a GRH if it had one.
    pub fn source(&self) -> &Address {
        &self.source
    }

    /// This response to `request`, unless its status is an error.
    pub(crate) fn accepted(self, request: Summary) -> Result<Self> {
        match self.mad().status() {
            Status::OK => Ok(self),
            status => Err(Error::Status { request, peer: self.source, status }),
        }
    }
}

/// Which request an [`Error`] is about. It prints as `SubnAdm Get(0x0035)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Summary {
    class: Class,
    method: Method,
    attribute: u16,
}

ferrib_verbs::internal::codec!(struct Summary { class, method, attribute });

impl From<&Mad> for Summary {
    fn from(mad: &Mad) -> Self {
        Self { class: mad.class(), method: mad.method(), attribute: mad.attribute_id() }
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}({:#06x})", self.class, self.method, self.attribute)
    }
}
