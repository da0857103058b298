//! What the agent keeps beside each of the state machine's connections.

use std::sync::Arc;

use ferrib_verbs::QpControl;
use ferrib_wire::internal::cm::{Request, SidrReply};

use super::qp;
use super::routing::Route;
use super::search::Search;
use crate::error::Cause;
use crate::machine::Terms;
use crate::progress::{Outcome, Progress};

/// One connection, from its plan or request to the end of its timewait.
pub(super) struct Slot {
    pub progress: Arc<Progress>,
    /// On the side that connects, until a peer accepts.
    pub search: Option<Box<Search>>,
    /// Until the listener hands it out.
    pub request: Option<Box<Request>>,
    pub route: Option<Route>,
    pub outcome: Outcome,
    /// Also keeps the QP's number from being used again.
    pub qp: Option<QpControl>,
    /// While the QP is connected.
    terms: Option<Terms>,
}

impl Slot {
    pub fn new(progress: Arc<Progress>) -> Self {
        let (search, request, route, outcome, qp, terms) = Default::default();
        Self { progress, search, request, route, outcome, qp, terms }
    }

    /// Whether it waits for a route, and so is unknown to the state machine.
    pub fn is_routing(&self) -> bool {
        self.search.as_ref().is_some_and(|search| search.transaction_id.is_none())
    }

    /// Lets the QP receive.
    pub fn connect(&mut self, terms: Terms) -> Result<(), Cause> {
        let (control, route) = self.qp.as_ref().zip(self.route.as_ref()).ok_or(Cause::Closed)?;
        qp::ready_to_receive(control, route, &terms)?;
        self.terms = Some(terms);
        Ok(())
    }

    /// Lets the QP send, and tells the owner.
    pub fn complete(&self) -> Result<(), Cause> {
        let (control, terms) = self.qp.as_ref().zip(self.terms).ok_or(Cause::Closed)?;
        qp::ready_to_send(control, &terms)?;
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
    pub fn end(&mut self, cause: Cause) {
        // In this order, whoever sees a flush can ask why.
        self.progress.fail(cause);
        if let (Some(qp), Some(_)) = (&self.qp, self.terms.take())
            && let Err(error) = qp.to_error()
        {
            tracing::warn!("cannot stop a disconnected QP: {error}");
        }
    }
}
