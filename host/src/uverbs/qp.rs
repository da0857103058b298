//! Creates and destroys queue pairs, and attaches them to multicast groups.

use std::any::Any;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;

use ferrib_hca::provider::{QpConfig, UserQp};
use ferrib_verbs::{LinkLayer, QpKind};
use ferrib_wire::{Gid, Lid};
use rustix::io::Errno;

use super::Context;
use super::abi::{CreateQp, CreateQpResponse, ExCreateQp, Handle, Multicast};
use super::command::DriverData;
use super::objects::Qp;
use crate::Result;
use crate::call::{Call, errno};
use crate::queue::Queue;

const BLOCK_MULTICAST_LOOPBACK: u32 = 1 << 1;

/// The kind that `enum ibv_qp_type` means.
pub(super) fn kind(code: u8) -> Result<QpKind> {
    match code {
        2 => Ok(QpKind::Reliable),
        3 => Ok(QpKind::Unreliable),
        4 => Ok(QpKind::Datagram),
        9 => Ok(QpKind::XrcInitiator),
        10 => Ok(QpKind::XrcTarget),
        // Raw packets, and the driver's own kinds.
        8 | 0xff => Err(Errno::OPNOTSUPP),
        _ => Err(Errno::INVAL),
    }
}

impl Context {
    pub(super) fn create_qp_extended(
        &mut self,
        call: &Call<'_>,
        request: ExCreateQp,
        data: &mut DriverData<'_>,
    ) -> Result<CreateQpResponse> {
        if request.comp_mask != 0 || request.create_flags & !BLOCK_MULTICAST_LOOPBACK != 0 {
            return Err(Errno::OPNOTSUPP);
        }
        self.create_qp(call, request.base, request.create_flags, data)
    }

    pub(super) fn create_qp(
        &mut self,
        call: &Call<'_>,
        mut request: CreateQp,
        flags: u32,
        data: &mut DriverData<'_>,
    ) -> Result<CreateQpResponse> {
        let kind = kind(request.qp_type)?;
        if kind == QpKind::XrcTarget {
            return self.create_xrc_target(request);
        }
        if kind == QpKind::XrcInitiator {
            // It receives nothing.
            request.is_srq = 0;
            request.recv_cq_handle = request.send_cq_handle;
        }
        let objects = &self.objects;
        let srq = (request.is_srq != 0).then(|| objects.srqs.get(request.srq_handle).cloned());
        let srq = srq.transpose()?;
        if srq.as_ref().is_some_and(|srq| srq.xrc.is_some()) {
            return Err(Errno::INVAL);
        }
        let receive_cq = Rc::clone(objects.cqs.get(request.recv_cq_handle)?);
        let send_cq = Rc::clone(objects.cqs.get(request.send_cq_handle)?);
        let pd = Rc::clone(objects.pds.get(request.pd_handle)?);
        let capacity = request.capacity;
        let config = QpConfig {
            kind,
            port: self.adapter.port.number(),
            send_cq: send_cq.queue.cq(),
            receive_cq: receive_cq.queue.cq(),
            send_depth: capacity.max_send_wr,
            receive_depth: capacity.max_recv_wr,
            max_sges: capacity.max_send_sge.max(capacity.max_recv_sge),
            max_inline: capacity.max_inline_data,
            // The library says so in its own part of the command.
            inline_receives: false,
            srq: srq.as_ref().map(|srq| Arc::clone(&srq.queue)),
            sends_as_qp1: false,
        };
        let queue = self
            .pages
            .for_queue(call, data, |data| self.user.create_qp(&pd.0, &config, flags != 0, data));
        let mut uses: Vec<Rc<dyn Any>> = vec![pd, send_cq, receive_cq];
        uses.extend(srq.map(|srq| srq as _));
        self.add_qp(Arc::new(queue?), request, uses)
    }

    /// Gives the program a handle to `queue`, which keeps the objects that it `uses`.
    pub(super) fn add_qp(
        &mut self,
        queue: Arc<UserQp>,
        mut request: CreateQp,
        uses: Vec<Rc<dyn Any>>,
    ) -> Result<CreateQpResponse> {
        if queue.receive_capacity() == (0, 0) {
            request.capacity.max_recv_wr = 0;
            request.capacity.max_recv_sge = 0;
        }
        let qpn = queue.qp().number().get();
        let qp_handle = self.objects.qps.insert(Qp {
            route: self.adapter.routes.add(Queue::Qp(qpn), request.user_handle, &self.events, None),
            queue: Arc::clone(&queue),
            request,
            state: queue.qp().state(),
            groups: BTreeSet::new(),
            _uses: uses,
        })?;
        self.usage.add_qp(qp_handle, &queue);
        self.relay.iter().for_each(|relay| relay.add_qp(qp_handle, &queue));
        Ok(CreateQpResponse { qp_handle, qpn, capacity: request.capacity, reserved: 0 })
    }

    /// Returns how many of its events the program has read.
    pub(super) fn destroy_qp(&mut self, Handle { handle, .. }: Handle) -> Result<u32> {
        let qp = self.objects.qps.get(handle)?;
        if !qp.groups.is_empty() {
            return Err(Errno::BUSY);
        }
        let (events, _) = qp.route.close()?;
        self.usage.remove_qp(handle);
        self.relay.iter().for_each(|relay| relay.remove_qp(handle));
        self.objects.qps.remove(handle)?;
        Ok(events)
    }

    pub(super) fn attach(
        &mut self,
        Multicast { gid, qp_handle, mlid, .. }: Multicast,
    ) -> Result<()> {
        let qp = self.objects.qps.get_mut(qp_handle)?;
        if self.adapter.port.link_layer() == LinkLayer::InfiniBand && !Lid::new(mlid).is_multicast()
        {
            return Err(Errno::INVAL);
        }
        qp.queue.qp().attach(Gid(gid)).map_err(errno)?;
        qp.groups.insert((Gid(gid), mlid));
        Ok(())
    }

    pub(super) fn detach(
        &mut self,
        Multicast { gid, qp_handle, mlid, .. }: Multicast,
    ) -> Result<()> {
        let qp = self.objects.qps.get_mut(qp_handle)?;
        let group = Gid(gid);
        if !qp.groups.remove(&(group, mlid)) {
            return Err(Errno::INVAL);
        }
        if qp.groups.range((group, 0)..=(group, u16::MAX)).next().is_some() {
            return Ok(());
        }
        qp.queue.qp().detach(group).map_err(errno)
    }
}
