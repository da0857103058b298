//! Two nodes with addresses, and a server on one with its client on the other.

use ferrib_lab::{Fabric, Job, Lab};

pub const INFINIBAND: &str = "--link infiniband";
pub const ROCE: &str = "--link ethernet";
/// The address of node a, where servers run.
pub const SERVER: &str = "192.0.2.1";
pub const CLIENT: &str = "192.0.2.2";
/// What `ferrib -v run` says once a program listens on the fabric.
pub const LISTENS: &str = "a program listens on service";

pub struct Nodes<'a> {
    pub lab: &'a Lab,
    pub fabric: Fabric,
    /// What comes before each program's name, to choose its release of rdma-core.
    pub release: &'static str,
}

impl<'a> Nodes<'a> {
    pub fn new(lab: &'a Lab, options: &str) -> Self {
        Self { lab, fabric: lab.fabric_without_capture(options), release: "" }
    }

    /// Node a or b, with its address.
    pub fn device(&self, node: &str) -> String {
        format!("{},ip={}/24", self.fabric.device(node), if node == "a" { SERVER } else { CLIENT })
    }

    pub fn command(&self, node: &str, program: &str) -> String {
        format!("ferrib -v run --device {} -- {} {program}", self.device(node), self.release)
    }

    pub fn spawn(&self, node: &str, program: &str) -> Job {
        self.lab.host.spawn(&format!("exec {}", self.command(node, program)))
    }

    #[track_caller]
    pub fn run(&self, node: &str, program: &str) -> String {
        self.spawn(node, program).finish()
    }

    /// Starts a server that listens on the fabric.
    #[track_caller]
    pub fn listen(&self, program: &str) -> Job {
        let server = self.spawn("a", program);
        server.wait_for(LISTENS);
        server
    }

    /// Runs two programs that meet on the fabric, and returns what both print.
    #[track_caller]
    pub fn meet(&self, server: &str, client: &str) -> String {
        self.finish(&self.listen(server), client)
    }

    /// The same for two that first meet by TCP. The client gets the server's name at the end.
    #[track_caller]
    pub fn meet_by_tcp(&self, program: &str) -> String {
        let server = self.spawn("a", program);
        self.await_tcp(&server);
        self.finish(&server, &format!("{program} 127.0.0.1"))
    }

    #[track_caller]
    pub fn await_tcp(&self, server: &Job) {
        const LISTENING: &str = " 0A ";
        let has_listener =
            |table| std::fs::read_to_string(table).is_ok_and(|it| it.contains(LISTENING));
        self.lab.wait_until("a TCP listener", || {
            server.assert_running();
            ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().any(has_listener)
        });
    }

    #[track_caller]
    pub fn finish(&self, server: &Job, client: &str) -> String {
        let client = self.run("b", client);
        format!("{}\n{client}", server.finish())
    }
}

/// Fails unless a line of `output` starts with these numbers, as a row of results does.
#[track_caller]
pub fn assert_row(output: &str, numbers: [u32; 2]) {
    let row = numbers.map(|number| number.to_string());
    assert!(output.lines().any(|line| line.split_whitespace().take(2).eq(&row)), "{output}");
}
