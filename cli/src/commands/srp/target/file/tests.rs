use ferrib::srp::InitiatorId;
use ferrib::wire::Guid;
use ferrib_fuzz::{reached, run};

use super::*;

const FILE: &str = r#"devices = ["sim:lab/server"]  # café

[[lun]]
number = 7
path = "disk.img"
allow = ["0x00000000000000000002c90300001234"]
block_size = 4096

[[lun]]
number = 0
path = "/srv/iso"
read_only = true
serial = "cd"
"#;

fn config(bytes: &[u8]) -> Result<Config> {
    parse(Path::new("/etc/t.toml"), bytes)
}

#[test]
fn paths_are_relative_to_the_file_and_a_lun_admits_nobody_unless_it_says_so() {
    let luns = config(FILE.as_bytes()).unwrap().luns;
    let seen = Vec::from_iter(luns.iter().map(|it| {
        (it.number, it.path.to_str().unwrap(), it.block_size, it.read_only, it.serial.as_deref())
    }));
    assert_eq!(
        seen,
        [(7, "/etc/disk.img", 4096, false, None), (0, "/srv/iso", 512, true, Some("cd"))]
    );
    let allowed = vec![InitiatorId::new(0, Guid(0x0002_c903_0000_1234))];
    assert_eq!([&luns[0].acl, &luns[1].acl], [&Acl { anyone: false, allowed }, &Acl::default()]);
}

#[test]
fn a_file_reads_alike_however_it_was_typed_or_saved() {
    let windows = FILE.replace('\n', "\r\n");
    let marked = format!("\u{feff}{windows}");
    for bytes in [
        windows.as_bytes(),
        marked.as_bytes(),
        &Vec::from_iter(marked.encode_utf16().flat_map(u16::to_le_bytes)),
        &Vec::from_iter(marked.encode_utf16().flat_map(u16::to_be_bytes)),
        &Vec::from_iter(windows.chars().map(|latin_1| latin_1 as u8)),
        FILE.replace("4096", "'4 KiB'").as_bytes(),
        FILE.replace(r#"["0x00000000000000000002c90300001234"]"#, "'fe80::2:c903:0:1234'")
            .as_bytes(),
    ] {
        assert_eq!(config(bytes).unwrap(), config(FILE.as_bytes()).unwrap());
    }
}

#[test]
fn an_error_names_the_line_and_the_cure() {
    for (good, bad, line, cure) in [
        ("read_only", "readonly", 12, "write read_only"),
        ("block_size", "Block-Size", 7, "write block_size"),
        ("devices", "device", 1, "write devices"),
        ("serial", "colour", 13, "the keys are number, path"),
        ("serial", "max_channels", 13, "above the first [[lun]]"),
        ("  # café", "\nallow = 'any'", 2, "under each [[lun]]"),
        ("\"sim:lab/server\"", "", 1, "devices = ["),
        ("sim:lab/server", "sim:a/b/c", 1, "not a valid name"),
        ("number = 7", "number = 256", 4, "from 0 to 255"),
        ("number = 7", "number = '7'", 4, "with no quotes"),
        ("number = 7", "number =\u{a0}7", 4, r"number =\xc2\xa07"),
        ("disk.img", r"C:\disk", 5, r"C:\disk"),
        ("number = 0\n", "", 9, "add number = 0"),
        ("path = \"disk.img\"\n", "", 3, "add path"),
        ("\"disk.img\"", "disk.img", 5, "path = disk.img"),
        ("\"disk.img\"", "\"\"", 5, "empty"),
        ("\"0x00000000000000000002c90300001234\"", "\n'all'", 7, "or write \"any\""),
        ("\"0x00000000000000000002c90300001234\"", "0x0002c90300001234", 6, "in quotes"),
        ("4096", "1000", 7, "power of two"),
        ("true", "\"yes\"", 12, "true or false"),
        ("serial = \"cd\"", "read_only = false", 13, "duplicate key"),
    ] {
        let error = config(FILE.replacen(good, bad, 1).as_bytes()).unwrap_err().to_string();
        assert!(
            error.starts_with(&format!("/etc/t.toml:{line}: ")) && error.contains(cure),
            "{bad}: {error}"
        );
    }
    for (bytes, cure) in [
        (&b"devices = 'sim:a/b'\n[lun]\nnumber = 0"[..], ":2: begin each LUN with [[lun]]"),
        (b"devices = 'sim:a/b'\n[[lun]]\nnumber = 0\npath = 'caf\xe9'", ":4: this is not UTF-8"),
        (b"", ":1: no device"),
    ] {
        let error = config(bytes).unwrap_err().to_string();
        assert!(error.contains(cure), "{error}");
    }
}

#[test]
fn fuzzed_files_are_read_or_refused_with_a_line() {
    fn target(input: &[u8]) {
        match config(input) {
            Ok(_) => reached("read"),
            Err(error) => assert!(error.to_string().starts_with("/etc/t.toml:")),
        }
    }
    run(target, &[FILE.as_bytes()], 3000, &["read"]);
}
