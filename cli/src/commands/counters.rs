//! `ferrib counters`: a port's traffic and error counters, and those of its IPoIB interfaces.

use ferrib::mad::{Counters, MadPort};
use ferrib::wire::mad::Status;
use serde_json::{Map, json};

use super::ipoib;
use crate::common::{Context, DeviceArgs, PortName, Result};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    device: DeviceArgs,

    /// Which port of the peer, for a switch
    #[arg(long, value_name = "N", requires = "peer")]
    peer_port: Option<u8>,

    /// A LID, a GUID, a GID or an IP address. Without one, this port
    peer: Option<PortName>,
}

pub fn run(args: Args, context: &Context) -> Result {
    let device = &args.device.device;
    let interfaces = if args.peer.is_none() { ipoib::running_on(device) } else { Vec::new() };
    let rows = match &args.peer {
        Some(peer) => rows(&remote(&args, peer, context)?),
        None => match context.open(device) {
            Err(_) if !interfaces.is_empty() => {
                context.note("`ferrib ipoib` holds the adapter; `ferrib up` would share its port");
                Vec::new()
            }
            port => rows(&Counters::local(&MadPort::open(&port?)?)?),
        },
    };
    let mut lines: Vec<_> = rows.iter().map(|(name, value)| format!("{name:<30}{value}")).collect();
    let mut json: Map<_, _> =
        rows.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
    for report in interfaces {
        let text = |key| report[key].as_str().unwrap_or_default();
        lines.push(format!("{}: {}", text("name"), text("summary")));
        json.entry("interfaces").or_insert(json!({}))[text("name")] = report["counters"].clone();
    }
    context.report(lines.join("\n"), &json.into())
}

fn remote(args: &Args, peer: &PortName, context: &Context) -> Result<Counters> {
    let port = MadPort::open(&args.device.open_active(context)?)?;
    let address = peer.address(&port)?;
    Counters::read(&port, &address, args.peer_port.unwrap_or(0)).map_err(|error| {
        match error.status() {
            Some(Status::UNSUPPORTED) => {
                format!("{address} is up, but serves no counters: {error}").into()
            }
            Some(Status::INVALID_FIELD) => {
                format!("{error}. Name one of its ports with --peer-port").into()
            }
            _ => error.into(),
        }
    })
}

fn rows(counters: &Counters) -> Vec<(&'static str, u64)> {
    let basic = counters.basic();
    vec![
        ("transmitted_bytes", counters.transmitted_bytes()),
        ("received_bytes", counters.received_bytes()),
        ("transmitted_packets", counters.transmitted_packets()),
        ("received_packets", counters.received_packets()),
        ("transmit_wait", basic.transmit_wait().into()),
        ("transmit_discards", basic.transmit_discards().into()),
        ("receive_errors", basic.receive_errors().into()),
        ("symbol_errors", basic.symbol_errors().into()),
        ("link_recoveries", basic.link_recoveries().into()),
        ("link_downs", basic.link_downs().into()),
        ("remote_physical_errors", basic.remote_physical_errors().into()),
        ("switch_relay_errors", basic.switch_relay_errors().into()),
        ("transmit_constraint_errors", basic.transmit_constraint_errors().into()),
        ("receive_constraint_errors", basic.receive_constraint_errors().into()),
        ("link_integrity_errors", basic.link_integrity_errors().into()),
        ("buffer_overruns", basic.buffer_overruns().into()),
        ("vl15_dropped", basic.vl15_dropped().into()),
    ]
}
