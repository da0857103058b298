//! The command line: selects scenarios, runs each in namespaces of its own, and reports.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

use clap::Parser;

use crate::watch::{last_lines, read_text};
use crate::{Lab, Scenario, setup};

/// How long past its deadline a scenario has to say what it was waiting for.
const GRACE: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// Most scenarios keep one core busy at most. More than two at once would need much memory.
const MOST_AT_ONCE: usize = 2;

/// Runs ferrib against Linux in QEMU, and against the field's tools.
#[derive(Parser)]
#[command(name = "cargo lab")]
struct Options {
    /// Run only scenarios whose names contain one of these
    filter: Vec<String>,
    /// Leave out scenarios whose names contain this
    #[arg(long, value_name = "PART")]
    skip: Vec<String>,
    /// Name the scenarios instead of running them
    #[arg(long)]
    list: bool,
    /// Show each command as it starts, and run one scenario at a time
    #[arg(long, short)]
    verbose: bool,
    /// Keep the files of scenarios that pass, too
    #[arg(long)]
    keep: bool,
    /// Build ferrib with this Cargo profile [default: lab]
    #[arg(long)]
    profile: Option<String>,
    /// Test this installed `ferrib` instead of building one. Scenarios then have no examples
    #[arg(long, value_name = "FILE", conflicts_with = "profile")]
    program: Option<PathBuf>,
    /// Name the Debian packages that this host lacks, and stop
    #[arg(long)]
    missing_packages: bool,
    /// Be the process that runs this one scenario
    #[arg(long, hide = true)]
    inside: Option<String>,
}

impl Options {
    fn selects(&self, scenario: &Scenario) -> bool {
        let has_any = |parts: &[String]| parts.iter().any(|part| scenario.name.contains(part));
        (self.filter.is_empty() || has_any(&self.filter)) && !has_any(&self.skip)
    }

    /// What must be built for a scenario: a profile and its benchmarks.
    fn build_for(&self, scenario: &Scenario) -> (&str, &'static [&'static str]) {
        (self.profile.as_deref().unwrap_or(scenario.profile), scenario.benches)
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
        selected.iter().for_each(|scenario| println!("{}", scenario.name));
        return Ok(true);
    }
    run_all(options, selected)
}

fn run_all(options: &Options, mut scenarios: Vec<&Scenario>) -> io::Result<bool> {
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
    for scenario in &scenarios {
        let build @ (profile, benches) = options.build_for(scenario);
        if let Entry::Vacant(entry) = built.entry(build) {
            entry.insert(match &options.program {
                Some(program) => vec![setup::installed(program)?],
                None => setup::build(profile, &examples, benches)?,
            });
        }
    }

    if scenarios.iter().any(|scenario| scenario.arm64) {
        setup::build_for_arm64()?;
    }

    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let at_once = if options.verbose { 1 } else { cores.min(MOST_AT_ONCE) };
    // The long ones early, so that both cores have work until the end.
    scenarios.sort_by_key(|scenario| (!scenario.alone, Reverse(scenario.limit)));
    let mut waiting = scenarios.iter().copied().peekable();
    let mut running: Vec<Run> = Vec::new();
    let mut failed = 0;
    while waiting.peek().is_some() || !running.is_empty() {
        let others = Vec::from_iter(running.iter().map(|run| run.scenario));
        if let Some(scenario) = waiting.next_if(|next| may_start(next, &others, at_once)) {
            let programs = &built[&options.build_for(scenario)];
            running.push(Run::start(options, scenario, &root, programs)?);
        }
        std::thread::sleep(POLL_INTERVAL);
        for mut run in std::mem::take(&mut running) {
            match run.poll()? {
                Some(passed) => {
                    run.report(options, passed)?;
                    failed += usize::from(!passed);
                }
                None => running.push(run),
            }
        }
    }
    println!("{} passed, {failed} failed", scenarios.len() - failed);
    Ok(failed == 0)
}

fn may_start(next: &Scenario, running: &[&Scenario], at_once: usize) -> bool {
    let all_share = !next.alone && running.iter().all(|other| !other.alone);
    running.is_empty() || (all_share && running.len() < at_once)
}

/// A scenario that has been started.
struct Run<'a> {
    scenario: &'a Scenario,
    folder: PathBuf,
    child: Child,
    start: Instant,
}

impl<'a> Run<'a> {
    fn start(
        options: &Options,
        scenario: &'a Scenario,
        root: &Path,
        programs: &[PathBuf],
    ) -> io::Result<Self> {
        let folder = setup::workspace().join("target/lab-runs").join(scenario.name);
        setup::prepare_folder(&folder, programs)?;
        let mut command = isolated(scenario, root, &folder)?;
        if !options.verbose {
            let file = File::create(folder.join("transcript"))?;
            command.stdout(file.try_clone()?).stderr(file);
        }
        Ok(Self { scenario, folder, child: command.spawn()?, start: Instant::now() })
    }

    /// Whether it passed, once it has ended or been killed at its deadline.
    fn poll(&mut self) -> io::Result<Option<bool>> {
        if let Some(status) = self.child.try_wait()? {
            return Ok(Some(status.success()));
        }
        if self.start.elapsed() < self.scenario.limit + GRACE {
            return Ok(None);
        }
        println!("       killing {} at its deadline", self.scenario.name);
        self.child.kill()?;
        self.child.wait().map(|_| Some(false))
    }

    fn report(&self, options: &Options, passed: bool) -> io::Result<()> {
        let Self { scenario, folder, start, .. } = self;
        let verdict = if passed { "ok    " } else { "FAILED" };
        println!("{verdict} {} ({:.1} s)", scenario.name, start.elapsed().as_secs_f64());
        if !passed {
            print!("{}", last_lines(&read_text(folder.join("transcript")), 60));
        }
        if passed && !options.keep {
            return setup::remove_folder(folder);
        }
        println!("       its files are in {}", folder.display());
        setup::remove_folder(&folder.join("bin"))
    }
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
        .env("LAB_ARM64", setup::workspace().join(setup::ARM64_PROGRAM))
        .env("PATH", format!("{}:{}", folder.join("bin").display(), setup::search_path()))
        .env("FERRIB_RUN_DIR", "/dev/shm/ferrib")
        .env("RUST_BACKTRACE", "0")
        .envs(scenario.conda.map(setup::conda).transpose()?.map(|prefix| ("LAB_CONDA", prefix)))
        .env_remove("RUST_LOG")
        .env_remove("FERRIB_DEVICE");
    Ok(command)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHARING: Scenario = Scenario::new("topic/sharing", |_| ());
    const ALONE: Scenario = Scenario::new("topic/alone", |_| ()).alone();

    #[test]
    fn scenarios_run_in_pairs_unless_one_must_be_alone() {
        assert!(may_start(&ALONE, &[], 2));
        assert!(may_start(&SHARING, &[&SHARING], 2));
        assert!(!may_start(&SHARING, &[&SHARING], 1));
        assert!(!may_start(&SHARING, &[&SHARING, &SHARING], 2));
        assert!(!may_start(&SHARING, &[&ALONE], 2));
        assert!(!may_start(&ALONE, &[&SHARING], 2));
    }

    #[test]
    fn a_skipped_scenario_is_left_out_even_if_a_filter_names_it() {
        let selected = |args: &str| {
            let options = Options::parse_from(args.split(' '));
            [SHARING, ALONE].map(|scenario| options.selects(&scenario))
        };
        assert_eq!(selected("lab"), [true, true]);
        assert_eq!(selected("lab alone"), [false, true]);
        assert_eq!(selected("lab --skip alone"), [true, false]);
        assert_eq!(selected("lab topic/ --skip sharing --skip other"), [false, true]);
    }
}
