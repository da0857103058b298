//! Programs under `ferrib run` beside Linux, against it, and inside it on the kernel's VFIO.

use ferrib_lab::{Guest, Lab, Scenario, assert_contains};

use super::c_program;
use super::nodes::{CLIENT, INFINIBAND, LISTENS, Nodes, ROCE, SERVER, assert_row};
use crate::scenarios::soft_roce::{self, IPV4, resolve_neighbour};
use crate::scenarios::vfio::give_to_user;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("programs/linux-infiniband", on_infiniband).seconds(600),
    Scenario::new("programs/linux-roce", on_roce),
    Scenario::new("programs/vfio", on_vfio).seconds(600),
];

fn compile_probe(lab: &Lab) {
    let source = c_program(&[
        include_str!("probe_verbs.c"),
        include_str!("probe_extensions.c"),
        include_str!("probe_cm.c"),
    ]);
    lab.compile_for_guests("probe", &source, "-lrdmacm");
}

/// Fails unless both probes ran to their end and printed the same, but for the lines `apart`.
#[track_caller]
fn assert_same(linux: &str, ours: &str, apart: &[&str]) {
    assert!(linux.ends_with("the end") && ours.ends_with("the end"), "{linux}\n{ours}");
    let pairs = linux.lines().zip(ours.lines()).filter(|(linux, ours)| linux != ours);
    let unexpected = pairs.filter(|(linux, _)| !apart.iter().any(|it| linux.starts_with(it)));
    let report = String::from_iter(
        unexpected.map(|(linux, ours)| format!("Linux: {linux}\n ours: {ours}\n")),
    );
    assert!(report.is_empty(), "the probes differ:\n{report}");
}

fn on_infiniband(lab: &Lab) {
    compile_probe(lab);
    let nodes = Nodes::new(lab, INFINIBAND);
    let linux = lab.guest("a").adapter(&nodes.fabric.device("a")).boot();
    linux.bring_up(&format!("{SERVER}/24"));

    lab.allow("too many outstanding CQEs");
    let reference = linux.run(&format!("./probe {SERVER}"));
    // To be armed, armed on both sides, and migrated, as `ibv_mig_state` numbers them.
    let migration =
        "alternate path: Success, state 1, level 3, timeout 20, then 2 2, then 0 on level 3";
    ferrib_lab::assert_contains(&reference, migration);
    let probe = format!("debian ./probe {CLIENT}");
    // Linux lets a child use its parent's context by ioctl, and refuses it by `write` as we do.
    let in_child = "ibv_create_comp_channel(context)";
    assert_same(&reference, &nodes.run("b", &probe), &[in_child]);
    let of_link = [
        in_child,
        "alternate path",
        "port.max_vl_num",
        "port.link_layer",
        "port.active_mtu",
        "port.gid_tbl_len",
        "port.pkey_tbl_len",
    ];
    assert_same(&reference, &Nodes::new(lab, ROCE).run("b", &probe), &of_link);
    both_ways(lab, &linux, &nodes.device("b"));
}

fn on_roce(lab: &Lab) {
    let (_fabric, linux, device) = soft_roce::roce(lab, IPV4, "");
    both_ways(lab, &linux, &device);
}

/// Linux has the address `SERVER`, and `device` has `CLIENT`. Each serves the other.
pub fn both_ways(lab: &Lab, linux: &Guest, device: &str) {
    let ours = |program: &str| format!("exec ferrib -v run --device {device} -- debian {program}");
    for (server, client, done) in [
        ("rping -s -S 9000", "rping -c -C 20 -S 9000 -V -v -a", "rdma-ping-19:"),
        ("ucmatose -c 3", "ucmatose -c 3 -s", "return status 0"),
        ("udaddy", "udaddy -s", "return status 0"),
    ] {
        let serving = lab.host.spawn(&ours(server));
        serving.wait_for(LISTENS);
        resolve_neighbour(linux, CLIENT);
        assert_contains(&linux.run(&format!("{client} {CLIENT}")), done);
        serving.finish();

        let serving = linux.spawn(server);
        linux.until("rdma resource show cm_id | grep LISTEN");
        assert_contains(&lab.host.run(&ours(&format!("{client} {SERVER}"))), done);
        serving.finish();
    }
    // Its client may ask before its server listens again, and crashes if Linux then refuses it.
    // So the server is ours, and both sides send.
    for test in ["write", "send", "read"] {
        let program = format!("ib_{test}_bw -R -F -n 20 --bidirectional");
        let serving = lab.host.spawn(&ours(&program));
        serving.wait_for(LISTENS);
        resolve_neighbour(linux, CLIENT);
        assert_row(&linux.run(&format!("{program} {CLIENT}")), [65536, 20]);
        serving.finish();
    }
}

/// Here the program has the adapter's real doorbells, and its memory is mapped for DMA.
fn on_vfio(lab: &Lab) {
    compile_probe(lab);
    let nodes = Nodes { release: "debian", ..Nodes::new(lab, INFINIBAND) };
    let guest = lab.guest("a").iommu().adapter(&nodes.fabric.device("b")).boot();
    let pci = give_to_user(&guest, 0);
    let inside =
        |program: &str| format!("as-user ferrib run --device {pci},ip={CLIENT}/24 -- {program}");

    let on_the_model = nodes.run("a", &format!("./probe {SERVER}"));
    assert_same(&on_the_model, &guest.run(&inside(&format!("./probe {CLIENT}"))), &[]);

    for (program, cause) in [("busybox true", "statically linked"), ("/tmp/true", "setuid")] {
        guest.run("install -m 4755 /bin/true /tmp");
        let output = guest.try_run(&inside(program));
        assert_contains(&output.stderr, "cannot be preloaded");
        assert_contains(&output.stderr, cause);
    }

    let server = nodes.listen("ib_write_bw -R -F -D 4");
    let client = guest.spawn(&inside(&format!("ib_write_bw -R -F -D 4 {SERVER}")));
    guest.until("grep vfio-device /proc/$(pgrep ib_write_bw)/maps");
    let threads = guest.run("cat /proc/$(pgrep -x ferrib)/task/*/comm");
    assert!(threads.contains("ferrib-file") && !threads.contains("ferrib-relay"), "{threads}");
    assert_contains(&client.finish(), " 65536 ");
    server.finish();

    let server = nodes.listen("ib_read_lat -R -F -n 20");
    assert_row(&guest.run(&inside(&format!("ib_read_lat -R -F -n 20 {SERVER}"))), [2, 20]);
    server.finish();
}
