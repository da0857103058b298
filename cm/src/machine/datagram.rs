//! Service ID resolution (SIDR): finding the datagram QP that offers a service.
//!
//! A service's answer is fixed or is its listener's business, so nothing is kept for a request.

use std::time::Instant;

use ferrib_wire::internal::cm::{CommId, SidrReply, SidrRequest, SidrStatus};

use super::{Admission, Conn, End, HasAddress, Machine, Origin, Output, Service, State};
use crate::Options;

#[derive(Debug)]
pub(super) struct Advertised {
    admission: Admission,
    reply: Box<SidrReply>,
}

impl<A: Clone> Machine<A> {
    /// Answers look-ups of the service that `reply` names.
    pub fn advertise(&mut self, admission: Admission, reply: SidrReply) {
        let service = Service::Datagram(Advertised { admission, reply: Box::new(reply) });
        self.services.insert(reply.service_id(), service);
    }

    /// Starts a look-up, whose request ID comes from [`Self::allocate`].
    pub fn locate(&mut self, now: Instant, address: A, request: SidrRequest, options: &Options) {
        let conn = self.outgoing(State::SidrReqSent, address, options);
        self.table.insert(request.request_id(), conn);
        self.send_until_answered(now, request.request_id(), request);
    }

    pub(super) fn on_sidr_req(
        &mut self,
        origin: Origin<A>,
        request: &SidrRequest,
        has_address: HasAddress<'_>,
    ) {
        let data = request.private_data();
        let mut reply = match self.services.get(&request.service_id()) {
            Some(Service::Datagram(it)) if it.admission.admits(&data, has_address) => *it.reply,
            Some(Service::Listener(it)) if matches!(it.admission, Admission::AlsoLookups) => {
                return self.outputs.push_back(Output::Lookup(origin, *request));
            }
            _ => SidrReply::new().with_status(SidrStatus::UNSUPPORTED),
        };
        reply.set_request_id(request.request_id()).set_service_id(request.service_id());
        self.answer(origin, reply);
    }

    pub(super) fn on_sidr_rep(&mut self, reply: &SidrReply) {
        let id: CommId = reply.request_id();
        if let Some(Conn { state: State::SidrReqSent, .. }) = self.table.get(id) {
            self.forget(id, End::Located(Box::new(*reply)));
        }
    }
}
