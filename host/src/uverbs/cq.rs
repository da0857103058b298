//! Completion queues and their channels.

use std::os::fd::AsFd;
use std::rc::Rc;
use std::sync::Arc;

use rustix::fs::fstat;
use rustix::io::Errno;

use super::Context;
use super::abi::{
    CreateCq, CreateCqResponse, DestroyCqResponse, ExCreateCq, Handle, ModifyCq, ResizeCq,
    ResizeCqResponse,
};
use super::command::DriverData;
use super::events::Channel;
use super::objects::Cq;
use crate::Result;
use crate::call::{Call, errno};
use crate::queue::Queue;
use ferrib_hca::provider::MAX_USER_CQS;

/// It needs nothing: every completion has room for its time.
const TIMESTAMP_COMPLETION: u32 = 1 << 0;
const IGNORE_OVERRUN: u32 = 1 << 1;
/// The one bit of a modification's mask.
const MODERATE: u32 = 1;

impl Context {
    pub(super) fn create_channel(&mut self, call: &Call<'_>) -> Result<i32> {
        self.channels.retain(|_, channel| !channel.is_closed());
        if self.channels.len() >= MAX_USER_CQS as usize {
            return Err(Errno::NOMEM);
        }
        let (channel, reader) = Channel::new()?;
        self.channels.insert(fstat(&reader)?.st_ino, channel);
        call.give_file(reader.as_fd())
    }

    pub(super) fn create_cq_extended(
        &mut self,
        call: &Call<'_>,
        request: ExCreateCq,
        data: &mut DriverData<'_>,
    ) -> Result<CreateCqResponse> {
        if request.base.comp_mask != 0 || request.reserved != 0 {
            return Err(Errno::INVAL);
        }
        self.create_cq(call, request.base, request.flags, data)
    }

    pub(super) fn create_cq(
        &mut self,
        call: &Call<'_>,
        request: CreateCq,
        flags: u32,
        data: &mut DriverData<'_>,
    ) -> Result<CreateCqResponse> {
        if request.comp_vector != 0 {
            return Err(Errno::INVAL);
        }
        if flags & !(TIMESTAMP_COMPLETION | IGNORE_OVERRUN) != 0 {
            return Err(Errno::OPNOTSUPP);
        }
        let channel = (request.comp_channel >= 0).then(|| self.channel(call, request.comp_channel));
        let channel = channel.transpose()?;
        let create = |data: ferrib_hca::provider::UserData<'_>| {
            self.user.create_cq(request.cqe, flags & IGNORE_OVERRUN != 0, data)
        };
        let queue = Arc::new(self.pages.for_queue(call, data, create)?);
        let number = Queue::Cq(queue.cq().number());
        let completions = channel.map(|channel| (channel, Arc::clone(&queue)));
        let route = self.adapter.routes.add(number, request.user_handle, &self.events, completions);
        let cq = Cq { route, queue: Arc::clone(&queue), user_handle: request.user_handle };
        let cq_handle = self.objects.cqs.insert(Rc::new(cq))?;
        self.relay.iter().for_each(|relay| relay.add_cq(cq_handle, &queue));
        Ok(CreateCqResponse { cq_handle, cqe: queue.capacity() })
    }

    fn channel(&self, call: &Call<'_>, descriptor: i32) -> Result<Arc<Channel>> {
        let inode = fstat(call.borrow_file(descriptor)?)?.st_ino;
        self.channels.get(&inode).cloned().ok_or(Errno::BADF)
    }

    pub(super) fn resize_cq(
        &mut self,
        call: &Call<'_>,
        request: ResizeCq,
        data: &mut DriverData<'_>,
    ) -> Result<ResizeCqResponse> {
        let queue = &self.objects.cqs.get(request.cq_handle)?.queue;
        self.pages.for_queue(call, data, |data| self.user.resize_cq(queue, request.cqe, data))?;
        Ok(ResizeCqResponse { cqe: queue.capacity(), reserved: 0 })
    }

    pub(super) fn modify_cq(&self, request: ModifyCq) -> Result<()> {
        if request.attr_mask == 0 || request.reserved != 0 {
            return Err(Errno::INVAL);
        }
        if request.attr_mask > MODERATE {
            return Err(Errno::OPNOTSUPP);
        }
        let cq = self.objects.cqs.get(request.cq_handle)?.queue.cq();
        cq.moderate(request.cq_count, request.cq_period).map_err(errno)
    }

    pub(super) fn destroy_cq(
        &mut self,
        Handle { handle, .. }: Handle,
    ) -> Result<DestroyCqResponse> {
        let (async_events_reported, comp_events_reported) =
            self.objects.cqs.get_unused(handle)?.route.close()?;
        self.relay.iter().for_each(|relay| relay.remove_cq(handle));
        self.objects.cqs.remove(handle)?;
        Ok(DestroyCqResponse { comp_events_reported, async_events_reported })
    }
}
