//! `ferrib manpages`: a manual page for each command, from the definitions that give its help.

use std::path::{Path, PathBuf};
use std::{fs, io};

use clap::{Command, CommandFactory};
use clap_mangen::Man;

use crate::Cli;
use crate::common::{Context, Result};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Where to put them. After `cargo install`, man looks in ~/.cargo/share/man/man1
    folder: PathBuf,
}

pub fn run(Args { folder }: Args, context: &Context) -> Result {
    let mut top = Cli::command().disable_help_subcommand(true);
    top.build();
    let cannot_write = |path: &Path, error: io::Error| {
        format!("cannot write {}: {error}; name a folder that you may write", path.display())
    };
    fs::create_dir_all(&folder).map_err(|error| cannot_write(&folder, error))?;
    let mut paths = Vec::new();
    let mut waiting = vec![&top];
    while let Some(command) = waiting.pop() {
        waiting.extend(command.get_subcommands());
        let (name, text) = page(command)?;
        let path = folder.join(name);
        fs::write(&path, text).map_err(|error| cannot_write(&path, error))?;
        paths.push(path.to_string_lossy().into_owned());
    }
    paths.sort();
    let summary = format!("wrote {} manual pages to {}", paths.len(), folder.display());
    context.report(summary, &serde_json::json!({ "pages": paths }))
}

/// A page's file name and text.
fn page(command: &Command) -> Result<(String, Vec<u8>)> {
    // The generator's own synopsis leaves out the values of options.
    let usage = command.clone().render_usage().to_string().replacen("Usage: ", "", 1);
    // It would put what follows the help in a section named EXTRA.
    let parts = [command.get_long_about().or(command.get_about()), command.get_after_help()];
    let description = Vec::from_iter(parts.into_iter().flatten().map(ToString::to_string));
    let command = command.clone().override_usage(usage).after_help(None::<&str>);
    let man = Man::new(command.long_about(description.join(".\n\n")))
        // The generator leaves an empty date unquoted, so that the next field would take its place.
        .date(" ")
        .source(concat!("ferrib ", env!("CARGO_PKG_VERSION")))
        .manual("ferrib manual");
    let mut text = Vec::new();
    man.render(&mut text)?;
    Ok((man.get_filename(), text))
}
