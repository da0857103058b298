//! What scenarios need before they start: host packages, the Debian root, and ferrib's programs.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

const MAKE_ROOT: &str = include_str!("../scripts/make-root");

const SCRIPTS: &[(&str, &str)] = &[
    ("as-user", include_str!("../scripts/as-user")),
    ("debian", include_str!("../scripts/debian")),
    ("guest-init", include_str!("../scripts/guest-init")),
    ("guest-jobs", include_str!("../scripts/guest-jobs")),
    ("guest-systemd", include_str!("../scripts/guest-systemd")),
];

/// Each Debian package that the host needs, after a program or a file by which to tell that it is there.
const HOST_PACKAGES: &[(&str, &str)] = &[
    ("cpio", "cpio"),
    ("dapltest", "dapl2-utils"),
    ("e2fsck", "e2fsprogs"),
    ("fio", "fio"),
    ("gcc", "gcc"),
    ("aarch64-linux-gnu-gcc", "gcc-aarch64-linux-gnu"),
    ("ibdiagnet", "ibutils"),
    ("/etc/libibverbs.d/mlx5.driver", "ibverbs-providers"),
    ("ibv_devinfo", "ibverbs-utils"),
    ("ibstatus", "infiniband-diags"),
    ("ip", "iproute2"),
    ("fi_pingpong", "libfabric-bin"),
    ("/usr/aarch64-linux-gnu/lib/libc.so", "libc6-dev-arm64-cross"),
    ("/usr/include/infiniband/verbs.h", "libibverbs-dev"),
    ("nbdcopy", "libnbd-bin"),
    ("/usr/lib/x86_64-linux-gnu/openmpi/include/mpi.h", "libopenmpi-dev"),
    ("/usr/include/rdma/rdma_cma.h", "librdmacm-dev"),
    ("lz4", "lz4"),
    ("mmdebstrap", "mmdebstrap"),
    ("nc.traditional", "netcat-traditional"),
    ("mpirun", "openmpi-bin"),
    ("ib_send_lat", "perftest"),
    ("/usr/lib/python3/dist-packages/prometheus_client", "python3-prometheus-client"),
    ("qemu-img", "qemu-utils"),
    ("qemu-aarch64-static", "qemu-user-static"),
    ("rping", "rdmacm-utils"),
    ("/usr/bin/rustc", "rustc-web"),
    ("socat", "socat"),
    ("sockperf", "sockperf"),
    ("ibsrpdm", "srptools"),
    ("tshark", "tshark"),
    ("ucx_perftest", "ucx-utils"),
    ("unshare", "util-linux"),
    ("xz", "xz-utils"),
    ("zstd", "zstd"),
];

/// The checkout that this program was built from.
pub fn workspace() -> &'static Path {
    let lab = Path::new(env!("CARGO_MANIFEST_DIR"));
    lab.parent().unwrap_or(lab)
}

/// The caller's `PATH`, with the administrator's folders that an ordinary user's lacks.
pub fn search_path() -> String {
    format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap_or_default())
}

/// The host packages that are not installed.
pub fn missing_packages() -> Vec<&'static str> {
    let path = search_path();
    let found = |program| std::env::split_paths(&path).any(|folder| folder.join(program).exists());
    let missing = HOST_PACKAGES.iter().filter(|(program, _)| !found(program));
    missing.map(|(_, package)| *package).collect()
}

fn cache() -> io::Result<PathBuf> {
    let under = |variable, tail| std::env::var_os(variable).map(|top| Path::new(&top).join(tail));
    let folder = under("FERRIB_LAB_CACHE", "")
        .or_else(|| under("XDG_CACHE_HOME", "ferrib-lab"))
        .or_else(|| under("HOME", ".cache/ferrib-lab"))
        .ok_or_else(|| io::Error::other("HOME is not set; name a folder in FERRIB_LAB_CACHE"))?;
    fs::create_dir_all(&folder)?;
    folder.canonicalize()
}

/// The Debian root, which is built first if no checkout has done so.
pub fn root() -> io::Result<PathBuf> {
    let cache = cache()?;
    let root = cache.join(format!("root-{:08x}", crc32fast::hash(MAKE_ROOT.as_bytes())));
    if root.exists() {
        return Ok(root);
    }
    eprintln!("building the guests' Debian root in {} (once, about 1 GiB)", root.display());
    let lock = File::create(cache.join("lock"))?;
    lock.lock()?;
    if !root.exists() {
        let partial = cache.join("partial");
        remove_folder(&partial)?;
        make_root(&partial, &cache.join("make-root.log"))?;
        fs::rename(partial, &root)?;
    }
    Ok(root)
}

fn make_root(folder: &Path, log_path: &Path) -> io::Result<()> {
    let log = File::create(log_path)?;
    let status = Command::new("bash")
        .args(["-c", MAKE_ROOT, "make-root"])
        .arg(folder)
        .env("PATH", search_path())
        .stdout(log.try_clone()?)
        .stderr(log)
        .status()?;
    if status.success() {
        return Ok(());
    }
    let log_path = log_path.display();
    Err(io::Error::other(format!("building the Debian root failed ({status}); see {log_path}")))
}

/// The prefix that has a package of conda-forge, such as `rdma-core=65`. It is installed once.
pub fn conda(package: &str) -> io::Result<PathBuf> {
    let cache = cache()?;
    let prefix = cache.join(format!("conda-{}", package.replace('=', "-")));
    let lock = File::create(cache.join("lock"))?;
    lock.lock()?;
    let stamp = prefix.join("complete");
    if !stamp.exists() {
        eprintln!("installing conda-forge's {package} in {}", prefix.display());
        remove_folder(&prefix)?;
        let mut command = Command::new("micromamba");
        command.args(["create", "--quiet", "--yes", "--channel", "conda-forge", package]);
        let failed = |why| io::Error::other(format!("micromamba must install {package}: {why}"));
        let status = command.arg("--prefix").arg(&prefix).status();
        let status = status.map_err(|error| failed(error.to_string()))?;
        status.success().then_some(()).ok_or_else(|| failed(status.to_string()))?;
        File::create(stamp)?;
    }
    Ok(prefix)
}

/// Builds `ferrib` with the examples and benchmarks, and returns their files.
pub fn build(profile: &str, examples: &[&str], benches: &[&str]) -> io::Result<Vec<PathBuf>> {
    eprintln!("building ferrib with the profile {profile}");
    let output = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()))
        .args(["build", "--quiet", "--message-format=json-render-diagnostics"])
        .args(["--profile", profile])
        .args(["--package", "ferrib", "--package", "ferrib-cli", "--bin", "ferrib"])
        .args(examples.iter().flat_map(|example| ["--example", example]))
        .args(benches.iter().flat_map(|bench| ["--bench", bench]))
        .current_dir(workspace())
        .output()?;
    if !output.status.success() {
        eprint!("{}", String::from_utf8_lossy(&output.stderr));
        return Err(io::Error::other("building ferrib failed"));
    }
    let messages = serde_json::Deserializer::from_slice(&output.stdout);
    let messages = messages.into_iter::<serde_json::Value>().flatten();
    Ok(messages.filter_map(|message| message["executable"].as_str().map(PathBuf::from)).collect())
}

/// Checks a program that stands in for the one that [`build`] would give.
pub fn installed(program: &Path) -> io::Result<PathBuf> {
    if program.ends_with("ferrib") && program.is_file() {
        return Ok(program.into());
    }
    Err(io::Error::other(format!("{} is no file named ferrib", program.display())))
}

/// Where [`build_for_arm64`] leaves `ferrib`, from the top of the checkout.
pub const ARM64_PROGRAM: &str = "target/arm64/aarch64-unknown-linux-gnu/lab/ferrib";

/// Builds `ferrib` with the cross compiler.
pub fn build_for_arm64() -> io::Result<()> {
    eprintln!("building ferrib for arm64");
    let status = Command::new(workspace().join(".ci/arm64"))
        .args(["build", "--quiet", "--profile", "lab", "--package", "ferrib-cli"])
        .status()?;
    status.success().then_some(()).ok_or_else(|| io::Error::other("building for arm64 failed"))
}

/// Makes a scenario's folder afresh. Programs are copied, so that a rebuild does not disturb it.
pub fn prepare_folder(folder: &Path, programs: &[PathBuf]) -> io::Result<()> {
    remove_folder(folder)?;
    let bin = folder.join("bin");
    fs::create_dir_all(&bin)?;
    fs::create_dir(folder.join("jobs"))?;
    // Guests' ordinary users write here too.
    fs::set_permissions(folder, fs::Permissions::from_mode(0o777))?;
    for program in programs {
        fs::copy(program, bin.join(program.file_name().unwrap_or_default()))?;
    }
    for (name, text) in SCRIPTS {
        fs::write(bin.join(name), text)?;
        fs::set_permissions(bin.join(name), fs::Permissions::from_mode(0o755))?;
    }
    Ok(())
}

/// Removes a folder that may not exist.
pub fn remove_folder(folder: &Path) -> io::Result<()> {
    match fs::remove_dir_all(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
}
