//! From a function that has been reset to one that takes objects, and back.

use std::sync::Mutex;
use std::time::Duration;

use super::{Capabilities, CommandQueue, Firmware};
use crate::error::during;
use crate::mlx5::function::{Function, register};
use crate::mlx5::health::{self, Fault};
use crate::mlx5::layout::{
    EnableHcaIn, Field, HostEndiannessReg, InitHcaIn, PlainIn, SetDriverVersionIn, SetIssiIn,
    TeardownHcaIn, command, query_pages, teardown_profile,
};
use crate::{Error, ErrorKind, Result};

const INITIALIZING: &Field = register("initializing");
const EMBEDDED_CPU: &Field = register("embedded_cpu");
const VERSION: [&Field; 3] =
    [register("fw_rev_major"), register("fw_rev_minor"), register("fw_rev_subminor")];

const START_TIMEOUT: Duration = Duration::from_secs(120);
/// The interface step sequence ID: the generation of commands that the driver speaks.
const ISSI: u16 = 1;
const DRIVER_VERSION: &str = concat!("Linux,ferrib,", env!("CARGO_PKG_VERSION"));

/// How far bring-up has come.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stage {
    Disabled,
    Enabled,
    Initialized,
}

impl Firmware {
    /// Brings the function up.
    pub fn boot(mut function: Function) -> Result<(Self, Capabilities)> {
        wait_until_started(&function)?;
        refuse_embedded_cpu(&function)?;
        health::note_stale_syndrome(&mut function);
        let queue = during("setting up the command queue", || CommandQueue::new(&function))?;
        let mut firmware = Self {
            function,
            queue,
            pages: Mutex::default(),
            stage: Stage::Disabled,
            has_leftovers: false.into(),
        };
        wait_until_started(&firmware.function)?;

        firmware.run(command::ENABLE_HCA, &EnableHcaIn::new())?;
        firmware.stage = Stage::Enabled;
        firmware.choose_issi()?;
        firmware.give_startup_pages(query_pages::BOOT)?;
        firmware.declare_endianness()?;
        let chosen = firmware.choose_capabilities()?;
        firmware.give_startup_pages(query_pages::INIT)?;
        firmware.initialize(chosen.sw_owner_id())?;
        firmware.stage = Stage::Initialized;
        if chosen.driver_version() {
            firmware.introduce_driver()?;
        }
        let capabilities = firmware.capabilities()?;
        Ok((firmware, capabilities))
    }

    pub fn version(&self) -> String {
        let [major, minor, subminor] = VERSION.map(|part| self.function.read(part));
        format!("{major}.{minor}.{subminor:04}")
    }

    fn choose_issi(&self) -> Result<()> {
        if self.run(command::QUERY_ISSI, &PlainIn::new())?.supported_issi_dw0() & 1 << ISSI == 0 {
            let text = format_args!(
                "its firmware {} is too old (no ISSI {ISSI}); update it",
                self.version()
            );
            return Err(Error::unsupported(text));
        }
        self.run(command::SET_ISSI, SetIssiIn::new().set_current_issi(ISSI)).map(drop)
    }

    fn declare_endianness(&self) -> Result<()> {
        if self.function.product.virtual_function {
            return Ok(());
        }
        let endianness = if cfg!(target_endian = "big") { 0x80 } else { 0 };
        self.write_register(HostEndiannessReg::new().set_he(endianness))
    }

    fn initialize(&self, wants_owner: bool) -> Result<()> {
        let mut request = InitHcaIn::new();
        if wants_owner {
            request.sw_owner_id_mut().fill_with(|| self.function.runtime.random() as u8);
        }
        self.run(command::INIT_HCA, &request).map(drop)
    }

    fn introduce_driver(&self) -> Result<()> {
        let mut request = SetDriverVersionIn::new();
        request.driver_version_mut()[..DRIVER_VERSION.len()]
            .copy_from_slice(DRIVER_VERSION.as_bytes());
        self.tolerate("naming the driver", self.run(command::SET_DRIVER_VERSION, &request))
            .map(drop)
    }

    fn tear_down(&mut self) -> Result<()> {
        if *self.has_leftovers.get_mut() {
            return Err(Error::new(ErrorKind::Refused, "it still holds objects"));
        }
        if self.stage >= Stage::Initialized {
            let request = *TeardownHcaIn::new().set_profile(teardown_profile::GRACEFUL);
            self.run(command::TEARDOWN_HCA, &request)?;
        }
        if self.stage >= Stage::Enabled {
            self.reclaim_pages()?;
            self.run(command::DISABLE_HCA, &EnableHcaIn::new())?;
        }
        self.function.ensure_working()
    }
}

impl Drop for Firmware {
    fn drop(&mut self) {
        let failed_before = self.function.ensure_working().is_err();
        let Err(error) = self.tear_down() else { return };
        let name = self.function.bus.name();
        if !failed_before {
            tracing::warn!("closing {name}: {error}; resetting it instead");
        }
        if let Err(error) = self.function.bus.reset() {
            tracing::debug!("resetting {name}: {error}");
            self.leak_pages();
        }
    }
}

fn wait_until_started(function: &Function) -> Result<()> {
    during("waiting for the firmware to start", || {
        // After a reset the BAR may read as all ones, which includes this bit.
        let started = function.poll(START_TIMEOUT, |_| match function.read(INITIALIZING) {
            0 => Ok(true),
            _ if function.has_left_the_bus()? => Err(function.fail(Fault::Vanished)),
            _ => Ok(false),
        })?;
        if started {
            return Ok(());
        }
        health::ensure_present(function)?;
        let text = format_args!("it has not after {START_TIMEOUT:?}; power-cycle the machine");
        Err(Error::new(ErrorKind::TimedOut, text))
    })
}

/// That function also has to enable the host's, supply its pages and run the switch between them.
fn refuse_embedded_cpu(function: &Function) -> Result<()> {
    if function.read(EMBEDDED_CPU) == 0 {
        return Ok(());
    }
    during("asking whose function it is", || health::ensure_present(function))?;
    Err(Error::unsupported(
        "it is the function of a BlueField's embedded CPU (ECPF), which ferrib does not drive; \
         give it back with `ferrib unbind`, and use the card from its host",
    ))
}
