//! The model's transports against Linux's Soft-RoCE, with which they share no code.

use ferrib_lab::{Guest, Lab, Scenario, assert_contains};

use super::soft_roce::{FAULTS, IPV4, resolve_neighbour, roce};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("rxe/pingpong", pingpong).examples(&["ibv_pingpong"]).alone(),
    Scenario::new("rxe/atomics", |lab| atomics(lab, "")).examples(&["counter"]),
    Scenario::new("rxe/atomics-with-faults", |lab| atomics(lab, FAULTS))
        .examples(&["counter"])
        .seconds(600),
];

const LINUX: &str = IPV4.0;
const OURS: &str = IPV4.1;
/// The host's kernel, which carries our side's TCP.
const HOST: &str = "192.0.2.3";

fn with_link(lab: &Lab, faults: &str, test: impl FnOnce(&Guest, &str)) {
    let (_fabric, linux, device) = roce(lab, IPV4, faults);
    test(&linux, &device);
}

fn pingpong(lab: &Lab) {
    with_link(lab, "", |linux, device| {
        lab.host.run(&format!("ip address add {HOST}/24 dev bridge0"));
        let gids = "/sys/class/infiniband/rxe0/ports/1/gids";
        let index = linux.until(&format!("cd {gids}; grep -sl -m1 ffff:c000:0201 [01]"));
        for kind in ["rc", "uc"] {
            let theirs = format!("ibv_{kind}_pingpong -d rxe0 -g {index} -c");
            let server =
                lab.host.serve(&format!("ibv_pingpong {kind} server {device} {HOST}:18515"));
            assert_contains(&linux.run(&format!("{theirs} {HOST}")), "1000 iters in");
            assert_contains(&server.finish(), "echoed 1000 messages");

            let server = linux.spawn(&theirs);
            linux.until(super::libmlx5::LISTENING);
            let ours = lab.host.run(&format!("ibv_pingpong {kind} client {device} {LINUX}:18515"));
            assert_contains(&ours, "verified 1000 echoes");
            let report = server.finish();
            assert!(report.contains("1000 iters in") && !report.contains("invalid"), "{report}");
        }
    });
}

/// Each client checks every value that it fetches, so a repeated or a lost operation shows.
fn atomics(lab: &Lab, faults: &str) {
    lab.compile_for_guests("counter-c", include_str!("counter.c"), "-lrdmacm");
    with_link(lab, faults, |linux, device| {
        let server = lab.host.serve(&format!("counter server {device} {OURS}:7000"));
        resolve_neighbour(linux, OURS);
        assert_contains(&linux.run(&format!("/share/counter-c client {OURS} 7000")), "drew 200");
        server.kill();

        let server = linux.serve(&format!("/share/counter-c server {LINUX} 7000"));
        assert_contains(
            &lab.host.run(&format!("counter client {device} {LINUX}:7000")),
            "drew 200",
        );
        server.finish();
    });
}
