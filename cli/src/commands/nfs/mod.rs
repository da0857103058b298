//! `ferrib nfs`: the files of an NFS server.

mod get;
mod ls;
mod put;
mod rights;
mod url;

use std::path::Path;
use std::time::Duration;

use ferrib::nfs::rpc::Credentials;
use ferrib::nfs::{Client, File, FileKind, Options};
use ferrib::verbs::Port;
use url::Url;

use crate::common::destination::names_directory;
use crate::common::{Context, DeviceArgs, Error, Result, units};

/// A copy has this many buffers in flight, each of at most `STEP` bytes, and no other memory.
/// Beside up to 16 MiB that the client is sending, one buffer is being committed and one filled.
const WINDOW: usize = 6;
const STEP: u64 = 4 << 20;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// List a directory
    Ls(ls::Args),
    /// Copy a file from the server
    Get(get::Args),
    /// Copy a file to the server's stable storage
    Put(put::Args),
}

#[derive(Debug, clap::Args)]
struct ClientArgs {
    #[command(flatten)]
    device: DeviceArgs,

    /// The user to act as; by default this process's, with its groups
    #[arg(long, value_name = "UID:GID", value_parser = user)]
    user: Option<Credentials>,

    /// How long to wait while the server serves nothing, as during its reboot
    #[arg(long, default_value = "300", value_name = "SECONDS", value_parser = units::timeout)]
    timeout: Duration,
}

fn user(text: &str) -> Result<Credentials, &'static str> {
    let numbers =
        text.split_once(':').and_then(|(uid, gid)| uid.parse().ok().zip(gid.parse().ok()));
    let (uid, gid) = numbers.ok_or("give two numbers, as in 1000:100")?;
    Ok(Credentials::new(uid, gid, &[]))
}

impl ClientArgs {
    fn connect(&self, url: &Url, context: &Context) -> Result<(Port, Client)> {
        let server = url.resolve()?;
        let port = self.device.open_active(context)?;
        let options = Options::default().timeout(self.timeout);
        let options = self.user.clone().into_iter().fold(options, Options::credentials);
        let client = Client::connect(&port, server, options)?;
        Ok((port, client))
    }
}

/// As on a local disk, a path that ends in a slash must be a directory's.
fn lookup(client: &mut Client, path: &Path) -> Result<File> {
    let file = client.lookup(path)?;
    match file.attributes().kind {
        FileKind::Directory => Ok(file),
        _ if !names_directory(path) => Ok(file),
        FileKind::Symlink => Err(is_a_link(path)),
        _ => Err(format!("{path:?} is not a directory").into()),
    }
}

fn is_a_link(path: &Path) -> Error {
    format!("{path:?} is a symbolic link; name what it leads to").into()
}

fn changed(source: &Path) -> Error {
    format!("{source:?} changed while it was copied; try again when nobody writes to it").into()
}

pub fn run(args: Args, context: &Context) -> Result {
    match args.command {
        Command::Ls(args) => ls::run(&args, context),
        Command::Get(args) => get::run(&args, context),
        Command::Put(args) => put::run(&args, context),
    }
}
