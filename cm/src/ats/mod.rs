//! The Address Translation Service: IP addresses as service records in the SA.

mod records;

pub use records::ats_address;

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, Weak};

use ferrib_inet as inet;
use ferrib_mad::internal::PendingExt;
use ferrib_mad::{Lease, MadPort, Pending, Sa};
use ferrib_verbs::internal::ipc::Connection;
use ferrib_verbs::internal::{self, services};
use ferrib_verbs::{Port, lock};
use ferrib_wire::mad::Status;
use ferrib_wire::mad::sa::ServiceRecord;
use ferrib_wire::{Gid, PKey, ServiceId};

use crate::error::Cause;
use crate::held::Call;
use crate::internal::{Resolved, Resolver};
use crate::resolver::Answer;
use crate::{Error, Result};

/// How many of the ports that claim an address a connection asks the SA for a path to.
const MAX_CANDIDATES: usize = 16;

/// What identifies one of our records, beside our GID.
pub(crate) type Key = (PKey, ServiceId);

/// One port's client of the SA, and the addresses that it has registered.
///
/// Callbacks of SA requests hold it weakly. Otherwise a request would keep its own port open.
pub(crate) struct AtsClient {
    sa: Sa,
    /// Each address, and how many reservations share it.
    registered: Mutex<BTreeMap<Key, (IpAddr, usize)>>,
    /// On a held adapter the owner allots the IDs, and knows those of all clients.
    owner: Option<(Arc<Connection>, u8)>,
}

impl AtsClient {
    pub fn open(port: &Port) -> Result<Arc<Self>, Cause> {
        let owner = internal::owner(port.device()).map(|owner| (owner.clone(), port.number()));
        let registered = Mutex::default();
        let make = || Ok(Self { sa: MadPort::open(port)?.sa()?, registered, owner });
        services::shared(port.device(), port.number(), make)
    }

    /// Gives `address` the ID that it has under `pkey`, or else the first that is free.
    pub fn reserve(self: &Arc<Self>, pkey: PKey, address: IpAddr) -> Result<Reservation, Cause> {
        if let Some((owner, port)) = &self.owner {
            let key = owner.call::<Result<_, Cause>>(*port, &Call::Reserve { pkey, address })??;
            return Ok(Reservation {
                owner: self.owner.clone(),
                client: Arc::downgrade(self),
                key,
            });
        }
        let mut registered = lock(&self.registered);
        let same = registered.iter().find(|(key, taken)| (key.0, taken.0) == (pkey, address));
        let mut keys = (0..=u8::MAX).map(|index| (pkey, records::service_id(index)));
        let key = same.map(|it| *it.0).or_else(|| keys.find(|key| !registered.contains_key(key)));
        let key = key.ok_or(Cause::Limit { limit: 256, what: "ATS addresses in one partition" })?;
        registered.entry(key).or_insert((address, 0)).1 += 1;
        Ok(Reservation { owner: None, client: Arc::downgrade(self), key })
    }

    /// Whether a living program has that record.
    pub fn is_reserved(&self, key: Key) -> bool {
        match &self.owner {
            Some((owner, port)) => owner.call(*port, &Call::IsReserved { key }).unwrap_or(true),
            None => lock(&self.registered).contains_key(&key),
        }
    }

    /// Deletes what an earlier program left under our GID. The SA keeps such records for ever.
    fn delete_stale(self: &Arc<Self>, gid: Gid) -> Pending<Vec<Pending<()>>> {
        let this = Arc::downgrade(self);
        self.sa.table(records::by_gid(gid)).map(move |table| {
            let this = this.upgrade().ok_or(ferrib_mad::Error::Stopped)?;
            let is_stale = |it: &ServiceRecord| !this.is_reserved((it.pkey(), it.id()));
            Ok(table?.into_iter().filter(is_stale).map(|it| this.delete(gid, &it)).collect())
        })
    }

    fn delete(&self, gid: Gid, stale: &ServiceRecord) -> Pending<()> {
        self.sa.delete(records::identity(stale.id(), gid, stale.pkey())).map(|outcome| {
            if let Some(error) = outcome.err().filter(|it| it.status() != Some(Status::NO_RECORDS))
            {
                tracing::warn!("a stale ATS record of this port stays: {error}");
            }
            Ok(())
        })
    }
}

impl Resolver for AtsClient {
    fn resolve(&self, address: IpAddr, pkey: Option<PKey>, answer: Answer) {
        let same_family = |ours: &IpAddr| ours.is_ipv4() == address.is_ipv4();
        let source = lock(&self.registered).values().map(|it| it.0).find(same_family);
        self.sa.table(records::by_address(address)).then(move |table| {
            answer(table.map_err(|error| format!("ATS failed: {error}")).and_then(|table| {
                let wanted = pkey.unwrap_or(PKey::DEFAULT);
                let mut gids = records::ranked(table, wanted, ServiceRecord::gid).into_iter();
                let gid = gids.next().ok_or(NO_RECORD)?;
                Ok(Resolved {
                    gid,
                    fallbacks: gids.take(MAX_CANDIDATES - 1).collect(),
                    pkey: None,
                    source,
                })
            }));
        });
    }

    fn has_address(&self, address: IpAddr) -> bool {
        lock(&self.registered).values().any(|ours| ours.0 == address)
    }
}

const NO_RECORD: &str = "the SA has no ATS record of it in this port's partitions. Register it in \
                         one of them, on its port, as `ferrib ats register` does";

/// An ID that no other address of the port may take.
pub(crate) struct Reservation {
    owner: Option<(Arc<Connection>, u8)>,
    client: Weak<AtsClient>,
    pub key: Key,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if let Some((owner, port)) = &self.owner {
            owner.post(*port, &Call::Unreserve { key: self.key });
        } else if let Some(client) = self.client.upgrade() {
            let mut registered = lock(&client.registered);
            registered.entry(self.key).and_modify(|it| it.1 -= 1);
            registered.retain(|_, it| it.1 > 0);
        }
    }
}

/// Registers and looks up IP addresses on an InfiniBand subnet, with no IPoIB.
///
/// The records are those of DAPL's Address Translation Service. Connecting to a
/// [`SocketAddr`](std::net::SocketAddr) looks its address up by itself.
///
/// ```no_run
/// # fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let port: ferrib_verbs::Port = None.unwrap();
/// let ats = ferrib_cm::Ats::open(&port)?;
/// let registration = ats.register("192.0.2.1".parse()?)?;
/// assert_eq!(ats.resolve(registration.address())?, [port.gid(0)?]);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Ats {
    port: Port,
    client: Arc<AtsClient>,
    pkey: PKey,
}

impl Ats {
    /// The service of the subnet that `port` is on. An Ethernet port has none.
    pub fn open(port: &Port) -> Result<Self> {
        let client = AtsClient::open(port).map_err(|cause| Error::new("cannot use ATS", cause))?;
        Ok(Self { port: port.clone(), client, pkey: PKey::DEFAULT })
    }

    /// Registers under `pkey` in place of 0xffff, and prefers its partition in look-ups.
    ///
    /// Some early peers find only records that bear P_Key 0. Ours find those with no setting.
    #[must_use]
    pub fn pkey(self, pkey: PKey) -> Self {
        Self { pkey, ..self }
    }

    /// Records that this port has `address`. The first one registered is its primary address.
    ///
    /// Registrations of one address share a record, which goes with the last of them. ATS records
    /// of this port that an earlier program left behind are deleted.
    pub fn register(&self, address: IpAddr) -> Result<AtsRegistration> {
        let register = || -> Result<_, Cause> {
            let (gid, reservation) = self.reserve(address)?;
            self.client.delete_stale(gid).wait()?.into_iter().try_for_each(Pending::wait)?;
            Ok(self.store(gid, reservation, address).wait()?)
        };
        register().map_err(|cause| cannot_register(address, cause))
    }

    fn reserve(&self, address: IpAddr) -> Result<(Gid, Reservation), Cause> {
        let address = address.to_canonical();
        if let Some(problem) = inet::address_problem(address) {
            return Err(Cause::Invalid(problem));
        }
        let reserved = (self.port.gid(0)?, self.client.reserve(self.pkey, address)?);
        if self.pkey.partition() != 0 {
            self.port.find_pkey(self.pkey)?;
        }
        Ok(reserved)
    }

    fn store(
        &self,
        gid: Gid,
        reservation: Reservation,
        address: IpAddr,
    ) -> Pending<AtsRegistration> {
        let identity = records::identity(reservation.key.1, gid, self.pkey);
        let address = address.to_canonical();
        let lease = self.client.sa.register(records::registration(identity, address));
        lease.map(move |lease| {
            let _client = reservation.client.upgrade().ok_or(ferrib_mad::Error::Stopped)?;
            Ok(AtsRegistration { lease: lease?, _reservation: reservation, _client, address })
        })
    }

    /// The ports that claim `address`, best first. There is at least one.
    pub fn resolve(&self, address: IpAddr) -> Result<Vec<Gid>> {
        let address = address.to_canonical();
        let failed = |cause: Cause| Error::new(format!("cannot resolve {address}"), cause);
        let table = self.client.sa.table(records::by_address(address)).wait();
        let table = table.map_err(|error| failed(error.into()))?;
        match records::ranked(table, self.pkey, ServiceRecord::gid) {
            gids if gids.is_empty() => {
                let details = inet::address_problem(address).unwrap_or(NO_RECORD).into();
                Err(failed(Cause::Unresolved { address, details }))
            }
            gids => Ok(gids),
        }
    }

    /// The addresses of the port `gid`, if any, the primary first.
    pub fn addresses(&self, gid: Gid) -> Result<Vec<IpAddr>> {
        let table = self.client.sa.table(records::by_gid(gid)).wait();
        let failed = |error| Error::new(format!("cannot look up the addresses of {gid}"), error);
        Ok(records::ranked(table.map_err(failed)?, self.pkey, records::address))
    }
}

/// Starts what [`Ats::register`] does, and never waits for the fabric.
pub fn begin_registration(ats: &Ats, address: IpAddr) -> Result<Pending<AtsRegistration>> {
    let (gid, reservation) = ats.reserve(address).map_err(|it| cannot_register(address, it))?;
    drop(ats.client.delete_stale(gid));
    Ok(ats.store(gid, reservation, address))
}

/// Starts what [`AtsRegistration::unregister`] does.
pub fn begin_unregistration(registration: AtsRegistration) -> Pending<()> {
    registration.lease.release()
}

fn cannot_register(address: IpAddr, cause: Cause) -> Error {
    Error::new(format!("cannot register {} with ATS", address.to_canonical()), cause)
}

impl fmt::Debug for Ats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ats").field("port", &self.port).field("pkey", &self.pkey).finish()
    }
}

/// An address's record in the SA. It is set again whenever the SA may have lost it, as when the
/// subnet manager restarts. Dropping this deletes it, without waiting.
#[must_use = "the address is unregistered when this is dropped"]
pub struct AtsRegistration {
    lease: Lease<ServiceRecord>,
    _reservation: Reservation,
    _client: Arc<AtsClient>,
    address: IpAddr,
}

impl AtsRegistration {
    /// The address.
    pub fn address(&self) -> IpAddr {
        self.address
    }

    /// Deletes the record, and waits until the SA has done so.
    pub fn unregister(self) -> Result<()> {
        let failure = format!("cannot delete the ATS record of {}", self.address);
        begin_unregistration(self).wait().map_err(|error| Error::new(failure, error))
    }
}

impl fmt::Debug for AtsRegistration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AtsRegistration").field(&self.address).finish()
    }
}
