//! Operations on names and attributes.

use std::collections::HashSet;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};

use super::Core;
use crate::attributes::{self, Cursor};
use crate::compound::{MAX_OPERATIONS, OVERHEAD, Op, Request};
use crate::rpc::Transport;
use crate::xdr::require;
use crate::{Acl, Attributes, Cause, Entry, File, Result, Status, lock};

/// SEQUENCE, PUTFH, GETFH and GETATTR take the other places of a request.
const LOOKUPS: usize = MAX_OPERATIONS as usize - 4;
/// Longer than any filesystem allows, and short enough for every request to fit a session.
const MAX_NAME: usize = 1024;
/// A listing is held in memory, so a server must not be able to make it endless.
const MAX_LISTING: usize = 1 << 30;

impl Core {
    pub(super) async fn lookup(&self, path: &Path) -> Result<File> {
        let found = async { self.walk(&names(path)?).await }.await;
        found.map(|found| File::new(path, found)).map_err(|cause| self.error("find", path, cause))
    }

    pub(super) async fn attributes(&self, file: &File) -> Result<Attributes> {
        let answer = self.call(file.request().describe(), None).await;
        let found = answer.and_then(|answer| answer.results.parser().op(Op::PutFh)?.description());
        found.map(|found| found.1).map_err(|cause| self.error("examine", file.path(), cause))
    }

    pub(super) async fn list(&self, directory: &File) -> Result<Vec<Entry>> {
        self.read_dir(directory).await.map_err(|cause| self.error("list", directory.path(), cause))
    }

    pub(super) async fn create(&self, path: &Path, mode: u32) -> Result<File> {
        let created = async {
            let (directory, name) = self.parent(path).await?;
            let answer = self.call(Request::at(Some(&directory)).create(name, mode), None).await?;
            answer.results.parser().op(Op::PutFh)?.created()
        };
        created
            .await
            .map(|it| File::new(path, it))
            .map_err(|cause| self.error("create", path, cause))
    }

    pub(super) async fn set_mode(&self, file: &File, mode: u32) -> Result<()> {
        let request = file.request().set_attributes(|out| attributes::emit_mode(out, mode));
        let set = self.run(request, &[Op::PutFh, Op::SetAttr]).await;
        set.map_err(|cause| self.error("set the mode of", file.path(), cause))
    }

    pub(super) async fn set_owner(
        &self,
        file: &File,
        owner: Option<&str>,
        group: Option<&str>,
    ) -> Result<()> {
        let set = async {
            if owner.into_iter().chain(group).any(|name| name.len() > MAX_NAME) {
                return Err(Cause::Status(Status::BADOWNER));
            }
            let request =
                file.request().set_attributes(|out| attributes::emit_owner(out, owner, group));
            self.run(request, &[Op::PutFh, Op::SetAttr]).await
        };
        set.await.map_err(|cause| self.error("set the owner of", file.path(), cause))
    }

    pub(super) async fn acl(&self, file: &File) -> Result<Option<Acl>> {
        let answer = self.call(file.request().get_acl(), None).await;
        match answer.and_then(|it| Acl::parse(it.results.parser().op(Op::PutFh)?.op(Op::GetAttr)?))
        {
            Err(Cause::Status(Status::ATTRNOTSUPP)) => Ok(None),
            found => found.map_err(|cause| self.error("read the ACL of", file.path(), cause)),
        }
    }

    pub(super) async fn set_acl(&self, file: &File, acl: &Acl) -> Result<()> {
        let request = file.request().set_attributes(|out| acl.emit(out));
        let set = match request.bytes.len() + OVERHEAD > Transport::MAX_MESSAGE {
            true => Err(Cause::Invalid("it is too long for a request of 64 KiB")),
            false => self.run(request, &[Op::PutFh, Op::SetAttr]).await,
        };
        set.map_err(|cause| self.error("set the ACL of", file.path(), cause))
    }

    pub(super) async fn remove(&self, path: &Path) -> Result<()> {
        let removed = async {
            let (directory, name) = self.parent(path).await?;
            self.run(Request::at(Some(&directory)).remove(name), &[Op::PutFh, Op::Remove]).await
        };
        removed.await.map_err(|cause| self.error("remove", path, cause))
    }

    pub(super) async fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        let renamed = async {
            let (directory, name) = self.parent(from).await?;
            let (new_directory, new_name) = self.parent(to).await?;
            let request = Request::at(Some(&directory)).rename(name, &new_directory, new_name);
            self.run(request, &[Op::PutFh, Op::SaveFh, Op::PutFh, Op::Rename]).await
        };
        renamed.await.map_err(|cause| self.error(&format!("rename {from:?} to"), to, cause))
    }

    /// Runs operations, of which only the last may return more than its status.
    async fn run(&self, request: Request, ops: &[Op]) -> Result<(), Cause> {
        let answer = self.call(request, None).await?;
        let mut parser = answer.results.parser();
        ops.iter().try_for_each(|&op| parser.op(op).map(drop))
    }

    async fn walk(&self, mut names: &[&[u8]]) -> Result<(Vec<u8>, Attributes), Cause> {
        let mut handle = None;
        loop {
            let (now, later) = names.split_at(names.len().min(LOOKUPS));
            let request =
                now.iter().fold(Request::at(handle.as_deref()), |it, name| it.lookup(name));
            let answer = self.call(request.describe(), None).await?;
            let mut parser = answer.results.parser();
            parser.op(if handle.is_some() { Op::PutFh } else { Op::PutRootFh })?;
            now.iter().try_for_each(|_| parser.op(Op::Lookup).map(drop))?;
            let found = parser.description()?;
            if later.is_empty() {
                return Ok(found);
            }
            handle = Some(found.0);
            names = later;
        }
    }

    /// The handle of the directory that `path` is in, and its name there.
    async fn parent<'a>(&self, path: &'a Path) -> Result<(Vec<u8>, &'a [u8]), Cause> {
        let mut names = names(path)?;
        let name = names.pop().ok_or(Cause::Invalid("that is the server's root"))?;
        Ok((self.walk(&names).await?.0, name))
    }

    async fn read_dir(&self, directory: &File) -> Result<Vec<Entry>, Cause> {
        let mut entries = Vec::new();
        let mut cookies = HashSet::new();
        let mut received = 0;
        let mut next = Some(Cursor::default());
        while let Some(cursor) = next {
            require(cookies.insert(cursor.cookie), "a listing goes round in a circle")?;
            let size = lock(&self.engine).max_data();
            let answer = self.call(directory.request().read_dir(cursor, size), None).await?;
            let mut parser = answer.results.parser();
            received += parser.0.len();
            if received + entries.len() * size_of::<Entry>() > MAX_LISTING {
                return Err(Cause::Invalid("the listing is larger than 1 GiB"));
            }
            next = attributes::parse_entries(parser.op(Op::PutFh)?.op(Op::ReadDir)?, &mut entries)?;
        }
        Ok(entries)
    }
}

fn names(path: &Path) -> Result<Vec<&[u8]>, Cause> {
    let mut names = Vec::new();
    for component in path.components() {
        match component {
            Component::Normal(name) if name.len() > MAX_NAME => {
                return Err(Cause::Status(Status::NAMETOOLONG));
            }
            Component::Normal(name) if name.as_bytes().contains(&0) => {
                return Err(Cause::Invalid("a name cannot have a NUL"));
            }
            Component::Normal(name) => names.push(name.as_bytes()),
            Component::ParentDir => return Err(Cause::Invalid("give the path without `..`")),
            Component::RootDir | Component::CurDir | Component::Prefix(_) => {}
        }
    }
    Ok(names)
}
