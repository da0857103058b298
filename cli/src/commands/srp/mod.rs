//! `ferrib srp`: serving disks, and using those that others serve.

mod control;
mod discover;
mod id;
mod info;
mod nbd;
mod perf;
mod read;
mod reload;
mod session;
mod signature;
mod status;
mod target;
mod write;

use std::time::Duration;

use crate::common::{Context, GRACE, Result, destination, progress};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// Serve files or block devices as disks
    Target(target::Args),
    /// Have a target apply its configuration file again, and wait until it has
    Reload(reload::Args),
    /// Show the sessions, paths and LUNs of a target or an NBD server
    Status(status::Args),
    /// List the targets on the fabric, one target string a line
    Discover(discover::Args),
    /// Print our initiator ID, for a target's ACL
    Id(id::Args),
    /// Log in, and list a target's disks
    Info(info::Args),
    /// Copy a disk, or a range of it, to a file
    Read(read::Args),
    /// Copy a file onto a disk, and flush it
    Write(write::Args),
    /// Serve disks over NBD, to qemu-img, nbdcopy, fio or the kernel
    Nbd(nbd::Args),
    /// Measure random reads
    Perf(perf::Args),
}

impl Args {
    /// Whether it opens no adapter.
    pub fn only_asks_a_server(&self) -> bool {
        matches!(self.command, Command::Reload(_) | Command::Status(_))
    }

    /// For a server, how long it may take to stop.
    pub fn grace(&self) -> Option<Duration> {
        match &self.command {
            // It flushes its disks, which takes as long as they do.
            Command::Target(args) => args.serves().then_some(Duration::MAX),
            Command::Nbd(_) => Some(GRACE),
            _ => None,
        }
    }
}

pub fn run(args: Args, context: &Context) -> Result {
    match args.command {
        Command::Target(args) => target::run(args, context),
        Command::Reload(args) => reload::run(&args, context),
        Command::Status(args) => status::run(&args, context),
        Command::Discover(args) => discover::run(args, context),
        Command::Id(args) => id::run(args, context),
        Command::Info(args) => info::run(args, context),
        Command::Read(args) => read::run(args, context),
        Command::Write(args) => write::run(args, context),
        Command::Nbd(args) => nbd::run(args, context),
        Command::Perf(args) => perf::run(args, context),
    }
}
