//! What the agent keeps beside each of the state machine's connections.

use std::net::SocketAddr;
use std::sync::Arc;

use ferrib_verbs::QpControl;
use ferrib_wire::internal::cm::{CommId, IpHeader, Reply, Request, SidrReply};

use super::external::{Notice, Observer};
use super::qp;
use super::resolution::{ConnectParams, Resolution};
use super::routing::Route;
use crate::Peer;
use crate::error::Cause;
use crate::machine::{Admission, QpParams};
use crate::progress::{Outcome, Progress};

/// One connection, from the first call or REQ to the end of its timewait.
pub(crate) struct ConnContext {
    pub progress: Arc<Progress>,
    /// On the side that connects, until a peer accepts.
    pub(super) resolution: Option<Box<Resolution>>,
    /// Until the listener hands it out.
    pub request: Option<Box<Request>>,
    pub route: Option<Route>,
    pub outcome: Outcome,
    /// Also keeps the QP's number from being used again.
    pub qp: Option<QpControl>,
    /// While the QP is connected.
    pub qp_params: Option<QpParams>,
    /// Hears of each step, if the QP is not ours to change.
    pub observer: Option<Observer>,
}

impl ConnContext {
    pub fn new(progress: Arc<Progress>) -> Self {
        Self {
            progress,
            resolution: None,
            request: None,
            route: None,
            outcome: Default::default(),
            qp: None,
            qp_params: None,
            observer: None,
        }
    }

    /// For the side that connects.
    pub fn connecting(progress: Arc<Progress>, params: ConnectParams) -> Self {
        Self { resolution: Some(Box::new(Resolution::new(params))), ..Self::new(progress) }
    }

    /// For the side that listens, and has admitted `request` as `admission` says.
    pub fn requested(request: Request, admission: Option<Admission>) -> Self {
        let data = request.private_data();
        let (address, data) = match (admission, IpHeader::parse(&data)) {
            (Some(Admission::Ip(_)), Ok((header, rest))) => (Some(header.source()), rest),
            _ => (None, &data[..]),
        };
        let gid = request.primary().local_gid();
        let guid = request.ca_guid();
        let peer = Peer { gid, guid, qpn: request.qpn(), pkey: request.pkey(), address };
        let mut conn = Self::new(Progress::new(format!("cannot accept the request of {peer}")));
        conn.outcome.peer = peer;
        conn.outcome.private_data = data.into();
        conn.request = Some(Box::new(request));
        conn
    }

    /// Notes the way to the peer, which the caller has named by `address` or by none.
    pub fn take_route(&mut self, route: Route, address: Option<SocketAddr>) {
        let path = route.path;
        self.outcome.peer =
            Peer { gid: path.dgid(), pkey: path.pkey(), address, ..Peer::default() };
        self.route = Some(route);
    }

    /// Notes what the peer has said in accepting.
    pub fn take_reply(&mut self, reply: &Reply) {
        self.outcome.peer.guid = reply.ca_guid();
        self.outcome.peer.qpn = reply.qpn();
        self.outcome.private_data = reply.private_data().into();
        self.resolution = None;
    }

    /// Tells the owner that the device has failed.
    pub fn lose_device(self, error: &ferrib_verbs::Error) {
        self.progress.fail(error.clone().into());
        self.progress.close();
    }

    /// Tells the observer, and returns whether there is one.
    pub fn notify(&self, id: CommId, notice: impl FnOnce() -> Notice) -> bool {
        self.observer.as_ref().inspect(|observer| observer(id, notice())).is_some()
    }

    /// Whether it waits for a route, and so is unknown to the state machine.
    pub fn is_routing(&self) -> bool {
        self.resolution.as_ref().is_some_and(|resolution| resolution.transaction_id.is_none())
    }

    /// Lets the QP receive.
    pub fn connect(&mut self, qp_params: QpParams) -> Result<(), Cause> {
        let (control, route) = self.qp.as_ref().zip(self.route.as_ref()).ok_or(Cause::Closed)?;
        qp::ready_to_receive(control, route, &qp_params)?;
        self.qp_params = Some(qp_params);
        Ok(())
    }

    /// Lets the QP send, and tells the owner.
    pub fn complete(&self) -> Result<(), Cause> {
        let (control, qp_params) = self.qp.as_ref().zip(self.qp_params).ok_or(Cause::Closed)?;
        qp::ready_to_send(control, &qp_params)?;
        self.progress.succeed(self.outcome.clone());
        Ok(())
    }

    /// Tells the owner where a datagram service is.
    pub fn locate(&mut self, reply: &SidrReply) {
        self.outcome.peer.qpn = reply.qpn();
        self.outcome.private_data = reply.private_data().into();
        self.outcome.qkey = reply.qkey();
        self.outcome.address = self.route.as_ref().map(|route| route.address).unwrap_or_default();
        self.progress.succeed(self.outcome.clone());
    }

    /// Tells the owner, and stops the QP if it was connected.
    pub fn end(&mut self, id: CommId, cause: Cause) {
        let is_news = !self.progress.has_ended();
        // The cause is stored first, so that whoever sees a flushed completion can read it.
        self.progress.fail(cause);
        if is_news && let Some(error) = self.progress.end() {
            self.notify(id, || Notice::Ended(error));
        }
        let was_connected = self.qp_params.take().is_some();
        if was_connected
            && let Some(qp) = &self.qp
            && let Err(error) = qp.to_error()
        {
            tracing::warn!("cannot stop a disconnected QP: {error}");
        }
    }
}
