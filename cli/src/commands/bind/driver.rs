//! Moving a function between kernel drivers.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use ferrib_hca::vfio::Function;
use serde_json::json;

use crate::common::{Context, Result};

const VFIO: &str = "vfio-pci";
const DRIVERS: &str = "/sys/bus/pci/drivers";
/// Holds each function's earlier driver. Like the binding, it lasts until the next boot.
const RECORDS: &str = "/run/ferrib-bind";

pub fn require_root(command: &str) -> Result {
    if rustix::process::geteuid().is_root() {
        return Ok(());
    }
    Err(format!("only root can change a function's driver; run `ferrib {command}` with sudo")
        .into())
}

pub fn report(function: &Function, context: &Context) -> Result {
    let address = function.address().to_string();
    let driver = function.driver();
    let text = format!("{address} is bound to {}", driver.as_deref().unwrap_or("no driver"));
    context.report(text, &json!({ "address": address, "driver": driver }))
}

/// Binds vfio-pci. If that fails, the earlier driver gets the function back.
pub fn give_to_vfio(function: &Function) -> Result {
    load(VFIO)?;
    fs::create_dir_all(RECORDS).map_err(|error| format!("cannot create {RECORDS}: {error}"))?;
    write(&record(function), &function.driver().unwrap_or_default())?;
    let bound = switch(function, VFIO);
    bound.map_err(|error| match restore(function) {
        Ok(()) => error,
        Err(second) => format!("{error}; and undoing that failed: {second}").into(),
    })
}

/// Binds the driver that [`give_to_vfio`] found, or if it never ran, the kernel's choice.
pub fn restore(function: &Function) -> Result {
    let Ok(earlier) = fs::read_to_string(record(function)) else {
        switch(function, "")?;
        return write(Path::new("/sys/bus/pci/drivers_probe"), &function.address().to_string());
    };
    if !earlier.is_empty() {
        load(&earlier)?;
    }
    switch(function, &earlier)?;
    write(&function.path().join("driver_override"), "\n")?;
    _ = fs::remove_file(record(function));
    Ok(())
}

/// Unbinds the function, and binds `driver` unless that is empty.
fn switch(function: &Function, driver: &str) -> Result {
    let address = function.address().to_string();
    write(&function.path().join("driver_override"), &format!("{driver}\n"))?;
    if function.driver().is_some() {
        write(&function.path().join("driver/unbind"), &address)?;
    }
    if !driver.is_empty() {
        write(&Path::new(DRIVERS).join(driver).join("bind"), &address)?;
    }
    Ok(())
}

fn load(driver: &str) -> Result {
    if Path::new(DRIVERS).join(driver).exists() {
        return Ok(());
    }
    let problem = match Command::new("modprobe").arg(driver).output() {
        Ok(output) if output.status.success() => return Ok(()),
        Ok(output) => String::from_utf8_lossy(&output.stderr).trim().to_owned(),
        Err(error) => format!("cannot run modprobe: {error}"),
    };
    Err(format!("cannot load the kernel's {driver} driver: {problem}").into())
}

fn record(function: &Function) -> PathBuf {
    Path::new(RECORDS).join(function.address().to_string())
}

fn write(path: &Path, text: &str) -> Result {
    fs::write(path, text)
        .map_err(|error| format!("cannot write {}: {error}", path.display()).into())
}
