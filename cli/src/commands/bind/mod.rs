//! `ferrib bind`: gives a function to vfio-pci.

pub mod driver;
mod netlink;
pub mod users;

use ferrib_hca::vfio::{Function, PciAddress};

use crate::common::{Context, Result};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The PCI function, such as 0000:03:00.0
    address: PciAddress,

    /// Take it from the kernel even if it is in use
    #[arg(long)]
    force: bool,
}

pub fn run(Args { address, force }: Args, context: &Context) -> Result {
    let function = Function::find(address)?;
    function.check_model()?;
    function.group()?;
    if !function.is_bound() {
        driver::require_root("bind")?;
        let users = users::of(&function).join("; ");
        if !users.is_empty() && !force {
            return Err(
                format!("{address} is in use: {users}. End that first, or add --force").into()
            );
        }
        // From here a signal must not leave the function without a driver.
        context.stop()?;
        driver::give_to_vfio(&function)?;
    }
    function.obstacles().iter().for_each(|it| context.note(format_args!("warning: {it}")));
    driver::report(&function, context)
}
