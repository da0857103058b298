//! Everything that a server sends.

use std::time::{Duration, Instant};

use ferrib_fuzz::{reached, run};
use ferrib_verbs::RemoteBuffer;

use crate::compound::{Op, Request};
use crate::rpc::{Body, Chunks, Requester};
use crate::session::Session;
use crate::xdr::{Emit, Parser};
use crate::{Acl, Options, attributes};

fn bytes(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_be_bytes()).collect()
}

#[test]
fn transport_headers() {
    let target = |input: &[u8]| {
        let mut requester = Requester::new(4, input);
        let write = Some(RemoteBuffer::new(0x10, 5, 10));
        let chunks =
            Chunks { write, reply: Some(RemoteBuffer::new(0x20, 6, 64)), ..Chunks::default() };
        requester.call(&bytes(&[9]), chunks, &mut Vec::new()).unwrap();
        assert!(!requester.has_credit());
        if let Ok(received) = requester.receive(input) {
            reached("received");
            assert!(received.xid == 9 && received.written <= 10 && requester.has_credit());
            assert!(!matches!(received.body, Body::InChunk(0 | 65..)));
            assert!(requester.receive(input).is_err());
        }
    };
    let samples = [
        bytes(&[9, 1, 8, 0, 0, 1, 1, 5, 10, 0, 0x10, 0, 0, 9, 1]),
        bytes(&[9, 1, 0, 1, 0, 0, 1, 1, 6, 64, 0, 0x20]),
        bytes(&[9, 1, 8, 4, 1, 0xf6ab_0e18, 0x0101_ff00]),
    ];
    run(target, &samples, 5000, &["received"]);
}

#[test]
fn results() {
    let target = |input: &[u8]| {
        if Parser(input).created().is_ok() {
            reached("created");
        }
        if let Ok((len, _)) = Parser(input).read(8, 8) {
            assert!((5..=8).contains(&len));
        }
        if let Ok(written) = Parser(input).written(8, false) {
            assert!((1..=8).contains(&written.len));
        }
        if let Ok(Some(acl)) = Acl::parse(&mut Parser(input)) {
            reached("ACL");
            let mut emitted = Vec::new();
            acl.emit(&mut emitted);
            assert_eq!(Acl::parse(&mut Parser(&emitted)).unwrap(), Some(acl));
        }
        let mut entries = Vec::new();
        if attributes::parse_entries(&mut Parser(input), &mut entries).is_ok() {
            reached("listed");
        }
        for entry in entries {
            assert_eq!(std::path::Path::new(&entry.name).file_name(), Some(&*entry.name));
        }
    };
    let attributes = [2, 0x1a, 0x20_0012, 44, 1, 0, 1, 0, 2, 0o644, 1, 0x3000_0000, 0, 7, 8];
    let opened = [&[Op::Open as u32][..], &[0; 12], &[3, 0, 10, 0, 4, 7, 9, 0]].concat();
    let samples = [
        bytes(&[&opened[..], &attributes].concat()),
        bytes(&[&[0, 0, 1, 0, 3, 2, 0x2e61_0000][..], &attributes, &[0, 0]].concat()),
        bytes(&[Op::Read as u32, 0, 1, 8]),
        bytes(&[Op::Write as u32, 0, 8, 0, 1, 2]),
        bytes(&[1, 1 << 12, 24, 1, 0, 0x40, 7, 1, 0x3900_0000]),
    ];
    run(target, &samples, 5000, &["created", "listed", "ACL"]);
}

/// The input is the replies to successive calls. An empty one stands for a broken connection.
#[test]
fn sessions() {
    let target = |input: &[u8]| {
        let mut now = Instant::now();
        let mut session = Session::new(Options::default(), 0, now);
        session.submit(0, Request::at(None).remove(b"name"), now);
        session.submit(1, Request::at(None).read(0, 1), now);
        let mut finished = Vec::new();
        let mut replies = Parser(input);
        while let Ok(reply) = replies.opaque() {
            now += Duration::from_secs(3);
            if let Err(cause) = session.advance(now) {
                session.fail(&cause);
            }
            let Some(call) = session.next_call(now) else { continue };
            let xid = Parser(&call.message).u32().unwrap();
            match reply {
                [] => session.disconnected(crate::Cause::Invalid("broken")),
                _ => session.receive(xid, Ok([&bytes(&[xid, 1, 0, 0, 0, 0]), reply].concat()), now),
            }
            while let Some((id, outcome)) = session.next_finished() {
                outcome.iter().for_each(|_| reached("answered"));
                finished.push(id);
            }
        }
        // Whatever has happened, each request ends, and only once.
        if let Err(cause) = session.advance(now + Duration::from_secs(3600)) {
            session.fail(&cause);
        }
        finished.extend(std::iter::from_fn(|| Some(session.next_finished()?.0)));
        finished.sort_unstable();
        assert_eq!(finished, [0, 1]);
    };
    let sequenced =
        |status, number| vec![status, 0, 2, 53, 0, 1, 2, 3, 4, number, 0, 1, 1, 0, 24, status];
    let opening = [
        vec![0, 0, 1, 42, 0, 0, 7, 1],
        vec![0, 0, 1, 43, 0, 1, 2, 3, 4, 1, 0, 0, 1 << 16, 1 << 16, 2048, 8, 2],
        vec![0, 0, 0],
    ];
    let samples = [
        vec![vec![], sequenced(10008, 2), sequenced(0, 3), sequenced(0, 4)],
        vec![vec![], vec![10052, 0, 1, 53, 10052], vec![], vec![]],
    ];
    let samples = samples.map(|rest| {
        let mut input = Vec::new();
        opening.iter().chain(&rest).for_each(|reply| _ = input.opaque(&bytes(reply)));
        input
    });
    run(target, &samples, 3000, &["answered"]);
}
