//! Programs on libmlx5 move data between two guests, each on a software adapter.

use ferrib_lab::{Lab, Scenario, assert_contains};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("libmlx5/pingpong", pingpong).seconds(600).alone(),
    Scenario::new("libmlx5/perftest", perftest).seconds(900).alone(),
];

/// The programs find each other by TCP, on an Ethernet of their own.
const SERVER: &str = "192.0.2.1";
/// Where both the pingpongs and perftest listen.
pub const LISTENING: &str = "ss -Hltn | grep -q :18515";

fn with_guests(lab: &Lab, test: impl FnOnce(&dyn Fn(&str) -> String)) {
    let fabric = lab.fabric_without_capture("");
    let [server, client] = [("a", SERVER), ("b", "192.0.2.2")].map(|(name, address)| {
        lab.guest(name).adapter(&fabric.device(name)).rxe(&format!("{address}/24")).boot()
    });
    let loads = [&server, &client].map(|guest| guest.spawn("modprobe -a mlx5_ib ib_uverbs"));
    loads.iter().for_each(|load| drop(load.finish()));
    [&server, &client].iter().for_each(|guest| guest.wait_active("mlx5_0"));
    let exchange = |program: &str| {
        let serving = server.spawn(&format!("{program} -d mlx5_0"));
        server.until(LISTENING);
        let output = client.run(&format!("{program} -d mlx5_0 {SERVER}"));
        let both = format!("{}\n{output}", serving.finish());
        // With `-c`, a pingpong says this and still exits 0.
        assert!(!both.contains("invalid data"), "{both}");
        both
    };
    test(&exchange);
}

fn pingpong(lab: &Lab) {
    with_guests(lab, |exchange| {
        for program in [
            "ibv_rc_pingpong -c",
            "ibv_rc_pingpong -c --size 100000 --mtu 4096 --events",
            "ibv_rc_pingpong -c --size 1 --gid-idx 0 --new_send",
            "ibv_ud_pingpong -c",
            "ibv_ud_pingpong -c --gid-idx 0 --events",
            "ibv_uc_pingpong -c",
            "ibv_srq_pingpong -c",
        ] {
            assert_contains(&exchange(&format!("{program} --iters 100")), "100 iters in");
        }
    });
}

fn perftest(lab: &Lab) {
    with_guests(lab, |exchange| {
        for (program, bytes) in [
            ("ib_send_lat", 2),
            ("ib_send_lat --connection UD --size 2048", 2048),
            ("ib_send_bw --use-srq", 65536),
            ("ib_write_lat", 2),
            ("ib_write_bw", 65536),
            ("ib_write_bw --size 4194304 --bidirectional", 4 << 20),
            ("ib_read_lat", 2),
            ("ib_read_bw", 65536),
            ("ib_atomic_lat --atomic_type FETCH_AND_ADD", 8),
            ("ib_atomic_lat --atomic_type CMP_AND_SWAP", 8),
        ] {
            // An emulated processor's clock is too unsteady for perftest's own check of it.
            let output = exchange(&format!("{program} --iters 100 --CPU-freq"));
            let row = [bytes.to_string(), "100".into()];
            assert!(
                output.lines().any(|line| line.split_whitespace().take(2).eq(&row)),
                "{output}"
            );
        }
    });
}
