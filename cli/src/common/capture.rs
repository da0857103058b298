//! `--capture` on a command that opens adapters: their QP0 and QP1 traffic, in a pcap file.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use ferrib::mad::MadPort;
use ferrib::mad::internal::{MadPortExt, Observer};
use ferrib::verbs::lock;
use ferrib::wire::packet::LinkLayer;
use ferrib_files::CaptureFile;

use super::{Context, Result, stream};

pub struct Capture {
    path: PathBuf,
    /// Made when the first port is opened, since that decides the file's format.
    recording: Mutex<Option<Recording>>,
}

struct Recording {
    layer: LinkLayer,
    file: Arc<Mutex<io::Result<CaptureFile>>>,
    observer: Arc<Observer>,
}

impl Capture {
    pub fn new(path: PathBuf) -> Self {
        Self { path, recording: Mutex::new(None) }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Records what `port` sends and receives from now on.
    pub fn follow(&self, port: &MadPort, context: &Context) -> Result {
        let layer = port.port().link_layer();
        let mut guard = lock(&self.recording);
        let recording = guard.get_or_insert_with(|| Recording::start(&self.path, layer, context));
        if recording.layer != layer {
            return Err("one capture file cannot hold both InfiniBand and Ethernet".into());
        }
        port.observe(&recording.observer);
        drop(guard);
        self.check()
    }

    /// Fails if any packet could not be written.
    pub fn check(&self) -> Result {
        let recording = lock(&self.recording);
        match recording.as_ref().map(|it| lock(&it.file)).as_deref() {
            Some(Err(error)) => {
                Err(format!("cannot write {}: {error}", self.path.display()).into())
            }
            _ => Ok(()),
        }
    }
}

impl Recording {
    fn start(path: &Path, layer: LinkLayer, context: &Context) -> Self {
        let create = || {
            let file = stream::open_fifo(path)?.map_or_else(|| File::create(path), Ok)?;
            CaptureFile::new(context.stream(file)?, layer)
        };
        let file = Arc::new(Mutex::new(create()));
        let shared = Arc::clone(&file);
        // Each packet is written out at once: the last ones matter most when a command is killed.
        let observer = Arc::new(move |packet: &[u8]| {
            let mut file = lock(&shared);
            let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
            if let Ok(Err(error)) = file.as_mut().map(|it| it.write(time, packet).and(it.flush())) {
                *file = Err(error);
            }
        });
        Self { layer, file, observer }
    }
}
