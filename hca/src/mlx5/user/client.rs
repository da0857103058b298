//! The queues of a client, which lays them out by the same rules as this driver.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use super::{UserContext, UserCq, UserQp};
use crate::error::during;
use crate::ipc::encode;
use crate::ipc::verbs::QueuePlace;
use crate::mlx5::client::{Description, Registers};
use crate::mlx5::layout::segments::Cqe;
use crate::mlx5::layout::{ADAPTER_PAGE_LEN, Cqc};
use crate::mlx5::qp::{Producer, Sizes};
use crate::mlx5::queue_memory::QueueMemory;
use crate::mlx5::{Cq, Qp, Srq};
use crate::provider::{self, ClientMemory, QpConfig};
use crate::{Error, Result};

impl UserContext {
    /// The reply to a client's first request, and on a card the files that go with it.
    pub fn describe_to_client(&self) -> Result<(Vec<u8>, Vec<BorrowedFd<'_>>)> {
        let adapter = &self.adapter;
        let files = adapter.firmware.function.bus.files();
        let ports = (1..=adapter.ports.count()).map(|number| adapter.ports.get(number));
        let description = Description {
            attributes: adapter.attributes().clone(),
            capabilities: adapter.capabilities.clone(),
            terminator: adapter.terminator,
            grh_required: ports.map(|port| Ok(port?.grh_required)).collect::<Result<_>>()?,
            registers: files.map(|files| Registers {
                doorbells: files.bar + self.uar.offset as u64,
                config: files.config,
            }),
        };
        Ok((encode(&description), files.iter().flat_map(|it| [it.device, it.container]).collect()))
    }

    /// A client's CQ for at least `completions`.
    pub fn create_client_cq(
        &self,
        completions: u32,
        place: QueuePlace,
        memory: &dyn ClientMemory,
    ) -> Result<UserCq> {
        during("creating a completion queue", || {
            let entries = Cq::entries(completions, self.adapter.attributes())?;
            let memory = self.find_queue(memory, place, entries as usize * size_of::<Cqe>())?;
            UserCq::create(self, *Cqc::new().set_log_cq_size(entries.ilog2() as u8), memory)
        })
    }

    /// A client's SRQ for at least `receives`.
    pub fn create_client_srq(
        &self,
        pd: &Arc<dyn provider::Pd>,
        (receives, max_sges): (u32, u32),
        place: QueuePlace,
        memory: &dyn ClientMemory,
    ) -> Result<Arc<dyn provider::Srq>> {
        let find = |len| self.find_queue(memory, place, len);
        Ok(Srq::with_memory(&self.adapter.own_pd(pd)?, receives.max(1), max_sges, None, find)?)
    }

    /// A client's QP, in the state RESET.
    pub fn create_client_qp(
        &self,
        pd: &Arc<dyn provider::Pd>,
        config: &QpConfig,
        place: QueuePlace,
        memory: &dyn ClientMemory,
    ) -> Result<UserQp> {
        let adapter = &self.adapter;
        let producer = Producer::Client { uar: self.uar.number };
        let queues = adapter.own_queues(config)?;
        let qp = Qp::with_memory(&adapter.own_pd(pd)?, config, queues, producer, || {
            let sizes = Sizes::new(config, adapter.attributes(), &adapter.capabilities)?;
            Ok((sizes, self.find_queue(memory, place, sizes.ring_len())?))
        })?;
        Ok(UserQp::new(qp, self.clone()))
    }

    fn find_queue(
        &self,
        memory: &dyn ClientMemory,
        place: QueuePlace,
        ring_len: usize,
    ) -> Result<QueueMemory> {
        let find = |iova: crate::bus::Iova, len: usize, align: usize| {
            let (mapping, offset) = memory.find(iova, len)?;
            // Relaying a doorbell takes a look at the queue.
            let is_reachable = mapping.is_here() || self.doorbell_page().is_some();
            if !(iova.0.is_multiple_of(align as u64) && is_reachable) {
                return Err(Error::invalid("its ring or its doorbell record is misplaced"));
            }
            Ok(Arc::new(mapping.part(offset, len)))
        };
        let ring_len = ring_len.max(1).next_multiple_of(ADAPTER_PAGE_LEN);
        Ok(QueueMemory {
            ring: find(place.ring, ring_len, ADAPTER_PAGE_LEN)?,
            record: find(place.record, QueueMemory::RECORD_LEN, QueueMemory::RECORD_LEN)?,
        })
    }
}
