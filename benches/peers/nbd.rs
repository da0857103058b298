//! Our NBD server in front of our target, each in a process of its own, as the commands run them.

use std::io::{BufRead, BufReader};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use ferrib::sim::{Fabric, Testbed};
use ferrib::srp::{FileBackend, Initiator, NbdServer, Target};
use tempfile::TempDir;

use crate::programs::own_program;
use crate::support::{Process, Result};

const TARGET: &str = "--target";
const SERVER: &str = "--nbd";
const LINK_WAIT: Duration = Duration::from_secs(60);

pub struct Stack {
    _processes: [Process; 2],
    _testbed: Testbed,
    folder: TempDir,
}

impl Stack {
    pub fn start(image: &Path, cores: &[usize]) -> Result<Self> {
        let name = format!("bench-{:08x}", fastrand::u32(..));
        let _testbed = Testbed::on(Fabric::builder().name(&name).build()?)?;
        let folder = tempfile::tempdir()?;
        let start = |arguments: &[&str], path: &Path| -> Result<(Process, String)> {
            let mut command = own_program(cores)?;
            command.args(arguments).arg(path).stdin(Stdio::piped()).stdout(Stdio::piped());
            let mut process = Process(command.spawn()?);
            let output = process.0.stdout.take().ok_or("a server has no output")?;
            let line = BufReader::new(output).lines().next().ok_or("a server did not start")??;
            Ok((process, line))
        };
        let (target, address) = start(&[TARGET, &format!("sim:{name}/target")], image)?;
        let socket = folder.path().join("socket");
        let (server, _) = start(&[SERVER, &format!("sim:{name}/host"), &address], &socket)?;
        Ok(Self { _processes: [server, target], _testbed, folder })
    }

    pub fn socket(&self) -> PathBuf {
        self.folder.path().join("socket")
    }
}

/// Serves until its input ends, if this process was started for that.
pub fn serve_if_asked() -> Result {
    let open = |device| -> Result<_> {
        ferrib::verbs::runtime::polling::allow_core_changes();
        let port = ferrib::open(device)?;
        port.wait_active(LINK_WAIT)?;
        Ok(port)
    };
    let arguments = Vec::from_iter(std::env::args().skip(1));
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        [TARGET, device, image] => {
            let disk = FileBackend::open(image)?.mapped();
            let target = Target::builder().port(&open(device)?).lun(disk).allow_any().start()?;
            println!("{}", target.address());
            std::io::stdin().read_line(&mut String::new())?;
        }
        [SERVER, device, target, socket] => {
            let initiator = Initiator::builder().path(&open(device)?, &target.parse()?);
            let initiator = initiator.immediate_data(true).connect()?;
            let server = NbdServer::for_all_luns(initiator, UnixListener::bind(socket)?)?;
            println!("ready");
            server.run(std::io::stdin())?;
        }
        _ => return Ok(()),
    }
    std::process::exit(0)
}
