//! Our CM and RoCE transport against Linux's, with librdmacm's own tools on Soft-RoCE.

use ferrib_lab::{Guest, Job, Lab, Scenario, assert_contains};

use super::soft_roce::{FAULTS, FAULTS_IN_ORDER, IPV4, IPV6, Subnet, resolve_neighbour, roce};

/// The default of `rping`, and the only one that `udaddy` takes.
const PORT: u16 = 7174;
const TOOLS: &[&str] = &["rdmacm_tools"];

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("rdmacm/ipv4", ipv4).examples(TOOLS),
    Scenario::new("rdmacm/ipv6", ipv6).examples(TOOLS),
    Scenario::new("rdmacm/faults", all_faults).examples(TOOLS).seconds(600),
    Scenario::new("rdmacm/loss-and-duplicates", loss_and_duplicates).examples(TOOLS).seconds(600),
];

fn ipv4(lab: &Lab) {
    with_link(lab, IPV4, "", |link| {
        link.rping();
        link.ucmatose();
        link.udaddy();
        link.refusals();
    });
}

fn ipv6(lab: &Lab) {
    with_link(lab, IPV6, "", |link| {
        link.rping();
        link.ucmatose();
        link.udaddy();
    });
}

/// Only Linux's client meets all the faults, since it makes no RDMA reads: see [`FAULTS_IN_ORDER`].
fn all_faults(lab: &Lab) {
    with_link(lab, IPV4, FAULTS, |link| {
        link.rping_from_linux().kill();
        link.assert_faults_reached_linux();
    });
}

/// Linux's client sends its DREQ only once, so here our server may never hear that it has left.
fn loss_and_duplicates(lab: &Lab) {
    with_link(lab, IPV4, FAULTS_IN_ORDER, |link| {
        link.rping_from_linux().kill();
        link.rping_to_linux();
        link.assert_faults_reached_linux();
    });
}

struct Link<'a> {
    lab: &'a Lab,
    linux: &'a Guest,
    theirs: &'static str,
    ours: &'static str,
    device: String,
}

fn with_link(lab: &Lab, subnet @ (theirs, ours, _): Subnet, faults: &str, test: fn(&Link<'_>)) {
    let (_fabric, linux, device) = roce(lab, subnet, faults);
    test(&Link { lab, linux: &linux, theirs, ours, device });
}

impl Link<'_> {
    fn rping(&self) {
        let server = self.rping_from_linux();
        server.wait_for("served 100 pings");
        server.kill();
        self.rping_to_linux();
    }

    /// Returns our server, which still runs.
    fn rping_from_linux(&self) -> Job {
        let server = self.start_server("rping", "ready");
        // The client also exits 0 if it is disconnected early.
        let client = format!("rping -c -a {} -C 100 -S 8192 -V -v | cut -c -40", self.ours);
        assert_contains(&self.linux.run(&client), "rdma-ping-99:");
        server
    }

    fn rping_to_linux(&self) {
        self.call("rping", &format!("rping -s -a {} -S 8192", self.theirs), "verified 100 pings");
    }

    fn assert_faults_reached_linux(&self) {
        for counter in ["duplicate_request", "out_of_seq_request"] {
            let file = format!("/sys/class/infiniband/rxe0/ports/1/hw_counters/{counter}");
            assert_ne!(self.linux.run(&format!("cat {file}")), "0", "no fault reached Linux");
        }
    }

    fn ucmatose(&self) {
        let done = "exchanged 10 messages";
        self.serve("ucmatose", "ready", &format!("ucmatose -s {} -p {PORT}", self.ours), done);
        self.call("ucmatose", &format!("ucmatose -b {} -p {PORT}", self.theirs), done);
    }

    fn udaddy(&self) {
        let done = "exchanged 10 datagrams";
        self.serve("udaddy", "advertising", &format!("udaddy -s {}", self.ours), done);
        self.call("udaddy", &format!("udaddy -b {}", self.theirs), done);
    }

    /// Each side understands the other's "nobody listens".
    fn refusals(&self) {
        let refused = self.lab.host.fails(&self.command("rping", "client", self.theirs));
        assert_contains(&refused, "REJ 8");
        let server = self.start_server("rping", "ready");
        let refused = self.linux.fails(&format!("rping -c -a {} -p 7 -C 1", self.ours));
        assert_contains(&refused, "RDMA_CM_EVENT_REJECTED, error 8");
        server.kill();
    }

    fn start_server(&self, tool: &str, ready: &str) -> Job {
        let server = self.lab.host.spawn(&self.command(tool, "server", self.ours));
        server.wait_for(ready);
        resolve_neighbour(self.linux, self.ours);
        server
    }

    fn serve(&self, tool: &str, ready: &str, linux_client: &str, done: &str) {
        let server = self.start_server(tool, ready);
        self.linux.run(linux_client);
        server.wait_for(done);
        server.kill();
    }

    fn call(&self, tool: &str, linux_server: &str, done: &str) {
        let server = self.linux.spawn(linux_server);
        self.linux.until("rdma resource show cm_id | grep LISTEN");
        assert_contains(&self.lab.host.run(&self.command(tool, "client", self.theirs)), done);
        server.finish();
    }

    fn command(&self, tool: &str, side: &str, server: &str) -> String {
        let address = std::net::SocketAddr::new(server.parse().expect("an address"), PORT);
        format!("rdmacm_tools {tool} {side} {} '{address}'", self.device)
    }
}
