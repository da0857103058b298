//! The command line as a whole: wrong usage, help, completions and manual pages.

use std::collections::BTreeSet;
use std::process::Stdio;

use crate::rig::{Job, Rig};

const TARGET: &str = "--target id_ext=1,ioc_guid=1,dgid=fe800000000000000002c90300001235,\
                      pkey=ffff,service_id=1";

/// No fabric is running, so a command that got as far as its device would exit 1.
#[test]
fn wrong_usage_exits_2_before_anything_is_opened() {
    let rig = Rig::new();
    for (line, complaint) in [
        ("", "Usage"),
        ("fabric a/b", "not a valid name"),
        ("fabric x --loss 2", "from 0 to 1"),
        ("fabric x --corrupt nan", "from 0 to 1"),
        ("fabric x --link infiniband --uplink tap0", "only an Ethernet fabric"),
        ("fabric x --link ethernet --pkey 8001", "needs InfiniBand"),
        ("fabric x --pkey 8000", "no partition"),
        ("link --fabric ../x a down", "not a valid name"),
        ("link --fabric x a,b down", "not a valid name"),
        ("dump --fabric .x", "not a valid name"),
        ("info --device sim:a/b/c", "not a valid name"),
        ("up --device sim:../a", "not a valid name"),
        ("up --device sim:lab", "call it sim:lab/NODE"),
        ("serve-hca --device 03:00.0 --socket hca", "only a software adapter"),
        ("serve-hca D --socket hca --capability speed=1", "no capability of that name"),
        ("serve-hca D --socket hca --capability atomic=2", "too large"),
        ("selftest D --capture out", "--capture sees nothing"),
        ("dump --fabric x --capture out", "--capture sees nothing"),
        ("srp perf D T --depth 0", "from 1 to 1024"),
        ("srp perf D T --depth 1025", "from 1 to 1024"),
        ("srp info D T --channels 65", "from 1 to 64"),
        ("srp info D T --command-timeout 0", "more than 0"),
        ("srp info D D T T T", "cannot be paired"),
        ("srp target D --lun x --allow-any --block-size 1000", "power of two"),
        ("srp target --config x --lun x", "cannot be used with"),
        ("srp target --config x --allow-any", "cannot be used with"),
        ("srp target --config x D", "leave out --device"),
        ("srp target D --lun x", "--allow"),
        ("srp status --control x --json --prometheus", "not both"),
        ("perf send-lat D --peer fe80::1 --size 0", "a message has 1 to"),
        ("ipoib D --addr dchp --ifname ib0", "nor `dhcp`"),
        ("ipoib D --addr 192.0.2.1/24 --ifname a/b", "1 to 15 characters"),
        ("ipoib D --addr 192.0.2.1/24 --ifname ib0 --pkey 0", "no partition"),
        ("completions csh", "bash"),
    ] {
        let line = line.replace(" D", " --device sim:x/a").replace(" T", &format!(" {TARGET}"));
        rig.fails(&line, 2, complaint);
    }
    assert!(!rig.path("out").exists() && !rig.path("hca").exists());
}

/// The help of a command and of all below it, each after its words.
fn helps(rig: &Rig, words: &str) -> Vec<(String, String)> {
    let help = rig.run(&format!("{words} --help"));
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let names = listed.map_while(|line| line.split_whitespace().next()).filter(|it| *it != "help");
    let mut all = Vec::from_iter(names.flat_map(|name| helps(rig, &format!("{words} {name}"))));
    all.push((words.into(), help));
    all
}

#[test]
fn each_command_has_a_manual_page_with_the_options_of_its_help() {
    let rig = Rig::new();
    let (written, helps) = (rig.json("manpages man/man1"), helps(&rig, ""));
    assert!(helps.len() > 40, "{}", helps.len());
    assert_eq!(written["pages"].as_array().unwrap().len(), helps.len());
    let options = |text: &str| {
        let words = text.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '-');
        BTreeSet::from_iter(words.filter(|word| word.starts_with("--")).map(str::to_owned))
    };
    for (words, help) in helps {
        let path = rig.path(format!("man/man1/ferrib{}.1", words.replace(' ', "-")));
        let page = std::fs::read_to_string(path).unwrap().replace(r"\-", "-");
        assert_eq!(options(&page.replace(r"\fB", "")), options(&help), "ferrib{words}");
        assert!(page.contains(&format!(r"\fBferrib{words}\fR ")), "{page}");
    }
    rig.fails("manpages man/man1/ferrib.1", 1, "cannot write man/man1/ferrib.1: ");
}

#[test]
fn each_shell_can_complete_every_command_in_the_help() {
    let rig = Rig::new();
    let helps = helps(&rig, "");
    let mut words = Vec::from_iter(helps.iter().flat_map(|(words, _)| words.split_whitespace()));
    assert!(words.len() > 30, "{words:?}");
    words.push("reconnect-timeout");
    for shell in ["bash", "zsh", "fish"] {
        let script = rig.run(&format!("completions {shell}"));
        assert_eq!(words.iter().find(|word| !script.contains(**word)), None, "{shell}");
    }

    let mut command = rig.command("completions bash");
    command.stdout(Stdio::from(std::io::pipe().unwrap().1));
    Job::start(command).exits(0);
}
