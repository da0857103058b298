//! The client of the subnet administrator (SA).

mod lease;
mod no_path;
mod renewal;

use ferrib_wire::internal::{ComponentMask, InformInfo};
use ferrib_wire::mad::sa::{
    JoinState, McMemberRecord, PathRecord, PortInfoRecord, Query, ServiceRecord,
};
use ferrib_wire::mad::smp::{Capabilities, PortInfo};
use ferrib_wire::mad::{Attribute, Class, Mad, Method, Notice, Status, Timeout, Trap};
use ferrib_wire::{Gid, Lid, Qpn};
pub use lease::Lease;
pub(crate) use renewal::{LeaseCommand, LeaseRenewal, LeaseRequests, Listeners};

use crate::engine::Destination;
use crate::internal::{MadPortExt, PendingExt};
use crate::{Inbox, MadPort, Message, Pending, Result, Retry};

/// In the modifier of a PortInfoRecord query: match ports that have at least these capabilities.
pub(crate) const MATCH_CAPABILITY_BITS: u32 = 1 << 31;

/// Asks the subnet administrator, wherever the port currently believes it to be.
///
/// A request fails at once while the port is not ACTIVE, and after about 8 s of silence.
#[derive(Clone, Debug)]
pub struct Sa {
    port: MadPort,
}

impl MadPort {
    /// The client of the subnet administrator. An Ethernet port has none.
    pub fn sa(&self) -> Result<Sa> {
        self.require_infiniband("the subnet administrator")?;
        Ok(Sa { port: self.clone() })
    }
}

/// The records of a table. An empty one may give their distance as zero.
fn records<R: Attribute>(table: &Message) -> Vec<R> {
    let stride = usize::from(table.mad().attribute_offset()) * 8;
    if stride == 0 {
        return Vec::new();
    }
    // Without RMPP nothing tells records from padding, so only the first counts.
    let most = if table.is_long() { usize::MAX } else { 1 };
    let whole = table.data().chunks(stride).filter(|bytes| bytes.len() >= R::SIZE);
    whole.take(most).map(R::from_prefix).collect()
}

impl Sa {
    fn ask(&self, request: Mad) -> Pending<Message> {
        let response = self.port.ask(Destination::Sa, request.into(), Retry::default());
        response.map(|response| Ok(response?.message))
    }

    fn one<R: Attribute>(&self, request: Mad) -> Pending<R> {
        self.ask(request).map(|response| Ok(response?.mad().attribute()))
    }

    fn many<R: Attribute>(&self, request: Mad) -> Pending<Vec<R>> {
        self.ask(request).map(|response| match response {
            Err(error) if error.status() == Some(Status::NO_RECORDS) => Ok(Vec::new()),
            response => Ok(records(&response?)),
        })
    }

    /// The one record that matches. None, or several, is an
    /// [`Error::Status`](crate::Error::Status).
    pub fn get<R: Attribute>(&self, query: Query<R>) -> Pending<R> {
        self.one(query.to_mad(Method::GET))
    }

    /// All records that match.
    pub fn table<R: Attribute>(&self, query: Query<R>) -> Pending<Vec<R>> {
        self.many(query.to_mad(Method::GET_TABLE))
    }

    /// Stores a record once. [`register`](Self::register) and [`join`](Self::join) keep it there.
    pub fn set<R: Attribute>(&self, query: Query<R>) -> Pending<R> {
        self.one(query.to_mad(Method::SET))
    }

    /// Deletes a record.
    pub fn delete<R: Attribute>(&self, query: Query<R>) -> Pending<R> {
        self.one(query.to_mad(Method::DELETE))
    }

    /// The ports that have all of `capabilities`.
    pub fn ports_with(&self, capabilities: Capabilities) -> Pending<Vec<PortInfoRecord>> {
        let field = PortInfoRecord::INFO.then(PortInfo::CAPABILITIES);
        let request = Query::new().with(field, capabilities).to_mad(Method::GET_TABLE);
        self.many(request.with_modifier(MATCH_CAPABILITY_BITS))
    }

    /// A path from this port to `to` and back, in any partition that they share.
    pub fn path(&self, to: Gid) -> Pending<PathRecord> {
        self.path_for(Query::new().with(PathRecord::DGID, to))
    }

    /// A path from this port and back that meets `query`.
    pub fn path_for(&self, query: Query<PathRecord>) -> Pending<PathRecord> {
        let port = match self.port.cached() {
            Ok(port) => port,
            Err(error) => return Pending::ready(self.port.runtime(), Err(error)),
        };
        let query = query.with(PathRecord::SGID, port.gid).with(PathRecord::PATH_COUNT, 1);
        let query = query.with(PathRecord::REVERSIBLE, true);
        let (promise, pending) = Pending::new(self.port.runtime());
        let mad = self.port.weak();
        self.get(query).then(move |result| match (result, mad()) {
            (Err(error), Some(mad)) if no_path::is_meant_by(&error, &query) => {
                no_path::explain(&Self { port: mad }, &port, query, promise);
            }
            // The SA may not know that this port must send a GRH.
            (Ok(path), _) if port.grh_required => {
                promise.fulfil(Ok(path.with_hop_limit(path.hop_limit().max(1))));
            }
            (result, _) => promise.fulfil(result),
        });
        pending
    }

    /// The way along `path`, for an address handle or a queue pair.
    pub fn address(&self, path: &PathRecord) -> Result<ferrib_verbs::Address> {
        self.port.route(&path.into())
    }

    /// Stores a service record, and stores it again whenever the SA may have lost it.
    ///
    /// `query` must give the ID and the GID.
    pub fn register(&self, query: Query<ServiceRecord>) -> Pending<Lease<ServiceRecord>> {
        let identity =
            ServiceRecord::ID.mask() | ServiceRecord::GID.mask() | ServiceRecord::PKEY.mask();
        let record = query.record();
        let named = ServiceRecord::new().with_id(record.id()).with_gid(record.gid());
        let delete = Query::masked(named.with_pkey(record.pkey()), identity);
        Lease::take(&self.port, query.to_mad(Method::SET), delete.to_mad(Method::DELETE))
    }

    /// Joins the group `mgid`, and joins again whenever the SA may have lost that.
    ///
    /// `settings` holds whatever else is asked of the group. To create one it must give the
    /// Q_Key, P_Key, service level, traffic class and flow label.
    pub fn join(
        &self,
        mgid: Gid,
        state: JoinState,
        settings: Query<McMemberRecord>,
    ) -> Pending<Lease<McMemberRecord>> {
        let port = match self.port.cached() {
            Ok(port) => port.gid,
            Err(error) => return Pending::ready(self.port.runtime(), Err(error)),
        };
        let named = |query: Query<McMemberRecord>| {
            let query = query.with(McMemberRecord::MGID, mgid).with(McMemberRecord::PORT_GID, port);
            query.with(McMemberRecord::JOIN_STATE, state)
        };
        let leave = named(Query::new()).to_mad(Method::DELETE);
        Lease::take(&self.port, named(settings).to_mad(Method::SET), leave)
    }

    /// Subscribes to one generic trap, for as long as the inbox is kept.
    pub fn subscribe(&self, trap: Trap) -> Pending<Inbox<Notice>> {
        let (inbox_sender, inbox) = match Inbox::new(self.port.runtime()) {
            Ok(ends) => ends,
            Err(error) => return Pending::ready(self.port.runtime(), Err(error)),
        };
        self.port.lease_command(LeaseCommand::Listen(trap, inbox_sender));
        let mut info = InformInfo::new().with_generic(1).with_trap(trap).with_qpn(Qpn::GSI);
        info.set_first_lid(Lid::PERMISSIVE).set_severity(u16::MAX).set_producer(u32::MAX);
        info.set_response_time(Timeout::new(19));
        let set = |on| {
            Mad::request::<InformInfo>(Class::SA, Method::SET)
                .with_attribute(&info.with_subscribe(on))
        };
        let lease = Lease::<InformInfo>::take(&self.port, set(1), set(0));
        lease.map(|lease| Ok(inbox.holding(lease?)))
    }
}

#[cfg(test)]
mod tests {
    use ferrib_fuzz::{reached, run};
    use ferrib_wire::internal::rmpp::{Header, Kind};

    use super::*;
    use crate::internal::MessageExt;

    #[test]
    fn fuzz_tables() {
        let target = |input: &[u8]| {
            let table = Message::from_bytes(input);
            let count = records::<PathRecord>(&table).len();
            reached(["none", "one", "many"][count.min(2)]);
            assert!(count * 64 <= table.data().len());
        };
        let header = Query::<PathRecord>::new().to_mad(Method::GET_TABLE_RESPONSE);
        let header = header.with_attribute_offset(8).with_rmpp(Header::of_kind(Kind::DATA));
        run(
            target,
            &[Message::long(header, vec![1; 192]).to_vec()],
            5000,
            &["none", "one", "many"],
        );
    }

    #[test]
    fn table_follows_its_attribute_offset() {
        let header = Query::<PathRecord>::new().to_mad(Method::GET_TABLE_RESPONSE);
        let count = |offset, bytes| {
            records::<PathRecord>(&Message::long(
                header.with_attribute_offset(offset),
                vec![0; bytes],
            ))
            .len()
        };
        assert_eq!(
            [count(0, 200), count(8, 0), count(8, 200), count(9, 136), count(1, 200)],
            [0, 0, 3, 2, 0]
        );
    }
}
