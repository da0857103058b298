//! `ferrib status`: who uses a held adapter, and with what.

use ferrib::DeviceName;
use ferrib::internal::DeviceNameExt;
use ferrib_host::ProcessStatus;
use indicatif::HumanBytes;
use serde_json::{Value, json};

use crate::common::text::count;
use crate::common::{Context, Result, device};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A PCI function (0000:03:00.0) or a software adapter (sim:FABRIC/NODE)
    #[arg(long, env = "FERRIB_DEVICE", value_name = "DEVICE", value_parser = device::name)]
    device: DeviceName,
}

pub fn run(args: Args, context: &Context) -> Result {
    let adapter = args.device.adapter();
    let owner = args.device.find_owner(context.patience)?.ok_or_else(|| {
        format!("no `ferrib up` of this user holds {adapter}, so it has no clients; start one")
    })?;
    let clients = ferrib_host::status(&owner)?;
    let mut lines = vec![format!("{adapter} has {}", count(clients.len(), "client"))];
    lines.extend(clients.iter().flat_map(describe));
    let json = json!({ "device": adapter, "clients": Vec::from_iter(clients.iter().map(to_json)) });
    context.report(lines.join("\n"), &json)
}

fn describe(client: &ProcessStatus) -> Vec<String> {
    let counts = [
        count(client.counts.pds, "PD"),
        count(client.counts.keys, "key"),
        count(client.counts.cqs, "CQ"),
        count(client.counts.srqs, "SRQ"),
        count(client.qps.len(), "QP"),
        count(client.leases, "SA record"),
    ];
    let mut lines = vec![
        format!("\npid {}: {}", client.pid, client.command),
        format!("  {} pinned, {}", HumanBytes(client.pinned), counts.join(", ")),
    ];
    lines.extend(client.qps.iter().map(|qp| {
        let peer = qp.peer_qpn.map(|qpn| format!(" to QP {qpn}")).unwrap_or_default();
        format!("  QP {} {} {}{peer}", qp.qpn, qp.kind, qp.state)
    }));
    lines.extend(client.connections.iter().map(|connection| {
        let qp = connection.qpn.map(|qpn| format!(" on QP {qpn}")).unwrap_or_default();
        format!("  connection with {} {}{qp}", connection.peer, connection.state)
    }));
    lines.extend(client.services.iter().map(|service| format!("  listening on {service}")));
    lines
}

fn to_json(client: &ProcessStatus) -> Value {
    let qps = client.qps.iter().map(|qp| {
        json!({
            "qpn": qp.qpn.get(),
            "type": qp.kind.to_string(),
            "state": qp.state.to_string(),
            "peer_qpn": qp.peer_qpn.map(|qpn| qpn.get()),
        })
    });
    let connections = client.connections.iter().map(
        |it| json!({ "peer": it.peer, "state": it.state, "qpn": it.qpn.map(|qpn| qpn.get()) }),
    );
    json!({
        "pid": client.pid,
        "command": client.command,
        "pinned_bytes": client.pinned,
        "pds": client.counts.pds,
        "keys": client.counts.keys,
        "cqs": client.counts.cqs,
        "srqs": client.counts.srqs,
        "sa_records": client.leases,
        "qps": Vec::from_iter(qps),
        "connections": Vec::from_iter(connections),
        "listeners": client.services,
    })
}
