//! The client whose caller waits.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use ferrib_verbs::{Buffer, Port};

use super::Core;
use super::executor::{Executor, Pending};
use crate::{Acl, Attributes, Entry, File, Options, Result, lock};

/// A session with one server. It has no thread, and works only within its methods.
///
/// Dropping it ends the session, and waits up to two seconds for the server to know.
#[derive(Debug)]
pub struct Client(Arc<Executor>);

impl Client {
    /// Connects to `server`, whose port is usually [`PORT`](crate::PORT).
    pub fn connect(port: &Port, server: SocketAddr, options: Options) -> Result<Self> {
        let client = Self(Arc::new(Executor::new(Core::new(port, server, options)?)));
        client.0.block_on(client.0.core.connect())?;
        Ok(client)
    }

    /// Finds a file or a directory, from the server's root. Symbolic links are not followed.
    pub fn lookup(&mut self, path: impl AsRef<Path>) -> Result<File> {
        self.0.block_on(self.0.core.lookup(path.as_ref()))
    }

    /// Asks for a file's attributes as they are now.
    pub fn attributes(&mut self, file: &File) -> Result<Attributes> {
        self.0.block_on(self.0.core.attributes(file))
    }

    /// The entries of a directory, in the server's order.
    pub fn list(&mut self, directory: &File) -> Result<Vec<Entry>> {
        self.0.block_on(self.0.core.list(directory))
    }

    /// Makes an empty file with exactly these permissions. It fails if the name exists.
    pub fn create(&mut self, path: impl AsRef<Path>, mode: u32) -> Result<File> {
        self.0.block_on(self.0.core.create(path.as_ref(), mode))
    }

    /// Sets a file's permissions.
    pub fn set_mode(&mut self, file: &File, mode: u32) -> Result<()> {
        self.0.block_on(self.0.core.set_mode(file, mode))
    }

    /// Sets a file's owner, its group or both, named as in its [`Attributes`].
    pub fn set_owner(
        &mut self,
        file: &File,
        owner: Option<&str>,
        group: Option<&str>,
    ) -> Result<()> {
        self.0.block_on(self.0.core.set_owner(file, owner, group))
    }

    /// A file's access control list, unless the server keeps none for it.
    pub fn acl(&mut self, file: &File) -> Result<Option<Acl>> {
        self.0.block_on(self.0.core.acl(file))
    }

    /// Replaces a file's access control list. The server sets its permissions to match.
    pub fn set_acl(&mut self, file: &File, acl: &Acl) -> Result<()> {
        self.0.block_on(self.0.core.set_acl(file, acl))
    }

    /// Gives a file another name, and in the same step replaces what had that name.
    pub fn rename(&mut self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<()> {
        self.0.block_on(self.0.core.rename(from.as_ref(), to.as_ref()))
    }

    /// Removes a file, or an empty directory.
    pub fn remove(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.0.block_on(self.0.core.remove(path.as_ref()))
    }

    /// Fills the buffer's contents from `offset` on. They are shorter afterwards only if the file ends.
    ///
    /// The buffer may have any size, and be of any domain of the device. A failure drops it.
    pub fn read(&mut self, file: &File, offset: u64, buffer: Buffer) -> Result<Buffer> {
        self.0.block_on(self.0.core.read(file, offset, buffer))
    }

    /// Writes the buffer's contents, and returns once they are on the server's stable storage.
    ///
    /// If the server reboots before that, they are written again. A failure drops the buffer, and
    /// may leave any part written.
    pub fn write(&mut self, file: &File, offset: u64, buffer: Buffer) -> Result<Buffer> {
        self.0.block_on(self.0.core.write(file, offset, buffer))
    }

    /// Like [`write`](Self::write), but the server may keep the data in memory until a
    /// [`commit`](Self::commit) of this `file` or a clone of it.
    pub fn write_uncommitted(
        &mut self,
        file: &File,
        offset: u64,
        buffer: Buffer,
    ) -> Result<Buffer> {
        self.0.block_on(self.0.core.write_uncommitted(file, offset, buffer))
    }

    /// Puts the uncommitted writes that have returned on stable storage.
    ///
    /// # Errors
    ///
    /// [`WritesLost`](crate::Cause::WritesLost) if the server has lost any. So does every later
    /// commit of this `file`.
    pub fn commit(&mut self, file: &File) -> Result<()> {
        self.0.block_on(self.0.core.commit(file))
    }

    /// Starts a [`read`](Self::read), so that several can be in flight.
    pub fn start_read(&mut self, file: &File, offset: u64, buffer: Buffer) -> Pending {
        let (executor, file) = (Arc::clone(&self.0), file.clone());
        Pending::start(&self.0, async move { executor.core.read(&file, offset, buffer).await })
    }

    /// Starts a [`write`](Self::write). Writes that are in flight together land in any order.
    pub fn start_write(&mut self, file: &File, offset: u64, buffer: Buffer) -> Pending {
        // The server has finished others while the caller filled this buffer, and needs more work.
        self.0.catch_up();
        let (executor, file) = (Arc::clone(&self.0), file.clone());
        Pending::start(&self.0, async move { executor.core.write(&file, offset, buffer).await })
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        let mut engine = lock(&self.0.core.engine);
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
