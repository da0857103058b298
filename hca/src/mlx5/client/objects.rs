//! A client's PDs, keys and queues. The owner has the real ones.

use std::any::Any;
use std::sync::{Arc, Mutex};

use ferrib_wire::{Gid, Qpn};

use super::Shared;
use crate::attributes::{QpAttributes, QpKind, QpState};
use crate::dma::DmaMemory;
use crate::error::during;
use crate::ipc::Codec;
use crate::ipc::verbs::{Call, Created, Handle, QpRequest, QueuePlace};
use crate::mlx5::driver::foreign;
use crate::mlx5::key::TAG_BITS;
use crate::mlx5::qp::Sizes;
use crate::mlx5::queue::{CompletionRing, ReceiveRing, Registers, SendRing, SharedRing};
use crate::mlx5::queue_memory::QueueMemory;
use crate::provider::{self, KeyConfig, QpChange, QpConfig};
use crate::{Error, Result, lock};

/// Something in the owner, destroyed when this is dropped. It comes before all that it names.
struct Object {
    handle: Handle,
    number: u32,
    shared: Arc<Shared>,
}

impl Object {
    fn call<R: Codec>(&self, call: &Call) -> Result<R> {
        self.shared.owner.call(0, call)
    }

    fn registers(&self) -> Registers {
        self.shared.attachment.clone().registers(Some(self.handle))
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        lock(&self.shared.queues).remove(&self.handle);
        // Its memory is released next, so the adapter must let go in one way or the other.
        if let Err(error) = self.call::<()>(&Call::Destroy { object: self.handle }) {
            self.shared.owner.fail(error);
        }
    }
}

pub(super) struct Pd(Object);

pub(super) struct Key {
    object: Object,
    _memory: Option<Arc<DmaMemory>>,
    _pd: Arc<dyn provider::Pd>,
}

pub(super) struct Cq {
    object: Object,
    memory: QueueMemory,
    entries: u32,
}

pub(super) struct Srq {
    object: Object,
    memory: QueueMemory,
    entries: u32,
    stride: usize,
    _pd: Arc<dyn provider::Pd>,
}

pub(super) struct Qp {
    object: Object,
    memory: QueueMemory,
    sizes: Sizes,
    state: Mutex<QpState>,
    config: QpConfig,
    _pd: Arc<dyn provider::Pd>,
}

fn place(memory: &QueueMemory) -> QueuePlace {
    QueuePlace { ring: memory.ring.iova(), record: memory.record.iova() }
}

impl Shared {
    /// The owner's errors name the operation already, and that of a lost connection does not.
    fn create(self: &Arc<Self>, operation: &str, call: &Call) -> Result<Object> {
        let is_lost = |error: &Error| self.owner.check().is_err_and(|failure| failure == *error);
        let created = self.owner.call(0, call);
        let Created { handle, number } = created
            .map_err(|error| if is_lost(&error) { error.during(operation) } else { error })?;
        Ok(Object { handle, number, shared: self.clone() })
    }

    fn create_queue(self: &Arc<Self>, operation: &str, call: &Call) -> Result<Object> {
        let object = self.create(operation, call)?;
        lock(&self.queues).insert(object.handle, object.number);
        Ok(object)
    }

    /// The handle of `thing`, if it is a `T` of this client's.
    fn handle<T: Any>(&self, thing: &dyn Any, object_of: fn(&T) -> &Object) -> Result<Handle> {
        let object = thing.downcast_ref().map(object_of);
        Ok(object.filter(|it| std::ptr::eq(&*it.shared, self)).ok_or_else(foreign)?.handle)
    }

    fn pd_handle(&self, pd: &Arc<dyn provider::Pd>) -> Result<Handle> {
        self.handle(&**pd, |pd: &Pd| &pd.0)
    }

    pub(super) fn create_pd(self: &Arc<Self>) -> Result<Pd> {
        self.create("creating a protection domain", &Call::CreatePd).map(Pd)
    }

    /// Without a `config` it is unbound.
    pub(super) fn create_key(
        self: &Arc<Self>,
        domain: &Arc<dyn provider::Pd>,
        config: Option<KeyConfig>,
    ) -> Result<Key> {
        let pd = self.pd_handle(domain)?;
        let operation = match &config {
            None => "creating a key for fast registration".to_owned(),
            Some(config) => format!("registering {} bytes", config.range.len()),
        };
        let object = self.create(
            &operation,
            &match &config {
                None => Call::CreateUnboundKey { pd },
                &Some(KeyConfig { ref memory, ref range, start, access, is_relaxed }) => {
                    if !memory.is_from(&self.dma) || range.end > memory.len() {
                        return Err(Error::invalid("the range is not of this device's memory"));
                    }
                    let iova = memory.iova() + range.start;
                    Call::CreateKey { pd, iova, len: range.len(), start, access, is_relaxed }
                }
            },
        )?;
        Ok(Key { object, _memory: config.map(|config| config.memory), _pd: domain.clone() })
    }

    pub(super) fn disable_key(&self, key: &dyn provider::Key) -> Result<()> {
        self.owner.call(0, &Call::DisableKey { key: self.handle(key, |it: &Key| &it.object)? })
    }

    pub(super) fn create_cq(self: &Arc<Self>, completions: u32) -> Result<Cq> {
        let operation = "creating a completion queue";
        let (entries, memory) = during(operation, || {
            let entries = crate::mlx5::Cq::entries(completions, &self.description.attributes)?;
            Ok((entries, QueueMemory::for_completions(&self.dma, entries)?))
        })?;
        let object =
            self.create_queue(operation, &Call::CreateCq { completions, place: place(&memory) })?;
        Ok(Cq { object, memory, entries })
    }

    pub(super) fn create_srq(
        self: &Arc<Self>,
        domain: &Arc<dyn provider::Pd>,
        receives: u32,
        max_sges: u32,
    ) -> Result<Srq> {
        let pd = self.pd_handle(domain)?;
        let operation = "creating a shared receive queue";
        let ((entries, stride), memory) = during(operation, || {
            let limits = &self.description.attributes;
            let (entries, stride) = crate::mlx5::Srq::sizes(receives.max(1), max_sges, limits)?;
            Ok(((entries, stride), QueueMemory::new(&self.dma, entries as usize * stride)?))
        })?;
        let place = place(&memory);
        let object =
            self.create_queue(operation, &Call::CreateSrq { pd, receives, max_sges, place })?;
        Ok(Srq { object, memory, entries, stride, _pd: domain.clone() })
    }

    pub(super) fn create_qp(
        self: &Arc<Self>,
        domain: &Arc<dyn provider::Pd>,
        config: QpConfig,
    ) -> Result<Qp> {
        let QpConfig { kind, port, send_depth, receive_depth, max_sges, max_inline, .. } = config;
        let cq_handle = |cq: &Arc<dyn provider::Cq>| self.handle(&**cq, |it: &Cq| &it.object);
        let srq = config.srq.as_ref().map(|srq| self.handle(&**srq, |it: &Srq| &it.object));
        let qp = QpRequest {
            kind,
            port,
            send_cq: cq_handle(&config.send_cq)?,
            receive_cq: cq_handle(&config.receive_cq)?,
            send_depth,
            receive_depth,
            max_sges,
            max_inline,
            inline_receives: config.inline_receives,
            srq: srq.transpose()?,
        };
        let operation = &format!("creating a queue pair ({kind})");
        let (sizes, memory) = during(operation, || {
            let description = &self.description;
            let sizes = Sizes::new(&config, &description.attributes, &description.capabilities)?;
            Ok((sizes, QueueMemory::new(&self.dma, sizes.ring_len())?))
        })?;
        let pd = self.pd_handle(domain)?;
        let object =
            self.create_queue(operation, &Call::CreateQp { pd, qp, place: place(&memory) })?;
        let state = Mutex::new(QpState::Reset);
        Ok(Qp { object, memory, sizes, state, config, _pd: domain.clone() })
    }
}

impl provider::Pd for Pd {
    fn number(&self) -> u32 {
        self.0.number
    }
}

impl provider::Key for Key {
    fn value(&self) -> u32 {
        self.object.number
    }

    fn index(&self) -> u32 {
        self.object.number >> TAG_BITS
    }

    fn destroy(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

impl provider::Cq for Cq {
    fn number(&self) -> u32 {
        self.object.number
    }

    fn moderate(&self, count: u16, microseconds: u16) -> Result<()> {
        self.object.call(&Call::ModerateCq { cq: self.object.handle, count, microseconds })
    }

    unsafe fn ring(&self) -> CompletionRing {
        let geometry = self.memory.completion_geometry(0, self.object.number, self.entries);
        // SAFETY: this is the CQ's geometry, and the caller keeps the CQ for its one consumer.
        unsafe { CompletionRing::new(geometry, self.object.registers()) }
    }
}

impl provider::Srq for Srq {
    fn number(&self) -> u32 {
        self.object.number
    }

    unsafe fn ring(&self) -> SharedRing {
        let terminator = self.object.shared.description.terminator;
        let geometry = self.memory.receive_geometry(terminator, self.entries, self.stride);
        // SAFETY: this is the SRQ's geometry, and the caller keeps the SRQ for its one producer.
        unsafe { SharedRing::new(geometry) }
    }

    fn set_limit(&self, limit: u32) -> Result<()> {
        self.object.call(&Call::SetSrqLimit { srq: self.object.handle, limit })
    }

    fn limit(&self) -> Result<u32> {
        self.object.call(&Call::SrqLimit { srq: self.object.handle })
    }
}

impl provider::Qp for Qp {
    fn number(&self) -> Qpn {
        Qpn::new(self.object.number)
    }

    fn kind(&self) -> QpKind {
        self.config.kind
    }

    fn state(&self) -> QpState {
        *lock(&self.state)
    }

    fn query(&self) -> Result<QpAttributes> {
        self.object.call(&Call::QueryQp { qp: self.object.handle })
    }

    fn modify(&self, change: &QpChange) -> Result<()> {
        let mut state = lock(&self.state);
        let change = change.clone();
        *state = self.object.call(&Call::ModifyQp { qp: self.object.handle, change })?;
        if *state == QpState::Reset {
            self.memory.clear_record();
        }
        Ok(())
    }

    fn attach(&self, group: Gid) -> Result<()> {
        self.object.call(&Call::Attach { qp: self.object.handle, group })
    }

    fn detach(&self, group: Gid) -> Result<()> {
        self.object.call(&Call::Detach { qp: self.object.handle, group })
    }

    unsafe fn send_ring(&self) -> Option<SendRing> {
        let capabilities = &self.object.shared.description.capabilities;
        let offset = self.sizes.receive_len();
        let wqebbs @ 1.. = self.sizes.send_wqebbs else { return None };
        let geometry = self.memory.send_geometry(capabilities, 0, self.number(), offset, wqebbs);
        // SAFETY: this is the QP's geometry, and the caller keeps the QP for its one producer.
        Some(unsafe { SendRing::new(geometry, self.object.registers()) })
    }

    unsafe fn receive_ring(&self) -> Option<ReceiveRing> {
        let terminator = self.object.shared.description.terminator;
        let entries @ 1.. = self.sizes.receive_entries else { return None };
        let geometry = self.memory.receive_geometry(terminator, entries, self.sizes.receive_stride);
        // SAFETY: this is the QP's geometry, and the caller keeps the QP for its one producer.
        Some(unsafe { ReceiveRing::new(geometry) })
    }
}
