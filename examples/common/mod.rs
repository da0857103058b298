//! What the client-and-server examples share: their command line, and a fabric to try them on.
//!
//! ```text
//! EXAMPLE                                   both sides, on a software fabric of their own
//! EXAMPLE server DEVICE 192.0.2.1:7471      on a card, or on a running `ferrib fabric`
//! EXAMPLE client DEVICE 192.0.2.1:7471
//! ```
//!
//! A device is named with its address, as in `03:00.0,ip=192.0.2.2/24`.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::Duration;

use ferrib::cm::Listener;
use ferrib::sim::Testbed;
use ferrib::verbs::Port;

pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Serves until it fails.
type Server = fn(&Port, &Listener) -> Result;
type Client = fn(&Port, SocketAddr) -> Result;

/// How long to wait for a link or for an answer.
pub const TIMEOUT: Duration = Duration::from_secs(60);

pub fn run(args: impl Iterator<Item = OsString>, server: Server, client: Client) -> ExitCode {
    let args: Vec<_> = args.map(|arg| arg.to_string_lossy().into_owned()).collect();
    let outcome = match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [] => both(server, client),
        ["server", device, address] => alone(device, address, |port, address| {
            let listener = Listener::publish(port, address)?;
            println!("ready {address}");
            server(port, &listener)
        }),
        ["client", device, address] => alone(device, address, client),
        _ => {
            eprintln!("expected no arguments, or: server|client DEVICE IP:PORT");
            return ExitCode::from(2);
        }
    };
    outcome
        .inspect_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| 0.into())
}

/// Runs the client against a server that lives until the program ends.
pub fn both(server: Server, client: Client) -> Result {
    let testbed = Testbed::new()?;
    let address = SocketAddr::from(([192, 0, 2, 1], 7471));
    let port = testbed.port("server,ip=192.0.2.1/24")?;
    let listener = Listener::bind_ip(&port, address)?;
    std::thread::spawn(move || server(&port, &listener).inspect_err(|e| eprintln!("server: {e}")));
    client(&testbed.port("client,ip=192.0.2.2/24")?, address)
}

fn alone(device: &str, address: &str, side: impl Fn(&Port, SocketAddr) -> Result) -> Result {
    let address = address.parse().map_err(|_| format!("{address:?} is not IP:PORT"))?;
    let port = ferrib::open(device)?;
    port.wait_active(TIMEOUT)?;
    side(&port, address)
}
