//! Either side of librdmacm's `rping`, `ucmatose` and `udaddy`, to try a link to a Linux host.
//!
//! ```text
//! rdmacm_tools rping server DEVICE 192.0.2.2:7174       rping -c -a 192.0.2.2 -C 10 -V
//! rdmacm_tools ucmatose client DEVICE 192.0.2.1:7471    ucmatose
//! rdmacm_tools udaddy server DEVICE 192.0.2.2:7174      udaddy -s 192.0.2.2
//! ```
//!
//! With only a tool's name, it runs both sides on a software fabric.

#[path = "../common/mod.rs"]
mod common;
mod rping;
mod ucmatose;
mod udaddy;

use std::process::ExitCode;

/// What `ucmatose` and `udaddy` send each way by default.
const MESSAGES: u32 = 10;
const MESSAGE_SIZE: usize = 100;

fn main() -> ExitCode {
    let mut args = std::env::args_os().skip(1);
    match args.next().as_ref().and_then(|tool| tool.to_str()) {
        Some("rping") => common::run(args, rping::server, rping::client),
        Some("ucmatose") => common::run(args, ucmatose::server, ucmatose::client),
        Some("udaddy") => common::run(args, udaddy::server, udaddy::client),
        _ => {
            eprintln!("expected: rping|ucmatose|udaddy [server|client DEVICE IP:PORT]");
            ExitCode::from(2)
        }
    }
}

#[test]
fn runs() -> common::Result {
    common::both(rping::server, rping::client)?;
    common::both(ucmatose::server, ucmatose::client)?;
    common::both(udaddy::server, udaddy::client)
}
