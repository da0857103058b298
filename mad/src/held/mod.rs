//! Management datagrams on an adapter that another process holds.
//!
//! The owner has QP0 and QP1. A client runs its own transactions, RMPP and agents, and single MADs
//! pass between the two. The owner knows a response by the upper half of its transaction ID, and a
//! request by the claims that clients have made. It also keeps their leases, so that it can count
//! those on one record and withdraw those of a client that dies.
//!
//! | Module | Runs in | Job |
//! |---|---|---|
//! | `link` | The client | Stands for the queue pairs, and for the agent that keeps leases |
//! | `session` | The owner | Answers one client's requests |
//! | `clients` | The owner | Passes MADs between the queue pairs and all clients |

mod clients;
mod link;
mod session;

use ferrib_verbs::internal::{codec, messages};
use ferrib_wire::mad::{self, Mad};

pub(crate) use self::clients::{Client, Clients};
pub(crate) use self::link::OwnerLink;
pub use self::session::Session;
use crate::internal::Global;
use crate::{Address, Claim, Error, Result};

messages! {
    pub(crate) enum Call in Mad {
        /// The reply is the upper half of the client's transaction IDs.
        Open,
        Send { to: Address, mad: Mad },
        /// The reply is whether the owner has sent all so far.
        IsDrained,
        /// The reply is a `Result<()>` of this crate.
        Claim { id: u64, claims: Vec<Claim> },
        Unclaim { id: u64 },
        Hold { id: u64, store: Mad, withdraw: Mad },
        Release { id: u64 },
        /// Asks for the subnet administrator's reports.
        Listen,
        /// Asks for every packet of QP0 and QP1.
        Observe,
    }
}

messages! {
    pub(crate) enum Notice in Mad {
        Received { source: Address, mad: Mad },
        NotSent { mad: Mad, error: Error },
        /// The subnet administrator has stored a lease's record, perhaps again.
        Confirmed { id: u64, answer: Mad },
        /// The outcome of a `Hold`.
        Held { id: u64, outcome: Result<()> },
        Released { id: u64, outcome: Result<()> },
        Report { notice: mad::Notice },
        Packet { bytes: Vec<u8> },
    }
}

codec!(struct Address { lid, sl, path_bits, pkey, qpn, qkey, global, rate });
codec!(struct Global { dgid, sgid, hop_limit, traffic_class, flow_label });
codec!(enum Error {
    Ethernet { operation, port }, PortDown { request, port }, NoSubnetManager { request, port },
    SaSilent { request, lid, waited }, NoAnswer { request, peer, waited, pkey },
    Status { request, peer, status }, NoPath { to, limited, hint }, NoPartition { pkey, port },
    Aborted { request, peer, reason }, Unsendable { request, problem }, Claimed(class),
    BadClaim { class, problem }, Overloaded, Taken, Stopped, Verbs(error), System(error)
});
