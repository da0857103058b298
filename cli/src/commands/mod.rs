//! The commands. Each module has its `Args` and a `run`.

mod ats;
mod bind;
mod completions;
mod counters;
mod devices;
mod dump;
mod fabric;
mod info;
mod ipoib;
mod link;
mod manpages;
mod nfs;
mod perf;
mod ping;
mod run;
mod selftest;
mod serve_hca;
mod srp;
mod status;
mod unbind;
mod up;

use std::time::Duration;

use crate::common::{Context, GRACE, Result, misuse};

/// An interface bounds its own stop at five seconds.
const IPOIB_GRACE: Duration = Duration::from_secs(7);

/// Declares each command once: its help line, its name and its module.
macro_rules! commands {
    ($($(#[$help:meta])* $name:ident => $module:ident,)*) => {
        #[derive(Debug, clap::Subcommand)]
        pub enum Command {
            $($(#[$help])* $name($module::Args),)*
        }

        impl Command {
            pub fn run(self, context: &Context) -> Result {
                if context.capture.is_some() {
                    self.check_capture()?;
                }
                self.grace().into_iter().for_each(|grace| context.serves(grace));
                context.run(|| {
                    context.check_cancelled();
                    match self {
                        $(Self::$name(args) => $module::run(args, context),)*
                    }
                })
            }
        }
    };
}

commands! {
    /// List the adapters, and what stands in the way of using each
    Devices => devices,
    /// Give an adapter to vfio-pci, so that ferrib can open it
    Bind => bind,
    /// Give an adapter back to the driver that had it
    Unbind => unbind,
    /// Show what an adapter and its ports are
    Info => info,
    /// Test an adapter from boot through loopback traffic to teardown
    Selftest => selftest,
    /// Serve disks over SRP, or use those of a target
    Srp => srp,
    /// List and copy the files of an NFS server
    Nfs => nfs,
    /// Give this host an IP interface on an InfiniBand fabric
    Ipoib => ipoib,
    /// Ping a port over QP1, or answer pings
    Ping => ping,
    /// Show the counters of this port or of another
    Counters => counters,
    /// Run any program that uses libibverbs, librdmacm or libibumad, on this port
    Run => run,
    /// Hold an adapter, so that all commands and programs that name it share it
    Up => up,
    /// Show who uses an adapter that `ferrib up` holds, and with what
    Status => status,
    /// Run a software fabric, with a subnet manager, that other commands can join
    Fabric => fabric,
    /// Pull or plug in the cable of a software adapter
    Link => link,
    /// Print a line for each packet of a capture file or a running fabric
    Dump => dump,
    /// Register or look up IP addresses on an InfiniBand subnet
    Ats => ats,
    /// Serve a software adapter to a QEMU guest, over vfio-user
    ServeHca => serve_hca,
    /// Measure latency and throughput between two ports
    Perf => perf,
    /// Print a script that completes these commands in a shell
    Completions => completions,
    /// Write a manual page for each command into a folder
    Manpages => manpages,
}

impl Command {
    /// For a command that serves until it is stopped, how long it may then take.
    fn grace(&self) -> Option<Duration> {
        match self {
            Self::Fabric(_) | Self::ServeHca(_) => Some(GRACE),
            Self::Ipoib(_) => Some(IPOIB_GRACE),
            // It waits for its commands, each of which has a grace period of its own.
            Self::Up(_) => Some(Duration::MAX),
            Self::Ats(args) => args.serves().then_some(GRACE),
            Self::Perf(args) => args.serves().then_some(GRACE),
            Self::Ping(args) => args.serves().then_some(GRACE),
            Self::Srp(args) => args.grace(),
            _ => None,
        }
    }

    /// Refuses a `--capture` that would record nothing.
    fn check_capture(&self) -> Result {
        let cure = match self {
            Self::Selftest(_) => "use --report, or on a software fabric `ferrib fabric --capture`",
            Self::Dump(_) | Self::Link(_) | Self::ServeHca(_) => "give it to `ferrib fabric`",
            Self::Srp(args) if args.only_asks_a_server() => "give it to the server",
            Self::Bind(_)
            | Self::Completions(_)
            | Self::Devices(_)
            | Self::Manpages(_)
            | Self::Status(_)
            | Self::Unbind(_) => "leave it out",
            _ => return Ok(()),
        };
        Err(misuse(format!("--capture sees nothing of this command; {cure}")))
    }
}
