//! The operations. Each is written once, as a future: [`Client`] turns the engine while it waits
//! for one, and `AsyncClient` leaves that to a task.

#[cfg(feature = "tokio")]
mod asynchronous;
mod blocking;
mod executor;
mod names;
mod transfer;

use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Mutex;
use std::task::{Context, Poll, ready};
use std::{fmt, path::Path};

#[cfg(feature = "tokio")]
pub use asynchronous::AsyncClient;
pub use blocking::Client;
pub use executor::Pending;
use ferrib_verbs::Port;

use crate::compound::{Op, Request};
use crate::engine::{Answer, Engine};
use crate::rpc::Data;
use crate::session::Id;
use crate::{Cause, Error, Options, Result, lock};

/// What a client's operations share.
struct Core {
    engine: Mutex<Engine>,
    server: SocketAddr,
    uid: u32,
    /// Tells the task that what it sleeps on may have changed.
    #[cfg(feature = "tokio")]
    changed: tokio::sync::Notify,
}

impl Core {
    fn new(port: &Port, server: SocketAddr, options: Options) -> Result<Self> {
        let uid = options.credentials.uid;
        let engine = Engine::new(port, server, options)
            .map_err(|cause| cannot_connect(server, cause, uid))?;
        Ok(Self {
            engine: Mutex::new(engine),
            server,
            uid,
            #[cfg(feature = "tokio")]
            changed: tokio::sync::Notify::new(),
        })
    }

    /// Makes the connection and the session, and sees that the server shows us its root.
    async fn connect(&self) -> Result<()> {
        let answer = self.call(Request::at(None), None).await;
        let root = answer.and_then(|answer| answer.results.parser().op(Op::PutRootFh).map(drop));
        root.map_err(|cause| cannot_connect(self.server, cause, self.uid))
    }

    /// Submits a request now, whenever its future is first polled.
    fn call(&self, request: Request, data: Option<Data>) -> Call<'_> {
        let id = lock(&self.engine).submit(request, data);
        #[cfg(feature = "tokio")]
        self.changed.notify_one();
        Call { core: self, id: Some(id) }
    }

    fn error(&self, verb: &str, path: &Path, cause: Cause) -> Error {
        Error::new(format!("{verb} {path:?} on {}", self.server), cause, self.uid)
    }
}

fn cannot_connect(server: SocketAddr, cause: Cause, uid: u32) -> Error {
    Error::new(format!("use the NFS server {server}"), cause, uid)
}

impl fmt::Debug for Core {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.server.fmt(f)
    }
}

/// A request that has been submitted.
struct Call<'a> {
    core: &'a Core,
    id: Option<Id>,
}

impl Future for Call<'_> {
    type Output = Result<Answer, Cause>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Some(id) = self.id else { return Poll::Pending };
        let outcome = ready!(lock(&self.core.engine).take(id, context.waker()));
        self.id = None;
        Poll::Ready(outcome)
    }
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            lock(&self.core.engine).abandon(id);
        }
    }
}
