//! `ferrib info`: what a device and its ports are.

use std::time::Duration;

use ferrib::DeviceName;
use ferrib::verbs::{Device, ErrorKind, Port};
use ferrib::wire::packet::LinkLayer;
use ferrib::wire::{Gid, Guid};
use serde_json::{Map, Value, json};

use crate::common::{Context, Result, device, units};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A PCI function (0000:03:00.0) or a software adapter (sim:FABRIC/NODE); options follow commas
    #[arg(long, env = "FERRIB_DEVICE", value_name = "DEVICE")]
    #[arg(value_parser = device::name)]
    device: DeviceName,

    /// How long to let the link come up, which opening takes down; then it is shown as it is
    #[arg(long, default_value = "2", value_name = "SECONDS", value_parser = units::seconds)]
    wait: Duration,
}

/// Facts in the order in which they are shown, by their JSON keys.
type Facts = Vec<(&'static str, Value)>;

pub fn run(args: Args, context: &Context) -> Result {
    let port = context.open(&args.device)?;
    match port.wait_active(args.wait) {
        Err(error) if error.kind() != ErrorKind::TimedOut => return Err(error.into()),
        _ => {}
    }
    let (text, json) = describe(port.device())?;
    context.report(text, &json)
}

/// The device and its ports, for people and for programs.
pub fn describe(device: &Device) -> Result<(String, Value)> {
    let facts = device_facts(device)?;
    let mut lines = vec![device.name().to_owned()];
    lines.extend(show(&facts, 2));
    let mut ports = Vec::new();
    for number in 1..=device.attributes().ports {
        let facts = port_facts(&device.port(number)?)?;
        lines.push(format!("  port {number}"));
        lines.extend(show(&facts, 4));
        ports.push(object([("number", json!(number))].into_iter().chain(facts)));
    }
    let outer = [("device", json!(device.name())), ("ports", json!(ports))];
    Ok((lines.join("\n"), object(facts.into_iter().chain(outer))))
}

fn object(facts: impl Iterator<Item = (&'static str, Value)>) -> Value {
    facts.map(|(key, value)| (key.to_owned(), value)).collect::<Map<_, _>>().into()
}

fn show(facts: &Facts, indent: usize) -> impl Iterator<Item = String> {
    fn plain(value: &Value) -> String {
        match value {
            Value::String(text) => text.clone(),
            Value::Bool(truth) => if *truth { "yes" } else { "no" }.to_owned(),
            Value::Array(items) => items.iter().map(plain).collect::<Vec<_>>().join(" "),
            other => other.to_string(),
        }
    }
    facts.iter().filter(|(_, value)| !value.is_null()).map(move |(key, value)| {
        format!(
            "{:indent$}{:width$}{}",
            "",
            key.replace('_', " "),
            plain(value),
            width = 24 - indent
        )
    })
}

fn device_facts(device: &Device) -> Result<Facts> {
    let it = device.attributes();
    Ok(vec![
        ("model", json!(it.model)),
        ("pci_id", json!(format!("{:04x}:{:04x}", it.vendor_id, it.device_id))),
        ("virtual_function", json!(it.virtual_function)),
        ("firmware", json!(it.firmware_version)),
        ("board", json!(it.board_id)),
        ("description", json!(device.description()?)),
        ("node_guid", json!(it.node_guid.to_string())),
        ("system_guid", json!(it.system_guid.to_string())),
        ("max_qps", json!(it.max_qps)),
        ("max_queue_entries", json!(it.max_queue_entries)),
        ("max_cq_entries", json!(it.max_cq_entries)),
        ("max_message_bytes", json!(it.max_message_len)),
        ("atomics", json!(it.atomics)),
        ("fast_registration", json!(it.fast_registration)),
    ])
}

fn port_facts(port: &Port) -> Result<Facts> {
    let it = port.attributes()?;
    let mut gids = (0..=u8::MAX)
        .take(it.gid_table_len.into())
        .map(|index| port.gid(index))
        .collect::<Result<Vec<_>, _>>()?;
    gids.retain(|gid| gid.guid() != Guid(0) || (it.mac.is_some() && *gid != Gid::default()));
    let mut facts = vec![
        ("link_layer", json!(it.link_layer.to_string())),
        ("state", json!(it.state.to_string())),
        ("physical_state", json!(it.physical_state.to_string())),
        ("not_active_because", json!(crate::common::device::obstacle(port)?)),
        ("rate", json!(it.rate.map(|rate| rate.to_string()))),
        ("active_mtu", json!(it.active_mtu.bytes())),
        ("max_mtu", json!(it.max_mtu.bytes())),
        ("guid", json!(it.guid.to_string())),
        ("gids", gids.iter().map(Gid::to_string).collect()),
    ];
    if it.link_layer == LinkLayer::InfiniBand {
        let pkeys = port.pkeys()?.into_iter().filter(|pkey| pkey.partition() != 0);
        facts.extend([
            ("lid", json!(it.lid.get())),
            ("lmc", json!(it.lmc)),
            ("sm_lid", json!(it.sm_lid.get())),
            ("pkeys", pkeys.map(|pkey| pkey.to_string()).collect()),
            ("capabilities", json!(format!("{:#010x}", it.capabilities.bits()))),
        ]);
    }
    if let Some(mac) = it.mac {
        facts.push(("mac", json!(mac.to_string())));
    }
    let addresses = port.ip_addresses();
    if it.mac.is_some() || !addresses.is_empty() {
        facts.push(("ip_addresses", addresses.iter().map(ToString::to_string).collect()));
    }
    Ok(facts)
}
