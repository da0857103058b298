//! The lab itself: what other scenarios rely on, with no ferrib in the way.

use std::panic::{AssertUnwindSafe, catch_unwind};

use ferrib_lab::{Lab, Scenario, assert_contains};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("harness/jobs-and-warnings", jobs_and_warnings),
    Scenario::new("harness/rxe-between-guests", rxe_between_guests).alone(),
];

fn jobs_and_warnings(lab: &Lab) {
    let guest = lab.guest("a").boot();
    lab.host.run("echo shared > file");
    for shell in [&lab.host, &guest] {
        assert_eq!(shell.run("cat file"), "shared");
        assert_eq!(shell.try_run("(exit 7) | cat; echo unreached").status, 7);
        assert_eq!(shell.fails("echo no >&2; false"), "no\n");
        let server =
            shell.serve("bash -c 'trap \"exit 0\" TERM; echo ready now; sleep 999 & wait'");
        assert_eq!(server.ready(), "now");
        server.stop();
    }

    let warn = || guest.run("echo '<4>WARNING: staged' > /dev/kmsg; sleep 999");
    let failure = catch_unwind(AssertUnwindSafe(warn)).expect_err("a warning fails a scenario");
    assert_contains(failure.downcast_ref::<String>().expect("a message"), "WARNING: staged");
    lab.allow("WARNING: staged");
}

fn rxe_between_guests(lab: &Lab) {
    let server = lab.guest("server").rxe("192.0.2.1/24").boot();
    let client = lab.guest("client").rxe("192.0.2.2/24").boot();
    let listener = server.spawn("rping -s -a 192.0.2.1 -C 3");
    server.until("rdma resource show cm_id | grep LISTEN");
    assert_contains(&client.run("rping -c -a 192.0.2.1 -C 3 -V -v"), "rdma-ping-2");
    listener.finish();
}
