//! `ferrib ats`: IP addresses as records in the subnet administrator.

use std::net::IpAddr;

use ferrib::cm::{Ats, Cause};
use ferrib::mad::MadPort;
use ferrib::wire::{Gid, PKey};
use serde_json::json;

use crate::common::{Context, DeviceArgs, PortName, Result, units};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// Register addresses for this port, and keep them registered until stopped
    Register {
        #[command(flatten)]
        service: ServiceArgs,
        /// The addresses, the primary one first
        #[arg(required = true, value_name = "IP")]
        addresses: Vec<IpAddr>,
    },
    /// Print the GID of an IP address, or the addresses of a port
    Resolve {
        #[command(flatten)]
        service: ServiceArgs,
        /// An IP address, or a port's GID, GUID or LID. What could be a GID is first taken for IPv6
        #[arg(value_name = "IP|GID")]
        name: PortName,
    },
}

#[derive(Debug, clap::Args)]
struct ServiceArgs {
    #[command(flatten)]
    device: DeviceArgs,
    /// The P_Key to register under, or to prefer. Some early peers find only records under 0
    #[arg(long, value_name = "P", default_value = "0xffff", value_parser = units::pkey)]
    pkey: PKey,
}

impl Args {
    pub fn serves(&self) -> bool {
        matches!(self.action, Action::Register { .. })
    }
}

pub fn run(args: Args, context: &Context) -> Result {
    match args.action {
        Action::Register { service, addresses } => register(&service, &addresses, context),
        Action::Resolve { service, name } => resolve(&service, name, context),
    }
}

fn register(service: &ServiceArgs, addresses: &[IpAddr], context: &Context) -> Result {
    let port = service.device.open_active(context)?;
    let ats = Ats::open(&port)?.pkey(service.pkey);
    let stop = context.stop()?;
    let own = port.gid(0)?;
    let mut registrations = Vec::new();
    let mut serve = || -> Result {
        for &address in addresses {
            registrations.push(ats.register(address)?);
            // No refusal, since nothing tells a live claim from the record of a killed program.
            for rival in ats.resolve(address).into_iter().flatten().filter(|&gid| gid != own) {
                context.note(format_args!(
                    "warning: {address} is also registered for the port {rival}. Unless that \
                     record is stale, clients may reach either; give one of the two another address"
                ));
            }
        }
        context.print(format_args!("ready {own}"))?;
        Ok(stop.wait_while_well(|| port.device().check())?)
    };
    let served = serve();
    let deleted: Vec<_> = registrations.into_iter().map(|it| it.unregister()).collect();
    served?;
    Ok(deleted.into_iter().collect::<ferrib::cm::Result<()>>()?)
}

fn resolve(service: &ServiceArgs, name: PortName, context: &Context) -> Result {
    let port = service.device.open_active(context)?;
    let ats = Ats::open(&port)?.pkey(service.pkey);
    let name = match name {
        PortName::Gid(gid) => gid.to_ip(),
        other => other.gid(&MadPort::open(&port)?)?.to_ip(),
    };
    let missing = match ats.resolve(name) {
        Ok(gids) => return report(gids.into_iter().map(|gid| (name, gid)), true, context),
        Err(error) if matches!(error.cause(), Cause::Unresolved { .. }) => error,
        Err(error) => return Err(error.into()),
    };
    let addresses = if name.is_ipv6() { ats.addresses(name.into())? } else { Vec::new() };
    match (addresses.is_empty(), name) {
        (true, IpAddr::V4(_)) => Err(missing.into()),
        (true, IpAddr::V6(_)) => {
            Err(format!("{missing}. No record has it as its GID either").into())
        }
        (false, _) => report(addresses.into_iter().map(|ip| (ip, name.into())), false, context),
    }
}

fn report(records: impl Iterator<Item = (IpAddr, Gid)>, gids: bool, context: &Context) -> Result {
    let records: Vec<_> = records.map(|(ip, gid)| (ip.to_string(), gid.to_string())).collect();
    let lines: Vec<&str> = records.iter().map(|(ip, gid)| &**if gids { gid } else { ip }).collect();
    let objects: Vec<_> = records.iter().map(|(ip, gid)| json!({"ip": ip, "gid": gid})).collect();
    context.report(lines.join("\n"), &json!({ "records": objects }))
}
