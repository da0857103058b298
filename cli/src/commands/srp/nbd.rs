//! `ferrib srp nbd`: a remote disk as a Network Block Device.

use std::ffi::c_void;
use std::io;
use std::path::PathBuf;

use ferrib::srp::NbdServer;

use super::session::{SessionArgs, open_disk};
use crate::frame::{Context, Result, SocketFile};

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
    // Before the login, which would end the session of a server that has this socket.
    let (_socket, listener) = SocketFile::listen(&args.socket)?;
    let mut initiator = args.session.connect(context, Some(DEPTH))?;
    if args.lun.is_none() && initiator.luns()?.len() > 1 {
        return Err(
            "the target has several LUNs; choose one with --lun (`ferrib srp info` lists them)"
                .into(),
        );
    }
    let disk = open_disk(&mut initiator, args.lun)?;
    for (path, checked) in initiator.check_paths(&disk).iter().enumerate() {
        if let Err(error) = checked {
            context
                .note(format_args!("warning: path {} cannot take over for now: {error}", path + 1));
        }
    }
    let server = NbdServer::new(initiator, disk, listener)?.read_only(args.read_only);
    let risk = "a filesystem mounted on this host could deadlock when memory is short";
    if let Err(error) = flusher {
        context.note(format_args!(
            "warning: cannot set PR_SET_IO_FLUSHER ({error}), so {risk}; it needs CAP_SYS_RESOURCE"
        ));
    }
    if let Err(error) = lock_memory() {
        context.note(format_args!(
            "warning: cannot lock memory ({error}), so {risk}; raise `ulimit -l`"
        ));
    }
    let stop = context.stop()?;
    context.print(format_args!("ready {}", args.socket.display()))?;
    // Once killed, it must not go on to send writes that a successor may have overwritten.
    context.caller().map(|caller| server.abandon_on(caller)).transpose()?;
    Ok(server.run(stop)?)
}

/// Locks the program, its stacks and its heap. Under `ferrib up`, `mlockall` would also read in and
/// lock every disk that a target in this process has mapped.
fn lock_memory() -> io::Result<()> {
    for line in std::fs::read_to_string("/proc/self/maps")?.lines() {
        let Some((start, end)) = private_range(line) else { continue };
        // SAFETY: locking reads and writes no memory, and fails on a range that has been unmapped.
        if unsafe { libc::mlock(start as *const c_void, end - start) } != 0 {
            let error = io::Error::last_os_error();
            if std::fs::read_to_string("/proc/self/maps")?.lines().any(|still| still == line) {
                return Err(error);
            }
        }
    }
    Ok(())
}

/// The addresses in a line of `maps`, if they are readable and private.
fn private_range(line: &str) -> Option<(usize, usize)> {
    let (range, rest) = line.split_once(' ')?;
    let (start, end) = range.split_once('-')?;
    let address = |text| usize::from_str_radix(text, 16).ok();
    let wanted = matches!(rest.as_bytes(), [b'r', _, _, b'p', ..]) && !rest.contains("[v");
    wanted.then_some((address(start)?, address(end)?))
}
