//! `ferrib serve-hca` without a guest. The lab has the rest.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::rig::{Rig, Signal};

#[test]
fn only_a_socket_that_nobody_serves_is_replaced() {
    let rig = Rig::new();
    let _fabric = rig.serve("fabric lab --no-sm");
    let line = "serve-hca --device sim:lab --socket hca";
    fs::write(rig.path("hca"), "precious").unwrap();
    rig.fails(line, 1, "no socket");
    assert_eq!(fs::read(rig.path("hca")).unwrap(), b"precious");
    fs::remove_file(rig.path("hca")).unwrap();

    let mut first = rig.serve(line);
    assert_eq!(fs::metadata(rig.path("hca")).unwrap().permissions().mode() & 0o777, 0o600);
    rig.fails(line, 1, "another process is serving it");
    first.signal(Signal::KILL);
    first.wait();
    rig.serve(line).stop();
    assert!(!rig.path("hca").exists());
}
