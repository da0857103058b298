//! Subscriptions, and the reports that they bring.

use ferrib_wire::mad::sa::InformInfoRecord;
use ferrib_wire::mad::{Attribute, Class, InformInfo, Mad, Method, Notice, Status, Timeout, Trap};
use ferrib_wire::{Gid, Lid, Qpn};

use super::{Answer, matching, single};
use crate::engine::Destination;
use crate::sm::subnet::{Endpoint, Subnet};
use crate::{Address, Context, Retry};

const LIMIT: usize = 4096;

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
pub(super) struct Subscriptions(Vec<Subscription>);

impl Subscriptions {
    pub fn set(&mut self, asker: &Endpoint, address: &Address, request: &Mad) -> Answer {
        let asked: InformInfo = request.attribute();
        let info =
            asked.with_subscribe(1).with_qpn(Qpn::new(0)).with_response_time(Timeout::new(0));
        let before = self.0.len();
        self.0.retain(|old| (old.subscriber, old.info) != (asker.gid(), info));
        match asked.subscribe() {
            0 if self.0.len() == before => return Err(Status::REQUEST_INVALID),
            0 => {}
            _ if self.0.len() >= LIMIT => return Err(Status::NO_RESOURCES),
            _ => self.0.push(Subscription { subscriber: asker.gid(), address: *address, info }),
        }
        Ok(single(request, &asked))
    }

    /// The asker's own subscriptions, if that is what `request` is about.
    pub fn find(&self, asker: &Endpoint, request: &Mad) -> Option<Answer> {
        let own = self.0.iter().filter(|subscription| subscription.subscriber == asker.gid());
        let record = InformInfoRecord::new().with_subscriber(asker.gid());
        let records = own.zip(0..).map(|(own, n)| record.with_index(n).with_info(own.info));
        (request.attribute_id() == InformInfoRecord::ID).then(|| matching(request, records))
    }

    pub fn report(&mut self, cx: &mut Context<'_>, subnet: &Subnet, mut notice: Notice) {
        if notice.trap() == Trap::GID_OUT_OF_SERVICE {
            self.0.retain(|subscription| subscription.subscriber != notice.gid());
        }
        if notice.issuer_lid() == Lid(0) {
            notice.set_issuer_lid(cx.port().lid);
        }
        notice.set_issuer_gid(
            subnet.by_lid(notice.issuer_lid()).map(Endpoint::gid).unwrap_or_default(),
        );
        let report = Mad::request::<Notice>(Class::SA, Method::REPORT).with_attribute(&notice);
        let mut told = Vec::new();
        for subscription in self.0.iter().filter(|subscription| subscription.wants(&notice)) {
            if !told.contains(&subscription.address) {
                told.push(subscription.address);
                cx.request(Destination::Port(subscription.address), report, Retry::default());
            }
        }
    }
}
