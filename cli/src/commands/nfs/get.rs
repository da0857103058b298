//! `ferrib nfs get`.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};

use ferrib::nfs::FileKind;

use super::rights::PERMISSIONS;
use super::{ClientArgs, STEP, Url, WINDOW, changed, is_a_link, lookup};
use crate::common::destination::Destination;
use crate::common::progress::Progress;
use crate::common::{Context, Ending, Result};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    client: ClientArgs,

    /// The server's file, as `nfs://ADDRESS[:PORT]/PATH`
    #[arg(value_parser = Url::parser())]
    url: Url,

    /// The copy, which appears only once it is complete, or its directory; `-` is standard output
    file: PathBuf,
}

pub fn run(args: &Args, context: &Context) -> Result {
    context.if_cancelled(Ending::Failure("interrupted before the copy was complete".into()));
    let path = &args.url.path;
    let is_into_directory = args.file != Path::new("-") && args.file.is_dir();
    // Before the server is asked for the mode, so that a bad name fails at once.
    let named = (!is_into_directory).then(|| Destination::open(&args.file, context)).transpose()?;
    let (port, mut client) = args.client.connect(&args.url, context)?;
    let file = lookup(&mut client, path)?;
    match file.attributes().kind {
        FileKind::Regular => {}
        FileKind::Directory => {
            return Err(format!("{path:?} is a directory; name a file in it").into());
        }
        FileKind::Symlink => return Err(is_a_link(path)),
        _ => return Err(format!("{path:?} is not a regular file").into()),
    }
    let in_directory =
        || Destination::open(&args.file.join(path.file_name().unwrap_or_default()), context);
    let mut destination = named.map_or_else(in_directory, Ok)?;
    let pd = port.device().create_pd()?;
    // The first read may count as a change.
    client.read(&file, 0, pd.buffer(1)?)?;
    let before = client.attributes(&file)?;
    if let Some(mode) = before.mode {
        destination.set_mode_if_new(mode & PERMISSIONS)?;
    }

    let count = before.size.div_ceil(STEP).clamp(1, WINDOW as u64) as usize;
    let pool = pd.pool(before.size.clamp(1, STEP) as usize, count)?;
    let mut progress = Progress::start(Some(before.size), context)?;
    let mut reads = VecDeque::new();
    let mut offset = 0;
    loop {
        while offset < before.size
            && let Some(mut buffer) = pool.take()
        {
            let len = STEP.min(before.size - offset) as usize;
            buffer.truncate(len);
            reads.push_back((client.start_read(&file, offset, buffer), len));
            offset += len as u64;
        }
        let Some((read, len)) = reads.pop_front() else { break };
        let buffer = read.wait()?;
        if buffer.len() != len {
            return Err(changed(path));
        }
        context.check_cancelled();
        destination.write(&buffer)?;
        progress.advance(len as u64);
    }
    if !client.attributes(&file)?.is_unchanged_since(&before) {
        return Err(changed(path));
    }

    let summary = progress.finish();
    let is_stdout = destination.is_stdout();
    destination.finish(context)?;
    context.if_cancelled(Ending::Success);
    if is_stdout { Ok(()) } else { summary.report("read", context) }
}
