//! `ucmatose`: the server sends first, the client answers, and the server disconnects.

use std::net::SocketAddr;
use std::time::Duration;

use ferrib::cm::{Connector, Endpoint, Listener};
use ferrib::verbs::{Port, SendRequest};

use crate::common::{Result, TIMEOUT};
use crate::{MESSAGE_SIZE, MESSAGES};

pub fn server(_: &Port, listener: &Listener) -> Result {
    while let Some(request) = listener.wait(Duration::MAX)? {
        let mut client = request.open(MESSAGES, MESSAGE_SIZE)?;
        send_all(&mut client)?;
        receive_all(&mut client)?;
        client.connection.close(TIMEOUT);
        println!("exchanged {MESSAGES} messages");
    }
    Ok(())
}

pub fn client(port: &Port, address: SocketAddr) -> Result {
    let mut server = Connector::new(port, address).open(MESSAGES, MESSAGE_SIZE)?;
    receive_all(&mut server)?;
    send_all(&mut server)?;
    if !server.connection.wait_for_end(TIMEOUT)? {
        return Err("the server did not disconnect".into());
    }
    println!("exchanged {MESSAGES} messages");
    Ok(())
}

fn send_all(peer: &mut Endpoint) -> Result {
    let pool = peer.pd.pool(MESSAGE_SIZE, MESSAGES as usize)?;
    let mut buffers = (0..MESSAGES).filter_map(|_| pool.take());
    Ok(buffers.try_for_each(|buffer| peer.qp.post_send(SendRequest::send(buffer)))?)
}

fn receive_all(peer: &mut Endpoint) -> Result {
    let mut received = 0;
    while received < MESSAGES {
        let completion = peer.cq.wait(TIMEOUT)?.into_result()?;
        received += u32::from(completion.is_receive());
        if completion.is_receive() && completion.bytes().len() != MESSAGE_SIZE {
            return Err(format!("a message has {} bytes", completion.bytes().len()).into());
        }
    }
    Ok(())
}
