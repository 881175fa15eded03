//! A trace on disk: a folder with a Chakra file `NAME.RANK.et` for each rank.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use genz_capture::AtomicFile;
use genz_scenario::{Error, Result, unreadable};

use crate::chakra::{self, Device};
use crate::{Graph, Linker, Trace, groups};

/// The files of one trace.
#[derive(Debug)]
pub struct Files {
    /// By rank. Either there is one, or they count from 0 with none missing.
    paths: BTreeMap<u32, PathBuf>,
}

/// What a trace's files do not say.
#[derive(Clone, Copy, Debug)]
pub struct Options<'a> {
    /// How many ranks run it.
    pub ranks: u32,
    /// A file of process groups.
    pub groups: Option<&'a Path>,
    /// What times the computations that have no duration.
    pub device: Device,
}

impl Files {
    /// Whether a path is meant as a trace.
    pub fn is_trace(path: &Path) -> bool {
        path.is_dir() || name_and_rank(path).is_some()
    }

    /// The trace in a folder, or that to which a file belongs.
    pub fn find(path: &Path) -> Result<Self> {
        let is_folder = fs::metadata(path).map_err(|error| unreadable(path, error))?.is_dir();
        let mut traces = match name_and_rank(path) {
            _ if is_folder => list(path)?,
            Some((name, Some(_))) => {
                let folder = path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
                BTreeMap::from_iter(list(folder)?.remove_entry(&name))
            }
            _ => return Ok(Self { paths: BTreeMap::from([(0, path.into())]) }),
        };
        let shown = path.display();
        let (name, paths) = traces
            .pop_first()
            .ok_or_else(|| Error::input(format_args!("{shown} has no Chakra files, which are named NAME.RANK.et")))?;
        if let Some(other) = traces.keys().next() {
            return Err(Error::input(format_args!(
                "{shown} has the traces {name:?} and {other:?}; name a file of one"
            )));
        }
        match (0..).zip(&paths).find(|&(wanted, (&rank, _))| rank != wanted && paths.len() > 1) {
            Some((rank, (_, next))) => Err(missing(next, &name, rank)),
            None => Ok(Self { paths }),
        }
    }

    /// How many ranks have a file.
    pub fn ranks(&self) -> u32 {
        self.paths.len() as u32
    }

    /// Reads and links them. If there is only one, every rank runs it.
    pub fn read(&self, Options { ranks, groups, device }: Options) -> Result<Trace> {
        let groups = groups.map(groups::load).transpose()?.unwrap_or_default();
        let (mut linker, is_copied) = (Linker::new(ranks, groups), self.ranks() == 1 && ranks > 1);
        let first = self.paths.values().next().expect("a trace has a file");
        let name = name_and_rank(first).map(|(name, _)| name).unwrap_or_default();
        if self.ranks() != ranks && !is_copied {
            let (shown, files) = (first.with_file_name(format!("{name}.*.et")), self.ranks());
            let remedy = format_args!("use a topology such as star:{files}, or set ranks to {files}");
            return Err(Error::input(format_args!(
                "{} has {files} ranks, and its group has {ranks}; {remedy}",
                shown.display()
            )));
        }
        for (&rank, path) in &self.paths {
            let file = File::open(path).map_err(|error| unreadable(path, error))?;
            let graph = chakra::read(file, device, &mut linker.notes);
            let added =
                graph.and_then(|graph| if is_copied { linker.add_copies(rank, &graph) } else { linker.add(&graph) });
            let remedy = if ranks == 1 { "; set ranks, and every rank runs this file" } else { "" };
            let remedy = |why: &str| match why.ends_with("no file for that rank") {
                true => format!(", from {name}.{}.et on{remedy}", self.ranks()),
                false => String::new(),
            };
            added.map_err(|why| Error::input(format_args!("{}: {why}{}", path.display(), remedy(&why))))?;
        }
        let shown = first.with_file_name(format!("{name}.*.et"));
        let mut trace = linker.finish().map_err(|why| Error::input(format_args!("{}: {why}", shown.display())))?;
        trace.notes.extend(is_copied.then(|| format!("all {ranks} ranks ran the one file")));
        Ok(trace)
    }

    /// Makes sure that a trace can be written to a folder.
    pub fn prepare(folder: &Path) -> Result<()> {
        if folder.is_file() {
            return Err(Error::input(format_args!("cannot write {}: it is a file, not a folder", folder.display())));
        }
        let tried = fs::create_dir_all(folder).and_then(|()| AtomicFile::create(folder.join("trace.0.et")));
        tried.map(drop).map_err(|error| Error::input(format_args!("cannot write {}: {error}", folder.display())))
    }

    /// Writes the ranks' graphs, in place of any trace of that name in the folder.
    pub fn write(folder: &Path, name: &str, graphs: impl Iterator<Item = Graph>) -> Result<()> {
        Self::prepare(folder)?;
        let unwritable = |path: &Path, error| Error::run(format_args!("cannot write {}: {error}", path.display()));
        let mut earlier = list(folder)?.remove(name).unwrap_or_default();
        for (rank, graph) in (0..).zip(graphs) {
            let path = folder.join(format!("{name}.{rank}.et"));
            AtomicFile::write(&path, chakra::write(&graph)).map_err(|error| unwritable(&path, error))?;
            if earlier.get(&rank) == Some(&path) {
                earlier.remove(&rank);
            }
        }
        earlier.values().try_for_each(|path| fs::remove_file(path).map_err(|error| unwritable(path, error)))
    }
}

/// The traces in a folder, by name.
fn list(folder: &Path) -> Result<BTreeMap<String, BTreeMap<u32, PathBuf>>> {
    let mut traces = BTreeMap::<_, BTreeMap<_, _>>::new();
    for entry in fs::read_dir(folder).map_err(|error| unreadable(folder, error))? {
        let path = entry.map_err(|error| unreadable(folder, error))?.path();
        // macOS leaves a hidden twin of each file in an archive.
        let Some((name, rank)) = name_and_rank(&path).filter(|(name, _)| !name.starts_with("._")) else { continue };
        if let Some(other) = traces.entry(name).or_default().insert(rank.unwrap_or(0), path.clone()) {
            return Err(Error::input(format_args!("{} and {} are for one rank", other.display(), path.display())));
        }
    }
    Ok(traces)
}

/// The parts of `NAME.RANK.et` or `NAME.et`, with or without `.gz`.
fn name_and_rank(path: &Path) -> Option<(String, Option<u32>)> {
    let file = path.file_name()?.to_string_lossy();
    let (stem, _) = file.trim_end_matches(".gz").rsplit_once('.').filter(|(_, end)| end.eq_ignore_ascii_case("et"))?;
    let numbered = stem.rsplit_once('.').and_then(|(name, rank)| Some((name.into(), Some(rank.parse().ok()?))));
    Some(numbered.unwrap_or((stem.into(), None)))
}

fn missing(sibling: &Path, name: &str, rank: u32) -> Error {
    Error::input(format_args!("{} is missing", sibling.with_file_name(format!("{name}.{rank}.et")).display()))
}
