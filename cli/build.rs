//! Builds the library that `ferrib run` preloads. The program embeds it, because `cargo install`
//! installs no shared libraries.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=shim");
    let variable = |name| env::var_os(name).unwrap_or_else(|| panic!("Cargo sets {name}"));
    let mut rustc = Command::new(variable("RUSTC"));
    rustc.args([
        "shim/lib.rs",
        "--edition=2024",
        "--crate-type=cdylib",
        "--crate-name=ferrib_umad",
    ]);
    rustc.args(["-Copt-level=1", "-Cstrip=symbols", "-Ctarget-feature=-crt-static"]);
    // OpenSM cancels a thread that waits in `umad_recv`, which unwinds through it.
    rustc.args(["-Cpanic=abort", "-Cforce-unwind-tables=yes"]);
    rustc.arg("--target").arg(variable("TARGET"));
    if let Ok(linker) = env::var("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={linker}"));
    }
    rustc.arg("-o").arg(PathBuf::from(variable("OUT_DIR")).join("umad.so"));
    assert!(rustc.status().expect("rustc runs").success(), "the libibumad shim does not build");
}
