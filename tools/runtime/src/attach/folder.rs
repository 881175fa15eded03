//! The private folder of a fabric that exists for one job.
//!
//! Its owner holds a lock in it for life. So a folder whose lock is free is only what a killed job left.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use tempfile::{NamedTempFile, TempDir};

const PREFIX: &str = "genz-";
const LOCK: &str = "job.lock";

/// Dropping it removes the folder.
pub struct JobFolder {
    folder: TempDir,
    _lock: File,
}

impl JobFolder {
    /// Makes one, and removes those that this user's killed jobs have left.
    pub fn create() -> genz_scenario::Result<Self> {
        Self::make()
            .map_err(|cause| genz_scenario::Error::run(format_args!("cannot make a folder for sockets: {cause}")))
    }

    fn make() -> io::Result<Self> {
        // A socket's path holds 107 bytes, and LD_PRELOAD no path with a space or a colon.
        let is_plain = |text: &str| text.starts_with('/') && text.len() <= 64 && !text.contains([' ', ':']);
        let parent = Some(std::env::temp_dir()).filter(|path| path.to_str().is_some_and(is_plain));
        let parent = parent.unwrap_or("/tmp".into());
        for (abandoned, _lock) in fs::read_dir(&parent).into_iter().flatten().flatten().filter_map(abandoned) {
            // What cannot be removed now is tried again by the next job.
            let _ = fs::remove_dir_all(abandoned);
        }
        let folder =
            tempfile::Builder::new().prefix(PREFIX).permissions(Permissions::from_mode(0o700)).tempdir_in(parent)?;
        // It gets its name only once it is locked, so that no other job takes the folder for abandoned.
        let lock = NamedTempFile::new_in(&folder)?;
        lock.as_file().lock()?;
        Ok(Self { _lock: lock.persist(folder.path().join(LOCK))?, folder })
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }
}

fn abandoned(entry: fs::DirEntry) -> Option<(PathBuf, File)> {
    // An entry's metadata is its own, and not that of a link's target.
    let found = entry.file_name().to_str()?.starts_with(PREFIX).then(|| entry.metadata().ok())??;
    let is_ours = found.is_dir() && found.uid() == nix::unistd::geteuid().as_raw() && found.mode() & 0o077 == 0;
    let lock = is_ours.then(|| File::open(entry.path().join(LOCK)).ok())??;
    lock.try_lock().ok().map(|()| (entry.path(), lock))
}
