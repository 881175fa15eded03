//! The user's launcher: what its arguments say.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::library::which;

/// Flags of Open MPI, MPICH and Slurm, without their dashes. Those with one value are listed only if it could be taken
/// for a program.
const COUNT_FLAGS: [&str; 3] = ["n", "np", "ntasks"];
const TWO_VALUES: [&str; 7] = ["mca", "gmca", "omca", "pmixmca", "prtemca", "env", "genv"];
const ONE_VALUE: &str = "x H host hosts w nodelist p partition J job-name o output e error f hostfile machinefile wd wdir \
    launcher launcher-exec bootstrap bootstrap-exec launch-agent prolog epilog task-prolog task-epilog";

pub const NO_PROGRAM: &str = "the launcher's arguments name no program";

/// A launcher's arguments: for each program of the job, the launcher's own words and then the program's.
pub struct LaunchLine(Vec<(Vec<OsString>, Vec<OsString>)>);

impl LaunchLine {
    pub fn parse(arguments: &[OsString]) -> Self {
        let parts = arguments.split(|word| word == ":").map(|words| words.split_at(program_at(words)));
        Self(parts.map(|(own, command)| (own.to_vec(), command.to_vec())).collect())
    }

    /// How many ranks it starts. Unless each program has a count, the launcher is asked to start that many of `echo`.
    pub fn ranks(&self, launcher: &Path) -> Result<u32, String> {
        const MARK: &str = "a-rank-of-genz";
        if let Some(ranks) = self.counted_ranks() {
            return Ok(ranks);
        }
        let arguments = self.with_commands(|_| vec!["echo".into(), MARK.into()]).ok_or(NO_PROGRAM)?;
        let output = Command::new(launcher).args(arguments).stdin(Stdio::null()).output();
        let output = output.map_err(|error| format!("cannot run {}: {error}", launcher.display()))?;
        match String::from_utf8_lossy(&output.stdout).matches(MARK).count() as u32 {
            0 => Err(format!("the launcher started no rank\n{}", String::from_utf8_lossy(&output.stderr).trim_end())),
            ranks => Ok(ranks),
        }
    }

    fn counted_ranks(&self) -> Option<u32> {
        self.0.iter().try_fold(0u32, |total, (own, _)| {
            let at = own.iter().position(|word| flag(word).is_some_and(|name| COUNT_FLAGS.contains(&name)))?;
            total.checked_add(own.get(at + 1)?.to_str()?.parse().ok().filter(|&count| count > 0)?)
        })
    }

    /// The arguments with other commands in place of the programs', if every program was found.
    pub fn with_commands(&self, replace: impl Fn(&[OsString]) -> Vec<OsString>) -> Option<Vec<OsString>> {
        let parts =
            self.0.iter().map(|(own, command)| (!command.is_empty()).then(|| [own.clone(), replace(command)].concat()));
        Some(parts.collect::<Option<Vec<_>>>()?.join(&OsString::from(":")))
    }

    /// The arguments, with this library first wherever they set `LD_PRELOAD`.
    pub fn preloading(&self, library: &Path) -> Vec<OsString> {
        let before =
            |others: &[u8]| OsStr::from_bytes(&[library.as_os_str().as_bytes(), b":", others].concat()).to_owned();
        let of_part = |(own, command): &(Vec<OsString>, Vec<OsString>)| {
            let change = |(at, word): (usize, &OsString)| match word.as_bytes().strip_prefix(b"LD_PRELOAD=") {
                Some(others) => OsString::from_iter([OsStr::new("LD_PRELOAD="), &before(others)]),
                None if at >= 2 && own[at - 1] == "LD_PRELOAD" && own[at - 2].as_bytes().ends_with(b"env") => {
                    before(word.as_bytes())
                }
                None => word.clone(),
            };
            Vec::from_iter(own.iter().enumerate().map(change).chain(command.iter().cloned()))
        };
        Vec::from_iter(self.0.iter().map(of_part)).join(&OsString::from(":"))
    }
}

/// As a launcher finds it: on the `PATH`, or else in the working directory.
pub fn find_program(name: &OsStr) -> Option<PathBuf> {
    which(name.as_ref()).or_else(|| which(&Path::new(".").join(name)))
}

fn flag(word: &OsStr) -> Option<&str> {
    Some(word.to_str()?.strip_prefix('-')?.trim_start_matches('-'))
}

/// After a flag that is not known here, a word is the program if it could be run, and otherwise the flag's value.
fn program_at(words: &[OsString]) -> usize {
    let mut at = 0;
    while let Some(name) = words.get(at).and_then(|word| flag(word)) {
        let next = words.get(at + 1).map_or(OsStr::new("-"), OsString::as_os_str);
        let is_value = || flag(next).is_none() && find_program(next).is_none() && !next.as_bytes().starts_with(b"./");
        at += 1 + match name {
            _ if TWO_VALUES.contains(&name) => {
                2 - usize::from(name.ends_with("env") && next.as_bytes().contains(&b'='))
            }
            _ if name.contains('=') => 0,
            _ => usize::from(ONE_VALUE.split(' ').any(|known| known == name) || is_value()),
        };
    }
    at.min(words.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(text: &str) -> LaunchLine {
        LaunchLine::parse(&Vec::from_iter(text.split(' ').map(OsString::from)))
    }

    #[test]
    fn ranks_are_counted_from_the_launchers_arguments_and_not_the_programs() {
        assert_eq!(line("--mca btl tcp,self -np 4 ./a -n 100").counted_ranks(), Some(4));
        assert_eq!(line("-n 2 ./a : -np 3 ./b").counted_ranks(), Some(5));
        assert_eq!(line("-launcher sh --bind-to none -genv A=1 -n 2 sh").counted_ranks(), Some(2));
        for uncounted in ["./a -n 100", "--mca btl self ./a -n 100", "--oversubscribe sh -n 100", "-np four ./a"] {
            assert_eq!(line(uncounted).counted_ranks(), None, "{uncounted}");
        }
    }

    #[test]
    fn a_launcher_that_cannot_count_its_ranks_is_heard() {
        let why = line("--no-such-flag ./a").ranks(Path::new("env")).unwrap_err();
        assert!(why.starts_with("the launcher started no rank") && why.contains("no-such-flag"), "{why}");
    }

    #[test]
    fn the_launchers_own_preload_follows_the_shim() {
        let words = line("-x LD_PRELOAD=m.so -genv LD_PRELOAD n.so ./a LD_PRELOAD=x").preloading(Path::new("/s.so"));
        assert_eq!(
            words.join(OsStr::new(" ")),
            "-x LD_PRELOAD=/s.so:m.so -genv LD_PRELOAD /s.so:n.so ./a LD_PRELOAD=x"
        );
    }
}
