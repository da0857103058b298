//! What becomes of a verdict: a test reads it, or else it stops the adapter.

use std::fmt;
use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use crate::iommu::Iommu;
use crate::monitor::{Fault, Monitor, When};
use crate::verdict::Verdict;

/// Where the parts of a model report verdicts. They come out of its [`Monitor`].
#[derive(Clone, Debug)]
pub(crate) struct Verdicts {
    monitor: Monitor,
    /// Set when nobody is going to read the monitor.
    are_fatal: Arc<AtomicBool>,
}

impl Verdicts {
    pub(crate) fn new(monitor: Monitor) -> Self {
        Self { monitor, are_fatal: Arc::default() }
    }

    /// Where to report a mistake in the queue whose doorbell record is at `record`.
    ///
    /// If another process keeps that queue, the driver is not to blame. The mistake is then only
    /// logged, and that program gets the error that hardware would give it.
    #[cold]
    pub(crate) fn of_queue(&self, iommu: &Iommu, record: u64) -> Self {
        if iommu.is_shared(record) { Self::new(Monitor::default()) } else { self.clone() }
    }

    /// From now on a verdict stops the adapter with a health report, which fails the device.
    pub(crate) fn make_fatal(&self) {
        self.are_fatal.store(true, SeqCst);
    }

    pub(crate) fn monitor(&self) -> &Monitor {
        &self.monitor
    }

    #[cold]
    pub(crate) fn refused(&self, what: impl fmt::Display) {
        self.record(Verdict::Refused(what.to_string()));
    }

    #[cold]
    pub(crate) fn unproven(&self, what: impl fmt::Display) {
        self.record(Verdict::Unproven(what.to_string()));
    }

    fn record(&self, verdict: Verdict) {
        // Only the first, since the rest tend to follow from it.
        if self.are_fatal.swap(false, SeqCst) {
            self.monitor.inject(Fault::Fatal, When::Now);
            // A health report has no room for text, and a test may have no logger.
            if !tracing::enabled!(tracing::Level::WARN) {
                _ = writeln!(std::io::stderr(), "software adapter: {verdict}");
            }
        }
        self.monitor.record_verdict(verdict);
    }
}
