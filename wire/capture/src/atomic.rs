//! An output file that appears whole or not at all.

use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::{Path, PathBuf};

use tempfile::TempPath;

/// A buffered file that is written beside its target, and takes the target's place on [`AtomicFile::commit`].
///
/// Dropped uncommitted, it leaves the target as it was. Devices and pipes are written in place. A symbolic link is
/// followed, and a file that is replaced keeps its permissions.
#[derive(Debug)]
pub struct AtomicFile {
    file: BufWriter<File>,
    /// The temporary file and its target, unless it is written in place.
    rename: Option<(TempPath, PathBuf)>,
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
        let is_folder = target.as_os_str().as_encoded_bytes().ends_with(b"/");
        let folder = target.parent().filter(|_| !is_folder).ok_or(ErrorKind::IsADirectory)?;
        // Opened as any new file is, since `tempfile` would let only its owner read it.
        let made = tempfile::Builder::new().prefix(".genz-").suffix(".part").make_in(folder, |at| File::create_new(at));
        let (file, temporary) = made?.into_parts();
        if let Some(old) = old {
            file.set_permissions(old.permissions())?;
        }
        Ok(Self::new(file, Some((temporary, target))))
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
        self.rename.map_or(Ok(()), |(temporary, target)| Ok(temporary.persist(target)?))
    }

    fn new(file: File, rename: Option<(TempPath, PathBuf)>) -> Self {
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
    fn a_new_file_has_the_usual_permissions_and_an_old_one_keeps_its_own() {
        use std::os::unix::fs::PermissionsExt;
        let folder = tempfile::tempdir().unwrap();
        let [usual, path] = ["usual", "out"].map(|name| folder.path().join(name));
        let mode = |path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
        fs::write(&usual, "").and_then(|()| AtomicFile::write(&path, "new")).unwrap();
        assert_eq!(mode(&path), mode(&usual));
        fs::set_permissions(&path, fs::Permissions::from_mode(0o767)).unwrap();
        AtomicFile::write(&path, "newer").unwrap();
        assert_eq!(mode(&path), 0o767);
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
