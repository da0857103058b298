//! The messages of the communication manager (CM).
//!
//! Each is a record that fills the data of one MAD. "Local" means the message's sender. Private
//! data has no length on the wire, so it always arrives full-size.

mod codes;
mod ip;
mod messages;

use std::fmt;

pub use codes::{CommId, SidrStatus, Subject, Transport};
pub use ip::{IpHeader, IpHeaderFields, PortSpace, address_bytes};
pub use messages::{
    DisconnectReply, DisconnectRequest, Path, ReadyToUse, Receipt, Reject, Reply, Request,
    SidrReply, SidrRequest,
};

use crate::ParseError;
use crate::mad::{Attribute, Class, Mad, Method};

/// `data` and then zeros, as a private data field holds it; `None` if it is too long.
pub fn padded<const N: usize>(data: &[u8]) -> Option<[u8; N]> {
    let mut field = [0; N];
    field.get_mut(..data.len())?.copy_from_slice(data);
    Some(field)
}

macro_rules! messages {
    ($($variant:ident $name:literal,)*) => {
        /// Any CM message but those about alternate paths.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Message {
            $(#[doc = $name] $variant($variant),)*
        }

        impl Message {
            /// Reads the message that a MAD carries.
            pub fn parse(mad: &Mad) -> Result<Self, ParseError> {
                check_header(mad)?;
                match mad.attribute_id() {
                    $($variant::ID => Ok(Self::$variant(mad.attribute())),)*
                    id => Err(ParseError::Invalid { what: "the CM attribute", value: id.into() }),
                }
            }

            /// The MAD that carries this message.
            pub fn to_mad(&self, transaction_id: u64) -> Mad {
                let mad = Mad::with_header(Class::CM, Method::SEND, 0);
                let mad = mad.with_transaction_id(transaction_id);
                match self {
                    $(Self::$variant(message) => mad.with_attribute(message),)*
                }
            }

            /// The customary abbreviation, such as `REQ`.
            pub fn name(&self) -> &'static str {
                match self {
                    $(Self::$variant(_) => $name,)*
                }
            }
        }

        $(impl From<$variant> for Message {
            fn from(message: $variant) -> Self {
                Self::$variant(message)
            }
        })*
    };
}

messages! {
    Request "REQ",
    Receipt "MRA",
    Reject "REJ",
    Reply "REP",
    ReadyToUse "RTU",
    DisconnectRequest "DREQ",
    DisconnectReply "DREP",
    SidrRequest "SIDR_REQ",
    SidrReply "SIDR_REP",
}

fn check_header(mad: &Mad) -> Result<(), ParseError> {
    let fields = [
        ("the class of a CM message", mad.class().get(), Class::CM.get()),
        ("the class version of a CM message", mad.class_version(), Class::CM.version()),
        ("the method of a CM message", mad.method().get(), Method::SEND.get()),
    ];
    match fields.into_iter().find(|(_, found, expected)| found != expected) {
        Some((what, found, _)) => Err(ParseError::Invalid { what, value: found.into() }),
        None => Ok(()),
    }
}

/// One line, with the IDs as `sender>receiver`.
impl fmt::Display for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ", self.name())?;
        match self {
            Self::Request(m) => {
                write!(f, "{} service {} {}", m.local_id(), m.service_id(), m.transport())?;
                write!(f, " qpn {} psn {}", m.qpn(), m.starting_psn())?;
                write_addresses(f, m.service_id(), &m.private_data())
            }
            Self::Reply(m) => {
                write!(f, "{}>{}", m.local_id(), m.remote_id())?;
                write!(f, " qpn {} psn {}", m.qpn(), m.starting_psn())
            }
            Self::Receipt(m) => {
                let wait = m.service_timeout().duration();
                write!(f, "{}>{} of {}, wait {wait:.1?}", m.local_id(), m.remote_id(), m.subject())
            }
            Self::Reject(m) => {
                write!(f, "{}>{}", m.local_id(), m.remote_id())?;
                write!(f, " reason {} ({})", m.reason().get(), m.reason())
            }
            Self::ReadyToUse(m) => write!(f, "{}>{}", m.local_id(), m.remote_id()),
            Self::DisconnectRequest(m) => {
                write!(f, "{}>{} qpn {}", m.local_id(), m.remote_id(), m.remote_qpn())
            }
            Self::DisconnectReply(m) => write!(f, "{}>{}", m.local_id(), m.remote_id()),
            Self::SidrRequest(m) => {
                write!(f, "{} service {}", m.request_id(), m.service_id())?;
                write_addresses(f, m.service_id(), &m.private_data())
            }
            Self::SidrReply(m) => {
                write!(f, "{} {} qpn {} qkey {}", m.request_id(), m.status(), m.qpn(), m.qkey())
            }
        }
    }
}

fn write_addresses(f: &mut fmt::Formatter<'_>, id: crate::ServiceId, data: &[u8]) -> fmt::Result {
    match (PortSpace::split(id), IpHeader::parse(data)) {
        (Some((_, port)), Ok((header, _))) => {
            let destination = std::net::SocketAddr::new(header.destination(), port);
            write!(f, " {} > {destination}", header.source())
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cm::RejectReason;
    use crate::mad::{Record, Timeout};
    use crate::{QKey, Qpn, ServiceId};

    /// The offsets are those of Linux's `ibta_vol1_c12.h`.
    #[test]
    fn messages_that_no_capture_shows_have_the_layout_of_linux() {
        let receipt = Receipt::new().with_subject(Subject::REPLY);
        assert_eq!(receipt.with_service_timeout(Timeout::new(24)).bytes()[8..10], [0x40, 0xc0]);

        let reject = Reject::new().with_subject(Subject::OTHER).with_info_length(8);
        let reject = reject.with_reason(RejectReason::CONSUMER).with_private_data([1; 148]);
        assert_eq!(reject.bytes()[8..12], [0x80, 0x10, 0, 28]);
        assert_eq!(reject.bytes()[83..85], [0, 1]);

        let request = SidrRequest::new().with_service_id(ServiceId(5)).with_private_data([1; 216]);
        assert_eq!(request.bytes()[14..17], [0, 5, 1]);

        let reply = SidrReply::new().with_status(SidrStatus::REJECTED).with_qpn(Qpn::new(3));
        let reply = reply.with_service_id(ServiceId(4)).with_qkey(QKey(5));
        let bytes = reply.with_private_data([1; 136]).emit();
        assert_eq!([4, 10, 19, 23, 95, 96].map(|at| bytes[at]), [2, 3, 4, 5, 0, 1]);
    }

    #[test]
    fn only_the_send_method_of_version_2_is_a_message() {
        let mad = Message::from(Request::new()).to_mad(1);
        assert!(Message::parse(&mad).is_ok());
        for bad in
            [mad.with_method(Method::GET), mad.with_class_version(1), mad.with_attribute_id(9)]
        {
            assert!(Message::parse(&bad).is_err());
        }
    }
}
