//! The answer to [`Provider`] in a client of the adapter's owner.
//!
//! The rings and the datapath are the driver's own. All else is a request to the owner.
//!
//! | Module | Job |
//! |---|---|
//! | `objects` | PDs, keys and queues |
//! | `card` | Doorbells and memory on a card, which the client reaches by itself |
//! | `relayed` | The same on a software adapter, which runs in the owner |

mod card;
mod objects;
mod relayed;

use std::collections::HashMap;
use std::fmt;
use std::net::IpAddr;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use card::Card;
use ferrib_runtime::Runtime;
use ferrib_wire::mad::Mad;
use ferrib_wire::mad::smp::Capabilities as PortCapabilities;
use ferrib_wire::{Gid, PKey};
use relayed::Relayed;

use super::firmware::Capabilities;
use super::queue::{self, Ah};
use super::user::UserContext;
use crate::attributes::{Address, DeviceAttributes, Event, PortAttributes};
use crate::bus::Iova;
use crate::dma::{Dma, Space};
use crate::ipc::verbs::{Call, Handle, Notice};
use crate::ipc::{Connection, Parting};
use crate::provider::{self, KeyConfig, MadOutcome, Notification, Provider, QpConfig};
use crate::{Error, Result, codec, lock};

/// How many notices are taken at once, so that services run between them.
const NOTICES_PER_STEP: usize = 256;

/// What a client is told of the adapter.
pub(super) struct Description {
    pub attributes: DeviceAttributes,
    pub capabilities: Capabilities,
    /// The key that ends a short scatter list.
    pub terminator: u32,
    /// By port.
    pub grh_required: Vec<bool>,
    /// A software adapter has none.
    pub registers: Option<Registers>,
}
codec!(struct Description { attributes, capabilities, terminator, grh_required, registers });

/// Offsets in a card's device file.
#[derive(Clone, Copy)]
pub(super) struct Registers {
    /// Of the client's UAR page.
    pub doorbells: u64,
    /// Of configuration space.
    pub config: u64,
}
codec!(struct Registers { doorbells, config });

/// How a client's memory and doorbells reach the adapter.
trait Attachment: Space {
    /// The doorbells of the queue `handle`, from the start of the client's UAR page.
    fn registers(self: Arc<Self>, queue: Option<Handle>) -> queue::Registers;

    /// Keeps the adapter out of this process's memory, or else ends the process.
    fn cut_off(&self, parting: Parting);
}

/// An adapter that another process holds.
pub struct Client {
    shared: Arc<Shared>,
    runtime: Runtime,
    has_reported_failure: AtomicBool,
}

/// What every object keeps. The last to go takes leave of the owner.
struct Shared {
    description: Description,
    dma: Dma,
    attachment: Arc<dyn Attachment>,
    /// The numbers of the queues. A late notice about another is dropped.
    queues: Mutex<HashMap<Handle, u32>>,
    owner: Arc<Connection>,
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.owner.end(|_| format!("{} has been closed", self.owner.adapter()));
    }
}

impl Client {
    pub fn open(owner: Arc<Connection>) -> Result<Self> {
        let opening = |error: Error| error.during(format_args!("opening {}", owner.adapter()));
        let (description, files): (Description, _) =
            owner.call_with(0, &Call::Open, None).map_err(opening)?;
        let attachment: Arc<dyn Attachment> = match description.registers {
            Some(registers) => Arc::new(Card::new(&owner, registers, files).map_err(opening)?),
            None => Arc::new(Relayed::new(&owner, files).map_err(opening)?),
        };
        let attached = Arc::downgrade(&attachment);
        owner.set_cut_off(Box::new(move |parting| {
            attached.upgrade().inspect(|attachment| attachment.cut_off(parting));
        }));
        let dma = Dma::in_space(attachment.clone());
        let shared = Shared { description, dma, attachment, queues: Mutex::default(), owner };
        let has_reported_failure = false.into();
        Ok(Self { shared: Arc::new(shared), runtime: Runtime::system(), has_reported_failure })
    }

    fn translate(&self, notice: crate::ipc::Notice) -> Option<Notification> {
        let number = |handle| lock(&self.shared.queues).get(&handle).copied();
        match notice.read(0) {
            None => Some(Notification::Notice(notice)),
            Some(Notice::Completion { cq }) => number(cq).map(Notification::Completion),
            Some(Notice::Event { event: Event::Fatal(error), .. }) => {
                self.shared.owner.end(|_| error.to_string());
                None
            }
            Some(Notice::Event { queue, event }) => {
                queue.is_none_or(|it| number(it).is_some()).then_some(Notification::Event(event))
            }
        }
    }

    fn refuse<T>(&self) -> Result<T> {
        Err(Error::unsupported(format_args!("only {} can do that", self.shared.owner.owner())))
    }
}

/// Afterwards the adapter cannot reach the memory, in one way or the other.
fn unmap(owner: &Connection, iova: Iova) {
    if let Err(error) = owner.call::<()>(0, &Call::Unmap { iova }) {
        owner.fail(error);
    }
}

/// Ends the process, which is all that can keep a buffer from coming back.
fn abort(owner: &Connection, cause: impl fmt::Display) -> ! {
    tracing::error!("{} cannot be kept out of memory: {cause}", owner.adapter());
    std::process::abort()
}

fn no_files() -> Error {
    Error::system("the owner's descriptors did not come; check `ulimit -n`")
}

// SAFETY: the owner's driver keeps these promises for each request that it answers. A request that
// it does not answer ends the connection, which cuts the adapter off before it records a failure.
unsafe impl Provider for Client {
    fn name(&self) -> &str {
        self.shared.owner.adapter()
    }

    fn attributes(&self) -> &DeviceAttributes {
        &self.shared.description.attributes
    }

    fn runtime(&self) -> &Runtime {
        &self.runtime
    }

    fn dma(&self) -> &Dma {
        &self.shared.dma
    }

    fn registers(&self) -> queue::Registers {
        self.shared.attachment.clone().registers(None)
    }

    fn node_description(&self) -> Result<String> {
        self.shared.owner.call(0, &Call::NodeDescription)
    }

    fn ticks(&self) -> Result<u64> {
        self.shared.owner.call(0, &Call::Ticks)
    }

    fn port(&self, port: u8) -> Result<PortAttributes> {
        self.shared.owner.call(port, &Call::Port)
    }

    fn gid(&self, port: u8, index: u16) -> Result<Gid> {
        self.shared.owner.call(port, &Call::Gid { index })
    }

    fn pkeys(&self, port: u8) -> Result<Vec<PKey>> {
        self.shared.owner.call(port, &Call::PKeys)
    }

    fn set_capabilities(
        &self,
        port: u8,
        set: PortCapabilities,
        clear: PortCapabilities,
    ) -> Result<()> {
        self.shared.owner.call(port, &Call::SetCapabilities { set, clear })
    }

    fn process_mad(&self, port: u8, mad: &Mad, check_keys: bool) -> Result<MadOutcome> {
        self.shared.owner.call(port, &Call::ProcessMad { mad: *mad, check_keys })
    }

    fn set_ethernet_mtu(&self, _port: u8, _mtu: u16) -> Result<()> {
        self.refuse()
    }

    fn set_roce_address(&self, _: u8, _: u16, _: Option<IpAddr>, _: Option<u16>) -> Result<()> {
        self.refuse()
    }

    fn create_pd(&self) -> Result<Arc<dyn provider::Pd>> {
        Ok(Arc::new(self.shared.create_pd()?))
    }

    fn create_key(
        &self,
        pd: &Arc<dyn provider::Pd>,
        config: KeyConfig,
    ) -> Result<Box<dyn provider::Key>> {
        Ok(Box::new(self.shared.create_key(pd, Some(config))?))
    }

    fn create_unbound_key(&self, pd: &Arc<dyn provider::Pd>) -> Result<Box<dyn provider::Key>> {
        Ok(Box::new(self.shared.create_key(pd, None)?))
    }

    fn disable_key(&self, key: &mut dyn provider::Key) -> Result<()> {
        self.shared.disable_key(key)
    }

    fn create_cq(&self, completions: u32) -> Result<Arc<dyn provider::Cq>> {
        Ok(Arc::new(self.shared.create_cq(completions)?))
    }

    fn create_srq(
        &self,
        pd: &Arc<dyn provider::Pd>,
        receives: u32,
        max_sges: u32,
    ) -> Result<Arc<dyn provider::Srq>> {
        Ok(Arc::new(self.shared.create_srq(pd, receives, max_sges)?))
    }

    fn create_qp(
        &self,
        pd: &Arc<dyn provider::Pd>,
        config: QpConfig,
    ) -> Result<Box<dyn provider::Qp>> {
        Ok(Box::new(self.shared.create_qp(pd, config)?))
    }

    fn create_ah(&self, port: u8, address: &Address) -> Result<Ah> {
        let Description { capabilities, grh_required, .. } = &self.shared.description;
        let grh_required = grh_required.get(usize::from(port).wrapping_sub(1));
        let grh_required =
            grh_required.ok_or_else(|| Error::invalid(format_args!("there is no port {port}")))?;
        capabilities.address_vector(*grh_required, address).map(Ah)
    }

    fn create_raw_queue(&self, _: u8, _: &[[u8; 6]]) -> Result<Box<dyn provider::RawQueue>> {
        self.refuse()
    }

    fn create_user_context(&self, _: &[u8], _: &mut Vec<u8>) -> Result<UserContext> {
        self.refuse()
    }

    fn create_client_context(&self) -> Result<UserContext> {
        self.refuse()
    }

    fn owner(&self) -> Option<&Arc<Connection>> {
        Some(&self.shared.owner)
    }

    fn interrupts(&self) -> Vec<BorrowedFd<'_>> {
        self.shared.owner.descriptors()
    }

    fn service(&self, _now: Instant, notifications: &mut Vec<Notification>) -> Option<Instant> {
        let notices = std::iter::from_fn(|| self.shared.owner.next_notice());
        notifications.extend(notices.take(NOTICES_PER_STEP).filter_map(|it| self.translate(it)));
        if let Err(failure) = self.check()
            && !self.has_reported_failure.swap(true, Ordering::Relaxed)
        {
            notifications.push(Notification::Event(Event::Fatal(failure)));
        }
        None
    }

    fn check(&self) -> Result<()> {
        self.shared.owner.check()
    }

    fn fail(&self, cause: &dyn fmt::Display) -> Error {
        self.shared.owner.fail(cause)
    }
}
