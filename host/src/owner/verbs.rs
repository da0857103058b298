//! One client's objects, by its handles.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use ferrib_hca::ipc::verbs::{Call, Created, Handle, QpRequest, QueuePlace};
use ferrib_hca::ipc::{Notifier, Request, check_limit, reply};
use ferrib_hca::provider::{
    ClientMemory, Key, KeyConfig, Migration, Pd, Provider, QpConfig, Srq, UserContext, UserCq,
    UserQp,
};
use ferrib_verbs::{Error, QpKind, Result, internal};
use ferrib_wire::{Gid, Qpn};

use super::Shared;
use super::events::{Route, Subscription};
use super::memory::Memory;
use crate::queue::Queue;
use crate::relay::Relay;
use crate::status::{Counts, ProcessStatus, QpStatus};

const MAX_PDS: usize = 16_384;
const MAX_KEYS: usize = 65_536;
/// Half of what all clients can have together.
const MAX_CQS: usize = 2048;
const MAX_SRQS: usize = 4096;
const MAX_QPS: usize = 16_384;
const MAX_ATTACHMENTS: usize = 1024;

/// In the order in which they are destroyed. Each queue's route comes first, since another queue
/// may get its number once it is destroyed.
pub(super) struct Verbs {
    relay: Option<Relay>,
    qps: BTreeMap<Handle, (Route, Arc<UserQp>)>,
    srqs: BTreeMap<Handle, (Route, Arc<dyn Srq>)>,
    cqs: BTreeMap<Handle, (Route, Arc<UserCq>)>,
    keys: BTreeMap<Handle, Box<dyn Key>>,
    pds: BTreeMap<Handle, Arc<dyn Pd>>,
    memory: Memory,
    qpns: BTreeSet<Qpn>,
    attachments: BTreeSet<(Handle, Gid)>,
    last_handle: Handle,
    context: UserContext,
    events: Subscription,
    client: u64,
    shared: Arc<Shared>,
}

fn find<T>(table: &BTreeMap<Handle, T>, handle: Handle) -> Result<&T> {
    table.get(&handle).ok_or_else(|| unknown(handle))
}

fn unknown(handle: Handle) -> Error {
    Error::invalid(format_args!("this client has no such object as {handle}"))
}

impl Verbs {
    pub fn open(client: u64, shared: &Arc<Shared>, notifier: Notifier) -> Result<Self> {
        let provider = internal::provider(&shared.device);
        let context = provider.create_client_context()?;
        let relay =
            context.doorbell_page().is_none().then(|| Relay::start(provider.registers(), true));
        Ok(Self {
            relay: relay.transpose().map_err(Error::system)?,
            qps: BTreeMap::new(),
            srqs: BTreeMap::new(),
            cqs: BTreeMap::new(),
            keys: BTreeMap::new(),
            pds: BTreeMap::new(),
            memory: Memory::new(provider.dma().clone()),
            qpns: BTreeSet::new(),
            attachments: BTreeSet::new(),
            last_handle: 0,
            context,
            events: shared.routes.subscribe(client, notifier),
            client,
            shared: shared.clone(),
        })
    }

    /// The reply to the first request, and the files that go with it.
    pub fn describe(&self, request: &Request) -> Result<(Vec<u8>, Vec<BorrowedFd<'_>>)> {
        let Call::Open = request.read()? else {
            return Err(Error::invalid("the adapter is not open"));
        };
        let (description, mut files) = self.context.describe_to_client()?;
        files.extend(self.relay.as_ref().map(Relay::file));
        Ok((description, files))
    }

    fn provider(&self) -> &dyn Provider {
        &**internal::provider(&self.shared.device)
    }

    pub fn has_qp(&self, qpn: Qpn) -> bool {
        self.qpns.contains(&qpn)
    }

    pub fn catch_up(&self) {
        self.relay.iter().for_each(Relay::catch_up);
    }

    fn qp(&self, handle: Handle) -> Result<&UserQp> {
        Ok(&find(&self.qps, handle)?.1)
    }

    pub fn serve(&mut self, request: &mut Request) -> Result<Vec<u8>> {
        let port = request.port;
        match request.read()? {
            Call::Open => Err(Error::invalid("the adapter is open already")),
            Call::NodeDescription => reply(self.provider().node_description()?),
            Call::Ticks => reply(self.provider().ticks()?),
            Call::Port => reply(self.provider().port(port)?),
            Call::Gid { index } => reply(self.provider().gid(port, index)?),
            Call::PKeys => reply(self.provider().pkeys(port)?),
            Call::SetCapabilities { set, clear } => {
                let capabilities = &self.shared.capabilities;
                reply(capabilities.change(self.provider(), (port, self.client), set, clear)?)
            }
            Call::ProcessMad { mad, check_keys } => {
                reply(self.provider().process_mad(port, &mad, check_keys)?)
            }
            Call::MapFile { offset, len } => {
                reply(self.memory.map_file(&request.take_file()?, offset, len)?)
            }
            Call::MapPages { address, len, is_writable } => {
                let process = self.relay.as_ref().map(|_| request.take_file()).transpose()?;
                reply(self.memory.map_pages(process, (address, len), is_writable)?)
            }
            Call::Pinned => {
                self.memory.note_pinned();
                reply(())
            }
            Call::Unmap { iova } => reply(self.memory.unmap(iova)?),
            Call::CreatePd => reply(self.create_pd()?),
            Call::CreateKey { pd, iova, len, start, access, is_relaxed } => {
                let (memory, offset) = self.memory.find(iova, len)?;
                let config = KeyConfig {
                    memory: memory.clone(),
                    range: offset..offset + len,
                    start,
                    access,
                    is_relaxed,
                };
                reply(self.create_key(pd, Some(config))?)
            }
            Call::CreateUnboundKey { pd } => reply(self.create_key(pd, None)?),
            Call::DisableKey { key } => {
                let key = self.keys.get_mut(&key).ok_or_else(|| unknown(key))?;
                reply(internal::provider(&self.shared.device).disable_key(&mut **key)?)
            }
            Call::CreateCq { completions, place } => reply(self.create_cq(completions, place)?),
            Call::ModerateCq { cq, count, microseconds } => {
                reply(find(&self.cqs, cq)?.1.cq().moderate(count, microseconds)?)
            }
            Call::CreateSrq { pd, receives, max_sges, place } => {
                reply(self.create_srq(pd, (receives, max_sges), place)?)
            }
            Call::SetSrqLimit { srq, limit } => reply(find(&self.srqs, srq)?.1.set_limit(limit)?),
            Call::SrqLimit { srq } => reply(find(&self.srqs, srq)?.1.limit()?),
            Call::CreateQp { pd, qp, place } => reply(self.create_qp(pd, &qp, place)?),
            Call::QueryQp { qp } => reply(self.qp(qp)?.qp().query()?),
            Call::ModifyQp { qp, change } => {
                let qp = self.qp(qp)?;
                qp.modify(&change, &Migration::default()).and_then(|()| reply(qp.qp().state()))
            }
            Call::Attach { qp, group } => {
                check_limit(self.attachments.len(), MAX_ATTACHMENTS, "attachments to groups")?;
                self.qp(qp)?.qp().attach(group)?;
                reply(_ = self.attachments.insert((qp, group)))
            }
            Call::Detach { qp, group } => {
                self.qp(qp)?.qp().detach(group)?;
                reply(_ = self.attachments.remove(&(qp, group)))
            }
            Call::Destroy { object } => {
                reply(self.destroy(object).and_then(|()| self.memory.check())?)
            }
        }
    }

    fn name(&mut self, number: u32) -> Created {
        self.last_handle += 1;
        Created { handle: self.last_handle, number }
    }

    fn create_pd(&mut self) -> Result<Created> {
        check_limit(self.pds.len(), MAX_PDS, "protection domains")?;
        let pd = self.provider().create_pd()?;
        let created = self.name(pd.number());
        self.pds.insert(created.handle, pd);
        Ok(created)
    }

    fn create_key(&mut self, pd: Handle, config: Option<KeyConfig>) -> Result<Created> {
        check_limit(self.keys.len(), MAX_KEYS, "keys")?;
        let pd = find(&self.pds, pd)?;
        let key = match config {
            Some(config) => self.provider().create_key(pd, config)?,
            None => self.provider().create_unbound_key(pd)?,
        };
        let created = self.name(key.value());
        self.keys.insert(created.handle, key);
        Ok(created)
    }

    fn create_cq(&mut self, completions: u32, place: QueuePlace) -> Result<Created> {
        check_limit(self.cqs.len(), MAX_CQS, "completion queues")?;
        let cq = Arc::new(self.context.create_client_cq(completions, place, &self.memory)?);
        let created = self.name(cq.cq().number());
        let route = self.events.route(Queue::Cq(created.number), created.handle, Some(cq.clone()));
        self.relay.iter().for_each(|relay| relay.add_cq(created.handle, &cq));
        self.cqs.insert(created.handle, (route, cq));
        Ok(created)
    }

    fn create_srq(&mut self, pd: Handle, sizes: (u32, u32), place: QueuePlace) -> Result<Created> {
        check_limit(self.srqs.len(), MAX_SRQS, "shared receive queues")?;
        let srq =
            self.context.create_client_srq(find(&self.pds, pd)?, sizes, place, &self.memory)?;
        let created = self.name(srq.number());
        let route = self.events.route(Queue::Srq(created.number), created.handle, None);
        self.srqs.insert(created.handle, (route, srq));
        Ok(created)
    }

    fn create_qp(&mut self, pd: Handle, request: &QpRequest, place: QueuePlace) -> Result<Created> {
        check_limit(self.qps.len(), MAX_QPS, "queue pairs")?;
        let QpRequest { kind, port, send_depth, receive_depth, max_sges, max_inline, .. } =
            *request;
        if matches!(kind, QpKind::Smi | QpKind::Gsi) {
            return Err(Error::unsupported(format_args!("the adapter's owner has {kind}")));
        }
        let srq = request.srq.map(|srq| find(&self.srqs, srq)).transpose()?;
        let config = QpConfig {
            kind,
            port,
            send_cq: find(&self.cqs, request.send_cq)?.1.cq(),
            receive_cq: find(&self.cqs, request.receive_cq)?.1.cq(),
            send_depth,
            receive_depth,
            max_sges,
            max_inline,
            inline_receives: request.inline_receives,
            srq: srq.map(|(_, srq)| srq.clone()),
            sends_as_qp1: false,
        };
        let qp =
            self.context.create_client_qp(find(&self.pds, pd)?, &config, place, &self.memory)?;
        let qp = Arc::new(qp);
        let created = self.name(qp.qp().number().get());
        let route = self.events.route(Queue::Qp(created.number), created.handle, None);
        self.relay.iter().for_each(|relay| relay.add_qp(created.handle, &qp));
        self.qpns.insert(qp.qp().number());
        self.qps.insert(created.handle, (route, qp));
        Ok(created)
    }

    fn destroy(&mut self, handle: Handle) -> Result<()> {
        if let Some(key) = self.keys.remove(&handle) {
            return key.destroy();
        }
        if let Some(entry) = self.qps.remove(&handle) {
            self.relay.iter().for_each(|relay| relay.remove_qp(handle));
            self.qpns.remove(&entry.1.qp().number());
            self.attachments.retain(|&(qp, _)| qp != handle);
            return Ok(());
        }
        // Whatever names an object has a reference to it. Looking at a CQ's takes one more.
        let references = (self.pds.get(&handle).map(Arc::strong_count))
            .or(self.srqs.get(&handle).map(|(_, srq)| Arc::strong_count(srq)))
            .or(self.cqs.get(&handle).map(|(_, cq)| Arc::strong_count(&cq.cq()) - 1));
        if references.ok_or_else(|| unknown(handle))? > 1 {
            return Err(Error::invalid(format_args!("object {handle} is in use")));
        }
        self.relay.iter().for_each(|relay| relay.remove_cq(handle));
        self.cqs.remove(&handle);
        self.srqs.remove(&handle);
        self.pds.remove(&handle);
        Ok(())
    }

    pub fn report(&self, status: &mut ProcessStatus) {
        let Self { pds, keys, cqs, srqs, .. } = self;
        status.counts =
            Counts { pds: pds.len(), keys: keys.len(), cqs: cqs.len(), srqs: srqs.len() };
        status.pinned = self.memory.bytes();
        status.qps = self.qps.values().map(|(_, qp)| QpStatus::of(qp.qp())).collect();
    }

    pub fn end(self, has_died: bool) {
        if !has_died {
            self.memory.retire_latest();
        }
    }
}

impl Drop for Verbs {
    fn drop(&mut self) {
        self.shared.capabilities.withdraw(self.provider(), self.client);
    }
}
