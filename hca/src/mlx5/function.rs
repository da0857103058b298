//! One PCI function: its registers, its interrupts, its right to DMA, and its failure.

use std::fmt;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use super::Product;
use super::layout::{Field, HealthSyndrome, InitialSeg, Layout, read_bits, write_bits};
use crate::bus::Bus;
use crate::dma::Dma;
use crate::{Error, ErrorKind, Result, barrier, lock};
use ferrib_runtime::{Runtime, Signal};

const PCI_VENDOR_ID: usize = 0x0;
const PCI_DEVICE_ID: usize = 0x2;
pub(super) const PCI_COMMAND: usize = 0x4;
const PCI_COMMAND_MEMORY: u16 = 1 << 1;
pub(super) const PCI_COMMAND_MASTER: u16 = 1 << 2;

/// How long a function that has been reset may read as all ones, as in Linux's `wait_vital`.
const RESET_TIMEOUT: Duration = Duration::from_secs(5);
const RESET_POLL: Duration = Duration::from_millis(50);

/// The MSI-X vector of asynchronous events and page requests.
pub(super) const CONTROL_VECTOR: u16 = 0;
/// The MSI-X vector of the completion events that the control task passes on.
pub(super) const COMPLETION_VECTOR: u16 = 1;
/// How many more are asked for, each for one CQ.
const MOST_CQ_VECTORS: u16 = 16;

/// The register of the initialization segment that has this name.
pub(super) const fn register(name: &str) -> &'static Field {
    InitialSeg::DESCRIPTION.field(name)
}

pub(super) struct Function {
    pub bus: Arc<dyn Bus>,
    pub runtime: Runtime,
    pub dma: Dma,
    pub product: Product,
    /// By MSI-X vector.
    pub interrupts: [Signal; 2],
    /// The others that are enabled and not in use, with the lowest last.
    pub free_vectors: Mutex<Vec<u16>>,
    /// What the health buffer held before this driver began.
    pub stale_syndrome: HealthSyndrome,
    /// Set only once the device can reach no memory.
    failure: OnceLock<Error>,
}

impl Function {
    /// Checks what the function is, and lets it answer, interrupt and reach memory.
    pub fn enable(bus: Arc<dyn Bus>, runtime: Runtime) -> Result<Self> {
        let product = identify(&*bus, &runtime)?;
        let signal = || Signal::new().map_err(|error| Error::system(error).during("eventfd"));
        let dma = Dma::new(bus.clone());
        let interrupts = [signal()?, signal()?];
        let function = Self {
            bus,
            runtime,
            dma,
            product,
            interrupts,
            free_vectors: Mutex::default(),
            stale_syndrome: HealthSyndrome::NONE,
            failure: OnceLock::new(),
        };
        function.change_pci_command(|bits| bits | PCI_COMMAND_MEMORY | PCI_COMMAND_MASTER)?;
        function.enable_interrupts()?;
        Ok(function)
    }

    fn enable_interrupts(&self) -> Result<()> {
        let own = self.interrupts.len() as u16;
        let enabled = self.bus.enable_interrupts(own + MOST_CQ_VECTORS).map_err(Error::system)?;
        if enabled < own {
            let text = format_args!("it needs {own} MSI-X vectors, and only {enabled} are free");
            return Err(Error::new(ErrorKind::Exhausted, text));
        }
        for (vector, signal) in (0..).zip(&self.interrupts) {
            self.bus.set_interrupt(vector, Some(signal.as_fd())).map_err(Error::system)?;
        }
        lock(&self.free_vectors).extend((own..enabled).rev());
        Ok(())
    }

    /// Returns the new value as read back, which also flushes the device's writes.
    fn change_pci_command(&self, change: impl FnOnce(u16) -> u16) -> Result<u16> {
        let bits = change(read_config(&*self.bus, PCI_COMMAND)?);
        self.bus.write_config(PCI_COMMAND, &bits.to_le_bytes()).map_err(Error::system)?;
        read_config(&*self.bus, PCI_COMMAND)
    }

    /// Takes away the right to DMA, and says whether it is certainly gone.
    fn stop_dma(&self) -> bool {
        let clear = || {
            let bits = self.change_pci_command(|bits| bits & !PCI_COMMAND_MASTER);
            // A function that has left the bus can return only through a reset.
            bits.is_ok_and(|bits| bits == u16::MAX || bits & PCI_COMMAND_MASTER == 0)
        };
        // A reset ends the device's work, but leaves the bit as it was.
        clear() || (self.bus.reset().is_ok() | clear())
    }

    /// Keeps the device out of memory, whether it cooperates or not.
    ///
    /// Callers go on to hand out the buffers that it had, so there is no way to fail but to end the
    /// process, whereupon the kernel takes the device back.
    fn cut_off(&self) {
        if !self.stop_dma()
            && let Err(error) = self.dma.shut()
        {
            tracing::error!("{} cannot be kept out of memory: {error}", self.bus.name());
            std::process::abort();
        }
    }

    /// Whether even its configuration space reads as all ones.
    pub fn has_left_the_bus(&self) -> Result<bool> {
        Ok(read_config(&*self.bus, PCI_COMMAND)? == u16::MAX)
    }

    pub fn read(&self, register: &Field) -> u32 {
        let word = self.bus.read32(register.offset / 32 * 4);
        read_bits(&word, register.offset % 32, register.width) as u32
    }

    /// Writes a register, after all that was written to memory, and zeros in the rest of its word.
    pub fn write(&self, register: &Field, value: u32) {
        let mut word = [0; 4];
        write_bits(&mut word, register.offset % 32, register.width, value.into());
        barrier::before_mmio();
        self.bus.write32(register.offset / 32 * 4, word);
    }

    /// Polls until `done`, ever more slowly. Returns `false` if `timeout` passes first.
    pub fn poll(
        &self,
        timeout: Duration,
        mut done: impl FnMut(Duration) -> Result<bool>,
    ) -> Result<bool> {
        const EAGER_TURNS: u32 = 16;
        const PAUSES: (Duration, Duration) =
            (Duration::from_micros(20), Duration::from_millis(100));

        let start = self.runtime.now();
        let mut turns = 0_u32;
        loop {
            // Read first, so that a process that was stopped meanwhile looks once more.
            let waited = self.runtime.now() - start;
            if done(waited)? {
                return Ok(true);
            }
            if waited >= timeout {
                return Ok(false);
            }
            match turns {
                0 => {}
                1..EAGER_TURNS => self.runtime.pause(Duration::ZERO),
                _ => self.runtime.pause((waited / 8).clamp(PAUSES.0, PAUSES.1)),
            }
            self.bus.progress();
            turns = turns.saturating_add(1);
        }
    }

    /// Gives the device up: stops its DMA, and then has the failure reported. The first cause stays.
    pub fn fail(&self, cause: impl fmt::Display) -> Error {
        let failure = self.failure.get_or_init(|| {
            let text = format!("{} has failed, and must be opened again: {cause}", self.bus.name());
            tracing::debug!("{text}");
            self.cut_off();
            Error::new(ErrorKind::DeviceFailed, text)
        });
        self.interrupts[usize::from(CONTROL_VECTOR)].raise();
        failure.clone()
    }

    pub fn ensure_working(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |failure| Err(failure.clone()))
    }

    /// Whether the device has failed, and can reach no memory any more.
    pub fn is_cut_off(&self) -> bool {
        self.failure.get().is_some()
    }
}

impl Drop for Function {
    fn drop(&mut self) {
        self.stop_dma();
        if let Err(error) = self.bus.enable_interrupts(0) {
            tracing::debug!("disabling the interrupts of {}: {error}", self.bus.name());
        }
    }
}

fn read_config(bus: &dyn Bus, offset: usize) -> Result<u16> {
    let mut bytes = [0; 2];
    bus.read_config(offset, &mut bytes).map_err(Error::system)?;
    Ok(u16::from_le_bytes(bytes))
}

fn identify(bus: &dyn Bus, runtime: &Runtime) -> Result<Product> {
    let deadline = runtime.deadline(RESET_TIMEOUT);
    while read_config(bus, PCI_VENDOR_ID)? == u16::MAX && runtime.now() < deadline {
        runtime.pause(RESET_POLL);
    }
    let vendor = read_config(bus, PCI_VENDOR_ID)?;
    let device = read_config(bus, PCI_DEVICE_ID)?;
    Product::find(vendor, device).ok_or_else(|| match device {
        u16::MAX => Error::new(ErrorKind::DeviceFailed, super::health::Fault::Vanished),
        _ => Error::unsupported(format_args!(
            "its PCI ID is {vendor:04x}:{device:04x}, and ferrib drives only ConnectX-4 and later"
        )),
    })
}
