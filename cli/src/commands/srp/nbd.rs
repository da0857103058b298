//! `ferrib srp nbd`: a remote disk as a Network Block Device.

use std::path::{Path, PathBuf};
use std::time::Duration;

use ferrib::srp::NbdServer;

use super::session::{SessionArgs, open_unambiguous_disk};
use crate::common::{Context, Result, SocketFile, owners};

/// How many commands the target gets at once.
const DEPTH: usize = 32;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    session: SessionArgs,

    /// The disk [default: the target's only one]
    #[arg(long, value_name = "N")]
    lun: Option<u64>,

    /// Where to listen for NBD clients. Only this user can connect
    #[arg(long, value_name = "PATH")]
    socket: PathBuf,

    /// Refuse writes
    #[arg(long)]
    read_only: bool,
}

pub fn run(args: Args, context: &Context) -> Result {
    // First, so that the device's threads inherit it.
    let flusher = rustix::process::configure_io_flusher_behavior(true);
    let (_socket, listener) = SocketFile::listen(&args.socket)?;
    let mut initiator = args.session.connect(context, Some(DEPTH))?;
    let disk = open_unambiguous_disk(&mut initiator, args.lun)?;
    for (path, checked) in initiator.check_paths(&disk).iter().enumerate() {
        if let Err(error) = checked {
            context
                .note(format_args!("warning: path {} cannot take over for now: {error}", path + 1));
        }
    }
    let attach = attach_line(&std::path::absolute(&args.socket)?, disk.block_size());
    let server = NbdServer::new(initiator, disk, listener)?.read_only(args.read_only);
    let risk = "a filesystem mounted on this host could deadlock when memory is short";
    if let Err(error) = flusher {
        context.note(format_args!(
            "warning: cannot set PR_SET_IO_FLUSHER ({error}), so {risk}; it needs CAP_SYS_RESOURCE"
        ));
    }
    if let Err(error) = ferrib_host::lock_memory(&owners::all()) {
        context.note(format_args!(
            "warning: cannot lock memory ({error}), so {risk}; raise `ulimit -l`"
        ));
    }
    let stop = context.stop()?;
    // A target may need long to flush. The server itself gives up on one that it cannot reach.
    stop.set_grace(Duration::MAX);
    context.note(format_args!("to make it a block device: {attach}"));
    context.print(format_args!("ready {}", args.socket.display()))?;
    crate::systemd::notify_ready();
    Ok(server.run(stop)?)
}

/// `nbd-client` assumes blocks of 512 bytes, whatever the server says.
fn attach_line(socket: &Path, block_size: u32) -> String {
    let socket = socket.to_string_lossy();
    let is_plain = |c: char| c.is_alphanumeric() || "/._-+@:,".contains(c);
    let quote = if socket.chars().all(is_plain) { "" } else { "'" };
    let socket = socket.replace('\'', r"'\''");
    format!(
        "nbd-client -unix {quote}{socket}{quote} /dev/nbd0 -block-size {block_size} -connections 4"
    )
}
