//! Several clients of one adapter's owner. Each `rig.port` of a node is another client.
//!
//! The tests that run [every way](Rig::every_way) cover one client by itself, and those of the
//! `ferrib` program cover processes that are killed or stopped.

mod departure;
mod fuzz;
mod isolation;
mod limits;
mod raw;
mod sharing;

use std::time::{Duration, Instant};

use ferrib::cm::{Connection, Connector, Destination, Listener};
use ferrib::mad::{MadPort, Sa};
use ferrib::verbs::*;
use ferrib::wire::mad::sa::{JoinState, McMemberRecord, Query};
use ferrib::wire::{Gid, ServiceId};
use ferrib_host::ProcessStatus;

use crate::administrator::new_group;
use crate::rig::{End, PATIENCE, Rig, assert_says};

const SERVICE: ServiceId = ServiceId(0x1234);
const GROUP: Gid = Gid([0xff, 0x12, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 7]);

fn end(port: &Port) -> End {
    End::new(port.clone(), |pd| pd.queue_pair(QpKind::Reliable))
}

fn sa(port: &Port) -> Sa {
    MadPort::open(port).unwrap().sa().unwrap()
}

fn join(port: &Port, group: Gid) -> ferrib::mad::Result<ferrib::mad::Lease<McMemberRecord>> {
    sa(port).join(group, JoinState::FULL, new_group()).wait()
}

fn group_exists(port: &Port) -> bool {
    !sa(port).table(Query::new().with(McMemberRecord::MGID, GROUP)).wait().unwrap().is_empty()
}

/// The two ends of a new connection to a listener on `server`.
fn connect(client: &Port, server: &Port, listener: &Listener) -> [(End, Connection); 2] {
    let to = Destination::service(server.gid(0).unwrap(), listener.service_id());
    let (near, far) = (end(client), end(server));
    let connecting = Connector::new(client, to).start(&near.qp).unwrap();
    let accepted = listener.wait(PATIENCE).unwrap().unwrap().accept(&far.qp).unwrap();
    [(near, connecting.wait().unwrap()), (far, accepted)]
}

fn assert_delivers(from: &mut End, to: &mut End) {
    to.qp.post_receive(to.pd.buffer(64).unwrap(), 0).unwrap();
    from.run(SendRequest::send_inline(b"hello")).status().unwrap();
    assert_eq!(to.done().bytes(), b"hello");
}

fn status(rig: &Rig, node: &str) -> Vec<ProcessStatus> {
    ferrib_host::status(&rig.holder(node).connect()).unwrap()
}

#[track_caller]
fn eventually(mut is_so: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !is_so() {
        assert!(Instant::now() < deadline, "it never came to be so");
        std::thread::sleep(Duration::from_millis(2));
    }
}
