//! What ferrib's other crates need of this one, and programs do not. It may change in any release.

use std::net::IpAddr;
use std::sync::Arc;

use ferrib_hca::bus::Bus;
use ferrib_hca::provider;
pub use ferrib_hca::provider::MadOutcome;
pub use ferrib_hca::{codec, ipc, messages, page_size};
use ferrib_wire::PKey;
use ferrib_wire::mad::Mad;
use ferrib_wire::mad::smp::Capabilities;

use crate::completion::Extra;
use crate::cq::Waiter;
pub use crate::held::{Opener, Session};
pub use crate::ipoib::OwnAddresses;
pub use crate::memory::GrowingPool;
pub use crate::name::Name;
use crate::runtime::Runtime;
use crate::{Address, Completion, CompletionQueue, Device, IpConfig, Port, PortAttributes, Result};
use crate::{QpControl, QueuePairBuilder};

/// Protocol engines on the control task, and who keeps them alive.
pub mod services {
    pub use crate::services::*;
}

/// Boots the adapter on `bus`. Programs call `ferrib::open`.
pub fn open(bus: Arc<dyn Bus>, runtime: Runtime) -> Result<Device> {
    Device::new(provider::open(bus, runtime)?)
}

/// Becomes a client of the process that holds an adapter, and has it set up the port `name`.
pub fn join(owner: &Arc<ipc::Connection>, name: String, port: u8) -> Result<Port> {
    let port = Device::new(provider::join(owner.clone())?)?.port(port)?;
    owner.call::<()>(port.number(), &crate::held::Call::Open { name }).map(|()| port)
}

/// The way to the process that holds the device, unless this one does.
pub fn owner(device: &Device) -> Option<&Arc<ipc::Connection>> {
    device.provider().owner()
}

/// Why peers cannot find the port's addresses yet, if that is so. An error is final.
pub fn address_obstacle(port: &Port) -> Result<Option<String>> {
    port.address_obstacle()
}

/// The raw verbs of a device.
pub fn provider(device: &Device) -> &Arc<dyn provider::Provider> {
    device.provider()
}

/// Offers a MAD to the adapter's own agents. `check_keys` is for a MAD from the wire.
pub fn process_mad(port: &Port, mad: &Mad, check_keys: bool) -> Result<MadOutcome> {
    port.device().provider().process_mad(port.number(), mad, check_keys)
}

/// Changes what the port tells the subnet that it can do.
pub fn set_capabilities(port: &Port, set: Capabilities, clear: Capabilities) -> Result<()> {
    port.device().provider().set_capabilities(port.number(), set, clear)
}

/// What keeps a port with these attributes from carrying data, and the cure.
pub fn obstacle(attributes: &PortAttributes) -> Option<String> {
    crate::port::obstacle(attributes)
}

/// The settings that [`Port::configure_ip`] last gave the port.
pub fn ip_config(port: &Port) -> Option<IpConfig> {
    port.ip_config()
}

/// [`Port::resolve`] without waiting. Services are stepped once `None` may have changed.
pub fn try_resolve(port: &Port, peer: IpAddr, source: Option<IpAddr>) -> Result<Option<Address>> {
    port.try_resolve(peer, source)
}

/// A CQ for a service: its events wake the control task.
pub fn create_service_cq(device: &Device, entries: u32) -> Result<CompletionQueue> {
    CompletionQueue::new(device, entries, Waiter::ControlTask)
}

/// Makes a datagram QP's packets come from QP1.
pub fn send_as_qp1(builder: QueuePairBuilder) -> QueuePairBuilder {
    builder.sends_as_qp1()
}

/// Whether a QP takes its receives from a shared queue.
pub fn has_srq(qp: &QpControl) -> bool {
    qp.has_srq()
}

/// The P_Key that a datagram bore. Only QP0 and QP1 are told.
pub fn received_pkey(completion: &Completion) -> Option<PKey> {
    if let Extra::Partition(pkey) = completion.extra { Some(pkey) } else { None }
}

/// Fails unless futures of `device` can run here, and in virtual time has its tasks run meanwhile.
#[cfg(feature = "tokio")]
pub fn join_executor(device: &Device) -> Result<()> {
    device.runtime().join_executor().map_err(crate::executor_error)
}

/// Waits until a descriptor that belongs to `runtime` may be readable.
#[cfg(feature = "tokio")]
pub async fn readable(runtime: &Runtime, source: &impl std::os::fd::AsFd) -> Result<()> {
    runtime.readable(source.as_fd()).await.map_err(crate::executor_error)
}
