//! The files' names and values, in Linux's formats.

use ferrib_verbs::{LinkLayer, Port, Result};

use crate::DEVICE_NAME;

/// The number of `/dev/null`, which is what the library shows for a device file.
const DEVICE_NUMBER: &str = "1:3";

pub(super) fn all(port: &Port) -> Result<Vec<(String, String)>> {
    let device = port.device().attributes();
    let attributes = port.attributes()?;
    let mut files = Vec::new();
    let mut add = |name: &str, value: &str| files.push((format!("sys/class/{name}"), value.into()));
    add("misc/rdma_cm/abi_version", "4");
    add("misc/rdma_cm/dev", DEVICE_NUMBER);
    add("infiniband_verbs/abi_version", "6");
    add("infiniband_verbs/uverbs0/abi_version", "1");
    add("infiniband_verbs/uverbs0/dev", DEVICE_NUMBER);
    add("infiniband_verbs/uverbs0/ibdev", DEVICE_NAME);
    let mut add = |name: &str, value: &str| add(&format!("infiniband/{DEVICE_NAME}/{name}"), value);
    let ids = format!("v{:08X}d{:08X}", device.vendor_id, device.device_id);
    add("device/modalias", &format!("pci:{ids}sv00000000sd00000000bc02sc07i00"));
    add("node_type", "1: CA");
    add("node_guid", &groups(&device.node_guid.get().to_be_bytes()));
    add("sys_image_guid", &groups(&device.system_guid.get().to_be_bytes()));
    add("fw_ver", &device.firmware_version);
    add("board_id", &device.board_id);
    let mut add = |name: &str, value: &str| add(&format!("ports/{}/{name}", port.number()), value);
    let is_ethernet = port.link_layer() == LinkLayer::Ethernet;
    for index in 0..attributes.gid_table_len.min(256) {
        let gid = port.gid(index as u8).unwrap_or_default();
        add(&format!("gids/{index}"), &groups(&gid.0));
        add(
            &format!("gid_attrs/types/{index}"),
            if is_ethernet { "RoCE v2" } else { "IB/RoCE v1" },
        );
    }
    for (index, pkey) in port.pkeys()?.iter().enumerate() {
        add(&format!("pkeys/{index}"), &format!("{:#06x}", pkey.get()));
    }
    Ok(files)
}

/// Groups of four digits, as in `0002:c903:0000:1234`.
fn groups(bytes: &[u8]) -> String {
    let groups = bytes.chunks_exact(2).map(|pair| format!("{:02x}{:02x}", pair[0], pair[1]));
    groups.collect::<Vec<_>>().join(":")
}
