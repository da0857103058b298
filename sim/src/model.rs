//! One software adapter, as its PCI function.

use std::os::fd::OwnedFd;
use std::time::Instant;

use crate::board::{Board, description};
use crate::engine::Engine;
use crate::fabric::{Link, LinkLayer};
use crate::firmware::Firmware;
use crate::iommu::{Access, Iommu, MapError, Memory};
use crate::monitor::Monitor;
use crate::pci::{ConfigSpace, Interrupts, MSIX_AREA};
use crate::port::Port;
use crate::profile::Profile;
use crate::sma::{Sma, follow_link};
use crate::verdict_log::Verdicts;

/// A ConnectX at its registers. It has no thread: its owner calls [`poll`](Self::poll) and
/// [`step`](Self::step), and watches the descriptors of its [`links`](Self::links).
pub struct Model {
    config: ConfigSpace,
    firmware: Firmware,
    engine: Engine,
    board: Board,
}

impl Model {
    /// An adapter just after power-on. Its link layer is that of `link`, and so are its GUID and
    /// description unless `profile` has its own.
    pub fn new(mut profile: Profile, link: Link) -> Self {
        profile.ethernet = link.layer() == LinkLayer::Ethernet;
        let runtime = link.runtime();
        let by_seed = || runtime.is_virtual() && !runtime.random().is_multiple_of(4);
        let port = Port::new(1, &profile, &link);
        let board = Board {
            works_late: profile.late_work.unwrap_or_else(by_seed),
            iommu: Iommu::default(),
            node_guid: port.guid(),
            description: description(&profile, &link),
            port,
            sma: Sma::new(),
            other: None,
            interrupts: Interrupts::new(),
            verdicts: Verdicts::new(profile.monitor.clone()),
            events: Vec::new(),
            failure: None,
            garble_completion: false,
            host_endian_atomics: false,
            firmware_pending: false,
            profile,
            link,
        };
        Self {
            config: ConfigSpace::new(&board.profile),
            firmware: Firmware::new(&board),
            engine: Engine::new(&board.profile),
            board,
        }
    }

    /// Gives a new InfiniBand adapter a second port on the same function. It then works late.
    #[must_use]
    pub fn with_second_port(mut self, link: Link) -> Self {
        let board = &mut self.board;
        board.other = Some(Box::new((Port::new(2, &board.profile, &link), link, Sma::new())));
        board.works_late = true;
        self.firmware = Firmware::new(board);
        self
    }

    /// The handle on this adapter's verdicts, commands and faults.
    pub fn monitor(&self) -> Monitor {
        self.board.profile.monitor.clone()
    }

    pub(crate) fn verdicts(&self) -> &Verdicts {
        &self.board.verdicts
    }

    /// Whether it never works within the driver's calls.
    #[inline]
    pub fn works_late(&self) -> bool {
        self.board.works_late
    }

    /// The adapter's end of its first cable.
    pub fn link(&self) -> &Link {
        &self.board.link
    }

    /// The same, to sleep on.
    #[inline]
    pub fn link_mut(&mut self) -> &mut Link {
        &mut self.board.link
    }

    /// The ends of all its cables.
    pub fn links(&self) -> impl Iterator<Item = &Link> {
        std::iter::once(&self.board.link).chain(self.board.other.as_ref().map(|other| &other.1))
    }

    /// The same, to sleep on.
    pub fn links_mut(&mut self) -> impl Iterator<Item = &mut Link> {
        let Board { link, other, .. } = &mut self.board;
        std::iter::once(link).chain(other.as_mut().map(|other| &mut other.1))
    }

    /// When a link is next due, whatever its descriptor does.
    pub fn link_deadline(&self) -> Option<Instant> {
        self.links().filter_map(Link::deadline).min()
    }

    #[cfg(test)]
    pub(crate) fn engine(&mut self) -> &mut Engine {
        &mut self.engine
    }

    /// Reads configuration space.
    pub fn config_read(&mut self, offset: usize, data: &mut [u8]) {
        self.apply_faults();
        data.fill(0xff);
        if self.firmware.answers_config_reads(&self.board) {
            self.config.read(offset, data);
        }
    }

    /// Writes configuration space, which may reset the function.
    pub fn config_write(&mut self, offset: usize, data: &[u8]) {
        if self.config.write(offset, data) {
            self.reset();
            self.config = ConfigSpace::new(&self.board.profile);
        }
        self.report_dma_faults();
        self.board.iommu.set_bus_master(self.config.is_bus_master());
    }

    /// Reads BAR 0.
    pub fn bar_read(&mut self, offset: u64, data: &mut [u8]) {
        self.apply_faults();
        data.fill(0xff);
        if self.config.decodes_memory() {
            self.firmware.read(&self.board, &mut self.engine, offset, data);
        }
    }

    /// Writes BAR 0. Commands run at the next poll or step; so do sends, if the model works late.
    #[inline(always)]
    pub fn bar_write(&mut self, offset: u64, data: &[u8]) {
        if offset >= MSIX_AREA.end && self.config.decodes_memory() && !self.board.firmware_pending {
            self.engine.uar_write(&mut self.board, offset, data);
            if !self.works_late() {
                self.engine.transmit_if_pending(&mut self.board);
            }
        } else {
            self.write_slowly(offset, data);
        }
    }

    #[cold]
    fn write_slowly(&mut self, offset: u64, data: &[u8]) {
        if !self.config.decodes_memory() {
            self.board.verdicts.refused(format!("BAR write at {offset:#x} with decoding off"));
        } else if offset < MSIX_AREA.start {
            self.firmware.write(&mut self.board, offset, data);
        } else if offset >= MSIX_AREA.end && self.board.failure.is_none() {
            self.engine.uar_write(&mut self.board, offset, data);
        }
    }

    /// Lets the adapter reach `memory` at `iova`.
    pub fn dma_map(
        &mut self,
        iova: u64,
        memory: impl Into<Memory>,
        access: Access,
    ) -> Result<(), MapError> {
        self.board.iommu.map(iova, memory, access)
    }

    /// Withdraws every mapping within a range.
    pub fn dma_unmap(&mut self, iova: u64, len: u64) -> Result<(), MapError> {
        if self.config.is_bus_master() {
            self.firmware.check_unmap(&self.board, iova, len);
        }
        self.board.iommu.unmap(iova, len)
    }

    /// Sets or removes the eventfd that an MSI-X vector signals.
    pub fn set_interrupt(&mut self, vector: u16, eventfd: Option<OwnedFd>) {
        self.board.interrupts.set(vector, eventfd);
    }

    /// Resets the function and drops its link. As under VFIO, configuration space, mappings and
    /// eventfds survive.
    pub fn reset(&mut self) {
        if self.firmware.has_vanished() {
            return;
        }
        self.report_dma_faults();
        let board = &mut self.board;
        board.reset_ports();
        board.host_endian_atomics = false;
        board.failure = None;
        self.firmware = Firmware::new(board);
        self.engine = Engine::new(&board.profile);
    }

    /// Does whatever work is ready, and returns whether there was any. When there is none, it
    /// reads no clock and takes no lock.
    #[inline]
    pub fn poll(&mut self) -> bool {
        if self.board.firmware_pending {
            return self.run_firmware();
        }
        let worked = poll_port(&mut self.engine, &mut self.board);
        if self.board.other.is_none() {
            return worked;
        }
        self.board.on_port(2, |board| poll_port(&mut self.engine, board)) || worked
    }

    /// Whether a poll or step must follow within about a millisecond, whatever the link does.
    #[inline]
    pub fn needs_step(&self) -> bool {
        self.board.failure.is_none()
            && (self.board.firmware_pending
                || self.firmware.deadline(&self.board).is_some()
                || self.engine.is_busy())
    }

    /// The QP that is next to send, if any has packets.
    pub(crate) fn next_sender(&self) -> Option<u32> {
        self.engine.next_sender()
    }

    /// Polls, runs the timers, and returns when the next is due.
    pub fn step(&mut self, now: Instant) -> Option<Instant> {
        self.apply_faults();
        self.run_firmware();
        if self.board.failure.is_some() {
            return None;
        }
        let engine = self.engine.step(&mut self.board, now);
        self.run_firmware();
        self.report_dma_faults();
        engine.into_iter().chain(self.firmware.deadline(&self.board)).min()
    }

    /// Runs firmware. A failed adapter keeps `firmware_pending` set, and so never reaches its engine.
    #[cold]
    fn run_firmware(&mut self) -> bool {
        if self.board.failure.is_some() {
            for link in self.links_mut() {
                link.set_enabled(false);
                while let Some(packet) = link.peek() {
                    packet.release();
                }
            }
            return false;
        }
        self.board.on_each_port(|board| {
            while let Some(up) = board.link.take_change() {
                follow_link(board, up);
            }
        });
        self.firmware.run(&mut self.board, &mut self.engine);
        self.board.link.flush();
        self.board.firmware_pending = self.board.failure.is_some();
        true
    }

    fn apply_faults(&mut self) {
        while let Some(fault) = self.board.profile.monitor.take_device_fault() {
            self.firmware.apply_fault(&mut self.board, fault);
        }
    }

    /// Turning bus mastering off is how a host stops a device, so what that blocks is no mistake.
    fn report_dma_faults(&mut self) {
        let faults = self.board.iommu.take_faults();
        if self.config.is_bus_master() {
            faults.iter().for_each(|fault| self.board.verdicts.refused(fault));
        }
    }
}

#[inline(always)]
fn poll_port(engine: &mut Engine, board: &mut Board) -> bool {
    let worked = engine.poll(board);
    let Some(up) = board.link.take_change() else { return worked };
    follow_link(board, up);
    true
}

impl Drop for Model {
    fn drop(&mut self) {
        self.report_dma_faults();
    }
}

#[cfg(test)]
mod tests {
    use ferrib_runtime::Runtime;

    use super::*;
    use crate::Fabric;

    fn works_late(runtime: Runtime, profile: Profile) -> bool {
        let fabric = Fabric::builder().runtime(runtime).build().unwrap();
        Model::new(profile, fabric.link("a").unwrap()).works_late()
    }

    #[test]
    fn most_seeds_make_an_adapter_work_late_unless_its_profile_decides() {
        let late_seeds = |profile: Profile| {
            (0..40).filter(|&seed| works_late(Runtime::virtual_time(seed), profile.clone())).count()
        };
        assert!((21..40).contains(&late_seeds(Profile::default())));
        assert_eq!(late_seeds(Profile::default().late_work(false)), 0);
        assert_eq!(late_seeds(Profile::default().late_work(true)), 40);
        assert!((0..8).all(|_| !works_late(Runtime::system(), Profile::default())));
    }
}
