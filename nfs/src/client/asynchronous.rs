//! The client whose operations are futures.

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use ferrib_verbs::{Buffer, Port};
use tokio::sync::watch;

use super::{Core, cannot_connect};
use crate::{Acl, Attributes, Cause, Entry, File, Options, Result, lock};

/// For how long after a request has finished the task polls before it sleeps.
const SPIN: Duration = Duration::from_micros(200);
/// How often the task looks, if it cannot sleep on a descriptor.
const RECHECK: Duration = Duration::from_millis(10);

/// A session with one server, served by a tokio task. Clones share it, and any number of
/// operations can run at once.
///
/// If a future is dropped, its requests that have been sent run to their end. So any part of a
/// write may still land. The session ends when the last clone is dropped.
#[derive(Clone, Debug)]
pub struct AsyncClient(Arc<Handle>);

#[derive(Debug)]
struct Handle {
    core: Arc<Core>,
    /// Its sender is dropped when the task ends.
    task: watch::Receiver<()>,
}

impl AsyncClient {
    /// See [`Client::connect`](crate::Client::connect).
    pub async fn connect(port: &Port, server: SocketAddr, options: Options) -> Result<Self> {
        let core = Arc::new(Core::new(port, server, options)?);
        let executor = tokio::runtime::Handle::try_current().map_err(|_| {
            cannot_connect(server, Cause::Invalid("this needs a tokio runtime"), core.uid)
        })?;
        let (running, task) = watch::channel(());
        executor.spawn(Task { core: Arc::clone(&core), _running: running }.run());
        let client = Self(Arc::new(Handle { core, task }));
        client.0.core.connect().await?;
        Ok(client)
    }

    /// See [`Client::lookup`](crate::Client::lookup).
    pub async fn lookup(&self, path: impl AsRef<Path>) -> Result<File> {
        self.0.core.lookup(path.as_ref()).await
    }

    /// See [`Client::attributes`](crate::Client::attributes).
    pub async fn attributes(&self, file: &File) -> Result<Attributes> {
        self.0.core.attributes(file).await
    }

    /// See [`Client::list`](crate::Client::list).
    pub async fn list(&self, directory: &File) -> Result<Vec<Entry>> {
        self.0.core.list(directory).await
    }

    /// See [`Client::create`](crate::Client::create).
    pub async fn create(&self, path: impl AsRef<Path>, mode: u32) -> Result<File> {
        self.0.core.create(path.as_ref(), mode).await
    }

    /// See [`Client::set_mode`](crate::Client::set_mode).
    pub async fn set_mode(&self, file: &File, mode: u32) -> Result<()> {
        self.0.core.set_mode(file, mode).await
    }

    /// See [`Client::set_owner`](crate::Client::set_owner).
    pub async fn set_owner(
        &self,
        file: &File,
        owner: Option<&str>,
        group: Option<&str>,
    ) -> Result<()> {
        self.0.core.set_owner(file, owner, group).await
    }

    /// See [`Client::acl`](crate::Client::acl).
    pub async fn acl(&self, file: &File) -> Result<Option<Acl>> {
        self.0.core.acl(file).await
    }

    /// See [`Client::set_acl`](crate::Client::set_acl).
    pub async fn set_acl(&self, file: &File, acl: &Acl) -> Result<()> {
        self.0.core.set_acl(file, acl).await
    }

    /// See [`Client::rename`](crate::Client::rename).
    pub async fn rename(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<()> {
        self.0.core.rename(from.as_ref(), to.as_ref()).await
    }

    /// See [`Client::remove`](crate::Client::remove).
    pub async fn remove(&self, path: impl AsRef<Path>) -> Result<()> {
        self.0.core.remove(path.as_ref()).await
    }

    /// See [`Client::read`](crate::Client::read).
    pub async fn read(&self, file: &File, offset: u64, buffer: Buffer) -> Result<Buffer> {
        self.0.core.read(file, offset, buffer).await
    }

    /// See [`Client::write`](crate::Client::write).
    pub async fn write(&self, file: &File, offset: u64, buffer: Buffer) -> Result<Buffer> {
        self.0.core.write(file, offset, buffer).await
    }

    /// See [`Client::write_uncommitted`](crate::Client::write_uncommitted).
    pub async fn write_uncommitted(
        &self,
        file: &File,
        offset: u64,
        buffer: Buffer,
    ) -> Result<Buffer> {
        self.0.core.write_uncommitted(file, offset, buffer).await
    }

    /// See [`Client::commit`](crate::Client::commit).
    pub async fn commit(&self, file: &File) -> Result<()> {
        self.0.core.commit(file).await
    }

    /// Ends the session for every clone, and waits up to a second for the server to free it.
    pub async fn close(self) {
        self.0.close();
        _ = self.0.task.clone().changed().await;
    }
}

impl Handle {
    fn close(&self) {
        lock(&self.core.engine).close();
        self.core.changed.notify_one();
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.close();
    }
}

/// Turns the engine. However it ends, no operation is left waiting.
struct Task {
    core: Arc<Core>,
    _running: watch::Sender<()>,
}

impl Task {
    async fn run(self) {
        let runtime = lock(&self.core.engine).runtime().clone();
        let mut finished = 0;
        let mut spin_until = runtime.now();
        loop {
            let sleep = {
                let mut engine = lock(&self.core.engine);
                engine.turn();
                if engine.is_closed() {
                    return;
                }
                // Virtual time stands still while a task is busy.
                if engine.finished() != finished && !runtime.is_virtual() {
                    finished = engine.finished();
                    spin_until = runtime.deadline(SPIN);
                }
                (runtime.now() >= spin_until).then(|| (engine.arm(), engine.patience()))
            };
            let Some((descriptor, patience)) = sleep else {
                tokio::task::yield_now().await;
                continue;
            };
            let readable = async {
                match &descriptor {
                    Some(Ok(descriptor)) => return runtime.readable(descriptor.as_fd()).await,
                    Some(Err(_)) => tokio::time::sleep(RECHECK).await,
                    None => std::future::pending().await,
                }
                Ok(())
            };
            tokio::select! {
                biased;
                woken = readable => if let Err(error) = woken {
                    return tracing::error!("the NFS client cannot wait: {error}");
                },
                () = self.core.changed.notified() => {}
                () = tokio::time::sleep(patience) => {}
            }
        }
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        lock(&self.core.engine).stop(false);
    }
}
