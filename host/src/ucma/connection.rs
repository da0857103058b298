//! What a program does with a connection or a look-up.

use ferrib_cm::internal::Offer;
use ferrib_cm::{Options, RejectReason, UDP_QKEY};
use ferrib_verbs::Access;
use ferrib_wire::internal::cm::{SidrReply, SidrStatus, Transport, padded};
use ferrib_wire::mad::Timeout;
use ferrib_wire::{QKey, Qpn};
use rustix::io::Errno;

use super::abi::{Accept, ConnParam, QpAttributes, Reject, qp_type};
use super::address::Address;
use super::ids::{Id, Ids, State};
use crate::Result;
use crate::uverbs::abi::{AhAttributes, event, qp_mask};

impl ConnParam {
    fn data(&self) -> &[u8] {
        &self.private_data[..self.private_data_len.into()]
    }
}

impl Id {
    fn offer(&self, param: &ConnParam) -> Result<Offer> {
        let transport = match self.qp_type {
            qp_type::RC => Transport::RC,
            qp_type::UC => Transport::UC,
            _ => return Err(Errno::INVAL),
        };
        let mut options = Options::default()
            .responder_resources(param.responder_resources)
            .initiator_depth(param.initiator_depth)
            .retry_count(param.retry_count)
            .rnr_retry_count(param.rnr_retry_count);
        if let Some(exponent @ 1..32) = self.ack_timeout {
            options = options.ack_timeout(Timeout::new(exponent).duration());
        }
        Ok(Offer { qpn: Qpn::new(param.qp_num), transport, srq: param.srq != 0, options })
    }

    /// Only an ID with InfiniBand's own addresses can choose its Q_Key.
    fn choose_qkey(&mut self, param: &ConnParam) {
        if matches!(self.source, Address::Ib(_)) && param.qkey != 0 {
            self.qkey.get_or_insert(QKey::new(param.qkey));
        }
    }
}

impl Ids {
    pub fn connect(&mut self, handle: u32, param: &ConnParam) -> Result<()> {
        let id = &self[handle];
        id.expect(State::RouteResolved)?;
        let (conn, route) =
            id.conn.zip(id.route).filter(|_| param.valid != 0).ok_or(Errno::INVAL)?;
        let offer = (id.qp_type != qp_type::UD).then(|| id.offer(param)).transpose()?;
        self.cm.connect(conn, route, offer, param.data()).or(Err(Errno::INVAL))?;
        self[handle].state = State::Connecting;
        Ok(())
    }

    /// Accepts a request, or with no parameters confirms a reply. A failure refuses the peer.
    pub fn accept(&mut self, handle: u32, Accept { uid, param, .. }: &Accept) -> Result<()> {
        let id = &mut self[handle];
        let has_param = param.valid != 0;
        let outcome = match id.state {
            State::Requested if id.qp_type == qp_type::UD => self.accept_lookup(handle, param),
            State::Requested if has_param => self.accept_request(handle, param),
            State::Replied if !has_param => self.confirm(handle),
            State::Requested | State::Replied => Err(Errno::INVAL),
            _ => return Err(Errno::INVAL),
        };
        match outcome {
            Ok(()) if has_param => self[handle].uid = *uid,
            Ok(()) => {}
            Err(_) => _ = self.refuse(handle, RejectReason::CONSUMER, &[]),
        }
        outcome
    }

    fn accept_request(&mut self, handle: u32, param: &ConnParam) -> Result<()> {
        let id = &self[handle];
        let qp_params =
            self.cm.accept(id.conn.ok_or(Errno::INVAL)?, id.offer(param)?, param.data());
        self[handle].qp_params = Some(qp_params.or(Err(Errno::INVAL))?);
        self[handle].state = State::Accepted;
        Ok(())
    }

    fn accept_lookup(&mut self, handle: u32, param: &ConnParam) -> Result<()> {
        let id = &mut self[handle];
        id.choose_qkey(param);
        let reply = SidrReply::new()
            .with_qpn(Qpn::new(param.qp_num))
            .with_qkey(*id.qkey.get_or_insert(UDP_QKEY))
            .with_private_data(padded(param.data()).ok_or(Errno::INVAL)?);
        self.answer_lookup(handle, reply);
        Ok(())
    }

    /// Sends `reply`, if the ID stands for a look-up that has had none.
    pub fn answer_lookup(&mut self, handle: u32, reply: SidrReply) {
        if let Some(lookup) = self[handle].lookup.take() {
            self.lookups.remove(&lookup.identity());
            self.cm.answer(*lookup, reply);
            self[handle].state = State::Ended;
        }
    }

    fn confirm(&mut self, handle: u32) -> Result<()> {
        self.cm.confirm(self[handle].conn.ok_or(Errno::INVAL)?);
        self[handle].state = State::Established;
        Ok(())
    }

    pub fn reject(&mut self, handle: u32, request: &Reject) -> Result<()> {
        let reason = match RejectReason::new(request.reason.into()) {
            _ if request.reason == 0 => RejectReason::CONSUMER,
            reason @ (RejectReason::CONSUMER | RejectReason::UNSUPPORTED_VENDOR_OPTION) => reason,
            _ => return Err(Errno::INVAL),
        };
        self.refuse(handle, reason, &request.private_data[..request.private_data_len.into()])
    }

    fn refuse(&mut self, handle: u32, reason: RejectReason, data: &[u8]) -> Result<()> {
        let Id { state, conn, .. } = self[handle];
        match (state, conn) {
            (State::Requested, None) => {
                let reply = SidrReply::new().with_status(SidrStatus::REJECTED);
                self.answer_lookup(
                    handle,
                    reply.with_private_data(padded(data).ok_or(Errno::INVAL)?),
                );
            }
            (State::Requested | State::Replied, Some(conn)) => {
                self.cm.reject(conn, reason, data).or(Err(Errno::INVAL))?;
            }
            (State::Connecting | State::Accepted, Some(conn)) => self.cm.close(conn),
            _ => return Err(Errno::INVAL),
        }
        self[handle].state = State::Ended;
        Ok(())
    }

    /// As on Linux, this leaves alone a connection that is not established.
    pub fn disconnect(&mut self, handle: u32) -> Result<()> {
        let id = &mut self[handle];
        if !id.has_peer() {
            return Err(Errno::INVAL);
        }
        if let (State::Established, Some(conn)) = (id.state, id.conn) {
            id.state = State::Disconnecting;
            self.cm.close(conn);
        }
        Ok(())
    }

    /// The program has seen an event of its QP.
    pub fn notify(&mut self, handle: u32, qp_event: u32) -> Result<()> {
        match (qp_event, self[handle].state, self[handle].conn) {
            (event::COMM_EST, State::Accepted, Some(conn)) => self.cm.establish(conn),
            (event::COMM_EST, State::Established, _) => return Err(Errno::ISCONN),
            _ => return Err(Errno::INVAL),
        }
        Ok(())
    }

    /// What takes the ID's QP to `qp_state`.
    pub fn qp_attributes(&mut self, handle: u32, qp_state: u32) -> Result<QpAttributes> {
        const INIT: u32 = 1;
        const RTR: u32 = 2;
        const RTS: u32 = 3;
        const ERROR: u32 = 6;
        use qp_mask::*;

        let port_num = self.port.number();
        let id = &self[handle];
        id.expect_device()?;
        let pkey_index = match id.route {
            Some(route) => route.pkey_index,
            None => self.port.find_pkey(id.pkey()).or(Err(Errno::NOENT))?.0,
        };
        let id = &mut self[handle];
        let mut to = QpAttributes { qp_state, pkey_index, port_num, ..QpAttributes::default() };
        let is_reliable = id.qp_type == qp_type::RC;
        let is_over = matches!(id.state, State::Disconnecting | State::Disconnected | State::Ended);
        match (qp_state, id.route.zip(id.qp_params)) {
            _ if qp_state > ERROR => return Err(Errno::INVAL),
            _ if id.qp_type == qp_type::UD => {
                to.mask = STATE | PKEY_INDEX | PORT | QKEY;
                to.qkey = id.qkey.get_or_insert(UDP_QKEY).get();
            }
            _ if !id.has_peer() => to.mask = STATE | PKEY_INDEX | PORT | ACCESS_FLAGS,
            _ if is_over => return Err(Errno::INVAL),
            (INIT, known) => {
                to.mask = STATE | PKEY_INDEX | PORT | ACCESS_FLAGS;
                let mut access = Access::REMOTE_WRITE;
                if known.is_none_or(|(_, qp)| qp.responder_resources != 0) {
                    access |= Access::REMOTE_READ | Access::REMOTE_ATOMIC;
                }
                to.qp_access_flags = access.bits();
            }
            (RTR, Some((route, qp))) => {
                to.mask = STATE | AV | PATH_MTU | DEST_QPN | RQ_PSN;
                to.mask |= if is_reliable { MAX_DEST_RD_ATOMIC | MIN_RNR_TIMER } else { 0 };
                to.address = AhAttributes::of(&route.address, port_num);
                to.path_mtu = route.mtu.code().into();
                to.dest_qp_num = qp.remote_qpn.get();
                to.rq_psn = qp.receive_psn.get();
                to.max_dest_rd_atomic = qp.responder_resources;
            }
            (RTS, Some((_, qp))) => {
                to.mask = STATE | SQ_PSN;
                to.mask |= if is_reliable {
                    RETRY_CNT | RNR_RETRY | MAX_QP_RD_ATOMIC | TIMEOUT
                } else {
                    0
                };
                to.sq_psn = qp.send_psn.get();
                to.retry_cnt = qp.retry_count;
                to.rnr_retry = qp.rnr_retry_count;
                to.max_rd_atomic = qp.initiator_depth;
                to.timeout = id.ack_timeout.unwrap_or(qp.ack_timeout.get());
            }
            _ => return Err(Errno::INVAL),
        }
        Ok(to)
    }
}
