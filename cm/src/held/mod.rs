//! Connections on an adapter that another process holds.
//!
//! The port's one CM runs in the owner, so it answers peers while a client is stopped, and ends the
//! connections of one that has died. A client moves its own QPs through their states, as it is told.
//!
//! | Module | Runs in | Job |
//! |---|---|---|
//! | `client` | The client | Stands for the CM |
//! | `session` | The owner | Answers one client's requests, and tells it what happens |
//! | `resolver` | The owner | Stands for a client's IPoIB interface, when others look for a peer |

mod client;
mod resolver;
mod session;

use std::net::IpAddr;

use ferrib_verbs::internal::{codec, messages};
use ferrib_wire::cm::RejectReason;
use ferrib_wire::internal::cm::{CommId, Reply, Request, SidrReply};
use ferrib_wire::{PKey, ServiceId};

pub(crate) use self::client::Client;
pub use self::session::{ConnectionStatus, Session};
use crate::agent::{ConnectParams, Route};
use crate::binding::Local;
use crate::destination::Name;
use crate::internal::Resolved;
use crate::machine::{Offer, QpParams};
use crate::{Cause, Destination, Options, ats};

messages! {
    /// Where a comment names the reply, it is that or a [`Cause`].
    pub(crate) enum Call in Cm {
        /// The new connection's ID.
        Begin { params: ConnectParams },
        /// The QP's settings, if the request is accepted with `offer`.
        Prepare { id: CommId, offer: Offer },
        /// Nothing.
        Accept { id: CommId, offer: Offer, data: [u8; 196] },
        Reject { id: CommId, reason: RejectReason, data: [u8; 148] },
        Confirm { id: CommId },
        Establish { id: CommId },
        Close { id: CommId },
        /// The service ID and the address. With no `reply` it is a listener.
        Bind { local: Local, reply: Option<SidrReply> },
        SetBacklog { service: ServiceId, limit: usize },
        /// The program has this request, so it outlives its listener.
        Take { id: CommId },
        Withdraw { service: ServiceId },
        /// Nothing. With no networks the resolver has gone.
        SetResolver { resolver: u64, networks: Vec<(IpAddr, u8)> },
        Resolved { question: u64, answer: Result<Resolved, String> },
        /// The key of a new ATS record.
        Reserve { pkey: PKey, address: IpAddr },
        Unreserve { key: ats::Key },
        IsReserved { key: ats::Key },
    }
}

messages! {
    /// All but the last are those of [`Notice`](crate::internal::Notice).
    pub(crate) enum Notice in Cm {
        Requested { id: CommId, request: Request, route: Route },
        Replied { id: CommId, reply: Reply, route: Route, qp_params: QpParams },
        Located { id: CommId, reply: SidrReply, route: Route },
        Established { id: CommId },
        /// The cause is encoded by itself, since the owner has it only by reference.
        Ended { id: CommId, cause: Vec<u8> },
        Closed { id: CommId },
        Released { id: CommId },
        Resolve { resolver: u64, question: u64, address: IpAddr, pkey: Option<PKey>, is_brief: bool },
    }
}

codec!(struct ConnectParams { destination, service, source, options, private_data, offer });
codec!(struct Destination { name, pkey });
codec!(
    enum Name {
        Service(gid, service),
        Ip(address),
    }
);
codec!(
    enum Local {
        Service(service),
        Ip(space, address),
    }
);
codec!(struct Offer { qpn, transport, srq, options });
codec!(struct Options {
    responder_resources, initiator_depth, retry_count, rnr_retry_count, ack_timeout,
    response_timeout, retries
});
codec!(struct QpParams {
    remote_qpn, send_psn, receive_psn, responder_resources, initiator_depth, retry_count,
    rnr_retry_count, ack_timeout
});
codec!(struct Resolved { gid, fallbacks, pkey, source });
codec!(struct Route { path, address, pkey_index, mtu });
codec!(enum Cause {
    Rejected(rejection), Unanswered { message, peer, sent, waited }, Disconnected, Closed, Stale,
    Expired, NotOffered { status }, Unresolved { address, details }, PortDown(obstacle),
    ServiceInUse(service), PrivateData { message, len, limit }, WrongKind { qpn, kind, needed },
    UnusableQp(qpn), Invalid(problem), Limit { limit, what }, Mad(error), Verbs(error),
    System(error), ForeignAddress { address, cure }
});
