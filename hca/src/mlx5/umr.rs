//! The driver's own send queue, which may change the keys of any domain.

use std::sync::Arc;
use std::time::Duration;

use ferrib_wire::Mtu;

use super::key::set_rights;
use super::layout::segments::{WQEBB, key_mask};
use super::layout::{
    ANY_QP, CreateQpIn, Mkc, ModifyQpIn, Qpc, command, migration_state, rq_type, service_type,
};
use super::object::{Object, log_ceiling};
use super::qp::LOG_ACK_REQUEST_INTERVAL;
use super::qp::Producer;
use super::queue::{CompletionRing, SendRing};
use super::queue_memory::QueueMemory;
use super::{Adapter, Cq, Key, Pd};
use crate::attributes::Access;
use crate::error::during;
use crate::provider::{Cq as _, Outcome};
use crate::{Error, ErrorKind, Result};

/// Room for the one UMR that is outstanding at a time.
const WQEBBS: u32 = 4;
const TIMEOUT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_micros(10);

/// A QP of the type REG_UMR, with a CQ and a domain that nothing else uses.
pub struct UmrQueue {
    sends: SendRing,
    completions: CompletionRing,
    /// Before the objects that it names.
    _qp: Object,
    _cq: Arc<Cq>,
    pd: Arc<Pd>,
}

impl UmrQueue {
    /// Creates one that is ready to send. It needs no link.
    pub fn new(adapter: &Arc<Adapter>) -> Result<Self> {
        during("creating the queue that changes keys", || {
            let firmware = &adapter.firmware;
            let pd = Pd::new(adapter)?;
            let cq = Cq::new(adapter, 1, None)?;
            let memory = QueueMemory::new(adapter.dma(), WQEBBS as usize * WQEBB)?;

            let mut context = Qpc::new();
            context.set_st(service_type::REG_UMR).set_pm_state(migration_state::MIGRATED);
            context.set_cqn_snd(cq.number);
            let mut create = CreateQpIn::new();
            create.set_qpc(&context).qpc_mut().set_cqn_rcv(cq.number);
            create.qpc_mut().set_log_sq_size(log_ceiling(WQEBBS)).set_rq_type(rq_type::ZERO_LENGTH);
            let (number, qp) =
                adapter.create_qp(&mut create, &memory, Producer::Driver { uar: cq.uar.number })?;

            // Linux names the domain of such a QP only from here on.
            context.set_pd(pd.number).set_log_ack_req_freq(LOG_ACK_REQUEST_INTERVAL);
            context.set_mtu(Mtu::Bytes4096.code()).set_log_msg_max(12);
            let modify = *ModifyQpIn::new().set_qpn(number.get()).set_qpc(&context);
            let mut init = modify;
            init.qpc_mut().set_rlky(true).primary_address_path_mut().set_vhca_port_num(1);
            firmware.run(command::RST2INIT_QP, &init)?;
            firmware.run(command::INIT2RTR_QP, &modify)?;
            firmware.run(command::RTR2RTS_QP, &modify)?;

            let geometry = adapter.send_geometry(&cq.uar, number, &memory, 0, WQEBBS);
            // SAFETY: the QP is new, and `qp` keeps its memory for as long as this one producer.
            let sends = unsafe { SendRing::new(geometry, adapter.registers()) };
            // SAFETY: the CQ is new, and `cq` keeps its memory for as long as this one consumer.
            let completions = unsafe { cq.ring() };
            Ok(Self { sends, completions, _qp: qp, _cq: cq, pd })
        })
    }

    /// Frees `key` and moves it to this queue's domain, as Linux revokes a region.
    ///
    /// Afterwards it reaches no memory, and no other QP can bind it. It keeps its index.
    pub fn revoke(self, key: &mut Key) -> Result<Self> {
        let pd = self.pd.clone();
        let operation = format!("revoking key {:#x}", key.value);
        during(operation, || self.change(key, &pd, key_mask::FREE, *Mkc::new().set_free(true)))
    }

    /// Gives `key` other rights in the domain `pd`. It keeps its value.
    pub fn change_rights(self, key: &mut Key, pd: &Arc<Pd>, access: Access) -> Result<Self> {
        let atomic = if pd.adapter().capabilities.general.atomic() { key_mask::ATOMIC } else { 0 };
        let local = key_mask::LOCAL_READ | key_mask::LOCAL_WRITE;
        let mask = local | key_mask::REMOTE_READ | key_mask::REMOTE_WRITE | atomic;
        let mut context = Mkc::new();
        set_rights(context.set_lr(true), access);
        during(format!("changing key {:#x}", key.value), || self.change(key, pd, mask, context))
    }

    /// The queue comes back only on success, so a UMR that is late cannot meet another key.
    fn change(mut self, key: &mut Key, pd: &Arc<Pd>, mask: u64, mut context: Mkc) -> Result<Self> {
        context.set_pd(pd.number).set_qpn(ANY_QP).set_mkey_7_0(key.value as u8);
        // SAFETY: the last UMR has completed, so there is room, and this one names no memory.
        unsafe { self.sends.change_key(key.value, mask | key_mask::PD, &context) };
        self.sends.ring_doorbell();
        key.pds.push(pd.clone());
        self.complete()?;
        key.pds = vec![pd.clone()];
        Ok(self)
    }

    fn complete(&mut self) -> Result<()> {
        let adapter = self.pd.adapter();
        let deadline = adapter.runtime().deadline(TIMEOUT);
        loop {
            self.completions.progress();
            if let Some(entry) = self.completions.peek() {
                self.completions.consume();
                return match entry.outcome() {
                    Outcome::Sent => Ok(()),
                    _ => Err(Error::new(ErrorKind::Work(entry.error()), entry.error())),
                };
            }
            adapter.check()?;
            if adapter.runtime().now() >= deadline {
                let cause = format_args!("the device gave no answer in {TIMEOUT:?}");
                return Err(Error::new(ErrorKind::TimedOut, cause));
            }
            adapter.runtime().pause(POLL_INTERVAL);
        }
    }
}
