//! The subnet administrator: answers queries about the subnet, and keeps what ports register.

mod groups;
mod paths;
mod reports;
mod selection;
mod services;
mod topology;

use std::time::Instant;

use ferrib_wire::Lid;
use ferrib_wire::internal::{ComponentMask, InformInfo, SmInfo, rmpp};
use ferrib_wire::mad::sa::{McMemberRecord, PathRecord, Query, ServiceRecord};
use ferrib_wire::mad::{Attribute, Class, ClassPortInfo, Mad, Method, Status};
pub(super) use groups::Groups;
use reports::Subscriptions;
pub(super) use services::Services;

use super::subnet::{SUBNET_TIMEOUT, Subnet};
use crate::internal::Context;
use crate::{Message, Received};

/// Optional records, UD multicast, and matching on single port capabilities.
const CAPABILITIES: u16 = 1 << 8 | 1 << 9 | 1 << 13;
/// Send-only full membership of groups.
const CAPABILITIES2: u32 = 1 << 12;

const SERVICE: u16 = <ServiceRecord as Attribute>::ID;

type Answer = Result<Message, Status>;

#[derive(Default)]
pub(super) struct Admin {
    subscriptions: Subscriptions,
}

impl Admin {
    /// The answer to `request`; none to a port that is not part of the subnet.
    pub fn answer(
        &mut self,
        now: Instant,
        subnet: &mut Subnet,
        request: &Received,
        sm: (Lid, SmInfo),
    ) -> Option<Message> {
        let requester = subnet.by_lid(request.source().lid())?.clone();
        let mad = &request.mad().with_sm_key(0).with_rmpp(rmpp::Header::new());
        let Subnet { groups, services, notices, reroute, .. } = subnet;
        services.expire(now);
        let answer = match (mad.method(), mad.attribute_id()) {
            _ if mad.class_version() != Class::SA.version() => Err(Status::BAD_VERSION),
            (Method::GET, ClassPortInfo::ID) => Ok(single(mad, &class_port_info())),
            (Method::SET, InformInfo::ID) => {
                self.subscriptions.set(&requester, request.source(), mad)
            }
            (Method::SET, SERVICE) => services.set(now, &requester, mad),
            (Method::DELETE, SERVICE) => services.delete(&requester, mad),
            (Method::SET | Method::DELETE, McMemberRecord::ID) => {
                *reroute = true;
                groups.change(&requester, mad, notices)
            }
            (Method::GET | Method::GET_TABLE, attribute) => match attribute {
                SERVICE => services.find(now, &requester, mad),
                McMemberRecord::ID => groups.find(&requester, mad),
                PathRecord::ID => paths::find(subnet, &requester, mad),
                _ => self
                    .subscriptions
                    .find(&requester, mad)
                    .unwrap_or_else(|| topology::find(subnet, &requester, mad, sm)),
            },
            _ => Err(Status::UNSUPPORTED),
        };
        Some(answer.unwrap_or_else(|status| mad.response(status).with_attribute_offset(0).into()))
    }

    /// Tells subscribers what has happened.
    pub fn report(&mut self, cx: &mut Context<'_>, subnet: &mut Subnet) {
        for (notice, subject) in std::mem::take(&mut subnet.notices) {
            self.subscriptions.report(cx, subnet, notice, &subject);
        }
    }

    /// Learns that the request `id` has ended, which may have been a report.
    pub fn reported(&mut self, id: u64) {
        self.subscriptions.reported(id);
    }
}

fn class_port_info() -> ClassPortInfo {
    let info = ClassPortInfo::new().with_base_version(1).with_class_version(Class::SA.version());
    let info = info.with_capabilities(CAPABILITIES).with_capabilities2(CAPABILITIES2);
    info.with_response_time(SUBNET_TIMEOUT)
}

fn header<R: Attribute>(request: &Mad) -> Mad {
    request.response(Status::OK).with_attribute_offset(R::SIZE.div_ceil(8) as u16)
}

fn single<R: Attribute>(request: &Mad, record: &R) -> Message {
    header::<R>(request).with_attribute(record).into()
}

/// Answers a Get with the only one of `records`, and a GetTable with them all.
fn found<R: Attribute>(request: &Mad, records: impl IntoIterator<Item = R>) -> Answer {
    let mut records = records.into_iter();
    if request.method() == Method::GET {
        let record = records.next().ok_or(Status::NO_RECORDS)?;
        let only = records.next().is_none();
        return if only { Ok(single(request, &record)) } else { Err(Status::TOO_MANY_RECORDS) };
    }
    let mut data = Vec::new();
    for record in records {
        data.extend_from_slice(record.bytes());
        data.resize(data.len().next_multiple_of(8), 0);
    }
    Ok(Message::long(header::<R>(request), data))
}

/// [`found`] for those of `records` that equal the request's in the fields that it masks.
fn matching<R: Attribute>(request: &Mad, records: impl IntoIterator<Item = R>) -> Answer {
    found(request, records.into_iter().filter(Query::from_mad(request).matcher()))
}
