//! `ferrib srp nbd`: remote disks as Network Block Devices.

use std::path::{Path, PathBuf};
use std::time::Duration;

use ferrib::srp::{Disk, Initiator, NbdServer, internal};

use super::control::ControlSocket;
use super::session::{SessionArgs, open_disk};
use crate::common::{Context, Result, SocketFile, owners};

/// How many commands a LUN gets at once. Where there may be several, none has more than half the queue.
const DEPTH: usize = 32;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    session: SessionArgs,

    /// The only disk to serve [default: every LUN, each named by its number]
    #[arg(long, value_name = "N")]
    lun: Option<u64>,

    /// Where to listen for NBD clients. Only this user can connect
    #[arg(long, value_name = "PATH")]
    socket: PathBuf,

    /// Where to listen for `srp status`. Only this user can connect
    #[arg(long, value_name = "SOCKET")]
    control: Option<PathBuf>,

    /// Refuse writes
    #[arg(long)]
    read_only: bool,
}

pub fn run(mut args: Args, context: &Context) -> Result {
    // First, so that the device's threads inherit it.
    let flusher = rustix::process::configure_io_flusher_behavior(true);
    let (_socket, listener) = SocketFile::listen(&args.socket)?;
    let control = args.control.as_deref().map(ControlSocket::listen).transpose()?;
    // It spares each small write a round trip.
    args.session.immediate_data = true;
    let depth = if args.lun.is_some() { DEPTH } else { 2 * DEPTH };
    let mut initiator = args.session.connect(context, Some(depth))?;
    let (disk, has_others) = first_disk(&mut initiator, args.lun)?;
    for (path, checked) in initiator.check_paths(&disk).iter().enumerate() {
        if let Err(error) = checked {
            context
                .note(format_args!("warning: path {} cannot take over for now: {error}", path + 1));
        }
    }
    let attach = attach_line(&std::path::absolute(&args.socket)?, &disk, has_others);
    let server = match args.lun {
        Some(_) => NbdServer::new(initiator, disk, listener)?,
        None => NbdServer::for_all_luns(initiator, listener)?,
    };
    let mut server = server.read_only(args.read_only);
    if let Some(control) = &control {
        let asked = internal::nbd_control(&mut server);
        control.serve(move || Ok(asked.status()?), None)?;
    }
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

/// Opens the first disk that is to be served, and says whether other LUNs are.
fn first_disk(initiator: &mut Initiator, lun: Option<u64>) -> Result<(Disk, bool)> {
    let luns = if lun.is_some() { Vec::new() } else { initiator.luns()? };
    // An array's first LUN may be its controller.
    let disk = luns.iter().find_map(|&lun| initiator.open(lun).ok());
    Ok((disk.map_or_else(|| open_disk(initiator, lun), Ok)?, luns.len() > 1))
}

/// `nbd-client` assumes blocks of 512 bytes, whatever the server says.
fn attach_line(socket: &Path, disk: &Disk, needs_name: bool) -> String {
    let block_size = disk.block_size();
    let name = if needs_name { format!(" -name {}", disk.lun()) } else { String::new() };
    let socket = socket.to_string_lossy();
    let is_plain = |c: char| c.is_alphanumeric() || "/._-+@:,".contains(c);
    let quote = if socket.chars().all(is_plain) { "" } else { "'" };
    let socket = socket.replace('\'', r"'\''");
    format!(
        "nbd-client -unix {quote}{socket}{quote} /dev/nbd0{name} -block-size {block_size} -connections 4"
    )
}
