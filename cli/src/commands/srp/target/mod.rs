//! `ferrib srp target`.

mod config;
mod file;
mod luns;
mod options;

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use config::Config;
use ferrib::srp::Target;
use ferrib::srp::internal::{self, Acl};
use ferrib::verbs::runtime::Runtime;
use luns::Luns;
use options::Options;
use serde_json::json;

use super::control::ControlSocket;
use super::session::open_ports;
use crate::common::{Context, Result, misuse, resources, text, units};

/// How often the adapters and the target's thread are checked.
const HEALTH_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug, clap::Args)]
#[command(group = clap::ArgGroup::new("access").required(true))]
pub struct Args {
    #[command(flatten)]
    options: Options,

    /// A TOML file, in place of the options above. SIGHUP applies it again
    #[arg(long, value_name = "FILE", group = "access", conflicts_with_all = options::IDS)]
    config: Option<PathBuf>,

    /// Only check the configuration and its files. A target may be serving them meanwhile
    #[arg(long)]
    check: bool,

    /// Where to listen for `srp status` and `srp reload`. Only this user can connect
    #[arg(long, value_name = "SOCKET")]
    control: Option<PathBuf>,

    /// How long to wait for a link
    #[arg(long, default_value = "60", value_name = "SECONDS", value_parser = units::seconds)]
    wait: Duration,
}

impl Args {
    pub fn serves(&self) -> bool {
        !self.check
    }

    fn config(&self) -> Result<Config> {
        match &self.config {
            Some(_) if self.options.names_a_device() => {
                Err(misuse("with --config, the file names the devices; leave out --device"))
            }
            Some(path) => file::read(path),
            None => self.options.config(),
        }
    }
}

pub fn run(args: Args, context: &Context) -> Result {
    // Each LUN and each channel takes a descriptor, and each storage thread two.
    resources::raise_file_limit();
    if args.check {
        return check(&args.config()?, context);
    }
    let reload = args.config.as_ref().map(|_| context.hangups()).transpose()?;
    let config = args.config()?;
    let control = args.control.as_deref().map(ControlSocket::listen).transpose()?;
    let luns = Luns::default().successor(&config.luns)?;
    warn_of_closed_luns(&config, context);

    let mut builder = Target::builder().max_channels(config.max_channels.into());
    if let Some(number) = config.ip_port {
        builder = builder.ip_port(number);
    }
    let ports = open_ports(&config.devices, args.wait, context)?;
    let stop = context.stop()?;
    let builder = ports.iter().fold(builder, |builder, port| builder.port(port));
    let target = internal::start_target(builder, luns.configs())?;
    let asked = internal::control(&target);
    let reloaders =
        control.as_ref().map(|it| it.serve(move || Ok(asked.status()?), reload.clone()));
    let reloaders = reloaders.transpose()?;

    let addresses: Vec<String> = target.addresses().iter().map(ToString::to_string).collect();
    context.print(format_args!("ready {}", addresses.join(" ")))?;
    crate::systemd::notify_ready();

    let mut service = Service { target, luns, config };
    let runtime = Runtime::system();
    let events = Vec::from_iter(reload.iter().map(AsFd::as_fd).chain([stop.as_fd()]));
    while !stop.is_requested() {
        if let (Some(path), Some(true)) = (&args.config, reload.as_ref().map(|it| it.clear())) {
            // Before the file is read, since those who ask later may have changed it again.
            let clients = Vec::from_iter(reloaders.iter().flat_map(|it| it.try_iter()));
            let outcome = service.reload(path, context);
            match &outcome {
                Ok(summary) => context.note(summary),
                Err(error) => context.note(format_args!("error: {error}")),
            }
            clients.into_iter().for_each(|client| client.answer(&outcome));
        }
        // One adapter that works is enough.
        ports.iter().map(|port| port.device().check()).reduce(Result::or).transpose()?;
        service.target.check()?;
        runtime.wait(&events, runtime.deadline(HEALTH_INTERVAL));
    }
    Ok(service.target.stop()?)
}

fn check(config: &Config, context: &Context) -> Result {
    let count = Luns::default().check(&config.luns)?.len();
    warn_of_closed_luns(config, context);
    context.report(
        format_args!("valid, with {}", text::count(count, "LUN")),
        &json!({ "luns": count }),
    )
}

fn warn_of_closed_luns(config: &Config, context: &Context) {
    for lun in config.luns.iter().filter(|lun| lun.acl == Acl::default()) {
        let problem = format!("LUN {} admits nobody; list its hosts under allow", lun.number);
        context.note(format_args!("warning: {}", lun.places.blame("allow", problem)));
    }
}

/// A target, and what it serves.
struct Service {
    target: Target,
    luns: Luns,
    /// As it was started with.
    config: Config,
}

impl Service {
    /// Applies the file, and says what came of it.
    fn reload(&mut self, path: &Path, context: &Context) -> Result<String> {
        let (config, luns) =
            self.prepare(path).map_err(|error| format!("{error}\nThe target serves as before."))?;
        warn_of_closed_luns(&config, context);
        self.luns = luns;
        internal::reconfigure(&mut self.target, self.luns.configs())?;
        Ok(format!("reloaded {}, with {}", path.display(), text::count(config.luns.len(), "LUN")))
    }

    fn prepare(&self, path: &Path) -> Result<(Config, Luns)> {
        let (old, new) = (&self.config, file::read(path)?);
        let changes = [
            ("devices", new.devices != old.devices),
            ("ip_port", new.ip_port != old.ip_port),
            ("max_channels", new.max_channels != old.max_channels),
        ];
        if let Some((key, _)) = changes.iter().find(|(_, has_changed)| *has_changed) {
            let problem =
                format!("{key} cannot change in a reload; undo that, or restart the target");
            return Err(new.places.blame(key, problem));
        }
        let luns = self.luns.successor(&new.luns)?;
        Ok((new, luns))
    }
}
