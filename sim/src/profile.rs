//! Which adapter a model is, and how awkward its firmware.

use std::time::Duration;

use ferrib_wire::Guid;

use crate::Card;
use crate::monitor::Monitor;

/// The description of one software adapter. The default is a quick, well-behaved physical
/// function with one port; every other setting is also legal for real firmware.
#[derive(Clone, Debug)]
#[must_use]
pub struct Profile {
    pub(crate) card: Card,
    pub(crate) guid: Option<Guid>,
    pub(crate) description: Option<String>,
    /// Taken from the link.
    pub(crate) ethernet: bool,
    pub(crate) virtual_function: bool,
    pub(crate) ib_virt: bool,
    pub(crate) capability_pages: Vec<CapabilityPage>,
    pub(crate) capabilities: Vec<(String, u64)>,
    pub(crate) boot_pages: i32,
    pub(crate) init_pages: i32,
    pub(crate) pages_per_object: u32,
    pub(crate) start_delay: Duration,
    pub(crate) link_delay: Duration,
    pub(crate) port_disabled: bool,
    pub(crate) out_of_order: bool,
    /// `None` leaves the choice to the runtime.
    pub(crate) late_work: Option<bool>,
    pub(crate) early_fetch: bool,
    pub(crate) always_stamps: bool,
    pub(crate) errors_skip_signalled: bool,
    pub(crate) silent_after_reset: Duration,
    pub(crate) stale_syndrome: bool,
    pub(crate) embedded_cpu: bool,
    pub(crate) refuses_optional_commands: bool,
    pub(crate) uplink_down: bool,
    pub(crate) congestion_marks: bool,
    pub(crate) monitor: Monitor,
}

/// A reply to QUERY_HCA_CAP that was recorded elsewhere.
#[derive(Clone, Debug)]
pub(crate) struct CapabilityPage {
    pub(crate) op_mod: u16,
    pub(crate) bytes: Vec<u8>,
}

impl Default for Profile {
    fn default() -> Self {
        Self {
            card: Card::default(),
            guid: None,
            description: None,
            ethernet: false,
            virtual_function: false,
            ib_virt: false,
            capability_pages: Vec::new(),
            capabilities: Vec::new(),
            boot_pages: 6,
            init_pages: 96,
            pages_per_object: 0,
            start_delay: Duration::ZERO,
            link_delay: Duration::ZERO,
            port_disabled: false,
            out_of_order: false,
            late_work: None,
            early_fetch: false,
            always_stamps: false,
            errors_skip_signalled: false,
            silent_after_reset: Duration::ZERO,
            stale_syndrome: false,
            embedded_cpu: false,
            refuses_optional_commands: false,
            uplink_down: false,
            congestion_marks: false,
            monitor: Monitor::default(),
        }
    }
}

impl Profile {
    /// Chooses the generation of adapter.
    pub fn card(self, card: Card) -> Self {
        Self { card, ..self }
    }

    /// Sets the node and port GUID, instead of the one that the fabric gives the node.
    pub fn guid(self, guid: Guid) -> Self {
        Self { guid: Some(guid), ..self }
    }

    /// Sets the node description that the adapter has until its driver gives it another.
    pub fn description(self, description: impl Into<String>) -> Self {
        Self { description: Some(description.into()), ..self }
    }

    /// Makes the adapter a virtual function: it asks for no pages, has no QP0, needs a GRH, and
    /// refuses to change the physical port.
    pub fn virtual_function(self, virtual_function: bool) -> Self {
        Self { virtual_function, ..self }
    }

    /// Keeps firmware initialising for this long after each reset.
    pub fn slow_start(self, start_delay: Duration) -> Self {
        Self { start_delay, ..self }
    }

    /// Makes the link train for this long whenever it is raised.
    pub fn slow_link(self, link_delay: Duration) -> Self {
        Self { link_delay, ..self }
    }

    /// Works only on the adapter's own thread, never within a post or a poll, as hardware does.
    ///
    /// Unless this is set, the seed decides in virtual time, where three adapters in four work
    /// late. In real time none does, which is faster.
    pub fn late_work(self, late_work: bool) -> Self {
        Self { late_work: Some(late_work), ..self }
    }
}

/// The settings of a [`Profile`] that only ferrib's own tests use.
pub trait ProfileExt {
    /// The handle on the verdicts, commands and faults of the model made from this profile.
    /// Clones share it.
    fn monitor(&self) -> Monitor;

    /// Offers the vport commands for port queries, instead of MAD_IFC alone.
    fn ib_virt(self, ib_virt: bool) -> Self;

    /// Overrides one general capability, by its name in Linux's `cmd_hca_cap`.
    fn capability(self, name: &str, value: u64) -> Self;

    /// Replaces the capabilities that QUERY_HCA_CAP returns for `op_mod` with those of a real card.
    fn capability_page(self, op_mod: u16, bytes: &[u8]) -> Self;

    /// Sets what QUERY_PAGES answers for boot and for initialisation. Either may be zero, and a
    /// negative second count offers boot pages back.
    fn pages(self, boot_pages: i32, init_pages: i32) -> Self;

    /// Makes each command that creates a queue or key stall until this many more pages are given,
    /// and offers them back when the object is destroyed.
    fn pages_in_mid_command(self, pages_per_object: u32) -> Self;

    /// Leaves an InfiniBand link down until the driver raises it, as an Ethernet one always is.
    fn port_disabled(self, port_disabled: bool) -> Self;

    /// Holds commands back for a moment, and finishes the latest first.
    fn out_of_order(self, out_of_order: bool) -> Self;

    /// Executes a send as soon as the doorbell record names it, without waiting for the doorbell.
    fn early_fetch(self, early_fetch: bool) -> Self;

    /// Gives each completion its time, though the driver has not read the clock.
    fn always_stamps(self, always_stamps: bool) -> Self;

    /// Lets one error CQE stand for the sends before it, signalled or not, which may never have
    /// arrived. A local error overtakes those in flight, and a flush names only the newest.
    fn errors_skip_signalled(self, errors_skip_signalled: bool) -> Self;

    /// Makes the BAR read as all ones for this long after each reset, and configuration space for
    /// the first half of that time.
    fn silent_after_reset(self, silent_after_reset: Duration) -> Self;

    /// Starts with an event queue overrun in the health buffer, and no request for a reset.
    fn stale_syndrome(self, stale_syndrome: bool) -> Self;

    /// Makes the adapter the function of a BlueField's embedded CPU.
    fn embedded_cpu(self, embedded_cpu: bool) -> Self;

    /// Refuses the commands whose failure Linux ignores, as a function may that does not own its
    /// port. The link is up, and the vport admits every frame.
    fn refuses_optional_commands(self, refuses_optional_commands: bool) -> Self;

    /// Offers `uplink_follow` on Ethernet, and leaves the uplink's vport down as Linux does.
    fn uplink_down(self, uplink_down: bool) -> Self;

    /// Sets the top bit of `ml_path` in the CQE of every receive on InfiniBand.
    fn congestion_marks(self, congestion_marks: bool) -> Self;
}

impl ProfileExt for Profile {
    fn monitor(&self) -> Monitor {
        self.monitor.clone()
    }

    fn ib_virt(self, ib_virt: bool) -> Self {
        Self { ib_virt, ..self }
    }

    fn capability(mut self, name: &str, value: u64) -> Self {
        self.capabilities.push((name.into(), value));
        self
    }

    fn capability_page(mut self, op_mod: u16, bytes: &[u8]) -> Self {
        self.capability_pages.push(CapabilityPage { op_mod, bytes: bytes.to_vec() });
        self
    }

    fn pages(self, boot_pages: i32, init_pages: i32) -> Self {
        Self { boot_pages, init_pages, ..self }
    }

    fn pages_in_mid_command(self, pages_per_object: u32) -> Self {
        Self { pages_per_object, ..self }
    }

    fn port_disabled(self, port_disabled: bool) -> Self {
        Self { port_disabled, ..self }
    }

    fn out_of_order(self, out_of_order: bool) -> Self {
        Self { out_of_order, ..self }
    }

    fn early_fetch(self, early_fetch: bool) -> Self {
        Self { early_fetch, ..self }
    }

    fn always_stamps(self, always_stamps: bool) -> Self {
        Self { always_stamps, ..self }
    }

    fn errors_skip_signalled(self, errors_skip_signalled: bool) -> Self {
        Self { errors_skip_signalled, ..self }
    }

    fn silent_after_reset(self, silent_after_reset: Duration) -> Self {
        Self { silent_after_reset, ..self }
    }

    fn stale_syndrome(self, stale_syndrome: bool) -> Self {
        Self { stale_syndrome, ..self }
    }

    fn embedded_cpu(self, embedded_cpu: bool) -> Self {
        Self { embedded_cpu, ..self }
    }

    fn refuses_optional_commands(self, refuses_optional_commands: bool) -> Self {
        Self { refuses_optional_commands, ..self }
    }

    fn uplink_down(self, uplink_down: bool) -> Self {
        Self { uplink_down, ..self }
    }

    fn congestion_marks(self, congestion_marks: bool) -> Self {
        Self { congestion_marks, ..self }
    }
}
