//! The clock by which a device stamps its completions.

use std::time::Duration;

use crate::{Device, Result};

/// A device's own clock, which runs freely from some moment in the past.
///
/// It tells when a request ended, however late its completion is
/// [polled](crate::CompletionQueue::poll_timestamped).
#[derive(Clone, Debug)]
pub struct Clock {
    device: Device,
}

impl Clock {
    pub(crate) fn new(device: &Device) -> Result<Self> {
        let clock = Self { device: device.clone() };
        clock.now().map(|_| clock)
    }

    /// The time on it. This reads the device's registers, or asks the device's owner to.
    ///
    /// # Errors
    ///
    /// If the device has failed.
    pub fn now(&self) -> Result<Duration> {
        self.device.check()?;
        Ok(self.time(self.device.provider().ticks()?))
    }

    pub(crate) fn device(&self) -> &Device {
        &self.device
    }

    pub(crate) fn time(&self, ticks: u64) -> Duration {
        let hertz = u64::from(self.device.attributes().clock_khz.max(1)) * 1000;
        let nanoseconds = u128::from(ticks % hertz) * 1_000_000_000 / u128::from(hertz);
        Duration::new(ticks / hertz, nanoseconds as u32)
    }
}
