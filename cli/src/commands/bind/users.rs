//! Who would lose a function if the kernel's driver did.

use std::path::Path;

use ferrib::wire::internal::escape;
use ferrib_hca::vfio::{Function, holder_of};

use super::netlink;

/// Modules that have queue pairs on every device, whether it is used or not.
const ALWAYS_PRESENT: [&str; 3] = ["ib_core", "mlx5_ib", "ib_ipoib"];

/// Each use, as a clause.
pub fn of(function: &Function) -> Vec<String> {
    let mut users = Vec::new();
    for interface in function.children("net") {
        if function.number(&format!("net/{interface}/flags")) & libc::IFF_UP as u32 != 0 {
            users.push(format!("interface {} is up", escape(interface.as_bytes())));
        }
    }
    let nodes =
        ["infiniband_verbs", "infiniband_mad"].map(|folder| function.children(folder)).concat();
    let nodes = Vec::from_iter(nodes.iter().map(|node| Path::new("/dev/infiniband").join(node)));
    users.extend(holder_of(&nodes).map(|holder| format!("{holder} has its RDMA device open")));
    for device in function.children("infiniband") {
        match netlink::kernel_users(&device) {
            Ok(modules) => {
                let busy =
                    modules.iter().filter(|module| !ALWAYS_PRESENT.contains(&module.as_str()));
                users.extend(busy.map(|module| format!("the kernel's {module} is using {device}")));
            }
            Err(error) => {
                users.push(format!("the kernel's users of {device} are unknown ({error})"))
            }
        }
    }
    let virtual_functions =
        function.children("").iter().filter(|it| it.starts_with("virtfn")).count();
    if virtual_functions > 0 {
        users.push(format!("{virtual_functions} of its virtual functions are enabled"));
    }
    users
}
