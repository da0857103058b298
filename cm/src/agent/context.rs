//! What the agent keeps beside each of the state machine's connections.

use std::sync::Arc;

use ferrib_verbs::QpControl;
use ferrib_wire::internal::cm::{CommId, Request, SidrReply};

use super::external::{Notice, Observer};
use super::qp;
use super::resolution::{ConnectParams, Resolution};
use super::routing::Route;
use crate::error::Cause;
use crate::machine::QpParams;
use crate::progress::{Outcome, Progress};

/// One connection, from the first call or REQ to the end of its timewait.
pub(crate) struct ConnContext {
    pub(super) progress: Arc<Progress>,
    /// On the side that connects, until a peer accepts.
    pub(super) resolution: Option<Box<Resolution>>,
    /// Until the listener hands it out.
    pub(super) request: Option<Box<Request>>,
    pub(super) route: Option<Route>,
    pub(super) outcome: Outcome,
    /// Also keeps the QP's number from being used again.
    pub qp: Option<QpControl>,
    /// While the QP is connected.
    pub(super) qp_params: Option<QpParams>,
    /// Hears of each step, if the QP is not ours to change.
    pub(super) observer: Option<Observer>,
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
