//! What can go wrong on a Linux machine, with what the user can do about it.

use std::fmt::Display;
use std::io;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

/// A failure of the driver. Its message gives the cause and, where one is known, the remedy.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    message: String,
    category: Category,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Category {
    Machine,
    Settings,
    Other,
}

impl Error {
    /// Whether the machine does not allow or support what was asked, so that trying again will not help.
    pub fn is_forbidden(&self) -> bool {
        self.category == Category::Machine
    }

    /// Whether the settings could not run on any machine.
    pub fn is_bad_input(&self) -> bool {
        self.category == Category::Settings
    }

    pub(crate) fn input(message: impl Display) -> Self {
        Self { message: message.to_string(), category: Category::Settings }
    }

    pub(crate) fn new(message: impl Display) -> Self {
        Self { message: message.to_string(), category: Category::Other }
    }

    pub(crate) fn about(self, node: &str) -> Self {
        Self { message: format!("{node}: {}", self.message), ..self }
    }

    fn forbidden(message: String) -> Self {
        Self { message, category: Category::Machine }
    }
}

/// The right or the kernel feature that a step of the set-up depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Needs {
    Nothing,
    Namespaces,
    Veth,
    Tap,
    /// A link that leaves the fabric's own namespaces.
    Uplink,
}

/// Turns a system call's error into ours.
pub(crate) trait Explain<T>: Sized {
    /// `doing` completes "cannot ...".
    fn needing(self, needs: Needs, doing: impl Display) -> Result<T, Error>;

    fn context(self, doing: impl Display) -> Result<T, Error> {
        self.needing(Needs::Nothing, doing)
    }
}

impl<T, E: Into<io::Error>> Explain<T> for Result<T, E> {
    fn needing(self, needs: Needs, doing: impl Display) -> Result<T, Error> {
        self.map_err(|error| explain(needs, &doing, &error.into(), &read_setting, *STARTED_AS_ROOT))
    }
}

/// It is settled before any user namespace is entered, where everyone is root.
pub(crate) static STARTED_AS_ROOT: LazyLock<bool> = LazyLock::new(|| nix::unistd::geteuid().is_root());

const SIMULATOR: &str = "`genz sim` takes the same flags and needs no rights";

/// Settings by which distributions turn user namespaces off: the name, the value that forbids, and one that allows.
const SWITCHES: [(&str, &str, &str); 4] = [
    ("user.max_user_namespaces", "0", "15000"),
    ("user.max_net_namespaces", "0", "15000"),
    ("kernel.unprivileged_userns_clone", "0", "1"),
    ("kernel.apparmor_restrict_unprivileged_userns", "1", "0"),
];

fn read_setting(name: &str) -> Option<String> {
    std::fs::read_to_string(format!("/proc/sys/{}", name.replace('.', "/"))).ok()
}

fn explain(
    needs: Needs,
    doing: &dyn Display,
    error: &io::Error,
    setting: &dyn Fn(&str) -> Option<String>,
    is_root: bool,
) -> Error {
    use libc::{EACCES, EAGAIN, EINVAL, EMFILE, ENODEV, ENOENT, ENOSPC, ENOSYS, EOPNOTSUPP, EPERM};

    let cause = format!("cannot {doing}: {error}");
    let forbidden = |remedy: &str| Error::forbidden(format!("{cause}. {remedy}"));
    let or_be_root = if is_root { "" } else { "run as root, or " };
    let switched_off = || {
        let (name, off, on) =
            SWITCHES.into_iter().find(|(name, off, _)| setting(name).is_some_and(|v| v.trim() == *off))?;
        Some(format!("This machine has {name} = {off}: `sudo sysctl -w {name}={on}` allows namespaces; {SIMULATOR}"))
    };
    match (needs, error.raw_os_error().unwrap_or(0)) {
        (_, EMFILE) => Error::new(format!("{cause}. Raise the hard limit of `ulimit -n`, or use a smaller topology")),
        (_, EAGAIN) => Error::new(format!("{cause}. Raise the limit of `ulimit -u`, or use a smaller topology")),
        (Needs::Namespaces, ENOSPC) => forbidden(&switched_off().unwrap_or_else(|| {
            format!("The limit on namespaces is reached: raise the sysctls user.max_*_namespaces; {SIMULATOR}")
        })),
        (Needs::Namespaces | Needs::Veth, EPERM | EACCES | EINVAL | ENOSYS) => {
            forbidden(&switched_off().unwrap_or_else(|| {
                format!(
                    "This machine forbids namespaces: {or_be_root}start the container with --privileged; {SIMULATOR}"
                )
            }))
        }
        (Needs::Veth, EOPNOTSUPP) => forbidden(&format!("Load the driver with `sudo modprobe veth`; {SIMULATOR}")),
        (Needs::Tap, EPERM | EACCES | ENOENT | ENODEV) => forbidden(
            "TAP needs to read and write /dev/net/tun: `sudo modprobe tun; sudo chmod 666 /dev/net/tun`. \
             Links of `--link veth` do not need it",
        ),
        (Needs::Uplink, EPERM | EACCES) => forbidden(&format!(
            "A link that leaves this machine needs CAP_NET_RAW, and for VXLAN CAP_NET_ADMIN: {or_be_root}grant them"
        )),
        (Needs::Uplink, libc::EEXIST | libc::EADDRINUSE) => forbidden(
            "Another fabric or tunnel has that port: give both machines another, as in --vxlan NAME=ADDRESS:4790",
        ),
        (Needs::Uplink, ENODEV) => forbidden("`ip link` lists the interfaces of this machine"),
        (Needs::Uplink, EOPNOTSUPP) => forbidden("Load the driver with `sudo modprobe vxlan`"),
        (Needs::Uplink, _) => Error::forbidden(cause),
        _ => Error::new(cause),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn explained(needs: Needs, code: i32, set: &str) -> Error {
        let setting = |name: &str| set.strip_prefix(name).map(|value| value[1..].to_owned());
        explain(needs, &"make a link", &io::Error::from_raw_os_error(code), &setting, true)
    }

    #[test]
    fn ubuntus_restriction_is_named_when_a_link_is_denied() {
        let error = explained(Needs::Veth, libc::EPERM, "kernel.apparmor_restrict_unprivileged_userns=1\n");
        assert!(error.is_forbidden());
        assert!(error.to_string().contains("sysctl -w kernel.apparmor_restrict_unprivileged_userns=0"), "{error}");
    }

    #[test]
    fn a_setting_that_allows_is_not_blamed() {
        let error = explained(Needs::Namespaces, libc::EPERM, "kernel.unprivileged_userns_clone=1\n");
        assert!(error.to_string().contains("--privileged") && !error.to_string().contains("as root"), "{error}");
    }

    #[test]
    fn running_out_of_files_is_not_a_prohibition() {
        let error = explained(Needs::Namespaces, libc::EMFILE, "");
        assert!(!error.is_forbidden() && error.to_string().contains("ulimit -n"), "{error}");
    }
}
