//! `ferrib unbind`: gives a function back to the driver that had it.

use ferrib_hca::vfio::{Function, PciAddress};

use super::bind::driver;
use crate::common::{Context, Result};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The PCI function, such as 0000:03:00.0
    address: PciAddress,
}

pub fn run(Args { address }: Args, context: &Context) -> Result {
    let function = Function::find(address)?;
    function.check_model()?;
    if function.is_bound() {
        driver::require_root("unbind")?;
        // The kernel would wait for that process, uninterruptibly.
        if let Some(holder) = function.holder() {
            return Err(format!("{address} is held by {holder}; stop that first").into());
        }
        // From here a signal must not leave the function without a driver.
        context.stop()?;
        driver::restore(&function)?;
    }
    driver::report(&function, context)
}
