//! The embedded subnet manager.
//!
//! `manager` decides whether to run the subnet, and `master` does: a `sweep` finds links, a
//! `bringup` for each configures its port, `routes` writes the switch's tables, and `admin` is
//! the SA. All of them work on one `subnet`.

mod admin;
mod bringup;
#[cfg(test)]
mod fuzz;
mod manager;
mod master;
mod routes;
mod smp;
mod subnet;
mod sweep;

use std::collections::BTreeMap;

use crossbeam_channel::Sender;
use ferrib_verbs::Port;
use ferrib_wire::mad::smp::SmState;
use ferrib_wire::mad::{Class, Method};
use ferrib_wire::{Guid, PKey};
use manager::{Command, Manager};

use crate::internal::{MadPortExt, Registration};
use crate::{Claim, MadPort, Pending, Result};

/// The P_Key table that each port gets. By default that is `[0xffff]` for all.
///
/// A port needs 0x7fff or 0xffff to reach the SA. Each partition gets an IPoIB broadcast group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Partitions {
    others: Vec<PKey>,
    ports: BTreeMap<Guid, Vec<PKey>>,
}

impl Default for Partitions {
    fn default() -> Self {
        Self { others: vec![PKey::DEFAULT], ports: BTreeMap::new() }
    }
}

impl Partitions {
    /// Gives the port with this GUID exactly these P_Keys, in this order.
    #[must_use]
    pub fn port(mut self, guid: Guid, pkeys: impl IntoIterator<Item = PKey>) -> Self {
        self.ports.insert(guid, pkeys.into_iter().collect());
        self
    }

    /// Gives these P_Keys to every port that is not named.
    #[must_use]
    pub fn others(self, pkeys: impl IntoIterator<Item = PKey>) -> Self {
        Self { others: pkeys.into_iter().collect(), ..self }
    }

    fn pkeys(&self, guid: Guid) -> &[PKey] {
        self.ports.get(&guid).unwrap_or(&self.others)
    }

    fn all(&self) -> impl Iterator<Item = PKey> {
        self.ports.values().flatten().chain(&self.others).copied()
    }
}

/// A subnet manager and SA for one switch and the adapters cabled to it. Dropping it stops it.
///
/// It stands aside while any other subnet manager runs, and takes over 10 s after that one ends.
/// Fabrics with more switches need OpenSM.
#[derive(Debug)]
pub struct SubnetManager {
    commands: Sender<Command>,
    registration: Registration,
}

impl SubnetManager {
    /// Starts to manage the subnet of `port`, with every port in the default partition.
    pub fn start(port: &Port) -> Result<Self> {
        Self::with_partitions(port, Partitions::default())
    }

    /// Starts to manage the subnet of `port`.
    pub fn with_partitions(port: &Port, partitions: Partitions) -> Result<Self> {
        let mad = MadPort::open(port)?;
        mad.require_infiniband("a subnet manager")?;
        let (commands, inbox) = crossbeam_channel::unbounded();
        let registration = mad.serve_all(claims(), Manager::new(partitions, inbox))?;
        Ok(Self { commands, registration })
    }

    /// Changes the partitions. The result is that of [`settled`](Self::settled).
    pub fn set_partitions(&self, partitions: Partitions) -> Pending<SmState> {
        _ = self.commands.send(Command::Partition(partitions));
        self.settled()
    }

    /// Its state, once it has seen to every port that it knows of or has stood aside.
    pub fn settled(&self) -> Pending<SmState> {
        let (promise, pending) = Pending::new(self.registration.port().runtime());
        _ = self.commands.send(Command::Settle(promise));
        self.registration.wake();
        pending
    }
}

fn claims() -> Vec<Claim> {
    let sa = [Method::GET, Method::SET, Method::GET_TABLE, Method::GET_MULTI, Method::DELETE];
    let smps = [Class::SMP_LID, Class::SMP_DIRECTED].map(Claim::class);
    [&smps[..], &[Claim::class(Class::SA).methods(sa)]].concat()
}
