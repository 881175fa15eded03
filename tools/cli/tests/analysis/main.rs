//! `genz explain`, the pictures, and `genz campaign`, as a user runs them.

mod campaign;
#[path = "../common/mod.rs"]
mod common;
mod explain;
mod pictures;

use std::fs;

use common::{expect, genz_in};
use tempfile::TempDir;

/// Runs `genz` in `folder`, and gives its standard output and standard error.
#[track_caller]
fn run(folder: &TempDir, line: &str, status: i32) -> (String, String) {
    expect(&mut genz_in(folder, line), status)
}

/// Simulates on `tree:3x4` into `run.pcapng`.
#[track_caller]
fn captured(line: &str, status: i32) -> TempDir {
    let folder = TempDir::new().unwrap();
    run(&folder, &format!("sim {line} --topology tree:3x4 --capture run.pcapng"), status);
    folder
}

fn read(folder: &TempDir, file: &str) -> String {
    fs::read_to_string(folder.path().join(file)).unwrap()
}
