//! `ferrib serve-hca`: a software ConnectX for a virtual machine.

use std::fmt::Write as _;
use std::fs::File;
use std::io::Write as _;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use ferrib::DeviceName;
use ferrib::internal::DeviceNameExt;
use ferrib::verbs::runtime::{Runtime, Task, Watch};
use ferrib::wire::Guid;
use ferrib_hca::mlx5::layout::{CmdHcaCap, Layout, Opcode};
use ferrib_sim::internal::{CommandRecord, Link, Model, Monitor, ProfileExt, Server, WqeRecord};
use ferrib_sim::{Card, Profile};

use crate::common::{Context, Result, SocketFile, device, misuse, units};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The software adapter, as sim:FABRIC/NODE
    #[arg(long, env = "FERRIB_DEVICE", value_name = "DEVICE")]
    #[arg(value_parser = device::name)]
    device: DeviceName,

    /// Where to listen for QEMU's vfio-user-pci device
    #[arg(long, value_name = "PATH")]
    socket: PathBuf,

    /// Write a line for each firmware command: name, request, reply and any refusal, between tabs
    #[arg(long, value_name = "FILE", hide = true)]
    command_log: Option<PathBuf>,

    /// Write a line for each send WQE: its QP's service type, a tab, and its bytes
    #[arg(long, value_name = "FILE", hide = true)]
    wqe_log: Option<PathBuf>,

    /// Have a second InfiniBand port, which is this node of the same fabric
    #[arg(long, value_name = "NODE", hide = true)]
    second_port: Option<String>,

    #[command(flatten)]
    profile: ProfileArgs,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "The adapter")]
struct ProfileArgs {
    /// Its generation: connectx-4 or connectx-7
    #[arg(long, default_value_t)]
    card: Card,
    /// Its node and port GUID, instead of the one that follows from the node's name
    #[arg(long)]
    guid: Option<Guid>,

    /// Be a virtual function
    #[arg(long)]
    virtual_function: bool,

    /// Offer the vport commands for port queries
    #[arg(long, hide = true)]
    ib_virt: bool,

    /// Override a general capability, by its name in Linux's cmd_hca_cap
    #[arg(long, value_name = "NAME=NUMBER", value_parser = capability, hide = true)]
    capability: Vec<(String, u64)>,

    /// How long firmware takes to start
    #[arg(long, value_name = "SECONDS", default_value = "0", value_parser = units::seconds)]
    slow_start: Duration,

    /// How long the link takes to train
    #[arg(long, value_name = "SECONDS", default_value = "0", value_parser = units::seconds)]
    slow_link: Duration,
}

fn capability(text: &str) -> Result<(String, u64), &'static str> {
    let parsed = text.split_once('=').and_then(|(name, value)| Some((name, value.parse().ok()?)));
    let (name, value): (_, u64) =
        parsed.ok_or("give a name and a number, such as log_max_qp=12")?;
    let field = CmdHcaCap::DESCRIPTION.fields.iter().find(|field| field.name == name);
    let width = field.ok_or("the adapter has no capability of that name")?.width;
    let fits = (u64::BITS - value.leading_zeros()) as usize <= width;
    fits.then(|| (name.into(), value)).ok_or("that number is too large for the capability")
}

impl ProfileArgs {
    fn profile(&self) -> Profile {
        let mut profile = Profile::default()
            .card(self.card)
            .always_stamps(true)
            .virtual_function(self.virtual_function)
            .ib_virt(self.ib_virt)
            .slow_start(self.slow_start)
            .slow_link(self.slow_link);
        if let Some(guid) = self.guid {
            profile = profile.guid(guid);
        }
        self.capability
            .iter()
            .fold(profile, |profile, (name, value)| profile.capability(name, *value))
    }
}

pub fn run(args: Args, context: &Context) -> Result {
    let (fabric, node) = args.device.software().ok_or_else(|| {
        let cure = "only a software adapter, sim:FABRIC/NODE, can be served";
        misuse(format!("{} is a real card; {cure}", args.device))
    })?;
    let stop = context.stop()?;
    let runtime = Runtime::system();
    let profile = args.profile.profile();
    let monitor = profile.monitor();
    if args.command_log.is_some() {
        monitor.log_commands();
    }
    if args.wqe_log.is_some() {
        monitor.log_wqes();
    }
    let mut model = Model::new(profile, Link::join(&runtime, fabric, node)?);
    if let Some(second) = &args.second_port {
        model = model.with_second_port(Link::join(&runtime, fabric, Some(second))?);
    }
    let (_socket, listener) = SocketFile::listen(&args.socket)?;
    let log_error = Arc::new(OnceLock::new());
    let commands = LogFile::create("command", args.command_log.as_deref(), &log_error)?;
    let wqes = LogFile::create("WQE", args.wqe_log.as_deref(), &log_error)?;
    let server = Server::new(model, listener)?;
    let task = runtime.spawn("vfio-user", LoggedServer { server, monitor, commands, wqes })?;
    context.print(format_args!("ready {}", args.socket.display()))?;
    while !stop.wait(Duration::MAX) {}
    drop(task);
    log_error.get().map_or(Ok(()), |error| Err(error.clone().into()))
}

struct LoggedServer {
    server: Server,
    monitor: Monitor,
    commands: LogFile,
    wqes: LogFile,
}

impl Task for LoggedServer {
    fn step(&mut self, now: Instant) -> Option<Instant> {
        let next = self.server.step(now);
        self.commands.append(|| self.monitor.take_commands().iter().map(command_line).collect());
        self.wqes.append(|| self.monitor.take_wqes().iter().map(wqe_line).collect());
        next
    }

    fn watch<'a>(&'a self, watch: &mut Watch<'a>) {
        self.server.watch(watch);
    }
}

/// A log that may have been asked for. It ends at its first error, which the program exits with.
struct LogFile {
    name: &'static str,
    file: Option<File>,
    error: Arc<OnceLock<String>>,
}

impl LogFile {
    fn create(
        name: &'static str,
        path: Option<&Path>,
        error: &Arc<OnceLock<String>>,
    ) -> Result<Self, String> {
        let create = |path: &Path| {
            File::create(path).map_err(|error| format!("cannot create {}: {error}", path.display()))
        };
        Ok(Self { name, file: path.map(create).transpose()?, error: error.clone() })
    }

    fn append(&mut self, lines: impl FnOnce() -> String) {
        let Some(file) = &mut self.file else { return };
        if let Err(error) = file.write_all(lines().as_bytes()) {
            tracing::error!("the {} log ends here: {error}", self.name);
            self.file = None;
            _ = self.error.set(format!("the {} log is incomplete: {error}", self.name));
        }
    }
}

fn command_line(command: &CommandRecord) -> String {
    let mut line = Opcode(command.opcode).to_string();
    push_column(&mut line, &command.input);
    push_column(&mut line, &command.output);
    command.refusal.iter().for_each(|refusal| _ = write!(line, "\t{refusal}"));
    line + "\n"
}

fn wqe_line(wqe: &WqeRecord) -> String {
    let mut line = format!("{:02x}", wqe.service_type);
    push_column(&mut line, &wqe.bytes);
    line + "\n"
}

fn push_column(line: &mut String, bytes: &[u8]) {
    line.push('\t');
    bytes.iter().for_each(|byte| _ = write!(line, "{byte:02x}"));
}
