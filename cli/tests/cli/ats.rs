//! `ferrib ats`.

use crate::rig::Rig;

#[test]
fn addresses_resolve_both_ways_until_their_owner_stops() {
    let rig = Rig::new();
    let _fabric = rig.serve("fabric lab");
    let mut owner = rig.spawn("ats register --device sim:lab/a --pkey 0 192.0.2.1 2001:db8::1");
    let gid = owner.ready();
    let resolve = |name: &str| format!("ats resolve --device sim:lab/b {name}");

    assert_eq!(rig.run(&resolve("192.0.2.1")).trim(), gid);
    assert_eq!(rig.json(&resolve("2001:db8::1"))["records"][0]["gid"], gid);
    assert_eq!(rig.run(&resolve(&gid)), "192.0.2.1\n2001:db8::1\n");
    let guid = gid.parse::<ferrib::wire::Gid>().unwrap().guid();
    assert_eq!(rig.run(&resolve(&guid.to_string())), "192.0.2.1\n2001:db8::1\n");
    owner.stop();
    rig.fails(&resolve("192.0.2.1"), 1, "no ATS record");
    rig.fails(&resolve(&gid), 1, "as its GID either");
}

#[test]
fn another_port_with_the_address_is_named() {
    let rig = Rig::new();
    let _fabric = rig.serve("fabric lab");
    let mut first = rig.spawn("ats register --device sim:lab/a 192.0.2.1");
    let gid = first.ready();
    let mut second = rig.serve("ats register --device sim:lab/b 192.0.2.1");
    assert!(second.stop().stderr().contains(&format!("also registered for the port {gid}")));
    assert!(!first.stop().stderr().contains("also registered"));
}

#[test]
fn bad_arguments_are_refused() {
    let rig = Rig::new();
    let _fabric = rig.serve("fabric lab");
    rig.fails("ats resolve --device sim:lab filer", 2, "an IP address or a GID");
    rig.fails("ats register --device sim:lab --pkey 0x10000 192.0.2.1", 2, "0xffff");
    rig.fails("ats register --device sim:lab --pkey 0x8123 192.0.2.1", 1, "0x8123");
    rig.fails("ats register --device sim:lab 192.0.2.1 0.0.0.0", 1, "cannot register 0.0.0.0");
    rig.fails("ats resolve --device sim:lab 192.0.2.1", 1, "no ATS record");
}

#[test]
fn commands_take_an_infiniband_port_that_has_an_address() {
    let rig = Rig::new();
    let _fabric = rig.serve("fabric lab");
    let device = "--device sim:lab/a,ip=192.0.2.1/24";
    rig.run(&format!("selftest {device}"));
    assert_eq!(
        rig.json(&format!("info {device} --wait 60"))["ports"][0]["ip_addresses"][0],
        "192.0.2.1"
    );
    rig.fails(&format!("ipoib {device} --ifname ib0 --addr 192.0.2.1/24"), 1, "leave ip= out");

    let mut owner = rig.spawn(&format!("ats register {device} 192.0.2.1 192.0.2.9"));
    let gid = owner.ready();
    let resolve = format!("ats resolve --device sim:lab/b {gid}");
    assert_eq!(rig.run(&resolve), "192.0.2.1\n192.0.2.9\n");
    owner.stop();
    rig.fails(&resolve, 1, "as its GID either");
}
