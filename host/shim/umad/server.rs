//! Requests to `ferrib run`: one line out, and one line of tab-separated fields back.

use std::ffi::c_int;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use crate::errno::{EIO, ENODEV};

/// Starts each request. The program that embeds this library has the same.
const VERSION: &str = env!("CARGO_PKG_VERSION");
const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);

/// A file in the directory that `ferrib run` made for us.
pub fn path(name: &str) -> Result<PathBuf, c_int> {
    Ok(PathBuf::from(std::env::var_os(crate::protocol::DIRECTORY).ok_or(ENODEV)?).join(name))
}

/// The fields of the answer, and the connection that it came on. A refusal is `error`.
pub fn ask(request: &str, error: c_int) -> Result<(Vec<String>, UnixStream), c_int> {
    let stream = UnixStream::connect(path("socket")?).map_err(|_| ENODEV)?;
    let line = exchange(&stream, request).map_err(|_| EIO)?;
    let Some(fields) = line.strip_prefix("ok\t") else {
        _ = writeln!(io::stderr(), "ferrib: {line}");
        return Err(error);
    };
    Ok((fields.split('\t').map(str::to_owned).collect(), stream))
}

fn exchange(mut stream: &UnixStream, request: &str) -> io::Result<String> {
    stream.set_read_timeout(Some(ANSWER_TIMEOUT))?;
    stream.write_all(format!("{VERSION} {request}\n").as_bytes())?;
    // No MAD follows before an agent is registered, so nothing beyond the line can be read.
    let mut line = Vec::new();
    let mut chunk = [0; 1024];
    while line.last() != Some(&b'\n') {
        match stream.read(&mut chunk) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(len) => line.extend_from_slice(&chunk[..len]),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(String::from_utf8_lossy(&line).trim_end_matches('\n').to_owned())
}
