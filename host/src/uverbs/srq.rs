//! Shared receive queues.

use std::rc::Rc;

use rustix::io::Errno;

use super::Context;
use super::abi::{CreateSrq, CreateSrqResponse, CreateXsrq, Handle, ModifySrq, QuerySrqResponse};
use super::command::DriverData;
use super::objects::{Srq, XrcMembership};
use crate::call::{Call, errno};
use crate::queue::Queue;
use crate::{Result, protocol};

/// `enum ibv_srq_type`. Tag matching is not offered.
const BASIC: u32 = 0;
const XRC: u32 = 1;
/// `enum ibv_srq_attr_mask`.
const MAX_WR: u32 = 1 << 0;
const LIMIT: u32 = 1 << 1;

impl Context {
    pub(super) fn create_typed_srq(
        &mut self,
        call: &Call<'_>,
        request: CreateXsrq,
        data: &mut DriverData<'_>,
    ) -> Result<CreateSrqResponse> {
        let CreateXsrq { user_handle, pd_handle, max_wr, max_sge, srq_limit, .. } = request;
        let xrc = match request.srq_type {
            BASIC => None,
            XRC => {
                let domain = Rc::clone(self.objects.xrc_domains.get(request.xrcd_handle)?);
                let cq = Rc::clone(self.objects.cqs.get(request.cq_handle)?);
                // No QP of this program need ever name that CQ.
                self.watch(call, protocol::WATCH_CQ, cq.user_handle)?;
                Some((domain, cq))
            }
            _ => return Err(Errno::OPNOTSUPP),
        };
        let request = CreateSrq { user_handle, pd_handle, max_wr, max_sge, srq_limit };
        self.create_srq(call, request, xrc, data)
    }

    pub(super) fn create_srq(
        &mut self,
        call: &Call<'_>,
        request: CreateSrq,
        xrc: Option<XrcMembership>,
        data: &mut DriverData<'_>,
    ) -> Result<CreateSrqResponse> {
        let CreateSrq { max_wr, max_sge, .. } = request;
        let pd = Rc::clone(self.objects.pds.get(request.pd_handle)?);
        let membership = xrc.as_ref().map(|(domain, cq)| (&domain.0.hardware, &*cq.queue));
        let queue = self.pages.for_queue(call, data, |data| {
            self.user.create_srq(&pd.0, (max_wr, max_sge), membership, data)
        })?;
        let srqn = if xrc.is_some() { queue.number() } else { 0 };
        let number = Queue::Srq(queue.number());
        let route = self.adapter.routes.add(number, request.user_handle, &self.events, None);
        let max_receives = (max_wr + 1).next_power_of_two() - 1;
        let srq = Srq { route, queue, max_receives, max_sges: max_sge, xrc, _pd: pd };
        let srq_handle = self.objects.srqs.insert(Rc::new(srq))?;
        Ok(CreateSrqResponse { srq_handle, max_wr: max_receives, max_sge, srqn })
    }

    pub(super) fn modify_srq(&self, request: ModifySrq) -> Result<()> {
        let srq = self.objects.srqs.get(request.srq_handle)?;
        if request.attr_mask & MAX_WR != 0 {
            return Err(Errno::INVAL);
        }
        if request.attr_mask & LIMIT != 0 {
            srq.queue.set_limit(request.srq_limit).map_err(errno)?;
        }
        Ok(())
    }

    pub(super) fn query_srq(&self, Handle { handle, .. }: Handle) -> Result<QuerySrqResponse> {
        let srq = self.objects.srqs.get(handle)?;
        let srq_limit = srq.queue.limit().map_err(errno)?;
        Ok(QuerySrqResponse {
            max_wr: srq.max_receives,
            max_sge: srq.max_sges,
            srq_limit,
            reserved: 0,
        })
    }

    /// Returns how many of its events the program has read.
    pub(super) fn destroy_srq(&mut self, Handle { handle, .. }: Handle) -> Result<u32> {
        let (events, _) = self.objects.srqs.get_unused(handle)?.route.close()?;
        self.objects.srqs.remove(handle)?;
        Ok(events)
    }
}
