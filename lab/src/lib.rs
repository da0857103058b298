//! The harness behind `cargo lab`: scenarios in which ferrib meets Linux and the field's tools.
//!
//! A [`Scenario`] is a function that takes a [`Lab`] and panics to fail. It runs in a folder and in
//! process, network and mount namespaces of its own, so it reaches no real network and nothing
//! that it starts outlives it.
//!
//! | Module | Job |
//! |---|---|
//! | `runner` | The command line: selects, isolates, times and reports scenarios |
//! | `setup` | Host packages, the cached Debian root, and ferrib's programs |
//! | `scenario` | A scenario's name and needs |
//! | `lab` | What a scenario holds: the host, fabrics, the Ethernet bridge |
//! | `guest` | Linux under QEMU |
//! | `shell`, `job` | Commands and background jobs, alike on the host and in a guest |
//! | `watch` | The deadline, and the logs that fail a scenario by themselves |
//!
//! ```no_run
//! use ferrib_lab::Lab;
//!
//! fn linux_sees_the_adapter(lab: &Lab) {
//!     let fabric = lab.fabric("");
//!     let guest = lab.guest("a").adapter(&fabric.device("a")).boot();
//!     guest.load_mlx5();
//!     assert!(guest.run("ibstat").contains("Link layer: InfiniBand"));
//! }
//! ```

mod guest;
mod job;
mod lab;
mod runner;
mod scenario;
mod setup;
mod shell;
mod watch;

pub use guest::{Guest, GuestBuilder};
pub use job::{Job, Output};
pub use lab::{Fabric, Lab};
pub use runner::main;
pub use rustix::process::Signal;
pub use scenario::Scenario;
pub use shell::{Shell, assert_contains};
