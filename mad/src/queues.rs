//! QP0 and QP1: MADs in and out of verbs.

use std::collections::BTreeMap;

use ferrib_verbs::internal;
use ferrib_verbs::{
    BufferPool, Completion, CompletionQueue, DATAGRAM_HEADER_LEN, GlobalRoute, Port,
    ProtectionDomain, QpKind, QueuePair, SendRequest,
};
use ferrib_wire::mad::{Mad, Record};
use ferrib_wire::{Gid, QKey, Qpn};

use crate::cached_port::CachedPort;
use crate::internal::Global;
use crate::{Address, Error, Result};

/// As deep as Linux's: a datagram that finds no buffer is lost.
const GSI_RECEIVES: u32 = 512;
const SMI_RECEIVES: u32 = 128;
/// Shared by all queue pairs, so a send that has a buffer also has room.
const SENDS: u32 = 32;
/// A queue pair sends with one P_Key. This many partitions beside the first have one at a time.
const MAX_PARTITIONS: u32 = 8;
/// The entries of the GID table that a source is looked for in.
const GIDS: u8 = 16;

/// What a queue pair is for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Role {
    Smi,
    /// QP1 itself, which receives for every partition.
    Qp1,
    /// A datagram queue pair that sends in QP1's name. That of entry 0 is always there.
    Sender {
        pkey_index: u16,
    },
}

const FIRST_SENDER: Role = Role::Sender { pkey_index: 0 };

pub(crate) struct Queues {
    port: Port,
    pd: ProtectionDomain,
    cq: CompletionQueue,
    qps: BTreeMap<Role, QueuePair>,
    send_buffers: BufferPool,
}

/// `to` in the form that verbs take, on InfiniBand.
pub(crate) fn route(port: &Port, cached: &CachedPort, to: &Address) -> ferrib_verbs::Address {
    let mut address = ferrib_verbs::Address::new(to.lid).with_service_level(to.sl);
    address.path_bits = to.path_bits & !(u8::MAX << cached.lmc.min(7));
    address.rate = to.rate;
    address.global = to.global.map(|global| {
        let mut route = GlobalRoute::new(global.dgid);
        route.hop_limit = global.hop_limit;
        route.traffic_class = global.traffic_class;
        route.flow_label = global.flow_label;
        // An unused entry of an InfiniBand port's table reads as the prefix and a GUID of 0.
        let is_unused = !cached.ethernet && global.sgid.guid().get() == 0;
        if !is_unused && ![Gid::default(), cached.gid].contains(&global.sgid) {
            let ours = |&index: &u8| port.gid(index).is_ok_and(|gid| gid == global.sgid);
            route.source_index = (0..GIDS).find(ours).unwrap_or(0);
        }
        route
    });
    address
}

/// `to` on either link layer; `None` while a neighbour's MAC address is being looked for.
fn resolve(
    port: &Port,
    cached: &CachedPort,
    to: &Address,
) -> Result<Option<ferrib_verbs::Address>> {
    let Some(global) = to.global.filter(|_| cached.ethernet) else {
        cached.require_infiniband("a LID")?;
        return Ok(Some(route(port, cached, to)));
    };
    let source = (global.sgid != Gid::default()).then(|| global.sgid.to_ip());
    Ok(internal::try_resolve(port, global.dgid.to_ip(), source)?)
}

/// The address that reaches the sender of a received MAD.
fn source(completion: &Completion) -> Option<Address> {
    let sender = completion.sender()?;
    let from = sender.address;
    let mut address = Address::from_lid(from.lid).with_sl(from.service_level);
    address.path_bits = from.path_bits;
    address.qpn = sender.qpn;
    address.pkey = internal::received_pkey(completion).unwrap_or(address.pkey);
    address.global = from.global.map(|route| Global {
        sgid: sender.sent_to.unwrap_or_default(),
        traffic_class: route.traffic_class,
        flow_label: route.flow_label,
        ..Global::to(route.gid)
    });
    Some(address)
}

impl Queues {
    pub fn open(port: Port) -> Result<Self> {
        let device = port.device();
        let has_smi = port.attributes()?.has_smi;
        let pd = device.create_pd()?;
        let entries = GSI_RECEIVES + SMI_RECEIVES + (MAX_PARTITIONS + 4) * SENDS;
        let cq = internal::create_service_cq(device, entries)?;
        let send_buffers = pd.pool(Mad::SIZE, SENDS as usize)?;
        let mut queues = Self { port, pd, cq, qps: BTreeMap::new(), send_buffers };
        // Like Linux, never send on QP1 itself where other queue pairs can send in its name.
        if queues.port.device().attributes().sends_as_qp1 {
            queues.open_qp(Role::Qp1, QpKind::Gsi, 1, GSI_RECEIVES)?;
            queues.open_sender(0)?;
        } else {
            queues.open_qp(Role::Qp1, QpKind::Gsi, SENDS, GSI_RECEIVES)?;
        }
        if has_smi {
            queues.open_qp(Role::Smi, QpKind::Smi, SENDS, SMI_RECEIVES)?;
        }
        Ok(queues)
    }

    fn open_qp(&mut self, role: Role, kind: QpKind, sends: u32, receives: u32) -> Result<()> {
        let mut qp = self.pd.queue_pair(kind).depth(sends, receives).build(&self.port, &self.cq)?;
        let pool = self.pd.pool(DATAGRAM_HEADER_LEN + Mad::SIZE, receives as usize)?;
        while let Some(buffer) = pool.take() {
            qp.post_receive(buffer, 0).map_err(ferrib_verbs::Error::from)?;
        }
        self.qps.insert(role, qp);
        Ok(())
    }

    /// Makes room for it, if need be, by closing one that is idle.
    fn open_sender(&mut self, pkey_index: u16) -> Result<()> {
        let other_senders = self.qps.iter().filter(|(role, _)| **role > FIRST_SENDER);
        if other_senders.clone().count() >= MAX_PARTITIONS as usize {
            let mut idle = other_senders.filter(|(_, qp)| qp.outstanding() == 0);
            let (&role, _) = idle.next().ok_or(Error::Overloaded)?;
            self.qps.remove(&role);
        }
        let builder = internal::send_as_qp1(self.pd.queue_pair(QpKind::Datagram)).depth(SENDS, 0);
        let qp = builder.pkey_index(pkey_index).qkey(QKey::GSI).build(&self.port, &self.cq)?;
        self.qps.insert(Role::Sender { pkey_index }, qp);
        Ok(())
    }

    pub fn has_room(&self) -> bool {
        self.send_buffers.available() > 0
    }

    pub fn is_drained(&self) -> bool {
        self.send_buffers.available() == self.send_buffers.capacity()
    }

    fn send_qp(&mut self, cached: &CachedPort, to: &Address, mad: &Mad) -> Result<&mut QueuePair> {
        let unsendable = |problem| Error::Unsendable { request: mad.into(), problem };
        if mad.class().is_smp() {
            let problem = "this function has no QP0. Send SMPs from the physical function";
            return self.qps.get_mut(&Role::Smi).ok_or(unsendable(problem));
        }
        let pkey_index = cached.membership(to.pkey)?.0;
        let mut role = Role::Sender { pkey_index };
        if !self.qps.contains_key(&role) {
            if self.port.device().attributes().sends_as_qp1 {
                self.open_sender(pkey_index)?;
            } else if pkey_index == 0 {
                role = Role::Qp1;
            }
        }
        let problem = "this adapter sends MADs only with the first P_Key of its table";
        self.qps.get_mut(&role).ok_or(unsendable(problem))
    }

    /// Says whether it was posted. If not, the peer is being looked for, and a step will follow.
    pub fn send(&mut self, cached: &CachedPort, to: &Address, mad: &Mad) -> Result<bool> {
        let Some(address) = resolve(&self.port, cached, to)? else { return Ok(false) };
        let handle = self.pd.address_handle(&self.port, &address)?;
        let (qpn, qkey) =
            if mad.class().is_smp() { (Qpn::SMI, QKey(0)) } else { (to.qpn, to.qkey) };
        let mut buffer = self.send_buffers.take().ok_or(Error::Overloaded)?;
        buffer.set_contents(mad.bytes())?;
        let request = SendRequest::send(buffer).to(&handle, qpn, qkey);
        self.send_qp(cached, to, mad)?.post_send(request).map_err(ferrib_verbs::Error::from)?;
        Ok(true)
    }

    /// The next MAD that has arrived. Send completions on the way are consumed.
    pub fn receive(&mut self) -> Option<(Address, Mad)> {
        while let Some(completion) = self.cq.poll() {
            let number = completion.qp();
            let Some((&role, qp)) = self.qps.iter_mut().find(|(_, qp)| qp.number() == number)
            else {
                continue;
            };
            if !completion.is_receive() {
                if let Err(error) = completion.status() {
                    tracing::debug!("a MAD could not be sent: {error}");
                    _ = qp.control().resume();
                }
                continue;
            }
            // A receive fails only when its queue pair has, so the buffer is not posted again.
            if completion.status().is_err() {
                continue;
            }
            let source = source(&completion);
            let mad = Mad::parse(completion.bytes()).ok();
            if let Some(mut buffer) = completion.into_buffer() {
                buffer.reset();
                _ = qp.post_receive(buffer, 0);
            }
            // QP0 carries SMPs and nothing else.
            let mad = mad.filter(|mad| mad.class().is_smp() == (role == Role::Smi));
            if let (Some(source), Some(mad)) = (source, mad) {
                return Some((source, mad));
            }
        }
        None
    }

    /// Has the next completion wake the control task.
    pub fn arm(&mut self) {
        self.cq.arm();
    }
}
