use ferrib_wire::packet::{Packet, PacketError, seal, verify};

/// Parses, verifies and rebuilds each RDMA packet of a capture, and counts them.
fn rebuild(name: &str) -> usize {
    let (layer, frames) = super::capture(name);
    let mut count = 0;
    for (number, frame) in (1..).zip(&frames) {
        let packet = match Packet::parse(layer, frame) {
            Err(PacketError::Foreign { .. }) => continue,
            other => other.unwrap_or_else(|error| panic!("{name} #{number}: {error}")),
        };
        let mut bytes = packet.to_vec();
        assert_eq!(verify(layer, frame), Ok(&bytes[..]), "{name} #{number}");
        seal(layer, &mut bytes).unwrap();
        assert_eq!(bytes, frame[..bytes.len()], "{name} #{number}");
        count += 1;
    }
    count
}

#[test]
fn hardware_packets_verify_and_are_rebuilt_byte_for_byte() {
    assert_eq!(rebuild("wireshark-sample-infiniband"), 43);
    assert_eq!(rebuild("rocev2-cm-send"), 9);
    assert_eq!(rebuild("rocev2-cm-write"), 17);
}

#[test]
fn soft_roce_packets_verify_and_are_rebuilt_byte_for_byte() {
    for name in ["srp", "rping", "rc-pingpong", "ud-pingpong"] {
        assert!(rebuild(&format!("linux-rxe-{name}")) > 0, "{name}");
    }
}
