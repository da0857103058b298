//! `ferrib nfs`, against the scripted server of the stack's tests.

#[path = "../../../tests/stack/nfs/files.rs"]
#[allow(dead_code, reason = "the stack's tests use the rest")]
mod files;
#[path = "../../../tests/stack/nfs/server.rs"]
mod server;

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use ferrib::cm::Listener;
use ferrib::sim::{Fabric, Testbed};
use ferrib::verbs::runtime::TaskHandle;
use files::*;
use rustix::fs::{XattrFlags, getxattr, setxattr};
use server::{Server, Shared};

use crate::output::{ACCESS_ACL, acl};
use crate::rig::{Job, Rig, eventually};

const PUT: &str = "put source nfs://192.0.2.1/file";
const GET: &str = "get nfs://192.0.2.1/file copy";
const PERM: u32 = 1;
const DELAY: u32 = 10008;
const ATTRNOTSUPP: u32 = 10032;
const BADOWNER: u32 = 10039;
const ALLOW: u32 = 0;
const DENY: u32 = 1;

/// A server whose `file` holds "old", and a local `source` that holds "new".
struct Scene {
    rig: Rig,
    fabric: String,
    shared: Arc<Mutex<Shared>>,
    _server: TaskHandle,
    _testbed: Testbed,
}

impl Scene {
    fn new() -> Self {
        static SCENES: AtomicUsize = AtomicUsize::new(0);
        let fabric =
            format!("nfs-{}-{}", std::process::id(), SCENES.fetch_add(1, Ordering::Relaxed));
        let _testbed = Testbed::on(Fabric::builder().name(&fabric).build().unwrap()).unwrap();
        let port = _testbed.port("server").unwrap();
        let listener = Listener::publish(&port, "192.0.2.1:20049".parse().unwrap()).unwrap();
        let mut shared = Shared { has_private_data: true, ..Shared::default() };
        shared.files.add(b"file", b"old");
        let shared = Arc::new(Mutex::new(shared));
        let server = Server::new(port, listener, Arc::clone(&shared));
        let _server = _testbed.fabric().runtime().spawn("nfs", server).unwrap();
        let rig = Rig::new();
        fs::write(rig.path("source"), "new").unwrap();
        Self { rig, fabric, shared, _server, _testbed }
    }

    fn server(&self) -> MutexGuard<'_, Shared> {
        self.shared.lock().unwrap()
    }

    fn spawn(&self, line: &str, faults: &[(u32, Fault)]) -> Job {
        self.server().files.script = faults.iter().copied().collect();
        let mut command = self.rig.command(&format!("nfs {line} --device sim:{}", self.fabric));
        command.env("FERRIB_RUN_DIR", ferrib_files::directory::run_directory_path());
        Job::start(command)
    }

    /// Gives what the command has said. Every fault must strike.
    fn run(&self, line: &str, faults: &[(u32, Fault)], code: i32) -> String {
        let stderr = self.spawn(line, faults).exits(code).stderr();
        assert_eq!(self.server().files.script, [], "{stderr}");
        stderr
    }

    /// The server's file, beside which there must be no other.
    fn file(&self) -> Contents {
        let files = &mut self.server().files;
        assert!(files.names.keys().eq([b"file"]), "{:?}", files.names);
        files.named("file").clone()
    }
}

fn nfs_acl(entries: &[(u32, u32, &str)]) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    put(&mut bytes, &[entries.len() as u32]);
    for (kind, access, who) in entries {
        put(&mut bytes, &[*kind, 0, *access]);
        put_string(&mut bytes, who.as_bytes());
    }
    Some(bytes)
}

#[test]
fn put_makes_each_change_once_whether_a_reboot_comes_before_it_or_after() {
    for fault in [Fault::RebootFirst, Fault::Reboot] {
        let scene = Scene::new();
        scene.run(PUT, &[(OPEN, fault), (RENAME, fault)], 0);
        assert_eq!(scene.file().stable, b"new");
        assert_eq!([OPEN, RENAME].map(|op| scene.server().files.runs(op)), [1, 1], "{fault:?}");
    }
}

#[test]
fn a_put_that_cannot_rename_leaves_the_old_file_and_no_other() {
    let scene = Scene::new();
    for faults in [&[(RENAME, Fault::Status(PERM))][..], &[(RENAME, Fault::RebootFirst); 3]] {
        assert!(scene.run(PUT, faults, 1).contains("\"/file\" is as it was"));
        assert_eq!(scene.file().stable, b"old");
    }
}

#[test]
fn put_carries_an_acl_over_or_replaces_nothing() {
    let scene = Scene::new();
    // The mode is that of Linux for this list: its mask, and not the group, may write.
    let acl = nfs_acl(&[(ALLOW, 7, "OWNER@"), (ALLOW, 7, "1234"), (ALLOW, 1, "GROUP@")]);
    scene.server().files.named("file").mode = 0o660;
    scene.server().files.named("file").acl = acl.clone();
    let said = scene.run(PUT, &[(SETATTR, Fault::Status(BADOWNER))], 1);
    assert!(said.contains("old file's ACL") && scene.file().stable == b"old", "{said}");
    scene.run(PUT, &[], 0);
    let file = scene.file();
    // This server derives no mode from an ACL, so none has been set.
    assert_eq!((file.stable, file.acl, file.mode), (b"new".into(), acl, 0o600));
}

#[test]
fn put_carries_the_mode_over_where_there_are_no_acls() {
    let scene = Scene::new();
    scene.server().files.named("file").mode = 0o4640;
    scene.run(PUT, &[], 0);
    assert_eq!(scene.file().mode, 0o640);
    scene.server().files.named("file").acl = nfs_acl(&[(ALLOW, 7, "OWNER@"), (ALLOW, 1, "GROUP@")]);
    scene.run(PUT, &[(SETATTR, Fault::Status(ATTRNOTSUPP))], 0);
    assert_eq!(scene.file().mode, 0o640);
}

#[test]
fn nobody_gains_a_right_if_the_copy_cannot_have_the_old_group() {
    let scene = Scene::new();
    let replace = |acl| {
        let old = Contents { mode: 0o665, group: b"staff".into(), acl, ..scene.file() };
        *scene.server().files.named("file") = old;
        assert!(scene.run(PUT, &[(SETATTR, Fault::Status(PERM))], 0).contains("old file's group"));
        scene.file()
    };
    assert_eq!(replace(None).mode, 0o644);
    let everyone = (ALLOW, 0x21, "EVERYONE@");
    let old = nfs_acl(&[(ALLOW, 7, "GROUP@"), (DENY, 0x20, "GROUP@"), everyone]);
    assert_eq!(replace(old).acl, nfs_acl(&[(DENY, 0x20, "EVERYONE@"), everyone]));
}

#[test]
fn put_replaces_nothing_if_its_source_changes() {
    let scene = Scene::new();
    let mut put = scene.spawn(PUT, &[(WRITE, Fault::Status(DELAY)); 1000]);
    eventually("it writes", || scene.server().files.script.len() < 1000);
    fs::write(scene.rig.path("source"), "newer").unwrap();
    scene.server().files.script.clear();
    put.exits(1).says("changed while it was copied");
    assert_eq!(scene.file().stable, b"old");
}

#[test]
fn get_replaces_nothing_if_the_servers_file_changes() {
    let scene = Scene::new();
    fs::write(scene.rig.path("copy"), "kept").unwrap();
    // To the same size, to a larger one, and to a smaller one.
    for len in [3, 9, 1] {
        // The first read is not part of the copy.
        let said = scene.run(GET, &[3, len].map(|len| (READ, Fault::Rewrite(len))), 1);
        assert!(said.contains("changed while it was copied"), "{said}");
        assert_eq!(fs::read(scene.rig.path("copy")).unwrap(), b"kept");
        assert_eq!(scene.rig.files(), ["copy", "source"]);
    }
}

#[test]
fn get_gives_a_new_file_the_servers_mode_and_an_old_one_its_own_acl() {
    let scene = Scene::new();
    let copy = scene.rig.path("copy");
    let mode = || fs::metadata(&copy).unwrap().mode() & 0o7777;
    scene.server().files.named("file").mode = 0o4500;
    scene.run(GET, &[], 0);
    assert_eq!((fs::read(&copy).unwrap(), mode()), (b"old".into(), 0o500));

    fs::set_permissions(&copy, Permissions::from_mode(0o600)).unwrap();
    fs::write(&copy, "stale").unwrap();
    setxattr(&copy, ACCESS_ACL, &acl(), XattrFlags::empty()).unwrap();
    scene.run(GET, &[], 0);
    let mut value = [0; 256];
    let len = getxattr(&copy, ACCESS_ACL, &mut value).unwrap();
    assert_eq!(
        (fs::read(&copy).unwrap(), mode(), &value[..len]),
        (b"old".into(), 0o640, &acl()[..])
    );
    assert_eq!(scene.rig.files(), ["copy", "source"]);
}

#[test]
fn a_copy_into_a_directory_has_the_name_of_its_source() {
    let scene = Scene::new();
    fs::create_dir(scene.rig.path("folder")).unwrap();
    for (folder, copy) in [(".", "file"), ("folder", "folder/file"), ("folder/", "folder/file")] {
        scene.run(&format!("get nfs://192.0.2.1/file {folder}"), &[], 0);
        assert_eq!(fs::read(scene.rig.path(copy)).unwrap(), b"old");
        fs::remove_file(scene.rig.path(copy)).unwrap();
    }
    for root in ["", "/", "/."] {
        scene.run(&format!("put ./source nfs://192.0.2.1{root}"), &[], 0);
        assert_eq!(scene.server().files.stable("source"), b"new");
        scene.server().files.names.remove(&b"source"[..]);
    }
    assert!(scene.run("get nfs://192.0.2.1/ .", &[], 1).contains("name a file in it"));
    assert!(scene.run("put - nfs://192.0.2.1/", &[], 1).contains("add the name"));
    assert_eq!(scene.file().stable, b"old");
}

#[test]
fn a_name_that_ends_like_a_directorys_is_never_a_files() {
    let scene = Scene::new();
    for end in ["/", "/."] {
        for (line, cause) in [
            (format!("put source nfs://192.0.2.1/file{end}"), "not a directory"),
            (format!("put source nfs://192.0.2.1/absent{end}"), "no such file"),
            (format!("ls nfs://192.0.2.1/file{end}"), "not a directory"),
            (format!("get nfs://192.0.2.1/file{end} copy"), "not a directory"),
            (format!("get nfs://192.0.2.1/file source{end}"), "Not a directory"),
            (format!("get nfs://192.0.2.1/file absent{end}"), "no such directory"),
        ] {
            let said = scene.run(&line, &[], 1);
            assert!(said.contains(cause), "{line}: {said}");
        }
    }
    assert_eq!(scene.file().stable, b"old");
    assert_eq!(scene.rig.files(), ["source"]);
    assert_eq!(fs::read(scene.rig.path("source")).unwrap(), b"new");
}

#[test]
fn the_name_of_a_files_group_stays_text() {
    let scene = Scene::new();
    scene.server().files.named("file").group = b"\x1b[2J\n".into();
    let listed = scene.spawn("ls -l nfs://192.0.2.1/file", &[]).exits(0).stdout();
    assert!(listed.contains(r"\x1b[2J\x0a") && listed.lines().count() == 1, "{listed}");
}
