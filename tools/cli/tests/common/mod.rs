//! What the command-line tests share.
#![allow(dead_code, reason = "each test binary uses its own part of this module")]

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

/// The `genz` under test.
pub fn genz() -> Command {
    Command::new(env!("CARGO_BIN_EXE_genz"))
}

/// `genz` on the words of `line`, in `folder`.
pub fn genz_in(folder: impl AsRef<Path>, line: &str) -> Command {
    let mut command = genz();
    command.current_dir(folder).args(line.split_whitespace());
    command
}

/// Writes a file that may be run.
pub fn write_script(path: &Path, text: &str) {
    std::fs::write(path, text).unwrap();
    std::fs::set_permissions(path, std::fs::Permissions::from_mode(0o755)).unwrap();
}

/// The root of the checkout.
pub fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// Says that the calling test is skipped; the caller then returns. Where `CI` is set, a skip is a failure.
#[track_caller]
pub fn skip(why: &str) {
    assert!(std::env::var_os("CI").is_none(), "a test may not be skipped in CI: {why}");
    let thread = std::thread::current();
    // The test harness hides what `eprintln!` prints in a test that passes.
    let _ = writeln!(std::io::stderr(), "skipped {}: {why}", thread.name().unwrap_or("a test"));
}

/// Whether `program` is on the `PATH`. If not, this has already called [`skip`].
#[track_caller]
pub fn have(program: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let found = std::env::split_paths(&path).any(|folder| folder.join(program).is_file());
    if !found {
        skip(&format!("{program} is not installed"));
    }
    found
}

/// Whether this user may make TAP interfaces in namespaces. If not, this has already called [`skip`].
#[track_caller]
pub fn taps() -> bool {
    let opened = std::fs::File::options().write(true).open("/dev/net/tun");
    opened.inspect_err(|why| skip(&format!("/dev/net/tun: {why}"))).is_ok() && namespaces()
}

/// Whether tcpdump can capture inside a node. If not, this has already called [`skip`].
#[track_caller]
pub fn tcpdump_captures() -> bool {
    let is_root = nix::unistd::geteuid().is_root();
    if !is_root {
        skip("tcpdump sets its groups, which only root may do inside a node");
    }
    is_root && have("tcpdump")
}

/// Whether this machine lets `genz run` make namespaces. If not, this has already called [`skip`].
#[track_caller]
pub fn namespaces() -> bool {
    static REFUSAL: OnceLock<Option<String>> = OnceLock::new();
    let refusal = REFUSAL.get_or_init(|| {
        let output = genz().args(["run", "barrier", "--topology", "star:1"]).output().expect("genz starts");
        // Only a host's refusal gives status 2 here. Any other failure is for the tests to show.
        (output.status.code() == Some(2)).then(|| String::from_utf8_lossy(&output.stderr).trim().to_owned())
    });
    if let Some(why) = refusal {
        skip(why);
    }
    refusal.is_none()
}

/// Runs `command`, checks its exit status, and gives its standard output and standard error.
#[track_caller]
pub fn expect(command: &mut Command, status: i32) -> (String, String) {
    let output = command.output().expect("the command starts");
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert_eq!(output.status.code(), Some(status), "{command:?}\n{out}\n{err}");
    (out, err)
}

/// Runs `genz` on the words of `line` with `--json`, checks its exit status, and gives the report.
#[track_caller]
pub fn report(line: &str, status: i32) -> serde_json::Value {
    let (out, _) = expect(genz().args(line.split_whitespace()).arg("--json"), status);
    serde_json::from_str(&out).expect("the output is JSON")
}
