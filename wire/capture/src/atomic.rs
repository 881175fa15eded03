//! An output file that appears whole or not at all.

use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};

/// A buffered file that is written beside its target, and takes the target's place on [`AtomicFile::commit`].
///
/// Dropped uncommitted, it leaves the target as it was. Devices and pipes are written in place. A symbolic link is
/// followed, and a file that is replaced keeps its permissions.
#[derive(Debug)]
pub struct AtomicFile {
    file: BufWriter<File>,
    /// The temporary file and its target, unless it is written in place.
    rename: Option<(PathBuf, PathBuf)>,
}

impl AtomicFile {
    /// Starts a file at `path`. It fails now, and not after the work, if the path cannot be written.
    pub fn create(path: impl AsRef<Path>) -> io::Result<Self> {
        let path = path.as_ref();
        let old = fs::metadata(path).ok();
        // /dev/stdout can lead to a regular file, which the shell holds open.
        let is_descriptor = ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"].iter().any(|at| path.starts_with(at));
        if is_descriptor || old.as_ref().is_some_and(|old| !old.is_file()) {
            return Ok(Self::new(File::options().append(true).open(path)?, None));
        }
        if old.is_some() {
            // A rename needs no permission on the file itself, and would replace a read-only one.
            File::options().write(true).open(path)?;
        }
        let target = follow_links(path)?;
        let (file, temporary) = create_beside(&target)?;
        let new = Self::new(file, Some((temporary, target)));
        if let Some(old) = old {
            new.file.get_ref().set_permissions(old.permissions())?;
        }
        Ok(new)
    }

    /// Writes a whole file in one step.
    pub fn write(path: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> io::Result<()> {
        let mut file = Self::create(path)?;
        file.write_all(contents.as_ref())?;
        file.commit()
    }

    /// Flushes it and puts it in the target's place.
    pub fn commit(mut self) -> io::Result<()> {
        self.file.flush()?;
        if let Some((temporary, target)) = &self.rename {
            fs::rename(temporary, target)?;
        }
        self.rename = None;
        Ok(())
    }

    fn new(file: File, rename: Option<(PathBuf, PathBuf)>) -> Self {
        Self { file: BufWriter::with_capacity(1 << 16, file), rename }
    }
}

impl Write for AtomicFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

impl Drop for AtomicFile {
    fn drop(&mut self) {
        if let Some((temporary, _)) = &self.rename {
            // The error that led here matters more than a failure to tidy up.
            let _ = fs::remove_file(temporary);
        }
    }
}

/// Where `path` leads, whether or not anything is there yet.
fn follow_links(path: &Path) -> io::Result<PathBuf> {
    const MOST_LINKS: usize = 40;
    let mut path = std::path::absolute(path)?;
    for _ in 0..MOST_LINKS {
        match fs::read_link(&path) {
            Ok(next) => path = path.with_file_name(next),
            Err(_) => return Ok(path),
        }
    }
    Err(io::Error::other("too many levels of symbolic links"))
}

fn create_beside(target: &Path) -> io::Result<(File, PathBuf)> {
    static SERIAL: AtomicU32 = AtomicU32::new(0);
    if target.as_os_str().as_encoded_bytes().ends_with(b"/") {
        return Err(ErrorKind::IsADirectory.into());
    }
    loop {
        let name = format!(".genz-{}-{}.part", std::process::id(), SERIAL.fetch_add(1, Ordering::Relaxed));
        let temporary = target.with_file_name(name);
        match File::create_new(&temporary) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            made => return Ok((made?, temporary)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_old_file_stays_until_the_commit() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("out");
        fs::write(&path, "old").unwrap();
        let mut file = AtomicFile::create(&path).unwrap();
        file.write_all(b"half").unwrap();
        drop(file);
        assert_eq!(fs::read(&path).unwrap(), b"old");
        AtomicFile::write(&path, "new").unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"new");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }

    #[test]
    fn links_are_followed_and_folders_refused() {
        let folder = tempfile::tempdir().unwrap();
        let link = folder.path().join("link");
        std::os::unix::fs::symlink("real", &link).unwrap();
        AtomicFile::write(&link, "new").unwrap();
        assert_eq!(fs::read(folder.path().join("real")).unwrap(), b"new");
        assert!(link.is_symlink());
        assert!(AtomicFile::create(folder.path()).is_err());
        assert!(AtomicFile::create(folder.path().join("missing/out")).is_err());
    }
}
