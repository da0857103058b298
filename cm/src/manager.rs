//! What the public types ask of a port's CM, whether that runs here or in the adapter's owner.

use std::net::SocketAddr;
use std::sync::{Arc, Weak};

use ferrib_verbs::internal::{self, services};
use ferrib_verbs::runtime::{Runtime, Signal};
use ferrib_verbs::{Port, QpControl};
use ferrib_wire::ServiceId;
use ferrib_wire::cm::RejectReason;
use ferrib_wire::internal::cm::{CommId, SidrReply};

use crate::agent::{Agent, ConnectParams, Incoming};
use crate::binding::Local;
use crate::error::Cause;
use crate::held::Client;
use crate::internal::Resolver;
use crate::machine::Offer;
use crate::progress::Progress;
use crate::{Error, Result};

/// What the holder of a connection can do to it.
pub(crate) enum Action {
    /// Lets the QP receive, and sends the REP with this private data.
    Accept(QpControl, Offer, [u8; 196]),
    Reject(RejectReason, [u8; 148]),
    /// Data has overtaken the RTU.
    Establish,
    Close,
}

/// What a service does.
pub(crate) enum Role {
    /// It takes requests, and this is raised while one waits.
    Listener(Arc<Signal>),
    /// It gives this answer to look-ups.
    Datagrams(Box<SidrReply>),
}

pub(crate) trait Manager: Send + Sync {
    fn runtime(&self) -> &Runtime;

    /// Starts a connection of `qp`, or with none a SIDR look-up.
    fn begin(
        &self,
        progress: Arc<Progress>,
        params: ConnectParams,
        qp: Option<QpControl>,
    ) -> Result<CommId, Cause>;

    /// Acts unless `progress` has ended, after which `id` may come to be another's.
    fn act(&self, id: CommId, progress: &Progress, action: Action) -> Option<Result<(), Cause>>;

    /// Starts a service, and returns its ID and its address.
    fn bind(&self, local: Local, role: Role) -> Result<(ServiceId, Option<SocketAddr>), Cause>;

    fn set_backlog(&self, service: ServiceId, limit: usize);

    /// A listener's oldest request. Its signal stays raised while there may be more.
    fn next_request(&self, service: ServiceId) -> Result<Option<Incoming>, Cause>;

    /// Ends a service, and refuses the requests that it has not handed out.
    fn withdraw(&self, service: ServiceId);

    /// Has `resolver` asked for as long as it lives. Call it again when its networks have changed,
    /// and when it has gone.
    fn update_resolver(&self, resolver: &Weak<dyn Resolver>) -> Result<(), Cause>;
}

/// The port's CM. It runs for as long as the program holds the port or anything of this crate.
pub(crate) fn open(port: &Port) -> Result<Arc<dyn Manager>> {
    let Some(owner) = internal::owner(port.device()) else { return Ok(Agent::open(port)?) };
    let start = || Ok::<_, Error>(Client::start(owner, port));
    let client = services::shared(port.device(), port.number(), start)?;
    services::keep(port, client.clone());
    Ok(client)
}

/// The ownership of one connection, in any state. Dropping it closes the connection.
pub(crate) struct ConnHandle {
    pub manager: Arc<dyn Manager>,
    pub id: CommId,
    pub progress: Arc<Progress>,
}

impl ConnHandle {
    pub fn runtime(&self) -> &Runtime {
        self.manager.runtime()
    }

    /// `None` if the connection has ended.
    pub fn act(&self, action: Action) -> Option<Result<(), Cause>> {
        self.manager.act(self.id, &self.progress, action)
    }
}

impl Drop for ConnHandle {
    fn drop(&mut self) {
        self.act(Action::Close);
    }
}
