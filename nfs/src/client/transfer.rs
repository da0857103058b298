//! Reads and writes of any size, as many requests that are in flight together.

use ferrib_verbs::Buffer;

use super::{Call, Core};
use crate::compound::{Op, Request, Verifier};
use crate::rpc::Data;
use crate::{Cause, File, Result, lock};

/// How often data is written, if the server keeps losing it before it is committed.
const MAX_PASSES: usize = 5;
/// No request is made smaller than this, whatever a server claims as its limit.
const MIN_TRANSFER: u64 = 512;
const NO_BUFFER: Cause = Cause::Invalid("the device did not give the buffer back");

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Read,
    Write,
    StableWrite,
}

/// A transfer that has ended.
struct Moved {
    buffer: Buffer,
    /// Those under which the server holds parts of a write in memory alone.
    verifiers: Vec<Verifier>,
}

impl Core {
    pub(super) async fn read(&self, file: &File, offset: u64, buffer: Buffer) -> Result<Buffer> {
        let moved = self.transfer(Kind::Read, file, offset, buffer).await;
        moved.map(|moved| moved.buffer).map_err(|cause| self.error("read", file.path(), cause))
    }

    pub(super) async fn write(
        &self,
        file: &File,
        offset: u64,
        mut buffer: Buffer,
    ) -> Result<Buffer> {
        // One request can do without a COMMIT. Several would each wait for the disk.
        let is_one = buffer.len() <= self.step(Kind::Write, file);
        let kind = if is_one { Kind::StableWrite } else { Kind::Write };
        let written = async {
            for _ in 0..MAX_PASSES {
                let moved = self.transfer(kind, file, offset, buffer).await?;
                buffer = moved.buffer;
                if moved.verifiers.is_empty() {
                    return Ok(buffer);
                }
                // Behind later writes, it would keep the buffer until the server had nothing to do.
                let commit =
                    Request { is_urgent: true, ..file.request().commit(offset, buffer.len()) };
                if moved.verifiers == [self.verifier(commit).await?] {
                    return Ok(buffer);
                }
                tracing::warn!(
                    "the server has lost writes to {:?}; writing them again",
                    file.path()
                );
            }
            Err(Cause::WritesLost)
        };
        written.await.map_err(|cause| self.error("write", file.path(), cause))
    }

    pub(super) async fn write_uncommitted(
        &self,
        file: &File,
        offset: u64,
        buffer: Buffer,
    ) -> Result<Buffer> {
        let moved = self.transfer(Kind::Write, file, offset, buffer).await;
        let moved = moved.map_err(|cause| self.error("write", file.path(), cause))?;
        moved.verifiers.into_iter().for_each(|verifier| file.note_uncommitted(verifier));
        Ok(moved.buffer)
    }

    pub(super) async fn commit(&self, file: &File) -> Result<()> {
        let writes = file.writes();
        let verifier = self.verifier(file.request().commit(0, 0)).await;
        let judged = verifier.and_then(|verifier| file.note_commit(writes, verifier));
        judged.map_err(|cause| self.error("commit", file.path(), cause))
    }

    async fn verifier(&self, commit: Request) -> Result<Verifier, Cause> {
        let answer = self.call(commit, None).await?;
        answer.results.parser().op(Op::PutFh)?.op(Op::Commit)?.fixed()
    }

    /// The most bytes in one request.
    fn step(&self, kind: Kind, file: &File) -> usize {
        let attributes = file.attributes();
        let limit = if kind == Kind::Read { attributes.max_read } else { attributes.max_write };
        let limit = limit.filter(|limit| *limit > 0).unwrap_or(u64::MAX);
        limit.min(lock(&self.engine).max_data() as u64).max(MIN_TRANSFER) as usize
    }

    /// Moves the contents of `buffer`. After a read they end where the file does.
    async fn transfer(
        &self,
        kind: Kind,
        file: &File,
        offset: u64,
        mut buffer: Buffer,
    ) -> Result<Moved, Cause> {
        let len = buffer.len();
        if !lock(&self.engine).can_expose(&buffer) {
            return Err(Cause::Invalid("the buffer is chained, or belongs to another device"));
        }
        if offset.checked_add(len as u64).is_none() {
            return Err(Cause::Invalid("the range ends beyond the largest offset"));
        }
        let mut verifiers = Vec::new();
        if len == 0 {
            return Ok(Moved { buffer, verifiers });
        }
        let start = buffer.headroom();
        let step = self.step(kind, file);
        let mut calls = Vec::with_capacity(len.div_ceil(step));
        let mut cut = start + step;
        let mut at = offset;
        while buffer.len() > step {
            let rest = buffer.split_off(cut)?;
            calls.push((at, step, self.start(kind, file, at, buffer)));
            buffer = rest;
            at += step as u64;
            cut = step;
        }
        calls.push((at, buffer.len(), self.start(kind, file, at, buffer)));

        let mut whole: Option<Buffer> = None;
        let mut end = len;
        let mut failure = None;
        // Even after a failure each is awaited, so that none lands on top of a later write.
        for (at, asked, call) in calls {
            if failure.is_some() && call.id.is_some_and(|id| lock(&self.engine).cancel(id)) {
                continue;
            }
            match self.finish(kind, file, (at, asked), call, &mut verifiers).await {
                Ok(_) if failure.is_some() => {}
                Ok((piece, moved)) => {
                    if moved < asked {
                        end = end.min((at - offset) as usize + moved);
                    }
                    match &mut whole {
                        Some(whole) => whole.join(piece).map_err(|_| NO_BUFFER)?,
                        None => whole = Some(piece),
                    }
                }
                Err(cause) => _ = failure.get_or_insert(cause),
            }
        }
        let mut buffer = failure.map_or(whole.ok_or(NO_BUFFER), Err)?;
        buffer.reset();
        buffer.advance(start);
        buffer.truncate(end);
        Ok(Moved { buffer, verifiers })
    }

    fn start(&self, kind: Kind, file: &File, offset: u64, piece: Buffer) -> Call<'_> {
        let (request, len) = (file.request(), piece.len());
        match kind {
            Kind::Read => self.call(request.read(offset, len), Some(Data::Result(piece))),
            _ => self.call(
                request.write(offset, len, kind == Kind::StableWrite),
                Some(Data::Argument(piece)),
            ),
        }
    }

    /// Awaits one piece, and asks for the rest of it for as long as the server moves only a part.
    async fn finish<'a>(
        &'a self,
        kind: Kind,
        file: &File,
        (offset, asked): (u64, usize),
        mut call: Call<'a>,
        verifiers: &mut Vec<Verifier>,
    ) -> Result<(Buffer, usize), Cause> {
        let mut moved = 0;
        loop {
            let answer = call.await?;
            let mut parser = answer.results.parser();
            parser.op(Op::PutFh)?;
            let (len, is_end) = if kind == Kind::Read {
                parser.read(asked - moved, answer.placed)?
            } else {
                let written = parser.written(asked - moved, kind == Kind::StableWrite)?;
                // Two that differ already prove a loss.
                verifiers.extend(
                    written.verifier.filter(|it| verifiers.len() < 2 && !verifiers.contains(it)),
                );
                (written.len, false)
            };
            let mut piece = answer.data.ok_or(NO_BUFFER)?;
            moved += len;
            if is_end || moved == asked {
                return Ok((piece, moved));
            }
            piece.advance(len);
            call = self.start(kind, file, offset + moved as u64, piece);
        }
    }
}
