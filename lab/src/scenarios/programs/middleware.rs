//! Libraries that stand on verbs: DAPL, UCX, libfabric and MPI.

use ferrib_lab::{Lab, Scenario, assert_contains};

use super::nodes::{INFINIBAND, LISTENS, Nodes, ROCE, SERVER};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("programs/dapl-infiniband", |lab| dapl(lab, INFINIBAND, "ib0")),
    Scenario::new("programs/dapl-roce", |lab| dapl(lab, ROCE, "roce0")),
    Scenario::new("programs/dapl-ats", dapl_by_ats),
    Scenario::new("programs/ucx-libfabric-infiniband", |lab| ucx_and_libfabric(lab, INFINIBAND)),
    Scenario::new("programs/ucx-libfabric-roce", |lab| ucx_and_libfabric(lab, ROCE)),
    Scenario::new("programs/mpi-infiniband", |lab| mpi(lab, INFINIBAND)),
    Scenario::new("programs/mpi-roce", |lab| mpi(lab, ROCE)),
];

fn dapl_nodes<'a>(lab: &'a Lab, link: &str, interface: &str) -> Nodes<'a> {
    let entry =
        format!(r#"ours u2.0 nonthreadsafe default libdaplofa.so.2 dapl.2.0 "{interface} 0" """#);
    std::fs::write("dat.conf", entry + "\n").expect("writing DAPL's registry");
    Nodes { release: "env DAT_OVERRIDE=dat.conf", ..Nodes::new(lab, link) }
}

fn transactions(server: &str) -> String {
    let operations = "client SR 256 server SR 256 client RW 4096 server RR 70000";
    format!("dapltest -T T -D ours -s {server} -i 100 -t 2 -w 2 -V {operations}")
}

fn dapl(lab: &Lab, link: &str, interface: &str) {
    let nodes = dapl_nodes(lab, link, interface);
    // It trades its parameters by TCP, with the same name for the server.
    lab.host.run(&format!("ip address add {SERVER}/32 dev lo"));
    let server = nodes.spawn("a", "dtest -P ours");
    nodes.await_tcp(&server);
    let output = nodes.finish(&server, &format!("dtest -P ours -h {SERVER}"));
    assert_eq!(output.matches("DAPL Test Complete. PASSED").count(), 2, "{output}");

    let server = nodes.listen("dapltest -T S -D ours");
    assert_contains(&nodes.run("b", &transactions(SERVER)), "Total RDMA Read");
    nodes.finish(&server, &format!("dapltest -T Q -D ours -s {SERVER}"));
}

/// The server is on another network, so no ARP finds it, and its record is under P_Key 0 alone.
fn dapl_by_ats(lab: &Lab) {
    const FAR: &str = "198.51.100.7";
    let nodes = dapl_nodes(lab, INFINIBAND, FAR);
    let device = nodes.fabric.device("far");
    let register =
        || lab.host.serve(&format!("ferrib ats register --device {device} --pkey 0 {FAR}"));
    let alone = register();
    lab.host.run("sed s/198.51.100.7/ib0/ dat.conf > near.conf");
    let near = Nodes { release: "env DAT_OVERRIDE=near.conf", ..nodes };
    let records = near.run("b", "saquery -S");
    assert_eq!(records.matches("ServiceP_Key............0x0\n").count(), 1, "{records}");

    let fails_with = |reason| {
        let output = near.spawn("b", &transactions(FAR)).wait();
        assert_contains(&(output.stdout + &output.stderr), reason);
    };
    // That command has no CM, and an owner has.
    fails_with("DAT_CONNECTION_EVENT_UNREACHABLE");
    alone.stop();
    lab.host.serve(&format!("ferrib up --device {device}"));
    register();
    fails_with("DAT_CONNECTION_EVENT_NON_PEER_REJECTED");

    let server = lab.host.spawn(&format!(
        "DAT_OVERRIDE=dat.conf exec ferrib -v run --device {device} -- dapltest -T S -D ours"
    ));
    server.wait_for(LISTENS);
    assert_contains(&near.run("b", &transactions(FAR)), "Total RDMA Read");
}

fn ucx_and_libfabric(lab: &Lab, link: &str) {
    let nodes = Nodes::new(lab, link);
    for test in [
        "-t am_lat -x rc_verbs -d ferrib0:1",
        "-t put_bw -x rc_verbs -d ferrib0:1",
        "-t am_bw -x ud_verbs -d ferrib0:1",
        "-t tag_bw -s 200000",
    ] {
        let program = format!("env UCX_TLS=rc_verbs,ud_verbs ucx_perftest {test} -w 10 -n 200");
        let output = nodes.meet_by_tcp(&program);
        assert!(output.contains("Final:") && !output.contains("ERROR"), "{output}");
    }
    // Its own TCP port is an ephemeral one, which an earlier client may have been given.
    for (endpoint, largest) in [("msg", "1m "), ("rdm", "1m "), ("dgram", "1k ")] {
        let program = format!("fi_pingpong -p verbs -e {endpoint} -c -I 5");
        let server = nodes.spawn("a", &format!("{program} -B 17592"));
        nodes.await_tcp(&server);
        assert_contains(&nodes.finish(&server, &format!("{program} -P 17592 127.0.0.1")), largest);
    }
}

/// Each node's adapter is held by `ferrib up`, and two ranks run on it.
fn mpi(lab: &Lab, link: &str) {
    let (nodes, host) = (Nodes::new(lab, link), &lab.host);
    std::fs::write("collectives.c", include_str!("collectives.c")).expect("writing the program");
    host.run("mpicc -Wall -Werror collectives.c -o collectives");
    let ranks = ["a", "b"].map(|node| {
        host.serve(&format!("ferrib up --device {}", nodes.device(node)));
        format!("-np 2 ferrib run --device {} -- ./collectives", nodes.fabric.device(node))
    });
    let received = |node| {
        let counter = "/sys/class/infiniband/ferrib0/ports/1/counters/port_rcv_data";
        let words = host
            .run(&format!("ferrib run --device {} -- cat {counter}", nodes.fabric.device(node)));
        4 * words.parse::<u64>().expect("a counter")
    };
    let before = ["a", "b"].map(received);
    let output = host.run(&format!(
        "UCX_TLS=rc_verbs,ud_verbs,self mpirun --allow-run-as-root --oversubscribe --bind-to none \
         --mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any --mca btl self {}",
        ranks.join(" : ")
    ));
    assert_eq!(output.matches("of 4 found 0 wrong").count(), 4, "{output}");
    // The exchange of all with all alone brings each node 1 MiB from the other.
    for (before, after) in before.into_iter().zip(["a", "b"].map(received)) {
        assert!(after - before > 1 << 20, "a port's counter went from {before} to {after}");
    }
}
