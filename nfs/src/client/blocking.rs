//! The client whose caller waits.

use std::fmt;
use std::net::SocketAddr;
use std::path::Path;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use ferrib_verbs::{Buffer, Port};

use super::Core;
use crate::{Acl, Attributes, Entry, File, Options, Result, lock};

/// A session with one server. It has no thread, and works only within its methods.
///
/// Dropping it ends the session, and waits up to two seconds for the server to know.
#[derive(Debug)]
pub struct Client(Arc<Core>);

impl Client {
    /// Connects to `server`, whose port is usually [`PORT`](crate::PORT).
    pub fn connect(port: &Port, server: SocketAddr, options: Options) -> Result<Self> {
        let client = Self(Arc::new(Core::new(port, server, options)?));
        block_on(&client.0, pin!(client.0.connect()))?;
        Ok(client)
    }

    /// Finds a file or a directory, from the server's root. Symbolic links are not followed.
    pub fn lookup(&mut self, path: impl AsRef<Path>) -> Result<File> {
        block_on(&self.0, pin!(self.0.lookup(path.as_ref())))
    }

    /// Asks for a file's attributes as they are now.
    pub fn attributes(&mut self, file: &File) -> Result<Attributes> {
        block_on(&self.0, pin!(self.0.attributes(file)))
    }

    /// The entries of a directory, in the server's order.
    pub fn list(&mut self, directory: &File) -> Result<Vec<Entry>> {
        block_on(&self.0, pin!(self.0.list(directory)))
    }

    /// Makes an empty file with exactly these permissions. It fails if the name exists.
    pub fn create(&mut self, path: impl AsRef<Path>, mode: u32) -> Result<File> {
        block_on(&self.0, pin!(self.0.create(path.as_ref(), mode)))
    }

    /// Sets a file's permissions.
    pub fn set_mode(&mut self, file: &File, mode: u32) -> Result<()> {
        block_on(&self.0, pin!(self.0.set_mode(file, mode)))
    }

    /// Sets a file's owner, its group or both, named as in its [`Attributes`].
    pub fn set_owner(
        &mut self,
        file: &File,
        owner: Option<&str>,
        group: Option<&str>,
    ) -> Result<()> {
        block_on(&self.0, pin!(self.0.set_owner(file, owner, group)))
    }

    /// A file's access control list, unless the server keeps none for it.
    pub fn acl(&mut self, file: &File) -> Result<Option<Acl>> {
        block_on(&self.0, pin!(self.0.acl(file)))
    }

    /// Replaces a file's access control list. The server sets its permissions to match.
    pub fn set_acl(&mut self, file: &File, acl: &Acl) -> Result<()> {
        block_on(&self.0, pin!(self.0.set_acl(file, acl)))
    }

    /// Gives a file another name, and in the same step replaces what had that name.
    pub fn rename(&mut self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<()> {
        block_on(&self.0, pin!(self.0.rename(from.as_ref(), to.as_ref())))
    }

    /// Removes a file, or an empty directory.
    pub fn remove(&mut self, path: impl AsRef<Path>) -> Result<()> {
        block_on(&self.0, pin!(self.0.remove(path.as_ref())))
    }

    /// Fills the buffer's contents from `offset` on. They are shorter afterwards only if the file ends.
    ///
    /// The buffer may have any size, and be of any domain of the device. A failure drops it.
    pub fn read(&mut self, file: &File, offset: u64, buffer: Buffer) -> Result<Buffer> {
        block_on(&self.0, pin!(self.0.read(file, offset, buffer)))
    }

    /// Writes the buffer's contents, and returns once they are on the server's stable storage.
    ///
    /// If the server reboots before that, they are written again. A failure drops the buffer, and
    /// may leave any part written.
    pub fn write(&mut self, file: &File, offset: u64, buffer: Buffer) -> Result<Buffer> {
        block_on(&self.0, pin!(self.0.write(file, offset, buffer)))
    }

    /// Like [`write`](Self::write), but the server may keep the data in memory until a
    /// [`commit`](Self::commit) of this `file` or a clone of it.
    pub fn write_uncommitted(
        &mut self,
        file: &File,
        offset: u64,
        buffer: Buffer,
    ) -> Result<Buffer> {
        block_on(&self.0, pin!(self.0.write_uncommitted(file, offset, buffer)))
    }

    /// Puts the uncommitted writes that have returned on stable storage.
    ///
    /// # Errors
    ///
    /// [`WritesLost`](crate::Cause::WritesLost) if the server has lost any. So does every later
    /// commit of this `file`.
    pub fn commit(&mut self, file: &File) -> Result<()> {
        block_on(&self.0, pin!(self.0.commit(file)))
    }

    /// Starts a [`read`](Self::read), so that several can be in flight.
    pub fn start_read(&mut self, file: &File, offset: u64, buffer: Buffer) -> Pending {
        let (core, file) = (Arc::clone(&self.0), file.clone());
        Pending::start(&self.0, async move { core.read(&file, offset, buffer).await })
    }

    /// Starts a [`write`](Self::write). Writes that are in flight together land in any order.
    pub fn start_write(&mut self, file: &File, offset: u64, buffer: Buffer) -> Pending {
        let (core, file) = (Arc::clone(&self.0), file.clone());
        Pending::start(&self.0, async move { core.write(&file, offset, buffer).await })
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        let mut engine = lock(&self.0.engine);
        let may_block = !std::thread::panicking();
        if may_block {
            engine.close();
            while !engine.is_closed() {
                engine.wait();
            }
        }
        engine.stop(may_block);
    }
}

/// A read or a write that has started. If it is dropped, any part of a write may still land.
#[must_use = "only waiting for it finishes it"]
pub struct Pending {
    core: Arc<Core>,
    future: Pin<Box<dyn Future<Output = Result<Buffer>> + Send>>,
    first_poll: Poll<Result<Buffer>>,
}

impl Pending {
    fn start(
        core: &Arc<Core>,
        future: impl Future<Output = Result<Buffer>> + Send + 'static,
    ) -> Self {
        let mut future = Box::pin(future);
        let first_poll = future.as_mut().poll(&mut Context::from_waker(Waker::noop()));
        Self { core: Arc::clone(core), future, first_poll }
    }

    /// Waits for its end. The client's other requests go on meanwhile.
    pub fn wait(mut self) -> Result<Buffer> {
        match self.first_poll {
            Poll::Ready(outcome) => outcome,
            Poll::Pending => block_on(&self.core, self.future.as_mut()),
        }
    }
}

impl fmt::Debug for Pending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pending").field(&self.core).finish()
    }
}

/// Runs an operation, which waits for nothing but requests of `core`.
fn block_on<F: Future + ?Sized>(core: &Core, mut operation: Pin<&mut F>) -> F::Output {
    lock(&core.engine).resume();
    loop {
        // Another thread that waits may finish our request between the poll and the lock.
        let finished = lock(&core.engine).finished();
        if let Poll::Ready(output) =
            operation.as_mut().poll(&mut Context::from_waker(Waker::noop()))
        {
            return output;
        }
        let mut engine = lock(&core.engine);
        // Replies may have come while the caller was away, and must be seen before any timer.
        engine.turn();
        while engine.finished() == finished {
            engine.wait();
        }
    }
}
