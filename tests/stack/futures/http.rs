//! hyper, unchanged, over a stream.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;

use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper::service::service_fn;
use hyper::{Request, Response, client, server};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::sync::Mutex;
use tokio::task::JoinSet;

use super::{Scene, every_way};
use crate::rig::noise;

const LENS: [usize; 4] = [0, 1, 70_000, 600_000];

async fn echo(request: Request<Incoming>) -> Result<Response<Incoming>, Infallible> {
    let path = request.uri().path().to_owned();
    Ok(Response::builder().header("x-path", path).body(request.into_body()).unwrap())
}

fn request(len: usize) -> Request<Full<Bytes>> {
    Request::post(format!("http://192.0.2.1/{len}")).body(noise(len, 1).into()).unwrap()
}

async fn check(len: usize, response: impl Future<Output = hyper::Result<Response<Incoming>>>) {
    let response = response.await.unwrap();
    assert_eq!(response.headers()["x-path"], format!("/{len}"));
    assert!(response.collect().await.unwrap().to_bytes() == noise(len, 1));
}

#[test]
fn http_1_keeps_a_connection_alive_and_closes_it_in_order() {
    every_way(async |rig| {
        let (ours, theirs) = Scene::new(rig).streams().await;
        let serving = server::conn::http1::Builder::new();
        let serving =
            tokio::spawn(serving.serve_connection(TokioIo::new(theirs), service_fn(echo)));
        let (mut sender, connection) =
            client::conn::http1::handshake(TokioIo::new(ours)).await.unwrap();
        let connection = tokio::spawn(connection);
        for len in LENS {
            sender.ready().await.unwrap();
            check(len, sender.send_request(request(len))).await;
        }
        drop(sender);
        connection.await.unwrap().unwrap();
        serving.await.unwrap().unwrap();
    });
}

#[test]
fn http_2_carries_requests_at_once() {
    every_way(async |rig| {
        let (ours, theirs) = Scene::new(rig).streams().await;
        let serving = server::conn::http2::Builder::new(TokioExecutor::new());
        let serving =
            tokio::spawn(serving.serve_connection(TokioIo::new(theirs), service_fn(echo)));
        // The server may still write once the client has finished, so the stream outlives that.
        let ours = Arc::new(Mutex::new(ours));
        let lent = TokioIo::new(Pin::new(Arc::clone(&ours).lock_owned().await));
        let handshake = client::conn::http2::handshake(TokioExecutor::new(), lent);
        let (mut sender, connection) = handshake.await.unwrap();
        let connection = tokio::spawn(connection);
        let checks = LENS.map(|len| check(len, sender.send_request(request(len))));
        JoinSet::from_iter(checks).join_all().await;
        drop(sender);
        connection.await.unwrap().unwrap();
        serving.await.unwrap().unwrap();
    });
}
