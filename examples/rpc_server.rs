//! An RPC server that accepts on one thread, and hands each connection to one of four workers.
//!
//! A worker polls one CQ for all its connections, and shares no lock with the others. The acceptor
//! builds each QP on that CQ through its handle. A call is a number, and its answer the square.
//!
//! Run it with no arguments, or as `server|client DEVICE IP:PORT`.

mod common;

use std::collections::hash_map::{Entry, HashMap};
use std::net::SocketAddr;
use std::process::ExitCode;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use common::{Result, TIMEOUT};
use ferrib::cm::{Connecting, Connection, Connector, Listener, Request};
use ferrib::verbs::{Completion, CompletionQueue, CqHandle, Port, QpKind, QueuePair, SendRequest};
use ferrib::wire::Qpn;

const WORKERS: usize = 4;
const DEPTH: u32 = 8;
const CONNECTIONS_A_WORKER: u32 = 256;

fn main() -> ExitCode {
    common::run(std::env::args_os().skip(1), server, client)
}

/// A worker's connections that have yet to complete anything.
type Handovers = Mutex<HashMap<Qpn, (QueuePair, Connecting)>>;

fn server(port: &Port, listener: &Listener) -> Result {
    let mut workers = Vec::new();
    for _ in 0..WORKERS {
        let cq = port.device().create_cq(2 * DEPTH * CONNECTIONS_A_WORKER)?;
        let handovers = Arc::new(Handovers::default());
        workers.push((cq.handle().clone(), handovers.clone()));
        thread::spawn(move || work(cq, &handovers).inspect_err(|e| eprintln!("worker: {e}")));
    }
    for (cq, worker) in workers.iter().cycle() {
        let Some(request) = listener.wait(Duration::MAX)? else { break };
        if let Err(error) = accept(port, request, cq, worker) {
            eprintln!("{error}");
        }
    }
    Ok(())
}

fn accept(port: &Port, request: Request, cq: &CqHandle, worker: &Handovers) -> Result {
    let pd = port.device().create_pd()?;
    let mut qp = pd.queue_pair(QpKind::Reliable).depth(DEPTH, DEPTH).build(port, cq)?;
    let pool = pd.pool(8, DEPTH as usize)?;
    while let Some(buffer) = pool.take() {
        qp.post_receive(buffer, 0)?;
    }
    // The first call may arrive as soon as the accept starts, and its worker then waits here.
    let mut handovers = worker.lock().map_err(|_| "the worker has panicked")?;
    let connecting = request.start(&qp)?;
    handovers.insert(qp.number(), (qp, connecting));
    Ok(())
}

fn work(mut cq: CompletionQueue, handovers: &Handovers) -> Result {
    let mut open = HashMap::new();
    loop {
        let completion = cq.wait(Duration::MAX)?;
        let qpn = completion.qp();
        if let Entry::Vacant(entry) = open.entry(qpn) {
            let handover = handovers.lock().map_err(|_| "the acceptor has panicked")?.remove(&qpn);
            let Some((qp, mut connecting)) = handover else { continue };
            // A call proves the connection, even if it has overtaken the CM's last message.
            let Ok(connection) = connecting.establish() else { continue };
            entry.insert((qp, connection));
        }
        if open.get_mut(&qpn).is_some_and(|client| answer(client, completion).is_err()) {
            open.remove(&qpn);
        }
    }
}

/// Fails when the client has gone, or talks nonsense.
fn answer((qp, _): &mut (QueuePair, Connection), completion: Completion) -> Result {
    let call = completion.into_result()?;
    let number = u64::from_be_bytes(call.bytes().try_into()?);
    qp.post_receive(call.into_buffer().ok_or("no buffer came back")?, 0)?;
    let square = number.wrapping_mul(number).to_be_bytes();
    Ok(qp.post_send(SendRequest::send_inline(&square).unsignalled())?)
}

fn client(port: &Port, address: SocketAddr) -> Result {
    let totals = thread::scope(|scope| {
        let callers =
            [(); 2 * WORKERS].map(|()| scope.spawn(|| sum_of_squares(port, address, 100)));
        callers.map(|caller| caller.join().expect("a caller panicked"))
    });
    for total in totals {
        match total? {
            338_350 => println!("the first 100 squares add up to 338350"),
            wrong => return Err(format!("the squares add up to {wrong}").into()),
        }
    }
    Ok(())
}

fn sum_of_squares(port: &Port, address: SocketAddr, count: u64) -> Result<u64> {
    let mut server = Connector::new(port, address).open(DEPTH, 8)?;
    let mut total = 0_u64;
    for number in 1..=count {
        server.qp.post_send(SendRequest::send_inline(&number.to_be_bytes()).unsignalled())?;
        let reply = server.cq.wait(TIMEOUT)?.into_result()?;
        total = total.wrapping_add(u64::from_be_bytes(reply.bytes().try_into()?));
        server.qp.post_receive(reply.into_buffer().ok_or("no buffer came back")?, 0)?;
    }
    server.connection.close(TIMEOUT);
    Ok(total)
}

#[test]
fn runs() -> Result {
    common::both(server, client)
}
