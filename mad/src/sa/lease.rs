//! A record that stays with the SA for as long as its owner wants it there.

use std::marker::PhantomData;
use std::sync::{Arc, Mutex};

use ferrib_verbs::{Address, GlobalRoute, lock};
use ferrib_wire::mad::sa::McMemberRecord;
use ferrib_wire::mad::{Attribute, Mad};

use super::renewal::{LeaseCommand, LeaseRequests};
use crate::internal::PendingExt;
use crate::{Error, MadPort, Pending};

/// A service record or a group membership. Dropping it withdraws that.
///
/// It is stored again when the port comes back, or the subnet manager changes or asks for it.
#[derive(Debug)]
#[must_use = "dropping a lease withdraws its record"]
pub struct Lease<R> {
    port: MadPort,
    id: u64,
    answer: Arc<Mutex<Mad>>,
    record: PhantomData<R>,
}

impl<R: Attribute> Lease<R> {
    pub(super) fn take(port: &MadPort, store: Mad, withdraw: Mad) -> Pending<Self> {
        let id = port.unique_id();
        let answer = Arc::new(Mutex::new(store));
        let (done, stored) = Pending::new(port.runtime());
        let latest = answer.clone();
        let confirmed = Box::new(move |answer| *lock(&latest) = answer);
        let requests = Box::new(LeaseRequests { store, withdraw, confirmed });
        port.lease_command(LeaseCommand::Hold { id, requests, done });
        let port = port.weak();
        stored.map(move |stored| {
            let port = port().ok_or(Error::Stopped)?;
            let lease = Self { port, id, answer, record: PhantomData };
            stored.map(|()| lease)
        })
    }

    /// The record as the SA last confirmed it. A group's LID can change with the subnet manager.
    pub fn record(&self) -> R {
        lock(&self.answer).attribute()
    }

    /// Withdraws the record, and says when the SA has heard. A program that is about to exit
    /// should wait for this.
    pub fn release(self) -> Pending<()> {
        let (done, released) = Pending::new(self.port.runtime());
        self.port.lease_command(LeaseCommand::Release { id: self.id, done: Some(done) });
        released
    }
}

impl Lease<McMemberRecord> {
    /// The way to the group, for an address handle.
    pub fn address(&self) -> Address {
        let group = self.record();
        let mut route = GlobalRoute::new(group.mgid());
        route.hop_limit = group.hop_limit();
        route.traffic_class = group.traffic_class();
        route.flow_label = group.flow_label();
        let mut address = Address::new(group.mlid()).with_service_level(group.sl());
        address.rate = Some(group.rate());
        address.with_global(route)
    }
}

impl<R> Drop for Lease<R> {
    fn drop(&mut self) {
        self.port.lease_command(LeaseCommand::Release { id: self.id, done: None });
    }
}
