//! Coverage files: how many runs have reached each path.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::Path;

use genz_capture::AtomicFile;
use genz_lab::{Error, Result};
use serde::{Deserialize, Serialize};

use super::traffic::PacketPath;

const VERSION: u32 = 1;

/// How many runs have reached each path. As JSON it is a coverage file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Coverage {
    version: u32,
    /// The runs that it counts.
    pub runs: u64,
    /// By the path's name.
    pub paths: BTreeMap<String, u64>,
}

impl Default for Coverage {
    fn default() -> Self {
        Self::new(0, BTreeMap::new())
    }
}

impl Coverage {
    /// That of one run, which reached these paths.
    pub fn of_run(paths: BTreeSet<String>) -> Self {
        Self::new(1, paths.into_iter().map(|path| (path, 1)).collect())
    }

    /// Every path that packets can show, in the order of their topics. A name's first word is its topic.
    pub fn goals() -> impl Iterator<Item = String> {
        PacketPath::all().into_iter().map(|path| path.to_string())
    }

    /// Adds the runs of another.
    pub fn merge(&mut self, other: &Self) {
        self.runs = self.runs.saturating_add(other.runs);
        for (path, &runs) in &other.paths {
            let count = self.paths.entry(path.clone()).or_default();
            *count = count.saturating_add(runs);
        }
    }

    /// Reads a coverage file. An empty one has no runs.
    pub fn load(path: &Path) -> Result<Self> {
        let (text, shown) = (genz_scenario::read_text(path)?, path.display());
        match serde_json::from_str::<Self>(&text) {
            _ if text.is_empty() => Ok(Self::default()),
            Ok(coverage) if coverage.version == VERSION => Ok(coverage),
            Ok(Self { version, .. }) => Err(Error::input(format_args!(
                "{shown} is of version {version}, and this program reads version {VERSION}"
            ))),
            Err(error) => Err(Error::input(format_args!("{shown} is not a coverage file: {error}"))),
        }
    }

    /// Adds it to a coverage file, which need not exist. Several processes may do so at once.
    pub fn add_to(&self, path: &Path) -> Result<()> {
        let unwritable = |error| Error::input(format_args!("cannot write {}: {error}", path.display()));
        // The file is replaced whole, so the lock is on its folder. Some network file systems have no such locks.
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let folder = File::open(folder).map_err(unwritable)?;
        let _ = folder.lock();
        let mut total = if path.is_file() { Self::load(path)? } else { Self::default() };
        total.merge(self);
        AtomicFile::write(path, format!("{:#}\n", serde_json::json!(total))).map_err(unwritable)
    }

    pub(super) fn new(runs: u64, paths: BTreeMap<String, u64>) -> Self {
        Self { version: VERSION, runs, paths }
    }
}
