//! The driver's answer to [`Provider`].

use std::any::Any;
use std::fmt;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use ferrib_runtime::Runtime;
use ferrib_wire::mad::Mad;
use ferrib_wire::mad::smp::Capabilities;
use ferrib_wire::{Gid, PKey};

use super::qp::Queues;
use super::queue::{Ah, Registers};
use super::user::UserContext;
use super::{Adapter, Cq, Key, Pd, Qp, RawQueue, Srq, UmrQueue};
use crate::attributes::{Access, Address, DeviceAttributes, PortAttributes};
use crate::bus::Bus;
use crate::dma::Dma;
use crate::provider::{self, KeyConfig, MadOutcome, Notification, Provider, QpConfig};
use crate::{Error, Result, lock};

/// An adapter, and the objects that the driver itself has on it.
pub struct Driver {
    /// Made when it is first needed.
    umr_queue: Mutex<Option<UmrQueue>>,
    adapter: Arc<Adapter>,
}

impl Driver {
    pub fn open(bus: Arc<dyn Bus>, runtime: Runtime) -> Result<Self> {
        Ok(Self { umr_queue: Mutex::default(), adapter: Adapter::open(bus, runtime)? })
    }

    fn with_umr_queue(
        &self,
        key: &mut dyn provider::Key,
        change: impl FnOnce(UmrQueue, &mut Key) -> Result<UmrQueue>,
    ) -> Result<()> {
        let key = (key as &mut dyn Any).downcast_mut::<Key>();
        let key =
            key.filter(|key| Arc::ptr_eq(key.adapter(), &self.adapter)).ok_or_else(foreign)?;
        let mut kept = lock(&self.umr_queue);
        let queue = kept.take().map_or_else(|| UmrQueue::new(&self.adapter), Ok)?;
        *kept = Some(change(queue, key)?);
        Ok(())
    }
}

impl Adapter {
    /// The driver's own type of `object`, if that is this adapter's.
    fn own<T: Any + Send + Sync>(
        &self,
        object: Arc<dyn Any + Send + Sync>,
        adapter_of: fn(&T) -> &Arc<Self>,
    ) -> Result<Arc<T>> {
        let object = object.downcast::<T>().ok();
        object.filter(|it| std::ptr::eq(&**adapter_of(it), self)).ok_or_else(foreign)
    }

    pub(super) fn own_pd(&self, pd: &Arc<dyn provider::Pd>) -> Result<Arc<Pd>> {
        self.own(pd.clone(), Pd::adapter)
    }

    pub(super) fn own_queues(&self, config: &QpConfig) -> Result<Queues> {
        Ok(Queues {
            send_cq: self.own_cq(&config.send_cq)?,
            receive_cq: self.own_cq(&config.receive_cq)?,
            srq: config.srq.clone().map(|srq| self.own(srq, Srq::adapter)).transpose()?,
            xrc: None,
        })
    }

    pub(super) fn own_cq(&self, cq: &Arc<dyn provider::Cq>) -> Result<Arc<Cq>> {
        self.own(cq.clone(), Cq::adapter)
    }
}

pub(super) fn foreign() -> Error {
    Error::invalid("a protection domain, key or queue belongs to another device")
}

// SAFETY: resets and destructions are firmware commands, whose failure is reported. `Function`
// stops DMA before it records a failure, and each object's `QueueMemory` holds its rings.
unsafe impl Provider for Driver {
    fn name(&self) -> &str {
        self.adapter.name()
    }

    fn attributes(&self) -> &DeviceAttributes {
        self.adapter.attributes()
    }

    fn runtime(&self) -> &Runtime {
        self.adapter.runtime()
    }

    fn dma(&self) -> &Dma {
        self.adapter.dma()
    }

    fn registers(&self) -> Registers {
        self.adapter.registers()
    }

    fn node_description(&self) -> Result<String> {
        self.adapter.node_description()
    }

    fn ticks(&self) -> Result<u64> {
        self.adapter.ticks()
    }

    fn port(&self, port: u8) -> Result<PortAttributes> {
        self.adapter.port(port)
    }

    fn gid(&self, port: u8, index: u16) -> Result<Gid> {
        self.adapter.gid(port, index)
    }

    fn pkeys(&self, port: u8) -> Result<Vec<PKey>> {
        self.adapter.pkeys(port)
    }

    fn set_capabilities(&self, port: u8, set: Capabilities, clear: Capabilities) -> Result<()> {
        self.adapter.set_capabilities(port, set, clear)
    }

    fn process_mad(&self, port: u8, mad: &Mad, check_keys: bool) -> Result<MadOutcome> {
        self.adapter.process_mad(port, mad, check_keys)
    }

    fn set_ethernet_mtu(&self, port: u8, mtu: u16) -> Result<()> {
        self.adapter.set_ethernet_mtu(port, mtu)
    }

    fn set_roce_address(
        &self,
        port: u8,
        index: u16,
        address: Option<IpAddr>,
        vlan: Option<u16>,
    ) -> Result<()> {
        self.adapter.set_roce_address(port, index, address, vlan)
    }

    fn create_pd(&self) -> Result<Arc<dyn provider::Pd>> {
        Ok(Pd::new(&self.adapter)?)
    }

    fn create_key(
        &self,
        pd: &Arc<dyn provider::Pd>,
        config: KeyConfig,
    ) -> Result<Box<dyn provider::Key>> {
        if !config.memory.is_from(self.dma()) {
            return Err(Error::invalid("the memory is mapped for another device"));
        }
        Ok(Box::new(Key::new(&self.adapter.own_pd(pd)?, config)?))
    }

    fn create_unbound_key(&self, pd: &Arc<dyn provider::Pd>) -> Result<Box<dyn provider::Key>> {
        Ok(Box::new(Key::unbound(&self.adapter.own_pd(pd)?)?))
    }

    fn disable_key(&self, key: &mut dyn provider::Key) -> Result<()> {
        self.with_umr_queue(key, UmrQueue::revoke)
    }

    fn change_key(
        &self,
        key: &mut dyn provider::Key,
        pd: &Arc<dyn provider::Pd>,
        access: Access,
    ) -> Result<()> {
        let lacks_atomics = access.contains(Access::REMOTE_ATOMIC) && !self.attributes().atomics;
        if lacks_atomics || self.adapter.capabilities.general.umr_modify_atomic_disabled() {
            return Err(Error::unsupported("the device cannot give a key those rights"));
        }
        let pd = self.adapter.own_pd(pd)?;
        self.with_umr_queue(key, |queue, key| queue.change_rights(key, &pd, access))
    }

    fn create_cq(&self, completions: u32) -> Result<Arc<dyn provider::Cq>> {
        Ok(Cq::new(&self.adapter, completions, None)?)
    }

    fn create_cq_with_vector(
        &self,
        completions: u32,
        eventfd: BorrowedFd<'_>,
    ) -> Result<Arc<dyn provider::Cq>> {
        Ok(Cq::new(&self.adapter, completions, Some(eventfd))?)
    }

    fn create_srq(
        &self,
        pd: &Arc<dyn provider::Pd>,
        receives: u32,
        max_sges: u32,
    ) -> Result<Arc<dyn provider::Srq>> {
        Ok(Srq::new(&self.adapter.own_pd(pd)?, receives, max_sges)?)
    }

    fn create_qp(
        &self,
        pd: &Arc<dyn provider::Pd>,
        config: QpConfig,
    ) -> Result<Box<dyn provider::Qp>> {
        let queues = self.adapter.own_queues(&config)?;
        Ok(Box::new(Qp::new(&self.adapter.own_pd(pd)?, &config, queues)?))
    }

    fn create_ah(&self, port: u8, address: &Address) -> Result<Ah> {
        let port = self.adapter.ports.get(port)?;
        self.adapter.capabilities.address_vector(port.grh_required, address).map(Ah)
    }

    fn create_raw_queue(
        &self,
        port: u8,
        groups: &[[u8; 6]],
    ) -> Result<Box<dyn provider::RawQueue>> {
        Ok(Box::new(RawQueue::new(&self.adapter, port, groups)?))
    }

    fn create_user_context(&self, request: &[u8], response: &mut Vec<u8>) -> Result<UserContext> {
        UserContext::new(&self.adapter, request, response)
    }

    fn create_client_context(&self) -> Result<UserContext> {
        UserContext::with_uar(&self.adapter, false)
    }

    fn interrupts(&self) -> Vec<BorrowedFd<'_>> {
        self.adapter.firmware.function.interrupts.iter().map(AsFd::as_fd).collect()
    }

    fn service(&self, now: Instant, notifications: &mut Vec<Notification>) -> Option<Instant> {
        self.adapter.events.collect(now, notifications)
    }

    fn check(&self) -> Result<()> {
        self.adapter.check()
    }

    fn fail(&self, cause: &dyn fmt::Display) -> Error {
        self.adapter.fail(cause)
    }
}
