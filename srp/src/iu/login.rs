//! The login, which travels in the private data of the connection manager's messages.

use std::fmt;

use zerocopy::IntoBytes;
use zerocopy::big_endian::{U16, U32, U64};

use super::{Header, Malformed, opcode, split};
use crate::InitiatorId;
use crate::scsi::wire_structs;

wire_structs! {
    struct IbRequest {
        header: Header,
        max_iu_len: U32,
        reserved: U32,
        formats: U16,
        flags: u8,
        reserved_2: u8,
        immediate_offset: U16,
        reserved_3: U16,
        initiator: [u8; 16],
        target: [u8; 16],
    }

    /// Packed more tightly, since the IP header takes 36 bytes of the private data.
    struct RdmaRequest {
        tag: U64,
        formats: U16,
        flags: u8,
        opcode: u8,
        max_iu_len: U32,
        initiator: [u8; 16],
        target: [u8; 16],
        immediate_offset: U16,
        reserved: [u8; 6],
    }

    struct Accept {
        header: Header,
        max_initiator_iu_len: U32,
        max_target_iu_len: U32,
        formats: U16,
        flags: u8,
        reserved: [u8; 25],
    }

    struct Reject {
        header: Header,
        reserved: U64,
        formats: U16,
        reserved_2: [u8; 6],
    }
}

const DIRECT_AND_INDIRECT: U16 = U16::new(0x0006);
const MULTICHANNEL_ACTION: u8 = 0x03;
const ADD_CHANNEL: u8 = 0x01;
const IMMEDIATE: u8 = 0x80;

/// Which connection manager carries a login.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LoginFormat {
    IbCm,
    RdmaCm,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LoginRequest {
    pub tag: u64,
    pub initiator: InitiatorId,
    pub target: [u8; 16],
    /// The longest IU that the initiator means to send.
    pub max_iu_len: u32,
    /// Whether the initiator's other channels stay open.
    pub add_channel: bool,
    /// Where in a command the initiator would put immediate data.
    pub immediate_offset: Option<u16>,
}

impl LoginRequest {
    pub fn parse(bytes: &[u8], format: LoginFormat) -> Result<Self, Malformed> {
        let wire = match format {
            LoginFormat::RdmaCm => *split::<RdmaRequest>(bytes)?.0,
            LoginFormat::IbCm => {
                let IbRequest {
                    header,
                    max_iu_len,
                    formats,
                    flags,
                    immediate_offset,
                    initiator,
                    target,
                    ..
                } = *split(bytes)?.0;
                let Header { opcode, tag, .. } = header;
                RdmaRequest {
                    tag,
                    formats,
                    flags,
                    opcode,
                    max_iu_len,
                    initiator,
                    target,
                    immediate_offset,
                    reserved: [0; 6],
                }
            }
        };
        if wire.opcode != opcode::LOGIN_REQUEST {
            return Err(Malformed::Opcode(wire.opcode));
        }
        Ok(Self {
            tag: wire.tag.get(),
            initiator: InitiatorId::from_bytes(wire.initiator),
            target: wire.target,
            max_iu_len: wire.max_iu_len.get(),
            add_channel: wire.flags & MULTICHANNEL_ACTION == ADD_CHANNEL,
            immediate_offset: (wire.flags & IMMEDIATE != 0).then(|| wire.immediate_offset.get()),
        })
    }

    pub fn emit(&self, format: LoginFormat) -> Vec<u8> {
        let flags = if self.add_channel { ADD_CHANNEL } else { 0 }
            | self.immediate_offset.map_or(0, |_| IMMEDIATE);
        let immediate_offset = self.immediate_offset.unwrap_or(0).into();
        let initiator = self.initiator.to_bytes();
        let target = self.target;
        let max_iu_len = self.max_iu_len.into();
        let formats = DIRECT_AND_INDIRECT;
        match format {
            LoginFormat::IbCm => {
                let header = Header::new(opcode::LOGIN_REQUEST, 0, self.tag);
                let wire = IbRequest {
                    header,
                    max_iu_len,
                    formats,
                    flags,
                    immediate_offset,
                    initiator,
                    target,
                    ..IbRequest::default()
                };
                wire.as_bytes().to_vec()
            }
            LoginFormat::RdmaCm => {
                let tag = self.tag.into();
                let opcode = opcode::LOGIN_REQUEST;
                let wire = RdmaRequest {
                    tag,
                    formats,
                    flags,
                    opcode,
                    max_iu_len,
                    initiator,
                    target,
                    immediate_offset,
                    reserved: [0; 6],
                };
                wire.as_bytes().to_vec()
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LoginAccept {
    pub tag: u64,
    pub credits: i32,
    pub max_initiator_iu_len: u32,
    pub max_target_iu_len: u32,
    /// What became of older channels: 0 there were none, 1 closed, 2 kept.
    pub older_channels: u8,
    pub immediate_data: bool,
}

impl LoginAccept {
    pub const OLDER_CLOSED: u8 = 1;
    pub const OLDER_KEPT: u8 = 2;

    pub fn parse(bytes: &[u8]) -> Result<Self, Malformed> {
        let (wire, _) = split::<Accept>(bytes)?;
        if wire.header.opcode != opcode::LOGIN_ACCEPT {
            return Err(Malformed::Opcode(wire.header.opcode));
        }
        Ok(Self {
            tag: wire.header.tag.get(),
            credits: wire.header.value.get().cast_signed(),
            max_initiator_iu_len: wire.max_initiator_iu_len.get(),
            max_target_iu_len: wire.max_target_iu_len.get(),
            older_channels: wire.flags & MULTICHANNEL_ACTION,
            immediate_data: wire.flags & IMMEDIATE != 0,
        })
    }

    pub fn emit(&self) -> Vec<u8> {
        let wire = Accept {
            header: Header::new(opcode::LOGIN_ACCEPT, self.credits.cast_unsigned(), self.tag),
            max_initiator_iu_len: self.max_initiator_iu_len.into(),
            max_target_iu_len: self.max_target_iu_len.into(),
            formats: DIRECT_AND_INDIRECT,
            flags: self.older_channels | if self.immediate_data { IMMEDIATE } else { 0 },
            reserved: [0; 25],
        };
        wire.as_bytes().to_vec()
    }
}

/// Why a target refused a login. It prints as its number and name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RejectReason(pub u32);

impl RejectReason {
    /// No reason given.
    pub const UNSPECIFIED: Self = Self(0x1_0000);
    /// The target lacks resources, or its port is disabled.
    pub const INSUFFICIENT_RESOURCES: Self = Self(0x1_0001);
    /// The initiator asked to send information units that are too long.
    pub const IU_TOO_LONG: Self = Self(0x1_0002);
    /// The target has another ID.
    pub const WRONG_TARGET: Self = Self(0x1_0003);
    /// The target lacks a descriptor format that the initiator needs.
    pub const UNSUPPORTED_FORMAT: Self = Self(0x1_0004);
    /// The target takes one channel from each initiator.
    pub const NO_MULTICHANNEL: Self = Self(0x1_0005);
    /// Too many channels or, from Linux and ferrib, an initiator that is not allowed.
    pub const CHANNEL_LIMIT: Self = Self(0x1_0006);

    /// Finds the reason in the private data of a consumer's REJ, if that is an SRP reject.
    pub(crate) fn parse(bytes: &[u8]) -> Option<Self> {
        let (wire, _) = split::<Reject>(bytes).ok()?;
        (wire.header.opcode == opcode::LOGIN_REJECT).then(|| Self(wire.header.value.get()))
    }

    pub(crate) fn emit(self, tag: u64) -> Vec<u8> {
        let header = Header::new(opcode::LOGIN_REJECT, self.0, tag);
        Reject { header, formats: DIRECT_AND_INDIRECT, ..Reject::default() }.as_bytes().to_vec()
    }

    /// What targets mean by it, and what to do.
    pub(crate) fn advice(self, initiator: InitiatorId) -> String {
        match self {
            Self::CHANNEL_LIMIT => format!(
                "Linux and ferrib targets answer so when the initiator has no ACL. Add {initiator} \
                 to the target's acls, or to its --allow. (Under a LIO target that is named by \
                 its port GUID, the ACL is called {}.)",
                initiator.guid_acl_name()
            ),
            Self::INSUFFICIENT_RESOURCES => format!(
                "The target is out of memory or channels, or its port is not enabled. Older Linux \
                 targets also answer so when they have no ACL for {initiator}."
            ),
            Self::IU_TOO_LONG => "The target takes only shorter requests. Add a lower \
                                  max_it_iu_size to the target string."
                .into(),
            Self::WRONG_TARGET => "The target has another ID. Check id_ext, ioc_guid and io_class \
                                   against `ferrib srp discover`."
                .into(),
            Self::UNSUPPORTED_FORMAT => {
                "The target lacks direct or indirect descriptors, and ferrib needs both.".into()
            }
            Self::NO_MULTICHANNEL => "The target takes one channel from each initiator. Use \
                                      ch_count=1, and give each command that runs at the same \
                                      time its own initiator_ext."
                .into(),
            _ => "The target gives no cause here. Look in its log.".into(),
        }
    }
}

impl fmt::Display for RejectReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match *self {
            Self::UNSPECIFIED => "unable to establish channel",
            Self::INSUFFICIENT_RESOURCES => "insufficient resources",
            Self::IU_TOO_LONG => "requested IU length too large",
            Self::WRONG_TARGET => "unable to associate channel",
            Self::UNSUPPORTED_FORMAT => "unsupported descriptor format",
            Self::NO_MULTICHANNEL => "multiple channels unsupported",
            Self::CHANNEL_LIMIT => "channel limit reached",
            _ => "unknown reason",
        };
        write!(f, "{:#010x}, \"{name}\"", self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_two_login_formats_put_their_fields_where_linux_does() {
        let request = LoginRequest {
            tag: 0,
            initiator: InitiatorId::from_bytes([0x11; 16]),
            target: [0x22; 16],
            max_iu_len: 0x2044,
            add_channel: true,
            immediate_offset: Some(68),
        };
        let ib = request.emit(LoginFormat::IbCm);
        assert_eq!(ib[16..33], [0, 0, 0x20, 0x44, 0, 0, 0, 0, 0, 6, 0x81, 0, 0, 68, 0, 0, 0x11]);
        assert_eq!((ib.len(), ib[48]), (64, 0x22));
        let rdma = request.emit(LoginFormat::RdmaCm);
        assert_eq!(rdma[8..17], [0, 6, 0x81, 0, 0, 0, 0x20, 0x44, 0x11]);
        assert_eq!((rdma.len(), rdma[32], rdma[49]), (56, 0x22, 68));
        assert_eq!(LoginRequest::parse(&ib, LoginFormat::IbCm), Ok(request));
        assert_eq!(LoginRequest::parse(&rdma, LoginFormat::RdmaCm), Ok(request));
    }

    #[test]
    fn zeroed_private_data_are_no_srp_reject() {
        assert_eq!(RejectReason::parse(&[0; 148]), None);
        let bytes = RejectReason::CHANNEL_LIMIT.emit(0);
        assert_eq!((bytes.len(), &bytes[..8]), (32, &[0xc2, 0, 0, 0, 0, 1, 0, 6][..]));
    }
}
