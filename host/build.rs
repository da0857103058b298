//! Builds the library that `ferrib run` preloads. The crate embeds it, because `cargo install`
//! installs no shared libraries.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=shim");
    println!("cargo::rerun-if-changed=shim/doorbells.rs");
    println!("cargo::rerun-if-changed=src/protocol.rs");
    let variable = |name| env::var_os(name).unwrap_or_else(|| panic!("Cargo sets {name}"));
    let mut rustc = Command::new(variable("RUSTC"));
    rustc.args([
        "shim/lib.rs",
        "--edition=2024",
        "--crate-type=cdylib",
        "--crate-name=ferrib_shim",
    ]);
    rustc.args(["-Copt-level=2", "-Cstrip=symbols", "-Ctarget-feature=-crt-static"]);
    // Programs cancel threads that wait for a MAD or a CM event, which unwinds through it.
    rustc.args(["-Cpanic=abort", "-Cforce-unwind-tables=yes"]);
    rustc.arg("--target").arg(variable("TARGET"));
    if let Ok(linker) = env::var("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={linker}"));
    }
    rustc.arg("-o").arg(PathBuf::from(variable("OUT_DIR")).join("shim.so"));
    assert!(rustc.status().expect("rustc runs").success(), "the shim does not build");
}
