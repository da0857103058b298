//! Fuzzes both ends of the channel between a command and `ferrib up`. No command or program is run.

use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::os::unix::ffi::OsStringExt;

use ferrib_fuzz::{reached, run};

use super::*;
use crate::common::channel::FILES;
use crate::common::{Program, caller};

/// Longer input could fill a socket's buffer, which nobody reads meanwhile.
const MAX_INPUT: usize = 8192;

/// Our end of a channel, and the other, which has sent what `send` does and will send no more.
fn channel_after(send: impl FnOnce(&Channel)) -> (Channel, Channel) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    let theirs = Channel(theirs);
    send(&theirs);
    theirs.0.shutdown(Shutdown::Write).unwrap();
    (Channel(ours), theirs)
}

fn truncated(input: &[u8]) -> &[u8] {
    &input[..input.len().min(MAX_INPUT)]
}

fn with_length(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u64).to_ne_bytes(), body].concat()
}

/// A message that is accepted can be sent on, and arrives the same.
///
/// The input is tried as the stream, and as one message's body.
fn messages(input: &[u8]) {
    let input = truncated(input);
    for stream in [input, &with_length(input)] {
        let (channel, _peer) = channel_after(|peer| (&peer.0).write_all(stream).unwrap());
        while let Ok(message) = channel.receive() {
            reached(match message {
                Message::Run { .. } => "run",
                Message::Grace(_) => "grace",
                Message::Program(_) => "program",
                Message::Exit(_) | Message::Interrupted => "end",
            });
            let (again, _peer) = channel_after(|peer| peer.send(&message).unwrap());
            assert_eq!(format!("{:?}", again.receive().unwrap()), format!("{message:?}"));
        }
    }
}

#[test]
fn fuzz_messages() {
    let program = Program {
        name: "a".into(),
        arguments: vec!["b".into()],
        environment: vec![("c".into(), "d".into())],
        preload: Some("e".into()),
    };
    let bodies = [
        Message::Run { arguments: vec!["up".into()], umask: 0o22, log_filter: Some("info".into()) },
        Message::Grace(Duration::MAX),
        Message::Grace(Duration::from_millis(2500)),
        Message::Program(program),
        Message::Exit(Ok(2)),
        Message::Exit(Err("no \"link\"\n".into())),
        Message::Interrupted,
    ];
    let mut samples = bodies.map(|message| serde_json::to_vec(&message).unwrap()).to_vec();
    samples.push(samples.iter().flat_map(|body| with_length(body)).collect());
    run(messages, &samples, 2000, &["run", "grace", "program", "end"]);
}

/// Only this release's greeting is accepted, and no other can steer the user's terminal.
fn greeting(input: &[u8]) {
    let (channel, _holder) = channel_after(|it| (&it.0).write_all(truncated(input)).unwrap());
    match caller::receive_greeting(Ok(channel.0), REQUEST_TIMEOUT) {
        Ok(_) => {
            reached("accepted");
            assert!(input.starts_with(GREETING.as_bytes()));
        }
        Err(problem) => {
            reached("refused");
            assert!(!problem.to_string().contains(char::is_control), "{problem:?}");
        }
    }
}

#[test]
fn fuzz_greetings() {
    let samples = [&format!("{GREETING}\n"), "ferrib 9.0.0 protocol 7\n", "it is stopping\n"];
    run(greeting, &samples, 1000, &["accepted", "refused"]);
}

/// Sends a command to the holder's side, which parses it. Each line of `input` is an argument.
fn receive_request(input: &[u8]) -> Result<Request> {
    let words = truncated(input).split(|&byte| byte == b'\n');
    let arguments = words.map(|word| OsString::from_vec(word.to_vec()));
    let arguments = std::iter::once("ferrib".into()).chain(arguments).collect();
    let null = File::open("/dev/null").unwrap();
    let (channel, _caller) = channel_after(|caller| {
        caller.send_files([null.as_fd(); FILES]).unwrap();
        caller.send(&Message::Run { arguments, umask: 0, log_filter: None }).unwrap();
    });
    Request::receive(&channel)
}

/// Any command line is parsed, or refused with a reason.
fn request(input: &[u8]) {
    if let Err(problem) = receive_request(input) {
        reached("refused");
        assert!(!problem.to_string().is_empty());
    }
}

#[test]
fn fuzz_command_lines() {
    let lines = [
        "info --device 0000:03:00.0,port=2 --wait 0.5s --json -vv",
        "ping --device=03:00.0,ip=192.0.2.2/24,gateway=192.0.2.1,tos=104 --count 3 198.51.100.7",
        "counters --device sim:lab/a 0x0002c90300001235 --capture a.pcap",
        "ats register --device sim:lab/a 192.0.2.1 2001:db8::1",
        "ats resolve --device sim:lab/b fe80::2:c903:0:1235",
        "ipoib --device 03:00.0 --ifname ib0 --addr 192.0.2.1/24 --pkey 0x8001",
        "run --device 03:00.0 --sm-wait 3 -- ibstat -p",
        "srp target --device sim:lab --allow-any --lun a b --serial 0=db --block-size 4k",
        "srp read --device sim:lab --offset 1.5MiB --length 0x1000 a \
         --target id_ext=1,ioc_guid=2,dgid=fe80::1,pkey=ffff,service_id=66",
        "srp nbd --device 03:00.0 --lun 1 --socket b.nbd \
         --target id_ext=1,ioc_guid=2,dest=192.0.2.1:5555",
        "perf serve --device sim:lab",
        "fabric lab --link ethernet --loss 0.02",
        "link --fabric lab a down",
        "serve-hca --device sim:lab/guest --socket a --capability log_max_qp=12",
    ];
    let samples = lines.map(|line| line.replace(' ', "\n"));
    // Few mutations parse, so the samples show that the target gets that far.
    for sample in &samples {
        receive_request(sample.as_bytes()).unwrap();
    }
    run(request, &samples, 150, &["refused"]);
}
