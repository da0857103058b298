//! Fuzzes the requests that the shim sends.

use std::cell::RefCell;
use std::net::Shutdown;

use ferrib::sim::{Fabric, Testbed};
use ferrib::verbs::runtime::Runtime;
use ferrib_fuzz::{reached, run};

use super::*;

thread_local! {
    static SERVER: RefCell<Option<Server>> = const { RefCell::new(None) };
}

/// Sends one request on a connection of its own, and returns the answer.
fn ask(server: &mut Server, request: &[u8]) -> String {
    let (mut shim, stream) = UnixStream::pair().unwrap();
    shim.write_all(request).unwrap();
    shim.shutdown(Shutdown::Write).unwrap();
    server.respond(&stream);
    stream.shutdown(Shutdown::Write).unwrap();
    let mut answer = String::new();
    shim.read_to_string(&mut answer).unwrap();
    answer
}

/// Each line of the input is a request, and gets one line back. A closed port leaves no agent.
fn requests(input: &[u8]) {
    SERVER.with_borrow_mut(|server| {
        let server = server.as_mut().unwrap();
        for line in input.split_inclusive(|&byte| byte == b'\n') {
            // What follows an `open` would reach the port from a thread outside virtual time.
            let answer = ask(server, &line[..line.len().min(MAX_REQUEST as usize)]);
            assert_eq!(answer.find('\n'), Some(answer.len() - 1), "{answer:?}");
            reached(if answer.starts_with("ok\t") { "served" } else { "refused" });
        }
        server.sessions.clear();
        server.last_session = 0;
        server.port.port().device().runtime().sleep(Duration::from_millis(1));

        let mut ask = |request: &str| ask(server, format!("{VERSION} {request}\n").as_bytes());
        assert_eq!(ask("open"), "ok\t1\n");
        assert_eq!(ask(&format!("register 1 3 0 {}", u128::MAX)), "ok\t0\n");
        server.sessions.clear();
        server.last_session = 0;
    });
}

#[test]
fn fuzz_requests() {
    let fabric = Fabric::builder().runtime(Runtime::virtual_time(1)).build().unwrap();
    let testbed = Testbed::on(fabric).unwrap();
    let port = testbed.port("a").unwrap();
    SERVER.set(Some(Server::start(MadPort::open(&port).unwrap()).unwrap()));
    let conversations: [&[&str]; _] = [
        &["describe"],
        &["open", "register 1 3 0 6", "register 1 3 0 2", "unregister 1 0"],
        &["open", "open", "register 2 129 0 0", "register 1 50 5125 18446744073709551616"],
    ];
    let samples = conversations.map(|requests| {
        String::from_iter(requests.iter().map(|request| format!("{VERSION} {request}\n")))
    });
    run(requests, &samples, 300, &["served", "refused"]);
    SERVER.take();
}
