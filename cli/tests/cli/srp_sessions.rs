//! Commands that share a port, and what they log when their target goes and comes.

use crate::rig::Rig;

#[test]
fn servers_on_one_port_lose_their_sessions_only_with_the_target_and_log_the_recovery() {
    let rig = Rig::new();
    std::fs::write(rig.path("disk"), [0; 4096]).unwrap();
    std::fs::write(rig.path("data"), [7; 4096]).unwrap();
    let _fabric = rig.serve("fabric lab");
    let _holder = rig.serve("up --device sim:lab/host");
    let id = rig.run("srp id --device sim:lab/host");
    let serve = format!("srp target --device sim:lab/target --lun disk --allow {}", id.trim());
    let mut target = rig.serve(&serve);
    let session = format!("--device sim:lab/host --target {}", target.ready());
    let mut servers = ["a", "b"].map(|it| rig.serve(&format!("srp nbd {session} --socket {it}")));
    rig.run(&format!("srp info {session}"));
    rig.run(&format!("srp write {session} data"));

    target.stop();
    let _target = rig.serve(&serve);
    servers.iter_mut().for_each(|server| drop(server.says("recovered after")));
    for server in &mut servers {
        let log = server.stop().stderr();
        assert_eq!(
            ["reconnecting", "recovered"].map(|it| log.matches(it).count()),
            [1, 1],
            "{log}"
        );
    }
}
