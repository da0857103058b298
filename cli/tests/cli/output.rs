//! What `srp read` keeps of the file that it replaces, and output that cannot be completed.

use std::fs::{self, File, Permissions};
use std::io::Read;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::fs::{XattrFlags, getxattr, setxattr};
use rustix::process::{Resource, Rlimit, geteuid, getgroups, setrlimit};
use rustix::thread::{CapabilitySet, remove_capability_from_bounding_set};

use crate::rig::{Job, Rig};

const SIZE: usize = 8 << 20;
pub const ACCESS_ACL: &str = "system.posix_acl_access";

/// A target for the file `disk`, which has data at its start and in its middle, and holes.
struct Served {
    _jobs: [Job; 2],
    rig: Rig,
    options: String,
}

impl Served {
    fn new() -> Self {
        let rig = Rig::new();
        let disk = File::create(rig.path("disk")).unwrap();
        disk.set_len(SIZE as u64).unwrap();
        for offset in [0, SIZE as u64 / 2] {
            disk.write_all_at(&[0x5a; 100_000], offset).unwrap();
        }
        let fabric = rig.serve("fabric f");
        let mut target = rig.spawn("srp target --device sim:f/t --lun disk --allow-any");
        let options = format!("--device sim:f/i --target {}", target.ready());
        Self { _jobs: [target, fabric], rig, options }
    }

    fn read(&self, file: &str) -> Command {
        self.rig.command(&format!("srp read {} {file}", self.options))
    }

    /// The same, where permissions bind even root.
    fn read_unprivileged(&self, file: &str) -> Job {
        let mut command = self.read(file);
        // Only root has the capability to drop.
        let drop_it = || Ok(_ = remove_capability_from_bounding_set(CapabilitySet::DAC_OVERRIDE));
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(drop_it) };
        Job::start(command)
    }

    fn holds_copy(&self, file: &str) -> bool {
        fs::read(self.rig.path(file)).unwrap() == fs::read(self.rig.path("disk")).unwrap()
    }

    fn create(&self, file: &str, mode: u32) {
        fs::write(self.rig.path(file), "old").unwrap();
        self.chmod(file, mode);
    }

    fn chmod(&self, file: &str, mode: u32) {
        fs::set_permissions(self.rig.path(file), Permissions::from_mode(mode)).unwrap();
    }

    fn acl(&self, file: &str) -> Option<Vec<u8>> {
        let mut value = [0; 256];
        let len = getxattr(self.rig.path(file), ACCESS_ACL, &mut value).ok()?;
        Some(value[..len].to_vec())
    }
}

/// `u::rw,u:ID:r,g::-,m::r,o::-`, as include/uapi/linux/posix_acl_xattr.h lays it out.
pub fn acl() -> Vec<u8> {
    let entries = [(1_u16, 6_u16), (2, 4), (4, 0), (0x10, 4), (0x20, 0)].map(|(tag, rights)| {
        let id = if tag == 2 { geteuid().as_raw() } else { u32::MAX };
        [&tag.to_le_bytes()[..], &rights.to_le_bytes(), &id.to_le_bytes()].concat()
    });
    [2_u32.to_le_bytes().to_vec(), entries.concat()].concat()
}

fn limit(command: &mut Command, resource: Resource, most: u64) {
    let set = move || Ok(setrlimit(resource, Rlimit { current: Some(most), maximum: Some(most) })?);
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(set) };
}

#[test]
fn a_replaced_file_keeps_its_owner_mode_and_acl_and_inherits_none() {
    let it = Served::new();
    it.create("plain", 0o604);
    it.create("shared", 0o600);
    setxattr(it.rig.path("shared"), ACCESS_ACL, &acl(), XattrFlags::empty()).unwrap();
    setxattr(it.rig.path(""), "system.posix_acl_default", &acl(), XattrFlags::empty()).unwrap();
    // As far from ourselves as we may give it.
    let group = getgroups().unwrap().last().map(|group| group.as_raw());
    _ = std::os::unix::fs::chown(it.rig.path("plain"), Some(1234), Some(1234))
        .or_else(|_| std::os::unix::fs::chown(it.rig.path("plain"), None, group));
    for file in ["plain", "shared"] {
        let describe = || {
            let found = fs::metadata(it.rig.path(file)).unwrap();
            (found.uid(), found.gid(), found.mode(), it.acl(file))
        };
        let before = describe();
        Job::start(it.read(file)).exits(0);
        assert!(it.holds_copy(file));
        assert_eq!(describe(), before, "{file}");
    }
}

#[test]
fn links_still_lead_to_the_copy() {
    let it = Served::new();
    fs::write(it.rig.path("first"), vec![0xff; SIZE + 1]).unwrap();
    fs::hard_link(it.rig.path("first"), it.rig.path("second")).unwrap();
    it.create("present", 0o644);
    symlink("present", it.rig.path("link")).unwrap();
    symlink("absent", it.rig.path("dangling")).unwrap();
    for (name, other) in [("first", "second"), ("link", "present"), ("dangling", "absent")] {
        Job::start(it.read(name)).exits(0);
        assert!(it.holds_copy(name) && it.holds_copy(other), "{name}");
    }
    assert!(it.rig.files().iter().all(|name| !name.ends_with(".partial")));
}

#[test]
fn the_files_own_permissions_decide_whether_it_is_written() {
    let it = Served::new();
    it.create("protected", 0o444);
    it.read_unprivileged("protected").exits(1).says("Permission denied");
    assert_eq!(fs::read(it.rig.path("protected")).unwrap(), b"old");

    fs::create_dir(it.rig.path("closed")).unwrap();
    it.create("closed/open", 0o644);
    it.chmod("closed", 0o555);
    let status = it.read_unprivileged("closed/open").wait();
    it.chmod("closed", 0o755);
    assert!(status.success() && it.holds_copy("closed/open"));
}

#[test]
fn a_served_file_is_refused_by_any_name() {
    let it = Served::new();
    symlink("disk", it.rig.path("link")).unwrap();
    let inode = || fs::metadata(it.rig.path("disk")).unwrap().ino();
    let before = inode();
    for name in ["disk", "link"] {
        Job::start(it.read(name)).exits(1).says("locked");
    }
    assert_eq!(inode(), before);
}

#[test]
fn a_read_that_fails_halfway_loses_nothing() {
    let it = Served::new();
    it.create("single", 0o644);
    it.create("linked", 0o644);
    fs::hard_link(it.rig.path("linked"), it.rig.path("other")).unwrap();
    let before = it.rig.files();
    for file in ["single", "linked"] {
        let mut command = it.read(file);
        limit(&mut command, Resource::Fsize, SIZE as u64 / 2);
        Job::start(command).exits(1).says(&format!("cannot write \"{file}\": File too large"));
        assert_eq!(fs::read(it.rig.path(file)).unwrap(), b"old");
    }
    assert_eq!(it.rig.files(), before);
}

#[test]
fn standard_output_by_another_name_gets_only_the_copy() {
    let it = Served::new();
    let mut command = it.read("/dev/stdout");
    command.stdout(File::create(it.rig.path("redirected")).unwrap());
    Job::start(command).exits(0);
    assert!(it.holds_copy("redirected"));
}

#[test]
fn incomplete_output_is_a_failure() {
    let it = Served::new();
    it.rig.fifo("fifo");
    let mut read = Job::start(it.read("fifo"));
    File::open(it.rig.path("fifo")).unwrap().read_exact(&mut [0]).unwrap();
    read.exits(1).says("cannot write \"fifo\": Broken pipe");
    Job::start(it.read("/dev/full")).exits(1).says("No space left");

    let others = ["--help", "--version", "completions bash", "info --device sim:f/i"];
    for mut command in others.map(|line| it.rig.command(line)).into_iter().chain([it.read("-")]) {
        command.stdout(File::options().write(true).open("/dev/full").unwrap());
        Job::start(command).exits(1).says("cannot write to standard output: No space left");
    }

    let mut command = it.read("- --capture /dev/full");
    command.stdout(std::io::pipe().unwrap().1);
    Job::start(command).exits(1).says("cannot write /dev/full");
}
