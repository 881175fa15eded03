//! Where named fabrics are found: a folder each, which only their owner can enter.
//!
//! A folder holds the control socket, the endpoints' attach sockets, a log, and a lock that the supervisor holds for
//! as long as it lives. So a folder whose lock is free is only what a killed supervisor left.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use genz_scenario::{Error, Result};
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use nix::unistd::{Pid, geteuid};

/// Overrides the folder that holds every fabric's.
pub const RUNTIME_VARIABLE: &str = "GENZ_RUNTIME_DIR";

const MAX_NAME_BYTES: usize = 32;
/// A Unix socket's path must fit in `sun_path`.
const MAX_SOCKET_BYTES: usize = 107;

/// The folder of one named fabric, which may or may not be up.
#[derive(Clone, Debug)]
pub struct RuntimeDir {
    name: String,
    root: PathBuf,
}

/// A supervisor's hold on a [`RuntimeDir`]. Dropping it removes the folder.
#[derive(Debug)]
pub struct NameLock {
    pub(super) dir: RuntimeDir,
    _lock: File,
}

impl RuntimeDir {
    /// The folder of the fabric with this name.
    pub fn named(name: &str) -> Result<Self> {
        let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        if name.is_empty() || name.len() > MAX_NAME_BYTES || name.starts_with(['.', '-']) || !name.bytes().all(plain) {
            return Err(Error::input(format_args!(
                "{name:?} cannot name a fabric: use up to {MAX_NAME_BYTES} letters, digits, `-`, `_` and `.`, \
                 with a letter or a digit first"
            )));
        }
        let dir = Self { name: name.to_owned(), root: root()? };
        if dir.control_socket().as_os_str().len() > MAX_SOCKET_BYTES {
            let root = dir.root.display();
            return Err(Error::input(format_args!(
                "{root} is too long to hold sockets: set {RUNTIME_VARIABLE} to a shorter path"
            )));
        }
        Ok(dir)
    }

    /// Every fabric of this user that is up or has left its folder, by name.
    pub fn all() -> Result<Vec<Self>> {
        let root = root()?;
        let entries = fs::read_dir(&root).map_err(|error| unusable(&root, error))?;
        let mut dirs: Vec<_> =
            entries.flatten().filter_map(|entry| Self::named(entry.file_name().to_str()?).ok()).collect();
        dirs.retain(Self::exists);
        dirs.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(dirs)
    }

    /// The fabric's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The folder that holds every fabric's.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Its folder.
    pub fn folder(&self) -> PathBuf {
        self.root.join(&self.name)
    }

    /// Where its processes write their errors, when it runs in the background.
    pub fn log(&self) -> PathBuf {
        self.folder().join("log")
    }

    pub(super) fn control_socket(&self) -> PathBuf {
        self.folder().join("control")
    }

    /// Whether it is up, or has left its folder. No folder without our lock file is ever touched.
    pub(super) fn exists(&self) -> bool {
        self.lock_path().is_file()
    }

    /// The supervisor's process, if it lives. It is 0 when seen from inside the fabric.
    pub(super) fn supervisor(&self) -> Option<Pid> {
        let mut lock = whole_file();
        fcntl(File::open(self.lock_path()).ok()?, FcntlArg::F_GETLK(&mut lock)).ok()?;
        (i32::from(lock.l_type) != libc::F_UNLCK).then(|| Pid::from_raw(lock.l_pid))
    }

    /// Takes the name for this process, and clears away what an earlier holder left.
    pub fn lock(&self) -> Result<NameLock> {
        let folder = self.folder();
        let failed = |error| unusable(&folder, error);
        private_folder(&folder).map_err(failed)?;
        // The lock is looked for again, since another supervisor may have made it meanwhile.
        if !self.exists() && fs::read_dir(&folder).map_err(failed)?.next().is_some() && !self.exists() {
            return Err(Error::input(format_args!(
                "{} holds files that are not a fabric's: use another --name",
                folder.display()
            )));
        }
        let lock = File::options().append(true).create(true).open(self.lock_path()).map_err(failed)?;
        // Unlike `flock`, this kind of lock is not shared with forked children, and can be asked who holds it.
        let locked = fcntl(&lock, FcntlArg::F_SETLK(&whole_file())).is_ok();
        if !locked || lock.metadata().map_err(failed)?.nlink() == 0 {
            let name = &self.name;
            return Err(Error::input(format_args!(
                "the fabric {name} is already up: end it with `genz down --name {name}`, or give another --name"
            )));
        }
        self.sweep().map_err(failed)?;
        Ok(NameLock { dir: self.clone(), _lock: lock })
    }

    fn lock_path(&self) -> PathBuf {
        self.folder().join("genz.lock")
    }

    /// Removes everything but the lock.
    fn sweep(&self) -> io::Result<()> {
        let mut left =
            fs::read_dir(self.folder())?.flatten().map(|entry| entry.path()).filter(|path| *path != self.lock_path());
        left.try_for_each(fs::remove_file)
    }
}

impl Drop for NameLock {
    fn drop(&mut self) {
        // What cannot be removed now is tried again by the next supervisor.
        let _ = (self.dir.sweep())
            .and_then(|()| fs::remove_file(self.dir.lock_path()))
            .and_then(|()| fs::remove_dir(self.dir.folder()));
    }
}

fn whole_file() -> libc::flock {
    libc::flock { l_type: libc::F_WRLCK as _, l_whence: libc::SEEK_SET as _, l_start: 0, l_len: 0, l_pid: 0 }
}

fn root() -> Result<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    // After `su` or `sudo -E`, the session's folder may be another user's.
    let is_ours = |folder: &PathBuf| folder.metadata().is_ok_and(|found| found.uid() == geteuid().as_raw());
    let root = (variable(RUNTIME_VARIABLE))
        .or_else(|| Some(variable("XDG_RUNTIME_DIR").filter(is_ours)?.join("genz")))
        .unwrap_or_else(|| format!("/tmp/genz-{}", geteuid()).into());
    private_folder(&root).and_then(|()| std::path::absolute(&root)).map_err(|error| unusable(&root, error))
}

/// Makes a folder that only this user can enter, or checks that nobody else can change the one that is there.
fn private_folder(path: &Path) -> io::Result<()> {
    match DirBuilder::new().mode(0o700).create(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
        made => return made,
    }
    let found = fs::symlink_metadata(path)?;
    if !found.is_dir() || found.uid() != geteuid().as_raw() || found.mode() & 0o022 != 0 {
        return Err(io::Error::other("it must be a folder of yours that nobody else can write to"));
    }
    Ok(())
}

fn unusable(path: &Path, error: io::Error) -> Error {
    Error::input(format_args!(
        "cannot keep fabrics in {}: {error}. {RUNTIME_VARIABLE} chooses another place",
        path.display()
    ))
}
