//! Subscriptions, and the reports that they bring.

use std::collections::{BTreeMap, BTreeSet};

use ferrib_wire::internal::{InformInfo, InformInfoRecord};
use ferrib_wire::mad::{Attribute, Class, Mad, Method, Notice, Status, Timeout, Trap};
use ferrib_wire::{Gid, Lid, Qpn};

use super::{Answer, matching, single};
use crate::engine::Destination;
use crate::internal::Context;
use crate::sm::subnet::{Endpoint, Subject, Subnet};
use crate::{Address, Retry};

const LIMIT: usize = 4096;
const LIMIT_FOR_A_PORT: usize = 256;
/// Reports that wait for an answer. They must leave the port's requests room for SMPs.
const MAX_REPORTS: usize = 4096;
const MAX_REPORTS_TO_A_PORT: usize = 512;

struct Subscription {
    subscriber: Gid,
    address: Address,
    info: InformInfo,
}

impl Subscription {
    fn wants(&self, notice: &Notice) -> bool {
        let info = &self.info;
        let lids = info.first_lid()..=info.last_lid().max(info.first_lid());
        let subject = match info.gid() == Gid::default() {
            true => info.first_lid() == Lid::PERMISSIVE || lids.contains(&notice.issuer_lid()),
            false => [notice.issuer_gid(), notice.gid()].contains(&info.gid()),
        };
        subject
            && (info.generic() != 0) == notice.generic()
            && [Trap::ANY, notice.trap()].contains(&info.trap())
            && [u16::MAX, notice.severity().into()].contains(&info.severity())
            && [0xff_ffff, notice.producer()].contains(&info.producer())
    }
}

#[derive(Default)]
pub(super) struct Subscriptions {
    all: Vec<Subscription>,
    /// Whom each unanswered report went to, and how many each has.
    reports: BTreeMap<u64, Gid>,
    unanswered: BTreeMap<Gid, usize>,
}

impl Subscriptions {
    pub fn set(&mut self, requester: &Endpoint, address: &Address, request: &Mad) -> Answer {
        let asked: InformInfo = request.attribute();
        let info =
            asked.with_subscribe(1).with_qpn(Qpn::new(0)).with_response_time(Timeout::new(0));
        let before = self.all.len();
        self.all.retain(|old| (old.subscriber, old.info) != (requester.gid(), info));
        let own = self.all.iter().filter(|old| old.subscriber == requester.gid()).count();
        match asked.subscribe() {
            0 if self.all.len() == before => return Err(Status::REQUEST_INVALID),
            0 => {}
            _ if self.all.len() >= LIMIT || own >= LIMIT_FOR_A_PORT => {
                return Err(Status::NO_RESOURCES);
            }
            _ => {
                self.all.push(Subscription { subscriber: requester.gid(), address: *address, info })
            }
        }
        Ok(single(request, &asked))
    }

    /// The asker's own subscriptions, if that is what `request` is about.
    pub fn find(&self, requester: &Endpoint, request: &Mad) -> Option<Answer> {
        let own = self.all.iter().filter(|subscription| subscription.subscriber == requester.gid());
        let record = InformInfoRecord::new().with_subscriber(requester.gid());
        let records = own.zip(0..).map(|(own, n)| record.with_index(n).with_info(own.info));
        (request.attribute_id() == InformInfoRecord::ID).then(|| matching(request, records))
    }

    pub fn report(
        &mut self,
        cx: &mut Context<'_>,
        subnet: &Subnet,
        mut notice: Notice,
        subject: &Subject,
    ) {
        if notice.generic() && notice.trap() == Trap::GID_OUT_OF_SERVICE {
            self.all.retain(|subscription| subscription.subscriber != notice.gid());
        }
        if notice.issuer_lid() == Lid(0) {
            notice.set_issuer_lid(cx.port().lid);
        }
        notice.set_issuer_gid(
            subnet.by_lid(notice.issuer_lid()).map(Endpoint::gid).unwrap_or_default(),
        );
        let report = Mad::request::<Notice>(Class::SA, Method::REPORT).with_attribute(&notice);
        let permitted = subnet.endpoints.values().filter(|port| subject.is_visible_to(port));
        let permitted: BTreeSet<Gid> = permitted.map(Endpoint::gid).collect();
        let mut told = Vec::new();
        for &Subscription { subscriber, address, .. } in
            self.all.iter().filter(|it| permitted.contains(&it.subscriber) && it.wants(&notice))
        {
            let unanswered = self.unanswered.get(&subscriber).copied().unwrap_or(0);
            let has_room = self.reports.len() < MAX_REPORTS && unanswered < MAX_REPORTS_TO_A_PORT;
            if has_room && !told.contains(&address) {
                told.push(address);
                let id = cx.request(Destination::Port(address), report, Retry::default());
                self.reports.insert(id, subscriber);
                self.unanswered.insert(subscriber, unanswered + 1);
            }
        }
    }

    pub fn reported(&mut self, id: u64) {
        if let Some(subscriber) = self.reports.remove(&id)
            && let Some(count @ 2..) = self.unanswered.remove(&subscriber)
        {
            self.unanswered.insert(subscriber, count - 1);
        }
    }
}
