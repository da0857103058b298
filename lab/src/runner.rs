//! The command line: selects scenarios, runs each in namespaces of its own, and reports.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

use clap::Parser;

use crate::watch::{last_lines, read_text};
use crate::{Lab, Scenario, setup};

/// How long past its deadline a scenario has to say what it was waiting for.
const GRACE: Duration = Duration::from_secs(10);

/// Runs ferrib against Linux in QEMU, and against the field's tools.
#[derive(Parser)]
#[command(name = "cargo lab")]
struct Options {
    /// Run only scenarios whose names contain one of these
    filter: Vec<String>,
    /// Run only the quick set
    #[arg(long)]
    quick: bool,
    /// Name the scenarios instead of running them
    #[arg(long)]
    list: bool,
    /// Show each command as it starts
    #[arg(long, short)]
    verbose: bool,
    /// Keep the files of scenarios that pass, too
    #[arg(long)]
    keep: bool,
    /// Build ferrib with this Cargo profile [default: lab]
    #[arg(long)]
    profile: Option<String>,
    /// Name the Debian packages that this host lacks, and stop
    #[arg(long)]
    missing_packages: bool,
    /// Be the process that runs this one scenario
    #[arg(long, hide = true)]
    inside: Option<String>,
}

impl Options {
    fn selects(&self, scenario: &Scenario) -> bool {
        let named = self.filter.iter().any(|part| scenario.name.contains(part));
        (named || self.filter.is_empty()) && (scenario.quick || !self.quick)
    }
}

/// The whole of `cargo lab`, over these scenarios.
pub fn main(scenarios: &[Scenario]) -> ExitCode {
    match dispatch(&Options::parse(), scenarios) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn dispatch(options: &Options, scenarios: &[Scenario]) -> io::Result<bool> {
    if let Some(name) = &options.inside {
        let scenario = scenarios.iter().find(|scenario| scenario.name == name);
        Lab::run(scenario.ok_or_else(|| io::Error::other(format!("no scenario {name}")))?);
        return Ok(true);
    }
    if options.missing_packages {
        setup::missing_packages().iter().for_each(|package| println!("{package}"));
        return Ok(true);
    }
    let selected: Vec<_> = scenarios.iter().filter(|scenario| options.selects(scenario)).collect();
    if selected.is_empty() {
        return Err(io::Error::other("no scenario matches; `cargo lab --list` names them"));
    }
    if options.list {
        for scenario in selected {
            println!("{}{}", scenario.name, if scenario.quick { " (quick)" } else { "" });
        }
        return Ok(true);
    }
    run_all(options, &selected)
}

fn run_all(options: &Options, scenarios: &[&Scenario]) -> io::Result<bool> {
    let missing = setup::missing_packages().join(" ");
    if !missing.is_empty() {
        return Err(io::Error::other(format!("the host lacks packages: apt install {missing}")));
    }
    let root = setup::root()?;
    // One build for all, because Cargo gives dependencies other features when examples are built.
    let mut examples = Vec::from_iter(scenarios.iter().flat_map(|it| it.examples).copied());
    examples.sort_unstable();
    examples.dedup();
    let mut built = BTreeMap::new();
    let mut failed = 0;
    for scenario in scenarios {
        let profile = options.profile.as_deref().unwrap_or(scenario.profile);
        let programs = match built.entry((profile, scenario.benches)) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                entry.insert(setup::build(profile, &examples, scenario.benches)?)
            }
        };
        failed += usize::from(!run_one(options, scenario, &root, programs)?);
    }
    println!("{} passed, {failed} failed", scenarios.len() - failed);
    Ok(failed == 0)
}

fn run_one(
    options: &Options,
    scenario: &Scenario,
    root: &Path,
    programs: &[PathBuf],
) -> io::Result<bool> {
    let folder = setup::workspace().join("target/lab-runs").join(scenario.name);
    setup::prepare_folder(&folder, programs)?;
    let transcript = folder.join("transcript");
    let mut command = isolated(scenario, root, &folder)?;
    if !options.verbose {
        let file = File::create(&transcript)?;
        command.stdout(file.try_clone()?).stderr(file);
    }
    let start = Instant::now();
    let passed = run_until(command, start + scenario.limit + GRACE)?;
    let verdict = if passed { "ok    " } else { "FAILED" };
    println!("{verdict} {} ({:.1} s)", scenario.name, start.elapsed().as_secs_f64());
    if !passed {
        print!("{}", last_lines(&read_text(&transcript), 60));
    }
    if passed && !options.keep {
        setup::remove_folder(&folder)?;
    } else {
        setup::remove_folder(&folder.join("bin"))?;
        println!("       its files are in {}", folder.display());
    }
    Ok(passed)
}

/// This program again, as the first process of new namespaces. When it ends, or the runner does,
/// the kernel kills all that it started.
fn isolated(scenario: &Scenario, root: &Path, folder: &Path) -> io::Result<Command> {
    let mut command = Command::new("setpriv");
    command.args(["--pdeathsig", "KILL", "unshare"]);
    if !rustix::process::geteuid().is_root() {
        command.arg("--map-root-user");
    }
    command
        .args(["--pid", "--kill-child", "--mount-proc", "--net"])
        // Run through a descriptor, which holds even if the program is rebuilt meanwhile.
        .args(["/dev/fd/0", "--inside", scenario.name])
        .stdin(Stdio::from(File::open("/proc/self/exe")?))
        .current_dir(folder)
        .env("LAB_ROOT", root)
        .env("PATH", format!("{}:{}", folder.join("bin").display(), setup::search_path()))
        .env("FERRIB_RUN_DIR", "/dev/shm/ferrib")
        .env("RUST_BACKTRACE", "0")
        .env_remove("RUST_LOG")
        .env_remove("FERRIB_DEVICE");
    Ok(command)
}

fn run_until(mut command: Command, deadline: Instant) -> io::Result<bool> {
    let mut child = command.spawn()?;
    while Instant::now() < deadline {
        if let Some(status) = child.try_wait()? {
            return Ok(status.success());
        }
        std::thread::sleep(Duration::from_millis(50));
    }
    println!("       killed at its deadline");
    child.kill()?;
    child.wait().map(|_| false)
}
