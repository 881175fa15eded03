//! What this machine allows.

use std::io::Write;

/// Whether namespaces can be made. If not, this has said that the test is skipped, or failed it where `CI` is set.
pub fn has_namespaces() -> bool {
    let Err(why) = genz_linux::probe(genz_linux::LinkKind::Veth) else { return true };
    assert!(std::env::var_os("CI").is_none(), "a test may not be skipped in CI: {why}");
    // The test harness hides what `eprintln!` prints in a test that passes.
    let _ = writeln!(std::io::stderr(), "skipped the part on namespaces: {why}");
    false
}
