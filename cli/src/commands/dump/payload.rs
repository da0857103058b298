//! What a packet carries. CM's messages show what each connection is for.

use std::collections::HashMap;

use ferrib::srp::internal::iu::{
    Data, InitiatorIu, LoginAccept, LoginFormat, LoginRequest, TargetIu,
};
use ferrib::srp::internal::parse_reject_reason;
use ferrib::wire::Qpn;
use ferrib::wire::internal::cm::{self, CommId, IpHeader, Message, PortSpace};
use ferrib::wire::mad::Mad;
use ferrib::wire::packet::{Packet, Transport};

use super::report::Report;
use super::{ip, iser, mad, nvme, rpc};

/// Beyond this many queue pairs or requests, the earlier ones are forgotten.
const MAX_REMEMBERED: usize = 1 << 16;
/// Longer than any command with its immediate data.
const MAX_IU: usize = 1 << 16;

/// What a connected queue pair receives.
#[derive(Clone, Copy)]
enum Role {
    SrpTarget { immediate_offset: Option<usize> },
    SrpInitiator,
    NvmeController { queue: u16 },
    NvmeHost,
    Iser,
    Rpc,
    Other,
}

#[derive(Default)]
pub struct Payloads {
    /// By a port's address and its queue pair.
    roles: HashMap<(String, Qpn), Role>,
    /// The role that whoever accepts a request will have, by the requester's address and ID.
    requests: HashMap<(String, CommId), Role>,
}

impl Payloads {
    pub fn decode(&mut self, packet: &Packet<'_>, from: &str, to: &str, report: &mut Report) {
        let opcode = packet.bth.opcode();
        let qpn = packet.bth.dest_qp();
        let payload = packet.payload;
        let Some(send) = opcode.operation().filter(|it| it.is_send() && it.starts_message()) else {
            return;
        };
        let is_datagram = opcode.transport() == Some(Transport::Ud);
        if is_datagram && [Qpn::SMI, Qpn::GSI].contains(&qpn) {
            match Mad::parse(payload) {
                Ok(mad) => self.decode_mad(&mad, from, to, report),
                Err(error) => _ = report.problem(error),
            }
            return;
        }
        let role = if is_datagram {
            Some(Role::Other)
        } else {
            self.roles.get(&(to.into(), qpn)).copied()
        };
        let mut message = payload.to_vec();
        if !send.ends_message() {
            // The rest is data, and comes in later packets.
            message.resize(MAX_IU, 0);
        }
        if let Some((protocol, summary)) = describe(role, &message) {
            report.content(protocol, summary);
        } else if let Some(summary) = ip::describe_ipoib(payload) {
            report.content("IPoIB", summary);
        }
    }

    fn decode_mad(&mut self, mad: &Mad, from: &str, to: &str, report: &mut Report) {
        report.field("mad_class", mad.class().get()).field("mad_method", mad.method().get());
        report.field("mad_attribute", mad.attribute_id()).field("mad_status", mad.status().get());
        report.field("mad_version", mad.class_version());
        report.field("mad_tid", format!("{:#018x}", mad.transaction_id()));
        match Message::parse(mad) {
            Ok(message) => match self.follow(&message, from, to) {
                Some(login) => report.content("CM", format_args!("{message} | SRP {login}")),
                None => report.content("CM", message),
            },
            Err(_) => {
                let (protocol, summary) = mad::describe(mad);
                report.content(protocol, summary)
            }
        };
    }

    /// Learns from a CM message, and describes the SRP login in it, if there is one.
    fn follow(&mut self, message: &Message, from: &str, to: &str) -> Option<String> {
        if self.roles.len().max(self.requests.len()) >= MAX_REMEMBERED {
            *self = Self::default();
        }
        let requested = |id| self.requests.get(&(to.to_owned(), id)).copied();
        match message {
            Message::Request(request) => {
                let login = srp_login(request);
                let (own, theirs) = login.map_or(roles_by_port(request), |login| {
                    let immediate_offset = login.immediate_offset.map(usize::from);
                    (Role::SrpInitiator, Role::SrpTarget { immediate_offset })
                });
                self.roles.insert((from.to_owned(), request.qpn()), own);
                self.requests.insert((from.to_owned(), request.local_id()), theirs);
                login.map(|login| login.to_string())
            }
            Message::Reply(reply) => {
                let role = requested(reply.remote_id())?;
                self.roles.insert((from.to_owned(), reply.qpn()), role);
                let Role::SrpTarget { .. } = role else { return None };
                Some(LoginAccept::parse(&reply.private_data()).ok()?.to_string())
            }
            Message::Reject(reject)
                if reject.reason() == ferrib::wire::cm::RejectReason::CONSUMER =>
            {
                let Role::SrpTarget { .. } = requested(reject.remote_id())? else { return None };
                Some(format!("LOGIN_REJ {}", parse_reject_reason(&reject.private_data())?))
            }
            _ => None,
        }
    }
}

/// SRP has no service ID of its own, so a login is known by making sense.
fn srp_login(request: &cm::Request) -> Option<LoginRequest> {
    let data = request.private_data();
    let login = match PortSpace::split(request.service_id()) {
        Some(_) => LoginRequest::parse(IpHeader::parse(&data).ok()?.1, LoginFormat::RdmaCm),
        None => LoginRequest::parse(&data, LoginFormat::IbCm),
    };
    login
        .ok()
        .filter(|it| it.target != [0; 16] && (48..=MAX_IU).contains(&(it.max_iu_len as usize)))
}

/// Those of the requester and of the listener, for the protocols that have ports.
fn roles_by_port(request: &cm::Request) -> (Role, Role) {
    let data = request.private_data();
    let (Some((_, port)), Ok((_, data))) =
        (PortSpace::split(request.service_id()), IpHeader::parse(&data))
    else {
        return (Role::Other, Role::Other);
    };
    match (port, nvme::queue(data)) {
        _ if port == rpc::PORT || data.starts_with(&rpc::MAGIC) => (Role::Rpc, Role::Rpc),
        (nvme::PORT, Some(queue)) => (Role::NvmeHost, Role::NvmeController { queue }),
        (iser::PORT, _) => (Role::Iser, Role::Iser),
        _ => (Role::Other, Role::Other),
    }
}

/// The protocol that a message belongs to, and a summary.
fn describe(role: Option<Role>, message: &[u8]) -> Option<(&'static str, String)> {
    let srp = |iu: Result<String, _>| ("SRP", iu.unwrap_or_else(|error| format!("[{error}]")));
    let or_malformed = |summary: Option<String>| summary.unwrap_or_else(|| "[malformed]".into());
    Some(match role {
        None => ("SRP", guess_srp(message)?),
        Some(Role::Other) => return None,
        Some(Role::SrpInitiator) => srp(TargetIu::parse(message).map(|iu| iu.to_string())),
        Some(Role::SrpTarget { immediate_offset }) => {
            srp(InitiatorIu::parse(message, immediate_offset).map(|iu| iu.to_string()))
        }
        Some(Role::NvmeController { queue }) => {
            ("NVMe", or_malformed(nvme::describe_command(queue, message)))
        }
        Some(Role::NvmeHost) => ("NVMe", or_malformed(nvme::describe_response(message))),
        Some(Role::Iser) => ("iSER", or_malformed(iser::describe(message))),
        Some(Role::Rpc) => ("RPC", rpc::describe(message)),
    })
}

/// With no login to go by, only what other data are unlikely to resemble counts as SRP.
fn guess_srp(message: &[u8]) -> Option<String> {
    if message.get(2..4)? != [0, 0] {
        return None;
    }
    match (
        InitiatorIu::parse(
            message,
            Some(ferrib::srp::internal::iu::CommandIu::USUAL_IMMEDIATE_OFFSET),
        ),
        TargetIu::parse(message),
    ) {
        (Ok(iu @ InitiatorIu::Command(command)), _) if command.data != Data::None => {
            Some(iu.to_string())
        }
        (_, Ok(iu @ TargetIu::Response(response))) if response.credits > 0 => Some(iu.to_string()),
        _ => None,
    }
}
