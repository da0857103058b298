//! The files' names and values, in Linux's formats.

use std::cell::OnceCell;
use std::path::PathBuf;

use ferrib_mad::{Counters, MadPort};
use ferrib_verbs::internal::{self, MadOutcome};
use ferrib_verbs::{LinkLayer, Port, PortAttributes};
use ferrib_wire::mad::smp::NodeDescription;
use ferrib_wire::mad::{Class, Mad, Method};
use ferrib_wire::{Gid, Guid, PKey};

use crate::DEVICE_NAME;
use crate::link::{LinkRate, capabilities};

/// The number of `/dev/null`, which is what the library shows for a device file.
const DEVICE_NUMBER: &str = "1:3";
const STATES: [&str; 5] = ["NOP", "DOWN", "INIT", "ARMED", "ACTIVE"];
const PHYSICAL_STATES: [&str; 8] = [
    "<unknown>",
    "Sleep",
    "Polling",
    "Disabled",
    "PortConfigurationTraining",
    "LinkUp",
    "LinkErrorRecovery",
    "Phy Test",
];

type Result<T> = std::result::Result<T, String>;
/// Gives a file's present value.
pub type Attribute = Box<dyn Fn(&Readings<'_>) -> Result<String> + Send>;

/// What the adapter is asked for one refresh, each thing at most once.
pub struct Readings<'a> {
    port: &'a Port,
    attributes: OnceCell<Result<PortAttributes>>,
    pkeys: OnceCell<Result<Vec<PKey>>>,
    counters: OnceCell<Result<Counters>>,
}

impl<'a> Readings<'a> {
    pub fn of(port: &'a Port) -> Self {
        Self {
            port,
            attributes: OnceCell::new(),
            pkeys: OnceCell::new(),
            counters: OnceCell::new(),
        }
    }
}

fn once<T, E: ToString>(
    cell: &OnceCell<Result<T>>,
    read: impl FnOnce() -> std::result::Result<T, E>,
) -> Result<&T> {
    cell.get_or_init(|| read().map_err(|error| error.to_string())).as_ref().map_err(Clone::clone)
}

/// A file's name, and how to find what it holds.
type Field<Source, Value> = (&'static str, fn(&Source) -> Value);

const OF_PORT: [Field<PortAttributes, String>; 8] = [
    ("state", |port| numbered(port.state.get(), &STATES)),
    ("phys_state", |port| numbered(port.physical_state.get(), &PHYSICAL_STATES)),
    ("lid", |port| format!("{:#x}", port.lid.get())),
    ("lid_mask_count", |port| port.lmc.to_string()),
    ("sm_lid", |port| format!("{:#x}", port.sm_lid.get())),
    ("sm_sl", |port| port.sm_sl.to_string()),
    ("cap_mask", |port| format!("{:#010x}", capabilities(port))),
    ("rate", |port| LinkRate::of(port).to_string()),
];

const COUNTERS: [Field<Counters, u64>; 21] = [
    ("symbol_error", |it| it.basic().symbol_errors().into()),
    ("link_error_recovery", |it| it.basic().link_recoveries().into()),
    ("link_downed", |it| it.basic().link_downs().into()),
    ("port_rcv_errors", |it| it.basic().receive_errors().into()),
    ("port_rcv_remote_physical_errors", |it| it.basic().remote_physical_errors().into()),
    ("port_rcv_switch_relay_errors", |it| it.basic().switch_relay_errors().into()),
    ("port_xmit_discards", |it| it.basic().transmit_discards().into()),
    ("port_xmit_constraint_errors", |it| it.basic().transmit_constraint_errors().into()),
    ("port_rcv_constraint_errors", |it| it.basic().receive_constraint_errors().into()),
    ("local_link_integrity_errors", |it| it.basic().link_integrity_errors().into()),
    ("excessive_buffer_overrun_errors", |it| it.basic().buffer_overruns().into()),
    ("VL15_dropped", |it| it.basic().vl15_dropped().into()),
    ("port_xmit_wait", |it| it.basic().transmit_wait().into()),
    ("port_xmit_data", |it| it.transmitted_bytes() / 4),
    ("port_rcv_data", |it| it.received_bytes() / 4),
    ("port_xmit_packets", Counters::transmitted_packets),
    ("port_rcv_packets", Counters::received_packets),
    ("unicast_xmit_packets", |it| it.extended().map_or(0, |it| it.unicast_transmit_packets())),
    ("unicast_rcv_packets", |it| it.extended().map_or(0, |it| it.unicast_receive_packets())),
    ("multicast_xmit_packets", |it| it.extended().map_or(0, |it| it.multicast_transmit_packets())),
    ("multicast_rcv_packets", |it| it.extended().map_or(0, |it| it.multicast_receive_packets())),
];

/// Every file, by its path from the root.
pub fn all(port: &Port) -> ferrib_verbs::Result<Vec<(PathBuf, Attribute)>> {
    let class = |name: String| PathBuf::from("sys/class").join(name);
    let of_port = |name| class(format!("infiniband/{DEVICE_NAME}/ports/{}/{name}", port.number()));
    let fixed = |value: String| Box::new(move |_: &Readings<'_>| Ok(value.clone())) as Attribute;
    let mut files = Vec::from_iter(constants(port).map(|(name, it)| (class(name), fixed(it))));
    files.push((class(format!("infiniband/{DEVICE_NAME}/node_desc")), Box::new(description)));

    for (name, show) in OF_PORT {
        let read = move |it: &Readings<'_>| once(&it.attributes, || it.port.attributes()).map(show);
        files.push((of_port(name.into()), Box::new(read)));
    }
    for (name, count) in COUNTERS {
        let read = move |it: &Readings<'_>| {
            let counters = once(&it.counters, || Counters::local(&MadPort::open(it.port)?));
            counters.map(|counters| count(counters).to_string())
        };
        files.push((of_port(format!("counters/{name}")), Box::new(read)));
    }

    let attributes = port.attributes()?;
    let (link_layer, gid_type) = match port.link_layer() {
        LinkLayer::InfiniBand => ("InfiniBand", "IB/RoCE v1"),
        LinkLayer::Ethernet => ("Ethernet", "RoCE v2"),
    };
    files.push((of_port("link_layer".into()), fixed(link_layer.into())));
    for index in (0..=u8::MAX).take(attributes.gid_table_len.into()) {
        let read = move |it: &Readings<'_>| {
            let gid = it.port.gid(index).map_err(|error| error.to_string())?;
            Ok(groups(&if gid.guid() == Guid(0) { Gid::default() } else { gid }.0))
        };
        files.push((of_port(format!("gids/{index}")), Box::new(read)));
        files.push((of_port(format!("gid_attrs/types/{index}")), fixed(gid_type.into())));
    }
    for index in 0..usize::from(attributes.pkey_table_len) {
        let read = move |it: &Readings<'_>| {
            let pkey = once(&it.pkeys, || it.port.pkeys())?.get(index).copied();
            Ok(format!("{:#06x}", pkey.unwrap_or_default().get()))
        };
        files.push((of_port(format!("pkeys/{index}")), Box::new(read)));
    }
    Ok(files)
}

/// There are no PCI IDs but those in `modalias`, or UCX would want what only DEVX gives.
fn constants(port: &Port) -> impl Iterator<Item = (String, String)> {
    let device = port.device().attributes();
    let ids = format!("v{:08X}d{:08X}", device.vendor_id, device.device_id);
    let of_device = [
        ("device/modalias", format!("pci:{ids}sv00000000sd00000000bc02sc07i00")),
        ("node_type", "1: CA".into()),
        ("node_guid", groups(&device.node_guid.get().to_be_bytes())),
        ("sys_image_guid", groups(&device.system_guid.get().to_be_bytes())),
        ("fw_ver", device.firmware_version.clone()),
        ("hca_type", format!("MT{}", device.device_id)),
        ("board_id", device.board_id.clone()),
    ];
    let of_classes = [
        ("misc/rdma_cm/abi_version", "4"),
        ("misc/rdma_cm/dev", DEVICE_NUMBER),
        ("infiniband_verbs/abi_version", "6"),
        ("infiniband_verbs/uverbs0/abi_version", "1"),
        ("infiniband_verbs/uverbs0/dev", DEVICE_NUMBER),
        ("infiniband_verbs/uverbs0/ibdev", DEVICE_NAME),
        ("infiniband_mad/abi_version", "5"),
        ("infiniband_mad/umad0/ibdev", DEVICE_NAME),
        ("infiniband_mad/umad0/port", &port.number().to_string()),
    ];
    let of_device = of_device.map(|(name, it)| (format!("infiniband/{DEVICE_NAME}/{name}"), it));
    of_device.into_iter().chain(of_classes.map(|(name, it)| (name.into(), it.into())))
}

/// Only an InfiniBand port has an agent to ask.
fn description(readings: &Readings<'_>) -> Result<String> {
    if readings.port.link_layer() == LinkLayer::Ethernet {
        return Ok(readings.port.device().attributes().model.into());
    }
    let request = Mad::request::<NodeDescription>(Class::SMP_LID, Method::GET);
    match internal::process_mad(readings.port, &request, false).map_err(|it| it.to_string())? {
        MadOutcome::Reply(answer) => Ok(answer.attribute::<NodeDescription>().text().to_string()),
        _ => Ok(String::new()),
    }
}

fn numbered(number: u8, names: &[&str]) -> String {
    format!("{number}: {}", names.get(usize::from(number)).unwrap_or(&"UNKNOWN"))
}

/// Groups of four digits, as in `0002:c903:0000:1234`.
fn groups(bytes: &[u8]) -> String {
    let groups = bytes.chunks_exact(2).map(|pair| format!("{:02x}{:02x}", pair[0], pair[1]));
    groups.collect::<Vec<_>>().join(":")
}
