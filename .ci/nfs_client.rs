//! A user's program that reaches a host with no NFS server, and must be told so.

use ferrib::cm::Listener;
use ferrib::nfs::{Client, Options};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let testbed = ferrib::sim::Testbed::new()?;
    let server = testbed.port("server,ip=192.0.2.1/24")?;
    let _other_service = Listener::bind_ip(&server, "192.0.2.1:7471".parse()?)?;
    let client = testbed.port("client,ip=192.0.2.2/24")?;
    let outcome = Client::connect(&client, "192.0.2.1:20049".parse()?, Options::default());
    let error = std::io::Error::from(outcome.err().ok_or("it connected")?);
    assert_eq!(error.kind(), std::io::ErrorKind::ConnectionRefused, "{error}");
    Ok(())
}
