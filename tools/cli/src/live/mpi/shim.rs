//! The shim and its settings, and how a command is made to load them.

use std::ffi::OsString;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, io};

use genz_lab::{Algorithm, Kind, Span};
use genz_schedule::algorithms;
use serde::{Deserialize, Serialize};

use super::library::Library;

/// What each rank is started with.
#[derive(Serialize, Deserialize)]
pub struct Shim {
    library: Library,
    /// The algorithm of each kind of collective, as a character counted from '0'.
    algorithms: String,
    timeout: Span,
}

impl Shim {
    /// The collectives that `wanted` does not offer go to the accelerators.
    pub fn new(library: Library, wanted: Algorithm, timeout: Span) -> Self {
        let offers = |kind: &Kind| algorithms::offers(wanted, *kind);
        let algorithm = |code| Kind::from_code(code).filter(offers).map_or(Algorithm::Accelerator, |_| wanted);
        let algorithms = (0..=Kind::AllToAll.code()).map(|code| char::from(b'0' + algorithm(code).code())).collect();
        Self { library, algorithms, timeout }
    }

    /// Puts the library and these ranks' sockets in a private folder, and has the command use them. Gives the library's path.
    pub fn install<'a>(
        &self,
        folder: &Path,
        sockets: impl IntoIterator<Item = (u32, &'a PathBuf)>,
        command: &mut Command,
    ) -> io::Result<PathBuf> {
        sockets.into_iter().try_for_each(|(rank, socket)| symlink(socket, folder.join(format!("rank-{rank}"))))?;
        let library = folder.join("shim.so");
        self.library.save(&library)?;
        // AddressSanitizer would refuse to be loaded after any other library.
        for (name, first) in
            [("LD_PRELOAD", library.as_os_str()), ("ASAN_OPTIONS", "verify_asan_link_order=0".as_ref())]
        {
            let others = env::var_os(name).into_iter().flat_map(|others| [":".into(), others]);
            command.env(name, OsString::from_iter([first.to_owned()].into_iter().chain(others)));
        }
        command.env("GENZ_MPI_FOLDER", folder).env("GENZ_MPI_ALGORITHMS", &self.algorithms);
        command.env("GENZ_MPI_TIMEOUT_NS", self.timeout.as_ns().max(1).to_string());
        Ok(library)
    }
}
