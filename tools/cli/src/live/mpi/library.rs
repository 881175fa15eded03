//! Finding the user's MPI, and building the shim with it. MPIs differ in their binary interface, so each needs its own.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

use serde::{Deserialize, Serialize};

use crate::failure::Failure;

const SOURCES: [(&str, &str); 12] = [
    ("shim.c", include_str!("shim.c")),
    ("arguments.h", include_str!("arguments.h")),
    ("attach.h", include_str!("attach.h")),
    ("collective.h", include_str!("collective.h")),
    ("communicator.h", include_str!("communicator.h")),
    ("group.h", include_str!("group.h")),
    ("interpose.h", include_str!("interpose.h")),
    ("job.h", include_str!("job.h")),
    ("operands.h", include_str!("operands.h")),
    ("record.c", include_str!("record.c")),
    ("record.h", include_str!("record.h")),
    ("route.h", include_str!("route.h")),
];

const INSTALL: &str = "on Debian or Ubuntu, install `openmpi-bin libopenmpi-dev gcc` or `mpich libmpich-dev gcc`";

/// A launcher, and the compiler that goes with it.
pub struct Mpi {
    pub mpirun: PathBuf,
    mpicc: PathBuf,
}

/// The built shim.
#[derive(Serialize, Deserialize)]
pub struct Library {
    bytes: Vec<u8>,
    cached: Option<PathBuf>,
}

impl Library {
    /// Puts it at a path. That is a link to the cache if this machine has it, since a temporary folder may forbid running code.
    pub fn save(&self, path: &Path) -> io::Result<()> {
        match self.cached.as_ref().filter(|cached| fs::read(cached).is_ok_and(|bytes| bytes == self.bytes)) {
            Some(cached) => symlink(cached, path),
            None => fs::write(path, &self.bytes),
        }
    }
}

impl Mpi {
    pub fn find(mpirun: &Path, mpicc: Option<&Path>) -> Result<Self, Failure> {
        let missing = |program: &Path| Failure::usage(format_args!("cannot find {}; {INSTALL}", program.display()));
        let mpirun = which(mpirun).ok_or_else(|| missing(mpirun))?;
        let mpicc = match mpicc {
            Some(mpicc) => which(mpicc).ok_or_else(|| missing(mpicc))?,
            None => compiler_for(&mpirun).ok_or_else(|| {
                let mpirun = mpirun.display();
                Failure::usage(format_args!("cannot find the mpicc of {mpirun}; name it with --mpicc or, {INSTALL}"))
            })?,
        };
        Ok(Self { mpirun, mpicc })
    }

    /// The shim for this MPI, from the user's cache or else built now. One that `records` sees messages too.
    pub fn library(&self, records: bool) -> Result<Library, Failure> {
        let main = if records { "record.c" } else { "shim.c" };
        let cache = cache_folder();
        let cached = cache.as_ref().map(|cache| cache.join(format!("mpi-{:016x}.so", self.fingerprint(main))));
        if let Some(bytes) = cached.as_ref().and_then(|path| fs::read(path).ok()) {
            return Ok(Library { bytes, cached });
        }
        let folder = cache.and_then(|cache| tempfile::tempdir_in(cache).ok()).map_or_else(tempfile::tempdir, Ok);
        let folder = folder.map_err(|cause| Failure::run(format_args!("cannot make a folder to build in: {cause}")))?;
        let built = self.build(main, folder.path())?;
        let bytes = fs::read(&built).map_err(Failure::run)?;
        // The rename keeps a run that starts meanwhile from loading half a file.
        Ok(Library { bytes, cached: cached.filter(|cached| fs::rename(&built, cached).is_ok()) })
    }

    /// Changes with the sources, and when either program is replaced.
    fn fingerprint(&self, main: &str) -> u64 {
        let mut hasher = DefaultHasher::new();
        (SOURCES, main).hash(&mut hasher);
        for program in [&self.mpirun, &self.mpicc] {
            let changed = fs::metadata(program).and_then(|metadata| metadata.modified());
            (program, fs::canonicalize(program).ok(), changed.ok()).hash(&mut hasher);
        }
        hasher.finish()
    }

    fn build(&self, main: &str, folder: &Path) -> Result<PathBuf, Failure> {
        for (name, text) in SOURCES {
            fs::write(folder.join(name), text)
                .map_err(|cause| Failure::run(format_args!("cannot write {name}: {cause}")))?;
        }
        let mut command = Command::new(&self.mpicc);
        command.args(["-O2", "-shared", "-fPIC", "-pthread", main, "-ldl", "-o", "shim.so"]).current_dir(folder);
        // The shim is loaded before the program, whose own search path is therefore no help in finding libmpi.
        let shown = Command::new(&self.mpicc).arg("-show").output().map(|output| output.stdout).unwrap_or_default();
        for libraries in String::from_utf8_lossy(&shown).split_whitespace().filter_map(|word| word.strip_prefix("-L")) {
            command.args(["-Xlinker", "-rpath", "-Xlinker", libraries]);
        }
        let said = match command.output() {
            Ok(output) if output.status.success() => return Ok(folder.join("shim.so")),
            Ok(output) => String::from_utf8_lossy(&output.stderr).into_owned(),
            Err(cause) => cause.to_string(),
        };
        let (mpicc, said) = (self.mpicc.display(), said.lines().take(10).collect::<Vec<_>>().join("\n"));
        Err(Failure::usage(format_args!("{mpicc} cannot build the MPI shim; {INSTALL}. It said:\n{said}")))
    }
}

/// An absolute path, with links left as they are: Open MPI's programs go by the name that they are called by.
pub fn which(program: &Path) -> Option<PathBuf> {
    let folders: Vec<PathBuf> = if program.components().count() > 1 {
        vec![PathBuf::new()]
    } else {
        env::split_paths(&env::var_os("PATH")?).collect()
    };
    let found = folders.into_iter().map(|folder| folder.join(program)).find(|path| is_executable(path))?;
    std::path::absolute(found).ok()
}

/// Debian installs several MPIs side by side, and its plain `mpirun` and `mpicc` need not belong to the same one.
fn compiler_for(mpirun: &Path) -> Option<PathBuf> {
    let real = fs::canonicalize(mpirun).ok()?;
    let is_mpich = real.file_name().is_some_and(|name| name == "mpiexec.hydra");
    let is_open_mpi = |mpicc: &PathBuf| fs::canonicalize(mpicc).is_ok_and(|real| real.ends_with("opal_wrapper"));
    let own_name = if is_mpich { "mpicc.mpich" } else { "mpicc.openmpi" };
    let candidates = [real.with_file_name(own_name), real.with_file_name("mpicc"), mpirun.with_file_name("mpicc")];
    candidates.into_iter().find(|mpicc| is_executable(mpicc) && !(is_mpich && is_open_mpi(mpicc)))
}

fn is_executable(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|metadata| metadata.is_file() && metadata.permissions().mode() & 0o111 != 0)
}

fn cache_folder() -> Option<PathBuf> {
    let named = |variable| env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    let folder = named("XDG_CACHE_HOME").or_else(|| Some(named("HOME")?.join(".cache")))?.join("genz");
    fs::create_dir_all(&folder).ok().map(|()| folder)
}
