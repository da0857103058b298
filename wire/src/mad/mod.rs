//! Management datagrams (MADs) and the attributes that they carry.
//!
//! A [`Mad`] is 256 bytes. Every attribute is a [`Record`]: its bytes, with a getter, a `set_` and
//! a `with_` method for each field. Reserved bits are kept, so parsing and emitting loses nothing.
//!
//! | Module | Holds |
//! |---|---|
//! | here | the common header, and attributes that every class has |
//! | [`smp`] | subnet management: the attributes of nodes and ports |
//! | [`sa`] | subnet administration: records and queries |
//! | [`perf`] | port counters |
//!
//! ```
//! use ferrib_wire::Lid;
//! use ferrib_wire::mad::{Class, Mad, Method, Status, smp::PortInfo};
//!
//! let request = Mad::request::<PortInfo>(Class::SMP_LID, Method::GET).with_modifier(1);
//! let answer = PortInfo::new().with_lid(Lid::new(7));
//! let response = request.response(Status::OK).with_attribute(&answer);
//! assert_eq!(response.attribute::<PortInfo>().lid(), Lid::new(7));
//! ```

pub(crate) mod common;
pub(crate) mod header;
mod oui;
pub mod perf;
pub mod sa;
pub mod smp;
mod units;

pub use common::{ClassPortInfo, Notice, Trap};
pub use header::{Class, Mad, Method, Status};
pub use units::{Rate, Text, Timeout};

pub use crate::record::{Attribute, Field, Record, Value};
