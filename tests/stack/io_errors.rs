//! Each layer's errors as `io::Error`s.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use ferrib::cm::Connector;
use ferrib::verbs::{QpKind, RemoteBuffer, SendRequest};
use ferrib::wire::Gid;

use crate::rig::Rig;

#[track_caller]
fn kind<T>(outcome: Result<T, impl Into<io::Error> + ToString>) -> ErrorKind {
    let Err(error) = outcome else { panic!("it succeeded") };
    let (text, error) = (error.to_string(), error.into());
    assert_eq!(error.to_string(), text);
    error.kind()
}

#[test]
fn errors_keep_their_text_and_get_the_nearest_kind() {
    let rig = Rig::new();
    let (mut a, b) = rig.pair();
    assert_eq!(kind("g".parse::<Gid>()), ErrorKind::InvalidData);
    assert_eq!(kind(a.pd.buffer(0)), ErrorKind::InvalidInput);
    assert_eq!(kind(a.cq.wait(std::time::Duration::ZERO)), ErrorKind::TimedOut);

    let mut idle = a.pd.queue_pair(QpKind::Reliable).depth(1, 1).build(&a.port, &a.cq).unwrap();
    assert_eq!(kind(idle.post_send(SendRequest::send_inline(b""))), ErrorKind::NotConnected);
    let full = (0..9).map(|_| idle.post_receive(a.buffer(b"x"), 0)).find(Result::is_err);
    assert_eq!(kind(full.unwrap()), ErrorKind::WouldBlock);
    let write = a.run(SendRequest::write_inline(b"x", RemoteBuffer::new(0, 0x1234, 1)));
    assert_eq!([kind(write.status()), kind(write.check())], [ErrorKind::PermissionDenied; 2]);

    let nobody: SocketAddr = "192.0.2.9:1".parse().unwrap();
    assert_eq!(kind(Connector::new(&a.port, nobody).open(1, 1)), ErrorKind::HostUnreachable);
    let target =
        format!("id_ext=1,ioc_guid=1,dgid={},pkey=ffff,service_id=1", b.port.gid(0).unwrap());
    let _cm = ferrib::cm::Listener::bind(&b.port, ferrib::wire::ServiceId(2)).unwrap();
    let login = ferrib::srp::Initiator::connect(&a.port, &target.parse().unwrap());
    assert_eq!(kind(login), ErrorKind::ConnectionRefused);
    assert_eq!(kind("dgid".parse::<ferrib::srp::TargetAddress>()), ErrorKind::InvalidInput);
}
