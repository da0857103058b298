//! `ferrib completions`: a script that completes the commands in a shell.

use clap::CommandFactory;
use clap_complete::Shell;

use crate::Cli;
use crate::common::{Context, Result};

#[derive(Debug, clap::Args)]
#[command(after_help = "To use it in this bash: source <(ferrib completions bash)")]
pub struct Args {
    /// The shell that is to read it
    #[arg(ignore_case = true)]
    shell: Shell,
}

pub fn run(args: Args, context: &Context) -> Result {
    // In memory first, since the generator panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "ferrib", &mut script);
    context.print(String::from_utf8(script)?.trim_end())
}
