//! `/dev/infiniband/uverbs0`: the commands of libibverbs, with Linux's checks and error numbers.
//!
//! The program's own libmlx5 posts and polls, so no data passes through here.
//!
//! | Module | Job |
//! |---|---|
//! | `abi`, `command` | What commands look like |
//! | `objects` | A context's handles |
//! | `device`, `memory`, `address`, `cq`, `srq`, `qp`, `modify`, `xrc` | The commands |
//! | `pages` | The program's memory, as the adapter gets it |
//! | `events` | Takes the adapter's events to the programs' descriptors |
//! | `usage` | What `ferrib status` shows |

pub mod abi;
mod address;
mod command;
mod cq;
mod device;
mod events;
mod memory;
mod modify;
mod objects;
mod pages;
mod qp;
mod srq;
#[cfg(test)]
mod tests;
mod usage;
mod xrc;

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::sync::Arc;

use command::{Command, DriverData};
use events::{Channel, Routes};
use ferrib_hca::ipc::doorbells::Doorbells;
use ferrib_hca::page_size;
use ferrib_hca::provider::{Provider, UserContext};
use ferrib_verbs::internal::services::{self, ServiceHandle};
use ferrib_verbs::{Port, internal};
use objects::Objects;
use pages::Pages;
use rustix::io::Errno;
use usage::SharedUsage;

use crate::call::{Call, errno, no_memory};
use crate::relay::Relay;
use crate::server::{DeviceFile, Reporter};
use crate::{Result, protocol};

/// The port that is served, and what all contexts on it share.
pub struct Adapter {
    _router: ServiceHandle,
    routes: Routes,
    xrc_domains: xrc::Domains,
    port: Port,
}

impl Adapter {
    pub fn new(port: &Port) -> Arc<Self> {
        let routes = Routes::default();
        let _router = services::start(port.device(), routes.clone());
        Arc::new(Self { _router, routes, xrc_domains: xrc::Domains::default(), port: port.clone() })
    }

    fn provider(&self) -> &dyn Provider {
        &**internal::provider(self.port.device())
    }
}

/// One opening of the device file.
pub struct File {
    adapter: Arc<Adapter>,
    /// The first command makes it.
    context: Option<Context>,
    usage: SharedUsage,
}

impl File {
    pub fn new(adapter: &Arc<Adapter>) -> Self {
        Self { adapter: Arc::clone(adapter), context: None, usage: SharedUsage::default() }
    }

    fn get_context(
        &mut self,
        call: &Call<'_>,
        data: &mut DriverData<'_>,
    ) -> Result<abi::GetContextResponse> {
        let provider = self.adapter.provider();
        let user = provider.create_user_context(data.request, &mut data.response).map_err(errno)?;
        let relay =
            user.doorbell_page().is_none().then(|| Relay::start(provider.registers(), false));
        let relay = relay.transpose().map_err(no_memory)?;
        let (events, reader) = Channel::new()?;
        let async_fd = call.give_file(reader.as_fd())?;
        self.adapter.routes.subscribe(&events);
        self.context = Some(Context {
            relay,
            relay_page: None,
            usage: self.usage.clone(),
            objects: Objects::default(),
            pages: Pages::new(provider.dma().clone(), self.usage.clone()),
            channels: BTreeMap::new(),
            events,
            user,
            adapter: Arc::clone(&self.adapter),
        });
        Ok(abi::GetContextResponse { async_fd, num_comp_vectors: 1 })
    }
}

impl DeviceFile for File {
    fn write(&mut self, call: &Call<'_>, bytes: &[u8]) -> Result<()> {
        let command = Command::parse(call, bytes)?;
        match (&mut self.context, command.code()) {
            (None, abi::command::GET_CONTEXT) => {
                command.run(|(), data| self.get_context(call, data))
            }
            (None, _) | (_, abi::command::GET_CONTEXT) => Err(Errno::INVAL),
            (Some(context), code) => {
                use abi::command::{DESTROY_CQ, DESTROY_QP, DESTROY_SRQ, RESIZE_CQ};
                context.relay.iter().for_each(Relay::catch_up);
                let outcome = context.execute(call, &command);
                context.usage.update(&context.objects);
                let frees_a_ring =
                    matches!(code, DESTROY_CQ | DESTROY_QP | DESTROY_SRQ | RESIZE_CQ);
                if outcome.is_err() || frees_a_ring {
                    context.pages.give_back_unused(call, code == RESIZE_CQ);
                }
                outcome
            }
        }
    }

    fn mmap(&mut self, call: &Call<'_>, offset: u64, len: u64) -> Result<u64> {
        let context = self.context.as_mut().ok_or(Errno::INVAL)?;
        if !context.user.is_doorbell_page(offset) || len != page_size() as u64 {
            return Err(Errno::INVAL);
        }
        if let Some(relay) = &context.relay {
            let (address, _) = call.caller.order(protocol::MAP, [0, len, 0], Some(relay.file()))?;
            context.relay_page.get_or_insert(address);
            return Ok(address);
        }
        let (file, offset) = context.user.doorbell_page().ok_or(Errno::IO)?;
        Ok(call.caller.order(protocol::MAP, [0, len, offset], Some(file))?.0)
    }

    fn reporter(&self) -> Reporter {
        let usage = self.usage.clone();
        Box::new(move |status| usage.report(status))
    }

    fn munmap(&mut self, address: u64, len: u64) {
        self.context.iter().for_each(|context| context.pages.exclude(address, len));
    }

    fn is_registered(&self, address: u64, len: u64) -> bool {
        self.context.as_ref().is_some_and(|context| context.pages.is_registered(address, len))
    }
}

/// All that a program has made through one file: `ibv_context`.
struct Context {
    /// First, since it holds the queues too.
    relay: Option<Relay>,
    /// Where the program has mapped the relay's page.
    relay_page: Option<u64>,
    usage: SharedUsage,
    objects: Objects,
    pages: Pages,
    /// The completion channels, by the inode of their pipes.
    channels: BTreeMap<u64, Arc<Channel>>,
    /// For asynchronous events.
    events: Arc<Channel>,
    user: UserContext,
    adapter: Arc<Adapter>,
}

impl Context {
    /// Gives one of the orders after which the program marks what it does to a queue.
    fn watch(&self, call: &Call<'_>, order: u32, object: u64) -> Result<()> {
        if let (Some(relay), Some(page)) = (&self.relay, self.relay_page) {
            let doorbells = page.wrapping_add(Doorbells::OFFSET as u64);
            let (reads_timestamps, _) = call.caller.order(order, [object, doorbells], None)?;
            if reads_timestamps != 0 {
                self.adapter.port.device().clock().map_err(errno)?;
            }
            // A CQ may have been armed already.
            relay.ring_all();
        }
        Ok(())
    }

    fn execute(&mut self, call: &Call<'_>, command: &Command<'_>) -> Result<()> {
        use abi::command::*;
        match command.code() {
            QUERY_DEVICE => command.run(|(), _| self.query_device()),
            EX_QUERY_DEVICE => {
                command.run_extended(8, |request, _| self.query_device_extended(request))
            }
            QUERY_PORT => command.run(|request, _| self.query_port(request)),
            ALLOC_PD => command.run(|(), data| self.create_pd(data)),
            DEALLOC_PD => command.run(|handle, _| self.objects.pds.remove_unused(handle).map(drop)),
            REG_MR => command.run(|request, _| self.register(call, request)),
            REREG_MR => command.run(|request, _| self.reregister(call, request)),
            ALLOC_MW => command.run(|request, _| self.create_window(request)),
            DEALLOC_MW => command.run(|handle, _| self.destroy_window(handle)),
            OPEN_XRCD => command.run(|request, _| self.open_xrc_domain(call, request)),
            CLOSE_XRCD => {
                command.run(|handle, _| self.objects.xrc_domains.remove_unused(handle).map(drop))
            }
            OPEN_QP => command.run(|request, _| self.open_xrc_target(request)),
            DEREG_MR => command.run(|handle, _| self.deregister(handle)),
            CREATE_AH => command.run(|request, data| self.create_ah(request, data)),
            DESTROY_AH => command.run(|handle, _| self.objects.ahs.remove(handle).map(drop)),
            CREATE_COMP_CHANNEL => command.run(|(), _| self.create_channel(call)),
            CREATE_CQ => command.run(|request, data| self.create_cq(call, request, 0, data)),
            EX_CREATE_CQ => command.run_extended(size_of::<abi::ExCreateCq>(), |request, data| {
                Ok((self.create_cq_extended(call, request, data)?, ()))
            }),
            EX_MODIFY_CQ => command.run_extended(size_of::<abi::ModifyCq>(), |request, _| {
                Ok((self.modify_cq(request)?, ()))
            }),
            RESIZE_CQ => command.run(|request, data| self.resize_cq(call, request, data)),
            DESTROY_CQ => command.run(|request, _| self.destroy_cq(request)),
            CREATE_SRQ => command.run(|request, data| self.create_srq(call, request, None, data)),
            CREATE_XSRQ => command.run(|request, data| self.create_typed_srq(call, request, data)),
            MODIFY_SRQ => command.run(|request, _| self.modify_srq(request)),
            QUERY_SRQ => command.run(|request, _| self.query_srq(request)),
            DESTROY_SRQ => command.run(|request, _| self.destroy_srq(request)),
            CREATE_QP => command.run(|request, data| self.create_qp(call, request, 0, data)),
            EX_CREATE_QP => command
                .run_extended(size_of::<abi::CreateQp>() + 4, |request, data| {
                    Ok((self.create_qp_extended(call, request, data)?, ()))
                }),
            QUERY_QP => command.run(|request, _| self.query_qp(request)),
            MODIFY_QP => command.run(|request, _| self.modify_qp(call, request)),
            EX_MODIFY_QP => command.run_extended(size_of::<abi::ModifyQp>(), |request, _| {
                Ok((self.modify_qp(call, request)?, ()))
            }),
            DESTROY_QP => command.run(|request, _| self.destroy_qp(request)),
            ATTACH_MCAST => command.run(|request, _| self.attach(request)),
            DETACH_MCAST => command.run(|request, _| self.detach(request)),
            code => {
                tracing::info!(
                    "a program has given the verbs command {code:#x}, which is not offered"
                );
                Err(Errno::OPNOTSUPP)
            }
        }
    }
}
